//! One subscription on one topic of the embedded store. Its caller's steady time becomes store time here.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::event::EventId;
use forebay_core::feed::{
    Change, Entry, Extent, FeedStatus, InitialState, LogPosition, Rank, Reads, Request, Response, Route, Row, SeekTo,
    Seq, Unfinished,
};
use forebay_core::ledger::Loss;
use forebay_core::repair::Repair;
use forebay_core::time::Timestamp;
use forebay_core::unstored::{Caps, Unstored};
use rusqlite::Connection;
use tokio::sync::watch;

use super::feed_tables::record::{FeedRecord, Seal};
use super::feed_tables::{changes, dead_letters, position, reads, repairs};
use super::log::{Log, LogRead, LogSettings};
use super::open_store::OpenStore;
use super::writer::{JobCost, Transaction};
use crate::grouped::{Call, Grouped};
use crate::shelf::Shelf;
use crate::{Attached, Error, Feed, FeedSpec, Finished, LetterPage, LetterQuery, LetterReader, RepairStep, Result};

struct EmbeddedFeed {
    store: Arc<OpenStore>,
    log: Arc<Log>,
    /// Ahead of the stored record by the reads of the log since the last commit.
    record: FeedRecord,
    unstored: Unstored,
    /// That of the last request, for a seek.
    route: Option<Box<Route>>,
    /// The log's own, unless the feed is sealed.
    extent: watch::Sender<Extent>,
    /// When the event at the cursor was published, where that is known.
    oldest_unread: Option<Timestamp>,
    added: Unfinished,
    /// Open, and not yet handed over.
    copies: Vec<Entry>,
    repairs: Arc<[Repair]>,
    losses_unreported: bool,
    /// False during a call, so that one that fails or is dropped leaves the feed dead.
    alive: bool,
}

/// What an attachment starts from: the highest rank on the shelf, the repairs and the record.
type Loaded = (Option<Rank>, Arc<[Repair]>, FeedRecord);

fn load_with(db: &Connection, record: FeedRecord) -> Result<Loaded> {
    let last_rank = if record.earliest.shelved.is_some() { record.shelf(db).last_rank()? } else { None };
    Ok((last_rank, repairs::load(db, &record)?, record))
}

/// Loads a feed that can be attached without a write. Its first commit fails if another has come between.
pub struct LoadAsStored {
    store: Arc<OpenStore>,
    log: Arc<Log>,
    subscription: String,
}

impl Call for LoadAsStored {
    type Output = Result<Option<Loaded>>;

    async fn run(calls: Vec<Self>) -> Result<Vec<Self::Output>> {
        let store = Arc::clone(&calls[0].store);
        let wanted = Vec::from_iter(calls.into_iter().map(|call| (call.log, call.subscription)));
        let load = |db: &Connection, log: &Log, subscription: &str| -> Self::Output {
            let found = FeedRecord::load(db, log, subscription)?;
            let Some(mut record) = found.filter(|it| it.seal.is_none() && !it.state.has_open()) else {
                return Ok(None);
            };
            record.measure_shelf(db)?;
            load_with(db, record).map(Some)
        };
        store.readers.read(move |db, _| Ok(wanted.iter().map(|(log, name)| load(db, log, name)).collect())).await
    }
}

pub async fn attach(
    store: Arc<OpenStore>,
    log: Arc<Log>,
    loads: &Grouped<LoadAsStored>,
    spec: FeedSpec,
) -> Result<Attached> {
    let (is_routed, job_log, mut as_stored) = (spec.is_routed, Arc::clone(&log), None);
    if is_routed && !spec.sealed {
        store.check_usable()?;
        let load = LoadAsStored { store: store.clone(), log: log.clone(), subscription: spec.subscription.clone() };
        as_stored = loads.call(load).await?.inspect_err(|error| store.shared.report_error(error))?;
    }
    let attach = move |transaction: &mut Transaction<'_>| {
        let record = position::attach(transaction, &job_log, &spec)?;
        load_with(transaction.db, record)
    };
    let (last_rank, repairs, record) = match as_stored {
        Some(loaded) => loaded,
        None => store.writer.write(JobCost::SYNCED, attach).await?,
    };
    let extent = match record.seal {
        Some(Seal { end, last_delayed }) => {
            watch::Sender::new(Extent { end, readable: end.seq, last_delayed, ..Extent::default() })
        }
        None => log.extent.clone(),
    };
    let receiver = extent.subscribe();
    let (initial_extent, added) = (*receiver.borrow(), record.state.shelved);
    let mut feed = EmbeddedFeed {
        store,
        log,
        unstored: Unstored::new(&record.state, is_routed),
        route: None,
        record,
        extent,
        oldest_unread: None,
        added,
        copies: Vec::new(),
        repairs,
        losses_unreported: true,
        alive: true,
    };
    if !is_routed {
        feed.read_log(0).await?;
    }
    let mut initial = InitialState { status: feed.status(), extent: initial_extent, last_rank };
    initial.status.shift(-feed.store.shared.clock.ahead);
    Ok(Attached { feed: Box::new(feed), initial, extent: receiver })
}

impl EmbeddedFeed {
    fn begin(&mut self) -> Result<()> {
        self.store.check_usable()?;
        std::mem::take(&mut self.alive).then_some(()).ok_or_else(Error::feed_ended)
    }

