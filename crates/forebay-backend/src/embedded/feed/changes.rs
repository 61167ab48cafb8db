//! Applying a request's changes. Finishing open events, the usual case, touches only the feed's own row.

use forebay_core::feed::{Change, Place, Rank, Row, Seq};
use forebay_core::ledger::Fate;
use rusqlite::Connection;

use super::fates::Runs;
use super::letters;
use super::state::State;
use crate::Result;
use crate::shelf::not_open;

/// Roughly the bytes that a change writes.
pub fn size(change: &Change) -> usize {
    match change {
        Change::Finish { place: Place { row: None, .. }, .. } => 0,
        Change::Bury { letter, .. } => letter.event.body.len() + 512,
        _ => 512,
    }
}

pub fn apply(db: &Connection, state: &mut State, changes: &[Change]) -> Result<()> {
    let mut runs = Runs::default();
    for change in changes {
        match change {
            Change::Shelve(entry) => {
                close(state, entry.row.seq)?;
                shelve(db, state, &entry.row)?;
            }
            Change::Rewrite { from, row } => {
                unshelve(db, state, *from)?;
                shelve(db, state, row)?;
            }
            Change::Finish { place, fate } => {
                finish(db, state, place, *fate)?;
                runs.add(place.seq..place.seq + 1, *fate);
            }
            Change::Bury { place, letter } => {
                finish(db, state, place, Fate::Dead)?;
                letters::bury(db, state, place.seq, letter)?;
            }
        }
    }
    runs.save(db, state)
}

pub fn shelve(db: &Connection, state: &mut State, row: &Row) -> Result<()> {
    state.progress.shelved.add(row);
    state.shelf(db).insert(row)
}

fn unshelve(db: &Connection, state: &mut State, rank: Rank) -> Result<Row> {
    let row = state.shelf(db).take(rank)?;
    state.progress.shelved.remove(&row);
    Ok(row)
}

fn close(state: &mut State, seq: Seq) -> Result<()> {
    let was_open = state.progress.open.remove(seq);
    was_open.then_some(()).ok_or_else(|| not_open(seq))
}

fn finish(db: &Connection, state: &mut State, place: &Place, fate: Fate) -> Result<()> {
    state.progress.tally.count(fate, 1);
    let Some(rank) = place.row else { return close(state, place.seq) };
    let copy = unshelve(db, state, rank)?.copy;
    copy.map_or(Ok(()), |copy| letters::delete(db, state.progress.shelf, copy))
}
