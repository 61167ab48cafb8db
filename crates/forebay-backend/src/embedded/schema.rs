//! The tables, and the steps from each format to the next. docs/storage.md describes them.

use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{put_checksum, verified};
use crate::error::damaged;
use crate::{Result, shelf};

/// "4bay" in ASCII.
pub const APPLICATION_ID: i32 = 0x3462_6179;
pub const VERSION: usize = MIGRATIONS.len();
pub const PAGE_BYTES: u64 = 4096;

/// Step `n` leads from format `n` to `n + 1`. A released step never changes.
const MIGRATIONS: &[&[&str]] =
    &[&[TABLES, shelf::SCHEMA], &[LETTER_CAUSES, CLOCK, AUDIT, KEY_HASHES], &[IDEMPOTENCY_CLAIMS]];

const IDEMPOTENCY_CLAIMS: &str = "
    CREATE TABLE idempotency_claims (
        id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, at INTEGER NOT NULL, first INTEGER NOT NULL, keys TEXT NOT NULL
    );
    INSERT INTO idempotency_claims SELECT NULL, topic, at, min(seq), json_group_array(json_array(key, seq))
        FROM idempotency_keys INDEXED BY idempotency_keys_by_age GROUP BY topic, at;
    DROP TABLE idempotency_keys;
    CREATE INDEX idempotency_claims_by_age ON idempotency_claims (topic, at);
    CREATE TABLE idempotency_segments (
        id INTEGER PRIMARY KEY, blocks INTEGER NOT NULL, entries INTEGER NOT NULL, last_row INTEGER NOT NULL
    );
    CREATE TABLE idempotency_blocks (id INTEGER PRIMARY KEY, entries BLOB NOT NULL);";

/// Both are null in older letters.
const LETTER_CAUSES: &str = "
    ALTER TABLE letters ADD COLUMN cause TEXT;
    ALTER TABLE letters ADD COLUMN status INTEGER;";

const KEY_HASHES: &str = "
    CREATE TABLE key_hashes (
        id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, first INTEGER NOT NULL, events INTEGER NOT NULL,
        hashes BLOB NOT NULL
    );
    CREATE UNIQUE INDEX key_hashes_by_seq ON key_hashes (topic, first);";

const TABLES: &str = "
    CREATE TABLE serial (last INTEGER NOT NULL);
    INSERT INTO serial VALUES (0);
    CREATE TABLE records (kind TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, name));
    CREATE TABLE topics (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, head BLOB NOT NULL);
    CREATE TABLE epochs (topic INTEGER, first INTEGER, epoch INTEGER NOT NULL, PRIMARY KEY (topic, first))
        WITHOUT ROWID;
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, first INTEGER NOT NULL,
        bytes_before INTEGER NOT NULL, published_at INTEGER NOT NULL, data BLOB NOT NULL
    );
    CREATE UNIQUE INDEX chunks_by_seq ON chunks (topic, first);
    CREATE TABLE idempotency_keys (
        topic INTEGER, key TEXT, at INTEGER NOT NULL, seq INTEGER NOT NULL, epoch INTEGER NOT NULL,
        PRIMARY KEY (topic, key)
    ) WITHOUT ROWID;
    CREATE INDEX idempotency_keys_by_age ON idempotency_keys (topic, at);
    CREATE TABLE feeds (
        id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, subscription TEXT NOT NULL, attachment INTEGER NOT NULL,
        floor INTEGER, progress BLOB NOT NULL, losses BLOB NOT NULL, UNIQUE (topic, subscription)
    );
    CREATE TABLE letters (
        owner INTEGER NOT NULL, number INTEGER NOT NULL, id TEXT NOT NULL, seq INTEGER NOT NULL,
        attempts INTEGER NOT NULL, failed_at INTEGER NOT NULL, error TEXT NOT NULL, event BLOB NOT NULL,
        UNIQUE (owner, number)
    );
    CREATE INDEX letters_by_id ON letters (owner, id, number);
    CREATE TABLE runs (
        owner INTEGER, first INTEGER, last INTEGER, fate TEXT NOT NULL, PRIMARY KEY (owner, first, last)
    ) WITHOUT ROWID;
    CREATE TABLE abandoned (owner INTEGER PRIMARY KEY);";

const CLOCK: &str = "
    CREATE TABLE clock (micros INTEGER NOT NULL, latest INTEGER NOT NULL);
    INSERT INTO clock VALUES (0, 0);
    CREATE TABLE stamp_offsets (topic INTEGER, first INTEGER, micros INTEGER NOT NULL, PRIMARY KEY (topic, first))
        WITHOUT ROWID;";

/// `entry` is the whole entry as JSON; the other columns are for finding it.
const AUDIT: &str = "
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY, at INTEGER NOT NULL, subject TEXT NOT NULL, action TEXT NOT NULL, actor TEXT NOT NULL,
        entry TEXT NOT NULL
    );
    CREATE INDEX audit_by_subject ON audit (subject, id, at);
    CREATE INDEX audit_by_age ON audit (at);";

/// Brings the database to [`VERSION`], all or nothing.
pub fn migrate(db: &mut Connection) -> Result<()> {
    let from: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if from < VERSION {
        let transaction = db.transaction()?;
        for sql in MIGRATIONS[from..].iter().copied().flatten() {
            transaction.execute_batch(sql)?;
        }
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
        transaction.commit()?;
    }
    Ok(())
}

/// A number that this store has never given out, for a feed or a shelf.
pub fn next_serial(db: &Connection) -> Result<i64> {
    Ok(db.prepare_cached("UPDATE serial SET last = last + 1 RETURNING last")?.query_one([], |row| row.get(0))?)
}

/// JSON with a checksum, for state in which one wrong digit would lose events unnoticed.
pub fn to_checked(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut data = serde_json::to_vec(value).map_err(damaged)?;
    put_checksum(&mut data);
    Ok(data)
}

pub fn from_checked<T: DeserializeOwned>(row: &rusqlite::Row<'_>, column: &str) -> Result<T> {
    let data = row.get_ref(column)?.as_blob().ok().and_then(verified);
    let data = data.ok_or_else(|| damaged(format!("a record of `{column}` fails its checksum")))?;
    serde_json::from_slice(data).map_err(damaged)
}

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(remote = "forebay_core::feed::LogPosition")]
pub struct StoredLogPosition {
    seq: u64,
    bytes: u64,
}

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(remote = "forebay_core::feed::Unfinished")]
pub struct StoredUnfinished {
    events: u64,
    bytes: u64,
    delayed: u64,
    tried: u64,
}
