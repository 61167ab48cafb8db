//! Handing events out, by push or by lease. It writes nothing.

use std::sync::Arc;
use std::time::Duration;

use super::adaptive::may_be_overload;
use super::attached_feed::{CommitPoint, Stage};
use super::breaker::Gate;
use super::{Dispatcher, Feed, FeedId, Outcome};
use crate::cause::{Cause, DeliveryError};
use crate::event::Event;
use crate::feed::{Rank, Row, Tries};
use crate::settings::Mode;
use crate::time::Timestamp;

/// A batch or a pull stops growing at this size.
const DELIVERY_BYTES_MAX: u64 = 8 * 1024 * 1024;
/// Leases are checked at most this often; a receipt is stale at its exact time all the same.
const LEASE_CHECK_GAP: Duration = Duration::from_millis(10);

/// Names one try of one event. Never 0, and never used twice by one dispatcher.
pub type AckId = u64;

#[derive(Clone, Debug)]
pub struct Outgoing {
    pub ack_id: AckId,
    pub topic: Arc<str>,
    pub event: Arc<Event>,
    /// Starts at 1, and rises only with attempts spent.
    pub attempt: u32,
    pub redelivered: bool,
}

/// An event in one feed's memory.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub feed: FeedId,
    pub generation: u64,
    pub rank: Rank,
    /// It was in a batch that failed and was split.
    pub was_split: bool,
}

#[derive(Clone, Copy)]
pub(super) struct InFlight {
    pub ack_id: AckId,
    pub event: Queued,
    pub size: u64,
    pub sent_at: Timestamp,
    /// The first ack id of the push or pull that carried it.
    pub delivery: AckId,
    /// `None` for a push, whose driver keeps the time.
    pub lease_ends: Option<Timestamp>,
    pub past: Past,
    /// It went out during the breaker's trial.
    pub is_trial: bool,
    /// The slots that were taken once it had gone out.
    pub at_once: u32,
    /// Its push or pull carried as many events as it was allowed to.
    pub is_full: bool,
}

/// An event's earlier tries, as they stood when this one went out.
#[derive(Clone, Copy, Default)]
pub(super) struct Past {
    pub failures: u32,
    /// Another event has succeeded during or since them.
    pub others_succeeded: bool,
    /// When the last one failed, if overload may have been the cause.
    pub possible_overload_at: Option<Timestamp>,
}

impl Past {
    fn of(tries: &Tries, last_success_at: Option<Timestamp>) -> Self {
        Self {
            failures: tries.count.max(1),
            others_succeeded: tries.others_succeeded || last_success_at >= Some(tries.last_at),
            possible_overload_at: may_be_overload(tries.cause, tries.status).then_some(tries.last_at),
        }
    }
}

impl InFlight {
    pub fn is_retry(&self) -> bool {
        self.past.failures > 0
    }

    /// Each leased event takes a slot. Of a push, the first event does.
    fn holds_slot(&self, ack_id: AckId) -> bool {
        self.lease_ends.is_some() || self.delivery == ack_id
    }
}

impl Feed {
    fn may_hand_out(&self) -> bool {
        self.stale_pushes == 0 && self.attached.as_ref().is_some_and(|attached| !attached.is_outdated)
    }
}

struct NextEvent {
    rank: Rank,
    size: u64,
    is_retry: bool,
    /// It must go out with no other event.
    alone: bool,
}

impl Dispatcher {
    /// The events of the next push or handler call; empty if none may go now.
    pub fn poll_push(&mut self, now: Timestamp) -> Vec<Outgoing> {
        let allowed = self.allowance(now).min(self.push_batch());
        if self.mode == Mode::Pull || allowed == 0 {
            return Vec::new();
        }
        let events = match self.halves.pop_front() {
            Some(mut half) => {
                if half.len() > allowed {
                    self.halves.push_front(half.split_off(allowed));
                }
                half
            }
            None => self.pick(now, allowed, true),
        };
        self.start_delivery(now, events, self.push_batch(), None)
    }

    /// False if [`Self::poll_push`] is sure to give nothing.
    pub fn may_push(&mut self, now: Timestamp) -> bool {
        self.allowance(now) > 0 && (self.ready() > 0 || !self.halves.is_empty())
    }

    /// A consumer has come to pull up to `max` events. Call it once for each pull, before [`Self::poll_pull`].
    pub fn handle_pull(&mut self, now: Timestamp, max: usize) {
        (self.pull_size, self.last_pull_at) = (max, now);
        self.note_contact(now);
    }

