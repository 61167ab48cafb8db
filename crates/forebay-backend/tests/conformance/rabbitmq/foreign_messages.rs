//! The ids and ages of other programs' messages.

use std::collections::BTreeSet;

use forebay_backend::clock;
use forebay_core::event::EventId;
use forebay_core::ledger::Disposition;
use lapin::BasicProperties;
use lapin::options::BasicNackOptions;
use serde_json::{Value, json};

use super::{journal_queue, own_queue, queue_topic, start, table, text, topic_on};
use crate::reader::Held;
use crate::rig::until;

fn ids(held: &[Held]) -> Vec<EventId> {
    held.iter().map(|held| held.event.id.clone()).collect()
}

fn distinct<'a>(held: impl IntoIterator<Item = &'a Held>) -> usize {
    BTreeSet::from_iter(held.into_iter().map(|held| &held.event.id)).len()
}

#[tokio::test(flavor = "multi_thread")]
async fn identical_messages_have_ids_of_their_own_and_keep_them() {
    for kind in ["classic", "quorum"] {
        let (rig, native) = start().await;
        native.declare(&rig.name, table([("x-queue-type", text(kind))])).await;
        native.fill(&rig.name, [7; 6].into_iter()).await;
        let topic = queue_topic(&rig).await;
        let mut reader = rig.reader(&topic, "a").await;
        let mut first = reader.take(4).await;
        reader.change([first[0].finish(Disposition::Acked), first[2].fail(3, "500")]).await;
        for _ in 0..2 {
            drop(reader);
            reader = rig.reader(&topic, "a").await;
            let again = reader.take(3).await;
            assert_eq!(ids(&again), ids(&first[1..]), "{kind}");
            assert_eq!(again.iter().map(Held::attempts).collect::<Vec<_>>(), [0, 3, 0]);
        }
        native.fill(&rig.name, [7].into_iter()).await;
        let later = reader.expect([7; 3]).await;
        assert_eq!(distinct(first.iter().chain(&later)), 7, "{kind}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_id_is_not_used_again_later_or_by_another_topic() {
    let (rig, native) = start().await;
    let mut all = Vec::new();
    for label in ["a", "b", "a"] {
        let queue = rig.subscription(label);
        let topic = topic_on(&rig, &queue).await;
        let mut reader = rig.reader(&topic, label).await;
        for _ in 0..2 {
            native.send("", &queue, 7, BasicProperties::default()).await;
            let held = reader.take(1).await;
            reader.ack(&held).await;
            all.extend(held);
        }
        reader.close().await;
    }
    assert_eq!(distinct(&all), 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn given_ids_outlive_the_compacting_of_the_journal() {
    const COUNT: u64 = 1200;
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    native.fill(&own_queue(&rig), 0..COUNT).await;
    let held = reader.take(COUNT as usize).await;
    for one in held[5..].chunks(1) {
        reader.ack(one).await;
    }
    reader.close().await;
    assert!(native.ready(&journal_queue(&rig)).await < 500);
    assert_eq!(ids(&rig.reader(&topic, "a").await.expect(0..5).await), ids(&held[..5]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_whose_ack_a_crash_cut_off_is_repeated_under_its_id() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    native.fill(&own_queue(&rig), 0..1).await;
    let held = reader.take(1).await;
    reader.close().await;
    // The record that a settlement writes before its acks.
    let state = json!({"account": {"tally": {"acked": 1}}, "ids": {"acking": ids(&held)}});
    let record = json!({"version": 1, "number": [9, 1], "state": state});
    native.send("", &journal_queue(&rig), record, BasicProperties::default()).await;
    assert_eq!(ids(&rig.reader(&topic, "a").await.expect([0]).await), ids(&held));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_older_release_left_keeps_its_hash_for_an_id() {
    const QUEUE: &str = "t000000000000-older";
    let (rig, native) = start().await;
    native.0.queue_delete(QUEUE.into(), Default::default()).await.unwrap();
    native.declare(QUEUE, table([])).await;
    native.fill(QUEUE, [1, 1].into_iter()).await;
    let journal = journal_queue(&rig).replacen(&rig.name, QUEUE, 1);
    native.declare(&journal, table([])).await;
    let hash = "f04491bdf96ac9a8daa356a281ebb120";
    let state = json!({"account": {}, "backlog": 2, "tries": [[hash, {"attempts": 4}]]});
    native.send("", &journal, json!({"version": 1, "number": [1, 1], "state": state}), Default::default()).await;

    let topic = topic_on(&rig, QUEUE).await;
    rig.reader(&topic, "a").await.close().await;
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.expect([1, 1]).await;
    assert_eq!((&*held[0].event.id, held[0].attempts(), held[1].attempts()), (hash, 4, 0));
    reader.ack(&held).await;
    native.fill(QUEUE, [1].into_iter()).await;
    assert_eq!(distinct(held.iter().chain(&reader.take(1).await)), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn retention_runs_from_when_a_message_was_first_seen_also_after_a_restart() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    let before = clock::now();
    native.send(&rig.name, "", 0, BasicProperties::default().with_timestamp(1_500_000_000)).await;
    let first = reader.take(1).await.remove(0);
    assert_eq!(first.event.published_at.as_millis(), 1_500_000_000_000);
    assert!(first.row.born.as_millis() >= before.as_millis() - 1000);
    // A queue's length is noted whenever an ack is sent.
    native.send(&rig.name, "", 1, BasicProperties::default()).await;
    let second = reader.take(1).await;
    native.send(&rig.name, "", 2, BasicProperties::default()).await;
    reader.take(1).await;
    reader.ack(&[first]).await;
    reader.close().await;

    let closed_at = clock::now();
    native.send(&rig.name, "", 3, BasicProperties::default()).await;
    let held = rig.reader(&topic, "a").await.expect(1..4).await;
    assert_eq!(held[0].event.id, second[0].event.id);
    assert_eq!(held.iter().map(|held| held.event.arrival() < closed_at).collect::<Vec<_>>(), [true, true, false]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_finished_id_is_soon_kept_from_a_later_identical_message() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    native.fill(&own_queue(&rig), 0..1).await;
    let first = reader.take(1).await;
    reader.ack(&first).await;
    until("a record that the ack is over", async || {
        reader.change([]).await;
        let message = native.0.basic_get(journal_queue(&rig).into(), Default::default()).await.unwrap()?;
        let record: Value = serde_json::from_slice(&message.delivery.data).unwrap();
        (record["state"]["account"]["tally"]["acked"] == 1 && record["state"]["ids"]["acking"] == json!([]))
            .then_some(())
    })
    .await;
    native.0.basic_nack(0, BasicNackOptions { multiple: true, requeue: true }).await.unwrap();
    native.fill(&own_queue(&rig), 0..1).await;
    until("it to be read ahead", async || (native.ready(&own_queue(&rig)).await == 0).then_some(())).await;
    drop(reader);
    assert_ne!(ids(&rig.reader(&topic, "a").await.expect([0]).await), ids(&first));
}
