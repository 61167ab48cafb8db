use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::diagnosis::{Hazard, TopicState};
use forebay_core::dispatcher::Size;
use forebay_core::event::{Event, EventId, NewEvent, Published};
use forebay_core::feed::{Extent, InitialState, LogPosition, Request, Response, SeekTo, Seq};
use forebay_core::feed_state::FeedState;
use forebay_core::ledger::{Losses, Tally};
pub use forebay_core::ownership::Peer;
use forebay_core::ownership::{CLAIMS_AT_ONCE, Unchanged};
use forebay_core::repair::Repair;
use forebay_core::settings::{Start, TopicSettings};
use forebay_core::time::Timestamp;
use tokio::sync::watch;

use crate::outbox::Outbox;
use crate::repair::{Finished, LetterPage, LetterQuery, LetterReader, RepairStep};
use crate::{Error, Result};

/// A store or a broker. Building one never waits for the broker, and it reconnects unaided. No call on any of these
/// traits waits without a limit: an unreachable broker gives [`crate::Error::Unavailable`] within ten seconds.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Why the back end cannot be used now, from a check that runs in the background.
    fn problem(&self) -> Option<String>;

    /// How the broker is set up so that it can drop what Forebay keeps there, from the same check.
    fn hazard(&self) -> Option<Hazard> {
        None
    }

    /// Which of its limits keeps events from their consumers now. It never waits.
    fn limit_reached(&self) -> Option<Hazard> {
        None
    }

    /// Each subscription's backlog here as last stored, whichever server runs it. Only a shared back end with
    /// blocking bounds is asked.
    async fn backlogs(&self, subscriptions: &[&str]) -> Result<Vec<Size>> {
        Ok(vec![Size::default(); subscriptions.len()])
    }

    /// Opens a topic, creating it if it is missing and `spec.create` allows. Two servers may do so at once.
    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>>;

    /// How servers that share this back end agree on owners; `None` if it cannot be shared.
    fn coordinator(&self) -> Option<&dyn Coordinator>;

    /// Events that were published in a database's transactions; `None` if it is no such database.
    fn outbox(&self) -> Option<Arc<dyn Outbox>> {
        None
    }

    /// New connections log in with this, on the kinds that `BackendSettings::new_password` names.
    fn set_password(&self, _password: &forebay_core::settings::Secret) {}

    /// Stops background work and closes connections.
    async fn close(&self);
}

#[derive(Clone, Debug)]
pub struct TopicSpec {
    /// With `max_events` already taken from the subscriptions' `history` where the topic sets none.
    pub settings: TopicSettings,
    /// The keys in the topic's own table: all that may be applied to a topic that someone else created.
    pub own_keys: BTreeSet<String>,
    /// The keys that the user wrote, there or in `[defaults.topic]`.
    pub stated_keys: BTreeSet<String>,
    pub create: bool,
}

impl TopicSpec {
    /// The deadline to apply. Defaults never shorten the life of events in a topic that someone else created.
    pub fn retention(&self, created_by_us: bool) -> Option<Duration> {
        self.settings.retention.filter(|_| created_by_us || self.own_keys.contains("retention"))
    }
}

/// A slice of a longer list.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `after` that continues the list; `None` at its end.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// A topic can always be continued, but a loop that follows `next` must come to an end.
    #[doc(hidden)]
    pub fn ended_if_empty(mut self) -> Self {
        self.next.take_if(|_| self.items.is_empty());
        self
    }
}

/// A page stops early once its bodies reach this size.
pub const PAGE_BYTES_MAX: u64 = 8 * 1024 * 1024;

/// Which of a topic's events to list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Browse {
    FromStart,
    /// After a page's `next`.
    After(String),
    /// The newest ones, oldest first.
    Last,
}

#[async_trait]
pub trait Topic: Send + Sync {
    /// As last measured; never waits.
    fn state(&self) -> TopicState;

    /// Applies changed settings. Partitions never shrink: that is [`crate::Error::Invalid`].
    async fn configure(&self, spec: TopicSpec) -> Result<()>;

