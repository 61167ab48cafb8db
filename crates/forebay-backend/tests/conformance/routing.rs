//! Routed feeds, feeds that are not attached, and rejections that cost no write.

use std::sync::Arc;

use forebay_backend::{FeedSpec, PassOver, StoredFeed, Topic};
use forebay_core::event::NewEvent;
use forebay_core::feed::{Change, LogPosition, Reads, Request, Route, SeekTo};
use forebay_core::ledger::{Disposition, Tally};
use forebay_core::settings::Start;
use futures_util::future::join_all;

use crate::reader::{Held, Reader, numbers};
use crate::rig::{Rig, append, number, numbered, publish, topic_spec, until};

/// The position before the event with this number, in a log of events numbered from 0.
fn before(number: u64) -> LogPosition {
    LogPosition { seq: number + 1, bytes: (0..number).map(|earlier| numbered(earlier).body.len() as u64).sum() }
}

fn route(matches: &[u64], through: u64) -> Route {
    Route { matches: matches.iter().copied().map(before).collect(), through: before(through), must_store: false }
}

fn tally(acked: u64, filtered: u64) -> Tally {
    Tally { acked, filtered, ..Tally::default() }
}

async fn routed(rig: &Rig, topic: &Arc<dyn Topic>, label: &str) -> Reader {
    let spec = FeedSpec { is_routed: true, ..rig.feed_spec(label, Start::Earliest).await };
    Reader::new(topic.attach(spec).await.unwrap())
}

async fn follow(reader: &mut Reader, route: &Route, changes: Vec<Change>, log: usize) -> Vec<Held> {
    let reads = Reads { log, route: Some(route.clone().into()), ..Reads::default() };
    let response = reader.exchange(Request { changes, reads, may_defer: true, ..Request::default() }).await.unwrap();
    response.log.into_iter().map(|entry| Held::new(entry, false)).collect()
}

fn finish(held: &[Held], disposition: Disposition) -> Vec<Change> {
    held.iter().map(|held| held.finish(disposition)).collect()
}

async fn stored(rig: &Rig, topic: &Arc<dyn Topic>, label: &str) -> StoredFeed {
    topic.stored_feeds(&[&rig.subscription(label)]).await.unwrap().remove(0).unwrap()
}

async fn pass_over(rig: &Rig, topic: &Arc<dyn Topic>, label: &str, from: u64, to: u64) {
    let FeedSpec { subscription, lease, .. } = rig.feed_spec(label, Start::Earliest).await;
    let feed = PassOver { subscription: subscription.into(), lease, from: before(from).seq, to: before(to) };
    topic.pass_over(vec![feed]).await.unwrap();
}

pub async fn a_routed_read_returns_the_matches_and_counts_the_rest(mut rig: Rig) {
    let topic = rig.topic().await;
    publish(&topic, 0..700).await;
    // The events come from the store, and not from a cache.
    drop(topic);
    rig.reopen().await;
    let topic = rig.topic().await;
    let (mut reader, all) = (routed(&rig, &topic, "a").await, route(&[3, 4, 300, 690], 695));

    assert!(follow(&mut reader, &all, Vec::new(), 0).await.is_empty());
    assert_eq!((reader.status.cursor, reader.status.tally), (before(3), tally(0, 3)));
    let mut held = follow(&mut reader, &all, Vec::new(), 3).await;
    assert_eq!((numbers(&held), reader.status.cursor), (vec![3, 4, 300], before(690)));
    assert!(reader.status.oldest_unread.is_some() && held[2].row.seq == 301);
    held.extend(follow(&mut reader, &all, Vec::new(), 9).await);
    assert_eq!((reader.status.cursor, reader.status.tally), (before(695), tally(0, 691)));
    assert_eq!((reader.status.oldest_unread, stored(&rig, &topic, "a").await.cursor), (None, before(0)));

    // It moves neither backwards nor past the log's end.
    assert!(follow(&mut reader, &route(&[3], 10), Vec::new(), 9).await.is_empty());
    assert_eq!(reader.status.cursor, before(695));
    follow(&mut reader, &route(&[750], 800), finish(&held, Disposition::Acked), 9).await;
    let expected = StoredFeed { cursor: before(700), tally: tally(4, 696), ..StoredFeed::default() };
    assert_eq!(stored(&rig, &topic, "a").await, expected);
}

