//! `forebay lab` as a command. What it simulates is tested in its own crate.

use crate::harness::*;

const SMALL: &str = "\u{feff}[run]\r\nduration = \"20s\"\r\n\r\n[producer]\r\nrate = 100\r\n";

fn lab(scenario: &str, args: &[&str]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mine.toml"), scenario).unwrap();
    run(forebay(folder.path()).arg("lab").args(args), b"")
}

#[test]
fn the_json_is_that_of_the_final_settings() {
    let report =
        lab(SMALL, &["mine.toml", "--json", "--say", "set consumers to 2", "--say", "double the consumers"]).json();
    assert_eq!(json!([report["consumers"], report["busy_consumers"], report["capacity"]]), json!([4, 4, 1600.0]));
    assert_eq!(
        json!([report["ledger"]["received"], report["first_loss_seconds"], report["findings"]]),
        json!([2000, null, []])
    );
}

#[test]
fn without_a_terminal_it_prints_the_replies_and_a_chart() {
    let text = lab(SMALL, &["mine.toml", "--say", "what broke?"]).ok();
    assert!(text.contains("> what broke?\nNothing broke.") && text.contains("└──"), "{text}");
}

#[test]
fn bad_input_exits_2_and_names_the_cause() {
    let cases: [(&str, &[&str], &str); 4] = [
        ("", &["--say", "make it so"], "take the consumers down for 20s"),
        ("", &["outgae"], "did you mean \"outage\""),
        ("", &["missing.toml"], "missing.toml: No such file"),
        ("[producer]\nrate = 900000", &["mine.toml"], "the limit is 5,000,000"),
    ];
    for (scenario, args, cause) in cases {
        let ran = lab(scenario, args);
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{ran:?}");
    }
}

#[test]
fn it_starts_from_a_live_subscription_and_leaves_its_secrets_out() {
    let target = Target::start();
    let keys = "concurrency = 5\norder_by = \"data.n\"\nheaders = { Authorization = \"hunter2\" }";
    let topic = "[server]\nrate_window = \"1s\"\n[topics.t]\npartitions = 3\nretention = \"10m\"\n";
    let server = Server::start(&format!("{topic}{}", target.subscription("s", "t", keys)));
    server.act("s", "pause", json!({}));
    server.publish_numbers("t", 0..40, 0);
    let ran = server.cli(&["lab", "--from", "s", "--json"]);
    assert!(!ran.stdout.contains("hunter2") && !ran.stdout.contains(&target.url));
    let report = ran.json();
    assert_eq!(json!([report["consumers"], report["partitions"], report["retention_seconds"]]), json!([5, 3, 600.0]));
    assert_eq!(report["scenario"]["producer"]["backlog"], 40);
    assert_eq!(server.cli(&["lab", "--from", "nobody"]).code, 1);
}
