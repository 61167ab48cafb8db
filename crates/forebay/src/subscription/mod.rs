//! A running subscription. Its worker alone has its dispatcher: others send it messages, and read what it publishes.
//! A routed one sleeps without a worker while it has no work, and a message wakes it.

mod config;
mod loading;
mod message;
mod registry;
mod repairs;
mod routing;
mod scheduler;
mod sleeping;
mod state;
mod status;
mod surveying;
#[cfg(test)]
mod tests;
mod turn_queue;
mod worker;

use std::sync::{Arc, Weak};

use forebay_backend::{CatalogStore, Feed, Lease, clock};
use forebay_core::attachment::Hold;
use forebay_core::catalog::SubscriptionEntry;
use forebay_core::dispatcher::{Control, Sleep};
use forebay_core::settings::Detail;
use forebay_core::time::Timestamp;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::config::Link;
pub(crate) use self::config::{SubscriptionConfig, feed_spec};
use self::message::Operation;
pub(crate) use self::message::{Message, Reply, Seek};
pub(crate) use self::registry::Subscriptions;
use self::repairs::RepairList;
use self::routing::Membership;
pub(crate) use self::routing::Routers;
pub(crate) use self::scheduler::Scheduler;
use self::state::State;
use crate::backends::BROKER_WAIT;
use crate::error::{Error, Result};
use crate::history::History;
use crate::memory::DeliveryMemory;
use crate::publish::Publisher;
use crate::topic::{BlockingBound, Topic};
use crate::transport::ConnectionLimit;

type Owner = forebay_core::ownership::Owner<Arc<dyn Lease>>;

/// What every worker is given.
#[derive(Clone)]
pub(crate) struct WorkerServices {
    /// For dead letters that go to a topic.
    pub publisher: Publisher,
    /// For its control: a pause, an expiry, an absence.
    pub store: Arc<dyn CatalogStore>,
    pub connections: ConnectionLimit,
    /// Events published before this may hold `ce-*` values that are still percent-encoded.
    pub decoded_since: Timestamp,
    pub memory: Arc<DeliveryMemory>,
    pub history: History,
    pub turn_queue: turn_queue::TurnQueue,
    /// Takes the name of a subscription that has attached a feed with repairs to run.
    pub repairs_found: mpsc::UnboundedSender<Arc<str>>,
    pub scheduler: Arc<Scheduler>,
    pub routers: Routers,
}

pub(crate) struct Subscription {
    pub name: Arc<str>,
    this: Weak<Self>,
    services: Arc<WorkerServices>,
    state: Mutex<State>,
}

/// Its topics by name, also deleted ones.
pub(crate) type FindTopic<'a> = &'a dyn Fn(&str) -> Option<Arc<Topic>>;

/// Keeps each membership of `before` whose topic and `match` stay.
fn links(
    this: &Weak<Subscription>,
    routers: &Routers,
    entry: &SubscriptionEntry,
    find: FindTopic,
    before: Option<&State>,
) -> Arc<[Link]> {
    let rule = entry.definition.route();
    let kept = before.filter(|before| before.entry.definition.route() == rule).map_or(&[][..], |before| &before.links);
    let read = entry.topics().filter_map(find).map(|topic| {
        let kept = kept.iter().find(|link| Arc::ptr_eq(&link.topic, &topic)).and_then(|link| link.membership.clone());
        let membership = kept.or_else(|| Some(routers.join(&topic, rule?, this.clone())));
        Link { topic, is_former: false, membership }
    });
    let former = entry.record.former_topics.iter().filter_map(|name| find(name));
    read.chain(former.map(|topic| Link { topic, is_former: true, membership: None })).collect()
}

impl Subscription {
    pub fn start(
        entry: Arc<SubscriptionEntry>,
        find: FindTopic,
        control: Control,
        services: Arc<WorkerServices>,
    ) -> Arc<Self> {
        let started = Arc::new_cyclic(|this| {
            let (name, links) = (entry.definition.name.clone(), links(this, &services.routers, &entry, find, None));
            Self {
                name,
                this: this.clone(),
                services,
                state: Mutex::new(State::new(entry, links, Sleep::new(control))),
            }
        });
        started.run(&mut started.state.lock());
        started
    }

    fn run(&self, state: &mut State) {
        if state.is_routed() { self.schedule(state) } else { self.wake(state, None) }
    }

    /// What is at hand of its definition.
    pub fn entry(&self) -> Arc<SubscriptionEntry> {
        self.state.lock().entry.clone()
    }

