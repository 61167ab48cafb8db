//! A feed's record in the `feeds` table: all that is stored of it, apart from its shelf and dead letters.

use std::sync::Arc;

use forebay_core::feed::{LogPosition, Seq, Unfinished};
use forebay_core::feed_state::FeedState;
use forebay_core::ledger::{Loss, Losses, Tally};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::embedded::log::Log;
use crate::embedded::schema::{StoredLogPosition, StoredUnfinished, from_checked, to_checked};
use crate::embedded::writer::Transaction;
use crate::error::damaged;
use crate::shelf::{Earliest, Shelf};
use crate::{Error, Result};

/// The kind of the row in `records` that holds a feed's repairs, under the feed's id.
pub const REPAIRS_KIND: &str = "repairs";

macro_rules! select_feeds {
    ($condition:literal) => {
        concat!("SELECT id, attachment, floor, progress, losses FROM feeds WHERE ", $condition)
    };
}

/// The `progress` column. [`FeedRecord`] describes the fields.
#[derive(Serialize, Deserialize)]
struct StoredProgress {
    origin: Seq,
    #[serde(with = "StoredLogPosition")]
    cursor: LogPosition,
    /// The first `seq` of each range, and the one past its last.
    open: Vec<(Seq, Seq)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    open_copies: Vec<StoredCopies>,
    tally: Tally,
    shelf: i64,
    #[serde(with = "StoredUnfinished")]
    shelved: Unfinished,
    seal: Option<Seal>,
    letters: u64,
    new_runs: usize,
}

/// A range of [`FeedState::open_copies`].
type StoredCopies = (std::ops::Range<u64>, Option<(u64, Seq, u64)>);

/// The log's extent when the subscription left the topic.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seal {
    #[serde(with = "StoredLogPosition")]
    pub end: LogPosition,
    pub last_delayed: Seq,
}

/// A job works on a clone, which replaces the feed's own once it is committed.
#[derive(Clone, Default)]
pub struct FeedRecord {
    /// Also the `owner` of its dead letters and dispositions.
    pub id: i64,
    /// Rises with each write, so that whoever has read an earlier state cannot write.
    pub attachment: i64,
    /// As stored: the first event that it needs, if it needs any.
    pub floor: Option<Seq>,
    pub state: FeedState,
    /// The first event that the subscription has ever been given.
    pub origin: Seq,
    /// The `owner` of its shelf's rows, and of the copies that they need.
    pub shelf_id: i64,
    pub seal: Option<Seal>,
    /// The number of its last dead letter or copy.
    pub last_letter: u64,
    /// The ranges of dispositions that were written since the oldest were last deleted.
    pub new_dispositions: usize,
    pub losses: Arc<Losses>,
    pub losses_unsaved: bool,
    /// Not stored: read from the shelf on each save.
    pub earliest: Earliest,
}

impl FeedRecord {
    pub fn load(db: &Connection, log: &Log, subscription: &str) -> Result<Option<Self>> {
        let mut select = db.prepare_cached(select_feeds!("topic = ? AND subscription = ?"))?;
        select.query_and_then((log.id, subscription), Self::decode)?.next().transpose()
    }

    pub fn load_all(db: &Connection, log: &Log) -> Result<Vec<Self>> {
        db.prepare_cached(select_feeds!("topic = ?"))?.query_and_then([log.id], Self::decode)?.collect()
    }

    fn decode(row: &rusqlite::Row<'_>) -> Result<Self> {
        let StoredProgress { origin, cursor, open, open_copies, tally, shelf, shelved, seal, letters, new_runs } =
            from_checked(row, "progress")?;
        Ok(Self {
            id: row.get(0)?,
            attachment: row.get(1)?,
            floor: row.get(2)?,
            state: FeedState {
                cursor,
                open: open.into_iter().map(|(start, end)| start..end).collect(),
                open_copies: open_copies.into_iter().collect(),
                tally,
                shelved,
            },
            origin,
            shelf_id: shelf,
            seal,
            last_letter: letters,
            new_dispositions: new_runs,
            losses: Arc::new(from_checked(row, "losses")?),
            losses_unsaved: false,
            earliest: Earliest::default(),
        })
    }

