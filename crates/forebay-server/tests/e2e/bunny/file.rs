//! `config.yml` and the `BRP_*` variables.

use super::Bunny;
use crate::harness::{Ran, Server, Target, Value, json};

const FULL: &str = "\
# Shared by both subscribers.
common: &common
  target: http://127.0.0.1:9/in?key=sesame
  retries: 2
publishers:
  - queueName: parcels
    contentType: json
    schema: { properties: { kilos: { type: float64 } } }
    identities: [depot]
consumers:
  - queueName: lost parcels
subscribers:
  - <<: *common
    queueName: parcels
    prefetch: 1
    backoffStrategy: exponential-random
    deadLetterPolicy: dlq
    deadLetterQueueName: lost parcels
  - queueName: labels
    target: http://127.0.0.1:9/labels
identities:
  - name: depot
";

fn run(command: &[&str], file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Ran {
    let mut server = Server::prepare("");
    server.write("config.yml", file);
    server.env = variables.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    server.cli(&[command, &["--bunny", "config.yml"]].concat())
}

fn resolved(file: impl AsRef<[u8]>) -> Value {
    let mut checked = run(&["check", "--json"], file, &[("BRP_TOKEN_depot", "sesame")]).json();
    // It names the run's own folder.
    checked["server"]["data_dir"].take();
    checked
}

#[test]
fn subscribers_keep_their_meaning_however_the_file_was_saved() {
    let checked = resolved(FULL);
    let keys = ["max_attempts", "backoff", "retry_delay", "timeout", "concurrency", "order_by", "dead_letter"];
    let settings = |name: &str| Value::from_iter(keys.map(|key| checked["subscriptions"][name][key].clone()));
    assert_eq!(settings("labels"), json!([6, "linear", "1s", "2s", 10, "none", "requeue"]));
    assert_eq!(settings("parcels"), json!([3, "exponential-random", "1s", "2s", 1, "topic", "discard"]));
    assert_eq!(checked["subscriptions"]["labels"]["breaker_threshold"], 0);
    assert_eq!(checked["topics"]["labels"]["retention"], "forever");
    assert!(!checked.to_string().contains("sesame"));
    assert_eq!(resolved(format!("\u{feff}{}", FULL.replace('\n', "\r\n"))), checked);
}

#[test]
fn what_can_never_work_is_refused_with_its_line_and_key() {
    let subscriber =
        |lines: &str| format!("subscribers:\n  - queueName: q\n    target: http://127.0.0.1:9\n    {lines}\n");
    let cases = [
        (String::new(), "config.yml: expected a mapping"),
        ("{}\n---\n{}".into(), "not valid YAML"),
        ("consumers: []\nconsumers: []".into(), "config.yml:2: not valid YAML"),
        ("consumers:\n".into(), "config.yml:1: consumers: expected a list"),
        ("consumers:\n  - queueName: 12".into(), "config.yml:2: consumers[0].queueName: expected text"),
        ("consumers:\n  - queueName: ''".into(), "1 to 255 bytes"),
        ("consumers:\n  - queueName: q\n  - queueName: q".into(), ":3: consumers[1].queueName: q already has"),
        ("consumers:\n  - queueName: q\n    identities: [who]".into(), ":3: consumers[0].identities[0]: "),
        ("publishers:\n  - queueName: q\n    confirm: yes".into(), ":3: publishers[0].confirm: expected true"),
        ("publishers:\n  - {queueName: q, contentType: json, schema: {type: object}}".into(), "RFC 8927"),
        (
            "identities:\n  - name: depot".into(),
            ":2: identities[0].token: depot has no token here, and BRP_TOKEN_depot",
        ),
        ("identities:\n  - {name: a, token: sesame".into(), "not valid YAML"),
        ("subscribers:\n  - queueName: q".into(), "config.yml:2: subscribers[0].target: this key is required"),
        (subscriber("").replace("http:", "ftp:"), ":3: subscribers[0].target: the URL must begin with http"),
        (subscriber("retries: \"3\""), ":4: subscribers[0].retries: expected a number"),
        (subscriber("prefetch: 65536"), "0 to 65535"),
        (subscriber("deadLetterPolicy: dql"), ":4: subscribers[0].deadLetterPolicy: \"dql\" is not one of"),
        (subscriber("deadLetterPolicy: dql"), "did you mean dlq?"),
        (subscriber("deadLetterPolicy: dlq"), "deadLetterQueueName: is required"),
        (
            subscriber("deadLetterPolicy: dlq\n    deadLetterQueueName: q"),
            ":5: subscribers[0].deadLetterQueueName: dead",
        ),
        (
            "subscribers:
  - {queueName: a, target: 'http://127.0.0.1:9'}
  - {queueName: b, target: 'http://127.0.0.1:9'}
  - {queueName: a, target: 'http://127.0.0.1:9', deadLetterPolicy: dlq, deadLetterQueueName: b}
  - {queueName: b, target: 'http://127.0.0.1:9', deadLetterPolicy: dlq, deadLetterQueueName: a}"
                .into(),
            ":4: subscribers[2].deadLetterQueueName: dead letters would loop: they reach a through the subscription b",
        ),
    ];
    for (file, message) in cases {
        let ran = run(&["check"], &file, &[]);
        assert!(ran.code == 2 && ran.stderr.contains(message) && !ran.stderr.contains("sesame"), "{file}\n{ran:?}");
    }
    for url in ["", "redis://127.0.0.1:9"] {
        let ran = run(&["check"], "{}", &[("BRP_CONN_STR", url)]);
        assert!(ran.code == 2 && ran.stderr.contains("BRP_CONN_STR: expected a URL"), "{ran:?}");
    }
}

#[test]
fn harmless_extras_load_with_a_warning() {
    let file = "\
publishers:
  - queueName: q
    identites: [a]
    schema: {}
subscribers:
  - {queueName: q, target: 'http://127.0.0.1:9', retries: -1, deadLetterQueueName: unused}
";
    let checked = resolved(file);
    let expected = [
        "config.yml:3: publishers[0].identites: unknown key, which is ignored, so this route is open to all; \
         did you mean identities?",
        "config.yml:4: publishers[0].schema: has no effect unless contentType is json",
        "config.yml:6: subscribers[0].deadLetterQueueName: has no effect unless deadLetterPolicy is dlq",
        "config.yml:6: subscribers[0].retries: is negative, and acts as 0",
    ];
    assert_eq!((&checked["warnings"], &checked["subscriptions"]["q"]["max_attempts"]), (&json!(expected), &json!(1)));
}

#[test]
fn a_converted_file_stands_alone_and_names_what_has_no_equivalent() {
    let variables = [("BRP_TOKEN_depot", "sesame"), ("BRP_CONN_STR", "amqp://me:sesame@127.0.0.1:9")];
    let converted = run(&["convert"], FULL, &variables).ok();
    for text in ["identities have no equivalent", "Type Definition has no equivalent", "broker_name = \"lost parcels\""]
    {
        assert!(converted.contains(text) && !converted.contains("sesame"), "{text}\n{converted}");
    }

    let target = Target::start();
    let file = json!({"subscribers": [{"queueName": "q", "target": target.url}]});
    let server = Server::start(&run(&["convert"], file.to_string(), &[]).ok());
    server.publish("q", json!({"n": 1}));
    assert_eq!(target.receives(1)[0].n(), 1);
}

#[test]
fn the_log_follows_bunnys_variables_and_says_that_there_is_no_broker() {
    let mut bunny = Bunny::prepare(None, &json!({}));
    bunny.launch();
    let log = bunny.server.log();
    let line: Value = serde_json::from_str(log.lines().find(|line| line.contains("embedded store")).unwrap()).unwrap();
    assert_eq!((&line["level"], &line["pid"]), (&json!(30), &json!(bunny.server.pid())));
    bunny.server.stop();

    bunny.server.env.push(("BRP_LOG_PRETTY".into(), "true".into()));
    bunny.launch();
    assert!(!bunny.server.log().contains('{'));
    bunny.server.stop();
    bunny.server.env.push(("BRP_LOG_LEVEL".into(), "child".into()));
    let ran = bunny.server.fail_to_launch();
    assert!(ran.code == 2 && ran.stderr.contains("BRP_LOG_LEVEL"), "{ran:?}");
}
