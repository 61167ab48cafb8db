//! The event that a verified webhook becomes, and the count of what became of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::capability::BackendKind;
use crate::event::NewEvent;
use crate::json::Document;
use crate::settings::{Field, SourceSettings, Table};
use crate::time::Timestamp;

/// A source, with its webhooks since this server started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SourceStatus {
    pub name: String,
    pub topic: String,
    pub stored: u64,
    /// Those of `stored` that lack a field because its expression failed.
    pub incomplete: u64,
    pub duplicates: u64,
    pub refused: u64,
    #[schema(required)]
    pub last_stored_at: Option<Timestamp>,
    /// With its secrets masked.
    #[schema(value_type = Object)]
    pub settings: Table,
}

pub struct Webhook {
    /// The name of its source.
    pub source: String,
    /// By name in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Bytes,
}

pub struct Converted {
    pub event: NewEvent,
    /// For each stated expression that failed: its key, and why in words that quote nothing of the webhook.
    pub failures: Vec<(String, String)>,
}

impl Webhook {
    /// Whether [`Self::convert_within`] needs the parsed body.
    pub fn is_read_by(source: &SourceSettings) -> bool {
        let fields = [&source.key, &source.idempotency_key].into_iter().chain(source.attributes.values());
        fields.flatten().any(|field| field.expression.reads_data())
    }

    /// A field whose expression fails is left out: the sender would only send the same bytes again, and then give up.
    /// `kind` is that of the topic's back end. `None` if an expression needs more than `steps`.
    pub fn convert_within(
        &self,
        source: &SourceSettings,
        kind: Option<BackendKind>,
        data: Option<&Result<Document, String>>,
        steps: u64,
    ) -> Option<Converted> {
        let mut failures = Vec::new();
        let mut text_of = |key: &str, field: Option<&Field>| {
            let Some(field) = field else { return Some(None) };
            match field.expression.text_within(&self.headers, self.body.len(), data, steps)? {
                Ok(text) => Some(Some(text).filter(|text| !text.is_empty())),
                Err(why) => {
                    failures.extend((!field.is_default).then(|| (key.to_owned(), why)));
                    Some(None)
                }
            }
        };
        let mut event = NewEvent::new(self.body.clone());
        event.content_type = self.headers.get("content-type").map(|text| text.as_str().into());
        event.key = text_of("key", source.key.as_ref())?.map(Into::into);
        // Two senders to one topic may use the same ids. No name has a slash.
        let id = text_of("idempotency_key", source.idempotency_key_on(kind))?;
        event.idempotency_key = id.map(|id| format!("{}/{id}", self.source));
        for (name, field) in &source.attributes {
            let text = text_of(&format!("attributes.{name}"), field.as_ref())?;
            event.attributes.extend(text.map(|text| (name.clone(), text)));
        }
        Some(Converted { event, failures })
    }
}
