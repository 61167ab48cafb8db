//! When records reached the broker. Their timestamps are their producers' to choose, and may be of any age.

use std::time::Duration;

use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};

const MARKS_MAX: usize = 24;
/// A timestamp may be this much older than its record's arrival, by the way there or a difference of clocks.
const DELAY_MAX: Duration = Duration::from_secs(1);

/// A time, and where each partition ended then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Mark(Timestamp, Vec<i64>);

impl Mark {
    fn end(&self, partition: i32) -> i64 {
        self.1.get(partition as usize).copied().unwrap_or(0)
    }
}

/// Some measurements of a topic, oldest first, and fewer the older they are. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Arrivals(Vec<Mark>);

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn last_ends(&self) -> &[i64] {
        self.0.last().map_or(&[], |mark| &mark.1)
    }

    pub fn note(&mut self, at: Timestamp, ends: &[i64]) {
        match &mut self.0[..] {
            [.., last] if at <= last.0 && last.1 == ends => {}
            [.., before, last] if before.1 == ends && last.1 == ends => last.0 = at,
            _ => self.0.push(Mark(at, ends.into())),
        }
        if self.0.len() > MARKS_MAX {
            // What the loss of a mark blurs, as a share of its age.
            let blur = |index: &usize| {
                let (before, after) = (self.0[index - 1].0, self.0[index + 1].0);
                after.since(before).as_millis() * 1000 / (at.since(after).as_millis() + 1000)
            };
            let least = (1..MARKS_MAX).min_by_key(blur).unwrap_or(1);
            self.0.remove(least);
        }
    }

    /// Forgets what concerns only offsets before each `(partition, offset)`.
    pub fn forget_before(&mut self, offsets: &[(i32, i64)]) {
        let is_before = |mark: &&Mark| offsets.iter().all(|(partition, offset)| mark.end(*partition) <= *offset);
        let before = self.0.iter().take_while(is_before).count();
        self.0.drain(..before.saturating_sub(1));
    }

    /// The last time at which a record was not there yet, and the first at which it was.
    pub fn bounds(&self, partition: i32, offset: i64) -> (Option<Timestamp>, Option<Timestamp>) {
        let (before, after) = self.0.split_at(self.0.partition_point(|mark| mark.end(partition) <= offset));
        (before.last().map(|mark| mark.0), after.first().map(|mark| mark.0))
    }

    /// When a record had arrived, if its `stamp` is not that time: the record came later, or it was past the topic's
    /// `retention` when it was first seen.
    pub fn later_than(
        &self,
        stamp: Timestamp,
        (partition, offset): (i32, i64),
        retention: Option<Duration>,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let (absent_at, seen_at) = self.bounds(partition, offset);
        let seen_at = seen_at.unwrap_or(now).min(now);
        let is_backdated = absent_at.is_some_and(|absent_at| stamp + DELAY_MAX < absent_at)
            || retention.is_some_and(|retention| stamp + retention <= seen_at);
        Some(seen_at).filter(|seen_at| is_backdated && *seen_at > stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_never_dated_before_it_came_nor_much_after() {
        let (mut arrivals, at) = (Arrivals::default(), |second: i64| Timestamp::from_millis(second * 1000));
        // One record a second from 1,000 on, each numbered by its second.
        (1000..100_000).for_each(|second| arrivals.note(at(second), &[second + 1]));
        assert_eq!(arrivals.0.len(), MARKS_MAX);
        for second in (1001..100_000).step_by(97) {
            let later_than = |stamp| arrivals.later_than(stamp, (0, second), None, at(100_000));
            assert_eq!(later_than(at(second)), None);
            let age = at(100_000).since(later_than(at(1)).unwrap()).as_secs() as i64;
            assert!(age <= 100_000 - second && age >= (100_000 - second) / 3, "{age} at {second}");
        }
    }
}
