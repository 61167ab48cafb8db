//! The rules by which a feed's stored state changes, for every back end that keeps a log and a shelf of its own.
//!
//! A back end commits a request's changes in three steps, all in one transaction:
//!
//! 1. It deletes the shelf rows at [`ranks_named`], and keeps those that it found.
//! 2. It gives them to [`FeedState::apply`], which checks and counts the changes.
//! 3. It performs the [`Writes`] that come back, and saves the state.
//!
//! After a [`BadChange`] the state is half changed: roll back, and load it again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use crate::event::Event;
use crate::feed::{Change, DeadLetter, EventRef, LogPosition, Rank, Route, Row, Seq, Unfinished};
use crate::ledger::{Disposition, Tally};
use crate::time::Timestamp;

/// Redriven and replayed copies that have no row, by their numbers. Once they have been handed over, each range has the
/// number of the first copy that went with it and that one's rank, as `seq` and `turn`. The others took the next turns.
pub type OpenCopies = RangeMap<u64, Option<(u64, Seq, u64)>>;

/// How far one subscription has got in one topic's log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeedState {
    /// Where the next read of the log starts.
    pub cursor: LogPosition,
    /// The events that have been read, and are neither finished nor shelved.
    pub open: RangeSet<Seq>,
    pub open_copies: OpenCopies,
    pub tally: Tally,
    /// The counts of the shelf's rows.
    pub shelved: Unfinished,
}

/// What a back end must store for the changes that were applied.
#[derive(Debug, Default, PartialEq)]
pub struct Writes<'a> {
    /// Rows to put on the shelf, in the order of their ranks.
    pub rows: Vec<Cow<'a, Row>>,
    /// New dead letters, oldest first, each with its event's `seq`.
    pub dead_letters: Vec<(Seq, &'a DeadLetter)>,
    /// The copies of redriven and replayed events that are finished.
    pub unused_copies: Vec<u64>,
    /// The events that were finished, other than as dead letters.
    pub finished: Vec<(Range<Seq>, Disposition)>,
}

/// A change that does not fit the feed's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadChange {
    #[error("a change names event {0}, which is not open")]
    NotOpen(Seq),
    #[error("a change names {0:?}, which is not on the shelf")]
    NotShelved(Rank),
    #[error("a change names {0:?}, which is another event's row")]
    WrongEvent(Rank),
    #[error("a change gives a row {0:?}, which another row has")]
    RankTaken(Rank),
    #[error("a change finishes event {0} as dead without a dead letter")]
    NoDeadLetter(Seq),
    /// The stored counts were wrong before the change.
    #[error("a subscription's count of {0} does not match what is stored")]
    WrongCount(&'static str),
}

/// The ranks of the rows that `changes` rewrite or finish. Some may be of rows that earlier changes among them add.
pub fn ranks_named(changes: &[Change]) -> impl Iterator<Item = Rank> {
    changes.iter().filter_map(|change| match change {
        Change::Shelve(_) => None,
        Change::Rewrite { from, .. } => Some(*from),
        Change::Finish { event_ref, .. } | Change::DeadLetter { event_ref, .. } => event_ref.row,
    })
}

impl FeedState {
    /// A feed that has read nothing, and starts at `cursor`.
    pub fn new(cursor: LogPosition) -> Self {
        Self { cursor, ..Self::default() }
    }

    /// Moves the cursor on. The events that it passes become open.
    pub fn read_to(&mut self, cursor: LogPosition) {
        self.open.insert(self.cursor.seq..cursor.seq);
        self.cursor = cursor;
    }

    /// Opens the first `events` matches of a [narrowed](Route::narrow) route, and moves the cursor on to the next. The
    /// other events that it passes count as filtered.
    pub fn read_routed(&mut self, route: &Route, events: usize) -> Result<(), BadChange> {
        let (read, unread) = route.matches.split_at(events);
        read.iter().for_each(|position| self.open.insert(position.seq..position.seq + 1));
        let from = std::mem::replace(&mut self.cursor, *unread.first().unwrap_or(&route.through));
        self.count(Disposition::Filtered, self.cursor.seq - from.seq - events as u64)
    }

    /// Before a seek to `target`, follows the route that far, so that only its matches are left to be skipped.
    pub fn follow(&mut self, mut route: Route, target: LogPosition) -> Result<(), BadChange> {
        route.narrow(self.cursor, target);
        self.read_routed(&route, route.matches.len())
    }

    /// Moves a feed that is not attached past events that are not for it, if its cursor is in `from..to.seq`. Says
    /// whether it did.
    pub fn pass_over(&mut self, from: Seq, to: LogPosition) -> Result<bool, BadChange> {
        let applies = (from..to.seq).contains(&self.cursor.seq);
        if applies {
            self.read_routed(&Route { through: to, ..Route::default() }, 0)?;
        }
        Ok(applies)
    }

    pub fn has_open(&self) -> bool {
        !self.open.is_empty() || !self.open_copies.is_empty()
    }

