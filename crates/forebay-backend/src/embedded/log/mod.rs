//! A topic's log: its events in order, as chunks.

mod cache;
mod chunk;
mod floors;
mod id;
pub mod key_index;
mod reader;
mod staged;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use cache::Cache;
use floors::Floors;
use forebay_core::clock::ClockOffset;
use forebay_core::feed::{Extent, LogPosition, Seq};
use forebay_core::settings::{Durability, TopicSettings};
use forebay_core::time::Timestamp;
use id::IdEpoch;
pub use id::seq_of;
use parking_lot::Mutex;
pub use reader::{LogRead, Reader};
use rusqlite::Connection;
pub use staged::{StagedLog, UnfinishedBatch};
use tokio::sync::{RwLock, watch};

use super::schema::{StoredLogPosition, from_checked};
use crate::Result;

/// A topic's row. It outlives the topic, so that a new one of the same name goes on counting.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Head {
    pub exists: bool,
    pub partitions: u32,
    /// The first `seq` since the topic was last created.
    pub origin: Seq,
    /// Before the first event that has not been trimmed.
    #[serde(with = "StoredLogPosition")]
    pub first: LogPosition,
    #[serde(with = "StoredLogPosition")]
    pub end: LogPosition,
    /// When the event at `first` was published, if there is one. This and the other times are store time.
    pub first_at: Option<Timestamp>,
    pub last_at: Timestamp,
    /// How far store time was ahead of the last event's stamp.
    #[serde(default, skip_serializing_if = "ClockOffset::is_zero")]
    pub last_offset: ClockOffset,
    pub last_delayed: Seq,
    /// The prefix of the last event's id.
    epoch: IdEpoch,
    /// The partition of the next event that has no key.
    #[serde(rename = "turn")]
    next_partition: u32,
    /// No idempotency key is older than this; `None` if there is none.
    pub oldest_key: Option<Timestamp>,
    /// Chunks below `first` have yet to be deleted.
    pub unswept: bool,
    /// Rows at or past `end` hold the first parts of a batch. They are no part of the log until its last is written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unfinished_batch: bool,
}

impl Head {
    pub fn events(&self) -> u64 {
        self.end.seq - self.first.seq
    }

    pub fn bytes(&self) -> u64 {
        self.end.bytes - self.first.bytes
    }

    pub fn extent(&self) -> Extent {
        Extent { end: self.end, readable: self.end.seq, last_delayed: self.last_delayed, ..Extent::default() }
    }
}

/// The settings that the store acts on. They are not stored: a topic that is not opened keeps everything.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogSettings {
    pub unsynced: bool,
    pub partitions: u32,
    pub retention: Option<Duration>,
    pub max_events: Option<u64>,
    pub max_bytes: Option<u64>,
    pub dedup_window: Option<Duration>,
}

impl From<&TopicSettings> for LogSettings {
    fn from(settings: &TopicSettings) -> Self {
        let &TopicSettings { partitions, retention, max_events, max_bytes, .. } = settings;
        let unsynced = settings.durability == Some(Durability::Memory);
        Self { unsynced, partitions, retention, max_events, max_bytes, dedup_window: Some(settings.dedup_window) }
    }
}

pub struct Log {
    pub id: i64,
    pub name: String,
    epoch: IdEpoch,
    /// As last committed.
    head: Mutex<Head>,
    floors: Mutex<Floors>,
    settings: Mutex<LogSettings>,
    pub extent: watch::Sender<Extent>,
    /// Appends share it, but for a batch that is written in parts.
    pub append_lock: Arc<RwLock<()>>,
    /// Counts the changes that could let more be trimmed, so that the janitor can skip a log that has had none.
    changes: AtomicU64,
}

impl Log {
    /// Of a topic that has never existed.
    pub fn empty(id: i64, name: String) -> Arc<Self> {
        let start = LogPosition { seq: 1, bytes: 0 };
        Self::new(id, name, Head { origin: 1, first: start, end: start, ..Head::default() })
    }

    fn new(id: i64, name: String, head: Head) -> Arc<Self> {
        let (extent, epoch) = (watch::Sender::new(head.extent()), IdEpoch::random());
        let (floors, settings, append_lock) = Default::default();
        Arc::new(Self { id, name, epoch, head: head.into(), floors, settings, extent, append_lock, changes: 0.into() })
    }

    pub fn head(&self) -> Head {
        *self.head.lock()
    }

    /// The first event that some subscription has not finished, as last committed; `None` if none needs any.
    pub fn first_needed(&self) -> Option<Seq> {
        self.floors.lock().lowest()
    }

    pub fn settings(&self) -> LogSettings {
        *self.settings.lock()
    }

    pub fn set_settings(&self, settings: LogSettings) {
        *self.settings.lock() = settings;
        self.count_change();
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }

    /// Called once the change is committed.
    fn count_change(&self) {
        self.changes.fetch_add(1, Ordering::Release);
    }

    /// Has each attached feed's dispatcher make a request.
    pub fn wake_feeds(&self) {
        self.extent.send_modify(|extent| extent.revision += 1);
    }

    fn publish(&self, head: Head) {
        *self.head.lock() = head;
        self.extent.send_if_modified(|extent| {
            let current = Extent { revision: extent.revision, ..head.extent() };
            std::mem::replace(extent, current) != current
        });
    }

    /// `head` is the one that `db` sees.
    pub fn reader<'a>(&'a self, db: &'a Connection, head: Head) -> Reader<'a> {
        Reader::new(self, db, head, None)
    }

    /// A reader of what is committed, for a connection that is in a read transaction.
    pub fn snapshot<'a>(&'a self, db: &'a Connection, cache: &'a Cache) -> Result<Reader<'a>> {
        let mut select = db.prepare_cached("SELECT head FROM topics WHERE id = ?")?;
        let head = select.query_and_then([self.id], |row| from_checked(row, "head"))?.next().transpose()?;
        Ok(Reader::new(self, db, head.unwrap_or_else(|| self.head()), Some(cache)))
    }
}

pub fn load_all(db: &Connection) -> Result<Vec<Arc<Log>>> {
    let load = |row: &rusqlite::Row<'_>| Ok(Log::new(row.get(0)?, row.get(1)?, from_checked(row, "head")?));
    let logs: Vec<_> =
        db.prepare("SELECT id, name, head FROM topics")?.query_and_then([], load)?.collect::<Result<_>>()?;
    let by_id: HashMap<_, _> = logs.iter().map(|log| (log.id, log)).collect();
    for feed in db.prepare("SELECT topic, floor FROM feeds")?.query_map([], |row| row.try_into())? {
        let (topic, floor): (i64, Option<Seq>) = feed?;
        by_id.get(&topic).iter().for_each(|log| log.floors.lock().shift(None, floor));
    }
    Ok(logs)
}
