//! The measurements that a monitor is given.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::refusals::RefusalView;
use crate::settings::{EngineSettings, Resolved, SubscriptionSettings, TopicSettings};
use crate::stats::Stats;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub engine: EngineSettings,
    pub topics: Vec<TopicView>,
    /// Those that this server owns; of the routed ones, only those whose turn it is.
    pub subscriptions: Vec<SubscriptionView>,
    /// Routed subscriptions that have been deleted, or are another server's now.
    pub gone: Vec<Arc<str>>,
    /// More routed subscriptions wait for their turn than one survey takes.
    pub has_more: bool,
    pub backends: Vec<BackendView>,
    pub disk: Option<DiskView>,
    /// The server was drained, and hands out nothing.
    pub draining: bool,
    pub refusals: Vec<RefusalView>,
    /// The subscriptions that are not monitored, among the names in `refusals`.
    pub unmonitored_refused: BTreeSet<Arc<str>>,
    pub unshared: Vec<UnsharedView>,
}

/// A back end that other servers use too, while this one's store is its own.
#[derive(Clone, Debug)]
pub struct UnsharedView {
    pub backend: String,
    pub other_servers: usize,
    /// Those on it that were made over HTTP or through the library, whoever owns them.
    pub subscriptions: Vec<Arc<str>>,
}

#[derive(Clone, Debug)]
pub struct SubscriptionView {
    pub name: Arc<str>,
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
    /// Whether the file declares it.
    pub declared: bool,
    /// Shared between surveys while nothing in it changes.
    pub stats: Arc<Stats>,
    /// How long its worker has been unresponsive, once that is long enough to call it stuck.
    pub stuck_for: Option<Duration>,
    pub last_restart: Option<Restart>,
    pub attach_failure: Option<AttachFailure>,
    pub watch: Watch,
}

/// Which surveys a subscription is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watch {
    #[default]
    Always,
    /// It is routed, and takes turns with the others that are.
    InTurn,
    /// It is routed, and sleeps with nothing waiting. It comes again only if the monitor asks, or it wakes.
    Settled,
}

/// Why a subscription cannot reach its place on one of its topics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AttachFailure {
    pub topic: String,
    /// The back end's own words, with no secret in them.
    pub reason: String,
}

/// A subscription broke one of Forebay's own invariants, and was started again from its store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restart {
    pub at: Timestamp,
    /// How many there have been since the server started.
    pub count: u64,
    pub invariant: Arc<str>,
}

/// What a back end knows of a topic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopicState {
    pub partitions: u32,
    /// The retention in force: on a broker, the broker's own. `None` is forever.
    pub retention: Option<Duration>,
    pub published: u64,
    pub events: u64,
    pub bytes: u64,
    pub last_published_at: Option<Timestamp>,
    /// Settings that differ at the broker.
    pub drift: Vec<Drift>,
    /// It was there once, and someone has deleted it at the broker.
    pub missing: bool,
    pub conditions: Vec<TopicCondition>,
}

/// Something at a topic's broker that keeps events from its subscriptions, or from the forecast. Times are stamps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TopicCondition {
    /// The broker does not let Forebay read the topic's settings.
    SettingsHidden,
    /// A producer's transaction holds back everything after its first record.
    OpenTransaction { partition: u32, since: Timestamp },
    /// The broker has records from this offset on, and hands over none.
    Unreadable { partition: u32, offset: u64, since: Timestamp },
    /// The topic's router cannot read the log.
    Unroutable { reason: String, since: Timestamp },
    /// Records that cannot be decoded were passed over.
    Damaged { partition: u32, first: u64, last: u64, reason: String, at: Timestamp },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drift {
    pub key: String,
    pub ours: String,
    pub theirs: String,
}

#[derive(Clone, Debug)]
pub struct TopicView {
    pub name: Arc<str>,
    pub resolved: Arc<Resolved<TopicSettings>>,
    pub declared: bool,
    pub created_at: Timestamp,
    /// Since when its oldest subscription exists.
    pub subscribed_at: Option<Timestamp>,
    /// Its routed subscriptions are listed only up to a limit.
    pub subscriptions: Arc<[String]>,
    pub unlisted_subscriptions: u64,
    /// How soon its subscriptions expect an event, since not all of them are surveyed.
    pub first_event_within: Option<Duration>,
    /// `None` until its back end has been reached, and while it is missing.
    pub state: Option<TopicState>,
    /// Its broker answers, and does not have it.
    pub missing: bool,
    pub outbox: OutboxView,
}

/// A topic's events from `forebay.publish`.
#[derive(Clone, Debug, Default)]
pub struct OutboxView {
    /// Committed, and not yet in the topic.
    pub staged: u64,
    /// How long the oldest has been so.
    pub stalled_for: Duration,
    /// Why the last try to relay them failed. Only the sequencer's server knows.
    pub error: Option<String>,
    /// Only of `forebay.refused`.
    pub last_refusal: Option<RefusedEvent>,
}

#[derive(Clone, Debug)]
pub struct RefusedEvent {
    pub topic: String,
    /// It may quote the event.
    pub reason: String,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub struct BackendView {
    pub name: String,
    /// Why it cannot be used, with no secret in it.
    pub error: Option<String>,
    pub hazard: Option<Hazard>,
    /// Which of its limits keeps events from their consumers.
    pub limit_reached: Option<Hazard>,
}

/// How a broker is set up so that it can drop what Forebay keeps there. Each field is a sentence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hazard {
    pub why: String,
    pub fix: String,
}

/// The file system under the data directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskView {
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// The size of the store's files.
    pub used_bytes: u64,
    /// Publishes are being refused for want of space.
    pub full: bool,
}
