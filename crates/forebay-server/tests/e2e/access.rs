//! Tokens, browsers, push targets and HTTPS.

use std::collections::BTreeSet;

use crate::harness::*;
use crate::tokens::issue;

/// Each token's name is also its secret. `stranger` has both kinds of glob, for other names. `off-topic` and `pinned`
/// manage the subscription's name, and not the events that it takes.
const TOKENS: &str = r#"
[tokens.publisher]
secret = "publisher"
publish = ["ord*"]
[tokens.consumer]
secret = "consumer"
consume = ["bill*"]
[tokens.stranger]
secret = "stranger"
publish = ["billing", "order"]
consume = ["orders", "billing-2"]
[tokens.manager]
secret = "manager"
manage = ["bill*"]
subscribe = ["ord*"]
[tokens.off-topic]
secret = "off-topic"
manage = ["bill*"]
subscribe = ["refunds"]
[tokens.pinned]
secret = "pinned"
manage = ["bill*"]
subscribe = ["ord*"]
match = { customer = "42" }
[tokens.monitor]
secret = "monitor"
monitor = true
[tokens.admin]
secret = "admin"
admin = true
"#;

const EVERYONE: &str = "nobody wrong publisher consumer stranger manager off-topic pinned monitor";
const ANY_TOKEN: &str = "publisher consumer stranger manager off-topic pinned monitor";

/// Who, beside `admin`, reaches each route of the topic `orders` and the subscription `billing`.
const RULES: &[(&str, &str)] = &[
    ("POST /v1/topics/{topic}/events", "publisher"),
    ("POST /v1/topics/{topic}/batch", "publisher"),
    ("GET /v1/topics", "monitor"),
    ("GET /v1/topics/{topic}", "monitor"),
    ("PUT /v1/topics/{topic}", ""),
    ("PATCH /v1/topics/{topic}", ""),
    ("DELETE /v1/topics/{topic}", ""),
    ("GET /v1/topics/{topic}/events", ""),
    ("GET /v1/topics/{topic}/events/{id}", ""),
    ("GET /v1/subscriptions", "manager off-topic pinned monitor"),
    ("GET /v1/subscriptions/{subscription}", "consumer manager monitor"),
    ("PUT /v1/subscriptions/{subscription}", "manager"),
    ("PATCH /v1/subscriptions/{subscription}", "manager"),
    ("DELETE /v1/subscriptions/{subscription}", "manager"),
    ("POST /v1/subscriptions/{subscription}/pull", "consumer"),
    ("POST /v1/subscriptions/{subscription}/ack", "consumer"),
    ("POST /v1/subscriptions/{subscription}/nack", "consumer"),
    ("POST /v1/subscriptions/{subscription}/extend", "consumer"),
    ("POST /v1/subscriptions/{subscription}/release", "consumer"),
    ("POST /v1/subscriptions/{subscription}/pause", "manager"),
    ("POST /v1/subscriptions/{subscription}/resume", "manager"),
    ("POST /v1/subscriptions/{subscription}/rotate-secret", "manager"),
    ("POST /v1/subscriptions/{subscription}/seek", "manager"),
    ("POST /v1/subscriptions/{subscription}/park", "manager"),
    ("GET /v1/subscriptions/{subscription}/dead-letters", "consumer"),
    ("DELETE /v1/subscriptions/{subscription}/dead-letters", "consumer"),
    ("GET /v1/subscriptions/{subscription}/dead-letters/{id}", "consumer"),
    ("POST /v1/subscriptions/{subscription}/dead-letters/redrive", "consumer"),
    ("GET /v1/subscriptions/{subscription}/attempts", "consumer manager monitor"),
    ("GET /v1/subscriptions/{subscription}/timeline", "consumer manager monitor"),
    ("POST /v1/subscriptions/{subscription}/test", "consumer manager"),
    ("POST /v1/tokens", ANY_TOKEN),
    ("GET /v1/audit", ""),
    ("GET /v1/subscriptions/{subscription}/dead-letters/summary", "consumer"),
    ("POST /v1/subscriptions/{subscription}/replay", "manager"),
    ("DELETE /v1/subscriptions/{subscription}/repairs/{id}", "consumer manager"),
    ("GET /v1/subscriptions/{subscription}/lab", "consumer monitor"),
    ("GET /v1/lab", "monitor"),
    ("POST /v1/lab", "monitor"),
    ("GET /v1/findings", "monitor"),
    ("GET /v1/backup", ""),
    ("POST /v1/diff", ""),
    ("POST /in/{source}", EVERYONE),
    ("GET /v1/sources", "monitor"),
    ("GET /metrics", "monitor"),
    ("GET /openapi.json", ANY_TOKEN),
    ("GET /livez", EVERYONE),
    ("GET /healthz", EVERYONE),
    ("GET /readyz", EVERYONE),
    ("POST /drainz", ""),
    ("GET /", EVERYONE),
    ("GET /console/token", ANY_TOKEN),
    ("GET /console/{file}", EVERYONE),
];

