//! A batch that is written in several commits is still stored whole or not at all.

use std::pin::pin;

use forebay_backend::{Backend, Browse};
use forebay_core::event::NewEvent;
use futures_util::poll;
use tempfile::tempdir;

use crate::rig::*;

const EVENTS: usize = 60;

fn large_batch() -> Vec<NewEvent> {
    (0..EVENTS).map(|n| NewEvent::new(vec![n as u8; 100_000]).with_idempotency_key(n.to_string())).collect()
}

#[tokio::test]
async fn other_topics_go_between_its_parts_and_its_own_topic_sees_it_only_when_whole() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let other = store.open_topic("other", spec(|_| {})).await.unwrap();
    let mut events = large_batch();
    events.push(events[0].clone());
    let (mut batch, mut later) = (pin!(topic.append(events)), pin!(publish(&topic, 1, 1)));
    assert!(poll!(&mut batch).is_pending() && poll!(&mut later).is_pending());
    publish(&other, 1, 1).await;
    assert!((2..EVENTS as u64).contains(&count_rows(directory.path(), "chunks")));
    assert_eq!((topic.state().events, topic.browse(Browse::FromStart, 99).await.unwrap().items.len()), (0, 0));

    let (published, later) = (batch.await.unwrap(), later.await);
    assert!(published[EVENTS].duplicate && published[EVENTS].id == published[0].id);
    let stored = topic.browse(Browse::FromStart, 99).await.unwrap().items;
    assert!(stored.iter().map(|event| &event.id).eq(published[..EVENTS].iter().map(|one| &one.id).chain(&later)));
    assert!(stored[..EVENTS].iter().zip(0..).all(|(event, n)| event.body == vec![n; 100_000]));
}

#[tokio::test]
async fn it_does_not_wait_for_a_caller_who_has_yet_to_take_its_answer() {
    let directory = tempdir().unwrap();
    let (_store, topic) = open(directory.path(), |_| {}).await;
    let mut earlier = pin!(publish(&topic, 1, 1));
    assert!(poll!(&mut earlier).is_pending());
    let batch = tokio::time::timeout(std::time::Duration::from_secs(60), topic.append(large_batch())).await;
    assert_eq!(batch.unwrap().unwrap().len(), EVENTS);
}

#[tokio::test]
async fn nothing_is_left_of_one_that_is_given_up_or_cut_short_by_a_crash() {
    let (directory, crashed) = (tempdir().unwrap(), tempdir().unwrap());
    let (store, topic) = open(directory.path(), |_| {}).await;
    let other = store.open_topic("other", spec(|_| {})).await.unwrap();
    publish(&topic, 1, 1).await;
    let mut batch = topic.append(large_batch());
    while count_rows(directory.path(), "idempotency_claims") == 0 {
        assert!(poll!(&mut batch).is_pending());
        publish(&other, 1, 1).await;
    }
    for file in ["forebay.db", "forebay.db-wal"] {
        std::fs::copy(directory.path().join(file), crashed.path().join(file)).unwrap();
    }
    assert!(count_rows(crashed.path(), "idempotency_claims") > 0);

    drop(batch);
    until("its parts to be deleted", || count_rows(directory.path(), "idempotency_claims") == 0).await;
    let (_restarted, restarted_topic) = open(crashed.path(), |_| {}).await;
    for topic in [topic, restarted_topic] {
        assert_eq!(topic.state().published, 1);
        assert!(!topic.append(large_batch()[..1].to_vec()).await.unwrap()[0].duplicate);
        assert_eq!(topic.append(large_batch()).await.unwrap().iter().filter(|one| one.duplicate).count(), 1);
        assert_eq!(topic.browse(Browse::FromStart, 99).await.unwrap().items.len(), 1 + EVENTS);
    }
}
