//! Events as the API lists them, and as `tail`, `trace` and `dlq` show them.

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay::{Attempt, Attributes, Timestamp};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::output::{fields, paragraphs};
use super::text::{counted, harmless, harmless_lines, or_dash, time};

#[derive(Deserialize)]
pub struct Page {
    pub events: Vec<ShownEvent>,
    pub next: Option<String>,
}

/// One type for every route, since serde cannot flatten a raw body into another.
#[derive(Deserialize)]
pub struct ShownEvent {
    pub id: String,
    pub topic: String,
    pub key: Option<String>,
    pub published_at: Timestamp,
    partition: u32,
    content_type: Option<String>,
    #[serde(default)]
    attributes: Attributes,
    #[serde(default, deserialize_with = "even_if_null")]
    data: Option<Box<RawValue>>,
    text: Option<String>,
    base64: Option<String>,
    /// Of a dead letter.
    pub attempts: Option<u32>,
    pub error: Option<String>,
    cause: Option<String>,
    status: Option<u16>,
    pub failed_at: Option<Timestamp>,
    /// Of a trace.
    #[serde(default)]
    pub subscriptions: Vec<SubscriptionState>,
}

/// Where an event stands with one subscription.
#[derive(Deserialize)]
pub struct SubscriptionState {
    pub name: String,
    pub state: String,
    pub in_flight: bool,
    pub attempts: u32,
    pub error: Option<String>,
    pub due_at: Option<Timestamp>,
    pub behind: Option<String>,
    #[serde(default)]
    pub history: Vec<Attempt>,
}

fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

impl ShownEvent {
    /// Not yet harmless.
    pub fn body(&self) -> String {
        match (&self.data, &self.text, &self.base64) {
            (Some(data), ..) => data.get().to_owned(),
            (_, Some(text), _) if !text.is_empty() => text.clone(),
            (_, _, Some(base64)) => {
                let bytes = BASE64_STANDARD.decode(base64).unwrap_or_default().len();
                format!("({}, in base64) {base64}", counted(bytes as u64, "byte"))
            }
            _ => "(empty)".into(),
        }
    }

    /// A dead letter's cause, followed by its status if it has one.
    pub fn cause(&self) -> Option<String> {
        let status = self.status.map(|status| format!(" {status}")).unwrap_or_default();
        self.cause.as_ref().map(|cause| format!("{cause}{status}"))
    }

    pub fn in_one_line(&self) -> String {
        harmless(&format!("{}  {}  {}  {}", time(self.published_at), self.id, or_dash(self.key.clone()), self.body()))
    }

    /// Every field, then the whole body.
    pub fn in_full(&self) -> String {
        let mut lines = vec![
            ("Id", self.id.clone()),
            ("Topic", format!("{}, partition {}", self.topic, self.partition)),
            ("Key", or_dash(self.key.clone())),
            ("Published", self.published_at.to_string()),
            ("Content type", or_dash(self.content_type.clone())),
        ];
        lines.extend(self.attributes.iter().map(|(name, value)| ("Attribute", format!("{name}={value}"))));
        lines.extend(self.failed_at.map(|time| ("Failed", time.to_string())));
        lines.extend(self.attempts.map(|attempts| ("Attempts", attempts.to_string())));
        lines.extend(self.cause().map(|cause| ("Cause", cause)));
        lines.extend(self.error.clone().map(|error| ("Error", error)));
        paragraphs([fields(lines), harmless_lines(&self.body())])
    }
}
