//! The account of every event that a subscription has received.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::event::EventId;
use crate::time::Timestamp;

/// How an event left a subscription's backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Acked,
    Filtered,
    Skipped,
    Discarded,
    Lost(LossReason),
    Dead,
}

impl Disposition {
    /// The name of its count in the ledger.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Acked => "acked",
            Self::Filtered => "filtered",
            Self::Skipped => "skipped",
            Self::Discarded => "discarded",
            Self::Lost(_) => "lost",
            Self::Dead => "dead",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LossReason {
    /// The topic's `retention` or the subscription's `max_backlog_age`.
    Retention,
    Overflow,
    Expired,
    /// Removed by someone else, or with its topic.
    Trimmed,
}

impl LossReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Retention => "retention",
            Self::Overflow => "overflow",
            Self::Expired => "expired",
            Self::Trimmed => "trimmed",
        }
    }
}

/// The finished events of one subscription on one topic. Back ends store this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub acked: u64,
    pub filtered: u64,
    pub skipped: u64,
    pub discarded: u64,
    pub lost: u64,
    pub dead: u64,
}

impl Tally {
    pub fn count(&mut self, disposition: Disposition, events: u64) {
        *match disposition {
            Disposition::Acked => &mut self.acked,
            Disposition::Filtered => &mut self.filtered,
            Disposition::Skipped => &mut self.skipped,
            Disposition::Discarded => &mut self.discarded,
            Disposition::Lost(_) => &mut self.lost,
            Disposition::Dead => &mut self.dead,
        } += events;
    }

    /// Panics unless `after` can follow from this tally by a commit that finished the events counted in `committed`.
    ///
    /// Only the dispatcher acks and filters, so those counts move exactly, but for the events that a route `passed`
    /// over. A back end may skip and lose more by itself.
    /// A redrive lowers `dead`, and a letter that its dead-letter topic refuses is kept in place of being discarded, so
    /// of those two counts only this is known: `discarded` never falls.
    pub(crate) fn assert_commit(&self, committed: &Self, passed: u64, after: &Self) {
        let filtered = self.filtered + committed.filtered;
        let holds = after.acked == self.acked + committed.acked
            && (filtered..=filtered.saturating_add(passed)).contains(&after.filtered)
            && after.skipped >= self.skipped + committed.skipped
            && after.lost >= self.lost + committed.lost
            && after.discarded >= self.discarded;
        assert!(holds, "ledger: a commit of {committed:?} took the finished counts from {self:?} to {after:?}");
    }

    pub fn total(&self) -> u64 {
        self.acked + self.filtered + self.skipped + self.discarded + self.lost + self.dead
    }
}

/// Where every received event stands: `received` is the sum of the other counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Ledger {
    pub received: u64,
    pub acked: u64,
    pub filtered: u64,
    pub skipped: u64,
    pub discarded: u64,
    pub lost: u64,
    pub dead: u64,
    /// In flight, or waiting for a retry.
    pub pending: u64,
    /// Not yet due.
    pub delayed: u64,
    /// Due and not yet tried.
    pub lag: u64,
    /// False where a broker allows only a bound or an estimate.
    pub exact: bool,
}

/// The unfinished part of a [`Ledger`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub pending: u64,
    pub delayed: u64,
    pub lag: u64,
}

impl Ledger {
    #[doc(hidden)]
    pub fn new(tally: Tally, backlog: Backlog, exact: bool) -> Self {
        let Tally { acked, filtered, skipped, discarded, lost, dead } = tally;
        let Backlog { pending, delayed, lag } = backlog;
        let received = tally.total() + pending + delayed + lag;
        Self { received, acked, filtered, skipped, discarded, lost, dead, pending, delayed, lag, exact }
    }

    pub(crate) fn tally(&self) -> Tally {
        let Self { acked, filtered, skipped, discarded, lost, dead, .. } = *self;
        Tally { acked, filtered, skipped, discarded, lost, dead }
    }

    pub fn backlog(&self) -> u64 {
        self.pending + self.delayed + self.lag
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self::new(Tally::default(), Backlog::default(), true)
    }
}

impl AddAssign for Ledger {
    fn add_assign(&mut self, other: Self) {
        self.received += other.received;
        self.acked += other.acked;
        self.filtered += other.filtered;
        self.skipped += other.skipped;
        self.discarded += other.discarded;
        self.lost += other.lost;
        self.dead += other.dead;
        self.pending += other.pending;
        self.delayed += other.delayed;
        self.lag += other.lag;
        self.exact &= other.exact;
    }
}

/// A run of events lost for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Loss {
    pub topic: String,
    pub reason: LossReason,
    pub count: u64,
    #[schema(value_type = String)]
    pub first_id: EventId,
    #[schema(value_type = String)]
    pub last_id: EventId,
    /// When the last of them was lost.
    pub at: Timestamp,
}

/// One topic's losses, oldest first, in bounded space: records merge, so their counts always sum to `lost`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Losses(Vec<Loss>);

impl From<Vec<Loss>> for Losses {
    fn from(records: Vec<Loss>) -> Self {
        Self(records)
    }
}

impl Losses {
    pub const RECORDS_MAX: usize = 32;
    /// Losses closer together than this are one incident.
    const INCIDENT_GAP: std::time::Duration = std::time::Duration::from_secs(60);

    pub fn record(&mut self, loss: Loss) {
        let same_incident = |last: &&mut Loss| last.reason == loss.reason && loss.at <= last.at + Self::INCIDENT_GAP;
        match self.0.iter_mut().rev().find(same_incident) {
            Some(last) => last.extend(loss),
            None => self.0.push(loss),
        }
        if self.0.len() > Self::RECORDS_MAX {
            self.merge_oldest_pair();
        }
    }

    fn merge_oldest_pair(&mut self) {
        let records = &mut self.0;
        let earlier_twin = |later: usize| records[..later].iter().position(|loss| loss.reason == records[later].reason);
        if let Some((earlier, later)) = (1..records.len()).find_map(|later| Some((earlier_twin(later)?, later))) {
            let merged = records.remove(later);
            records[earlier].extend(merged);
        }
    }

    pub fn records(&self) -> &[Loss] {
        &self.0
    }
}

impl Loss {
    pub(crate) fn extend(&mut self, later: Loss) {
        self.count += later.count;
        self.last_id = later.last_id;
        self.at = later.at;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_stay_bounded_and_keep_their_sum_and_ends() {
        let mut losses = Losses::default();
        for hour in 0..500 {
            let reason = if hour % 2 == 0 { LossReason::Retention } else { LossReason::Overflow };
            let (first_id, last_id) = (format!("{hour}a").into(), format!("{hour}z").into());
            let at = Timestamp::from_millis(hour * 3_600_000);
            losses.record(Loss { topic: "t".into(), reason, count: 3, first_id, last_id, at });
        }
        let records = losses.records();
        assert_eq!(records.len(), Losses::RECORDS_MAX);
        assert_eq!(records.iter().map(|loss| loss.count).sum::<u64>(), 1500);
        assert_eq!((records[0].first_id.as_str(), records[31].last_id.as_str()), ("0a", "499z"));
    }
}
