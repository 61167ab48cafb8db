//! Setting a feed's position in its log: on creating it, attaching it, seeking, and deleting its topic. The caller has
//! locked the log's head, so that nothing is trimmed meanwhile.

use std::time::Duration;

use compact_str::ToCompactString;
use forebay_core::event::EventId;
use forebay_core::feed::{LogPosition, Rank, SeekTo, Seq};
use forebay_core::ledger::{Disposition, Loss, LossReason};
use forebay_core::settings::Start;
use forebay_core::time::Timestamp;

use super::record::{self, FeedRecord, Seal};
use super::{dispositions, letters, shelf};
use crate::error::damaged;
use crate::postgres::database::{Columns, Sql, Transaction};
use crate::postgres::log::{Reader, Stored, unique_number};
use crate::{Error, FeedSpec, Result, clock};

/// How many open events go on the shelf in one statement.
const SHELVED_AT_ONCE: usize = 2000;
/// For a statement that goes through a whole shelf, if that has more than `SMALL_SHELF` rows.
const WHOLE_SHELF_PATIENCE: Duration = Duration::from_secs(300);
const SMALL_SHELF: u64 = 100_000;

/// A transaction that has locked a log's head.
pub struct Positioner<'a> {
    pub transaction: &'a Transaction,
    pub reader: Reader<'a>,
    pub now: Timestamp,
}

/// Unfinished events that a feed has left behind.
struct LeftBehind {
    count: u64,
    lowest: Seq,
    highest: Seq,
}

