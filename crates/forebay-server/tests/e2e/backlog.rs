//! Deadlines, bounds, filters and seeks, and the account of what they take.

use crate::harness::*;

fn losses(status: &Value) -> Vec<(&str, u64)> {
    let losses = status["losses"].as_array().unwrap().iter();
    losses.map(|loss| (loss["reason"].as_str().unwrap(), loss["count"].as_u64().unwrap())).collect()
}

fn topic_holds(server: &Server, topic: &str, events: u64) {
    until_seen(
        "the topic's size",
        || server.get(&format!("/v1/topics/{topic}")).ok(),
        |status| status["events"] == events,
    );
}

#[test]
fn retention_takes_unread_events_and_counts_them_but_leaves_dead_letters() {
    let mut server = Server::start(&subscription("s", "t", "max_attempts = 1"));
    let ids = server.publish_numbers("t", 0..5, 0);
    server.nack("s", &server.take("s", 1), "no");
    server.kill();
    server.write("forebay.toml", subscription("s", "t", "max_attempts = 1") + "[topics.t]\nretention = \"1s\"");
    server.launch();
    let status = server.settles("s", &[("lost", 4), ("dead", 1)]);
    assert_eq!(losses(&status), [("retention", 4)]);
    assert_eq!(
        [&status["losses"][0]["first_id"], &status["losses"][0]["last_id"]],
        [&ids[1], &ids[4]].map(String::as_str)
    );
    topic_holds(&server, "t", 0);
    until("the finding", || server.finding("events-lost", "s").is_some());
    assert_eq!(server.get("/v1/subscriptions/s/dead-letters").ok()["events"][0]["data"], json!({"n": 0}));
}

#[test]
fn a_subscriptions_own_deadline_costs_the_others_nothing() {
    let server = Server::start(&(subscription("hasty", "t", "max_backlog_age = \"1s\"") + &subscription("s", "t", "")));
    server.publish_numbers("t", 0..5, 0);
    assert_eq!(losses(&server.settles("hasty", &[("lost", 5)])), [("retention", 5)]);
    assert_eq!(server.drain("s").len(), 5);
}

#[test]
fn a_dropping_bound_keeps_the_end_that_it_says() {
    let config = [
        subscription("newest", "t", "max_backlog = 3\noverflow = \"drop-oldest\""),
        subscription("oldest", "t", "max_backlog = 3\noverflow = \"drop-newest\""),
        subscription("bytes", "t", "max_backlog_bytes = \"15B\"\noverflow = \"drop-oldest\""),
        subscription("all", "t", ""),
    ];
    let server = Server::start(&config.concat());
    server.publish_numbers("t", 0..10, 0);
    for (name, kept) in [("newest", vec![7, 8, 9]), ("oldest", vec![0, 1, 2]), ("bytes", vec![8, 9])] {
        let lost = 10 - kept.len() as u64;
        assert_eq!(losses(&server.settles(name, &[("lost", lost)])), [("overflow", lost)]);
        assert_eq!(numbers(&server.drain(name)), kept, "{name}");
    }
    assert_eq!(server.drain("all").len(), 10);
}

#[test]
fn a_blocking_bound_refuses_publishers_by_name_until_there_is_room() {
    let config =
        |timeout| format!("[server]\npublish_timeout = {timeout:?}\n{}", subscription("slow", "t", "max_backlog = 3"));
    let server = Server::start(&config("100ms"));
    server.post("/v1/topics/t/batch").json(json!({"events": vec![json!({"data": 1}); 4]})).refused(413);
    server.publish_numbers("t", 0..3, 0);
    let reply = server.post("/v1/topics/t/events").send();
    assert!(
        reply.status == 429 && reply.text().contains("slow") && !reply.header("retry-after").is_empty(),
        "{reply:?}"
    );

    assert!(server.reload(&config("1m")));
    std::thread::scope(|scope| {
        scope.spawn(|| server.publish_numbers("t", 3..4, 0));
        server.ack("slow", &server.take("slow", 1));
    });
    server.settles("slow", &[("received", 4), ("lost", 0)]);
}

#[test]
fn size_caps_trim_only_what_every_subscription_has_finished() {
    let config = subscription("quick", "t", "") + &subscription("slow", "t", "") + "[defaults.topic]\nmax_events = 5";
    let server = Server::start(&config);
    server.publish_numbers("unread", 0..20, 0);
    server.publish_numbers("t", 0..20, 0);
    server.drain("quick");
    server.ack("slow", &server.take("slow", 8));
    topic_holds(&server, "t", 12);
    assert_eq!(numbers(&server.drain("slow")), Vec::from_iter(8..20));
    topic_holds(&server, "t", 5);
    topic_holds(&server, "unread", 20);
}

#[test]
fn history_caps_a_topic_that_has_no_cap_of_its_own() {
    let server = Server::start(&(subscription("a", "t", "history = 2") + &subscription("b", "t", "history = 4")));
    server.publish_numbers("t", 0..10, 0);
    server.drain("a");
    server.drain("b");
    topic_holds(&server, "t", 4);
}

