//! What the store's threads and handles have in common.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::directory::Directory;
use super::disk_space::DiskSpace;
use super::idempotency;
use super::log::{Cache, Log};
use super::store_clock::StoreClock;
use crate::{Error, Result};

pub struct Shared {
    pub directory: Directory,
    pub disk_space: DiskSpace,
    pub clock: StoreClock,
    pub cache: Cache,
    pub idempotency: idempotency::Index,
    pub logs: Mutex<HashMap<String, Arc<Log>>>,
    /// Held through each transaction, and by the checkpointer when it needs the write-ahead log to stand still.
    pub write_lock: Mutex<()>,
    /// A commit since the last sync was not synced.
    pub unsynced: AtomicBool,
    /// The `abandoned` table may have rows.
    pub has_abandoned: AtomicBool,
    last_log_id: AtomicI64,
    problem: OnceLock<String>,
    halt: OnceLock<Error>,
}

impl Shared {
    pub fn new(
        directory: Directory,
        disk_space: DiskSpace,
        clock: StoreClock,
        idempotency: idempotency::Index,
        logs: Vec<Arc<Log>>,
    ) -> Self {
        Self {
            disk_space,
            directory,
            clock,
            cache: Cache::default(),
            idempotency,
            last_log_id: logs.iter().map(|log| log.id).max().unwrap_or(0).into(),
            logs: Mutex::new(logs.into_iter().map(|log| (log.name.clone(), log)).collect()),
            write_lock: Mutex::default(),
            unsynced: false.into(),
            has_abandoned: true.into(),
            problem: OnceLock::new(),
            halt: OnceLock::new(),
        }
    }

    pub fn next_log_id(&self) -> i64 {
        self.last_log_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn all_logs(&self) -> Vec<Arc<Log>> {
        self.logs.lock().values().cloned().collect()
    }

    /// The first failure of the file. It lasts until the store is opened again.
    pub fn problem(&self) -> Option<String> {
        self.problem.get().cloned()
    }

    /// Every error is reported here before a caller gets it.
    pub fn report_error(&self, error: &Error) {
        match error {
            Error::Full(_) => self.disk_space.set_full(),
            Error::Store(message) if self.problem.set(message.clone()).is_ok() => tracing::error!("{message}"),
            _ => {}
        }
    }

    /// After a failed sync nobody knows what the disk holds, and a later sync would not say. So writing ends.
    pub fn report_sync_error(&self, error: &Error) {
        self.report_error(error);
        if matches!(error, Error::Store(_)) && self.halt.set(error.clone()).is_ok() {
            self.all_logs().iter().for_each(|log| log.wake_feeds());
        }
    }

    pub fn check_not_halted(&self) -> Result<()> {
        self.halt.get().cloned().map_or(Ok(()), Err)
    }
}

pub fn closed() -> Error {
    Error::Unavailable("the store is closed".into())
}
