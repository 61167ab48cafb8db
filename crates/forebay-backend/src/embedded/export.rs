//! Reading a stopped store whole, a piece at a time, to copy it to another. Times come out as wall time.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use forebay_core::clock::ClockOffset;
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{DeadLetter, Row, Seq};
use forebay_core::history::{AuditEntry, Run};
use forebay_core::ledger::Disposition;
use forebay_core::repair::{LetterKey, Repair};
use forebay_core::time::Timestamp;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::feed_tables::record::{FeedRecord, REPAIRS_KIND};
use super::feed_tables::{dead_letters, dispositions, repairs};
use super::idempotency::claims;
use super::log::{self, Head, Log, LogRead};
use super::schema;
use crate::error::damaged;
use crate::history::{self, PackedChunk};
use crate::{Error, LetterQuery, MIGRATED_KIND, Record, Result};

const CACHE_KIB: i32 = 2048;
const PIECE_ROWS: usize = 5000;
const PIECE_BYTES: u64 = 4 * 1024 * 1024;
/// Each is at most 64 KiB.
const PIECE_CHUNKS: usize = 64;

/// A small part of the store. Each comes after those that it depends on.
pub enum Piece {
    Topic(String, Head),
    Events(String, Vec<Event>),
    /// Each idempotency key, with the event that claimed it and when.
    Keys(String, Vec<(String, EventId, Seq, Timestamp)>),
    Feed(FeedName, Box<FeedRecord>, Vec<(Range<Seq>, Disposition)>, Arc<[Repair]>),
    Shelf(FeedName, Vec<Row>),
    /// With their numbers and `seq`s.
    Letters {
        feed: FeedName,
        are_copies: bool,
        letters: Vec<(u64, Seq, DeadLetter)>,
    },
    Audit(Vec<AuditEntry>),
    /// The history's subjects and runs.
    HistoryStart(Vec<String>, Vec<Run>),
    History(Vec<PackedChunk>),
}

#[derive(Clone)]
pub struct FeedName {
    pub topic: String,
    pub subscription: String,
}

/// How far a copy has got. It holds only while the store's [`Export::fingerprint`] stays the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    step: usize,
    /// The key of the step's last row: up to three numbers.
    after: [u64; 3],
    /// The audit only grows, so this holds whatever else changes.
    audit_after: i64,
    /// Of [`Export::rows`].
    pub rows_done: u64,
}

impl Position {
    /// For a store that has changed since.
    pub fn restarted(&self) -> Self {
        Self { audit_after: self.audit_after, ..Self::default() }
    }
}

enum Step {
    Topic(Arc<Log>),
    Events(Arc<Log>),
    Keys(Arc<Log>),
    Feed(Arc<Log>, String, FeedPart),
    Audit,
    HistoryStart,
    History,
}

#[derive(Clone, Copy, PartialEq)]
enum FeedPart {
    Record,
    Shelf,
    Letters,
    Copies,
}

/// Holds the data directory's lock. Every method blocks.
pub struct Export {
    db: Connection,
    history: Option<Connection>,
    /// How far store time is ahead of the wall clock.
    ahead: ClockOffset,
    logs: Vec<Arc<Log>>,
    steps: Vec<Step>,
    pub path: String,
    _lock: File,
}

impl Export {
    pub fn open(data_dir: &Path) -> Result<Self> {
        if !data_dir.join("forebay.db").exists() {
            return Err(Error::Invalid(format!("{} holds no embedded store", data_dir.display())));
        }
        let (directory, lock) = Directory::open(data_dir, |_| Ok(()))?;
        let mut db = directory.connect(CACHE_KIB)?;
        schema::migrate(&mut db)?;
        let mut logs = log::load_all(&db)?;
        logs.sort_by_key(|log| log.id);
        let mut steps = Vec::new();
        for log in &logs {
            steps.extend([Step::Topic, Step::Events, Step::Keys].map(|step| step(log.clone())));
            let mut select = db.prepare_cached("SELECT subscription FROM feeds WHERE topic = ? ORDER BY id")?;
            for name in select.query_map([log.id], |row| row.get::<_, String>(0))? {
                let (name, parts) = (name?, [FeedPart::Record, FeedPart::Shelf, FeedPart::Letters, FeedPart::Copies]);
                steps.extend(parts.map(|part| Step::Feed(log.clone(), name.clone(), part)));
            }
        }
        steps.extend([Step::Audit, Step::HistoryStart, Step::History]);
        let ahead = ClockOffset(db.query_one("SELECT micros FROM clock", [], |row| row.get(0))?);
        let history_path = directory.path().join(history::FILE_NAME);
        let history = Connection::open_with_flags(history_path, OpenFlags::SQLITE_OPEN_READ_WRITE).ok();
        Ok(Self { db, history, ahead, logs, steps, path: directory.path().display().to_string(), _lock: lock })
    }

