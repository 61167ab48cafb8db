//! What to ask the back end for. Nothing is read for its own sake: only for a consumer that has room, or because a
//! rule must see the events now.

use super::attached_feed::{AttachedFeed, Commit};
use super::footprint::{Room, weight};
use super::lanes::LANES_MAX;
use super::{Dispatcher, FeedId, Policy};
use crate::feed::{Change, LaneRead, Reads, Request, Seq};
use crate::order::OrderBy;
use crate::settings::{Mode, Overflow};
use crate::stats::CircuitState;
use crate::time::Timestamp;

/// Events at a time when reading for a rule, or past keys that are busy.
pub(super) const BULK_READ: usize = 1000;
const READ_AHEAD_MAX: usize = 20_000;
const LANE_READ_MAX: usize = 64;

/// What the consumer could take from one feed.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    /// How many ready events to keep.
    pub ahead: usize,
    /// How many it could take this instant.
    pub now: usize,
    pub room: Room,
    /// The breaker is half open, and its probe should be an untried event.
    pub is_probing: bool,
}

/// What a request asked for, which is needed to take in its response.
#[derive(Default)]
pub(super) struct SentReads {
    pub lanes: Vec<LaneRead>,
    /// Whether it reads for the consumer, and if so whether past a full window.
    pub fill: Option<Fill>,
    /// How many events from the log were asked for in order to be kept in memory.
    pub keep: usize,
    pub queue: bool,
    /// The rows of the queue are read for a new filter, and stay unsorted.
    pub only_filters: bool,
    pub oldest: usize,
    pub timers: usize,
    pub searches: usize,
    /// Where the log was known to end.
    pub end: Seq,
    /// The memory that the request and its response are expected to take.
    pub bytes: u64,
    pub sent_at: Timestamp,
    /// `match`, `filter` or `order_by` has changed since it was sent.
    pub is_outdated: bool,
}

