//! Publishing, one event or a batch.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;
use forebay::compute::{self, Subject};
use forebay::{Attributes, NewEvent, cloudevents, wire};
use forebay_core::event::{ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, BATCH_EVENTS_MAX};
use forebay_core::names::nearest;
use forebay_core::settings::parse_duration;
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, Method, StatusCode};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::shapes::{even_if_null, event_body};
use crate::http::forward::bounds_owner;
use crate::http::input::{self, DurationText, Object};
use crate::http::{Access, Answer, Call, Problem, Route, body, json_answer};

const REFUSALS: &[u16] = &[409, 415, 422, 429, 507];

pub fn routes() -> [Route; 2] {
    [
        Route::new(Method::POST, "/v1/topics/{topic}/events", Access::Publish, publish)
            .about(
                "publish",
                "Publish an event",
                "Answers once the event is as durable as its topic says. Each `Forebay-Attr-NAME` header becomes an \
                 attribute with the name in lower case. So do `traceparent`, `tracestate` and CloudEvents' `ce-*` \
                 headers, which are pushed under their own names. Header values are UTF-8. Those of `ce-*` are \
                 percent-decoded, and the others are kept as they are.",
            )
            .takes_event()
            .header("Forebay-Key", "Picks the partition and, by default, orders the event among those with this key.")
            .header("Idempotency-Key", "A second publish with this key, within `dedup_window`, stores nothing.")
            .header("Forebay-Delay", "How long until the event is due, such as `30s`.")
            .gives::<Published>(201, "Stored.")
            .gives::<Published>(200, "A duplicate: the id is the first event's.")
            .refuses(REFUSALS),
        Route::new(Method::POST, "/v1/topics/{topic}/batch", Access::Publish, publish_batch)
            .about(
                "publishBatch",
                "Publish a batch",
                "On the embedded store and PostgreSQL, all of the events are stored or none.",
            )
            .takes_batch::<Batch>()
            .gives::<PublishedBatch>(201, "Stored.")
            .refuses(REFUSALS),
    ]
}

#[derive(Serialize, ToSchema)]
struct Published<'a> {
    id: &'a str,
}

#[derive(Serialize, ToSchema)]
struct PublishedBatch<'a> {
    /// In the batch's order. A duplicate's is the first event's id.
    ids: Vec<&'a str>,
}

async fn publish(call: Arc<Call>) -> Answer {
    refuse_compression(&call.head.headers)?;
    if let Some(url) = bounds_owner(&call) {
        return Box::pin(call.app.peers.forward(&call, &url)).await;
    }
    let event = event_from_headers(&call.head.headers, call.body.clone())?;
    let published = call.app.engine.publish(&call.name, event).await?;
    let status = if published.duplicate { StatusCode::OK } else { StatusCode::CREATED };
    json_answer(status, &Published { id: &published.id })
}

async fn publish_batch(call: Arc<Call>) -> Answer {
    refuse_compression(&call.head.headers)?;
    if let Some(url) = bounds_owner(&call) {
        return Box::pin(call.app.peers.forward(&call, &url)).await;
    }
    let is_an_events = |name: &str| {
        matches!(name, "forebay-key" | "idempotency-key" | "forebay-delay") || name.starts_with("forebay-attr-")
    };
    if let Some(name) = call.head.headers.keys().find(|name| is_an_events(name.as_str())) {
        return Err(Problem::malformed(format!(
            "the header {name} is for one event; in a batch, set each event's field"
        )));
    }
    let request = call.body.clone();
    let subject = Subject::new("topic", &call.name);
    let mut events = compute::run(subject, request.len(), move || read_batch(&request)).await?;
    forebay::join_trace(&call.head.headers, &mut events);
    if let Some(last) = events.last_mut() {
        body::tie_to(&mut last.body, &call.body);
    }
    let published = call.app.engine.publish_batch(&call.name, events).await?;
    json_answer(StatusCode::CREATED, &PublishedBatch { ids: published.iter().map(|one| one.id.as_str()).collect() })
}

