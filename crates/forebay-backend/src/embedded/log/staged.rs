//! What a transaction has done to a log so far. Nothing in memory shows it until the commit.

use std::collections::VecDeque;
use std::sync::Arc;

use forebay_core::clock::{ClockOffset, SavedClock};
use forebay_core::event::{NewEvent, Published};
use forebay_core::feed::Seq;
use forebay_core::order::partition_of;
use forebay_core::time::Timestamp;
use rusqlite::Connection;

use super::chunk::{Chunk, ChunkBuilder, Header};
use super::id::Ids;
use super::{Cache, Head, Log, Reader};
use crate::Result;
use crate::codec::Content;
use crate::embedded::idempotency::{self, Claims};
use crate::embedded::schema::to_checked;

/// The most rows that one round of cleaning up deletes.
const SLICE_ROWS: usize = 1000;

/// The head as it would be with the parts of a batch that have been written.
#[derive(Clone, Copy)]
pub struct UnfinishedBatch {
    head: Head,
    /// When its first event was stored, if one has been.
    first_at: Option<Timestamp>,
}

pub struct StagedLog<'a> {
    pub head: Head,
    log: Arc<Log>,
    db: &'a Connection,
    ids: Ids,
    claims: Claims<'a>,
    /// Keys that were claimed at or before this have expired.
    keys_expired_at: Timestamp,
    /// The store time of every event in this commit, and how far that is ahead of their stamp.
    now: Timestamp,
    offset: ClockOffset,
    builder: Option<ChunkBuilder>,
    /// The last chunks written, for the cache.
    written: VecDeque<Chunk>,
    written_bytes: usize,
    /// Each feed's floor before and after it was saved, in order.
    floors: Vec<(Option<Seq>, Option<Seq>)>,
}

impl<'a> StagedLog<'a> {
    pub fn new(log: Arc<Log>, db: &'a Connection, keys: &'a idempotency::Index, clock: SavedClock) -> Self {
        let (head, ids) = (log.head(), log.epoch.ids());
        let SavedClock { latest: now, offset } = clock;
        let (written, floors) = Default::default();
        let claims = Claims::new(db, keys, log.id, now);
        let keys_expired_at = log.settings().dedup_window.map_or(Timestamp::MIN, |window| now - window);
        Self {
            head,
            log,
            db,
            ids,
            claims,
            keys_expired_at,
            now,
            offset,
            builder: None,
            written,
            written_bytes: 0,
            floors,
        }
    }

    /// A feed's stored floor has changed. It is `None` where there is no feed, or it needs nothing of the log.
    pub fn move_floor(&mut self, from: Option<Seq>, to: Option<Seq>) {
        self.floors.push((from, to));
    }

    /// No subscription needs an event before this one; `None` if none needs any.
    pub fn first_needed(&self) -> Option<Seq> {
        self.floors.iter().filter_map(|(_, to)| *to).chain(self.log.first_needed()).min()
    }

