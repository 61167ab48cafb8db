use std::time::Duration;

use forebay::SeekTo;
use serde_json::json;

use crate::{ledger, number, open, pull, settles};

#[tokio::test(flavor = "multi_thread")]
async fn a_blocking_bound_holds_through_a_seek_and_ends_with_its_subscription() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "max_backlog": 3})).await;
    forebay.publish_batch("t", (0..3).map(number).collect()).await.unwrap();
    let operating = async {
        forebay.seek("s", SeekTo::Earliest).await.unwrap();
        assert_eq!(ledger(&forebay).backlog(), 3);
        forebay.delete_subscription("s").await.unwrap();
    };
    let (published, ()) = tokio::join!(biased; forebay.publish("t", number(3)), operating);
    published.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn drop_newest_keeps_the_older_events_whichever_topic_has_them() {
    for (first, second) in [("a", "b"), ("b", "a")] {
        let (forebay, _folder) = open(json!({"topics": ["a", "b"], "max_backlog": 4, "overflow": "drop-newest"})).await;
        let older = forebay.publish_batch(first, (0..4).map(number).collect()).await.unwrap();
        // A trace is answered only after the worker has heard of these events.
        forebay.trace(first, &older[3].id).await.unwrap();
        forebay.publish_batch(second, (4..6).map(number).collect()).await.unwrap();
        settles(&forebay, |ledger| ledger.lost == 2).await;
        let kept = forebay.pull("s", pull(10, Duration::from_secs(60))).await.unwrap();
        assert_eq!(kept.iter().map(|delivery| delivery.event.data().unwrap()).collect::<Vec<usize>>(), [0, 1, 2, 3]);
    }
}
