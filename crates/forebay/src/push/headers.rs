//! An event's description as request headers.

use std::borrow::Cow;
use std::fmt::Write;

use compact_str::CompactString;
use forebay_core::time::Timestamp;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::Delivery;
use crate::cloudevents;

static ID: HeaderName = HeaderName::from_static("forebay-id");
static TOPIC: HeaderName = HeaderName::from_static("forebay-topic");
static ATTEMPT: HeaderName = HeaderName::from_static("forebay-attempt");
static PUBLISHED_AT: HeaderName = HeaderName::from_static("forebay-published-at");
static KEY: HeaderName = HeaderName::from_static("forebay-key");
/// Lists the headers whose values are percent-encoded, since `%` is also legal in a value that is not.
static ENCODED: HeaderName = HeaderName::from_static("forebay-encoded");

const NOT_IN_VALUES: &AsciiSet = &CONTROLS.add(b'%').add(b' ');
const NOT_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// A broker's records can have more attributes than a header map holds or any target would read.
const ATTRIBUTE_HEADERS_MAX: usize = 1000;

/// An event from before `decoded_since` may hold its `ce-*` values as their headers had them.
pub(super) fn describe(delivery: &Delivery, decoded_since: Timestamp, headers: &mut HeaderMap) {
    let event = &delivery.event;
    let mut published_at = CompactString::with_capacity(27);
    let _ = write!(published_at, "{}", event.published_at);
    let mut encoded = Vec::new();
    let mut add = |name: &HeaderName, text: &str| {
        let sent = match cloudevents::is_attribute(name.as_str()) {
            true if event.published_at < decoded_since && cloudevents::is_encoded(text) => value(text),
            true => value(&cloudevents::encode(text)),
            false => value(text),
        };
        if sent != text {
            encoded.push(name.to_string());
        }
        headers.append(name, sent);
    };
    add(&ID, &event.id);
    add(&TOPIC, &delivery.topic);
    add(&ATTEMPT, itoa::Buffer::new().format(delivery.attempt));
    add(&PUBLISHED_AT, &published_at);
    if let Some(content_type) = &event.content_type {
        add(&CONTENT_TYPE, content_type);
    }
    if let Some(key) = &event.key {
        add(&KEY, key);
    }
    for (name, text) in event.attributes.iter().take(ATTRIBUTE_HEADERS_MAX) {
        if let Some(name) = attribute_header(name) {
            add(&name, text);
        }
    }
    if !encoded.is_empty() {
        headers.insert(&ENCODED, value(&encoded.join(", ")));
    }
}

/// Whether the text would arrive as it is: servers trim spaces, and disagree about anything beyond ASCII.
fn is_legal(text: &str) -> bool {
    // Without an early exit, the compiler checks many bytes at once.
    text.bytes().fold(true, |all, byte| all & (b' '..=b'~').contains(&byte)) && text.trim_ascii().len() == text.len()
}

pub(super) fn value(text: &str) -> HeaderValue {
    // Nearly every request has these, and they need no allocation.
    if let Some(usual) = ["1", "application/json"].into_iter().find(|usual| *usual == text) {
        return HeaderValue::from_static(usual);
    }
    let legal: Cow<'_, str> =
        if is_legal(text) { text.into() } else { utf8_percent_encode(text, NOT_IN_VALUES).into() };
    HeaderValue::from_str(&legal).unwrap_or(HeaderValue::from_static(""))
}

/// `None` only for a name longer than any header's.
fn attribute_header(name: &str) -> Option<HeaderName> {
    let keeps_its_name = cloudevents::is_attribute(name) || name == "traceparent" || name == "tracestate";
    let prefix = if keeps_its_name { "" } else { "forebay-attr-" };
    format!("{prefix}{}", utf8_percent_encode(name, NOT_IN_NAMES)).try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::NewEvent;

    fn headers_of(event: NewEvent) -> HeaderMap {
        let event = Arc::new(event.stored("id-1".into(), 0, Timestamp::MIN));
        let delivery = Delivery { event, topic: "t".into(), attempt: 1, redelivered: false, receipt: "".into() };
        let mut headers = HeaderMap::new();
        describe(&delivery, Timestamp::MIN, &mut headers);
        headers
    }

    #[test]
    fn what_is_not_a_legal_header_is_encoded_and_listed() {
        let event =
            NewEvent::new("").with_key("é 5%\r\nX-Evil: 1").with_attribute("a b:", " x").with_attribute("p", "5% a");
        let headers = headers_of(event);
        assert_eq!(headers["forebay-key"], "%C3%A9%205%25%0D%0AX-Evil:%201");
        assert_eq!(headers["forebay-attr-a%20b%3a"], "%20x");
        assert_eq!(headers["forebay-attr-p"], "5% a");
        assert_eq!(headers["forebay-encoded"], "forebay-key, forebay-attr-a%20b%3a");
    }

    #[test]
    fn cloudevents_and_trace_attributes_keep_their_names() {
        let headers = headers_of(NewEvent::new("").with_attribute("ce-type", "a").with_attribute("traceparent", "b"));
        assert_eq!((&headers["ce-type"], &headers["traceparent"]), (&value("a"), &value("b")));
        assert!(!headers.contains_key("forebay-encoded"));
    }
}
