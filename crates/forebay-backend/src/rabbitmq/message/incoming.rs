//! Reading a delivery as an event or a dead letter, whichever program wrote it.

use compact_str::format_compact;
use forebay_core::event::{ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, Attributes, Event, EventId, KEY_BYTES_MAX, NewEvent};
use forebay_core::feed::DeadLetter;
use forebay_core::repair::LetterKey;
use forebay_core::time::Timestamp;
use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, is_sendable_short_string};

use super::headers::{
    ACQUIRED_COUNT, ATTEMPTS, CAUSE, COPY, DEAD_LETTERED, DELIVERY_COUNT, DELIVERY_MODE, ERROR, FAILED, ID, KEY,
    MESSAGE_ID, PROPERTIES, PUBLISHED, REDRIVEN, RESERVED, SEEN, STATUS, TRANSIENT, UNNAMED,
};
use super::stamps::stamp_in;
use crate::broker::producer_time;
use crate::clock;
use crate::rabbitmq::channels;

fn header<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a AMQPValue> {
    properties.headers().as_ref()?.inner().get(name)
}

fn number(properties: &BasicProperties, name: &str) -> Option<i64> {
    json(header(properties, name)?).as_i64()
}

fn time(properties: &BasicProperties, name: &str) -> Option<Timestamp> {
    number(properties, name).map(Timestamp::from_micros)
}

fn json(value: &AMQPValue) -> serde_json::Value {
    match value {
        AMQPValue::Boolean(value) => (*value).into(),
        AMQPValue::ShortShortInt(value) => (*value).into(),
        AMQPValue::ShortShortUInt(value) => (*value).into(),
        AMQPValue::ShortInt(value) => (*value).into(),
        AMQPValue::ShortUInt(value) => (*value).into(),
        AMQPValue::LongInt(value) => (*value).into(),
        AMQPValue::LongUInt(value) => (*value).into(),
        AMQPValue::LongLongInt(value) => (*value).into(),
        AMQPValue::Timestamp(value) => (*value).into(),
        AMQPValue::Float(value) => (*value).into(),
        AMQPValue::Double(value) => (*value).into(),
        AMQPValue::DecimalValue(decimal) => (f64::from(decimal.value) / 10_f64.powi(decimal.scale.into())).into(),
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into(),
        AMQPValue::FieldArray(items) => items.into_iter().map(json).collect(),
        AMQPValue::FieldTable(table) => table.into_iter().map(|(name, value)| (name.as_str(), json(value))).collect(),
        AMQPValue::Void => serde_json::Value::Null,
    }
}

fn text(value: &AMQPValue) -> String {
    match json(value) {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    }
}

fn attributes(properties: &BasicProperties, is_own: bool) -> Attributes {
    let mut all: Vec<(String, String)> = Vec::new();
    all.extend(PROPERTIES.iter().filter_map(|(name, get, _)| Some(((*name).into(), get(properties).clone()?.into()))));
    if !is_own || header(properties, ID).is_some() {
        all.extend(properties.message_id().clone().map(|id| (MESSAGE_ID.into(), id.into())));
    }
    if !is_own && *properties.delivery_mode() == Some(TRANSIENT) {
        all.push((DELIVERY_MODE.into(), TRANSIENT.to_string()));
    }
    for (name, value) in properties.headers().iter().flatten() {
        let name = if is_own { name.to_string() } else { name.as_str().to_ascii_lowercase() };
        if !RESERVED.contains(&name.as_str()) && is_sendable_short_string(&name) {
            all.push((name, text(value)));
        }
    }
    let (mut attributes, mut room) = (Attributes::new(), ATTRIBUTE_BYTES_MAX);
    for (name, value) in all {
        if let Some(left) = room.checked_sub(name.len() + value.len()).filter(|_| attributes.len() < ATTRIBUTES_MAX) {
            room = left;
            attributes.entry(name).or_insert(value);
        }
    }
    attributes
}

/// For a message without an id: a hash of all that stays the same when it is delivered again. It is a stored format.
fn derived_id(delivery: &Delivery, attributes: &Attributes) -> EventId {
    let mut hash = xxhash_rust::xxh3::Xxh3::new();
    let properties = &delivery.properties;
    let key = header(properties, KEY).map(text);
    let described = (&delivery.routing_key, properties.content_type(), properties.timestamp(), key, attributes);
    hash.update(&serde_json::to_vec(&described).unwrap_or_default());
    hash.update(&delivery.data);
    format_compact!("{:032x}", hash.digest128())
}

/// The fingerprint of a message that has an id.
pub fn fingerprint(id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(id.as_bytes())
}

/// What is known of a delivery beside its event.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    pub tag: u64,
    /// When Forebay put it in this queue; `None` for another program's message.
    pub stamp: Option<Timestamp>,
    /// Retention runs from here: Forebay's publish or redrive, or when another program's message was first seen.
    pub since: Timestamp,
    pub is_redriven: bool,
    pub is_redelivered: bool,
    /// A quorum queue has taken it back. Classic queues keep no count.
    pub is_returned: bool,
    /// How many of those returns count toward the queue's delivery limit.
    pub delivery_count: u8,
    /// It has no id, and its event's is only a hash so far.
    pub is_unnamed: bool,
    /// The first half of that hash, or else a hash of its id.
    pub fingerprint: u64,
}

/// A delivery, read. Reading never fails, so that no message can block those behind it.
pub struct Incoming {
    pub arrival: Arrival,
    pub event: Event,
}

impl Incoming {
    pub fn on_channel(channel: u64, mut delivery: Delivery) -> Self {
        delivery.delivery_tag = channels::tag(channel, delivery.delivery_tag);
        Self::new(delivery)
    }

