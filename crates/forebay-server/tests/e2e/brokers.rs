//! One server on a broker: its bounds, its settings, and a broker that is down or lacks the topic.

use crate::harness::*;

fn start(variable: &str, tables: &str) -> Server {
    Server::start(&(on_broker(&broker_url(variable)) + tables))
}

fn subscribe(server: &Server, name: &str, settings: Value) {
    server.put(&format!("/v1/subscriptions/{name}")).json(settings).ok();
    until("it to attach", || server.status(name)["state"] == "active");
}

fn bounds_deadlines_and_filters_hold(variable: &str) {
    let (server, topic) = (start(variable, ""), fresh_name());
    let mut cases = vec![
        (json!({"max_backlog": 3, "overflow": "drop-oldest"}), "lost", vec![7, 8, 9]),
        (json!({"max_backlog": 3, "overflow": "drop-newest"}), "lost", vec![0, 1, 2]),
        (json!({"max_backlog_age": "1s"}), "lost", vec![]),
        (json!({"filter": "data.n >= 8"}), "filtered", vec![8, 9]),
    ];
    if variable != "REDIS_URL" {
        cases.push((json!({"max_backlog_bytes": "15B", "overflow": "drop-oldest"}), "lost", vec![8, 9]));
    }
    let name = |index| format!("{topic}-{index}");
    for (index, (mut settings, ..)) in cases.iter().cloned().enumerate() {
        (settings["topics"], settings["order_by"]) = (json!([topic]), json!("none"));
        subscribe(&server, &name(index), settings);
    }
    server.publish_numbers(&topic, 0..10, 1);
    for (index, (settings, count, kept)) in cases.into_iter().enumerate() {
        server.settles(&name(index), &[(count, 10 - kept.len() as u64), ("received", 10)]);
        assert_eq!(numbers(&server.drain(&name(index))), kept, "{settings}");
    }
}

fn a_missing_topic_is_a_finding_until_someone_makes_it(variable: &str) {
    let (name, target) = (fresh_name(), Target::start());
    let tables = on_broker(&broker_url(variable)) + &target.subscription(&name, &name, "");
    let server =
        Server::start(&format!("[server]\ncreate_topics = \"never\"\nrate_window = \"1s\"\n{tables}[topics.{name}]"));
    let is_missing = || server.finding("topic-missing", &name).is_some();
    until("the finding", is_missing);
    server.post(&format!("/v1/topics/{name}/events")).json(json!(1)).refused(404);

    let maker = start(variable, "");
    maker.put(&format!("/v1/topics/{name}")).json(json!({})).ok();
    until("it to attach", || server.status(&name)["state"] == "active");
    maker.publish(&name, json!(1));
    server.settles(&name, &[("acked", 1)]);
    until("the finding to clear", || !is_missing());

    maker.delete(&format!("/v1/topics/{name}")).ok();
    until("the finding to return", is_missing);
}

