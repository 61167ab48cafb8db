//! Queues and exchanges that are deleted, full or long.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use forebay_backend::{Error, FeedSpec, LetterQuery, RepairStep, TopicSpec};
use forebay_core::feed::Request;
use forebay_core::ledger::{Disposition, LossReason};
use forebay_core::settings::{Durability, Start};
use futures_util::future::join_all;
use lapin::types::AMQPValue;

use super::{journal_queue, own_queue, queue_spec, queue_topic, start, table, text};
use crate::rig::{numbered, publish, topic_spec, until};

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_queue_is_made_again_and_its_events_are_counted_as_lost() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(5).await;
    reader.take(2).await;
    reader.expect_waiting(3).await;
    native.0.queue_delete(own_queue(&rig).into(), Default::default()).await.unwrap();
    let error = until("the feed to die", async || reader.exchange(Request::default()).await.err()).await;
    assert!(error.to_string().contains("has been deleted"), "{error}");
    drop(reader);

    publish(&topic, 5..7).await;
    let mut reader = rig.reader(&topic, "a").await;
    assert_eq!((reader.status.tally.lost, reader.losses.records()[0].reason), (5, LossReason::Trimmed));
    reader.expect(5..7).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_is_deleted_while_nobody_is_attached_has_its_events_counted_as_lost_once() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(5).await;
    let held = reader.take(2).await;
    reader.ack(&held).await;
    reader.close().await;
    native.0.queue_delete(own_queue(&rig).into(), Default::default()).await.unwrap();
    topic.create_subscription(rig.feed_spec("a", Start::Earliest).await).await.unwrap();
    publish(&topic, 5..9).await;
    for _ in 0..2 {
        let mut reader = rig.reader(&topic, "a").await;
        assert_eq!((reader.status.tally.acked, reader.status.tally.lost), (2, 3));
        reader.expect(5..9).await;
        reader.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_that_grows_while_nothing_is_settled_is_counted_after_a_crash_and_a_deletion() {
    let (rig, native) = start().await;
    let ((topic, mut reader, _), journal) = (rig.filled(0).await, journal_queue(&rig));
    let records = native.ready(&journal).await;
    publish(&topic, 0..1).await;
    until("the backlog to be saved", async || {
        reader.exchange(Request::default()).await.unwrap();
        (native.ready(&journal).await > records).then_some(())
    })
    .await;
    drop(reader);
    native.0.queue_delete(own_queue(&rig).into(), Default::default()).await.unwrap();
    assert_eq!(rig.reader(&topic, "a").await.status.tally.lost, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn events_purged_by_someone_else_are_counted_as_lost() {
    let (rig, native) = start().await;
    let (_topic, mut reader, _) = rig.filled(3000).await;
    reader.expect_waiting(3000).await;
    let purged: u64 = native.0.queue_purge(own_queue(&rig).into(), Default::default()).await.unwrap().into();
    assert!(purged > 0);
    reader.expect_waiting(3000 - purged).await;
    reader.change([]).await;
    assert_eq!(reader.status.tally.lost, purged);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_while_nobody_is_attached_leaves_the_ledger_inexact() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(5).await;
    reader.take(5).await;
    reader.close().await;
    let reader = rig.reader(&topic, "a").await;
    assert!(!reader.extent.borrow().inexact);
    reader.close().await;
    until("the events to be back", async || (native.ready(&own_queue(&rig)).await == 5).then_some(())).await;
    native.0.queue_purge(own_queue(&rig).into(), Default::default()).await.unwrap();
    for _ in 0..2 {
        let reader = rig.reader(&topic, "a").await;
        assert!(reader.extent.borrow().inexact);
        reader.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_exchange_is_made_again_with_its_bindings() {
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(1).await;
    native.0.exchange_delete((*rig.name).into(), Default::default()).await.unwrap();
    publish(&topic, 1..3).await;
    reader.expect(0..3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_to_a_deleted_queue_makes_it_again_or_is_refused() {
    let (rig, native) = start().await;
    let ours = queue_topic(&rig).await;
    native.0.queue_delete((*rig.name).into(), Default::default()).await.unwrap();
    publish(&ours, 0..2).await;
    assert_eq!(native.ready(&rig.name).await, 2);

    ours.configure(TopicSpec { create: false, ..queue_spec() }).await.unwrap();
    native.0.queue_delete((*rig.name).into(), Default::default()).await.unwrap();
    assert_eq!(ours.append(vec![numbered(2)]).await, Err(Error::TopicMissing(rig.name.clone())));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_queue_refuses_a_publish() {
    let (rig, native) = start().await;
    let arguments = table([("x-max-length", AMQPValue::LongInt(1)), ("x-overflow", text("reject-publish"))]);
    native.declare(&rig.name, arguments).await;
    let topic = queue_topic(&rig).await;
    publish(&topic, 0..1).await;
    assert!(matches!(topic.append(vec![numbered(1)]).await, Err(Error::Full(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn events_kept_for_the_first_subscription_stay_in_order() {
    let (rig, _) = start().await;
    let spec = topic_spec(&["durability"], |topic| topic.durability = Some(Durability::Disk));
    let topic = rig.backend.open_topic(&rig.name, spec).await.unwrap();
    publish(&topic, 0..500).await;
    let producer = async {
        for next in 500..600 {
            publish(&topic, next..next + 1).await;
        }
    };
    let (mut reader, ()) = tokio::join!(rig.reader(&topic, "a"), producer);
    reader.expect(0..600).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn listing_many_dead_letters_neither_loses_nor_reorders_them() {
    const COUNT: u64 = 700;
    let (rig, _) = start().await;
    let (_topic, mut reader, _) = rig.filled(COUNT).await;
    let held = reader.take(COUNT as usize).await;
    reader.change(held.iter().map(|held| held.dead_letter(1, "500"))).await;
    for limit in [300, 1, 150] {
        let (mut seen, mut after) = (Vec::new(), None);
        for _ in 0..3 {
            let (numbers, next) = reader.page(after, limit).await;
            seen.extend(numbers);
            after = next;
        }
        assert_eq!(seen, (0..COUNT.min(3 * limit as u64)).collect::<Vec<_>>());
    }
    assert_eq!(reader.redrive(None).await, COUNT);
    reader.expect(0..COUNT).await;
}

/// Drops the work at its wait of that number, and says whether it had ended by then.
async fn cut_short(work: impl Future, mut waits: u32) -> bool {
    let mut work = pin!(work);
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(_) => Poll::Ready(true),
        Poll::Pending if waits == 0 => Poll::Ready(false),
        Poll::Pending => {
            waits -= 1;
            Poll::Pending
        }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redrive_that_is_cut_short_anywhere_counts_no_letter_as_discarded() {
    const COUNT: u64 = 60;
    let (rig, _) = start().await;
    let (topic, mut reader, _) = rig.filled(COUNT).await;
    let held = reader.take(COUNT as usize).await;
    reader.change(held.iter().map(|held| held.dead_letter(1, "500"))).await;
    let letters = reader.feed.dead_letters(LetterQuery::first(COUNT as usize)).await.unwrap().letters;
    for (waits, letter) in (0..).zip(letters) {
        let has_ended = cut_short(reader.feed.repair(RepairStep::Redrive(vec![letter.key]), None), waits).await;
        drop(reader);
        reader = rig.reader(&topic, "a").await;
        assert_eq!(reader.status.tally.discarded, 0, "cut short at wait {waits}");
        if has_ended {
            return;
        }
    }
    panic!("no redrive ran to its end");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_journal_is_compacted_and_keeps_the_account_and_tries() {
    const COUNT: u64 = 1100;
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(COUNT).await;
    let mut held = reader.take(COUNT as usize).await;
    reader.change([held[0].fail(2, "500")]).await;
    for one in held[1..].chunks(1) {
        reader.ack(one).await;
    }
    reader.close().await;
    assert!(native.ready(&journal_queue(&rig)).await < 200);
    let mut reader = rig.reader(&topic, "a").await;
    assert_eq!((reader.status.tally.acked, reader.expect([0]).await[0].attempts()), (COUNT - 1, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn durability_chooses_the_kind_of_queue_and_of_message() {
    use Durability::{Disk, Memory, Replicated};
    for (durability, kind, delivery_mode) in [(Replicated, "quorum", 2), (Disk, "classic", 2), (Memory, "classic", 1)] {
        let (rig, native) = start().await;
        let replication_factor = (durability == Replicated).then_some(1);
        let spec = topic_spec(&["durability"], |topic| {
            (topic.durability, topic.replication_factor) = (Some(durability), replication_factor);
        });
        let topic = rig.backend.open_topic(&rig.name, spec).await.unwrap();
        topic.create_subscription(rig.feed_spec("a", Start::Earliest).await).await.unwrap();
        publish(&topic, 0..1).await;
        assert_eq!(*native.get(&own_queue(&rig)).await.properties.delivery_mode(), Some(delivery_mode));
        // The broker refuses a declaration that differs from the queue.
        let mut arguments = table([("x-queue-type", text(kind))]);
        if durability == Replicated {
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            arguments.insert("x-quorum-initial-group-size".into(), AMQPValue::LongLongInt(1));
        }
        native.declare(&own_queue(&rig), arguments).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_is_deleted_between_acks_leaves_each_event_counted_once() {
    let (rig, native) = start().await;
    // Attaching saves the backlog, which is what counts if the deletion makes RabbitMQ 3 drop the connection.
    let (topic, reader, _) = rig.filled(50).await;
    reader.close().await;
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.take(10).await;
    reader.expect_waiting(40).await;
    native.0.queue_delete(own_queue(&rig).into(), Default::default()).await.unwrap();
    let mut acks = held.iter().map(|held| held.finish(Disposition::Acked));
    let mut next = || Request { changes: acks.next().into_iter().collect(), ..Request::default() };
    until("the feed to die", async || reader.exchange(next()).await.err()).await;
    drop(reader);
    let tally = rig.reader(&topic, "a").await.status.tally;
    assert_eq!(tally.acked + tally.lost, 50, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_subscription_fails_no_publish_that_is_under_way() {
    let (rig, _) = start().await;
    let (topic, _reader, _) = rig.filled(0).await;
    let passing = FeedSpec::new(rig.subscription("passing"), Start::Latest);
    let coming_and_going = async {
        for _ in 0..8 {
            topic.create_subscription(passing.clone()).await.unwrap();
            publish(&topic, 0..100).await;
            topic.delete_subscription(passing.clone()).await.unwrap();
        }
    };
    let publishing = (0..4).map(|_| async {
        for _ in 0..1000 {
            publish(&topic, 0..100).await;
        }
    });
    tokio::select! {
        () = coming_and_going => {}
        _ = join_all(publishing) => panic!("the subscription was not deleted during 400,000 events"),
    }
}
