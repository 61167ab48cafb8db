//! The least that can stand where a dispatcher does.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_backend::{Attached, Feed, LetterQuery, RepairStep, Result, clock};
use forebay_core::cause::Cause;
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{
    Change, DeadLetter, Entry, EventRef, Extent, FeedStatus, Found, Lane, Rank, Reads, Request, Response, Row, Tries,
};
use forebay_core::ledger::{Disposition, Losses};
use forebay_core::repair::LetterKey;
use tokio::sync::watch;

use crate::rig::{PATIENCE, number, until};

/// An unfinished event that a reader has been given.
#[derive(Clone, Debug)]
pub struct Held {
    pub row: Row,
    pub event: Arc<Event>,
    shelved: bool,
}

impl Held {
    pub fn new(Entry { row, event }: Entry, shelved: bool) -> Self {
        Self { row, event, shelved }
    }

    fn event_ref(&self) -> EventRef {
        EventRef::of(&self.row, self.shelved)
    }

    pub fn finish(&self, disposition: Disposition) -> Change {
        Change::Finish { event_ref: self.event_ref(), disposition }
    }

    pub fn dead_letter(&self, attempts: u32, error: &str) -> Change {
        let letter = DeadLetter::from_text(self.event.clone(), attempts, error.into(), clock::now());
        Change::DeadLetter { event_ref: self.event_ref(), letter: Box::new(letter) }
    }

    /// Shelves the event with an edited row, or rewrites the row that it has.
    pub fn put(&mut self, edit: impl FnOnce(&mut Row)) -> Change {
        let from = self.row.rank;
        // A dispatcher gives every row a lane.
        self.row.lane = self.row.lane.max(Lane(1));
        edit(&mut self.row);
        if std::mem::replace(&mut self.shelved, true) {
            Change::Rewrite { from, row: Box::new(self.row.clone()) }
        } else {
            Change::Shelve(Box::new(Entry { row: self.row.clone(), event: self.event.clone() }))
        }
    }

    pub fn fail(&mut self, attempts: u32, error: &str) -> Change {
        let (last_at, retry_at) = (clock::now(), clock::now() + Duration::from_secs(600));
        let tries = Tries {
            attempts,
            count: attempts + 1,
            last_at,
            retry_at,
            error: error.into(),
            cause: Some(Cause::Status),
            status: Some(503),
            ..Tries::default()
        };
        self.put(|row| row.tries = Some(Box::new(tries)))
    }

    pub fn attempts(&self) -> u32 {
        self.row.tries.as_ref().map_or(0, |tries| tries.attempts)
    }
}

pub fn numbers(held: &[Held]) -> Vec<u64> {
    held.iter().map(|held| number(&held.event)).collect()
}

pub struct Reader {
    pub feed: Box<dyn Feed>,
    pub extent: watch::Receiver<Extent>,
    pub status: FeedStatus,
    pub losses: Losses,
    /// Rows that the back end added by itself, and that have not been taken.
    on_shelf: u64,
    queue_after: Rank,
    timers_taken: HashSet<Rank>,
    /// Copies come with any response, whatever it asked for.
    copies: VecDeque<Entry>,
    top: Rank,
}

impl Reader {
    pub fn new(Attached { feed, initial, extent }: Attached) -> Self {
        let status = initial.status;
        let (losses, on_shelf) = (status.losses.clone().unwrap_or_default(), status.added.events);
        let (queue_after, timers_taken, copies) = Default::default();
        let top = initial.last_rank.unwrap_or_default();
        Self { feed, extent, status, losses, on_shelf, queue_after, timers_taken, copies, top }
    }

    pub async fn exchange(&mut self, mut request: Request) -> Result<Response> {
        request.reads.copies_after = Some(self.top.max(Rank::of(self.status.cursor.seq - 1)));
        let mut response = self.feed.exchange(request).await?;
        self.copies.extend(response.log.extract_if(.., |entry| entry.row.copy.is_some()));
        self.top = self.copies.back().map_or(self.top, |entry| entry.row.rank);
        self.status = response.status.clone();
        self.on_shelf += self.status.added.events;
        if let Some(losses) = &self.status.losses {
            self.losses = losses.clone();
        }
        Ok(response)
    }

    pub async fn change(&mut self, changes: impl IntoIterator<Item = Change>) {
        self.exchange(Request { changes: changes.into_iter().collect(), ..Request::default() }).await.unwrap();
    }

    pub async fn ack(&mut self, held: &[Held]) {
        self.change(held.iter().map(|held| held.finish(Disposition::Acked))).await;
    }

    pub async fn read(&mut self, reads: Reads) -> Response {
        self.exchange(Request { reads, ..Request::default() }).await.unwrap()
    }

    pub async fn find(&mut self, id: &str) -> Found {
        self.read(Reads { find: vec![id.into()], ..Reads::default() }).await.found.remove(0)
    }

