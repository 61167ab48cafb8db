//! Two customers on one topic: Acme learns nothing of Globex, and cannot harm it.

use crate::harness::*;
use crate::tokens::issue;

const CONFIG: &str = r#"
[server]
publish_timeout = "10ms"
create_topics = "declared"
[topics.events]
[topics.payroll]
[topics.events-globex]
[topics.failed]
[profiles.internal]
headers = { Authorization = "Bearer ours" }
[tokens.ops]
secret = "ops"
admin = true
[tokens.platform]
secret = "platform"
publish = ["failed"]
manage = ["ep-*"]
subscribe = ["events", "failed", "forebay.*"]
[tokens.of-the-file]
secret = "of-the-file"
consume = ["ep-acme"]
"#;
/// How many events Globex has: a number that nothing else in an answer is.
const THEIRS: u64 = 137;

struct Shop {
    server: Server,
    /// Acme's token, which may manage and consume.
    acme: String,
}

impl Shop {
    fn open() -> Self {
        let server = Server::start(CONFIG);
        for name in ["acme", "globex"] {
            let settings = json!({"topics": ["events"], "match": {"customer": name}, "max_attempts": 1});
            server.put(&format!("/v1/subscriptions/ep-{name}")).token("ops").json(settings).ok();
        }
        let own = ["ep-acme*"];
        let scopes = json!({"manage": own, "consume": own, "subscribe": ["events"], "match": {"customer": "acme"}});
        Self { acme: issue(&server, "ops", scopes), server }
    }

    fn publish(&self, customer: &str, count: u64) -> Vec<Value> {
        let events = vec![json!({"data": {"for": customer}, "attributes": {"customer": customer}}); count as usize];
        let answer = self.server.post("/v1/topics/events/batch").token("ops").json(json!({"events": events})).ok();
        answer["ids"].as_array().unwrap().clone()
    }

    /// `route` is a method and a path below `/v1/subscriptions`.
    fn by(&self, token: &str, route: &str, body: Value) -> Request {
        let (method, path) = route.split_once(' ').unwrap();
        let request = self.server.request(method, &format!("/v1/subscriptions{path}")).token(token);
        if body.is_null() { request } else { request.json(body) }
    }

    fn acme(&self, route: &str, body: Value) -> Request {
        self.by(&self.acme, route, body)
    }

    /// Pulls and acknowledges until nothing is left, and says whose each event was.
    fn drain(&self, name: &str) -> Vec<Value> {
        let mut customers = Vec::new();
        until("an empty backlog", || {
            let answer = self.acme(&format!("POST /{name}/pull"), json!({})).ok();
            let events = answer["events"].as_array().unwrap();
            customers.extend(events.iter().map(|event| event["data"]["for"].clone()));
            self.acme(&format!("POST /{name}/ack"), json!({"receipts": receipts(events)})).ok();
            let status = self.by("ops", &format!("GET /{name}"), Value::Null).ok();
            status["ledger"]["lag"] == 0 && status["ledger"]["pending"] == 0 && status["repairs"] == json!([])
        });
        customers
    }
}

#[track_caller]
fn assert_nothing_of_globex(answer: &Value) {
    match answer {
        Value::Object(fields) => fields.values().for_each(assert_nothing_of_globex),
        Value::Array(items) => items.iter().for_each(assert_nothing_of_globex),
        Value::String(text) => assert!(!text.contains("globex"), "{text}"),
        other => assert!(other.as_u64().is_none_or(|count| !(THEIRS..=2 * THEIRS + 10).contains(&count)), "{other}"),
    }
}

