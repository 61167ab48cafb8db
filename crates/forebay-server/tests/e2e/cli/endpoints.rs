//! The commands among many endpoints.

use crate::check::assert_line;
use crate::harness::*;

#[test]
fn the_list_is_paged_and_searched() {
    let labelled = |n| subscription(&format!("ep-{n:03}"), "t", &format!("labels.tier = \"{}\"", n % 50));
    let server = Server::start(&(0..101).map(labelled).collect::<String>());
    let names = |flags: &[&str]| {
        let text = server.cli(&[&["subscriptions", "status"], flags].concat()).ok();
        text.lines().filter_map(|line| Some(line.strip_prefix("ep-")?[..3].to_owned())).collect::<Vec<_>>()
    };
    assert_eq!(names(&[]).len(), 100);
    assert_line(&server.cli(&["subscriptions", "list"]).ok(), &["There are more: add --after ep-099"]);
    assert_eq!(names(&["--after", "ep-099"]), ["100"]);
    assert_eq!(names(&["--label", "tier:0", "--topic", "t", "--limit", "2"]), ["000", "050"]);
    server.cli(&["subscriptions", "pause", "ep-042"]).ok();
    assert_eq!([names(&["--state", "paused"]), names(&["--search", "042"])], [["042"], ["042"]]);
    assert_eq!(server.cli(&["subscriptions", "status", "--search", "a&b"]).ok().trim(), "No subscription matches.");
    assert_eq!(
        server.cli(&["subscriptions", "status", "--json"]).json()["subscriptions"].as_array().unwrap().len(),
        101
    );
    assert_eq!(server.cli(&["subscriptions", "status", "ep-001", "--state", "paused"]).code, 2);
    assert_line(&server.cli(&["topics", "show", "t"]).ok(), &["101; list them with", "--topic t"]);
}

#[test]
fn the_doctor_folds_repeats_and_passes_over_what_is_not_monitored() {
    let config = |monitored| -> String {
        let keys = format!("max_attempts = 1\nmonitored = {monitored}");
        (0..12).map(|n| subscription(&format!("ep-{n:02}"), "t", &keys)).collect()
    };
    let server = Server::start(&config(false));
    server.publish("t", json!(1));
    for name in (0..12).map(|n| format!("ep-{n:02}")) {
        server.nack(&name, &server.take(&name, 1), &format!("{name} is wrong"));
    }
    let dead_letters = |query: &str| {
        let mut answer = server.get(&format!("/v1/findings?{query}")).ok();
        answer["findings"].as_array_mut().unwrap().retain(|it| it["code"] == "dead-letters");
        answer
    };
    until("every finding", || dead_letters("")["findings"].as_array().unwrap().len() == 12);
    let told = server.cli(&["doctor"]).ok();
    assert!(told.starts_with("Nothing is wrong with what is monitored.") && !told.contains("Fix:"), "{told}");
    assert_line(&told, &["warning dead-letters on 12 subjects, such as ep-"]);
    assert_eq!(server.cli(&["doctor", "--all"]).ok().matches("dead-letters, since").count(), 12);

    let few = dead_letters("per_code=5");
    let left_out =
        json!({"code": "dead-letters", "severity": "warning", "monitored": false, "causes": 7, "symptoms": 0});
    assert!(
        few["findings"].as_array().unwrap().len() == 5 && few["left_out"].as_array().unwrap().contains(&left_out),
        "{few}"
    );
    let one = dead_letters("subscription=ep-07&per_code=1");
    assert!(one["findings"][0]["subject"] == "ep-07" && one["left_out"].is_null(), "{one}");
    server.get("/v1/findings?per_code=0").refused(400);

    assert!(server.reload(&config(true)));
    let is_all =
        |it: &Value| it["findings"].as_array().unwrap().iter().filter(|it| it["monitored"] != false).count() == 12;
    until_seen("them to be monitored", || dead_letters(""), is_all);
    let ran = server.cli(&["doctor"]);
    assert_eq!((ran.code, ran.stdout.matches("dead-letters, since").count()), (1, 10), "{}", ran.stdout);
    assert_line(&ran.stdout, &["warning dead-letters on 2 subjects"]);
}

#[test]
fn an_endpoint_is_set_and_given_a_new_secret() {
    let (server, target) = (Server::start(""), Target::start());
    let keys = [r#"match={customer="42"}"#, "labels={plan='paid'}", "retry_schedule=5s,5m", "disable_on=410"];
    server
        .cli(&[&["subscriptions", "set", "s", "topics=t", &format!("target={}", target.url)], &keys[..]].concat())
        .ok();
    let shown = server.cli(&["subscriptions", "status", "s"]).ok();
    for line in [["match", "42"], ["labels", "paid"], ["retry_schedule", r#"["5s","5m"]"#], ["disable_on", "410"]] {
        assert_line(&shown, &line);
    }
    let secret = server.cli(&["subscriptions", "rotate-secret", "s", "--overlap", "1h"]).ok();
    assert!(secret.starts_with("whsec_") && secret.lines().count() == 1, "{secret}");
    assert_eq!(server.cli(&["subscriptions", "rotate-secret", "s", "--overlap", "soon"]).code, 2);
}
