//! The headers and properties that mean something to Forebay. Their names are a stored format.

use lapin::BasicProperties;
use lapin::types::ShortString;

pub const KEY: &str = "forebay-key";
/// Only where `message_id` holds the attribute of that name.
pub const ID: &str = "forebay-id";
/// Microseconds. It marks a message as Forebay's own, whose attributes are all among its headers.
pub const PUBLISHED: &str = "forebay-published-at";
pub const REDRIVEN: &str = "forebay-redriven-at";
/// When it became a dead letter, which gives its order in their queue.
pub const DEAD_LETTERED: &str = "forebay-buried-at";
pub const FAILED: &str = "forebay-failed-at";
pub const ATTEMPTS: &str = "forebay-attempts";
pub const ERROR: &str = "forebay-error";
pub const CAUSE: &str = "forebay-error-cause";
pub const STATUS: &str = "forebay-error-status";
/// It is a copy of a returned message.
pub const COPY: &str = "forebay-copy";
/// On a copy of another program's message: when that was first seen, and whether its id is only a hash.
pub const SEEN: &str = "forebay-seen-at";
pub const UNNAMED: &str = "forebay-unnamed";
/// The returns that count toward a quorum queue's delivery limit. From RabbitMQ 4.3 a nack is not one of them...
pub const DELIVERY_COUNT: &str = "x-delivery-count";
/// ...and raises only this count.
pub const ACQUIRED_COUNT: &str = "x-acquired-count";
/// Headers that mean something to Forebay or to the broker, and so are not attributes.
pub const RESERVED: [&str; 17] = [
    KEY,
    ID,
    PUBLISHED,
    REDRIVEN,
    DEAD_LETTERED,
    FAILED,
    ATTEMPTS,
    ERROR,
    CAUSE,
    STATUS,
    COPY,
    SEEN,
    UNNAMED,
    DELIVERY_COUNT,
    ACQUIRED_COUNT,
    "CC",
    "BCC",
];

pub const MESSAGE_ID: &str = "message_id";
pub const DELIVERY_MODE: &str = "delivery_mode";
pub const TRANSIENT: u8 = 1;
pub const PERSISTENT: u8 = 2;

type Getter = fn(&BasicProperties) -> &Option<ShortString>;
type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
/// The properties that are attributes of the same name.
pub const PROPERTIES: [(&str, Getter, Setter); 5] = [
    ("app_id", BasicProperties::app_id, BasicProperties::with_app_id),
    ("content_encoding", BasicProperties::content_encoding, BasicProperties::with_content_encoding),
    ("correlation_id", BasicProperties::correlation_id, BasicProperties::with_correlation_id),
    ("reply_to", BasicProperties::reply_to, BasicProperties::with_reply_to),
    ("type", BasicProperties::kind, BasicProperties::with_type),
];
