//! The dispatcher's account of itself. Finished events are counted only once that is durable.

use super::track::{Stage, Track};
use super::{Dispatcher, Feed, Rules};
use crate::feed::Holding;
use crate::ledger::{Backlog, Ledger};
use crate::time::Timestamp;
use crate::vitals::{Blocker, Counters, FeedVitals, KeyDepth, Vitals};

impl Dispatcher {
    pub fn vitals(&self, now: Timestamp) -> Vitals {
        let shown = self.feeds.iter().filter(|feed| !feed.hidden);
        let feeds: Vec<FeedVitals> = shown.map(|feed| feed.vitals(now, &self.rules)).collect();
        let mut ledger = Ledger::default();
        feeds.iter().for_each(|feed| ledger += feed.ledger);
        Vitals {
            mode: self.mode,
            state: self.state(),
            circuit_state: self.breaker.state(now),
            ledger,
            feeds,
            concurrency: self.concurrency(),
            in_flight: self.slots_taken,
            away: self.presence.away(now),
            consecutive_failures: self.breaker.consecutive_failures,
            probe_at: self.breaker.probe_at(),
            held_until: Some(self.held_until).filter(|until| *until > now),
            last_finished_at: self.last_finished_at,
            last_error: self.last_error.clone(),
            last_filter_error: self.last_filter_error.clone(),
            counters: Counters { busy: self.busy(now), ..self.counters.clone() },
        }
    }

    /// How many events are in memory, and the bytes of their bodies.
    pub fn window(&self) -> super::Size {
        let slots = self.feeds.iter().flat_map(|feed| &feed.track).flat_map(|track| track.slots.values());
        slots.fold(super::Size::default(), |size, slot| size + super::Size { events: 1, bytes: slot.row.size })
    }
}

impl Feed {
    fn vitals(&self, now: Timestamp, rules: &Rules) -> FeedVitals {
        match (&self.track, &self.last_known) {
            (Some(track), _) => track.vitals(now, rules),
            (None, Some(last_known)) => last_known.clone(),
            (None, None) => {
                Track::new(self.topic.clone(), self.facts, Default::default()).vitals(now, rules).detached()
            }
        }
    }
}

impl FeedVitals {
    pub(super) fn detached(mut self) -> Self {
        (self.attached, self.ledger.exact) = (false, false);
        self
    }
}

impl Track {
    pub(super) fn vitals(&self, now: Timestamp, rules: &Rules) -> FeedVitals {
        let mut unfinished: Holding = self.holding;
        self.drafts().for_each(|draft| unfinished += draft.finished);
        let pending = unfinished.tried + self.lanes.out.untried as u64;
        let lag = unfinished.events.saturating_sub(pending + unfinished.delayed) + self.unread();
        let backlog = Backlog { pending, delayed: unfinished.delayed, lag };

        let oldest_unread = (self.unread() > 0).then(|| self.standing.oldest_unread.unwrap_or(now));
        let aside = self.oldest_shelved().filter(|_| self.has_rows_aside()).into_iter().chain(oldest_unread).min();
        let due_timer = self.standing.next_timer.filter(|due| *due <= now);
        let oldest_due = self.slots.values().map(|slot| slot.row.since).chain(aside).chain(due_timer).min();
        let waiting = self.slots.values().filter(|slot| slot.stage != Stage::Out);
        let ages = waiting.map(|slot| (slot.row.born, slot.row.since)).chain(aside.map(|since| (since, since)));
        let first_deadline = ages.map(|(born, since)| self.deadline(rules, born, since)).min();

        FeedVitals {
            topic: self.topic.to_string(),
            attached: true,
            ledger: Ledger::new(self.standing.tally, backlog, !self.extent.inexact),
            backlog_bytes: unfinished.bytes + self.unread_bytes(),
            oldest_due,
            first_deadline: first_deadline.filter(|at| *at < Timestamp::MAX),
            retention: self.facts.retention,
            partitions: self.facts.partitions,
            lanes: self.lanes.states.len() as u64,
            deepest_key: self.deepest_key(),
            blocker: self.blocker(),
            losses: self.losses.records().to_vec(),
        }
    }

    fn deepest_key(&self) -> Option<KeyDepth> {
        let lanes = self.lanes.states.values().filter_map(|lane| Some((lane.depth, lane.value.as_deref()?)));
        lanes.max().map(|(events, value)| KeyDepth { value: value.into(), events })
    }

    fn blocker(&self) -> Option<Blocker> {
        let blocked = self.lanes.states.values().filter(|lane| lane.depth > 1 && lane.failing.is_some());
        let lane = blocked.max_by_key(|lane| (lane.depth, &lane.value))?;
        let value = lane.value.as_deref().unwrap_or_default().into();
        Some(Blocker { value, waiting: lane.depth - 1, ..*lane.failing.clone()? })
    }
}
