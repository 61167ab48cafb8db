//! Living beside other programs.

use forebay_backend::{Error, TopicSpec};
use forebay_core::event::NewEvent;
use forebay_core::settings::{Durability, Start};
use lapin::types::AMQPValue;
use lapin::{BasicProperties, ExchangeKind};

use super::connections::Relay;
use super::{Native, queue_spec, queue_topic, start, table, text};
use crate::reader::numbers;
use crate::rig::{append, publish, topic_spec, until};

#[tokio::test(flavor = "multi_thread")]
async fn a_foreign_message_arrives_with_its_key_properties_and_headers() {
    let (rig, native) = start().await;
    let (_topic, mut reader, _) = rig.filled(0).await;
    let properties = BasicProperties::default()
        .with_message_id("m-1".into())
        .with_correlation_id("c-1".into())
        .with_app_id("shop".into())
        .with_delivery_mode(1)
        .with_content_type("text/plain".into())
        .with_timestamp(1_700_000_000)
        .with_headers(table([("Tenant", AMQPValue::LongInt(7))]));
    native.send(&rig.name, "order-9", "hello", properties).await;
    let event = reader.take(1).await.remove(0).event;
    let attributes =
        [("message_id", "m-1"), ("correlation_id", "c-1"), ("app_id", "shop"), ("delivery_mode", "1"), ("tenant", "7")];
    let expected = NewEvent::new("hello").with_key("order-9").with_content_type("text/plain");
    assert_eq!(
        event.copy(),
        attributes.iter().fold(expected, |event, (name, value)| event.with_attribute(*name, *value))
    );
    assert_eq!((event.id.as_str(), event.published_at.as_millis()), ("m-1", 1_700_000_000_000));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_client_reads_what_forebay_publishes() {
    let (rig, native) = start().await;
    let event = NewEvent::new("hello").with_content_type("text/plain").with_attribute("correlation_id", "c-1");
    let ids = append(&queue_topic(&rig).await, [event.with_attribute("tenant", "7")]).await;
    let message = native.get(&rig.name).await;
    let properties = &message.properties;
    assert_eq!((&message.data[..], properties.delivery_mode()), (&b"hello"[..], &Some(2)));
    assert_eq!((properties.message_id(), properties.correlation_id()), (&Some((*ids[0]).into()), &Some("c-1".into())));
    assert_eq!(properties.headers().as_ref().unwrap().inner()["tenant"], text("7"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_with_no_id_keeps_its_tries_through_a_crash() {
    let (rig, native) = start().await;
    let topic = queue_topic(&rig).await;
    for number in 0..2 {
        native.send("", &rig.name, number, BasicProperties::default()).await;
    }
    let mut reader = rig.reader(&topic, "a").await;
    let mut held = reader.take(2).await;
    reader.change([held[1].fail(3, "500")]).await;
    drop(reader);
    let again = rig.reader(&topic, "a").await.expect(0..2).await;
    assert_eq!((again[0].attempts(), again[1].attempts(), &again[1].event.id), (0, 3, &held[1].event.id));
}

#[tokio::test(flavor = "multi_thread")]
async fn bytes_that_are_not_text_in_a_property_block_nothing() {
    let (rig, _) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    // lapin cannot send such bytes, so the relay puts them in.
    let relay = Relay::start(&rig.url(), |bytes| {
        (1..bytes.len()).for_each(|at| {
            if bytes[at - 1..=at] == *b"%%" {
                bytes[at - 1..=at].fill(0xff);
            }
        });
    })
    .await;
    let properties = BasicProperties::default().with_correlation_id("c%%".into()).with_app_id("shop".into());
    let native = Native::connect(&relay.url).await;
    native.send(&rig.name, "k%%", 0, properties.with_headers(table([("h%%", text("x"))]))).await;
    publish(&topic, 1..2).await;
    let event = reader.expect(0..2).await.remove(0).event;
    assert_eq!(event.key.as_deref(), Some("k??"));
    assert_eq!((&*event.attributes["correlation_id"], &*event.attributes["app_id"]), ("c??", "shop"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_queue_of_any_type_is_read_only_on_demand() {
    let (rig, native) = start().await;
    for kind in ["classic", "quorum"] {
        let queue = format!("{} {kind}/é", rig.name);
        native.declare(&queue, table([("x-queue-type", text(kind)), ("x-max-length", AMQPValue::LongInt(99))])).await;
        let mut spec = TopicSpec { create: false, ..queue_spec() };
        spec.settings.broker_name = Some(queue.clone());
        let topic = rig.backend.open_topic(&rig.name, spec).await.unwrap();
        let mut reader = rig.reader(&topic, kind).await;
        publish(&topic, 0..20).await;
        reader.expect_waiting(20).await;
        assert_eq!((native.ready(&queue).await, &native.get(&queue).await.data[..]), (20, &b"0"[..]));

        let held = reader.take(2).await;
        assert_eq!(numbers(&held), [1, 2]);
        reader.ack(&held).await;
        until("the rest to be given back", async || (native.ready(&queue).await == 17).then_some(())).await;
        native.get(&queue).await;
        reader.expect_waiting(16).await;
        reader.take(16).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_near_someone_elses_delivery_limit_is_not_dropped() {
    let (rig, native) = start().await;
    let arguments = table([("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(20))]);
    native.declare(&rig.name, arguments).await;
    let topic = queue_topic(&rig).await;
    let ids = publish(&topic, 0..1).await;
    for _ in 0..23 {
        let mut reader = rig.reader(&topic, "a").await;
        assert_eq!(reader.take(1).await[0].event.id, ids[0]);
        reader.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_someone_else_made_shows_its_drift_and_is_never_deleted() {
    let (rig, native) = start().await;
    native.declare_exchange(&rig.name, ExchangeKind::Topic).await;
    native.declare(&rig.name, table([])).await;
    let (exchange, mut reader, _) = rig.filled(1).await;
    assert_eq!(exchange.state().drift[0].theirs, "topic");
    reader.expect([0]).await;
    reader.close().await;
    exchange.delete_subscription(rig.feed_spec("a", Start::Earliest).await).await.unwrap();

    let stated = topic_spec(&["queue", "durability"], |topic| {
        (topic.queue, topic.durability) = (true, Some(Durability::Replicated));
    });
    let queue = rig.backend.open_topic(&rig.name, stated).await.unwrap();
    assert_eq!(queue.state().drift[0].key, "durability");
    for (topic, spec) in [(exchange, topic_spec(&[], |_| {})), (queue, queue_spec())] {
        topic.delete().await.unwrap();
        assert!(rig.backend.open_topic(&rig.name, TopicSpec { create: false, ..spec }).await.is_ok());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_forebay_made_has_no_drift_and_is_deleted() {
    let (rig, _) = start().await;
    for spec in [topic_spec(&["durability"], |_| {}), topic_spec(&["durability"], |topic| topic.queue = true)] {
        let topic = rig.backend.open_topic(&rig.name, spec.clone()).await.unwrap();
        assert_eq!(topic.state().drift, []);
        topic.delete().await.unwrap();
        let reopened = rig.backend.open_topic(&rig.name, TopicSpec { create: false, ..spec }).await;
        assert_eq!(reopened.err(), Some(Error::TopicMissing(rig.name.clone())));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_default_retention_spares_a_queue_that_someone_else_made() {
    let (rig, native) = start().await;
    native.declare(&rig.name, table([])).await;
    assert_eq!(queue_topic(&rig).await.state().retention, None);
    let stated = topic_spec(&["queue", "retention"], |topic| topic.queue = true);
    assert!(rig.backend.open_topic(&rig.name, stated).await.unwrap().state().retention.is_some());
    let ours = rig.backend.open_topic(&rig.subscription("ours"), queue_spec()).await.unwrap();
    assert!(ours.state().retention.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_direct_exchange_is_refused_rather_than_read_in_vain() {
    let (rig, native) = start().await;
    native.declare_exchange(&rig.name, ExchangeKind::Direct).await;
    let refusal = rig.topic().await.attach(rig.feed_spec("a", Start::Earliest).await).await;
    assert!(matches!(refusal, Err(Error::Invalid(why)) if why.contains("direct exchange")));
}
