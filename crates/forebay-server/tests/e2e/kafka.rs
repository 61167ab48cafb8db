//! One server on Kafka, with the manual's least rights or fewer.

use std::process::Command;

use crate::harness::*;

fn start(tables: &str) -> Server {
    let login = "\"security.protocol\" = \"sasl_plaintext\"\n\"sasl.username\" = \"least\"\n\"sasl.password\" = \"forebay-secret\"";
    let backend = on_broker(&broker_url("KAFKA_SASL_URL")).replace("[defaults", &format!("{login}\n[defaults"));
    Server::start(&format!("[server]\nrate_window = \"2s\"\n{backend}{tables}"))
}

/// `action` is `deny`, or `forget` to undo that.
fn acl(action: &str, resource: &str, name: &str, operation: &str) {
    run(Command::new(broker_url("BROKER_CONTROL")).args([action, "least", resource, name, operation]), b"").ok();
}

#[track_caller]
fn explains(server: &Server, code: &str, subject: &str, words: &str) {
    let says = |finding: &Option<Value>| finding.as_ref().is_some_and(|it| it["why"].as_str().unwrap().contains(words));
    until_seen(code, || server.finding(code, subject), says);
}

fn dead_letters_that_are_denied_repeat_nothing(operation: &str) {
    let (name, target) = (fresh_name(), Target::start());
    let letters = format!("forebay.dead.{name}.*");
    acl("deny", "topic", &letters, operation);
    target.respond(|push| if push.n() % 10 == 3 { 500 } else { 204 });
    let mut server = start(&target.subscription(&name, &name, "max_attempts = 1"));
    server.publish_numbers(&name, 0..20, 2);
    explains(&server, "dead-letters-waiting", &name, "authorization failed");
    server.settles(&name, &[("acked", 18), ("pending", 2)]);
    server.crash_and_restart();
    server.settles(&name, &[("acked", 18), ("pending", 2)]);

    acl("forget", "topic", &letters, operation);
    server.settles(&name, &[("acked", 18), ("dead", 2), ("received", 20)]);
    let dead = server.get(&format!("/v1/subscriptions/{name}/dead-letters")).ok();
    assert_eq!((&dead["events"][0]["attempts"], &dead["events"][0]["status"]), (&json!(1), &json!(500)));
    assert_eq!(target.pushes().len(), 20);
    until("the finding to clear", || server.finding("dead-letters-waiting", &name).is_none());
}

#[test]
fn a_dead_letter_topic_that_may_not_be_made_repeats_nothing() {
    dead_letters_that_are_denied_repeat_nothing("Create");
}

#[test]
fn a_dead_letter_topic_that_may_not_be_written_repeats_nothing() {
    dead_letters_that_are_denied_repeat_nothing("Write");
}

fn a_missing_right_is_named_until_it_is_given(resource: &str, operation: &str, words: &str) {
    let name = fresh_name();
    acl("deny", resource, &name, operation);
    let server = start(&subscription(&name, &name, ""));
    explains(&server, "cannot-attach", &name, words);
    acl("forget", resource, &name, operation);
    until("a publish", || server.post(&format!("/v1/topics/{name}/events")).json(json!(1)).send().status == 201);
    server.take(&name, 1);
    until("the finding to clear", || server.finding("cannot-attach", &name).is_none());
}

#[test]
fn a_group_that_may_not_be_described_is_named() {
    a_missing_right_is_named_until_it_is_given("group", "Describe", "Group authorization failed");
}

#[test]
fn a_group_that_may_not_be_committed_to_is_named() {
    a_missing_right_is_named_until_it_is_given("group", "Read", "Group authorization failed");
}

#[test]
fn a_topic_that_may_not_be_read_is_named() {
    a_missing_right_is_named_until_it_is_given("topic", "Read", "Topic authorization failed");
}

#[test]
fn a_retention_that_may_not_be_read_is_unknown_everywhere() {
    let name = fresh_name();
    acl("deny", "topic", &name, "DescribeConfigs");
    let server = start(&subscription(&name, &name, ""));
    server.publish_numbers(&name, 0..3, 0);
    let status = server.settles(&name, &[("lag", 3)]);
    assert_eq!((&status["seconds_until_loss"], &status["loss_unknown"]), (&Value::Null, &json!(true)));
    let table = server.cli(&["subscriptions", "status"]).ok();
    assert!(table.contains("unknown") && !table.contains("never"), "{table}");
    assert!(server.get("/metrics").send().text().contains(&format!("until_loss{{subscription=\"{name}\"}} NaN\n")));
    explains(&server, "forecast-unknown", &name, "retention is unknown");
}

#[test]
fn the_age_of_a_backlog_and_its_forecast_outlive_a_restart() {
    let name = fresh_name();
    let mut server = start(&subscription(&name, &name, ""));
    server.publish_numbers(&name, 0..12, 0);
    server.settles(&name, &[("lag", 12)]);
    server.act(&name, "pause", json!({}));
    until("it to age", || server.status(&name)["lag_seconds"].as_f64() > Some(3.0));
    let before = server.status(&name)["lag_seconds"].as_f64().unwrap();
    server.crash_and_restart();
    let status = server.settles(&name, &[("lag", 12)]);
    let (age, left) = (status["lag_seconds"].as_f64().unwrap(), status["seconds_until_loss"].as_f64().unwrap());
    assert!(age > before - 1.0 && (age + left - 7.0 * 86_400.0).abs() < 1.0, "{status}");
}