    /// Up to `max` of the unfinished events that it has not been given, wherever the back end keeps them.
    pub async fn take_some(&mut self, max: usize) -> Result<Vec<Held>> {
        let mut request = Request::default();
        if self.on_shelf == 0 && !self.copies.is_empty() {
            return Ok(self.copies.drain(..max.min(self.copies.len())).map(|entry| Held::new(entry, false)).collect());
        } else if self.on_shelf == 0 {
            request.reads.log = max;
            let log = self.exchange(request).await?.log;
            return Ok(log.into_iter().map(|entry| Held::new(entry, false)).collect());
        }
        (request.reads.queue, request.reads.queue_after) = (max, self.queue_after);
        (request.reads.timers, request.reads.timers_until) = (max + self.timers_taken.len(), clock::now());
        let response = self.exchange(request).await?;
        let mut entries = response.queue.entries;
        self.queue_after = entries.last().map_or(self.queue_after, |entry| entry.row.rank);
        for timer in response.timers {
            if entries.len() < max && self.timers_taken.insert(timer.rank) {
                let Found::Shelved(entry) = self.find(&timer.id).await else { panic!("a timer is not on the shelf") };
                entries.push(*entry);
            }
        }
        self.on_shelf -= entries.len() as u64;
        Ok(entries.into_iter().map(|entry| Held::new(entry, true)).collect())
    }

    /// Exactly `count` events. Like a dispatcher, it asks again only when the extent gives it cause to.
    pub async fn take(&mut self, count: usize) -> Vec<Held> {
        let (mut held, started) = (Vec::new(), Instant::now());
        while held.len() < count {
            assert!(started.elapsed() < PATIENCE, "only {} of {count} events could be read", held.len());
            let revision = self.extent.borrow().revision;
            held.extend(self.take_some(count - held.len()).await.unwrap());
            if held.len() < count && self.on_shelf == 0 && self.copies.is_empty() {
                let cursor = self.status.cursor.seq;
                let news = self.extent.wait_for(|extent| extent.readable > cursor || extent.revision != revision);
                let announced = tokio::time::timeout(PATIENCE, news).await;
                announced.unwrap_or_else(|_| panic!("only {} of {count} events were announced", held.len())).unwrap();
            }
        }
        assert_eq!(held.len(), count, "a read returned more than was asked for");
        held
    }

    /// Waits until exactly `count` unfinished events remain to be taken.
    pub async fn expect_waiting(&mut self, count: u64) {
        until(&format!("{count} events to be waiting"), async || {
            self.change([]).await;
            let unread = self.extent.borrow().end.seq - self.status.cursor.seq;
            (self.on_shelf + self.copies.len() as u64 + unread == count).then_some(())
        })
        .await;
    }

    /// Takes these events, and sees that there are no others.
    pub async fn expect(&mut self, expected: impl IntoIterator<Item = u64>) -> Vec<Held> {
        let expected: Vec<u64> = expected.into_iter().collect();
        let held = self.take(expected.len()).await;
        assert_eq!(numbers(&held), expected);
        self.expect_waiting(0).await;
        assert_eq!(numbers(&self.take_some(10).await.unwrap()), [0; 0]);
        held
    }

    /// The first hundred.
    pub async fn letters(&mut self) -> Vec<DeadLetter> {
        let page = self.feed.dead_letters(LetterQuery::first(100)).await.unwrap();
        page.letters.into_iter().map(|stored| stored.letter).collect()
    }

    /// Gives the numbers in a page of letters, and the key from which the next goes on.
    pub async fn page(&mut self, after: Option<LetterKey>, limit: usize) -> (Vec<u64>, Option<LetterKey>) {
        let page = self.feed.dead_letters(LetterQuery { after, ..LetterQuery::first(limit) }).await.unwrap();
        let next = page.letters.last().map(|last| last.key).filter(|_| page.has_more);
        (page.letters.iter().map(|stored| number(&stored.letter.event)).collect(), next)
    }

    /// These dead letters, or all.
    pub async fn redrive(&mut self, ids: Option<Vec<EventId>>) -> u64 {
        self.take_step(RepairStep::Redrive, ids).await
    }

    pub async fn purge(&mut self, ids: Option<Vec<EventId>>) -> u64 {
        self.take_step(RepairStep::Purge, ids).await
    }

    async fn take_step(&mut self, step: fn(Vec<LetterKey>) -> RepairStep, ids: Option<Vec<EventId>>) -> u64 {
        let ids = ids.map(|ids| Arc::new(ids.into_iter().collect()));
        let page =
            self.feed.dead_letters(LetterQuery { ids, ..LetterQuery::first(RepairStep::EVENTS_MAX) }).await.unwrap();
        self.feed.repair(step(page.letters.iter().map(|stored| stored.key).collect()), None).await.unwrap()
    }

    pub async fn close(self) {
        self.feed.close().await;
    }
}
