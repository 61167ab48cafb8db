//! The one thread that writes. It commits whatever has queued up, so concurrent callers share a sync.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc as std_mpsc};

use forebay_core::clock::SavedClock;
use forebay_core::time::Timestamp;
use parking_lot::MutexGuard;
use rusqlite::Connection;
use tokio::sync::{OwnedRwLockReadGuard, mpsc, oneshot};

use super::checkpoint;
use super::job_queue::JobQueue;
use super::log::{Log, StagedLog};
use super::schema::next_serial;
use super::shared::{Shared, closed};
use crate::sqlite::disk_full;
use crate::{Error, Result};

/// Callers wait once this many jobs are queued.
const QUEUE_MAX: usize = 4096;

/// What a job asks of its commit.
#[derive(Clone, Copy)]
pub struct JobCost {
    pub sync: bool,
    /// Roughly what it writes.
    pub bytes: usize,
}

impl JobCost {
    pub const SYNCED: Self = Self { sync: true, bytes: 0 };
}

pub struct Transaction<'a> {
    pub db: &'a Connection,
    shared: &'a Shared,
    now: SavedClock,
    logs: BTreeMap<i64, StagedLog<'a>>,
    wal_bytes: u64,
    bytes_available: Option<u64>,
    abandons: bool,
}

impl<'a> Transaction<'a> {
    /// In store time.
    pub fn now(&self) -> Timestamp {
        self.shared.clock.now()
    }

    pub fn log(&mut self, log: &Arc<Log>) -> &mut StagedLog<'a> {
        self.logs
            .entry(log.id)
            .or_insert_with(|| StagedLog::new(Arc::clone(log), self.db, &self.shared.idempotency, self.now))
    }

    /// Claims disk space for new events.
    pub fn admit(&mut self, bytes: usize) -> Result<()> {
        let disk_space = &self.shared.disk_space;
        let bytes_available = self.bytes_available.get_or_insert_with(|| disk_space.bytes_available(self.wal_bytes));
        match bytes_available.checked_sub(bytes as u64) {
            _ if disk_space.is_full() => return Err(disk_full()),
            Some(left) => *bytes_available = left,
            None => {
                disk_space.set_full();
                return Err(disk_full());
            }
        }
        Ok(())
    }

    /// Leaves the rows of a feed or shelf to the janitor, since there may be millions.
    pub fn abandon(&mut self, owner: i64) -> Result<()> {
        self.db.prepare_cached("INSERT INTO abandoned VALUES (?)")?.execute([owner])?;
        self.abandons = true;
        Ok(())
    }
}

trait Job: Send {
    fn run(&mut self, transaction: &mut Transaction<'_>) -> Result<()>;
    fn answer(self: Box<Self>, commit: Result<()>);
}

struct Call<F, T> {
    work: F,
    lock: HeldLock,
    output: Option<T>,
    reply: oneshot::Sender<Answered<F, T>>,
}

/// Held until a job is committed, whether its caller has gone away or is slow to take the answer.
pub type HeldLock = Option<OwnedRwLockReadGuard<()>>;

/// The work goes back too, since memory is freed far more cheaply by the thread that took it.
type Answered<F, T> = (Result<T>, F);

impl<F: Fn(&mut Transaction<'_>) -> Result<T> + Send, T: Send> Job for Call<F, T> {
    fn run(&mut self, transaction: &mut Transaction<'_>) -> Result<()> {
        self.output = Some((self.work)(transaction)?);
        Ok(())
    }

    fn answer(self: Box<Self>, commit: Result<()>) {
        let Self { work, lock, output, reply } = *self;
        drop(lock);
        _ = reply.send((commit.and_then(|()| output.ok_or_else(closed)), work));
    }
}

type Queued = (JobCost, Box<dyn Job>);

/// A job runs again if another in its commit fails, so it changes nothing but its transaction.
pub trait Work<T>: Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static {}

impl<T, F: Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static> Work<T> for F {}

#[derive(Clone)]
pub struct Writer(mpsc::Sender<Option<Queued>>);

type BoxedWork<T> = Box<dyn Fn(&mut Transaction<'_>) -> Result<T> + Send>;

/// The outcome of a job that has been queued.
pub struct PendingJob<T>(oneshot::Receiver<Answered<BoxedWork<T>, T>>);

impl<T> PendingJob<T> {
    pub fn wait(self) -> Result<T> {
        self.0.blocking_recv().map_err(|_| closed())?.0
    }
}

fn call<T: Send + 'static, F: Work<T>>(
    cost: JobCost,
    lock: HeldLock,
    work: F,
) -> (Queued, oneshot::Receiver<Answered<F, T>>) {
    let (reply, answered) = oneshot::channel();
    ((cost, Box::new(Call { work, lock, output: None, reply })), answered)
}

impl Writer {
    /// The handle, and what its thread is to run, which gives the connection back when it stops.
    pub fn new(
        db: Connection,
        shared: Arc<Shared>,
        checkpoint: std_mpsc::SyncSender<()>,
    ) -> (Self, impl FnOnce() -> Connection) {
        let (sender, queue) = mpsc::channel(QUEUE_MAX);
        (Self(sender), move || Committer { db, shared, checkpoint, syncing: true, wal_bytes: 0 }.run(queue))
    }

