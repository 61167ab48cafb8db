//! Expiring tokens.

use crate::harness::*;

const TOKENS: &str = r#"
[tokens.ops]
secret = "ops"
admin = true
[tokens.platform]
secret = "platform"
publish = ["events"]
consume = ["ep-*", "!ep-ours"]
manage = ["ep-*"]
subscribe = ["events"]
match = { region = "eu-*" }
"#;

fn config() -> String {
    ["ep-1", "ep-2"].map(|name| subscription(name, "events", "")).concat() + TOKENS
}

fn asking(server: &Server, maker: &str, mut scopes: Value) -> Request {
    scopes.as_object_mut().unwrap().entry("expires_in").or_insert("1h".into());
    server.post("/v1/tokens").token(maker).json(scopes)
}

#[track_caller]
pub fn issue(server: &Server, maker: &str, scopes: Value) -> String {
    asking(server, maker, scopes).ok()["secret"].as_str().unwrap().into()
}

fn status_of(server: &Server, token: &str, subscription: &str) -> u16 {
    server.get(&format!("/v1/subscriptions/{subscription}")).token(token).send().status
}

#[test]
fn a_token_has_no_more_than_its_makers_rights() {
    let server = Server::start(&config());
    for (key, scopes) in [
        ("admin", json!({"admin": true})),
        ("monitor", json!({"monitor": true})),
        ("publish", json!({"publish": ["event?"]})),
        ("consume", json!({"consume": ["ep-1", "billing"]})),
        ("consume", json!({"consume": ["ep-*"]})),
        ("manage", json!({"manage": ["*"], "subscribe": ["events"]})),
        ("subscribe", json!({"manage": ["ep-3"], "subscribe": ["{events,payroll}"]})),
        ("match", json!({"manage": ["ep-3"], "subscribe": ["events"], "match": {"region": ["eu-1", "e*"]}})),
    ] {
        assert_eq!(
            asking(&server, "platform", scopes).refused(403),
            format!("{key}: this is more than the token platform has")
        );
    }
    let pinned = json!({"manage": ["ep-3"], "subscribe": ["events"], "match": {"customer": "3"}});
    assert_eq!(asking(&server, "platform", pinned).ok()["scopes"]["match"], json!({"customer": "3", "region": "eu-*"}));

    let token = issue(&server, "platform", json!({"consume": ["ep-[1-9]", "!ep-2"]}));
    assert_eq!(["ep-1", "ep-2", "ep-3"].map(|name| status_of(&server, &token, name)), [200, 403, 404]);
    server.post("/v1/topics/events/events").token(&token).refused(403);
    assert!(asking(&server, &token, json!({"consume": ["ep-1"]})).refused(403).contains("cannot issue another"));
}

#[test]
fn a_wrong_request_is_refused_with_its_field() {
    let server = Server::start(&config());
    let many: Vec<_> = (0..400).map(|n| format!("ep-{n}")).collect();
    for (request, cause) in [
        (json!({"consume": ["ep-1"]}), "expires_in: required"),
        (json!({"consume": ["ep-1"], "expires_in": "0s"}), "expires_in: "),
        (json!({"consume": ["ep-1"], "expires_in": "400d"}), "expires_in: "),
        (json!({"consume": ["ep-1"], "expires_in": 60}), "expires_in: "),
        (json!({"consume": ["ep-["], "expires_in": "1h"}), "consume: "),
        (json!({"consume": ["!ep-1"], "expires_in": "1h"}), "consume: only excludes"),
        (json!({"consum": ["ep-1"], "expires_in": "1h"}), "did you mean \"consume\""),
        (json!({"consume": ["ep-1"], "secret": "mine", "expires_in": "1h"}), "secret: unknown key"),
        (json!({"consume": ["ep-1"], "match": {"customer": "1"}, "expires_in": "1h"}), "match: pins"),
        (json!({"manage": ["ep-1"], "match": "1", "expires_in": "1h"}), "match: "),
        (json!({"manage": ["ep-1"], "subscribe": ["forebay.findings"], "expires_in": "1h"}), "subscribe: "),
        (json!({"consume": many, "expires_in": "1h"}), "do not fit"),
        (json!({"expires_in": "1h"}), "allow nothing"),
    ] {
        let detail = server.post("/v1/tokens").token("ops").json(request).refused(422);
        assert!(detail.contains(cause), "{cause}: {detail}");
    }
    assert!(asking(&Server::start(""), "none", json!({"admin": true})).refused(409).contains("no tokens"));
}

