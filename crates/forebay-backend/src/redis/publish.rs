//! Appending to a topic's base stream. A batch goes in whole or not at all.

use forebay_core::capability::{BackendKind, Capability};
use forebay_core::event::{NewEvent, Published};
use forebay_core::settings::{Durability, TopicSettings};
use serde_json::json;

use super::connection::from_json;
use super::ids::{EntryId, Naming, Suffix};
use super::watch::Streams;
use super::{entry, keys, scripts};
use crate::{Error, Result};

/// Redis refuses an expiry that overflows its clock.
const WINDOW_MILLIS_MAX: u128 = 1 << 50;

pub async fn append(streams: &Streams, events: &[NewEvent]) -> Result<Vec<Published>> {
    let settings = &streams.spec().settings;
    if events.iter().any(|event| event.delay.is_some_and(|delay| !delay.is_zero())) {
        return Err(Error::Unsupported(BackendKind::Redis.refusal(Capability::Delay)));
    }
    if settings.durability == Some(Durability::Disk)
        && let Some(shortfall) = streams.server.durability.verified_shortfall().await?
    {
        let topic = &streams.topic;
        return Err(Error::Unavailable(format!(
            "the topic {topic} asks for durability = \"disk\", which its Redis does not give: {shortfall}"
        )));
    }
    if let Some(published) = add(streams, settings, events).await? {
        return Ok(published);
    }
    streams.ensure().await?;
    add(streams, settings, events).await?.ok_or_else(|| Error::TopicMissing(streams.topic.clone()))
}

/// `None` if the stream is missing.
async fn add(streams: &Streams, settings: &TopicSettings, events: &[NewEvent]) -> Result<Option<Vec<Published>>> {
    if events.is_empty() {
        return Ok(Some(Vec::new()));
    }
    if !settings.dedup_window.is_zero() && events.iter().any(|event| event.idempotency_key.is_some()) {
        return add_once(streams, settings, events).await;
    }
    let mut pipeline = redis::pipe();
    if events.len() > 1 {
        pipeline.atomic();
    }
    for event in events {
        pipeline.cmd("XADD").arg(&streams.keys[0]).arg(&["NOMKSTREAM", "*"]);
        for (name, value) in entry::fields(event, &settings.field) {
            pipeline.arg(&*name).arg(value);
        }
    }
    pipeline.cmd("GET").arg(keys::naming(&streams.keys[0]));
    let mut answers: Vec<Option<String>> = streams.server.durability.connection.pipeline(&pipeline).await?;
    let naming = answers.pop().flatten();
    let Some(entries) = answers.into_iter().map(|id| id?.parse().ok()).collect::<Option<Vec<EntryId>>>() else {
        return Ok(None);
    };
    let naming: Naming = match naming {
        Some(naming) => from_json(&naming)?,
        None => streams.naming().await?,
    };
    let published = |entry| Published { id: naming.event_id(entry, &Suffix::BASE), duplicate: false };
    Ok(Some(entries.into_iter().map(published).collect()))
}

async fn add_once(streams: &Streams, settings: &TopicSettings, events: &[NewEvent]) -> Result<Option<Vec<Published>>> {
    let entries: Vec<_> = events.iter().map(|event| entry::fields(event, &settings.field)).collect();
    let describe = |(event, fields): (&NewEvent, &Vec<_>)| {
        let seen = event.idempotency_key.as_ref().map(|key| keys::idempotency(&streams.keys[0], key));
        json!({ "seen": seen, "arguments": 2 * fields.len() })
    };
    let window = settings.dedup_window.as_millis().clamp(1, WINDOW_MILLIS_MAX).to_string();
    let request = json!({ "events": events.iter().zip(&entries).map(describe).collect::<Vec<_>>(), "window": window });
    let mut call = scripts::call(&scripts::PUBLISH, &streams.keys, request);
    for (name, value) in entries.iter().flatten() {
        call.arg(&**name).arg(value);
    }
    let answers: Option<Vec<(String, bool)>> = streams.server.durability.connection.run(&call).await?;
    Ok(answers
        .map(|answers| answers.into_iter().map(|(id, duplicate)| Published { id: id.into(), duplicate }).collect()))
}
