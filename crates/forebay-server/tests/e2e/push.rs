//! What a push looks like, and how fast pushes go out.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;

use crate::harness::*;

#[test]
fn a_push_carries_the_exact_bytes_and_the_events_headers() {
    let target = Target::start();
    let server = Server::start(&target.subscription("s", "t", "headers = { X-Tenant = \"north\" }"));
    let body: Vec<u8> = (0..=255).collect();
    let request = server.post("/v1/topics/t/events").body(&body).header("Content-Type", "image/x-test");
    let request = request.header("Forebay-Key", "A").header("Forebay-Attr-Region", "eu");
    let request =
        request.header("ce-source", "/a%20b").header("traceparent", "00-ab-cd-01").header("tracestate", "a=1");
    let id = request.ok()["id"].clone();
    let push = target.receives(1).remove(0);
    assert_eq!((push.path.as_str(), &push.body[..]), ("/hook", &body[..]));
    let expected = [
        ("content-type", "image/x-test"),
        ("forebay-id", id.as_str().unwrap()),
        ("forebay-topic", "t"),
        ("forebay-subscription", "s"),
        ("forebay-attempt", "1"),
        ("forebay-key", "A"),
        ("forebay-attr-region", "eu"),
        ("ce-source", "/a%20b"),
        ("traceparent", "00-ab-cd-01"),
        ("tracestate", "a=1"),
        ("x-tenant", "north"),
    ];
    assert_eq!(expected.map(|(name, _)| (name, push.header(name))), expected);
    assert!(push.header("forebay-published-at").parse::<forebay::Timestamp>().is_ok());
    server.settles("s", &[("acked", 1)]);
}

#[test]
fn a_structured_cloudevent_passes_through_untouched() {
    let target = Target::start();
    let server = Server::start(&target.subscription("s", "t", ""));
    let (body, kind) = ("{\"specversion\": \"1.0\",\"id\":\"1\"}\n", "application/cloudevents+json; charset=UTF-8");
    server.post("/v1/topics/t/events").header("Content-Type", kind).body(body).ok();
    let push = target.receives(1).remove(0);
    assert_eq!((push.header("content-type"), &push.body[..]), (kind, body.as_bytes()));
}

#[test]
fn a_value_that_no_header_can_hold_is_encoded() {
    let target = Target::start();
    let server = Server::start(&target.subscription("s", "t", ""));
    let value = "a\r\nX-Added: 1";
    server.publish_batch("t", [json!({"data": 1, "key": value, "attributes": {"note": value}})]);
    let push = target.receives(1).remove(0);
    assert_eq!(push.header("x-added"), "");
    for name in ["forebay-key", "forebay-attr-note"] {
        assert_eq!(percent_encoding::percent_decode_str(push.header(name)).decode_utf8().unwrap(), value);
    }
}

#[test]
fn a_signature_covers_the_id_the_time_and_the_body() {
    let (target, key) = (Target::start(), [7; 32]);
    let keys = format!("signing_secret = \"whsec_{}\"", BASE64_STANDARD.encode(key));
    let server = Server::start(&target.subscription("s", "t", &keys));
    let id = server.publish("t", json!({"n": 1}));
    let push = target.receives(1).remove(0);
    let signed = format!("{id}.{}.{{\"n\":1}}", push.header("webhook-timestamp"));
    let mac = Hmac::<sha2::Sha256>::new_from_slice(&key).unwrap().chain_update(signed).finalize().into_bytes();
    assert_eq!(push.header("webhook-id"), id);
    assert_eq!(push.header("webhook-signature"), format!("v1,{}", BASE64_STANDARD.encode(mac)));
}

