//! Reading a log, and finding positions in it.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use forebay_core::event::{Event, EventId};
use forebay_core::feed::{LogPosition, Reads, Seq};
use forebay_core::time::Timestamp;

use super::chunk::{Chunk, EVENTS_MAX, Stored};
use super::head::{self, Head, Sighting};
use super::id::{hash, shown_seq};
use super::registry::Log;
use crate::postgres::database::{Columns, Param, Sql, each, signed};
use crate::{Error, PAGE_BYTES_MAX, Result};

/// How many scattered events one statement looks for.
const LOOK_UPS_AT_ONCE: usize = 256;
/// One page of a search looks through this many events.
const SEARCH_EVENTS_MAX: u64 = 100_000;

/// Events in their order.
#[derive(Default)]
pub struct LogRead {
    pub events: Vec<Arc<Event>>,
    /// The `seq` after the last.
    pub next: Seq,
    pub bytes: u64,
    /// When the first event was published that was asked for and left out.
    pub next_at: Option<Timestamp>,
}

/// Reads only what is committed, and only from the run in which its head was seen.
pub struct Reader<'a> {
    pub sql: &'a dyn Sql,
    pub log: &'a Log,
    pub head: Head,
    pub run: i64,
}

impl<'a> Reader<'a> {
    pub fn new(sql: &'a dyn Sql, log: &'a Log, Sighting { run, head, .. }: Sighting) -> Self {
        Self { sql, log, head, run }
    }

    /// With the head as it is now, whichever server changed it last.
    pub async fn latest(sql: &'a dyn Sql, log: &'a Log) -> Result<Self> {
        let Some(sighting) = head::read(sql, &[&log.name]).await?.remove(&log.name) else {
            return Ok(Self { sql, log, head: Head::default(), run: 0 });
        };
        log.observe(sighting.run, sighting.head);
        Ok(Self::new(sql, log, sighting))
    }

    pub async fn read(&self, seqs: Range<Seq>, events_max: usize, bytes_max: u64) -> Result<LogRead> {
        let mut read = LogRead { next: seqs.start, ..LogRead::default() };
        // One more, for its time.
        let wanted_end = seqs.end.min(seqs.start.saturating_add(events_max as u64).saturating_add(1));
        while read.next < seqs.end {
            let chunks = match self.log.cached(self.run, read.next) {
                Some(chunk) => vec![chunk],
                None => {
                    let chunks =
                        self.chunks_in(read.next..wanted_end, None, bytes_max.saturating_sub(read.bytes)).await?;
                    self.log.cache(self.run, chunks.iter().cloned());
                    chunks
                }
            };
            let from = read.next;
            for stored in chunks.iter().flat_map(|chunk| chunk.events_from(from)) {
                if stored.position.seq != read.next || read.next == seqs.end {
                    break;
                }
                if read.events.len() >= events_max || read.bytes >= bytes_max {
                    return Ok(LogRead { next_at: Some(stored.published_at), ..read });
                }
                (read.next, read.bytes) = (read.next + 1, read.bytes + stored.record.body.len() as u64);
                read.events.push(Arc::new(stored.decode()?));
            }
            if read.next == from {
                return Err(self.missing(from));
            }
        }
        Ok(read)
    }

