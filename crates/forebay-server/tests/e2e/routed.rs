//! Subscriptions with a `match`, which sleep while they have no work, on the embedded store and on PostgreSQL.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::*;

macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[test]
            fn embedded() {
                super::$test(&Server::start);
            }

            #[test]
            fn postgres() {
                let store = Store::postgres();
                super::$test(&|config| store.server(config));
            }
        }
    )*};
}

type Start<'a> = &'a dyn Fn(&str) -> Server;

on_both_stores!(
    each_gets_its_own_events_through_sleeps_and_crashes,
    a_late_one_finds_its_old_events_and_a_new_match_judges_only_new_ones,
    a_seek_skips_only_matches,
    a_failing_one_sleeps_between_tries_and_its_findings_come_and_go,
    sleepers_hold_up_no_trimming_and_lose_only_their_own_events,
    a_sleeper_can_be_pulled_paused_and_traced,
);

fn customers(target: &Target, count: usize, keys: &str) -> String {
    let table = |n| target.subscription(&format!("c{n}"), "t", &format!("match = {{ customer = \"{n}\" }}\n{keys}"));
    (0..count).map(table).collect()
}

fn publish(server: &Server, customers: impl IntoIterator<Item = usize>) -> Vec<String> {
    let event = |n: usize| json!({"data": {"n": n}, "key": "k", "attributes": {"customer": n.to_string()}});
    server.publish_batch("t", customers.into_iter().map(event))
}

fn metric(server: &Server, series: &str) -> f64 {
    let text = server.get("/metrics").send().text();
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()).expect(series)
}

fn all_sleep(server: &Server) {
    until_seen("all to sleep", || metric(server, "forebay_subscriptions_awake"), |awake| *awake == 0.0);
}

fn set(server: &Server, name: &str, settings: Value) -> Value {
    server.request("PATCH", &format!("/v1/subscriptions/{name}")).json(settings).ok()
}

fn each_gets_its_own_events_through_sleeps_and_crashes(start: Start) {
    let target = Target::start();
    let mut server = start(&customers(&target, 120, ""));
    let mut sent = BTreeSet::new();
    for round in 0..4 {
        let customers = Vec::from_iter((0..240).map(|n| n % 80 + round));
        sent.extend(publish(&server, customers.clone()).into_iter().zip(customers.iter().map(|n| format!("c{n}"))));
        if round % 2 == 0 { server.crash_and_restart() } else { all_sleep(&server) }
    }
    for (name, acked) in [("c0", 3), ("c40", 12), ("c82", 3), ("c119", 0)] {
        let status = server.settles(name, &[("received", 960), ("acked", acked), ("filtered", 960 - acked)]);
        assert_eq!((&status["state"], &status["ledger"]["exact"]), (&json!("active"), &json!(true)));
    }
    let delivery = |push: Push| (push.header("forebay-id").to_owned(), push.header("forebay-subscription").to_owned());
    until("every event", || BTreeSet::from_iter(target.accepted().into_iter().map(delivery)) == sent);

    all_sleep(&server);
    let pushes = target.pushes().len();
    server.restart();
    server.settles("c119", &[("received", 960), ("filtered", 960)]);
    publish(&server, [119]);
    server.settles("c119", &[("acked", 1)]);
    assert_eq!((target.pushes().len(), &server.status("c40")["ledger"]["filtered"]), (pushes + 1, &json!(949)));
}

