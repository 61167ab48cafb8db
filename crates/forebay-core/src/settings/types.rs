//! Resolved settings. Each `Default` is the documented default.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::{AttributeGlobs, FurtherSecret};
use crate::capability::BackendKind;
use crate::filter::Filter;
use crate::matching::Match;
use crate::memory::{EVENTS_IN_MEMORY_MIN, MAX_MEMORY_DEFAULT};
use crate::networks::TargetNetworks;
use crate::order::OrderBy;
use crate::retry::RetryPolicy;

/// The back end that always exists.
pub const EMBEDDED: &str = "embedded";
/// A subscription's keys that are shown masked, wholly or in part.
pub(crate) const SECRET_KEYS: [&str; 3] = ["target", "headers", "signing_secret"];

/// Text that is never printed, logged or served.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(super::MASK)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CreateTopics {
    Any,
    Declared,
    Never,
}

/// The keys of `[server]` that govern delivery rather than listening.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EngineSettings {
    /// The name of a back end; [`super::Config::set_store`] also takes a URL.
    pub store: String,
    pub create_topics: CreateTopics,
    pub publish_timeout: Duration,
    pub shutdown_grace: Duration,
    pub rate_window: Duration,
    /// `None` for a quarter of the limit on open files.
    pub max_push_connections: Option<u32>,
    /// Where the subscriptions that the configuration does not declare may push; `None` for anywhere.
    pub target_networks: Option<TargetNetworks>,
    /// The `http` URL of a proxy for pushes, which may hold a password.
    pub proxy: Option<Secret>,
    /// The domains, addresses and CIDR ranges that are pushed to directly.
    pub no_proxy: Vec<String>,
    pub max_event_size: u64,
    /// In bytes. By default 512 MiB, or 32 times `max_event_size` if that is more.
    pub max_memory: Option<u64>,
    pub record_retention: Duration,
    pub record_max_bytes: u64,
}

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            store: EMBEDDED.into(),
            create_topics: CreateTopics::Any,
            publish_timeout: Duration::from_secs(5),
            shutdown_grace: Duration::from_secs(25),
            rate_window: Duration::from_secs(60),
            max_push_connections: None,
            target_networks: None,
            proxy: None,
            no_proxy: Vec::new(),
            max_event_size: 1024 * 1024,
            max_memory: None,
            record_retention: Duration::from_secs(7 * 86_400),
            record_max_bytes: 1 << 30,
        }
    }
}

impl EngineSettings {
    /// `max_memory`, or its default.
    pub fn memory_budget(&self) -> u64 {
        self.max_memory.unwrap_or(MAX_MEMORY_DEFAULT.max(self.max_event_size.saturating_mul(EVENTS_IN_MEMORY_MIN)))
    }
}

/// A `[backends.NAME]` table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BackendSettings {
    pub kind: BackendKind,
    pub url: Secret,
    /// The table's other keys, as text. Kafka's are librdkafka's own, such as `sasl.username`.
    pub options: BTreeMap<String, Secret>,
}

