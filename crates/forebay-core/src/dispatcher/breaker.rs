//! The circuit breaker: stop after a run of failures, and probe with one event at a time.

use std::time::Duration;

use super::Ticket;
use crate::time::Timestamp;
use crate::vitals::CircuitState;

#[derive(Default)]
pub(super) struct Breaker {
    pub consecutive_failures: u32,
    /// Set while it is open or half open.
    probe_at: Option<Timestamp>,
    probe: Option<Ticket>,
}

impl Breaker {
    pub fn state(&self, now: Timestamp) -> CircuitState {
        match self.probe_at {
            None => CircuitState::Closed,
            Some(at) if now < at => CircuitState::Open,
            Some(_) => CircuitState::HalfOpen,
        }
    }

    pub fn probe_at(&self) -> Option<Timestamp> {
        self.probe_at
    }

    /// How many events may go out.
    pub fn allowance(&self, now: Timestamp) -> usize {
        match self.state(now) {
            CircuitState::Closed => usize::MAX,
            CircuitState::Open => 0,
            CircuitState::HalfOpen => usize::from(self.probe.is_none()),
        }
    }

    pub fn note_sent(&mut self, now: Timestamp, ticket: Ticket) {
        if self.state(now) == CircuitState::HalfOpen {
            self.probe = Some(ticket);
        }
    }

    pub fn note_landed(&mut self, ticket: Ticket) {
        self.probe.take_if(|probe| *probe == ticket);
    }

    pub fn is_probe(&self, ticket: Ticket) -> bool {
        self.probe == Some(ticket)
    }

    /// Any success closes it, also that of a try sent before it opened: the consumer evidently works.
    pub fn close(&mut self) {
        *self = Self::default();
    }

    /// Returns whether this failure opened it. Tries that were already out do not lengthen the wait.
    pub fn fail(&mut self, now: Timestamp, was_probe: bool, threshold: u32, reset: Duration) -> bool {
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        let opens = self.probe_at.is_none() && threshold > 0 && self.consecutive_failures >= threshold;
        if opens || was_probe {
            self.probe_at = Some(now + reset);
        }
        opens
    }

    pub fn probe_now(&mut self, now: Timestamp) {
        self.probe_at = self.probe_at.map(|at| at.min(now));
    }

    pub fn shorten_wait(&mut self, by: Duration) {
        self.probe_at = self.probe_at.map(|at| at - by);
    }
}
