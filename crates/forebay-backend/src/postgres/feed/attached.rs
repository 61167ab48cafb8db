//! One subscription on one topic. Its caller's steady time becomes the database's time here.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::clock::ClockOffset;
use forebay_core::event::EventId;
use forebay_core::feed::{
    Entry, Extent, FeedStatus, InitialState, LogPosition, Rank, Reads, Request, Response, Route, Row, SeekTo, Seq,
    Unfinished,
};
use forebay_core::repair::Repair;
use forebay_core::time::Timestamp;
use forebay_core::unstored::{Caps, Unstored};
use tokio::sync::watch;

use super::position::Positioner;
use super::record::{FeedRecord, Fence, Seal};
use super::together::Groups;
use super::{changes, letters, reads, repairs, shelf};
use crate::broker::check_lease;
use crate::postgres::database::{Database, Sql, Transaction, signed};
use crate::postgres::log::{HeadLock, Log, LogRead, Reader};
use crate::postgres::shared::Shared;
use crate::{
    Attached, Error, Feed, FeedSpec, Finished, Lease, LetterPage, LetterQuery, LetterReader, RepairStep, Result, clock,
};

struct PostgresFeed {
    shared: Arc<Shared>,
    log: Arc<Log>,
    lease: Option<Arc<dyn Lease>>,
    /// Ahead of the stored record by the reads of the log since the last commit.
    record: FeedRecord,
    unstored: Unstored,
    /// Set if it is routed.
    groups: Option<Groups>,
    /// That of the last request, for a seek.
    route: Option<Box<Route>>,
    /// What held when it was attached. It ends when any of them changes.
    run: i64,
    ahead: ClockOffset,
    log_extent: watch::Sender<Extent>,
    /// The log's own, unless the feed is sealed.
    extent: watch::Sender<Extent>,
    /// When the event at the cursor was published, where that is known.
    oldest_unread: Option<Timestamp>,
    added: Unfinished,
    /// Open, and not yet handed over.
    copies: Vec<Entry>,
    losses_unreported: bool,
    /// False during a call, so that one that fails or is dropped leaves the feed dead.
    alive: bool,
}

pub async fn positioner<'a>(transaction: &'a Transaction, log: &'a Log, lock: HeadLock) -> Result<Positioner<'a>> {
    let sighting = log.lock(transaction, lock).await?;
    Ok(Positioner { transaction, reader: Reader::new(transaction, log, sighting), now: sighting.now })
}

async fn last_rank(sql: &dyn Sql, record: &FeedRecord) -> Result<Option<Rank>> {
    if record.least.shelved.is_some() { shelf::last_rank(sql, record.shelf_id, Seq::MAX).await } else { Ok(None) }
}

/// Makes the feed if it is new, ends any earlier attachment, and shelves what that left open.
async fn take_over(shared: &Shared, log: &Log, spec: &FeedSpec) -> Result<(Option<Rank>, FeedRecord)> {
    let (transaction, asked_at) = (shared.database.begin().await?, clock::steady());
    let positioner = positioner(&transaction, log, HeadLock::Position).await?;
    shared.clock.observe(asked_at, positioner.now);
    let (Reader { run, head, .. }, mut record) = (&positioner.reader, positioner.attach(spec).await?);
    let (run, head) = (*run, *head);
    record.fence = Fence { run: Some(run), epoch: spec.lease.as_ref().map(|lease| signed(lease.epoch())) };
    record.save(&transaction).await?;
    let last_rank = last_rank(&transaction, &record).await?;
    transaction.commit().await?;
    log.observe(run, head);
    Ok((last_rank, record))
}

