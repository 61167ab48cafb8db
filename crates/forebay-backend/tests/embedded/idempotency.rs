//! Idempotency keys hold wherever their index has them: in memory, in a segment, in a merged one, or not yet at all.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{Backend, Error, Topic};
use forebay_core::event::{NewEvent, Published};
use rusqlite::Connection;
use tempfile::tempdir;

use crate::rig::*;

/// Just enough for a segment.
const SEGMENT_KEYS: usize = 33_000;

async fn publish_keys(topic: &Arc<dyn Topic>, keys: impl IntoIterator<Item = impl ToString>) -> Vec<Published> {
    let events = keys.into_iter().map(|key| NewEvent::new("").with_idempotency_key(key.to_string()));
    topic.append(events.collect()).await.unwrap()
}

async fn publish_new(topic: &Arc<dyn Topic>, keys: Range<usize>) -> Vec<Published> {
    let published = publish_keys(topic, keys).await;
    assert!(published.iter().all(|one| !one.duplicate));
    published
}

/// `first` has the answers for the keys from 0 on.
async fn assert_remembered(topic: &Arc<dyn Topic>, first: &[Published]) {
    let sample = || (0..first.len()).step_by(211).chain([first.len() - 1]);
    for (key, again) in sample().zip(publish_keys(topic, sample()).await) {
        assert_eq!((again.duplicate, &again.id), (true, &first[key].id), "{key}");
    }
}

fn alter(directory: &Path, sql: &str) {
    Connection::open(directory.join("forebay.db")).unwrap().execute_batch(sql).unwrap();
}

fn query(directory: &Path, sql: &str) -> u64 {
    Connection::open(directory.join("forebay.db")).unwrap().query_one(sql, [], |row| row.get(0)).unwrap()
}

async fn until_indexed(directory: &Path, keys: usize) {
    let entries = "SELECT coalesce(sum(entries), 0) FROM idempotency_segments";
    until("a segment", || query(directory, entries) == keys as u64).await;
}

async fn until_one_segment(directory: &Path) {
    let is_all = "SELECT count(*) FROM idempotency_segments WHERE blocks = (SELECT count(*) FROM idempotency_blocks)";
    until("the other blocks to go", || query(directory, is_all) == 1).await;
}

#[tokio::test]
async fn keys_hold_through_segments_merges_and_restarts_and_only_in_their_topic() {
    let (directory, mut first) = (tempdir().unwrap(), Vec::new());
    let (store, topic) = open(directory.path(), |_| {}).await;
    for _ in 0..4 {
        first.extend(publish_new(&topic, first.len()..first.len() + SEGMENT_KEYS).await);
        assert_remembered(&topic, &first).await;
        until_indexed(directory.path(), first.len()).await;
    }
    until_one_segment(directory.path()).await;
    first.extend(publish_new(&topic, first.len()..first.len() + 500).await);
    assert_remembered(&topic, &first).await;
    store.close().await;

    let (store, topic) = open(directory.path(), |_| {}).await;
    assert_remembered(&topic, &first).await;
    publish_new(&topic, first.len()..first.len() + 500).await;
    publish_new(&store.open_topic("other", spec(|_| {})).await.unwrap(), 0..500).await;
}

#[tokio::test]
async fn a_segment_goes_once_its_keys_have_expired_and_a_key_used_again_has_its_new_event() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    publish_new(&topic, 0..SEGMENT_KEYS).await;
    until_indexed(directory.path(), SEGMENT_KEYS).await;
    topic.configure(spec(|topic| topic.dedup_window = Duration::from_millis(1))).await.unwrap();
    until("the index to go", || count_rows(directory.path(), "idempotency_blocks") == 0).await;
    topic.configure(spec(|_| {})).await.unwrap();
    let again = publish_new(&topic, 0..500).await;
    store.close().await;
    assert_remembered(&open(directory.path(), |_| {}).await.1, &again).await;
}

