//! A router's task. It follows the log's end, scans for the members that are behind, and stores sleepers' cursors.

use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_backend::{self as backend, PassOver, clock};
use forebay_core::attachment::RETRY_GAP;
use forebay_core::diagnosis::TopicCondition;
use forebay_core::feed::LogPosition;
use forebay_core::routing::{MemberId, ScanRead};
use tokio::time::{sleep, timeout};

use super::feed::lost_place;
use super::{OpenLog, Shared, advance_extent};

const READ_EVENTS_MAX: u64 = 2048;
const STORE_GAP: Duration = Duration::from_secs(1);
/// Publishes and attachments go on between two commits of this many.
const STORED_AT_ONCE: usize = 500;

impl Shared {
    pub(super) async fn run(self: Arc<Self>) {
        tokio::join!(self.keep_following(), self.scan_behind(), self.keep_storing_cursors());
    }

    async fn keep_following(&self) {
        loop {
            match self.open().await {
                Ok(log) => self.follow_head(log).await,
                Err(_) => sleep(RETRY_GAP).await,
            }
        }
    }

    /// Until the log is no longer the one that was opened, as after a failover or the topic's deletion.
    async fn follow_head(&self, mut log: OpenLog) {
        let mut failure = None;
        loop {
            let end = log.extent.borrow_and_update().end;
            if !log.is_current() {
                break;
            }
            let read = self.router.lock().poll_head(end);
            match read {
                Some(read) => self.take_step(read, &mut failure).await,
                None => failure = None,
            }
            let head = self.router.lock().head().seq;
            self.head.send_replace(head);
            self.show_failure(failure.as_ref());
            if failure.is_some() {
                self.router.lock().handle_unreadable(end);
                let _ = timeout(RETRY_GAP, log.extent.wait_for(|extent| extent.revision != log.revision)).await;
            } else if head < end.seq {
                tokio::task::yield_now().await;
            } else if log.extent.changed().await.is_err() {
                break;
            }
        }
        self.show_failure(None);
        *self.log.write().await = None;
        tokio::task::yield_now().await;
    }

    fn show_failure(&self, error: Option<&backend::Error>) {
        let since = match *self.failure.borrow() {
            Some(TopicCondition::Unroutable { since, .. }) => since,
            _ if error.is_none() => return,
            _ => clock::now(),
        };
        self.failure.send_replace(error.map(|error| TopicCondition::Unroutable { reason: error.to_string(), since }));
    }

    /// Every member finds its place again.
    pub(super) fn restart(&self, end: LogPosition) {
        let mut router = self.router.lock();
        let mut sleepers = Vec::new();
        for id in router.restart(end) {
            let Some(reader) = router.handle(id) else { continue };
            // Its dispatcher asks why, and the feed then fails.
            reader.feed.take().inspect(|listener| listener.extent.send_modify(|extent| extent.revision += 1));
            sleepers.push(reader.subscription.clone());
        }
        drop(router);
        sleepers.iter().filter_map(Weak::upgrade).for_each(|subscription| subscription.load_again());
    }

    async fn scan_behind(&self) {
        let mut failure = None;
        loop {
            let read = self.router.lock().poll_behind();
            match read {
                Some(read) => {
                    self.take_step(read, &mut failure).await;
                    if failure.is_some() {
                        sleep(RETRY_GAP).await;
                    }
                }
                None => self.scan_wanted.notified().await,
            }
            self.scan_moved.notify_waiters();
            tokio::task::yield_now().await;
        }
    }

    /// Leaves in `last_failure` how it went. A failure that goes on is logged once.
    async fn take_step(&self, read: ScanRead, last_failure: &mut Option<backend::Error>) {
        let events = (read.until - read.from.seq).min(READ_EVENTS_MAX) as usize;
        let slice = async { self.topic.prepared().await?.read(read.from, events).await }.await;
        let has_news = |slice: &backend::LogSlice| !slice.events.is_empty() || slice.start.seq > read.from.seq;
        let empty = || backend::Error::Unavailable(format!("the log has no event {}", read.from.seq));
        let slice = match slice.and_then(|slice| Some(slice).filter(has_news).ok_or_else(empty)) {
            Ok(slice) => slice,
            Err(error) => {
                if last_failure.replace(error.clone()).is_none_or(|last| last != error) {
                    tracing::warn!(topic = &*self.topic.name, "cannot route events, and trying again: {error}");
                }
                return;
            }
        };
        *last_failure = None;
        let sleepers = self.change(|router| {
            let matched = router.handle_events(clock::steady(), read, slice.start, &slice.events);
            let asleep = |id| {
                if advance_extent(router, id).is_some() { None } else { Some(router.handle(id)?.subscription.clone()) }
            };
            Vec::from_iter(matched.into_iter().filter_map(asleep))
        });
        sleepers.iter().filter_map(Weak::upgrade).for_each(|subscription| subscription.wake_if_due());
    }

    async fn keep_storing_cursors(&self) {
        loop {
            sleep(STORE_GAP).await;
            let retention = self.topic.facts().and_then(|facts| facts.retention);
            let ids = self.router.lock().cursors_to_store(clock::steady(), retention);
            self.store_cursors(&ids).await;
        }
    }

    pub(super) async fn store_cursors(&self, ids: &[MemberId]) {
        for (index, chunk) in ids.chunks(STORED_AT_ONCE).enumerate() {
            if let Err(error) = self.store_some_cursors(chunk).await {
                tracing::debug!(topic = &*self.topic.name, %error, "cursors were not stored");
                return self.router.lock().handle_not_stored(&ids[index * STORED_AT_ONCE..]);
            }
        }
    }

    async fn store_some_cursors(&self, ids: &[MemberId]) -> backend::Result<()> {
        let handle = self.topic.prepared().await?;
        let _no_attaching = self.attaching.write().await;
        if !self.log.read().await.as_ref().is_some_and(OpenLog::is_current) {
            return Err(lost_place());
        }
        let stretches = self.change(|router| {
            let of_sleeper = |id: &MemberId| {
                let (from, to) = router.stretch_to_store(*id)?;
                let reader = router.handle(*id)?;
                let Some(listener) = &mut reader.feed else {
                    return Some((*id, reader.subscription.clone(), from, to));
                };
                listener.must_store = true;
                listener.extent.send_modify(|extent| extent.revision += 1);
                None
            };
            Vec::from_iter(ids.iter().filter_map(of_sleeper))
        });
        let (mut feeds, mut stored) = (Vec::new(), Vec::new());
        for (id, subscription, from, to) in stretches {
            let Some(subscription) = subscription.upgrade() else { continue };
            let lease = subscription.lease(&self.topic.backend_name);
            if lease.is_some() || !self.topic.kind.is_shared() {
                feeds.push(PassOver { subscription: subscription.name.clone(), lease, from, to });
                stored.push((id, from, to));
            }
        }
        if !feeds.is_empty() {
            handle.pass_over(feeds).await?;
        }
        let mut router = self.router.lock();
        stored.into_iter().for_each(|(id, from, to)| router.handle_stored(id, from, to));
        Ok(())
    }
}
