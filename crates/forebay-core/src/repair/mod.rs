//! Putting chosen events right: which ones, how their errors group, and how fast they go back to the backlog.
//!
//! A *repair* is a redrive or a replay that goes on in the background. Each feed that it touches stores its own part
//! of it, a [`Repair`], in the same write as the step that the part has just taken.

mod groups;
mod pace;
mod selection;

use std::fmt;
use std::str::FromStr;

pub use groups::{ErrorGroup, Groups};
pub use pace::{Pace, RATE_RANGE, Room, SMALL_REPAIR};
pub use selection::{Selection, Selector};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::event::EventId;
use crate::time::Timestamp;

/// The most repairs that one subscription runs at once.
pub const REPAIRS_MAX: usize = 16;
/// The most events that a replay remembers to leave out.
pub const EXCLUDED_MAX: usize = 1000;

/// A dead letter's place among its feed's letters. A letter that dies again gets a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LetterKey(pub u64, pub u64);

impl fmt::Display for LetterKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(first, 0) => write!(formatter, "{first}"),
            Self(first, second) => write!(formatter, "{first}-{second}"),
        }
    }
}

impl FromStr for LetterKey {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, second) = text.split_once('-').unwrap_or((text, "0"));
        Ok(Self(first.parse()?, second.parse()?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RepairKind {
    Redrive,
    Replay,
}

/// A redrive or a replay that is going on in the background.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RepairStatus {
    pub id: String,
    pub kind: RepairKind,
    /// The events that it selected when it was asked for.
    pub selected: u64,
    /// Those that it has returned to the backlog.
    pub done: u64,
    /// The most events a second.
    #[schema(required)]
    pub rate: Option<f64>,
    pub started_at: Timestamp,
}

impl RepairStatus {
    #[doc(hidden)]
    pub fn new(id: String, kind: RepairKind, rate: Option<f64>, started_at: Timestamp) -> Self {
        Self { id, kind, selected: 0, done: 0, rate, started_at }
    }
}

/// One feed's part of a repair. This is a stored format: fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repair {
    /// With this feed's counts.
    pub status: RepairStatus,
    pub selection: Selection,
    pub remaining: Remaining,
}

/// Where a repair has yet to look.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Remaining {
    /// The letters in this range. Those that died after the repair was asked for lie beyond it.
    Letters {
        after: Option<LetterKey>,
        through: LetterKey,
    },
    Events(RemainingEvents),
    /// This part is done. It is kept for its counts until the other parts are.
    Nothing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemainingEvents {
    /// Selected, and next to go.
    pub queued: Vec<EventId>,
    /// The cursor from which the topic is read once those have gone; `None` if there is no more to read.
    pub after: Option<String>,
    /// Events that were not finished when the replay was asked for, and may be by the time it reaches them.
    pub excluded: Vec<EventId>,
}

impl Repair {
    pub fn left(&self) -> u64 {
        self.status.selected.saturating_sub(self.status.done)
    }

    /// Counts a step of `events`, and ends the part if that was all.
    pub fn advance(&mut self, events: u64, remaining: Remaining) {
        self.status.done = (self.status.done + events).min(self.status.selected);
        self.remaining = remaining;
        if self.allowance() == 0 {
            self.remaining = Remaining::Nothing;
        }
    }

    /// How many more events it may take. A replay that could not remember all that it should leave out takes some of
    /// those too, and must then go on to the end of its range to reach the last ones that it did select.
    pub fn allowance(&self) -> u64 {
        match &self.remaining {
            Remaining::Nothing => 0,
            Remaining::Events(events) if events.queued.is_empty() && events.after.is_none() => 0,
            Remaining::Events(events) if events.excluded.len() >= EXCLUDED_MAX => u64::MAX,
            Remaining::Letters { .. } | Remaining::Events(_) => self.left(),
        }
    }
}

/// What to do with a step that is ready to be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepVerdict {
    /// With the index of the stored part, which the step replaces.
    Take(usize),
    Stopped,
    /// A step that seemed to fail was stored after all. The repair must go on from what is stored.
    GotFurther,
}

/// Judges a step that was made from the part `before`, by the parts that its feed has `stored`.
pub fn judge_step(stored: &[Repair], before: &Repair) -> StepVerdict {
    let Some(index) = stored.iter().position(|part| part.status.id == before.status.id) else {
        return StepVerdict::Stopped;
    };
    // The count alone cannot tell, since it stops at `selected` and a replay may go on past that.
    let is_unmoved = stored[index].status.done == before.status.done && stored[index].remaining == before.remaining;
    if is_unmoved { StepVerdict::Take(index) } else { StepVerdict::GotFurther }
}

