//! `--protean`, without a broker. `tests/python/test_protean.py` runs a real application against Redis.

use crate::check::{Folder, assert_line};
use crate::harness::*;

const CHECK: &str = "check --protean domain.toml";
const CHECK_JSON: &str = "check --protean domain.toml --json";

const DOMAIN: &str = r#"secret_key = "${NOT_FOREBAYS_BUSINESS}"

[brokers.default]
provider = "redis"
URI = "${BROKER|redis://127.0.0.1:6379/0}"
max_connections = 20

[server]
default_subscription_type = "stream"
default_subscription_profile = "BATCH"
drain_timeout = 12

[server.stream_subscription]
enable_dlq = "${KEEP|false}"

[server.profiles.Plain]
retry_delay_seconds = "${DELAY|0.25}"

[server.subscriptions.Billing]
profile = "plain"
max_retries = 0

[server.subscriptions.Mailer]
subscription_profile = "fast"
messages_per_tick = "${PER_TICK|${FALLBACK|25}}"
tick_interval = 1

[server.subscriptions.Audit]
topics = ["shop::refund"]

[prod.server.subscriptions.Billing]
max_retries = "${ONLY_IN_PROD}"
"#;

fn shop() -> Folder {
    let bindings = subscription("shop.Billing", "shop::order", "") + &subscription("Mailer", "shop::order", "");
    Folder::with(&[("domain.toml", DOMAIN), ("forebay.toml", &bindings)])
}

fn domain(text: &str) -> Folder {
    Folder::with(&[("domain.toml", text), ("forebay.toml", &subscription("Billing", "t", ""))])
}

fn values(table: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| table[key].clone()).collect()
}

#[test]
fn profiles_and_handler_tables_reach_the_subscriptions_of_their_names() {
    let resolved = shop().run(CHECK_JSON).json();
    let tuning =
        |name| values(&resolved["subscriptions"][name], "batch_size max_attempts retry_delay dead_letter history");
    assert_eq!(tuning("shop.Billing"), json!([10, 1, "0.25s", "dlq", null]));
    assert_eq!(tuning("Mailer"), json!([25, 2, "0s", "dlq", 100_000]));
    assert_eq!(tuning("Audit"), json!([500, 5, "2s", "discard", 500_000]));
    assert_eq!(resolved["subscriptions"]["Audit"]["backoff"], "constant");
    assert_eq!(resolved["server"]["shutdown_grace"], "12s");
}

#[test]
fn without_a_profile_a_handler_has_proteans_three_attempts() {
    assert_eq!(domain("").run(CHECK_JSON).json()["subscriptions"]["Billing"]["max_attempts"], 3);
}

#[test]
fn the_wait_for_a_probe_is_always_stated_so_that_it_does_not_grow() {
    assert_line(&domain("").run("convert --protean domain.toml").ok(), &["breaker_reset = \"1m\""]);
    let quick = "[server]\ndefault_subscription_profile = \"quick\"\n[server.profiles.quick]\ncircuit_breaker_reset_seconds = 5\n";
    let reset = |text: &str| domain(text).run(CHECK_JSON).json()["subscriptions"]["Billing"]["breaker_reset"].clone();
    assert_eq!(reset(quick), "5s");
    assert_eq!(reset(&format!("{quick}[server.subscriptions.Billing]\nprofile = \"fast\"")), "1m");
}

#[test]
fn topics_are_the_applications_streams_and_are_capped_only_if_every_handler_asks() {
    let topics = &shop().run(CHECK_JSON).json()["topics"];
    let layout = |name| values(&topics[name], "backend field key_index retention max_events");
    assert_eq!(layout("shop::order"), json!(["default", "data", "shop::order:__partitions__", "forever", null]));
    assert_eq!(topics["shop::refund"]["max_events"], 500_000);
}

#[test]
fn the_file_may_hold_options_for_the_store_that_a_flag_names() {
    let folder = Folder::with(&[("domain.toml", ""), ("forebay.toml", "[backends.store]\nschema = \"shop\"")]);
    let shown = folder.run(&format!("{CHECK} --store postgres://me@127.0.0.1:1/shop")).ok();
    assert_line(&shown, &["schema", "own, forebay.toml:2"]);
}

#[test]
fn an_overlay_applies_only_when_it_is_selected() {
    let prod = shop().variable("PROTEAN_ENV", "prod");
    assert_line(
        &prod.refuses(CHECK),
        &["domain.toml:32: prod.server.subscriptions.Billing.max_retries", "ONLY_IN_PROD"],
    );
    let resolved = prod.variable("ONLY_IN_PROD", "7").run(CHECK_JSON).json();
    assert_eq!(values(&resolved["subscriptions"]["shop.Billing"], "max_attempts batch_size"), json!([7, 10]));
}

#[test]
fn pyproject_toml_is_found_in_a_folder_however_it_was_saved() {
    let text = "\u{feff}[project]\r\nname = \"x\"\r\n[tool.protean.server.subscriptions.B]\r\ntopics = \"t\"\r\nmax_retries = 9\r\n";
    let shown = Folder::with(&[("app/pyproject.toml", text)]).run("check --protean app").ok();
    assert_line(&shown, &["max_attempts", " 9 ", "app/pyproject.toml:5"]);
    let unrelated = Folder::with(&[("pyproject.toml", "[project]")]);
    assert_line(&unrelated.refuses("check --protean pyproject.toml"), &["[tool.protean]"]);
}

