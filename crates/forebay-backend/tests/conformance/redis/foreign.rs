//! Streams, entries and groups that other programs make, read and remove.

use std::time::Duration;

use forebay_backend::{Browse, Error, FeedSpec, clock};
use forebay_core::event::NewEvent;
use forebay_core::feed::SeekTo;
use forebay_core::ledger::{LossReason, Tally};
use forebay_core::order::partition_of;
use forebay_core::settings::Start;

use super::client::{entry_id, expect_lost, setup};
use crate::reader::{Reader, numbers};
use crate::rig::{append, numbered, publish, topic_spec, until};

#[tokio::test]
async fn a_plain_client_reads_the_body_and_the_extras_as_fields() {
    let (rig, client, stream) = setup().await;
    let event = NewEvent::new("{ }").with_key("k").with_content_type("text/plain").with_attribute("tenant", "7");
    let ids = append(&rig.topic().await, [event]).await;
    let entries: Vec<(String, Vec<String>)> = client.ask(format!("XRANGE {stream} - +")).await;
    let fields = ["data", "{ }", "key", "k", "content-type", "text/plain", "tenant", "7"];
    assert_eq!(entries, [(entry_id(&ids[0]).to_owned(), fields.map(String::from).into())]);
}

#[tokio::test]
async fn any_entry_makes_an_event() {
    let (rig, client, stream) = setup().await;
    let spec = topic_spec(&["field", "broker_name"], |topic| {
        (topic.field, topic.broker_name) = ("payload".into(), Some(stream.clone()));
    });
    let topic = rig.backend.open_topic("another-name", spec).await.unwrap();
    let mut pipeline = redis::pipe();
    pipeline
        .cmd("XADD")
        .arg(&[&stream, "1-1", "Tenant", "7", "payload", "body", "key", "k", "huge"])
        .arg(vec![b'x'; 20_000]);
    pipeline.cmd("XADD").arg(&[&stream, "*", "z", "1", "a", "\"é\"", "raw"]).arg(&[255u8, 0][..]);
    client.pipeline::<()>(&pipeline).await;

    let held = rig.reader(&topic, "a").await.take(2).await;
    assert_eq!(held[0].event.copy(), NewEvent::new("body").with_key("k").with_attribute("tenant", "7"));
    assert_eq!(held[0].event.partition, partition_of("k", 6));
    assert!(clock::now().since(held[0].event.published_at) < Duration::from_secs(600), "1-1 is not a time in 1970");
    let object = NewEvent::new(r#"{"z":"1","a":"\"é\"","raw":{"base64":"/wA="}}"#);
    assert_eq!(held[1].event.copy(), object.with_content_type("application/json"));
}

#[tokio::test]
async fn a_group_is_taken_over_where_it_stands_and_left_behind_when_forgotten() {
    let (rig, client, stream) = setup().await;
    let ids = client.add(&stream, 0..25_000).await;
    client.tell(format!("XGROUP CREATE {stream} shop.Billing 0")).await;
    for consumer in ["zed", "abe", "zed"] {
        client.tell(format!("XREADGROUP GROUP shop.Billing {consumer} COUNT 2 STREAMS {stream} >")).await;
    }
    client.tell(format!("XACK {stream} shop.Billing {} {}", ids[0], ids[3])).await;

    let topic = rig.topic().await;
    let spec = FeedSpec { group: Some("shop.Billing".into()), ..rig.feed_spec("a", Start::Latest).await };
    topic.create_subscription(spec.clone()).await.unwrap();
    let mut reader = Reader::new(topic.attach(spec.clone()).await.unwrap());
    assert_eq!(reader.extent.borrow().end.seq - reader.status.cursor.seq, 24_998);
    let held = reader.expect([1, 2].into_iter().chain(4..25_000)).await;
    reader.ack(&held).await;
    assert_eq!(reader.status.tally, Tally { acked: 24_998, ..Tally::default() });
    reader.close().await;

    topic.delete_subscription(spec).await.unwrap();
    let (pending, ..): (u64, (), (), ()) = client.ask(format!("XPENDING {stream} shop.Billing")).await;
    assert_eq!(pending, 0);
}

#[tokio::test]
async fn what_another_consumer_of_the_group_acknowledges_is_not_lost_and_what_it_strands_is_delivered() {
    let (rig, client, stream) = setup().await;
    let (_topic, mut reader, ids) = rig.filled(6).await;
    let group = rig.subscription("a");
    client.tell(format!("XREADGROUP GROUP {group} other COUNT 4 STREAMS {stream} >")).await;
    client.tell(format!("XACK {stream} {group} {} {}", entry_id(&ids[0]), entry_id(&ids[2]))).await;
    reader.expect([1, 3, 4, 5]).await;
    assert_eq!(reader.status.tally, Tally::default());
}

#[tokio::test]
async fn unread_entries_that_someone_trims_are_counted_without_a_read() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, ids) = rig.filled(100).await;
    client.tell(format!("XTRIM {stream} MAXLEN 30")).await;
    expect_lost(&mut reader, 70).await;
    let [loss] = reader.losses.records() else { panic!("{:?}", reader.losses) };
    assert_eq!((loss.reason, loss.count), (LossReason::Trimmed, 70));
    // The ids mark off the lost run, as a range that Redis accepts.
    let inside: Vec<(String, ())> = client.ask(format!("XRANGE {stream} {} {}", loss.first_id, loss.last_id)).await;
    assert!(inside.is_empty() && loss.first_id <= ids[0], "{loss:?}");
    drop(reader);

    let mut reader = rig.reader(&topic, "a").await;
    reader.expect(70..100).await;
    assert_eq!((reader.status.tally.lost, reader.losses.records().len()), (70, 1));
}

