//! `rate_limit`, as a token bucket on the caller's clock.

use std::time::Duration;

use crate::time::Timestamp;

pub(super) struct RateLimit {
    tokens: f64,
    filled_at: Timestamp,
}

impl RateLimit {
    pub fn new(now: Timestamp) -> Self {
        Self { tokens: 1.0, filled_at: now }
    }

    pub fn available(&mut self, now: Timestamp, rate: f64, burst: f64) -> usize {
        // The fraction above `burst` is kept, or every late wake-up would lower the rate.
        self.tokens = (self.tokens + now.since(self.filled_at).as_secs_f64() * rate).min(burst.floor() + 0.5);
        self.filled_at = now;
        self.tokens as usize
    }

    pub fn spend(&mut self, events: usize) {
        self.tokens = (self.tokens - events as f64).max(0.0);
    }

    /// When the next event may go.
    pub fn opens_at(&self, rate: f64) -> Timestamp {
        if self.tokens >= 1.0 {
            return self.filled_at;
        }
        let wait = Duration::try_from_secs_f64((1.0 - self.tokens) / rate).unwrap_or(Duration::MAX);
        self.filled_at + wait + Duration::from_micros(1)
    }
}
