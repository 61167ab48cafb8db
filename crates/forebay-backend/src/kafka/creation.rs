//! Creating a topic, with the nearest settings that the cluster's policy allows.

use std::collections::VecDeque;
use std::sync::Arc;

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::REQUEST_TIMEOUT;
use super::cluster::Cluster;
use super::ffi::{self, TopicMetadata};
use super::internal_topics::OWNERS_TOPIC;
use crate::{Error, Result};

const CREATION_WAITS: usize = 3;
const MIB: usize = 1024 * 1024;
/// Limits that hosted clusters set.
const SEGMENT_BYTES: [usize; 2] = [50 * MIB, 128 * MIB];
const MESSAGE_BYTES: [usize; 3] = [20 * MIB, 8 * MIB, 2 * MIB];

/// A setting that the topic can do without, and its values from the best on. After the last, it is left to the broker.
pub(super) type Preference = (&'static str, VecDeque<String>);

pub(super) fn prefer(key: &'static str, value: &str) -> Preference {
    (key, [value.to_owned()].into())
}

pub(super) fn prefer_segments_of(bytes: usize) -> Preference {
    let larger = SEGMENT_BYTES.into_iter().filter(|other| *other > bytes);
    ("segment.bytes", [bytes].into_iter().chain(larger).map(|bytes| bytes.to_string()).collect())
}

pub(super) fn prefer_records_of(bytes: usize) -> Preference {
    let smaller = MESSAGE_BYTES.into_iter().filter(|other| *other < bytes);
    ("max.message.bytes", [bytes].into_iter().chain(smaller).map(|bytes| bytes.to_string()).collect())
}

#[derive(Clone)]
pub(super) struct NewTopicSpec {
    pub partitions: i32,
    /// `None` is three, or as many as there are brokers.
    pub replicas: Option<i32>,
    pub required: Vec<(&'static str, String)>,
    /// The least needed first.
    pub preferred: Vec<Preference>,
}

impl NewTopicSpec {
    /// In small segments, since only closed ones are compacted and a reader goes through all that are left.
    pub fn compacted(partitions: i32, more: &[(&'static str, &str)]) -> Self {
        let required = [("cleanup.policy", "compact")].iter().chain(more).map(|&(key, value)| (key, value.to_owned()));
        let preferred = vec![
            prefer("min.cleanable.dirty.ratio", "0.1"),
            prefer("delete.retention.ms", "600000"),
            prefer_segments_of(2 * MIB),
            prefer_records_of(1_048_588),
        ];
        Self { partitions, replicas: None, required: required.collect(), preferred }
    }

    fn config(&self) -> Vec<(&'static str, String)> {
        let preferred = self.preferred.iter().filter_map(|(key, values)| Some((*key, values.front()?.clone())));
        self.required.iter().cloned().chain(preferred).collect()
    }

    /// Gives up one value after a refusal: of the setting that it names, or else of the least needed. False if nothing
    /// is left to give up.
    fn give_way(&mut self, refusal: &str) -> bool {
        self.preferred.retain(|(_, values)| !values.is_empty());
        let words = || refusal.split(|letter: char| !letter.is_alphanumeric() && letter != '.');
        let is_named = |key: &str| words().any(|word| word.trim_end_matches('.') == key);
        let index = match self.preferred.iter().position(|(key, _)| is_named(key)) {
            Some(index) => index,
            None if self.required.iter().any(|(key, _)| is_named(key)) => return false,
            None => 0,
        };
        self.preferred.get_mut(index).and_then(|(_, values)| values.pop_front()).is_some()
    }
}

impl Cluster {
    /// The topic's shape, and whether this call created it. Either way the writers can use it at once.
    pub async fn ensure(self: &Arc<Self>, topic: &str, spec: &NewTopicSpec) -> Result<(TopicMetadata, bool)> {
        let created = self.describe(topic).await?.is_none() && self.create(topic, spec.clone()).await?;
        // A busy broker takes a while to show a new topic, and giving up would forget that we created it.
        for _ in 0..CREATION_WAITS {
            match self.await_partitions(topic, 1).await {
                Err(_) if self.problem().is_none() => {}
                outcome => return outcome.map(|metadata| (metadata, created)),
            }
        }
        Ok((self.await_partitions(topic, 1).await?, created))
    }

    async fn create(self: &Arc<Self>, topic: &str, mut spec: NewTopicSpec) -> Result<bool> {
        let doing = format!("create {topic}");
        let brokers = |cluster: &Self| cluster.query_client.fetch_metadata(Some(OWNERS_TOPIC), REQUEST_TIMEOUT);
        let brokers = self.call(&doing, move |cluster| Ok(brokers(cluster)?.brokers().len())).await?;
        let replicas = spec.replicas.unwrap_or(brokers.clamp(1, 3) as i32);
        // One replica may be away without stopping writes; where there are enough, two must have each record.
        spec.required.push(("min.insync.replicas", (replicas - 1).clamp(1, 2).to_string()));
        loop {
            let (name, shape, config) = (topic.to_owned(), (spec.partitions, replicas), spec.config());
            let create =
                move |cluster: &Self| ffi::create(cluster.admin.inner(), &name, shape, &config, REQUEST_TIMEOUT);
            let Some((code, why)) = self.call(&doing, create).await? else { return Ok(true) };
            match code {
                Code::TopicAlreadyExists => return Ok(false),
                Code::InvalidConfig | Code::PolicyViolation if spec.give_way(&why) => {
                    tracing::debug!(topic, "trying other settings, since Kafka says: {why}");
                }
                Code::InvalidReplicationFactor => {
                    let why = format!("it needs {replicas} brokers, and the cluster has {brokers}");
                    return Err(self.unavailable(&doing, why));
                }
                Code::InvalidTopic | Code::InvalidPartitions | Code::InvalidConfig | Code::PolicyViolation => {
                    return Err(Error::Invalid(format!("Kafka refuses to {doing}: {why}")));
                }
                _ => return Err(self.unavailable(&doing, format!("{code}: {why}"))),
            }
        }
    }
}
