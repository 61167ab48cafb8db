//! The subscription's consumer group. Its committed offsets say where a new feed starts; from then on the journal
//! decides, and they follow it for other tools to read.

use std::sync::Arc;

use forebay_core::settings::Start;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Notify;

use super::Names;
use crate::Result;
use crate::kafka::admin::{offsets_in, partition_list};
use crate::kafka::cluster::{Cluster, Detached, Fetcher, Quiet, REQUEST, patiently};
use crate::kafka::ffi;
use crate::kafka::topic::Measure;

/// A consumer that commits as the group, and never joins it.
#[derive(Clone)]
pub(super) struct Group {
    cluster: Arc<Cluster>,
    topic: String,
    pub consumer: Arc<Detached<Fetcher>>,
    /// Notified when the consumer's queue stops being empty.
    pub arrivals: Arc<Notify>,
}

impl Group {
    pub async fn new(cluster: &Arc<Cluster>, names: &Names) -> Result<Self> {
        let (group, arrivals) = (names.group.clone(), Arc::new(Notify::new()));
        let bell = arrivals.clone();
        let consumer = cluster.call("start a consumer", move |cluster| {
            let mut consumer: Fetcher = cluster.options.consumer(&group, "error").create_with_context(Quiet)?;
            consumer.set_nonempty_callback(move || bell.notify_one());
            Ok(Arc::new(Detached::new(consumer)))
        });
        Ok(Self { consumer: consumer.await?, cluster: cluster.clone(), topic: names.topic.clone(), arrivals })
    }

    /// Runs a blocking call, which is given the consumer and the topic.
    pub async fn call<T: Send + 'static>(
        &self,
        doing: &str,
        work: impl FnOnce(&Fetcher, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let (consumer, topic) = (self.consumer.clone(), self.topic.clone());
        self.cluster.call(doing, move |_| work(&consumer, &topic)).await
    }

    /// Where the group starts in each partition, which is committed if this call chose it.
    ///
    /// `measure` is older than the look at the group, so a server that enrols it at the same time as another never
    /// commits an end that lies past events published after the other was done.
    pub async fn start(&self, measure: &Measure, start: Start) -> Result<Vec<i64>> {
        let partitions = measure.shape.partitions;
        let committed = self.call("read a group's offsets", move |consumer, topic| {
            patiently(|timeout| offsets_in(&consumer.committed_offsets(every_partition(topic, partitions)?, timeout)?))
        });
        let committed = committed.await?;
        let is_new = committed.iter().all(Option::is_none);
        let offsets = committed.iter().zip(&measure.held).map(|(committed, held)| match committed {
            Some(offset) => *offset,
            None if is_new && start == Start::Latest => held.end,
            None => held.start,
        });
        let offsets: Vec<i64> = offsets.collect();
        if is_new {
            self.commit((0..).zip(offsets.clone()).collect()).await?;
        }
        Ok(offsets)
    }

    pub async fn commit(&self, offsets: Vec<(i32, i64)>) -> Result<()> {
        self.call("commit a group's offsets", move |consumer, topic| {
            let list =
                partition_list(topic, offsets.iter().map(|&(partition, offset)| (partition, Offset::Offset(offset))))?;
            patiently(|_| consumer.commit(&list, CommitMode::Sync))
        })
        .await
    }
}

fn every_partition(topic: &str, partitions: i32) -> KafkaResult<TopicPartitionList> {
    partition_list(topic, (0..partitions).map(|partition| (partition, Offset::Invalid)))
}

pub(super) async fn delete_offsets(cluster: &Arc<Cluster>, names: &Names) -> Result<()> {
    // Deleting a topic deletes the offsets for it.
    let Some(shape) = cluster.describe(&names.topic).await? else { return Ok(()) };
    let Names { group, topic } = names.clone();
    let delete = move |cluster: &Cluster| {
        ffi::delete_offsets(cluster.probe.client(), &group, &every_partition(&topic, shape.partitions)?, REQUEST)
    };
    cluster.call("delete a group's offsets", delete).await
}
