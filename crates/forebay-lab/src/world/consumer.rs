//! The simulated consumer: a push target, or a number of pullers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::Duration;

use forebay_core::cause::Cause;
use forebay_core::dispatcher::{AckId, AckTimes, CommitPoint, Dispatcher, Outcome, Outgoing};
use forebay_core::time::Timestamp;

use super::START;
use super::producer::POISON_TYPE;
use crate::failure;
use crate::scenario::CheckedScenario;
use crate::scenario::keys::IncidentKind;

const REFUSAL_TIME: Duration = Duration::from_millis(1);
/// What an overloaded target loses to contention, for each multiple of its capacity.
const CONTENTION: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Answer {
    Done,
    Rejected,
    /// Pushed, it fails the whole request; pulled, only the bad events.
    Poison,
    Overloaded,
    Down,
    TooLate,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Job {
    ends: Timestamp,
    first: AckId,
    events: u64,
    answer: Answer,
    /// The events that always fail.
    bad: Vec<AckId>,
}

pub(super) struct Consumer<'a> {
    plan: &'a CheckedScenario,
    random: fastrand::Rng,
    jobs: BinaryHeap<Reverse<Job>>,
    outages: Vec<Range<Timestamp>>,
    /// `handler_spread` as multiples of its mean.
    spread: Vec<f64>,
    pub most_at_once: usize,
    pub tries: u64,
    pub acked: u64,
    /// Those that no request has taken to the store yet.
    pub unsent_acks: AckTimes,
}

impl<'a> Consumer<'a> {
    pub fn new(plan: &'a CheckedScenario, random: fastrand::Rng) -> Self {
        let outages = plan.incidents.iter().filter(|(_, kind, _)| *kind == IncidentKind::Outage);
        let outages = outages.map(|(at, _, outage)| START + *at..START + *at + outage.lasts);
        let outages = outages.chain(plan.consumer.down.then_some(START..Timestamp::MAX)).collect();
        let times = &plan.consumer.handler_spread;
        let total: Duration = times.iter().sum();
        let spread = times.iter().map(|time| time.div_duration_f64(total) * times.len() as f64).collect();
        Self {
            plan,
            random,
            jobs: BinaryHeap::new(),
            outages,
            spread,
            most_at_once: 0,
            tries: 0,
            acked: 0,
            unsent_acks: AckTimes::default(),
        }
    }

    /// The cause of a failure, as the scenario states it or else as is usual.
    fn cause(&self, answer: Answer) -> Option<Cause> {
        let consumer = &self.plan.consumer;
        Some(match (answer, consumer.failure_cause) {
            (Answer::Done, _) => return None,
            (Answer::Overloaded, _) => Cause::Status,
            (Answer::TooLate, _) => Cause::Timeout,
            (_, Some(stated)) => stated,
            (_, None) if consumer.pullers.is_some() => Cause::Nack,
            (Answer::Down, None) if consumer.failure_status.is_none() => Cause::Refused,
            (_, None) => Cause::Status,
        })
    }

    fn outcome(&self, answer: Answer) -> Outcome {
        let Some(cause) = self.cause(answer) else { return Outcome::ACK };
        let status = if answer == Answer::Overloaded { 503 } else { self.plan.consumer.failure_status.unwrap_or(500) };
        let error = failure::error(cause, status);
        let is_refusal = answer == Answer::Poison && matches!(cause, Cause::Status | Cause::Nack);
        failure::outcome(if is_refusal { error.with_answer("cannot parse this event") } else { error })
    }

    /// When it next answers, goes down or comes back.
    pub fn next_at(&self, now: Timestamp) -> Timestamp {
        let turns = self.outages.iter().flat_map(|outage| [outage.start, outage.end]).filter(|at| *at > now);
        turns.fold(self.jobs.peek().map_or(Timestamp::MAX, |job| job.0.ends), Timestamp::min)
    }