    /// Returns once the events are as durable as the topic says, and every attached feed's extent shows them.
    /// (A broker's feeds learn of them a moment later.) Dropping the future leaves the outcome unknown.
    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>>;

    /// Lists events without consuming them. `next` is set even at the end, to follow the topic from there.
    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>>;

    /// The cursor for [`Browse::After`] that starts at the first event published at or after `time`.
    async fn cursor_at(&self, time: Timestamp) -> Result<String>;

    /// As [`Self::browse`], for a search: `next` is `None` at the end. With a `key` it may leave out events that have
    /// another, and a page may then be empty though more follow.
    async fn scan(&self, from: Browse, _key: Option<&str>, limit: usize) -> Result<Page<Arc<Event>>> {
        self.browse(from, limit).await.map(Page::ended_if_empty)
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>>;

    /// Attaches a subscription's feed on this topic, creating it if it is new. Any earlier feed of this
    /// subscription and topic has been closed or dropped.
    async fn attach(&self, spec: FeedSpec) -> Result<Attached>;

    /// Creates the subscription on this topic without attaching it, so that events are kept for it from now on.
    async fn create_subscription(&self, spec: FeedSpec) -> Result<()>;

    /// Deletes a subscription's position, attempts and dead letters. Its feed has been closed.
    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()>;

    /// Deletes the topic; its feeds have been closed. On the embedded store their backlogs are counted as lost
    /// (`trimmed`), their tallies and dead letters stay, and this handle still attaches them.
    async fn delete(&self) -> Result<()>;

    /// The log's own extent, at a back end that [routes](forebay_core::capability::BackendKind::routes), as the next
    /// three methods need too. Once its `revision` has risen the channel may have ended, and commits may have been
    /// undone: ask for the channel again, and forget every position that was read before.
    fn extent(&self) -> Option<watch::Receiver<Extent>> {
        None
    }

    /// Up to `max` events from `from` on, as far as [`Self::extent`] reaches, and within a limit of bytes.
    async fn read(&self, _from: LogPosition, _max: usize) -> Result<LogSlice> {
        Err(cannot_route())
    }

    /// For each subscription, its feed on this topic as last committed, if it has one.
    async fn stored_feeds(&self, _subscriptions: &[&str]) -> Result<Vec<Option<StoredFeed>>> {
        Err(cannot_route())
    }

    /// Moves feeds that are not attached past events that are not for them, which count as filtered. It leaves a feed
    /// alone unless its lease holds and its cursor is in `from..to.seq`. An attachment of one that it moves is fenced.
    async fn pass_over(&self, _feeds: Vec<PassOver>) -> Result<()> {
        Err(cannot_route())
    }
}

fn cannot_route() -> Error {
    Error::Unsupported("only the embedded store and PostgreSQL route events".into())
}

/// Consecutive events of a log.
#[derive(Clone, Debug, Default)]
pub struct LogSlice {
    /// Before the first. It is later than was asked for if the log has been trimmed.
    pub start: LogPosition,
    pub events: Vec<Arc<Event>>,
}

/// What can be said of a feed without attaching it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredFeed {
    pub cursor: LogPosition,
    pub tally: Tally,
    pub losses: Losses,
    /// Something is open, shelved or under repair, or the feed is sealed.
    pub needs_worker: bool,
}

impl StoredFeed {
    pub(crate) fn new(state: &FeedState, losses: Losses, is_sealed_or_under_repair: bool) -> Self {
        let needs_worker = is_sealed_or_under_repair || state.has_open() || state.shelved.events > 0;
        Self { cursor: state.cursor, tally: state.tally, losses, needs_worker }
    }
}

/// No event from `from` up to `to` is for this subscription.
#[derive(Clone)]
pub struct PassOver {
    pub subscription: Arc<str>,
    pub lease: Option<Arc<dyn Lease>>,
    pub from: Seq,
    pub to: LogPosition,
}