pub async fn a_routed_read_and_a_slice_of_the_log_stop_at_their_bytes(rig: Rig) {
    const SIZE: u64 = Reads::BYTES_MAX / 4;
    let topic = rig.topic().await;
    let mut reader = routed(&rig, &topic, "a").await;
    append(&topic, vec![NewEvent::new(vec![0; SIZE as usize]); 7]).await;
    let at = |index: u64| LogPosition { seq: index + 1, bytes: index * SIZE };
    let route = Route { matches: [0, 1, 3, 4, 6].map(at).into(), through: at(7), must_store: false };
    assert_eq!(follow(&mut reader, &route, Vec::new(), 100).await.len(), 4);
    assert_eq!((reader.status.cursor, reader.status.tally), (at(6), tally(0, 2)));
    assert_eq!(topic.read(at(1), 100).await.unwrap().events.len(), 4);
}

pub async fn what_is_passed_over_is_stored_on_request_and_open_matches_come_back(rig: Rig) {
    let topic = rig.topic().await;
    publish(&topic, 0..20).await;
    let mut reader = routed(&rig, &topic, "a").await;
    let held = follow(&mut reader, &Route { must_store: true, ..route(&[5, 9], 12) }, Vec::new(), 9).await;
    let expected = StoredFeed { cursor: before(5), tally: tally(0, 5), ..StoredFeed::default() };
    assert_eq!(stored(&rig, &topic, "a").await, expected);

    // A routed feed defers nothing that it has read.
    follow(&mut reader, &route(&[], 15), finish(&held[..1], Disposition::Filtered), 0).await;
    let expected = StoredFeed { cursor: before(15), tally: tally(0, 14), needs_worker: true, ..expected };
    assert_eq!(stored(&rig, &topic, "a").await, expected);
    for _with_and_without_a_write in 0..2 {
        reader = routed(&rig, &topic, "a").await;
        assert_eq!((numbers(&reader.take(1).await), reader.status.tally), (vec![9], tally(0, 14)));
    }
    pass_over(&rig, &topic, "a", 15, 20).await;
    assert_eq!(stored(&rig, &topic, "a").await, StoredFeed { cursor: before(20), tally: tally(0, 19), ..expected });
}

pub async fn of_two_routed_attachments_only_one_can_commit(rig: Rig) {
    let topic = rig.topic().await;
    publish(&topic, 0..3).await;
    let (mut first, mut second) = (routed(&rig, &topic, "a").await, routed(&rig, &topic, "a").await);
    let route = route(&[1], 3);
    let acks = finish(&follow(&mut first, &route, Vec::new(), 9).await, Disposition::Acked);
    follow(&mut second, &route, Vec::new(), 9).await;
    follow(&mut second, &route, acks.clone(), 0).await;
    assert!(first.exchange(Request { changes: acks, ..Request::default() }).await.is_err());
    assert_eq!(stored(&rig, &topic, "a").await.tally, tally(1, 2));
}

pub async fn many_feeds_attach_and_commit_at_once(rig: Rig) {
    let topic = rig.topic().await;
    publish(&topic, 0..40).await;
    let mut specs = Vec::new();
    for index in 0..40 {
        specs.push(FeedSpec { is_routed: true, ..rig.feed_spec(&index.to_string(), Start::Earliest).await });
        topic.create_subscription(specs[index].clone()).await.unwrap();
    }
    let deliver = async |(index, spec): (u64, &FeedSpec)| {
        let (mut reader, route) = (Reader::new(topic.attach(spec.clone()).await.unwrap()), route(&[index], index + 1));
        let held = follow(&mut reader, &route, Vec::new(), 9).await;
        assert_eq!(numbers(&held), [index]);
        follow(&mut reader, &route, finish(&held, Disposition::Acked), 0).await;
        follow(&mut reader, &Route { through: before(40), must_store: true, ..route }, Vec::new(), 0).await;
    };
    join_all((0..).zip(&specs).map(deliver)).await;
    let names = Vec::from_iter(["unknown"].into_iter().chain(specs.iter().map(|spec| &*spec.subscription)));
    let tallies = topic.stored_feeds(&names).await.unwrap().into_iter().map(|feed| feed.map(|feed| feed.tally));
    assert_eq!(Vec::from_iter(tallies), [&[None][..], &[Some(tally(1, 39)); 40]].concat());
}

