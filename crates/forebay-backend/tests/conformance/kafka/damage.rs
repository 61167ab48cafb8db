//! Batches that are damaged on the broker's disk.

use std::fs::File;
use std::os::unix::fs::FileExt;

use forebay_backend::Browse;
use forebay_core::diagnosis::TopicCondition;
use forebay_core::ledger::Tally;

use super::native::Native;
use crate::reader::numbers;
use crate::rig::{KAFKA, Rig, number, topic_spec, until, variable};

/// Where in a batch each of these is.
const LENGTH: usize = 9;
const MAGIC: usize = 16;
const FIRST_RECORD: usize = 61;

/// Changes one byte of the batch that has this offset, and gives the batch's offsets. `at` is given its size.
pub fn damage(topic: &str, partition: i32, offset: i64, at: impl Fn(usize) -> usize) -> std::ops::Range<u64> {
    let path = format!("{}/{topic}-{partition}/{:020}.log", variable("KAFKA_DATA"), 0);
    let (log, mut start) = (std::fs::read(&path).unwrap(), 0);
    loop {
        let field = |at: usize| u32::from_be_bytes(log[start + at..][..4].try_into().unwrap());
        let (first, size) = (u64::from(field(4)), 12 + field(8) as usize);
        let offsets = first..first + u64::from(field(23)) + 1;
        if offsets.contains(&offset.unsigned_abs()) {
            let position = start + at(size);
            let file = File::options().write(true).open(path).unwrap();
            file.write_all_at(&[log[position] ^ 0x55], position as u64).unwrap();
            return offsets;
        }
        start += size;
    }
}

/// Events 0 to 19 in partition 0, in batches of five, and event 100 in partition 1.
async fn fill(rig: &Rig, compression: &str) {
    let native = Native::new(rig);
    native.create(2, &[]).await;
    let producer = native.producer(&[("compression.type", compression), ("linger.ms", "50")]);
    for first in (0..20).step_by(5) {
        native.send(&producer, 0, first..first + 5).await;
    }
    native.send(&producer, 1, [100]).await;
}

async fn is_counted_and_passed(compression: &str, offsets: &[i64], at: fn(usize) -> usize) {
    let rig = Rig::new(&KAFKA).await;
    fill(&rig, compression).await;
    let mut lost: Vec<u64> = offsets.iter().flat_map(|offset| damage(&rig.name, 0, *offset, at)).collect();
    lost.dedup();
    let whole: Vec<u64> = (0..20).chain([100]).filter(|number| !lost.contains(number)).collect();
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.take(whole.len()).await;
    let mut read = numbers(&held);
    read.sort_by_key(|number| *number == 100);
    assert_eq!(read, whole);
    reader.ack(&held).await;
    reader.expect_waiting(0).await;
    reader.close().await;

    let tally = Tally { acked: whole.len() as u64, lost: lost.len() as u64, ..Tally::default() };
    assert_eq!(rig.reader(&topic, "a").await.status.tally, tally);
    let is_named =
        |condition: &_| matches!(condition, TopicCondition::Damaged { last, .. } if lost.last() == Some(last));
    assert!(topic.state().conditions.iter().any(is_named), "{:?}", topic.state());
    let page = topic.browse(Browse::FromStart, 100).await.unwrap();
    assert_eq!(page.items.iter().map(|event| number(event)).collect::<Vec<_>>(), whole);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_body_is_lost_and_never_delivered() {
    is_counted_and_passed("none", &[5, 15], |size| size - 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_that_cannot_be_unpacked_are_lost() {
    is_counted_and_passed("snappy", &[0, 5], |_| FIRST_RECORD).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_of_no_known_format_is_lost() {
    is_counted_and_passed("none", &[5], |_| MAGIC).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_that_the_broker_cannot_read_on_is_reported_and_the_others_go_on() {
    let rig = Rig::new(&KAFKA).await;
    fill(&rig, "none").await;
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    let hidden = damage(&rig.name, 0, 10, |_| LENGTH);
    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.take(hidden.start as usize + 1).await;
    assert!(numbers(&held).contains(&100));
    let is_named = |condition: &_| matches!(condition, TopicCondition::Unreadable { partition: 0, offset, .. } if *offset == hidden.start);
    until("the report", async || topic.state().conditions.iter().any(is_named).then_some(())).await;
    reader.expect_waiting(20 - hidden.start).await;
    assert_eq!(reader.status.tally.lost, 0);
}