    /// Whether a pull is waiting for events; its consumer is present for as long as one is.
    pub fn set_pulls_waiting(&mut self, now: Timestamp, waiting: bool) {
        if std::mem::replace(&mut self.pulls_waiting, waiting) != waiting {
            self.last_pull_at = now;
            self.watch_presence(now);
        }
    }

    /// How many events are free to go out.
    pub fn ready(&self) -> usize {
        self.feeds.iter().flat_map(|feed| &feed.attached).map(|attached| attached.lanes.ready.events).sum()
    }

    /// Leases up to `max` events.
    pub fn poll_pull(&mut self, now: Timestamp, max: usize, lease: Duration) -> Vec<Outgoing> {
        let free = self.concurrency().saturating_sub(self.slots_taken) as usize;
        let allowed = self.allowance(now).min(free).min(max);
        let events = self.pick(now, allowed, false);
        self.start_delivery(now, events, max, Some(now + lease))
    }

    /// Gives a leased event until `now + lease`; false if its ack id is stale.
    pub fn handle_extend(&mut self, now: Timestamp, ack_id: AckId, lease: Duration) -> bool {
        self.note_contact(now);
        let lease_ends = self.in_flight.get_mut(&ack_id).and_then(|in_flight| in_flight.lease_ends.as_mut());
        let Some(lease_ends) = lease_ends.filter(|ends| **ends > now) else { return false };
        *lease_ends = now + lease;
        self.lease_check_at = self.lease_check_at.min(now + lease);
        true
    }

    /// The most requests (for pull, events) that may be in flight now.
    pub(super) fn concurrency(&self) -> u32 {
        let setting = self.rules.settings.concurrency_for(self.mode);
        if self.rules.settings.adaptive { self.adaptive.limit(setting) } else { setting }
    }

    pub(super) fn push_batch(&self) -> usize {
        if self.mode == Mode::Push { self.rules.settings.push_batch as usize } else { 1 }
    }

    /// How many events the state, the breaker and the rate limit let out now.
    fn allowance(&mut self, now: Timestamp) -> usize {
        let is_full = self.slots_taken >= self.concurrency() || !self.has_memory_to_send();
        if is_full || now < self.held_until || !self.is_delivering() {
            return 0;
        }
        let by_rate = match self.rules.settings.rate_limit {
            Some(rate) => self.rate.available(now, rate, self.burst(rate)),
            None => usize::MAX,
        };
        match self.breaker.gate(now, &self.rules.settings) {
            Gate::Everything | Gate::UntriedEvents => by_rate,
            Gate::Probe | Gate::UntriedProbe => by_rate.min(1),
            Gate::Nothing => 0,
        }
    }

    /// Pushes are spread evenly. A consumer that pulls may collect a second's worth.
    fn burst(&self, rate: f64) -> f64 {
        let events = if self.mode == Mode::Pull { rate } else { (rate / 50.0).max(rate.min(self.push_batch() as f64)) };
        events.max(1.0)
    }

    pub(super) fn rate_opens_at(&self) -> Option<Timestamp> {
        let rate = self.rules.settings.rate_limit.filter(|_| self.ready() > 0 || !self.halves.is_empty())?;
        Some(self.rate.opens_at(rate))
    }

    /// Takes up to `max` ready events, from each feed in turn and the lowest rank first.
    fn pick(&mut self, now: Timestamp, max: usize, is_push: bool) -> Vec<Queued> {
        let gate = self.breaker.gate(now, &self.rules.settings);
        if max > 0 && matches!(gate, Gate::Probe | Gate::UntriedProbe) {
            return self.pick_probe(now, gate == Gate::Probe).into_iter().collect();
        }
        let mut picked = Vec::with_capacity(max.min(self.ready()));
        let (mut bytes, mut feeds_passed, mut retries) = (0, 0, 0);
        while picked.len() < max && bytes < DELIVERY_BYTES_MAX && feeds_passed < self.feeds.len() {
            let id = self.next_feed;
            self.next_feed = (id + 1) % self.feeds.len();
            feeds_passed += 1;
            let ready = self.feeds[id].attached.as_ref().map(|attached| attached.lanes.ready).unwrap_or_default();
            let has_retries = ready.events > ready.untried && gate == Gate::Everything;
            let with_retries = has_retries && self.may_retry(now, if is_push { 0 } else { retries });
            let Some(NextEvent { rank, size, is_retry, alone }) = self.next_ready(now, id, is_push, with_retries)
            else {
                continue;
            };
            if alone && !picked.is_empty() {
                self.next_feed = id;
                break;
            }
            picked.push(self.take_ready(id, rank));
            (bytes, feeds_passed, retries) = (bytes + size, 0, retries + u32::from(is_retry));
            if alone {
                break;
            }
        }
        picked
    }

