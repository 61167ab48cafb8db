//! Setting a feed's position in its log: on creating it, attaching it, seeking, and deleting its topic.

use std::sync::Arc;

use forebay_core::feed::{LogPosition, Rank, Route, Row, SeekTo, Seq};
use forebay_core::feed_state::FeedState;
use forebay_core::ledger::{Disposition, Loss, LossReason};
use forebay_core::settings::Start;
use forebay_core::time::Timestamp;
use rusqlite::Connection;

use super::dead_letters;
use super::dispositions::{self, NewDispositions};
use super::record::{FeedRecord, Seal};
use crate::embedded::log::{Log, Reader};
use crate::embedded::schema::next_serial;
use crate::embedded::writer::Transaction;
use crate::{Error, FeedSpec, Result, clock};

/// Loads the feed, creating it if it is new.
pub fn load_or_create(transaction: &mut Transaction<'_>, log: &Arc<Log>, spec: &FeedSpec) -> Result<FeedRecord> {
    let db = transaction.db;
    if let Some(feed) = FeedRecord::load(db, log, &spec.subscription)? {
        return Ok(feed);
    }
    let head = transaction.log(log).head;
    let cursor = if spec.start == Start::Latest { head.end } else { head.first };
    let (shelf_id, id) = (next_serial(db)?, next_serial(db)?);
    let mut feed = FeedRecord {
        id,
        shelf_id,
        origin: cursor.seq,
        state: FeedState::new(cursor),
        losses_unsaved: true,
        ..FeedRecord::default()
    };
    let mut insert = db.prepare_cached("INSERT INTO feeds VALUES (?, ?, ?, 0, NULL, x'', x'')")?;
    insert.execute((id, log.id, &spec.subscription))?;
    feed.save(transaction, log)?;
    Ok(feed)
}

/// Begins an attachment: the events that were open go on the shelf.
pub fn attach(transaction: &mut Transaction<'_>, log: &Arc<Log>, spec: &FeedSpec) -> Result<FeedRecord> {
    let (mut feed, now) = (load_or_create(transaction, log, spec)?, transaction.now());
    let mut reader = transaction.log(log).reader()?;
    let (db, head) = (reader.db, reader.head);
    feed.fence(db)?;
    for seq in feed.state.open.clone().into_iter().flatten() {
        let offset = reader.offset_of(seq)?;
        let mut row = feed.state.shelve_open(seq, &reader.event(seq)?, now - offset)?;
        row.shift(offset);
        feed.shelf(db).insert(&row)?;
    }
    shelve_open_copies(db, &mut feed, now)?;
    let seal = feed.seal.unwrap_or(Seal { end: head.end, last_delayed: head.last_delayed });
    feed.seal = spec.sealed.then_some(seal);
    let cursor = feed.state.cursor.seq;
    if !spec.sealed && cursor < head.first.seq {
        let missed = LeftBehind { count: head.first.seq - cursor, lowest: cursor, highest: head.first.seq - 1 };
        missed.count_as_trimmed(&reader, log, &mut feed)?;
        feed.state.cursor = head.first;
    }
    feed.save(transaction, log)?;
    Ok(feed)
}

/// `Ok(Err(_))` if there is no such event, and then nothing has changed. `route` is the feed's last.
pub fn seek(
    transaction: &mut Transaction<'_>,
    log: &Arc<Log>,
    mut feed: FeedRecord,
    to: &SeekTo,
    is_back: bool,
    route: Option<&Route>,
) -> Result<Result<()>> {
    let mut reader = transaction.log(log).reader()?;
    let (db, end) = (reader.db, feed.end(reader.head.end));
    let seq = match to {
        SeekTo::Earliest => reader.head.first.seq,
        SeekTo::Latest => end.seq,
        SeekTo::Time(time) => reader.first_at_or_after(*time)?,
        SeekTo::Id(id) => match reader.look_up(id)? {
            Some((seq, _)) if seq < end.seq => seq,
            _ => return Ok(Err(Error::NotFound(format!("the topic {} holds no event {id}", log.name)))),
        },
        other => return Ok(Err(Error::Unsupported(format!("the embedded store cannot seek to {other:?}")))),
    };
    let target = if seq < end.seq { reader.position(seq)? } else { end };
    let target = if is_back && target.seq > feed.state.cursor.seq { feed.state.cursor } else { target };
    dispositions::delete_from(db, &feed, target.seq)?;
    if is_back {
        go_back_to(transaction, &mut feed, target)?;
    } else {
        route.into_iter().try_for_each(|route| feed.state.follow(route.clone(), target))?;
        let skipped = restart_at(transaction, &mut feed, target, Disposition::Skipped)?;
        feed.state.count(Disposition::Skipped, skipped.count)?;
    }
    feed.origin = feed.origin.min(target.seq);
    feed.save(transaction, log).map(Ok)
}

