//! The janitor's work on the index of idempotency keys: it writes the keys in memory as a segment, merges segments of
//! about one size, and deletes those whose keys have all expired. A merge that is cut short starts again.

use std::collections::BTreeMap;

use rangemap::RangeInclusiveSet;
use rusqlite::Connection;

use super::idempotency::segment::{self, Blocks, Segment};
use super::idempotency::{RowId, claims};
use super::shared::Shared;
use super::writer::{JobCost, Writer};
use crate::{Error, Result};

/// So many keys in memory make a segment.
const SEGMENT_ENTRIES_MIN: u64 = 32 * 1024;
/// So many segments of one tier make one of the next.
const MERGED_AT_ONCE: usize = 4;
/// Half a megabyte, for one job of the writer.
const SLICE_BLOCKS: u64 = 150;

pub struct SegmentWriter {
    last_id: i64,
    /// By the tier of their inputs. A long one goes on beside those of smaller segments.
    merges: BTreeMap<u32, Merge>,
    /// Segments that do not count, and may still have blocks.
    unused: Vec<i64>,
    /// A segment cannot be read, and trying again would only repeat the work up to its damage.
    is_damaged: bool,
}

struct Merge {
    inputs: Vec<Segment>,
    output: Segment,
    next_block: u64,
    /// The entries of other rows are left out.
    live_rows: RangeInclusiveSet<RowId>,
}

fn tier_of(segment: &Segment) -> u32 {
    (segment.entries / SEGMENT_ENTRIES_MIN).max(1).ilog(MERGED_AT_ONCE as u64)
}

/// What a power cut undoes of this is made again from the claims.
fn write<T: Send + 'static>(
    writer: &Writer,
    bytes: usize,
    work: impl Fn(&Connection) -> Result<T> + Send + 'static,
) -> Result<T> {
    writer.submit(JobCost { sync: false, bytes }, move |transaction| work(transaction.db)).wait()
}

fn write_blocks(writer: &Writer, blocks: Blocks) -> Result<()> {
    write(writer, blocks.bytes(), move |db| blocks.save(db))
}

impl SegmentWriter {
    pub fn new(db: &Connection) -> Result<Self> {
        let (mut unused, segments) = (segment::ids_with_blocks(db)?, Segment::load_all(db)?);
        let last_id = unused.last().copied().unwrap_or(0);
        unused.retain(|id| segments.iter().all(|segment| segment.id != *id));
        Ok(Self { last_id, merges: BTreeMap::new(), unused, is_damaged: false })
    }

    /// Takes a step of each kind, and says whether there is more to do at once.
    pub fn work(&mut self, db: &Connection, shared: &Shared, writer: &Writer) -> Result<bool> {
        let is_full = shared.disk_space.is_full();
        if is_full || self.is_damaged {
            self.unused.extend(std::mem::take(&mut self.merges).into_values().map(|merge| merge.output.id));
        }
        if let Some(&id) = self.unused.last()
            && !write(writer, 0, move |db| segment::delete_blocks(db, id, SLICE_BLOCKS))?
        {
            self.unused.pop();
        }
        self.delete_expired(db, shared, writer)?;
        if !is_full {
            self.write_recent(db, shared, writer)?;
        }
        if is_full || self.is_damaged {
            return Ok(!self.unused.is_empty());
        }
        let merged = self.start_merges(db, shared).and_then(|()| self.advance_merges(db, shared, writer));
        let has_read_filter = merged.and_then(|()| shared.idempotency.review_filters(db));
        self.is_damaged = matches!(has_read_filter, Err(Error::Store(_)));
        Ok(has_read_filter? || !self.merges.is_empty() || !self.unused.is_empty())
    }

    fn new_segment(&mut self, entries: u64, last_row: RowId) -> Segment {
        self.last_id += 1;
        Segment::sized_for(self.last_id, entries, last_row)
    }