    /// Returns once the job is committed.
    pub async fn write<T: Send + 'static>(
        &self,
        cost: JobCost,
        work: impl Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.write_holding(None, cost, work).await
    }

    pub async fn write_holding<T: Send + 'static>(
        &self,
        lock: HeldLock,
        cost: JobCost,
        work: impl Work<T>,
    ) -> Result<T> {
        let (job, answered) = call(cost, lock, work);
        self.0.send(Some(job)).await.map_err(|_| closed())?;
        answered.await.map_err(|_| closed())?.0
    }

    /// For the store's own threads.
    pub fn submit<T: Send + 'static>(
        &self,
        cost: JobCost,
        work: impl Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> PendingJob<T> {
        let (job, answered) = call(cost, None, Box::new(work) as BoxedWork<T>);
        _ = self.0.blocking_send(Some(job));
        PendingJob(answered)
    }

    /// Ends the thread after the jobs queued so far. For the store's own threads.
    pub fn stop(&self) {
        _ = self.0.blocking_send(None);
    }

    pub fn is_stopped(&self) -> bool {
        self.0.is_closed()
    }
}

struct Committer {
    db: Connection,
    shared: Arc<Shared>,
    checkpoint: std_mpsc::SyncSender<()>,
    /// Whether the connection is set to sync its commits.
    syncing: bool,
    wal_bytes: u64,
}

impl Committer {
    fn run(mut self, mut queue: mpsc::Receiver<Option<Queued>>) -> Connection {
        let (mut waiting, mut stopping) = (JobQueue::new(), false);
        while !stopping || !waiting.is_empty() {
            while !stopping && waiting.len() < QUEUE_MAX {
                let next = if waiting.is_empty() { Ok(queue.blocking_recv().flatten()) } else { queue.try_recv() };
                match next {
                    Ok(Some(job)) => waiting.push(job.0.bytes, job),
                    Ok(None) => stopping = true,
                    Err(_) => break,
                }
            }
            if !waiting.is_empty() {
                self.commit_or_split(waiting.next_commit());
                self.watch_wal();
            }
        }
        self.db
    }

    /// Commits the jobs together if it can, and otherwise by halves, so that a bad one fails alone.
    fn commit_or_split(&mut self, mut jobs: Vec<Queued>) {
        let mut outcome = self.attempt(&mut jobs);
        if matches!(outcome, Err(Error::Full(_))) {
            // That deleted the ballast file. Publishes are refused from now on, so the other jobs may fit.
            outcome = self.attempt(&mut jobs);
        }
        if outcome.is_err() && jobs.len() > 1 {
            let later = jobs.split_off(jobs.len() / 2);
            self.commit_or_split(jobs);
            self.commit_or_split(later);
        } else {
            jobs.into_iter().for_each(|(_, job)| job.answer(outcome.clone()));
        }
    }

    fn attempt(&mut self, jobs: &mut [Queued]) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let writing = shared.write_lock.lock();
        shared.check_not_halted()?;
        let outcome = self.commit(jobs).inspect_err(|error| shared.report_error(error));
        if !self.db.is_autocommit() {
            _ = self.execute("ROLLBACK").inspect_err(|error| shared.report_sync_error(error));
        }
        MutexGuard::unlock_fair(writing);
        outcome
    }

    fn commit(&mut self, jobs: &mut [Queued]) -> Result<()> {
        let sync = jobs.iter().any(|(cost, _)| cost.sync);
        if sync != self.syncing {
            self.db.pragma_update(None, "synchronous", if sync { "FULL" } else { "NORMAL" })?;
            self.syncing = sync;
        }
        let (db, shared, wal_bytes) = (&self.db, &*self.shared, self.wal_bytes);
        self.execute("BEGIN IMMEDIATE")?;
        let (changes_before, now) = (db.total_changes(), shared.clock.read());
        let mut transaction =
            Transaction { db, shared, now, logs: BTreeMap::new(), wal_bytes, bytes_available: None, abandons: false };
        jobs.iter_mut().try_for_each(|(_, job)| job.run(&mut transaction))?;
        transaction.logs.values_mut().try_for_each(StagedLog::save)?;
        let saves_clock = shared.clock.save_if_due(db, now)?;
        if sync && shared.unsynced.load(Ordering::Relaxed) && db.total_changes() == changes_before {
            // SQLite does not sync a commit that writes nothing.
            next_serial(db)?;
        }
        self.execute("COMMIT").inspect_err(|error| shared.report_sync_error(error))?;
        if saves_clock {
            shared.clock.set_saved(now);
        }
        shared.unsynced.store(!sync, Ordering::Relaxed);
        shared.has_abandoned.fetch_or(transaction.abandons, Ordering::Relaxed);
        transaction.logs.into_values().for_each(|staged| staged.publish(&shared.cache));
        Ok(())
    }

    fn execute(&self, sql: &str) -> Result<()> {
        self.db.prepare_cached(sql)?.execute([])?;
        Ok(())
    }

    fn watch_wal(&mut self) {
        let Ok(wal) = checkpoint::run(&self.db, "NOOP") else { return };
        self.wal_bytes = wal.uncopied_bytes;
        if wal.bytes > self.shared.disk_space.wal_bytes_max() {
            _ = self.checkpoint.try_send(());
        }
    }
}
