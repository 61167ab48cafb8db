//! Making, changing and removing topics and subscriptions, over HTTP and through the file.

use crate::harness::*;

const S: &str = "/v1/subscriptions/s";

#[test]
fn put_replaces_settings_patch_changes_some_and_both_keep_the_place() {
    let mut server = Server::start("");
    assert_eq!(server.put(S).json(json!({"topics": ["t"], "max_attempts": 9})).send().status, 201);
    server.publish_numbers("t", 0..3, 0);
    server.ack("s", &server.take("s", 1));
    let replaced = server.put(S).json(json!({"topics": ["t"], "batch_size": 7, "timeout": "1m"})).send();
    assert_eq!((replaced.status, &replaced.json()["settings"]["max_attempts"]), (200, &json!(6)));
    server.request("PATCH", S).json(json!({"timeout": null, "concurrency": 5})).ok();
    server.crash_and_restart();
    let settings = &server.status("s")["settings"];
    assert_eq!(json!([settings["batch_size"], settings["timeout"], settings["concurrency"]]), json!([7, "30s", 5]));
    assert_eq!(numbers(&server.drain("s")), [1, 2]);
}

#[test]
fn wrong_settings_change_nothing_and_name_the_nearest_key() {
    let server = Server::start("");
    assert!(server.put(S).refused(422).contains("topics"));
    assert!(server.put(S).json(json!({"topics": ["t"], "max_atempts": 1})).refused(422).contains("max_attempts"));
    assert!(server.put("/v1/topics/t").json(json!({"retention": "soon"})).refused(422).contains("retention"));
    server.get(S).refused(404);
    server.get("/v1/topics/t").refused(404);
}

#[test]
fn variables_are_expanded_in_the_file_and_never_in_a_request() {
    let target = Target::start();
    let mut server = Server::prepare(&target.subscription("filed", "t", "headers = { X = \"${WORD}-${UNSET|b}\" }"));
    server.env.push(("WORD".into(), "a".into()));
    server.launch();
    server.put(S).json(json!({"topics": ["t"], "target": target.url, "headers": {"X": "${WORD}"}})).ok();
    server.publish("t", json!(1));
    let mut sent: Vec<_> = target.receives(2).iter().map(|push| push.header("x").to_owned()).collect();
    sent.sort();
    assert_eq!(sent, ["${WORD}", "a-b"]);
}

#[test]
fn what_the_file_declares_belongs_to_the_file() {
    let server = Server::start(&(subscription("s", "t", "") + "[topics.t]"));
    for method in ["PUT", "PATCH", "DELETE"] {
        server.request(method, S).json(json!({"topics": ["t"]})).refused(409);
        server.request(method, "/v1/topics/t").refused(409);
    }
}

#[test]
fn a_subscription_that_leaves_the_file_keeps_its_backlog_until_deleted() {
    let config = subscription("s", "t", "max_backlog = 3");
    let mut server = Server::start(&config);
    server.publish_numbers("t", 0..3, 0);
    assert!(server.reload(""));
    server.restart();
    assert_eq!(server.status("s")["state"], "orphaned");
    server.publish_numbers("t", 3..4, 0);
    assert!(server.reload(&config));
    assert_eq!(numbers(&server.drain("s")), [0, 1, 2, 3]);
    assert!(server.reload(""));
    assert_eq!(server.delete(S).send().status, 204);
    server.get(S).refused(404);
    server.delete(S).refused(404);
}

#[test]
fn a_deleted_topics_events_count_as_lost_and_its_ids_are_not_reused() {
    let server = Server::start("");
    assert_eq!(server.put("/v1/topics/t").send().status, 201);
    server.put(S).json(json!({"topics": ["t"]})).ok();
    let old = server.publish_numbers("t", 0..3, 0);
    assert_eq!(server.delete("/v1/topics/t").send().status, 204);
    assert_eq!(server.settles("s", &[("lost", 3)])["losses"][0]["reason"], "trimmed");
    assert!(server.publish_numbers("t", 3..6, 0).iter().all(|id| !old.contains(id)));
    assert_eq!(numbers(&server.take("s", 3)), [3, 4, 5]);
}

#[test]
fn declared_topics_turn_a_slip_into_a_404_with_the_nearest_name() {
    let server = Server::start("[server]\ncreate_topics = \"declared\"\n[topics.orders]");
    assert!(server.post("/v1/topics/ordres/events").refused(404).contains("orders"));
    assert!(server.put(S).json(json!({"topics": ["ordres"]})).refused(404).contains("orders"));
    server.publish("orders", json!(1));
}

#[test]
fn a_pause_holds_deliveries_across_a_crash() {
    let mut server = Server::start(&subscription("s", "t", ""));
    assert_eq!(server.act("s", "pause", json!({}))["state"], "paused");
    server.publish_numbers("t", 0..2, 0);
    server.crash_and_restart();
    assert_eq!(server.status("s")["state"], "paused");
    assert!(server.pull("s", json!({"wait": "100ms"})).is_empty());
    assert_eq!(server.act("s", "resume", json!({}))["state"], "active");
    assert_eq!(numbers(&server.drain("s")), [0, 1]);
}

#[test]
fn a_reload_takes_up_new_settings_and_keeps_the_old_if_they_are_wrong() {
    let (old, new) = (Target::start(), Target::start());
    let server = Server::start(&old.subscription("s", "t", ""));
    assert!(!server.reload(&new.subscription("s", "t", "max_atempts = 2")));
    server.logs("forebay.toml:4");
    server.publish_numbers("t", 0..1, 0);
    server.settles("s", &[("acked", 1)]);
    assert!(server.reload(&(new.subscription("s", "t", "") + "[server]\ndata_dir = \"moved\"")));
    server.logs("data_dir takes effect only after a restart");
    server.publish_numbers("t", 1..2, 0);
    server.settles("s", &[("acked", 2)]);
    assert_eq!([&old, &new].map(|target| Vec::from_iter(target.pushes().iter().map(Push::n))), [[0], [1]]);
}

#[test]
fn a_reload_without_the_file_changes_nothing() {
    let server = Server::start(&subscription("s", "t", ""));
    std::fs::remove_file(server.path("forebay.toml")).unwrap();
    server.signal(Signal::HUP);
    server.logs("the running one stays");
    assert_eq!(server.status("s")["state"], "active");
}

#[test]
fn a_patch_changes_only_the_headers_that_it_names() {
    let (server, target) = (Server::start(""), Target::start());
    server.put(S).json(json!({"topics": ["t"], "target": target.url, "headers": {"A": "1", "B": "1", "C": "1"}})).ok();
    server.request("PATCH", S).json(json!({"headers": {"a": null, "b": "2"}})).ok();
    server.publish("t", json!(1));
    let push = &target.receives(1)[0];
    assert_eq!(["a", "b", "c"].map(|name| push.header(name)), ["", "2", "1"]);
}