pub async fn attach(shared: Arc<Shared>, log: Arc<Log>, groups: &Groups, spec: FeedSpec) -> Result<Attached> {
    check_lease(spec.lease.as_deref())?;
    let may_only_read = spec.is_routed && !spec.sealed;
    let as_stored = if may_only_read { groups.load(&shared.database, &log.name, &spec).await? } else { None };
    let (last_rank, record) = match as_stored.filter(|record| record.seal.is_none() && !record.state.has_open()) {
        // Its first commit fails if another has come between.
        Some(mut record) => {
            record.measure_shelf(&shared.database).await?;
            (last_rank(&shared.database, &record).await?, record)
        }
        None => take_over(&shared, &log, &spec).await?,
    };
    let (run, (seen_run, head)) = (record.fence.run.unwrap_or_default(), log.seen());
    if run != seen_run || record.state.cursor.seq > head.end.seq {
        // Its last owner has read further than this server has seen the log reach.
        Reader::latest(&shared.database, &log).await?;
    }
    let log_extent = log.extent(run).ok_or_else(Error::feed_ended)?;
    let extent = match record.seal {
        Some(Seal { end, last_delayed }) => {
            watch::Sender::new(Extent { end, readable: end.seq, last_delayed, ..Extent::default() })
        }
        None => log_extent.clone(),
    };
    let (receiver, added, ahead) = (extent.subscribe(), record.state.shelved, shared.clock.ahead());
    let initial_extent = *receiver.borrow();
    let mut feed = PostgresFeed {
        shared,
        log,
        lease: spec.lease,
        unstored: Unstored::new(&record.state, spec.is_routed),
        groups: spec.is_routed.then(|| groups.clone()),
        route: None,
        record,
        run,
        ahead,
        log_extent,
        extent,
        oldest_unread: None,
        added,
        copies: Vec::new(),
        losses_unreported: true,
        alive: true,
    };
    if !spec.is_routed {
        feed.read_log(0).await?;
    }
    let mut initial = InitialState { status: feed.status(), extent: initial_extent, last_rank };
    initial.status.shift(-ahead);
    Ok(Attached { feed: Box::new(feed), initial, extent: receiver })
}

impl PostgresFeed {
    fn begin(&mut self) -> Result<()> {
        let was_alive = std::mem::take(&mut self.alive);
        check_lease(self.lease.as_deref())?;
        let is_current = self.log.still_announces(&self.log_extent) && self.ahead == self.shared.clock.ahead();
        if was_alive && is_current { Ok(()) } else { Err(Error::feed_ended()) }
    }

    fn reader(&self) -> Reader<'_> {
        reader(&self.shared.database, &self.log, self.run)
    }

    async fn read_log(&mut self, max: usize) -> Result<Vec<Entry>> {
        if max == 0 && self.oldest_unread.is_some() {
            return Ok(Vec::new());
        }
        // No further than the extent, so that a dispatcher never finds its cursor beyond the end.
        let (cursor, end) = (self.record.state.cursor, self.extent.borrow().readable);
        let read = self.reader().read(cursor.seq..end, max, Reads::BYTES_MAX).await?;
        self.record.state.read_to(LogPosition { seq: read.next, bytes: cursor.bytes + read.bytes });
        Ok(self.take_read(cursor.seq.., read))
    }

    async fn read_routed(&mut self, route: &Route, max: usize) -> Result<Vec<Entry>> {
        let read = self.reader().read_at(&route.seqs_to_read(max), max, Reads::BYTES_MAX).await?;
        self.record.state.read_routed(route, read.events.len())?;
        Ok(self.take_read(route.matches.iter().map(|position| position.seq), read))
    }

    fn take_read(&mut self, seqs: impl Iterator<Item = Seq>, read: LogRead) -> Vec<Entry> {
        self.oldest_unread = read.next_at;
        seqs.zip(read.events).map(|(seq, event)| Entry { row: Row::fresh(seq, &event), event }).collect()
    }

    fn status(&mut self) -> FeedStatus {
        FeedStatus {
            tally: self.record.state.tally,
            losses: std::mem::take(&mut self.losses_unreported).then(|| self.record.losses.clone()),
            cursor: self.record.state.cursor,
            oldest_unread: self.oldest_unread,
            oldest_shelved: self.record.least.shelved,
            next_timer: self.record.least.timer,
            added: std::mem::take(&mut self.added),
            has_deferred: self.unstored.has_rejections(),
        }
    }

    /// Gives the copies that are waiting their ranks, which the next commit stores.
    fn hand_over_copies(&mut self, after: Option<Rank>) -> Vec<Entry> {
        let Some(after) = after else { return Vec::new() };
        self.record.state.rank_copies(after, self.copies.iter_mut().map(|entry| &mut entry.row));
        std::mem::take(&mut self.copies)
    }

    async fn move_to(&mut self, to: SeekTo, is_back: bool) -> Result<()> {
        self.begin()?;
        let transaction = self.shared.database.begin().await?;
        let positioner = positioner(&transaction, &self.log, HeadLock::Position).await?;
        let target = positioner.target(&self.record, &to).await?.inspect_err(|_| self.alive = true)?;
        self.record.lock_again(&transaction).await?;
        if let Some(route) = self.route.take().filter(|_| !is_back) {
            self.record.state.follow(*route, target)?;
        }
        positioner.seek(&mut self.record, target, is_back).await?;
        self.record.save(&transaction).await?;
        transaction.commit().await
    }

    fn letters(&self) -> Letters {
        Letters { database: self.shared.database.clone(), owner: self.record.id }
    }
}

