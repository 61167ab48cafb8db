//! A subscription's progress on a topic. This is a stored format: see [`super::journal`] for its version.

use std::collections::BTreeMap;
use std::ops::Range;

use forebay_core::feed::Tries;
use forebay_core::ledger::{Loss, LossReason, Losses, Tally};
use forebay_core::repair::Repair;
use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::arrivals::Arrivals;
use super::offsets::OffsetSet;
use super::tries::TriesByOffset;
use crate::broker::Totals;
use crate::clock;
use crate::kafka::log::TopicInfo;
use crate::kafka::record::RecordAddress;

/// Used as the partition of a dead letter, whose offset is in the feed's dead-letter topic.
pub(super) const DEAD_LETTERS: i32 = -1;

/// What the last owner knew of the unfinished events, so that they can be counted as lost if they vanish.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct BacklogEstimate {
    pub backlog: u64,
    /// The timestamp of the first unread event; without one, when that was so.
    pub oldest: Timestamp,
    /// Some offsets were seen to hold no event, so a count of offsets is only a bound.
    pub has_gaps: bool,
    /// The ledger includes such a count.
    pub estimated: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub incarnation: u32,
    /// For each partition, the first offset that the subscription was ever due.
    pub began: BTreeMap<i32, i64>,
    /// For each partition, the offsets that need nothing more, from 0 on.
    pub finished: BTreeMap<i32, OffsetSet>,
    pub tries: TriesByOffset,
    pub dead: OffsetSet,
    /// Letters that are back in the backlog, and the copies of replayed events.
    pub redriven: OffsetSet,
    pub redriven_at: Timestamp,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repairs: Vec<Repair>,
    #[serde(rename = "account")]
    pub totals: Totals,
    #[serde(rename = "outlook")]
    pub estimate: BacklogEstimate,
    #[serde(default, skip_serializing_if = "Arrivals::is_empty")]
    pub arrivals: Arrivals,
}

/// What one settlement changes.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Delta {
    pub finished: BTreeMap<i32, OffsetSet>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tried: Vec<(i32, i64, Tries)>,
    #[serde(rename = "buried", skip_serializing_if = "OffsetSet::is_empty")]
    pub dead_lettered: OffsetSet,
    pub tally: Tally,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub losses: Option<Losses>,
    #[serde(rename = "outlook")]
    pub estimate: BacklogEstimate,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrivals: Option<Arrivals>,
}

impl Progress {
    /// Starts over at these offsets, keeping the totals and the dead letters.
    pub fn begin(&mut self, incarnation: u32, offsets: &[i64]) {
        if std::mem::replace(&mut self.incarnation, incarnation) != incarnation {
            self.began.clear();
            self.arrivals = Arrivals::default();
        }
        self.finished.clear();
        self.tries.keep_only(DEAD_LETTERS);
        for (partition, &offset) in (0..).zip(offsets) {
            self.began.entry(partition).and_modify(|began| *began = offset.min(*began)).or_insert(offset);
            self.finished.insert(partition, OffsetSet::from(0..offset));
        }
    }

    pub fn apply(&mut self, delta: Delta) {
        for (partition, offset, tries) in delta.tried {
            self.tries.insert(partition, offset, tries);
        }
        delta.finished.iter().for_each(|(partition, offsets)| self.finish(*partition, offsets));
        self.dead.add(&delta.dead_lettered);
        (self.totals.tally, self.estimate) = (delta.tally, delta.estimate);
        if let Some(losses) = delta.losses {
            self.totals.losses = losses;
        }
        if let Some(arrivals) = delta.arrivals {
            self.arrivals = arrivals;
        }
    }

    pub fn finish(&mut self, partition: i32, offsets: &OffsetSet) {
        offsets.ranges().for_each(|range| self.tries.remove(partition, range));
        match partition {
            DEAD_LETTERS => _ = self.redriven.subtract(offsets),
            _ => self.finished.entry(partition).or_default().add(offsets),
        }
    }

    /// Whether the subscription was due the record at this address, and is done with it in its own partition.
    pub fn has_passed(&self, RecordAddress { incarnation, partition, offset }: RecordAddress) -> bool {
        incarnation == self.incarnation
            && self.began.get(&partition).is_none_or(|began| offset >= *began)
            && self.finished.get(&partition).is_some_and(|finished| finished.contains(offset))
    }

    pub fn unfinished(&self, partition: i32, within: Range<i64>) -> OffsetSet {
        self.finished.get(&partition).unwrap_or(&OffsetSet::default()).absent(within)
    }

    /// For each partition, its first unfinished offset: what the consumer group commits.
    pub fn commits(&self) -> Vec<(i32, i64)> {
        self.finished.iter().map(|(partition, finished)| (*partition, finished.next_absent(0))).collect()
    }

    /// Adjusts to a topic that may have been replaced, or have lost its last records, since the progress was saved.
    pub fn reconcile(&mut self, topic: &str, info: &TopicInfo) {
        if self.incarnation != info.metadata.incarnation {
            let (partition, offset) = self.commits().first().copied().unwrap_or_default();
            let near_id = RecordAddress { incarnation: self.incarnation, partition, offset }.id();
            self.lose_unnamed(topic, self.estimate.backlog.saturating_sub(self.redriven.len()), &near_id);
            self.estimate = BacklogEstimate { estimated: true, oldest: clock::now(), ..BacklogEstimate::default() };
            self.begin(info.metadata.incarnation, &vec![0; info.watermarks.len()]);
        }
        // After an unclean election or a power cut, new events get offsets that were finished once.
        for (partition, watermarks) in (0..).zip(&info.watermarks) {
            self.estimate.estimated |= self.finished.entry(partition).or_default().remove(watermarks.end..i64::MAX) > 0;
            self.tries.remove(partition, watermarks.end..);
        }
    }

    /// Counts as lost the dead letters that their topic no longer has.
    pub fn lose_letters(&mut self, topic: &str, watermarks: Range<i64>) {
        let gone = OffsetSet::from(watermarks).absent(0..i64::MAX);
        let (dead, redriven) = (self.dead.subtract(&gone), self.redriven.subtract(&gone));
        self.finish(DEAD_LETTERS, &gone);
        self.totals.tally.dead = self.totals.tally.dead.saturating_sub(dead);
        self.lose_unnamed(topic, dead + redriven, "");
    }

    fn lose_unnamed(&mut self, topic: &str, count: u64, near_id: &str) {
        if count > 0 {
            let (first_id, last_id, reason) = (near_id.into(), near_id.into(), LossReason::Trimmed);
            self.totals.lose(Loss { topic: topic.into(), reason, count, first_id, last_id, at: clock::now() });
        }
    }
}
