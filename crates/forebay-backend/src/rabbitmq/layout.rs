//! The queues and exchanges that Forebay uses, and how they come to exist. Their names are a stored format.

use forebay_core::settings::{Durability, TopicSettings};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, MAX_SHORT_STRING_LENGTH, ShortString};
use lapin::{Channel, ExchangeKind, Queue};

use super::link::{Answer, Link, NOT_FOUND, PRECONDITION_FAILED, call};

/// Restarts count against a quorum queue's delivery limit, and only a large number means "none" on every version.
const DELIVERY_LIMIT: i32 = i32::MAX;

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
pub enum Kind {
    Quorum {
        replicas: Option<u32>,
    },
    Classic,
    /// With no arguments, as other programs declare a queue: a declaration with other arguments would fail.
    Plain,
}

impl Kind {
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

fn unless_missing<T>(answer: Answer<T>) -> Answer<Option<T>> {
    match answer {
        Err(fault) if fault.is(NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// A queue's counts of ready messages and consumers. A missing queue closes the channel.
pub async fn count(channel: &Channel, queue: &ShortString) -> lapin::Result<Queue> {
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    channel.queue_declare(queue.clone(), passive, FieldTable::default()).await
}

pub async fn measure(channel: &Channel, queue: &ShortString) -> Answer<Queue> {
    call(count(channel, queue)).await
}

pub async fn find_queue(link: &Link, queue: &ShortString) -> Answer<Option<Queue>> {
    unless_missing(measure(&link.channel().await?, queue).await)
}

/// Fails with 406 if the queue exists with other arguments.
pub async fn declare_queue(link: &Link, queue: &ShortString, arguments: FieldTable) -> Answer<Queue> {
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    call(link.channel().await?.queue_declare(queue.clone(), durable, arguments)).await
}

/// Creates the queue, or takes it as it is.
pub async fn ensure_queue(link: &Link, queue: &ShortString, arguments: FieldTable) -> Answer<Queue> {
    match declare_queue(link, queue, arguments).await {
        Err(fault) if fault.is(PRECONDITION_FAILED) => find_queue(link, queue).await?.ok_or(fault),
        other => other,
    }
}

pub async fn delete_queue(link: &Link, queue: &ShortString) -> Answer<()> {
    unless_missing(call(link.channel().await?.queue_delete(queue.clone(), Default::default())).await).map(drop)
}

/// `#` takes every message of a fan-out exchange, and of someone else's topic exchange too.
pub async fn bind(link: &Link, queue: &ShortString, exchange: &ShortString) -> Answer<()> {
    let channel = link.channel().await?;
    call(channel.queue_bind(queue.clone(), exchange.clone(), "#".into(), Default::default(), Default::default())).await
}

pub async fn unbind(link: &Link, queue: &ShortString, exchange: &ShortString) -> Answer<()> {
    let channel = link.channel().await?;
    unless_missing(call(channel.queue_unbind(queue.clone(), exchange.clone(), "#".into(), Default::default())).await)
        .map(drop)
}

async fn fan_out(link: &Link, exchange: &ShortString, options: ExchangeDeclareOptions) -> Answer<()> {
    let (channel, options) = (link.channel().await?, ExchangeDeclareOptions { durable: true, ..options });
    call(channel.exchange_declare(exchange.clone(), ExchangeKind::Fanout, options, FieldTable::default())).await
}

pub async fn exchange_exists(link: &Link, exchange: &ShortString) -> Answer<bool> {
    let passive = ExchangeDeclareOptions { passive: true, ..ExchangeDeclareOptions::default() };
    Ok(unless_missing(fan_out(link, exchange, passive).await)?.is_some())
}

/// Fails with 406 if the exchange exists as another kind.
pub async fn declare_exchange(link: &Link, exchange: &ShortString) -> Answer<()> {
    fan_out(link, exchange, ExchangeDeclareOptions::default()).await
}

pub async fn delete_exchange(link: &Link, exchange: &ShortString) -> Answer<()> {
    unless_missing(call(link.channel().await?.exchange_delete(exchange.clone(), Default::default())).await).map(drop)
}

/// A fact about a queue or exchange. AMQP cannot read an object's arguments back, so it is kept as an exchange that
/// routes nothing.
pub struct Mark(ShortString);

impl Mark {
    /// Forebay created this queue, whose name the user chose, and so may delete it.
    pub fn of_queue(queue: &ShortString) -> Self {
        Self(name("made-queue", &[queue.as_str()]))
    }

    /// The same of an exchange.
    pub fn of_exchange(exchange: &ShortString) -> Self {
        Self(name("made-exchange", &[exchange.as_str()]))
    }

    /// The subscription's queue is not one made since under the same name.
    pub fn witness(topic: &ShortString, subscription: &str) -> Self {
        Self(name("witness", &[topic.as_str(), subscription]))
    }

    pub async fn set(&self, link: &Link) -> Answer<()> {
        fan_out(link, &self.0, ExchangeDeclareOptions { internal: true, ..ExchangeDeclareOptions::default() }).await
    }

    /// Sets it for as long as `queue` lasts: the broker deletes it with its last binding.
    pub async fn tie_to(&self, link: &Link, queue: &ShortString) -> Answer<()> {
        let options = ExchangeDeclareOptions { internal: true, auto_delete: true, ..ExchangeDeclareOptions::default() };
        fan_out(link, &self.0, options).await?;
        bind(link, queue, &self.0).await
    }

    pub async fn is_set(&self, link: &Link) -> Answer<bool> {
        exchange_exists(link, &self.0).await
    }

    pub async fn clear(&self, link: &Link) -> Answer<()> {
        delete_exchange(link, &self.0).await
    }
}

/// Creates and marks a queue whose name the user chose, unless it exists.
pub async fn ensure_named_queue(link: &Link, queue: &ShortString, kind: Kind) -> Answer<()> {
    if find_queue(link, queue).await?.is_some() {
        return Ok(());
    }
    match declare_queue(link, queue, kind.arguments()).await {
        Ok(_) => Mark::of_queue(queue).set(link).await,
        Err(fault) if fault.is(PRECONDITION_FAILED) => Ok(()),
        Err(fault) => Err(fault),
    }
}

/// Deletes a queue whose name the user chose, if Forebay created it.
pub async fn delete_named_queue(link: &Link, queue: &ShortString) -> Answer<()> {
    let mark = Mark::of_queue(queue);
    if mark.is_set(link).await? {
        delete_queue(link, queue).await?;
        mark.clear(link).await?;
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
