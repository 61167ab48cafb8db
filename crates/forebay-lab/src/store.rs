//! A topic and its feeds in memory, keeping the same promises as a real back end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::event::{Event, NewEvent};
use forebay_core::feed::{
    Batch, Change, DeadLetter, Entry, Extent, FeedStatus, Found, InitialState, Lane, LogPosition, Rank, Reads, Request,
    Response, Route, Row, Seq, Unfinished,
};
use forebay_core::feed_state::{FeedState, ranks_named};
use forebay_core::ledger::{Disposition, Losses};
use forebay_core::order::partition_of;
use forebay_core::time::Timestamp;
use forebay_core::trim::{TrimBounds, trim_point};
use forebay_core::unstored::{Caps, Unstored};

/// A real back end returns an error where the simulation stops.
const VALID: &str = "the dispatcher's changes fit the feed's state";

/// A topic's events. An event's id is its seq.
#[derive(Clone, Debug)]
pub struct Log {
    pub partitions: u32,
    /// Each with the bytes of all the bodies before it.
    events: VecDeque<(Arc<Event>, u64)>,
    end: LogPosition,
    last_delayed: Seq,
}

impl Log {
    pub fn new(partitions: u32) -> Self {
        Self { partitions, events: VecDeque::new(), end: LogPosition { seq: 1, bytes: 0 }, last_delayed: 0 }
    }

    pub fn append(&mut self, now: Timestamp, event: NewEvent) -> Seq {
        let seq = self.end.seq;
        let spread = (seq % u64::from(self.partitions)) as u32;
        let partition = event.key.as_ref().map_or(spread, |key| partition_of(key, self.partitions));
        let mut event = event.stored(compact_str::ToCompactString::to_compact_string(&seq), partition, now);
        event.partitions = self.partitions;
        if event.deliver_at.is_some() {
            self.last_delayed = seq;
        }
        let bytes_before = self.end.bytes;
        self.end = LogPosition { seq: seq + 1, bytes: bytes_before + event.size() };
        self.events.push_back((Arc::new(event), bytes_before));
        seq
    }

    pub fn extent(&self) -> Extent {
        Extent { end: self.end, readable: self.end.seq, last_delayed: self.last_delayed, ..Extent::default() }
    }

    /// The oldest event held, or the end.
    pub fn first(&self) -> Seq {
        self.end.seq - self.events.len() as u64
    }

    /// The bytes of the bodies held.
    pub fn bytes(&self) -> u64 {
        self.end.bytes - self.position(self.first()).bytes
    }

    pub fn get(&self, seq: Seq) -> Option<&Arc<Event>> {
        self.events.get(seq.checked_sub(self.first())? as usize).map(|(event, _)| event)
    }

    pub fn position(&self, seq: Seq) -> LogPosition {
        self.events.get((seq - self.first()) as usize).map_or(self.end, |(_, bytes)| LogPosition { seq, bytes: *bytes })
    }

    /// Forgets what the real rule allows, given the lowest [`Feed::unfinished_from`] of the topic's feeds.
    pub fn trim(
        &mut self,
        now: Timestamp,
        retention: Option<Duration>,
        max_events: Option<u64>,
        finished: Option<Seq>,
    ) {
        let is_past = |event: &Event| retention.is_some_and(|retention| event.published_at + retention <= now);
        let past_retention = self.first() + self.events.partition_point(|(event, _)| is_past(event)) as u64;
        let over_caps = max_events.map_or(0, |max| self.end.seq.saturating_sub(max));
        let keep_from = trim_point(TrimBounds { past_retention, over_caps, finished });
        self.events.drain(..keep_from.saturating_sub(self.first()) as usize);
    }
}

/// One subscription's durable state on a [`Log`]. A request that it has answered is committed.
#[derive(Clone, Debug, Default)]
pub struct Feed {
    state: FeedState,
    /// The state at the last commit. A restart forgets what was read, passed over and deferred since.
    committed: FeedState,
    unstored: Unstored,
    /// Whether it takes up [`Request::may_defer`], as the embedded store and PostgreSQL do.
    pub defers: bool,
    /// How many requests it has committed.
    pub commits: u64,
    rows: BTreeMap<Rank, Row>,
    by_lane: BTreeSet<(Lane, Rank)>,
    by_age: BTreeSet<(Timestamp, Rank)>,
    timers: BTreeSet<(Timestamp, Rank)>,
    by_seq: BTreeSet<(Seq, Rank)>,
    losses: Losses,
    dead: Vec<(Seq, DeadLetter)>,
    copies: BTreeMap<u64, Arc<Event>>,
    copies_made: u64,
    added: Unfinished,
}

