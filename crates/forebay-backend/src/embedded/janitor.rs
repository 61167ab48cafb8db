//! Trimming, indexing and cleaning up in the background, in small jobs so that publishes never wait long behind one.
//! An idle store gives it nothing to write.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use forebay_core::feed::{LogPosition, Seq};
use forebay_core::time::Timestamp;
use forebay_core::trim::{TrimBounds, trim_point};
use rusqlite::{Connection, OptionalExtension};

use super::checkpoint;
use super::job_queue::COMMIT_BYTES_MAX;
use super::log::key_index::{self, KeyRun};
use super::log::{Head, Log, LogSettings};
use super::schema::PAGE_BYTES;
use super::segment_writer::SegmentWriter;
use super::shared::Shared;
use super::writer::{JobCost, PendingJob, Transaction, Writer};
use crate::Result;

const TICK: Duration = Duration::from_millis(200);
const SYNC_EVERY: Duration = Duration::from_millis(500);
/// Small, so that many topics' deletions fit one commit. A topic with more to delete gets a whole commit next time.
const FIRST_SWEEP_BYTES: usize = 256 * 1024;
/// A topic with a publish this recent gets one run of keys indexed each tick, and any other all of them at once.
const BUSY_FOR: Duration = Duration::from_secs(1);
const ABANDONED_ROWS: usize = 1000;
/// Cleaning up that a power cut undoes is simply done again.
const UNSYNCED: JobCost = JobCost { sync: false, bytes: 0 };

pub struct Janitor {
    db: Connection,
    shared: Arc<Shared>,
    writer: Writer,
    segment_writer: SegmentWriter,
    /// For each topic that could not be trimmed: its count of changes then, and whether retention had passed.
    untrimmable: HashMap<i64, (u64, bool)>,
    /// For each topic: where its key index ends, as far as this run has looked.
    indexed_to: HashMap<i64, LogPosition>,
    synced_at: Instant,
    ticked_at: Instant,
}

impl Janitor {
    pub fn new(db: Connection, shared: Arc<Shared>, writer: Writer, segment_writer: SegmentWriter) -> Self {
        let (untrimmable, indexed_to) = Default::default();
        Self {
            db,
            shared,
            writer,
            segment_writer,
            untrimmable,
            indexed_to,
            synced_at: Instant::now(),
            ticked_at: Instant::now(),
        }
    }

