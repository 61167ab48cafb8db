//! The background work of an attached feed: filling its [`FetchBuffer`], and committing its group's offsets.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::event::NewEvent;
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset};
use tokio::sync::watch;

use super::buffer::{FetchBuffer, memory_size};
use super::group::Group;
use crate::broker::{Lag, check_lease};
use crate::kafka::assignment::{assign, unassign};
use crate::kafka::client::describe_error;
use crate::kafka::damage::is_damage;
use crate::kafka::log::Log;
use crate::kafka::record;
use crate::{Error, Lease, Result, clock};

/// Records decoded between two checks of the buffer's room, and two yields to other tasks.
const BURST_EVENTS: usize = 1000;
const BURST_BYTES: u64 = 1024 * 1024;
const TICK: Duration = Duration::from_millis(500);
/// Kafka forgets offsets that have not been committed for `offsets.retention.minutes`.
const RECOMMIT_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Fetcher {
    pub log: Arc<Log>,
    pub group: Group,
    pub incarnation: u32,
    pub buffer: Mutex<FetchBuffer>,
    pub lag: watch::Sender<Lag>,
}

impl Fetcher {
    /// Changes the buffer, and announces the lag that results.
    pub fn update<T>(&self, change: impl FnOnce(&mut FetchBuffer) -> T) -> T {
        let mut buffer = self.buffer.lock();
        let outcome = change(&mut buffer);
        let lag = buffer.lag();
        self.lag.send_if_modified(|announced| std::mem::replace(announced, lag) != lag);
        outcome
    }

    pub async fn run(self: Arc<Self>) {
        let filling = async {
            let Err(error) = self.fill().await;
            self.update(|buffer| buffer.fail(error));
        };
        tokio::join!(filling, self.preview_partitions());
    }

    async fn fill(&self) -> Result<std::convert::Infallible> {
        let mut infos = self.log.latest.subscribe();
        infos.mark_changed();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            self.reassign().await?;
            tokio::select! {
                () = self.group.arrivals.notified() => {}
                _ = infos.changed() => {
                    let info = infos.borrow_and_update().clone();
                    self.update(|buffer| buffer.observe(info.as_deref()));
                }
                _ = ticks.tick() => self.update(FetchBuffer::tick),
            }
            if !self.buffer.lock().has_room() {
                continue;
            }
            match self.drain() {
                Some(error) => self.recover(error).await?,
                None => self.pass_markers(),
            }
            tokio::task::yield_now().await;
        }
    }

    /// Moves a burst of records from the consumer's queue to the buffer, stopping at an error.
    fn drain(&self) -> Option<KafkaError> {
        let (mut events, mut bytes, mut error) = (Vec::new(), 0, None);
        while let Some(polled) = self.group.consumer.poll(Duration::ZERO) {
            match polled {
                Ok(record) => {
                    let event = record::event(&record, self.incarnation);
                    bytes += memory_size(&event);
                    events.push((record.partition(), record.offset(), event));
                }
                Err(KafkaError::PartitionEOF(partition)) => self.buffer.lock().note_end(partition),
                Err(other) => error = Some(other),
            }
            if error.is_some() || events.len() >= BURST_EVENTS || bytes >= BURST_BYTES {
                // The consumer notifies only when its queue was empty.
                self.group.arrivals.notify_one();
                break;
            }
        }
        self.log.sample(events.len() as u64, events.iter().map(|(_, _, event)| event.size()).sum());
        let now = clock::now();
        self.update(|buffer| {
            events.into_iter().for_each(|(partition, offset, event)| buffer.arrive(partition, offset, event, now))
        });
        error
    }

    /// A transaction's marker moves the consumer's position, and is never returned as a record.
    fn pass_markers(&self) {
        let is_behind = self.buffer.lock().is_behind();
        if is_behind && let Ok(positions) = self.group.consumer.position() {
            self.update(|buffer| {
                for position in positions.elements() {
                    if let Offset::Offset(offset) = position.offset() {
                        buffer.skip_to(position.partition(), offset);
                    }
                }
            });
        }
    }

    async fn reassign(&self) -> Result<()> {
        let seeks = self.buffer.lock().take_seeks();
        if seeks.is_empty() {
            return Ok(());
        }
        self.group.call("assign partitions", move |consumer, topic| assign(consumer, topic, seeks)).await
    }

    /// The buffer can fill before the consumer has come to every partition, and the oldest event may be in any.
    async fn preview_partitions(&self) {
        tokio::time::sleep(TICK).await;
        let (undated, incarnation) = (self.buffer.lock().undated(), self.incarnation);
        let firsts = self.log.cluster.scan(&self.log.broker_name, undated, Vec::new(), move |firsts, record| {
            let event = record::event(record, incarnation);
            firsts.push((record.offset(), NewEvent::default().stored(event.id, event.partition, event.published_at)));
            ControlFlow::Break(())
        });
        let firsts = firsts.await.unwrap_or_default();
        self.update(|buffer| firsts.into_iter().for_each(|(offset, event)| buffer.preview(offset, event)));
    }

    async fn pass_damage(&self) -> Result<()> {
        self.pass_markers();
        self.group.call("stop fetching", |consumer, topic| unassign(consumer, topic, |_| true)).await?;
        let (log, positions) = (self.log.clone(), self.buffer.lock().positions());
        let search = tokio::task::spawn_blocking(move || log.cluster.find_damage(&log.broker_name, positions));
        let found = search.await.ok().and_then(KafkaResult::ok).unwrap_or_default();
        if found.is_empty() {
            // It was damaged on its way here.
            tokio::time::sleep(TICK).await;
        }
        self.update(|buffer| {
            found.into_iter().for_each(|(partition, damage)| buffer.pass_damage(partition, damage.ok()));
            buffer.seek_all();
        });
        Ok(())
    }

    async fn recover(&self, error: KafkaError) -> Result<()> {
        let name = &self.log.broker_name;
        match (&error, error.rdkafka_error_code()) {
            (_, Some(Code::AutoOffsetReset | Code::LogTruncation)) => {
                let info = self.log.measure().await?;
                self.update(|buffer| {
                    buffer.observe(Some(&info));
                    // The error does not say which partition has stopped.
                    buffer.seek_all();
                    let Some(partition) = buffer.overrun(&info) else { return Ok(()) };
                    Err(Error::Unavailable(format!("Kafka has lost the end of partition {partition} of {name}")))
                })
            }
            (KafkaError::MessageConsumptionFatal(_), _) | (_, Some(Code::TopicAuthorizationFailed)) => {
                Err(self.log.cluster.unavailable(&format!("read {name}"), describe_error(&error)))
            }
            _ if is_damage(&error) => self.pass_damage().await,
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
