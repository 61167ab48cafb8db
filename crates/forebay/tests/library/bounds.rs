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
