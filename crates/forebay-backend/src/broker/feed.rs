//! A [`Feed`] made of an adapter's [`Source`]. Its `seq`s count the events handed over in this attachment.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::event::EventId;
use forebay_core::feed::{
    Entry, Extent, FeedStatus, Found, InitialState, LogPosition, Reads, RefusedLetters, Request, Response, SeekTo,
    Unfinished,
};
use forebay_core::ledger::Losses;
use forebay_core::repair::Repair;
use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::unacked::UnackedEvents;
use super::{AttachedSource, Lag, Source};
use crate::sqlite::blocking;
use crate::{Attached, Error, Feed, Finished, LetterPage, LetterQuery, RepairStep, Result, clock};

/// Makes a feed of an adapter's source. Its shelf, once it needs one, is a nameless file in `scratch`.
pub async fn attach(scratch: &Path, parts: AttachedSource) -> Result<Attached> {
    let AttachedSource { source, lag, unacked_max } = parts;
    let cursor = LogPosition { seq: 1, bytes: 0 };
    let (extent, receiver) = watch::channel(Extent::default());
    let (oldest, position) = (Mutex::default(), Mutex::new(Some((cursor, unacked_max))));
    let extent_sender = Arc::new(ExtentSender { lag, extent, cursor: position, oldest });
    extent_sender.announce();
    let follower = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&extent_sender).follow()));
    let unacked = UnackedEvents::new(scratch.into());
    let mut feed =
        BrokerFeed { source, extent_sender, cursor, unacked_max, unacked: None, reported: None, _follower: follower };
    let initial = InitialState { status: feed.status(&unacked), extent: *receiver.borrow(), last_rank: None };
    feed.unacked = Some(unacked);
    Ok(Attached { feed: Box::new(feed), initial, extent: receiver })
}

/// Turns the source's lag into the feed's extent.
struct ExtentSender {
    lag: watch::Receiver<Lag>,
    extent: watch::Sender<Extent>,
    /// With how many more events may be taken. `None` during a take, when events have left the lag and are not yet
    /// counted here.
    cursor: Mutex<Option<(LogPosition, u64)>>,
    oldest: Mutex<OldestUnread>,
}

/// An adapter learns the age of what waits only as it fetches, and a dispatcher only from a response.
#[derive(Default)]
struct OldestUnread {
    /// What the dispatcher knows, or has been given cause to ask.
    told: Option<Timestamp>,
    /// How often it has turned out to be older than that.
    corrections: u64,
}

impl ExtentSender {
    fn announce(&self) {
        let cursor = self.cursor.lock();
        let Some((cursor, room)) = *cursor else { return };
        let lag = *self.lag.borrow();
        let mut oldest = self.oldest.lock();
        if lag.waiting > 0 && lag.oldest.is_some_and(|at| oldest.told.is_none_or(|told| at < told)) {
            (oldest.told, oldest.corrections) = (lag.oldest, oldest.corrections + 1);
        }
        let current = Extent {
            end: LogPosition { seq: cursor.seq + lag.waiting, bytes: cursor.bytes + lag.waiting_bytes },
            readable: cursor.seq + lag.readable.min(lag.waiting).min(room),
            last_delayed: 0,
            inexact: lag.inexact,
            // An adapter that has stopped measuring has failed, and a request will find out how.
            revision: lag.revision + oldest.corrections + u64::from(self.lag.has_changed().is_err()),
            limit: lag.limit,
        };
        self.extent.send_if_modified(|extent| std::mem::replace(extent, current) != current);
    }

    async fn follow(self: Arc<Self>) {
        let mut lag = self.lag.clone();
        while lag.changed().await.is_ok() {
            self.announce();
        }
        self.announce();
    }
}

struct BrokerFeed {
    source: Box<dyn Source>,
    extent_sender: Arc<ExtentSender>,
    cursor: LogPosition,
    unacked_max: u64,
    /// Taken out during a call, so that one that fails or is dropped leaves the feed dead.
    unacked: Option<UnackedEvents>,
    reported: Option<Losses>,
    _follower: AbortOnDropHandle<()>,
}

/// Runs `work`, off the async threads if it `blocks`.
async fn with<T: Send + 'static>(
    mut unacked: UnackedEvents,
    blocks: bool,
    work: impl FnOnce(&mut UnackedEvents) -> Result<T> + Send + 'static,
) -> Result<(T, UnackedEvents)> {
    let run = move || Ok((work(&mut unacked)?, unacked));
    if blocks { blocking(run).await } else { run() }
}

impl BrokerFeed {
    fn begin(&mut self) -> Result<UnackedEvents> {
        self.unacked.take().ok_or_else(Error::feed_ended)
    }

    /// Ends a call. The feed stays usable, unless the source has become unavailable or was fenced.
    fn end<T>(&mut self, unacked: UnackedEvents, outcome: Result<T>) -> Result<T> {
        if !matches!(outcome, Err(Error::Unavailable(_) | Error::Fenced)) {
            *self.extent_sender.cursor.lock() = Some((self.cursor, self.room(&unacked)));
            self.unacked = Some(unacked);
        }
        self.extent_sender.announce();
        outcome
    }

