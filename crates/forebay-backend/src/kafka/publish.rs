//! Writing events to a topic, in batches that it takes.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_core::capability::{BackendKind, Capability};
use forebay_core::event::{NewEvent, Published};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::future_producer::Delivery;

use super::client::describe_error;
use super::log::{Log, TopicInfo};
use super::options::RECORD_BYTES_MAX;
use super::record::{self, RecordAddress};
use super::writer::Outgoing;
use crate::{Error, Result};

fn is_too_large(report: &KafkaResult<Delivery>) -> bool {
    matches!(report, Err(KafkaError::MessageProduction(RDKafkaErrorCode::MessageSizeTooLarge)))
}

/// Whether an event was stored after one of its key was refused.
fn has_overtaken(events: &[NewEvent], reports: &[KafkaResult<Delivery>]) -> bool {
    let mut refused = HashSet::new();
    events.iter().zip(reports).any(|(event, report)| match (&event.key, report) {
        (Some(key), Ok(_)) => refused.contains(key),
        (key, _) => {
            refused.extend(key);
            false
        }
    })
}

pub(super) struct Publisher {
    log: Arc<Log>,
    /// Counts keyless events, which go to each partition in turn.
    keyless: AtomicUsize,
    /// Falls whenever the topic refuses a batch that its settings, as far as they are known, allow.
    batch_bytes_max: AtomicUsize,
}

impl Publisher {
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, keyless: AtomicUsize::new(fastrand::u16(..).into()), batch_bytes_max: AtomicUsize::new(usize::MAX) }
    }

    pub async fn publish(&self, events: &[NewEvent], info: &TopicInfo) -> Result<Vec<Published>> {
        let batch_bytes = info.config.batch_bytes_max().min(self.batch_bytes_max.load(Ordering::Relaxed));
        let mut reports = self.write(events.iter(), info, batch_bytes).await?;
        if reports.iter().any(is_too_large) {
            self.write_again(events, &mut reports, batch_bytes).await?;
        }
        let (name, incarnation) = (&self.log.broker_name, info.metadata.incarnation);
        let published = reports.iter().enumerate().map(|(index, report)| match report {
            Ok(Delivery { partition, offset, .. }) => {
                let id = RecordAddress { incarnation, partition: *partition, offset: *offset }.id();
                Ok(Published { id, duplicate: false })
            }
            Err(_) if is_too_large(report) => {
                let limit = format!("too large for the Kafka topic {name} (max.message.bytes)");
                Err(Error::TooLarge(match events.len() {
                    1 => format!("the event is {limit}"),
                    _ => format!("events[{index}] is {limit}; others of the batch may have been stored"),
                }))
            }
            Err(error) => Err(self.log.cluster.unavailable(&self.doing(), describe_error(error))),
        });
        let published = published.collect::<Result<Vec<_>>>()?;
        self.log.sample(events.len() as u64, events.iter().map(|event| event.body.len() as u64).sum());
        Ok(published)
    }

    fn doing(&self) -> String {
        format!("confirm a publish to {}", self.log.broker_name)
    }

    async fn write(
        &self,
        events: impl Iterator<Item = &NewEvent>,
        info: &TopicInfo,
        batch_bytes: usize,
    ) -> Result<Vec<KafkaResult<Delivery>>> {
        let Log { cluster, broker_name, .. } = &*self.log;
        let records = events.map(|event| self.record(event, info)).collect::<Result<_>>()?;
        cluster.within(&self.doing(), cluster.events.write(broker_name, records, batch_bytes)).await
    }

    /// The limit is on a whole batch, which may hold other callers' events too, and it may have just been lowered or be
    /// hidden from us. A batch that is refused is not stored, so its events can be sent again.
    async fn write_again(
        &self,
        events: &[NewEvent],
        reports: &mut [KafkaResult<Delivery>],
        tried: usize,
    ) -> Result<()> {
        let info = self.log.measure_with(true).await?;
        let lowered = Some(info.config.batch_bytes_max()).filter(|limit| *limit < tried);
        let learn = || {
            let tried = tried.min(self.log.cluster.events.batch_bytes());
            lowered.is_none().then(|| self.batch_bytes_max.fetch_min(tried / 4, Ordering::Relaxed))
        };
        if has_overtaken(events, reports) {
            learn();
            let why = "it took only a part of the batch, for its max.message.bytes; the next is sent in smaller parts";
            return Err(self.log.cluster.unavailable(&self.doing(), why));
        }
        let refused: Vec<usize> = (0..events.len()).filter(|index| is_too_large(&reports[*index])).collect();
        let again: Vec<&NewEvent> = refused.iter().map(|index| &events[*index]).collect();
        let again = self.write(again.into_iter(), &info, lowered.unwrap_or(0)).await?;
        if again.iter().all(KafkaResult::is_ok) {
            learn();
        }
        refused.into_iter().zip(again).for_each(|(index, report)| reports[index] = report);
        Ok(())
    }

    fn record(&self, event: &NewEvent, info: &TopicInfo) -> Result<Outgoing> {
        if event.delay.is_some_and(|delay| !delay.is_zero()) {
            return Err(Error::Unsupported(BackendKind::Kafka.refusal(Capability::Delay)));
        }
        if event.idempotency_key.is_some() {
            return Err(Error::Unsupported(BackendKind::Kafka.refusal(Capability::Idempotency)));
        }
        let (name, size_max) = (&self.log.broker_name, info.config.record_bytes_max.min(RECORD_BYTES_MAX));
        let (mut record, size) = record::outgoing(event, None);
        if size > size_max {
            let limit = format!("the Kafka topic {name} takes {size_max} (max.message.bytes)");
            return Err(Error::TooLarge(format!("the event makes a record of {size} bytes, and {limit}")));
        }
        if record.key.is_none() && info.config.compacted {
            return Err(Error::Invalid(format!("the Kafka topic {name} is compacted, so each event needs a key")));
        }
        if record.key.is_none() {
            record.partition = Some((self.keyless.fetch_add(1, Ordering::Relaxed) % info.watermarks.len()) as i32);
        }
        Ok(record)
    }
}
