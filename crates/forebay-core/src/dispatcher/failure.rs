//! What a try's outcome costs: the table under "Failure" in the manual.

use std::ops::Range;
use std::time::Duration;

use super::attached_feed::{AttachedFeed, CommitPoint, Stage, WindowEntry};
use super::breaker::{Blame, FailedTry};
use super::delivery::{InFlight, Queued};
use super::unwritten::Settlement;
use super::{AckId, Dispatcher, Outcome};
use crate::feed::{DeadLetter, Lane, Tries};
use crate::history::Sequel;
use crate::ledger::Disposition;
use crate::order::private_lane;
use crate::retry::{DeadLetterPolicy, RetryPolicy};
use crate::signs::{Failures, Try};
use crate::time::Timestamp;

/// When `retry_delay` is zero, the cycles of `requeue` and `Retry-After: 0` would otherwise loop without a pause.
const REQUEUE_WAIT: Duration = Duration::from_secs(1);

impl Dispatcher {
    /// The outcome of one [`Self::poll_push`], whose ack ids are consecutive. `policy` is the consumer's own, where
    /// several compete.
    pub fn handle_outcome(
        &mut self,
        now: Timestamp,
        ack_ids: Range<AckId>,
        outcome: &Outcome,
        policy: Option<&RetryPolicy>,
    ) {
        let was_probe = self.breaker.is_probe(ack_ids.start);
        let Some(&first) = self.in_flight.get(&ack_ids.start) else { return };
        let is_batch = ack_ids.end - ack_ids.start > 1;
        let is_split = is_batch && matches!(outcome, Outcome::Rejected { .. } | Outcome::Broken { .. });
        if is_split {
            self.measure(now, &first, outcome);
            self.watch_failing(now, outcome);
        } else {
            self.judge_consumer(now, &first, outcome, was_probe);
        }
        let mut rejected = Vec::new();
        for ack_id in ack_ids {
            let Some(in_flight @ InFlight { event, .. }) = self.end_delivery(now, ack_id) else { continue };
            let feed = &mut self.feeds[event.feed];
            if feed.generation != event.generation {
                feed.end_stale_push(now, ack_id, outcome.is_success());
            } else if is_split {
                self.note_try(now, &in_flight, outcome, Sequel::Split);
                rejected.push(Queued { was_split: true, ..event });
            } else {
                let is_ack = outcome.is_success() && self.is_unfinished(event);
                self.settle(now, &in_flight, outcome, policy, &mut CommitPoint::default());
                if is_ack && let Some(attached) = &mut self.feeds[event.feed].attached {
                    attached.next_commit.deferred_acks.get_or_insert((0, now + self.rules.ack_delay)).0 += 1;
                }
            }
        }
        let second = rejected.split_off(rejected.len() / 2);
        for half in [second, rejected].into_iter().filter(|half| !half.is_empty()) {
            self.halves.push_front(half);
        }
    }

    /// The outcome of one leased event; false if its ack id is stale. It is durable once `point` has passed.
    pub fn handle_receipt(
        &mut self,
        now: Timestamp,
        ack_id: AckId,
        outcome: &Outcome,
        point: &mut CommitPoint,
    ) -> bool {
        if self.in_flight.get(&ack_id).and_then(|in_flight| in_flight.lease_ends).is_none_or(|ends| ends <= now) {
            self.signs.late_receipt_at = Some(now);
            return false;
        }
        let was_probe = self.breaker.is_probe(ack_id);
        let Some(in_flight) = self.end_delivery(now, ack_id) else { return false };
        self.note_contact(now);
        self.judge_consumer(now, &in_flight, outcome, was_probe);
        let counts = self.is_unfinished(in_flight.event);
        self.settle(now, &in_flight, outcome, None, point);
        counts
    }

    /// False for an event that was parked while its try was out.
    fn is_unfinished(&self, event: Queued) -> bool {
        self.feeds[event.feed].attached.as_ref().is_some_and(|attached| attached.window.contains_key(&event.rank))
    }

    /// What one request's outcome says about the consumer.
    pub(super) fn judge_consumer(&mut self, now: Timestamp, in_flight: &InFlight, outcome: &Outcome, was_probe: bool) {
        self.measure(now, in_flight, outcome);
        self.watch_failing(now, outcome);
        let settings = &self.rules.settings;
        match outcome {
            Outcome::Untried => {}
            Outcome::Success { .. } => {
                (self.last_success_at, self.is_accepting) = (Some(now), true);
                self.sent_before_success = self.last_ack_id;
                self.breaker.succeed();
                self.note_contact(now);
            }
            Outcome::RetryAfter { wait, .. } => {
                self.held_until = self.held_until.max(now + (*wait).min(settings.retry.max_retry_delay));
            }
            _ => {
                let (is_retry, others_succeeded) = (in_flight.is_retry(), self.others_succeeded(in_flight));
                let failed = FailedTry { blame: blame(outcome), was_probe, is_retry, others_succeeded };
                let opened = self.breaker.fail(now, &failed, settings);
                self.counters.breaker_openings += u64::from(opened);
                self.is_accepting &= others_succeeded || settings.breaker_threshold > 0;
                self.watch_presence(now);
            }
        }
        if let Some(error) = outcome.error() {
            self.last_error = Some(error.clone());
        }
    }

