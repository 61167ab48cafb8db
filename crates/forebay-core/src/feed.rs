//! What a dispatcher and a back end say to each other about one subscription on one topic: a *feed*.
//!
//! A feed has two places for unfinished events. The **log** holds those not yet read, in order. The **shelf** holds
//! a [`Row`] for each event that was read and then put aside: to wait for a retry, behind its key, until it is due,
//! or because the consumer is away. An event that is read and neither finished nor shelved is **open**: it is in the
//! dispatcher's memory, and the back end brings it back after a crash.
//!
//! The dispatcher sends one [`Request`] at a time. The back end makes its changes durable, all or none, and only then
//! performs its reads. A request that has changes has every change decided so far. The back end may therefore record,
//! in the same commit, that all other events read by earlier requests are open. A request without changes records
//! nothing. After an error the feed cannot be used any more, and is attached afresh.
//!
//! Two things may be counted as `filtered` before they are stored, since a crash only has them counted again: what a
//! [`Route`] passes over, and the rejections of a request that [may be deferred](Request::may_defer).
//!
//! The times in rows, reads and statuses are [steady time](crate::clock). Those of events, dead letters and losses are
//! wall time.

use std::sync::Arc;

use crate::cause::{self, Cause};
use crate::event::{Event, EventId};
use crate::ledger::{Disposition, Loss, Losses, Tally};
use crate::time::Timestamp;

/// An event's position in a feed's log, from 1 and without gaps.
pub type Seq = u64;

/// An event's place in a subscription's queue, and the key of its row.
///
/// An event read from the log has its `seq` and turn 0. One that joins later (it was delayed, or redriven) takes the
/// next turn after the last rank given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank {
    pub seq: Seq,
    pub turn: u64,
}

impl Rank {
    const REDRIVEN_TURNS: u64 = 1 << 62;

    pub fn of(seq: Seq) -> Self {
        Self { seq, turn: 0 }
    }

    /// The key of a redriven dead letter's row, until it joins the queue.
    pub fn redriven(copy: u64) -> Self {
        Self { seq: 0, turn: Self::REDRIVEN_TURNS + copy }
    }

    pub fn next_turn(self) -> Self {
        Self { seq: self.seq, turn: self.turn + 1 }
    }
}

/// A hash of the value by which events are ordered. Events in one lane go one at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(pub i64);

impl Lane {
    /// Of an event that waits for no other.
    pub const NONE: Self = Self(0);
    /// Of the events that have an [`Ending`]. No value hashes to it.
    pub const SPENT: Self = Self(4);
}

/// The history of an event that has failed at least once.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Tries {
    /// Attempts spent, of `max_attempts`.
    pub attempts: u32,
    /// Failed tries, whether or not they spent an attempt.
    pub count: u32,
    pub last_at: Timestamp,
    pub retry_at: Timestamp,
    /// Its next try goes out with no other event.
    pub alone: bool,
    /// Another event has succeeded between or during this one's tries, so the fault is likely the event's own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub others_succeeded: bool,
    /// The last try's error as text, and its cause and HTTP status. Older releases stored only the text.
    pub error: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Set once the event is *spent*: it is never delivered again, and only waits to be ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Box<Ending>>,
}

/// What is still to be done with a spent event. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Ending {
    /// It becomes a dead letter, and is not discarded.
    pub is_kept: bool,
    pub copy_to: CopyTo,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyTo {
    Nowhere,
    /// The subscription's, whichever that is by then.
    DeadLetterTopic,
    /// A handler's own.
    Topic(String),
}

/// What the shelf keeps of an unfinished event. The event itself stays where it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub rank: Rank,
    pub seq: Seq,
    pub id: EventId,
    /// Set when the body is a redriven or replayed copy: the back end's number for it.
    pub copy: Option<u64>,
    pub lane: Lane,
    pub size: u64,
    /// Retention runs from here: the publish, or the redrive.
    pub born: Timestamp,
    /// When it became, or becomes, due.
    pub since: Timestamp,
    /// Set while the row is a *timer*: a delayed or redriven event that has not joined the queue yet. Only
    /// [`Reads::timers`] and [`Reads::find`] return it.
    pub timer: bool,
    pub tries: Option<Box<Tries>>,
}