fn reader<'a>(sql: &'a dyn Sql, log: &'a Log, run: i64) -> Reader<'a> {
    Reader { sql, log, head: log.head(), run }
}

struct Letters {
    database: Database,
    owner: i64,
}

#[async_trait]
impl LetterReader for Letters {
    async fn read(&self, query: LetterQuery) -> Result<LetterPage> {
        letters::page(&self.database, self.owner, &query).await
    }
}

#[async_trait]
impl Feed for PostgresFeed {
    async fn exchange(&mut self, mut request: Request) -> Result<Response> {
        self.begin()?;
        request.shift(self.ahead);
        let end = self.extent.borrow().end;
        let caps = || {
            let caps = self.log.settings().map(|settings| (settings.max_events, settings.max_bytes));
            let (max_events, max_bytes) = caps.unwrap_or_default();
            Caps { max_events, max_bytes, end: self.log.head().end }
        };
        let must_commit = self.unstored.begin(&mut self.record.state, &mut request, end, caps)?;
        let Request { changes, losses, mut reads, .. } = request;
        if must_commit {
            self.losses_unreported |= !losses.is_empty();
            changes::commit(&self.shared.database, self.groups.as_ref(), &mut self.record, &changes, losses).await?;
        }
        let copies = self.hand_over_copies(reads.copies_after);
        let route = reads.route.take();
        let mut log = match &route {
            Some(route) => self.read_routed(route, reads.log).await?,
            None => self.read_log(reads.log).await?,
        };
        self.route = route;
        log.splice(..0, copies);
        let from_shelf = reads::from_shelf(&self.reader(), &self.record, &reads).await?;
        self.alive = true;
        let mut response = Response { status: self.status(), log, ..from_shelf };
        response.shift(-self.ahead);
        Ok(response)
    }

    async fn seek(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, false).await
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, true).await
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        self.letters().read(query).await
    }

    fn letter_reader(&self) -> Option<Arc<dyn LetterReader>> {
        Some(Arc::new(self.letters()))
    }

    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>> {
        reads::finished(&self.reader(), &self.record, &ids).await
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.record.repairs.clone()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        self.begin()?;
        let transaction = self.shared.database.begin().await?;
        self.record.lock_again(&transaction).await?;
        let (reader, now) = (reader(&transaction, &self.log, self.run), clock::steady() + self.ahead);
        let (moved, copies) = repairs::take_step(&transaction, &reader, &mut self.record, step, now).await?;
        let before = self.repairs();
        self.record.repairs = repairs.unwrap_or_else(|| before.clone());
        let saved = async {
            self.record.save(&transaction).await?;
            transaction.commit().await
        };
        saved.await.inspect_err(|_| self.record.repairs = before)?;
        self.copies.extend(copies);
        self.alive = true;
        Ok(moved)
    }

    async fn close(self: Box<Self>) {}
}
