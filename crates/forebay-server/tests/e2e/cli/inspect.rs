use super::*;

#[test]
fn tail_shows_the_newest_events_on_a_line_each_and_consumes_nothing() {
    let server = Server::start(&subscription("s", "t", ""));
    assert!(server.cli(&["tail", "t"]).stderr.contains("forebay publish t BODY"));
    server.publish_numbers("t", 0..20, 0);
    let bodies = [json!({"data": null}), json!({"text": "a\nb", "key": "k"}), json!({"base64": "/wA="})];
    let ids = server.publish_batch("t", bodies);

    let output = server.cli(&["tail", "t", "-n", "3"]).ok();
    let lines: Vec<_> = output.lines().map(|line| line.split_once("  ").unwrap().1).collect();
    let ends = ["-  null", "k  a\\nb", "-  (2 bytes, in base64) /wA="];
    assert_eq!(lines, Vec::from_iter(ids.iter().zip(ends).map(|(id, end)| format!("{id}  {end}"))));
    assert_eq!(server.cli(&["tail", "t", "--json"]).json(), server.get("/v1/topics/t/events?last=true&limit=10").ok());
    server.settles("s", &[("lag", 23)]);
}

#[test]
fn tail_follows_a_topic_from_before_it_exists_and_through_a_crash() {
    let mut server = Server::start("");
    let mut tail = Running::start(&server, &["tail", "t", "--follow"]);
    tail.prints("waiting");
    server.publish_numbers("t", 0..1500, 0);
    tail.prints("{\"n\":1499}");
    keep_address(&mut server);
    server.crash_and_restart();
    server.publish_numbers("t", 1500..1501, 0);

    let output = tail.prints("{\"n\":1500}");
    let seen = output.lines().filter_map(|line| line.split_once("{\"n\":")?.1.strip_suffix('}')?.parse::<u64>().ok());
    assert_eq!(Vec::from_iter(seen), Vec::from_iter(0..1501));
    assert_eq!(tail.interrupt(), Some(0));
}

#[test]
fn trace_says_where_an_event_stands_with_each_subscription() {
    let names = ["away", "busy", "done", "failing"];
    let server = Server::start(&names.map(|name| subscription(name, "t", "retry_delay = '5m'")).concat());
    let id = server.publish("t", json!({"n": 1}));
    server.take("busy", 1);
    server.ack("done", &server.take("done", 1));
    server.nack("failing", &server.take("failing", 1), "no such customer");

    let output = server.cli(&["trace", "t", &id]).ok();
    assert_eq!(row(&output, "away"), "away lag (not yet tried) 0 - -");
    assert!(row(&output, "busy").starts_with("busy pending (in flight)"), "{output}");
    assert!(row(&output, "done").starts_with("done acked"), "{output}");
    let failing = row(&output, "failing");
    assert!(failing.starts_with("failing pending (waits for a retry) 1 2") && failing.ends_with("no such customer"));
    fails(server.cli(&["trace", "t", "a/b?c"]), 1, &["a/b?c"]);
}

#[test]
fn status_tells_apart_lag_pending_and_dead_letters() {
    let server = Server::start(&subscription("s", "t", "max_attempts = 1"));
    server.publish_numbers("t", 0..1204, 0);
    server.nack("s", &server.take("s", 4)[..1], "bad");
    let status = server.settles("s", &[("lag", 1200), ("pending", 3), ("dead", 1)]);

    let overview = server.cli(&["subscriptions", "status"]).ok();
    assert!(row(&overview, "SUBSCRIPTION").starts_with("SUBSCRIPTION MODE STATE LAG PENDING DEAD LOST BEHIND"));
    assert!(row(&overview, "s").starts_with("s pull active 1,200 3 1 0 "), "{overview}");
    let detail = server.cli(&["subscriptions", "status", "s"]).ok();
    for line in ["received 1,204", "lag 1,200", "pending 3", "dead 1", "max_attempts 1 own"] {
        assert!(row(&detail, line.split(' ').next().unwrap()).starts_with(line), "{line} in\n{detail}");
    }
    assert_eq!(server.cli(&["subscriptions", "status", "s", "--json"]).json()["ledger"], status["ledger"]);
}

#[test]
fn watch_shows_changes_and_outlasts_a_restart() {
    let mut server = Server::start(&subscription("s", "t", ""));
    let mut watch = Running::start(&server, &["subscriptions", "status", "s", "--watch", "--json"]);
    watch.prints("\"lag\":0");
    keep_address(&mut server);
    server.kill();
    watch.prints("waiting");
    server.launch();
    server.publish_numbers("t", 0..7, 0);
    watch.prints("\"lag\":7");
    assert_eq!(watch.interrupt(), Some(0));
}

#[test]
fn doctor_fails_only_on_a_warning_and_gives_the_fix() {
    let server = Server::start(&subscription("s", "t", "max_attempts = 1"));
    assert_eq!(server.cli(&["doctor"]).ok(), "Nothing is wrong.\n");
    server.publish("t", json!(1));
    server.nack("s", &server.take("s", 1), "bad");
    let finding = until_some("the finding", || server.finding("dead-letters", "s"));

    let (plain, json) = (server.cli(&["doctor"]), server.cli(&["doctor", "--json"]));
    assert_eq!((plain.code, json.code), (1, 1));
    assert!(
        plain.stdout.contains("WARNING s: dead-letters") && plain.stdout.contains(finding["fix"].as_str().unwrap())
    );
    assert_eq!(serde_json::from_str::<Value>(&json.stdout).unwrap()["findings"][0]["code"], "dead-letters");
}

#[test]
fn wait_outlasts_a_missing_server_and_a_missing_topic() {
    let mut server = Server::start("");
    fails(server.cli(&["wait", "t", "--timeout", "1s"]), 1, &["gave up after 1s"]);
    keep_address(&mut server);
    server.stop();
    let mut wait = Running::start(&server, &["wait", "t", "--since", "1m"]);
    fails(server.cli(&["wait", "t", "--timeout", "1s"]), 1, &["no server answers"]);
    server.launch();
    server.publish("t", json!(1));
    assert_eq!(wait.wait(), Some(0));
    fails(server.cli(&["wait", "t", "--since", "1ms", "--timeout", "2s"]), 1, &["t had its last event"]);
}

#[test]
fn no_command_passes_a_users_control_characters_to_the_terminal() {
    let server = Server::start(&subscription("s", "t", "max_attempts = 1"));
    let text = "\x1b[2J\x07\r\u{9b}\u{202e}";
    let id = server.publish_batch("t", [json!({"text": text, "key": text, "attributes": {"a": text}})]).remove(0);
    server.nack("s", &server.take("s", 1), text);
    until_some("the finding", || server.finding("dead-letters", "s"));
    for args in [
        &["tail", "t"][..],
        &["trace", "t", &id],
        &["trace", "t", text],
        &["dlq", "list", "s"],
        &["dlq", "show", "s"],
        &["subscriptions", "status", "s"],
        &["subscriptions", "set", "other", &format!("{text}=1")],
        &["doctor"],
    ] {
        let ran = server.cli(args);
        let output = ran.stdout + &ran.stderr;
        assert!(!output.is_empty() && !output.contains(['\x1b', '\x07', '\r', '\u{9b}', '\u{202e}']), "{output:?}");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let server = Server::start("");
    server.publish_numbers("t", 0..10, 0);
    for args in [&["tail", "t"][..], &["completions", "bash"], &["topics", "list"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = server.command(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()), "{args:?}");
    }
}
