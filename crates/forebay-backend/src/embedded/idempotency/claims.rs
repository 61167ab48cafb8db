//! The rows that say which event has each key. A row holds keys of one topic and one commit.

use std::collections::HashMap;

use forebay_core::feed::Seq;
use forebay_core::time::Timestamp;
use rangemap::RangeInclusiveSet;
use rusqlite::Connection;

use super::RowId;
use super::index::{Index, KeyHash};
use crate::Result;
use crate::error::damaged;

/// A row ends once it has this much, so that two usually fill a page.
const ROW_BYTES: usize = 1900;
const EXPIRED_ROWS_MAX: usize = 500;

/// A row's `keys`, each with the `seq` of its event.
pub fn parse(row: &rusqlite::Row<'_>) -> Result<Vec<(String, Seq)>> {
    serde_json::from_slice(row.get_ref("keys")?.as_bytes().map_err(damaged)?).map_err(damaged)
}

pub fn first_row(db: &Connection) -> Result<Option<RowId>> {
    Ok(db.prepare_cached("SELECT min(id) FROM idempotency_claims")?.query_one([], |row| row.get(0))?)
}

/// From each topic's first row to its last. Within a topic, ids rise with time.
pub fn row_ranges(db: &Connection) -> Result<RangeInclusiveSet<RowId>> {
    let sql = "SELECT (SELECT id FROM idempotency_claims WHERE topic = topics.id ORDER BY at, id LIMIT 1) AS oldest,
        (SELECT id FROM idempotency_claims WHERE topic = topics.id ORDER BY at DESC, id DESC LIMIT 1)
        FROM topics WHERE oldest IS NOT NULL";
    let range = |row: &rusqlite::Row<'_>| {
        let (first, last): (RowId, RowId) = row.try_into()?;
        Ok(first.min(last)..=first.max(last))
    };
    db.prepare_cached(sql)?.query_and_then([], range)?.collect()
}

/// One topic's keys, in one transaction.
pub struct Claims<'a> {
    db: &'a Connection,
    index: &'a Index,
    topic: i64,
    now: Timestamp,
    unwritten: Option<NewRow>,
    /// A repeated batch asks for each row many times running.
    last_read: Option<StoredRow>,
}

struct NewRow {
    id: RowId,
    first: Seq,
    /// A JSON array without its closing bracket.
    keys: Vec<u8>,
}

struct StoredRow {
    id: RowId,
    at: Timestamp,
    keys: HashMap<String, Seq>,
}

impl<'a> Claims<'a> {
    pub fn new(db: &'a Connection, index: &'a Index, topic: i64, now: Timestamp) -> Self {
        Self { db, index, topic, now, unwritten: None, last_read: None }
    }

    /// Gives the key to the event `seq`, or returns the event that has it. `is_live` judges an earlier claim.
    pub fn claim(&mut self, key: &str, seq: Seq, is_live: impl Fn(Timestamp, Seq) -> bool) -> Result<Option<Seq>> {
        let hash = KeyHash::of(self.topic, key);
        for row in self.index.rows_with(self.db, hash)? {
            if let Some((at, earlier)) = self.look_up(row, key)? {
                if is_live(at, earlier) {
                    return Ok(Some(earlier));
                }
                break;
            }
        }
        let row = self.unwritten.get_or_insert_with(|| NewRow {
            id: self.index.next_row(),
            first: seq,
            keys: Vec::with_capacity(ROW_BYTES + 128),
        });
        row.keys.push(if row.keys.is_empty() { b'[' } else { b',' });
        serde_json::to_writer(&mut row.keys, &(key, seq)).map_err(damaged)?;
        self.index.insert(hash, row.id);
        if row.keys.len() >= ROW_BYTES {
            self.finish_row()?;
        }
        Ok(None)
    }

    fn look_up(&mut self, id: RowId, key: &str) -> Result<Option<(Timestamp, Seq)>> {
        if self.unwritten.as_ref().is_some_and(|row| row.id == id) {
            self.finish_row()?;
        }
        if self.last_read.as_ref().is_none_or(|row| row.id != id) {
            let read = |row: &rusqlite::Row<'_>| -> Result<_> {
                Ok(StoredRow {
                    id,
                    at: Timestamp::from_micros(row.get("at")?),
                    keys: parse(row)?.into_iter().collect(),
                })
            };
            let mut select =
                self.db.prepare_cached("SELECT at, keys FROM idempotency_claims WHERE id = ? AND topic = ?")?;
            self.last_read = select.query_and_then((id, self.topic), read)?.next().transpose()?;
        }
        Ok(self.last_read.as_ref().and_then(|row| Some((row.at, *row.keys.get(key)?))))
    }

    pub fn finish_row(&mut self) -> Result<()> {
        let Some(NewRow { id, first, mut keys }) = self.unwritten.take() else { return Ok(()) };
        keys.push(b']');
        let mut insert =
            self.db.prepare_cached("INSERT INTO idempotency_claims VALUES (?, ?, ?, ?, CAST(? AS TEXT))")?;
        Ok(insert.execute((id, self.topic, self.now.as_micros(), first, keys)).map(drop)?)
    }

    /// Deletes the claims of the events from `seq` on, none of which was made before `since`.
    pub fn delete_from(&mut self, seq: Seq, since: Timestamp) -> Result<()> {
        self.last_read = None;
        let delete = "DELETE FROM idempotency_claims WHERE topic = ? AND at >= ? AND first >= ?";
        Ok(self.db.execute(delete, (self.topic, since.as_micros(), seq)).map(drop)?)
    }

    /// Deletes a slice of those that were made at or before `until`, and returns the time of the oldest that is left.
    pub fn expire(&mut self, until: Timestamp) -> Result<Option<Timestamp>> {
        self.finish_row()?;
        let delete = "DELETE FROM idempotency_claims WHERE id IN
            (SELECT id FROM idempotency_claims WHERE topic = ? AND at <= ? ORDER BY at LIMIT ?)";
        self.db.prepare_cached(delete)?.execute((self.topic, until.as_micros(), EXPIRED_ROWS_MAX))?;
        let mut oldest = self.db.prepare_cached("SELECT min(at) FROM idempotency_claims WHERE topic = ?")?;
        let oldest: Option<i64> = oldest.query_row([self.topic], |row| row.get(0))?;
        Ok(oldest.map(Timestamp::from_micros))
    }
}
