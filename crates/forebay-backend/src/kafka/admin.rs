//! Asking about topics, and changing and deleting them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{AdminOptions, NewPartitions, TopicResult};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::client::{REQUEST_TIMEOUT, with_retries};
use super::cluster::{Cluster, QueryClient};
use super::ffi::{self, Config, TopicMetadata};
use crate::Result;

/// A list with an entry for each `(partition, offset)`.
pub(super) fn partition_list(
    topic: &str,
    at: impl IntoIterator<Item = (i32, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    at.into_iter().try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}

/// The offsets in an answer, by partition; `None` where it has no number.
pub(super) fn offsets_in(list: &TopicPartitionList) -> KafkaResult<Vec<Option<i64>>> {
    let mut entries = list.elements();
    entries.sort_by_key(|entry| entry.partition());
    let number = |offset: Offset| offset.to_raw().filter(|offset| *offset >= 0);
    entries.iter().map(|entry| entry.error().map(|()| number(entry.offset()))).collect()
}

fn options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(REQUEST_TIMEOUT + Duration::from_secs(1)))
        .operation_timeout(Some(REQUEST_TIMEOUT))
}

fn failure(results: Vec<TopicResult>) -> Option<Code> {
    results.into_iter().find_map(|result| result.err()).map(|(_, code)| code)
}

/// For each partition, its first offset at or after `when`: a time in milliseconds, or one of its ends. Blocks.
fn look_up(client: &QueryClient, topic: &str, partitions: i32, when: Offset) -> KafkaResult<Vec<Option<i64>>> {
    with_retries(|timeout| {
        let question = partition_list(topic, (0..partitions).map(|partition| (partition, when)))?;
        offsets_in(&client.offsets_for_times(question, timeout)?)
    })
}

impl Cluster {
    pub async fn describe(self: &Arc<Self>, topic: &str) -> Result<Option<TopicMetadata>> {
        let (doing, topic) = (format!("describe {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| ffi::describe(cluster.query_client.client(), &topic, REQUEST_TIMEOUT)).await
    }

    /// Waits until the brokers, and then our clients, know of at least `count` partitions.
    pub async fn await_partitions(self: &Arc<Self>, topic: &str, count: i32) -> Result<TopicMetadata> {
        let (doing, topic) = (format!("describe {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| {
            let metadata = with_retries(|timeout| {
                let metadata = ffi::describe(cluster.query_client.client(), &topic, timeout)?;
                metadata
                    .filter(|metadata| metadata.partitions >= count)
                    .ok_or(KafkaError::AdminOp(Code::UnknownTopicOrPartition))
            })?;
            cluster.query_client.fetch_metadata(Some(&topic), REQUEST_TIMEOUT)?;
            cluster.uncommitted_client.fetch_metadata(Some(&topic), REQUEST_TIMEOUT)?;
            cluster.events.refresh_metadata(&topic)?;
            cluster.records.refresh_metadata(&topic)?;
            Ok(metadata)
        })
        .await
    }

    pub async fn grow(self: &Arc<Self>, topic: &str, partitions: i32) -> Result<()> {
        let (doing, request) = (format!("add partitions to {topic}"), NewPartitions::new(topic, partitions as usize));
        match failure(self.within(&doing, self.admin.create_partitions([&request], &options())).await?) {
            // The latter when another server was first.
            None | Some(Code::InvalidPartitions) => self.await_partitions(topic, partitions).await.map(drop),
            Some(code) => Err(self.unavailable(&doing, code)),
        }
    }

    /// `None` if the broker will not show them.
    pub async fn config(self: &Arc<Self>, topic: &str) -> Result<Option<Config>> {
        let (doing, topics) = (format!("read the settings of {topic}"), [topic.to_owned()]);
        self.call(&doing, move |cluster| {
            with_retries(|timeout| match ffi::configs(cluster.admin.inner(), &topics, timeout)?.pop() {
                Some((_, Err(error @ KafkaError::AdminOp(Code::UnknownTopicOrPartition)))) => Err(error),
                answer => Ok(answer.and_then(|(_, config)| config.ok())),
            })
        })
        .await
    }

    pub async fn set_config(self: &Arc<Self>, topic: &str, key: &'static str, value: String) -> Result<()> {
        let (doing, topic) = (format!("set {key} of {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| {
            ffi::set_config(cluster.query_client.client(), &topic, (key, &value), REQUEST_TIMEOUT)
        })
        .await
    }

    pub async fn delete(&self, topic: &str) -> Result<()> {
        let doing = format!("delete {topic}");
        match failure(self.within(&doing, self.admin.delete_topics(&[topic], &options())).await?) {
            None | Some(Code::UnknownTopicOrPartition) => Ok(()),
            Some(code) => Err(self.unavailable(&doing, code)),
        }
    }

    /// Deletes the records of partition 0 that come before `offset`.
    pub async fn trim(&self, topic: &str, offset: i64) -> Result<()> {
        let delete = async {
            let before = partition_list(topic, [(0, Offset::Offset(offset))])?;
            offsets_in(&self.admin.delete_records(&before, &options()).await?).map(drop)
        };
        self.within(&format!("trim {topic}"), delete).await
    }

    pub async fn offsets_at(self: &Arc<Self>, topic: &str, partitions: i32, millis: i64) -> Result<Vec<Option<i64>>> {
        let (doing, topic) = (format!("find a time in {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| look_up(&cluster.query_client, &topic, partitions, Offset::Offset(millis)))
            .await
    }

    /// Where each partition ends, with the records of open transactions and those behind them.
    pub async fn uncommitted_ends(self: &Arc<Self>, topic: &str, partitions: i32) -> Result<Vec<Option<i64>>> {
        let (doing, topic) = (format!("measure {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| look_up(&cluster.uncommitted_client, &topic, partitions, Offset::End)).await
    }

    /// The offsets that each partition holds, from its low watermark to its high one or its first open transaction.
    pub async fn watermarks(self: &Arc<Self>, topic: &str, partitions: i32) -> Result<Vec<Range<i64>>> {
        let (doing, topic) = (format!("measure {topic}"), topic.to_owned());
        self.call(&doing, move |cluster| {
            let lows = look_up(&cluster.query_client, &topic, partitions, Offset::Beginning)?;
            let highs = look_up(&cluster.query_client, &topic, partitions, Offset::End)?;
            let watermarks = lows.into_iter().zip(highs).map(|(low, high)| Some(low?..high.max(low)?));
            watermarks.collect::<Option<_>>().ok_or(KafkaError::MetadataFetch(Code::OffsetNotAvailable))
        })
        .await
    }
}