    pub fn reader(&mut self) -> Result<Reader<'_>> {
        self.finish_chunk()?;
        Ok(self.log.reader(self.db, self.head))
    }

    pub fn append(&mut self, event: &NewEvent) -> Result<Published> {
        if let Some(key) = &event.idempotency_key
            && let Some(first) = self.claim_key(key)?
        {
            return Ok(first);
        }
        let seq = self.head.end.seq;
        let content = Content {
            partition: self.partition_for(event),
            key: event.key.as_deref(),
            content_type: event.content_type.as_deref(),
            attributes: &event.attributes,
            deliver_at: event.delay.filter(|delay| !delay.is_zero()).map(|delay| self.now - self.offset + delay),
            body: &event.body,
        };
        let mut builder = match self.builder.take_if(|builder| builder.has_room_for(&content)) {
            Some(builder) => builder,
            None => self.begin_chunk()?,
        };
        self.head.end = builder.push(&content);
        self.builder = Some(builder);
        if content.deliver_at.is_some() {
            self.head.last_delayed = seq;
        }
        Ok(Published { id: self.ids.of(seq), duplicate: false })
    }

    /// Writes the next part of a batch. The log's end moves only with the last. Nothing else may be appended meanwhile.
    pub fn append_part(
        &mut self,
        events: &[NewEvent],
        earlier: Option<UnfinishedBatch>,
        is_last: bool,
    ) -> Result<(Vec<Published>, UnfinishedBatch)> {
        self.finish_chunk()?;
        // Its claims have rows to themselves, so that they can be discarded.
        self.claims.finish_row()?;
        if earlier.is_none() {
            self.discard_unfinished_batch()?;
        }
        let without_batch = self.head;
        if let Some(UnfinishedBatch { head, first_at }) = earlier {
            let Head { end, last_at, last_offset, last_delayed, epoch, next_partition, .. } = head;
            let first_at = self.head.first_at.or(first_at);
            self.head = Head { end, last_at, last_offset, last_delayed, epoch, next_partition, first_at, ..self.head };
        }
        let published: Vec<_> = events.iter().map(|event| self.append(event)).collect::<Result<_>>()?;
        self.finish_chunk()?;
        let stored_at = published.iter().any(|event| !event.duplicate).then_some(self.now);
        let so_far =
            UnfinishedBatch { head: self.head, first_at: earlier.and_then(|batch| batch.first_at).or(stored_at) };
        if !is_last {
            self.head = Head { oldest_key: self.head.oldest_key, ..without_batch };
            self.written.clear();
            self.written_bytes = 0;
        }
        self.head.has_unfinished_batch = !is_last;
        Ok((published, so_far))
    }

    /// Deletes the parts of a batch that was given up, or cut short by a crash.
    pub fn discard_unfinished_batch(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.head.has_unfinished_batch) {
            return Ok(());
        }
        let (topic, end) = (self.log.id, self.head.end.seq);
        for table in ["chunks", "epochs", "stamp_offsets"] {
            self.db.execute(&format!("DELETE FROM {table} WHERE topic = ? AND first >= ?"), (topic, end))?;
        }
        self.claims.delete_from(end, self.head.last_at)
    }

    /// Chunks record the count in force, so the one being built ends here.
    pub fn set_partitions(&mut self, partitions: u32) -> Result<()> {
        self.finish_chunk()?;
        self.head.partitions = partitions;
        Ok(())
    }

    /// Lets go of the events before `point`; [`Self::sweep`] frees their space.
    pub fn trim_to(&mut self, point: Seq) -> Result<()> {
        if point > self.head.first.seq {
            let mut reader = self.reader()?;
            (self.head.first, self.head.first_at) = (reader.position(point)?, reader.stored_at(point)?);
            self.head.unswept = true;
        }
        Ok(())
    }

    /// Deletes chunks that hold only trimmed events, about `bytes_max` of them at most.
    pub fn sweep(&mut self, bytes_max: usize) -> Result<()> {
        self.finish_chunk()?;
        // The last chunk that starts at or before `first` holds that event, if there is one.
        let mut select = self.db.prepare_cached(
            "SELECT first, length(data) FROM chunks WHERE topic = ?1
             AND first < iif(?3, ?2, (SELECT max(first) FROM chunks WHERE topic = ?1 AND first <= ?2)) ORDER BY first",
        )?;
        let is_empty = self.head.events() == 0;
        let (mut through, mut bytes) = (0, 0);
        self.head.unswept = false;
        for (count, chunk) in
            select.query_map((self.log.id, self.head.first.seq, is_empty), |row| row.try_into())?.enumerate()
        {
            let (first, length): (Seq, usize) = chunk?;
            if count >= SLICE_ROWS || bytes >= bytes_max {
                self.head.unswept = true;
                break;
            }
            (through, bytes) = (first, bytes + length);
        }
        self.db.prepare_cached("DELETE FROM chunks WHERE topic = ? AND first <= ?")?.execute((self.log.id, through))?;
        let unused = "DELETE FROM stamp_offsets WHERE topic = ?1
            AND first < (SELECT max(first) FROM stamp_offsets WHERE topic = ?1 AND first <= ?2)";
        // An unfinished batch's row may yet be discarded, and must not stand in for the one before it.
        let in_use = self.head.first.seq.min(self.head.end.seq - u64::from(self.head.has_unfinished_batch));
        self.db.prepare_cached(unused)?.execute((self.log.id, in_use))?;
        Ok(())
    }

    /// Deletes a slice of the idempotency keys that were claimed at or before `until`.
    pub fn expire_keys(&mut self, until: Timestamp) -> Result<()> {
        self.head.oldest_key = self.claims.expire(until)?;
        Ok(())
    }

    /// The last step before the commit.
    pub fn save(&mut self) -> Result<()> {
        self.finish_chunk()?;
        self.claims.finish_row()?;
        let stored = self.log.head();
        if self.head != stored {
            let sql = "INSERT INTO topics VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET head = ?3";
            self.db.prepare_cached(sql)?.execute((self.log.id, &self.log.name, to_checked(&self.head)?))?;
        }
        Ok(())
    }

    /// The first step after it.
    pub fn publish(self, cache: &Cache) {
        self.written.into_iter().for_each(|chunk| cache.insert(Arc::new(chunk)));
        self.floors.into_iter().for_each(|(from, to)| self.log.floors.lock().shift(from, to));
        self.log.publish(self.head);
        self.log.count_change();
    }

    fn partition_for(&mut self, event: &NewEvent) -> u32 {
        if let Some(key) = &event.key {
            return partition_of(key, self.head.partitions);
        }
        let partition = self.head.next_partition % self.head.partitions.max(1);
        self.head.next_partition = partition + 1;
        partition
    }

    /// Gives the key to the next event, unless an earlier one still has it.
    fn claim_key(&mut self, key: &str) -> Result<Option<Published>> {
        let is_live = |at, seq| at > self.keys_expired_at && seq >= self.head.origin;
        if let Some(seq) = self.claims.claim(key, self.head.end.seq, is_live)? {
            return Ok(Some(Published { id: self.log.reader(self.db, self.head).id_of(seq)?, duplicate: true }));
        }
        self.head.oldest_key.get_or_insert(self.now);
        Ok(None)
    }

    fn begin_chunk(&mut self) -> Result<ChunkBuilder> {
        self.finish_chunk()?;
        let (topic, epoch, head) = (self.log.id, self.log.epoch, &mut self.head);
        if std::mem::replace(&mut head.epoch, epoch) != epoch {
            self.db.prepare_cached("INSERT INTO epochs VALUES (?, ?, ?)")?.execute((topic, head.end.seq, epoch.0))?;
        }
        if std::mem::replace(&mut head.last_offset, self.offset) != self.offset {
            let mut insert = self.db.prepare_cached("INSERT INTO stamp_offsets VALUES (?, ?, ?)")?;
            insert.execute((topic, head.end.seq, self.offset.0))?;
        }
        head.last_at = self.now;
        head.first_at.get_or_insert(self.now);
        let (partitions, start) = (head.partitions, head.end);
        Ok(ChunkBuilder::new(Header {
            topic,
            epoch,
            partitions,
            published_at: self.now - self.offset,
            start,
            end: start,
        }))
    }

    fn finish_chunk(&mut self) -> Result<()> {
        let Some(chunk) = self.builder.take().map(|builder| builder.finish(self.offset)) else { return Ok(()) };
        let Header { topic, start, published_at, .. } = chunk.header;
        let row = (topic, start.seq, start.bytes, published_at.as_micros(), &chunk.data);
        self.db.prepare_cached("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?)")?.execute(row)?;
        if self.log.extent.receiver_count() > 0 {
            self.written_bytes += Cache::cost(&chunk);
            self.written.push_back(chunk);
        }
        while self.written_bytes > Cache::BYTES_MAX / 2
            && let Some(oldest) = self.written.pop_front()
        {
            self.written_bytes -= Cache::cost(&oldest);
        }
        Ok(())
    }
}