    /// A feed's next event that is not overdue.
    fn next_ready(&mut self, now: Timestamp, id: FeedId, is_push: bool, with_retries: bool) -> Option<NextEvent> {
        let feed = Some(&mut self.feeds[id]).filter(|feed| feed.may_hand_out())?;
        let attached = feed.attached.as_mut().filter(|it| !it.awaits_recovery())?;
        loop {
            let row = &attached.first_ready(with_retries)?.row;
            let is_retry = row.tries.is_some();
            // An event that has failed might fail the next batch too.
            let alone = row.tries.as_ref().is_some_and(|tries| tries.alone || (is_push && tries.attempts > 0));
            let Row { rank, size, born, since, .. } = *row;
            if let (at, disposition) = attached.removal(&self.rules, born, since)
                && at <= now
            {
                attached.give_up(now, rank, disposition);
                continue;
            }
            return Some(NextEvent { rank, size, is_retry, alone });
        }
    }

    /// The due event tried least, so that one poison event cannot keep the breaker open.
    fn pick_probe(&mut self, now: Timestamp, with_retries: bool) -> Option<Queued> {
        let untried: usize = self.feeds.iter().flat_map(|feed| &feed.attached).map(|it| it.lanes.ready.untried).sum();
        if untried == 0 && !with_retries {
            return None;
        }
        let feeds = self.feeds.iter().enumerate().filter(|(_, feed)| feed.may_hand_out());
        let attached_feeds = feeds.filter_map(|(id, feed)| Some((id, feed.attached.as_ref()?)));
        let ready = attached_feeds.flat_map(|(id, attached)| {
            let entries = attached.window.values().filter(|window_entry| window_entry.stage == Stage::Ready);
            let due = entries.filter(|window_entry| attached.overdue(now, &self.rules, &window_entry.row).is_none());
            due.map(move |window_entry| {
                (
                    window_entry.row.tries.as_ref().map_or(0, |tries| tries.count),
                    window_entry.row.since,
                    id,
                    window_entry.row.rank,
                )
            })
        });
        let candidates = ready.filter(|(tries, ..)| with_retries || *tries == 0);
        // Bad events come in runs, so of many untried ones the newest is the least likely to share their fault.
        let is_past_run = self.breaker.may_be_bad_events() && untried > self.rules.settings.breaker_threshold as usize;
        let (_, _, id, rank) = if is_past_run {
            candidates.min_by_key(|&(tries, since, id, rank)| (tries, std::cmp::Reverse((since, id, rank))))?
        } else {
            candidates.min()?
        };
        Some(self.take_ready(id, rank))
    }

    fn take_ready(&mut self, id: FeedId, rank: Rank) -> Queued {
        let feed = &mut self.feeds[id];
        if let Some(attached) = &mut feed.attached {
            attached.set_stage(rank, Stage::Out);
            attached.recently_sent += 1;
        }
        Queued { feed: id, generation: feed.generation, rank, was_split: false }
    }

    fn start_delivery(
        &mut self,
        now: Timestamp,
        events: Vec<Queued>,
        max: usize,
        lease_ends: Option<Timestamp>,
    ) -> Vec<Outgoing> {
        let delivery = self.last_ack_id + 1;
        let is_trial = self.breaker.gate(now, &self.rules.settings) == Gate::UntriedEvents;
        let (at_once, is_full) = (self.slots_taken + 1, events.len() >= max);
        let mut outgoing = Vec::with_capacity(events.len());
        for event in events {
            let feed = &self.feeds[event.feed];
            let Some(window_entry) = feed.attached.as_ref().and_then(|attached| attached.window.get(&event.rank))
            else {
                continue;
            };
            self.last_ack_id += 1;
            let (ack_id, size, tries) = (self.last_ack_id, window_entry.row.size, window_entry.row.tries.as_ref());
            let past = tries.map(|tries| Past::of(tries, self.last_success_at)).unwrap_or_default();
            let in_flight =
                InFlight { ack_id, event, size, sent_at: now, delivery, lease_ends, past, is_trial, at_once, is_full };
            self.retries.slots_taken += u32::from(in_flight.is_retry() && in_flight.holds_slot(ack_id));
            self.in_flight.insert(ack_id, in_flight);
            self.bytes_in_flight += size;
            let attempt = tries.map_or(0, |tries| tries.attempts).saturating_add(1);
            let (topic, event) = (feed.topic.clone(), window_entry.event.clone());
            outgoing.push(Outgoing { ack_id, topic, event, attempt, redelivered: tries.is_some() });
        }
        if !outgoing.is_empty() {
            let slots = if lease_ends.is_some() { outgoing.len() as u32 } else { 1 };
            self.set_slots_taken(now, self.slots_taken + slots);
            self.lease_check_at = self.lease_check_at.min(lease_ends.unwrap_or(Timestamp::MAX));
            self.rate.spend(outgoing.len());
            self.breaker.note_sent(delivery, outgoing[0].redelivered);
            self.counters.deliveries += 1;
            self.counters.full_deliveries += u64::from(outgoing.len() >= max);
            self.counters.tries += outgoing.len() as u64;
        }
        outgoing
    }

