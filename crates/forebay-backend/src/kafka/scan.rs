//! Reading given ranges of offsets of a topic, outside any subscription.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};

use super::admin::partition_list;
use super::assignment::{assign, unassign};
use super::client::{PlainConsumer, REQUEST_TIMEOUT, SilentContext, describe_error, is_denial};
use super::cluster::Cluster;
use super::damage::is_damage;
use super::internal_topics::READER_GROUP;
use super::login::Client;
use crate::Result;

impl Cluster {
    /// A consumer of each `(partition, offset)`, or of the oldest record after it. Blocks.
    pub fn reader(
        &self,
        topic: &str,
        from: impl IntoIterator<Item = (i32, i64)>,
    ) -> KafkaResult<Client<PlainConsumer>> {
        let config = self.options.consumer(READER_GROUP, "earliest");
        let consumer: Client<PlainConsumer> =
            self.options.login.client(config, |config| config.create_with_context(SilentContext))?;
        assign(&consumer, topic, from)?;
        Ok(consumer)
    }

    /// Shows `visit` the records of each `(partition, offsets)` in order, until it breaks off that partition.
    /// It takes as long as it needs while records keep coming.
    pub async fn scan<S: Send + 'static>(
        self: &Arc<Self>,
        topic: &str,
        mut ranges: HashMap<i32, Range<i64>>,
        mut state: S,
        mut visit: impl FnMut(&mut S, &BorrowedMessage<'_>) -> ControlFlow<()> + Send + 'static,
    ) -> Result<S> {
        ranges.retain(|_, offsets| !offsets.is_empty());
        if ranges.is_empty() {
            return Ok(state);
        }
        let (doing, cluster, topic) = (format!("read {topic}"), self.clone(), topic.to_owned());
        let permit = async { self.scans.clone().acquire_owned().await.map_err(|_| KafkaError::Canceled) };
        let permit = self.within(&doing, permit).await?;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            read(&cluster, &topic, ranges, |message| visit(&mut state, message)).map(|()| state)
        });
        task.await
            .unwrap_or(Err(KafkaError::Canceled))
            .map_err(|error| self.unavailable(&doing, describe_error(&error)))
    }
}

/// Passes over what is damaged.
fn read(
    cluster: &Cluster,
    topic: &str,
    mut ranges: HashMap<i32, Range<i64>>,
    mut visit: impl FnMut(&BorrowedMessage<'_>) -> ControlFlow<()>,
) -> KafkaResult<()> {
    let starts = |ranges: &HashMap<i32, Range<i64>>| Vec::from_iter(ranges.iter().map(|(at, it)| (*at, it.start)));
    let consumer = cluster.reader(topic, starts(&ranges))?;
    let mut progress = Instant::now();
    let mut cause = KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut);
    while !ranges.is_empty() {
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                progress = Instant::now();
                let Some(offsets) = ranges.get_mut(&message.partition()) else { continue };
                let stopped = offsets.contains(&message.offset()) && visit(&message).is_break();
                offsets.start = offsets.start.max(message.offset() + 1);
                if stopped || offsets.is_empty() {
                    ranges.remove(&message.partition());
                    // Or a long partition would be fetched to its end while another is awaited.
                    consumer.pause(&partition_list(topic, [(message.partition(), Offset::Invalid)])?)?;
                }
            }
            Some(Err(KafkaError::PartitionEOF(partition))) => drop(ranges.remove(&partition)),
            Some(Err(error)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::TopicAuthorizationFailed) => {
                return Err(error);
            }
            Some(Err(error)) if is_damage(&error) => {
                unassign(&consumer, topic, |_| true)?;
                for (partition, damage) in cluster.find_damage(topic, starts(&ranges))? {
                    let damage = damage?;
                    cluster.note_damage(topic, &damage);
                    ranges.entry(partition).and_modify(|offsets| offsets.start = damage.offsets.end);
                    progress = Instant::now();
                }
                ranges.retain(|_, offsets| !offsets.is_empty());
                assign(&consumer, topic, starts(&ranges))?;
                cause = error;
            }
            // librdkafka recovers from most errors by itself.
            Some(Err(error)) if !is_denial(&error) => cause = error,
            _ => {}
        }
        if progress.elapsed() > REQUEST_TIMEOUT {
            return Err(cause);
        }
    }
    Ok(())
}