    /// Whether another event has succeeded during this try, or during or between the event's earlier ones.
    fn others_succeeded(&self, in_flight: &InFlight) -> bool {
        in_flight.past.others_succeeded || in_flight.delivery <= self.sent_before_success
    }

    /// Whether an event that has never been tried is in flight, ready, or on its way from the back end.
    fn has_untried_events(&self) -> bool {
        let mut lanes = self.feeds.iter().flat_map(|feed| &feed.attached).map(|attached| &attached.lanes);
        lanes.any(|lanes| lanes.ready.untried + lanes.out.untried > 0) || self.expects_events(false)
    }

    pub(super) fn review_breaker(&mut self, now: Timestamp) {
        if self.breaker.is_on_trial() && self.breaker.review_trial(now, self.has_untried_events(), &self.rules.settings)
        {
            self.counters.breaker_openings += 1;
            self.watch_presence(now);
        }
    }

    fn measure(&mut self, now: Timestamp, in_flight: &InFlight, outcome: &Outcome) {
        if *outcome == Outcome::Untried {
            return;
        }
        self.counters.delivery_time.record(now.since(in_flight.sent_at));
        // A fuller batch takes longer, whatever the load.
        if in_flight.is_full && in_flight.lease_ends.is_none() {
            self.latency.record(in_flight.at_once, now.since(in_flight.sent_at));
        }
        if self.rules.settings.adaptive {
            self.adaptive.observe(now, in_flight, outcome, self.rules.settings.concurrency_for(self.mode));
        }
    }

    /// Makes an event that was not tried after all ready again.
    pub(super) fn put_back(&mut self, event: Queued) {
        let Some(attached) = &mut self.feeds[event.feed].attached else { return };
        if let Some(row) = attached.set_stage(event.rank, Stage::Ready).map(|window_entry| window_entry.row.clone()) {
            attached.watch_deadline(&self.rules, &row);
        }
    }

    /// What an outcome does to one event.
    pub(super) fn settle(
        &mut self,
        now: Timestamp,
        in_flight: &InFlight,
        outcome: &Outcome,
        policy: Option<&RetryPolicy>,
        point: &mut CommitPoint,
    ) {
        let event = in_flight.event;
        if *outcome == Outcome::Untried {
            return self.put_back(event);
        }
        self.note_try(now, in_flight, outcome, Sequel::Retry);
        let Some(attached) = &mut self.feeds[event.feed].attached else { return };
        // A parked event has left memory while its try was still out.
        let Some(window_entry) = attached.remove(event.rank) else { return };
        point.include(event.feed, event.generation, attached.next_request_number());
        let tried = Try {
            topic: &attached.topic,
            seq: event.rank.seq,
            event: &window_entry.event,
            is_retry: in_flight.is_retry(),
            at_once: in_flight.at_once,
        };
        match outcome.error() {
            Some(error) => Failures::note_failure(&mut self.signs.failures, now, &tried, error),
            None => Failures::note_success(&mut self.signs.failures, now, &tried),
        }
        let Some(error) = outcome.error() else {
            self.last_finished_at = Some(now);
            attached.finish(now, &window_entry.row, window_entry.stored, Disposition::Acked);
            attached.count_as_settling(&window_entry.row);
            attached.next_commit.acks.add(now);
            return attached.leave_lane(now, &window_entry.row, true);
        };
        if in_flight.is_retry() {
            self.charge_retry(now, in_flight);
        }

        let policy = policy.unwrap_or(&self.rules.settings.retry);
        let before = window_entry.row.tries.as_deref();
        let spends = self.spends_attempt(in_flight, outcome, before, policy);
        // An outage's failures say nothing about the event, whatever succeeded around them.
        let others_succeeded = self.others_succeeded(in_flight) && !error.cause.is_no_connection();
        let Some(attached) = &mut self.feeds[event.feed].attached else { return };
        let mut attempts = before.map_or(0, |tries| tries.attempts).saturating_add(u32::from(spends));
        let mut wait = match outcome {
            _ if self.disabled.is_some() => Duration::ZERO,
            Outcome::Rejected { delay: Some(delay), .. } | Outcome::Unavailable { delay: Some(delay), .. } => {
                (*delay).min(policy.max_retry_delay)
            }
            Outcome::RetryAfter { wait, .. } if policy.is_scheduled() => {
                (*wait).min(policy.max_retry_delay).max(policy.wait(attempts, self.random.f64()))
            }
            Outcome::RetryAfter { wait, .. } if !wait.is_zero() => (*wait).min(policy.max_retry_delay),
            Outcome::RetryAfter { .. } if policy.retry_delay.is_zero() => REQUEUE_WAIT,
            _ => policy.wait(attempts, self.random.f64()),
        };
        self.counters.failed_tries += 1;
        self.counters.failures.count(error.cause);
        let (cause, status, error) = (Some(error.cause), error.status, error.to_string());
        if spends && attempts >= policy.attempts_max() {
            if policy.dead_letter != DeadLetterPolicy::Requeue {
                self.last_finished_at = Some(now);
                let is_kept = policy.dead_letter == DeadLetterPolicy::Dlq;
                match is_kept {
                    true => self.signs.dead_at = Some(now),
                    false => self.signs.discarded = Some((self.signs.discarded.map_or(1, |(count, _)| count + 1), now)),
                }
                self.ended_tries.end_with(Some(if is_kept { Sequel::Dead } else { Sequel::Discarded }));
                let letter =
                    DeadLetter { event: window_entry.event.clone(), attempts, error, cause, status, failed_at: now };
                if attached.give_up_retrying(now, &self.rules, &window_entry, letter, policy, is_kept) {
                    attached.count_as_settling(&window_entry.row);
                }
                return;
            }
            attempts = 0;
            if policy.ends_without_wait() {
                wait = wait.max(REQUEUE_WAIT);
            }
        }
        if let Some(disposition) = attached.overdue(now, &self.rules, &window_entry.row) {
            self.ended_tries.end_with(None);
            return attached.give_up_row(now, &window_entry.row, window_entry.stored, disposition);
        }
        // A lease can run out because another event of the pull crashed the consumer.
        let alone = attempts.saturating_add(1) >= policy.attempts_max()
            && (matches!(outcome, Outcome::LeaseRanOut { .. }) || before.is_some_and(|tries| tries.alone));
        let count = before.map_or(0, |tries| tries.count).saturating_add(1);
        attached.retry(
            *window_entry,
            Tries {
                attempts,
                count,
                last_at: now,
                retry_at: now + wait,
                alone,
                others_succeeded,
                error,
                cause,
                status,
                ending: None,
            },
        );
    }