    /// Applies a request's changes in order. `deleted` are the rows that the shelf had at [`ranks_named`].
    pub fn apply<'a>(&mut self, changes: &'a [Change], deleted: Vec<Row>) -> Result<Writes<'a>, BadChange> {
        let rows = deleted.into_iter().map(|row| (row.rank, Cow::Owned(row))).collect();
        let mut batch = Applying { state: self, rows, closing: 0..0, writes: Writes::default() };
        changes.iter().try_for_each(|change| batch.apply(change))?;
        let Applying { rows, closing, writes, .. } = batch;
        self.close(closing)?;
        Ok(Writes { rows: rows.into_values().collect(), ..writes })
    }

    /// On attaching, gives a row to an event that the last attachment left open. `now` is by the clock of its stamps.
    pub fn shelve_open(&mut self, seq: Seq, event: &Event, now: Timestamp) -> Result<Row, BadChange> {
        self.close(seq..seq.saturating_add(1))?;
        // One that is due keeps its place. Another can be open if a repair was stored just after it was read.
        let row = Row { timer: event.deliver_at.is_some_and(|due| due > now), ..Row::fresh(seq, event) };
        self.count_row(&row, u64::checked_add).map(|()| row)
    }

    /// Returns a dead letter to the backlog, as the row that comes back. `copy` is the back end's number for it.
    pub fn redrive(&mut self, seq: Seq, copy: u64, event: &Event, now: Timestamp) -> Result<Row, BadChange> {
        self.uncount_dead_letter()?;
        let row = Row::redriven(seq, copy, event, now);
        self.count_row(&row, u64::checked_add).map(|()| row)
    }

    /// Adds a copy to the backlog with no row, which spares it the writes of one unless it has to wait.
    pub fn open_copy(&mut self, copy: u64) {
        self.open_copies.insert(copy..copy + 1, None);
    }

    /// Ranks the open copies that are being handed over. Their numbers rise.
    pub fn rank_copies<'a>(&mut self, after: Rank, rows: impl Iterator<Item = &'a mut Row>) {
        let (mut first, Rank { seq, turn }) = (None, after.next_turn());
        for row in rows {
            let Some(copy) = row.copy else { continue };
            let first = *first.get_or_insert(copy);
            row.rank = Rank { seq, turn: turn + (copy - first) };
            self.open_copies.insert(copy..copy + 1, Some((first, seq, turn)));
        }
    }

    /// Gives a row to a copy that an attachment left open: at its rank, or as a timer if it had none yet.
    pub fn shelve_open_copy(&mut self, seq: Seq, copy: u64, event: &Event, now: Timestamp) -> Result<Row, BadChange> {
        let mut row = Row::redriven(seq, copy, event, now);
        if let Some((first, seq, turn)) = self.close_copy(seq, copy)? {
            (row.rank, row.timer) = (Rank { seq, turn: turn + (copy - first) }, false);
        }
        self.count_row(&row, u64::checked_add).map(|()| row)
    }

    /// Makes the events from `target` on unread. `deleted` counts their rows, which the caller has deleted.
    pub fn go_back_to(&mut self, target: LogPosition, deleted: Unfinished) -> Result<(), BadChange> {
        self.open.remove(target.seq..Seq::MAX);
        self.cursor = target;
        self.count_rows(deleted, u64::checked_sub)
    }

    /// Counts one dead letter as discarded.
    pub fn purge(&mut self) -> Result<(), BadChange> {
        self.uncount_dead_letter()?;
        self.count(Disposition::Discarded, 1)
    }

    /// Starts again at `target` with nothing read and an empty shelf. Returns the open and unread events before
    /// `target`. The caller counts those, and the shelved ones that it drops, with [`Self::count`].
    pub fn restart_at(&mut self, target: LogPosition) -> RangeSet<Seq> {
        let mut passed = std::mem::take(&mut self.open);
        passed.insert(self.cursor.seq..target.seq);
        passed.remove(target.seq..Seq::MAX);
        (self.cursor, self.shelved) = (target, Unfinished::default());
        passed
    }

    /// Adds finished events to the tally.
    pub fn count(&mut self, disposition: Disposition, events: u64) -> Result<(), BadChange> {
        let Tally { acked, filtered, skipped, discarded, lost, dead } = self.tally;
        let total = [acked, filtered, skipped, discarded, lost, dead].into_iter().try_fold(events, u64::checked_add);
        total.ok_or(BadChange::WrongCount("finished events"))?;
        self.tally.count(disposition, events);
        Ok(())
    }

    /// The first event that the log must keep, given the lowest `seq` of the rows that are not redriven copies.
    pub fn first_needed(&self, lowest_shelved: Option<Seq>) -> Seq {
        let first_open = self.open.first().map(|seqs| seqs.start);
        first_open.into_iter().chain(lowest_shelved).fold(self.cursor.seq, Seq::min)
    }

    fn close(&mut self, seqs: Range<Seq>) -> Result<(), BadChange> {
        let first_not_open = self.open.get(&seqs.start).map_or(seqs.start, |open| open.end);
        if first_not_open < seqs.end {
            return Err(BadChange::NotOpen(first_not_open));
        }
        self.open.remove(seqs);
        Ok(())
    }

    fn close_copy(&mut self, seq: Seq, copy: u64) -> Result<Option<(u64, Seq, u64)>, BadChange> {
        let ranks = *self.open_copies.get(&copy).ok_or(BadChange::NotOpen(seq))?;
        self.open_copies.remove(copy..copy + 1);
        Ok(ranks)
    }

    pub fn uncount_dead_letter(&mut self) -> Result<(), BadChange> {
        self.tally.dead = self.tally.dead.checked_sub(1).ok_or(BadChange::WrongCount("dead letters"))?;
        Ok(())
    }

    /// `operation` is a checked addition or subtraction.
    fn count_row(&mut self, row: &Row, operation: fn(u64, u64) -> Option<u64>) -> Result<(), BadChange> {
        let mut one = Unfinished::default();
        one.add(row);
        self.count_rows(one, operation)
    }

    fn count_rows(&mut self, rows: Unfinished, operation: fn(u64, u64) -> Option<u64>) -> Result<(), BadChange> {
        let (Unfinished { events, bytes, delayed, tried }, wrong) =
            (self.shelved, BadChange::WrongCount("shelved events"));
        self.shelved = Unfinished {
            events: operation(events, rows.events).ok_or(wrong)?,
            bytes: operation(bytes, rows.bytes).ok_or(wrong)?,
            delayed: operation(delayed, rows.delayed).ok_or(wrong)?,
            tried: operation(tried, rows.tried).ok_or(wrong)?,
        };
        Ok(())
    }
}