    /// This resolves a routed one's settings afresh, so it is not for all subscriptions at once.
    pub fn config(&self) -> Arc<SubscriptionConfig> {
        self.config_with(Detail::All)
    }

    /// A routed one's `definition.resolved` has the settings alone.
    pub fn brief_config(&self) -> Arc<SubscriptionConfig> {
        self.config_with(Detail::None)
    }

    fn config_with(&self, detail: Detail) -> Arc<SubscriptionConfig> {
        let state = self.state.lock();
        match state.worker.as_ref().filter(|_| detail == Detail::None || !state.is_routed()) {
            Some(running) => running.config.clone(),
            None => Arc::new(SubscriptionConfig::new(&state.entry, &state.links, detail)),
        }
    }

    pub fn configure(&self, entry: Arc<SubscriptionEntry>, find: FindTopic) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let links = links(&self.this, &self.services.routers, &entry, find, Some(state));
        let is_rerouted = links != state.links;
        // A worker then stores how far the old `match` has got, and takes the change as it would if it had never slept.
        if state.is_placed
            && state.may_attach()
            && (is_rerouted || !state.sleep.as_ref().is_some_and(Sleep::has_only_counts))
        {
            self.wake(state, None);
        }
        let changes_mode = state.entry.definition.mode != entry.definition.mode || entry.definition.counts_absence;
        if is_rerouted || changes_mode {
            self.unload(state);
        }
        // Whoever still holds an older configuration keeps its memberships alive.
        let dropped = state.links.iter().filter(|old| !links.contains(old));
        dropped.filter_map(|old| old.membership.as_deref()).for_each(Membership::retire);
        (state.entry, state.links) = (entry, links);
        if let Some(running) = &mut state.worker {
            running.config = Arc::new(SubscriptionConfig::new(&state.entry, &state.links, Detail::None));
            let _ = running.inbox.send(Message::Configure(running.config.clone()));
            state.sleep.take_if(|_| is_rerouted);
        } else {
            state.sleep.iter_mut().filter(|_| is_rerouted).for_each(|sleep| sleep.forget_feeds(clock::steady()));
            self.run(state);
        }
        self.queue_survey_if_watched(state);
    }

    /// What its topics' publishers must reserve room with, if its settings say that they must.
    pub fn blocking_bound(&self) -> Option<Arc<BlockingBound>> {
        let state = self.state.lock();
        state
            .worker
            .as_ref()
            .filter(|running| running.config.settings().blocks_publishers())
            .map(|running| running.bound.clone())
    }

    /// A worker that has ended needs no telling.
    pub fn tell(&self, message: Message) {
        let mut state = self.state.lock();
        match &message {
            Message::Hold(hold) if !state.holds.contains(hold) => {
                state.holds = state.holds.iter().chain([hold]).cloned().collect()
            }
            Message::Lift(hold) => state.holds = state.holds.iter().filter(|other| *other != hold).cloned().collect(),
            _ => {}
        }
        let message = if state.worker.is_some() { Some(message) } else { self.take_asleep(&mut state, message) };
        if let Some(message) = message {
            self.wake(&mut state, None);
            state.worker.iter().zip([message]).for_each(|(running, message)| drop(running.inbox.send(message)));
        }
    }

    pub async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(message(reply));
        answer.await.map_err(|_| self.stopped())
    }

    pub fn stopped(&self) -> Error {
        Error::Unavailable(format!("the subscription {} has stopped", self.name))
    }

    /// Has the worker lend the topic's feed to `work`, between two of its own requests.
    pub async fn with_feed<T: Send + 'static>(
        &self,
        topic: &Topic,
        work: impl for<'a> FnOnce(&'a mut dyn Feed) -> BoxFuture<'a, forebay_backend::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let operation: Operation = Box::new(move |feed| Box::pin(async move { drop(reply.send(work(feed).await)) }));
        self.tell(Message::Operate { topic: topic.name.clone(), operation });
        let detached = |_| {
            let why = topic.backend.problem().map(|problem| format!(": {problem}")).unwrap_or_default();
            Error::Unavailable(format!("{} is not attached to the topic {} now{why}", self.name, topic.name))
        };
        Ok(answer.await.map_err(detached)??)
    }

    /// `None` if it has none.
    pub fn repairs(&self) -> Option<RepairList> {
        self.state.lock().repairs.clone().filter(RepairList::has_any)
    }

    /// It does not fall asleep while this is held.
    pub fn repairs_to_change(&self) -> RepairList {
        self.state.lock().repairs.get_or_insert_default().clone()
    }

    /// Holds it back, and waits until the feeds that this detaches have written their last changes.
    pub async fn detach(&self, hold: Hold) {
        self.tell(Message::Hold(hold));
        self.all_feeds_steady().await;
    }

    /// Waits until each feed is as it should be, or has failed to attach.
    pub async fn all_feeds_steady(&self) {
        self.loaded().await;
        let _ = self.ask(|reply| Message::AwaitSteady { only_local: false, reply }).await;
    }

    /// As [`Self::all_feeds_steady`], but waits for no broker.
    pub async fn local_feeds_steady(&self) {
        self.wait_until(|state| !state.is_loading || state.shared_backends().next().is_some()).await;
        let _ = self.ask(|reply| Message::AwaitSteady { only_local: true, reply }).await;
    }

    /// Waits while its feeds are being read from the store. Returns whether it has a worker, or is to have one.
    pub async fn loaded(&self) -> bool {
        self.wait_until(|state| !state.is_loading).await;
        let state = self.state.lock();
        state.worker.is_some() || state.needs_worker
    }

    async fn wait_until(&self, is_done: impl Fn(&State) -> bool) {
        loop {
            let changed = {
                let mut state = self.state.lock();
                if is_done(&state) || state.is_stopped {
                    return;
                }
                state.changed.get_or_insert_default().clone().notified_owned()
            };
            changed.await;
        }
    }

    /// Ends it at once, cutting short whatever is in flight.
    pub fn abort(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_stopped, true) {
            return;
        }
        state.worker.iter().for_each(|running| running.task.abort());
        // Another subscription may take its name.
        state.memberships().for_each(Membership::retire);
        self.set_timer(&mut state, Timestamp::MAX);
        self.services.scheduler.set_awake(self, false);
        // The monitor may be looking at it just now.
        self.services.scheduler.note_gone(self);
        state.tell_waiters();
    }

    pub fn is_routed(&self) -> bool {
        self.state.lock().is_routed()
    }

    /// The back ends at which it needs a lease, perhaps with repeats.
    pub fn shared_backends(&self) -> Vec<Arc<str>> {
        self.state.lock().shared_backends().cloned().collect()
    }

    /// Whether it needs a lease at this back end.
    pub fn shares(&self, backend: &str) -> bool {
        self.state.lock().shared_backends().any(|used| **used == *backend)
    }

    /// `None` once it no longer reads from that back end.
    pub fn set_owner(&self, backend: &Arc<str>, owner: Option<Owner>) {
        let mut state = self.state.lock();
        if matches!((&owner, state.owner(backend)), (Some(Owner::Elsewhere(new)), Some(Owner::Elsewhere(old))) if new == old)
        {
            return;
        }
        if let (Some(Owner::Here(lease)), Some(running)) = (&owner, &state.worker) {
            let _ = running.inbox.send(Message::Lease { backend: backend.clone(), lease: Some(lease.clone()) });
        }
        let others = std::mem::take(&mut state.owners).into_iter().filter(|(name, _)| name != backend);
        state.owners = others.chain(owner.map(|owner| (backend.clone(), owner))).collect();
        // Another server may have run it meanwhile.
        self.unload(&mut state);
        self.schedule(&mut state);
        self.queue_survey_if_watched(&mut state);
        state.tell_waiters();
    }

    /// The owner's URL, if this server has no lease on it and knows who does.
    pub fn owner_elsewhere(&self) -> Option<String> {
        let mut url = None;
        for (_, owner) in &self.state.lock().owners {
            let Owner::Elsewhere(theirs) = owner else { return None };
            url = url.or_else(|| theirs.clone());
        }
        url
    }

    pub fn lease(&self, backend: &str) -> Option<Arc<dyn Lease>> {
        match self.state.lock().owner(backend)? {
            Owner::Here(lease) => Some(lease.clone()),
            Owner::Elsewhere(_) => None,
        }
    }

    /// Whether this server runs it on all its topics.
    pub fn has_its_leases(&self) -> bool {
        self.state.lock().has_its_leases()
    }

    /// Waits, though not for long, until each of its shared back ends has answered a claim.
    pub async fn claims_answered(&self) {
        let answered = self.wait_until(|state| state.shared_backends().all(|backend| state.owner(backend).is_some()));
        let _ = tokio::time::timeout(BROKER_WAIT, answered).await;
    }
}
