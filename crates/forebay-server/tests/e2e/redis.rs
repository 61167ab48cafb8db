//! What an operator sees when Redis loses its data or refuses a subscription.

use crate::harness::*;

#[test]
fn after_a_flush_a_confirmed_publish_is_delivered_and_the_backlog_is_counted() {
    let redis = Store::redis();
    let server = Server::start(&(on_broker(&redis.url) + &subscription("s", "t", "start = \"latest\"")));
    until("it to attach", || server.status("s")["state"] == "active");
    server.publish_numbers("t", 0..5, 0);
    server.ack("s", &server.take("s", 2));
    server.settles("s", &[("acked", 2), ("lag", 3)]);

    redis.flush_redis();
    server.publish_numbers("t", 5..6, 0);
    let status = server.settles("s", &[("received", 6), ("acked", 2), ("lost", 3), ("lag", 1)]);
    assert_eq!(status["ledger"]["exact"], false);
    assert_eq!(numbers(&server.take("s", 1)), [5]);
    let lost = || server.finding("events-lost", "s").map(|finding| finding["caused_by"]["code"].clone());
    until_seen("the loss and its cause", lost, |cause| *cause == Some(json!("broker-unsafe")));
}

#[test]
fn a_subscription_that_redis_refuses_says_why_until_that_is_mended() {
    let redis = Store::redis();
    redis.tell_redis("ACL SETUSER least resetkeys ~forebay:* ~list ~unread -xreadgroup");
    redis.tell_redis("LPUSH list x");
    redis.tell_redis("XADD unread * data 1");
    let target = Target::start();
    let cases = [("list", "is a list, not a stream"), ("forbidden", "ACL"), ("unread", "ACL")];
    let tables: String = cases.iter().map(|(name, _)| target.subscription(name, name, "")).collect();
    let server = Server::start(&format!("[server]\nrate_window = \"1s\"\n{}{tables}", on_broker(&redis.url)));
    for (name, reason) in cases {
        let finding = until_some(&format!("the finding on {name}"), || server.finding("cannot-attach", name));
        assert!(finding["why"].as_str().unwrap().contains(reason), "{finding}");
    }

    redis.tell_redis("DEL list");
    redis.tell_redis("ACL SETUSER least ~forbidden +xreadgroup");
    target.receives(1);
    until("the findings to clear", || cases.iter().all(|(name, _)| server.finding("cannot-attach", name).is_none()));
}