/// Adds up the parts of each repair. The oldest comes first.
pub fn statuses<'a>(parts: impl IntoIterator<Item = &'a Repair>) -> Vec<RepairStatus> {
    let mut all: Vec<RepairStatus> = Vec::new();
    for Repair { status, .. } in parts {
        match all.iter_mut().find(|whole| whole.id == status.id) {
            Some(whole) => (whole.selected, whole.done) = (whole.selected + status.selected, whole.done + status.done),
            None => all.push(status.clone()),
        }
    }
    all.sort_by_key(|status| status.started_at);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(id: &str, selected: u64, remaining: Remaining) -> Repair {
        let status = RepairStatus::new(id.into(), RepairKind::Replay, None, Timestamp::MIN);
        Repair { status: RepairStatus { selected, ..status }, selection: Selection::default(), remaining }
    }

    fn reading(excluded: usize) -> Remaining {
        let excluded = vec![EventId::default(); excluded];
        Remaining::Events(RemainingEvents { queued: Vec::new(), after: Some("7".into()), excluded })
    }

    #[test]
    fn a_part_ends_at_its_count_unless_it_may_have_taken_others() {
        let (mut exact, mut inexact) = (part("a", 5, reading(3)), part("a", 5, reading(EXCLUDED_MAX)));
        exact.advance(4, reading(3));
        assert_eq!(exact.allowance(), 1);
        exact.advance(1, reading(3));
        assert_eq!(exact.remaining, Remaining::Nothing);

        inexact.advance(6, reading(EXCLUDED_MAX));
        assert_eq!((inexact.status.done, inexact.allowance()), (5, u64::MAX));
        inexact.advance(0, Remaining::Events(RemainingEvents::default()));
        assert_eq!(inexact.remaining, Remaining::Nothing);
    }

    #[test]
    fn a_step_is_taken_only_from_where_the_stored_part_stands() {
        let letters = |after| Remaining::Letters { after: Some(LetterKey(after, 0)), through: LetterKey(9, 0) };
        for (start, next) in [(letters(1), letters(3)), (reading(0), reading(0)), (letters(7), Remaining::Nothing)] {
            let before = part("a", 5, start);
            let mut stored = [part("b", 5, reading(0)), before.clone()];
            assert_eq!(judge_step(&stored, &before), StepVerdict::Take(1));

            stored[1].advance(2, next);
            assert_eq!(judge_step(&stored, &before), StepVerdict::GotFurther);
            assert_eq!(judge_step(&stored, &stored[1]), StepVerdict::Take(1));
            assert_eq!(judge_step(&stored[..1], &before), StepVerdict::Stopped);
        }
    }

    #[test]
    fn a_replay_that_is_past_its_count_takes_no_step_twice() {
        let at = |cursor: &str| {
            let excluded = vec![EventId::default(); EXCLUDED_MAX];
            Remaining::Events(RemainingEvents { queued: Vec::new(), after: Some(cursor.into()), excluded })
        };
        let mut before = part("a", 5, at("0"));
        before.advance(5, at("5"));
        let mut stored = before.clone();
        stored.advance(2, at("7"));
        assert_eq!(stored.status.done, before.status.done);
        assert_eq!(judge_step(&[stored], &before), StepVerdict::GotFurther);
    }

    #[test]
    fn the_parts_of_a_repair_add_up() {
        let mut parts = [part("a", 5, reading(0)), part("b", 1, reading(0)), part("a", 7, reading(0))];
        parts[2].advance(2, reading(0));
        let counts: Vec<_> = statuses(&parts).into_iter().map(|it| (it.id, it.selected, it.done)).collect();
        assert_eq!(counts, [("a".into(), 12, 2), ("b".into(), 1, 0)]);
    }

    #[test]
    fn a_stored_part_keeps_its_form() {
        let stored = concat!(
            r#"{"status":{"id":"a","kind":"redrive","selected":9,"done":2,"rate":0.5,"#,
            r#""started_at":"2026-01-31T09:00:00.000000Z"},"selection":{"error":"422"},"#,
            r#""remaining":{"letters":{"after":[3,0],"through":[20,1]}}}"#
        );
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Repair>(stored).unwrap()).unwrap(), stored);
    }

    #[test]
    fn a_key_is_read_as_it_was_written() {
        for key in [LetterKey(0, 0), LetterKey(7, 0), LetterKey(u64::MAX, 3)] {
            assert_eq!(key.to_string().parse(), Ok(key));
        }
    }
}
