//! A store in a directory of its own, and short ways to drive it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_backend::embedded::Store;
use forebay_backend::{Attached, Backend, FeedSpec, Topic, TopicSpec, clock};
use forebay_core::event::{EventId, NewEvent};
use forebay_core::feed::{Change, DeadLetter, Entry, EventRef, Found, Reads, Request, Response};
use forebay_core::ledger::Disposition;
use forebay_core::settings::{Start, TopicSettings};

pub fn spec(set: impl FnOnce(&mut TopicSettings)) -> TopicSpec {
    let mut settings = TopicSettings::default();
    set(&mut settings);
    TopicSpec { settings, own_keys: Default::default(), stated_keys: Default::default(), create: true }
}

pub async fn open(directory: &Path, set: impl FnOnce(&mut TopicSettings)) -> (Store, Arc<dyn Topic>) {
    let store = Store::open(directory).unwrap();
    let topic = store.open_topic("t", spec(set)).await.unwrap();
    (store, topic)
}

pub fn subscription(name: &str) -> FeedSpec {
    FeedSpec::new(name, Start::Earliest)
}

pub async fn attach(topic: &Arc<dyn Topic>, name: &str) -> Attached {
    topic.attach(subscription(name)).await.unwrap()
}

pub fn events(count: usize, size: usize) -> Vec<NewEvent> {
    vec![NewEvent::new(vec![b'x'; size]); count]
}

pub async fn publish(topic: &Arc<dyn Topic>, count: usize, size: usize) -> Vec<EventId> {
    topic.append(events(count, size)).await.unwrap().into_iter().map(|published| published.id).collect()
}

pub async fn ask(attached: &mut Attached, changes: Vec<Change>, reads: Reads) -> Response {
    attached.feed.exchange(Request { changes, reads, ..Request::default() }).await.unwrap()
}

pub async fn change(attached: &mut Attached, changes: Vec<Change>) -> Response {
    ask(attached, changes, Reads::default()).await
}

pub async fn read(attached: &mut Attached, log: usize) -> Vec<Entry> {
    ask(attached, Vec::new(), Reads { log, ..Reads::default() }).await.log
}

pub async fn find(attached: &mut Attached, id: &EventId) -> Found {
    ask(attached, Vec::new(), Reads { find: vec![id.clone()], ..Reads::default() }).await.found.remove(0)
}

pub fn open_ref(entry: &Entry) -> EventRef {
    EventRef { seq: entry.row.seq, copy: None, row: None }
}

pub fn finish(entries: &[Entry], disposition: Disposition) -> Vec<Change> {
    entries.iter().map(|entry| Change::Finish { event_ref: open_ref(entry), disposition }).collect()
}

pub fn dead_letter(event_ref: EventRef, entry: &Entry) -> Change {
    let letter = DeadLetter::from_text(entry.event.clone(), 1, "no".into(), clock::now());
    Change::DeadLetter { event_ref, letter: Box::new(letter) }
}

/// Reads and acknowledges up to `count` events, and says how many there were.
pub async fn consume(attached: &mut Attached, count: usize) -> usize {
    let entries = read(attached, count).await;
    change(attached, finish(&entries, Disposition::Acked)).await;
    entries.len()
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Counts through a connection of the test's own.
pub fn count_rows(directory: &Path, table: &str) -> u64 {
    let db = rusqlite::Connection::open(directory.join("forebay.db")).unwrap();
    db.query_one(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}