    /// Works until `stop`'s sender is dropped.
    pub fn run(mut self, stop: &Receiver<()>) {
        let mut pause = TICK;
        while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let more = self.round().inspect_err(|error| self.shared.report_error(error));
            pause = if more == Ok(true) { Duration::ZERO } else { TICK };
        }
    }

    /// Whether there is more to do at once.
    fn round(&mut self) -> Result<bool> {
        self.shared.disk_space.measure();
        self.shared.check_not_halted()?;
        let mut jobs = Vec::new();
        // Any commit saves a step of the clock, and an idle store makes none.
        let needs_commit = self.shared.unsynced.load(Ordering::Relaxed) || self.shared.clock.has_unsaved_step();
        if needs_commit && self.synced_at.elapsed() >= SYNC_EVERY {
            self.synced_at = Instant::now();
            jobs.push(self.writer.submit(JobCost::SYNCED, |_| Ok(false)));
        }
        let now = self.shared.clock.now();
        // Rounds follow each other at once while there is other work.
        let is_tick = self.ticked_at.elapsed() >= TICK;
        if is_tick {
            self.ticked_at = Instant::now();
        }
        for log in self.shared.all_logs() {
            jobs.extend(
                self.index_keys(&log, now, is_tick).inspect_err(|error| self.shared.report_error(error)).ok().flatten(),
            );
            // One damaged topic must not keep the others from being trimmed.
            jobs.extend(self.clean(log, now).inspect_err(|error| self.shared.report_error(error)).ok().flatten());
        }
        let mut more = jobs.into_iter().fold(false, |more, pending| more | (pending.wait() == Ok(true)));
        let indexed = self.segment_writer.work(&self.db, &self.shared, &self.writer);
        more |= indexed.inspect_err(|error| self.shared.report_error(error)) == Ok(true);
        if self.shared.disk_space.is_full() {
            more |= self.free_space()?;
        }
        Ok(more | self.clear_abandoned()?)
    }

    fn clean(&mut self, log: Arc<Log>, now: Timestamp) -> Result<Option<PendingJob<bool>>> {
        let (changes, head, settings) = (log.changes(), log.head(), log.settings());
        let point = self.find_trim_point(&log, changes, &head, &settings, now)?;
        let window = if head.exists { settings.dedup_window } else { Some(Duration::ZERO) };
        let keys_until = window.map(|window| now - window).filter(|until| has_keys_until(&head, *until));
        if point.is_none() && keys_until.is_none() && !head.unswept && !has_given_up_batch(&log, &head) {
            return Ok(None);
        }
        let bytes = if head.unswept { COMMIT_BYTES_MAX } else { FIRST_SWEEP_BYTES };
        Ok(Some(self.writer.submit(JobCost { bytes, ..UNSYNCED }, move |transaction| {
            let db = transaction.db;
            let staged = transaction.log(&log);
            if has_given_up_batch(&log, &staged.head) {
                staged.discard_unfinished_batch()?;
            }
            // Since the point was found, a subscription may have been created, or moved back by a seek.
            if let Some(point) = point
                && staged.first_needed().is_none_or(|needed| point <= needed)
            {
                staged.trim_to(point)?;
            }
            if staged.head.unswept {
                staged.sweep(bytes)?;
                key_index::delete_before(db, log.id, staged.head.first.seq)?;
            }
            if let Some(until) = keys_until {
                staged.expire_keys(until)?;
            }
            Ok(staged.head.unswept || keys_until.is_some_and(|until| has_keys_until(&staged.head, until)))
        })))
    }

    /// Adds one run to the topic's key index, if it has enough events for one.
    fn index_keys(&mut self, log: &Log, now: Timestamp, is_tick: bool) -> Result<Option<PendingJob<bool>>> {
        let (head, topic) = (log.head(), log.id);
        let known = self.indexed_to.get(&topic).filter(|known| known.seq > head.first.seq).unwrap_or(&head.first);
        let is_busy = now.since(head.last_at) <= BUSY_FOR;
        if !key_index::fills_run(*known, head.end) || self.shared.disk_space.is_full() || (is_busy && !is_tick) {
            return Ok(None);
        }
        // After an error the topic is left alone until it has grown by another run.
        self.indexed_to.insert(topic, head.end);
        let snapshot = self.db.transaction()?;
        let mut reader = log.snapshot(&snapshot, &self.shared.cache)?.bypassing_cache();
        let from = reader.position(key_index::indexed_end(&snapshot, topic)?.max(reader.head.first.seq))?;
        if !key_index::fills_run(from, reader.head.end) {
            self.indexed_to.insert(topic, from);
            return Ok(None);
        }
        let (run, end) = KeyRun::read_chunks(&mut reader, from.seq)?;
        self.indexed_to.insert(topic, end);
        Ok(Some(self.writer.submit(UNSYNCED, move |transaction| run.save(transaction.db, topic).map(|()| !is_busy))))
    }

    /// The new first event, if it can move. Reads nothing unless a limit is passed and something has changed.
    fn find_trim_point(
        &mut self,
        log: &Log,
        changes: u64,
        head: &Head,
        settings: &LogSettings,
        now: Timestamp,
    ) -> Result<Option<Seq>> {
        let deadline = settings.retention.map(|retention| now - retention);
        let deadline = deadline.filter(|deadline| head.first_at.is_some_and(|first_at| first_at < *deadline));
        let max_events = settings.max_events.filter(|max| head.events() > *max);
        let max_bytes = settings.max_bytes.filter(|max| head.bytes() > *max);
        let situation = (changes, deadline.is_some());
        if (deadline, max_events, max_bytes) == (None, None, None) || self.untrimmable.get(&log.id) == Some(&situation)
        {
            return Ok(None);
        }
        let snapshot = self.db.transaction()?;
        let mut reader = log.snapshot(&snapshot, &self.shared.cache)?;
        let Head { first, end, .. } = reader.head;
        let over_events = max_events.map_or(first.seq, |max| end.seq.saturating_sub(max));
        let point = trim_point(TrimBounds {
            past_retention: deadline.map_or(Ok(first.seq), |deadline| reader.first_stored_from(deadline))?,
            over_caps: max_bytes.map_or(Ok(first.seq), |max| reader.first_within(max))?.max(over_events),
            finished: log.first_needed(),
        });
        if point <= first.seq {
            self.untrimmable.insert(log.id, situation);
        }
        Ok((point > first.seq).then_some(point))
    }

    fn clear_abandoned(&self) -> Result<bool> {
        if !self.shared.has_abandoned.swap(false, Ordering::Relaxed) {
            return Ok(false);
        }
        let owner = self.db.query_row("SELECT owner FROM abandoned", [], |row| row.get(0)).optional()?;
        let Some(owner) = owner else { return Ok(false) };
        self.shared.has_abandoned.store(true, Ordering::Relaxed);
        self.writer.submit(UNSYNCED, move |transaction| delete_abandoned(transaction, owner)).wait()?;
        Ok(true)
    }

    /// Gives the file's free pages back to the file system, and takes publishes again once there is room.
    fn free_space(&self) -> Result<bool> {
        let free_pages: u64 = self.db.pragma_query_value(None, "freelist_count", |row| row.get(0))?;
        if free_pages > 0 {
            let pages = (self.shared.disk_space.wal_bytes_max() / PAGE_BYTES).max(1);
            let shrink = move |transaction: &mut Transaction<'_>| {
                Ok(transaction.db.pragma(None, "incremental_vacuum", pages, |_| Ok(()))?)
            };
            _ = self.writer.submit(UNSYNCED, shrink).wait();
        }
        let writing = self.shared.write_lock.lock();
        let wal = checkpoint::run(&self.db, "TRUNCATE").inspect_err(|error| self.shared.report_sync_error(error))?;
        if !wal.blocked {
            self.shared.disk_space.try_to_recover();
        }
        drop(writing);
        let pages_left: u64 = self.db.pragma_query_value(None, "freelist_count", |row| row.get(0))?;
        Ok(!wal.blocked && pages_left < free_pages)
    }
}