fn a_late_one_finds_its_old_events_and_a_new_match_judges_only_new_ones(start: Start) {
    let (target, server) = (Target::start(), start(""));
    publish(&server, (0..3000).map(|n| n % 1000));
    set(&server, "s", json!({"topics": ["t"], "target": target.url, "match": {"customer": "7"}}));
    set(&server, "new", json!({"topics": ["t"], "target": target.url, "match": {"customer": "7"}, "start": "latest"}));
    server.settles("s", &[("received", 3000), ("acked", 3), ("filtered", 2997)]);
    publish(&server, [8, 8]);
    all_sleep(&server);

    set(&server, "s", json!({"match": {"customer": "8"}}));
    publish(&server, [7, 8]);
    server.settles("s", &[("received", 3004), ("acked", 4), ("filtered", 3000)]);
    server.settles("new", &[("received", 4), ("acked", 1), ("filtered", 3)]);
    all_sleep(&server);

    server.act("s", "seek", json!({"to": "earliest"}));
    server.settles("s", &[("received", 6008), ("acked", 10), ("lag", 0)]);
    publish(&server, [1, 2]);
    all_sleep(&server);
    assert_eq!(server.act("s", "seek", json!({"to": "latest"}))["skipped"], 0);

    set(&server, "s", json!({"match": null}));
    publish(&server, [1]);
    server.settles("s", &[("received", 6011), ("acked", 11)]);
    set(&server, "s", json!({"topics": ["other"], "match": {"customer": "1"}}));
    all_sleep(&server);
    server.publish_batch("other", [json!({"data": 1, "attributes": {"customer": "1"}}), json!({"data": 2})]);
    server.settles("s", &[("received", 6013), ("acked", 12), ("lag", 0)]);
}

fn a_seek_skips_only_matches(start: Start) {
    let server = start("");
    set(&server, "s", json!({"topics": ["t"], "match": {"customer": "1"}}));
    server.act("s", "pause", json!({}));
    publish(&server, [0, 1, 0, 0, 1, 0, 1, 0]);
    assert_eq!(server.act("s", "seek", json!({"to": "latest"}))["skipped"], 3);
    server.settles("s", &[("received", 8), ("skipped", 3), ("filtered", 5)]);
}

