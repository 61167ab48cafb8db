//! RabbitMQ: the common cases, and what is particular to it. Forebay has only the rights that the manual names.

mod connections;
mod foreign_messages;
mod foreign_queues;
mod others;
mod queues;
mod rights;
mod window;

use std::sync::Arc;

use forebay_backend::{FeedSpec, Topic, TopicSpec};
use forebay_core::settings::Start;
use futures_util::future::join_all;
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};

use crate::reader::Reader;
use crate::rig::{RABBITMQ, Rig, topic_spec, until, variable};

every_broker!(RABBITMQ);

/// Another team's program.
struct Native(Channel);

impl Native {
    async fn connect(url: &str) -> Self {
        let channel = Connection::connect(url, Default::default()).await.unwrap().create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self(channel)
    }

    async fn declare(&self, queue: &str, arguments: FieldTable) {
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        self.0.queue_declare(queue.into(), durable, arguments).await.unwrap();
    }

    async fn send(&self, exchange: &str, key: &str, body: impl ToString, properties: BasicProperties) {
        let body = body.to_string();
        let sent = self.0.basic_publish(exchange.into(), key.into(), Default::default(), body.as_bytes(), properties);
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }

    /// Sends these numbers, with no id, to a queue. Says how many it took.
    async fn fill(&self, queue: &str, numbers: impl Iterator<Item = u64>) -> usize {
        let mut confirms = Vec::new();
        for body in numbers.map(|number| number.to_string()) {
            let properties = BasicProperties::default().with_delivery_mode(2);
            let sent = self.0.basic_publish("".into(), queue.into(), Default::default(), body.as_bytes(), properties);
            confirms.push(sent.await.unwrap());
        }
        join_all(confirms).await.into_iter().filter(|confirm| confirm.as_ref().unwrap().is_ack()).count()
    }

    async fn declare_exchange(&self, exchange: &str, kind: ExchangeKind) {
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.0.exchange_declare(exchange.into(), kind, durable, table([])).await.unwrap();
    }

    async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.0.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table([])).await.unwrap();
    }

    async fn ready(&self, queue: &str) -> u32 {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        self.0.queue_declare(queue.into(), passive, FieldTable::default()).await.unwrap().message_count()
    }

    async fn get(&self, queue: &str) -> Delivery {
        let get = async || self.0.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap();
        until("a message", get).await.delivery
    }
}

async fn start() -> (Rig, Native) {
    let rig = Rig::new(&RABBITMQ).await;
    let native = Native::connect(&variable("AMQP_URL")).await;
    (rig, native)
}

fn table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    entries.into_iter().map(|(name, value)| (name.into(), value)).collect::<std::collections::BTreeMap<_, _>>().into()
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

fn queue_spec() -> TopicSpec {
    topic_spec(&["queue"], |topic| topic.queue = true)
}

async fn queue_topic(rig: &Rig) -> Arc<dyn Topic> {
    rig.backend.open_topic(&rig.name, queue_spec()).await.unwrap()
}

/// The rig's topic as this queue.
async fn topic_on(rig: &Rig, queue: &str) -> Arc<dyn Topic> {
    let mut spec = queue_spec();
    spec.settings.broker_name = Some(queue.into());
    rig.backend.open_topic(&rig.name, spec).await.unwrap()
}

/// The rig's subscription `a`, with a `group`.
async fn group_spec(rig: &Rig, queue: &str) -> FeedSpec {
    FeedSpec { group: Some(queue.into()), ..rig.feed_spec("a", Start::Earliest).await }
}

async fn group_reader(rig: &Rig, topic: &Arc<dyn Topic>, queue: &str) -> Reader {
    Reader::new(topic.attach(group_spec(rig, queue).await).await.unwrap())
}

fn journal_queue(rig: &Rig) -> String {
    own_queue(rig).replace("forebay.queue/", "forebay.state/")
}

/// The queue of the rig's subscription `a`.
fn own_queue(rig: &Rig) -> String {
    format!("forebay.queue/{}/{}", rig.name, rig.subscription("a"))
}