#[tokio::test]
async fn one_old_key_of_another_topic_keeps_no_expired_ones_in_the_index() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let quiet = store.open_topic("quiet", spec(|_| {})).await.unwrap();
    let old = publish_new(&quiet, 0..1).await;
    for segments in 1..4 {
        publish_new(&topic, (segments - 1) * SEGMENT_KEYS..segments * SEGMENT_KEYS).await;
        until_indexed(directory.path(), 1 + segments * SEGMENT_KEYS).await;
    }
    topic.configure(spec(|topic| topic.dedup_window = Duration::from_millis(1))).await.unwrap();
    until("the keys to go", || count_rows(directory.path(), "idempotency_claims") == 1).await;
    topic.configure(spec(|_| {})).await.unwrap();
    let new = publish_new(&topic, 0..SEGMENT_KEYS).await;
    until_indexed(directory.path(), 1 + SEGMENT_KEYS).await;
    assert_remembered(&quiet, &old).await;
    assert_remembered(&topic, &new).await;
}

#[tokio::test]
async fn a_damaged_row_of_keys_costs_only_those() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    publish_keys(&topic, ["lost"]).await;
    let kept = publish_new(&topic, 0..5).await;
    store.close().await;
    alter(directory.path(), "UPDATE idempotency_claims SET keys = substr(keys, 2) WHERE id = 1");
    assert_remembered(&open(directory.path(), |_| {}).await.1, &kept).await;
}

#[tokio::test]
async fn a_damaged_index_refuses_keys_and_is_made_again_once_it_is_deleted() {
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let first = publish_new(&topic, 0..SEGMENT_KEYS).await;
    until_indexed(directory.path(), SEGMENT_KEYS).await;
    store.close().await;
    alter(directory.path(), "UPDATE idempotency_blocks SET entries = substr(entries, 17)");
    let (store, topic) = open(directory.path(), |_| {}).await;
    let refused = topic.append(vec![NewEvent::new("").with_idempotency_key("7")]).await;
    assert!(matches!(&refused, Err(Error::Store(why)) if why.contains("index of idempotency keys")), "{refused:?}");
    store.close().await;

    alter(directory.path(), "DELETE FROM idempotency_segments");
    let (_store, topic) = open(directory.path(), |_| {}).await;
    assert_remembered(&topic, &first).await;
    until_one_segment(directory.path()).await;
    assert_remembered(&topic, &first).await;
}

#[tokio::test]
async fn the_keys_of_format_2_hold_whatever_their_text_and_however_many_they_are() {
    let keys = ["", "a\0b", "a", "\"q\" \\ \n", "é😀", "7", "[1]"];
    let directory = tempdir().unwrap();
    let (store, topic) = open(directory.path(), |_| {}).await;
    let ids = publish(&topic, keys.len(), 1).await;
    store.close().await;
    let db = Connection::open(directory.path().join("forebay.db")).unwrap();
    db.execute_batch(
        "DROP TABLE idempotency_claims; DROP TABLE idempotency_segments; DROP TABLE idempotency_blocks;
        CREATE TABLE idempotency_keys (topic INTEGER, key TEXT, at INTEGER, seq INTEGER, epoch INTEGER);
        CREATE INDEX idempotency_keys_by_age ON idempotency_keys (topic, at);
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 400100)
        INSERT INTO idempotency_keys SELECT 1, 'k' || n, published_at - n / 50, 1, 0 FROM chunks, numbers;
        PRAGMA user_version = 2;",
    )
    .unwrap();
    for (key, seq) in keys.into_iter().zip(1..) {
        db.execute("INSERT INTO idempotency_keys SELECT 1, ?, published_at, ?, 0 FROM chunks", (key, seq)).unwrap();
    }
    drop(db);

    let (_store, topic) = open(directory.path(), |_| {}).await;
    assert_eq!(count_rows(directory.path(), "idempotency_segments"), 1);
    let again = publish_keys(&topic, keys.into_iter().chain(["k1", "k200000", "k400100"])).await;
    assert!(again.iter().all(|one| one.duplicate), "{again:?}");
    assert!(again.iter().map(|one| &one.id).eq(ids.iter().chain([&ids[0]; 3])));
    publish_new(&topic, 0..7).await;
}