#[test]
fn no_setting_seek_or_replay_brings_anothers_event() {
    let shop = Shop::open();
    let theirs = shop.publish("globex", THEIRS);
    shop.publish("acme", 1);
    for wider in [json!("globex"), json!(["acme", "globex"]), json!("*"), json!("acme*")] {
        for route in ["PATCH /ep-acme", "PUT /ep-acme", "PUT /ep-acme-2"] {
            let detail = shop.acme(route, json!({"topics": ["events"], "match": {"customer": wider}})).refused(403);
            assert!(detail.starts_with("match: "), "{detail}");
        }
    }
    let twice = json!({"match": {"customer": "acme", "Customer": "globex"}});
    assert!(matches!(shop.acme("PATCH /ep-acme", twice).send().status, 403 | 422));
    for topics in [json!(["payroll"]), json!("payroll"), json!(["events", "forebay.findings"]), json!(["no-such"])] {
        assert!(shop.acme("PATCH /ep-acme", json!({"topics": topics})).refused(403).starts_with("topics: "));
    }

    // What it leaves out of the token's match is filled in.
    shop.acme("PATCH /ep-acme", json!({"match": null, "filter": "true"})).ok();
    let made = shop.acme("PUT /ep-acme-2", json!({"topics": ["events"], "start": "earliest"})).ok();
    assert_eq!(
        (&made["settings"]["match"], &made["settings"]["monitored"]),
        (&json!({"customer": "acme"}), &json!(false))
    );
    assert_eq!([shop.drain("ep-acme"), shop.drain("ep-acme-2")], [["acme"], ["acme"]]);

    assert_nothing_of_globex(&shop.acme("POST /ep-acme/seek", json!({"to": "earliest"})).ok());
    assert_eq!(shop.drain("ep-acme"), ["acme"]);
    shop.acme("POST /ep-acme/seek", json!({"id": theirs[0]})).refused(403);
    assert_eq!(shop.acme("POST /ep-acme/replay", json!({"ids": theirs})).ok()["replayed"], 0);
    let probe = json!({"since": "1h", "filter": "data['for'] == 'globex'", "dry_run": true});
    assert_eq!(shop.acme("POST /ep-acme/replay", probe).ok()["selected"], 0);
    assert_eq!(shop.acme("POST /ep-acme/replay", json!({"since": "1h"})).ok()["replayed"], 1);
    assert_eq!(shop.drain("ep-acme"), ["acme"]);

    let parked = |id: &str| shop.acme("POST /ep-acme/park", json!({"id": id})).refused(404).replace(id, "ID");
    assert_eq!(parked(theirs[0].as_str().unwrap()), parked("0000000000-999"));
}

#[test]
fn no_answer_has_anothers_name_or_count() {
    let shop = Shop::open();
    shop.by("ops", "POST /ep-acme/pause", Value::Null).ok();
    shop.publish("globex", THEIRS);
    shop.publish("acme", 2);
    let sought = shop.acme("POST /ep-acme/seek", json!({"to": "latest"})).ok();
    assert_eq!(sought["skipped"], 2);
    shop.acme("POST /ep-acme/resume", Value::Null).ok();
    shop.publish("globex", THEIRS);
    until_seen(
        "the filtered",
        || shop.by("ops", "GET /ep-acme", Value::Null).ok(),
        |it| it["ledger"]["filtered"] == 2 * THEIRS,
    );
    // Its audit entry concerns the topic, and so every timeline on it.
    shop.server.request("PATCH", "/v1/topics/events").token("ops").json(json!({"retention": "1d"})).send();

    for token in [&shop.acme, "of-the-file"] {
        let status = shop.by(token, "GET /ep-acme", Value::Null).ok();
        assert_eq!((&status["ledger"]["received"], &status["ledger"]["filtered"]), (&json!(2), &json!(0)), "{status}");
        let timeline = shop.by(token, "GET /ep-acme/timeline", Value::Null).ok();
        let sum =
            |name: &str| timeline["points"].as_array().unwrap().iter().filter_map(|it| it[name].as_u64()).sum::<u64>();
        assert_eq!((sum("received"), sum("filtered"), &timeline["notes"]), (2, 0, &json!([])), "{timeline}");
        shop.by(token, "GET /ep-acme/lab", Value::Null).refused(403);
        for path in
            ["/v1/findings", "/v1/topics", "/v1/topics/events", "/v1/topics/events/events", "/v1/audit", "/metrics"]
        {
            shop.server.get(path).token(token).refused(403);
        }
        assert_nothing_of_globex(&shop.server.get("/console/token").token(token).ok());
    }
    for (route, body) in [
        ("GET ", Value::Null),
        ("GET ?limit=1", Value::Null),
        ("GET ?search=globex", Value::Null),
        ("GET ?topic=events&limit=1&after=ep-acme", Value::Null),
        ("POST /ep-acme/pause", Value::Null),
        ("POST /ep-acme/resume", Value::Null),
        ("PATCH /ep-acme", json!({"order_by": "none"})),
    ] {
        let answer = shop.acme(route, body).ok();
        assert_nothing_of_globex(&answer);
        assert!(answer["next"].is_null() && answer["total"].is_null(), "{route}: {answer}");
    }
    assert_eq!(shop.acme("GET ?limit=1", Value::Null).ok()["subscriptions"][0]["name"], "ep-acme");
}