    /// As [`Self::read`], of just these events. `seqs` rise.
    pub async fn read_at(&self, seqs: &[Seq], events_max: usize, bytes_max: u64) -> Result<LogRead> {
        let mut read = LogRead::default();
        let take = |stored: Stored<'_>| {
            if read.events.len() >= events_max || read.bytes >= bytes_max {
                read.next_at = Some(stored.published_at);
                return Ok(false);
            }
            (read.next, read.bytes) = (stored.position.seq + 1, read.bytes + stored.record.body.len() as u64);
            read.events.push(Arc::new(stored.decode()?));
            Ok(true)
        };
        self.visit_while(seqs, take).await?;
        Ok(read)
    }

    /// Calls `visit` for each of these events. `seqs` rise.
    pub async fn visit(&self, seqs: &[Seq], mut visit: impl FnMut(Stored<'_>) -> Result<()> + Send) -> Result<()> {
        self.visit_while(seqs, |stored| visit(stored).map(|()| true)).await
    }

    async fn visit_while(
        &self,
        mut seqs: &[Seq],
        mut visit: impl FnMut(Stored<'_>) -> Result<bool> + Send,
    ) -> Result<()> {
        while let Some(&first) = seqs.first() {
            let chunks = match self.log.cached(self.run, first) {
                Some(chunk) => vec![chunk],
                None => self.chunks_at(&seqs[..seqs.len().min(LOOK_UPS_AT_ONCE)]).await?,
            };
            for stored in chunks.iter().flat_map(|chunk| chunk.events_from(first)) {
                if let Some(rest) = seqs.strip_prefix(&[stored.position.seq]) {
                    seqs = rest;
                    if !visit(stored)? || seqs.is_empty() {
                        return Ok(());
                    }
                }
            }
            if seqs.first() == Some(&first) {
                return Err(self.missing(first));
            }
        }
        Ok(())
    }

    async fn at<T: Send>(&self, seq: Seq, take: fn(Stored<'_>) -> T) -> Result<T> {
        let mut taken = None;
        let keep = |stored: Stored<'_>| {
            taken = Some(take(stored));
            Ok(())
        };
        self.visit(&[seq], keep).await?;
        taken.ok_or_else(|| self.missing(seq))
    }

    /// The position before an event, and when that was published; `None` at the end.
    pub async fn position(&self, seq: Seq) -> Result<(LogPosition, Option<Timestamp>)> {
        if seq >= self.head.end.seq {
            return Ok((self.head.end, None));
        }
        self.at(seq, |stored| (stored.position, Some(stored.published_at))).await
    }

    pub fn holds(&self, seq: Seq) -> bool {
        (self.head.first.seq..self.head.end.seq).contains(&seq)
    }

    pub async fn id_of(&self, seq: Seq) -> Result<EventId> {
        self.at(seq, |stored| stored.id.into()).await
    }

    /// The event with exactly this id, if the log still holds it.
    pub async fn look_up(&self, id: &str) -> Result<Option<(Seq, Event)>> {
        let Some(seq) = self.seqs_of(&[id]).await?.pop().flatten().filter(|seq| self.holds(*seq)) else {
            return Ok(None);
        };
        Ok(Some((seq, self.at(seq, |stored| stored.decode()).await??)).filter(|(_, event)| event.id == id))
    }

    /// The `seq` of each id. One that shows it is taken at its word.
    pub async fn seqs_of(&self, ids: &[&str]) -> Result<Vec<Option<Seq>>> {
        let given: HashSet<&str> = ids.iter().copied().filter(|id| shown_seq(id).is_none()).collect();
        let mut found = HashMap::<&str, Seq>::new();
        for part in ids.chunks(LOOK_UPS_AT_ONCE) {
            let hashes = Vec::from_iter(
                part.iter().filter(|id| given.contains(*id) && !found.contains_key(*id)).map(|id| hash(id)),
            );
            let select = "SELECT * FROM {schema}.chunks_with_ids($3) WHERE topic = $1 AND end_seq > $4";
            let mut from = self.head.first.seq;
            while !hashes.is_empty() {
                let chunks = self.fetch(select, Reads::BYTES_MAX, &[&hashes, &signed(from)]).await?;
                for stored in chunks.iter().flat_map(|chunk| chunk.events()) {
                    found.extend(given.get(stored.id).map(|id| (*id, stored.position.seq)));
                }
                let Some(end) = cut_short_at(&chunks, Reads::BYTES_MAX) else { break };
                from = end;
            }
        }
        Ok(each(ids, |id| shown_seq(id).or_else(|| found.get(id).copied())))
    }

    /// The first event published at or after `time`, or the end.
    pub async fn first_at_or_after(&self, time: Timestamp) -> Result<Seq> {
        if self.head.first_at.is_none_or(|first_at| time <= first_at) {
            return Ok(self.head.first.seq);
        }
        let select = "SELECT * FROM {schema}.chunk_at_time($1, $3)";
        let chunks = self.fetch(select, 1, &[&time.as_micros()]).await?;
        let found = chunks.iter().flat_map(|chunk| chunk.events()).find(|stored| stored.published_at >= time);
        Ok(self.within_log(found.map(|stored| stored.position.seq).or(chunks.first().map(|chunk| chunk.start.seq))))
    }

    /// The first event from which the bodies up to the end total at most `bytes`.
    pub async fn first_within(&self, bytes: u64) -> Result<Seq> {
        if self.head.bytes() <= bytes {
            return Ok(self.head.first.seq);
        }
        let least = self.head.end.bytes - bytes;
        let select = "SELECT * FROM {schema}.chunk_at_bytes($1, $3)";
        let chunks = self.fetch(select, 1, &[&signed(least)]).await?;
        let found = chunks.iter().flat_map(|chunk| chunk.events()).find(|stored| stored.position.bytes >= least);
        Ok(self.within_log(found.map(|stored| stored.position.seq).or(chunks.first().map(|chunk| chunk.end.seq))))
    }

    fn within_log(&self, seq: Option<Seq>) -> Seq {
        seq.unwrap_or(Seq::MAX).min(self.head.end.seq).max(self.head.first.seq)
    }

    /// A page of the events with this key from `from` on, and the `seq` from which to go on.
    pub async fn search(&self, key: &str, mut from: Seq, limit: usize) -> Result<(Vec<Arc<Event>>, Seq)> {
        let (end, mut found, mut bytes) = (self.head.end.seq.min(from + SEARCH_EVENTS_MAX), Vec::new(), 0);
        while from < end {
            let chunks = self.chunks_in(from..end, Some(hash(key)), Reads::BYTES_MAX).await?;
            let events =
                chunks.iter().flat_map(|chunk| chunk.events_from(from)).take_while(|stored| stored.position.seq < end);
            for stored in events.filter(|stored| stored.record.key() == Some(key.as_bytes())) {
                bytes += stored.record.body.len() as u64;
                found.push(Arc::new(stored.decode()?));
                if found.len() >= limit || bytes >= PAGE_BYTES_MAX {
                    return Ok((found, stored.position.seq + 1));
                }
            }
            from = cut_short_at(&chunks, Reads::BYTES_MAX).unwrap_or(end);
        }
        Ok((found, end))
    }

    async fn chunks_in(&self, seqs: Range<Seq>, key_hash: Option<i32>, bytes_max: u64) -> Result<Vec<Arc<Chunk>>> {
        let select =
            "SELECT * FROM {schema}.chunks WHERE topic = $1 AND end_seq > $3 AND end_seq < $4 AND first_seq < $5
            AND ($6 IS NULL OR $6 = ANY(key_hashes))";
        let [start, bound, end] = [seqs.start, seqs.end.saturating_add(EVENTS_MAX), seqs.end].map(signed);
        self.fetch(select, bytes_max, &[&start, &bound, &end, &key_hash]).await
    }

    /// `seqs` rise, and there is at least one.
    async fn chunks_at(&self, seqs: &[Seq]) -> Result<Vec<Arc<Chunk>>> {
        let span = seqs[0]..seqs[seqs.len() - 1] + 1;
        if span.end - span.start <= 2 * seqs.len() as u64 {
            return self.chunks_in(span, None, Reads::BYTES_MAX).await;
        }
        let select = "SELECT DISTINCT ON (end_seq) found.* FROM unnest($3) wanted(seq), LATERAL
            (SELECT * FROM {schema}.chunks WHERE topic = $1 AND end_seq > wanted.seq AND end_seq <= wanted.seq + $4
                ORDER BY end_seq LIMIT 1) found";
        self.fetch(select, Reads::BYTES_MAX, &[&each(seqs, |seq| signed(*seq)), &signed(EVENTS_MAX)]).await
    }

    /// The chunks that `select` gives, in order, until they reach `bytes_max`. `$1` is the topic, and `params` start at `$3`.
    async fn fetch(&self, select: &str, bytes_max: u64, params: &[&dyn Param]) -> Result<Vec<Arc<Chunk>>> {
        let sql = format!(
            "SELECT {{run}}, first_seq, first_bytes, end_seq, end_bytes, data FROM
                (SELECT *, sum(octet_length(data)) OVER (ORDER BY end_seq) - octet_length(data) AS before FROM ({select}) chosen) sized
            WHERE before < $2 ORDER BY end_seq"
        );
        let bytes_max = signed(bytes_max.max(1));
        let rows = self.sql.query(&sql, &[&[&self.log.name as &dyn Param, &bytes_max], params].concat()).await?;
        let decode = |row: tokio_postgres::Row| {
            if row.column::<i64>(0)? != self.run {
                return Err(Error::Unavailable("PostgreSQL has restarted or failed over".into()));
            }
            let position = |at| Ok::<_, Error>(LogPosition { seq: row.count(at)?, bytes: row.count(at + 1)? });
            Chunk::checked(position(1)?, position(3)?, row.column(5)?).map(Arc::new)
        };
        rows.into_iter().map(decode).collect()
    }

    fn missing(&self, seq: Seq) -> Error {
        Error::Unavailable(format!("the topic {} no longer holds event {seq}", self.log.name))
    }
}

/// Where to go on from, if the limit may have kept chunks out.
fn cut_short_at(chunks: &[Arc<Chunk>], bytes_max: u64) -> Option<Seq> {
    let bytes: usize = chunks.iter().map(|chunk| chunk.data.len()).sum();
    chunks.last().filter(|_| bytes as u64 >= bytes_max).map(|last| last.end.seq)
}
