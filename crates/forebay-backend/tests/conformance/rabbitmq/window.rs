//! Holding many events unacknowledged, and getting them back in order.

use forebay_backend::{Error, FeedSpec};
use forebay_core::feed::Request;
use forebay_core::settings::Start;
use futures_util::future::join_all;
use lapin::BasicProperties;

use super::{own_queue, start};
use crate::reader::{Reader, numbers};
use crate::rig::{number, publish, topic_spec, until};

#[tokio::test(flavor = "multi_thread")]
async fn unfinished_events_do_not_stall_those_behind_them_and_come_back_in_order() {
    const COUNT: u64 = 5000;
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(COUNT).await;
    assert!(native.ready(&own_queue(&rig)).await > 2000, "it reads only so far ahead");
    reader.expect(0..COUNT).await;
    assert!(!reader.extent.borrow().inexact, "its own earlier consumers are no rivals");
    for count in [1, COUNT] {
        drop(reader);
        reader = rig.reader(&topic, "a").await;
        assert_eq!(numbers(&reader.take(count as usize).await), (0..count).collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_held_on_several_channels_are_finished_and_come_back_in_order() {
    const COUNT: u64 = 34_000;
    let (rig, _) = start().await;
    let topic = rig.topic().await;
    // On a busy machine, a debug build reads this many so slowly that a lease behind them would lapse.
    let spec = FeedSpec { lease: None, ..rig.feed_spec("a", Start::Earliest).await };
    let attach = async || Reader::new(topic.attach(spec.clone()).await.unwrap());
    let mut reader = attach().await;
    for first in (0..COUNT).step_by(1000) {
        publish(&topic, first..first + 1000).await;
    }
    let mut held = reader.expect(0..COUNT).await;
    let is_finished = |number: &u64| *number < 10 || number.is_multiple_of(500) || *number >= COUNT - 10;
    held.retain(|held| is_finished(&number(&held.event)));
    reader.ack(&held).await;
    drop(reader);
    attach().await.expect((0..COUNT).filter(|number| !is_finished(number))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn max_unacked_holds_back_the_rest_and_says_so() {
    let (mut rig, native) = start().await;
    rig.backend = rig.connect(&rig.url(), &[("max_unacked", "20")]);
    let (_topic, mut reader, _) = rig.filled(30).await;
    let held = reader.take(20).await;
    let limit = until("the limit to be reported", async || rig.backend.limit_reached()).await;
    assert!(limit.why.contains("holds 20 unfinished") && limit.fix.contains("max_unacked"), "{limit:?}");
    assert_eq!(native.ready(&own_queue(&rig)).await, 10);
    reader.ack(&held).await;
    reader.expect(20..30).await;
    until("the report to end", async || rig.backend.limit_reached().is_none().then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_messages_come_back_in_order_after_one_crash_and_another() {
    const COUNT: u64 = 1000;
    let (rig, native) = start().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    for first in (0..COUNT).step_by(20) {
        join_all((first..first + 20).map(|number| native.send(&rig.name, "", number, BasicProperties::default())))
            .await;
    }
    for count in [COUNT, 1, 300, COUNT] {
        assert_eq!(numbers(&reader.take(count as usize).await), (0..count).collect::<Vec<_>>());
        drop(reader);
        reader = rig.reader(&topic, "a").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_are_taken_afresh_before_the_consumer_timeout() {
    let (rig, _) = start().await;
    let backend = rig.connect(&rig.url(), &[("consumer_timeout", "3s")]);
    let topic = backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    let spec = rig.feed_spec("a", Start::Earliest).await;
    let mut reader = Reader::new(topic.attach(spec).await.unwrap());
    publish(&topic, 0..1).await;
    let error = until("the feed to let go", async || reader.exchange(Request::default()).await.err()).await;
    assert!(matches!(&error, Error::Unavailable(why) if why.contains("consumer_timeout")), "{error}");
    drop(reader);
    rig.reader(&rig.topic().await, "a").await.expect([0]).await;
}
