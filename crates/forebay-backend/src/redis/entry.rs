//! Events as stream entries, and dead letters as copies of them.

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use compact_str::CompactString;
use forebay_core::cause::Cause;
use forebay_core::event::{ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, Attributes, Event, KEY_BYTES_MAX, NewEvent};
use forebay_core::feed::DeadLetter;
use forebay_core::order::partition_of;
use forebay_core::settings::TopicSettings;
use forebay_core::time::Timestamp;
use redis::{FromRedisValue, ParsingError, Value};
use rmp::decode::{read_array_len, read_str_len};
use serde::{Deserialize, Serialize, Serializer};

use super::ids::{EntryId, Naming, Suffix};
use crate::{Error, Result};

const KEY: &str = "key";
const CONTENT_TYPE: &str = "content-type";
/// Goes before an attribute's name that would be taken for another field.
const ESCAPE: &str = "forebay-attr-";

type Field = (Vec<u8>, Vec<u8>);

/// An entry with its fields in order, repeats included.
#[derive(Debug)]
pub struct Entry {
    pub id: EntryId,
    fields: Vec<Field>,
}

impl FromRedisValue for Entry {
    fn from_redis_value(value: Value) -> std::result::Result<Self, ParsingError> {
        let parse = || {
            let [Value::BulkString(id), Value::Array(flat)] =
                <[Value; 2]>::try_from(value.into_sequence().ok()?).ok()?
            else {
                return None;
            };
            let mut flat = flat.into_iter();
            let mut fields = Vec::with_capacity(flat.len() / 2);
            while let (Some(Value::BulkString(name)), Some(Value::BulkString(value))) = (flat.next(), flat.next()) {
                fields.push((name, value));
            }
            Some(Self { id: str::from_utf8(&id).ok()?.parse().ok()?, fields })
        };
        parse().ok_or_else(|| "expected a stream entry".into())
    }
}

/// Entries that a script has packed with `cmsgpack`.
pub fn unpack(mut packed: &[u8]) -> Option<Vec<Entry>> {
    fn string<'a>(packed: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = read_str_len(packed).ok()?;
        packed.split_off(..length as usize)
    }
    let entry = |packed: &mut &[u8]| {
        read_array_len(packed).ok()?;
        let id = str::from_utf8(string(packed)?).ok()?.parse().ok()?;
        let pairs = 0..read_array_len(packed).ok()? / 2;
        let fields = pairs.map(|_| Some((string(packed)?.into(), string(packed)?.into()))).collect::<Option<_>>()?;
        Some(Entry { id, fields })
    };
    (0..read_array_len(&mut packed).ok()?).map(|_| entry(&mut packed)).collect()
}

/// The fields of the entry that holds `event`, whose body goes in `body_field`.
pub fn fields<'a>(event: &'a NewEvent, body_field: &'a str) -> Vec<(Cow<'a, str>, &'a [u8])> {
    let mut fields = vec![(body_field.into(), &event.body[..])];
    fields.extend(event.key.as_ref().map(|key| (KEY.into(), key.as_bytes())));
    fields.extend(event.content_type.as_ref().map(|kind| (CONTENT_TYPE.into(), kind.as_bytes())));
    for (name, value) in &event.attributes {
        let is_taken = [body_field, KEY, CONTENT_TYPE].contains(&name.as_str()) || name.starts_with(ESCAPE);
        fields.push((if is_taken { format!("{ESCAPE}{name}").into() } else { name.into() }, value.as_bytes()));
    }
    fields
}

impl Entry {
    /// Any entry makes an event, whoever wrote it.
    pub fn into_event(mut self, naming: &Naming, suffix: &Suffix, topic: &TopicSettings, now: Timestamp) -> Event {
        let mut event = match self.fields.iter().position(|(name, _)| name == topic.field.as_bytes()) {
            Some(index) => with_extras(NewEvent::new(self.fields.remove(index).1), &self.fields),
            None => as_object(&self.fields),
        };
        event.key = suffix.key().or(event.key);
        let spread = || (self.id.time.wrapping_add(self.id.sequence) % u64::from(topic.partitions.max(1))) as u32;
        let partition = event.key.as_ref().map_or_else(spread, |key| partition_of(key, topic.partitions));
        event.stored(naming.event_id(self.id, suffix), partition, self.id.published_at(now))
    }