#[test]
fn a_filter_runs_ahead_of_the_consumer_and_its_errors_count_as_filtered() {
    let filter = "filter = 'data.n >= 2 && key == \"k0\" && topic == \"t\"'";
    let server = Server::start(&subscription("s", "t", filter));
    server.publish_numbers("t", 0..6, 2);
    server.publish_batch("t", [json!({"text": "not JSON", "key": "k0"})]);
    server.settles("s", &[("filtered", 5), ("lag", 2)]);
    assert_eq!(numbers(&server.drain("s")), [2, 4]);
    let broken = json!({"topics": ["t"], "filter": "data.n >"});
    assert!(server.put("/v1/subscriptions/broken").json(broken).refused(422).contains("filter"));
}

#[test]
fn a_seek_skips_or_replays_and_survives_a_crash() {
    let mut server = Server::start(&subscription("s", "t", ""));
    let ids = [server.publish_numbers("t", 0..3, 0), server.publish_numbers("t", 3..6, 0)].concat();
    let held = server.take("s", 1);
    assert_eq!(server.act("s", "seek", json!({"to": "latest"}))["ledger"]["skipped"], 6);
    assert_eq!(server.ack("s", &held)["stale"], 1);

    server.act("s", "seek", json!({"id": ids[4]}));
    server.crash_and_restart();
    assert_eq!(numbers(&server.drain("s")), [4, 5]);
    let time = server.get(&format!("/v1/topics/t/events/{}", ids[3])).ok()["published_at"].clone();
    server.act("s", "seek", json!({"to": time}));
    assert_eq!(numbers(&server.drain("s")), [3, 4, 5]);
    server.act("s", "seek", json!({"to": "earliest"}));
    server.settles("s", &[("lag", 6), ("received", 17)]);
    server.post("/v1/subscriptions/s/seek").json(json!({"id": "nothing"})).refused(404);
}

#[test]
fn a_consumer_that_returns_may_skip_what_piled_up() {
    let config =
        subscription("s", "t", "absent_after = \"1s\"\nresume = \"latest\"") + "[server]\nrate_window = \"1s\"";
    let server = Server::start(&config);
    server.publish_numbers("t", 0..5, 0);
    until("the absence", || server.finding("consumer-absent", "s").is_some());
    assert!(server.pull("s", json!({})).is_empty());
    server.settles("s", &[("skipped", 5), ("lag", 0)]);
}

#[test]
fn an_expired_subscription_lets_its_backlog_go_until_resumed() {
    let server = Server::start(&subscription("s", "t", ""));
    server.publish_numbers("t", 0..3, 0);
    assert!(server.reload(&subscription("s", "t", "absent_after = \"500ms\"\nexpire_after = \"1s\"\nmax_backlog = 3")));
    let status = server.settles("s", &[("lost", 3)]);
    assert_eq!((&status["state"], losses(&status)), (&json!("expired"), vec![("expired", 3)]));
    server.post("/v1/subscriptions/s/pull").refused(410);
    server.publish_numbers("t", 3..10, 0);

    assert!(server.reload(&subscription("s", "t", "")));
    assert_eq!(server.act("s", "resume", json!({}))["state"], "active");
    server.publish_numbers("t", 10..11, 0);
    assert_eq!(numbers(&server.drain("s")), [10]);
}

#[test]
fn partitions_grow_while_live_without_reordering_a_key_and_never_shrink() {
    let server = Server::start(&subscription("s", "t", "order_by = \"partition\""));
    server.publish_numbers("t", 0..40, 8);
    assert_eq!(server.put("/v1/topics/t").json(json!({"partitions": 13})).ok()["partitions"], 13);
    server.publish_numbers("t", 40..80, 8);
    let seen = numbers(&server.drain("s"));
    assert_eq!(seen.len(), 80);
    assert!((0..8).all(|key| seen.iter().filter(|n| *n % 8 == key).is_sorted()), "{seen:?}");
    assert!(server.put("/v1/topics/t").json(json!({"partitions": 2})).refused(422).contains("partitions"));
}

#[test]
fn the_embedded_store_gives_memory_durability_but_not_replication() {
    let mut server = Server::start(&(subscription("s", "t", "") + "[topics.t]\ndurability = \"memory\""));
    assert!(server.put("/v1/topics/u").json(json!({"durability": "replicated"})).refused(422).contains("Kafka"));
    server.publish_numbers("t", 0..5, 0);
    server.crash_and_restart();
    let delivered = server.drain("s").len() as u64;
    server.settles("s", &[("acked", delivered), ("lost", 5 - delivered)]);
}

#[test]
fn a_file_that_started_with_too_few_partitions_can_still_be_reloaded() {
    let mut server = Server::start("[topics.t]\npartitions = 8");
    server.stop();
    server.write("forebay.toml", "[topics.t]\npartitions = 2");
    server.launch();
    assert!(server.reload(&(subscription("s", "t", "") + "[topics.t]\npartitions = 2")));
    assert_eq!(server.get("/v1/topics/t").ok()["partitions"], 8);
}

#[test]
fn a_redriven_letter_has_its_retention_afresh() {
    let server = Server::start(&(subscription("s", "t", "max_attempts = 1") + "[topics.t]\nretention = \"3s\""));
    server.publish_numbers("t", 0..2, 0);
    server.nack("s", &server.take("s", 1), "no");
    server.settles("s", &[("lost", 1), ("dead", 1)]);
    server.act("s", "dead-letters/redrive", json!({}));
    assert_eq!(numbers(&server.take("s", 1)), [0]);
}
