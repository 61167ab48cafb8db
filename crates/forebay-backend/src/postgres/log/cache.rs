//! The chunks most recently written or read, of all topics, so that feeds which keep up need not ask the database.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use forebay_core::feed::Seq;
use parking_lot::Mutex;

use super::chunk::Chunk;

const BYTES_MAX: usize = 8 * 1024 * 1024;

/// A log's number in this process, and the database's run. Within one run a committed chunk never changes.
pub type LogKey = (usize, i64);

#[derive(Default)]
pub struct Cache(Mutex<Chunks>);

#[derive(Default)]
struct Chunks {
    chunks: BTreeMap<(LogKey, Seq), Arc<Chunk>>,
    oldest_first: VecDeque<(LogKey, Seq)>,
    bytes: usize,
}

/// With its share of the bookkeeping.
fn cost(chunk: &Chunk) -> usize {
    chunk.data.capacity() + 192
}

impl Cache {
    pub fn get(&self, log: LogKey, seq: Seq) -> Option<Arc<Chunk>> {
        let cached = self.0.lock();
        let (_, chunk) = cached.chunks.range((log, 0)..=(log, seq)).next_back()?;
        chunk.holds(seq).then(|| chunk.clone())
    }

    pub fn insert(&self, log: LogKey, chunk: Arc<Chunk>) {
        let (key, mut cached) = ((log, chunk.start.seq), self.0.lock());
        if cost(&chunk) > BYTES_MAX / 4 || cached.chunks.contains_key(&key) {
            return;
        }
        cached.bytes += cost(&chunk);
        cached.chunks.insert(key, chunk);
        cached.oldest_first.push_back(key);
        while cached.bytes > BYTES_MAX
            && let Some(oldest) = cached.oldest_first.pop_front()
        {
            cached.bytes -= cached.chunks.remove(&oldest).map_or(0, |chunk| cost(&chunk));
        }
    }
}