impl Feed {
    /// A feed whose first event will be `start`.
    pub fn new(start: Seq) -> Self {
        let cursor = LogPosition { seq: start, bytes: 0 };
        Self { state: FeedState::new(cursor), committed: FeedState::new(cursor), ..Self::default() }
    }

    /// Attaches the feed, as after a restart.
    pub fn attach(&mut self, log: &Log) -> InitialState {
        self.state = self.committed.clone();
        for seq in self.state.open.clone().into_iter().flatten() {
            let event = log.get(seq).expect("an open event is never trimmed");
            // Here the commit that follows a read always shelves what is not yet due.
            let row = self.state.shelve_open(seq, event, Timestamp::MAX).expect(VALID);
            self.insert(row);
        }
        self.save();
        self.added = self.state.shelved;
        let last_rank = self.rows.values().rev().find(|row| !row.timer).map(|row| row.rank);
        InitialState { status: self.status(log, true), extent: log.extent(), last_rank }
    }

    pub fn exchange(&mut self, log: &Log, mut request: Request) -> Response {
        request.may_defer &= self.defers;
        if self.unstored.begin(&mut self.state, &mut request, log.end, Caps::default).expect(VALID) {
            self.commit(&request.changes);
        }
        let has_losses = !request.losses.is_empty();
        request.losses.into_iter().for_each(|loss| self.losses.record(loss));

        let reads = request.reads;
        let mut budget = Reads::BYTES_MAX;
        let queue = self.rows.range((Bound::Excluded(reads.queue_after), Bound::Unbounded)).map(|(_, row)| row);
        let queue = self.batch(log, queue.filter(|row| !row.timer), reads.queue, &mut budget);
        let lanes = reads.lanes.iter().map(|read| {
            let range = (Bound::Excluded((read.lane, read.after)), Bound::Included((read.lane, read.through)));
            self.batch(log, self.by_lane.range(range).map(|(_, rank)| &self.rows[rank]), read.max, &mut budget)
        });
        let lanes = lanes.collect();
        let row = |(_, rank): &(Timestamp, Rank)| self.rows[rank].clone();
        let timers = self.timers.iter().take(reads.timers).take_while(|(due, _)| *due <= reads.timers_until);
        let (timers, oldest) = (timers.map(row).collect(), self.by_age.iter().take(reads.oldest).map(row).collect());
        let read = self.read_log(log, reads.route.as_deref(), reads.log, budget);
        let found = reads.find.iter().map(|id| self.find(log, id)).collect();
        let status = self.status(log, has_losses);
        Response { status, log: read, queue, lanes, timers, oldest, found, refused_letters: None }
    }

    /// Moves to `seq`. The feed must then be attached afresh.
    pub fn seek(&mut self, log: &Log, seq: Seq) {
        self.attach(log);
        let seq = seq.clamp(log.first(), log.end.seq);
        let left = self.rows.values().filter(|row| row.seq < seq || row.copy.is_some()).count() as u64;
        let passed = self.state.restart_at(log.position(seq)).into_iter().map(|seqs| seqs.end - seqs.start);
        self.state.count(Disposition::Skipped, left + passed.sum::<u64>()).expect(VALID);
        let Self { state, losses, dead, copies_made, defers, commits, .. } = std::mem::take(self);
        *self = Self { state, losses, dead, copies_made, defers, commits, ..Self::default() };
        self.save();
    }

    /// Returns every dead letter to the backlog, and says how many.
    pub fn redrive(&mut self, now: Timestamp) -> u64 {
        let count = self.dead.len() as u64;
        for (seq, letter) in std::mem::take(&mut self.dead) {
            self.copies_made += 1;
            self.committed.redrive(seq, self.copies_made, &letter.event, now).expect(VALID);
            let row = self.state.redrive(seq, self.copies_made, &letter.event, now).expect(VALID);
            self.copies.insert(self.copies_made, letter.event);
            self.added.add(&row);
            self.insert(row);
        }
        count
    }

    pub fn dead_letters(&self) -> impl Iterator<Item = &DeadLetter> {
        self.dead.iter().map(|(_, letter)| letter)
    }

    /// The log must keep everything from here on.
    pub fn unfinished_from(&self) -> Seq {
        self.committed.first_needed(self.by_seq.first().map(|(seq, _)| *seq))
    }

