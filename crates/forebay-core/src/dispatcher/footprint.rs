//! Staying within the subscription's [`Allowance`] of memory.
//!
//! Events that are ready get a sixth of it, those behind them a sixth, and deliveries and lanes the rest. A
//! subscription whose consumer takes nothing, or that is far over its allowance, unloads its window onto the shelf.

use std::time::Duration;

use super::attached_feed::AttachedFeed;
use super::lanes::SLEEPING_LANE_BYTES;
use super::{Dispatcher, attached_feeds};
use crate::event::Event;
use crate::memory::Allowance;
use crate::settings::Mode;
use crate::stats::CircuitState;
use crate::time::Timestamp;

/// An event's row, and its places in the window's maps.
const EVENT_BYTES: u64 = 512;
const ATTRIBUTE_MAP_BYTES: u64 = 512;
const ATTRIBUTE_BYTES: u64 = 32;
/// A connection's buffers, and the request's headers.
const PUSH_BYTES: u64 = 32 * 1024;
/// A larger window is no faster.
const WINDOW_BYTES_MAX: u64 = 12 * 1024 * 1024;
/// Each read for a rule costs a commit.
const RULE_READ_BYTES_MIN: u64 = 32 * 1024;
/// A window this small is not worth unloading.
const IDLE_BYTES_MAX: u64 = 256 * 1024;
/// While the breaker lets out only probes.
const PROBING_BYTES_MAX: u64 = 1024 * 1024;
/// A shorter `Retry-After` is over before unloading would pay.
const LONG_HOLD: Duration = Duration::from_secs(5);
/// How often to ask for more memory while events wait for it.
const ASK_AGAIN: Duration = Duration::from_millis(200);
/// How often to see whether a window is still needed.
const REVIEW_GAP: Duration = Duration::from_secs(2);
const AT_ONCE: Duration = Duration::from_micros(1);

#[derive(Default)]
pub(super) struct Footprint {
    allowance: Allowance,
    pub review_at: Option<Timestamp>,
    /// Nothing was read while the breaker was open, so its probe waits for an untried event, if there is one.
    pub probe_awaits_read: bool,
}

/// The memory that one feed may use.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    /// For the events that are ready, and again for those behind them.
    pub window: u64,
    pub lanes: u64,
    /// The same, while looking past retries for a probe. Any more would be unloaded, and then read again.
    pub probe_lanes: u64,
    /// For one read that a rule needs, whose events are soon dropped or shelved.
    pub rule_read: u64,
}

/// The memory that an event takes in a window.
pub(super) fn weight(event: &Event) -> u64 {
    let attribute = |(name, value): (&String, &String)| (name.len() + value.len()) as u64 + ATTRIBUTE_BYTES;
    let map = if event.attributes.is_empty() { 0 } else { ATTRIBUTE_MAP_BYTES };
    let key = event.key.as_ref().map_or(0, |key| key.len() as u64);
    EVENT_BYTES + event.size() + key + map + event.attributes.iter().map(attribute).sum::<u64>()
}

impl Dispatcher {
    /// The driver gives it the present allowance before it polls, and reports [`Self::memory_used`] afterwards.
    pub fn set_allowance(&mut self, allowance: Allowance) {
        self.footprint.allowance = allowance;
    }

    /// Its windows, its requests under way and its deliveries in flight.
    pub fn memory_used(&self) -> u64 {
        let requests = self.total(|attached| attached.sent.as_ref().map_or(0, |(_, sent_reads)| sent_reads.bytes));
        self.window_bytes() + requests + self.push_bytes() + self.total(AttachedFeed::spent_bytes)
    }

    /// Whether its consumer has taken an event, and has not been found to be down since.
    pub fn consumer_works(&self, now: Timestamp) -> bool {
        self.is_accepting && self.breaker.state(now) == CircuitState::Closed
    }

    fn total(&self, amount: impl Fn(&AttachedFeed) -> u64) -> u64 {
        self.feeds.iter().flat_map(|feed| &feed.attached).map(amount).sum()
    }

    fn window_bytes(&self) -> u64 {
        self.total(|attached| attached.lanes.event_bytes() + attached.lanes.state_bytes())
    }

    /// What pushes take beside their events. A batch's body is a copy.
    fn push_bytes(&self) -> u64 {
        let copies = if self.push_batch() > 1 { self.bytes_in_flight } else { 0 };
        if self.mode == Mode::Push { u64::from(self.slots_taken) * PUSH_BYTES + copies } else { 0 }
    }

    /// Whether nothing will go out for a while.
    pub(super) fn is_idle(&self, now: Timestamp) -> bool {
        let is_absent = self.mode == Mode::Pull && self.pull_size == 0;
        let is_held = self.held_until.since(now) > LONG_HOLD || self.breaker.state(now) == CircuitState::Open;
        is_absent || is_held || !self.is_delivering()
    }

