//! The reads of a request that need the shelf.

use std::sync::Arc;

use forebay_core::event::Event;
use forebay_core::feed::{Entry, Found, Reads, Response, Row};

use super::fates::fate_of;
use super::letters;
use super::state::State;
use crate::Result;
use crate::codec::damaged;
use crate::embedded::log::Reader;

pub fn from_shelf(reader: &mut Reader<'_>, state: &State, reads: &Reads) -> Result<Response> {
    let mut response = state.shelf(reader.db).read(reads, |row| event_of(reader, state, row))?;
    response.found = reads.find.iter().map(|id| find(reader, state, id)).collect::<Result<_>>()?;
    Ok(response)
}

fn event_of(reader: &mut Reader<'_>, state: &State, row: &Row) -> Result<Event> {
    let event = match row.copy {
        Some(copy) => letters::load_event(reader.db, state.progress.shelf, copy)?,
        None => reader.event(row.seq)?,
    };
    if event.id != row.id {
        return Err(damaged(format!("the row of event {} leads to another event", row.id)));
    }
    Ok(event)
}

/// After a seek back an event can be both dead and unfinished; the latter is what matters now.
fn find(reader: &mut Reader<'_>, state: &State, id: &str) -> Result<Found> {
    let (db, progress) = (reader.db, &state.progress);
    let own = progress.origin..state.end(reader.head.end).seq;
    let logged = reader.look_up(id)?.filter(|(seq, _)| own.contains(seq));
    if logged.as_ref().is_some_and(|(seq, _)| progress.open.contains(*seq)) {
        return Ok(Found::Open);
    }
    let redriven = letters::look_up(db, progress.shelf, id)?.map(|(copy, seq)| (seq, Some(copy)));
    for (seq, copy) in logged.iter().map(|(seq, _)| (*seq, None)).chain(redriven) {
        if let Some(row) = state.shelf(db).find(seq, copy)? {
            return Ok(Found::Shelved(Box::new(Entry { event: Arc::new(event_of(reader, state, &row)?), row })));
        }
    }
    Ok(match (logged, letters::look_up(db, state.id, id)?) {
        (Some((seq, event)), _) if seq >= progress.cursor.seq => Found::Unread { published_at: event.published_at },
        (_, Some((number, _))) => Found::Dead(Box::new(letters::load(db, state.id, number)?)),
        (Some((seq, _)), None) => Found::Finished(fate_of(db, state, seq)?),
        (None, None) => Found::Unknown,
    })
}