#[test]
fn an_https_target_gets_events_only_if_its_certificate_is_trusted() {
    let mut server = Server::prepare("");
    let (cert, key) = certificate(server.folder(), "target");
    let target = Target::start_https(&cert, &key);
    let trusting = target.subscription("trusting", "t", "target_ca = \"target.pem\"");
    server.write("forebay.toml", trusting + &target.subscription("wary", "t", ""));
    server.launch();
    server.publish("t", json!(1));
    server.settles("trusting", &[("acked", 1)]);
    let error = until_some("a failure", || server.status("wary")["last_error"].as_str().map(str::to_owned));
    assert!(error.contains("certificate"), "{error}");
    assert_eq!(target.pushes().len(), 1);
}

#[test]
fn a_rejected_batch_is_split_so_only_the_bad_event_pays() {
    let target = Target::start();
    let in_batch = |push: &Push| numbers(push.json()["events"].as_array().unwrap());
    target.respond(move |push| if in_batch(push).contains(&5) { 400 } else { 204 });
    let server = Server::start(&target.subscription("s", "t", "push_batch = 8\nmax_attempts = 1"));
    server.publish_numbers("t", 0..16, 0);
    server.settles("s", &[("acked", 15), ("dead", 1)]);
    assert_eq!(target.pushes().iter().map(|push| in_batch(push).len()).max(), Some(8));
    let mut accepted: Vec<u64> = target.accepted().iter().flat_map(in_batch).collect();
    accepted.sort();
    assert_eq!(accepted, Vec::from_iter((0..16).filter(|n| *n != 5)));
    server.publish_numbers("t", 16..17, 0);
    server.settles("s", &[("acked", 16)]);
}

#[test]
fn pushes_keep_to_concurrency_and_a_hung_target_slows_no_other() {
    let (hung, healthy) = (Target::start(), Target::start());
    let (release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    hung.respond(move |_| gate.lock().recv().map_or(204, |()| 204));
    let config =
        hung.subscription("hung", "t", "concurrency = 4\ntimeout = \"5m\"") + &healthy.subscription("s", "t", "");
    let server = Server::start(&config);
    server.publish_numbers("t", 0..40, 0);
    hung.receives(4);
    server.settles("s", &[("acked", 40)]);
    drop(release);
    server.settles("hung", &[("acked", 40)]);
    assert_eq!(hung.most_at_once(), 4);
}

#[test]
fn a_rate_limit_spaces_pushes_out() {
    let target = Target::start();
    let server = Server::start(&target.subscription("s", "t", "rate_limit = 20"));
    let began = Instant::now();
    server.publish_numbers("t", 0..41, 0);
    server.settles("s", &[("acked", 41)]);
    assert!(began.elapsed() >= Duration::from_secs(1), "even a whole second's burst leaves 21 to wait for");
}

#[test]
fn keys_stay_in_order_through_retries_and_a_crash() {
    let target = Target::start();
    target.respond(|push| if push.n() % 7 == 0 && push.attempt() == 1 { 500 } else { 204 });
    let mut server = Server::start(&target.subscription("s", "t", "retry_delay = \"5ms\"\nbreaker_threshold = 0"));
    server.publish_numbers("t", 0..300, 5);
    target.receives(100);
    server.crash_and_restart();
    server.settles("s", &[("acked", 300)]);
    let mut by_key = BTreeMap::<u64, Vec<u64>>::new();
    target.accepted().iter().for_each(|push| by_key.entry(push.n() % 5).or_default().push(push.n()));
    assert_eq!(by_key.len(), 5);
    for (key, mut seen) in by_key {
        seen.dedup();
        assert_eq!(seen, Vec::from_iter((key..300).step_by(5)));
    }
}

#[test]
fn the_debug_profile_logs_each_delivery() {
    let target = Target::start();
    let server = Server::start(
        &(target.subscription("loud", "t", "profile = \"debug\"") + &target.subscription("quiet", "t", "")),
    );
    let id = server.publish("t", json!(1));
    target.receives(2);
    let log = server.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("delivering")).collect();
    assert!(matches!(lines[..], [line] if line.contains("loud") && line.contains(&id)), "{log}");
}