impl Positioner<'_> {
    /// Locks the feed, creating it if it is new.
    async fn create(&self, spec: &FeedSpec) -> Result<FeedRecord> {
        let Reader { log, head, .. } = self.reader;
        let cursor = if spec.start == Start::Latest { head.end } else { head.first };
        FeedRecord::create(self.transaction, &log.name, &spec.subscription, cursor).await
    }

    /// Begins an attachment: the events that were open go on the shelf. The caller saves the record.
    pub async fn attach(&self, spec: &FeedSpec) -> Result<FeedRecord> {
        let (mut feed, head) = (self.create(spec).await?, self.reader.head);
        feed.reattach(self.transaction).await?;
        let open = Vec::from_iter(feed.state.open.iter().cloned().flatten());
        for seqs in open.chunks(SHELVED_AT_ONCE) {
            let mut rows = Vec::new();
            let shelve = |stored: Stored<'_>| {
                rows.push(feed.state.shelve_open(stored.position.seq, &stored.decode()?, self.now)?);
                Ok(())
            };
            self.reader.visit(seqs, shelve).await?;
            shelf::insert(self.transaction, feed.shelf_id, &rows).await?;
        }
        self.shelve_open_copies(&mut feed).await?;
        let seal = feed.seal.unwrap_or(Seal { end: head.end, last_delayed: head.last_delayed });
        feed.seal = spec.sealed.then_some(seal);
        let cursor = feed.state.cursor.seq;
        if !spec.sealed && cursor < head.first.seq {
            let missed = LeftBehind { count: head.first.seq - cursor, lowest: cursor, highest: head.first.seq - 1 };
            self.count_as_trimmed(&mut feed, missed).await?;
            feed.state.cursor = head.first;
        }
        Ok(feed)
    }

    /// Where a seek leads. The inner error says that there is no such place.
    pub async fn target(&self, feed: &FeedRecord, to: &SeekTo) -> Result<Result<LogPosition>> {
        let (reader, end) = (&self.reader, feed.end(self.reader.head.end));
        let seq = match to {
            SeekTo::Earliest => reader.head.first.seq,
            SeekTo::Latest => end.seq,
            SeekTo::Time(time) => reader.first_at_or_after(*time).await?,
            SeekTo::Id(id) => match reader.look_up(id).await? {
                Some((seq, _)) if seq < end.seq => seq,
                _ => return Ok(Err(Error::NotFound(format!("the topic {} holds no event {id}", feed.topic)))),
            },
            other => return Ok(Err(Error::Unsupported(format!("PostgreSQL cannot seek to {other:?}")))),
        };
        Ok(Ok(if seq < end.seq { reader.position(seq).await?.0 } else { end }))
    }

    /// The caller saves the record.
    pub async fn seek(&self, feed: &mut FeedRecord, target: LogPosition, is_back: bool) -> Result<()> {
        let target = if is_back && target.seq > feed.state.cursor.seq { feed.state.cursor } else { target };
        dispositions::delete_from(self.transaction, feed, target.seq).await?;
        if is_back {
            self.go_back_to(feed, target).await?;
        } else {
            let skipped = self.restart_at(feed, target, Disposition::Skipped).await?;
            feed.state.count(Disposition::Skipped, skipped.count)?;
        }
        feed.origin = feed.origin.min(target.seq);
        Ok(())
    }

    /// For a topic that is being deleted.
    pub async fn lose_all_backlogs(&self) -> Result<()> {
        let (topic, select) =
            (&self.reader.log.name, "SELECT subscription FROM {schema}.feeds WHERE topic = $1 ORDER BY 1");
        for row in self.transaction.query(select, &[topic]).await? {
            let Some(mut feed) = FeedRecord::lock(self.transaction, topic, row.column(0)?).await? else { continue };
            let end = feed.end(self.reader.head.end);
            let lost = self.restart_at(&mut feed, end, Disposition::Lost(LossReason::Trimmed)).await?;
            self.count_as_trimmed(&mut feed, lost).await?;
            feed.save(self.transaction).await?;
        }
        Ok(())
    }

    /// Ends the attachment, and leaves no copy open.
    async fn detach(&self, feed: &mut FeedRecord) -> Result<()> {
        if feed.state.shelved.events > SMALL_SHELF {
            self.transaction.set_patience(WHOLE_SHELF_PATIENCE).await?;
        }
        feed.reattach(self.transaction).await?;
        self.shelve_open_copies(feed).await
    }

    async fn shelve_open_copies(&self, feed: &mut FeedRecord) -> Result<()> {
        let open = Vec::from_iter(feed.state.open_copies.iter().flat_map(|(copies, _)| copies.clone()));
        for numbers in open.chunks(SHELVED_AT_ONCE) {
            let (copies, mut rows) = (letters::load(self.transaction, feed.shelf_id, numbers).await?, Vec::new());
            for number in numbers {
                let (seq, event) =
                    copies.get(number).ok_or_else(|| damaged("the copy of a redriven event is missing"))?;
                rows.push(feed.state.shelve_open_copy(*seq, *number, event, self.now)?);
            }
            shelf::insert(self.transaction, feed.shelf_id, &rows).await?;
        }
        Ok(())
    }

    /// Makes the events from `target` on unread. The others keep their rows.
    async fn go_back_to(&self, feed: &mut FeedRecord, target: LogPosition) -> Result<()> {
        self.detach(feed).await?;
        let (transaction, owner) = (self.transaction, feed.shelf_id);
        feed.state.go_back_to(target, shelf::delete_from_seq(transaction, owner, target.seq).await?)?;
        // What joined the queue late must still rank ahead of all that is yet to be read.
        let last = shelf::last_rank(transaction, owner, target.seq).await?.unwrap_or_default();
        shelf::rank_after(transaction, owner, target.seq, last.max(Rank::of(target.seq.saturating_sub(1)))).await
    }

    /// Starts the feed at `target` with nothing read. The unfinished events before `target` are recorded with
    /// `disposition`, and are left for the caller to count.
    async fn restart_at(
        &self,
        feed: &mut FeedRecord,
        target: LogPosition,
        disposition: Disposition,
    ) -> Result<LeftBehind> {
        self.detach(feed).await?;
        let mut rows = shelf::RowsBelow::default();
        if feed.state.shelved.events > 0 {
            rows = shelf::rows_below(self.transaction, feed.shelf_id, target.seq, dispositions::RANGES_KEPT).await?;
            record::abandon(self.transaction, &[std::mem::replace(&mut feed.shelf_id, unique_number())]).await?;
        }
        let mut passed = feed.state.restart_at(target);
        let count = rows.count + passed.iter().map(|seqs| seqs.end - seqs.start).sum::<u64>();
        passed.extend(rows.ranges);
        let lowest = passed.first().map(|seqs| seqs.start).into_iter().chain(rows.lowest).min().unwrap_or(0);
        let highest = passed.last().map_or(0, |seqs| seqs.end - 1);
        dispositions::add(self.transaction, feed, passed.into_iter().map(|seqs| (seqs, disposition)).collect()).await?;
        Ok(LeftBehind { count, lowest, highest })
    }

    async fn count_as_trimmed(
        &self,
        feed: &mut FeedRecord,
        LeftBehind { count, lowest, highest }: LeftBehind,
    ) -> Result<()> {
        if count > 0 {
            let (first_id, last_id) = (self.name_of(lowest).await?, self.name_of(highest).await?);
            let reason = LossReason::Trimmed;
            feed.state.count(Disposition::Lost(reason), count)?;
            feed.losses.record(Loss { topic: feed.topic.clone(), reason, count, first_id, last_id, at: clock::now() });
        }
        Ok(())
    }

    /// An id goes with its event, so one that has been trimmed is named by its position.
    async fn name_of(&self, seq: Seq) -> Result<EventId> {
        if self.reader.holds(seq) { self.reader.id_of(seq).await } else { Ok(seq.to_compact_string()) }
    }
}
