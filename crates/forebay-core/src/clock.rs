//! Keeping waits and ages true when the wall clock is stepped. There are three kinds of time, each a [`Timestamp`]:
//!
//! | Time | Is | Used for |
//! | --- | --- | --- |
//! | Wall | What the machine's clock says now | Stamps and signatures: all that users see |
//! | Steady | The wall time at the process's start, plus the time that has really passed | Core's every `now` |
//! | Store | Steady time that carries on across restarts | The waits and ages in the embedded store |
//!
//! On a machine whose clock is never stepped, the three are equal.

use std::ops::{Add, Neg, Range, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::feed::{Change, FeedStatus, Found, Request, Response, Row, Tries};
use crate::time::Timestamp;

/// A smaller jump of the wall clock is not taken for a step, and steady time follows it.
pub const STEP_MIN: Duration = Duration::from_millis(100);
/// How far another machine's clock may be ahead of ours, for its stamps to still count as just made.
const SKEW_MAX: Duration = Duration::from_secs(60);
const STEPS_KEPT: usize = 64;

/// How far one kind of time is ahead of another, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset(pub i64);

impl ClockOffset {
    pub const ZERO: Self = Self(0);

    /// What must be added to `from` to get `to`.
    pub fn between(from: Timestamp, to: Timestamp) -> Self {
        Self(to.as_micros() - from.as_micros())
    }

    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }
}

impl Neg for ClockOffset {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.saturating_neg())
    }
}

impl Add<ClockOffset> for Timestamp {
    type Output = Self;

    /// "Never" stays never.
    fn add(self, offset: ClockOffset) -> Self {
        if self == Self::MAX { self } else { Self::from_micros(self.as_micros().saturating_add(offset.0)) }
    }
}

impl Sub<ClockOffset> for Timestamp {
    type Output = Self;

    fn sub(self, offset: ClockOffset) -> Self {
        self.add(-offset)
    }
}

/// One instant, in two kinds of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockReading {
    pub wall: Timestamp,
    pub steady: Timestamp,
}

/// Makes steady time from readings of the wall clock and the monotonic clock, and remembers the steps that it saw.
#[derive(Clone, Debug, Default)]
pub struct SteadyClock {
    /// The steady time at which the monotonic clock read zero.
    origin: Timestamp,
    latest: Timestamp,
    /// Oldest first: the last steady time known to be before each step, and how far the wall clock was ahead after it.
    steps: Vec<(Timestamp, ClockOffset)>,
}

impl SteadyClock {
    /// The wall clock read `wall` when the monotonic clock read zero.
    pub fn new(wall: Timestamp) -> Self {
        Self { origin: wall, latest: wall, steps: Vec::new() }
    }

    /// `wall` was read between the two monotonic readings, so a pause of the thread is never taken for a step.
    pub fn read(&mut self, wall: Timestamp, monotonic: Range<Duration>) -> ClockReading {
        let (earliest, latest) = (self.origin + monotonic.start, self.origin + monotonic.end);
        if !(earliest - STEP_MIN..=latest + STEP_MIN).contains(&(wall - self.offset())) {
            if self.steps.len() == STEPS_KEPT {
                self.steps.remove(0);
            }
            self.steps.push((self.latest, ClockOffset::between(earliest, wall)));
        }
        // From the wall clock, so that a stamp and its steady time differ by exactly the offset.
        self.latest = self.latest.max(wall - self.offset());
        ClockReading { wall, steady: self.latest }
    }

    /// How far the wall clock is ahead of steady time now.
    pub fn offset(&self) -> ClockOffset {
        self.steps.last().map_or(ClockOffset::ZERO, |(_, offset)| *offset)
    }

    pub fn has_stepped(&self) -> bool {
        !self.steps.is_empty()
    }

    /// The steady time at which a stamp was made, by this machine or another. Never later than the last reading.
    ///
    /// After a step back, one stamp can mean two moments. The later is taken, so that no event is lost for an age
    /// that it does not have.
    pub fn steady_time_of(&self, stamp: Timestamp) -> Timestamp {
        let after_each_step = self.steps.iter().rev().map(|&(from, offset)| (from, stamp - offset));
        let mut meanings = after_each_step.chain([(Timestamp::MIN, stamp)]);
        let possible = meanings.find(|(from, steady)| (*from..=self.latest + SKEW_MAX).contains(steady));
        possible.map_or(self.latest, |(_, steady)| steady.min(self.latest))
    }