    pub(super) fn new(delivery: Delivery) -> Self {
        let properties = &delivery.properties;
        let published_at = time(properties, PUBLISHED);
        let attributes = attributes(properties, published_at.is_some());
        let given_id = header(properties, ID).map(text).or_else(|| properties.message_id().clone().map(String::from));
        let given_id =
            given_id.filter(|id| (1..=255).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_graphic()));
        let is_unnamed = given_id.is_none() || header(properties, UNNAMED).is_some();
        let id = given_id.map_or_else(|| derived_id(&delivery, &attributes), EventId::from);
        let hash = id.get(..16).filter(|_| is_unnamed).and_then(|half| u64::from_str_radix(half, 16).ok());
        // On the default exchange the routing key is only the queue's name.
        let routed = !delivery.exchange.is_empty() && !delivery.routing_key.is_empty();
        let key = header(properties, KEY).map(text).or_else(|| routed.then(|| delivery.routing_key.to_string()));

        let (redriven_at, seen_at) = (time(properties, REDRIVEN), time(properties, SEEN));
        let own_time = published_at.filter(|_| seen_at.is_none());
        let stamp = time(properties, DEAD_LETTERED).or(redriven_at).or(own_time.map(|at| stamp_in(&id).unwrap_or(at)));
        let since = redriven_at.or(seen_at).or(published_at).unwrap_or_else(clock::now);
        let millis = properties.timestamp().and_then(|seconds| i64::try_from(seconds).ok()?.checked_mul(1000));
        let published_at = published_at.unwrap_or_else(|| producer_time(millis).min(since));

        // On a first delivery such a header is the producer's, who passed on a message that it had been delivered.
        let count = |name| number(properties, name).filter(|_| delivery.redelivered).unwrap_or(0).clamp(0, 255) as u8;
        let is_copy = header(properties, COPY).is_some();
        let arrival = Arrival {
            tag: delivery.delivery_tag,
            stamp,
            since,
            is_redriven: redriven_at.is_some(),
            is_redelivered: delivery.redelivered || is_copy,
            is_returned: count(DELIVERY_COUNT) > 0 || count(ACQUIRED_COUNT) > 0 || is_copy,
            delivery_count: count(DELIVERY_COUNT),
            is_unnamed: hash.is_some(),
            fingerprint: hash.unwrap_or_else(|| fingerprint(&id)),
        };

        let mut event = NewEvent::new(delivery.data);
        event.content_type = delivery.properties.content_type().as_ref().map(|text| text.as_str().into());
        event.key = key.map(|key| key[..key.floor_char_boundary(KEY_BYTES_MAX)].into());
        event.attributes = attributes;
        Self { arrival, event: event.stored(id, 0, published_at) }
    }

    /// Another program's message is known to have been in the queue at this time.
    pub fn seen_at(&mut self, at: Timestamp) {
        self.arrival.since = self.arrival.since.min(at);
        self.event.published_at = self.event.published_at.min(at);
    }
}

/// A delivery from a dead-letter queue, with the key that gives its order there. Another program's message has no
/// stamp, and comes first.
pub fn read_letter(delivery: Delivery) -> (LetterKey, DeadLetter) {
    let properties = &delivery.properties;
    let attempts = number(properties, ATTEMPTS).and_then(|count| u32::try_from(count).ok()).unwrap_or(0);
    let (error, failed_at) = (header(properties, ERROR).map(text).unwrap_or_default(), time(properties, FAILED));
    let cause = header(properties, CAUSE).and_then(|cause| text(cause).parse().ok());
    let status = number(properties, STATUS).and_then(|status| u16::try_from(status).ok());
    let Incoming { event, arrival: Arrival { stamp, .. } } = Incoming::new(delivery);
    let order = stamp.unwrap_or(event.published_at);
    let by_id = || LetterKey(0, fingerprint(&event.id));
    let key = stamp.map_or_else(by_id, |stamp| LetterKey(stamp.as_micros().unsigned_abs(), 0));
    (
        key,
        DeadLetter::from_text(event.into(), attempts, error, failed_at.unwrap_or(order))
            .with_stored_cause(cause, status),
    )
}

#[cfg(test)]
mod tests {
    use lapin::types::FieldTable;

    use super::super::tests::delivery;
    use super::*;

    #[test]
    fn a_timestamp_that_is_not_seconds_since_1970_makes_no_event_old() {
        for wrong in [0, 86_400, 1_700_000_000_000, u64::MAX] {
            let before = clock::now();
            let at = Incoming::new(delivery(BasicProperties::default().with_timestamp(wrong), b"")).event.published_at;
            assert!(before <= at && at <= clock::now(), "{wrong}");
        }
    }

    #[test]
    fn returns_are_read_as_each_version_of_the_broker_counts_them() {
        let read = |redelivered, counts: &[(&str, i64)]| {
            let mut headers = FieldTable::default();
            counts.iter().for_each(|(name, count)| _ = headers.insert((*name).into(), AMQPValue::LongLongInt(*count)));
            let delivery = delivery(BasicProperties::default().with_headers(headers), b"");
            let arrival = Incoming::new(Delivery { redelivered, ..delivery }).arrival;
            (arrival.is_returned, arrival.delivery_count)
        };
        assert_eq!(read(false, &[(DELIVERY_COUNT, 7)]), (false, 0), "a producer's header");
        assert_eq!(read(true, &[]), (false, 0), "a classic queue");
        assert_eq!(read(true, &[(DELIVERY_COUNT, 2)]), (true, 2), "up to 4.2");
        assert_eq!(read(true, &[(ACQUIRED_COUNT, 1)]), (true, 0), "a nack on 4.3");
        assert_eq!(read(true, &[(ACQUIRED_COUNT, 3), (DELIVERY_COUNT, 1)]), (true, 1), "and then a crash");
    }
}