pub async fn a_seek_skips_only_the_matches_of_a_route(rig: Rig) {
    let topic = rig.topic().await;
    publish(&topic, 0..20).await;
    let mut reader = routed(&rig, &topic, "a").await;
    follow(&mut reader, &route(&[2, 9, 15], 20), Vec::new(), 1).await;
    reader.feed.seek(SeekTo::Latest).await.unwrap();
    assert_eq!(stored(&rig, &topic, "a").await.tally, Tally { skipped: 3, ..tally(0, 17) });
}

pub async fn passing_over_moves_a_stored_feed_fences_it_and_lets_the_log_be_trimmed(rig: Rig) {
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |topic| topic.max_events = Some(2))).await.unwrap();
    let (mut reader, mut extent) = (routed(&rig, &topic, "a").await, topic.extent().unwrap());
    let elsewhere = rig.second_backend().open_topic(&rig.name, topic_spec(&[], |it| it.max_events = Some(2))).await;
    publish(&elsewhere.unwrap(), 0..20).await;
    extent.wait_for(|extent| extent.end == before(20)).await.unwrap();
    let slice = topic.read(before(3), 4).await.unwrap();
    assert_eq!((slice.start, Vec::from_iter(slice.events.iter().map(|it| number(it)))), (before(3), vec![3, 4, 5, 6]));

    for (from, to, cursor) in [(1, 9, 0), (0, 99, 0), (0, 12, 12), (0, 9, 12)] {
        pass_over(&rig, &topic, "a", from, to).await;
        let feed = stored(&rig, &topic, "a").await;
        assert_eq!((feed.cursor, feed.tally), (before(cursor), tally(0, cursor)), "{from}..{to}");
    }
    let reads = Reads { route: Some(Route { must_store: true, ..route(&[], 5) }.into()), ..Reads::default() };
    assert!(reader.exchange(Request { reads, ..Request::default() }).await.is_err());
    until("a trim", async || (topic.state().events == 8).then_some(())).await;
    let slice = topic.read(before(0), 100).await.unwrap();
    assert_eq!((slice.start, slice.events.len()), (before(12), 8));
    assert!(topic.read(before(20), 100).await.unwrap().events.is_empty());
}

pub async fn rejections_are_stored_only_when_asked_with_an_ack_or_for_a_cap(rig: Rig) {
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |topic| topic.max_events = Some(10))).await.unwrap();
    let mut reader = rig.reader(&topic, "a").await;
    let mut published = 0;
    // Finishes the next events, and says how many the store then has as finished.
    let mut stored_after = async |count: u64, disposition, may_defer| {
        publish(&topic, published..published + count).await;
        published += count;
        let changes = finish(&reader.take(count as usize).await, disposition);
        let status = reader.exchange(Request { changes, may_defer, ..Request::default() }).await.unwrap().status;
        let finished = stored(&rig, &topic, "a").await.tally.total();
        assert_eq!((status.tally.total(), status.has_deferred), (published, finished < published));
        finished
    };
    assert_eq!(stored_after(3, Disposition::Filtered, true).await, 0);
    assert_eq!(stored_after(0, Disposition::Filtered, true).await, 0);
    assert_eq!(stored_after(0, Disposition::Filtered, false).await, 3);
    assert_eq!(stored_after(3, Disposition::Filtered, true).await, 3);
    assert_eq!(stored_after(1, Disposition::Acked, true).await, 7);
    assert_eq!(stored_after(11, Disposition::Filtered, true).await, 18);
    assert_eq!(stored_after(2, Disposition::Filtered, true).await, 18);
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect(18..20).await;
    assert_eq!(reader.status.tally, tally(1, 17));
}
