//! Pulling and settling.

use std::collections::BTreeMap;

use crate::harness::*;

fn start(keys: &str) -> Server {
    Server::start(&subscription("s", "t", keys))
}

#[test]
fn a_waiting_pull_answers_with_the_first_event() {
    let server = start("");
    assert!(server.pull("s", json!({})).is_empty());
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| server.pull("s", json!({"wait": "5m"})));
        server.publish_numbers("t", 0..1, 0);
        assert_eq!(numbers(&waiting.join().unwrap()), [0]);
    });
}

#[test]
fn a_pull_keeps_to_batch_size_and_concurrency() {
    let server = start("batch_size = 3\nconcurrency = 5");
    server.publish_numbers("t", 0..20, 0);
    let first = server.pull("s", json!({"wait": "1m"}));
    assert_eq!(numbers(&first), [0, 1, 2]);
    server.take("s", 2);
    assert!(server.pull("s", json!({"max": 100})).is_empty());
    assert!(!server.pull("s", json!({"ack": receipts(&first), "wait": "1m"})).is_empty());
    server.settles("s", &[("acked", 3)]);
}

#[test]
fn an_accepted_ack_survives_a_crash_and_older_receipts_do_not() {
    let mut server = start("");
    server.publish_numbers("t", 0..6, 0);
    let events = server.take("s", 6);
    assert_eq!(server.ack("s", &events[2..4]), json!({"accepted": 2, "stale": 0}));
    assert_eq!(server.ack("s", &[events[2].clone(), json!({"receipt": "?"})]), json!({"accepted": 0, "stale": 2}));
    server.crash_and_restart();
    let again = server.take("s", 4);
    assert_eq!(server.ack("s", &events), json!({"accepted": 0, "stale": 6}));
    assert_eq!(numbers(&again), [0, 1, 4, 5]);
    assert!(again.iter().all(|event| event["attempt"] == 1) && again[0]["id"] == events[0]["id"], "{again:?}");
}

#[test]
fn a_lease_that_runs_out_spends_an_attempt_unless_extended() {
    let server = start("retry_delay = \"0s\"");
    server.publish_numbers("t", 0..2, 0);
    let events = server.take("s", 2);
    let extend = |events, lease| server.act("s", "extend", json!({"receipts": receipts(events), "lease": lease}));
    assert_eq!(extend(&events, "2s")["accepted"], 2);
    assert_eq!(extend(&events[..1], "1h")["accepted"], 1);
    let again = server.take("s", 1);
    assert_eq!((numbers(&again), &again[0]["attempt"]), (vec![1], &json!(2)));
    assert_eq!(server.ack("s", &events), json!({"accepted": 1, "stale": 1}));
}

#[test]
fn a_released_event_comes_back_untried() {
    let server = start("max_attempts = 1");
    server.publish_numbers("t", 0..2, 1);
    assert_eq!(server.act("s", "release", json!({"receipts": receipts(&server.take("s", 1))}))["accepted"], 1);
    let again = server.take("s", 1);
    assert_eq!((numbers(&again), &again[0]["attempt"]), (vec![0], &json!(1)));
}

#[test]
fn a_nacks_delay_replaces_the_backoff() {
    let server = start("retry_delay = \"10m\"\nbackoff = \"constant\"");
    server.publish_numbers("t", 0..2, 0);
    let events = server.take("s", 2);
    server.nack("s", &events[..1], "busy");
    server.act("s", "nack", json!({"receipts": receipts(&events[1..]), "delay": "10ms"}));
    assert_eq!(numbers(&server.take("s", 1)), [1]);
    server.settles("s", &[("pending", 2)]);
}

#[test]
fn an_unavailable_consumer_spends_no_attempts() {
    let server = start("retry_delay = \"0s\"\nmax_attempts = 2");
    server.publish_numbers("t", 0..1, 0);
    for _ in 0..4 {
        server.act("s", "nack", json!({"receipts": receipts(&server.take("s", 1)), "unavailable": true}));
    }
    assert_eq!(server.take("s", 1)[0]["attempt"], 1);
}

#[test]
fn a_pull_holds_one_event_for_each_ordering_value() {
    let orders = [("key", 3), ("partition", 1), ("data.group", 2), ("none", 12)];
    let config = orders.map(|(order, _)| subscription(order, "t", &format!("order_by = {order:?}"))).concat();
    let server = Server::start(&(config + "[topics.t]\npartitions = 1"));
    server.publish_batch("t", (0..12).map(|n| json!({"data": {"n": n, "group": n % 2}, "key": format!("k{}", n % 3)})));
    for (order, at_once) in orders {
        let first = server.take(order, at_once);
        assert!(server.pull(order, json!({"wait": "50ms"})).is_empty(), "{order}");
        server.ack(order, &first);
        let mut last = BTreeMap::new();
        for n in numbers(&first).into_iter().chain(numbers(&server.drain(order))) {
            assert!(last.insert(n % at_once as u64, n) < Some(n), "{order}: {n} came late");
        }
        server.settles(order, &[("acked", 12)]);
    }
}

#[test]
fn a_push_subscription_cannot_be_pulled() {
    let server = Server::start(&Target::down().subscription("s", "t", ""));
    assert!(server.post("/v1/subscriptions/s/pull").refused(409).contains("push"));
}

#[test]
fn one_subscription_takes_several_topics_in_whatever_order_they_start() {
    let server = Server::start("");
    server.publish_numbers("early", 0..1, 0);
    server.put("/v1/subscriptions/s").json(json!({"topics": ["early", "late"]})).ok();
    server.put("/v1/subscriptions/new").json(json!({"topics": ["early", "late"], "start": "latest"})).ok();
    server.publish_numbers("late", 1..2, 0);
    let mut topics: Vec<_> = server.take("s", 2).iter().map(|event| event["topic"].to_string()).collect();
    topics.sort();
    assert_eq!(topics, ["\"early\"", "\"late\""]);
    assert_eq!(numbers(&server.drain("new")), [1]);
}

#[test]
fn a_lease_lasts_for_the_timeout_unless_the_pull_says() {
    let server = Server::start(&subscription("s", "t", "timeout = \"200ms\"\nmax_attempts = 1"));
    server.publish_numbers("t", 0..2, 0);
    server.take("s", 1);
    assert_eq!(server.pull("s", json!({"wait": "30s"})).len(), 1);
    server.settles("s", &[("dead", 1), ("pending", 1)]);
}

#[test]
fn an_option_in_the_wrong_place_or_form_is_refused_rather_than_ignored() {
    let server = Server::start(&subscription("s", "t", ""));
    assert!(server.post("/v1/subscriptions/s/pull?wait=20s").refused(400).contains("query"));
    assert!(server.post("/v1/topics/t/events?key=A").body("x").refused(400).contains("query"));
    assert!(server.post("/v1/subscriptions/s/pull").json(json!({"lease": "1000y"})).refused(400).contains("365d"));
    server.delete("/v1/subscriptions/s/dead-letters").json(json!({"ids": null})).refused(400);
    let batch = server.post("/v1/topics/t/batch").header("idempotency-key", "k").json(json!({"events": [{"data": 1}]}));
    assert!(batch.refused(400).contains("idempotency-key"));
    server.settles("s", &[("received", 0)]);
}
