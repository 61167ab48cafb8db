//! Events as JSON: the one shape of a pull's answer, a batched push and a page of events.
//!
//! A body is one field. It is `data` when the bytes are JSON, spliced in as they are, with any white space around
//! them; else `text` when they are UTF-8; else `base64`. A parser drops white space, so a consumer that needs the exact
//! bytes of a JSON body asks for `base64`.

use std::fmt::Display;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::{DeadLetter, Delivery, Event};

/// Deeper JSON travels as `text`: spliced, it would make many parsers refuse the whole answer.
pub const DEPTH_MAX: usize = 100;
/// So does JSON with a longer number, which Python's parser refuses.
const DIGITS_MAX: usize = 4300;
/// About what an event's fields take beside its body.
const FIELDS_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct WireOptions {
    /// Every body as `base64`.
    pub base64: bool,
    pub receipts: bool,
}

/// Appends `{"events":[...]}`.
pub fn write_deliveries(out: &mut Vec<u8>, deliveries: &[Delivery], options: WireOptions) {
    out.reserve(deliveries.iter().map(|delivery| delivery.event.body.len() + FIELDS_BYTES).sum());
    out.extend_from_slice(b"{\"events\":");
    let (mut time, mut text) = (None, String::new());
    write_objects(out, deliveries, |out, delivery| {
        // The events of one commit share their time, which is the slowest field to write.
        if time.replace(delivery.event.published_at) != Some(delivery.event.published_at) {
            text = delivery.event.published_at.to_string();
        }
        write_fields_with_time(out, &delivery.event, &delivery.topic, &text, options.base64);
        write_field(out, "attempt", &delivery.attempt);
        if options.receipts {
            write_plain_field(out, "receipt", delivery.receipt);
        }
    });
    out.push(b'}');
}

/// Appends an array with one object for each item, whose fields `write_fields` writes.
pub fn write_objects<T>(out: &mut Vec<u8>, items: &[T], mut write_fields: impl FnMut(&mut Vec<u8>, &T)) {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        out.extend_from_slice(if index == 0 { b"{" } else { b",{" });
        write_fields(out, item);
        out.push(b'}');
    }
    out.push(b']');
}

/// Appends an event's fields, without braces.
pub fn write_event_fields(out: &mut Vec<u8>, event: &Event, topic: &str, base64: bool) {
    write_fields_with_time(out, event, topic, &event.published_at.to_string(), base64);
}

fn write_fields_with_time(out: &mut Vec<u8>, event: &Event, topic: &str, published_at: &str, base64: bool) {
    out.extend_from_slice(b"\"id\":");
    write_value(out, &event.id);
    write_field(out, "topic", topic);
    write_field(out, "partition", &event.partition);
    write_field(out, "key", &event.key);
    write_field(out, "published_at", published_at);
    write_field(out, "content_type", &event.content_type);
    write_field(out, "attributes", &event.attributes);
    write_body(out, &event.body, base64);
}

/// Appends a dead letter's fields, without braces.
pub fn write_dead_letter_fields(out: &mut Vec<u8>, letter: &DeadLetter, base64: bool) {
    write_event_fields(out, &letter.event, &letter.topic, base64);
    write_field(out, "attempts", &letter.attempts);
    write_field(out, "error", &letter.error);
    write_field(out, "cause", &letter.cause);
    write_field(out, "status", &letter.status);
    write_plain_field(out, "failed_at", letter.failed_at);
}

/// Appends `,"name":value`.
pub fn write_field(out: &mut Vec<u8>, name: &'static str, value: &(impl Serialize + ?Sized)) {
    write_name(out, name);
    write_value(out, value);
}

#[inline]
fn write_name(out: &mut Vec<u8>, name: &'static str) {
    out.extend_from_slice(b",\"");
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b"\":");
}

fn write_value(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("strings, numbers and maps with string keys are always JSON");
}

/// For text that never needs escaping.
fn write_plain_field(out: &mut Vec<u8>, name: &'static str, text: impl Display) {
    write_name(out, name);
    write!(out, "\"{text}\"").expect("writing to memory cannot fail");
}

fn write_body(out: &mut Vec<u8>, body: &[u8], base64: bool) {
    let text = if base64 { None } else { str::from_utf8(body).ok() };
    match text {
        Some(json)
            if serde_json::from_str::<IgnoredAny>(json).is_ok() && !is_too_deep(json) && !has_long_number(json) =>
        {
            write_name(out, "data");
            out.extend_from_slice(body);
        }
        Some(text) => write_field(out, "text", text),
        None => write_plain_field(out, "base64", BASE64_STANDARD.encode(body)),
    }
}

