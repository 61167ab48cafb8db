//! The `runs` table: ranges of events that were lost, skipped or discarded, so that a trace can tell them from those
//! that were delivered.

use std::collections::VecDeque;
use std::ops::Range;

use forebay_core::feed::Seq;
use forebay_core::ledger::{Disposition, LossReason};
use rusqlite::{Connection, OptionalExtension};

use super::record::FeedRecord;
use crate::Result;

/// A feed keeps at least this many of its latest ranges, and at most twice as many.
const RANGES_KEPT: usize = 4096;

/// The dispositions that are recorded, with their stored names.
const NAMES: [(Disposition, &str); 6] = [
    (Disposition::Skipped, "skipped"),
    (Disposition::Discarded, "discarded"),
    (Disposition::Lost(LossReason::Retention), "retention"),
    (Disposition::Lost(LossReason::Overflow), "overflow"),
    (Disposition::Lost(LossReason::Expired), "expired"),
    (Disposition::Lost(LossReason::Trimmed), "trimmed"),
];

/// The ranges that one job adds.
#[derive(Default)]
pub struct NewDispositions(VecDeque<(Range<Seq>, &'static str)>);

impl NewDispositions {
    pub fn add(&mut self, seqs: Range<Seq>, disposition: Disposition) {
        let Some(&(_, name)) = NAMES.iter().find(|(named, _)| *named == disposition) else { return };
        match self.0.back_mut() {
            _ if seqs.is_empty() => {}
            Some((last, last_name)) if last.end == seqs.start && *last_name == name => last.end = seqs.end,
            _ => self.0.push_back((seqs, name)),
        }
        if self.0.len() > RANGES_KEPT {
            self.0.pop_front();
        }
    }

    pub fn save(self, db: &Connection, feed: &mut FeedRecord) -> Result<()> {
        for (seqs, disposition) in self.0 {
            let range = (feed.id, seqs.start, seqs.end - 1, disposition);
            let extend = "UPDATE OR REPLACE runs SET last = ?3 WHERE owner = ?1 AND last = ?2 - 1 AND fate = ?4
                AND first = (SELECT max(first) FROM runs WHERE owner = ?1 AND first < ?2)";
            if db.prepare_cached(extend)?.execute(range)? == 0 {
                db.prepare_cached("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)")?.execute(range)?;
                feed.new_dispositions += 1;
            }
        }
        if feed.new_dispositions >= RANGES_KEPT {
            feed.new_dispositions = 0;
            let cut = "DELETE FROM runs WHERE owner = ?1
                AND first <= (SELECT first FROM runs WHERE owner = ?1 ORDER BY first DESC LIMIT 1 OFFSET ?2)";
            db.execute(cut, (feed.id, RANGES_KEPT))?;
        }
        Ok(())
    }
}

pub fn find(db: &Connection, feed: &FeedRecord, seq: Seq) -> Result<Option<Disposition>> {
    let sql = "SELECT fate FROM runs WHERE owner = ?1 AND first <= ?2 AND last >= ?2 ORDER BY first DESC LIMIT 1";
    let name: Option<String> = db.prepare_cached(sql)?.query_row((feed.id, seq), |row| row.get(0)).optional()?;
    Ok(NAMES.iter().find(|(_, known)| Some(*known) == name.as_deref()).map(|(disposition, _)| *disposition))
}

/// In the order of the log.
#[cfg(feature = "postgres")]
pub fn all(db: &Connection, feed: &FeedRecord) -> Result<Vec<(Range<Seq>, Disposition)>> {
    let mut select = db.prepare_cached("SELECT first, last, fate FROM runs WHERE owner = ? ORDER BY first, last")?;
    let mut ranges = Vec::new();
    for row in select.query_map([feed.id], |row| <(Seq, Seq, String)>::try_from(row))? {
        let (first, last, name) = row?;
        ranges.extend(NAMES.iter().find(|(_, known)| *known == name).map(|(fate, _)| (first..last + 1, *fate)));
    }
    Ok(ranges)
}

/// For events that are unread again.
pub fn delete_from(db: &Connection, feed: &FeedRecord, seq: Seq) -> Result<()> {
    db.execute("DELETE FROM runs WHERE owner = ? AND first >= ?", (feed.id, seq))?;
    db.execute("UPDATE OR REPLACE runs SET last = ?2 - 1 WHERE owner = ?1 AND last >= ?2", (feed.id, seq))?;
    Ok(())
}
