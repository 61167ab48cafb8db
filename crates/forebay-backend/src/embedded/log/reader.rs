//! Reading a log, and finding positions in it.

use std::ops::Range;
use std::sync::Arc;

use forebay_core::clock::ClockOffset;
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{LogPosition, Seq};
use forebay_core::time::Timestamp;
use rusqlite::{Connection, OptionalExtension};

use super::chunk::Chunk;
use super::id::{IdEpoch, seq_of};
use super::{Cache, Head, Log};
use crate::error::damaged;
use crate::{Error, Result};

/// A read of events in their order, which can be filled from the cache as far as that goes and then from the file.
pub struct LogRead {
    pub events: Vec<Arc<Event>>,
    /// For each event, how far store time was ahead of its stamps.
    pub offsets: Vec<ClockOffset>,
    /// The `seq` of the next event to read, or the end.
    pub next: Seq,
    pub bytes: u64,
    /// When the event at `next` was published, in store time, if that is before `end`.
    pub next_at: Option<Timestamp>,
    end: Seq,
    /// The events after `next`, unless it reads them all.
    chosen: Option<std::vec::IntoIter<Seq>>,
    events_max: usize,
    bytes_max: u64,
}

impl LogRead {
    pub fn new(seqs: Range<Seq>, events_max: usize, bytes_max: u64) -> Self {
        Self {
            events: Vec::new(),
            offsets: Vec::new(),
            next: seqs.start,
            bytes: 0,
            next_at: None,
            end: seqs.end,
            chosen: None,
            events_max,
            bytes_max,
        }
    }

    /// A read of just these events. `seqs` rise.
    pub fn of(seqs: Vec<Seq>, events_max: usize, bytes_max: u64) -> Self {
        let (end, mut seqs) = (seqs.last().map_or(0, |last| last + 1), seqs.into_iter());
        let read = Self::new(seqs.next().unwrap_or(end)..end, events_max, bytes_max);
        Self { chosen: Some(seqs), ..read }
    }

    pub fn is_complete(&self) -> bool {
        self.next >= self.end || self.next_at.is_some()
    }

    pub fn fill_from_cache(&mut self, log: &Log, cache: &Cache) -> Result<()> {
        while !self.is_complete()
            && let Some(chunk) = cache.get(log.id, self.next)
        {
            self.take_from(&chunk)?;
        }
        Ok(())
    }

    pub fn fill(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        while !self.is_complete() {
            self.take_from(&*reader.chunk(self.next)?)?;
        }
        Ok(())
    }

    fn take_from(&mut self, chunk: &Chunk) -> Result<()> {
        let mut event_at = chunk.events();
        while self.next < self.end.min(chunk.header.end.seq) {
            if self.events.len() >= self.events_max || self.bytes >= self.bytes_max {
                self.next_at = Some(chunk.stored_at());
                break;
            }
            let event = event_at(self.next)?;
            self.next = self.chosen.as_mut().map_or(Some(self.next + 1), Iterator::next).unwrap_or(self.end);
            self.bytes += event.size();
            self.events.push(Arc::new(event));
            self.offsets.push(chunk.offset);
        }
        Ok(())
    }
}

