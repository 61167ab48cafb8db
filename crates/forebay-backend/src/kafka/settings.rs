//! A topic's settings in Kafka's terms: what to create, and how what exists differs.

use std::time::Duration;

use forebay_core::diagnosis::Drift;
use forebay_core::settings::{Durability, TopicSettings};

use super::creation::{NewTopicSpec, prefer, prefer_records_of};
use super::ffi::{Config, TopicMetadata};
use super::internal_topics::is_internal;
use crate::{Error, Result, TopicSpec};

pub(super) const RETENTION: &str = "retention.ms";
/// Kafka's default is too small for an event of the default `max_event_size` with a key and attributes.
const MESSAGE_BYTES_MAX: usize = 8 * 1024 * 1024;
/// The Java client's, which every topic is likely to take.
const UNKNOWN_BATCH_BYTES: usize = 16 * 1024;
pub(super) const NAME_LENGTH_MAX: usize = 249;

pub(super) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

pub(super) fn check_name(name: &str) -> Result<()> {
    let why = if is_internal(name) {
        "Forebay keeps its own records there"
    } else if name.len() > NAME_LENGTH_MAX || !name.chars().all(is_name_character) || ["", ".", ".."].contains(&name) {
        "Kafka's names are 1 to 249 of A-Z a-z 0-9 . _ -"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("a Kafka topic cannot be called {name:?}: {why}. Set its broker_name to another")))
}

pub(super) fn partitions(settings: &TopicSettings) -> i32 {
    i32::try_from(settings.partitions).unwrap_or(i32::MAX)
}

/// As Kafka has it: milliseconds, or -1 for ever.
pub(super) fn retention_millis(retention: Option<Duration>) -> i64 {
    retention.map_or(-1, |retention| i64::try_from(retention.as_millis()).unwrap_or(i64::MAX))
}

pub(super) fn new_topic_spec(settings: &TopicSettings) -> NewTopicSpec {
    NewTopicSpec {
        partitions: partitions(settings),
        replicas: settings.replication_factor.map(|replicas| i32::try_from(replicas).unwrap_or(i32::MAX)),
        required: vec![
            ("cleanup.policy", "delete".into()),
            (RETENTION, retention_millis(settings.retention).to_string()),
        ],
        // A broker-wide retention.bytes would drop unread events by a rule that no setting of ours shows.
        preferred: vec![prefer_records_of(MESSAGE_BYTES_MAX), prefer("retention.bytes", "-1")],
    }
}

/// The broker's settings for a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TopicConfig {
    /// We may not read them, so the others say nothing.
    pub is_hidden: bool,
    pub retention: Option<Duration>,
    /// For each partition.
    pub retention_bytes: Option<u64>,
    pub compacted: bool,
    pub record_bytes_max: usize,
}

impl TopicConfig {
    pub fn new(config: Option<Config>) -> Self {
        let (is_hidden, config) = (config.is_none(), config.unwrap_or_default());
        let policy = |word: &str| config.get("cleanup.policy").is_some_and(|policy| policy.contains(word));
        let retention = config.get(RETENTION).and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
        Self {
            is_hidden,
            retention: retention.filter(|_| policy("delete")),
            retention_bytes: config
                .get("retention.bytes")
                .and_then(|max| max.parse().ok())
                .filter(|_| policy("delete")),
            compacted: policy("compact"),
            record_bytes_max: config.get("max.message.bytes").and_then(|max| max.parse().ok()).unwrap_or(usize::MAX),
        }
    }

    /// `max.message.bytes` is a limit on a whole batch.
    pub fn batch_bytes_max(&self) -> usize {
        if self.is_hidden { UNKNOWN_BATCH_BYTES } else { self.record_bytes_max }
    }

    /// Whether offsets may hold no record, though none has been seen not to.
    pub fn may_compact(&self) -> bool {
        self.compacted || self.is_hidden
    }
}

/// The stated settings that the broker does not have.
pub(super) fn drift(spec: &TopicSpec, metadata: TopicMetadata, config: TopicConfig) -> Vec<Drift> {
    let ours = &spec.settings;
    let span = |retention: Option<Duration>| match retention_millis(retention) {
        -1 => "forever".to_owned(),
        millis => humantime::format_duration(Duration::from_millis(millis.unsigned_abs())).to_string(),
    };
    let mut pairs = vec![("partitions", ours.partitions.to_string(), metadata.partitions.to_string())];
    if !config.is_hidden {
        pairs.push(("retention", span(ours.retention), span(config.retention)));
    }
    if let Some(replicas) = ours.replication_factor {
        pairs.push(("replication_factor", replicas.to_string(), metadata.replicas.to_string()));
    } else if ours.durability == Some(Durability::Replicated) && metadata.replicas < 2 {
        pairs.push(("durability", "replicated".into(), "one copy".into()));
    }
    let differing = pairs.into_iter().filter(|(key, ours, theirs)| ours != theirs && spec.stated_keys.contains(*key));
    differing.map(|(key, ours, theirs)| Drift { key: key.into(), ours, theirs }).collect()
}