#[tokio::test]
async fn pending_entries_trimmed_while_nobody_holds_them_are_counted_with_their_ids() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, ids) = rig.filled(10).await;
    let held = reader.take(10).await;
    reader.ack(&held[..2]).await;
    reader.close().await;
    client.tell(format!("XTRIM {stream} MAXLEN 3")).await;

    let mut reader = rig.reader(&topic, "a").await;
    reader.expect(7..10).await;
    let loss = &reader.losses.records()[0];
    assert_eq!((loss.count, &loss.first_id, &loss.last_id), (5, &ids[2], &ids[6]));
    assert_eq!(reader.status.tally, Tally { acked: 2, lost: 5, ..Tally::default() });
}

#[tokio::test]
async fn entries_that_were_read_ahead_and_trimmed_leave_the_lag_without_a_read() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    // More than one call counts.
    client.add(&stream, 0..11_000).await;
    reader.take(10_700).await;
    reader.close().await;
    client.tell(format!("XTRIM {stream} MAXLEN 600")).await;
    let mut reader = rig.reader(&topic, "a").await;
    assert_eq!((reader.status.tally.lost, reader.extent.borrow().end.seq - reader.status.cursor.seq), (10_400, 600));

    client.tell(format!("XTRIM {stream} MAXLEN 500")).await;
    expect_lost(&mut reader, 10_500).await;
    reader.expect_waiting(500).await;
    client.tell(format!("XTRIM {stream} MAXLEN 0")).await;
    expect_lost(&mut reader, 11_000).await;
    reader.expect([]).await;
    assert!(!reader.extent.borrow().inexact);
}

#[tokio::test]
async fn entries_that_are_trimmed_with_their_references_are_delivered_from_a_copy_or_counted() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, ids) = rig.filled(20).await;
    let has_delref = client.ask::<Vec<redis::Value>>("COMMAND INFO XDELEX").await != [redis::Value::Nil];
    let remove = async |numbers: std::ops::Range<usize>, is_head: bool| {
        let entries = Vec::from_iter(ids[numbers.clone()].iter().map(|id| entry_id(id))).join(" ");
        let (trim, count) = (format!("XTRIM {stream} MINID {}", entry_id(&ids[numbers.end])), numbers.len());
        match (has_delref, is_head) {
            (true, true) => client.tell(format!("{trim} DELREF")).await,
            (true, false) => client.tell(format!("XDELEX {stream} DELREF IDS {count} {entries}")).await,
            // The same in two steps, on a server that is older than 8.2.
            (false, _) => {
                client.tell(if is_head { trim } else { format!("XDEL {stream} {entries}") }).await;
                client.tell(format!("XACK {stream} {} {entries}", rig.subscription("a"))).await;
            }
        }
    };
    let held = reader.take(20).await;
    remove(0..5, true).await;
    publish(&topic, 20..21).await;
    reader.take(1).await;
    reader.ack(&held[..2]).await;
    reader.close().await;

    let mut reader = rig.reader(&topic, "a").await;
    assert_eq!(reader.status.tally, Tally { acked: 2, lost: 3, ..Tally::default() });
    remove(5..8, true).await;
    expect_lost(&mut reader, 6).await;
    remove(10..12, false).await;
    reader.expect([8, 9].into_iter().chain(12..21)).await;
    assert_eq!(reader.status.tally.lost, 8);

    remove(8..10, true).await;
    reader.feed.seek(SeekTo::Latest).await.unwrap();
    reader.close().await;
    let tally = rig.reader(&topic, "a").await.status.tally;
    assert_eq!(tally, Tally { acked: 2, lost: 10, skipped: 9, ..Tally::default() });
}

#[tokio::test]
async fn a_deletion_ahead_of_the_group_makes_lag_inexact_until_it_is_counted() {
    let (rig, client, stream) = setup().await;
    let (_topic, mut reader, ids) = rig.filled(5).await;
    client.tell(format!("XDEL {stream} {} {}", entry_id(&ids[1]), entry_id(&ids[3]))).await;
    until("the lag to be marked", async || reader.extent.borrow().inexact.then_some(())).await;
    reader.expect([0, 2, 4]).await;
    assert_eq!((reader.status.tally.lost, reader.extent.borrow().inexact), (2, false));
}

