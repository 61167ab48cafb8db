//! An open store's threads and lock, which last until it is closed or its last handle is dropped.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;

use super::directory::Directory;
use super::disk_space::DiskSpace;
use super::feed_tables::record;
use super::janitor::Janitor;
use super::log::{Log, LogRead};
use super::readers::Readers;
use super::segment_writer::SegmentWriter;
use super::shared::{Shared, closed};
use super::store_clock::StoreClock;
use super::writer::Writer;
use super::{checkpoint, idempotency, log, schema};
use crate::{Error, Result};

const WRITER_CACHE_KIB: i32 = 4096;
const HELPER_CACHE_KIB: i32 = 512;

/// No job may hold this: dropping it waits for the threads that run jobs.
pub struct OpenStore {
    pub shared: Arc<Shared>,
    pub writer: Writer,
    pub readers: Readers,
    threads: Mutex<Option<Threads>>,
}

struct Threads {
    stop_janitor: mpsc::Sender<()>,
    janitor: JoinHandle<()>,
    writer: JoinHandle<Connection>,
    checkpointer: JoinHandle<()>,
    lock: File,
}

fn spawn<T: Send + 'static>(job: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let spawned = thread::Builder::new().name(format!("store-{job}")).spawn(work);
    spawned.map_err(|error| Error::Store(format!("cannot start the store's {job} thread: {error}")))
}

/// Fails unless each log begins and ends where its topic says, and each feed lies within its log.
fn check_contents(db: &Connection) -> Result<()> {
    for topic in log::load_all(db)? {
        topic.reader(db, topic.head()).check_ends()?;
        record::check_all(db, &topic)?;
    }
    Ok(())
}

impl OpenStore {
    pub fn start(data_dir: &Path) -> Result<Self> {
        let (directory, lock) = Directory::open(data_dir, check_contents)?;
        // First, since on a full disk even opening the write-ahead log needs the ballast's space.
        let disk_space = DiskSpace::new(directory.clone());
        let mut db = directory.connect(WRITER_CACHE_KIB)?;
        let mode: String = db.pragma_update_and_check(None, "journal_mode", "WAL", |row| row.get(0))?;
        if mode != "wal" {
            return Err(Error::Store(format!("{} cannot hold a write-ahead log", data_dir.display())));
        }
        schema::migrate(&mut db)?;
        let logs = log::load_all(&db)?;
        let clock = StoreClock::resume(&db, logs.iter().map(|log| log.head().last_at).max().unwrap_or_default())?;
        let shared = Arc::new(Shared::new(directory, disk_space, clock, idempotency::Index::load(&db)?, logs));
        db.pragma_update(None, "journal_size_limit", shared.disk_space.wal_file_bytes_max())?;
        let helper = || -> Result<_> {
            let db = shared.directory.connect(HELPER_CACHE_KIB)?;
            db.busy_timeout(checkpoint::READER_WAIT)?;
            Ok((db, Arc::clone(&shared)))
        };
        let (readers, for_checkpoints, for_janitor) = (Readers::open(Arc::clone(&shared))?, helper()?, helper()?);

        let segment_writer = SegmentWriter::new(&db)?;
        let (request_checkpoint, requests) = mpsc::sync_channel(1);
        let (stop_janitor, stop) = mpsc::channel();
        let (writer, commit) = Writer::new(db, Arc::clone(&shared), request_checkpoint);
        let janitor = Janitor::new(for_janitor.0, for_janitor.1, writer.clone(), segment_writer);
        let threads = Threads {
            stop_janitor,
            writer: spawn("writer", commit)?,
            janitor: spawn("janitor", move || janitor.run(&stop))?,
            checkpointer: spawn("wal", move || checkpoint::serve(&for_checkpoints.0, &for_checkpoints.1, &requests))?,
            lock,
        };
        Ok(Self { shared, writer, readers, threads: Mutex::new(Some(threads)) })
    }

    pub fn check_usable(&self) -> Result<()> {
        if self.writer.is_stopped() { Err(closed()) } else { self.shared.check_not_halted() }
    }

    /// Completes a read of the log, on this thread as far as the cache has its events.
    pub async fn fill(&self, log: &Arc<Log>, mut read: LogRead) -> Result<LogRead> {
        read.fill_from_cache(log, &self.shared.cache).inspect_err(|error| self.shared.report_error(error))?;
        if read.is_complete() {
            return Ok(read);
        }
        let log = Arc::clone(log);
        self.readers.read(move |db, shared| read.fill(&mut log.snapshot(db, &shared.cache)?).map(|()| read)).await
    }

    /// Commits what is queued, folds the write-ahead log into the file and releases the lock. Blocks.
    pub fn stop(&self) {
        let mut threads = self.threads.lock();
        let Some(Threads { stop_janitor, janitor, writer, checkpointer, lock }) = threads.take() else { return };
        // The janitor stops the writer as it leaves.
        drop(stop_janitor);
        _ = janitor.join();
        let db = writer.join();
        _ = checkpointer.join();
        self.readers.close();
        if let Ok(db) = db
            && let Err(error) = self.shared.check_not_halted().and_then(|()| checkpoint::run(&db, "TRUNCATE"))
        {
            tracing::warn!("the write-ahead log is left for the next start: {error}");
            _ = db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
        // Closing is not enough while a child process, between its fork and its exec, shares the file.
        _ = lock.unlock();
        self.shared.all_logs().iter().for_each(|log| log.wake_feeds());
    }
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        self.stop();
    }
}
