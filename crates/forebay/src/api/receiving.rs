//! Taking in webhooks.

use std::collections::BTreeMap;

use bytes::Bytes;
use forebay_backend::clock;
use forebay_core::diagnosis::{Party, RefusalReason};
use forebay_core::webhook::{Converted, Webhook};
use http::HeaderMap;
use parking_lot::Mutex;

use super::Forebay;
use crate::compute::{self, Effort, Piece, Subject};
use crate::signatures::verify_webhook;
use crate::{Error, Published, Result, SourceStatus};

/// Only sources of the configuration are counted, so callers cannot make it grow.
pub(super) type SourceCounts = Mutex<BTreeMap<String, SourceStatus>>;

impl Forebay {
    /// Verifies a webhook as the configuration's source of that name says, and publishes its bytes to the source's
    /// topic. One that is forged or stale is [`Error::Unverified`], and stores nothing.
    pub async fn receive(&self, source: &str, headers: &HeaderMap, body: Bytes) -> Result<Published> {
        let config = self.config();
        // The sender is unknown so far, and is told no other source's name.
        let settings = config.sources.get(source).ok_or_else(|| Error::NotFound("there is no such source".into()))?;
        let (topic, subject) = (&settings.topic, Subject::new("source", source));

        let verifying = {
            let (config, source, headers, body) = (config.clone(), source.to_owned(), headers.clone(), body.clone());
            move || verify_webhook(&config.sources[&source], clock::now(), &headers, &body)
        };
        if let Err(error) = compute::run(subject, body.len(), verifying).await {
            self.note_refused_webhook(source, error.refusal_reason(), &error.to_string());
            return Err(error);
        }

        let kind = self.parts.topics.existing(topic).map(|topic| topic.kind).or_else(|| config.declared_kind(topic));
        let (webhook, shared) = (Webhook { source: source.into(), headers: as_text(headers), body }, config.clone());
        let converting = move |effort: Effort| {
            let settings = &shared.sources[&webhook.source];
            let data = if Webhook::is_read_by(settings) { Some(effort.parse(&webhook.body)?) } else { None };
            webhook.convert_within(settings, kind, data.as_deref(), effort.steps())
        };
        let piece = move |effort| converting(effort).map_or(Piece::TooLarge, Piece::Done);
        let Converted { event, failures } = compute::run_pieces(subject, piece).await;
        let published = self.publish(topic, event).await;
        self.count_webhook(source, |counts| match &published {
            Err(_) => counts.refused += 1,
            Ok(Published { duplicate: true, .. }) => counts.duplicates += 1,
            Ok(_) => {
                counts.stored += 1;
                counts.incomplete += u64::from(!failures.is_empty());
                counts.last_stored_at = Some(clock::now());
            }
        });
        let published = published?;
        for (field, why) in failures.iter().filter(|_| !published.duplicate) {
            tracing::warn!(source, id = &*published.id, "the webhook is stored without its {field}: {why}");
        }
        Ok(published)
    }

    /// The configuration's sources, by name.
    pub fn sources(&self) -> Vec<SourceStatus> {
        let (config, counts) = (self.config(), self.parts.source_counts.lock().clone());
        let statuses = config.sources.iter().map(|(name, source)| {
            let mut status = counts.get(name).cloned().unwrap_or_default();
            (status.name, status.topic, status.settings) = (name.clone(), source.topic.clone(), source.shown());
            status
        });
        statuses.collect()
    }

    /// A webhook was turned away before it came to be published.
    #[doc(hidden)]
    pub fn note_refused_webhook(&self, source: &str, reason: RefusalReason, detail: &str) {
        if let Some(settings) = self.config().sources.get(source) {
            self.count_webhook(source, |counts| counts.refused += 1);
            self.note_refusal(Party::Producer, &settings.topic, reason, &format!("at the source {source}, {detail}"));
        }
    }

    fn count_webhook(&self, source: &str, count: impl FnOnce(&mut SourceStatus)) {
        count(self.parts.source_counts.lock().entry(source.into()).or_default());
    }
}

/// In HTTP, a repeated header means the list of its values.
fn as_text(headers: &HeaderMap) -> BTreeMap<String, String> {
    let joined = |name| {
        let values = headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        values.collect::<Vec<_>>().join(", ")
    };
    headers.keys().map(|name| (name.as_str().to_owned(), joined(name))).collect()
}