    /// The rule is such that an outage turns no backlog into dead letters, while poison still ends as one.
    fn spends_attempt(
        &self,
        in_flight: &InFlight,
        outcome: &Outcome,
        before: Option<&Tries>,
        policy: &RetryPolicy,
    ) -> bool {
        // A disabled subscription keeps its backlog, the event that disabled it included.
        if self.disabled.is_some() || policy.is_scheduled() {
            return self.disabled.is_none();
        }
        // Without the trial the breaker would have held this event back, so the trial must not make it a dead letter.
        if in_flight.is_trial && policy.max_attempts == 1 && !self.others_succeeded(in_flight) {
            return false;
        }
        let breaker_is_off = self.rules.settings.breaker_threshold == 0;
        let others_succeed = before.is_some_and(|tries| self.last_success_at > Some(tries.last_at));
        match outcome {
            Outcome::Rejected { .. } | Outcome::TimedOut { .. } | Outcome::LeaseRanOut { .. } => true,
            Outcome::Unavailable { .. } => breaker_is_off || others_succeed,
            // Events that have failed too do not count as others to try, or two of them would protect each other.
            Outcome::Broken { target_answers, .. } => {
                breaker_is_off || others_succeed || (*target_answers && !self.has_untried_events())
            }
            Outcome::Throttled { .. } => breaker_is_off,
            Outcome::RetryAfter { .. } | Outcome::Success { .. } | Outcome::Untried => false,
        }
    }
}

fn blame(outcome: &Outcome) -> Blame {
    match outcome {
        Outcome::Unavailable { error, .. } if error.cause.is_no_connection() => Blame::Consumer,
        Outcome::Unavailable { .. } | Outcome::Throttled { .. } | Outcome::Broken { target_answers: false, .. } => {
            Blame::LikelyConsumer
        }
        _ => Blame::Either,
    }
}

impl AttachedFeed {
    pub(super) fn retry(&mut self, WindowEntry { mut row, event, stored, .. }: WindowEntry, tries: Tries) {
        self.next_commit.settlements.push((row.id.clone(), Settlement::Tried(Box::new(tries.clone()))));
        self.unfinished.remove(&row);
        row.tries = Some(Box::new(tries));
        if row.lane == Lane::NONE {
            row.lane = private_lane(row.rank);
        }
        self.unfinished.add(&row);
        if stored {
            self.rewrite(row.rank, row.clone());
        } else {
            self.shelve(row.clone(), event);
        }
        self.sleep(&row);
    }
}
