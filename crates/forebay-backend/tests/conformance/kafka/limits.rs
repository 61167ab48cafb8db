//! A topic's limits on sizes, whether or not they may be read.

use forebay_backend::Error;
use forebay_core::diagnosis::TopicCondition;
use forebay_core::event::NewEvent;
use forebay_core::feed::BrokerLimit;
use futures_util::future::join_all;

use super::native::{Native, change_acl};
use crate::reader::numbers;
use crate::rig::{KAFKA, Rig, append, topic_spec, until};

fn padded(number: u64, bytes: usize) -> NewEvent {
    NewEvent::new(format!("{number:<bytes$}"))
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_fit_the_topic_are_taken_however_many_come_together() {
    let rig = Rig::new(&KAFKA).await;
    Native::new(&rig).create(1, &[("max.message.bytes", "2000")]).await;
    let (topic, mut reader, _) = rig.filled(0).await;
    append(&topic, (0..200).map(|number| padded(number, 100 + number as usize * 8).with_key("k"))).await;
    reader.expect(0..200).await;
    join_all((0..200).map(|number| append(&topic, [padded(number, 900)]))).await;
    reader.expect_waiting(200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_that_is_hidden_or_has_just_been_lowered_refuses_only_what_is_over_it() {
    for is_hidden in [true, false] {
        let rig = Rig::new(&KAFKA).await;
        let native = Native::new(&rig);
        native.create(1, &[]).await;
        if is_hidden {
            change_acl(["deny", "least", "topic", &rig.name, "DescribeConfigs"]).await;
        }
        let (topic, mut reader, _) = rig.filled(0).await;
        native.configure(&[("max.message.bytes", "2000")]).await;
        append(&topic, (0..100).map(|number| padded(number, 900))).await;
        let mut read = numbers(&reader.take(100).await);
        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(0..100));
        let refusal = topic.append(vec![padded(0, 2000)]).await;
        assert!(matches!(&refusal, Err(Error::TooLarge(why)) if why.contains("max.message.bytes")), "{refusal:?}");
        reader.expect([]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_room_under_retention_bytes_runs_from_the_oldest_unfinished_event() {
    let rig = Rig::new(&KAFKA).await;
    Native::new(&rig).create(1, &[("retention.bytes", "1000000")]).await;
    let (topic, mut reader, _) = rig.filled(0).await;
    append(&topic, (0..40).map(|number| padded(number, 9900))).await;
    let held = reader.expect(0..40).await;
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::Room(60));
    reader.ack(&[&held[..10], &held[11..]].concat()).await;
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::Room(70));
    reader.ack(&held[10..11]).await;
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::None);
}

#[tokio::test(flavor = "multi_thread")]
async fn hidden_settings_are_unknown_and_no_drift() {
    let rig = Rig::new(&KAFKA).await;
    Native::new(&rig).create(1, &[]).await;
    change_acl(["deny", "least", "topic", &rig.name, "DescribeConfigs,AlterConfigs"]).await;
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&["retention"], |_| {})).await.unwrap();
    assert_eq!((topic.state().conditions, topic.state().drift), (vec![TopicCondition::SettingsHidden], vec![]));
    let reader = rig.reader(&topic, "a").await;
    assert_eq!(reader.extent.borrow().limit, BrokerLimit::Unknown);
    change_acl(["forget", "least", "topic", &rig.name, "DescribeConfigs"]).await;
    until("the settings", async || (reader.extent.borrow().limit == BrokerLimit::None).then_some(())).await;
}