/// Consumers would get the compressed bytes with nothing to say so.
pub(super) fn refuse_compression(headers: &HeaderMap) -> Result<(), Problem> {
    match headers.get(CONTENT_ENCODING) {
        Some(encoding) if encoding != "identity" => Err(Problem::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "Content-Encoding is not supported: send the body uncompressed, or name its format in Content-Type",
        )),
        _ => Ok(()),
    }
}

fn event_from_headers(headers: &HeaderMap, body: Bytes) -> Result<NewEvent, Problem> {
    let mut event = NewEvent::new(body);
    for (name, value) in headers {
        let name = name.as_str();
        let wrong = |cause: &dyn fmt::Display| Problem::malformed(format!("the header {name}: {cause}"));
        let text = || str::from_utf8(value.as_bytes()).map_err(|_| wrong(&"its value is not UTF-8"));
        let repeated = match name {
            "content-type" => event.content_type.replace(text()?.into()).is_some(),
            "forebay-key" => event.key.replace(text()?.into()).is_some(),
            "idempotency-key" => event.idempotency_key.replace(text()?.into()).is_some(),
            "forebay-delay" => event.delay.replace(parse_duration(text()?).map_err(|error| wrong(&error))?).is_some(),
            _ => {
                if cloudevents::is_attribute(name) {
                    let value = cloudevents::decode(text()?).map_err(|cause| wrong(&cause))?;
                    add_attribute(&mut event.attributes, name, &value);
                } else if let Some(attribute) = attribute_name(name) {
                    add_attribute(&mut event.attributes, attribute, text()?);
                } else if let Some(right) = name.strip_prefix("forebay-").and_then(|end| nearest(end, ["key", "delay"]))
                {
                    return Err(wrong(&format_args!("it is unknown; did you mean forebay-{right}?")));
                }
                false
            }
        };
        if repeated {
            return Err(wrong(&"it is given twice"));
        }
    }
    Ok(event)
}

fn attribute_name(header: &str) -> Option<&str> {
    let keeps_its_name = header == "traceparent" || header == "tracestate";
    if keeps_its_name { Some(header) } else { header.strip_prefix("forebay-attr-") }
}

/// In HTTP, a repeated header means the list of its values.
fn add_attribute(attributes: &mut Attributes, name: &str, value: &str) {
    attributes.entry(name.into()).and_modify(|list| list.extend([",", value])).or_insert_with(|| value.into());
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Batch<'a> {
    #[serde(borrow, deserialize_with = "up_to_one_too_many")]
    #[schema(max_items = 10_000)]
    events: Vec<BatchEvent<'a>>,
}

/// An event to publish. Its body is in exactly one of `data`, `text` and `base64`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BatchEvent<'a> {
    /// The body, as JSON.
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    #[schema(value_type = Option<Value>)]
    data: Option<&'a RawValue>,
    /// The body, as text.
    text: Option<String>,
    /// The body, as any bytes.
    base64: Option<String>,
    #[schema(value_type = Option<String>)]
    key: Option<CompactString>,
    idempotency_key: Option<String>,
    delay: Option<DurationText>,
    #[schema(value_type = Option<String>)]
    content_type: Option<CompactString>,
    /// Names are put in lower case.
    #[serde(borrow)]
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    attributes: Option<&'a RawValue>,
}

/// Millions of tiny events fit in one request, and would take gigabytes once parsed.
fn up_to_one_too_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<BatchEvent<'de>>, D::Error> {
    struct Events;

    impl<'de> Visitor<'de> for Events {
        type Value = Vec<BatchEvent<'de>>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an array of events")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let mut events = Vec::new();
            while let Some(Object(event)) = items.next_element()? {
                events.push(event);
                if events.len() > BATCH_EVENTS_MAX {
                    return IgnoredAny.visit_seq(items).map(|_| events);
                }
            }
            Ok(events)
        }
    }

    deserializer.deserialize_seq(Events)
}