/// However the janitor ends, the writer ends after it.
impl Drop for Janitor {
    fn drop(&mut self) {
        self.writer.stop();
    }
}

fn has_given_up_batch(log: &Log, head: &Head) -> bool {
    head.has_unfinished_batch && log.append_lock.try_read().is_ok()
}

fn has_keys_until(head: &Head, until: Timestamp) -> bool {
    head.oldest_key.is_some_and(|oldest| oldest <= until)
}

fn delete_abandoned(transaction: &mut Transaction<'_>, owner: i64) -> Result<()> {
    let slices = [
        ("shelf", "timer, place, turn", ABANDONED_ROWS),
        ("runs", "first, last", ABANDONED_ROWS),
        // Each of these holds a body.
        ("letters", "number", ABANDONED_ROWS / 10),
    ];
    let mut deleted = 0;
    for (table, key, rows) in slices {
        let slice = format!("SELECT owner, {key} FROM {table} WHERE owner = ? LIMIT {rows}");
        deleted +=
            transaction.db.execute(&format!("DELETE FROM {table} WHERE (owner, {key}) IN ({slice})"), [owner])?;
    }
    if deleted == 0 {
        transaction.db.execute("DELETE FROM abandoned WHERE owner = ?", [owner])?;
    }
    Ok(())
}
