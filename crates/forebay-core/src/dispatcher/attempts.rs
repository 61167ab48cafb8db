//! Says what each try was, for the history and the log.

use std::sync::Arc;

use super::attached_feed::WindowEntry;
use super::delivery::{AckId, InFlight};
use super::{Dispatcher, Outcome};
use crate::cause::Cause;
use crate::clock::ClockOffset;
use crate::history::{Attempt, AttemptOutcome, Sequel};
use crate::settings::{RecordAttempts, SubscriptionSettings};
use crate::time::Timestamp;

/// A try that has ended.
#[derive(Clone, Debug)]
pub struct EndedTry {
    pub attempt: Attempt,
    /// `None` for an event that was parked.
    pub ack_id: Option<AckId>,
    /// Whether `record_attempts` asks for it. The others are only for the log.
    pub is_recorded: bool,
}

/// The tries that the driver has yet to take; `None` for a driver that takes none.
#[derive(Default)]
pub(super) struct EndedTries {
    tries: Option<Vec<EndedTry>>,
    has_every_success: bool,
}

impl Dispatcher {
    /// From now on it keeps each try that ends, until [`Self::poll_ended_tries`].
    pub fn report_ended_tries(&mut self) {
        self.ended_tries.tries.get_or_insert_default();
    }

    /// Whether ended tries include the successes that no setting asks for.
    pub fn report_every_success(&mut self, is_wanted: bool) {
        self.ended_tries.has_every_success = is_wanted;
    }

    pub fn is_in_flight(&self, ack_id: AckId) -> bool {
        self.in_flight.contains_key(&ack_id)
    }

    /// How far wall time is ahead of the dispatcher's, for comparing its times with events' stamps.
    pub fn set_clock_offset(&mut self, offset: ClockOffset) {
        self.clock_offset = offset;
    }

    /// Every failed try since the last call, and the successful ones that the settings ask for.
    pub fn poll_ended_tries(&mut self) -> impl ExactSizeIterator<Item = EndedTry> + use<> {
        self.ended_tries.tries.as_mut().map(std::mem::take).unwrap_or_default().into_iter()
    }

    /// Notes the outcome of an event that is still in memory. A failure is taken to lead to `then`.
    pub(super) fn note_try(&mut self, now: Timestamp, in_flight: &InFlight, outcome: &Outcome, then: Sequel) {
        let EndedTries { tries: Some(ended), has_every_success } = &mut self.ended_tries else { return };
        let settings = &self.rules.settings;
        let (event, error) = (in_flight.event, outcome.error());
        let feed = &self.feeds[event.feed];
        let Some(window_entry) = feed.attached.as_ref().and_then(|attached| attached.window.get(&event.rank)) else {
            return;
        };
        let is_repeat =
            window_entry.row.tries.is_some() || event.was_split || is_repaired(window_entry, self.clock_offset);
        let is_troubled = error.is_some() || is_repeat;
        let is_recorded = is_recorded(settings, is_troubled);
        if !is_recorded && !settings.log_deliveries && error.is_none() && !*has_every_success {
            return;
        }
        let mut attempt = next_attempt(now, &feed.topic, window_entry);
        (attempt.seconds, attempt.status) = (now.since(in_flight.sent_at).as_micros() as f64 / 1e6, outcome.status());
        if let Some(error) = error {
            (attempt.outcome, attempt.cause, attempt.then) = (AttemptOutcome::Failed, Some(error.cause), Some(then));
            (attempt.error, attempt.answer) = (Some(error.without_answer().into()), error.answer.clone());
        }
        ended.push(EndedTry { attempt, ack_id: Some(in_flight.ack_id), is_recorded });
    }
}

impl EndedTries {
    /// The failure just noted leads to no retry after all.
    pub fn end_with(&mut self, then: Option<Sequel>) {
        if let Some(last) = self.tries.as_mut().and_then(|ended| ended.last_mut()) {
            last.attempt.then = then;
        }
    }

    pub fn note_park(
        &mut self,
        now: Timestamp,
        topic: &Arc<str>,
        window_entry: &WindowEntry,
        settings: &SubscriptionSettings,
    ) {
        let Some(ended) = &mut self.tries else { return };
        let attempt = Attempt {
            outcome: AttemptOutcome::Failed,
            cause: Some(Cause::Parked),
            error: Some("parked by an operator".into()),
            then: Some(Sequel::Dead),
            ..next_attempt(now, topic, window_entry)
        };
        ended.push(EndedTry { attempt, ack_id: None, is_recorded: is_recorded(settings, true) });
    }
}

/// A try is troubled if it failed, or if an earlier one did: it is a retry, or of a split batch or a repair.
fn is_recorded(settings: &SubscriptionSettings, is_troubled: bool) -> bool {
    match settings.record_attempts {
        RecordAttempts::All => true,
        RecordAttempts::Failures => is_troubled,
        RecordAttempts::None => false,
    }
}

/// A broker's repaired event is no copy, but its retention runs from later than its publishing. A step of the wall clock
/// also parts those two times, though only as read with the offset or only as read without it.
fn is_repaired(entry: &WindowEntry, offset: ClockOffset) -> bool {
    let born = entry.row.born;
    entry.row.copy.is_some() || born.min(born + offset) > entry.event.arrival()
}

fn next_attempt(now: Timestamp, topic: &Arc<str>, window_entry: &WindowEntry) -> Attempt {
    Attempt {
        id: window_entry.row.id.clone(),
        topic: topic.clone(),
        key: window_entry.event.key.clone(),
        attempt: window_entry.row.tries.as_ref().map_or(0, |tries| tries.attempts).saturating_add(1),
        at: now,
        seconds: 0.0,
        outcome: AttemptOutcome::Acked,
        cause: None,
        status: None,
        answer: None,
        error: None,
        then: None,
    }
}
