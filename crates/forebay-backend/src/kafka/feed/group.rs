//! The subscription's consumer group. Its committed offsets say where a new feed starts; from then on the journal
//! decides, and they follow it for other tools to read.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::settings::Start;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Notify;

use super::FeedNames;
use crate::Result;
use crate::kafka::admin::{offsets_in, partition_list};
use crate::kafka::client::{PlainConsumer, REQUEST_TIMEOUT, SilentContext, is_denial, with_retries};
use crate::kafka::cluster::Cluster;
use crate::kafka::ffi;
use crate::kafka::log::TopicInfo;
use crate::kafka::login::Client;

/// A consumer that commits as the group, and never joins it.
#[derive(Clone)]
pub(super) struct Group {
    cluster: Arc<Cluster>,
    name: String,
    topic: String,
    pub consumer: Client<PlainConsumer>,
    /// Notified when the consumer's queue stops being empty.
    pub arrivals: Arc<Notify>,
}

impl Group {
    pub async fn new(cluster: &Arc<Cluster>, names: &FeedNames) -> Result<Self> {
        let (group, arrivals) = (names.group.clone(), Arc::new(Notify::new()));
        let notify = arrivals.clone();
        let consumer = cluster.call("start a consumer", move |cluster| {
            cluster.options.login.client(cluster.options.consumer(&group, "error"), |config| {
                let mut consumer: PlainConsumer = config.create_with_context(SilentContext)?;
                consumer.set_nonempty_callback(move || notify.notify_one());
                Ok(consumer)
            })
        });
        let FeedNames { group: name, topic } = names.clone();
        Ok(Self { consumer: consumer.await?, cluster: cluster.clone(), name, topic, arrivals })
    }

    /// Runs a blocking call, which is given the consumer and the topic.
    pub async fn call<T: Send + 'static>(
        &self,
        doing: &str,
        work: impl FnOnce(&PlainConsumer, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let (consumer, topic) = (self.consumer.clone(), self.topic.clone());
        self.cluster.call(doing, move |_| work(&consumer, &topic)).await
    }

    /// Where the group starts in each partition, which is committed if this call chose it.
    ///
    /// `info` must be read before the group's offsets are. Otherwise, when two servers create the subscription at once,
    /// the slower could commit an end past events that were published after the faster was done.
    pub async fn start(&self, info: &TopicInfo, start: Start) -> Result<Vec<i64>> {
        let partitions = info.metadata.partitions;
        let doing = format!("read the offsets of the group {}", self.name);
        let committed = self.call(&doing, move |consumer, topic| {
            with_retries(|timeout| {
                let committed = consumer.committed_offsets(every_partition(topic, partitions)?, timeout);
                // A group that we may not describe has no coordinator for us, so the request itself only times out.
                let queued = std::iter::from_fn(|| consumer.poll(Duration::ZERO));
                let mut denials = queued.filter_map(KafkaResult::err).filter(is_denial);
                offsets_in(&committed.map_err(|error| denials.next().unwrap_or(error))?)
            })
        });
        let committed = committed.await?;
        let is_new = committed.iter().all(Option::is_none);
        let offsets = committed.iter().zip(&info.watermarks).map(|(committed, watermarks)| match committed {
            Some(offset) => *offset,
            None if is_new && start == Start::Latest => watermarks.end,
            None => watermarks.start,
        });
        let offsets: Vec<i64> = offsets.collect();
        if is_new {
            self.commit((0..).zip(offsets.clone()).collect()).await?;
        }
        Ok(offsets)
    }

    pub async fn commit(&self, offsets: Vec<(i32, i64)>) -> Result<()> {
        self.call(&format!("commit the offsets of the group {}", self.name), move |consumer, topic| {
            let list =
                partition_list(topic, offsets.iter().map(|&(partition, offset)| (partition, Offset::Offset(offset))))?;
            with_retries(|_| consumer.commit(&list, CommitMode::Sync))
        })
        .await
    }
}

fn every_partition(topic: &str, partitions: i32) -> KafkaResult<TopicPartitionList> {
    partition_list(topic, (0..partitions).map(|partition| (partition, Offset::Invalid)))
}

pub(super) async fn delete_offsets(cluster: &Arc<Cluster>, names: &FeedNames) -> Result<()> {
    // Deleting a topic deletes the offsets for it.
    let Some(metadata) = cluster.describe(&names.topic).await? else { return Ok(()) };
    let FeedNames { group, topic } = names.clone();
    let delete = move |cluster: &Cluster| {
        ffi::delete_offsets(
            cluster.query_client.client(),
            &group,
            &every_partition(&topic, metadata.partitions)?,
            REQUEST_TIMEOUT,
        )
    };
    cluster.call("delete a group's offsets", delete).await
}