/// Whether valid JSON nests arrays and objects more than [`DEPTH_MAX`] deep.
pub fn is_too_deep(json: &str) -> bool {
    // Counting is far quicker than following strings, and settles nearly every body.
    // Sums of bytes, over pieces too short to overflow one, are what the compiler turns into vector instructions.
    let openings = |piece: &[u8]| piece.iter().fold(0_u8, |count, byte| count + u8::from(matches!(byte, b'[' | b'{')));
    if json.as_bytes().chunks(128).map(|piece| usize::from(openings(piece))).sum::<usize>() <= DEPTH_MAX {
        return false;
    }
    let mut depth = 0_usize;
    outside_strings(json.as_bytes()).any(|(_, byte)| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > DEPTH_MAX
    })
}

fn has_long_number(json: &str) -> bool {
    // Such a number covers a whole piece, and nearly every piece is ruled out by its first bytes.
    if !json.as_bytes().chunks_exact(DIGITS_MAX / 2).any(|piece| piece.iter().all(u8::is_ascii_digit)) {
        return false;
    }
    let mut digits = 0;
    outside_strings(json.as_bytes()).any(|(_, byte)| {
        digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
        digits > DIGITS_MAX
    })
}

/// The bytes of JSON that are not part of a string, with their positions.
pub fn outside_strings(json: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let (mut in_string, mut escaped) = (false, false);
    json.iter().copied().enumerate().filter(move |(_, byte)| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ => return !in_string,
        }
        false
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{NewEvent, Receipt, Timestamp};

    fn body_field(body: &[u8], base64: bool) -> String {
        let mut out = Vec::new();
        write_body(&mut out, body, base64);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn json_is_spliced_as_it_is() {
        assert_eq!(body_field(b" {\"b\": 1.0,  \"a\":1e2}\r\n", false), ",\"data\": {\"b\": 1.0,  \"a\":1e2}\r\n");
    }

    #[test]
    fn other_bodies_are_text_or_base64() {
        assert_eq!(body_field(b"", false), r#","text":"""#);
        assert_eq!(body_field(br#"1,"id":2"#, false), r#","text":"1,\"id\":2""#);
        assert_eq!(body_field("\u{feff}{}".as_bytes(), false), ",\"text\":\"\u{feff}{}\"");
        assert_eq!(body_field(b"\"\xff\"", false), r#","base64":"Iv8i""#);
        assert_eq!(body_field(b"{}", true), r#","base64":"e30=""#);
    }

    #[test]
    fn only_real_nesting_past_the_limit_makes_json_text() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(body_field(nested(DEPTH_MAX).as_bytes(), false).starts_with(",\"data\""));
        assert!(body_field(nested(DEPTH_MAX + 1).as_bytes(), false).starts_with(",\"text\""));
        assert!(!is_too_deep(&json!([format!("\"{}", "[".repeat(500)), vec![json!({}); 500]]).to_string()));
    }

    #[test]
    fn no_body_makes_the_answer_unreadable() {
        let digits = |count| format!("[1, {}]", "9".repeat(count));
        for json in ["1e999", r#"{"\udc00": "\ud83d"}"#, &digits(DIGITS_MAX), &json!(digits(9000)).to_string()] {
            assert_eq!(body_field(json.as_bytes(), false), format!(",\"data\":{json}"));
        }
        for text in ["[NaN]", "-Infinity", &digits(DIGITS_MAX + 1)] {
            assert_eq!(body_field(text.as_bytes(), false), format!(",\"text\":\"{text}\""));
        }
    }

    #[test]
    fn deliveries_carry_every_field() {
        let event = NewEvent::new("7").with_key("a\"b").with_attribute("n", "v").stored("e1".into(), 3, Timestamp::MIN);
        let receipt = Receipt::from("a-b");
        let delivery = Delivery { event: event.into(), topic: "t".into(), attempt: 2, redelivered: true, receipt };
        let mut out = Vec::new();
        write_deliveries(&mut out, &[delivery.clone(), delivery], WireOptions { base64: false, receipts: true });
        let one = json!({
            "id": "e1", "topic": "t", "partition": 3, "key": "a\"b", "published_at": "1970-01-01T00:00:00.000000Z",
            "content_type": null, "attributes": {"n": "v"}, "data": 7, "attempt": 2, "receipt": "a-b",
        });
        assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), json!({"events": [one, one]}));
    }
}