pub struct Reader<'a> {
    pub head: Head,
    pub db: &'a Connection,
    log: &'a Log,
    /// `None` in a transaction that writes, whose chunks may never be committed.
    cache: Option<&'a Cache>,
    last: Option<Arc<Chunk>>,
    /// False while checking a store, which may be of a format without `stamp_offsets`.
    reads_offsets: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(log: &'a Log, db: &'a Connection, head: Head, cache: Option<&'a Cache>) -> Self {
        Self { head, db, log, cache, last: None, reads_offsets: true }
    }

    /// For a pass over many chunks, which would push out those that subscriptions are about to read.
    pub fn bypassing_cache(self) -> Self {
        Self { cache: None, ..self }
    }

    pub fn event(&mut self, seq: Seq) -> Result<Event> {
        self.chunk(seq)?.events()(seq)
    }

    /// The event with exactly this id, if the log still holds it.
    pub fn look_up(&mut self, id: &str) -> Result<Option<(Seq, Event)>> {
        let Some(seq) = seq_of(id).filter(|seq| (self.head.first.seq..self.head.end.seq).contains(seq)) else {
            return Ok(None);
        };
        Ok(Some((seq, self.event(seq)?)).filter(|(_, event)| event.id == id))
    }

    /// Also of an event that has been trimmed.
    pub fn id_of(&self, seq: Seq) -> Result<EventId> {
        let sql = "SELECT epoch FROM epochs WHERE topic = ? AND first <= ? ORDER BY first DESC LIMIT 1";
        Ok(IdEpoch(self.db.prepare_cached(sql)?.query_row((self.log.id, seq), |row| row.get(0))?).ids().of(seq))
    }

    /// How far store time was ahead of this event's stamps.
    pub fn offset_of(&self, seq: Seq) -> Result<ClockOffset> {
        let sql = "SELECT micros FROM stamp_offsets WHERE topic = ? AND first <= ? ORDER BY first DESC LIMIT 1";
        let micros = self.db.prepare_cached(sql)?.query_row((self.log.id, seq), |row| row.get(0)).optional()?;
        Ok(ClockOffset(micros.unwrap_or(0)))
    }

    /// When an event was published, in store time; `None` at the end.
    pub fn stored_at(&mut self, seq: Seq) -> Result<Option<Timestamp>> {
        (seq < self.head.end.seq).then(|| Ok(self.chunk(seq)?.stored_at())).transpose()
    }

    pub fn position(&mut self, seq: Seq) -> Result<LogPosition> {
        if seq >= self.head.end.seq {
            return Ok(self.head.end);
        }
        self.chunk(seq)?.positions().find(|position| position.seq == seq).ok_or_else(|| self.missing(seq))
    }

    /// The first event whose stamp is at or after `time`, or the end.
    pub fn first_at_or_after(&self, time: Timestamp) -> Result<Seq> {
        self.first_by_time(|stamp, _| stamp >= time)
    }

    /// The first event published at or after the store time `time`, or the end.
    pub fn first_stored_from(&self, time: Timestamp) -> Result<Seq> {
        self.first_by_time(|stamp, offset| stamp + offset >= time)
    }

    /// Stamps rise only between two steps of the clock, so each such range is searched by itself.
    fn first_by_time(&self, is_past: impl Fn(Timestamp, ClockOffset) -> bool) -> Result<Seq> {
        let mut next_step =
            self.db.prepare_cached("SELECT min(first) FROM stamp_offsets WHERE topic = ? AND first > ?")?;
        let mut start = self.head.first.seq;
        while start < self.head.end.seq {
            let end: Option<Seq> = next_step.query_row((self.log.id, start), |row| row.get(0))?;
            let (end, offset) = (end.unwrap_or(Seq::MAX).min(self.head.end.seq), self.offset_of(start)?);
            let found = self.first_chunk_where(start..end, |_, stamp| is_past(stamp, offset))?;
            if found < end {
                return Ok(found);
            }
            start = end;
        }
        Ok(self.head.end.seq)
    }

    /// The first event from which the bodies up to the end total at most `bytes`.
    pub fn first_within(&mut self, bytes: u64) -> Result<Seq> {
        let least = self.head.end.bytes.saturating_sub(bytes);
        let boundary =
            self.first_chunk_where(self.head.first.seq..self.head.end.seq, |bytes_before, _| bytes_before >= least)?;
        if boundary == self.head.first.seq {
            return Ok(boundary);
        }
        let within = self.chunk(boundary - 1)?.positions().find(|position| position.bytes >= least);
        Ok(within.map_or(boundary, |position| position.seq.max(self.head.first.seq)))
    }

    /// Fails unless the chunks reach exactly as far as the head says.
    pub fn check_ends(mut self) -> Result<()> {
        self.reads_offsets = false;
        let Head { first, end, .. } = self.head;
        let mut last = self.db.prepare_cached("SELECT max(first) FROM chunks WHERE topic = ?")?;
        let last: Option<Seq> = last.query_row([self.log.id], |row| row.get(0))?;
        let agrees = first == end || (self.position(first.seq)? == first && self.chunk(end.seq - 1)?.header.end == end);
        if !agrees || (last >= Some(end.seq) && !self.head.has_unfinished_batch) {
            return Err(damaged(format!("the events of the topic {} do not match its count", self.log.name)));
        }
        Ok(())
    }

    /// Bisects with the chunks' columns. Bytes and stamps rise within `among`, so they need no index of their own.
    fn first_chunk_where(&self, among: Range<Seq>, is_past: impl Fn(u64, Timestamp) -> bool) -> Result<Seq> {
        let mut select = self.db.prepare_cached(
            "SELECT first, bytes_before, published_at FROM chunks WHERE topic = ? AND first <= ?
             ORDER BY first DESC LIMIT 1",
        )?;
        let (mut low, mut high) = (among.start, among.end);
        while low < high {
            let middle = low.midpoint(high);
            let found = select.query_row((self.log.id, middle), |row| row.try_into()).optional()?;
            let (first, bytes_before, micros): (Seq, u64, i64) = found.ok_or_else(|| self.missing(middle))?;
            if is_past(bytes_before, Timestamp::from_micros(micros)) {
                high = first.max(low);
            } else {
                low = middle + 1;
            }
        }
        Ok(low)
    }

    pub(super) fn chunk(&mut self, seq: Seq) -> Result<Arc<Chunk>> {
        let known = self.last.take().filter(|chunk| chunk.holds(seq)).or_else(|| self.cache?.get(self.log.id, seq));
        let chunk = known.map_or_else(|| self.load(seq), Ok)?;
        Ok(Arc::clone(self.last.insert(chunk)))
    }

    fn load(&self, seq: Seq) -> Result<Arc<Chunk>> {
        let sql = "SELECT data FROM chunks WHERE topic = ? AND first <= ? ORDER BY first DESC LIMIT 1";
        let data = self.db.prepare_cached(sql)?.query_row((self.log.id, seq), |row| row.get(0)).optional()?;
        let offset = if self.reads_offsets { self.offset_of(seq)? } else { ClockOffset::ZERO };
        let chunk = Chunk::parse(data.ok_or_else(|| self.missing(seq))?, offset)
            .ok_or_else(|| damaged(format!("event {seq} of the topic {} fails its checksum", self.log.name)))?;
        if chunk.header.topic != self.log.id || !chunk.holds(seq) {
            return Err(self.missing(seq));
        }
        let chunk = Arc::new(chunk);
        if let Some(cache) = self.cache {
            cache.insert(Arc::clone(&chunk));
        }
        Ok(chunk)
    }

    fn missing(&self, seq: Seq) -> Error {
        if seq < self.head.first.seq {
            return Error::NotFound(format!("the topic {} no longer holds event {seq}", self.log.name));
        }
        damaged(format!("event {seq} of the topic {} is missing", self.log.name))
    }
}
