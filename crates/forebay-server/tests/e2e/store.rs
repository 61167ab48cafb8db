//! Servers that share a store, and so work as one.

use std::collections::BTreeSet;

use crate::harness::*;

const SHORT_WINDOW: &str = "[server]\nrate_window = \"1s\"\n";
const OWNS: &str = "this server owns the subscription";

fn path(name: &str) -> String {
    format!("/v1/subscriptions/{name}")
}

fn make(server: &Server, name: &str, settings: Value) {
    server.put(&path(name)).json(settings).ok();
}

/// From the list, which unlike a request by name does not make the server look at the store.
fn topic_setting(server: &Server, topic: &str, key: &str) -> Value {
    let topics = server.get("/v1/topics").ok()["topics"].take();
    let found = topics.as_array().unwrap().iter().find(|status| status["name"] == topic);
    found.map_or(Value::Null, |status| status["settings"][key].clone())
}

/// Whether each change of this finding that was published is a raise.
fn published(server: &Server, code: &str, subject: &str) -> Vec<bool> {
    let page = server.get("/v1/topics/forebay.findings/events?limit=1000").send().json();
    let changes = page["events"].as_array().into_iter().flatten().map(|event| &event["data"]);
    changes.filter(|it| it["code"] == code && it["subject"] == subject).map(|it| it["active"] == true).collect()
}

fn what_is_made_through_one_server_outlives_it_and_its_disk(store: Store) {
    let (old_target, target) = (Target::start(), Target::start());
    let (mut first, second) = (store.server(""), store.server(""));
    first.put("/v1/topics/t").json(json!({"retention": "30d"})).ok();
    until("the other to have the topic", || topic_setting(&second, "t", "retention") == "30d");
    make(&first, "s", json!({"topics": ["t"], "target": old_target.url}));
    let changed = second.request("PATCH", &path("s")).json(json!({"target": target.url})).ok();
    assert_eq!(changed["settings"]["target"], target.url);
    make(&first, "paused", json!({"topics": ["t"]}));
    second.act("paused", "pause", json!({}));
    first.stop();
    drop(first);
    second.publish("t", json!({"n": 1}));
    target.receives(1);
    until("the ack", || second.get(&path("s")).send().json()["ledger"]["acked"] == 1);
    let mut second = second;
    second.stop();

    let third = store.server("");
    third.publish("t", json!({"n": 2}));
    third.settles("s", &[("received", 2), ("acked", 2)]);
    assert_eq!((target.pushes().len(), old_target.pushes().len()), (2, 0));
    until("the pause to hold", || third.status("paused")["state"] == "paused");
    let audit = third.get("/v1/audit?subject=s&limit=1").ok();
    assert_eq!(audit["entries"][0]["detail"]["new"], json!({"target": target.url}));
    let older = third.get(&format!("/v1/audit?subject=s&after={}", audit["next"].as_str().unwrap())).ok();
    assert_eq!((older["entries"].as_array().unwrap().len(), &older["next"]), (1, &Value::Null));
    assert_eq!(third.get("/v1/audit?actor=%00").ok()["entries"], json!([]));
    third.get("/v1/audit?after=nonsense").refused(422);
    assert!(third.get("/v1/backup").refused(409).contains("its own tools"));
}

fn changes_through_two_servers_at_once_are_all_kept(store: Store) {
    let (servers, target) = ([store.server(""), store.server("")], Target::start());
    make(&servers[0], "s", json!({"topics": ["t"], "target": target.url, "headers": {"x-first": "1"}}));
    std::thread::scope(|scope| {
        for (index, server) in servers.iter().enumerate() {
            let url = &server.url;
            scope.spawn(move || {
                for n in 0..15 {
                    let change = json!({"headers": {format!("x-{index}-{n}"): "1"}});
                    Request::new("PATCH", url, &path("s")).json(change).ok();
                }
            });
        }
    });
    servers[1].publish("t", json!({"n": 1}));
    let push = target.receives(1).remove(0);
    assert_eq!(push.headers.keys().filter(|name| name.as_str().starts_with("x-")).count(), 31);
}

