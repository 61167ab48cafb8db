//! `disable_after` and `disable_on`: giving up on a consumer until someone resumes it.

use serde::{Deserialize, Serialize};

use super::{Dispatcher, Outcome, attached_feeds};
use crate::stats::CircuitState;
use crate::time::Timestamp;

/// When and why a subscription was disabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disabling {
    pub at: Timestamp,
    /// The status that `disable_on` names; `None` if it was for `disable_after`.
    pub status: Option<u16>,
}

impl Dispatcher {
    /// What one request's outcome means for disabling.
    pub(super) fn watch_failing(&mut self, now: Timestamp, outcome: &Outcome) {
        if outcome.is_success() {
            self.failing_since = None;
        }
        let Some(error) = outcome.error().filter(|_| self.disabled.is_none()) else { return };
        let settings = &self.rules.settings;
        self.failing_since = settings.disable_after.map(|_| self.failing_since.unwrap_or(now));
        let status = error.status.filter(|status| settings.disable_on.contains(status));
        if status.is_some() || self.disables_at().is_some_and(|at| at <= now) {
            self.disabled = Some(Disabling { at: now, status });
            self.last_error = Some(error.clone());
        }
    }

    pub(super) fn disables_at(&self) -> Option<Timestamp> {
        Some(self.failing_since? + self.rules.settings.disable_after?).filter(|_| self.disabled.is_none())
    }

    /// Time alone disables only while failed events wait, and nothing can be tried. So neither one failure and then
    /// silence does, nor a stop of Forebay's own, after which the consumer has the tries that are due.
    pub(super) fn review_failing(&mut self, now: Timestamp) {
        if self.disables_at().is_none_or(|at| now < at) || !self.is_delivering() || !self.in_flight.is_empty() {
            return;
        }
        let feeds = || self.feeds.iter().flat_map(|feed| &feed.attached);
        let awaits_retries = feeds().any(|feed| feed.lanes.next_wake().is_some())
            && self.ready() == 0
            && self.halves.is_empty()
            && !self.expects_events(true)
            && !feeds().any(|feed| feed.has_more());
        if awaits_retries || self.breaker.reported_state(now) == CircuitState::Open {
            self.disabled = Some(Disabling { at: now, status: None });
        }
    }

    /// The consumer starts afresh, and its keys do not wait out retries that may be hours away.
    pub(super) fn enable(&mut self, now: Timestamp) {
        self.failing_since = None;
        if self.disabled.take().is_some() {
            self.set_enabled_at(now);
            attached_feeds(&mut self.feeds).for_each(|attached| attached.wake_all_lanes(now));
        }
    }

    pub(super) fn set_enabled_at(&mut self, at: Timestamp) {
        self.enabled_at = at;
        attached_feeds(&mut self.feeds).for_each(|attached| attached.enabled_at = at);
    }
}
