//! The dispatcher's statistics. An event is counted as finished only once that is durable.

use super::attached_feed::{AttachedFeed, Stage};
use super::{Dispatcher, Feed, Policy};
use crate::feed::Unfinished;
use crate::ledger::{Backlog, Ledger};
use crate::signs::Signs;
use crate::stats::{Blocker, Counters, FeedStats, KeyDepth, Stats};
use crate::time::Timestamp;

impl Dispatcher {
    pub fn stats(&self, now: Timestamp) -> Stats {
        self.stats_reusing(now, &[])
    }

    /// Does not scan the windows of the feeds that are in `scanned`.
    pub(super) fn stats_reusing(&self, now: Timestamp, scanned: &[FeedStats]) -> Stats {
        let shown = self.feeds.iter().filter(|feed| !feed.hidden);
        // Collecting would leave room for four, and a subscription that sleeps may keep this.
        let mut feeds = Vec::with_capacity(self.feeds.len());
        feeds.extend(shown.map(|feed| feed.stats(now, &self.rules, scanned)));
        let mut ledger = Ledger::default();
        feeds.iter().for_each(|feed| ledger += feed.ledger);
        Stats {
            mode: self.mode,
            state: self.state(),
            circuit_state: self.breaker.reported_state(now),
            ledger,
            feeds,
            concurrency: self.concurrency(),
            in_flight: self.slots_taken,
            away: self.presence.away(now),
            consecutive_failures: self.breaker.consecutive_failures,
            failing_since: self.failing_since,
            disabled: self.disabled,
            probe_at: self.breaker.probe_at(),
            held_until: Some(self.held_until).filter(|until| *until > now),
            last_finished_at: self.last_finished_at,
            last_error: self.last_error.clone(),
            last_filter_error: self.last_filter_error.clone(),
            counters: Counters { busy: self.busy(now), ..self.counters.clone() },
            signs: Signs {
                crowding: self.latency.crowding(),
                pulled_at: if self.pulls_waiting { Timestamp::MAX } else { self.last_pull_at },
                ..self.signs.clone()
            },
        }
    }

    /// How many events are in memory, and the bytes of their bodies.
    pub fn window(&self) -> super::Size {
        let entries = self.feeds.iter().flat_map(|feed| &feed.attached).flat_map(|attached| attached.window.values());
        entries.fold(super::Size::default(), |size, window_entry| {
            size + super::Size { events: 1, bytes: window_entry.row.size }
        })
    }
}

impl Feed {
    fn stats(&self, now: Timestamp, rules: &Policy, scanned: &[FeedStats]) -> FeedStats {
        match (&self.attached, &self.last_known) {
            (Some(attached), _) => match scanned.iter().find(|earlier| *earlier.topic == *self.topic) {
                Some(earlier) => FeedStats {
                    oldest_due: earlier.oldest_due,
                    first_deadline: earlier.first_deadline,
                    deepest_key: earlier.deepest_key.clone(),
                    blocker: earlier.blocker.clone(),
                    blocked: earlier.blocked,
                    ..attached.counts()
                },
                None => attached.stats(now, rules),
            },
            (None, Some(last_known)) => last_known.clone(),
            (None, None) => {
                AttachedFeed::new(self.topic.clone(), self.facts, Default::default()).stats(now, rules).detached()
            }
        }
    }
}

impl FeedStats {
    pub(super) fn detached(mut self) -> Self {
        (self.attached, self.ledger.exact) = (false, false);
        self
    }
}

impl AttachedFeed {
    pub(super) fn stats(&self, now: Timestamp, rules: &Policy) -> FeedStats {
        let oldest_unread = (self.unread() > 0).then(|| self.status.oldest_unread.unwrap_or(now));
        let oldest_on_disk =
            self.oldest_shelved().filter(|_| self.has_rows_aside()).into_iter().chain(oldest_unread).min();
        let due_timer = self.status.next_timer.filter(|due| *due <= now);
        let oldest_due = self
            .window
            .values()
            .map(|window_entry| window_entry.row.since)
            .chain(oldest_on_disk)
            .chain(due_timer)
            .min();
        let waiting = self.window.values().filter(|window_entry| window_entry.stage != Stage::Out);
        let ages = waiting
            .map(|window_entry| (window_entry.row.born, window_entry.row.since))
            .chain(oldest_on_disk.map(|since| (since, since)));
        let first_deadline = ages.map(|(born, since)| self.deadline(rules, born, since)).min();

        FeedStats {
            oldest_due,
            first_deadline: first_deadline.filter(|at| *at < Timestamp::MAX),
            deepest_key: self.deepest_key(),
            blocker: self.blocker(),
            blocked: self.blocked(),
            ..self.counts()
        }
    }

    /// The stats that need no scan of the window.
    fn counts(&self) -> FeedStats {
        let mut unfinished: Unfinished = self.unfinished;
        self.pending_commits().for_each(|commit| unfinished += commit.finished);
        let pending = unfinished.tried + self.lanes.out.untried as u64;
        let lag = unfinished.events.saturating_sub(pending + unfinished.delayed) + self.unread();
        let backlog = Backlog { pending, delayed: unfinished.delayed, lag };
        FeedStats {
            topic: self.topic.to_string(),
            attached: true,
            ledger: Ledger::new(self.status.tally, backlog, !self.extent.inexact),
            backlog_bytes: unfinished.bytes + self.unread_bytes(),
            oldest_due: None,
            first_deadline: None,
            retention: self.facts.retention,
            partitions: self.facts.partitions,
            lanes: self.lanes.states.len() as u64,
            deepest_key: None,
            blocker: None,
            blocked: 0,
            losses: self.losses.records().to_vec(),
            broker_limit: self.extent.limit,
            letter_failure: self.letter_failure(),
        }
    }

    fn deepest_key(&self) -> Option<KeyDepth> {
        let lanes = self.lanes.states.values().filter_map(|lane| Some((lane.depth, lane.value.as_deref()?)));
        lanes.max().map(|(events, value)| KeyDepth { value: value.into(), events })
    }

    fn blocked(&self) -> u64 {
        self.lanes.states.values().filter(|lane| lane.failing.is_some()).map(|lane| lane.depth.saturating_sub(1)).sum()
    }

    fn blocker(&self) -> Option<Blocker> {
        let blocked = self.lanes.states.values().filter(|lane| lane.depth > 1 && lane.failing.is_some());
        let lane = blocked.max_by_key(|lane| (lane.depth, &lane.value))?;
        let value = lane.value.as_deref().unwrap_or_default().into();
        Some(Blocker { value, waiting: lane.depth - 1, ..*lane.failing.clone()? })
    }
}
