//! Confirmed, ordered writes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::future_producer::{Delivery, OwnedDeliveryResult};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer, PurgeConfig};
use tokio::time::{Instant, timeout_at};

use super::client::{REQUEST_TIMEOUT, SilentContext, is_denial};
use super::login::{Client, Login};

const WRITE_TIMEOUT: Duration = Duration::from_secs(8);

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

/// What became of each record.
type Reports = Vec<KafkaResult<Delivery>>;

/// A producer has one limit for all its batches, so topics that take only small ones need writers of their own.
pub(super) struct Writers {
    login: Arc<Login>,
    config: ClientConfig,
    /// By `batch.size`: the configured one, and that divided by powers of four.
    by_size: Mutex<BTreeMap<usize, Arc<Writer>>>,
    batch_bytes: usize,
}

impl Writers {
    pub fn new(login: Arc<Login>, config: ClientConfig) -> KafkaResult<Self> {
        let batch_bytes = config.get("batch.size").and_then(|bytes| bytes.parse().ok()).unwrap_or(1);
        let by_size = Mutex::new([(batch_bytes, Arc::new(Writer::new(login.clone(), config.clone())?))].into());
        Ok(Self { login, config, by_size, batch_bytes })
    }

    /// Of the largest batches.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    fn writer_for(&self, limit: usize) -> KafkaResult<Arc<Writer>> {
        let mut sizes = std::iter::successors(Some(self.batch_bytes), |size| Some(size / 4).filter(|size| *size > 0));
        let size = sizes.find(|size| *size <= limit).unwrap_or(1);
        Ok(match self.by_size.lock().entry(size) {
            Entry::Occupied(writer) => writer.get().clone(),
            Entry::Vacant(slot) => {
                let mut config = self.config.clone();
                config.set("batch.size", size.to_string());
                slot.insert(Arc::new(Writer::new(self.login.clone(), config)?)).clone()
            }
        })
    }

    /// As [`Writer::refresh_metadata`].
    pub fn refresh_metadata(&self, topic: &str) -> KafkaResult<()> {
        let writers: Vec<_> = self.by_size.lock().values().cloned().collect();
        writers.iter().try_for_each(|writer| writer.refresh_metadata(topic))
    }

    /// As [`Writer::write`], with a report on each record. A record over `batch_bytes` is a batch by itself.
    pub async fn write(&self, topic: &str, records: Vec<Outgoing>, batch_bytes: usize) -> KafkaResult<Reports> {
        self.writer_for(batch_bytes)?.write_each(topic, records).await
    }
}

pub(super) struct Writer {
    login: Arc<Login>,
    config: ClientConfig,
    session: Mutex<Arc<Session>>,
}

/// One idempotent producer. When librdkafka times a record out, it sends the other pending ones again under a new
/// epoch, and Kafka stores those twice. So a write that runs out of time ends the session, with all that is pending.
struct Session {
    producer: Client<FutureProducer<SilentContext>>,
    has_ended: AtomicBool,
    /// The topics that we were denied, and that are about to be asked for again.
    denied: Mutex<HashSet<String>>,
}

impl Session {
    fn new(login: &Login, config: &ClientConfig) -> KafkaResult<Arc<Self>> {
        Ok(Arc::new(Self {
            producer: login.client(config.clone(), |config| config.create_with_context(SilentContext))?,
            has_ended: false.into(),
            denied: Mutex::default(),
        }))
    }

    async fn confirm(self: Arc<Self>, reports: Vec<DeliveryFuture>, until: Instant) -> KafkaResult<Reports> {
        let Ok(reports) = timeout_at(until, join_all(reports)).await else {
            self.has_ended.store(true, Ordering::Release);
            self.producer.purge(PurgeConfig::default().queue().inflight().non_blocking());
            return Err(KafkaError::MessageProduction(RDKafkaErrorCode::MessageTimedOut));
        };
        let report = |report: Result<OwnedDeliveryResult, _>| match report {
            Ok(report) => report.map_err(|(error, _)| error),
            Err(_) => Err(KafkaError::Canceled),
        };
        Ok(reports.into_iter().map(report).collect())
    }

    /// Once denied a topic, librdkafka refuses it by itself until it next asks for it, which can take minutes.
    fn ask_again_soon(self: Arc<Self>, topic: String) {
        if self.denied.lock().insert(topic.clone()) {
            tokio::task::spawn_blocking(move || {
                std::thread::sleep(Duration::from_millis(500));
                self.denied.lock().remove(&topic);
                let _ = self.producer.client().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            });
        }
    }
}

impl Writer {
    pub fn new(login: Arc<Login>, config: ClientConfig) -> KafkaResult<Self> {
        Ok(Self { session: Mutex::new(Session::new(&login, &config)?), login, config })
    }

    fn session(&self) -> KafkaResult<Arc<Session>> {
        let mut session = self.session.lock();
        // A producer that has lost track of its sequence refuses everything.
        let fault = session.producer.client().fatal_error();
        fault.iter().for_each(|(_, why)| tracing::warn!("replacing the Kafka producer: {why}"));
        if fault.is_some() || session.has_ended.load(Ordering::Acquire) {
            *session = Session::new(&self.login, &self.config)?;
        }
        Ok(session.clone())
    }

    /// Makes the producer see that a topic has appeared or grown, which it would take minutes to. Blocks.
    pub fn refresh_metadata(&self, topic: &str) -> KafkaResult<()> {
        self.session()?.producer.client().fetch_metadata(Some(topic), REQUEST_TIMEOUT).map(drop)
    }

    /// Returns once every in-sync replica has every record. After an error, any of them may have been stored.
    pub async fn write(&self, topic: &str, records: Vec<Outgoing>) -> KafkaResult<Vec<Delivery>> {
        self.write_each(topic, records).await?.into_iter().collect()
    }

    async fn write_each(&self, topic: &str, records: Vec<Outgoing>) -> KafkaResult<Reports> {
        let session = self.session()?;
        let reports = Self::send(session.clone(), topic, records).await;
        let has_failed = !reports.as_ref().is_ok_and(|reports| reports.iter().all(KafkaResult::is_ok));
        // The records of a producer that has stopped say only that they were dropped.
        if has_failed && let Some((code, _)) = session.producer.client().fatal_error() {
            return Err(KafkaError::MessageProduction(code));
        }
        let is_denied = |reports: &Reports| reports.iter().any(|report| report.as_ref().is_err_and(is_denial));
        if reports.as_ref().map_or_else(is_denial, is_denied) {
            session.ask_again_soon(topic.into());
        }
        reports
    }

    async fn send(session: Arc<Session>, topic: &str, records: Vec<Outgoing>) -> KafkaResult<Reports> {
        let until = Instant::now() + WRITE_TIMEOUT;
        let mut reports = Vec::with_capacity(records.len());
        for record in records {
            reports.push(enqueue(&session.producer, topic, record).await?);
        }
        // On a task of its own, so that the time-out holds even if the caller stops waiting.
        tokio::spawn(session.confirm(reports, until)).await.unwrap_or(Err(KafkaError::Canceled))
    }
}

async fn enqueue(
    producer: &FutureProducer<SilentContext>,
    topic: &str,
    outgoing: Outgoing,
) -> KafkaResult<DeliveryFuture> {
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
