//! RabbitMQ: the common cases, and what is particular to it.

mod connections;
mod others;
mod queues;
mod window;

use std::sync::Arc;

use forebay_backend::{Topic, TopicSpec};
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Connection};

use crate::rig::{RABBITMQ, Rig, topic_spec, until};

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
    let native = Native::connect(&rig.url()).await;
    (rig, native)
}

fn table<const N: usize>(entries: [(&str, lapin::types::AMQPValue); N]) -> FieldTable {
    entries.into_iter().map(|(name, value)| (name.into(), value)).collect::<std::collections::BTreeMap<_, _>>().into()
}

fn text(value: &str) -> lapin::types::AMQPValue {
    lapin::types::AMQPValue::LongString(value.into())
}

fn queue_spec() -> TopicSpec {
    topic_spec(&["queue"], |topic| topic.queue = true)
}

async fn queue_topic(rig: &Rig) -> Arc<dyn Topic> {
    rig.backend.open_topic(&rig.name, queue_spec()).await.unwrap()
}

/// The queue of the rig's subscription `a`.
fn own_queue(rig: &Rig) -> String {
    format!("forebay.queue/{}/{}", rig.name, rig.subscription("a"))
}
