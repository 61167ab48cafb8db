//! A set of `seq`s, kept as ranges since most are consecutive.

use std::ops::Range;

use forebay_core::feed::Seq;

/// Pairs of a first `seq` and the one past the last, in order, and none empty.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Spans(Vec<(Seq, Seq)>);

impl Spans {
    /// `seqs` lie above all that the set holds.
    pub fn push(&mut self, seqs: Range<Seq>) {
        match self.0.last_mut() {
            _ if seqs.is_empty() => {}
            Some((_, end)) if *end == seqs.start => *end = seqs.end,
            _ => self.0.push((seqs.start, seqs.end)),
        }
    }

    /// Whether it was there.
    pub fn remove(&mut self, seq: Seq) -> bool {
        let Some(index) = self.position(seq) else { return false };
        let (start, end) = self.0[index];
        match (start < seq, seq + 1 < end) {
            (false, false) => _ = self.0.remove(index),
            (false, true) => self.0[index].0 = seq + 1,
            (true, false) => self.0[index].1 = seq,
            (true, true) => {
                self.0[index].1 = seq;
                self.0.insert(index + 1, (seq + 1, end));
            }
        }
        true
    }

    pub fn contains(&self, seq: Seq) -> bool {
        self.position(seq).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = Seq> {
        self.0.iter().flat_map(|&(start, end)| start..end)
    }

    fn position(&self, seq: Seq) -> Option<usize> {
        let index = self.0.partition_point(|&(_, end)| end <= seq);
        self.0.get(index).filter(|(start, _)| *start <= seq).map(|_| index)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn spans_behave_as_a_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut spans, mut model, mut end) = (Spans::default(), BTreeSet::new(), 1);
        for _ in 0..300 {
            let seqs = end..end + random.u64(0..6);
            end = seqs.end;
            model.extend(seqs.clone());
            spans.push(seqs);
            for seq in std::iter::repeat_with(|| random.u64(end.saturating_sub(12)..end + 2)).take(4) {
                assert_eq!(spans.remove(seq), model.remove(&seq));
            }
            assert!(spans.iter().eq(model.iter().copied()));
        }
    }
}
