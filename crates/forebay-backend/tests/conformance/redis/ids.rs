//! No two events have one id, and each keeps its own.

use std::collections::HashSet;

use forebay_backend::{Browse, Error};
use forebay_core::feed::{Found, SeekTo};

use super::client::{entry_id, setup};
use crate::rig::{append, numbered, publish, topic_spec, until};

#[tokio::test]
async fn topics_with_the_same_entry_ids_have_different_event_ids() {
    let (rig, client, stream) = setup().await;
    let (mut topics, mut ids) = (Vec::new(), Vec::new());
    for name in [format!("{stream}-1"), format!("{stream}-2")] {
        client.tell(format!("XADD {name} 1-1 data 0")).await;
        let topic = rig.backend.open_topic(&name, topic_spec(&[], |_| {})).await.unwrap();
        ids.push(rig.reader(&topic, "a").await.expect([0]).await[0].event.id.clone());
        topics.push(topic);
    }
    assert_eq!(topics[0].event(&ids[0]).await.unwrap().unwrap().id, ids[0]);
    assert_eq!(topics[0].event(&ids[1]).await.unwrap(), None);
    let mut reader = rig.reader(&topics[0], "a").await;
    assert!(matches!(reader.find(&ids[1]).await, Found::Unknown));
    assert!(matches!(reader.feed.seek(SeekTo::Id(ids[1].clone())).await, Err(Error::NotFound(_))));

    for _round in 0..10 {
        let (one, other) = tokio::join!(publish(&topics[0], 0..5), publish(&topics[1], 0..5));
        ids.extend(one.into_iter().chain(other));
    }
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 102);
}

#[tokio::test]
async fn a_stream_that_is_made_again_repeats_no_id() {
    let (rig, client, stream) = setup().await;
    let topic = rig.topic().await;
    let mut ids = HashSet::new();
    for number in 0..4 {
        client.tell(format!("XADD {stream} 1-1 data {number}")).await;
        let mut reader = rig.reader(&topic, "a").await;
        let id = reader.expect([number]).await[0].event.id.clone();
        assert_eq!((entry_id(&id), reader.status.tally.lost), ("1-1", number));
        assert!(ids.insert(id), "{ids:?}");
        reader.close().await;
        match number {
            0 => topic.delete().await.unwrap(),
            _ => client.tell(format!("DEL {stream}")).await,
        }
    }
}

#[tokio::test]
async fn an_earlier_releases_events_keep_their_ids_and_tags_wait_for_it_to_stop() {
    let (rig, client, stream) = setup().await;
    let (topic, reader, _) = rig.filled(0).await;
    reader.close().await;
    // An earlier release has no record of ids, and its announcement does not say that it knows tags.
    let announce = async |subscriptions: &[String]| {
        let (seconds, _): (u64, u64) = client.ask("TIME").await;
        let server = serde_json::json!({ "at": (seconds + 9) * 1000, "subscriptions": subscriptions });
        client.tell(format!("HSET forebay:v1:servers http://{stream} {server}")).await;
    };
    announce(&[rig.subscription("a")]).await;
    client.tell(format!("DEL forebay:v1:{{{stream}}}:ids")).await;
    let mut ids: Vec<forebay_core::event::EventId> = vec![client.add(&stream, 0..1).await[0].as_str().into()];
    ids.extend(publish(&topic, 1..2).await);
    ids.extend(append(&topic, [numbered(2).with_idempotency_key("k")]).await);
    let entries: Vec<(String, ())> = client.ask(format!("XRANGE {stream} - +")).await;
    assert!(entries.iter().map(|(id, ())| id.as_str()).eq(ids.iter().map(|id| id.as_str())), "{ids:?}");

    announce(&[]).await;
    let has_record = async || client.ask::<bool>(format!("EXISTS forebay:v1:{{{stream}}}:ids")).await.then_some(());
    until("tags to begin", has_record).await;
    client.tell(format!("HDEL forebay:v1:servers http://{stream}")).await;
    ids.extend(publish(&topic, 3..4).await);
    assert_eq!(ids[3].matches('-').count(), 2);
    assert_eq!(append(&topic, [numbered(2).with_idempotency_key("k")]).await[0], ids[2]);
    let held = rig.reader(&topic, "a").await.expect(0..4).await;
    let listed = topic.browse(Browse::FromStart, 10).await.unwrap().items;
    for ((id, held), listed) in ids.iter().zip(held).zip(listed) {
        assert_eq!([&held.event.id, &listed.id, &topic.event(id).await.unwrap().unwrap().id], [id; 3]);
    }
}
