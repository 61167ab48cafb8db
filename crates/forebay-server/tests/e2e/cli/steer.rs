use super::*;

#[test]
fn a_topic_is_created_changed_key_by_key_shown_and_deleted() {
    let server = Server::start("");
    server.write("order.json", "\u{feff}{\"required\": [\"id\"]}\r\n");
    assert_eq!(server.cli(&["topics", "set", "t", "partitions=8", "retention=1d"]).ok(), "Created the topic t.\n");
    assert_eq!(server.cli(&["topics", "set", "t", "schema=order.json", "retention="]).ok(), "Changed the topic t.\n");
    fails(server.cli(&["publish", "t", "{}"]), 1, &["\"id\""]);
    server.cli(&["publish", "t", "{\"id\":1}"]).ok();

    let shown = server.cli(&["topics", "show", "t"]).ok();
    assert_eq!([row(&shown, "partitions"), row(&shown, "retention")], ["partitions 8 own", "retention 7d built-in"]);
    assert!(row(&server.cli(&["topics", "list"]).ok(), "t").starts_with("t embedded 1 8 B 1 "));
    assert_eq!(server.cli(&["topics", "show", "t", "--json"]).json()["published"], 1);
    server.cli(&["topics", "delete", "t"]).ok();
    assert_eq!(server.get("/v1/topics/t").send().status, 404);
}

#[test]
fn a_wrong_setting_is_bad_usage_and_what_the_file_declares_is_a_failure() {
    let server = Server::start("[topics.declared]");
    server.write("broken.json", "{\n\"a\"}");
    fails(server.cli(&["topics", "set", "t", "partitons=8"]), 2, &["partitions"]);
    fails(server.cli(&["topics", "set", "t", "partitions", "=", "8"]), 2, &["KEY=VALUE"]);
    fails(server.cli(&["topics", "set", "t", "partitions=8", "partitions=9"]), 2, &["twice"]);
    fails(server.cli(&["topics", "set", "t", "schema=absent.json"]), 2, &["cannot read the schema absent.json"]);
    fails(server.cli(&["topics", "set", "t", "schema=broken.json"]), 2, &["broken.json", "line 2"]);
    fails(server.cli(&["topics", "set", "declared", "partitions=8"]), 1, &["file"]);
    assert_eq!(server.get("/v1/topics/t").send().status, 404);
}

#[test]
fn a_subscription_is_set_paused_moved_and_deleted() {
    let server = Server::start("");
    let act = |args: &[&str]| server.cli(&[&["subscriptions"], args].concat()).ok();
    assert!(act(&["status"]).contains("forebay subscriptions set NAME topics=TOPIC"));
    act(&["set", "s", "topics=t,u", "max_attempts=2"]);
    act(&["set", "s", "filter=data.n >= 0"]);
    let status = server.status("s");
    assert_eq!((&status["topics"], &status["settings"]["max_attempts"]), (&json!(["t", "u"]), &json!(2)));
    let ids = server.publish_numbers("t", 0..5, 0);
    server.settles("s", &[("lag", 5)]);

    assert_eq!(act(&["pause", "s"]), "s is paused, with 5 events in its backlog.\n");
    for (to, lag) in [(&["Latest"][..], 0), (&["--id", &ids[3]], 2), (&["2000-01-01T01:00:00+01:00"], 5)] {
        act(&[&["seek", "s"], to].concat());
        server.settles("s", &[("lag", lag)]);
    }
    fails(server.cli(&["subscriptions", "seek", "s", "yesterday"]), 2, &["RFC 3339", "--id"]);
    assert!(act(&["resume", "s"]).starts_with("s is active"));
    act(&["park", "s", &ids[0]]);
    server.settles("s", &[("dead", 1), ("lag", 4)]);
    act(&["delete", "s"]);
    assert_eq!(server.get("/v1/subscriptions/s").send().status, 404);
}

#[test]
fn dead_letters_are_listed_by_page_shown_redriven_and_purged() {
    let server = Server::start(&subscription("s", "t", "max_attempts = 1"));
    let dlq = |args: &[&str]| server.cli(&[&["dlq"], args].concat()).ok();
    assert_eq!(dlq(&["list", "s"]), "s has no dead letters.\n");
    let ids = server.publish_numbers("t", 0..5, 0);
    server.nack("s", &server.take("s", 5), "no such customer");
    server.settles("s", &[("dead", 5)]);

    let first = dlq(&["list", "s", "--limit", "3"]);
    let more = row(&first, "More:");
    let both = first + &dlq(&more.split(' ').skip(3).collect::<Vec<_>>());
    assert!(ids.iter().all(|id| row(&both, id).ends_with("no such customer")), "{both}");
    assert!(dlq(&["show", "s", &ids[2]]).ends_with("\n\n{\"n\":2}\n"));
    assert!(dlq(&["show", "s"]).ends_with("\n\n{\"n\":0}\n"));

    assert_eq!(dlq(&["redrive", "s", &ids[0]]), "Redrove 1 dead letter.\n");
    assert_eq!(dlq(&["purge", "s", &ids[1], &ids[2]]), "Purged 2 dead letters.\n");
    assert_eq!(dlq(&["redrive", "s"]), "Redrove 2 dead letters.\n");
    server.nack("s", &server.take("s", 3), "still none");
    server.settles("s", &[("dead", 3), ("discarded", 2)]);
    assert_eq!(dlq(&["purge", "s"]), "Purged 3 dead letters.\n");
}

#[test]
fn a_backup_restores_and_replaces_a_file_only_when_told_to() {
    let server = Server::start(&subscription("s", "t", ""));
    server.publish_numbers("t", 0..3, 0);
    server.write("copy.db", "precious");
    fails(server.cli(&["backup", "copy.db"]), 1, &["already exists", "--force"]);
    assert_eq!(fs::read(server.path("copy.db")).unwrap(), b"precious");
    server.cli(&["backup", "copy.db", "--force"]).ok();

    let mut restored = Server::prepare(&subscription("s", "t", ""));
    fs::create_dir(restored.path("forebay-data")).unwrap();
    fs::copy(server.path("copy.db"), restored.path("forebay-data/forebay.db")).unwrap();
    restored.launch();
    assert_eq!(numbers(&restored.take("s", 3)), [0, 1, 2]);
}

#[test]
fn a_backup_that_is_cut_short_or_is_no_database_leaves_no_file() {
    use std::io::{BufRead, BufReader, Write};

    let folder = tempfile::tempdir().unwrap();
    for (length, cause) in [(4096, "did not finish its answer"), (6, "no database")] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            let body = &"SQLite format 3\0"[..length.min(16)];
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{body}").unwrap();
        });
        fails(run(forebay(folder.path()).args(["backup", "copy.db", "--url", &url]), b""), 1, &[cause]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
