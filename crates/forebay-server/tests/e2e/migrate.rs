//! Moving an embedded store to PostgreSQL.

use crate::harness::*;

const RETRYING: &str =
    "order_by = \"none\"\nmax_attempts = 2\nretry_delay = \"1h\"\nmax_retry_delay = \"1h\"\nbackoff = \"constant\"";

fn migrate(server: &Server, store: &Store) -> Ran {
    server.cli(&["migrate", "--to", &store.url])
}

fn launch_on(server: &mut Server, store: &Store) {
    server.env.push(("FOREBAY_STORE".into(), store.url.clone()));
    server.launch();
}

fn publish_once(server: &Server) -> Value {
    server.post("/v1/topics/t/events").header("idempotency-key", "once").json(json!({"n": 100})).ok()["id"].take()
}

#[test]
fn a_store_moves_whole() {
    let (store, mut server) = (Store::postgres(), Server::start(&subscription("s", "t", RETRYING)));
    server.put("/v1/topics/t").json(json!({"backend": "embedded", "retention": "30d"})).ok();
    server.put("/v1/subscriptions/made").json(json!({"topics": ["t"], "max_attempts": 7})).ok();
    let ids = server.publish_numbers("t", 0..12, 3);
    let taken = server.take("s", 6);
    server.ack("s", &taken[..2]);
    server.nack("s", &taken[2..3], "later");
    for id in &ids[3..5] {
        server.act("s", "park", json!({"id": id}));
    }
    server.act("s", "dead-letters/redrive", json!({"ids": [ids[4]]}));
    server.act("made", "seek", json!({"id": ids[2]}));
    server.act("made", "pause", json!({}));
    let once = publish_once(&server);
    server.post("/v1/topics/t/events").header("forebay-delay", "1h").json(json!({"n": 200})).ok();
    server.restart();

    let look = |server: &Server| {
        until("both to attach", || {
            ["s", "made"].map(|name| server.status(name)["state"].take()) == ["active", "paused"]
        });
        let get = |path: &str, field: &str| server.get(path).ok()[field].take();
        let traces: Vec<_> = ids.iter().map(|id| get(&format!("/v1/topics/t/events/{id}"), "subscriptions")).collect();
        let trace = |of: &Value| json!([of["name"], of["state"], of["attempts"], of["error"], of["history"]]);
        json!({
            "ledgers": [server.status("s")["ledger"]["acked"], server.status("s")["ledger"]["dead"], server.status("made")["ledger"]["skipped"]],
            "received": [server.status("s")["ledger"]["received"], server.status("made")["ledger"]["received"]],
            "settings": [server.status("made")["settings"], get("/v1/topics/t", "settings")["retention"]],
            "published": get("/v1/topics/t", "published"),
            "events": get("/v1/topics/t/events", "events"),
            "traces": traces.iter().flat_map(|all| all.as_array().unwrap().iter().map(trace)).collect::<Vec<_>>(),
            "letters": get("/v1/subscriptions/s/dead-letters", "events"),
            "attempts": get("/v1/subscriptions/s/attempts", "attempts"),
            "audit": get("/v1/audit", "entries"),
        })
    };
    let before = look(&server);
    assert_eq!((&before["ledgers"], before["attempts"].as_array().unwrap().is_empty()), (&json!([2, 1, 2]), false));
    assert!(migrate(&server, &store).stderr.contains("in use by another Forebay"));
    server.stop();
    assert!(migrate(&server, &store).ok().starts_with("Copied 1 topic with 14 events"));
    assert!(migrate(&server, &store).ok().starts_with("Had already copied"));

    launch_on(&mut server, &store);
    assert_eq!(look(&server), before);
    assert!(!server.log().contains("forebay migrate") && !server.log().contains("has moved"));
    assert_eq!((publish_once(&server), &server.get("/v1/topics/t").ok()["backend"]), (once, &json!("store")));
    let mut due = numbers(&server.take("s", 9));
    due.sort_unstable();
    assert_eq!(due, [4, 5, 6, 7, 8, 9, 10, 11, 100]);
    server.settles("s", &[("pending", 10), ("delayed", 1), ("lag", 0)]);
    let points = server.get("/v1/subscriptions/s/timeline").ok()["points"].take();
    assert_eq!(points.as_array().unwrap().iter().map(|point| point["acked"].as_i64().unwrap()).sum::<i64>(), 2);
}

#[test]
fn an_interrupted_copy_keeps_servers_out_and_is_finished_by_running_it_again() {
    const EVENTS: u64 = 12_000;
    let (store, mut server) = (Store::postgres(), Server::start(&subscription("s", "t", "")));
    let mut early = store.server(&subscription("s", "t", ""));
    until("the empty topic to be in use", || early.status("s")["state"] == "active");
    (0..EVENTS).step_by(4000).for_each(|from| drop(server.publish_numbers("t", from..from + 4000, 0)));
    server.stop();
    assert!(migrate(&server, &store).stderr.contains("stop it first"));
    early.stop();

    let fail_past = |seq: u64| {
        store.sql(&format!(
            "ALTER TABLE chunks DROP CONSTRAINT IF EXISTS cut; ALTER TABLE chunks ADD CONSTRAINT cut CHECK (end_seq < {seq}) NOT VALID"
        ))
    };
    fail_past(7000);
    assert_eq!(migrate(&server, &store).code, 1);
    early.launch();
    assert!(early.get("/v1/subscriptions/s").refused(503).contains("forebay migrate"));
    // The embedded store is used once more, so the copy must start over.
    server.launch();
    server.ack("s", &server.take("s", 10));
    server.stop();
    fail_past(11_000);
    assert_eq!(migrate(&server, &store).code, 1);
    let first_row = || store.sql("SELECT xmin FROM chunks WHERE topic = 't' ORDER BY end_seq LIMIT 1");
    let copied_before = first_row();
    fail_past(2 * EVENTS);
    migrate(&server, &store).ok();
    assert_eq!(first_row(), copied_before);

    until("the waiting server to start", || early.get("/v1/subscriptions/s").send().json()["state"] == "active");
    assert_eq!(numbers(&early.drain("s")), Vec::from_iter(10..EVENTS));
}

#[test]
fn a_copy_that_cannot_be_made_is_refused_with_the_reason() {
    let (store, mut server) = (Store::postgres(), Server::start(""));
    server.publish("t", json!({}));
    server.stop();
    let mut other = store.server("");
    other.publish("t", json!({}));
    other.stop();
    for (args, code, why) in [
        (&["--to", &store.url][..], 1, "the topic t has had events"),
        (&["--to", &store.url, "--data-dir", "nowhere"], 1, "holds no embedded store"),
        (&["--to", "redis://127.0.0.1:1"], 2, "only to PostgreSQL"),
        (&["--to", "postgres://me:hunter2@127.0.0.1:1/shop"], 1, "127.0.0.1:1"),
    ] {
        let ran = server.cli(&[&["migrate"], args].concat());
        assert!(ran.code == code && ran.stderr.contains(why) && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
    server.write("store-url", &store.url);
    let ran = run(server.command(&["migrate"]).env("FOREBAY_STORE_FILE", "store-url"), b"");
    assert!(ran.stderr.contains("the topic t has had events"), "{ran:?}");
    other.launch();
    assert_eq!(other.get("/readyz").send().status, 200);
}
