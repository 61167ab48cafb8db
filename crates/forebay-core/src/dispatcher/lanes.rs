//! Order. Events that share a value form a lane: its head is the only one that may go out, a few more wait in memory,
//! and the rest wait on the shelf. A lane whose head has failed leaves memory altogether until the retry is due.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use super::Map;
use super::attached_feed::{AttachedFeed, Stage, WindowEntry};
use super::search_pace::SearchPace;
use crate::event::Event;
use crate::event::EventId;
use crate::feed::{Lane, LaneRead, Rank, Row};
use crate::stats::Blocker;
use crate::time::Timestamp;

/// The most lanes that one feed keeps; with this many failing at once, later events wait their turn.
pub(super) const LANES_MAX: usize = 100_000;
/// The memory that a lane takes, and what more it takes while it waits for a retry.
const LANE_BYTES: u64 = 256;
const SLEEPER_BYTES: u64 = 384;
pub(super) const SLEEPING_LANE_BYTES: u64 = LANE_BYTES + SLEEPER_BYTES;

#[derive(Default)]
pub(super) struct LaneState {
    head: Option<Rank>,
    behind: VecDeque<Rank>,
    /// The last head's settlement is not yet durable.
    settling: bool,
    asleep_until: Option<Timestamp>,
    /// The ranks, exclusive to inclusive, between which its rows are only on the shelf.
    shelved: Option<(Rank, Rank)>,
    load: Load,
    /// Its unfinished events that have been sorted so far.
    pub depth: u64,
    /// The `order_by` value, for findings. It is set once the lane has more than one event.
    pub value: Option<Box<str>>,
    pub failing: Option<Box<Blocker>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Load {
    #[default]
    Idle,
    Wanted,
    Asked,
}

#[derive(Clone, Copy, Default)]
pub(super) struct StageCount {
    pub events: usize,
    pub untried: usize,
    /// The memory that they take.
    pub bytes: u64,
}

/// Untried events and retries are kept apart, so that a crowd of retries cannot hide the others.
#[derive(Default)]
pub(super) struct ByTries<T> {
    pub untried: T,
    pub retries: T,
}

impl<T> ByTries<T> {
    pub fn of(&mut self, is_retry: bool) -> &mut T {
        if is_retry { &mut self.retries } else { &mut self.untried }
    }
}

impl ByTries<VecDeque<Lane>> {
    pub fn len(&self) -> usize {
        self.untried.len() + self.retries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    pub states: Map<Lane, LaneState>,
    /// The ranks of the ready events, lowest first. Some may no longer be ready.
    ready_ranks: ByTries<BinaryHeap<Reverse<Rank>>>,
    sleepers: BTreeSet<(Timestamp, Lane)>,
    /// Lanes that want rows from the shelf.
    pub wanting_rows: ByTries<VecDeque<Lane>>,
    pub ready: StageCount,
    pub behind: StageCount,
    pub out: StageCount,
    /// Events in memory that also have a row.
    pub stored: usize,
    /// The count of partitions that the lanes are sorted by.
    pub layout: u32,
    /// The next event was published after the topic gained partitions, and waits until every lane is empty.
    pub at_barrier: bool,
    pub search: SearchPace,
    /// The weight of the heaviest event that was unloaded for lack of memory, until an event goes out.
    pub heaviest_unloaded: u64,
}

impl Lanes {
    fn count(&mut self, stage: Stage) -> &mut StageCount {
        match stage {
            Stage::Ready => &mut self.ready,
            Stage::Behind => &mut self.behind,
            Stage::Out => &mut self.out,
        }
    }

    fn count_in(&mut self, window_entry: &WindowEntry) {
        self.stored += usize::from(window_entry.stored);
        let count = self.count(window_entry.stage);
        count.events += 1;
        count.untried += usize::from(window_entry.row.tries.is_none());
        count.bytes += window_entry.weight;
        if window_entry.stage == Stage::Ready {
            self.ready_ranks.of(window_entry.row.tries.is_some()).push(Reverse(window_entry.row.rank));
        }
    }