    fn commit(&mut self, changes: &[Change]) {
        let deleted = ranks_named(changes).filter_map(|rank| self.delete(rank)).collect();
        let writes = self.state.apply(changes, deleted).expect(VALID);
        writes.rows.into_iter().for_each(|row| self.insert(row.into_owned()));
        writes.unused_copies.iter().for_each(|copy| _ = self.copies.remove(copy));
        self.dead.extend(writes.dead_letters.into_iter().map(|(seq, letter)| (seq, letter.clone())));
        self.commits += 1;
        self.save();
    }

    fn save(&mut self) {
        (self.committed, self.unstored) = (self.state.clone(), Unstored::new(&self.state, false));
    }

    fn insert(&mut self, row: Row) {
        if row.timer {
            self.timers.insert((row.since, row.rank));
        } else {
            self.by_age.insert((row.since, row.rank));
            self.by_lane.insert((row.lane, row.rank));
        }
        if row.copy.is_none() {
            self.by_seq.insert((row.seq, row.rank));
        }
        assert!(self.rows.insert(row.rank, row).is_none(), "a rank is given out once");
    }

    fn delete(&mut self, rank: Rank) -> Option<Row> {
        let row = self.rows.remove(&rank)?;
        self.timers.remove(&(row.since, rank));
        self.by_age.remove(&(row.since, rank));
        self.by_lane.remove(&(row.lane, rank));
        self.by_seq.remove(&(row.seq, rank));
        Some(row)
    }

    fn entry(&self, log: &Log, row: &Row) -> Entry {
        let event = row.copy.map_or_else(|| log.get(row.seq), |copy| self.copies.get(&copy));
        Entry { row: row.clone(), event: event.expect("a shelved event is never trimmed").clone() }
    }

    fn batch<'a>(&self, log: &Log, rows: impl Iterator<Item = &'a Row>, max: usize, budget: &mut u64) -> Batch {
        let mut entries = Vec::new();
        if max == 0 {
            return Batch::default();
        }
        for row in rows {
            if entries.len() == max || *budget == 0 {
                return Batch { entries, complete: false };
            }
            *budget = budget.saturating_sub(row.size);
            entries.push(self.entry(log, row));
        }
        Batch { entries, complete: true }
    }

    fn read_log(&mut self, log: &Log, route: Option<&Route>, max: usize, mut budget: u64) -> Vec<Entry> {
        let (mut entries, from) = (Vec::new(), self.state.cursor.seq);
        let seq_at = |index: usize| match route {
            Some(route) => route.matches.get(index).map(|position| position.seq),
            None => Some(from + index as u64),
        };
        while let Some(seq) = seq_at(entries.len()).filter(|_| entries.len() < max && budget > 0)
            && let Some(event) = log.get(seq)
        {
            budget = budget.saturating_sub(event.size());
            entries.push(Entry { row: Row::fresh(seq, event), event: event.clone() });
        }
        if let Some(route) = route {
            self.state.read_routed(route, entries.len()).expect(VALID);
        } else if !entries.is_empty() {
            self.state.read_to(log.position(from + entries.len() as u64));
        }
        entries
    }

    fn find(&self, log: &Log, id: &str) -> Found {
        let Ok(seq) = id.parse::<Seq>() else { return Found::Unknown };
        if self.state.open.contains(&seq) {
            Found::Open
        } else if let Some(row) = self.rows.values().find(|row| row.seq == seq) {
            Found::Shelved(Box::new(self.entry(log, row)))
        } else if let Some(event) = log.get(seq).filter(|_| seq >= self.state.cursor.seq) {
            Found::Unread { published_at: event.published_at }
        } else if let Some((_, letter)) = self.dead.iter().find(|(dead, _)| *dead == seq) {
            Found::Dead(Box::new(letter.clone()))
        } else if seq < self.state.cursor.seq {
            Found::Finished(None)
        } else {
            Found::Unknown
        }
    }

    fn status(&mut self, log: &Log, with_losses: bool) -> FeedStatus {
        FeedStatus {
            tally: self.state.tally,
            losses: with_losses.then(|| self.losses.clone()),
            cursor: log.position(self.state.cursor.seq),
            oldest_unread: log.get(self.state.cursor.seq).map(|event| event.published_at),
            oldest_shelved: self.by_age.first().map(|(since, _)| *since),
            next_timer: self.timers.first().map(|(due, _)| *due),
            added: std::mem::take(&mut self.added),
            has_deferred: self.unstored.has_rejections(),
        }
    }
}