#[tokio::test]
async fn a_stream_that_is_deleted_and_made_again_goes_on_and_its_backlog_is_counted() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, _) = rig.filled(4).await;
    reader.expect_waiting(4).await;
    client.tell(format!("DEL {stream}")).await;
    client.add(&stream, 4..10).await;
    expect_lost(&mut reader, 4).await;
    reader.expect(4..10).await;

    // Events that a feed holds go with their stream, so it has to be attached afresh.
    client.tell(format!("DEL {stream}")).await;
    publish(&topic, 10..11).await;
    until("the feed to die", async || reader.take_some(1).await.err()).await;
    drop(reader);
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect([10]).await;
    assert_eq!(reader.status.tally.lost, 10);
}

#[tokio::test]
async fn a_destroyed_group_is_made_again_and_loses_nothing() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, _) = rig.filled(4).await;
    reader.take(2).await;
    reader.close().await;
    client.tell(format!("XGROUP DESTROY {stream} {}", rig.subscription("a"))).await;
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect(0..4).await;
    assert_eq!(reader.status.tally, Tally::default());
}

#[tokio::test]
async fn a_seek_far_into_a_long_stream_counts_exactly() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, _) = rig.filled(0).await;
    let entries = client.add(&stream, 0..40_000).await;
    let before = Browse::After(entries[14_999].clone());
    let id = topic.browse(before, 1).await.unwrap().items[0].id.clone();
    reader.take(10).await;
    reader.feed.seek(SeekTo::Id(id)).await.unwrap();
    reader.close().await;
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect_waiting(25_000).await;
    assert_eq!((reader.status.tally.skipped, numbers(&reader.take(1).await)), (15_000, vec![15_000]));
}

#[tokio::test]
async fn an_earlier_attachment_settles_nothing_even_under_a_valid_lease() {
    let (rig, ..) = setup().await;
    let (topic, mut earlier, _) = rig.filled(1).await;
    let held = earlier.take(1).await;
    let mut later = rig.reader(&topic, "a").await;
    let changes = vec![held[0].dead_letter(1, "500")];
    let refusal = earlier.exchange(forebay_core::feed::Request { changes, ..Default::default() }).await.err();
    assert_eq!(refusal, Some(Error::Fenced));
    later.expect([0]).await;
}

#[tokio::test]
async fn a_key_of_another_type_is_refused_by_name() {
    let (rig, client, stream) = setup().await;
    client.tell(format!("LPUSH {stream} x")).await;
    let refusal = rig.backend.open_topic(&stream, topic_spec(&[], |_| {})).await.err();
    assert!(matches!(&refusal, Some(Error::Invalid(why)) if why.contains("is a list, not a stream")), "{refusal:?}");
}

#[tokio::test]
async fn a_stream_that_gives_way_to_another_type_cannot_be_attached_until_that_goes() {
    let (rig, client, stream) = setup().await;
    let (topic, mut reader, _) = rig.filled(2).await;
    reader.expect_waiting(2).await;
    client.tell(format!("SET {stream} x")).await;
    let failure = until("the feed to die", async || reader.take_some(1).await.err()).await;
    drop(reader);
    let refusal = topic.attach(rig.feed_spec("a", Start::Earliest).await).await.err().unwrap();
    for error in [failure, refusal] {
        assert!(error.to_string().contains("is a string, not a stream"), "{error}");
    }
    client.tell(format!("DEL {stream}")).await;
    publish(&topic, 2..3).await;
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect([2]).await;
    assert_eq!(reader.status.tally.lost, 2);
}

#[tokio::test]
async fn an_idempotency_key_is_remembered_for_its_window() {
    let (mut rig, ..) = setup().await;
    let once = |number| numbered(number).with_idempotency_key("first");
    let published = rig.topic().await.append(vec![once(0), numbered(1), once(2)]).await.unwrap();
    assert_eq!(published.iter().map(|answer| answer.duplicate).collect::<Vec<_>>(), [false, false, true]);
    assert_eq!(published[2].id, published[0].id);
    rig.reopen().await;

    let spec = topic_spec(&["dedup_window"], |topic| topic.dedup_window = Duration::from_millis(100));
    let topic = rig.backend.open_topic(&rig.name, spec).await.unwrap();
    assert_eq!(append(&topic, [once(3)]).await[0], published[0].id);
    let brief = || numbered(4).with_idempotency_key("second");
    let id = append(&topic, [brief()]).await;
    until("the key to be forgotten", async || (append(&topic, [brief()]).await != id).then_some(())).await;
    rig.reader(&topic, "a").await.expect([0, 1, 4, 4]).await;
}
