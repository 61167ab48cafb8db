//! The alert rules and the dashboard that ship in `deploy/`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy").join(name)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(shipped(name)).unwrap()
}

#[test]
fn every_metric_in_the_rules_and_the_dashboard_is_served() {
    let source = "[sources.in]\ntopic = \"t\"\nverify = \"github\"\nsecrets = \"a\"";
    let server = Server::start(&(subscription("s", "t", "") + source));
    server.publish("unheard", json!(1));
    until("a finding", || server.finding("no-subscribers", "unheard").is_some());
    let metrics = server.get("/metrics").send().text();
    for file in ["prometheus/alerts.yml", "grafana/forebay.json"] {
        let text = read(file);
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let names: Vec<&str> = words.filter(|word| word.starts_with("forebay_")).collect();
        assert!(names.len() > 5, "{file}");
        for name in names {
            let is_served = ["{", " "].iter().any(|next| metrics.contains(&format!("\n{name}{next}")));
            assert!(is_served, "{file} names {name}, which is not served");
        }
    }
}

#[test]
fn promtool_accepts_the_rules_and_their_tests_pass() {
    run(Command::new("promtool").args(["check", "rules"]).arg(shipped("prometheus/alerts.yml")), b"").ok();
    run(Command::new("promtool").args(["test", "rules"]).arg(shipped("prometheus/alerts_test.yml")), b"").ok();
}

#[test]
fn promtool_accepts_every_query_of_the_dashboard() {
    let dashboard: Value = serde_json::from_str(&read("grafana/forebay.json")).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = queries
        .map(|query| query["expr"].as_str().unwrap().replace("$__rate_interval", "1m"))
        .enumerate()
        .map(|(index, expr)| json!({"record": format!("query{index}"), "expr": expr}))
        .collect();
    assert!(rules.len() > 10);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    run(Command::new("promtool").args(["check", "rules"]).arg(file.path()), b"").ok();
}