fn read_batch(body: &[u8]) -> Result<Vec<NewEvent>, Problem> {
    let problem = match input::json::<Batch>(body) {
        Ok(batch) => return batch.into_events(&|data| Bytes::copy_from_slice(data.as_bytes())),
        Err(problem) => problem,
    };
    let standard = with_standard_numbers(body).ok_or(problem)?;
    let as_sent = |data: &str| {
        let at = data.as_ptr().addr() - standard.as_ptr().addr();
        Bytes::copy_from_slice(&body[at..at + data.len()])
    };
    input::json::<Batch>(&standard)?.into_events(&as_sent)
}

/// A copy in which each `NaN` and `Infinity`, which Python writes, is a number of the same length. `None` if there
/// are none.
fn with_standard_numbers(json: &[u8]) -> Option<Vec<u8>> {
    let mut copy = None;
    for (at, _) in wire::outside_strings(json).filter(|(_, byte)| matches!(byte, b'N' | b'I')) {
        let Some(word) = [&b"NaN"[..], b"Infinity"].into_iter().find(|word| json[at..].starts_with(word)) else {
            continue;
        };
        let before = json[..at].strip_suffix(b"-").filter(|_| word != b"NaN").unwrap_or(&json[..at]);
        let starts_value = before.trim_ascii_end().last().is_some_and(|byte| b":,[".contains(byte));
        let ends_value = json[at + word.len()..].trim_ascii_start().first().is_some_and(|byte| b",]}".contains(byte));
        if !starts_value || !ends_value {
            return None;
        }
        copy.get_or_insert_with(|| json.to_vec())[at..at + word.len()].fill(b'1');
    }
    copy
}

/// Gives the body for the text of a `data` field.
type BodyOf<'a> = &'a dyn Fn(&str) -> Bytes;

impl Batch<'_> {
    fn into_events(self, body_of: BodyOf) -> Result<Vec<NewEvent>, Problem> {
        if self.events.len() > BATCH_EVENTS_MAX {
            return Err(Problem::too_large(format!("a batch holds at most {BATCH_EVENTS_MAX} events")));
        }
        let mut events = Vec::with_capacity(self.events.len());
        for (index, event) in self.events.into_iter().enumerate() {
            events.push(event.into_event(body_of).map_err(|problem| problem.within(format_args!("events[{index}]")))?);
        }
        Ok(events)
    }
}

impl BatchEvent<'_> {
    fn into_event(self, body_of: BodyOf) -> Result<NewEvent, Problem> {
        let (body, implied_type) = event_body(self.data, self.text, self.base64, body_of)?;
        let mut event = NewEvent::new(body);
        event.content_type = Some(self.content_type.unwrap_or(CompactString::const_new(implied_type)));
        event.key = self.key;
        event.idempotency_key = self.idempotency_key;
        event.delay = self.delay.map(|delay| delay.0);
        if let Some(attributes) = self.attributes {
            event.attributes = parse_attributes(attributes.get()).map_err(|problem| problem.within("attributes"))?;
        }
        Ok(event)
    }
}

/// Bounds them before they take memory; the engine applies the exact limit on their size.
fn parse_attributes(json: &str) -> Result<Attributes, Problem> {
    const ESCAPED_BYTES_MAX: usize = 8 * ATTRIBUTE_BYTES_MAX;
    let too_large =
        || Problem::too_large(format!("an event has at most {ATTRIBUTES_MAX}, of {ATTRIBUTE_BYTES_MAX} bytes in all"));
    if json.len() > ESCAPED_BYTES_MAX {
        return Err(too_large());
    }
    let attributes: Attributes =
        serde_json::from_str(json).map_err(|_| Problem::malformed("expected an object whose values are strings"))?;
    if attributes.len() > ATTRIBUTES_MAX { Err(too_large()) } else { Ok(attributes) }
}
