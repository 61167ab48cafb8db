//! The bodies parsed most recently, so that every subscription of a topic need not parse each for itself.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xxhash_rust::xxh3::xxh3_64;

use super::Document;

const BYTES_MAX: usize = 24 * 1024 * 1024;
/// A smaller body is parsed about as fast as it is found and kept.
const BODY_BYTES_MIN: usize = 512;

/// A parsed body, or why it is not JSON.
pub type ParsedBody = Arc<Result<Document, String>>;

/// Bodies are known by their content, since each subscription reads a copy of its own.
#[derive(Default)]
pub struct RecentBodies(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_hash: HashMap<u64, ParsedBody>,
    /// With their sizes.
    oldest_first: VecDeque<(u64, usize)>,
    bytes: usize,
}

impl RecentBodies {
    pub fn parse(&self, body: &[u8]) -> ParsedBody {
        if body.len() < BODY_BYTES_MIN {
            return Document::parse(body).into();
        }
        let hash = xxh3_64(body);
        let known = self.lock().by_hash.get(&hash).cloned();
        if let Some(known) = known.filter(|known| known.as_ref().as_ref().is_ok_and(|document| document.is_of(body))) {
            return known;
        }
        let parsed = ParsedBody::new(Document::parse(body));
        if let Ok(document) = &*parsed {
            self.lock().keep(hash, document.size(), parsed.clone());
        }
        parsed
    }

    pub fn clear(&self) {
        *self.lock() = Kept::default();
    }

    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Kept {
    /// The newest stays even if it alone is over the bound: it is in memory already, and the dearest to parse again.
    fn keep(&mut self, hash: u64, size: usize, parsed: ParsedBody) {
        while self.bytes + size > BYTES_MAX
            && let Some((oldest, size)) = self.oldest_first.pop_front()
        {
            self.by_hash.remove(&oldest);
            self.bytes -= size;
        }
        self.by_hash.insert(hash, parsed);
        self.oldest_first.push_back((hash, size));
        self.bytes += size;
    }
}
