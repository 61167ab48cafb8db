//! Opening and changing topics.

use forebay_backend::{Error, TopicSpec};
use forebay_core::capability::BackendKind;

use crate::rig::{Rig, publish, topic_spec};

fn with_partitions(count: u32) -> TopicSpec {
    topic_spec(&["partitions"], |topic| topic.partitions = count)
}

pub async fn two_may_create_a_topic_at_once(rig: Rig) {
    let other = rig.second_backend();
    let (ours, theirs) = tokio::join!(rig.topic(), other.open_topic(&rig.name, with_partitions(1)));
    let mut reader = rig.reader(&ours, "a").await;
    publish(&theirs.unwrap(), 0..2).await;
    publish(&ours, 2..4).await;
    reader.expect(0..4).await;
}

pub async fn partitions_never_shrink(rig: Rig) {
    let opened = rig.backend.open_topic(&rig.name, with_partitions(2)).await;
    if !rig.subject.kind.supports(forebay_core::capability::Capability::Partitions) {
        return assert!(matches!(opened, Err(Error::Invalid(_))));
    }
    let topic = opened.unwrap();
    topic.configure(with_partitions(4)).await.unwrap();
    assert_eq!(topic.state().partitions, 4);
    assert!(matches!(topic.configure(with_partitions(3)).await, Err(Error::Invalid(_))));
    assert_eq!(topic.state().partitions, 4);
}

#[allow(dead_code, reason = "only brokers have this case")]
pub async fn a_topic_that_is_not_ours_to_create_is_missing_until_it_appears(rig: Rig) {
    assert_ne!(rig.subject.kind, BackendKind::Embedded);
    let other = rig.second_backend();
    let spec = TopicSpec { create: false, ..with_partitions(1) };
    for _twice in 0..2 {
        let refusal = other.open_topic(&rig.name, spec.clone()).await.err();
        assert_eq!(refusal, Some(Error::TopicMissing(rig.name.clone())));
    }
    let (_topic, mut reader, _) = rig.filled(0).await;
    let theirs =
        crate::rig::until("the topic to appear", async || other.open_topic(&rig.name, spec.clone()).await.ok());
    publish(&theirs.await, 0..1).await;
    reader.expect([0]).await;
}