impl BackendSettings {
    pub fn new(kind: BackendKind, url: Secret) -> Self {
        Self { kind, url, options: BTreeMap::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    Memory,
    Disk,
    Replicated,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TopicSettings {
    pub backend: String,
    /// `None` takes the back end's default.
    pub durability: Option<Durability>,
    pub replication_factor: Option<u32>,
    pub partitions: u32,
    /// `None` is forever.
    pub retention: Option<Duration>,
    pub max_events: Option<u64>,
    pub max_bytes: Option<u64>,
    pub dedup_window: Duration,
    /// A JSON Schema document.
    pub schema: Option<serde_json::Value>,
    pub expect_every: Option<Duration>,
    /// Redis: the entry's field that holds the body.
    pub field: String,
    /// Redis: a set that lists keys, each with a stream `TOPIC:KEY` that belongs to this topic.
    pub key_index: Option<String>,
    /// RabbitMQ: the topic is the queue of its name, not an exchange.
    pub queue: bool,
    /// The topic's name at the broker, where it differs.
    pub broker_name: Option<String>,
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self {
            backend: EMBEDDED.into(),
            durability: None,
            replication_factor: None,
            partitions: 6,
            retention: Some(Duration::from_secs(7 * 86_400)),
            max_events: None,
            max_bytes: None,
            dedup_window: Duration::from_secs(86_400),
            schema: None,
            expect_every: None,
            field: "data".into(),
            key_index: None,
            queue: false,
            broker_name: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    Earliest,
    Latest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    Block,
    DropOldest,
    DropNewest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    Strict,
    Latest,
}

/// Which tries the history keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecordAttempts {
    /// Every failed try, and the try that ends them.
    Failures,
    All,
    None,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SubscriptionSettings {
    pub topics: Vec<String>,
    /// An `http` or `https` URL, which may hold a password.
    pub target: Option<Secret>,
    pub headers: BTreeMap<String, Secret>,
    /// `whsec_` and base64, as Standard Webhooks has it.
    pub signing_secret: Option<Secret>,
    /// The rest of the key's list.
    pub further_signing_secrets: Box<[FurtherSecret]>,
    /// `None` for all.
    pub forward_attributes: Option<AttributeGlobs>,
    /// A PEM file of certificate authorities to trust for the target, beside the system's.
    pub target_ca: Option<std::path::PathBuf>,
    pub profile: Option<String>,
    /// The consumer group's or queue's name at a broker, where it is not the subscription's.
    pub group: Option<String>,
    pub start: Start,
    /// The key `match`. It is applied before `filter`.
    pub matching: Option<Match>,
    pub filter: Option<Filter>,
    pub order_by: OrderBy,
    /// `None` takes the default of the way it is consumed: see [`Self::concurrency_for`].
    pub concurrency: Option<u32>,
    pub adaptive: bool,
    pub batch_size: u32,
    pub push_batch: u32,
    /// Events a second.
    pub rate_limit: Option<f64>,
    pub timeout: Duration,
    pub retry: RetryPolicy,
    /// 0 turns the breaker off.
    pub breaker_threshold: u32,
    /// The wait before a probe if it was stated. Otherwise the wait starts at a second, and doubles up to this.
    pub breaker_reset: Duration,
    pub breaker_reset_is_stated: bool,
    pub disable_after: Option<Duration>,
    pub disable_on: Box<[u16]>,
    pub max_backlog: Option<u64>,
    pub max_backlog_bytes: Option<u64>,
    pub overflow: Overflow,
    pub max_backlog_age: Option<Duration>,
    pub absent_after: Duration,
    pub resume: Resume,
    pub expire_after: Option<Duration>,
    pub stall_after: Duration,
    pub history: Option<u64>,
    pub record_attempts: RecordAttempts,
    pub log_deliveries: bool,
    pub labels: BTreeMap<String, String>,
    /// False for an endpoint that is someone else's to mend.
    pub monitored: bool,
}

/// How a subscription's events reach its consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    Push,
    Pull,
    Handler,
}

impl SubscriptionSettings {
    /// Whether a consumer that has been away for this long counts as absent.
    pub fn is_absence(&self, away: Duration) -> bool {
        away >= self.absent_after
    }

    pub fn concurrency_for(&self, mode: Mode) -> u32 {
        self.concurrency.unwrap_or(if mode == Mode::Pull { 10_000 } else { 32 })
    }

    /// Whether a `match` or a `filter` may reject events.
    pub fn filters(&self) -> bool {
        self.matching.is_some() || self.filter.is_some()
    }

    /// Whether `match`, if there is one, accepts the event.
    pub fn matches(&self, event: &crate::event::Event) -> bool {
        self.matching.as_ref().is_none_or(|rule| rule.accepts(event))
    }

    /// Whether the backlog has a bound, by count or by size.
    pub fn is_bounded(&self) -> bool {
        self.max_backlog.is_some() || self.max_backlog_bytes.is_some()
    }

    /// Whether a full backlog refuses publishes.
    pub fn blocks_publishers(&self) -> bool {
        self.overflow == Overflow::Block && self.is_bounded()
    }

    /// How it is consumed, unless a handler takes its events.
    pub(crate) fn mode(&self) -> Mode {
        if self.target.is_some() { Mode::Push } else { Mode::Pull }
    }

    /// The keys that are shown masked, and differ in `new`.
    pub(crate) fn changed_secrets(&self, new: &Self) -> Vec<&'static str> {
        let differ =
            [self.target != new.target, self.headers != new.headers, self.signing_secrets().ne(new.signing_secrets())];
        SECRET_KEYS.into_iter().zip(differ).filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}

impl Default for SubscriptionSettings {
    fn default() -> Self {
        Self {
            topics: Vec::new(),
            target: None,
            headers: BTreeMap::new(),
            signing_secret: None,
            further_signing_secrets: Box::default(),
            forward_attributes: None,
            target_ca: None,
            profile: None,
            group: None,
            start: Start::Earliest,
            matching: None,
            filter: None,
            order_by: OrderBy::Key,
            concurrency: None,
            adaptive: false,
            batch_size: 100,
            push_batch: 1,
            rate_limit: None,
            timeout: Duration::from_secs(30),
            retry: RetryPolicy::default(),
            breaker_threshold: 10,
            breaker_reset: Duration::from_secs(60),
            breaker_reset_is_stated: false,
            disable_after: None,
            disable_on: Box::default(),
            max_backlog: None,
            max_backlog_bytes: None,
            overflow: Overflow::Block,
            max_backlog_age: None,
            absent_after: Duration::from_secs(60),
            resume: Resume::Strict,
            expire_after: None,
            stall_after: Duration::from_secs(600),
            history: None,
            record_attempts: RecordAttempts::Failures,
            log_deliveries: false,
            labels: BTreeMap::new(),
            monitored: true,
        }
    }
}
