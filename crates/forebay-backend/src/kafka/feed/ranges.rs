//! A set of offsets whose size follows its number of runs, not of offsets.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Stored as the lengths of alternating gaps and runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<u64>", into = "Vec<u64>")]
pub(super) struct Ranges {
    /// From start to end. No two touch.
    runs: BTreeMap<i64, i64>,
    len: u64,
}

impl Ranges {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn runs(&self) -> impl DoubleEndedIterator<Item = Range<i64>> {
        self.runs.iter().map(|(start, end)| *start..*end)
    }

    /// From its first offset to past its last.
    pub fn span(&self) -> Range<i64> {
        self.runs().next().zip(self.runs().next_back()).map_or(0..0, |(first, last)| first.start..last.end)
    }

    /// The first offset from this one on that the set lacks.
    pub fn next_absent(&self, offset: i64) -> i64 {
        self.runs.range(..=offset).next_back().map_or(offset, |(_, end)| offset.max(*end))
    }

    pub fn contains(&self, offset: i64) -> bool {
        self.next_absent(offset) > offset
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<i64>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) = self.runs.range(..=end).next_back().filter(|(_, last)| **last >= start) {
            self.runs.remove(&first);
            self.len -= last.abs_diff(first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.runs.insert(start, end);
        self.len += end.abs_diff(start);
    }

    /// Says how many of them it had.
    pub fn remove(&mut self, Range { start, end }: Range<i64>) -> u64 {
        let before = self.len;
        while let Some((&first, &last)) = self.runs.range(..end).next_back().filter(|(_, last)| start < end.min(**last))
        {
            self.runs.remove(&first);
            self.len -= last.abs_diff(first);
            self.insert(first..start);
            self.insert(end..last);
        }
        before - self.len
    }

    pub fn add(&mut self, other: &Self) {
        other.runs().for_each(|run| self.insert(run));
    }

    pub fn subtract(&mut self, other: &Self) -> u64 {
        other.runs().map(|run| self.remove(run)).sum()
    }

    /// The offsets in `within` that the set lacks.
    pub fn absent(&self, within: Range<i64>) -> Self {
        let mut absent = Self::from(within.clone());
        self.runs().take_while(|run| run.start < within.end).for_each(|run| _ = absent.remove(run));
        absent
    }
}

impl From<Range<i64>> for Ranges {
    fn from(run: Range<i64>) -> Self {
        let mut ranges = Self::default();
        ranges.insert(run);
        ranges
    }
}

impl From<Vec<u64>> for Ranges {
    fn from(lengths: Vec<u64>) -> Self {
        let (mut ranges, mut end) = (Self::default(), 0i64);
        for [gap, run] in lengths.as_chunks().0 {
            let start = end.saturating_add_unsigned(*gap);
            end = start.saturating_add_unsigned(*run);
            ranges.insert(start..end);
        }
        ranges
    }
}

impl From<Ranges> for Vec<u64> {
    fn from(ranges: Ranges) -> Self {
        let mut end = 0;
        let lengths =
            |run: Range<i64>| [run.start.abs_diff(std::mem::replace(&mut end, run.end)), run.end.abs_diff(run.start)];
        ranges.runs().flat_map(lengths).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_and_survives_being_stored() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut ranges, mut model) = (Ranges::default(), BTreeSet::new());
        for _ in 0..3000 {
            let start = random.i64(0..100);
            let run = start..start + random.i64(-1..12);
            assert!(ranges.absent(run.clone()).runs().flatten().eq(run.clone().filter(|it| !model.contains(it))));
            if random.bool() {
                ranges.insert(run.clone());
                model.extend(run);
            } else {
                assert_eq!(ranges.remove(run.clone()), run.filter(|offset| model.remove(offset)).count() as u64);
            }
            assert!(ranges.runs().flatten().eq(model.iter().copied()));
            assert_eq!(ranges.len(), model.len() as u64);
            assert_eq!(Some(ranges.next_absent(start)), (start..).find(|offset| !model.contains(offset)));
            assert_eq!(Ranges::from(Vec::from(ranges.clone())), ranges);
        }
    }
}