fn request_for(server: &Server, route: &str) -> Request {
    let route = route.replace("{topic}", "orders").replace("{subscription}", "billing").replace(['{', '}', '*'], "");
    let (method, path) = route.split_once(' ').unwrap();
    // Who may run the lab shows without waiting for a whole simulation.
    let body = if route == "POST /v1/lab" { r#"{"commands": ["no such command"]}"# } else { "" };
    server.request(method, path).body(body)
}

#[test]
fn every_route_has_a_rule_in_this_file() {
    let served = forebay_server::http::routes().into_iter().map(|route| format!("{} {}", route.method, route.path));
    assert_eq!(BTreeSet::from_iter(served), RULES.iter().map(|(route, _)| route.to_string()).collect());
}

#[test]
fn each_kind_of_token_reaches_just_its_routes() {
    let server = Server::start(&(subscription("billing", "orders", "") + TOKENS));
    let file: toml::Table = TOKENS.parse().unwrap();
    // Each token of the file issues one with all its own scopes.
    let expiring = file["tokens"].as_table().unwrap().iter().map(|(name, token)| {
        let mut scopes = json!(token);
        scopes.as_object_mut().unwrap().remove("secret");
        (name.as_str(), issue(&server, name, scopes))
    });
    let callers: Vec<_> =
        EVERYONE.split(' ').chain(["admin"]).map(|name| (name, name.into())).chain(expiring).collect();
    for (route, allowed) in RULES {
        for (caller, secret) in &callers {
            let (request, expires) = (request_for(&server, route), caller != secret);
            let status = if *caller == "nobody" { request } else { request.token(secret) }.send().status;
            let expected = match *caller {
                _ if expires && *route == "POST /v1/tokens" => Some(403),
                "consumer" if expires && route.ends_with("/lab") => Some(403),
                _ if *caller == "admin" || allowed.split(' ').any(|name| name == *caller) => None,
                "nobody" | "wrong" => Some(401),
                _ => Some(403),
            };
            let refusal = Some(status).filter(|status| [401, 403].contains(status));
            assert_eq!(refusal, expected, "{caller}, expiring: {expires}: {route}");
        }
    }
}

#[test]
fn another_sites_page_reaches_no_route() {
    let server = Server::start("");
    for (route, _) in RULES {
        request_for(&server, route).header("origin", "https://shop.test").refused(403);
    }
    server.post("/v1/topics/t/events").header("origin", &server.url).ok();
}

#[test]
fn probes_show_only_their_status_word_without_a_monitor_token() {
    let server = Server::start(&(subscription("billing", "orders", "") + TOKENS));
    for probe in ["/livez", "/healthz", "/readyz"] {
        assert_eq!(server.get(probe).ok(), json!({"status": "ok"}));
        assert_eq!(server.get(probe).token("consumer").ok(), json!({"status": "ok"}));
        assert!(server.get(probe).token("monitor").ok()["checks"].is_object());
    }
    assert_eq!(server.get("/metrics").send().header("www-authenticate"), "Bearer");
}

#[test]
fn a_reload_adds_and_revokes_tokens() {
    let server = Server::start("");
    assert!(server.reload(TOKENS));
    server.get("/v1/topics").refused(401);
    server.get("/v1/topics").header("authorization", "bearer  monitor").ok();
    assert!(server.reload(&TOKENS.replace("secret = \"monitor\"", "secret = \"rotated\"")));
    server.get("/v1/topics").token("monitor").refused(401);
    server.get("/v1/topics").token("rotated").ok();
    assert!(!server.reload("\n"));
    server.get("/v1/topics").refused(401);
}

#[test]
fn only_an_open_server_minds_its_host_name() {
    let server = Server::start("[server]\nallowed_hosts = [\"forebay\"]");
    let under = |host| server.get("/livez").header("host", host);
    assert!(under("shop.test").refused(403).contains("allowed_hosts"));
    under("forebay:4710").ok();
    assert!(server.reload(TOKENS));
    under("shop.test").ok();
}

#[test]
fn an_open_server_refuses_to_listen_beyond_loopback() {
    let mut server = Server::prepare("");
    server.args = vec!["--listen".into(), "0.0.0.0:0".into()];
    let ran = server.fail_to_launch();
    assert!(ran.code == 2 && ran.stderr.contains("allow_anonymous"), "{ran:?}");
    assert!(!server.path("forebay-data").exists());
}

#[test]
fn allowed_targets_binds_requests_but_not_the_file() {
    let target = Target::start();
    let config = |host| format!("[server]\nallowed_targets = [{host:?}]\n{}", target.subscription("filed", "t", ""));
    let server = Server::start(&config("localhost"));
    let settings = json!({"topics": ["t"], "target": target.url});
    assert!(server.put("/v1/subscriptions/s").json(settings.clone()).refused(422).contains("allowed_targets"));
    server.put("/v1/subscriptions/s").json(json!({"topics": ["t"]})).ok();
    server.request("PATCH", "/v1/subscriptions/s").json(settings.clone()).refused(422);
    assert!(server.reload(&config("127.0.0.*")));
    server.put("/v1/subscriptions/s").json(settings).ok();
    server.publish("t", json!(1));
    target.receives(2);
}

#[test]
fn a_request_can_name_only_files_beside_the_configuration() {
    let (server, outside) = (Server::start(""), tempfile::tempdir().unwrap());
    let (cert, _) = certificate(outside.path(), "ca");
    std::fs::write(outside.path().join("schema.json"), "{}").unwrap();
    server.put("/v1/topics/t").json(json!({"schema": outside.path().join("schema.json")})).refused(422);
    let settings = json!({"topics": ["t"], "target": "https://localhost:1/", "target_ca": cert});
    assert!(server.put("/v1/subscriptions/s").json(settings).refused(422).contains("target_ca"));
    server.write("schema.json", r#"{"type": "string"}"#);
    server.put("/v1/topics/t").json(json!({"schema": "schema.json"})).ok();
    server.post("/v1/topics/t/events").json(json!(1)).refused(422);
}

#[test]
fn https_is_served_and_a_reload_renews_the_certificate() {
    let config = |cert, key| format!("[server]\ntls_cert = \"{cert}.pem\"\ntls_key = \"{key}.key\"");
    let mut server = Server::prepare(&config("old", "new"));
    let [old, new] = ["old", "new"].map(|name| certificate(server.folder(), name).0);
    let ran = server.fail_to_launch();
    assert!(ran.code == 2 && ran.stderr.contains("does not go with"), "{ran:?}");
    assert!(server.cli(&["check"]).stderr.contains("does not go with"));

    server.write("forebay.toml", config("old", "old"));
    server.launch();
    assert!(server.url.starts_with("https://"));
    assert!(Request::new("GET", &server.url.replace("https", "http"), "/livez").try_send().is_err());
    assert!(!server.reload(&config("new", "old")));
    server.get("/livez").trusting(&old).ok();
    assert!(server.reload(&config("new", "new")));
    server.get("/livez").trusting(&new).ok();
    assert!(server.get("/livez").trusting(&old).try_send().is_err());
}

#[test]
fn secrets_are_neither_served_nor_logged() {
    let target = Target::start();
    target.respond(|_| 500);
    let keys = format!(
        "target = {:?}\nheaders = {{ X-Key = \"hush-header\" }}\nmax_attempts = 1\nsigning_secret = \"whsec_{}\"",
        target.url.replace("://", "://user:hush-password@"),
        "hush".repeat(8),
    );
    let mut server =
        Server::prepare(&(subscription("s", "t", &keys) + "[tokens.a]\nsecret = \"hush-token\"\nadmin = true"));
    server.args = vec!["--log-level".into(), "trace".into()];
    server.launch();
    let read = |path| server.get(path).token("hush-token").send().text();
    server.get("/v1/topics").token("hush-wrong").refused(401);
    server.post("/v1/topics/t/events").token("hush-token").ok();
    until("the dead letter's finding", || read("/v1/findings").contains("dead-letters"));
    let paths = ["/v1/subscriptions", "/v1/subscriptions/s/dead-letters", "/v1/findings", "/readyz", "/metrics"];
    for text in paths.map(read).into_iter().chain([server.log()]) {
        assert!(!text.contains("hush"), "{text}");
    }
}
