//! Which rows may hold a key. The latest keys are in memory, and the others in segments, most of which have a filter
//! in memory. So a new key, the usual case, is seldom looked for on disk.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rusqlite::Connection;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::filter::Filter;
use super::segment::{self, Entry, Segment};
use super::{RowId, claims};
use crate::Result;

/// Enough for 8 million keys. The largest segments go without, and cost each new key a read.
const FILTER_BYTES_MAX: u64 = 16 * 1024 * 1024;
/// On opening a store whose keys have no index yet, a segment is written for each so many.
const OPENING_ENTRIES_MAX: usize = 400_000;

/// Wide enough to stand for its key. Segments keep the first half.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyHash(u64, u64);

impl KeyHash {
    pub fn of(topic: i64, key: &str) -> Self {
        let hash = xxh3_128_with_seed(key.as_bytes(), topic.cast_unsigned());
        Self(hash as u64, (hash >> 64) as u64)
    }
}

/// The keys that are in no segment yet, each with its latest row.
#[derive(Default)]
pub struct RecentKeys {
    rows: HashMap<KeyHash, RowId, foldhash::fast::FixedState>,
    pub last_row: RowId,
}

impl RecentKeys {
    pub fn count(&self) -> u64 {
        self.rows.len() as u64
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.rows.iter().map(|(hash, row)| (hash.0, *row))
    }
}

pub struct Index(Mutex<State>);

struct State {
    recent: RecentKeys,
    /// Earlier ones, while their segment is being written.
    set_aside: Option<Arc<RecentKeys>>,
    segments: Vec<(Segment, Option<Filter>)>,
}

impl Index {
    pub fn load(db: &Connection) -> Result<Self> {
        let mut segments = Segment::load_all(db)?;
        let last_row = segments.iter().map(|segment| segment.last_row).max().unwrap_or(0);
        let mut recent = RecentKeys { last_row, ..RecentKeys::default() };
        while read_recent(db, &mut recent)? {
            let id = segment::ids_with_blocks(db)?.last().map_or(1, |last| last + 1);
            let (mut segment, transaction) =
                (Segment::sized_for(id, recent.count(), recent.last_row), db.unchecked_transaction()?);
            segment.pack(0..segment.blocks, recent.entries()).save(db)?;
            segment.save(db)?;
            transaction.commit()?;
            segments.push(segment);
            recent.rows.clear();
        }
        let segments = segments.into_iter().map(|segment| (segment, None)).collect();
        Ok(Self(Mutex::new(State { recent, set_aside: None, segments })))
    }

    /// The latest first.
    pub(super) fn rows_with(&self, db: &Connection, hash: KeyHash) -> Result<Vec<RowId>> {
        let state = self.0.lock();
        if let Some(row) = state.recent.rows.get(&hash).or_else(|| state.set_aside.as_ref()?.rows.get(&hash)) {
            return Ok(vec![*row]);
        }
        let mut rows = Vec::new();
        for (segment, filter) in &state.segments {
            if filter.as_ref().is_none_or(|filter| filter.may_have(hash.0)) {
                segment.read(db, hash.0..=hash.0, |(_, row)| rows.push(row))?;
            }
        }
        rows.sort_unstable_by(|one, other| other.cmp(one));
        Ok(rows)
    }

    pub(super) fn next_row(&self) -> RowId {
        let recent = &mut self.0.lock().recent;
        recent.last_row += 1;
        recent.last_row
    }

    pub(super) fn insert(&self, hash: KeyHash, row: RowId) {
        self.0.lock().recent.rows.insert(hash, row);
    }

    /// The keys to write a segment of, once there are `least`. `between_commits` is to give a lock that keeps the writer
    /// from adding to a row that the segment has only a part of.
    pub fn set_aside<Lock>(&self, least: u64, between_commits: impl FnOnce() -> Lock) -> Option<Arc<RecentKeys>> {
        let mut state = self.0.lock();
        if state.set_aside.is_none() && state.recent.count() >= least {
            let _lock = MutexGuard::unlocked(&mut state, between_commits);
            let rows = HashMap::with_capacity_and_hasher(least as usize, Default::default());
            let next = RecentKeys { rows, last_row: state.recent.last_row };
            state.set_aside = Some(Arc::new(std::mem::replace(&mut state.recent, next)));
        }
        state.set_aside.clone()
    }

    /// The keys that were set aside are now in this segment.
    pub fn add_segment(&self, db: &Connection, segment: Segment) {
        self.replace_segments(db, &[], Some(segment));
        self.0.lock().set_aside = None;
    }

    pub fn replace_segments(&self, db: &Connection, old: &[Segment], new: Option<Segment>) {
        // If the filter cannot be read, the next review says why.
        let filter_of = |segment: Segment| {
            (Filter::bytes_for(segment.entries) <= FILTER_BYTES_MAX).then(|| segment.read_filter(db).ok()).flatten()
        };
        let new = new.map(|segment| (segment, filter_of(segment)));
        let segments = &mut self.0.lock().segments;
        segments.retain(|(segment, _)| !old.contains(segment));
        segments.extend(new);
    }

    /// The smallest first.
    pub fn segments(&self) -> Vec<Segment> {
        let segments = &mut self.0.lock().segments;
        segments.sort_by_key(|(segment, _)| segment.entries);
        segments.iter().map(|(segment, _)| *segment).collect()
    }

    /// Gives the smallest segments a filter, one with each call. Says whether it did.
    pub fn review_filters(&self, db: &Connection) -> Result<bool> {
        let (mut state, mut bytes, mut lacking) = (self.0.lock(), 0, None);
        state.segments.sort_by_key(|(segment, _)| segment.entries);
        for (segment, filter) in &mut state.segments {
            bytes += Filter::bytes_for(segment.entries);
            if bytes > FILTER_BYTES_MAX {
                *filter = None;
            } else if filter.is_none() {
                lacking.get_or_insert(*segment);
            }
        }
        drop(state);
        let Some(lacking) = lacking else { return Ok(false) };
        let read = lacking.read_filter(db)?;
        if let Some((_, filter)) = self.0.lock().segments.iter_mut().find(|(segment, _)| *segment == lacking) {
            *filter = Some(read);
        }
        Ok(true)
    }
}

/// Adds the keys of the rows after its last. Says whether it stopped for having too many.
fn read_recent(db: &Connection, recent: &mut RecentKeys) -> Result<bool> {
    let mut select = db.prepare("SELECT id, topic, keys FROM idempotency_claims WHERE id > ? ORDER BY id")?;
    let mut rows = select.query([recent.last_row])?;
    while let Some(row) = rows.next()? {
        let (id, topic) = (row.get("id")?, row.get("topic")?);
        // One damaged row must not keep every event out of reach.
        let keys = claims::parse(row).inspect_err(|error| tracing::error!("some idempotency keys are lost: {error}"));
        recent.rows.extend(keys.iter().flatten().map(|(key, _)| (KeyHash::of(topic, key), id)));
        recent.last_row = id;
        if recent.rows.len() >= OPENING_ENTRIES_MAX {
            return Ok(true);
        }
    }
    Ok(false)
}
