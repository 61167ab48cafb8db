//! Topics with a stream for each key, as Protean's `sequential_by` makes them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use forebay_backend::{Browse, Topic};
use forebay_core::feed::{Found, SeekTo};
use forebay_core::ledger::Tally;
use forebay_core::settings::Start;

use super::client::{Client, expect_lost, setup};
use crate::reader::numbers;
use crate::rig::{Rig, number, publish, topic_spec, until};

async fn open(rig: &Rig) -> Arc<dyn Topic> {
    let spec = topic_spec(&["key_index"], |topic| topic.key_index = Some(format!("{}:__partitions__", rig.name)));
    rig.backend.open_topic(&rig.name, spec).await.unwrap()
}

/// Adds each number under the key that `key_of` gives it, with the entry id that `id_of` does.
async fn raise(client: &Client, base: &str, numbers: Range<u64>, place: impl Fn(u64) -> (String, String)) {
    let mut pipeline = redis::pipe();
    for number in numbers {
        let (key, id) = place(number);
        pipeline.cmd("XADD").arg(format!("{base}:{key}")).arg(id).arg("data").arg(number);
        pipeline.cmd("SADD").arg(format!("{base}:__partitions__")).arg(key);
    }
    client.pipeline::<()>(pipeline.atomic()).await;
}

fn under(key: &str) -> impl Fn(u64) -> (String, String) {
    move |_| (key.into(), "*".into())
}

#[tokio::test]
async fn thousands_of_keys_are_read_each_in_its_order_with_ids_of_their_own() {
    let (rig, client, base) = setup().await;
    let spread = |number| (format!("order {}/é", number % 2000), "*".to_owned());
    raise(&client, &base, 0..1000, spread).await;
    let topic = open(&rig).await;
    let mut reader = rig.reader(&topic, "a").await;
    raise(&client, &base, 1000..6000, spread).await;
    reader.expect_waiting(6000).await;

    let (held, mut latest) = (reader.take(6000).await, HashMap::new());
    for event in held.iter().map(|held| &held.event) {
        assert_eq!(event.key.as_deref(), Some(spread(number(event)).0.as_str()));
        assert_eq!(latest.insert(&event.key, number(event)), number(event).checked_sub(2000));
    }
    assert_eq!(held.iter().map(|held| &held.event.id).collect::<HashSet<_>>().len(), 6000);
    reader.ack(&held[1..]).await;
    reader.close().await;
    let again = rig.reader(&topic, "a").await.expect([number(&held[0].event)]).await;
    assert_eq!(again[0].event, held[0].event);
}

#[tokio::test]
async fn a_missing_set_is_no_keys_and_an_unlisted_stream_is_no_part_of_the_topic() {
    let (rig, client, base) = setup().await;
    let topic = open(&rig).await;
    let mut reader = rig.reader(&topic, "a").await;
    let entry = client.add(&format!("{base}:dlq"), 9..10).await.remove(0);
    publish(&topic, 0..2).await;
    let record: String = client.ask(format!("GET forebay:v1:{{{base}}}:ids")).await;
    let record: serde_json::Value = serde_json::from_str(&record).unwrap();
    let stranger = format!("{entry}-{}:dlq", record["key_tag"].as_str().unwrap());
    reader.expect(0..2).await;
    assert_eq!(topic.event(&stranger).await.unwrap(), None);
    assert!(matches!(reader.find(&stranger).await, Found::Unknown));
}

#[tokio::test]
async fn latest_skips_old_keys_events_and_misses_none_of_a_new_keys() {
    let (rig, client, base) = setup().await;
    raise(&client, &base, 0..2, under("old")).await;
    let topic = open(&rig).await;
    assert_eq!(topic.state().retention, None, "a topic that had keys already is someone else's");
    topic.create_subscription(rig.feed_spec("a", Start::Latest).await).await.unwrap();
    raise(&client, &base, 2..4, under("new")).await;
    rig.reader_from(&topic, "a", Start::Latest).await.expect(2..4).await;
}

#[tokio::test]
async fn a_new_key_is_joined_without_a_read_and_may_be_reaped_and_come_back() {
    let (rig, client, base) = setup().await;
    let topic = open(&rig).await;
    let mut reader = rig.reader(&topic, "a").await;
    raise(&client, &base, 0..2, under("k")).await;
    until("the group to join", async || {
        reader.change([]).await;
        client.ask::<Vec<redis::Value>>(format!("XINFO GROUPS {base}:k")).await.pop()
    })
    .await;
    let held = reader.expect(0..2).await;
    reader.ack(&held).await;

    client.tell(format!("DEL {base}:k {base}:__partitions__")).await;
    raise(&client, &base, 2..5, under("k")).await;
    let held = reader.expect(2..5).await;
    reader.ack(&held).await;
    assert_eq!(reader.status.tally, Tally { acked: 5, ..Tally::default() });

    raise(&client, &base, 5..7, under("k")).await;
    reader.expect_waiting(2).await;
    client.tell(format!("DEL {base}:k {base}:__partitions__")).await;
    expect_lost(&mut reader, 2).await;
    reader.expect([]).await;
}

#[tokio::test]
async fn browsing_and_seeking_span_the_keys_in_the_order_of_time() {
    let (rig, client, base) = setup().await;
    // Pairs of events share an entry id.
    raise(&client, &base, 0..10, |number| (["a", "b"][number as usize % 2].into(), format!("{}-1", number / 2))).await;
    let topic = open(&rig).await;
    let (mut seen, mut from) = (Vec::new(), Browse::FromStart);
    for _page in 0..4 {
        let page = topic.browse(from, 3).await.unwrap();
        seen.extend(page.items);
        from = Browse::After(page.next.unwrap());
    }
    assert!(seen.iter().map(|event| number(event)).eq(0..10));
    assert!(topic.browse(Browse::Last, 3).await.unwrap().items.iter().map(|event| number(event)).eq(7..10));
    let id = seen[7].id.as_str();
    assert!(id.starts_with("3-1-") && id.ends_with(":b"), "{id}");
    assert_eq!(topic.event(id).await.unwrap().map(|it| number(&it)), Some(7));

    let mut reader = rig.reader(&topic, "a").await;
    reader.feed.seek(SeekTo::Id(seen[6].id.clone())).await.unwrap();
    reader.close().await;
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect_waiting(4).await;
    assert_eq!((numbers(&reader.take(4).await), reader.status.tally.skipped), (vec![6, 8, 7, 9], 6));
}
