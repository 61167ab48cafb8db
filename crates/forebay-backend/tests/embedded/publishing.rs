//! Ids, partitions, idempotency keys, and jobs that share a commit.

use std::collections::HashSet;
use std::time::Duration;

use forebay_backend::{Backend, Browse, Error};
use forebay_core::event::NewEvent;
use forebay_core::feed::{Change, EventRef, Request};
use forebay_core::ledger::Disposition;
use futures_util::future::join_all;
use tempfile::tempdir;

use crate::rig::*;

fn once(key: &str) -> NewEvent {
    NewEvent::new("x").with_idempotency_key(key)
}

#[tokio::test]
async fn an_idempotency_key_holds_within_a_batch_a_commit_and_across_a_restart() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let answers = join_all((0..20).map(|_| topic.append(vec![once("a"), once("a")]))).await;
    let answers: Vec<_> = answers.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!(answers.iter().filter(|answer| !answer.duplicate).count(), 1);
    assert!(answers.iter().all(|answer| answer.id == answers[0].id));
    store.close().await;
    let (store, topic) = open(directory.path(), |_| {}).await;
    assert_eq!(topic.append(vec![once("a")]).await.unwrap()[0], answers[1]);
    assert_eq!(topic.state().published, 1);
    let other = store.open_topic("other", spec(|_| {})).await.unwrap();
    assert!(!other.append(vec![once("a")]).await.unwrap()[0].duplicate);
}

#[tokio::test]
async fn expired_idempotency_keys_are_deleted_and_free_again() {
    let directory = tempdir().unwrap();
    let (_store, topic) = open(directory.path(), |topic| topic.dedup_window = Duration::from_millis(50)).await;
    topic.append((0..2500).map(|key| once(&key.to_string())).collect()).await.unwrap();
    until("the keys to go", || count_rows(directory.path(), "idempotency_claims") == 0).await;
    assert!(!topic.append(vec![once("7")]).await.unwrap()[0].duplicate);
}

#[tokio::test]
async fn each_event_records_the_partition_count_and_the_last_delay_outlives_a_restart() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |topic| topic.partitions = 2).await;
    publish(&topic, 2, 1).await;
    topic.append(vec![NewEvent::new("x").with_delay(Duration::from_secs(9))]).await.unwrap();
    topic.configure(spec(|topic| topic.partitions = 3)).await.unwrap();
    publish(&topic, 3, 1).await;
    store.close().await;
    let (_store, topic) = open(directory.path(), |topic| topic.partitions = 2).await;
    assert_eq!((topic.state().partitions, topic.state().drift.len()), (3, 1));
    let events = topic.browse(Browse::FromStart, 9).await.unwrap().items;
    let placed: Vec<_> = events.iter().map(|event| (event.partition, event.partitions)).collect();
    assert_eq!(placed, [(0, 2), (1, 2), (0, 2), (1, 3), (2, 3), (0, 3)]);
    assert_eq!(attach(&topic, "a").await.initial.extent.last_delayed, 3);
}

#[tokio::test]
async fn a_bad_request_fails_alone_among_those_that_share_its_commit() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let mut attached = attach(&topic, "a").await;
    let changes = vec![Change::Finish {
        event_ref: EventRef { seq: 999, copy: None, row: None },
        disposition: Disposition::Acked,
    }];
    let some = || join_all((0..50).map(|_| publish(&topic, 2, 10)));
    let (before, bad, after) =
        tokio::join!(some(), attached.feed.exchange(Request { changes, ..Request::default() }), some());
    assert!(matches!(bad, Err(Error::Invalid(_))));
    assert!(attached.feed.exchange(Request::default()).await.is_err());
    let answered: HashSet<_> = before.into_iter().chain(after).flatten().collect();
    let stored = read(&mut attach(&topic, "a").await, 1000).await;
    assert_eq!((stored.len(), topic.state().bytes, store.problem()), (200, 2000, None));
    assert_eq!(stored.into_iter().map(|entry| entry.row.id).collect::<HashSet<_>>(), answered);
    assert!(answered.iter().all(|id| id.len() <= 24));
}

#[tokio::test]
async fn reading_and_idling_write_nothing() {
    let directory = tempdir().unwrap();
    let (_store, topic) = open(directory.path(), |_| {}).await;
    publish(&topic, 10, 10).await;
    let names: Vec<_> = (0..300).map(|name| name.to_string()).collect();
    let mut feeds = join_all(names.iter().map(|name| attach(&topic, name))).await;
    let wal_size = || directory.path().join("forebay.db-wal").metadata().unwrap().len();
    let before = wal_size();
    for attached in &mut feeds {
        assert_eq!(read(attached, 100).await.len(), 10);
    }
    assert_eq!(wal_size(), before);
}
