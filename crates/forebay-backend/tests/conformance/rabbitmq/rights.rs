//! Users with fewer rights than the rest of the suite has.

use forebay_backend::TopicSpec;
use forebay_core::settings::Start;
use lapin::ExchangeKind;
use lapin::types::AMQPValue;

use super::{group_reader, group_spec, queue_spec, queue_topic, start, table, text};
use crate::rig::Rig;

fn log_in_as(rig: &mut Rig, user: &str) {
    rig.backend = rig.connect(&rig.url().replace("//least:", &format!("//{user}:")), &[]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_right_to_read_someone_elses_queue_is_enough() {
    let (mut rig, native) = start().await;
    log_in_as(&mut rig, "reader");
    let arguments = table([("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(1))]);
    native.declare(&rig.name, arguments).await;
    native.fill(&rig.name, 0..2).await;
    let topic = rig.backend.open_topic(&rig.name, TopicSpec { create: false, ..queue_spec() }).await.unwrap();
    for _ in 0..3 {
        rig.reader(&topic, "a").await.expect(0..2).await;
    }
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.take(2).await;
    reader.change(held.iter().map(|held| held.dead_letter(1, "500"))).await;
    assert_eq!(reader.redrive(None).await, 2);
    reader.expect(0..2).await;
    reader.close().await;
    topic.delete_subscription(rig.feed_spec("a", Start::Earliest).await).await.unwrap();

    native.declare_exchange(&rig.name, ExchangeKind::Topic).await;
    let exchange = rig.topic().await;
    group_reader(&rig, &exchange, &rig.name).await.expect(0..2).await;
    exchange.delete_subscription(group_spec(&rig, &rig.name).await).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_right_is_named_before_any_message_is_taken() {
    for (user, reason) in [("no-read", "access to queue"), ("no-default", "amq.default")] {
        let (mut rig, native) = start().await;
        log_in_as(&mut rig, user);
        native.declare(&rig.name, table([])).await;
        native.fill(&rig.name, 0..1).await;
        let refusal = queue_topic(&rig).await.attach(rig.feed_spec("a", Start::Earliest).await).await.err().unwrap();
        assert!(["ACCESS_REFUSED", reason].iter().all(|part| refusal.to_string().contains(part)), "{refusal}");
        assert!(!native.get(&rig.name).await.redelivered);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_whose_queue_could_not_be_bound_can_be_deleted() {
    let (mut rig, native) = start().await;
    log_in_as(&mut rig, "no-read");
    native.declare_exchange(&rig.name, lapin::ExchangeKind::Fanout).await;
    let (topic, spec) = (rig.topic().await, rig.feed_spec("a", Start::Latest).await);
    let refusal = topic.create_subscription(spec.clone()).await.unwrap_err();
    assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");
    topic.delete_subscription(spec).await.unwrap();
}