/// Ends the attachment, and makes the events from `target` on unread. The others keep their rows.
fn go_back_to(transaction: &Transaction<'_>, feed: &mut FeedRecord, target: LogPosition) -> Result<()> {
    let db = transaction.db;
    feed.fence(db)?;
    shelve_open_copies(db, feed, transaction.now())?;
    let (shelf, first_unread) = (feed.shelf(db), Rank::of(target.seq));
    feed.state.go_back_to(target, shelf.delete_from_seq(target.seq)?)?;
    // What joined the queue late must still rank ahead of all that is yet to be read.
    let mut last =
        shelf.last_rank_before(first_unread)?.unwrap_or_default().max(Rank::of(target.seq.saturating_sub(1)));
    while let Some(row) = shelf.first_from(first_unread)? {
        shelf.delete(row.rank)?;
        last = last.next_turn();
        shelf.insert(&Row { rank: last, ..row })?;
    }
    Ok(())
}

fn shelve_open_copies(db: &Connection, feed: &mut FeedRecord, now: Timestamp) -> Result<()> {
    for copy in feed.state.open_copies.clone().into_iter().flat_map(|(copies, _)| copies) {
        let (seq, event) = dead_letters::load_copy(db, feed.shelf_id, copy)?;
        let row = feed.state.shelve_open_copy(seq, copy, &event, now)?;
        feed.shelf(db).insert(&row)?;
    }
    Ok(())
}

/// For a topic that is being deleted.
pub fn lose_all_backlogs(transaction: &mut Transaction<'_>, log: &Arc<Log>) -> Result<()> {
    for mut feed in FeedRecord::load_all(transaction.db, log)? {
        let end = feed.end(transaction.log(log).head.end);
        let lost = restart_at(transaction, &mut feed, end, Disposition::Lost(LossReason::Trimmed))?;
        lost.count_as_trimmed(&transaction.log(log).reader()?, log, &mut feed)?;
        feed.save(transaction, log)?;
    }
    Ok(())
}

/// Unfinished events that a feed has left behind.
struct LeftBehind {
    count: u64,
    lowest: Seq,
    highest: Seq,
}

impl LeftBehind {
    fn count_as_trimmed(&self, reader: &Reader<'_>, log: &Log, feed: &mut FeedRecord) -> Result<()> {
        let (reason, count) = (LossReason::Trimmed, self.count);
        if count > 0 {
            let (first_id, last_id) = (reader.id_of(self.lowest)?, reader.id_of(self.highest)?);
            feed.state.count(Disposition::Lost(reason), count)?;
            feed.record_loss(Loss { topic: log.name.clone(), reason, count, first_id, last_id, at: clock::now() });
        }
        Ok(())
    }
}

/// Ends the attachment, and starts the feed at `target` with nothing read. The unfinished events before `target` are
/// recorded with `disposition`, and are left for the caller to count.
fn restart_at(
    transaction: &mut Transaction<'_>,
    feed: &mut FeedRecord,
    target: LogPosition,
    disposition: Disposition,
) -> Result<LeftBehind> {
    let db = transaction.db;
    feed.fence(db)?;
    shelve_open_copies(db, feed, transaction.now())?;
    let (mut left, mut dispositions) =
        (LeftBehind { count: 0, lowest: Seq::MAX, highest: 0 }, NewDispositions::default());
    let mut leave = |seqs: std::ops::Range<Seq>| {
        if !seqs.is_empty() {
            left.count += seqs.end - seqs.start;
            (left.lowest, left.highest) = (left.lowest.min(seqs.start), left.highest.max(seqs.end - 1));
            dispositions.add(seqs, disposition);
        }
    };
    feed.shelf(db).each_seq_below(target.seq, |seq| leave(seq..seq + 1))?;
    let had_rows = feed.state.shelved.events > 0;
    feed.state.restart_at(target).into_iter().for_each(leave);
    dispositions.save(db, feed)?;
    if had_rows {
        transaction.abandon(std::mem::replace(&mut feed.shelf_id, next_serial(db)?))?;
    }
    Ok(left)
}
