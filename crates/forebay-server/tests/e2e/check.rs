//! The configuration file, through `forebay check` and `forebay convert`.

use tempfile::TempDir;

use crate::harness::*;

/// Some files, and the variables that commands run with.
pub struct Folder(TempDir, Vec<(&'static str, &'static str)>);

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().unwrap(), Vec::new());
        for (name, content) in files {
            let path = folder.0.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        folder
    }

    pub fn variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.1.push((name, value));
        self
    }

    pub fn run(&self, line: &str) -> Ran {
        run(forebay(self.0.path()).env_remove("PROTEAN_ENV").envs(self.1.clone()).args(line.split(' ')), b"")
    }

    /// The message of a command that must exit 2.
    pub fn refuses(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!((ran.code, ran.stdout.as_str()), (2, ""), "{}", ran.stderr);
        ran.stderr
    }
}

fn config(text: &str) -> Folder {
    Folder::with(&[("forebay.toml", text)])
}

#[track_caller]
pub fn assert_line(text: &str, parts: &[&str]) {
    assert!(text.lines().any(|line| parts.iter().all(|part| line.contains(part))), "no line has {parts:?}:\n{text}");
}

const EXAMPLE: &str = r#"[defaults.subscription]
timeout = "5s"

[profiles.reports]
inherits = "batch"
max_attempts = "${ATTEMPTS|10}"

[subscriptions.billing]
topics = "orders"
profile = "reports"
filter = """
data.total > 1
  && key != ''"""
"#;

#[test]
fn check_shows_each_value_with_where_it_came_from() {
    let shown = config(EXAMPLE).variable("ATTEMPTS", "12").run("check").ok();
    assert_line(&shown, &["topics", "[\"orders\"]", "own, forebay.toml:9"]);
    assert_line(&shown, &["max_attempts", " 12 ", "profile reports, forebay.toml:6"]);
    assert_line(&shown, &["batch_size", " 500 ", "profile batch"]);
    assert_line(&shown, &["timeout", "\"5s\"", "defaults, forebay.toml:2"]);
    assert_line(&shown, &["retention", "\"7d\"", "built-in"]);
}

#[test]
fn check_gives_json_with_null_for_what_is_unset() {
    let resolved = config(EXAMPLE).run("check --json").json();
    assert_eq!(resolved["subscriptions"]["billing"]["max_attempts"], 10);
    assert_eq!(resolved["subscriptions"]["billing"].get("target"), Some(&Value::Null));
    assert_eq!(resolved["topics"]["orders"]["partitions"], 6);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved_on_windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let shown = |text| config(text).run("check").ok().split_once("topic orders").unwrap().1.to_owned();
    assert_eq!(shown(&saved_on_windows), shown(EXAMPLE));
}

#[test]
fn no_file_is_needed_but_a_named_one_must_exist() {
    let empty = Folder::with(&[]);
    assert_eq!(empty.run("check --json").json()["server"]["listen"], "127.0.0.1:4710");
    assert_line(&empty.refuses("check --config gone.toml"), &["gone.toml: cannot be read"]);
}

#[test]
fn every_error_comes_at_once_with_its_line_and_without_echoes() {
    let text = r#"[server]
rate_windw = "1s"
[subscription.a]
[subscriptions.b]
target = "${FOREBAY_TEST_UNSET}"
topics = "t"
[backends.cache]
url = "memcached://host"
[topics.t]
backend = "cache"
[subscriptions.c]
[tokens.ci]
publish = ["[a"]
secret = "0123456789abcdef"
"#;
    let errors = config(text).refuses("check");
    assert_line(&errors, &["6 problems"]);
    assert_line(&errors, &["forebay.toml:2: server.rate_windw", "did you mean \"rate_window\""]);
    assert_line(&errors, &["forebay.toml:3: subscription", "did you mean \"subscriptions\""]);
    assert_line(&errors, &["forebay.toml:5: subscriptions.b.target", "FOREBAY_TEST_UNSET is not set"]);
    assert_line(&errors, &["forebay.toml:8: backends.cache.url", "redis://"]);
    assert_line(&errors, &["forebay.toml:11: subscriptions.c.topics", "at least one topic"]);
    assert_line(&errors, &["forebay.toml:13: tokens.ci.publish", "glob"]);
}

#[test]
fn a_syntax_error_gives_its_line_and_none_of_its_text() {
    let error = config("[tokens.ci]\nsecret = hunter2\n").refuses("check");
    assert_line(&error, &["forebay.toml:2: not valid TOML"]);
    assert!(!error.contains("hunter2"), "{error}");
}

