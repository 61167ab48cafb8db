//! The queues and exchanges that Forebay uses, and how they come to exist. Their names are a stored format.

use std::time::{Duration, Instant};

use forebay_core::settings::{Durability, TopicSettings};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, MAX_SHORT_STRING_LENGTH, ShortString};
use lapin::{Channel, ExchangeKind, Queue};

use super::connection::{AmqpResult, NOT_FOUND, PRECONDITION_FAILED, call};
use super::pool::ConnectionPool;

/// Restarts count against a quorum queue's delivery limit, and only a large number means "none" on every version.
pub const DELIVERY_LIMIT: i32 = i32::MAX;
/// Takes every message of a fan-out exchange, and of someone else's topic exchange too.
pub const EVERY_KEY: &str = "#";
/// For someone else's queue on a fan-out exchange, which ignores keys. It tells this binding from the owner's.
pub const FOREBAY_KEY: &str = "forebay";

/// How long to wait for a dead owner's consumer to go, before taking it for someone else's.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// `forebay.ROLE/PART/...`; no topic or subscription has a slash in its name.
pub fn name(role: &str, parts: &[&str]) -> ShortString {
    let full = format!("forebay.{role}/{}", parts.join("/"));
    if full.len() <= MAX_SHORT_STRING_LENGTH {
        return ShortString::truncated(full);
    }
    let hash = xxhash_rust::xxh3::xxh3_128(full.as_bytes());
    ShortString::truncated(format!("{}~{hash:032x}", &full[..full.floor_char_boundary(MAX_SHORT_STRING_LENGTH - 33)]))
}

/// What a queue is created as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueKind {
    Quorum {
        replicas: Option<u32>,
    },
    Classic,
    /// With no arguments, as other programs declare a queue: a declaration with other arguments would fail.
    Plain,
}

impl QueueKind {
    pub fn of(settings: &TopicSettings) -> Self {
        match settings.durability {
            Some(Durability::Memory | Durability::Disk) => Self::Classic,
            _ => Self::Quorum { replicas: settings.replication_factor },
        }
    }

    pub fn arguments(self) -> FieldTable {
        let mut arguments = FieldTable::default();
        match self {
            Self::Plain => {}
            Self::Classic => _ = arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into())),
            Self::Quorum { replicas } => {
                arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
                arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(DELIVERY_LIMIT));
                if let Some(replicas) = replicas {
                    arguments.insert("x-quorum-initial-group-size".into(), AMQPValue::LongLongInt(replicas.into()));
                }
            }
        }
        arguments
    }
}