    /// How long before the steady time `now` a stamp was made.
    pub fn age_of(&self, stamp: Timestamp, now: Timestamp) -> Duration {
        now.since(if self.has_stepped() { self.steady_time_of(stamp) } else { stamp })
    }

    /// Turns tries that were stored in wall time into steady time. The wait between them keeps its length.
    pub fn make_steady(&self, tries: &mut Tries) {
        tries.shift(ClockOffset::between(tries.last_at, self.steady_time_of(tries.last_at)));
    }
}

/// What a store keeps of its time, in order to carry on after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SavedClock {
    /// How far store time was ahead of the wall clock.
    pub offset: ClockOffset,
    /// A store time that has passed.
    pub latest: Timestamp,
}

impl SavedClock {
    /// The store time at which to carry on. Only the wall clock can say how long the store was closed.
    pub fn resume(self, wall: Timestamp) -> Timestamp {
        // The clock was once set back, and has now passed where it was. Perhaps it has been put right again, and
        // then keeping the offset would make every event older by that much.
        if self.offset.0 > 0 && wall >= self.latest {
            return wall;
        }
        // If it was set back while the store was closed, no time has passed for all that can be known.
        (wall + self.offset).max(self.latest)
    }
}

impl Tries {
    pub fn shift(&mut self, offset: ClockOffset) {
        (self.last_at, self.retry_at) = (self.last_at + offset, self.retry_at + offset);
    }
}

impl Row {
    pub fn shift(&mut self, offset: ClockOffset) {
        (self.born, self.since) = (self.born + offset, self.since + offset);
        self.tries.iter_mut().for_each(|tries| tries.shift(offset));
    }
}

impl FeedStatus {
    pub fn shift(&mut self, offset: ClockOffset) {
        let times = [&mut self.oldest_unread, &mut self.oldest_shelved, &mut self.next_timer];
        times.into_iter().flatten().for_each(|time| *time = *time + offset);
    }
}

impl Request {
    /// Moves its waits and ages from steady time into a back end's own, which is `offset` ahead.
    pub fn shift(&mut self, offset: ClockOffset) {
        if offset.is_zero() {
            return;
        }
        self.reads.timers_until = self.reads.timers_until + offset;
        for change in &mut self.changes {
            match change {
                Change::Shelve(entry) => entry.row.shift(offset),
                Change::Rewrite { row, .. } => row.shift(offset),
                Change::Finish { .. } | Change::DeadLetter { .. } => {}
            }
        }
    }

    /// Moves the times that users will see, those of dead letters and losses, from steady time into wall time.
    pub fn stamp(&mut self, wall_offset: ClockOffset) {
        if wall_offset.is_zero() {
            return;
        }
        let kept = self.changes.iter_mut().filter_map(|change| match change {
            Change::DeadLetter { letter, .. } => Some(&mut letter.failed_at),
            _ => None,
        });
        let lost = self.losses.iter_mut().map(|loss| &mut loss.at);
        kept.chain(lost).for_each(|time| *time = *time + wall_offset);
    }
}

impl Response {
    /// The reverse of [`Request::shift`], given the opposite offset. Events keep their stamps.
    pub fn shift(&mut self, offset: ClockOffset) {
        if offset.is_zero() {
            return;
        }
        self.status.shift(offset);
        let batches = self.lanes.iter_mut().chain([&mut self.queue]).flat_map(|batch| &mut batch.entries);
        let entries = self.log.iter_mut().chain(batches).map(|entry| &mut entry.row);
        entries.chain(&mut self.timers).chain(&mut self.oldest).for_each(|row| row.shift(offset));
        for found in &mut self.found {
            match found {
                Found::Unread { published_at } => *published_at = *published_at + offset,
                Found::Shelved(entry) => entry.row.shift(offset),
                _ => {}
            }
        }
    }
}
