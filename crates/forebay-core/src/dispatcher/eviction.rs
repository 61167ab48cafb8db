//! Giving events up by the clock: retention, `max_backlog_age`, expiry, and what a returning consumer skips.
//! This and [`super::bound`] are the only places where Forebay itself loses an event.

use std::collections::VecDeque;
use std::time::Duration;

use super::Policy;
use super::attached_feed::{AttachedFeed, Stage};
use super::reading::{BULK_READ, Demand, SentReads};
use crate::feed::{Rank, Reads, Row};
use crate::ledger::{Disposition, LossReason};
use crate::time::Timestamp;

/// While events keep meeting their deadline, they are given up in groups this far apart. None is handed out late.
const CHECK_GAP: Duration = Duration::from_millis(50);
/// Once the log's oldest event is this long overdue, many more probably are.
const FAR_BEHIND: Duration = Duration::from_secs(1);

pub(super) struct Eviction {
    /// Nothing in memory is overdue before this.
    pub check_at: Timestamp,
    /// The shelf is not checked for overdue rows before this.
    rest_until: Timestamp,
    /// How many events `drop-oldest` needs read from the shelf, and from the log.
    pub from_shelf: usize,
    pub from_log: usize,
    /// While the bound is being enforced, what is left in memory below this rank is in flight.
    pub in_flight_below: Rank,
    /// The shelf's oldest rows that are not in memory, kept from a response until `drop-oldest` has chosen from them.
    pub rows: Option<OldestRows>,
}

pub(super) struct OldestRows {
    pub rows: VecDeque<Row>,
    /// The shelf has no others.
    pub complete: bool,
}

impl Default for Eviction {
    fn default() -> Self {
        Self {
            check_at: Timestamp::MAX,
            rest_until: Timestamp::MIN,
            from_shelf: 0,
            from_log: 0,
            in_flight_below: Rank::default(),
            rows: None,
        }
    }
}

impl AttachedFeed {
    /// When an event meets the topic's retention or the subscription's own deadline.
    pub fn deadline(&self, rules: &Policy, born: Timestamp, since: Timestamp) -> Timestamp {
        let by_topic = self.facts.retention.map_or(Timestamp::MAX, |retention| born + retention);
        rules.settings.max_backlog_age.map_or(by_topic, |age| by_topic.min(since + age))
    }

    /// When, and how, a waiting event leaves the backlog by itself.
    pub fn removal(&self, rules: &Policy, born: Timestamp, since: Timestamp) -> (Timestamp, Disposition) {
        if rules.expired {
            (Timestamp::MIN, Disposition::Lost(LossReason::Expired))
        } else if rules.skip_through.is_some_and(|through| since <= through) {
            (Timestamp::MIN, Disposition::Skipped)
        } else {
            (self.deadline(rules, born, since), Disposition::Lost(LossReason::Retention))
        }
    }

    pub fn overdue(&self, now: Timestamp, rules: &Policy, row: &Row) -> Option<Disposition> {
        let (at, disposition) = self.removal(rules, row.born, row.since);
        (at <= now).then_some(disposition)
    }

    pub fn watch_deadline(&mut self, rules: &Policy, row: &Row) {
        self.eviction.check_at = self.eviction.check_at.min(self.removal(rules, row.born, row.since).0);
    }

    /// The rules have changed, so any event may be overdue.
    pub fn review_deadlines(&mut self) {
        (self.eviction.check_at, self.eviction.rest_until) = (Timestamp::MIN, Timestamp::MIN);
        self.rejections.store_soon();
    }

    /// Gives up an event that is in memory and not with a consumer.
    pub fn give_up(&mut self, now: Timestamp, rank: Rank, disposition: Disposition) {
        if let Some(window_entry) = self.remove(rank) {
            self.give_up_row(now, &window_entry.row, window_entry.stored, disposition);
        }
    }

    pub fn give_up_row(&mut self, now: Timestamp, row: &Row, stored: bool, disposition: Disposition) {
        self.finish(now, row, stored, disposition);
        self.leave_lane(now, row, false);
    }

    /// Gives up what is overdue in memory.
    pub fn evict_overdue(&mut self, now: Timestamp, rules: &Policy) {
        if now < self.eviction.check_at {
            return;
        }
        let mut next = Timestamp::MAX;
        let mut overdue = Vec::new();
        for window_entry in self.window.values().filter(|window_entry| window_entry.stage != Stage::Out) {
            match self.removal(rules, window_entry.row.born, window_entry.row.since) {
                (at, disposition) if at <= now => overdue.push((window_entry.row.rank, disposition)),
                (at, _) => next = next.min(at),
            }
        }
        for (rank, disposition) in overdue {
            self.give_up(now, rank, disposition);
        }
        self.eviction.check_at = next.max(now + CHECK_GAP);
        // Keeps the heap of ready ranks from collecting those that were given up.
        self.first_ready(true);
    }

