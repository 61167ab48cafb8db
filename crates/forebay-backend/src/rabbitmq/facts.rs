//! What kind of queue the user named, and its arguments. AMQP shows them only in the words of a refusal, and shows
//! policies not at all.

use forebay_core::diagnosis::Hazard;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::connection::{self, AmqpResult, PRECONDITION_FAILED, call};
use super::layout::{DELIVERY_LIMIT, QueueKind};
use super::notices;
use super::pool::ConnectionPool;

/// More than a queue has arguments.
const DECLARATIONS_MAX: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub struct QueueFacts {
    pub kind: QueueType,
    /// Those that could be learnt; none without the right to configure the queue.
    arguments: FieldTable,
    auto_delete: bool,
}

impl QueueFacts {
    /// Of a queue that Forebay named.
    pub fn of_own(kind: QueueKind) -> Self {
        let arguments = kind.arguments();
        let kind = if kind == QueueKind::Classic { QueueType::Classic } else { QueueType::Quorum };
        Self { kind, arguments, auto_delete: false }
    }

    /// Changes nothing, and takes no message. Fails if the user may not read the queue.
    pub async fn learn(connections: &ConnectionPool, queue: &ShortString) -> AmqpResult<Self> {
        let mut facts = Self { kind: learn_type(connections, queue).await?, ..Self::default() };
        if facts.kind != QueueType::Stream {
            facts.learn_arguments(connections, queue).await?;
        }
        Ok(facts)
    }

    /// A declaration that differs from the queue is refused with one of the differences, so it is repeated until it
    /// has none.
    async fn learn_arguments(&mut self, connections: &ConnectionPool, queue: &ShortString) -> AmqpResult<()> {
        let mut options = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        // This is checked only when a queue is created, so one that has just been deleted is not made again.
        self.arguments.insert("x-max-age".into(), AMQPValue::LongString("never".into()));
        for _ in 0..DECLARATIONS_MAX {
            let channel = connections.channel().await?;
            let refusal = match call(channel.queue_declare(queue.clone(), options, self.arguments.clone())).await {
                Err(error) if error.code.is_none() => return Err(error),
                Err(refusal) => refusal,
                Ok(_) => break,
            };
            match difference(&refusal.text) {
                Some(("durable", _)) => options.durable = false,
                Some(("auto_delete", _)) => (options.auto_delete, self.auto_delete) = (true, true),
                Some((name, value)) => _ = self.arguments.insert(ShortString::truncated(name), value),
                None => break,
            }
        }
        Ok(())
    }

    fn number(&self, name: &str) -> Option<u64> {
        match self.arguments.inner().get(name)? {
            AMQPValue::LongInt(number) => u64::try_from(*number).ok(),
            AMQPValue::LongLongInt(number) => u64::try_from(*number).ok(),
            _ => None,
        }
    }

    pub fn max_length(&self) -> Option<u64> {
        self.number("x-max-length")
    }

    pub fn max_bytes(&self) -> Option<u64> {
        self.number("x-max-length-bytes")
    }

    /// It may drop a message that has been returned too often. Quorum queues do by default from RabbitMQ 4.0.
    pub fn may_limit_deliveries(&self) -> bool {
        self.kind != QueueType::Classic && self.number("x-delivery-limit") < Some(DELIVERY_LIMIT.unsigned_abs().into())
    }

    /// The limit, if the queue's arguments state one.
    pub fn delivery_limit(&self) -> Option<u64> {
        self.number("x-delivery-limit").filter(|_| self.may_limit_deliveries())
    }

    fn drops_oldest(&self) -> bool {
        let overflow = self.arguments.inner().get("x-overflow");
        let rejects = matches!(overflow, Some(AMQPValue::LongString(it)) if it.as_bytes().starts_with(b"reject"));
        !rejects && self.max_length().or(self.max_bytes()).is_some()
    }

    /// It removes messages in a way that Forebay can neither prevent nor count.
    pub fn removes_messages(&self) -> bool {
        self.drops_oldest()
            || self.auto_delete
            || self.number("x-message-ttl").is_some()
            || self.delivery_limit() == Some(0)
    }

    /// A queue with a dead-letter exchange passes on what it removes.
    pub fn hazard(&self, queue: &ShortString) -> Option<Hazard> {
        let mut found = Vec::new();
        let mut add = |how: String, fix: &str| {
            found.push(Hazard { why: format!("The queue {queue} {how}."), fix: format!("Make it again {fix}.") });
        };
        if !self.arguments.contains_key("x-dead-letter-exchange") {
            if let Some(limit) = self.delivery_limit() {
                let how = format!("has a delivery limit of {limit}, and drops a message that is returned more often");
                add(how, "with a dead-letter exchange, or with x-delivery-limit 2147483647");
            }
            if self.drops_oldest() {
                let how = "has a length limit, and drops its oldest messages when it is full";
                add(how.into(), "with a dead-letter exchange, or with x-overflow reject-publish");
            }
            if let Some(millis) = self.number("x-message-ttl") {
                let how = format!("drops a message that has waited for {millis} ms");
                add(how, "with a dead-letter exchange, or without x-message-ttl");
            }
        }
        if self.auto_delete {
            add("is deleted with its messages whenever its last consumer stops".into(), "without auto-delete");
        }
        notices::join(&found)
    }
}

/// Only a stream takes an offset, and only with a prefetch, so every queue refuses this consumer in its own words.
async fn learn_type(connections: &ConnectionPool, queue: &ShortString) -> AmqpResult<QueueType> {
    let (channel, mut arguments) = (connections.channel().await?, FieldTable::default());
    arguments.insert("x-stream-offset".into(), AMQPValue::LongString("next".into()));
    match call(channel.basic_consume(queue.clone(), "forebay".into(), Default::default(), arguments)).await {
        Err(refusal) if refusal.is(PRECONDITION_FAILED) => Ok(match &refusal.text {
            text if text.ends_with("rabbit_classic_queue") => QueueType::Classic,
            text if text.ends_with("rabbit_quorum_queue") => QueueType::Quorum,
            text if text.contains("- consumer prefetch count is not set") => QueueType::Stream,
            _ => QueueType::Unknown,
        }),
        Err(error) => Err(error),
        // The broker gives consumers a prefetch by default.
        Ok(_consumer) => {
            connection::close(&channel).await;
            Ok(QueueType::Stream)
        }
    }
}

/// The argument that a refusal names, with the queue's own value.
fn difference(refusal: &str) -> Option<(&str, AMQPValue)> {
    let (name, _) = refusal.split_once("inequivalent arg '")?.1.split_once('\'')?;
    let current = refusal.rsplit_once(" but current is ")?.1.strip_suffix('\'')?;
    let (value, kind) = match current.strip_prefix("the value '") {
        Some(typed) => typed.rsplit_once("' of type '")?,
        None => (current.strip_prefix('\'')?, "longstr"),
    };
    let value = match kind {
        "longstr" => AMQPValue::LongString(value.into()),
        "bool" => AMQPValue::Boolean(value == "true"),
        _ => AMQPValue::LongLongInt(value.parse().ok()?),
    };
    Some((name, value))
}