    fn idle_bytes(&self) -> u64 {
        (self.footprint.allowance.own / 4).min(IDLE_BYTES_MAX)
    }

    pub(super) fn room(&self, now: Timestamp) -> Room {
        let Allowance { bytes, own, may_exceed } = self.footprint.allowance;
        let feeds = self.feeds.len().max(1) as u64;
        let probe_lanes = if may_exceed { u64::MAX } else { (bytes / feeds).max(1) };
        let rule_read = (bytes / feeds / 6).max(RULE_READ_BYTES_MIN);
        let bytes = match self.breaker.state(now) {
            _ if self.is_idle(now) => self.idle_bytes(),
            CircuitState::Closed => bytes,
            CircuitState::Open | CircuitState::HalfOpen => own.min(PROBING_BYTES_MAX),
        };
        let each = bytes / feeds;
        Room { window: (each / 6).clamp(1, WINDOW_BYTES_MAX), lanes: (each / 2).max(1), probe_lanes, rule_read }
    }

    /// The largest event that may be read for the consumer now.
    pub(super) fn spare_bytes(&self) -> u64 {
        let Allowance { bytes, may_exceed, .. } = self.footprint.allowance;
        let is_reading = |attached: &AttachedFeed| attached.sent.as_ref().is_some_and(|(_, sent)| sent.brings_events());
        match self.total(|attached| attached.window.len() as u64 + u64::from(is_reading(attached))) {
            0 if may_exceed => u64::MAX,
            0 => bytes,
            _ => bytes.saturating_sub(self.memory_used()),
        }
    }

    fn is_far_over(&self) -> bool {
        let Allowance { bytes, may_exceed, .. } = self.footprint.allowance;
        // Each feed may read one event that waits for its retry. Were that unloaded, it would be read again at once.
        let least = self.total(|attached| attached.lanes.state_bytes().min(SLEEPING_LANE_BYTES));
        !may_exceed && (self.window_bytes() - least) / 2 > bytes
    }

    /// Whether another delivery may start.
    pub(super) fn has_memory_to_send(&self) -> bool {
        if self.footprint.probe_awaits_read && self.total(|attached| attached.lanes.ready.untried as u64) == 0 {
            return false;
        } else if self.in_flight.is_empty() {
            // The halves of a batch cannot be unloaded.
            return !self.halves.is_empty() || !self.is_far_over();
        }
        let taken = self.total(|attached| attached.lanes.out.bytes + attached.lanes.state_bytes()) + self.push_bytes();
        taken < self.footprint.allowance.bytes / 3 * 2
    }

    /// Unloads the windows if they are not needed, or cannot be afforded.
    pub(super) fn fit_windows(&mut self, now: Timestamp) {
        self.footprint.review_at.take_if(|at| *at <= now);
        let circuit = self.breaker.state(now);
        if circuit != CircuitState::HalfOpen {
            self.footprint.probe_awaits_read = circuit == CircuitState::Open;
        }
        if self.draining || self.window_bytes() <= self.idle_bytes() {
            return;
        }
        let (is_idle, is_far_over) = (self.is_idle(now), self.is_far_over());
        for attached in attached_feeds(&mut self.feeds).filter(|_| is_idle || is_far_over) {
            if attached.sent.is_none() && attached.lanes.out.events == 0 {
                let heaviest = attached.unload();
                attached.lanes.heaviest_unloaded = attached.lanes.heaviest_unloaded.max(heaviest * u64::from(!is_idle));
            }
        }
        if self.window_bytes() > self.idle_bytes() {
            self.review_within(now, REVIEW_GAP);
        }
    }

    /// Every request that can be made has been. `lacks_memory` if a read for the consumer had to wait.
    pub(super) fn note_requests_made(&mut self, now: Timestamp, lacks_memory: bool) {
        if lacks_memory {
            self.review_within(now, ASK_AGAIN);
        }
        let is_waiting = self.footprint.probe_awaits_read && !self.is_idle(now);
        if is_waiting && self.total(|attached| attached.sent.is_some().into()) == 0 {
            self.footprint.probe_awaits_read = false;
            self.review_within(now, AT_ONCE);
        }
    }

    fn review_within(&mut self, now: Timestamp, wait: Duration) {
        self.footprint.review_at = Some(self.footprint.review_at.unwrap_or(Timestamp::MAX).min(now + wait));
    }
}

impl AttachedFeed {
    /// What the next event is expected to weigh.
    pub fn expected_weight(&self) -> u64 {
        let (events, bytes) = (self.unfinished.events + self.unread(), self.unfinished.bytes + self.unread_bytes());
        let in_memory = self.lanes.event_bytes() / self.window.len().max(1) as u64;
        (EVENT_BYTES + bytes / events.max(1)).max(in_memory).max(self.lanes.heaviest_unloaded)
    }
}
