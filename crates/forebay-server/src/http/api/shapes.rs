//! Shapes that several routes share. Events are written by [`forebay::wire`]; their types here only describe that.

use std::collections::BTreeMap;

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use forebay::compute::{self, Subject};
use forebay::{Applied, Page, Timestamp, wire};
use forebay_core::settings::key::Key;
use forebay_core::settings::keys;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::openapi::schema::{AdditionalProperties, SchemaType};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::http::{Answer, Problem, json_answer, raw_json_answer};

/// An event. Its body is in exactly one of `data`, `text` and `base64`.
#[derive(ToSchema)]
#[expect(dead_code)]
pub struct Event {
    id: String,
    topic: String,
    partition: u32,
    #[schema(required)]
    key: Option<String>,
    published_at: Timestamp,
    #[schema(required)]
    content_type: Option<String>,
    attributes: BTreeMap<String, String>,
    /// The body, when it is JSON.
    data: Option<Value>,
    /// The body, when it is other UTF-8.
    #[schema(nullable = false)]
    text: Option<String>,
    /// Any other body.
    #[schema(nullable = false)]
    base64: Option<String>,
}

pub struct TopicSettings;
pub struct SubscriptionSettings;

impl ToSchema for TopicSettings {}
impl ToSchema for SubscriptionSettings {}

impl PartialSchema for TopicSettings {
    fn schema() -> RefOr<Schema> {
        settings_schema("topics", keys::TOPIC)
    }
}

impl PartialSchema for SubscriptionSettings {
    fn schema() -> RefOr<Schema> {
        settings_schema("subscriptions", keys::SUBSCRIPTION)
    }
}

fn settings_schema<S>(section: &str, keys: &[Key<S>]) -> RefOr<Schema> {
    keys_schema(format!("The keys of a `[{section}.NAME]` table. `${{VAR}}` is not expanded."), keys).into()
}

pub fn keys_schema<S>(about: String, keys: &[Key<S>]) -> ObjectBuilder {
    let table = ObjectBuilder::new()
        .description(Some(about))
        .additional_properties(Some(AdditionalProperties::FreeForm(false)));
    let value = |key: &Key<S>| any_value(format!("{} Takes {}.", key.meaning, (key.takes)()));
    keys.iter().fold(table, |table, key| table.property(key.name, value(key)))
}

/// It has no type, since most keys take several: a number may also be given as text.
pub fn any_value(about: String) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(SchemaType::AnyValue).description(Some(about))
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Base64,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct EncodingQuery {
    /// `base64` gives the body in that form, whatever it is.
    #[param(inline)]
    pub encoding: Option<Encoding>,
}

/// An event's body from its one field, with the content type which that field implies.
pub fn event_body(
    data: Option<&RawValue>,
    text: Option<String>,
    base64: Option<String>,
    bytes_of: impl FnOnce(&str) -> Bytes,
) -> Result<(Bytes, &'static str), Problem> {
    Ok(match (data, text, base64) {
        (Some(data), None, None) if wire::is_too_deep(data.get()) => {
            let detail = format!("data is nested more than {} deep; send it as text", wire::DEPTH_MAX);
            return Err(Problem::malformed(detail));
        }
        (Some(data), None, None) => (bytes_of(data.get()), "application/json"),
        (None, Some(text), None) => (text.into(), "text/plain; charset=utf-8"),
        (None, None, Some(base64)) => {
            let bytes = BASE64_STANDARD.decode(base64).map_err(|error| Problem::malformed(error).within("base64"))?;
            (bytes.into(), "application/octet-stream")
        }
        _ => return Err(Problem::malformed("give the body in exactly one of data, text and base64")),
    })
}

/// For `data`, where `null` is a body like any other.
pub fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

/// `name` is the topic's or the subscription's.
pub async fn page_answer<T: Send + 'static>(
    name: &str,
    page: Page<T>,
    body_bytes: fn(&T) -> usize,
    write_fields: impl Fn(&mut Vec<u8>, &T) + Send + 'static,
) -> Response {
    // Room for base64 and the other fields, since growing would hold the answer twice.
    let bytes = page.items.iter().map(|item| body_bytes(item) / 3 * 4 + 512).sum();
    let write = move |out: &mut Vec<u8>| {
        out.reserve(bytes);
        out.extend_from_slice(b"\"events\":");
        wire::write_objects(out, &page.items, write_fields);
        wire::write_field(out, "next", &page.next);
    };
    compute::run(Subject::new("page", name), bytes, move || object_answer(write)).await
}

pub fn object_answer(write_fields: impl FnOnce(&mut Vec<u8>)) -> Response {
    let mut out = vec![b'{'];
    write_fields(&mut out);
    out.push(b'}');
    raw_json_answer(StatusCode::OK, out)
}

/// An answer that holds a secret, which no cache may keep.
pub fn secret_answer(value: &impl Serialize) -> Answer {
    let mut answer = json_answer(StatusCode::OK, value)?;
    answer.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(answer)
}

pub fn applied_status(applied: Applied) -> StatusCode {
    match applied {
        Applied::Created => StatusCode::CREATED,
        Applied::Changed => StatusCode::OK,
    }
}