#[test]
fn it_is_good_on_every_server_until_it_expires_or_its_maker_is_narrowed_or_withdrawn() {
    let (first, second) = (Server::start(&config()), Server::start(&config()));
    let token = issue(&first, "platform", json!({"consume": ["ep-1", "ep-2"]}));
    let brief = issue(&first, "platform", json!({"consume": ["ep-1"], "expires_in": "200ms"}));
    let admin = issue(&first, "ops", json!({"admin": true}));
    assert_eq!([&token, &admin].map(|token| status_of(&second, token, "ep-1")), [200, 200]);
    until("it to expire", || status_of(&second, &brief, "ep-1") == 401);
    assert!(first.get("/v1/subscriptions/ep-1").token(&brief).refused(401).starts_with("the token expired at"));

    // One token's scopes under another's signature.
    let spliced = format!("{}.{}", admin.rsplit_once('.').unwrap().0, token.rsplit_once('.').unwrap().1);
    for wrong in [&spliced, &token[..token.len() - 1], token.rsplit_once('.').unwrap().0, "fbx1..", "fbx1.e30."] {
        assert_eq!(status_of(&first, wrong, "ep-1"), 401, "{wrong}");
    }

    assert!(second.reload(&config().replace("!ep-ours", "!ep-2").replace("admin = true", "monitor = true")));
    assert_eq!(["ep-1", "ep-2"].map(|name| status_of(&second, &token, name)), [200, 403]);
    second.get("/v1/topics").token(&admin).ok();
    second.get("/v1/audit").token(&admin).refused(403);
    assert!(second.reload(&config().replace("secret = \"platform\"", "secret = \"rotated\"")));
    assert_eq!(status_of(&second, &token, "ep-1"), 401);
}

#[test]
fn the_command_prints_the_secret_and_the_audit_has_all_but_that() {
    let server = Server::start(&config());
    let issued = |flags: &[&str]| {
        run(server.command(&[&["tokens", "issue"], flags].concat()).env("FOREBAY_TOKEN", "platform"), b"")
    };
    let secret = issued(&["--consume", "ep-1", "--expires-in", "1h"]).ok().trim().to_owned();
    server.post("/v1/subscriptions/ep-1/dead-letters/redrive").token(&secret).ok();
    let audit = server.get("/v1/audit?subject=ep-1&limit=2").token("ops").ok();
    let [redrive, token] = &audit["entries"].as_array().unwrap()[..] else { panic!("{audit}") };
    assert_eq!((&token["action"], &token["actor"]), (&json!("token"), &json!("platform")));
    assert_eq!(token["detail"]["scopes"], json!({"consume": ["ep-1"]}));
    assert_eq!(redrive["actor"], token["detail"]["token"]);
    let signature = secret.rsplit_once('.').unwrap().1;
    assert!(!audit.to_string().contains(signature) && !server.log().contains(signature));

    let link = issued(&["--manage", "ep-3", "--subscribe", "events", "--match", "c=3", "--expires-in", "1h", "--link"]);
    assert!(link.stderr.contains(r#""c":["3"]"#), "{}", link.stderr);
    assert!(link.ok().starts_with(&format!("{}/#/?token=", server.url)));
    assert_eq!(issued(&["--consume", "ep-1", "--expires-in", "soon"]).code, 2);
    assert_eq!(issued(&["--admin", "--expires-in", "1h"]).code, 1);
}