    /// The name of each topic, also of deleted ones, with the events that it holds.
    pub fn topics(&self) -> Vec<(String, u64)> {
        self.logs.iter().map(|log| (log.name.clone(), log.head().events())).collect()
    }

    /// Changes when a server has published, settled or defined anything here.
    pub fn fingerprint(&self) -> Result<String> {
        let sql = "SELECT name, hex(head) FROM topics
            UNION ALL SELECT subscription, attachment || hex(progress) FROM feeds
            UNION ALL SELECT name, value FROM records WHERE kind <> ?
            UNION ALL SELECT '', count(*) || ' ' || coalesce(max(at), 0) FROM audit";
        let (mut select, mut hash) = (self.db.prepare(sql)?, crc32fast::Hasher::new());
        for row in select.query_map([MIGRATED_KIND], |row| <(String, String)>::try_from(row))? {
            let (name, value) = row?;
            [name, value].iter().for_each(|text| hash.update(text.as_bytes()));
        }
        Ok(format!("{:08x}", hash.finalize()))
    }

    /// About how many events and other rows there are to copy.
    pub fn rows(&self) -> Result<u64> {
        let count =
            |db: &Connection, table| db.query_one(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0));
        let mut rows: u64 = self.logs.iter().map(|log| log.head().events()).sum();
        let keys = "SELECT coalesce(sum(json_array_length(keys)), 0) FROM idempotency_claims";
        rows += self.db.query_one(keys, [], |row| row.get::<_, u64>(0))?;
        for table in ["shelf", "letters", "audit"] {
            let found: u64 = count(&self.db, table)?;
            rows += found;
        }
        Ok(rows + self.history.as_ref().and_then(|db| count(db, "chunks").ok()).unwrap_or(0))
    }

    /// Those of the catalog store.
    pub fn records(&self) -> Result<Vec<Record>> {
        let record = |row: &rusqlite::Row<'_>| Ok(Record { kind: row.get(0)?, name: row.get(1)?, value: row.get(2)? });
        let mut select = self.db.prepare("SELECT kind, name, value FROM records WHERE kind NOT IN (?, ?)")?;
        select.query_and_then([REPAIRS_KIND, MIGRATED_KIND], record)?.collect()
    }

    pub fn mark_copied(&self) -> Result<()> {
        Ok(self.db.execute("INSERT OR REPLACE INTO records VALUES (?, '', '{}')", [MIGRATED_KIND]).map(drop)?)
    }

    /// The piece at `position`, which it moves on; `None` at the end.
    pub fn next(&self, position: &mut Position) -> Result<Option<Piece>> {
        while let Some(step) = self.steps.get(position.step) {
            let piece = self.read(step, position)?;
            let is_whole = matches!(step, Step::Topic(_) | Step::Feed(_, _, FeedPart::Record) | Step::HistoryStart);
            if is_whole || piece.is_none() {
                (position.step, position.after) = (position.step + 1, [0; 3]);
            }
            if let Some((piece, rows)) = piece {
                position.rows_done += rows as u64;
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// With how many rows it has.
    fn read(&self, step: &Step, position: &mut Position) -> Result<Option<(Piece, usize)>> {
        let (piece, rows) = match step {
            Step::Topic(log) => {
                let mut head = log.head();
                head.last_at = head.last_at - head.last_offset;
                return Ok(Some((Piece::Topic(log.name.clone(), head), 0)));
            }
            Step::Events(log) => {
                let head = log.head();
                let mut read =
                    LogRead::new(position.after[0].max(head.first.seq)..head.end.seq, PIECE_ROWS, PIECE_BYTES);
                read.fill(&mut log.reader(&self.db, head))?;
                position.after[0] = read.next;
                let (rows, events) = (read.events.len(), read.events.into_iter().map(Arc::unwrap_or_clone));
                (Piece::Events(log.name.clone(), events.collect()), rows)
            }
            Step::Keys(log) => self.read_keys(log, position)?,
            Step::Feed(log, subscription, part) => return self.read_feed(log, subscription, *part, position),
            Step::Audit => self.read_audit(position)?,
            Step::HistoryStart => {
                let start = self.read_history(|db| Ok(Piece::HistoryStart(history::subjects(db)?, history::runs(db)?)));
                return Ok(start.map(|piece| (piece, 0)));
            }
            Step::History => {
                let after = position.after[0].cast_signed();
                let found = self.read_history(|db| history::chunks_after(db, after, PIECE_CHUNKS)).unwrap_or_default();
                position.after[0] = found.last().map_or(0, |(id, _)| id.unsigned_abs());
                let (rows, chunks) = (found.len(), found.into_iter().map(|(_, chunk)| chunk));
                (Piece::History(chunks.collect()), rows)
            }
        };
        Ok((rows > 0).then_some((piece, rows)))
    }

    /// A damaged history must not keep the events from moving.
    fn read_history<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Option<T> {
        let outcome = read(self.history.as_ref()?);
        outcome.inspect_err(|error| tracing::warn!("some of the history cannot be read, and is left out: {error}")).ok()
    }

    fn read_keys(&self, log: &Log, position: &mut Position) -> Result<(Piece, usize)> {
        let sql = "SELECT at, id, keys FROM idempotency_claims WHERE topic = ? AND (at, id) > (?, ?) ORDER BY at, id";
        let (mut select, head) = (self.db.prepare_cached(sql)?, log.head());
        let mut rows = select.query((log.id, position.after[0], position.after[1]))?;
        // A key that expired and was used again may have two claims.
        let mut latest = BTreeMap::new();
        while latest.len() < PIECE_ROWS
            && let Some(row) = rows.next()?
        {
            position.after = [row.get(0)?, row.get(1)?, 0];
            let at = Timestamp::from_micros(row.get(0)?) - self.ahead;
            let claims = claims::parse(row)?.into_iter().filter(|(_, seq)| (head.origin..head.end.seq).contains(seq));
            latest.extend(claims.map(|(key, seq)| (key, (seq, at))));
        }
        let (reader, count) = (log.reader(&self.db, head), latest.len());
        let keys = latest.into_iter().map(|(key, (seq, at))| Ok((key, reader.id_of(seq)?, seq, at)));
        Ok((Piece::Keys(log.name.clone(), keys.collect::<Result<_>>()?), count))
    }

    fn read_feed(
        &self,
        log: &Log,
        name: &str,
        part: FeedPart,
        position: &mut Position,
    ) -> Result<Option<(Piece, usize)>> {
        let record =
            FeedRecord::load(&self.db, log, name)?.ok_or_else(|| damaged("a subscription's place is missing"))?;
        let feed = FeedName { topic: log.name.clone(), subscription: name.into() };
        if part == FeedPart::Record {
            let (ranges, repairs) = (dispositions::all(&self.db, &record)?, repairs::load(&self.db, &record)?);
            return Ok(Some((Piece::Feed(feed, Box::new(record), ranges, repairs), 0)));
        }
        if part == FeedPart::Shelf {
            let mut rows = record.shelf(&self.db).page_from(position.after, PIECE_ROWS)?;
            rows.iter_mut().for_each(|row| row.shift(-self.ahead));
            let Some(last) = rows.last() else { return Ok(None) };
            position.after = [last.timer.into(), last.rank.seq, last.rank.turn + 1];
            let count = rows.len();
            return Ok(Some((Piece::Shelf(feed, rows), count)));
        }
        let are_copies = part == FeedPart::Copies;
        let (owner, after) = (if are_copies { record.shelf_id } else { record.id }, LetterKey(position.after[0], 0));
        let query = LetterQuery { after: Some(after), ids: None, limit: PIECE_ROWS, needs_events: true };
        let mut seq_of = self.db.prepare_cached("SELECT seq FROM letters WHERE owner = ? AND number = ?")?;
        let mut letters = Vec::new();
        for stored in dead_letters::page(&self.db, owner, &query)?.letters {
            position.after[0] = stored.key.0;
            letters.push((stored.key.0, seq_of.query_one((owner, stored.key.0), |row| row.get(0))?, stored.letter));
        }
        let count = letters.len();
        Ok((count > 0).then_some((Piece::Letters { feed, are_copies, letters }, count)))
    }

    fn read_audit(&self, position: &mut Position) -> Result<(Piece, usize)> {
        let mut select = self.db.prepare_cached("SELECT id, entry FROM audit WHERE id > ? ORDER BY id LIMIT ?")?;
        let mut found = select.query((position.audit_after, PIECE_ROWS))?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while bytes < PIECE_BYTES
            && let Some(row) = found.next()?
        {
            let json: String = row.get(1)?;
            entries.push(serde_json::from_str(&json).map_err(damaged)?);
            (position.audit_after, bytes) = (row.get(0)?, bytes + json.len() as u64);
        }
        let rows = entries.len();
        Ok((Piece::Audit(entries), rows))
    }
}
