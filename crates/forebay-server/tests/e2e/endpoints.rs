//! A subscription for each customer: schedules, disabling, secrets, attributes, and where pushes may go.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};

use crate::harness::*;

const S: &str = "/v1/subscriptions/s";
const SHORT_WINDOW: &str = "[server]\nrate_window = \"1s\"\n";

fn secret(byte: u8) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode([byte; 32]))
}

fn rotate(server: &Server, overlap: &str) -> String {
    server.act("s", "rotate-secret", json!({"overlap": overlap}))["signing_secret"].as_str().unwrap().into()
}

/// Publishes an event, and checks that its push is signed by just these secrets.
#[track_caller]
fn signs_with(server: &Server, target: &Target, secrets: &[&str]) {
    let id = server.publish("t", json!(1));
    let push = until_some("the push", || target.pushes().into_iter().find(|push| push.header("webhook-id") == id));
    let signature = |secret: &&str| {
        let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap()).unwrap();
        let signed = format!("{id}.{}.1", push.header("webhook-timestamp"));
        let mac = Hmac::<sha2::Sha256>::new_from_slice(&key).unwrap().chain_update(signed).finalize();
        format!("v1,{}", BASE64_STANDARD.encode(mac.into_bytes()))
    };
    assert_eq!(push.header("webhook-signature"), Vec::from_iter(secrets.iter().map(signature)).join(" "));
}

fn is_in_state(server: &Server, name: &str, state: &str) {
    until_seen(
        state,
        || server.get(&format!("/v1/subscriptions/{name}")).send().json()["state"].clone(),
        |it| it == state,
    );
}

/// The schedule's place, the time of failing and the disabling each outlast a restart.
fn a_failing_endpoint_is_disabled_and_resumed(tables: &str) {
    let (name, target) = (fresh_name(), Target::start());
    target.respond(|_| 503);
    let config = |disable_after: &str| {
        let keys = format!("retry_schedule = ['10ms', '2d']\ndisable_after = {disable_after:?}");
        format!("{SHORT_WINDOW}{tables}{}", target.subscription(&name, &name, &keys))
    };
    let mut server = Server::start(&config("1h"));
    is_in_state(&server, &name, "active");
    server.publish_numbers(&name, 0..3, 1);
    target.receives(2);
    until("the second failure", || {
        server.get(&format!("/v1/subscriptions/{name}/attempts")).ok()["attempts"].as_array().unwrap().len() == 2
    });
    let since = server.status(&name)["failing_since"].clone();
    assert!(since.is_string());
    server.restart();
    is_in_state(&server, &name, "active");
    assert_eq!(server.status(&name)["failing_since"], since);

    assert!(server.reload(&config("10ms")));
    let finding = until_some("the finding", || server.finding("disabled", &name));
    assert_eq!(finding["command"], format!("forebay subscriptions resume {name}"));
    server.write("forebay.toml", config("1h"));
    server.restart();
    is_in_state(&server, &name, "disabled");
    target.respond(|_| 204);
    until("the resume", || server.post(&format!("/v1/subscriptions/{name}/resume")).send().status == 200);
    server.settles(&name, &[("acked", 3)]);
    let tries: Vec<_> = target.pushes().iter().map(|push| (push.n(), push.attempt())).collect();
    assert_eq!(tries, [(0, 1), (0, 2), (0, 3), (1, 1), (2, 1)]);
    until("the finding to clear", || server.finding("disabled", &name).is_none());
}

#[test]
fn schedules_and_disabling_on_the_embedded_store() {
    a_failing_endpoint_is_disabled_and_resumed("");
}

#[cfg(feature = "postgres")]
#[test]
fn schedules_and_disabling_on_postgres() {
    a_failing_endpoint_is_disabled_and_resumed(&on_broker(&Store::postgres().url));
}

#[cfg(any(feature = "redis", feature = "rabbitmq", feature = "kafka"))]
fn schedules_and_disabling(variable: &str) {
    a_failing_endpoint_is_disabled_and_resumed(&on_broker(&broker_url(variable)));
}

on_each_broker!(schedules_and_disabling);

#[test]
fn a_rotation_outlasts_a_crash_and_no_secret_is_shown_again() {
    let (mut server, target) = (Server::start(&subscription("declared", "t", "")), Target::start());
    let (first, second) = (secret(1), secret(2));
    server.put(S).json(json!({"topics": ["t"], "target": target.url, "signing_secret": [first, second]})).ok();
    signs_with(&server, &target, &[&first, &second]);
    let third = rotate(&server, "1h");
    server.crash_and_restart();
    signs_with(&server, &target, &[&third, &first, &second]);
    let fourth = rotate(&server, "0s");
    signs_with(&server, &target, &[&fourth]);
    let ended = json!({"secret": first, "until": "2020-01-01T00:00:00Z"});
    server.request("PATCH", S).json(json!({"signing_secret": [ended, second]})).ok();
    signs_with(&server, &target, &[&second]);

    for overlap in [json!("soon"), json!(5), json!("400d")] {
        let refusal = server.post(&format!("{S}/rotate-secret")).json(json!({"overlap": overlap})).refused(422);
        assert!(refusal.starts_with("overlap: "), "{refusal}");
    }
    server.post("/v1/subscriptions/declared/rotate-secret").refused(409);
    let rotations = server.get("/v1/audit?action=rotate&subject=s").ok();
    assert_eq!(rotations["entries"].as_array().unwrap().len(), 2);
    let pages = [S, "/v1/subscriptions", "/v1/audit", "/v1/subscriptions/s/timeline", "/readyz", "/v1/findings"];
    let shown = pages.map(|page| server.get(page).send().text()).concat() + &server.log();
    assert!([first, second, third, fourth].iter().all(|secret| !shown.contains(&secret[6..26])), "{shown}");
}

