//! Queues that someone else made: their limits, their bindings and their kinds.

use forebay_backend::Error;
use forebay_core::event::NewEvent;
use forebay_core::settings::Start;
use lapin::types::AMQPValue::LongInt;
use lapin::{BasicProperties, ExchangeKind};

use super::{group_reader, group_spec, queue_topic, start, table, text, topic_on};
use crate::reader::numbers;
use crate::rig::{append, publish, until};

#[tokio::test(flavor = "multi_thread")]
async fn no_delivery_limit_costs_a_message_its_place_or_its_content() {
    for (suffix, limit, is_group) in [("one", Some(1), false), ("group", Some(3), true), ("limited", None, false)] {
        let (rig, native) = start().await;
        let (queue, mut arguments) = (rig.subscription(suffix), table([("x-queue-type", text("quorum"))]));
        limit.map(|limit| arguments.insert("x-delivery-limit".into(), LongInt(limit)));
        native.declare(&queue, arguments).await;
        let topic = if is_group { rig.topic().await } else { topic_on(&rig, &queue).await };
        let attach = async || match is_group {
            true => group_reader(&rig, &topic, &queue).await,
            false => rig.reader(&topic, "a").await,
        };
        let properties = BasicProperties::default().with_timestamp(1_500_000_000).with_app_id("shop".into());
        native.send("", &queue, 0, properties.with_headers(table([("forebay-key", text("k"))]))).await;
        native.fill(&queue, 1..100).await;
        let first = attach().await.take(40).await;
        for _ in 0..5 {
            let again = attach().await.take(40).await;
            assert_eq!(numbers(&again), numbers(&first), "{suffix}");
            assert_eq!((again[0].event.copy(), &again[0].event.id), (first[0].event.copy(), &first[0].event.id));
            assert_eq!(again[0].event.published_at, first[0].event.published_at);
        }
        let mut reader = attach().await;
        let held = reader.expect(0..100).await;
        assert!(reader.extent.borrow().inexact, "it was cut off, and cannot know what that cost");
        assert!(until("the hazard", async || rig.backend.hazard()).await.why.contains(&queue));
        reader.ack(&held).await;
        reader.close().await;
        attach().await.expect([]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_subscription_gives_returned_messages_back_to_their_queue() {
    let (rig, native) = start().await;
    native.declare(&rig.name, table([("x-queue-type", text("quorum")), ("x-delivery-limit", LongInt(9))])).await;
    native.fill(&rig.name, 0..3).await;
    let topic = queue_topic(&rig).await;
    for _ in 0..2 {
        let mut reader = rig.reader(&topic, "a").await;
        reader.expect(0..3).await;
        assert!(!reader.extent.borrow().inexact);
        reader.close().await;
    }
    topic.delete_subscription(rig.feed_spec("a", Start::Earliest).await).await.unwrap();
    for body in [b"0", b"1", b"2"] {
        assert_eq!(native.get(&rig.name).await.data, body);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn returned_messages_go_back_to_a_full_queue_once_each() {
    for kind in ["classic", "quorum"] {
        let (rig, native) = start().await;
        let returned = format!("forebay.returned/{}", rig.name);
        native.declare(&rig.name, table([("x-max-length", LongInt(4)), ("x-overflow", text("reject-publish"))])).await;
        native.declare(&returned, table([("x-queue-type", text(kind))])).await;
        native.fill(&returned, 0..10).await;
        let topic = queue_topic(&rig).await;
        for fitting in [0..4, 4..8, 8..10] {
            let deleted = topic.delete_subscription(rig.feed_spec("a", Start::Earliest).await).await;
            assert_eq!(deleted.is_ok(), fitting.end == 10, "{kind}: {deleted:?}");
            for number in fitting {
                assert_eq!(native.get(&rig.name).await.data, number.to_string().as_bytes(), "{kind}");
            }
        }
        assert_eq!(native.ready(&rig.name).await, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_with_a_length_limit_still_refuses_its_producers() {
    // Each body has three bytes.
    for (kind, limit, is_group) in [
        ("classic", ("x-max-length", LongInt(40)), false),
        ("classic", ("x-max-length-bytes", LongInt(120)), true),
        ("quorum", ("x-max-length", LongInt(40)), true),
    ] {
        let (rig, native) = start().await;
        let arguments = table([("x-queue-type", text(kind)), limit, ("x-overflow", text("reject-publish"))]);
        native.declare(&rig.name, arguments).await;
        let topic = if is_group { rig.topic().await } else { queue_topic(&rig).await };
        let mut reader = match is_group {
            true => group_reader(&rig, &topic, &rig.name).await,
            false => rig.reader(&topic, "a").await,
        };
        // Like a dispatcher that has a filter or a stuck key, it takes all that it can.
        let (mut accepted, mut held) = (0, Vec::new());
        for number in 100..300 {
            accepted += native.fill(&rig.name, number..number + 1).await;
            held.extend(reader.take_some(1000).await.unwrap());
        }
        assert!(held.len() <= 40 && accepted <= 85, "{kind}: {} held of {accepted}", held.len());
        assert_eq!((rig.backend.hazard(), reader.extent.borrow().inexact), (None, false));
        for _ in held.len()..accepted {
            reader.ack(&std::mem::take(&mut held)).await;
            held = reader.take(1).await;
        }
        reader.expect_waiting(0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_whose_length_a_policy_limits_is_read_only_as_far_as_is_asked() {
    let (rig, native) = start().await;
    let queue = rig.subscription("bounded");
    native.declare(&queue, table([])).await;
    let mut reader = group_reader(&rig, &rig.topic().await, &queue).await;
    let mut accepted = native.fill(&queue, 0..10).await;
    reader.take(4).await;
    for number in 10..200 {
        accepted += native.fill(&queue, number..number + 1).await;
    }
    assert!((50..=80).contains(&accepted), "{accepted}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_drops_messages_is_a_hazard_unless_it_passes_them_on() {
    let to_exchange = ("x-dead-letter-exchange", text(""));
    for (arguments, hazard, inexact) in [
        (table([("x-max-length", LongInt(5))]), Some("drops its oldest"), true),
        (table([("x-queue-type", text("quorum")), ("x-message-ttl", LongInt(90_000))]), Some("90000 ms"), true),
        (table([("x-queue-type", text("quorum")), ("x-delivery-limit", LongInt(20))]), Some("limit of 20"), false),
        (table([("x-message-ttl", LongInt(90_000)), to_exchange]), None, true),
        (table([("x-queue-type", text("quorum"))]), None, false),
    ] {
        let (rig, native) = start().await;
        native.declare(&rig.name, arguments).await;
        let mut reader = rig.reader(&queue_topic(&rig).await, "a").await;
        native.fill(&rig.name, 0..1).await;
        reader.take(1).await;
        assert_eq!(reader.extent.borrow().inexact, inexact, "{hazard:?}");
        match hazard {
            Some(words) => assert!(until(words, async || rig.backend.hazard()).await.why.contains(words)),
            None => assert_eq!(rig.backend.hazard(), None),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_gets_what_its_owner_bound_it_to_and_keeps_those_bindings() {
    for key in ["paid", "#"] {
        let (rig, native) = start().await;
        native.declare_exchange(&rig.name, ExchangeKind::Topic).await;
        native.declare(&rig.name, table([])).await;
        native.bind(&rig.name, &rig.name, key).await;
        let topic = rig.topic().await;
        let mut reader = group_reader(&rig, &topic, &rig.name).await;
        native.send(&rig.name, "other", 0, BasicProperties::default()).await;
        append(&topic, [NewEvent::new("1").with_key("other"), NewEvent::new("2").with_key("paid")]).await;
        if key == "paid" {
            assert!(until("the hazard", async || rig.backend.hazard()).await.why.contains("to no queue"));
        }
        let held = reader.expect(if key == "#" { 0..3 } else { 2..3 }).await;
        reader.ack(&held).await;
        reader.close().await;
        topic.delete_subscription(group_spec(&rig, &rig.name).await).await.unwrap();
        native.send(&rig.name, "paid", 3, BasicProperties::default()).await;
        assert_eq!(native.get(&rig.name).await.data, b"3");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_forebays_exchange_a_group_loses_only_the_binding_that_it_was_given() {
    for is_bound_by_owner in [false, true] {
        let (rig, native) = start().await;
        let topic = rig.topic().await;
        native.declare(&rig.name, table([])).await;
        if is_bound_by_owner {
            native.bind(&rig.name, &rig.name, "#").await;
        }
        let mut reader = group_reader(&rig, &topic, &rig.name).await;
        publish(&topic, 0..2).await;
        let held = reader.expect(0..2).await;
        reader.ack(&held).await;
        reader.close().await;
        topic.delete_subscription(group_spec(&rig, &rig.name).await).await.unwrap();
        native.send(&rig.name, "", 2, BasicProperties::default()).await;
        assert_eq!(native.ready(&rig.name).await, u32::from(is_bound_by_owner));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_is_refused_rather_than_read_in_vain() {
    let (rig, native) = start().await;
    native.declare(&rig.name, table([("x-queue-type", text("stream"))])).await;
    let as_queue = (queue_topic(&rig).await, rig.feed_spec("a", Start::Earliest).await);
    for (topic, spec) in [as_queue, (rig.topic().await, group_spec(&rig, &rig.name).await)] {
        assert!(matches!(topic.attach(spec).await, Err(Error::Invalid(why)) if why.contains("is a stream")));
        publish(&topic, 0..1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redrive_into_a_full_queue_moves_each_letter_once_or_not_at_all() {
    const COUNT: u64 = 60;
    let (rig, native) = start().await;
    native.declare(&rig.name, table([("x-max-length", LongInt(4)), ("x-overflow", text("reject-publish"))])).await;
    let mut reader = rig.reader(&queue_topic(&rig).await, "a").await;
    for number in 0..COUNT {
        assert_eq!(native.fill(&rig.name, number..number + 1).await, 1);
        let held = reader.take(1).await;
        reader.change([held[0].dead_letter(1, "500")]).await;
    }
    let moved = reader.redrive(None).await;
    assert!((1..COUNT).contains(&moved), "{moved}");
    assert_eq!(reader.letters().await.len() as u64, COUNT - moved);
    reader.expect_waiting(moved).await;
}
