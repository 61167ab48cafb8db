//! A publish waits for its topic's router, so that a status or a pull that follows it finds its events.

use std::time::Duration;

use forebay_core::diagnosis::TopicCondition;
use forebay_core::feed::{Extent, Seq};
use tokio::sync::watch;
use tokio::time::timeout;

/// The events are durable either way.
const WAIT_MAX: Duration = Duration::from_millis(100);

pub(crate) struct Routing {
    pub extent: watch::Receiver<Extent>,
    /// Closed once the topic has no router.
    pub routed_to: watch::Receiver<Seq>,
    pub failure: watch::Receiver<Option<TopicCondition>>,
}

impl Routing {
    pub(super) fn failure(&self) -> Option<TopicCondition> {
        self.failure.borrow().clone().filter(|_| self.failure.has_changed().is_ok())
    }

    pub(super) fn is_behind(&self) -> bool {
        let end = self.extent.borrow().end.seq;
        self.routed_to.has_changed().is_ok() && *self.routed_to.borrow() < end
    }

    pub(super) async fn wait_for_router(&self) {
        let (end, mut routed_to) = (self.extent.borrow().end.seq, self.routed_to.clone());
        let _ = timeout(WAIT_MAX, routed_to.wait_for(|seq| *seq >= end)).await;
    }
}