impl Row {
    /// The row of an event just read from the log.
    pub fn fresh(seq: Seq, event: &Event) -> Self {
        Self {
            rank: Rank::of(seq),
            seq,
            id: event.id.clone(),
            copy: None,
            lane: Lane::NONE,
            size: event.size(),
            born: event.arrival(),
            since: event.deliver_at.unwrap_or(event.arrival()),
            timer: event.deliver_at.is_some(),
            tries: None,
        }
    }

    /// The row of a dead letter redriven at `now`.
    pub fn redriven(seq: Seq, copy: u64, event: &Event, now: Timestamp) -> Self {
        let rank = Rank::redriven(copy);
        Self { rank, copy: Some(copy), born: now, since: now, timer: true, ..Self::fresh(seq, event) }
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.tries.as_ref()?.ending.as_deref()
    }

    /// Whether the ledger counts it as `delayed`.
    pub fn is_delayed(&self) -> bool {
        self.timer && self.copy.is_none()
    }
}

/// An unfinished event with its row.
#[derive(Clone, Debug)]
pub struct Entry {
    pub row: Row,
    pub event: Arc<Event>,
}

/// Counts of unfinished events that have been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unfinished {
    pub events: u64,
    pub bytes: u64,
    /// Those for which [`Row::is_delayed`] holds.
    pub delayed: u64,
    /// Those with [`Row::tries`].
    pub tried: u64,
}

impl Unfinished {
    pub fn add(&mut self, row: &Row) {
        self.events += 1;
        self.bytes += row.size;
        self.delayed += u64::from(row.is_delayed());
        self.tried += u64::from(row.tries.is_some());
    }

    pub fn remove(&mut self, row: &Row) {
        let less = |count: u64, by: u64, name: &str| {
            count.checked_sub(by).unwrap_or_else(|| panic!("ledger: the count of unfinished {name} fell below zero"))
        };
        self.events = less(self.events, 1, "events");
        self.bytes = less(self.bytes, row.size, "bytes");
        self.delayed = less(self.delayed, row.is_delayed().into(), "delayed events");
        self.tried = less(self.tried, row.tries.is_some().into(), "tried events");
    }
}

impl std::ops::AddAssign for Unfinished {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.bytes += other.bytes;
        self.delayed += other.delayed;
        self.tried += other.tried;
    }
}

/// A position in the log: before event `seq`, after `bytes` bytes of bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    pub seq: Seq,
    pub bytes: u64,
}

/// How far the log reaches. The back end announces each change, which is what wakes a dispatcher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Past the last event; on a broker, as last measured.
    pub end: LogPosition,
    /// A read from below this `seq` returns at least one event. At most `end.seq`.
    pub readable: Seq,
    /// The last delayed event, or 0.
    pub last_delayed: Seq,
    /// A broker's counts are only a bound or an estimate.
    pub inexact: bool,
    /// Rises when the back end has changed the [`FeedStatus`] by itself, or the feed has failed. The dispatcher then
    /// sends a request to find out.
    pub revision: u64,
    pub limit: BrokerLimit,
}

/// What may make a broker drop a feed's unfinished events, beside the topic's retention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BrokerLimit {
    #[default]
    None,
    /// A limit on the topic's size, once about this many more events have been published.
    Room(u32),
    /// The broker does not say when it drops them.
    Unknown,
}

/// The state of a feed after a request, or on attaching.
#[derive(Clone, Debug, Default)]
pub struct FeedStatus {
    pub tally: Tally,
    /// All the feed's losses; `None` if they are as last reported.
    pub losses: Option<Losses>,
    /// Where the next read of the log starts.
    pub cursor: LogPosition,
    /// When the event at the cursor was published, if there is one.
    pub oldest_unread: Option<Timestamp>,
    /// The least `since` of the rows that are not timers.
    pub oldest_shelved: Option<Timestamp>,
    /// The least `since` of the timers.
    pub next_timer: Option<Timestamp>,
    /// Rows that the back end added by itself since the last status: on attaching all rows, and later redriven ones.
    pub added: Unfinished,
    /// The tally counts rejections that are not stored yet: see [`Request::may_defer`].
    pub has_deferred: bool,
}

