//! What Forebay may remove from a stream.

use std::time::Duration;

use forebay_backend::TopicSpec;

use super::client::{entry_id, setup};
use crate::rig::{publish, topic_spec, until};

/// As if the keys came from `[defaults.topic]`.
fn inherited(spec: TopicSpec) -> TopicSpec {
    TopicSpec { own_keys: Default::default(), ..spec }
}

fn capped(max_events: u64) -> TopicSpec {
    topic_spec(&["max_events"], |topic| topic.max_events = Some(max_events))
}

fn brief() -> TopicSpec {
    topic_spec(&["retention"], |topic| topic.retention = Some(Duration::from_millis(1)))
}

#[tokio::test]
async fn a_cap_takes_only_what_every_group_has_acknowledged() {
    let (rig, client, stream) = setup().await;
    let topic = rig.backend.open_topic(&stream, inherited(capped(10))).await.unwrap();
    let mut reader = rig.reader(&topic, "a").await;
    client.tell(format!("XGROUP CREATE {stream} theirs 0")).await;
    let ids = publish(&topic, 0..1000).await;
    let ids: Vec<_> = ids.iter().map(|id| entry_id(id)).collect();
    let held = reader.take(1000).await;
    reader.ack(&held[..700]).await;
    client.await_survey(&stream).await;
    client.expect_length(&stream, 1000).await;

    client.tell(format!("XREADGROUP GROUP theirs them STREAMS {stream} >")).await;
    client.tell(format!("XACK {stream} theirs {} {}", ids[..333].join(" "), ids[334..].join(" "))).await;
    client.expect_length(&stream, 667).await;
    client.tell(format!("XACK {stream} theirs {}", ids[333])).await;
    client.expect_length(&stream, 300).await;
    reader.ack(&held[700..995]).await;
    client.expect_length(&stream, 10).await;
    until("the state to follow", async || (topic.state().events == 10).then_some(())).await;
    assert_eq!((topic.state().published, reader.status.tally.lost), (1000, 0));
}

#[tokio::test]
async fn a_cap_keeps_everything_for_the_first_subscription() {
    let (rig, client, stream) = setup().await;
    let topic = rig.backend.open_topic(&stream, capped(1)).await.unwrap();
    publish(&topic, 0..5).await;
    until("a survey", async || (topic.state().events == 5).then_some(())).await;
    client.expect_length(&stream, 5).await;
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.expect(0..5).await;
    reader.ack(&held).await;
    client.expect_length(&stream, 1).await;
}

#[tokio::test]
async fn retention_waits_for_the_subscription_to_give_events_up() {
    let (rig, client, stream) = setup().await;
    let topic = rig.backend.open_topic(&stream, inherited(brief())).await.unwrap();
    assert_eq!(topic.state().retention, Some(Duration::from_millis(1)));
    publish(&topic, 0..3).await;
    client.expect_length(&stream, 0).await;

    let mut reader = rig.reader(&topic, "a").await;
    publish(&topic, 3..9).await;
    let held = reader.expect(3..9).await;
    reader.ack(&held[..2]).await;
    client.expect_length(&stream, 4).await;
    assert_eq!(reader.status.tally.lost, 0);
}

#[tokio::test]
async fn someone_elses_stream_is_trimmed_only_by_its_own_table_and_never_deleted() {
    let (rig, client, stream) = setup().await;
    client.add(&stream, 0..5).await;
    let topic = rig.backend.open_topic(&stream, inherited(brief())).await.unwrap();
    client.await_survey(&stream).await;
    assert_eq!((topic.state().events, topic.state().retention), (5, None));

    topic.configure(brief()).await.unwrap();
    client.expect_length(&stream, 0).await;
    topic.delete().await.unwrap();
    assert!(client.ask::<bool>(format!("EXISTS {stream}")).await);
}

#[tokio::test]
async fn our_stream_is_deleted_but_not_one_that_took_its_name() {
    let (rig, client, stream) = setup().await;
    rig.topic().await.delete().await.unwrap();
    assert_eq!(client.ask::<Vec<String>>(format!("KEYS *{stream}*")).await, [""; 0]);

    let topic = rig.topic().await;
    publish(&topic, 0..3).await;
    client.await_survey(&stream).await;
    client.tell(format!("DEL {stream}")).await;
    client.add(&stream, 0..1).await;
    topic.delete().await.unwrap();
    client.expect_length(&stream, 1).await;
}

#[tokio::test]
async fn a_forgotten_subscription_leaves_no_key_and_no_group() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, ids) = rig.filled(3).await;
    let mut held = reader.take(3).await;
    reader.change([held[0].fail(1, "500"), held[1].dead_letter(1, "500"), held[2].dead_letter(1, "500")]).await;
    reader.redrive(Some(vec![ids[1].clone()])).await;
    reader.close().await;
    topic.delete_subscription(rig.feed_spec("a", forebay_core::settings::Start::Earliest).await).await.unwrap();
    let mut keys: Vec<String> = client.ask(format!("KEYS forebay:v1:{{{stream}}}*")).await;
    keys.sort();
    assert_eq!(keys, ["created", "ids"].map(|name| format!("forebay:v1:{{{stream}}}:{name}")));
    assert_eq!(client.ask::<Vec<redis::Value>>(format!("XINFO GROUPS {stream}")).await, []);
}
