//! Kafka as another team's programs use it.

use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::rig::{PATIENCE, Rig, until, variable};

/// Runs `allow`, `deny` or `forget` of `$BROKER_CONTROL`.
pub async fn change_acl(arguments: [&str; 5]) {
    let status = tokio::process::Command::new(variable("BROKER_CONTROL")).args(arguments).status().await;
    assert!(status.unwrap().success(), "{arguments:?} failed");
}

pub struct Native {
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
    topic: String,
}

impl Native {
    pub fn new(rig: &Rig) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", rig.url().trim_start_matches("kafka://"));
        Self { admin: config.create().unwrap(), config, topic: rig.name.clone() }
    }

    /// The same, for another topic.
    pub fn on(self, topic: &str) -> Self {
        Self { topic: topic.into(), ..self }
    }

    pub fn producer(&self, options: &[(&str, &str)]) -> FutureProducer {
        let mut config = self.config.clone();
        config.extend(options.iter().map(|(key, value)| ((*key).into(), (*value).into())));
        config.create().unwrap()
    }

    fn consumer(&self, group: &str) -> BaseConsumer {
        self.config.clone().set("group.id", group).create().unwrap()
    }

    fn at(&self, partition: i32, offset: Offset) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, partition, offset).unwrap();
        list
    }

    pub fn topics(&self) -> Vec<String> {
        let metadata = self.admin.inner().fetch_metadata(None, PATIENCE).unwrap();
        metadata.topics().iter().map(|topic| topic.name().into()).collect()
    }

    pub fn is_fully_replicated(&self) -> bool {
        let metadata = self.admin.inner().fetch_metadata(None, PATIENCE).unwrap();
        let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
        partitions.all(|partition| partition.isr().len() == partition.replicas().len())
    }

    pub async fn create(&self, partitions: i32, config: &[(&str, &str)]) {
        let topic =
            NewTopic { config: config.into(), ..NewTopic::new(&self.topic, partitions, TopicReplication::Fixed(1)) };
        self.admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        until("the topic to exist", async || self.topics().contains(&self.topic).then_some(())).await;
    }

    pub async fn delete(&self, topic: &str) {
        self.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        until("the topic to go", async || self.topics().iter().all(|name| name != topic).then_some(())).await;
    }

    pub async fn grow(&self, partitions: usize) {
        let request = NewPartitions::new(&self.topic, partitions);
        self.admin.create_partitions([&request], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    pub async fn trim(&self, before: i64) {
        self.admin.delete_records(&self.at(0, Offset::Offset(before)), &AdminOptions::new()).await.unwrap();
    }

    /// Resets all the others.
    pub async fn configure(&self, config: &[(&str, &str)]) {
        let request =
            AlterConfig { specifier: ResourceSpecifier::Topic(&self.topic), entries: config.iter().copied().collect() };
        self.admin.alter_configs([&request], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        until("the new settings", async || (self.setting(config[0].0).await == config[0].1).then_some(())).await;
    }

    pub async fn setting(&self, key: &str) -> String {
        let answers = self.admin.describe_configs([&ResourceSpecifier::Topic(&self.topic)], &AdminOptions::new()).await;
        answers.unwrap().remove(0).unwrap().get(key).unwrap().value.clone().unwrap()
    }

    pub async fn send(&self, producer: &FutureProducer, partition: i32, numbers: impl IntoIterator<Item = u64>) {
        let send = |number: u64| {
            let body = number.to_string();
            producer.send_result(FutureRecord::<(), _>::to(&self.topic).partition(partition).payload(&body)).unwrap()
        };
        for report in numbers.into_iter().map(send).collect::<Vec<_>>() {
            report.await.unwrap().unwrap();
        }
    }

    /// The first `count` records of partition 0.
    pub fn read(&self, count: usize) -> Vec<OwnedMessage> {
        let consumer = self.consumer("native");
        consumer.assign(&self.at(0, Offset::Beginning)).unwrap();
        (0..count).map(|_| consumer.poll(PATIENCE).unwrap().unwrap().detach()).collect()
    }

    pub fn commit(&self, group: &str, offset: i64) {
        self.consumer(group).commit(&self.at(0, Offset::Offset(offset)), CommitMode::Sync).unwrap();
    }

    pub async fn expect_commit(&self, group: &str, offset: Offset) {
        let consumer = self.consumer(group);
        until(&format!("the group to commit {offset:?}"), async || {
            let committed = consumer.committed_offsets(self.at(0, Offset::Invalid), Duration::from_secs(5)).ok()?;
            (committed.elements()[0].offset() == offset).then_some(())
        })
        .await;
    }
}