/// What a dispatcher learns on attaching. No event is open: those that were are on the shelf, or back in the log.
#[derive(Clone, Debug, Default)]
pub struct InitialState {
    pub status: FeedStatus,
    pub extent: Extent,
    /// The highest rank of a row that is not a timer.
    pub last_rank: Option<Rank>,
}

/// A copy of an event that used up its attempts, or was parked.
#[derive(Clone, Debug, PartialEq)]
pub struct DeadLetter {
    pub event: Arc<Event>,
    pub attempts: u32,
    pub error: String,
    /// `None` for a letter of an older release whose text does not show it.
    pub cause: Option<Cause>,
    /// The HTTP status of the last answer, if there was one.
    pub status: Option<u16>,
    pub failed_at: Timestamp,
}

impl DeadLetter {
    /// A letter that was stored with its text alone. It gets the cause and status that the text shows.
    pub fn from_text(event: Arc<Event>, attempts: u32, error: String, failed_at: Timestamp) -> Self {
        let (cause, status) = cause::shown_by(&error);
        Self { event, attempts, error, cause, status, failed_at }
    }

    /// Takes the cause and status that were stored beside the text, if any were.
    pub fn with_stored_cause(self, cause: Option<Cause>, status: Option<u16>) -> Self {
        if cause.is_some() { Self { cause, status, ..self } } else { self }
    }
}

/// An unfinished event, as a [`Change`] names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventRef {
    pub seq: Seq,
    pub copy: Option<u64>,
    /// The key of its row; `None` while it is open.
    pub row: Option<Rank>,
}

impl EventRef {
    pub fn of(row: &Row, stored: bool) -> Self {
        Self { seq: row.seq, copy: row.copy, row: stored.then_some(row.rank) }
    }
}

#[derive(Clone, Debug)]
pub enum Change {
    /// An open event gets a row. The event comes along for back ends that cannot read it again.
    Shelve(Box<Entry>),
    /// The row whose key is `from` becomes `row`, perhaps with another rank.
    Rewrite { from: Rank, row: Box<Row> },
    /// The event leaves the backlog, and the tally counts it. Never [`Disposition::Dead`].
    Finish { event_ref: EventRef, disposition: Disposition },
    /// The event leaves the backlog as a dead letter.
    DeadLetter { event_ref: EventRef, letter: Box<DeadLetter> },
}

/// The rows of one lane with `after < rank <= through`, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneRead {
    pub lane: Lane,
    pub after: Rank,
    pub through: Rank,
    pub max: usize,
}

/// Says that from the feed's cursor up to `through`, only the events at `matches` are for it.
///
/// A read of the log returns just those, and moves the cursor to the next one that it does not return, or else to
/// `through`, even if it asks for none. What it passes over counts as `filtered` at once, and is never read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The position before each event, in order. Those behind the cursor are ignored.
    pub matches: Vec<LogPosition>,
    pub through: LogPosition,
    /// What lies before the first unread match is stored now, and not only with the next commit.
    pub must_store: bool,
}

impl Route {
    /// Leaves the part that lies from `cursor` to `end`.
    pub fn narrow(&mut self, cursor: LogPosition, end: LogPosition) {
        let through = if self.through.seq > end.seq { end } else { self.through };
        self.through = if through.seq > cursor.seq { through } else { cursor };
        let mut unread = cursor.seq..self.through.seq;
        self.matches.retain(|next| {
            let is_unread = unread.contains(&next.seq);
            if is_unread {
                unread.start = next.seq + 1;
            }
            is_unread
        });
    }

    /// The matches that a read of `max` events needs: one more, for its time.
    pub fn seqs_to_read(&self, max: usize) -> Vec<Seq> {
        self.matches.iter().take(max.saturating_add(1)).map(|position| position.seq).collect()
    }
}

/// What to read once the changes are durable. A count of 0 asks for nothing.
#[derive(Clone, Debug, Default)]
pub struct Reads {
    /// Events from the log's cursor, which become open.
    pub log: usize,
    /// Rows ranked after `queue_after`, in order.
    pub queue: usize,
    pub queue_after: Rank,
    pub lanes: Vec<LaneRead>,
    /// Timers with `since <= timers_until`, in the order of `since` and then rank.
    pub timers: usize,
    pub timers_until: Timestamp,
    /// Rows in the order of `since` and then rank.
    pub oldest: usize,
    pub find: Vec<EventId>,
    /// The highest rank given out. With it, the response's log starts with the copies that are waiting, ranked after it.
    pub copies_after: Option<Rank>,
    /// Added on the way to the back end, by whoever routes the feed.
    pub route: Option<Box<Route>>,
}

