//! A `dead_letter_topic` that is down, and a back end that refuses one kind of change.
#![cfg(feature = "redis")]

use crate::harness::*;

fn fails_every_tenth() -> Target {
    let target = Target::start();
    target.respond(|push| if push.n() % 10 == 3 { 500 } else { 204 });
    target
}

/// The subscription's topic is on the back end at `url`, or in the embedded store.
fn copies_wait_for_their_topic_and_nothing_else_does(url: Option<String>, policy: &str, count: &str) {
    let (name, dead, cable) = (fresh_name(), fresh_name(), Cable::lay(&broker_url("REDIS_URL")));
    let target = fails_every_tenth();
    let keys = format!("max_attempts = 1\ndead_letter = {policy:?}\ndead_letter_topic = {dead:?}");
    let far = format!("[backends.far]\nurl = {:?}\n[topics.{dead}]\nbackend = \"far\"\n", cable.url);
    let tables = far + &target.subscription(&name, &name, &keys) + &subscription(&dead, &dead, "order_by = \"none\"");
    let mut server = Server::start(&(url.map(|url| on_broker(&url)).unwrap_or_default() + &tables));
    until("it to attach", || server.status(&name)["state"] == "active");
    server.publish_numbers(&name, 0..20, 2);
    server.settles(&name, &[("acked", 18), ("pending", 2)]);
    let finding = until_some("the finding", || server.finding("dead-letters-waiting", &name));
    assert!(finding["why"].as_str().unwrap().contains(&dead), "{finding}");
    // With no consumer at work, which must not matter.
    server.act(&name, "pause", json!({}));
    server.kill();

    cable.set_whole(true);
    server.launch();
    server.settles(&name, &[("acked", 18), (count, 2), ("received", 20)]);
    let copies = server.take(&dead, 2);
    assert_eq!((numbers(&copies), &copies[0]["attributes"]["dead-attempts"]), (vec![3, 13], &json!("1")));
    assert_eq!(target.pushes().len(), 20);
}

fn a_dead_letter_topic_that_is_down_holds_up_no_ack(variable: &str) {
    copies_wait_for_their_topic_and_nothing_else_does(Some(broker_url(variable)), "dlq", "dead");
}

on_each_broker!(a_dead_letter_topic_that_is_down_holds_up_no_ack);

#[test]
fn a_dead_letter_topic_that_is_down_holds_up_no_ack_in_the_embedded_store() {
    copies_wait_for_their_topic_and_nothing_else_does(None, "discard", "discarded");
}

#[cfg(feature = "postgres")]
#[test]
fn a_dead_letter_topic_that_is_down_holds_up_no_ack_on_postgres() {
    copies_wait_for_their_topic_and_nothing_else_does(Some(Store::postgres().url.clone()), "discard", "discarded");
}

#[cfg(feature = "postgres")]
#[test]
fn a_database_that_refuses_dead_letters_has_no_event_pushed_again() {
    let (store, target) = (Store::postgres(), fails_every_tenth());
    let server = store.server(&target.subscription("s", "t", "max_attempts = 1\nconcurrency = 1"));
    until("it to attach", || server.status("s")["state"] == "active");
    store.sql("ALTER TABLE letters ADD CONSTRAINT no_letters CHECK (false)");
    server.publish_numbers("t", 0..10, 2);
    let finding = until_some("the finding", || server.finding("dead-letters-waiting", "s"));
    assert!(finding["why"].as_str().unwrap().contains("no_letters"), "{finding}");
    server.settles("s", &[("acked", 9), ("pending", 1)]);
    store.sql("ALTER TABLE letters DROP CONSTRAINT no_letters");
    server.settles("s", &[("acked", 9), ("dead", 1), ("received", 10)]);
    assert_eq!(target.pushes().len(), 10);
}
