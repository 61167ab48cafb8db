use std::time::Duration;

use forebay::{Error, Failure, Forebay};
use serde_json::json;

use crate::{ledger, number, open, pull, settles};

const WAIT: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_key_with_thousands_behind_it_holds_up_no_other_even_after_a_restart() {
    let (forebay, folder) = open(json!({"topics": ["t"], "retry_delay": "10m", "backoff": "constant"})).await;
    forebay.publish_batch("t", (0..5000).map(|n| number(n).with_key("stuck")).collect()).await.unwrap();
    let head = forebay.pull("s", pull(1, WAIT)).await.unwrap();
    forebay.nack("s", vec![head[0].receipt], Failure::new("no")).await.unwrap();
    forebay.shutdown().await;

    let forebay = Forebay::open(&folder).await.unwrap();
    forebay.publish("t", number(5000).with_key("free")).await.unwrap();
    let free = forebay.pull("s", pull(100, WAIT)).await.unwrap();
    assert_eq!(free.iter().map(|delivery| delivery.event.data().unwrap()).collect::<Vec<usize>>(), [5000]);

    forebay.park("s", &head[0].event.id).await.unwrap();
    let next = forebay.pull("s", pull(100, WAIT)).await.unwrap();
    assert_eq!((next.len(), next[0].event.data::<usize>().unwrap()), (1, 1));
}

#[tokio::test]
async fn a_delayed_event_that_was_in_flight_at_a_restart_keeps_its_turn() {
    let (forebay, folder) = open(json!({"topics": ["t"]})).await;
    forebay.pull("s", pull(1, Duration::ZERO)).await.unwrap();
    let events = vec![number(0).with_key("k").with_delay(Duration::from_micros(1)), number(1).with_key("k"), number(2)];
    forebay.publish_batch("t", events).await.unwrap();
    settles(&forebay, |ledger| ledger.lag == 3).await;
    let before = forebay.pull("s", pull(10, WAIT)).await.unwrap();
    forebay
        .ack("s", before.iter().filter(|each| each.event.key.is_none()).map(|each| each.receipt).collect())
        .await
        .unwrap();
    forebay.shutdown().await;

    let forebay = Forebay::open(&folder).await.unwrap();
    assert_eq!(forebay.pull("s", pull(1, WAIT)).await.unwrap()[0].event.id, before[0].event.id);
}

#[tokio::test]
async fn a_topic_that_a_subscription_leaves_keeps_its_backlog_but_sends_nothing_new() {
    let (forebay, _folder) = open(json!({"topics": ["old"]})).await;
    forebay.publish("old", number(1)).await.unwrap();
    forebay.set_subscription("s", json!({"topics": ["new"]})).await.unwrap();
    forebay.publish("old", number(2)).await.unwrap();

    let kept = forebay.pull("s", pull(10, WAIT)).await.unwrap();
    assert_eq!((kept.len(), &*kept[0].topic, ledger(&forebay).received), (1, "old", 1));
    assert!(forebay.topic("old").unwrap().subscriptions.is_empty());
}

#[tokio::test]
async fn dead_letters_of_several_topics_are_paged_as_one_list() {
    let (forebay, _folder) = open(json!({"topics": ["b", "a", "c"]})).await;
    let mut ids = Vec::new();
    for topic in ["a", "a", "b", "b", "b"] {
        ids.push(forebay.publish(topic, number(0)).await.unwrap().id);
        forebay.park("s", ids.last().unwrap()).await.unwrap();
    }
    for limit in 1..=6 {
        let (mut listed, mut after) = (Vec::new(), None);
        loop {
            let page = forebay.dead_letters("s", after.as_deref(), limit).await.unwrap();
            assert!((1..=limit).contains(&page.items.len()));
            listed.extend(page.items.into_iter().map(|letter| letter.event.id.clone()));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        assert_eq!(listed, ids, "pages of {limit}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn publishers_that_race_never_take_a_backlog_past_a_blocking_bound() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "max_backlog": 5})).await;
    let mut config = (*forebay.config()).clone();
    config.engine.publish_timeout = WAIT;
    forebay.reload(config).await.unwrap();
    assert!(matches!(forebay.publish_batch("t", (0..6).map(number).collect()).await, Err(Error::TooLarge(_))));

    let publish = |n| {
        let forebay = forebay.clone();
        tokio::spawn(async move { forebay.publish("t", number(n)).await.unwrap() })
    };
    let publishers: Vec<_> = (0..60).map(publish).collect();
    while ledger(&forebay).acked < 60 {
        let pulled = forebay.pull("s", pull(2, WAIT)).await.unwrap();
        assert!(ledger(&forebay).backlog() <= 5, "{:?}", ledger(&forebay));
        forebay.ack("s", pulled.iter().map(|delivery| delivery.receipt).collect()).await.unwrap();
    }
    futures_util::future::try_join_all(publishers).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_can_be_deleted_while_its_first_dead_letter_needs_a_topic() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "max_attempts": 1, "dead_letter_topic": "dead"})).await;
    forebay.publish("t", number(0)).await.unwrap();
    let receipt = forebay.pull("s", pull(1, WAIT)).await.unwrap()[0].receipt;
    // While the first change is being made, the delete queues for its turn, and the letter's topic behind that.
    let topics: Vec<_> = (0..50).map(|n| format!("other-{n}")).collect();
    let nacking = async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        forebay.nack("s", vec![receipt], Failure::new("no")).await
    };
    let setting = forebay.set_subscription("other", json!({"topics": topics}));
    let all = async { tokio::join!(biased; setting, forebay.delete_subscription("s"), nacking) };
    let (set, deleted, _) = tokio::time::timeout(WAIT, all).await.unwrap();
    set.unwrap();
    deleted.unwrap();
}

#[tokio::test]
async fn the_receipt_of_a_parked_event_is_stale() {
    let (forebay, _folder) = open(json!({"topics": ["t"]})).await;
    let id = forebay.publish("t", number(0)).await.unwrap().id;
    let pulled = forebay.pull("s", pull(1, WAIT)).await.unwrap();
    forebay.park("s", &id).await.unwrap();
    assert_eq!(forebay.ack("s", vec![pulled[0].receipt]).await.unwrap().stale, 1);
    assert_eq!((ledger(&forebay).dead, ledger(&forebay).acked), (1, 0));
}

#[tokio::test]
async fn a_new_data_directory_is_its_owners_alone() {
    let folder = tempfile::tempdir().unwrap();
    let data_dir = folder.path().join("data");
    Forebay::open(&data_dir).await.unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&data_dir.metadata().unwrap()) & 0o777, 0o700);
}
