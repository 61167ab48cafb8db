//! Events, before and after a back end has stored them.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;

use crate::json::BYTE_ORDER_MARK;
use crate::time::Timestamp;

pub const KEY_BYTES_MAX: usize = 1024;
/// The names and values of one event's attributes, with its content type.
pub const ATTRIBUTE_BYTES_MAX: usize = 16 * 1024;
pub const ATTRIBUTES_MAX: usize = 64;
pub const BATCH_EVENTS_MAX: usize = 10_000;
pub const BATCH_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Opaque, the same on every delivery, and never reused.
pub type EventId = CompactString;

pub type Attributes = BTreeMap<String, String>;

/// An event to publish.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NewEvent {
    pub body: Bytes,
    pub content_type: Option<CompactString>,
    pub key: Option<CompactString>,
    /// A second publish with this key, within the topic's `dedup_window`, stores nothing.
    pub idempotency_key: Option<String>,
    pub delay: Option<Duration>,
    pub attributes: Attributes,
}

impl NewEvent {
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    /// An event whose body is `data` as JSON.
    pub fn json(data: &impl serde::Serialize) -> serde_json::Result<Self> {
        Ok(Self::new(serde_json::to_vec(data)?).with_content_type("application/json"))
    }

    pub fn with_content_type(mut self, content_type: &str) -> Self {
        self.content_type = Some(content_type.into());
        self
    }

    pub fn with_key(mut self, key: &str) -> Self {
        self.key = Some(key.into());
        self
    }

    pub fn with_idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.idempotency_key = Some(key.into());
        self
    }

    pub fn with_delay(mut self, delay: Duration) -> Self {
        self.delay = Some(delay);
        self
    }

    pub fn with_attribute(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }

    /// The event as a back end holds it once it has an id.
    #[doc(hidden)]
    pub fn stored(self, id: EventId, partition: u32, published_at: Timestamp) -> Event {
        Event {
            id,
            partition,
            partitions: 0,
            key: self.key,
            content_type: self.content_type,
            attributes: self.attributes,
            body: self.body,
            published_at,
            arrived_at: None,
            deliver_at: self.delay.filter(|delay| !delay.is_zero()).map(|delay| published_at + delay),
        }
    }
}

/// A stored event.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Event {
    pub id: EventId,
    pub partition: u32,
    /// How many partitions its topic had when it was published; 0 where the back end does not record that.
    pub partitions: u32,
    pub key: Option<CompactString>,
    pub content_type: Option<CompactString>,
    pub attributes: Attributes,
    pub body: Bytes,
    pub published_at: Timestamp,
    /// When a delayed event becomes due.
    pub deliver_at: Option<Timestamp>,
    /// When it reached its broker, if its producer stamped it with an earlier time.
    #[doc(hidden)]
    pub arrived_at: Option<Timestamp>,
}

impl Event {
    /// What the event counts for in `max_bytes` and `max_backlog_bytes`: its body.
    pub fn size(&self) -> u64 {
        self.body.len() as u64
    }

    /// Its deadlines and its age run from here.
    #[doc(hidden)]
    pub fn arrival(&self) -> Timestamp {
        self.arrived_at.unwrap_or(self.published_at)
    }

    /// The body, parsed as JSON. It may start with a byte-order mark.
    pub fn data<'a, T: serde::Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(self.body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.body))
    }

    /// A fresh event with the same content, due at once.
    pub fn copy(&self) -> NewEvent {
        NewEvent {
            content_type: self.content_type.clone(),
            key: self.key.clone(),
            attributes: self.attributes.clone(),
            ..NewEvent::new(self.body.clone())
        }
    }
}

/// The answer to a publish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Published {
    pub id: EventId,
    /// The idempotency key was known: nothing was stored, and `id` is the first event's.
    pub duplicate: bool,
}
