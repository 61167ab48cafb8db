//! Kafka's records as events, and back.
//!
//! An event's key and attributes are text and its body is never null. Two attributes carry what would not fit, so
//! that an event that is published again becomes the record that it was.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use forebay_core::event::{Event, EventId, NewEvent};
use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};

use super::ffi;
use super::writer::Outgoing;
use crate::broker::producer_time;

const CONTENT_TYPE: &str = "content-type";
/// The value was null.
const TOMBSTONE: &str = "kafka-tombstone";
/// Lists what was not UTF-8 and is given as base64: attributes' names, and [`KEY`].
const BINARY: &str = "kafka-base64";
const KEY: &str = ":key";
/// Comes before the name of an attribute that would otherwise be read back as something else.
const ESCAPE: &str = "forebay-attr-";
/// A batch's and a record's framing, and then each header's.
const FRAMING_BYTES: (usize, usize) = (96, 8);

/// Where a record is. An event's id is this as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RecordAddress {
    pub incarnation: u32,
    pub partition: i32,
    pub offset: i64,
}

impl RecordAddress {
    pub fn id(self) -> EventId {
        let mut id = EventId::default();
        let _ = write!(id, "{:08x}-{}-{}", self.incarnation, self.partition, self.offset);
        id
    }

    pub fn parse(id: &str) -> Option<Self> {
        let mut parts = id.split('-');
        let incarnation = u32::from_str_radix(parts.next()?, 16).ok()?;
        let address = Self { incarnation, partition: parts.next()?.parse().ok()?, offset: parts.next()?.parse().ok()? };
        (address.id() == id).then_some(address)
    }
}

pub(super) fn event(message: &BorrowedMessage<'_>, incarnation: u32) -> Event {
    let id = RecordAddress { incarnation, partition: message.partition(), offset: message.offset() }.id();
    let published_at = producer_time(message.timestamp().to_millis());
    content(message, ffi::headers(message)).stored(id, message.partition().unsigned_abs(), published_at)
}

/// The most that an event's record takes in a log beside its body: as a batch of its own, not compressed.
pub(super) fn framing_bytes(event: &Event) -> u64 {
    const BATCH_AND_RECORD: usize = 72;
    let attributes: usize = event.attributes.iter().map(|(name, value)| name.len() + value.len() + 4).sum();
    let content_type = event.content_type.as_ref().map_or(0, |text| CONTENT_TYPE.len() + text.len() + 4);
    (BATCH_AND_RECORD + attributes + content_type + event.key.as_ref().map_or(0, |key| key.len())) as u64
}

pub(super) fn content<'a>(message: &impl Message, headers: impl Iterator<Item = (Cow<'a, str>, &'a [u8])>) -> NewEvent {
    let mut event = NewEvent::new(Bytes::copy_from_slice(message.payload().unwrap_or_default()));
    let mut values = BTreeMap::<String, Vec<u8>>::new();
    for (name, value) in headers {
        if name.eq_ignore_ascii_case(CONTENT_TYPE)
            && let (None, Ok(content_type)) = (&event.content_type, str::from_utf8(value))
        {
            event.content_type = Some(content_type.into());
            continue;
        }
        // A repeated header is joined, as in HTTP.
        let join = |earlier: &mut Vec<u8>| earlier.extend(b", ".iter().chain(value));
        values.entry(attribute_name(&name)).and_modify(join).or_insert_with(|| value.to_vec());
    }
    let mut binary = Vec::new();
    let mut text = |name: &str, bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => {
            binary.push(name.to_owned());
            STANDARD.encode(bytes)
        }
    };
    event.key = message.key().map(|key| text(KEY, key).into());
    for (name, value) in values {
        let value = text(&name, &value);
        event.attributes.insert(name, value);
    }
    if !binary.is_empty() {
        event.attributes.insert(BINARY.into(), binary.join(","));
    }
    if message.payload().is_none() {
        event.attributes.insert(TOMBSTONE.into(), "true".into());
    }
    event
}

fn attribute_name(header: &str) -> String {
    match (header.strip_prefix(ESCAPE), header.strip_prefix("ce_")) {
        (Some(escaped), _) => escaped.to_owned(),
        (_, Some(cloud_event)) => format!("ce-{cloud_event}"),
        _ => header.to_owned(),
    }
}

fn header_name(attribute: &str) -> Cow<'_, str> {
    if let Some(cloud_event) = attribute.strip_prefix("ce-") {
        format!("ce_{cloud_event}").into()
    } else if attribute.eq_ignore_ascii_case(CONTENT_TYPE) || attribute_name(attribute) != attribute {
        format!("{ESCAPE}{attribute}").into()
    } else {
        attribute.into()
    }
}

/// The record, with `extra` as its first header, and the most that it counts for at a broker.
pub(super) fn outgoing(event: &NewEvent, extra: Option<(&str, &[u8])>) -> (Outgoing, usize) {
    let binary = event.attributes.get(BINARY);
    let bytes = |name: &str, text: &str| {
        let listed = binary.is_some_and(|names| names.split(',').any(|listed| listed == name));
        listed.then(|| STANDARD.decode(text).ok()).flatten().unwrap_or_else(|| text.into())
    };
    let is_null = event.body.is_empty() && event.attributes.get(TOMBSTONE).is_some_and(|value| value == "true");
    let key = event.key.as_ref().map(|key| Bytes::from(bytes(KEY, key)));
    let mut size = FRAMING_BYTES.0 + event.body.len() + key.as_ref().map_or(0, Bytes::len);
    let mut headers = None;
    let mut add = |key: &str, value: &[u8]| {
        size += FRAMING_BYTES.1 + key.len() + value.len();
        headers = Some(headers.take().unwrap_or_else(OwnedHeaders::new).insert(Header { key, value: Some(value) }));
    };
    let content_type = event.content_type.as_ref().map(|content_type| (CONTENT_TYPE, content_type.as_bytes()));
    extra.into_iter().chain(content_type).for_each(|(name, value)| add(name, value));
    for (name, value) in &event.attributes {
        if name != BINARY && !(is_null && name == TOMBSTONE) {
            add(&header_name(name), &bytes(name, value));
        }
    }
    (Outgoing { partition: None, key, value: (!is_null).then(|| event.body.clone()), headers }, size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_attribute_name_survives_being_a_header() {
        for name in ["ce-type", "ce_type", "content-type", "Content-Type", "forebay-attr-x", "plain", ""] {
            assert_eq!(attribute_name(&header_name(name)), name);
            assert!(!header_name(name).eq_ignore_ascii_case(CONTENT_TYPE));
        }
    }

    #[test]
    fn an_id_has_one_spelling() {
        let address = RecordAddress { incarnation: 0xab, partition: 3, offset: 17 };
        assert_eq!(RecordAddress::parse(&address.id()), Some(address));
        for other in ["ab-3-17", "000000ab-+3-17", "000000ab-3-17-0", "000000ab-3--1", "", "-"] {
            assert_eq!(RecordAddress::parse(other), None, "{other}");
        }
    }
}
