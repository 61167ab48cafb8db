//! The history as a SQLite file in the data directory. A file that is damaged or has gone is begun again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::history::{Attempt, AttemptQuery, Incident, IncidentKind, Period, Run, TimelineBuilder, file_limit};
use forebay_core::settings::EngineSettings;
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Mutex;

use super::chunks::{PAGE_BYTES, TABLES, Writer};
use super::reads::{self, Cursor};
use super::store::{HistoryBatch, HistoryStore};
use crate::sqlite::blocking;
use crate::{Error, Page, Result, clock};

pub const FILE_NAME: &str = "history.db";
/// "4bah" in ASCII.
const APPLICATION_ID: i32 = 0x3462_6168;
/// A file of another format is begun again.
const FORMAT: i32 = 1;
/// For another program that is reading the file.
const BUSY_WAIT: Duration = Duration::from_secs(1);

/// One connection serves writes and reads in turn, so the file can be replaced at any time.
pub struct HistoryFile(Arc<Mutex<File>>);

struct File {
    path: PathBuf,
    /// With the inode that it has open.
    connection: Option<(Connection, u64)>,
    /// The records were lost, and the next file has yet to say so.
    was_lost: bool,
    is_closed: bool,
    /// As the last batch gave them.
    max_bytes: u64,
    retention: Duration,
}

impl HistoryFile {
    /// Opens nothing yet, and so cannot fail. The caller holds the data directory's lock.
    pub fn new(data_dir: &Path, settings: &EngineSettings) -> Self {
        let path = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into()).join(FILE_NAME);
        let (max_bytes, retention) = (settings.record_max_bytes, settings.record_retention);
        Self(Arc::new(Mutex::new(File {
            path,
            connection: None,
            was_lost: false,
            is_closed: false,
            max_bytes,
            retention,
        })))
    }

    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut File) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut file = self.0.clone().lock_owned().await;
        blocking(move || work(&mut file)).await
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_file(move |file| file.transact(|writer| read(writer.db))).await
    }
}

impl File {
    /// Runs `work` as one transaction. If that finds the file damaged, it runs again on a new one.
    fn transact<T>(&mut self, work: impl Fn(&Writer<'_>) -> rusqlite::Result<T>) -> Result<T> {
        if self.is_closed {
            return Err(Error::Unavailable("the history is closed".into()));
        }
        let mut outcome = self.try_once(&work);
        if let Some(error) = outcome.as_ref().err().filter(|error| is_damage(error)) {
            tracing::warn!(path = %self.path.display(), %error, "the history is damaged, and begins again; no event is affected");
            self.discard();
            outcome = self.try_once(&work);
        }
        outcome
            .map_err(|error| Error::Unavailable(format!("cannot use the history in {}: {error}", self.path.display())))
    }

    fn try_once<T>(&mut self, work: impl Fn(&Writer<'_>) -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let (inode, size) = fs::metadata(&self.path).map_or((0, 0), |file| (file.ino(), file.len()));
        if self.connection.as_ref().is_some_and(|(_, open)| *open != inode) {
            tracing::warn!(path = %self.path.display(), "the history's file has gone, and begins again; no event is affected");
            (self.connection, self.was_lost) = (None, true);
        }
        // After an error the connection is not put back, and the next call starts afresh.
        let (mut db, inode) = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let free = rustix::fs::statvfs(&self.path).ok().filter(|disk| disk.f_blocks > 0);
        let limit = file_limit(self.max_bytes, size, free.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)));
        let transaction = db.transaction()?;
        let writer = Writer { db: &transaction, limit, retention: self.retention };
        if self.was_lost {
            writer.add_incident(&Incident {
                at: clock::now(),
                subject: String::new(),
                kind: IncidentKind::FileLost,
            })?;
        }
        let answer = work(&writer)?;
        transaction.commit()?;
        (self.connection, self.was_lost) = (Some((db, inode)), false);
        Ok(answer)
    }

    fn connect(&self) -> rusqlite::Result<(Connection, u64)> {
        let mut db = Connection::open(&self.path)?;
        db.busy_timeout(BUSY_WAIT)?;
        db.set_prepared_statement_cache_capacity(32);
        // A rollback journal writes a new page once, where a write-ahead log writes it twice and takes room of its own.
        db.execute_batch(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE; PRAGMA cache_size = -2048;
             PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON;",
        )?;
        let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        match (pragma("application_id")?, pragma("user_version")?, pragma("schema_version")?) {
            (APPLICATION_ID, FORMAT, _) => {}
            (0, 0, 0) => {
                // Free pages go back to the disk at each commit, so the file is no larger than what it holds.
                db.execute_batch(&format!("PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL;"))?;
                let transaction = db.transaction()?;
                transaction.execute_batch(TABLES)?;
                transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
                transaction.pragma_update(None, "user_version", FORMAT)?;
                transaction.commit()?;
            }
            _ => {
                let code = rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_NOTADB);
                return Err(rusqlite::Error::SqliteFailure(code, Some("it is not a history of this format".into())));
            }
        }
        Ok((db, fs::metadata(&self.path).map_or(0, |file| file.ino())))
    }

    fn discard(&mut self) {
        (self.connection, self.was_lost) = (None, true);
        for path in [self.path.clone(), self.path.with_extension("db-journal")] {
            _ = fs::remove_file(path);
        }
    }
}

/// Whether the fault is in the file's content, rather than in the disk or in who else is using it.
fn is_damage(error: &rusqlite::Error) -> bool {
    use ErrorCode::*;
    let is_outside = |code| {
        [DiskFull, SystemIoFailure, CannotOpen, PermissionDenied, DatabaseBusy, DatabaseLocked, OutOfMemory, ReadOnly]
            .contains(&code)
    };
    !error.sqlite_error_code().is_some_and(is_outside)
}

#[async_trait]
impl HistoryStore for HistoryFile {
    async fn write(&self, batch: HistoryBatch) -> Result<()> {
        self.with_file(move |file| {
            (file.max_bytes, file.retention) = (batch.max_bytes, batch.retention);
            file.transact(|writer| writer.write(&batch))
        })
        .await
    }

    async fn reset(&self, subscriptions: Vec<String>, begins: Option<Run>) -> Result<()> {
        let reset = move |writer: &Writer<'_>| {
            begins.iter().try_for_each(|run| writer.note_run(run))?;
            subscriptions.iter().try_for_each(|name| writer.reset(name, begins.map(|run| run.last_seen_at)))
        };
        self.with_file(move |file| file.transact(reset)).await
    }

    async fn attempts(&self, subscription: &str, query: AttemptQuery, limit: usize) -> Result<Page<Attempt>> {
        let before = Cursor::of(&query)?;
        let subscription = subscription.to_owned();
        self.read(move |db| reads::attempts(db, &subscription, &query, before, limit)).await
    }

    async fn samples(&self, subscription: &str, builder: TimelineBuilder) -> Result<TimelineBuilder> {
        let subscription = subscription.to_owned();
        self.read(move |db| reads::samples(db, &subscription, builder.clone())).await
    }

    async fn incidents(&self, subjects: Option<Vec<String>>, period: Period, limit: usize) -> Result<Vec<Incident>> {
        self.read(move |db| reads::incidents(db, subjects.as_deref(), period, limit)).await
    }

    async fn runs(&self) -> Result<Vec<Run>> {
        self.read(reads::runs).await
    }

    async fn close(&self) {
        let mut file = self.0.lock().await;
        (file.connection, file.is_closed) = (None, true);
    }
}
