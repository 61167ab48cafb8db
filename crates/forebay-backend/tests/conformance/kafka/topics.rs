//! Creating topics, and living with other people's.

use std::collections::BTreeSet;
use std::time::Duration;

use forebay_backend::{Browse, Error, TopicSpec};
use forebay_core::diagnosis::Drift;
use forebay_core::event::NewEvent;

use super::native::Native;
use crate::reader::numbers;
use crate::rig::{KAFKA, Rig, append, number, numbered, topic_spec, until};

const HOUR: Duration = Duration::from_secs(3600);

/// As if from `[defaults.topic]`.
fn defaults(partitions: u32, retention: Option<Duration>) -> TopicSpec {
    let spec = topic_spec(&["partitions", "retention"], |it| (it.partitions, it.retention) = (partitions, retention));
    TopicSpec { own_keys: BTreeSet::new(), ..spec }
}

#[tokio::test(flavor = "multi_thread")]
async fn our_own_topic_follows_its_settings_and_can_be_deleted() {
    let mut rig = Rig::new(&KAFKA).await;
    let native = Native::new(&rig);
    let topic = rig.backend.open_topic(&rig.name, defaults(2, Some(HOUR))).await.unwrap();
    assert_eq!(native.setting("retention.ms").await, "3600000");
    append(&topic, [NewEvent::new(vec![0; 1024 * 1024]).with_key(&"k".repeat(1024))]).await;
    drop(topic);
    rig.reopen().await;

    let topic = rig.backend.open_topic(&rig.name, defaults(3, None)).await.unwrap();
    let state = until("the drift to go", async || Some(topic.state()).filter(|state| state.drift.is_empty())).await;
    assert_eq!((state.partitions, state.retention, state.published, state.bytes), (3, None, 1, 1024 * 1024));
    assert!(state.last_published_at.is_some());
    topic.delete().await.unwrap();
    until("the topic to go", async || (!native.topics().contains(&rig.name)).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn someone_elses_topic_changes_only_by_its_own_table() {
    let rig = Rig::new(&KAFKA).await;
    let native = Native::new(&rig);
    native.create(2, &[("retention.ms", "7200000"), ("segment.ms", "1234567")]).await;
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    assert_eq!((topic.state().partitions, topic.state().retention, topic.state().drift), (2, Some(2 * HOUR), vec![]));

    topic.configure(defaults(4, Some(HOUR))).await.unwrap();
    let drift =
        |key: &str, ours: &str, theirs: &str| Drift { key: key.into(), ours: ours.into(), theirs: theirs.into() };
    assert_eq!(topic.state().drift, [drift("partitions", "4", "2"), drift("retention", "1h", "2h")]);

    topic.configure(TopicSpec { own_keys: ["retention".into()].into(), ..defaults(4, Some(HOUR)) }).await.unwrap();
    until("the new retention", async || (topic.state().retention == Some(HOUR)).then_some(())).await;
    assert_eq!(topic.state().drift, [drift("partitions", "4", "2")]);
    topic.delete().await.unwrap();
    assert_eq!(native.setting("segment.ms").await, "1234567");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_added_while_live_is_read_from_its_start() {
    let rig = Rig::new(&KAFKA).await;
    let ((topic, mut reader, _), native) = (rig.filled(1).await, Native::new(&rig));
    reader.expect([0]).await;
    native.grow(2).await;
    until("the new partition", async || (topic.state().partitions == 2).then_some(())).await;
    native.send(&native.producer(&[]), 1, 1..4).await;
    assert_eq!(numbers(&reader.take(3).await), [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_kafka_cannot_have_is_refused_by_name() {
    let rig = Rig::new(&KAFKA).await;
    for name in ["shop::orders", "forebay.state", ".."] {
        let refusal = rig.backend.open_topic(name, topic_spec(&[], |_| {})).await.err();
        assert!(matches!(&refusal, Some(Error::Invalid(why)) if why.contains("broker_name")), "{refusal:?}");
    }
    let spec = topic_spec(&["replication_factor"], |topic| topic.replication_factor = Some(9));
    let refusal = rig.backend.open_topic(&rig.name, spec).await.err().unwrap().to_string();
    assert!(refusal.contains("needs 9 brokers"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_that_times_out_does_not_get_another_stored_twice() {
    let rig = Rig::alone(&KAFKA).await;
    let (topic, reader, _) = rig.filled(1).await;
    reader.close().await;
    rig.control_broker("pause").await;
    // The broker's socket holds both. The second is late enough to have time left when the first has none.
    let first = async {
        assert!(topic.append(vec![numbered(1)]).await.is_err());
        rig.control_broker("resume").await;
    };
    let second = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        topic.append(vec![numbered(2)]).await
    };
    let ((), _either_way) = tokio::join!(first, second);
    until("a later publish", async || topic.append(vec![numbered(3)]).await.ok()).await;
    let stored = topic.browse(Browse::FromStart, 100).await.unwrap().items;
    let stored: Vec<_> = stored.iter().map(|event| number(event)).collect();
    assert_eq!(BTreeSet::from_iter(&stored).len(), stored.len(), "{stored:?}");
}