    fn room(&self, unacked: &UnackedEvents) -> u64 {
        self.unacked_max.saturating_sub(unacked.count())
    }

    async fn take(&mut self, unacked: &mut UnackedEvents, max: usize) -> Result<Vec<Entry>> {
        let max = max.min(self.room(unacked).try_into().unwrap_or(usize::MAX));
        if max == 0 {
            return Ok(Vec::new());
        }
        *self.extent_sender.cursor.lock() = None;
        let received = self.source.take(max, Reads::BYTES_MAX).await?;
        let clock = clock::snapshot();
        let entries: Vec<_> =
            (self.cursor.seq..).zip(received).map(|(seq, one)| unacked.receive(seq, one, &clock)).collect();
        self.cursor.seq += entries.len() as u64;
        self.cursor.bytes += entries.iter().map(|entry| entry.row.size).sum::<u64>();
        Ok(entries)
    }

    /// Stores the request's dead letters, and leaves in the backlog the events of those that the broker refuses.
    async fn keep_letters(&mut self, request: &mut Request) -> Result<Option<Box<RefusedLetters>>> {
        let letters: Vec<_> = request.letters().collect();
        if letters.is_empty() {
            return Ok(None);
        }
        let refused: BTreeMap<usize, Error> = self.source.keep_letters(&letters).await?.into_iter().collect();
        let Some(error) = refused.values().next() else { return Ok(None) };
        let rows = request.put_off_letters(|index| refused.contains_key(&index));
        if rows.len() < refused.len() {
            return Err(error.clone());
        }
        Ok(Some(Box::new(RefusedLetters { rows, reason: error.to_string() })))
    }

    fn status(&mut self, unacked: &UnackedEvents) -> FeedStatus {
        let (totals, lag) = (self.source.totals(), *self.extent_sender.lag.borrow());
        let has_new_losses = self.reported.as_ref() != Some(&totals.losses);
        let oldest = lag.oldest.filter(|_| lag.waiting > 0);
        self.extent_sender.oldest.lock().told = oldest;
        FeedStatus {
            tally: totals.tally,
            losses: has_new_losses.then(|| self.reported.insert(totals.losses.clone()).clone()),
            cursor: self.cursor,
            has_deferred: false,
            oldest_unread: oldest.map(|stamp| clock::snapshot().steady_time_of(stamp)),
            oldest_shelved: unacked.earliest.shelved,
            next_timer: unacked.earliest.timer,
            added: Unfinished::default(),
        }
    }
}

#[async_trait]
impl Feed for BrokerFeed {
    async fn exchange(&mut self, mut request: Request) -> Result<Response> {
        let unacked = self.begin()?;
        let refused_letters = self.keep_letters(&mut request).await?;
        let Request { changes, losses, reads, .. } = request;
        let blocks = changes.iter().any(UnackedEvents::blocks_on);
        let (settlements, mut unacked) = with(unacked, blocks, |unacked| unacked.apply(changes)).await?;
        self.source.settle(settlements, losses).await?;
        let log = self.take(&mut unacked, reads.log).await?;

        let (ids, blocks) = (reads.find.clone(), unacked.blocks_to_read(&reads));
        let (mut response, unacked) = with(unacked, blocks, move |unacked| unacked.read(&reads)).await?;
        for (id, found) in ids.iter().zip(&mut response.found) {
            if matches!(found, Found::Unknown) {
                *found = self.source.find(id).await?;
                if let Found::Unread { published_at } = found {
                    *published_at = clock::snapshot().steady_time_of(*published_at);
                }
            }
        }
        let status = self.status(&unacked);
        self.end(unacked, Ok(Response { status, log, refused_letters, ..response }))
    }

    async fn seek(&mut self, to: SeekTo) -> Result<()> {
        let unacked = self.begin()?;
        self.source.seek(to).await.or_else(|error| self.end(unacked, Err(error)))
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        let unacked = self.begin()?;
        self.source.seek_back(to).await.or_else(|error| self.end(unacked, Err(error)))
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        let unacked = self.begin()?;
        let page = self.source.dead_letters(query).await;
        self.end(unacked, page)
    }

    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>> {
        let unacked = self.begin()?;
        let finished = self.source.finished(ids).await;
        self.end(unacked, finished)
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.source.repairs()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        let unacked = self.begin()?;
        // After any error, what is in memory may be ahead of the broker.
        let moved = self.source.repair(step, repairs).await?;
        self.end(unacked, Ok(moved))
    }

    async fn close(self: Box<Self>) {
        self.source.close().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_at_its_bound_shows_its_lag_and_nothing_to_read() {
        let (_lag, lag) = watch::channel(Lag { waiting: 50, readable: 20, ..Lag::default() });
        let (extent, cursor, oldest) = Default::default();
        let sender = ExtentSender { lag, extent, cursor, oldest };
        for (room, readable) in [(u64::MAX, 20), (3, 3), (0, 0)] {
            *sender.cursor.lock() = Some((LogPosition { seq: 100, bytes: 0 }, room));
            sender.announce();
            let extent = *sender.extent.borrow();
            assert_eq!((extent.end.seq, extent.readable), (150, 100 + readable));
        }
    }
}
