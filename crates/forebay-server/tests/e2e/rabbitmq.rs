//! One server on RabbitMQ, beside other programs' queues and messages.

use std::collections::BTreeSet;

use lapin::BasicProperties;

use crate::harness::*;

/// A server whose topic `name` is the queue of that name.
fn on_queue(url: &str, name: &str, topic_keys: &str, subscription: &str) -> Server {
    Server::start(&format!("{}[topics.{name}]\nqueue = true\n{topic_keys}\n{subscription}", on_broker(url)))
}

fn url() -> String {
    broker_url("AMQP_LEAST_URL")
}

fn ids(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["id"].as_str().unwrap()).collect()
}

#[test]
fn crashes_cost_someone_elses_quorum_queue_no_message_and_no_id() {
    // A policy gives it a delivery limit of 2.
    let (neighbour, name) = (Neighbour::connect(), fresh_name() + "-limited");
    neighbour.declare(&name, Some("quorum"));
    (0..200).for_each(|n| neighbour.send(&name, &json!({"n": n / 2}).to_string()));
    let mut server = on_queue(&url(), &name, "", &subscription(&name, &name, ""));
    let first = server.take(&name, 200);
    assert_eq!(BTreeSet::from_iter(ids(&first)).len(), 200);
    assert_eq!((&server.status(&name)["ledger"]["exact"], server.finding("broker-unsafe", "b")), (&json!(true), None));
    for _ in 0..4 {
        server.crash_and_restart();
        assert_eq!(ids(&server.take(&name, 200)), ids(&first));
    }
    assert_eq!(server.status(&name)["ledger"]["exact"], false);
    let finding = until_some("the finding", || server.finding("broker-unsafe", "b"));
    assert!(finding["why"].as_str().unwrap().contains("delivery limit"), "{finding}");
}

#[test]
fn a_producers_timestamp_neither_drops_nor_delays_its_message() {
    let (neighbour, name) = (Neighbour::connect(), fresh_name());
    neighbour.declare(&name, None);
    let stamps = [1_500_000_000, 0, 1_500_000_000_000, 4_000_000_000, u64::MAX];
    stamps.iter().for_each(|at| neighbour.send_with(&name, "1", BasicProperties::default().with_timestamp(*at)));
    let server = on_queue(&url(), &name, "retention = \"1h\"", &subscription(&name, &name, "max_backlog_age = \"1h\""));
    let events = server.take(&name, stamps.len());
    assert!(events[0]["published_at"].as_str().unwrap().starts_with("2017-"), "{}", events[0]);
    assert!(server.status(&name)["lag_seconds"].as_f64().unwrap() < 3600.0);
    server.ack(&name, &events);
    server.settles(&name, &[("acked", 5), ("lost", 0)]);
}

#[test]
fn a_compression_is_pushed_as_content_encoding_and_a_character_set_is_not() {
    let (neighbour, name, target) = (Neighbour::connect(), fresh_name(), Target::start());
    neighbour.declare(&name, None);
    let cases = [("gzip", "gzip"), ("UTF-8", ""), ("GZIP:UTF-8", "gzip"), ("deflate, br", "deflate, br"), ("\r\n", "")];
    for (n, (property, _)) in cases.iter().enumerate() {
        let properties = BasicProperties::default().with_content_encoding((*property).into());
        neighbour.send_with(&name, &json!({"n": n}).to_string(), properties);
    }
    let _server = on_queue(&url(), &name, "", &target.subscription(&name, &name, "forward_attributes = []"));
    for push in target.receives(cases.len()) {
        assert_eq!(push.header("content-encoding"), cases[push.n() as usize].1);
    }
}

#[test]
fn what_keeps_a_subscription_from_its_queue_is_a_finding_in_the_brokers_words() {
    let neighbour = Neighbour::connect();
    let cases = [
        ("least", "stream", "is a stream"),
        ("no-read", "classic", "ACCESS_REFUSED"),
        ("no-default", "quorum", "amq.default"),
        ("least", "classic", "exclusive use"),
    ];
    let start = |(user, kind, reason): (&str, &str, &'static str)| {
        let name = fresh_name();
        neighbour.declare(&name, Some(kind));
        let rival = (reason == "exclusive use").then(|| neighbour.consume_alone(&name));
        let url = url().replace("//least:", &format!("//{user}:"));
        // Its own queue is read without being asked.
        let tables = subscription(&name, &name, &format!("group = {name:?}"));
        let server = match rival {
            Some(_) => Server::start(&(on_broker(&url) + &tables)),
            None => on_queue(&url, &name, "", &subscription(&name, &name, "")),
        };
        (server, name, reason, rival)
    };
    for (server, name, reason, _rival) in cases.map(start) {
        let finding = until_some(reason, || server.finding("cannot-attach", &name));
        assert!(finding["why"].as_str().unwrap().contains(reason), "{finding}");
    }
}

#[test]
fn a_full_dead_letter_queue_repeats_no_event_and_holds_up_no_other() {
    // A policy gives its dead-letter queue room for one.
    let (topic, target) = (fresh_name(), Target::start());
    let name = format!("{topic}-one-letter");
    target.respond(|push| if push.n() < 3 { 400 } else { 204 });
    let tables = format!("durability = \"disk\"\n{}", target.subscription(&name, &topic, "max_attempts = 1"));
    let server = Server::start(&(on_broker(&url()) + &tables));
    until("it to attach", || server.status(&name)["state"] == "active");
    server.publish_numbers(&topic, 0..6, 0);
    server.settles(&name, &[("acked", 3), ("dead", 1), ("pending", 2)]);
    server.delete(&format!("/v1/subscriptions/{name}/dead-letters")).ok();
    server.settles(&name, &[("discarded", 1), ("dead", 1), ("pending", 1)]);
    assert_eq!(target.pushes().len(), 6);
}

#[test]
fn reaching_max_unacked_is_a_finding() {
    let name = fresh_name();
    let backend = on_broker(&url()).replace("[defaults", "max_unacked = 5\n[defaults");
    let server = Server::start(&(backend + &subscription(&name, &name, "")));
    until("it to attach", || server.status(&name)["state"] == "active");
    server.publish_numbers(&name, 0..8, 0);
    server.take(&name, 5);
    let finding = until_some("the finding", || server.finding("broker-limit", "b"));
    assert!(finding["why"].as_str().unwrap().contains(&name), "{finding}");
}

#[test]
#[ignore = "it takes minutes; docs/backends/rabbitmq.md has its command"]
fn other_keys_pass_300_000_events_behind_a_stuck_one() {
    const BATCH: u64 = 5000;
    let (name, target) = (fresh_name(), Target::start());
    target.respond(|push| if push.header("forebay-key") == "k0" { 500 } else { 204 });
    let keys = "max_attempts = 1000\nretry_delay = \"1m\"";
    let server = Server::start(&(on_broker(&url()) + &target.subscription(&name, &name, keys)));
    until("it to attach", || server.status(&name)["state"] == "active");
    for round in 1..=300_000 / BATCH {
        server.publish_numbers(&name, 0..BATCH, 1);
        server.publish_numbers(&name, 0..10, 0);
        server.settles(&name, &[("acked", 10 * round)]);
    }
}
