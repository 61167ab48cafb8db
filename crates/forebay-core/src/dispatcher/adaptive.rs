//! `adaptive` concurrency: less when the consumer refuses, times out or slows down, and more again when it doesn't.

use std::time::Duration;

use crate::time::Timestamp;

const START: f64 = 4.0;
/// A round is judged on at least this many outcomes, and on one for each slot.
const ROUND_MIN: u32 = 8;
/// Slower than this many times its best, plus the margin, means that the consumer is queueing our requests.
const SLOWDOWN: f64 = 2.0;
const MARGIN_SECONDS: f64 = 0.005;
/// The best time is slowly forgotten, so that a consumer that has become slower for good is not held down for good.
const FORGETTING_PER_SECOND: f64 = 0.01;

pub(super) struct AdaptiveLimit {
    limit: f64,
    /// It doubles each round until the first sign of trouble.
    starting: bool,
    /// Tries sent before this say nothing about the present limit.
    lowered_at: Option<Timestamp>,
    round_count: u32,
    round_time: Duration,
    best: Option<(f64, Timestamp)>,
}

impl Default for AdaptiveLimit {
    fn default() -> Self {
        Self { limit: START, starting: true, lowered_at: None, round_count: 0, round_time: Duration::ZERO, best: None }
    }
}

impl AdaptiveLimit {
    pub fn limit(&self, max: u32) -> u32 {
        (self.limit as u32).min(max).max(1)
    }

    pub fn observe(&mut self, now: Timestamp, sent_at: Timestamp, is_overload: bool, max: u32) {
        if self.lowered_at.is_some_and(|lowered| sent_at < lowered) {
            return;
        }
        self.limit = self.limit.min(f64::from(max));
        if is_overload {
            return self.lower(now, 0.5);
        }
        self.round_count += 1;
        self.round_time += now.since(sent_at);
        if self.round_count < self.limit(max).max(ROUND_MIN) {
            return;
        }
        let mean = self.round_time.as_secs_f64() / f64::from(self.round_count);
        (self.round_count, self.round_time) = (0, Duration::ZERO);
        let aged = |(best, at): (f64, Timestamp)| best * (1.0 + FORGETTING_PER_SECOND * now.since(at).as_secs_f64());
        // With one slot there is no queue of ours, so whatever it takes is the consumer's true time.
        let best = self.best.filter(|_| self.limit >= 2.0).map_or(mean, aged).min(mean);
        self.best = Some((best, now));
        if mean > best * SLOWDOWN + MARGIN_SECONDS {
            self.lower(now, 0.75);
        } else {
            self.limit += if self.starting { self.limit } else { (self.limit / 8.0).max(1.0) };
        }
    }

    fn lower(&mut self, now: Timestamp, factor: f64) {
        self.limit = (self.limit * factor).max(1.0);
        (self.starting, self.lowered_at) = (false, Some(now));
        (self.round_count, self.round_time) = (0, Duration::ZERO);
    }
}
