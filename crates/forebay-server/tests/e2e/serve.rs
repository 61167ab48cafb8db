//! Starting, stopping, logging and restoring a server.

use std::net::TcpListener;
use std::sync::mpsc;

use parking_lot::Mutex;

use crate::harness::*;

fn with_args(config: &str, args: &[&str]) -> Server {
    let mut server = Server::prepare(config);
    server.args = args.iter().map(|arg| arg.to_string()).collect();
    server
}

#[test]
fn flags_beat_the_file_and_paths_start_at_the_file() {
    let mut server = with_args("", &["--config", "etc/other.toml"]);
    std::fs::create_dir(server.path("etc")).unwrap();
    server.write("etc/other.toml", "[server]\nlisten = \"127.0.0.1:1\"\ndata_dir = \"filed\"");
    server.launch();
    assert!(server.path("etc/filed/forebay.db").exists() && !server.url.ends_with(":1"));
    server.args.extend(["--data-dir".into(), "flagged".into()]);
    server.restart();
    assert!(server.path("flagged/forebay.db").exists());
}

#[test]
fn a_wrong_file_exits_2_with_its_line_and_the_nearest_name() {
    let ran = Server::prepare("[topics.t]\nretension = \"1d\"").fail_to_launch();
    assert!(ran.code == 2 && ran.stderr.contains("forebay.toml:2") && ran.stderr.contains("retention"), "{ran:?}");
    assert_eq!(with_args("", &["--log-level", "verbose"]).fail_to_launch().code, 2);
}

#[test]
fn a_taken_port_or_data_directory_exits_1_and_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let ran = with_args("", &["--listen", &address]).fail_to_launch();
    assert!(ran.code == 1 && ran.stderr.contains(&format!("cannot listen on {address}")), "{ran:?}");

    let first = Server::start("");
    let ran = first.fail_to_launch();
    assert!(ran.code == 1 && ran.stderr.contains("forebay-data") && ran.stderr.contains("in use"), "{ran:?}");
    first.publish("t", json!(1));
}

#[test]
fn a_damaged_store_is_refused_and_left_as_it_is() {
    let (server, damage) = (Server::prepare(""), "this is no database ".repeat(500));
    std::fs::create_dir(server.path("forebay-data")).unwrap();
    server.write("forebay-data/forebay.db", &damage);
    let ran = server.fail_to_launch();
    assert!(ran.code == 1 && ran.stderr.contains("forebay"), "{ran:?}");
    assert_eq!(std::fs::read_to_string(server.path("forebay-data/forebay.db")).unwrap(), damage);
}

#[test]
fn the_log_is_json_on_request() {
    let mut server = Server::prepare("");
    server.env.push(("FOREBAY_LOG_FORMAT".into(), "json".into()));
    server.launch();
    server.signal(Signal::INT);
    assert_eq!(server.wait(), 0);
    let lines: Vec<Value> = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "stopped" && line["level"] == "INFO"), "{lines:?}");
}

#[test]
fn a_graceful_stop_waits_for_pushes_and_acks_and_ends_waiting_pulls() {
    let target = Target::start();
    let (release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    target.respond(move |_| gate.lock().recv().map_or(204, |()| 204));
    let config = target.subscription("pushed", "t", "timeout = \"5m\"") + &subscription("pulled", "t", "");
    let mut server = Server::start(&(config + "[server]\nshutdown_grace = \"5m\""));
    server.publish_numbers("t", 0..2, 0);
    let held = server.take("pulled", 2);
    target.receives(2);
    std::thread::scope(|scope| {
        // Its ack shows when the pull has begun to wait.
        let waiting = scope.spawn(|| server.pull("pulled", json!({"wait": "5m", "ack": receipts(&held[1..])})));
        server.settles("pulled", &[("acked", 1)]);
        server.signal(Signal::TERM);
        assert!(waiting.join().unwrap().is_empty());
    });
    let ready = server.get("/readyz").send();
    assert_eq!((ready.status, &ready.json()["checks"]["shutting_down"]), (503, &json!(true)));
    assert_eq!(server.ack("pulled", &held)["accepted"], 1);
    drop(release);
    assert_eq!(server.wait(), 0);

    server.launch();
    server.settles("pulled", &[("acked", 2)]);
    server.settles("pushed", &[("acked", 2)]);
    assert_eq!(target.pushes().len(), 2);
}

#[test]
fn a_stop_that_cuts_a_delivery_short_spends_no_attempt() {
    let mut server =
        Server::start(&(subscription("s", "t", "max_attempts = 1") + "[server]\nshutdown_grace = \"100ms\""));
    server.publish("t", json!(1));
    server.take("s", 1);
    server.restart();
    assert_eq!(server.take("s", 1)[0]["attempt"], 1);
}

#[test]
fn a_second_signal_stops_at_once() {
    let mut server = Server::start(&(subscription("s", "t", "") + "[server]\nshutdown_grace = \"5m\""));
    server.publish("t", json!(1));
    server.take("s", 1);
    server.signal(Signal::TERM);
    server.logs("stopping");
    server.signal(Signal::INT);
    assert_eq!(server.wait(), 1);
}

#[test]
fn draining_stops_deliveries_but_not_publishes() {
    let server = Server::start(&subscription("s", "t", ""));
    assert_eq!(server.post("/drainz").ok(), json!({"status": "draining", "pid": server.pid()}));
    server.publish("t", json!(1));
    server.post("/v1/subscriptions/s/pull").refused(503);
    let ready = server.get("/readyz").send();
    assert_eq!((ready.status, &ready.json()["checks"]["draining"]), (503, &json!(true)));
    server.get("/livez").ok();
}

#[test]
fn a_backup_restores_places_and_dead_letters_and_ids_are_not_reused() {
    let server = Server::start("");
    server.put("/v1/subscriptions/s").json(json!({"topics": ["t"], "max_attempts": 1})).ok();
    server.publish_numbers("t", 0..5, 0);
    let events = server.take("s", 2);
    server.ack("s", &events[..1]);
    server.nack("s", &events[1..], "no");
    let backup = server.get("/v1/backup").send();
    assert_eq!((backup.status, backup.header("content-length")), (200, &*backup.body.len().to_string()));
    assert!(!server.path("forebay-data/backup-in-progress").exists());
    let after_backup = server.publish("t", json!({"n": 5}));

    let mut restored = Server::prepare("");
    std::fs::create_dir(restored.path("forebay-data")).unwrap();
    restored.write("forebay-data/forebay.db", backup.body);
    restored.launch();
    assert_ne!(restored.publish("t", json!({"n": 6})), after_backup);
    assert_eq!(numbers(&restored.drain("s")), [2, 3, 4, 6]);
    restored.settles("s", &[("acked", 5), ("dead", 1)]);
}