fn a_broker_that_is_down_is_a_finding_and_holds_up_nothing_else(variable: &str) {
    let (cable, name) = (Cable::lay(&broker_url(variable)), fresh_name());
    let tables = subscription(&name, &name, "") + &subscription("s", "t", "") + "[topics.t]\nbackend = \"embedded\"";
    let server = Server::start(&(on_broker(&cable.url) + &tables));
    assert_eq!(until_some("the finding", || server.finding("backend-down", "b"))["severity"], "critical");
    assert!(server.get("/readyz").ok()["checks"].to_string().contains(r#""b":"unavailable""#));
    server.post(&format!("/v1/topics/{name}/events")).json(json!(1)).refused(503);
    // It could not be stored where the next owner would find it.
    server.post(&format!("/v1/subscriptions/{name}/pause")).refused(503);
    server.publish("t", json!(1));
    assert_eq!(server.drain("s").len(), 1);

    cable.set_whole(true);
    until("it to attach", || server.status(&name)["state"] == "active");
    until("the finding to clear", || server.finding("backend-down", "b").is_none());
}

fn a_change_that_the_broker_cannot_make_is_refused(variable: &str) {
    let (server, name) = (start(variable, ""), fresh_name());
    let put = |settings| server.put(&format!("/v1/topics/{name}")).json(settings);
    put(json!({})).ok();
    server.publish(&name, json!(1));
    assert!(put(json!({"broker_name": "other"})).refused(422).contains("broker_name"));
    assert!(put(json!({"partitions": 2})).refused(422).contains("partitions"));
    server.publish(&name, json!(2));
}

fn two_subscriptions_cannot_share_a_group(variable: &str) {
    let (server, name) = (start(variable, ""), fresh_name());
    let settings = json!({"topics": [name], "group": name});
    subscribe(&server, &name, settings.clone());
    let detail = server.put(&format!("/v1/subscriptions/{name}-twin")).json(settings).refused(422);
    assert!(detail.contains(&format!("{name} has it")), "{detail}");
    let without_group = server.put(&format!("/v1/subscriptions/{name}")).json(json!({"topics": [name]}));
    assert!(without_group.refused(422).contains("group"));
}

fn a_renamed_subscription_keeps_its_group_when_the_orphan_is_deleted(variable: &str) {
    let name = fresh_name();
    let config = |label| {
        on_broker(&broker_url(variable))
            + &subscription(&format!("{name}-{label}"), &name, &format!("group = {name:?}"))
    };
    let (server, old, new) = (Server::start(&config("old")), format!("{name}-old"), format!("{name}-new"));
    until("it to attach", || server.status(&old)["state"] == "active");
    server.publish_numbers(&name, 0..3, 1);
    server.ack(&old, &server.take(&old, 1));
    assert!(server.reload(&config("new")));
    server.put(&format!("/v1/topics/{name}-other")).json(json!({})).ok();
    until("it to attach", || server.status(&new)["state"] == "active");
    server.delete(&format!("/v1/subscriptions/{old}")).ok();
    server.publish_numbers(&name, 3..4, 1);
    server.settles(&new, &[("lag", 3), ("lost", 0)]);
    assert_eq!(numbers(&server.drain(&new)), [1, 2, 3]);
}

fn a_topic_that_is_made_again_keeps_its_first_events_for_its_subscriptions(variable: &str) {
    let (server, name) = (start(variable, ""), fresh_name());
    subscribe(&server, &name, json!({"topics": [name], "start": "latest", "order_by": "none"}));
    server.delete(&format!("/v1/topics/{name}")).ok();
    let publish = || server.post(&format!("/v1/topics/{name}/events")).json(json!({"n": 1})).send();
    until("a publish", || publish().status == 201);
    assert_eq!(numbers(&server.take(&name, 1)), [1]);
}

on_each_broker!(
    bounds_deadlines_and_filters_hold,
    a_missing_topic_is_a_finding_until_someone_makes_it,
    a_broker_that_is_down_is_a_finding_and_holds_up_nothing_else,
    a_change_that_the_broker_cannot_make_is_refused,
    two_subscriptions_cannot_share_a_group,
    a_renamed_subscription_keeps_its_group_when_the_orphan_is_deleted,
    a_topic_that_is_made_again_keeps_its_first_events_for_its_subscriptions
);

#[cfg(feature = "rabbitmq")]
#[test]
fn an_event_that_its_dead_letter_topic_refuses_is_kept_and_the_others_go_on() {
    let dead = fresh_name();
    let keys = format!("max_attempts = 1\ndead_letter = \"discard\"\ndead_letter_topic = {dead:?}");
    let tables = subscription("s", "t", &keys) + &subscription(&dead, &dead, "") + "[topics.t]\nbackend = \"embedded\"";
    let server = start("AMQP_URL", &tables);
    let beyond_amqp = json!({"data": 0, "attributes": {"x".repeat(256): ""}});
    server.publish_batch("t", [beyond_amqp, json!({"data": {"n": 1}})]);
    server.nack("s", &server.take("s", 2), "no");
    server.settles("s", &[("dead", 1), ("discarded", 1)]);
    assert_eq!(numbers(&server.take(&dead, 1)), [1]);
}

#[cfg(feature = "rabbitmq")]
#[test]
fn on_rabbitmq_retention_is_forebays_own_deadline() {
    let name = fresh_name();
    let server = start("AMQP_URL", &format!("[topics.{name}]\nretention = \"1s\""));
    subscribe(&server, &name, json!({"topics": [name]}));
    server.publish_numbers(&name, 0..5, 0);
    assert_eq!(server.settles(&name, &[("lost", 5)])["losses"][0]["reason"], "retention");
}

#[cfg(feature = "rabbitmq")]
#[test]
fn on_rabbitmq_what_a_queue_cannot_honour_is_refused_by_name() {
    let (server, name) = (start("AMQP_URL", ""), fresh_name());
    let topic = |settings| server.put(&format!("/v1/topics/{name}")).json(settings);
    assert!(topic(json!({"durability": "disk", "replication_factor": 3})).refused(422).contains("replication_factor"));
    topic(json!({"queue": true})).ok();
    subscribe(&server, &name, json!({"topics": [name]}));
    for (key, value) in [("start", json!("latest")), ("group", json!("g")), ("topics", json!([name]))] {
        let mut settings = json!({"topics": [name]});
        settings[key] = value;
        assert!(server.put("/v1/subscriptions/second").json(settings).refused(422).contains(key), "{key}");
    }
}
