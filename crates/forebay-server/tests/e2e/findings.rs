//! Findings and forecasts on a real server. Their finer points are tested on a simulated clock, in core and the lab.

use crate::harness::*;

const SHORT_WINDOW: &str = "[server]\nrate_window = \"1s\"\n";

fn raised(server: &Server, code: &str, subject: &str) -> Value {
    until_some(code, || server.finding(code, subject))
}

fn clears(server: &Server, code: &str, subject: &str) {
    until(&format!("{code} to clear"), || server.finding(code, subject).is_none());
}

fn says(finding: &Value, field: &str, words: &str) -> bool {
    finding[field].as_str().unwrap().contains(words)
}

#[test]
fn a_stopped_consumer_is_warned_of_loss_and_then_told_of_it() {
    let server =
        Server::start(&format!("{SHORT_WINDOW}[topics.t]\nretention = \"6s\"\n{}", subscription("s", "t", "")));
    server.publish_numbers("t", 0..10, 0);
    let status = until_seen("a forecast", || server.status("s"), |status| status["seconds_until_loss"].is_number());
    let deadline = status["lag_seconds"].as_f64().unwrap() + status["seconds_until_loss"].as_f64().unwrap();
    assert!((deadline - 6.0).abs() < 0.1, "{status}");
    assert!(says(&raised(&server, "loss-imminent", "s"), "what", "retention (6 s)"));
    assert!(says(&raised(&server, "events-lost", "s"), "what", "Lost 10 events"));
    assert_eq!(server.cli(&["doctor"]).code, 1);
    clears(&server, "loss-imminent", "s");
}

#[test]
fn a_poison_event_is_named_and_parking_it_frees_the_others() {
    let target = Target::start();
    target.respond(|push| if push.n() == 0 { 500 } else { 204 });
    let keys = "max_attempts = 1000\nretry_delay = \"20ms\"\nbackoff = \"constant\"\nbreaker_threshold = 0";
    let server = Server::start(&format!("{SHORT_WINDOW}{}", target.subscription("s", "t", keys)));
    let ids = server.publish_numbers("t", 0..5, 1);
    let finding = raised(&server, "poison-event", "s");
    assert!(says(&finding, "what", "holds up 4 others") && says(&finding, "fix", &ids[0]), "{finding}");
    server.act("s", "park", json!({"id": ids[0]}));
    server.settles("s", &[("acked", 4), ("dead", 1)]);
    clears(&server, "poison-event", "s");
    raised(&server, "dead-letters", "s");
}

#[test]
fn an_outage_opens_the_breaker_and_makes_the_consumer_absent_until_it_is_back() {
    let target = Target::down();
    let keys = "breaker_threshold = 2\nbreaker_reset = \"200ms\"\nretry_delay = \"10ms\"\nabsent_after = \"300ms\"";
    let server = Server::start(&format!("{SHORT_WINDOW}{}", target.subscription("s", "t", keys)));
    server.publish_numbers("t", 0..5, 0);
    raised(&server, "breaker-open", "s");
    assert!(says(&raised(&server, "consumer-absent", "s"), "what", "5 events"));
    target.come_up();
    until_seen("all to clear", || server.get("/v1/findings").ok(), |all| all["findings"] == json!([]));
}

#[test]
fn a_stall_is_one_event_across_a_restart_and_another_when_it_clears() {
    let subscriptions =
        [subscription("s", "t", "stall_after = \"300ms\""), subscription("alerts", "forebay.findings", "")];
    let mut server = Server::start(&format!("{SHORT_WINDOW}{}", subscriptions.concat()));
    server.publish("t", json!(1));
    let mut stalls = Vec::new();
    let mut read_stalls = |server: &Server| {
        let alerts = server.drain("alerts").into_iter().map(|event| event["data"].clone());
        stalls.extend(alerts.filter(|alert| alert["code"] == "stalled").map(|alert| alert["active"] == true));
        stalls.clone()
    };
    until_seen("the alert", || read_stalls(&server), |stalls| *stalls == [true]);
    server.restart();
    raised(&server, "stalled", "s");
    server.drain("s");
    assert_eq!(until_seen("the all-clear", || read_stalls(&server), |stalls| stalls.contains(&false)), [true, false]);
}

#[test]
fn a_misspelt_topic_is_named_with_its_twin() {
    let server = Server::start(&format!("{SHORT_WINDOW}{}", subscription("s", "ordres", "stall_after = \"100ms\"")));
    server.publish("orders", json!(1));
    until("the twin", || {
        server.finding("never-published", "ordres").is_some_and(|found| says(&found, "why", "orders"))
    });
    server.publish("ordres", json!(1));
    clears(&server, "never-published", "ordres");
}

#[test]
fn a_failing_filter_and_a_hot_key_are_findings() {
    let subscriptions = [subscription("picky", "t", "filter = \"data.missing > 1\""), subscription("s", "t", "")];
    let server = Server::start(&format!("{SHORT_WINDOW}{}", subscriptions.concat()));
    server.publish_numbers("t", 0..50, 1);
    server.take("s", 1);
    raised(&server, "filter-errors", "picky");
    assert!(says(&raised(&server, "hot-key", "s"), "what", "50 events"));
}

#[test]
fn the_doctor_is_content_with_findings_that_only_inform() {
    let server = Server::start(SHORT_WINDOW);
    server.publish("t", json!(1));
    assert_eq!(until_some("the finding", || server.finding("no-subscribers", "t"))["severity"], "info");
    assert!(server.cli(&["doctor"]).ok().contains("no-subscribers"));
}