    /// Reads a copy that `copies.lua` wrote.
    pub fn into_letter(self) -> Result<DeadLetter> {
        let damaged = || Error::Unavailable(format!("the dead letter {} in Redis is damaged", self.id));
        let [(_, id), (_, letter), (_, body)] = <[Field; 3]>::try_from(self.fields).map_err(|_| damaged())?;
        let letter: Letter = serde_json::from_slice(&letter).map_err(|_| damaged())?;
        let mut event = NewEvent::new(body);
        (event.key, event.content_type, event.attributes) = (letter.key, letter.content_type, letter.attributes);
        let event = Arc::new(event.stored(CompactString::from_utf8_lossy(&id), letter.partition, letter.published_at));
        Ok(DeadLetter::from_text(event, letter.attempts, letter.error, letter.failed_at)
            .with_stored_cause(letter.cause, letter.status))
    }
}

fn key_of(value: &[u8]) -> CompactString {
    // Keys that are cut to the same text only lose their parallelism.
    let key = String::from_utf8_lossy(value);
    key[..key.floor_char_boundary(KEY_BYTES_MAX)].into()
}

/// Fields beyond the limits on attributes are left out, or no target would accept the event's headers.
fn with_extras(mut event: NewEvent, fields: &[Field]) -> NewEvent {
    let mut room = ATTRIBUTE_BYTES_MAX;
    for (name, value) in fields {
        let name = String::from_utf8_lossy(name).to_lowercase();
        let attribute = name.strip_prefix(ESCAPE).unwrap_or(&name);
        let size = value.len() + if name == CONTENT_TYPE { 0 } else { attribute.len() };
        if name == KEY {
            event.key = Some(key_of(value));
        } else if size <= room && name == CONTENT_TYPE {
            (event.content_type, room) = (Some(CompactString::from_utf8_lossy(value)), room - size);
        } else if size <= room && event.attributes.len() < ATTRIBUTES_MAX {
            event.attributes.insert(attribute.into(), String::from_utf8_lossy(value).into());
            room -= size;
        }
    }
    event
}

fn as_object(fields: &[Field]) -> NewEvent {
    let member = |(name, value): &Field| {
        let value = match str::from_utf8(value) {
            Ok(text) => text.into(),
            Err(_) => serde_json::json!({ "base64": STANDARD.encode(value) }),
        };
        (String::from_utf8_lossy(name).into_owned(), value)
    };
    let mut body = Vec::new();
    serde_json::Serializer::new(&mut body).collect_map(fields.iter().map(member)).expect("text and JSON serialise");
    let mut event = NewEvent::new(body).with_content_type("application/json");
    event.key = fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(KEY.as_bytes())).map(|(_, key)| key_of(key));
    event
}

/// All of a dead letter but its id and body.
#[derive(Serialize, Deserialize)]
struct Letter {
    attempts: u32,
    error: String,
    /// Older releases wrote neither.
    cause: Option<Cause>,
    status: Option<u16>,
    failed_at: Timestamp,
    published_at: Timestamp,
    partition: u32,
    key: Option<CompactString>,
    content_type: Option<CompactString>,
    attributes: Attributes,
}

pub fn letter_field(DeadLetter { event, attempts, error, cause, status, failed_at }: &DeadLetter) -> String {
    let letter = Letter {
        attempts: *attempts,
        error: error.clone(),
        cause: *cause,
        status: *status,
        failed_at: *failed_at,
        published_at: event.published_at,
        partition: event.partition,
        key: event.key.clone(),
        content_type: event.content_type.clone(),
        attributes: event.attributes.clone(),
    };
    serde_json::json!(letter).to_string()
}