    fn count_out(&mut self, window_entry: &WindowEntry) {
        self.stored -= usize::from(window_entry.stored);
        let count = self.count(window_entry.stage);
        count.events -= 1;
        count.untried -= usize::from(window_entry.row.tries.is_none());
        count.bytes -= window_entry.weight;
    }

    pub fn event_bytes(&self) -> u64 {
        self.ready.bytes + self.behind.bytes + self.out.bytes
    }

    pub fn state_bytes(&self) -> u64 {
        self.states.len() as u64 * LANE_BYTES + self.sleepers.len() as u64 * SLEEPER_BYTES
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.sleepers.first().map(|(at, _)| *at)
    }

    fn want_rows(&mut self, lane: Lane) {
        let wants_rows = |state: &&mut LaneState| state.behind.is_empty() && state.shelved.is_some();
        if let Some(state) = self.states.get_mut(&lane).filter(wants_rows).filter(|state| state.load == Load::Idle) {
            state.load = Load::Wanted;
            self.wanting_rows.of(state.failing.is_some()).push_back(lane);
        }
    }
}

/// The rank just below `rank`, for reading from `rank` on.
fn before(rank: Rank) -> Rank {
    match rank.turn {
        0 => Rank { seq: rank.seq.saturating_sub(1), turn: i64::MAX.unsigned_abs() },
        turn => Rank { seq: rank.seq, turn: turn - 1 },
    }
}

impl AttachedFeed {
    fn insert(&mut self, window_entry: Box<WindowEntry>) {
        self.lanes.count_in(&window_entry);
        self.window.insert(window_entry.row.rank, window_entry);
    }

    /// Takes an event out of memory, leaving its lane as it is.
    pub fn remove(&mut self, rank: Rank) -> Option<Box<WindowEntry>> {
        let window_entry = self.window.remove(&rank)?;
        self.lanes.count_out(&window_entry);
        Some(window_entry)
    }

    pub fn set_stage(&mut self, rank: Rank, stage: Stage) -> Option<&WindowEntry> {
        let window_entry = self.window.get_mut(&rank)?;
        // It is nearly always the first in the heap, and popping it now saves a later look-up.
        let ready_ranks = self.lanes.ready_ranks.of(window_entry.row.tries.is_some());
        if ready_ranks.peek() == Some(&Reverse(rank)) {
            ready_ranks.pop();
        }
        self.lanes.count_out(window_entry);
        window_entry.stage = stage;
        self.lanes.count_in(window_entry);
        Some(window_entry)
    }

    /// Puts an event at the back of its lane: in memory if it is the head or there is `room`, or else on the shelf.
    /// `value` gives what findings call the lane.
    pub fn join(
        &mut self,
        now: Timestamp,
        mut window_entry: Box<WindowEntry>,
        value: impl FnOnce(&Event) -> Option<String>,
        room: bool,
    ) {
        let (rank, lane) = (window_entry.row.rank, window_entry.row.lane);
        if lane == Lane::NONE {
            window_entry.stage = Stage::Ready;
            return self.insert(window_entry);
        }
        let state = self.lanes.states.entry(lane).or_default();
        state.depth += 1;
        let is_free = state.head.is_none() && !state.settling && state.shelved.is_none();
        if is_free && window_entry.row.tries.is_none() {
            state.head = Some(rank);
            window_entry.stage = Stage::Ready;
            return self.insert(window_entry);
        }
        if state.value.is_none() {
            state.value = value(&window_entry.event).map(Into::into);
        }
        if state.shelved.is_none() && (room || is_free) {
            state.behind.push_back(rank);
            window_entry.stage = Stage::Behind;
            self.insert(window_entry);
            return self.advance(now, lane);
        }
        state.shelved = Some((state.shelved.map_or(before(rank), |(after, _)| after), rank));
        self.lanes.search.spilled += usize::from(state.failing.is_none());
        if !window_entry.stored {
            self.shelve(window_entry.row, window_entry.event);
        }
    }