fn a_deleted_subscription_does_not_come_back(store: Store) {
    let (mut servers, target) = ([store.server(""), store.server("")], Target::start());
    servers[0].publish_numbers("t", 0..3, 0);
    for round in 0..4 {
        let (maker, deleter) = (&servers[round % 2], &servers[round / 2]);
        make(maker, "s", json!({"topics": ["t"], "target": target.url}));
        // Each is a new subscription, which starts afresh.
        deleter.settles("s", &[("received", 3), ("acked", 3)]);
        deleter.delete(&path("s")).ok();
        for server in &servers {
            until("it to be gone", || server.get(&path("s")).send().status == 404);
        }
    }
    servers.iter_mut().for_each(Server::crash_and_restart);
    make(&servers[0], "witness", json!({"topics": ["t"]}));
    servers[1].take("witness", 3);
    servers.iter().for_each(|server| drop(server.get(&path("s")).refused(404)));
    assert_eq!(target.pushes().len(), 12);

    servers[1].delete("/v1/topics/t").ok();
    until("the topic to be gone", || servers[0].get("/v1/topics/t").send().status == 404);
}

fn either_server_tells_what_an_event_went_through(store: Store) {
    let (servers, target) = ([store.server(""), store.server("")], Target::start());
    target.respond(|_| 500);
    make(&servers[0], "s", json!({"topics": ["t"], "target": target.url, "max_attempts": 2, "retry_delay": "1ms"}));
    let id = servers[1].publish("t", json!({"n": 1}));
    for server in &servers {
        server.settles("s", &[("dead", 1)]);
        let trace = server.get(&format!("/v1/topics/t/events/{id}")).ok()["subscriptions"][0].take();
        assert_eq!((&trace["state"], trace["history"].as_array().unwrap().len()), (&json!("dead"), 2), "{trace}");
        assert_eq!(server.get("/v1/subscriptions/s/attempts").ok()["attempts"][1]["attempt"], 1);
        let points = server.get("/v1/subscriptions/s/timeline").ok()["points"].take();
        assert_eq!(points.as_array().unwrap().iter().map(|point| point["dead"].as_i64().unwrap()).sum::<i64>(), 1);
        until_some("the finding", || server.finding("dead-letters", "s"));
    }
}

fn a_finding_is_published_once_whoever_sees_it(store: Store) {
    let (mut first, second) = (store.server(SHORT_WINDOW), store.server(SHORT_WINDOW));
    // It never has an event, so its silence has one beginning and no end.
    first.put("/v1/topics/quiet").json(json!({"expect_every": "1s"})).ok();
    make(&first, "s", json!({"topics": ["t"], "max_attempts": 1}));
    first.publish("t", json!({}));
    first.nack("s", &first.take("s", 1), "no");
    for server in [&first, &second] {
        until("each to see the silence", || server.log().contains("topic-quiet"));
    }
    until("the raises", || {
        !published(&second, "dead-letters", "s").is_empty() && !published(&second, "topic-quiet", "quiet").is_empty()
    });
    first.stop();
    until("the heir to see the dead letter", || second.log().contains("dead-letters"));
    second.delete("/v1/subscriptions/s/dead-letters").ok();
    let changes = until_seen("the clear", || published(&second, "dead-letters", "s"), |all| all.last() == Some(&false));
    assert_eq!((changes, published(&second, "topic-quiet", "quiet")), (vec![true, false], vec![true]));
}

#[cfg(feature = "postgres")]
#[test]
fn a_finding_of_a_server_that_has_gone_is_cleared_by_another() {
    let store = Store::postgres();
    let target = Target::down();
    let keys = "breaker_threshold = 1\nbreaker_reset = \"1h\"\nretry_delay = \"1ms\"";
    let config = format!("{SHORT_WINDOW}{}", target.subscription("s", "t", keys));
    let mut first = store.server(&config);
    first.publish("t", json!({"n": 1}));
    until("the raise", || published(&first, "breaker-open", "s") == [true]);
    first.stop();
    target.come_up();
    let heir = store.server(&config);
    until("the clear", || published(&heir, "breaker-open", "s") == [true, false]);
}

fn a_server_waits_for_its_store_and_outlasts_an_outage(store: Store) {
    let (cable, target) = (Cable::lay(&store.url), Target::start());
    let mut server = Server::prepare(&format!("{SHORT_WINDOW}{}", target.subscription("s", "t", "")));
    server.args.extend(["--store".into(), cable.url.clone()]);
    server.launch();
    assert!(server.post("/v1/topics/t/events").json(json!({"n": 0})).refused(503).contains("store"));
    for path in ["/v1/subscriptions", "/v1/subscriptions/s", "/v1/topics"] {
        server.get(path).refused(503);
    }
    assert_eq!(server.get("/readyz").send().status, 503);
    for n in 1..=2 {
        until_some("the finding", || server.finding("backend-down", "store"));
        cable.set_whole(true);
        until("a publish", || server.post("/v1/topics/t/events").json(json!({"n": n})).send().status == 201);
        until("the push", || target.accepted().iter().any(|push| push.n() == n));
        assert_eq!(server.get("/readyz").send().status, 200);
        let outage = [true, false].repeat(n as usize);
        until("the outage to be told", || published(&server, "backend-down", "store") == outage);
        cable.set_whole(false);
    }
    server.put(&path("new")).json(json!({"topics": ["t"]})).refused(503);
}

