//! Retries, the breaker and dead letters.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::harness::*;

const DEAD_LETTERS: &str = "/v1/subscriptions/s/dead-letters";
const QUICK: &str = "retry_delay = \"5ms\"\nbackoff = \"constant\"\n";

fn pushing(keys: &str) -> (Server, Target) {
    let target = Target::start();
    (Server::start(&target.subscription("s", "t", keys)), target)
}

fn attempts(target: &Target) -> Vec<u32> {
    target.pushes().iter().map(Push::attempt).collect()
}

/// Answers this way the first `times`, and with 204 after.
fn at_first(times: u32, response: impl Fn() -> Response) -> impl Fn(&Push) -> Response {
    let seen = AtomicU32::new(0);
    move |_| if seen.fetch_add(1, Ordering::Relaxed) < times { response() } else { 204.into() }
}

#[test]
fn retries_back_off_and_end_in_a_dead_letter() {
    let (server, target) = pushing("max_attempts = 3\nbackoff = \"constant\"\nretry_delay = \"150ms\"");
    target.respond(|_| 500);
    let id = server.publish("t", json!({"n": 1}));
    server.settles("s", &[("dead", 1)]);
    assert_eq!(attempts(&target), [1, 2, 3]);
    assert!(target.pushes().windows(2).all(|pair| pair[1].began - pair[0].began >= Duration::from_millis(150)));
    let letter = server.get(&format!("{DEAD_LETTERS}/{id}")).ok();
    assert_eq!(server.get(DEAD_LETTERS).ok(), json!({"events": [letter], "next": null}));
    assert_eq!((&letter["data"], &letter["attempts"]), (&json!({"n": 1}), &json!(3)));
    assert!(letter["error"].as_str().unwrap().contains("500") && letter["failed_at"].is_string(), "{letter}");
}

#[test]
fn a_redirect_is_a_failure_and_is_not_followed() {
    let ((server, target), other) = (pushing("max_attempts = 1"), Target::start());
    let location = other.url.clone();
    target.respond(move |_| Response(307, vec![("location", location.clone())]));
    server.publish("t", json!(1));
    server.settles("s", &[("dead", 1)]);
    assert!(other.pushes().is_empty());
}

#[test]
fn a_time_out_spends_an_attempt() {
    let (server, target) = pushing("max_attempts = 1\ntimeout = \"100ms\"");
    target.respond(|_| {
        std::thread::sleep(PATIENCE);
        204
    });
    server.publish("t", json!(1));
    server.settles("s", &[("dead", 1)]);
}

#[test]
fn an_outage_opens_the_breaker_and_makes_no_dead_letters() {
    let target = Target::down();
    let keys = format!("{QUICK}max_attempts = 2\nbreaker_threshold = 3\nbreaker_reset = \"200ms\"");
    let server = Server::start(&target.subscription("s", "t", &keys));
    server.publish_numbers("t", 0..20, 0);
    until("the breaker to open", || server.status("s")["circuit_state"] == "open");
    assert_eq!(server.get("/readyz").send().status, 200);
    target.respond(at_first(3, || 503.into()));
    target.come_up();
    assert_eq!(server.settles("s", &[("acked", 20), ("dead", 0)])["circuit_state"], "closed");
    let probes = target.pushes();
    assert!(probes[..4].windows(2).all(|pair| pair[1].began - pair[0].began >= Duration::from_millis(200)));
}

#[test]
fn unavailability_spends_attempts_only_with_the_breaker_off() {
    for status in [429, 502, 503] {
        let (server, target) = pushing(&format!("{QUICK}max_attempts = 2"));
        target.respond(at_first(4, move || status.into()));
        server.publish("t", json!(1));
        server.settles("s", &[("acked", 1)]);
        assert_eq!(attempts(&target), [1; 5], "{status}");

        assert!(server.reload(&target.subscription(
            "s",
            "t",
            &format!("{QUICK}max_attempts = 2\nbreaker_threshold = 0")
        )));
        target.respond(move |_| status);
        server.publish("t", json!(2));
        server.settles("s", &[("dead", 1)]);
    }
}

#[test]
fn poison_that_looks_like_an_outage_still_ends_as_a_dead_letter() {
    let (server, target) = pushing(&format!("{QUICK}max_attempts = 2\nbreaker_reset = \"50ms\""));
    target.respond(|push| if push.n() == 0 { 503 } else { 204 });
    server.publish_numbers("t", 0..1, 0);
    until("the dead letter", || {
        server.publish_numbers("t", 1..2, 0);
        server.status("s")["ledger"]["dead"] == 1
    });
}