    /// The event at the head of this row's lane, if that is another.
    pub fn ahead_of(&self, row: &Row) -> Option<EventId> {
        let state = self.lanes.states.get(&row.lane).filter(|_| !row.timer)?;
        let in_memory = state.head.and_then(|rank| self.window.get(&rank)).map(|window_entry| &window_entry.row.id);
        in_memory.or(state.failing.as_ref().map(|failing| &failing.id)).filter(|id| **id != row.id).cloned()
    }

    /// Makes a lane's next event its head, unless the lane has one, or waits for a commit or a retry.
    fn advance(&mut self, now: Timestamp, lane: Lane) {
        let Some(state) = self.lanes.states.get_mut(&lane) else { return };
        if state.head.is_some() || state.settling || state.asleep_until.is_some() {
            return;
        }
        state.head = state.behind.pop_front();
        match state.head {
            Some(rank) => {
                self.lanes.search.note_progress(now);
                let enabled_at = self.enabled_at;
                let tries = self.set_stage(rank, Stage::Ready).and_then(|window_entry| window_entry.row.tries.as_ref());
                if tries.is_some_and(|tries| tries.retry_at > now && tries.last_at >= enabled_at)
                    && let Some(window_entry) = self.remove(rank)
                {
                    self.sleep(&window_entry.row);
                }
            }
            None if state.shelved.is_some() => self.lanes.want_rows(lane),
            None => drop(self.lanes.states.remove(&lane)),
        }
    }

    /// Empties a lane onto the shelf until its head's retry is due. The head has a row, and has left memory.
    pub fn sleep(&mut self, head: &Row) {
        let Some(tries) = &head.tries else { return };
        let state = self.lanes.states.entry(head.lane).or_default();
        let behind = std::mem::take(&mut state.behind);
        let last = state.shelved.map(|(_, through)| through).or(behind.back().copied()).unwrap_or(head.rank);
        state.shelved = Some((before(head.rank), last));
        (state.head, state.load, state.asleep_until) = (None, Load::Idle, Some(tries.retry_at));
        state.depth = state.depth.max(1);
        let since = state
            .failing
            .as_ref()
            .filter(|failing| failing.id == head.id)
            .map_or(tries.last_at, |failing| failing.since);
        state.failing = Some(Box::new(Blocker {
            id: head.id.clone(),
            value: String::new(),
            attempts: tries.attempts,
            tries: tries.count,
            error: tries.error.chars().take(200).collect(),
            cause: tries.cause,
            status: tries.status,
            waiting: 0,
            since,
            failed_at: tries.last_at,
        }));
        self.lanes.sleepers.insert((tries.retry_at, head.lane));
        for rank in behind {
            if let Some(window_entry) = self.remove(rank).filter(|window_entry| !window_entry.stored) {
                self.shelve(window_entry.row, window_entry.event);
            }
        }
    }

    /// Puts every event on the shelf and forgets the lanes, as if the feed had just been attached. No event may be out,
    /// and no request in flight. Returns the weight of the heaviest.
    pub fn unload(&mut self) -> u64 {
        if self.window.is_empty() && self.lanes.states.is_empty() {
            return 0;
        }
        self.lanes = Lanes { layout: self.lanes.layout, ..Lanes::default() };
        self.sorted_through = Some(Rank::default());
        let mut heaviest = 0;
        for window_entry in std::mem::take(&mut self.window).into_values() {
            heaviest = heaviest.max(window_entry.weight);
            if !window_entry.stored {
                self.shelve(window_entry.row, window_entry.event);
            }
        }
        heaviest
    }

    pub fn wake_lanes(&mut self, now: Timestamp) {
        while let Some(&(_, lane)) = self.lanes.sleepers.first().filter(|(at, _)| *at <= now) {
            self.lanes.sleepers.pop_first();
            self.wake_lane(now, lane);
        }
    }

    pub fn wake_all_lanes(&mut self, now: Timestamp) {
        for (_, lane) in std::mem::take(&mut self.lanes.sleepers) {
            self.wake_lane(now, lane);
        }
    }