    /// Commits what `work` does to a copy of the record, and then adopts that copy.
    async fn update<T: Send + 'static>(
        &mut self,
        bytes: usize,
        work: impl Fn(&Connection, &mut FeedRecord) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (before, log) = (self.record.clone(), Arc::clone(&self.log));
        let update = move |transaction: &mut Transaction<'_>| {
            let mut record = before.clone();
            let output = work(transaction.db, &mut record)?;
            record.save(transaction, &log)?;
            Ok((record, output))
        };
        let output;
        (self.record, output) = self.store.writer.write(JobCost { sync: true, bytes }, update).await?;
        Ok(output)
    }

    async fn commit(&mut self, changes: Vec<Change>, losses: Vec<Loss>) -> Result<()> {
        self.losses_unreported |= !losses.is_empty();
        losses.into_iter().for_each(|loss| self.record.record_loss(loss));
        let bytes = changes.iter().map(changes::size).sum();
        self.update(bytes, move |db, record| changes::apply(db, record, &changes)).await
    }

    async fn read_log(&mut self, max: usize) -> Result<Vec<Entry>> {
        if max == 0 && self.oldest_unread.is_some() {
            return Ok(Vec::new());
        }
        // No further than the extent, so that a dispatcher never finds its cursor beyond the end.
        let (cursor, end) = (self.record.state.cursor, self.extent.borrow().readable);
        let read = self.store.fill(&self.log, LogRead::new(cursor.seq..end, max, Reads::BYTES_MAX)).await?;
        self.record.state.read_to(LogPosition { seq: read.next, bytes: cursor.bytes + read.bytes });
        Ok(self.take_read(cursor.seq.., read))
    }

    async fn read_routed(&mut self, route: &Route, max: usize) -> Result<Vec<Entry>> {
        let read = self.store.fill(&self.log, LogRead::of(route.seqs_to_read(max), max, Reads::BYTES_MAX)).await?;
        self.record.state.read_routed(route, read.events.len())?;
        Ok(self.take_read(route.matches.iter().map(|position| position.seq), read))
    }

    fn take_read(&mut self, seqs: impl Iterator<Item = Seq>, read: LogRead) -> Vec<Entry> {
        self.oldest_unread = read.next_at;
        let entry = |((seq, event), offset): ((_, Arc<_>), _)| {
            let mut row = Row::fresh(seq, &event);
            row.shift(offset);
            Entry { row, event }
        };
        seqs.zip(read.events).zip(read.offsets).map(entry).collect()
    }

    async fn read_shelf(&mut self, reads: Reads) -> Result<Response> {
        if reads.find.is_empty() && (self.record.state.shelved.events == 0 || !Shelf::is_read_by(&reads)) {
            return Ok(Shelf::read_empty(&reads));
        }
        let (log, record) = (Arc::clone(&self.log), self.record.clone());
        let read = self
            .store
            .readers
            .read(move |db, shared| reads::from_shelf(&mut log.snapshot(db, &shared.cache)?, &record, &reads));
        read.await
    }

    fn status(&mut self) -> FeedStatus {
        FeedStatus {
            tally: self.record.state.tally,
            losses: std::mem::take(&mut self.losses_unreported).then(|| (*self.record.losses).clone()),
            cursor: self.record.state.cursor,
            oldest_unread: self.oldest_unread,
            oldest_shelved: self.record.earliest.shelved,
            next_timer: self.record.earliest.timer,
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
        let (log, record, route) = (Arc::clone(&self.log), self.record.clone(), self.route.clone());
        let seek = move |transaction: &mut Transaction<'_>| {
            position::seek(transaction, &log, record.clone(), &to, is_back, route.as_deref())
        };
        let outcome = self.store.writer.write(JobCost::SYNCED, seek).await?;
        self.alive = outcome.is_err();
        outcome
    }

    fn letters(&self) -> Letters {
        Letters { store: Arc::clone(&self.store), owner: self.record.id }
    }
}

struct Letters {
    store: Arc<OpenStore>,
    owner: i64,
}

#[async_trait]
impl LetterReader for Letters {
    async fn read(&self, query: LetterQuery) -> Result<LetterPage> {
        let owner = self.owner;
        self.store.readers.read(move |db, _| dead_letters::page(db, owner, &query)).await
    }
}

#[async_trait]
impl Feed for EmbeddedFeed {
    async fn exchange(&mut self, mut request: Request) -> Result<Response> {
        self.begin()?;
        let ahead = self.store.shared.clock.ahead;
        request.shift(ahead);
        let end = self.extent.borrow().end;
        let caps = || {
            let LogSettings { max_events, max_bytes, .. } = self.log.settings();
            Caps { max_events, max_bytes, end: self.log.head().end }
        };
        let must_commit = self.unstored.begin(&mut self.record.state, &mut request, end, caps)?;
        let Request { changes, losses, mut reads, .. } = request;
        if must_commit {
            self.commit(changes, losses).await?;
        }
        let copies = self.hand_over_copies(reads.copies_after);
        let route = reads.route.take();
        let mut log = match &route {
            Some(route) => self.read_routed(route, reads.log).await?,
            None => self.read_log(reads.log).await?,
        };
        self.route = route;
        log.splice(..0, copies);
        let from_shelf = self.read_shelf(reads).await?;
        self.alive = true;
        let mut response = Response { status: self.status(), log, ..from_shelf };
        response.shift(-ahead);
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
        let record = self.record.clone();
        self.store.readers.read(move |db, _| ids.iter().map(|id| repairs::finished(db, &record, id)).collect()).await
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.repairs.clone()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        self.begin()?;
        let (bytes, to_save) = ((step.events() * 2048) as usize, repairs.clone());
        let now = self.store.shared.clock.now();
        let take_step = move |db: &Connection, record: &mut FeedRecord| {
            to_save.iter().try_for_each(|to_save| repairs::save(db, record, to_save))?;
            repairs::take_step(db, record, &step, now)
        };
        let (moved, copies) = self.update(bytes, take_step).await?;
        self.copies.extend(copies);
        self.repairs = repairs.unwrap_or_else(|| self.repairs.clone());
        self.alive = true;
        Ok(moved)
    }

    async fn close(self: Box<Self>) {}
}