#[test]
fn retry_after_holds_the_subscription_for_free_and_within_the_cap() {
    let (server, target) =
        pushing(&format!("{QUICK}max_attempts = 1\nbreaker_threshold = 1\nmax_retry_delay = \"400ms\""));
    target.respond(at_first(1, || Response(429, vec![("retry-after", "3600".into())])));
    server.publish("t", json!(1));
    server.settles("s", &[("acked", 1)]);
    let pushes = target.pushes();
    assert_eq!(attempts(&target), [1, 1]);
    assert!(pushes[1].began - pushes[0].began >= Duration::from_millis(400));
}

#[test]
fn attempts_and_due_times_survive_a_crash() {
    let mut server = Server::start(&subscription("s", "t", "retry_delay = \"10m\"\nbackoff = \"constant\""));
    let ids = server.publish_numbers("t", 0..2, 0);
    let events = server.take("s", 2);
    server.nack("s", &events[..1], "later");
    server.act("s", "nack", json!({"receipts": receipts(&events[1..]), "delay": "0s"}));
    let standing =
        |server: &Server| server.get(&format!("/v1/topics/t/events/{}", ids[0])).ok()["subscriptions"][0].clone();
    let before = standing(&server);
    server.crash_and_restart();
    let again = server.take("s", 1);
    assert_eq!((numbers(&again), &again[0]["attempt"]), (vec![1], &json!(2)));
    assert!(before["due_at"].is_string() && before["attempts"] == 1, "{before}");
    assert_eq!(standing(&server), before);
}

#[test]
fn the_last_attempt_leads_where_dead_letter_says() {
    let config = [
        subscription("discard", "t", "max_attempts = 1\ndead_letter = \"discard\""),
        subscription("requeue", "t", &format!("{QUICK}max_attempts = 1\ndead_letter = \"requeue\"")),
        subscription("copy", "t", "max_attempts = 1\ndead_letter_topic = \"graveyard\""),
        subscription("mourner", "graveyard", ""),
    ];
    let server = Server::start(&config.concat());
    server.publish_numbers("t", 7..8, 0);
    for name in ["discard", "requeue", "copy"] {
        server.nack(name, &server.take(name, 1), "no");
    }
    server.settles("discard", &[("discarded", 1), ("dead", 0)]);
    assert_eq!(server.take("requeue", 1)[0]["attempt"], 1);
    server.settles("copy", &[("dead", 1)]);
    assert_eq!(numbers(&server.take("mourner", 1)), [7]);
}

#[test]
fn dead_letters_are_paged_redriven_and_purged_for_one_subscription() {
    let mut server = Server::start(&(subscription("s", "t", "max_attempts = 1") + &subscription("other", "t", "")));
    let ids = server.publish_numbers("t", 0..5, 0);
    server.drain("other");
    server.nack("s", &server.take("s", 5), "no");
    server.crash_and_restart();
    let first = server.get(&format!("{DEAD_LETTERS}?limit=3")).ok();
    let rest = server.get(&format!("{DEAD_LETTERS}?after={}", first["next"].as_str().unwrap())).ok();
    assert_eq!([&first, &rest].map(|page| numbers(page["events"].as_array().unwrap())).concat(), [0, 1, 2, 3, 4]);

    assert_eq!(server.act("s", "dead-letters/redrive", json!({"ids": []})), json!({"redriven": 0}));
    assert_eq!(server.act("s", "dead-letters/redrive", json!({"ids": [ids[1]]})), json!({"redriven": 1}));
    assert_eq!(server.delete(DEAD_LETTERS).json(json!({"ids": [ids[2]]})).ok(), json!({"purged": 1}));
    server.settles("s", &[("dead", 3), ("lag", 1), ("discarded", 1), ("received", 5)]);
    server.get(&format!("{DEAD_LETTERS}/{}", ids[2])).refused(404);
    let again = server.take("s", 1);
    assert_eq!((&again[0]["id"], &again[0]["attempt"]), (&json!(ids[1]), &json!(1)));

    assert_eq!(server.act("s", "dead-letters/redrive", json!({})), json!({"redriven": 3}));
    server.nack("s", &server.take("s", 3), "no");
    assert_eq!(server.delete(DEAD_LETTERS).ok(), json!({"purged": 3}));
    server.settles("other", &[("received", 5), ("acked", 5)]);
}

#[test]
fn a_failing_event_holds_only_its_key_until_it_is_parked() {
    let (server, target) = pushing("retry_delay = \"10m\"\nbackoff = \"constant\"");
    target.respond(|push| if push.n() == 0 { 500 } else { 204 });
    let ids = server.publish_numbers("t", 0..10, 2);
    server.settles("s", &[("acked", 5), ("pending", 1), ("lag", 4)]);
    until("the failure", || server.status("s")["last_error"].is_string());
    server.post("/v1/subscriptions/s/park").json(json!({"id": "nothing"})).refused(404);
    assert_eq!(server.act("s", "park", json!({"id": ids[0]}))["ledger"]["dead"], 1);
    server.settles("s", &[("acked", 9), ("dead", 1)]);
}
