//! The state of one attached feed: what is in memory, and the changes on their way to the back end.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use super::eviction::Eviction;
use super::footprint::weight;
use super::lanes::Lanes;
use super::locate::Search;
use super::reading::SentReads;
use super::rejections::Rejections;
use super::spent::SpentEvents;
use super::unwritten::{Settlement, Unwritten};
use super::{FeedId, TopicFacts};
use crate::event::{Event, EventId};
use crate::feed::{
    Change, DeadLetter, Entry, EventRef, Extent, FeedStatus, InitialState, Lane, Rank, Request, Response, Row,
    Unfinished,
};
use crate::ledger::{Disposition, Loss, Losses, Tally};
use crate::time::Timestamp;

/// A point in the stream of changes, to ask later whether all before it is durable.
#[derive(Clone, Debug, Default)]
pub struct CommitPoint(Vec<(FeedId, u64, u64)>);

impl CommitPoint {
    pub(super) fn include(&mut self, feed: FeedId, generation: u64, request: u64) {
        if !self.0.contains(&(feed, generation, request)) {
            self.0.push((feed, generation, request));
        }
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = (FeedId, u64, u64)> {
        self.0.iter().copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Free to go out.
    Ready,
    /// Behind another event of its lane.
    Behind,
    /// With a consumer, or in half of a rejected batch.
    Out,
}

/// An unfinished event in memory.
pub(super) struct WindowEntry {
    pub row: Row,
    pub event: Arc<Event>,
    /// Whether the shelf has its row.
    pub stored: bool,
    pub stage: Stage,
    /// The memory that it takes. It is kept here so that counting need not fetch the event.
    pub weight: u64,
}

impl WindowEntry {
    pub fn new(Entry { row, event }: Entry, stored: bool) -> Self {
        Self { weight: weight(&event), row, event, stored, stage: Stage::Behind }
    }
}

/// The changes of one request, and what follows once they are durable.
#[derive(Default)]
pub(super) struct Commit {
    pub request: Request,
    /// How many of the changes are acks of pushes, which no caller waits for, and by when those must be sent.
    pub deferred_acks: Option<(usize, Timestamp)>,
    pub acks: super::AckTimes,
    /// Its acks were held back to gather, which is no time of the back end's.
    pub has_gathered: bool,
    /// What it makes of the events that were tried or parked, in case it fails.
    pub settlements: Vec<(EventId, Settlement)>,
    pub has_letters: bool,
    /// Lanes whose next event waits for this commit.
    pub frees: Vec<Lane>,
    /// Events that it finishes. The ledger shows them as unfinished until it is durable.
    pub finished: Unfinished,
    /// The same events, by how they ended.
    pub tally: Tally,
    /// The least `since` of the rows that it adds to the queue.
    pub oldest_shelved: Option<Timestamp>,
    /// Rows that it changes or deletes. The response to an earlier request may still hold old copies of them.
    pub touched: HashSet<Rank, foldhash::fast::FixedState>,
}

pub(super) struct AttachedFeed {
    pub topic: Arc<str>,
    pub facts: TopicFacts,
    pub extent: Extent,
    pub status: FeedStatus,
    pub losses: Losses,
    /// Every unfinished event that has been read, in memory or on the shelf.
    pub unfinished: Unfinished,
    pub window: BTreeMap<Rank, Box<WindowEntry>>,
    pub lanes: Lanes,
    /// The highest rank given out.
    pub top: Rank,
    /// While set, the rows ranked after it have yet to be sorted into lanes, and new events queue behind them.
    pub sorted_through: Option<Rank>,
    /// While set, the rows ranked after it have yet to meet a new `match` or filter.
    pub filtered_through: Option<Rank>,
    /// A timer is due, and may join the queue once all that was published before this time has been read.
    pub catch_up_to: Option<Timestamp>,
    pub eviction: Eviction,
    pub searches: VecDeque<Search>,
    pub next_commit: Commit,
    pub rejections: Rejections,
    /// The request in flight.
    pub sent: Option<(Commit, SentReads)>,
    /// How many requests have been answered.
    pub confirmed: u64,
    /// `status` is out of date, so a request is needed even with nothing to write or read.
    pub stale: bool,
    /// Its events were filtered or sorted by settings that no longer hold, so none goes out.
    pub is_outdated: bool,
    /// Events handed out since the last request, which is how many the next one must replace.
    pub recently_sent: usize,
    /// Events that failed before this do not wait for their retry.
    pub enabled_at: Timestamp,
    pub spent: Option<Box<SpentEvents>>,
    pub unwritten: Option<Box<Unwritten>>,
}

impl AttachedFeed {
    pub fn new(topic: Arc<str>, facts: TopicFacts, mut initial: InitialState) -> Self {
        let last_read = Rank::of(initial.status.cursor.seq.saturating_sub(1));
        Self {
            topic,
            facts,
            extent: initial.extent,
            losses: initial.status.losses.take().unwrap_or_default(),
            unfinished: initial.status.added,
            status: initial.status,
            window: BTreeMap::new(),
            lanes: Lanes::default(),
            top: initial.last_rank.unwrap_or_default().max(last_read),
            sorted_through: initial.last_rank.map(|_| Rank::default()),
            filtered_through: None,
            catch_up_to: None,
            eviction: Eviction::default(),
            searches: VecDeque::new(),
            next_commit: Commit::default(),
            rejections: Rejections::default(),
            sent: None,
            confirmed: 0,
            stale: false,
            is_outdated: false,
            recently_sent: 0,
            enabled_at: Timestamp::MIN,
            spent: None,
            unwritten: None,
        }
    }

    pub fn set_extent(&mut self, extent: Extent) {
        let first_unread = self.status.oldest_unread.is_none() && extent.end.seq > self.extent.end.seq;
        self.stale |= first_unread || extent.revision != self.extent.revision;
        self.extent = extent;
    }

    pub fn unread(&self) -> u64 {
        self.extent.end.seq.saturating_sub(self.status.cursor.seq)
    }

    pub fn unread_bytes(&self) -> u64 {
        if self.unread() == 0 { 0 } else { self.extent.end.bytes.saturating_sub(self.status.cursor.bytes) }
    }

    pub fn is_readable(&self) -> bool {
        self.extent.readable > self.status.cursor.seq
    }

    /// The number of the request that will carry a change made now.
    pub fn next_request_number(&self) -> u64 {
        self.confirmed + 1 + u64::from(self.sent.is_some())
    }

    /// The unsent changes, then those in flight.
    pub fn pending_commits(&self) -> impl Iterator<Item = &Commit> {
        std::iter::once(&self.next_commit).chain(self.sent.as_ref().map(|(commit, _)| commit))
    }

    /// Leaves out the rows of spent events, which are dated at the end of time, give or take a step of the clock.
    pub fn oldest_shelved(&self) -> Option<Timestamp> {
        let times = self.pending_commits().filter_map(|commit| commit.oldest_shelved).chain(self.status.oldest_shelved);
        times.min().filter(|since| since.as_micros() < Timestamp::MAX.as_micros() / 2)
    }

    /// Panics if the ledger is wrong now that `commit` is durable and the back end has answered.
    pub fn assert_ledger(&self, commit: &Commit, Response { status, log, .. }: &Response) {
        let read = log.iter().filter(|entry| entry.row.copy.is_none()).count() as u64;
        let passed = status.cursor.seq.saturating_sub(self.status.cursor.seq + read);
        self.status.tally.assert_commit(&commit.tally, passed, &status.tally);
        let (unfinished, lanes) = (self.unfinished, &self.lanes);
        let in_memory = self.window.len();
        let staged = lanes.ready.events + lanes.behind.events + lanes.out.events;
        assert!(staged == in_memory, "ledger: {in_memory} events are in memory, but {staged} are counted there");
        let untried = (lanes.ready.untried + lanes.behind.untried + lanes.out.untried) as u64;
        assert!(
            in_memory as u64 + unfinished.delayed <= unfinished.events
                && untried + unfinished.tried <= unfinished.events,
            "ledger: {in_memory} events are in memory, {untried} of them untried, which {unfinished:?} cannot hold"
        );
    }

    /// Gives an open event a row.
    pub fn shelve(&mut self, row: Row, event: Arc<Event>) {
        self.note_row(&row);
        self.next_commit.request.changes.push(Change::Shelve(Box::new(Entry { row, event })));
    }

    pub fn rewrite(&mut self, from: Rank, row: Row) {
        self.note_row(&row);
        self.next_commit.touched.insert(from);
        self.next_commit.request.changes.push(Change::Rewrite { from, row: Box::new(row) });
    }

    fn note_row(&mut self, row: &Row) {
        if !row.timer {
            self.next_commit.oldest_shelved =
                Some(self.next_commit.oldest_shelved.map_or(row.since, |since| since.min(row.since)));
        }
    }

    /// Takes an event, already out of memory, off the backlog.
    pub fn finish(&mut self, now: Timestamp, row: &Row, stored: bool, disposition: Disposition) {
        let event_ref = self.release_row(row, stored, disposition);
        self.next_commit.request.changes.push(Change::Finish { event_ref, disposition });
        if matches!(disposition, Disposition::Acked | Disposition::Discarded) {
            self.next_commit.settlements.push((row.id.clone(), Settlement::Finished(disposition)));
        } else if let Disposition::Lost(reason) = disposition {
            let losses = &mut self.next_commit.request.losses;
            if let Some(run) = losses.iter_mut().find(|run| run.reason == reason) {
                (run.count, run.last_id, run.at) = (run.count + 1, row.id.clone(), now);
            } else {
                let (topic, first_id, last_id) = (self.topic.to_string(), row.id.clone(), row.id.clone());
                losses.push(Loss { topic, reason, count: 1, first_id, last_id, at: now });
            }
        }
    }

    pub fn dead_letter(&mut self, row: &Row, stored: bool, letter: DeadLetter) {
        let event_ref = self.release_row(row, stored, Disposition::Dead);
        self.next_commit.request.changes.push(Change::DeadLetter { event_ref, letter: Box::new(letter) });
    }

    fn release_row(&mut self, row: &Row, stored: bool, disposition: Disposition) -> EventRef {
        self.next_commit.tally.count(disposition, 1);
        self.unfinished.remove(row);
        self.next_commit.finished.add(row);
        if stored {
            self.next_commit.touched.insert(row.rank);
        }
        EventRef::of(row, stored)
    }

    /// Shows a finished event as `pending` until its commit, since it was in flight.
    pub fn count_as_settling(&mut self, row: &Row) {
        self.next_commit.finished.tried += u64::from(row.tries.is_none());
    }
}
