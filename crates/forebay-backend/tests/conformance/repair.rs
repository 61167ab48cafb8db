//! Reading dead letters by id, replacing and replaying events, stored repairs, and seeking back.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{Browse, Finished, LetterQuery, RepairStep, clock};
use forebay_core::event::Event;
use forebay_core::feed::SeekTo;
use forebay_core::ledger::{Disposition, Tally};
use forebay_core::repair::{LetterKey, Remaining, Repair, RepairKind, RepairStatus, Selection};

use crate::history::supported;
use crate::reader::{Held, Reader, numbers};
use crate::rig::{Rig, append, number, numbered, publish};

async fn kill_all(reader: &mut Reader, count: usize) -> Vec<LetterKey> {
    let held = reader.take(count).await;
    reader.change(held.iter().map(|held| held.dead_letter(1, "HTTP 500"))).await;
    reader.feed.dead_letters(LetterQuery::first(count)).await.unwrap().letters.iter().map(|stored| stored.key).collect()
}

/// Brokers differ in whether a redriven event comes before the others.
async fn take_sorted(reader: &mut Reader, count: usize) -> Vec<Held> {
    let mut held = reader.take(count).await;
    held.sort_by_key(|held| number(&held.event));
    reader.expect([]).await;
    held
}

pub async fn letters_are_read_by_id_and_without_their_events(rig: Rig) {
    let (_topic, mut reader, ids) = rig.filled(12).await;
    let keys = kill_all(&mut reader, 12).await;
    let ids = Some(Arc::new([&ids[11], &ids[1], &ids[9], &ids[2], "no such id"].map(Into::into).into()));
    let query = LetterQuery { after: Some(keys[1]), ids, limit: 2, needs_events: false };
    let page = reader.feed.dead_letters(query.clone()).await.unwrap();
    let read: Vec<_> =
        page.letters.iter().map(|it| (it.key, it.letter.status, it.letter.event.size(), it.size > 0)).collect();
    assert_eq!((read, page.has_more), (vec![(keys[2], Some(500), 0, true), (keys[9], Some(500), 0, true)], true));

    let page =
        reader.feed.dead_letters(LetterQuery { after: Some(keys[9]), needs_events: true, ..query }).await.unwrap();
    assert_eq!((page.letters.len(), number(&page.letters[0].letter.event), page.has_more), (1, 11, false));
    let beyond = LetterQuery { after: Some(LetterKey(u64::MAX, u64::MAX)), ..LetterQuery::first(1) };
    assert_eq!(reader.feed.dead_letters(beyond).await.unwrap().letters, []);
}

pub async fn a_replaced_letter_is_redriven_once_and_dies_under_a_later_key(rig: Rig) {
    let (topic, mut reader, _) = rig.filled(2).await;
    let keys = kill_all(&mut reader, 2).await;
    let mut event = Event::clone(&reader.letters().await[0].event);
    event.body = numbered(70).body;
    let step = RepairStep::Replace(keys[0], Arc::new(event.clone()));
    assert_eq!(reader.feed.repair(step.clone(), None).await.unwrap(), 1);
    assert_eq!(reader.feed.repair(step, None).await.unwrap(), 0);
    reader.close().await;

    let mut reader = rig.reader(&topic, "a").await;
    let held = reader.expect([70]).await;
    assert_eq!((&held[0].event.id, reader.status.tally.dead), (&event.id, 1));
    reader.change([held[0].dead_letter(1, "again")]).await;
    assert_eq!(reader.feed.repair(RepairStep::Redrive(vec![keys[0]]), None).await.unwrap(), 0);
    let later = reader.feed.dead_letters(LetterQuery { after: Some(keys[1]), ..LetterQuery::first(9) }).await.unwrap();
    assert_eq!(later.letters.iter().map(|stored| number(&stored.letter.event)).collect::<Vec<_>>(), [70]);
}

pub async fn redriven_events_keep_their_order_through_a_dropped_feed(rig: Rig) {
    let (topic, mut reader, _) = rig.filled(5).await;
    let keys = kill_all(&mut reader, 5).await;
    reader.feed.repair(RepairStep::Redrive(keys[..4].into()), None).await.unwrap();
    let mut held = reader.expect(0..4).await;
    reader.change([held[0].finish(Disposition::Acked), held[2].fail(1, "500")]).await;
    reader.feed.repair(RepairStep::Redrive(keys[4..].into()), None).await.unwrap();
    reader.close().await;

    let held = rig.reader(&topic, "a").await.expect(1..5).await;
    assert_eq!(held.iter().map(Held::attempts).collect::<Vec<_>>(), [0, 1, 0, 0]);
}