#[derive(Clone)]
pub struct FeedSpec {
    pub subscription: String,
    /// Its consumer group's or queue's name at a broker, where the user chose one.
    pub group: Option<String>,
    pub start: Start,
    /// Embedded store only. The subscription has left this topic: its feed keeps its backlog, tally and dead
    /// letters, but its extent ends where the log ended when it was first attached so. Attached unsealed again, it
    /// goes on from where it is, counting what was trimmed meanwhile as lost.
    pub sealed: bool,
    /// Every request of this attachment has a [`Route`](forebay_core::feed::Route). Attaching then reads nothing of
    /// the log, and writes nothing unless events were left open.
    pub is_routed: bool,
    /// On a shared back end, this server's lease on the subscription. Nothing is settled once it has lapsed.
    pub lease: Option<Arc<dyn Lease>>,
}

impl FeedSpec {
    pub fn new(subscription: impl Into<String>, start: Start) -> Self {
        Self { subscription: subscription.into(), group: None, start, sealed: false, is_routed: false, lease: None }
    }
}

pub struct Attached {
    pub feed: Box<dyn Feed>,
    pub initial: InitialState,
    pub extent: watch::Receiver<Extent>,
}

/// One subscription on one topic; `forebay_core::feed` describes the protocol.
#[async_trait]
pub trait Feed: Send {
    /// Never waits for new events. After an error the feed is dead.
    async fn exchange(&mut self, request: Request) -> Result<Response>;

    /// Moves the subscription, durably. Unfinished events before the new position, and redriven ones, count as
    /// `skipped`. From there on, every event is unread and has no attempts. Dead letters stay. After a success, the
    /// feed must be attached afresh.
    async fn seek(&mut self, to: SeekTo) -> Result<()>;

    /// As [`Self::seek`], but it skips nothing and never moves ahead. Unfinished events before the new position, and
    /// redriven ones, stay as they are, with their attempts.
    async fn seek_back(&mut self, to: SeekTo) -> Result<()>;

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage>;

    /// Where dead letters can be read without the feed.
    fn letter_reader(&self) -> Option<Arc<dyn LetterReader>> {
        None
    }

    /// One answer for each id, which must be that of an event of the topic.
    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>>;

    /// As last stored, by this attachment or an earlier one.
    fn repairs(&self) -> Arc<[Repair]>;

    /// Takes the step and stores `repairs`, if given, in place of the feed's: as one write where the back end can, and
    /// else in that order. Says how many events it moved. The next response shows them.
    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64>;

    /// Lets go in good order, so that the next owner need not wait. Dropping a feed is as safe, only slower.
    async fn close(self: Box<Self>);
}

/// Gives each subscription one owner among the servers that share a broker.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// Says that the server at the URL `me` is alive and runs these `subscriptions`, and returns every server that
    /// has said so in the last ten seconds, this one included. Called about once a second, unless
    /// [`Self::unchanged`] has made it needless.
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>>;

    /// Renews the last announcement and says what is as it was, where a back end can tell that cheaply.
    async fn unchanged(&self, _me: &str) -> Result<Unchanged> {
        Ok(Unchanged::default())
    }

    /// How many claims may be under way.
    fn claims_at_once(&self) -> usize {
        CLAIMS_AT_ONCE
    }

    /// Takes the subscription for the server at `me` if no one holds it. A dead owner's lease ends within 12 s,
    /// or at once for a back end with its `server_id`.
    async fn claim(&self, subscription: &str, me: &str) -> Result<Claim>;
}

pub enum Claim {
    Owned(Arc<dyn Lease>),
    /// By the server at this URL, if the broker can tell.
    Held(Option<String>),
}

/// One server's ownership of one subscription. It renews itself until it is released or dropped.
#[async_trait]
pub trait Lease: Send + Sync {
    /// Whether it is safe to deliver now. Cheap, and judged on this machine's monotonic clock from when the last
    /// confirmed renewal was *sent*, so a process that was paused finds it false before another server can claim.
    /// Once false, it stays false.
    fn is_valid(&self) -> bool;

    /// Rises with each new owner; for fencing writes at brokers that can check it.
    fn epoch(&self) -> u64;

    /// The control value that the last owner saved, which says for example that the subscription is paused.
    fn control(&self) -> Option<String>;

    /// Keeps the control value, a short text, at the broker for later owners; `None` deletes it.
    async fn save_control(&self, control: Option<String>) -> Result<()>;

    async fn release(&self);
}
