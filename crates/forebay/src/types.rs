//! The arguments and answers of [`crate::Forebay`]'s methods.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use forebay_core::diagnosis::{Finding, SubscriptionStatus, TopicStatus};
use forebay_core::event::{Event, EventId};
use forebay_core::history::Attempt;
use forebay_core::repair::{ErrorGroup, RepairStatus};
use forebay_core::settings::{Config, Secret, SettingError};
use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};

/// The most events in one pull or page, and the most receipts or ids in one call.
pub const LIST_MAX: usize = 10_000;
/// The longest that a pull may wait.
pub const WAIT_MAX: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub data_dir: PathBuf,
    pub config: Config,
    /// The URL at which other servers on the same broker reach this one.
    pub advertise: Option<String>,
}

impl Options {
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self { data_dir: data_dir.into(), config: Config::default(), advertise: None }
    }

    /// Keeps definitions, and by default topics, in a store that servers can share: a PostgreSQL or Redis URL, or the
    /// name of one of `config.backends`. It changes `config`, so call it after setting that.
    pub fn with_store(mut self, store: &str) -> Result<Self, SettingError> {
        self.config.set_store(store).map(|()| self)
    }
}

/// Whether setting a topic or a subscription made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Created,
    Changed,
}

/// The answer of [`Forebay::rotate_secret`](crate::Forebay::rotate_secret).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RotatedSecret {
    pub signing_secret: Secret,
    /// Until then, pushes are also signed with the former secrets.
    pub overlap_ends_at: Timestamp,
}

/// One try of one event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    pub event: Arc<Event>,
    pub topic: Arc<str>,
    /// Starts at 1.
    pub attempt: u32,
    /// An earlier try is known to have failed, even if it spent no attempt.
    pub redelivered: bool,
    /// Settles a pulled event. Its text form is the HTTP API's receipt.
    pub receipt: Receipt,
}

/// Names one lease. It is stale once the lease ran out, and after a seek or a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub(crate) run: u64,
    pub(crate) ack_id: u64,
}

impl std::fmt::Display for Receipt {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:x}-{:x}", self.run, self.ack_id)
    }
}

impl From<&str> for Receipt {
    /// Text that was never a receipt gives one that is always stale.
    fn from(text: &str) -> Self {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let parts = text.split_once('-').and_then(|(run, ack_id)| Some((hex(run)?, hex(ack_id)?)));
        let (run, ack_id) = parts.unwrap_or_default();
        Self { run, ack_id }
    }
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Pull {
    /// By default the subscription's `batch_size`.
    pub max: Option<usize>,
    /// How long to wait for a first event.
    pub wait: Duration,
    /// By default the subscription's `timeout`.
    pub lease: Option<Duration>,
    /// Acknowledged, durably, before the pull answers.
    pub ack: Vec<Receipt>,
}

impl Pull {
    /// A pull that waits this long for a first event.
    pub fn waiting(wait: Duration) -> Self {
        Self { wait, ..Self::default() }
    }
}

/// How many of a call's receipts were good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settled {
    pub accepted: usize,
    pub stale: usize,
}

/// A copy of an event that used up its attempts, or was parked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    pub event: Arc<Event>,
    pub topic: Arc<str>,
    pub attempts: u32,
    pub error: String,
    /// `None` for a letter of an older release whose `error` does not show it.
    pub cause: Option<crate::Cause>,
    /// The HTTP status of the last answer, if there was one.
    pub status: Option<u16>,
    pub failed_at: Timestamp,
}

/// A subscription's dead letters, by how they failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The largest first.
    pub groups: Vec<ErrorGroup>,
    pub total: u64,
    /// When the counting began.
    pub as_of: Timestamp,
}

/// How to redrive, purge or replay.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepairOptions {
    /// Only counts the selection.
    pub dry_run: bool,
    /// If more are selected, nothing changes, and the error is a conflict.
    pub at_most: Option<u64>,
    /// The most events a second, for a redrive or a replay.
    pub rate: Option<f64>,
    /// For a redrive of exactly one id: replaces the event's body, for this subscription alone.
    pub body: Option<Bytes>,
    /// Of that body; by default the event's own.
    pub content_type: Option<String>,
}

impl RepairOptions {
    pub fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }

    /// At most this many events a second.
    pub fn at_rate(rate: f64) -> Self {
        Self { rate: Some(rate), ..Self::default() }
    }
}

/// What a redrive, a purge or a replay has done or begun.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repaired {
    pub selected: u64,
    /// Set if it goes on in the background.
    pub repair: Option<RepairStatus>,
    /// Set if a replay's range reaches back past what is kept: the time from which all its topics have their events.
    pub kept_since: Option<Timestamp>,
}

impl Repaired {
    pub(crate) fn of(selected: u64) -> Self {
        Self { selected, repair: None, kept_since: None }
    }
}

/// What a seek has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sought {
    pub status: SubscriptionStatus,
    /// The unfinished events that it passed over.
    pub skipped: u64,
}

/// Where one event stands with one subscription.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Whereabouts {
    pub subscription: String,
    /// The ledger count that it is in: `lag`, `pending`, `delayed`, `acked`, `filtered`, `skipped`, `discarded`,
    /// `lost` or `dead`. Also `finished` where it is not known how, `not-received` if the subscription began
    /// after it, and `unknown` if the subscription cannot be asked now.
    pub state: &'static str,
    pub in_flight: bool,
    /// Attempts spent.
    pub attempts: u32,
    pub error: Option<String>,
    /// When it is next tried, if it is delayed or waits for a retry.
    pub due_at: Option<Timestamp>,
    /// The unfinished event at the head of its key's queue, if it waits for that.
    pub behind: Option<EventId>,
    /// Its recorded tries, oldest first.
    pub history: Vec<Attempt>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trace {
    pub event: Arc<Event>,
    pub subscriptions: Vec<Whereabouts>,
}

/// What the probes report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Deliveries have been told to stop.
    pub draining: bool,
    /// A shared store has not been read yet, so nothing runs. Its entry in `backends` says why.
    pub starting: bool,
    /// Subscriptions whose worker has stopped looping.
    pub stuck_workers: Vec<String>,
    /// Every back end, `embedded` included, with its problem if it has one.
    pub backends: BTreeMap<String, Option<String>>,
}

/// Everything at one instant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    pub topics: Vec<TopicStatus>,
    /// Those that this server owns.
    pub subscriptions: Vec<SubscriptionStatus>,
    /// The others, each with its owner's URL.
    pub elsewhere: BTreeMap<String, String>,
    pub findings: Vec<Finding>,
    pub health: Health,
    /// Records that the history could not write since the start.
    pub history_dropped: u64,
}