fn a_restarted_server_takes_its_lease_back_under_a_higher_epoch(store: Store) {
    let target = Target::start();
    let mut server = store.server(&target.subscription("s", "t", ""));
    server.publish("t", json!({"n": 1}));
    server.settles("s", &[("acked", 1)]);
    server.crash_and_restart();
    // It has a new URL, so it would send this to its old one if it took the lease for another server's.
    server.settles("s", &[("acked", 1)]);
    server.publish("t", json!({"n": 2}));
    let epochs: Vec<u64> =
        target.receives(2).iter().map(|push| push.header("forebay-epoch").parse().unwrap()).collect();
    assert!(epochs[0] < epochs[1], "{epochs:?}");
}

#[cfg(feature = "postgres")]
#[test]
fn a_frozen_owner_is_succeeded_and_pushes_nothing_stale_on_waking() {
    let (store, target) = (Store::postgres(), Target::start());
    let frozen = store.server("");
    make(&frozen, "s", json!({"topics": ["t"], "target": target.url}));
    frozen.publish("t", json!({"n": 0}));
    frozen.settles("s", &[("acked", 1)]);
    let heir = store.server("");
    frozen.signal(Signal::STOP);
    heir.publish_numbers("t", 1..4, 1);
    target.receives(4);
    heir.settles("s", &[("acked", 4)]);
    frozen.signal(Signal::CONT);
    frozen.publish("t", json!({"n": 4}));
    until("it to know the heir", || frozen.get(&path("s")).send().json()["ledger"]["acked"] == 5);
    let pushes = target.pushes();
    assert_eq!(Vec::from_iter(pushes.iter().map(Push::n)), [0, 1, 2, 3, 4]);
    assert_ne!(pushes[0].header("forebay-epoch"), pushes[1].header("forebay-epoch"));
}

fn a_definition_that_one_server_cannot_run_is_left_alone_by_it(store: Store) {
    let profile = "[profiles.mine]\nmax_attempts = 9\n";
    let (able, unable) = (store.server(profile), store.server("# no profile"));
    make(&able, "s", json!({"topics": ["t"], "profile": "mine"}));
    unable.logs("which this one cannot run");
    assert!(unable.put(&path("s")).json(json!({"topics": ["t"]})).refused(409).contains("mine"));
    make(&unable, "other", json!({"topics": ["t"]}));
    assert!(unable.reload(profile));
    until("it to be taken up", || unable.get(&path("s")).send().json()["settings"]["max_attempts"] == 9);
}

fn an_owner_that_cannot_run_a_change_leaves_the_subscription_to_another(store: Store) {
    let (old_target, target, unable) = (Target::start(), Target::start(), store.server(""));
    make(&unable, "s", json!({"topics": ["t"], "target": old_target.url}));
    let able = store.server("[profiles.mine]\nmax_attempts = 9\n");
    able.request("PATCH", &path("s")).json(json!({"profile": "mine", "target": target.url})).ok();
    able.logs(OWNS);
    able.publish("t", json!({"n": 1}));
    assert_eq!((target.receives(1).len(), old_target.pushes().len()), (1, 0));
}

fn a_reload_keeps_what_was_stored_under_a_name_that_leaves_the_file(store: Store) {
    let (late, early) = (store.server(&subscription("s", "t", "")), store.server(""));
    make(&early, "s", json!({"topics": ["t"], "max_attempts": 9}));
    assert!(late.reload("# s has moved to HTTP"));
    for server in [&late, &early] {
        until("it to run as stored", || server.get(&path("s")).send().json()["settings"]["max_attempts"] == 9);
    }
}

macro_rules! on_each_store {
    ($($case:ident),*) => {
        on_each_store!(redis "redis": $($case),*);
        on_each_store!(postgres "postgres": $($case),*);
    };
    ($store:ident $feature:literal: $($case:ident),*) => {
        #[cfg(feature = $feature)]
        mod $store {$(
            #[test]
            fn $case() {
                super::$case(super::Store::$store());
            }
        )*}
    };
}