#[test]
fn rates_count_only_its_own_events() {
    let shop = Shop::open();
    shop.by("ops", "PATCH /ep-acme", json!({"match": null, "filter": "attributes.customer == 'acme'"})).ok();
    let token = issue(&shop.server, "ops", json!({"consume": ["ep-acme"]}));
    let rates = |token| {
        let status = shop.by(token, "GET /ep-acme", Value::Null).ok();
        ["publish_rate", "finish_rate"].map(|rate| status[rate].as_f64().unwrap())
    };
    until("the operator to see a rate", || !shop.publish("globex", THEIRS).is_empty() && rates("ops")[1] > 0.0);
    assert_eq!(rates(&token)[1], 0.0);
}

#[test]
fn no_refusal_tells_whether_another_exists() {
    let shop = Shop::open();
    for route in ["GET /NAME", "PATCH /NAME", "DELETE /NAME", "POST /NAME/pull", "POST /NAME/test"] {
        let refusal = |name| shop.acme(&route.replace("NAME", name), Value::Null).refused(403).replace(name, "NAME");
        assert_eq!(refusal("ep-globex"), refusal("ep-nobody"));
    }
    let near = json!({"consume": ["ep-globe"], "publish": ["events*", "!events-globex"]});
    let near = issue(&shop.server, "ops", near);
    assert_eq!(shop.by(&near, "GET /ep-globe", Value::Null).refused(404), "there is no subscription named ep-globe");
    assert!(shop.by("ops", "GET /ep-globe", Value::Null).refused(404).contains("did you mean ep-globex"));
    assert!(shop.acme("GET /ep-acmee", Value::Null).refused(404).contains("did you mean ep-acme"));
    let publish = |token, topic| shop.server.post(&format!("/v1/topics/{topic}/events")).token(token);
    assert_eq!(publish(&near, "events-globe").refused(404), "there is no topic named events-globe");

    shop.by("ops", "PATCH /ep-globex", json!({"max_backlog": 1})).ok();
    shop.publish("globex", 1);
    let blocked = |token| publish(token, "events").header("forebay-attr-customer", "globex").refused(429);
    assert!(blocked("ops").contains("ep-globex") && !blocked(&near).contains("globex"));

    shop.by("ops", "PUT /globex-retries", json!({"topics": ["failed"], "dead_letter_topic": "events"})).ok();
    let detail = shop.by("platform", "PATCH /ep-acme", json!({"dead_letter_topic": "failed"})).refused(422);
    assert!(detail.contains("dead_letter_topic: clashes") && !detail.contains("globex"), "{detail}");
}

