use std::time::Duration;

use forebay_core::settings::key::Key;
use forebay_core::settings::{Config, keys, parse_duration, parse_size, show_duration, show_size};
use serde_json::{Value, json};

use crate::{assert_mentions, refusal, subscription, table};

const SIGNING_SECRET: &str = "whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg==";

fn shown(key: &str, value: Value) -> Value {
    subscription(&Config::default(), json!({key: value})).shown[key].clone()
}

fn assert_documented_defaults<S: Default + PartialEq + std::fmt::Debug>(keys: &[Key<S>]) {
    for key in keys {
        let mut settings = S::default();
        if key.default.is_empty() {
            assert!([json!(null), json!([]), json!({})].contains(&(key.show)(&settings, None)), "{}", key.name);
        } else {
            (key.set)(&mut settings, &key.default.into()).unwrap();
            assert_eq!(settings, S::default(), "{}", key.name);
        }
    }
}

#[test]
fn each_documented_default_is_the_real_one() {
    assert_documented_defaults(keys::ENGINE);
    assert_documented_defaults(keys::TOPIC);
    assert_documented_defaults(keys::SUBSCRIPTION);
}

#[test]
fn durations_and_sizes_survive_being_shown() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..2000 {
        let amount = random.u64(0..5000) * [1, 1000, 1024, 60_000, 1 << 20, 86_400_000][random.usize(..6)];
        assert_eq!(parse_duration(&show_duration(Duration::from_millis(amount))), Ok(Duration::from_millis(amount)));
        assert_eq!(parse_size(&show_size(amount)), Ok(amount));
    }
    assert_eq!([250, 90_000, 604_800_000].map(Duration::from_millis).map(show_duration), ["250ms", "90s", "7d"]);
    assert_eq!([1 << 20, 64_000, 1025].map(show_size), ["1MiB", "64KB", "1025B"]);
}

#[test]
fn text_is_converted_and_letter_case_does_not_matter() {
    assert_eq!(shown("batch_size", json!(" 25 ")), 25);
    assert_eq!(shown("adaptive", json!("TRUE")), true);
    assert_eq!(shown("rate_limit", json!("0.5")), 0.5);
    assert_eq!(shown("overflow", json!("Drop-Oldest")), "drop-oldest");
    assert_eq!(shown("profile", json!("FAST")), "fast");
    assert_eq!(shown("timeout", json!("90S")), "90s");
    assert_eq!(shown("max_backlog_bytes", json!(2048)), "2KiB");
    assert_eq!(shown("topics", json!(["b", "a", "b"])), json!(["b", "a"]));
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    for (key, value, named) in [
        ("max_atempts", json!(3), "did you mean \"max_attempts\""),
        ("retry_delay", json!("soon"), "soon"),
        ("retry_delay", json!(5), "unit"),
        ("retry_delay", json!("5M"), "ambiguous"),
        ("timeout", json!("0s"), "from 1ms"),
        ("timeout", json!("99999999999999999999999y"), "not a duration"),
        ("concurrency", json!(0), "from 1 to 100000"),
        ("concurrency", json!(u64::MAX), "from 1 to 100000"),
        ("batch_size", json!(1.5), "whole number"),
        ("max_attempts", json!(-1), "not -1"),
        ("rate_limit", json!("NaN"), "NaN"),
        ("max_backlog_bytes", json!("-1KiB"), "-1KiB"),
        ("dead_letter", json!("dql"), "did you mean \"dlq\""),
        ("order_by", json!("order_id"), "data.PATH"),
        ("topics", json!([]), "at least one topic"),
        ("topics", json!(["a b"]), "not a valid name"),
        ("target", json!("localhost:8080/hook"), "http://"),
        ("headers", json!({"FOREBAY-Id": "x"}), "Forebay's own"),
        ("headers", json!({"Content-Length": "1"}), "Forebay's own"),
        ("headers", json!({"X-A": "1", "x-a": "2"}), "twice"),
        ("headers", json!({"X-A": "***"}), "how a secret is shown"),
    ] {
        assert_mentions(&refusal(json!({key: value})), &[&format!("subscriptions.s.{key}: "), named]);
    }
}

#[test]
fn secrets_are_masked_when_shown() {
    let keys = json!({
        "target": "https://me:hunter2@example.org/hook?token=hunter2#hunter2",
        "headers": {"Authorization": "Bearer hunter2"},
        "signing_secret": SIGNING_SECRET,
    });
    let resolved = subscription(&Config::default(), keys);
    assert_eq!(resolved.shown["target"], "https://me:***@example.org/hook?***");
    assert_eq!(resolved.shown["headers"], json!({"Authorization": "***"}));
    assert_eq!(resolved.shown["signing_secret"], "***");
    assert!(!format!("{resolved:?}").contains("hunter2"));
    assert_eq!(resolved.settings.headers["Authorization"].expose(), "Bearer hunter2");
    assert_eq!(shown("target", json!("http://hunter2@example.org")), "http://***@example.org/");
}

#[test]
fn an_error_never_quotes_a_secret() {
    for keys in [
        json!({"target": "ftp://me:hunter2@example.org"}),
        json!({"target": "http://me:hunter2@example.org:99999"}),
        json!({"target": ["http://me:hunter2@example.org"]}),
        json!({"signing_secret": "hunter2"}),
        json!({"headers": "Authorization: hunter2"}),
        json!({"headers": {"Authorization: hunter2": ""}}),
        json!({"headers": {"Authorization": "hunter2\r\nX-Other: 1"}}),
        json!({"targte": "http://me:hunter2@example.org"}),
    ] {
        assert!(!refusal(keys.clone()).contains("hunter2"), "{keys}");
    }
}

#[test]
fn what_is_shown_can_be_set_again() {
    let config = Config::default();
    let first = subscription(&config, json!({"profile": "debug", "filter": "data.n > 1", "order_by": "data.a.b"}));
    // Setting what is shown states it, and a stated `breaker_reset` is exact.
    let mut stated = first.settings.clone();
    stated.breaker_reset_is_stated = true;
    assert_eq!(config.resolve_subscription("s", &first.shown).unwrap().settings, stated);
    let topic = config.resolve_topic("t", &table(json!({"retention": "FOREVER", "max_bytes": "1.5GiB"}))).unwrap();
    assert_eq!(config.resolve_topic("t", &topic.shown).unwrap().shown, topic.shown);
}

#[test]
fn a_duration_one_past_the_largest_is_an_error() {
    assert!(parse_duration("18446744073709551615s 1000ms").unwrap_err().contains("not a duration"));
}
