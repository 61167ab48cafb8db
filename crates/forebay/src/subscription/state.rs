//! What a subscription's handle keeps under its lock.

use std::sync::Arc;

use forebay_backend::Lease;
use forebay_core::attachment::Hold;
use forebay_core::catalog::SubscriptionEntry;
use forebay_core::dispatcher::Sleep;
use forebay_core::feed::LogPosition;
use forebay_core::routing::Unread;
use forebay_core::time::Timestamp;
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::config::{Link, SubscriptionConfig};
use super::repairs::RepairList;
use super::routing::Membership;
use super::status::Status;
use super::{Message, Owner};
use crate::topic::BlockingBound;

/// There may be a hundred thousand of these, so what is seldom there is boxed.
pub(super) struct State {
    pub entry: Arc<SubscriptionEntry>,
    pub links: Arc<[Link]>,
    pub worker: Option<Box<Running>>,
    /// While it has no worker, and is then still shown until the worker has attached.
    pub sleep: Option<Sleep>,
    /// By shared back end, once that has answered a claim.
    pub owners: Box<[(Arc<str>, Owner)]>,
    /// For its next worker.
    pub holds: Box<[Hold]>,
    pub repairs: Option<RepairList>,
    /// Told when an owner is set or a load ends, if anyone waits.
    pub changed: Option<Arc<Notify>>,
    pub slept_at: Timestamp,
    /// When the scheduler wakes it; [`Timestamp::MAX`] for never.
    pub timer_at: Timestamp,
    /// Rises with whatever would make a load that is under way wrong.
    pub generation: u32,
    /// While it sleeps: its routers know its cursors.
    pub is_placed: bool,
    /// While it sleeps: it has work, whatever its routers say.
    pub needs_worker: bool,
    pub is_loading: bool,
    pub is_queued_to_wake: bool,
    pub is_stopped: bool,
    pub survey: SurveyState,
}

pub(super) struct Running {
    pub config: Arc<SubscriptionConfig>,
    pub status: Arc<Status>,
    pub bound: Arc<BlockingBound>,
    /// Unbounded, but each sender waits for its answer.
    pub inbox: mpsc::UnboundedSender<Message>,
    pub since: Timestamp,
    pub task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(super) struct SurveyState {
    /// The monitor keeps something of it.
    pub is_watched: bool,
    pub is_queued: bool,
    pub is_queued_occasionally: bool,
}

impl State {
    pub fn new(entry: Arc<SubscriptionEntry>, links: Arc<[Link]>, sleep: Sleep) -> Self {
        Self {
            entry,
            links,
            worker: None,
            sleep: Some(sleep),
            owners: Box::default(),
            holds: Box::default(),
            repairs: None,
            changed: None,
            slept_at: Timestamp::MIN,
            timer_at: Timestamp::MAX,
            generation: 0,
            is_placed: false,
            needs_worker: false,
            is_loading: false,
            is_queued_to_wake: false,
            is_stopped: false,
            survey: SurveyState::default(),
        }
    }

    pub fn is_routed(&self) -> bool {
        self.entry.definition.route().is_some()
    }

    pub fn memberships(&self) -> impl Iterator<Item = &Membership> {
        self.links.iter().filter_map(|link| link.membership.as_deref())
    }

    pub fn unread(&self, topic: &str, cursor: LogPosition) -> Option<Unread> {
        self.links.iter().find(|link| *link.topic.name == *topic)?.membership.as_ref()?.unread(cursor)
    }

    /// The back ends at which it needs a lease, perhaps with repeats.
    pub fn shared_backends(&self) -> impl Iterator<Item = &Arc<str>> {
        self.links.iter().filter(|link| link.needs_lease()).map(|link| &link.topic.backend_name)
    }

    pub fn owner(&self, backend: &str) -> Option<&Owner> {
        self.owners.iter().find(|(name, _)| **name == *backend).map(|(_, owner)| owner)
    }

    pub fn leases(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<dyn Lease>)> {
        self.owners
            .iter()
            .filter_map(|(backend, owner)| if let Owner::Here(lease) = owner { Some((backend, lease)) } else { None })
    }

    pub fn has_its_leases(&self) -> bool {
        self.shared_backends()
            .all(|backend| matches!(self.owner(backend), Some(Owner::Here(lease)) if lease.is_valid()))
    }

    /// Whether a worker could attach its feeds now.
    pub fn may_attach(&self) -> bool {
        !self.is_stopped && self.holds.iter().all(Hold::stops_delivery) && self.has_its_leases()
    }

    pub fn tell_waiters(&mut self) {
        self.changed.take().inspect(|changed| changed.notify_waiters());
    }
}
