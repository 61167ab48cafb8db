//! Confirmed, ordered writes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::future_producer::Delivery;
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer};

use super::cluster::{Detached, Quiet, REQUEST};

#[derive(Default)]
pub(super) struct Outgoing {
    /// `None` leaves it to the key.
    pub partition: Option<i32>,
    pub key: Option<Bytes>,
    /// `None` is a tombstone.
    pub value: Option<Bytes>,
    pub headers: Option<OwnedHeaders>,
}

impl Outgoing {
    /// A record of a compacted topic.
    pub fn keyed(partition: i32, key: impl Into<Bytes>, value: Option<Vec<u8>>) -> Self {
        Self { partition: Some(partition), key: Some(key.into()), value: value.map(Bytes::from), headers: None }
    }
}

pub(super) struct Writer {
    config: ClientConfig,
    producer: Mutex<Arc<Detached<FutureProducer<Quiet>>>>,
}

impl Writer {
    pub fn new(config: ClientConfig) -> KafkaResult<Self> {
        Ok(Self { producer: Mutex::new(Arc::new(Detached::new(config.create_with_context(Quiet)?))), config })
    }

    /// An idempotent producer that has lost track of its sequence refuses everything, so it is replaced.
    fn producer(&self) -> KafkaResult<Arc<Detached<FutureProducer<Quiet>>>> {
        let mut producer = self.producer.lock();
        if let Some((_, why)) = producer.client().fatal_error() {
            tracing::warn!("replacing the Kafka producer: {why}");
            *producer = Arc::new(Detached::new(self.config.create_with_context(Quiet)?));
        }
        Ok(producer.clone())
    }

    /// Makes the producer see that a topic has appeared or grown, which it would take minutes to. Blocks.
    pub fn notice(&self, topic: &str) -> KafkaResult<()> {
        self.producer()?.client().fetch_metadata(Some(topic), REQUEST).map(drop)
    }

    /// Returns once every in-sync replica has every record. After an error, any of them may have been stored.
    pub async fn write(&self, topic: &str, records: Vec<Outgoing>) -> KafkaResult<Vec<Delivery>> {
        let producer = self.producer()?;
        let mut reports = Vec::with_capacity(records.len());
        for record in records {
            reports.push(enqueue(&producer, topic, record).await?);
        }
        let mut deliveries = Vec::with_capacity(reports.len());
        for report in reports {
            deliveries.push(report.await.map_err(|_| KafkaError::Canceled)?.map_err(|(error, _)| error)?);
        }
        Ok(deliveries)
    }
}

async fn enqueue(producer: &FutureProducer<Quiet>, topic: &str, outgoing: Outgoing) -> KafkaResult<DeliveryFuture> {
    let Outgoing { partition, key, value, headers } = outgoing;
    let (key, payload) = (key.as_deref(), value.as_deref());
    let mut record = FutureRecord { topic, partition, key, payload, headers, timestamp: None };
    loop {
        record = match producer.send_result(record) {
            Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), record)) => record,
            outcome => return outcome.map_err(|(error, _)| error),
        };
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
