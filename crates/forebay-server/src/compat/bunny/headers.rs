//! `X-Bunny-*` headers and the attributes that they stand for, which RabbitMQ carries as properties.
//!
//! Node reads and writes a header's bytes as Latin-1, and so must its stand-in.

use forebay::{Attributes, Event};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::refusal::Refusal;

pub const IDENTITY: HeaderName = HeaderName::from_static("x-bunny-identity");
pub const TOKEN: HeaderName = HeaderName::from_static("x-bunny-token");
pub const MESSAGE_COUNT: HeaderName = HeaderName::from_static("x-bunny-message-count");
pub const FROM_QUEUE: HeaderName = HeaderName::from_static("x-bunny-from-queue");
pub const REDELIVERED: HeaderName = HeaderName::from_static("x-bunny-redelivered");
const PERSISTENT: HeaderName = HeaderName::from_static("x-bunny-persistent");

const MESSAGE_ID: (HeaderName, &str) = (HeaderName::from_static("x-bunny-messageid"), "message_id");
const CORRELATION_ID: (HeaderName, &str) = (HeaderName::from_static("x-bunny-correlationid"), "correlation_id");
const APP_ID: (HeaderName, &str) = (HeaderName::from_static("x-bunny-appid"), "app_id");
const PROPERTY_BYTES_MAX: usize = 255;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// An empty header counts as absent.
pub fn read(headers: &HeaderMap, name: &HeaderName) -> Option<String> {
    let value = headers.get(name).filter(|value| !value.is_empty())?;
    Some(value.as_bytes().iter().copied().map(char::from).collect())
}

/// Text that a header cannot hold is percent-encoded.
pub fn value(text: &str) -> HeaderValue {
    let latin: Option<Vec<u8>> = text.chars().map(|letter| u8::try_from(letter).ok()).collect();
    let exact = latin.and_then(|bytes| HeaderValue::from_bytes(&bytes).ok());
    let encoded = || HeaderValue::try_from(utf8_percent_encode(text, ESCAPED).to_string()).ok();
    exact.or_else(encoded).unwrap_or(HeaderValue::from_static(""))
}

/// What a publish request says about its message.
pub fn attributes(headers: &HeaderMap, message_id: String) -> Result<Attributes, Refusal> {
    let mut attributes = Attributes::from([(MESSAGE_ID.1.into(), message_id)]);
    for (header, attribute) in [CORRELATION_ID, APP_ID] {
        match read(headers, &header) {
            Some(text) if text.len() > PROPERTY_BYTES_MAX => {
                return Err(Refusal::BadHeader(format!("Header {header} is longer than {PROPERTY_BYTES_MAX} bytes")));
            }
            Some(text) => _ = attributes.insert(attribute.into(), text),
            None => {}
        }
    }
    if headers.get(PERSISTENT).is_some_and(|value| value == "false") {
        attributes.insert("delivery_mode".into(), "1".into());
    }
    Ok(attributes)
}

/// The headers that describe a message; `None` where it lacks the property.
pub fn describe(event: &Event) -> impl Iterator<Item = (HeaderName, Option<HeaderValue>)> {
    let properties = [MESSAGE_ID, CORRELATION_ID, APP_ID].into_iter();
    let properties =
        properties.map(|(header, attribute)| (header, event.attributes.get(attribute).map(|text| value(text))));
    properties.chain([(CONTENT_TYPE, event.content_type.as_deref().map(value))])
}