    /// Whether the shelf may have rows that are neither timers nor in memory.
    pub fn has_rows_aside(&self) -> bool {
        self.unfinished.events > self.unfinished.delayed + self.window.len() as u64
    }

    fn shelf_overdue_at(&self, rules: &Policy) -> Option<Timestamp> {
        let oldest = self.oldest_shelved().filter(|_| self.has_rows_aside())?;
        Some(self.removal(rules, oldest, oldest).0.max(self.eviction.rest_until))
    }

    fn log_overdue_at(&self, rules: &Policy) -> Option<Timestamp> {
        let oldest = self.status.oldest_unread.filter(|_| self.is_readable())?;
        Some(self.removal(rules, oldest, oldest).0)
    }

    pub fn next_eviction_read(&self, rules: &Policy) -> Option<Timestamp> {
        self.shelf_overdue_at(rules).into_iter().chain(self.log_overdue_at(rules)).min()
    }

    pub fn plan_eviction(
        &mut self,
        now: Timestamp,
        rules: &Policy,
        demand: Demand,
        reads: &mut Reads,
        sent_reads: &mut SentReads,
    ) {
        let by_age = |at: Option<Timestamp>| if at.is_some_and(|at| at <= now) { BULK_READ } else { 0 };
        let for_bound = std::mem::take(&mut self.eviction.from_shelf).min(BULK_READ);
        let from_shelf = for_bound.max(by_age(self.shelf_overdue_at(rules)));
        if from_shelf > 0 {
            // Rows of events that are in memory come back too, and must not crowd out the others.
            reads.oldest = from_shelf + self.lanes.stored;
        }
        if self.status.next_timer.is_some() && (rules.expired || for_bound > 0) {
            let count = if rules.expired { BULK_READ } else { for_bound };
            (reads.timers, reads.timers_until) = (reads.timers.max(count), Timestamp::MAX);
        }
        // While it keeps up with the deadline, it reads no more than can wait in memory.
        let overdue_at = self.log_overdue_at(rules);
        let is_far_behind = overdue_at.is_some_and(|at| at + FAR_BEHIND <= now);
        let for_age =
            by_age(overdue_at).min(if is_far_behind { BULK_READ } else { self.events_in(demand.room.window) });
        let from_log = std::mem::take(&mut self.eviction.from_log).min(BULK_READ).max(for_age);
        if from_log > 0 && self.is_readable() {
            reads.log = reads.log.max(from_log);
            // Those that are not overdue yet will be next, and need no row if they wait in memory.
            if self.lanes.ready.events < BULK_READ && self.lanes.ready.bytes < Reads::BYTES_MAX {
                sent_reads.keep = sent_reads.keep.max(from_log);
            }
        }
    }

    /// Gives up the overdue ones among the shelf's oldest rows, and keeps the rest for the bound to choose from.
    pub fn take_oldest(
        &mut self,
        now: Timestamp,
        rules: &Policy,
        oldest: Vec<Row>,
        timers: Vec<Row>,
        sent_reads: &SentReads,
    ) {
        if sent_reads.oldest == 0 {
            return;
        }
        let complete = oldest.len() < sent_reads.oldest && timers.len() as u64 >= self.unfinished.delayed;
        let (mut rows, mut given_up) = (Vec::new(), 0);
        for row in oldest.into_iter().filter(|row| row.ending().is_none()) {
            if self.window.contains_key(&row.rank) || self.next_commit.touched.contains(&row.rank) {
                continue;
            }
            match self.overdue(now, rules, &row) {
                Some(disposition) => {
                    self.give_up_row(now, &row, true, disposition);
                    given_up += 1;
                }
                None => rows.push(row),
            }
        }
        if given_up == 0 || !rows.is_empty() {
            self.eviction.rest_until = now + CHECK_GAP;
        }
        rows.extend(timers);
        rows.sort_by_key(age_order);
        self.eviction.rows = Some(OldestRows { rows: rows.into(), complete });
    }
}

/// Oldest first. A delayed event that is not yet due is as old as its publish.
pub(super) fn age_order(row: &Row) -> (Timestamp, Rank) {
    (if row.timer { row.born } else { row.since }, row.rank)
}