    fn wake_lane(&mut self, now: Timestamp, lane: Lane) {
        if let Some(state) = self.lanes.states.get_mut(&lane) {
            state.asleep_until = None;
        }
        self.advance(now, lane);
    }

    /// Takes a finished event out of its lane. After a `settlement` (an ack or a last failure) the next event waits
    /// for the commit, so that a crash cannot deliver this one again after it. There is no such wait for an event that a
    /// rule gave up: after a crash it would be given up again, and a lane that is losing events would never deliver.
    pub fn leave_lane(&mut self, now: Timestamp, row: &Row, settlement: bool) {
        let is_sorted = !row.timer && self.sorted_through.is_none_or(|sorted| row.rank <= sorted);
        let Some(state) = self.lanes.states.get_mut(&row.lane).filter(|_| is_sorted) else { return };
        state.depth = state.depth.saturating_sub(1);
        let was_failing = state.failing.take_if(|failing| failing.id == row.id).is_some();
        let woken = state.asleep_until.take_if(|_| was_failing);
        let was_head = state.head.take_if(|head| *head == row.rank).is_some() || woken.is_some();
        if let Ok(index) = state.behind.binary_search(&row.rank) {
            state.behind.remove(index);
        }
        if settlement && was_head {
            state.settling = true;
            self.next_commit.frees.push(row.lane);
            // The same request that commits the settlement can bring the next events.
            self.lanes.want_rows(row.lane);
        }
        if let Some(at) = woken {
            self.lanes.sleepers.remove(&(at, row.lane));
        }
        self.advance(now, row.lane);
    }

    pub fn free_lane(&mut self, now: Timestamp, lane: Lane) {
        if let Some(state) = self.lanes.states.get_mut(&lane) {
            state.settling = false;
        }
        self.advance(now, lane);
    }

    /// The read that a lane asked for, unless it no longer needs rows.
    pub fn lane_read(&mut self, lane: Lane, max: usize) -> Option<LaneRead> {
        let state = self.lanes.states.get_mut(&lane).filter(|state| state.load == Load::Wanted)?;
        let (after, through) = state.shelved?;
        state.load = Load::Asked;
        // What follows a head that may fail again would only go back to the shelf.
        Some(LaneRead { lane, after, through, max: if state.failing.is_some() { 1 } else { max } })
    }

    /// Whether the lane still wants what `read` brings; it does not if it fell asleep meanwhile.
    pub fn awaits(&self, read: &LaneRead) -> bool {
        self.lanes.states.get(&read.lane).is_some_and(|state| state.load == Load::Asked)
    }

    /// Takes in a lane's rows, which were read up to the rank `loaded`.
    pub fn load_lane(&mut self, now: Timestamp, lane: Lane, entries: Vec<WindowEntry>, loaded: Rank) {
        let Some(state) = self.lanes.states.get_mut(&lane) else { return };
        state.load = Load::Idle;
        state.shelved = state.shelved.map(|(_, through)| (loaded, through)).filter(|(after, through)| after < through);
        state.behind.extend(entries.iter().map(|window_entry| window_entry.row.rank));
        entries.into_iter().for_each(|window_entry| self.insert(Box::new(window_entry)));
        self.advance(now, lane);
    }

    /// The ready event of lowest rank, among the untried ones or among all.
    pub fn first_ready(&mut self, with_retries: bool) -> Option<&WindowEntry> {
        let (ranks, window) = (&mut self.lanes.ready_ranks, &self.window);
        let mut first_of = |is_retry: bool| {
            let ranks = ranks.of(is_retry);
            while let Some(Reverse(rank)) = ranks.peek() {
                match window.get(rank) {
                    Some(entry) if entry.stage == Stage::Ready && entry.row.tries.is_some() == is_retry => {
                        return Some(&**entry);
                    }
                    _ => ranks.pop(),
                };
            }
            None
        };
        let (untried, retry) = (first_of(false), first_of(true));
        untried.into_iter().chain(retry.filter(|_| with_retries)).min_by_key(|entry| entry.row.rank)
    }
}