#[test]
fn manage_sets_nothing_that_names_a_resource_or_holds_others_up() {
    let shop = Shop::open();
    certificate(shop.server.folder(), "ca");
    let refused = |token: &str, key: &str, settings: Value| {
        let detail = shop.by(token, "PATCH /ep-acme", settings).refused(403);
        assert!(detail.starts_with(&format!("{key}: the token ")), "{detail}");
        detail
    };
    for token in [&shop.acme, "platform"] {
        let files = ["ca.pem", "none.pem"].map(|file| refused(token, "target_ca", json!({"target_ca": file})));
        assert_eq!(files[0], files[1]);
        refused(token, "group", json!({"group": "ep-globex"}));
        refused(token, "profile", json!({"profile": "internal"}));
        refused(token, "history", json!({"history": 1}));
        refused(token, "log_deliveries", json!({"log_deliveries": true}));
        refused(token, "dead_letter_topic", json!({"dead_letter_topic": "events-globex"}));
        refused(token, "topics", json!({"topics": ["forebay.findings"]}));
    }
    refused("platform", "overflow", json!({"max_backlog": 1}));
    shop.by("platform", "PATCH /ep-acme", json!({"max_backlog": 9, "overflow": "drop-oldest", "labels": {"a": "b"}}))
        .ok();
    for token in [&shop.acme, "platform"] {
        refused(token, "overflow", json!({"overflow": "block"}));
        refused(token, "overflow", json!({"overflow": null}));
    }
    for (key, value) in [("labels", json!({"a": "c"})), ("max_backlog", Value::Null), ("concurrency", json!(100_000))] {
        refused(&shop.acme, key, json!({key: value}));
    }

    // A PUT replaces the keys that are the customer's, and no others. Those may be restated.
    shop.acme("PATCH /ep-acme", json!({"filter": "true"})).ok();
    let replaced = json!({"topics": ["events"], "overflow": "drop-newest", "max_backlog": 9, "target_ca": null});
    let settings = shop.acme("PUT /ep-acme", replaced).ok()["settings"].take();
    let kept = ["labels", "max_backlog", "max_attempts", "filter"].map(|key| settings[key].clone());
    assert_eq!(kept, [json!({"a": "b"}), json!(9), json!(1), Value::Null]);
    assert!(shop.acme("PATCH /ep-acme", json!({"targt": "x"})).refused(422).contains("did you mean"));
}

#[test]
fn a_name_within_manage_is_not_enough_if_it_takes_other_events() {
    let shop = Shop::open();
    shop.by("ops", "PUT /ep-acme-all", json!({"topics": ["events"]})).ok();
    shop.by("ops", "PUT /ep-acme-pay", json!({"topics": ["payroll"], "match": {"customer": "acme"}})).ok();
    let scopes = json!({"manage": ["ep-acme*"], "subscribe": ["events"], "match": {"customer": "acme"}});
    let token = issue(&shop.server, "ops", scopes);
    for name in ["ep-acme-all", "ep-acme-pay"] {
        for route in ["GET /N", "PUT /N", "PATCH /N", "DELETE /N", "POST /N/pause", "POST /N/replay", "GET /N/attempts"]
        {
            let detail = shop.by(&token, &route.replace("/N", &format!("/{name}")), Value::Null).refused(403);
            assert!(detail.contains("takes events beyond"), "{detail}");
        }
    }
    assert_eq!(shop.by(&token, "GET ", Value::Null).ok()["subscriptions"].as_array().unwrap().len(), 1);
}

#[test]
fn a_token_for_a_subscription_that_exists_is_pinned_to_its_match() {
    let shop = Shop::open();
    let ask = |manage: &[&str]| {
        let scopes = json!({"manage": manage, "subscribe": ["events"], "expires_in": "1h"});
        shop.server.post("/v1/tokens").token("platform").json(scopes)
    };
    let issued = ask(&["ep-acme"]).ok();
    assert_eq!((&issued["scopes"]["match"], &issued["warnings"]), (&json!({"customer": "acme"}), &json!([])));
    let token = issued["secret"].as_str().unwrap();
    shop.by(token, "DELETE /ep-acme", Value::Null).ok();
    shop.by(token, "PUT /ep-acme", json!({"topics": ["events"], "match": {"customer": "globex"}})).refused(403);
    shop.by(token, "PUT /ep-acme", json!({"topics": ["events"], "match": {"type": "order.*"}})).ok();
    assert!(ask(&["ep-acme", "ep-globex"]).refused(422).starts_with("match: "));
    assert!(ask(&["ep-new"]).ok()["warnings"][0].as_str().unwrap().contains("every event"));
    shop.by("ops", "PATCH /ep-globex", json!({"filter": "data.for == 'globex'"})).ok();
    assert!(ask(&["ep-globex"]).refused(422).contains("has a filter"));
}