#[test]
fn check_says_where_protean_differs_and_advises_a_lone_handler() {
    let shown = shop().run(CHECK).ok();
    assert_line(&shown, &["batch_size", " 500 ", "profile batch (Protean would use 100)"]);
    assert_line(&shown, &["max_attempts", " 2 ", "profile fast (Protean would use 3)"]);
    assert_line(&shown, &["subscriptions.Audit", "max_backlog = 500000", "drop-oldest"]);
    assert_line(&shown, &["subscriptions.Mailer", "group = \"MODULE.Mailer\""]);
    assert!(!shown.contains("max_backlog = 100000"), "Mailer is not alone");
    let billing = shown.split("subscription shop.Billing").nth(1).unwrap();
    assert!(!billing.contains("(Protean would use"), "{billing}");
}

#[test]
fn what_can_never_work_is_refused_with_its_line_and_proteans_key() {
    for (text, parts) in [
        ("[server.subscriptions.Billing]\nmessages_per_tick = 0", ["messages_per_tick", "not 0"]),
        ("[server.subscriptions.Billing]\nenable_dlq = \"${X|maybe}\"", ["enable_dlq", "maybe"]),
        ("[server.subscriptions.Billing]\nsubscription_profile = \"fats\"", ["subscription_profile", "\"fast\""]),
        ("[server.subscriptions.Billing]\nsubscription_type = \"straem\"", ["subscription_type", "\"stream\""]),
        ("[server.profiles.unused]\nmax_retrys = 1", ["max_retrys", "\"max_retries\""]),
        ("[server.profiles.unused]\ninherits = \"unused\"", ["inherits", "built-in"]),
        ("[server.profiles.Fast]\nmax_retries = 1", ["profiles.Fast", "built-in"]),
        ("[brokers.default]\nprovider = \"reddis\"", ["provider", "did you mean \"redis\""]),
        ("[server]\nprofiles = 1", ["server.profiles", "table"]),
        ("[brokers.default]\nURI = \"localhost\"\nprovider = \"redis\"", ["brokers.default.URI", "redis://"]),
    ] {
        assert_line(&domain(text).refuses(CHECK), &["domain.toml:2: ", parts[0], parts[1]]);
    }
}

#[test]
fn what_protean_would_silently_ignore_is_a_warning() {
    let text =
        "[server.subscriptions.Biling]\nmax_retrys = 1\n[brokers.default]\nprovider = \"redis\"\nURI = \"redis://h\"";
    let ran = domain(text).variable("PROTEAN_ENV", "prod").run(CHECK);
    assert_eq!(ran.code, 0);
    assert_line(&ran.stderr, &["domain.toml:1", "did you mean \"Billing\""]);
    assert_line(&ran.stderr, &["domain.toml:2", "did you mean \"max_retries\""]);
    assert_line(&ran.stderr, &["default_subscription_type"]);
    assert_line(&ran.stderr, &["PROTEAN_ENV"]);
}

#[test]
fn the_converted_file_resolves_to_the_same_values_and_keeps_its_variables() {
    let original = shop().variable("BROKER", "redis://:hunter2@db/1");
    let converted = original.run("convert --protean domain.toml").ok();
    assert!(!converted.contains("hunter2"), "{converted}");
    assert_line(&converted, &["retry_delay = \"${DELAY|0.25}s\""]);
    assert_line(&converted, &["# domain.toml:26", "tick_interval", "no equivalent"]);

    let copy = Folder::with(&[("forebay.toml", &converted)]).variable("BROKER", "redis://:hunter2@db/1");
    let [before, after] = [original.run(CHECK_JSON), copy.run("check --json")].map(Ran::json);
    assert_eq!(values(&after, "backends topics subscriptions"), values(&before, "backends topics subscriptions"));
}

#[test]
fn a_handlers_settings_reach_a_subscription_made_over_http_and_proteans_metrics_show_it() {
    let mut server = Server::prepare("");
    server.write("domain.toml", "[server.subscriptions.Billing]\nprofile = \"fast\"\nmessages_per_tick = 25");
    server.args.extend(["--protean".into(), "domain.toml".into()]);
    server.launch();
    server.put("/v1/subscriptions/Billing").json(json!({"topics": ["shop::order"]})).ok();
    assert_eq!(values(&server.status("Billing")["settings"], "batch_size max_attempts"), json!([25, 2]));

    server.publish_numbers("shop::order", 0..3, 1);
    server.settles("Billing", &[("lag", 3)]);
    let sample = |name: &str| {
        let labels = r#"{domain="shop",handler="Billing",stream="shop::order",type="stream"} "#;
        let scrape = server.get("/metrics").send().text();
        scrape.lines().find_map(|line| line.strip_prefix(&format!("protean_subscription_{name}{labels}"))?.parse().ok())
    };
    until_seen("the lag", || [sample("consumer_lag"), sample("status")], |seen| *seen == [Some(3.0), Some(0.0)]);
    server.drain("Billing");
    until_seen("no lag", || [sample("consumer_lag"), sample("status")], |seen| *seen == [Some(0.0), Some(1.0)]);
}