fn a_failing_one_sleeps_between_tries_and_its_findings_come_and_go(start: Start) {
    let (target, is_down) = (Target::start(), Arc::new(AtomicBool::new(true)));
    let answer = is_down.clone();
    target.respond(move |push| {
        if push.n() == 1 {
            400
        } else if answer.load(Ordering::Relaxed) {
            503
        } else {
            204
        }
    });
    let keys =
        "breaker_threshold = 2\nbreaker_reset = \"1h\"\nretry_delay = \"300ms\"\nmax_attempts = 1\nmonitored = false";
    let mut server = start(&format!("[server]\nrate_window = \"2s\"\n{}", customers(&target, 3, keys)));
    publish(&server, [0, 0, 0, 1]);
    let open = until_some("the breaker to open", || server.finding("breaker-open", "c0"));
    let letters = until_some("the dead letter", || server.finding("dead-letters", "c1"));
    assert_eq!((&open["monitored"], &letters["monitored"]), (&json!(false), &json!(false)));
    all_sleep(&server);

    // An event that wakes it must find the breaker as it was.
    let tries = target.pushes().len();
    publish(&server, [0]);
    all_sleep(&server);
    let status = server.settles("c0", &[("received", 5), ("filtered", 1), ("pending", 1), ("lag", 3)]);
    assert_eq!((&status["circuit_state"], target.pushes().len()), (&json!("open"), tries));
    assert_eq!(metric(&server, "forebay_unmonitored_lag") + metric(&server, "forebay_unmonitored_pending"), 4.0);
    assert_eq!(metric(&server, "forebay_unmonitored_failed_tries_total"), tries as f64);
    assert_eq!(metric(&server, r#"forebay_unmonitored_findings{code="dead-letters",severity="warning"}"#), 1.0);
    assert!(!server.get("/metrics").send().text().contains("\"c0\""));
    assert_eq!(server.get("/readyz").ok()["checks"]["subscriptions"]["total"], 0);

    is_down.store(false, Ordering::Relaxed);
    server.act("c0", "resume", json!({}));
    server.settles("c0", &[("acked", 4)]);
    until("the finding to clear", || server.finding("breaker-open", "c0").is_none());

    server.restart();
    until_some("the dead letter's finding after a restart", || server.finding("dead-letters", "c1"));
    server.delete("/v1/subscriptions/c1/dead-letters").ok();
    until("that finding to clear", || server.finding("dead-letters", "c1").is_none());
    let told = || {
        let events = server.get("/v1/topics/forebay.findings/events?limit=1000").ok()["events"].take();
        let letters = events.as_array().unwrap().iter().filter(|event| event["data"]["code"] == "dead-letters");
        Vec::from_iter(letters.map(|event| event["data"]["active"] == true))
    };
    assert_eq!(until_seen("the clear", told, |told| told.last() == Some(&false)), [true, false]);
}

fn sleepers_hold_up_no_trimming_and_lose_only_their_own_events(start: Start) {
    let target = Target::start();
    let server = start(&customers(&target, 3, ""));
    server.put("/v1/topics/t").json(json!({"max_events": 10})).ok();
    publish(&server, [9; 500]);
    until("the topic to be trimmed", || server.get("/v1/topics/t").ok()["events"].as_u64() < Some(500));

    server.act("c1", "pause", json!({}));
    publish(&server, [9, 1, 9, 9]);
    all_sleep(&server);
    server.delete("/v1/topics/t").send();
    server.settles("c0", &[("received", 504), ("filtered", 504), ("lost", 0)]);
    server.settles("c1", &[("received", 504), ("filtered", 503), ("lost", 1)]);
    publish(&server, [0, 9]);
    server.settles("c0", &[("received", 506), ("acked", 1)]);
}

fn a_sleeper_can_be_pulled_paused_and_traced(start: Start) {
    let table = |n| subscription(&format!("c{n}"), "t", &format!("match = {{ customer = \"{n}\" }}"));
    let mut server = start(&(0..110).map(table).collect::<String>());
    let ids = publish(&server, [0, 1, 2, 1]);
    assert_eq!(server.status("c5")["ledger"]["received"], 4);
    all_sleep(&server);
    let traced = server.get(&format!("/v1/topics/t/events/{}", ids[1])).ok()["subscriptions"].take();
    assert_eq!(
        (traced.as_array().unwrap().len(), &traced[0]["name"], &traced[0]["state"]),
        (1, &json!("c1"), &json!("lag"))
    );
    assert_eq!(numbers(&server.drain("c1")), [1, 1]);

    let paused = server.act("c7", "pause", json!({}));
    assert_eq!(
        (&paused["state"], &paused["ledger"]["filtered"], &paused["ledger"]["exact"]),
        (&json!("paused"), &json!(4), &json!(true))
    );
    server.crash_and_restart();
    until("the pause", || server.status("c7")["state"] == "paused");
    publish(&server, [7]);
    assert!(server.pull("c7", json!({})).is_empty());
    server.act("c7", "resume", json!({}));
    assert_eq!((numbers(&server.drain("c7")), numbers(&server.drain("c2"))), (vec![7], vec![2]));
}

#[test]
fn a_topic_that_only_sleepers_read_keeps_nothing_past_its_retention() {
    let target = Target::start();
    let server = Server::start(&format!("[topics.t]\nretention = \"1s\"\n{}", customers(&target, 3, "")));
    publish(&server, [9, 9]);
    until("the events to go", || server.get("/v1/topics/t").ok()["events"] == 0);
    server.settles("c2", &[("filtered", 2), ("lost", 0)]);
}

#[test]
fn a_reload_changes_sleepers_and_orphans_one_with_just_its_own_backlog() {
    let (old, new) = (Target::start(), Target::start());
    let server = Server::start(&customers(&old, 3, ""));
    publish(&server, [0, 9, 9]);
    server.settles("c0", &[("acked", 1)]);
    all_sleep(&server);
    assert!(server.reload(&customers(&new, 2, "")));
    publish(&server, [0]);
    server.settles("c0", &[("acked", 2)]);
    assert_eq!((old.pushes().len(), new.pushes().len()), (1, 1));
    assert_eq!(server.settles("c2", &[("filtered", 3), ("lag", 1)])["state"], "orphaned");
}

fn listed(server: &Server, query: &str) -> Vec<String> {
    let (mut names, mut after) = (Vec::new(), String::new());
    loop {
        let page = server.get(&format!("/v1/subscriptions?{query}{after}")).ok();
        names
            .extend(page["subscriptions"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()));
        let Some(next) = page["next"].as_str() else { return names };
        after = format!("&after={next}");
    }
}

#[test]
fn the_list_is_paged_and_narrowed() {
    let table = |n: usize| {
        let keys =
            format!("match = {{ customer = \"{n}\" }}\nlabels = {{ tier = \"{}\", team = \"a:{}\" }}", n % 2, n % 3);
        subscription(&format!("Ep-{n:04}"), if n == 5 { "u" } else { "t" }, &keys)
    };
    let server = Server::start(&(0..1100).map(table).collect::<String>());
    let named = |numbers: &[usize]| Vec::from_iter(numbers.iter().map(|n| format!("Ep-{n:04}")));
    let all = named(&Vec::from_iter(0..1100));
    assert_eq!((listed(&server, ""), listed(&server, "limit=550")), (all.clone(), all));
    assert_eq!(listed(&server, "limit=2&label=tier:1&label=team:a:0&search=ep-000"), named(&[3, 9]));
    assert_eq!(listed(&server, "topic=u"), named(&[5]));
    server.act("Ep-0700", "pause", json!({}));
    assert_eq!(listed(&server, "limit=1&state=paused"), named(&[700]));
    let topic = server.get("/v1/topics/t").ok();
    assert_eq!((topic["subscriptions"].as_array().unwrap().len(), &topic["subscription_count"]), (1000, &json!(1099)));

    set(&server, "made", json!({"topics": ["t"], "labels": {"tier": "gold", "team": "b"}}));
    assert_eq!(
        set(&server, "made", json!({"labels": {"tier": null, "zone": 1}}))["settings"]["labels"],
        json!({"team": "b", "zone": "1"})
    );
    assert_eq!(
        (listed(&server, "label=tier:gold").len(), listed(&server, "label=zone:1")),
        (0, vec!["made".to_owned()])
    );
    for (query, cause) in
        [("limit=0", "limit"), ("label=tier", "NAME:VALUE"), ("state=pasued", "paused"), ("lable=a:b", "label")]
    {
        assert!(server.get(&format!("/v1/subscriptions?{query}")).refused(400).contains(cause), "{query}");
    }
    let wrong = json!({"topics": ["t"], "labels": {"a:b": "c"}});
    assert!(server.put("/v1/subscriptions/wrong").json(wrong).refused(422).contains("labels"));
}

#[test]
fn two_servers_share_the_sleepers_and_one_takes_over_the_other() {
    let (store, target) = (Store::postgres(), Target::start());
    let (mut first, second) = (store.server(""), store.server(""));
    for n in 0..12 {
        let settings = json!({"topics": ["t"], "target": target.url, "match": {"customer": n.to_string()}});
        set([&first, &second][n % 2], &format!("c{n:02}"), settings);
    }
    publish(&first, 0..12);
    target.receives(12);
    let all = Vec::from_iter((0..12).map(|n| format!("c{n:02}")));
    for (server, query) in [(&first, "limit=5"), (&second, "limit=5&state=active")] {
        until_seen("the whole list", || listed(server, query), |names| *names == all);
    }
    first.kill();
    publish(&second, 0..12);
    for name in all {
        let ledger = || second.get(&format!("/v1/subscriptions/{name}")).send().json()["ledger"].take();
        until_seen("the heir's acks", ledger, |ledger| ledger["acked"] == 2 && ledger["filtered"] == 22);
    }
}