impl SentReads {
    /// Whether it reads for the consumer.
    pub fn brings_events(&self) -> bool {
        self.fill.is_some() || !self.lanes.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fill {
    /// The next events, which fit in the window.
    Near,
    /// A search past busy keys.
    Far,
}

impl Dispatcher {
    /// The next request for a feed that has none in flight.
    pub fn poll_request(&mut self, now: Timestamp) -> Option<(FeedId, Request)> {
        self.unload_outdated();
        self.fit_windows(now);
        let settings = &self.rules.settings;
        // `drop-newest` judges events as they are read, so several topics must be read in the order of their events.
        let shares_bound = self.feeds.len() > 1 && settings.is_bounded();
        let over_bound = settings.overflow == Overflow::DropNewest && (shares_bound || self.excess() > 0);
        let (spare, mut lacks_memory) = (self.spare_bytes(), false);
        // The feed whose turn it is to deliver has the first claim on memory.
        let request = (self.next_feed..self.feeds.len()).chain(0..self.next_feed).find_map(|id| {
            let mut demand = self.demand(now, id);
            let attached = self.feeds[id].attached.as_mut().filter(|attached| attached.sent.is_none())?;
            if attached.recently_sent > 0 {
                attached.lanes.heaviest_unloaded = 0;
            }
            if demand.ahead > 0 && attached.has_more() && attached.expected_weight() > spare {
                (demand.ahead, demand.now, lacks_memory) = (0, 0, true);
            }
            Some((id, attached.request(now, &self.rules, demand, over_bound)?))
        });
        if request.is_none() {
            self.note_requests_made(now, lacks_memory);
        }
        request
    }

    /// Whether news of more events could change anything. If not, the driver need only pass it in before a report.
    pub fn awaits_events(&self, now: Timestamp, id: FeedId) -> bool {
        self.feeds[id].attached.as_ref().is_some_and(|attached| {
            let is_fed = attached.is_readable() && attached.status.oldest_unread.is_some();
            !is_fed || self.rules.settings.is_bounded() || self.demand(now, id).ahead > 0
        })
    }

    /// Whether a request in flight may make events ready. `soon` leaves out a search past busy keys, which can be long.
    pub fn expects_events(&self, soon: bool) -> bool {
        let mut attached_feeds = self.feeds.iter().filter_map(|feed| feed.attached.as_ref());
        attached_feeds.any(|attached| {
            let Some((next_commit, sent_reads)) = &attached.sent else { return false };
            let filling = sent_reads.fill == Some(Fill::Near) || !sent_reads.lanes.is_empty();
            let freeing = !next_commit.frees.is_empty() || !attached.next_commit.frees.is_empty();
            filling || freeing || attached.is_outdated || (!soon && (attached.has_more() || sent_reads.timers > 0))
        })
    }

    pub(super) fn demand(&self, now: Timestamp, id: FeedId) -> Demand {
        let room = self.room(now);
        let Some(attached) = self.feeds[id].attached.as_ref().filter(|_| !self.is_idle(now)) else {
            return Demand { room, ..Demand::default() };
        };
        let settings = &self.rules.settings;
        let limit = self.concurrency() as usize;
        let free = limit.saturating_sub(self.slots_taken as usize);
        let (wanted, at_once) = match self.mode {
            Mode::Pull => (self.pull_size.min(limit), self.pull_size.min(free)),
            Mode::Push | Mode::Handler => (limit * self.push_batch(), free * self.push_batch()),
        };
        // Reading ahead by two round trips to the back end only sustains the present pace. A third speeds up a consumer
        // that is waiting for reads, but not one whose events are waiting behind their keys.
        let rounds = if self.mode == Mode::Pull || attached.lanes.behind.events > 0 { 2 } else { 3 };
        let ahead = (2 * wanted).max(rounds * attached.recently_sent).max(settings.batch_size as usize);
        let ahead = ahead.min(READ_AHEAD_MAX);
        let is_closed = self.breaker.state(now) == CircuitState::Closed;
        Demand { ahead, now: if is_closed { at_once.min(ahead) } else { 1 }, room, is_probing: !is_closed }
    }
}

impl AttachedFeed {
    fn request(&mut self, now: Timestamp, rules: &Policy, demand: Demand, over_bound: bool) -> Option<Request> {
        let mut reads = Reads::default();
        let mut sent_reads = SentReads::default();
        self.plan_fill(now, rules, demand, &mut reads, &mut sent_reads);
        self.plan_filtering(demand, &mut reads, &mut sent_reads);
        self.plan_lanes(demand, &mut reads);
        self.plan_spent(now, demand, &mut reads);
        if self.is_readable() && (over_bound || self.must_see_all(rules)) {
            reads.log = reads.log.max(BULK_READ);
        }
        if self.status.next_timer.is_some_and(|due| due <= now) {
            (reads.timers, reads.timers_until) = (BULK_READ, now);
        }
        self.plan_eviction(now, rules, demand, &mut reads, &mut sent_reads);
        reads.log = reads.log.min(self.events_in(demand.room.rule_read));
        if self.catch_up_to.is_none() || !self.is_readable() {
            reads.find = self.searches.iter().map(|search| search.id.clone()).collect();
        }
        // A read of the shelf must see the changes; a read of the log need not.
        let sends_changes = reads.touch_shelf() || !self.may_gather(now, rules, demand);
        self.next_commit.has_gathered |= !sends_changes;
        let may_defer = self.rejections.may_wait(now, rules);
        self.stale |= self.status.has_deferred && !may_defer;
        if reads.is_empty() && (self.next_commit.request.changes.is_empty() || !sends_changes) && !self.stale {
            return None;
        }
        reads.copies_after = Some(self.top);
        (self.stale, self.recently_sent) = (false, 0);
        (sent_reads.oldest, sent_reads.timers, sent_reads.searches) = (reads.oldest, reads.timers, reads.find.len());
        (sent_reads.queue, sent_reads.end) = (reads.queue > 0, self.extent.end.seq);
        sent_reads.lanes.clone_from(&reads.lanes);
        let mut next_commit = if sends_changes { std::mem::take(&mut self.next_commit) } else { Commit::default() };
        let request = Request { reads, may_defer, ..std::mem::take(&mut next_commit.request) };
        sent_reads.sent_at = now;
        sent_reads.bytes = self.request_bytes(&request);
        self.sent = Some((next_commit, sent_reads));
        Some(request)
    }

    /// Whether the log or the shelf has events that could be read for the consumer.
    pub fn has_more(&self) -> bool {
        self.is_readable() || self.sorted_through.is_some() || !self.lanes.wanting_rows.is_empty()
    }

    /// How much one read for the consumer may bring.
    fn read_bytes(&self, demand: Demand) -> u64 {
        demand.room.window.saturating_sub(self.lanes.ready.bytes).max(demand.room.window / 2)
    }

    /// About how many events fit in `bytes`; at least one.
    pub fn events_in(&self, bytes: u64) -> usize {
        (bytes / self.expected_weight()).max(1) as usize
    }

    fn request_bytes(&self, Request { changes, reads, .. }: &Request) -> u64 {
        let carried = changes.iter().map(|change| match change {
            Change::Shelve(entry) => weight(&entry.event),
            Change::DeadLetter { letter, .. } => weight(&letter.event),
            Change::Rewrite { .. } | Change::Finish { .. } => 0,
        });
        let from_shelf = reads.queue + reads.lanes.iter().map(|read| read.max).sum::<usize>();
        let events = (reads.log as u64).min(self.unread()) + (from_shelf as u64).min(self.unfinished.events);
        carried.sum::<u64>() + events * self.expected_weight()
    }

    /// Whether the unsent changes are all acks that nothing waits on yet: no caller, publisher or idle consumer.
    fn may_gather(&self, now: Timestamp, rules: &Policy, demand: Demand) -> bool {
        let Some((acks, send_by)) = self.next_commit.deferred_acks else { return false };
        let holds_keys = !self.next_commit.frees.is_empty() && 2 * self.lanes.ready.events < demand.ahead;
        now < send_by && acks == self.next_commit.request.changes.len() && !holds_keys && !rules.settings.is_bounded()
    }

    /// A `match` or a filter runs ahead of the consumer, and a delayed event must be found to be counted and timed.
    fn must_see_all(&self, rules: &Policy) -> bool {
        rules.settings.filters() || self.extent.last_delayed >= self.status.cursor.seq || self.catch_up_to.is_some()
    }

    pub fn has_room_for_heads(&self, demand: Demand) -> bool {
        let lanes = &self.lanes;
        let fits = lanes.ready.bytes < demand.room.window && lanes.state_bytes() < demand.room.lanes;
        let needs_probe =
            demand.is_probing && lanes.ready.untried == 0 && lanes.state_bytes() < demand.room.probe_lanes;
        lanes.ready.events < 4 * demand.ahead && lanes.states.len() < LANES_MAX && (fits || needs_probe)
    }

    /// How many more events may wait in memory behind others.
    pub fn room_behind(&self, demand: Demand) -> usize {
        let behind = self.lanes.behind;
        let limit = (8 * demand.ahead).clamp(BULK_READ, READ_AHEAD_MAX);
        if behind.bytes < demand.room.window { limit.saturating_sub(behind.events) } else { 0 }
    }

    fn plan_fill(
        &mut self,
        now: Timestamp,
        rules: &Policy,
        demand: Demand,
        reads: &mut Reads,
        sent_reads: &mut SentReads,
    ) {
        self.lanes.search.is_waiting = false;
        self.lanes.at_barrier &= !self.lanes.states.is_empty();
        // Only untried events count, so that a breaker's probe has one to choose.
        let missing = demand.ahead.saturating_sub(self.lanes.ready.untried);
        let has_more = self.sorted_through.is_some() || self.is_readable();
        if missing == 0 || !has_more || self.lanes.at_barrier || !self.has_room_for_heads(demand) {
            return;
        }
        let room = self.room_behind(demand);
        let wanted = missing.max(rules.settings.batch_size as usize);
        // What does not fit goes to the shelf, and every later event of its lane would have to follow it there.
        let has_room = room >= wanted.min(BULK_READ / 2);
        let has_work = self.lanes.behind.events + self.lanes.out.events + self.lanes.wanting_rows.len() > 0;
        let is_put_off = has_work && self.lanes.search.is_put_off(now);
        let count = if has_room && !(is_put_off && self.lanes.search.is_spilling()) {
            sent_reads.fill = Some(Fill::Near);
            wanted.min(room)
        } else if is_put_off {
            self.lanes.search.is_waiting = true;
            return;
        } else if self.is_starving(rules, demand) {
            sent_reads.fill = Some(Fill::Far);
            BULK_READ
        } else {
            return;
        };
        let count = count.min(self.events_in(self.read_bytes(demand)));
        (self.lanes.search.read, self.lanes.search.spilled) = (count, 0);
        match self.sorted_through {
            Some(sorted) => (reads.queue, reads.queue_after) = (count, sorted),
            None => (reads.log, sent_reads.keep) = (count, count),
        }
    }

    /// Whether the consumer has room that the known lanes cannot fill, and another lane may lie further on.
    fn is_starving(&self, rules: &Policy, demand: Demand) -> bool {
        let lanes_possible = match rules.settings.order_by {
            OrderBy::Topic => 1,
            OrderBy::Partition => self.facts.partitions.max(self.lanes.layout).max(1) as usize,
            _ => usize::MAX,
        };
        let supply = self.lanes.ready.untried + self.next_commit.frees.len().max(self.lanes.wanting_rows.untried.len());
        supply < demand.now && self.lanes.states.len() < lanes_possible
    }

    fn plan_lanes(&mut self, demand: Demand, reads: &mut Reads) {
        let ready = self.lanes.ready;
        if self.lanes.wanting_rows.is_empty()
            || ready.events >= 8 * demand.ahead
            || ready.bytes >= 2 * demand.room.window
        {
            return;
        }
        let fitting = self.events_in(self.read_bytes(demand));
        // Retries that have to wait for their share of the consumer must leave room for untried events.
        let ready_retries = ready.events - ready.untried;
        let has_room = ready_retries == 0 || (ready_retries < demand.ahead && ready.bytes < demand.room.window / 2);
        let retries_max = if has_room { demand.ahead.min(fitting.div_ceil(2)) } else { 0 };
        let retries = self.lanes.wanting_rows.retries.len().min(retries_max);
        let untried = self.lanes.wanting_rows.untried.len().min(demand.ahead).min((fitting - retries).max(1));
        let each = (self.room_behind(demand).min(fitting - retries) / untried.max(1)).clamp(1, LANE_READ_MAX);
        for (is_retry, count) in [(false, untried), (true, untried + retries)] {
            while reads.lanes.len() < count
                && let Some(lane) = self.lanes.wanting_rows.of(is_retry).pop_front()
            {
                reads.lanes.extend(self.lane_read(lane, each));
            }
        }
    }

    /// When this feed next has something to do by the clock alone.
    pub fn next_deadline(&self, rules: &Policy) -> Timestamp {
        let acks_due = self.next_commit.deferred_acks.map(|(_, send_by)| send_by);
        let store_by = self.status.has_deferred.then_some(self.rejections.store_by);
        let needs_request = [
            self.status.next_timer,
            self.next_eviction_read(rules),
            acks_due,
            store_by,
            self.next_spent_read(),
            self.lanes.search.resumes_at(),
        ];
        let needs_request = needs_request.into_iter().flatten().filter(|_| self.sent.is_none());
        needs_request.chain(self.lanes.next_wake()).fold(self.eviction.check_at, Timestamp::min)
    }
}