#[cfg(feature = "postgres")]
#[test]
fn a_rotation_and_a_disabling_hold_on_every_server_of_a_store() {
    let (store, target) = (Store::postgres(), Target::start());
    let (mut owner, old) = (store.server(""), secret(1));
    owner.put(S).json(json!({"topics": ["t"], "target": target.url, "signing_secret": old, "disable_on": [410]})).ok();
    let other = store.server("");
    let new = rotate(&other, "1h");
    signs_with(&owner, &target, &[&new, &old]);
    owner.settles("s", &[("acked", 1)]);
    target.respond(|_| 410);
    owner.publish("t", json!(2));
    is_in_state(&other, "s", "disabled");
    owner.stop();
    other.logs("this server owns the subscription");
    is_in_state(&other, "s", "disabled");
    target.respond(|_| 204);
    until("the resume", || other.post(&format!("{S}/resume")).send().status == 200);
    signs_with(&other, &target, &[&new, &old]);
    other.settles("s", &[("acked", 3)]);
}

#[test]
fn a_push_and_a_batch_carry_only_the_attributes_that_are_forwarded() {
    let (single, batched) = (Target::start(), Target::start());
    let keys = "forward_attributes = ['type', 'ce-*']\n";
    let config = single.subscription("single", "t", keys)
        + &batched.subscription("batched", "t", &format!("{keys}push_batch = 5"));
    let server = Server::start(&(config + &subscription("pulled", "t", "")));
    server.publish_batch("t", [json!({"data": 1, "attributes": {"type": "paid", "ce-id": "7", "customer": "hush"}})]);
    let push = single.receives(1).remove(0);
    assert_eq!((push.header("forebay-attr-type"), push.header("ce-id")), ("paid", "7"));
    assert!(!format!("{:?}", push.headers).contains("hush"));
    assert_eq!(batched.receives(1)[0].json()["events"][0]["attributes"], json!({"type": "paid", "ce-id": "7"}));
    assert_eq!(server.take("pulled", 1)[0]["attributes"]["customer"], "hush");
}

#[test]
fn target_networks_binds_what_is_made_over_http_even_beside_kept_connections() {
    let target = Target::start();
    let by_name = target.url.replace("127.0.0.1", "localhost");
    let declared = subscription("declared", "t", &format!("target = {by_name:?}"));
    let config = |networks: &str| format!("{SHORT_WINDOW}target_networks = [{networks:?}]\n{declared}");
    let server = Server::start(&config("127.0.0.0/8"));
    server.put(S).json(json!({"topics": ["t"], "target": by_name, "retry_delay": "50ms"})).ok();
    server.publish("t", json!(1));
    target.receives(2);
    server.settles("s", &[("acked", 1)]);

    assert!(server.reload(&config("public")));
    let refusal = server.put("/v1/subscriptions/new").json(json!({"topics": ["t"], "target": target.url})).refused(422);
    assert!(refusal.contains("new.target: the address 127.0.0.1 is outside target_networks"), "{refusal}");
    server.publish("t", json!(2));
    server.settles("declared", &[("acked", 2)]);
    let finding = until_some("the finding", || server.finding("breaker-open", "s"));
    assert!(finding["fix"].as_str().unwrap().contains("target_networks"), "{finding}");
    assert_eq!(server.get(&format!("{S}/attempts")).ok()["attempts"][0]["cause"], "forbidden-address");
    assert_eq!(target.pushes().len(), 3);

    assert!(server.reload(&config("127.0.0.1")));
    server.act("s", "resume", json!({}));
    server.settles("s", &[("acked", 2)]);
}

#[test]
fn pushes_take_the_proxy_from_the_reload_on_and_its_password_is_not_shown() {
    // A request for a proxy to forward is one that any server can take.
    let (target, proxy) = (Target::start(), Target::start());
    let url = proxy.url.replace("//", "//me:hunter2@").replace("/hook", "");
    let config = |keys: &str| format!("[server]\n{keys}\n{}", target.subscription("s", "t", ""));
    let server = Server::start(&config(""));
    for (acked, keys) in
        (1..).zip([String::new(), format!("proxy = {url:?}\nno_proxy = ['127.0.0.1']"), format!("proxy = {url:?}")])
    {
        assert!(server.reload(&config(&keys)));
        server.publish("t", json!(acked));
        server.settles("s", &[("acked", acked)]);
    }
    let [push] = proxy.pushes().try_into().unwrap();
    assert_eq!((&push.path, push.header("proxy-authorization")), (&target.url, "Basic bWU6aHVudGVyMg=="));
    assert_eq!(target.pushes().len(), 2);
    let shown = [server.cli(&["check"]).ok(), server.get("/v1/audit").send().text(), server.log()].concat();
    assert!(shown.contains("me:***@") && !shown.contains("hunter2"), "{shown}");
}
