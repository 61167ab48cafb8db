//! How long other programs' messages have been in a queue, at least. RabbitMQ does not record when one arrived, and a
//! producer's timestamp may be any time, so this goes by when the queue was first seen to be that long.

use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};

const MARKS_MAX: usize = 24;

/// Each mark says that the first so many messages were there at its time. Both rise from one mark to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ages(Vec<(u64, Timestamp)>);

impl Ages {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Of the messages so far, `finished` have left, and there have been from `least` to `most` in all.
    pub fn measured(&mut self, finished: u64, least: u64, most: u64, now: Timestamp) {
        // Messages that someone removed must not pass their age on to newer ones.
        if let Some(index) = self.0.iter().position(|(count, _)| *count >= most) {
            self.0.truncate(index + 1);
            self.0[index].0 = most;
        }
        if self.0.last().is_none_or(|(count, _)| *count < least) {
            self.0.push((least, now));
        }
        self.0.retain(|(count, _)| *count > finished);
        if self.0.len() > MARKS_MAX {
            // Without a mark, all since the one before it get the next time. Choose where that errs least by age.
            let error = |index: usize| {
                let (at, next) = (self.0[index - 1].1, self.0[index + 1].1);
                next.since(at).as_secs_f64() / now.since(at).as_secs_f64().max(1e-6)
            };
            let closest = (1..MARKS_MAX).min_by(|a, b| error(*a).total_cmp(&error(*b)));
            self.0.remove(closest.unwrap_or(1));
        }
    }

    /// By when the message with this many before it was in the queue.
    pub fn at(&self, position: u64) -> Option<Timestamp> {
        self.0.iter().find(|(count, _)| *count > position).map(|(_, at)| *at)
    }

    /// For the next reader. It takes the finished messages for the oldest, so that no message can seem too old.
    pub fn without(&self, finished: u64) -> Self {
        Self(self.0.iter().filter(|(count, _)| *count > finished).map(|(count, at)| (count - finished, *at)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(number: u64) -> Timestamp {
        Timestamp::from_millis(number as i64 * 1000)
    }

    #[test]
    fn no_message_seems_older_than_it_is_nor_far_younger() {
        const COUNT: u64 = 10_000;
        let mut ages = Ages::default();
        (1..=COUNT).for_each(|count| ages.measured(0, count, count, second(count)));
        for position in 0..COUNT - 100 {
            let (real, shown) = (second(COUNT).since(second(position + 1)), ages.at(position).unwrap());
            assert!((real / 4..=real).contains(&second(COUNT).since(shown)), "{position}");
        }
        assert_eq!(ages.without(500).at(0), ages.at(500));
    }

    #[test]
    fn purged_messages_leave_their_age_to_no_other() {
        let mut ages = Ages::default();
        for (count, at) in [(100, 1), (10, 2), (50, 3)] {
            ages.measured(0, count, count, second(at));
        }
        assert_eq!([9, 10, 50].map(|position| ages.at(position)), [Some(second(1)), Some(second(3)), None]);
    }
}