    pub(super) fn set_slots_taken(&mut self, now: Timestamp, taken: u32) {
        self.counters.busy = self.busy(now);
        (self.slots_taken, self.slots_changed_at) = (taken, now);
    }

    pub(super) fn busy(&self, now: Timestamp) -> Duration {
        self.counters.busy.saturating_add(now.since(self.slots_changed_at).saturating_mul(self.slots_taken))
    }

    /// Ends one event's try, and frees what it took. A push's slot is freed with its first event.
    pub(super) fn end_delivery(&mut self, now: Timestamp, ack_id: AckId) -> Option<InFlight> {
        let in_flight = self.in_flight.remove(&ack_id)?;
        let bytes = self.bytes_in_flight.checked_sub(in_flight.size);
        self.bytes_in_flight = bytes.expect("ledger: more bytes ended their try than were in flight");
        if in_flight.holds_slot(ack_id) {
            self.retries.slots_taken -= u32::from(in_flight.is_retry());
            let taken = self.slots_taken.checked_sub(1).expect("ledger: a slot was freed that was not taken");
            self.set_slots_taken(now, taken);
        }
        self.breaker.note_ended(in_flight.delivery);
        Some(in_flight)
    }

    pub(super) fn ack_ids(&self, chosen: impl Fn(&InFlight) -> bool) -> Vec<AckId> {
        let mut ack_ids: Vec<_> =
            self.in_flight.iter().filter(|(_, in_flight)| chosen(in_flight)).map(|(ack_id, _)| *ack_id).collect();
        ack_ids.sort_unstable();
        ack_ids
    }

    pub(super) fn expire_leases(&mut self, now: Timestamp) {
        if now < self.lease_check_at {
            return;
        }
        let mut last_pull = None;
        let outcome = Outcome::LeaseRanOut { error: DeliveryError::new(Cause::Lease, "the lease ran out") };
        for ack_id in self.ack_ids(|in_flight| in_flight.lease_ends.is_some_and(|ends| ends <= now)) {
            let was_probe = self.breaker.is_probe(ack_id);
            let Some(in_flight) = self.end_delivery(now, ack_id) else { continue };
            if last_pull.replace(in_flight.delivery) != Some(in_flight.delivery) {
                self.judge_consumer(now, &in_flight, &outcome, was_probe);
            }
            self.settle(now, &in_flight, &outcome, None, &mut CommitPoint::default());
        }
        let next = self.in_flight.values().filter_map(|in_flight| in_flight.lease_ends).min();
        self.lease_check_at = next.map_or(Timestamp::MAX, |next| next.max(now + LEASE_CHECK_GAP));
    }

    /// Halves that cannot go out now wait like any other event, subject to deadlines and bounds.
    pub(super) fn dissolve_idle_halves(&mut self) {
        let is_held = self.mode != Mode::Push || self.breaker.probe_at().is_some() || !self.is_delivering();
        for half in std::mem::take(&mut self.halves) {
            if is_held || half.iter().any(|event| self.is_outdated(event)) {
                half.into_iter().for_each(|event| self.put_back(event));
            } else {
                self.halves.push_back(half);
            }
        }
    }

    /// A feed has detached: its leases end, and its pushes will be waited for and ignored.
    pub(super) fn abandon_deliveries(&mut self, now: Timestamp, id: FeedId) {
        for ack_id in self.ack_ids(|in_flight| in_flight.event.feed == id && in_flight.lease_ends.is_some()) {
            self.end_delivery(now, ack_id);
        }
        self.feeds[id].stale_pushes = self.in_flight.values().filter(|in_flight| in_flight.event.feed == id).count();
        self.halves.iter_mut().for_each(|half| half.retain(|event| event.feed != id));
        self.halves.retain(|half| !half.is_empty());
    }
}
