//! What costs no write.

use forebay_backend::FeedSpec;
use forebay_core::feed::{Reads, Request, Route};
use forebay_core::ledger::Disposition;
use tempfile::tempdir;

use crate::rig::*;

#[tokio::test]
async fn neither_a_routed_attach_nor_passing_nor_rejecting_writes_anything() {
    let directory = tempdir().unwrap();
    let (_store, topic) = open(directory.path(), |_| {}).await;
    topic.create_subscription(subscription("routed")).await.unwrap();
    let mut filtering = attach(&topic, "filtering").await;
    publish(&topic, 50, 1).await;
    let written = || directory.path().join("forebay.db-wal").metadata().unwrap().len();
    let (before, through) = (written(), filtering.extent.borrow().end);

    for _ in 0..50 {
        let mut routed = topic.attach(FeedSpec { is_routed: true, ..subscription("routed") }).await.unwrap();
        let route = Some(Route { through, ..Route::default() }.into());
        assert_eq!(ask(&mut routed, Vec::new(), Reads { route, ..Reads::default() }).await.status.tally.filtered, 50);

        let reading = Request { reads: Reads { log: 1, ..Reads::default() }, may_defer: true, ..Request::default() };
        let changes = finish(&filtering.feed.exchange(reading).await.unwrap().log, Disposition::Filtered);
        filtering.feed.exchange(Request { changes, may_defer: true, ..Request::default() }).await.unwrap();
    }
    assert_eq!(written(), before);
    assert_eq!(change(&mut filtering, Vec::new()).await.status.tally.filtered, 50);
    // The feed's page, and perhaps that of the clock.
    assert!((1..=2).contains(&((written() - before) / 4096)));
}