/// One call of [`FeedState::apply`].
struct Applying<'s, 'a> {
    state: &'s mut FeedState,
    /// The rows that the changes have named or made, as they are now.
    rows: BTreeMap<Rank, Cow<'a, Row>>,
    /// Consecutive events that have yet to leave the open set: one removal of a range costs far less than many.
    closing: Range<Seq>,
    writes: Writes<'a>,
}

impl<'a> Applying<'_, 'a> {
    fn apply(&mut self, change: &'a Change) -> Result<(), BadChange> {
        match change {
            Change::Shelve(entry) => {
                self.close(entry.row.seq, entry.row.copy)?;
                self.shelve(&entry.row)
            }
            Change::Rewrite { from, row } => {
                self.unshelve(*from, row.seq, row.copy)?;
                self.shelve(row)
            }
            Change::Finish { event_ref, disposition: Disposition::Dead } => Err(BadChange::NoDeadLetter(event_ref.seq)),
            Change::Finish { event_ref, disposition } => {
                self.finish(*event_ref, *disposition)?;
                let (seq, next) = (event_ref.seq, event_ref.seq.saturating_add(1));
                match self.writes.finished.last_mut() {
                    Some((seqs, last)) if seqs.end == seq && last == disposition => seqs.end = next,
                    _ => self.writes.finished.push((seq..next, *disposition)),
                }
                Ok(())
            }
            Change::DeadLetter { event_ref, letter } => {
                self.writes.dead_letters.push((event_ref.seq, letter));
                self.finish(*event_ref, Disposition::Dead)
            }
        }
    }

    fn finish(&mut self, EventRef { seq, copy, row }: EventRef, disposition: Disposition) -> Result<(), BadChange> {
        match row {
            Some(rank) => self.unshelve(rank, seq, copy)?,
            None => self.close(seq, copy)?,
        }
        self.writes.unused_copies.extend(copy);
        self.state.count(disposition, 1)
    }

    fn close(&mut self, seq: Seq, copy: Option<u64>) -> Result<(), BadChange> {
        if let Some(copy) = copy {
            return self.state.close_copy(seq, copy).map(drop);
        }
        if seq != self.closing.end {
            self.state.close(std::mem::replace(&mut self.closing, seq..seq))?;
        }
        self.closing.end = seq.checked_add(1).ok_or(BadChange::NotOpen(seq))?;
        Ok(())
    }

    fn shelve(&mut self, row: &'a Row) -> Result<(), BadChange> {
        if self.rows.insert(row.rank, Cow::Borrowed(row)).is_some() {
            return Err(BadChange::RankTaken(row.rank));
        }
        self.state.count_row(row, u64::checked_add)
    }

    fn unshelve(&mut self, rank: Rank, seq: Seq, copy: Option<u64>) -> Result<(), BadChange> {
        let row = self.rows.remove(&rank).ok_or(BadChange::NotShelved(rank))?;
        if (row.seq, row.copy) != (seq, copy) {
            return Err(BadChange::WrongEvent(rank));
        }
        self.state.count_row(&row, u64::checked_sub)
    }
}