pub async fn repairs_are_stored_with_their_steps_and_go_with_their_subscription(mut rig: Rig) {
    let (topic, mut reader, _) = rig.filled(2).await;
    let keys = kill_all(&mut reader, 2).await;
    let repairs: Arc<[Repair]> = Arc::new([Repair {
        status: RepairStatus::new("r".into(), RepairKind::Redrive, Some(0.5), clock::now()),
        selection: Selection::error("é\"500"),
        remaining: Remaining::Letters { after: Some(keys[0]), through: keys[1] },
    }]);
    reader.feed.repair(RepairStep::Redrive(vec![keys[0]]), Some(repairs.clone())).await.unwrap();
    reader.feed.repair(RepairStep::Purge(vec![keys[1]]), None).await.unwrap();
    let held = reader.expect([0]).await;
    reader.ack(&held).await;
    reader.close().await;
    drop(topic);
    rig.reopen().await;

    let topic = rig.topic().await;
    let mut reader = rig.reader(&topic, "a").await;
    assert_eq!(reader.feed.repairs(), repairs);
    reader.feed.repair(RepairStep::None, Some(Arc::new([]))).await.unwrap();
    reader.close().await;
    let mut reader = rig.reader(&topic, "a").await;
    assert!(reader.feed.repairs().is_empty());

    reader.feed.repair(RepairStep::None, Some(repairs)).await.unwrap();
    reader.close().await;
    topic.delete_subscription(rig.feed_spec("a", forebay_core::settings::Start::Earliest).await).await.unwrap();
    assert!(rig.reader(&topic, "a").await.feed.repairs().is_empty());
}

pub async fn an_event_that_was_read_just_before_a_repair_keeps_its_delay(rig: Rig) {
    let (topic, mut reader, _) = rig.filled(1).await;
    append(&topic, [numbered(1).with_delay(Duration::from_secs(3600))]).await;
    reader.take(2).await;
    reader.feed.repair(RepairStep::None, Some(Arc::new([]))).await.unwrap();
    drop(reader);
    let spec = rig.feed_spec("a", forebay_core::settings::Start::Earliest).await;
    let status = topic.attach(spec).await.unwrap().initial.status;
    assert_eq!((status.added.events, status.added.delayed), (2, 1));
    assert!(status.next_timer > Some(clock::steady() + Duration::from_secs(3000)));
}

pub async fn a_replay_adds_copies_of_finished_events_and_leaves_the_rest(rig: Rig) {
    use Finished::{AsDeadLetter, No, Yes};
    let (topic, mut reader, ids) = rig.filled(6).await;
    let mut held = reader.take(5).await;
    reader.change([held[0].fail(2, "500"), held[1].dead_letter(1, "500")]).await;
    reader.ack(&held[2..4]).await;
    let Some(finished) = supported(&rig, reader.feed.finished(ids.clone()).await) else { return };
    assert_eq!(finished, [No, AsDeadLetter, Yes, Yes, No, No]);

    assert_eq!(reader.feed.repair(RepairStep::Replay(vec![held[3].event.clone()]), None).await.unwrap(), 1);
    assert_eq!(reader.feed.finished(ids[2..4].into()).await.unwrap(), [Yes, No]);
    reader.close().await;

    let mut reader = rig.reader(&topic, "a").await;
    let again = take_sorted(&mut reader, 4).await;
    assert_eq!((numbers(&again), again[0].attempts(), &again[1].event.id), (vec![0, 3, 4, 5], 2, &ids[3]));
    reader.ack(&again).await;
    assert_eq!(reader.status.tally, Tally { acked: 6, dead: 1, ..Tally::default() });
    assert_eq!(reader.feed.finished(ids).await.unwrap(), [Yes, AsDeadLetter, Yes, Yes, Yes, Yes]);
}

pub async fn a_seek_back_keeps_earlier_retries_and_redriven_events(rig: Rig) {
    let (topic, mut reader, ids) = rig.filled(7).await;
    let mut held = reader.take(6).await;
    reader.change([held[0].fail(2, "500"), held[1].dead_letter(1, "500"), held[5].fail(1, "500")]).await;
    reader.ack(&held[3..5]).await;
    assert_eq!(reader.redrive(None).await, 1);
    reader.change([]).await;
    let Some(()) = supported(&rig, reader.feed.seek_back(SeekTo::Id(ids[4].clone())).await) else { return };
    reader.close().await;

    let mut reader = rig.reader(&topic, "a").await;
    let again = take_sorted(&mut reader, 6).await;
    let attempts: Vec<_> = again.iter().map(Held::attempts).collect();
    assert_eq!((numbers(&again), attempts), (vec![0, 1, 2, 4, 5, 6], vec![2, 0, 0, 0, 0, 0]));
    assert_eq!(reader.status.tally, Tally { acked: 2, ..Tally::default() });

    reader.ack(&again).await;
    publish(&topic, 7..9).await;
    reader.feed.seek_back(SeekTo::Latest).await.unwrap();
    reader.close().await;
    rig.reader(&topic, "a").await.expect(7..9).await;
}

pub async fn browsing_can_start_at_a_time(rig: Rig) {
    let (topic, _reader, _) = rig.filled(3).await;
    // Brokers keep times in whole milliseconds.
    tokio::time::sleep(Duration::from_millis(20)).await;
    let between = clock::now();
    tokio::time::sleep(Duration::from_millis(20)).await;
    publish(&topic, 3..5).await;
    for (time, expected) in [(Default::default(), 0..5), (between, 3..5), (between + Duration::from_secs(3600), 0..0)] {
        let Some(cursor) = supported(&rig, topic.cursor_at(time).await) else { return };
        let page = topic.browse(Browse::After(cursor), 10).await.unwrap();
        assert!(page.items.iter().map(|event| number(event)).eq(expected));
    }
}