fn unless_missing<T>(answer: AmqpResult<T>) -> AmqpResult<Option<T>> {
    match answer {
        Err(error) if error.is(NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// A queue's counts of ready messages and consumers. A missing queue closes the channel.
pub async fn count(channel: &Channel, queue: &ShortString) -> lapin::Result<Queue> {
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    channel.queue_declare(queue.clone(), passive, FieldTable::default()).await
}

pub async fn measure(channel: &Channel, queue: &ShortString) -> AmqpResult<Queue> {
    call(count(channel, queue)).await
}

pub async fn find_queue(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<Option<Queue>> {
    unless_missing(measure(&connection.channel().await?, queue).await)
}

/// What a dead owner held must be back in the queue before anything newer is taken from it. Says whether the queue is
/// free of consumers.
pub async fn await_handover(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<bool> {
    let (channel, started) = (connection.channel().await?, Instant::now());
    while measure(&channel, queue).await?.consumer_count() > 0 {
        if started.elapsed() >= HANDOVER_TIMEOUT {
            return Ok(false);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(true)
}

/// Fails with 406 if the queue exists with other arguments.
pub async fn declare_queue(
    connection: &ConnectionPool,
    queue: &ShortString,
    arguments: FieldTable,
) -> AmqpResult<Queue> {
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    call(connection.channel().await?.queue_declare(queue.clone(), durable, arguments)).await
}

/// Creates the queue, or takes it as it is.
pub async fn ensure_queue(
    connection: &ConnectionPool,
    queue: &ShortString,
    arguments: FieldTable,
) -> AmqpResult<Queue> {
    match declare_queue(connection, queue, arguments).await {
        Err(error) if error.is(PRECONDITION_FAILED) => find_queue(connection, queue).await?.ok_or(error),
        other => other,
    }
}

pub async fn delete_queue(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<()> {
    unless_missing(call(connection.channel().await?.queue_delete(queue.clone(), Default::default())).await).map(drop)
}

pub async fn bind(
    connection: &ConnectionPool,
    queue: &ShortString,
    exchange: &ShortString,
    key: &str,
) -> AmqpResult<()> {
    let channel = connection.channel().await?;
    call(channel.queue_bind(queue.clone(), exchange.clone(), key.into(), Default::default(), Default::default())).await
}

pub async fn unbind(
    connection: &ConnectionPool,
    queue: &ShortString,
    exchange: &ShortString,
    key: &str,
) -> AmqpResult<()> {
    let channel = connection.channel().await?;
    let unbinding = channel.queue_unbind(queue.clone(), exchange.clone(), key.into(), Default::default());
    unless_missing(call(unbinding).await).map(drop)
}

async fn fan_out(
    connection: &ConnectionPool,
    exchange: &ShortString,
    options: ExchangeDeclareOptions,
) -> AmqpResult<()> {
    let (channel, options) = (connection.channel().await?, ExchangeDeclareOptions { durable: true, ..options });
    call(channel.exchange_declare(exchange.clone(), ExchangeKind::Fanout, options, FieldTable::default())).await
}

pub async fn exchange_exists(connection: &ConnectionPool, exchange: &ShortString) -> AmqpResult<bool> {
    let passive = ExchangeDeclareOptions { passive: true, ..ExchangeDeclareOptions::default() };
    Ok(unless_missing(fan_out(connection, exchange, passive).await)?.is_some())
}

/// Fails with 406 if the exchange exists as another kind.
pub async fn declare_exchange(connection: &ConnectionPool, exchange: &ShortString) -> AmqpResult<()> {
    fan_out(connection, exchange, ExchangeDeclareOptions::default()).await
}

pub async fn delete_exchange(connection: &ConnectionPool, exchange: &ShortString) -> AmqpResult<()> {
    unless_missing(call(connection.channel().await?.exchange_delete(exchange.clone(), Default::default())).await)
        .map(drop)
}

/// A fact about a queue or exchange. AMQP cannot read an object's arguments back, so it is kept as an exchange that
/// routes nothing.
pub struct Marker(ShortString);

impl Marker {
    /// Forebay created this queue, whose name the user chose, and so may delete it.
    pub fn of_queue(queue: &ShortString) -> Self {
        Self(name("made-queue", &[queue.as_str()]))
    }

    /// The same of an exchange.
    pub fn of_exchange(exchange: &ShortString) -> Self {
        Self(name("made-exchange", &[exchange.as_str()]))
    }

    /// Lasts as long as the subscription's queue, which shows whether that has been deleted and made again.
    pub fn of_feed_queue(topic: &ShortString, subscription: &str) -> Self {
        Self(name("witness", &[topic.as_str(), subscription]))
    }

    pub async fn set(&self, connection: &ConnectionPool) -> AmqpResult<()> {
        fan_out(connection, &self.0, ExchangeDeclareOptions { internal: true, ..ExchangeDeclareOptions::default() })
            .await
    }

    /// Sets it for as long as `queue` lasts: the broker deletes it with its last binding.
    pub async fn tie_to(&self, connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<()> {
        let options = ExchangeDeclareOptions { internal: true, auto_delete: true, ..ExchangeDeclareOptions::default() };
        fan_out(connection, &self.0, options).await?;
        bind(connection, queue, &self.0, EVERY_KEY).await
    }

    pub async fn is_set(&self, connection: &ConnectionPool) -> AmqpResult<bool> {
        exchange_exists(connection, &self.0).await
    }

    pub async fn clear(&self, connection: &ConnectionPool) -> AmqpResult<()> {
        delete_exchange(connection, &self.0).await
    }
}

/// The queues of one subscription on one topic.
pub struct FeedQueues {
    pub queue: ShortString,
    pub journal: ShortString,
    pub dead: ShortString,
    /// `None` for a shared queue, whose backlog may have gone to other programs, and for someone else's.
    pub queue_marker: Option<Marker>,
}

/// Creates and marks a queue whose name the user chose, unless it exists.
pub async fn ensure_named_queue(connection: &ConnectionPool, queue: &ShortString, kind: QueueKind) -> AmqpResult<()> {
    if find_queue(connection, queue).await?.is_some() {
        return Ok(());
    }
    match declare_queue(connection, queue, kind.arguments()).await {
        Ok(_) => Marker::of_queue(queue).set(connection).await,
        Err(error) if error.is(PRECONDITION_FAILED) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Deletes a queue whose name the user chose, if Forebay created it.
pub async fn delete_named_queue(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<()> {
    let marker = Marker::of_queue(queue);
    if marker.is_set(connection).await? {
        delete_queue(connection, queue).await?;
        marker.clear(connection).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_fit_and_stay_apart() {
        assert_eq!(name("queue", &["orders", "billing"]).as_str(), "forebay.queue/orders/billing");
        let long = "é".repeat(127);
        assert_ne!(name("queue", &[&long, "a"]), name("queue", &[&long, "b"]));
    }
}
