//! `match` and `filter`, as a program sees them.

use std::time::Duration;

use forebay::{Forebay, NewEvent, RepairOptions, SeekTo, Selection};
use forebay_backend::embedded::Store;
use forebay_backend::{Backend, TopicSpec};
use serde_json::json;

use crate::{number, open, pull, settles, until};

fn of(customer: &str, n: usize) -> NewEvent {
    number(n).with_attribute("Customer", customer)
}

async fn take(forebay: &Forebay) -> Vec<usize> {
    let deliveries = forebay.pull("s", pull(10, Duration::from_secs(30))).await.unwrap();
    forebay.ack("s", deliveries.iter().map(|delivery| delivery.receipt).collect()).await.unwrap();
    deliveries.iter().map(|delivery| delivery.event.data().unwrap()).collect()
}

#[tokio::test]
async fn no_replay_seek_or_trace_gives_a_subscription_the_events_of_others() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "match": {"customer": "a"}})).await;
    let mut ids = Vec::new();
    for event in [of("b", 0), of("a", 1), of("b", 2)] {
        ids.push(forebay.publish("t", event).await.unwrap().id);
    }
    assert_eq!(take(&forebay).await, [1]);
    settles(&forebay, |ledger| (ledger.acked, ledger.filtered) == (1, 2)).await;
    for (id, state) in ids.iter().zip(["filtered", "acked", "filtered"]) {
        assert_eq!(forebay.trace("t", id).await.unwrap().subscriptions[0].state, state);
    }
    forebay.replay("s", Selection::ids(ids), RepairOptions::default()).await.unwrap();
    assert_eq!(take(&forebay).await, [1]);
    forebay.seek("s", SeekTo::Earliest).await.unwrap();
    assert_eq!(take(&forebay).await, [1]);
    settles(&forebay, |ledger| (ledger.acked, ledger.filtered, ledger.backlog()) == (3, 4, 0)).await;

    forebay.change_subscription("s", json!({"match": {"type": "*"}})).await.unwrap();
    assert_eq!(forebay.subscription("s").unwrap().settings["match"], json!({"type": "*"}));
    forebay.publish("t", of("a", 3)).await.unwrap();
    forebay.publish("t", of("b", 4).with_attribute("type", "x")).await.unwrap();
    assert_eq!(take(&forebay).await, [4]);
}

#[tokio::test]
async fn rejections_write_nothing_until_the_stop() {
    const PUBLISHES: u64 = 20;
    let keys = json!({"topics": ["t"], "filter": "data > 100"});
    let ((forebay, folder), names) = (open(keys.clone()).await, Vec::from_iter((0..150).map(|n| format!("s{n}"))));
    for name in &names {
        forebay.set_subscription(name, keys.clone()).await.unwrap();
    }
    // A new start has an empty write-ahead log, which then only grows.
    forebay.shutdown().await;
    let forebay = Forebay::open(&folder).await.unwrap();
    let pages = || folder.path().join("forebay.db-wal").metadata().unwrap().len() / 4096;
    let filtered = || names.iter().map(|name| forebay.subscription(name).unwrap().ledger.filtered).min();
    let before = pages();
    for n in 1..=PUBLISHES {
        forebay.publish("t", number(0)).await.unwrap();
        until(|| "the rejections".into(), || (filtered() == Some(n)).then_some(())).await;
    }
    // A publish takes three or four, and the subscriptions' rows would take ten more.
    assert!(pages() - before < 7 * PUBLISHES, "{} pages", pages() - before);
    forebay.shutdown().await;

    let (settings, own_keys, stated_keys) = Default::default();
    let spec = TopicSpec { settings, own_keys, stated_keys, create: false };
    let topic = Store::open(folder.path()).unwrap().open_topic("t", spec).await.unwrap();
    let stored = topic.stored_feeds(&Vec::from_iter(names.iter().map(String::as_str))).await.unwrap();
    assert!(stored.into_iter().all(|feed| feed.unwrap().tally.filtered == PUBLISHES));
}
