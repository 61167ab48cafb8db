//! Writing an event or a dead letter as a message.

use bytes::Bytes;
use forebay_core::event::{Event, NewEvent};
use forebay_core::feed::DeadLetter;
use forebay_core::time::Timestamp;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString, is_sendable_short_string};

use super::headers::{
    ATTEMPTS, CAUSE, COPY, DEAD_LETTERED, DELIVERY_MODE, ERROR, FAILED, ID, KEY, MESSAGE_ID, PERSISTENT, PROPERTIES,
    PUBLISHED, REDRIVEN, RESERVED, SEEN, STATUS, TRANSIENT, UNNAMED,
};
use super::incoming::Incoming;
use super::stamps::{new_id, stamp};
use crate::{Error, Result, clock};

/// All of a message's headers must fit one frame.
const ERROR_BYTES_MAX: usize = 8 * 1024;

/// Gives an event its id, unless AMQP cannot carry it.
pub fn admit(event: NewEvent) -> Result<Event> {
    if event.content_type.as_ref().is_some_and(|text| !is_sendable_short_string(text)) {
        return Err(Error::Invalid("on RabbitMQ a content type is at most 255 bytes".into()));
    }
    for name in event.attributes.keys() {
        if RESERVED.contains(&name.as_str()) {
            return Err(Error::Invalid(format!("on RabbitMQ the attribute name {name} is reserved")));
        }
        if !is_sendable_short_string(name) {
            return Err(Error::Invalid("on RabbitMQ an attribute's name is at most 255 bytes".into()));
        }
    }
    // The stamp stays ahead of a clock that was set back, so it is only the id that carries it.
    Ok(event.stored(new_id(), 0, clock::now()))
}

fn short(text: &str) -> Option<ShortString> {
    is_sendable_short_string(text).then(|| text.into())
}

pub struct Outgoing {
    pub routing_key: ShortString,
    pub body: Bytes,
    pub properties: BasicProperties,
}

impl Outgoing {
    pub fn event(event: &Event, persistent: bool) -> Self {
        let transient = !persistent || event.attributes.get(DELIVERY_MODE).is_some_and(|mode| mode == "1");
        Self::new(event, if transient { TRANSIENT } else { PERSISTENT }, FieldTable::default())
    }

    pub fn redriven(event: &Event, at: Timestamp) -> Self {
        let mut headers = FieldTable::default();
        headers.insert(REDRIVEN.into(), AMQPValue::LongLongInt(at.as_micros()));
        Self::new(event, PERSISTENT, headers)
    }

    pub fn letter(letter: &DeadLetter) -> Self {
        let error = &letter.error[..letter.error.floor_char_boundary(ERROR_BYTES_MAX)];
        let mut headers = FieldTable::default();
        headers.insert(DEAD_LETTERED.into(), AMQPValue::LongLongInt(stamp().as_micros()));
        headers.insert(FAILED.into(), AMQPValue::LongLongInt(letter.failed_at.as_micros()));
        headers.insert(ATTEMPTS.into(), AMQPValue::LongLongInt(letter.attempts.into()));
        headers.insert(ERROR.into(), AMQPValue::LongString(error.into()));
        if let Some(cause) = letter.cause {
            headers.insert(CAUSE.into(), AMQPValue::LongString(cause.as_str().into()));
        }
        if let Some(status) = letter.status {
            headers.insert(STATUS.into(), AMQPValue::LongLongInt(status.into()));
        }
        Self::new(&letter.event, PERSISTENT, headers)
    }

    fn new(event: &Event, delivery_mode: u8, mut headers: FieldTable) -> Self {
        let mut properties = BasicProperties::default()
            .with_delivery_mode(delivery_mode)
            .with_timestamp(event.published_at.as_millis().unsigned_abs() / 1000);
        if let Some(content_type) = event.content_type.as_deref().and_then(short) {
            properties = properties.with_content_type(content_type);
        }
        let mut message_id = None;
        for (name, value) in &event.attributes {
            let property = PROPERTIES.iter().find(|(property, ..)| property == name);
            if let Some(((_, _, set), value)) = property.and_then(|property| Some((property, short(value)?))) {
                properties = set(properties, value);
            } else if name == MESSAGE_ID && is_sendable_short_string(value) {
                message_id = short(value);
                headers.insert(ID.into(), AMQPValue::LongString(event.id.as_str().into()));
            } else if let Some(name) = short(name) {
                headers.insert(name, AMQPValue::LongString(value.as_str().into()));
            }
        }
        if let Some(key) = &event.key {
            headers.insert(KEY.into(), AMQPValue::LongString(key.as_str().into()));
        }
        headers.insert(PUBLISHED.into(), AMQPValue::LongLongInt(event.published_at.as_micros()));
        let message_id = message_id.unwrap_or_else(|| ShortString::truncated(event.id.as_str()));
        Self {
            routing_key: event.key.as_deref().and_then(short).unwrap_or_default(),
            body: event.body.clone(),
            properties: properties.with_message_id(message_id).with_headers(headers),
        }
    }
}

/// A message that reads as this one does.
pub fn copy(Incoming { arrival, event }: &Incoming) -> Outgoing {
    let (mut headers, since) = (FieldTable::default(), AMQPValue::LongLongInt(arrival.since.as_micros()));
    headers.insert(COPY.into(), AMQPValue::Boolean(true));
    if arrival.stamp.is_none() {
        headers.insert(SEEN.into(), since);
    } else if arrival.is_redriven {
        headers.insert(REDRIVEN.into(), since);
    }
    if arrival.is_unnamed {
        headers.insert(UNNAMED.into(), AMQPValue::Boolean(true));
    }
    Outgoing::new(event, PERSISTENT, headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_amqp_cannot_carry_is_refused() {
        let long = "x".repeat(256);
        let plain = || NewEvent::new("");
        for event in
            [plain().with_content_type(&long), plain().with_attribute(long, ""), plain().with_attribute("CC", "")]
        {
            assert!(matches!(admit(event), Err(Error::Invalid(_))));
        }
    }
}
