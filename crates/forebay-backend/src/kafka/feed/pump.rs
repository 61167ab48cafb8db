//! The background work of an attached feed: filling its [`Intake`], and committing its group's offsets.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset};
use tokio::sync::watch;

use super::group::Group;
use super::intake::{Intake, weight};
use crate::broker::{Level, check_lease};
use crate::kafka::admin::partition_list;
use crate::kafka::cluster::plainly;
use crate::kafka::topic::Log;
use crate::kafka::{record, scan};
use crate::{Error, Lease, Result};

/// Records decoded between two looks at the intake's room, and two yields to other tasks.
const BURST_EVENTS: usize = 1000;
const BURST_BYTES: u64 = 1024 * 1024;
const TICK: Duration = Duration::from_millis(500);
/// Kafka forgets offsets that have not been committed for `offsets.retention.minutes`.
const RECOMMIT_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Pump {
    pub log: Arc<Log>,
    pub group: Group,
    pub incarnation: u32,
    pub intake: Mutex<Intake>,
    pub level: watch::Sender<Level>,
}

impl Pump {
    /// Changes the intake, and announces the level that results.
    pub fn update<T>(&self, change: impl FnOnce(&mut Intake) -> T) -> T {
        let mut intake = self.intake.lock();
        let outcome = change(&mut intake);
        let level = intake.level();
        self.level.send_if_modified(|announced| std::mem::replace(announced, level) != level);
        outcome
    }

    pub async fn run(self: Arc<Self>) {
        let Err(error) = self.fill().await;
        self.update(|intake| intake.fail(error));
    }

    async fn fill(&self) -> Result<std::convert::Infallible> {
        let mut measures = self.log.latest.subscribe();
        measures.mark_changed();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            self.reassign().await?;
            tokio::select! {
                () = self.group.arrivals.notified() => {}
                _ = measures.changed() => {
                    let measure = measures.borrow_and_update().clone();
                    self.update(|intake| intake.observe(measure.as_deref()));
                }
                _ = ticks.tick() => self.update(|intake| intake.revision += u64::from(!intake.passed.offsets.is_empty())),
            }
            if !self.intake.lock().has_room() {
                continue;
            }
            match self.drain() {
                Some(error) => self.recover(error).await?,
                None => self.pass_markers(),
            }
            tokio::task::yield_now().await;
        }
    }

    /// Moves a burst of records from the consumer's queue to the intake, stopping at an error.
    fn drain(&self) -> Option<KafkaError> {
        let (mut events, mut bytes, mut error) = (Vec::new(), 0, None);
        while let Some(polled) = self.group.consumer.poll(Duration::ZERO) {
            match polled {
                Ok(record) => {
                    let event = record::event(&record, self.incarnation);
                    bytes += weight(&event);
                    events.push((record.partition(), record.offset(), event));
                }
                Err(KafkaError::PartitionEOF(_)) => {}
                Err(other) => error = Some(other),
            }
            if error.is_some() || events.len() >= BURST_EVENTS || bytes >= BURST_BYTES {
                // The consumer rings only when its queue was empty.
                self.group.arrivals.notify_one();
                break;
            }
        }
        self.log.sample(events.len() as u64, events.iter().map(|(_, _, event)| event.size()).sum());
        self.update(|intake| {
            events.into_iter().for_each(|(partition, offset, event)| intake.arrive(partition, offset, event))
        });
        error
    }

    /// A transaction's marker moves the consumer's position, and is never returned as a record.
    fn pass_markers(&self) {
        let is_behind = self.intake.lock().is_behind();
        if is_behind && let Ok(positions) = self.group.consumer.position() {
            self.update(|intake| {
                for position in positions.elements() {
                    if let Offset::Offset(offset) = position.offset() {
                        intake.skip_to(position.partition(), offset);
                    }
                }
            });
        }
    }

    async fn reassign(&self) -> Result<()> {
        let displaced = self.intake.lock().take_displaced();
        if displaced.is_empty() {
            return Ok(());
        }
        let reassign = self.group.call("assign partitions", move |consumer, topic| {
            let assigned = consumer.assignment()?;
            let moving = displaced.iter().filter(|(partition, _)| assigned.find_partition(topic, *partition).is_some());
            consumer.incremental_unassign(&partition_list(
                topic,
                moving.map(|(partition, _)| (*partition, Offset::Invalid)),
            )?)?;
            scan::assign(consumer, topic, displaced)
        });
        reassign.await
    }

    async fn recover(&self, error: KafkaError) -> Result<()> {
        let name = &self.log.broker_name;
        match (&error, error.rdkafka_error_code()) {
            (_, Some(Code::AutoOffsetReset | Code::LogTruncation)) => {
                let measure = self.log.measure().await?;
                self.update(|intake| {
                    intake.observe(Some(&measure));
                    // The error does not say which partition has stopped.
                    intake.displace_all();
                    let Some(partition) = intake.overrun(&measure) else { return Ok(()) };
                    Err(Error::Unavailable(format!("Kafka has lost the end of partition {partition} of {name}")))
                })
            }
            (KafkaError::MessageConsumptionFatal(_), _) | (_, Some(Code::TopicAuthorizationFailed)) => {
                Err(self.log.cluster.unavailable(&format!("read {name}"), plainly(&error)))
            }
            (_, Some(Code::BadMessage | Code::BadCompression | Code::NotImplemented)) => {
                tracing::warn!(topic = name, "a batch of records cannot be decoded: {}", plainly(&error));
                Ok(())
            }
            // librdkafka reconnects and retries by itself.
            _ => {
                tracing::debug!(topic = name, "{error}");
                Ok(())
            }
        }
    }
}

/// Has the group's offsets follow `commits`, and commits the last of them when their sender is dropped.
pub(super) async fn keep_committing(
    group: Group,
    mut commits: watch::Receiver<Vec<(i32, i64)>>,
    lease: Option<Arc<dyn Lease>>,
) {
    let (mut is_open, mut was_failing) = (true, false);
    while check_lease(lease.as_deref()).is_ok() {
        let offsets = commits.borrow_and_update().clone();
        let outcome = group.commit(offsets).await;
        if let (Err(error), false) = (&outcome, was_failing) {
            tracing::warn!("{error}; delivery goes on, but other tools will see the group lag");
        }
        was_failing = outcome.is_err();
        if !is_open {
            return;
        }
        let _ = tokio::time::timeout(RECOMMIT_EVERY, commits.changed()).await;
        is_open = tokio::time::timeout(TICK, commits.wait_for(|_| false)).await.is_err();
    }
}
