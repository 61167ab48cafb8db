//! Another program that uses RabbitMQ.

use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, Consumer};

use super::{RUNTIME, broker_url, until_some};

pub struct Neighbour(Channel);

impl Neighbour {
    pub fn connect() -> Self {
        let url = broker_url("AMQP_URL");
        let open = async { Connection::connect(&url, Default::default()).await?.create_channel().await };
        Self(RUNTIME.block_on(open).unwrap())
    }

    pub fn declare(&self, queue: &str, kind: Option<&str>) {
        let mut arguments = FieldTable::default();
        kind.map(|kind| arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into())));
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        RUNTIME.block_on(self.0.queue_declare(queue.into(), durable, arguments)).unwrap();
    }

    pub fn delete(&self, queue: &str) {
        RUNTIME.block_on(self.0.queue_delete(queue.into(), Default::default())).unwrap();
    }

    pub fn send(&self, queue: &str, body: &str) {
        self.send_with(queue, body, BasicProperties::default());
    }

    pub fn send_with(&self, queue: &str, body: &str, properties: BasicProperties) {
        let sending = self.0.basic_publish("".into(), queue.into(), Default::default(), body.as_bytes(), properties);
        RUNTIME.block_on(sending).unwrap();
    }

    pub fn get(&self, queue: &str) -> Delivery {
        let get = || RUNTIME.block_on(self.0.basic_get(queue.into(), BasicGetOptions { no_ack: true }));
        until_some("a message", || get().unwrap()).delivery
    }

    /// Nobody else may consume the queue until the consumer is dropped.
    pub fn consume_alone(&self, queue: &str) -> Consumer {
        let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
        RUNTIME.block_on(self.0.basic_consume(queue.into(), "alone".into(), exclusive, Default::default())).unwrap()
    }
}