    /// Gives the dispatcher the answers whose time has come.
    pub fn answer(&mut self, now: Timestamp, dispatcher: &mut Dispatcher) {
        while self.jobs.peek().is_some_and(|job| job.0.ends <= now)
            && let Some(Reverse(Job { first, events, answer, bad, .. })) = self.jobs.pop()
        {
            if self.plan.consumer.pullers.is_none() {
                (0..events).filter(|_| answer == Answer::Done).for_each(|_| self.count_ack(now));
                dispatcher.handle_outcome(now, first..first + events, &self.outcome(answer), None);
                continue;
            }
            for ack_id in first..first + events {
                let is_spared = answer == Answer::Poison && bad.binary_search(&ack_id).is_err();
                let answer = if is_spared { Answer::Done } else { answer };
                if self.cause(answer) != Some(Cause::Lease)
                    && dispatcher.handle_receipt(now, ack_id, &self.outcome(answer), &mut CommitPoint::default())
                    && answer == Answer::Done
                {
                    self.count_ack(now);
                }
            }
        }
    }

    fn count_ack(&mut self, now: Timestamp) {
        self.acked += 1;
        self.unsent_acks.add(now);
    }

    /// Starts on all that the dispatcher will hand out.
    pub fn take(&mut self, now: Timestamp, dispatcher: &mut Dispatcher) {
        let Some(pullers) = self.plan.consumer.pullers else {
            while self.start(now, &dispatcher.poll_push(now)) {}
            return;
        };
        let settings = &self.plan.subscription.settings;
        let (max, is_up) = (settings.batch_size as usize, !self.is_down(now));
        while is_up && self.jobs.len() < pullers as usize {
            dispatcher.handle_pull(now, max);
            if !self.start(now, &dispatcher.poll_pull(now, max, settings.timeout)) {
                break;
            }
        }
        dispatcher.set_pulls_waiting(now, is_up && self.jobs.len() < pullers as usize);
    }

    fn start(&mut self, now: Timestamp, outgoing: &[Outgoing]) -> bool {
        let Some(first) = outgoing.first() else { return false };
        let is_bad = |outgoing: &&Outgoing| outgoing.event.content_type.as_deref() == Some(POISON_TYPE);
        let bad: Vec<AckId> = outgoing.iter().filter(is_bad).map(|outgoing| outgoing.ack_id).collect();
        let (mut time, answer) = self.work(now, outgoing, !bad.is_empty());
        if self.plan.consumer.pullers.is_none() && self.cause(answer) == Some(Cause::Timeout) {
            time = self.plan.subscription.settings.timeout;
        }
        let events = outgoing.len() as u64;
        self.jobs.push(Reverse(Job { ends: now + time, first: first.ack_id, events, answer, bad }));
        self.most_at_once = self.most_at_once.max(self.jobs.len());
        self.tries += outgoing.len() as u64;
        true
    }

    pub fn is_down(&self, now: Timestamp) -> bool {
        self.outages.iter().any(|outage| outage.contains(&now))
    }

    fn work(&mut self, now: Timestamp, outgoing: &[Outgoing], has_poison: bool) -> (Duration, Answer) {
        if self.is_down(now) {
            return (REFUSAL_TIME, Answer::Down);
        }
        let (consumer, timeout) = (&self.plan.consumer, self.plan.subscription.settings.timeout);
        let load = consumer.capacity.map_or(0.0, |capacity| (self.jobs.len() + 1) as f64 / f64::from(capacity));
        let mut time = consumer.handler_time;
        if outgoing.len() > 1 {
            time += consumer.batch_event_time.unwrap_or(time / 10) * (outgoing.len() as u32 - 1);
        }
        if load > 1.0 || consumer.jitter > 0.0 || !self.spread.is_empty() {
            let drawn = self.random.choice(&self.spread).copied().unwrap_or(1.0);
            let crowding = (load * (1.0 + CONTENTION * (load - 1.0))).max(1.0);
            let jitter = 1.0 + consumer.jitter * (self.random.f64() * 2.0 - 1.0);
            let seconds = time.as_secs_f64() * drawn * crowding * jitter;
            time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).max(Duration::from_micros(1));
        }
        if time > timeout && consumer.pullers.is_none() {
            (timeout, Answer::TooLate)
        } else if has_poison {
            (time, Answer::Poison)
        } else if load > 2.0 && self.random.u8(..3) == 0 {
            (time, Answer::Overloaded)
        } else if consumer.failure_rate > 0.0 && self.random.f64() < consumer.failure_rate {
            (time, Answer::Rejected)
        } else {
            (time, Answer::Done)
        }
    }
}