on_each_store!(
    what_is_made_through_one_server_outlives_it_and_its_disk,
    changes_through_two_servers_at_once_are_all_kept,
    a_deleted_subscription_does_not_come_back,
    either_server_tells_what_an_event_went_through,
    a_finding_is_published_once_whoever_sees_it,
    a_server_waits_for_its_store_and_outlasts_an_outage,
    a_restarted_server_takes_its_lease_back_under_a_higher_epoch,
    a_definition_that_one_server_cannot_run_is_left_alone_by_it,
    an_owner_that_cannot_run_a_change_leaves_the_subscription_to_another,
    a_reload_keeps_what_was_stored_under_a_name_that_leaves_the_file
);

#[cfg(feature = "redis")]
#[test]
fn a_store_that_has_lost_its_records_gets_the_files_again() {
    let store = Store::redis();
    let server = store.server(&subscription("declared", "t", ""));
    make(&server, "made", json!({"topics": ["t"]}));
    store.flush_redis();
    server.logs("the store has lost its latest definitions");
    let listed = |server: &Server| {
        let all = server.get("/v1/topics/t").send().json()["subscriptions"].take();
        serde_json::from_value::<BTreeSet<String>>(all).unwrap_or_default()
    };
    for server in [&server, &store.server("")] {
        until_seen("the file's alone", || listed(server), |names| *names == ["declared".to_owned()].into());
    }
}

#[cfg(feature = "redis")]
#[test]
fn a_data_directory_with_its_own_definitions_names_the_command_that_moves_them() {
    let (store, mut server) = (Store::redis(), Server::start(""));
    assert!(!store.server("").log().contains("forebay migrate"));
    make(&server, "s", json!({"topics": ["t"]}));
    assert!(!server.reload(&format!("[server]\nstore = {:?}", store.url)));
    server.restart();
    server.logs("forebay migrate");
    server.get(&path("s")).refused(404);
    assert!(!server.log().contains(OWNS));
}

#[cfg(feature = "redis")]
#[test]
fn servers_without_a_shared_store_say_which_definitions_only_one_has() {
    let broker = Store::redis();
    let config = format!("{SHORT_WINDOW}{}{}", on_broker(&broker.url), subscription("declared", "t", ""));
    let server = Server::start(&config);
    make(&server, "made", json!({"topics": ["t"]}));
    assert_eq!(server.finding("definition-not-shared", "b"), None);
    let other = Server::start(&config);
    let finding = until_some("the finding", || other.finding("definition-not-shared", "b"));
    let what = finding["what"].as_str().unwrap();
    assert!(what.contains("1 other server") && what.ends_with("of the subscription made."), "{what}");
    server.delete(&path("made")).ok();
    until("it to clear", || server.finding("definition-not-shared", "b").is_none());
}

#[test]
fn the_store_is_chosen_by_flag_variable_or_file_and_its_password_is_never_shown() {
    let file = "[server]\nstore = \"r\"\n[backends.r]\nurl = \"redis://:hunter2@127.0.0.1:1\"\n[topics.t]\n";
    let mut server = Server::prepare(&format!("{file}[backends.k]\nurl = \"kafka://127.0.0.1:1\""));
    let backend = |server: &Server, args: &[&str]| {
        let shown = server.cli(&[&["check", "--json"], args].concat()).json();
        assert!(!shown.to_string().contains("hunter2"), "{shown}");
        shown["topics"]["t"]["backend"].clone()
    };
    assert_eq!(backend(&server, &[]), "r");
    server.env.push(("FOREBAY_STORE".into(), "redis://:hunter2@127.0.0.1:2".into()));
    assert_eq!(backend(&server, &[]), "store");
    assert_eq!(backend(&server, &["--store", "embedded"]), "embedded");
    assert!(!server.cli(&["serve", "--help"]).ok().contains("hunter2"));
    for (wrong, why) in [
        ("k", "cannot keep definitions"),
        ("rr", "unknown back end"),
        ("mysql://me:hunter2@127.0.0.1/shop", "expected a URL"),
        ("host=127.0.0.1 password=hunter2", "expected a URL"),
    ] {
        let ran = server.cli(&["check", "--store", wrong]);
        assert!(ran.code == 2 && ran.stderr.contains(why) && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
}
