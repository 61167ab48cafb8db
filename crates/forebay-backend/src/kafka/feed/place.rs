//! Where a subscription stands on a topic. This is a stored format: see [`super::journal`] for its version.

use std::collections::BTreeMap;
use std::ops::Range;

use forebay_core::feed::Tries;
use forebay_core::ledger::{Loss, LossReason, Losses, Tally};
use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::ranges::Ranges;
use crate::broker::Account;
use crate::clock;
use crate::kafka::record::Address;
use crate::kafka::topic::Measure;

/// Stands for a partition where an offset is that of a dead letter, in the feed's own topic.
pub(super) const LETTERS: i32 = -1;

/// What the last owner knew of the unfinished events, to account for them should they vanish.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Outlook {
    pub backlog: u64,
    /// When the first unread event was published; without one, when that was so.
    pub oldest: Timestamp,
    /// Some offsets were seen to hold no event, so a count of offsets is only a bound.
    pub has_gaps: bool,
    /// The ledger includes such a count.
    pub estimated: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Place {
    pub incarnation: u32,
    /// For each partition, the first offset that the subscription was ever due.
    pub began: BTreeMap<i32, i64>,
    /// For each partition, the offsets that need nothing more, from 0 on.
    pub finished: BTreeMap<i32, Ranges>,
    /// By partition and offset.
    pub tries: BTreeMap<i32, BTreeMap<i64, Tries>>,
    pub dead: Ranges,
    /// Letters that are back in the backlog.
    pub redriven: Ranges,
    pub redriven_at: Timestamp,
    pub account: Account,
    pub outlook: Outlook,
}

/// What one settlement changes.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Step {
    pub finished: BTreeMap<i32, Ranges>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tried: Vec<(i32, i64, Tries)>,
    #[serde(skip_serializing_if = "Ranges::is_empty")]
    pub buried: Ranges,
    pub tally: Tally,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub losses: Option<Losses>,
    pub outlook: Outlook,
}

impl Place {
    /// Starts over at these offsets, keeping the account and the dead letters.
    pub fn begin(&mut self, incarnation: u32, offsets: &[i64]) {
        if std::mem::replace(&mut self.incarnation, incarnation) != incarnation {
            self.began.clear();
        }
        self.finished.clear();
        self.tries.retain(|partition, _| *partition == LETTERS);
        for (partition, &offset) in (0..).zip(offsets) {
            self.began.entry(partition).and_modify(|began| *began = offset.min(*began)).or_insert(offset);
            self.finished.insert(partition, Ranges::from(0..offset));
        }
    }

    pub fn apply(&mut self, step: Step) {
        for (partition, offset, tries) in step.tried {
            self.tries.entry(partition).or_default().insert(offset, tries);
        }
        step.finished.iter().for_each(|(partition, offsets)| self.finish(*partition, offsets));
        self.dead.add(&step.buried);
        (self.account.tally, self.outlook) = (step.tally, step.outlook);
        if let Some(losses) = step.losses {
            self.account.losses = losses;
        }
    }

    pub fn finish(&mut self, partition: i32, offsets: &Ranges) {
        if let Some(tries) = self.tries.get_mut(&partition) {
            offsets.runs().for_each(|run| tries.extract_if(run, |_, _| true).for_each(drop));
        }
        match partition {
            LETTERS => _ = self.redriven.subtract(offsets),
            _ => self.finished.entry(partition).or_default().add(offsets),
        }
    }

    pub fn tries_of(&self, partition: i32, offset: i64) -> Option<Tries> {
        self.tries.get(&partition)?.get(&offset).cloned()
    }

    pub fn unfinished(&self, partition: i32, within: Range<i64>) -> Ranges {
        self.finished.get(&partition).unwrap_or(&Ranges::default()).absent(within)
    }

    /// For each partition, its first unfinished offset: what the consumer group commits.
    pub fn commits(&self) -> Vec<(i32, i64)> {
        self.finished.iter().map(|(partition, finished)| (*partition, finished.next_absent(0))).collect()
    }

    /// Fits the place to a topic that may have been replaced, or have lost its end, since the place was saved.
    pub fn reconcile(&mut self, topic: &str, measure: &Measure) {
        if self.incarnation != measure.shape.incarnation {
            let (partition, offset) = self.commits().first().copied().unwrap_or_default();
            let near_id = Address { incarnation: self.incarnation, partition, offset }.id();
            self.lose_unnamed(topic, self.outlook.backlog.saturating_sub(self.redriven.len()), &near_id);
            self.outlook = Outlook { estimated: true, oldest: clock::now(), ..Outlook::default() };
            self.begin(measure.shape.incarnation, &vec![0; measure.held.len()]);
        }
        // After an unclean election or a power cut, new events get offsets that were finished once.
        for (partition, held) in (0..).zip(&measure.held) {
            self.outlook.estimated |= self.finished.entry(partition).or_default().remove(held.end..i64::MAX) > 0;
            self.tries.entry(partition).or_default().split_off(&held.end);
        }
    }

    /// Counts the letters outside the offsets that their topic still holds.
    pub fn lose_letters(&mut self, topic: &str, held: Range<i64>) {
        let gone = Ranges::from(held).absent(0..i64::MAX);
        let (dead, redriven) = (self.dead.subtract(&gone), self.redriven.subtract(&gone));
        self.finish(LETTERS, &gone);
        self.account.tally.dead = self.account.tally.dead.saturating_sub(dead);
        self.lose_unnamed(topic, dead + redriven, "");
    }

    fn lose_unnamed(&mut self, topic: &str, count: u64, near_id: &str) {
        if count > 0 {
            let (first_id, last_id, reason) = (near_id.into(), near_id.into(), LossReason::Trimmed);
            self.account.lose(Loss { topic: topic.into(), reason, count, first_id, last_id, at: clock::now() });
        }
    }
}
