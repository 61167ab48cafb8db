//! A segment: a stored part of the index, which never changes. Its blocks divide the hashes into equal ranges.

use std::ops::{Range, RangeInclusive};

use rusqlite::{Connection, OptionalExtension};

use super::RowId;
use super::filter::{Filter, part_of};
use crate::Result;
use crate::error::damaged;

/// On average. Nearly every block then fits a page.
const BLOCK_ENTRIES: u64 = 216;
pub const ENTRY_BYTES: usize = 16;
/// A block's id is its segment's, and then this many bits of its own number.
const BLOCK_BITS: u32 = 32;

/// A key's hash, and a row that may hold it.
pub type Entry = (u64, RowId);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub id: i64,
    pub blocks: u64,
    pub entries: u64,
    /// It names no later row. Each earlier row is in some segment.
    pub last_row: RowId,
}

/// Consecutive blocks, ready to be written.
pub struct Blocks {
    first_id: i64,
    data: Vec<Vec<u8>>,
}

impl Segment {
    /// One without entries so far, and with blocks for this many.
    pub fn sized_for(id: i64, entries: u64, last_row: RowId) -> Self {
        Self { id, blocks: entries.div_ceil(BLOCK_ENTRIES).max(1), entries: 0, last_row }
    }

    pub fn load_all(db: &Connection) -> Result<Vec<Self>> {
        let load = |row: &rusqlite::Row<'_>| {
            let (id, blocks, entries, last_row) = row.try_into()?;
            Ok(Self { id, blocks, entries, last_row })
        };
        db.prepare("SELECT id, blocks, entries, last_row FROM idempotency_segments")?
            .query_and_then([], load)?
            .collect()
    }

    /// Makes it count, once all its blocks are written.
    pub fn save(&self, db: &Connection) -> Result<()> {
        let row = (self.id, self.blocks, self.entries, self.last_row);
        Ok(db.execute("INSERT INTO idempotency_segments VALUES (?, ?, ?, ?)", row).map(drop)?)
    }

    /// Its blocks are left for [`delete_blocks`].
    pub fn delete(&self, db: &Connection) -> Result<()> {
        Ok(db.execute("DELETE FROM idempotency_segments WHERE id = ?", [self.id]).map(drop)?)
    }

    /// The hashes that these blocks are for.
    pub fn hashes_in(&self, blocks: &Range<u64>) -> RangeInclusive<u64> {
        let start = |block: u64| (u128::from(block) << 64).div_ceil(self.blocks.into());
        start(blocks.start) as u64..=(start(blocks.end) - 1) as u64
    }

    /// Packs those blocks, and counts their entries as its own. Each entry must belong in one of them.
    pub fn pack(&mut self, blocks: Range<u64>, entries: impl IntoIterator<Item = Entry>) -> Blocks {
        let mut data = vec![Vec::new(); (blocks.end - blocks.start) as usize];
        for (hash, row) in entries {
            let block = &mut data[(part_of(hash, self.blocks) - blocks.start) as usize];
            block.extend_from_slice([hash.to_le_bytes(), row.to_le_bytes()].as_flattened());
            self.entries += 1;
        }
        data.iter_mut().for_each(crate::codec::put_checksum);
        Blocks { first_id: self.block_id(blocks.start), data }
    }

    /// Gives `take` each entry with one of these hashes.
    pub fn read(&self, db: &Connection, hashes: RangeInclusive<u64>, mut take: impl FnMut(Entry)) -> Result<()> {
        let mut select = db.prepare_cached("SELECT entries FROM idempotency_blocks WHERE id BETWEEN ? AND ?")?;
        let [first, last] = [hashes.start(), hashes.end()].map(|hash| self.block_id(part_of(*hash, self.blocks)));
        let mut blocks = select.query((first, last))?;
        for _ in first..=last {
            let block = blocks.next()?.map(|block| block.get_ref(0)).transpose()?;
            let data = block.and_then(|block| crate::codec::verified(block.as_blob().ok()?));
            let data = data.ok_or_else(|| damaged("the index of idempotency keys fails its checksum"))?;
            for entry in data.as_chunks::<ENTRY_BYTES>().0 {
                let both = u128::from_le_bytes(*entry);
                if hashes.contains(&(both as u64)) {
                    take((both as u64, (both >> 64) as RowId));
                }
            }
        }
        Ok(())
    }

    pub(super) fn read_filter(&self, db: &Connection) -> Result<Filter> {
        let mut filter = Filter::new(self.entries);
        self.read(db, 0..=u64::MAX, |(hash, _)| filter.insert(hash))?;
        Ok(filter)
    }

    fn block_id(&self, block: u64) -> i64 {
        (self.id << BLOCK_BITS) + block.cast_signed()
    }
}

impl Blocks {
    pub fn bytes(&self) -> usize {
        self.data.iter().map(Vec::len).sum()
    }

    pub fn save(&self, db: &Connection) -> Result<()> {
        let mut insert = db.prepare_cached("INSERT INTO idempotency_blocks VALUES (?, ?)")?;
        (self.first_id..).zip(&self.data).try_for_each(|row| Ok(insert.execute(row).map(drop)?))
    }
}

/// The ids of all segments that have blocks, also of those that were deleted or never finished.
pub fn ids_with_blocks(db: &Connection) -> Result<Vec<i64>> {
    let mut select = db.prepare("SELECT id FROM idempotency_blocks WHERE id >= ? ORDER BY id LIMIT 1")?;
    let (mut ids, mut next) = (Vec::new(), 0);
    while let Some(block) = select.query_row([next << BLOCK_BITS], |row| row.get::<_, i64>(0)).optional()? {
        ids.push(block >> BLOCK_BITS);
        next = (block >> BLOCK_BITS) + 1;
    }
    Ok(ids)
}

/// Deletes up to `max` blocks of a segment that does not count, and says whether it may have more.
pub fn delete_blocks(db: &Connection, segment: i64, max: u64) -> Result<bool> {
    let delete = "DELETE FROM idempotency_blocks WHERE id IN
        (SELECT id FROM idempotency_blocks WHERE id >= ? AND id < ? LIMIT ?)";
    Ok(db.execute(delete, (segment << BLOCK_BITS, (segment + 1) << BLOCK_BITS, max))? as u64 == max)
}