    pub fn shelf<'a>(&self, db: &'a Connection) -> Shelf<'a> {
        Shelf { db, owner: self.shelf_id }
    }

    /// Where the log ends for this feed.
    pub fn end(&self, log_end: LogPosition) -> LogPosition {
        self.seal.map_or(log_end, |seal| seal.end)
    }

    pub fn record_loss(&mut self, loss: Loss) {
        Arc::make_mut(&mut self.losses).record(loss);
        self.losses_unsaved = true;
    }

    /// Ends the feed's present attachment, if it has one, so that it can no longer write.
    pub fn fence(&mut self, db: &Connection) -> Result<()> {
        let mut update =
            db.prepare_cached("UPDATE feeds SET attachment = attachment + 1 WHERE id = ? AND attachment = ?")?;
        still_attached(update.execute((self.id, self.attachment))?)?;
        self.attachment += 1;
        Ok(())
    }

    pub fn measure_shelf(&mut self, db: &Connection) -> Result<()> {
        self.earliest = if self.state.shelved.events > 0 { self.shelf(db).earliest()? } else { Earliest::default() };
        Ok(())
    }

    pub fn save(&mut self, transaction: &mut Transaction<'_>, log: &Arc<Log>) -> Result<()> {
        let db = transaction.db;
        self.measure_shelf(db)?;
        let lowest_shelved = if self.state.shelved.events > 0 { self.shelf(db).lowest_seq()? } else { None };
        let floor = self.state.first_needed(lowest_shelved);
        // A sealed feed that has finished everything needs nothing of the log.
        let floor = self.seal.is_none_or(|seal| floor < seal.end.seq).then_some(floor);
        let losses = std::mem::take(&mut self.losses_unsaved).then(|| to_checked(&self.losses)).transpose()?;
        let mut update = db.prepare_cached(
            "UPDATE feeds SET attachment = attachment + 1, floor = ?, progress = ?, losses = coalesce(?, losses)
             WHERE id = ? AND attachment = ?",
        )?;
        still_attached(update.execute((floor, to_checked(&self.progress())?, losses, self.id, self.attachment))?)?;
        self.attachment += 1;
        transaction.log(log).move_floor(std::mem::replace(&mut self.floor, floor), floor);
        Ok(())
    }

    pub fn delete_repairs(&self, db: &Connection) -> Result<()> {
        let mut delete = db.prepare_cached("DELETE FROM records WHERE kind = ? AND name = ?")?;
        Ok(delete.execute((REPAIRS_KIND, self.id.to_string())).map(drop)?)
    }

    fn progress(&self) -> StoredProgress {
        let FeedState { cursor, ref open, ref open_copies, tally, shelved } = self.state;
        let Self { origin, shelf_id: shelf, seal, last_letter: letters, new_dispositions: new_runs, .. } = *self;
        let (open, open_copies) =
            (open.iter().map(|seqs| (seqs.start, seqs.end)).collect(), open_copies.clone().into_iter().collect());
        StoredProgress { origin, cursor, open, open_copies, tally, shelf, shelved, seal, letters, new_runs }
    }
}

fn still_attached(rows_updated: usize) -> Result<()> {
    if rows_updated == 0 {
        return Err(Error::Unavailable("the subscription has been attached afresh, or it or its topic deleted".into()));
    }
    Ok(())
}

/// Fails if a feed needs events outside its log.
pub fn check_all(db: &Connection, log: &Log) -> Result<()> {
    let head = log.head();
    let mut is_outside = log.first_needed().is_some_and(|first_needed| first_needed < head.first.seq);
    // By their ids, the rows are read in the order of the file.
    let mut select = db.prepare_cached(select_feeds!("id IN (SELECT id FROM feeds WHERE topic = ?)"))?;
    for feed in select.query_and_then([log.id], FeedRecord::decode)? {
        is_outside |= feed?.state.cursor.seq > head.end.seq;
    }
    if is_outside {
        return Err(damaged(format!("a subscription needs events that the topic {} does not hold", log.name)));
    }
    Ok(())
}

/// Deletes a subscription's feed on this log.
pub fn delete(transaction: &mut Transaction<'_>, log: &Arc<Log>, subscription: &str) -> Result<()> {
    let Some(feed) = FeedRecord::load(transaction.db, log, subscription)? else { return Ok(()) };
    transaction.db.prepare_cached("DELETE FROM feeds WHERE id = ?")?.execute([feed.id])?;
    feed.delete_repairs(transaction.db)?;
    transaction.log(log).move_floor(feed.floor, None);
    transaction.abandon(feed.id)?;
    transaction.abandon(feed.shelf_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_keeps_its_stored_form() {
        let stored = concat!(
            r#"{"origin":1,"cursor":{"seq":9,"bytes":80},"open":[[2,4],[7,9]],"#,
            r#""tally":{"acked":3,"filtered":0,"skipped":0,"discarded":0,"lost":0,"dead":0},"shelf":2,"#,
            r#""shelved":{"events":1,"bytes":10,"delayed":0,"tried":1},"seal":null,"letters":0,"new_runs":0}"#
        );
        let progress: StoredProgress = serde_json::from_str(stored).unwrap();
        assert_eq!(progress.open, [(2, 4), (7, 9)]);
        assert_eq!(serde_json::to_string(&progress).unwrap(), stored);
    }
}
