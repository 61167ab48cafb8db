//! A Redis that comes back empty, or from an older copy.

use std::sync::Arc;

use forebay_backend::{Backend, FeedSpec, Topic};
use forebay_core::ledger::Tally;
use forebay_core::settings::Start;
use tempfile::TempDir;

use super::client::Client;
use super::servers::{Server, start};
use crate::reader::Reader;
use crate::rig::{REDIS, Rig, publish, topic_spec, until};

struct Primary {
    rig: Rig,
    server: Server,
    client: Client,
    backend: Arc<dyn Backend>,
    topic: Arc<dyn Topic>,
}

fn spec(subscription: &str) -> FeedSpec {
    FeedSpec::new(subscription, Start::Latest)
}

async fn attach(topic: &Arc<dyn Topic>, subscription: &str) -> Reader {
    until("Redis to answer", async || topic.attach(spec(subscription)).await.ok().map(Reader::new)).await
}

async fn expect_dead(mut reader: Reader) {
    until("the feed to die", async || reader.exchange(Default::default()).await.err()).await;
}

impl Primary {
    async fn start() -> Self {
        let rig = Rig::new(&REDIS).await;
        let server = start(&rig.folder, "port PORT\nrepl-diskless-sync-delay 0").await;
        let url = format!("redis://{}", server.address);
        let (backend, client) = (rig.connect(&url, &[]), Client::connect(&url).await.unwrap());
        let topic = backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap();
        Self { rig, server, client, backend, topic }
    }

    async fn topic_of_another_server(&self) -> Arc<dyn Topic> {
        let backend = self.rig.connect(&format!("redis://{}", self.server.address), &[]);
        backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap()
    }

    /// Promotes a replica that has missed what `meanwhile` wrote, and has this address lead to its data.
    async fn fail_over(&self, meanwhile: impl AsyncFnOnce()) {
        let folder = TempDir::new().unwrap();
        let replica = start(&folder, "port PORT\nrepl-diskless-sync-delay 0").await;
        let replica_client = Client::connect(&format!("redis://{}", replica.address)).await.unwrap();
        let copy = async |client: &Client, source: &Server| {
            client.tell(format!("REPLICAOF {}", source.address.replace(':', " "))).await;
            let is_up =
                async || client.ask::<String>("INFO replication").await.contains("link_status:up").then_some(());
            until("the copy", is_up).await;
            client.tell("REPLICAOF NO ONE").await;
        };
        copy(&replica_client, &self.server).await;
        meanwhile().await;
        self.client.tell("CLIENT KILL TYPE normal").await;
        copy(&self.client, &replica).await;
    }
}

#[tokio::test]
async fn after_a_flush_latest_misses_nothing_and_the_ledger_goes_on() {
    let redis = Primary::start().await;
    let mut reader = attach(&redis.topic, "s").await;
    let before = publish(&redis.topic, 0..10).await;
    let held = reader.take(6).await;
    reader.ack(&held[..3]).await;
    reader.change([held[3].dead_letter(1, "500"), held[4].dead_letter(1, "500")]).await;
    reader.redrive(Some(vec![before[4].clone()])).await;
    reader.expect_waiting(5).await;
    assert_eq!(redis.backend.hazard(), None);

    redis.client.tell("FLUSHDB").await;
    let after = publish(&redis.topic, 10..12).await;
    assert_ne!(after[0].rsplit('-').next(), before[0].rsplit('-').next());
    expect_dead(reader).await;
    for _attachment in 0..2 {
        let mut reader = attach(&redis.topic, "s").await;
        reader.expect(10..12).await;
        assert_eq!(reader.status.tally, Tally { acked: 3, lost: 7, ..Tally::default() });
        assert_eq!(reader.losses.records().iter().map(|loss| loss.count).sum::<u64>(), 7);
        assert!(reader.extent.borrow().inexact);
    }
    assert!(redis.backend.hazard().unwrap().why.contains("came back without"));

    redis.topic.delete_subscription(spec("s")).await.unwrap();
    let mut afresh = attach(&redis.topic, "s").await;
    afresh.expect([]).await;
    assert_eq!((afresh.status.tally, afresh.extent.borrow().inexact), (Tally::default(), false));
}

#[tokio::test]
async fn a_server_that_only_publishes_keeps_its_events_for_an_owner_that_comes_after_a_flush() {
    let redis = Primary::start().await;
    redis.topic.create_subscription(spec("s")).await.unwrap();
    let publisher = redis.topic_of_another_server().await;
    redis.backend.close().await;
    redis.client.tell("FLUSHDB").await;
    publish(&publisher, 0..2).await;

    let topic = redis.topic_of_another_server().await;
    let mut reader = attach(&topic, "s").await;
    reader.expect(0..2).await;
    assert!(reader.extent.borrow().inexact);
    attach(&topic, "really-new").await.expect([]).await;
}

#[tokio::test]
async fn after_a_failover_what_is_gone_is_lost_and_what_was_acknowledged_stays_counted() {
    let redis = Primary::start().await;
    let (mut reader, mut idle) = (attach(&redis.topic, "s").await, attach(&redis.topic, "idle").await);
    publish(&redis.topic, 0..4).await;
    let held = reader.take(4).await;
    reader.ack(&held[..1]).await;
    let meanwhile = async || {
        reader.ack(&held[1..]).await;
        publish(&redis.topic, 4..9).await;
        let later = reader.take(5).await;
        reader.ack(&later[..2]).await;
        idle.expect_waiting(9).await;
    };
    redis.fail_over(meanwhile).await;
    // More than were lost, so that the stream's counts alone show nothing.
    redis.client.add("orders", 9..20).await;
    expect_dead(reader).await;
    expect_dead(idle).await;

    let (mut reader, mut idle) = (attach(&redis.topic, "s").await, attach(&redis.topic, "idle").await);
    reader.expect((1..4).chain(9..20)).await;
    assert_eq!(reader.status.tally, Tally { acked: 6, lost: 3, ..Tally::default() });
    idle.expect((0..4).chain(9..20)).await;
    assert_eq!(idle.status.tally, Tally { lost: 5, ..Tally::default() });
    assert!(reader.extent.borrow().inexact && idle.extent.borrow().inexact && redis.backend.hazard().is_some());
}

#[tokio::test]
async fn a_broken_connection_is_no_loss() {
    let redis = Primary::start().await;
    let mut reader = attach(&redis.topic, "s").await;
    publish(&redis.topic, 0..4).await;
    let held = reader.take(4).await;
    reader.ack(&held[..1]).await;
    redis.client.tell("CLIENT KILL TYPE normal").await;
    redis.client.add("orders", 4..5).await;
    expect_dead(reader).await;
    let mut reader = attach(&redis.topic, "s").await;
    reader.expect(1..5).await;
    assert_eq!(reader.status.tally, Tally { acked: 1, ..Tally::default() });
    assert_eq!((reader.extent.borrow().inexact, redis.backend.hazard()), (false, None));
}
