//! How old events are, whatever their producers say, and what waits behind a transaction.

use std::time::Duration;

use forebay_backend::clock;
use forebay_core::diagnosis::TopicCondition;
use forebay_core::event::NewEvent;
use forebay_core::feed::BrokerLimit;
use forebay_core::time::Timestamp;
use rdkafka::producer::{FutureRecord, Producer};

use super::native::Native;
use crate::rig::{KAFKA, PATIENCE, Rig, append, topic_spec, until};

const DAY: Duration = Duration::from_secs(86_400);

async fn send_dated(rig: &Rig, partition: i32, body: &str, age: Duration) -> Timestamp {
    let stamp = (clock::now() - age).as_millis();
    let record = FutureRecord::<(), _>::to(&rig.name).partition(partition).payload(body).timestamp(stamp);
    Native::new(rig).producer(&[]).send(record, PATIENCE).await.unwrap();
    Timestamp::from_millis(stamp)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_timestamp_stays_on_the_event_and_its_deadlines_run_from_its_arrival() {
    let rig = Rig::new(&KAFKA).await;
    Native::new(&rig).create(1, &[("retention.ms", "604800000")]).await;
    let began = clock::now();
    let mut stamps = vec![send_dated(&rig, 0, "0", DAY).await, send_dated(&rig, 0, "1", 30 * DAY).await];
    let (topic, mut reader, _) = rig.filled(0).await;
    stamps.extend([send_dated(&rig, 0, "2", 30 * DAY).await, send_dated(&rig, 0, "3", DAY).await]);
    until("the measurement", async || (topic.state().published == 4).then_some(())).await;
    reader.expect(0..4).await;
    reader.close().await;
    let closed = clock::now();

    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.expect(0..4).await;
    assert_eq!(held.iter().map(|held| held.event.published_at).collect::<Vec<_>>(), stamps);
    assert!(held[0].row.born < began - DAY / 2, "nothing says that it came later than its timestamp");
    for held in &held[1..] {
        assert!((began..=closed).contains(&held.row.born) && held.row.since == held.row.born, "{:?}", held.row);
    }
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::Unknown, "the broker goes by the timestamps");
    reader.ack(&held).await;
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::None);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_oldest_event_is_announced_though_other_partitions_fill_the_buffer() {
    let rig = Rig::new(&KAFKA).await;
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&["partitions"], |it| it.partitions = 8)).await.unwrap();
    let oldest = send_dated(&rig, 7, &" ".repeat(900_000), DAY).await;
    for _ in 0..4 {
        append(&topic, (0..8).map(|_| NewEvent::new(vec![b' '; 900_000]))).await;
    }
    let mut reader = rig.reader(&topic, "a").await;
    // As a dispatcher with no consumer does, it asks only when the extent says to.
    let mut revision = reader.extent.borrow().revision;
    reader.change([]).await;
    while reader.status.oldest_unread.is_none_or(|at| at > oldest + DAY / 2) {
        let news = reader.extent.wait_for(|extent| extent.revision != revision);
        revision = tokio::time::timeout(PATIENCE, news).await.unwrap().unwrap().revision;
        reader.change([]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_open_transaction_holds_back_is_inexact_lag() {
    let rig = Rig::new(&KAFKA).await;
    let ((topic, mut reader, _), native) = (rig.filled(0).await, Native::new(&rig));
    let producer = native.producer(&[("transactional.id", &rig.name)]);
    producer.init_transactions(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    native.send(&producer, 0, 0..2).await;
    native.send(&native.producer(&[]), 0, 2..5).await;
    reader.expect_waiting(5).await;
    assert!(reader.take_some(10).await.unwrap().is_empty());
    assert!(reader.extent.borrow().inexact && reader.status.oldest_unread.is_some());
    assert!(matches!(topic.state().conditions[..], [TopicCondition::OpenTransaction { partition: 0, .. }]));

    producer.commit_transaction(PATIENCE).unwrap();
    reader.expect(0..5).await;
    until("it to be exact", async || (!reader.extent.borrow().inexact).then_some(())).await;
    until("the condition to end", async || topic.state().conditions.is_empty().then_some(())).await;
}