impl Reads {
    /// The log, the queue and the lanes together each stop once they have returned this many bytes of bodies.
    pub const BYTES_MAX: u64 = 4 * 1024 * 1024;

    pub fn is_empty(&self) -> bool {
        self.log == 0 && !self.touch_shelf()
    }

    pub fn touch_shelf(&self) -> bool {
        self.queue + self.timers + self.oldest > 0 || !self.lanes.is_empty() || !self.find.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Applied in order. One event may appear several times.
    pub changes: Vec<Change>,
    /// The runs that this request's [`Disposition::Lost`] changes make up, for [`Losses::record`].
    pub losses: Vec<Loss>,
    /// For each [`Change::DeadLetter`] in turn, the row that its event gets if the letter is refused.
    pub spent_rows: Vec<Row>,
    pub reads: Reads,
    /// If its changes only finish open events as filtered, the back end may count them and write nothing. It stores
    /// them with its next commit, or at the next request without this.
    pub may_defer: bool,
}

impl Request {
    pub fn letters(&self) -> impl Iterator<Item = &DeadLetter> {
        self.changes.iter().filter_map(|change| match change {
            Change::DeadLetter { letter, .. } => Some(&**letter),
            _ => None,
        })
    }

    /// Shelves as spent the events of those [letters](Self::letters) whose index `is_refused`, and returns their rows.
    pub fn put_off_letters(&mut self, is_refused: impl Fn(usize) -> bool) -> Vec<Row> {
        let letters = self.changes.iter_mut().filter(|change| matches!(change, Change::DeadLetter { .. }));
        let mut rows = Vec::new();
        for (index, (change, row)) in letters.zip(std::mem::take(&mut self.spent_rows)).enumerate() {
            let Change::DeadLetter { event_ref, letter } = change else { continue };
            if is_refused(index) {
                *change = match event_ref.row {
                    Some(from) => Change::Rewrite { from, row: Box::new(row.clone()) },
                    None => Change::Shelve(Box::new(Entry { row: row.clone(), event: letter.event.clone() })),
                };
                rows.push(row);
            }
        }
        rows
    }
}

/// Entries from the shelf.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub entries: Vec<Entry>,
    /// No further row matches the read. False if a limit stopped it first.
    pub complete: bool,
}

/// Where the back end has an event that was asked for by id.
#[derive(Clone, Debug)]
pub enum Found {
    /// Not in this feed: no such id, or from before the subscription began.
    Unknown,
    Unread {
        published_at: Timestamp,
    },
    Open,
    Shelved(Box<Entry>),
    Dead(Box<DeadLetter>),
    /// `None` where the back end kept no record of how: acknowledged or filtered on the embedded store.
    Finished(Option<Disposition>),
}

#[derive(Clone, Debug, Default)]
pub struct Response {
    pub status: FeedStatus,
    /// Rows are [`Row::fresh`], with `tries` where a broker kept them from before this attachment. They follow any
    /// redriven and replayed copies, which are open too.
    pub log: Vec<Entry>,
    pub queue: Batch,
    /// One for each of [`Reads::lanes`].
    pub lanes: Vec<Batch>,
    pub timers: Vec<Row>,
    pub oldest: Vec<Row>,
    /// One for each of [`Reads::find`].
    pub found: Vec<Found>,
    pub refused_letters: Option<Box<RefusedLetters>>,
}

/// A broker has taken a request's changes apart from some dead letters, whose events now have these rows.
#[derive(Clone, Debug)]
pub struct RefusedLetters {
    pub rows: Vec<Row>,
    /// The broker's own words, with no secret in them.
    pub reason: String,
}

/// Where a seek puts a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SeekTo {
    Earliest,
    Latest,
    /// The first event published at or after this time.
    Time(Timestamp),
    /// This event, inclusive.
    Id(EventId),
}