#[test]
fn the_operators_headers_do_not_follow_a_customers_new_target() {
    let (shop, ours, theirs) = (Shop::open(), Target::start(), Target::start());
    let moving = |route: &str, mut keys: Value| {
        (keys["topics"], keys["target"]) = (json!(["events"]), json!(theirs.url));
        shop.acme(route, keys)
    };
    shop.by("ops", "PATCH /ep-acme", json!({"target": ours.url, "profile": "internal"})).ok();
    for route in ["PATCH /ep-acme", "PUT /ep-acme"] {
        assert!(moving(route, json!({})).refused(403).starts_with("target: "));
    }
    shop.by("ops", "PATCH /ep-acme", json!({"profile": null, "headers": {"X-Gateway": "ours"}})).ok();
    shop.acme("PATCH /ep-acme", json!({"target": ours.url})).ok();
    moving("PATCH /ep-acme", json!({"headers": {"Other": "theirs"}})).refused(403);
    moving("PUT /ep-acme", json!({})).ok();
}

#[test]
fn a_customer_neither_writes_to_the_dead_letter_topic_nor_changes_the_operators_bound() {
    let shop = Shop::open();
    let keys = json!({"dead_letter_topic": "failed", "max_backlog": 9, "overflow": "drop-oldest"});
    shop.by("ops", "PATCH /ep-acme", keys).ok();
    let redrive = shop.acme("POST /ep-acme/dead-letters/redrive", json!({"ids": ["x-1"], "data": 1}));
    assert!(redrive.refused(403).contains("dead_letter_topic"));

    assert_eq!(shop.acme("PUT /ep-acme", json!({"topics": ["events"]})).ok()["settings"]["overflow"], "drop-oldest");
    shop.by("ops", "PATCH /ep-acme", json!({"overflow": "block"})).ok();
    shop.acme("PATCH /ep-acme", json!({"overflow": "drop-oldest"})).refused(403);
}

#[test]
fn a_test_delivery_is_signed_and_guarded_and_leaves_no_trace() {
    let (target, (release, released)) = (Target::start(), std::sync::mpsc::channel::<()>());
    let server = Server::start(&subscription("pulled", "t", ""));
    let settings =
        json!({"topics": ["t"], "target": target.url, "signing_secret": format!("whsec_{}", "a".repeat(32))});
    server.put("/v1/subscriptions/s").json(settings).ok();
    server.act("s", "pause", json!({}));
    assert!(server.cli(&["subscriptions", "test", "s"]).ok().contains("HTTP 204"));
    let push = &target.receives(1)[0];
    assert_eq!((&push.json()["type"], &push.json()["data"]), (&json!("forebay.test"), &json!({"subscription": "s"})));
    assert!(push.header("webhook-signature").starts_with("v1,") && push.header("webhook-id").starts_with("test-"));

    let released = parking_lot::Mutex::new(released);
    target.respond(move |_| released.lock().recv().map_or(204, |()| 500));
    std::thread::scope(|threads| {
        let first = threads.spawn(|| server.cli(&["subscriptions", "test", "s"]));
        target.receives(2);
        assert!(server.post("/v1/subscriptions/s/test").refused(409).contains("under way"));
        release.send(()).unwrap();
        let failed = first.join().unwrap();
        assert!(failed.code == 1 && failed.stdout.contains("HTTP 500"), "{}", failed.stdout);
    });
    assert_eq!(
        (&server.status("s")["ledger"]["received"], &server.status("s")["last_error"]),
        (&json!(0), &Value::Null)
    );
    server.post("/v1/subscriptions/pulled/test").refused(409);
    server.post("/v1/subscriptions/s/test").json(json!({"data": 1})).refused(400);

    let by_name = target.url.replace("127.0.0.1", "localhost");
    server.put("/v1/subscriptions/s").json(json!({"topics": ["t"], "target": by_name})).ok();
    assert!(server.reload("[server]\ntarget_networks = [\"public\"]"));
    assert_eq!(server.act("s", "test", json!({}))["cause"], "forbidden-address");
    assert_eq!(target.pushes().len(), 2);
}