#[test]
fn paths_start_at_the_file() {
    let text = "[server]\ndata_dir = \"store\"\n[topics.t]\nschema = \"order.json\"\n";
    let folder = Folder::with(&[("etc/a.toml", text), ("etc/order.json", "\u{feff}{\"type\": \"object\"}")]);
    let resolved = folder.run("check --config etc/a.toml --json").json();
    assert!(resolved["server"]["data_dir"].as_str().unwrap().ends_with("/etc/store"));
    assert_eq!(resolved["topics"]["t"]["schema"], json!({"type": "object"}));

    let wrong = Folder::with(&[("forebay.toml", text), ("order.json", r#"{"properties": {"n": {"type": 1}}}"#)]);
    assert_line(&wrong.refuses("check"), &["forebay.toml:4: topics.t.schema", "/properties/n/type"]);
}

#[test]
fn an_open_server_beyond_loopback_must_be_asked_for() {
    let open = "[server]\nlisten = \"0.0.0.0:4710\"\n";
    assert_line(&config(open).refuses("check"), &["forebay.toml:2", "allow_anonymous"]);
    config(&format!("{open}allow_anonymous = true")).run("check").ok();
}

#[test]
fn no_command_prints_a_secret() {
    let text = r#"
[tokens.a]
secret = "hunter2-hunter2-hunter2"
admin = true
[backends.r]
url = "${REDIS_TEST_URL|redis://:hunter2@host}"
[backends.k]
url = "kafka://host:9092"
sasl.password = "hunter2"
[subscriptions.s]
topics = "t"
target = "http://${HOST|host}/hook?token=hunter2"
headers = { Authorization = "Bearer ${FROM_OUTSIDE}", X-Key = "hunter2" }
"#;
    let folder = config(text).variable("FROM_OUTSIDE", "hunter2");
    for line in ["check", "check --json", "convert"] {
        let ran = folder.run(line);
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        assert!(!(ran.stdout + &ran.stderr).contains("hunter2"), "{line}");
    }
    let converted = folder.run("convert").ok();
    assert_line(&converted, &["Authorization", "Bearer ${FROM_OUTSIDE}"]);
    assert_line(&converted, &["secret = \"${FOREBAY_TOKENS_A_SECRET}\""]);
}

#[test]
fn convert_gives_each_secret_of_a_list_a_variable_of_its_own() {
    let text = r#"
[sources.x]
topic = "t"
verify = "github"
secrets = ["hunter2", "${KEPT}"]
[subscriptions.s]
topics = "t"
target = "http://host/"
signing_secret = [
  "whsec_hunter2hunter2hunter2hunter2hunt",
  { secret = "whsec_hunter2hunter2hunter2hunter2hunT", until = "2100-01-01T00:00:00Z" },
]
"#;
    let converted = config(text).variable("KEPT", "other").run("convert").ok();
    assert!(!converted.contains("hunter2"), "{converted}");
    for kept in [
        "${FOREBAY_SOURCES_X_SECRETS_1}",
        "${KEPT}",
        "${FOREBAY_SUBSCRIPTIONS_S_SIGNING_SECRET_1}",
        "${FOREBAY_SUBSCRIPTIONS_S_SIGNING_SECRET_2_SECRET}",
        "2100-01-01T00:00:00Z",
    ] {
        assert_line(&converted, &[kept]);
    }
}

#[test]
fn check_warns_of_settings_that_defeat_each_other_and_says_what_outage_each_rides_out() {
    let text = "[topics.t]\nretention = \"30d\"\n[defaults.subscription]\nretry_delay = \"1h\"\n";
    let folder =
        config(&format!("{text}{}", subscription("s", "t", "profile = \"production\"\nexpire_after = \"2d\"")));
    let ran = folder.run("check");
    assert_line(&ran.stderr, &["warning: forebay.toml:2: topics.t.retention", "100,000", "profile production"]);
    assert_line(&ran.stdout, &["max_events", "the history of s caps it at 100,000"]);
    assert_line(&ran.stdout, &["  s  ", "rides out an outage of 2d", "expire_after"]);
    let outage = &folder.run("check --json").json()["outages"]["s"];
    assert_eq!(
        json!([outage["seconds"], outage["limited_by"], outage["then"]]),
        json!([172_800.0, "expire_after", "lost"])
    );

    let ran = config(&format!("{text}{}", subscription("s", "t", ""))).run("check");
    assert_line(&ran.stderr, &["warning: forebay.toml:4: defaults.subscription.retry_delay", "max_retry_delay (10m"]);
    assert_line(&ran.stdout, &["valid", "1 warning."]);
}

#[test]
fn whoever_sets_such_settings_on_a_running_server_is_warned_too() {
    let server = Server::start("");
    let put = |path: &str, keys: Value| server.put(path).json(keys).ok()["warnings"].to_string();
    assert_eq!(put("/v1/topics/t", json!({"retention": "30d"})), "[]");
    let warned = put("/v1/subscriptions/s", json!({"topics": "t", "profile": "production"}));
    assert_line(&warned, &["topics.t.retention", "the history of s"]);
    assert_eq!(put("/v1/subscriptions/s", json!({"topics": "t", "timeout": "5m"})), "[]");

    let ran = server.cli(&["topics", "set", "t", "retention=1m"]);
    assert_eq!(ran.code, 0);
    assert_line(&ran.stderr, &["warning: subscriptions.s.timeout", "the retention of t (1m)"]);
    let ran = server.cli(&["subscriptions", "set", "s", "timeout=5s", "breaker_threshold=0", "breaker_reset=5s"]);
    assert_line(&ran.stderr, &["warning: subscriptions.s.breaker_reset: has no effect"]);
}
