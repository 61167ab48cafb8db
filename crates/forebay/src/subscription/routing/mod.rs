//! Drives core's [`Router`] for each topic that has routed subscriptions.

mod feed;
mod task;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use forebay_backend::{self as backend};
use forebay_core::diagnosis::TopicCondition;
use forebay_core::event::Event;
use forebay_core::feed::{Extent, LogPosition, Seq};
use forebay_core::matching::Match;
use forebay_core::routing::{MemberId, Router, Unread};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::Subscription;
use crate::topic::{Routing, Topic};

/// By topic. A router lasts as long as it has members. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct Routers(Arc<Mutex<BTreeMap<Arc<str>, Weak<TopicRouter>>>>);

struct TopicRouter {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

/// The log that a router's positions refer to.
#[derive(Clone)]
struct OpenLog {
    /// Keeps the extent moving.
    _handle: Arc<dyn backend::Topic>,
    extent: watch::Receiver<Extent>,
    revision: u64,
}

impl OpenLog {
    /// False after a failover or the topic's deletion, when the same positions may come to mean other events.
    fn is_current(&self) -> bool {
        self.extent.borrow().revision == self.revision
    }
}

struct Shared {
    topic: Arc<Topic>,
    /// A subscription's own lock is taken before this one, never after.
    router: Mutex<Router<Reader>>,
    /// Set while the router knows where the log ends.
    log: tokio::sync::RwLock<Option<OpenLog>>,
    /// Set while the head cannot read.
    failure: watch::Sender<Option<TopicCondition>>,
    head: watch::Sender<Seq>,
    scan_wanted: Notify,
    /// Told after each step of a scan behind the head.
    scan_moved: Notify,
    /// Storing cursors would fence a feed that attached meanwhile, so the two take turns.
    attaching: tokio::sync::RwLock<()>,
}

/// How a router reaches one member.
struct Reader {
    subscription: Weak<Subscription>,
    feed: Option<Box<Listener>>,
}

/// A member's feed, while it is attached.
struct Listener {
    /// It moves only when there is something to read.
    extent: watch::Sender<Extent>,
    cursor: Seq,
    must_store: bool,
}

/// One subscription's `match` in one topic's router, until this is dropped.
pub(crate) struct Membership {
    router: Arc<TopicRouter>,
    id: MemberId,
}

impl Routers {
    pub(super) fn join(&self, topic: &Arc<Topic>, rule: &Match, subscription: Weak<Subscription>) -> Arc<Membership> {
        let router = self.of(topic).unwrap_or_else(|| {
            let router = Arc::new(TopicRouter::start(topic.clone()));
            self.0.lock().insert(topic.name.clone(), Arc::downgrade(&router));
            router
        });
        let id = router.shared.router.lock().add(rule, Reader { subscription, feed: None });
        Arc::new(Membership { router, id })
    }

    fn of(&self, topic: &Arc<Topic>) -> Option<Arc<TopicRouter>> {
        let router = self.0.lock().get(&topic.name)?.upgrade();
        router.filter(|router| Arc::ptr_eq(&router.shared.topic, topic))
    }

    /// The topic's routed subscriptions whose `match` accepts the event.
    pub fn accepting(&self, topic: &Arc<Topic>, event: &Event) -> Vec<Arc<Subscription>> {
        let Some(found) = self.of(topic) else { return Vec::new() };
        let mut router = found.shared.router.lock();
        let ids = router.accepting(event).into_iter();
        let subscriptions = Vec::from_iter(ids.filter_map(|id| Some(router.handle(id)?.subscription.clone())));
        drop(router);
        subscriptions.iter().filter_map(Weak::upgrade).collect()
    }

    /// Moves the stored cursor of each that sleeps past the events that are not for it.
    pub async fn store_cursors(&self, topic: &Arc<Topic>) {
        let Some(router) = self.of(topic) else { return };
        let ids = router.shared.router.lock().all_cursors_to_store();
        router.shared.store_cursors(&ids).await;
    }
}

impl TopicRouter {
    fn start(topic: Arc<Topic>) -> Self {
        let (router, log, failure, head, scan_wanted, scan_moved, attaching) = Default::default();
        let shared = Arc::new(Shared { topic, router, log, failure, head, scan_wanted, scan_moved, attaching });
        Self { _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())), shared }
    }
}

impl Shared {
    /// A member that is placed before this has succeeded must find its place again.
    async fn open(&self) -> backend::Result<OpenLog> {
        if let Some(log) = &*self.log.read().await {
            return Ok(log.clone());
        }
        let handle = self.topic.prepared().await?;
        let mut log = self.log.write().await;
        if let Some(log) = &*log {
            return Ok(log.clone());
        }
        let unsupported = || backend::Error::Unsupported(format!("the topic {} cannot route", self.topic.name));
        let mut extent = handle.extent().ok_or_else(unsupported)?;
        let Extent { end, revision, .. } = *extent.borrow_and_update();
        self.restart(end);
        self.head.send_replace(end.seq);
        let (routed_to, failure) = (self.head.subscribe(), self.failure.subscribe());
        self.topic.set_routing(Routing { extent: extent.clone(), routed_to, failure });
        Ok(log.insert(OpenLog { _handle: handle, extent, revision }).clone())
    }

    /// Changes the router, and sees to any scan that this starts.
    fn change<T>(&self, change: impl FnOnce(&mut Router<Reader>) -> T) -> T {
        let mut router = self.router.lock();
        let output = change(&mut router);
        if router.has_scans_behind() {
            self.scan_wanted.notify_one();
        }
        output
    }
}

/// Moves the extent of a member's feed up to where its matches are known. `None` if it has no feed.
fn advance_extent(router: &mut Router<Reader>, id: MemberId) -> Option<&mut Listener> {
    let through = router.through(id)?;
    let listener = router.handle(id)?.feed.as_deref_mut()?;
    listener.extent.send_if_modified(|extent| {
        extent.readable = through.seq;
        std::mem::replace(&mut extent.end, through) != through
    });
    Some(listener)
}

impl Membership {
    fn shared(&self) -> &Shared {
        &self.router.shared
    }

    /// Must succeed before [`Self::place`].
    pub(super) async fn open(&self) -> backend::Result<()> {
        self.shared().open().await.map(drop)
    }

    pub(super) fn place(&self, cursor: LogPosition) {
        self.shared().change(|router| router.place(self.id, cursor));
    }

    pub(super) fn unplace(&self) {
        self.shared().router.lock().unplace(self.id);
    }

    pub(super) fn retire(&self) {
        self.shared().router.lock().retire(self.id);
    }

    pub(super) fn has_matches(&self) -> bool {
        self.shared().router.lock().has_matches(self.id)
    }

    pub(super) fn unread(&self, cursor: LogPosition) -> Option<Unread> {
        self.shared().router.lock().unread(self.id, cursor)
    }

    /// Its feed has stored all that it has read, and is about to be dropped: the next match must wake the subscription.
    /// False if the router has lost its place meanwhile.
    pub(super) fn release_feed(&self) -> bool {
        self.shared().change(|router| {
            let listener = router.handle(self.id).and_then(|reader| reader.feed.take());
            listener.map(|listener| router.handle_read(self.id, listener.cursor)).is_some()
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.shared().router.lock().remove(self.id);
    }
}
