//! A back end's feed that reads only what its topic's router has found for it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_backend::{
    Attached, Error, Feed, FeedSpec, Finished, LetterPage, LetterQuery, LetterReader, RepairStep, Result,
};
use forebay_core::event::EventId;
use forebay_core::feed::{Extent, Request, Response, Route, SeekTo};
use forebay_core::repair::Repair;
use forebay_core::routing::Router;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Listener, Membership, Reader, advance_extent};

/// How long a pull's feed waits for a scan that has yet to find anything, so that the first pull is not empty.
const SCAN_WAIT: Duration = Duration::from_millis(500);

struct RoutedFeed {
    inner: Box<dyn Feed>,
    route: FeedRoute,
}

/// One attachment's use of a membership.
struct FeedRoute {
    membership: Arc<Membership>,
    /// Tells its listener from that of a later attachment.
    extent: watch::Sender<Extent>,
}

impl Membership {
    pub(in crate::subscription) async fn attach(
        self: Arc<Self>,
        spec: FeedSpec,
        waits_for_scan: bool,
    ) -> Result<Attached> {
        let (shared, id) = (self.shared(), self.id);
        let log = shared.open().await?;
        let topic = shared.topic.prepared().await?;
        let attaching = shared.attaching.read().await;
        let Attached { feed, mut initial, .. } = topic.attach(FeedSpec { is_routed: true, ..spec }).await?;
        if !log.is_current() {
            return Err(lost_place());
        }
        let route = FeedRoute { membership: self.clone(), extent: watch::Sender::default() };
        let listener = Listener { extent: route.extent.clone(), cursor: initial.status.cursor.seq, must_store: false };
        shared.change(|router| {
            router.place(id, initial.status.cursor);
            router
                .handle(id)
                .into_iter()
                .zip([listener])
                .for_each(|(reader, listener)| reader.feed = Some(Box::new(listener)));
        });
        drop(attaching);
        if waits_for_scan {
            let _ = timeout(SCAN_WAIT, self.first_news()).await;
        }
        advance_extent(&mut shared.router.lock(), id).ok_or_else(lost_place)?;
        let extent = route.extent.subscribe();
        initial.extent = *extent.borrow();
        Ok(Attached { feed: Box::new(RoutedFeed { inner: feed, route }), initial, extent })
    }

    /// Ends when it has a match, or its scan has reached the head.
    async fn first_news(&self) {
        let has_news = |router: &Router<Reader>| {
            router.has_matches(self.id)
                || router.through(self.id).is_none_or(|through| through.seq >= router.head().seq)
        };
        loop {
            let moved = self.shared().scan_moved.notified();
            if has_news(&self.shared().router.lock()) {
                return;
            }
            moved.await;
        }
    }
}

pub(super) fn lost_place() -> Error {
    Error::Unavailable("the topic's log has changed, and the subscription must find its place again".into())
}

impl FeedRoute {
    fn listener<'a>(&self, router: &'a mut Router<Reader>) -> Option<&'a mut Listener> {
        let listener = router.handle(self.membership.id)?.feed.as_deref_mut();
        listener.filter(|listener| listener.extent.same_channel(&self.extent))
    }

    /// For a request that reads up to `events` from the log. It goes no further than the dispatcher has been told of,
    /// unless it `needs_latest`: being told after every request would make a busy topic keep it asking.
    fn next(&self, events: usize, needs_latest: bool) -> Result<Route> {
        let id = self.membership.id;
        self.membership.shared().change(|router| {
            let listener = self.listener(router).ok_or_else(lost_place)?;
            let (cursor, must_store) = (listener.cursor, std::mem::take(&mut listener.must_store));
            // Only now, when the status shows that they were read.
            router.handle_read(id, cursor);
            if needs_latest || must_store {
                advance_extent(router, id);
            }
            let through = self.extent.borrow().end;
            // One more, from which the back end learns the age of the oldest that stays unread.
            Ok(Route { must_store, ..router.route(id, through, events.saturating_add(1)) })
        })
    }
}

impl Drop for FeedRoute {
    fn drop(&mut self) {
        let mut router = self.membership.shared().router.lock();
        if self.listener(&mut router).is_some() {
            router.handle(self.membership.id).into_iter().for_each(|reader| reader.feed = None);
        }
    }
}

impl RoutedFeed {
    async fn send(&mut self, mut request: Request, route: Route) -> Result<Response> {
        let (shared, id) = (self.route.membership.shared(), self.route.membership.id);
        let stored_to = route.must_store.then(|| route.matches.first().copied().unwrap_or(route.through));
        request.reads.route = Some(Box::new(route));
        let response = self.inner.exchange(request).await?;
        let mut router = shared.router.lock();
        self.route.listener(&mut router).into_iter().for_each(|listener| listener.cursor = response.status.cursor.seq);
        if let Some(((from, _), to)) =
            router.stretch_to_store(id).zip(stored_to).filter(|((from, _), to)| *from < to.seq)
        {
            router.handle_stored(id, from, to);
        }
        Ok(response)
    }

    /// Stores as filtered what it has not been told of, which a seek would skip and another `match` would judge again.
    /// The route has every known match, since those alone are what a seek skips.
    async fn store_cursor(&mut self) -> Result<()> {
        let route = Route { must_store: true, ..self.route.next(usize::MAX, true)? };
        self.send(Request::default(), route).await.map(drop)
    }
}

#[async_trait]
impl Feed for RoutedFeed {
    async fn exchange(&mut self, request: Request) -> Result<Response> {
        let route = self.route.next(request.reads.log, !request.reads.find.is_empty())?;
        self.send(request, route).await
    }

    async fn seek(&mut self, to: SeekTo) -> Result<()> {
        self.store_cursor().await?;
        self.inner.seek(to).await
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        self.store_cursor().await?;
        self.inner.seek_back(to).await
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        self.inner.dead_letters(query).await
    }

    fn letter_reader(&self) -> Option<Arc<dyn LetterReader>> {
        self.inner.letter_reader()
    }

    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>> {
        self.inner.finished(ids).await
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.inner.repairs()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        self.inner.repair(step, repairs).await
    }

    async fn close(mut self: Box<Self>) {
        // After a seek or a failure this is refused, and has nothing to store.
        let _ = self.store_cursor().await;
        self.inner.close().await;
    }
}