    fn write_recent(&mut self, db: &Connection, shared: &Shared, writer: &Writer) -> Result<()> {
        let keys = shared.idempotency.set_aside(SEGMENT_ENTRIES_MIN, || shared.write_lock.lock());
        let Some(keys) = keys else { return Ok(()) };
        let mut segment = self.new_segment(keys.count(), keys.last_row);
        let blocks = segment.pack(0..segment.blocks, keys.entries());
        write(writer, blocks.bytes(), move |db| blocks.save(db).and_then(|()| segment.save(db)))?;
        shared.idempotency.add_segment(db, segment);
        Ok(())
    }

    fn delete_expired(&mut self, db: &Connection, shared: &Shared, writer: &Writer) -> Result<()> {
        let mut expired = shared.idempotency.segments();
        if !expired.is_empty() {
            let first_row = claims::first_row(db)?.unwrap_or(RowId::MAX);
            let is_merging = |segment: &Segment| self.merges.values().any(|merge| merge.inputs.contains(segment));
            expired.retain(|segment| segment.last_row < first_row && !is_merging(segment));
        }
        if expired.is_empty() { Ok(()) } else { self.replace(db, expired, None, shared, writer) }
    }

    fn start_merges(&mut self, db: &Connection, shared: &Shared) -> Result<()> {
        for segments in shared.idempotency.segments().chunk_by(|one, next| tier_of(one) == tier_of(next)) {
            let tier = tier_of(&segments[0]);
            let Some(inputs) = segments.get(..MERGED_AT_ONCE).filter(|_| !self.merges.contains_key(&tier)) else {
                continue;
            };
            let entries = inputs.iter().map(|input| input.entries).sum();
            if entries * segment::ENTRY_BYTES as u64 <= shared.disk_space.bytes_available(0) {
                let output = self.new_segment(entries, inputs.iter().map(|input| input.last_row).max().unwrap_or(0));
                let live_rows = claims::row_ranges(db)?;
                self.merges.insert(tier, Merge { inputs: inputs.to_vec(), output, next_block: 0, live_rows });
            }
        }
        Ok(())
    }

    fn advance_merges(&mut self, db: &Connection, shared: &Shared, writer: &Writer) -> Result<()> {
        for tier in Vec::from_iter(self.merges.keys().copied()) {
            let Some(mut merge) = self.merges.remove(&tier) else { continue };
            let id = merge.output.id;
            let advanced = merge.pack_slice(db).and_then(|blocks| write_blocks(writer, blocks));
            let advanced = advanced.and_then(|()| {
                if merge.next_block < merge.output.blocks {
                    self.merges.insert(tier, merge);
                    return Ok(());
                }
                self.replace(db, merge.inputs, Some(merge.output), shared, writer)
            });
            advanced.inspect_err(|_| self.unused.push(id))?;
        }
        Ok(())
    }

    fn replace(
        &mut self,
        db: &Connection,
        old: Vec<Segment>,
        new: Option<Segment>,
        shared: &Shared,
        writer: &Writer,
    ) -> Result<()> {
        let to_delete = old.clone();
        write(writer, 0, move |db| {
            to_delete.iter().try_for_each(|segment| segment.delete(db))?;
            new.map_or(Ok(()), |segment| segment.save(db))
        })?;
        shared.idempotency.replace_segments(db, &old, new);
        self.unused.extend(old.iter().map(|segment| segment.id));
        Ok(())
    }
}

impl Merge {
    fn pack_slice(&mut self, db: &Connection) -> Result<Blocks> {
        let blocks = self.next_block..self.output.blocks.min(self.next_block + SLICE_BLOCKS);
        let mut entries = Vec::new();
        for input in &self.inputs {
            input.read(db, self.output.hashes_in(&blocks), |entry| entries.push(entry))?;
        }
        self.next_block = blocks.end;
        Ok(self.output.pack(blocks, entries.into_iter().filter(|(_, row)| self.live_rows.contains(row))))
    }
}
