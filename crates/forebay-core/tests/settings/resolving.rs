use forebay_core::settings::{Config, CreateTopics};
use serde_json::{Value, json};

use crate::{assert_mentions, errors, on_t, refusal, subscription, table};

/// A key's value and its origin.
fn traced(config: &Config, own: Value, key: &str) -> (Value, String) {
    let resolved = subscription(config, own);
    (resolved.shown[key].clone(), resolved.origins[key].to_string())
}

fn declaring(subscriptions: Value) -> Config {
    let mut config = Config::default();
    config.subscriptions = table(subscriptions).into_iter().map(|(name, keys)| (name, on_t(keys))).collect();
    config
}

#[test]
fn the_built_in_profiles_have_their_documented_values() {
    let values = |profile: &str| {
        let shown = subscription(&Config::default(), json!({"profile": profile})).shown;
        let keys = ["batch_size", "max_attempts", "retry_delay", "history", "concurrency", "dead_letter"];
        Value::from(keys.map(|key| shown[key].clone()).to_vec())
    };
    assert_eq!(values("production"), json!([100, 3, "1s", 100_000, 10_000, "dlq"]));
    assert_eq!(values("fast"), json!([10, 2, "0s", 100_000, 10_000, "dlq"]));
    assert_eq!(values("batch"), json!([500, 5, "2s", 500_000, 10_000, "dlq"]));
    assert_eq!(values("debug"), json!([1, 1, "0s", 1000, 1, "discard"]));
    assert_eq!(values("projection"), json!([100, 3, "1s", null, 1, "dlq"]));
}

#[test]
fn own_keys_beat_the_profile_which_beats_the_defaults() {
    let mut config = Config::default();
    config.default_subscription = table(json!({"batch_size": 7, "max_attempts": 8, "timeout": "9s", "history": 5}));
    config.profiles.insert("reports".into(), table(json!({"inherits": "Batch", "max_attempts": 10})));
    let own = || json!({"profile": "reports", "retry_delay": "3s", "max_attempts": null});
    assert_eq!(traced(&config, own(), "retry_delay"), (json!("3s"), "own".into()));
    assert_eq!(traced(&config, own(), "max_attempts"), (json!(10), "profile reports".into()));
    assert_eq!(traced(&config, own(), "batch_size"), (json!(500), "profile batch".into()));
    assert_eq!(traced(&config, own(), "timeout"), (json!("9s"), "defaults".into()));
    assert_eq!(traced(&config, own(), "breaker_reset"), (json!("60s"), "built-in".into()));
    assert_eq!(traced(&config, json!({"profile": "projection"}), "history").0, json!(null));
}

#[test]
fn the_default_profile_serves_those_that_name_none_and_yields_to_the_other_defaults() {
    let mut config = Config::default();
    config.default_subscription = table(json!({"profile": "debug", "batch_size": 7}));
    assert_eq!(traced(&config, json!({}), "batch_size"), (json!(7), "defaults".into()));
    assert_eq!(traced(&config, json!({}), "max_attempts"), (json!(1), "profile debug".into()));
    assert_eq!(traced(&config, json!({"profile": "fast"}), "dead_letter"), (json!("dlq"), "built-in".into()));
}

#[test]
fn a_preset_yields_only_to_the_subscriptions_own_keys() {
    let mut config = Config::default();
    config.presets.insert("s".into(), table(json!({"profile": "fast", "batch_size": 25, "timeout": "5s"})));
    assert_eq!(traced(&config, json!({}), "max_attempts"), (json!(2), "profile fast".into()));
    assert_eq!(traced(&config, json!({"profile": "batch"}), "batch_size"), (json!(25), "preset".into()));
    assert_eq!(traced(&config, json!({"timeout": "6s"}), "timeout"), (json!("6s"), "own".into()));
}

#[test]
fn the_concurrency_shown_is_that_of_the_mode() {
    let config = Config::default();
    assert_eq!(traced(&config, json!({}), "concurrency").0, 10_000);
    assert_eq!(traced(&config, json!({"target": "http://127.0.0.1/"}), "concurrency").0, 32);
}

#[test]
fn a_profile_is_checked_even_if_nothing_uses_it() {
    assert_mentions(&refusal(json!({"profile": "prodution"})), &["did you mean \"production\""]);
    for (name, keys, named) in [
        ("b", json!({"inherits": "a"}), "profiles.b.inherits"),
        ("b", json!({"profile": "fast"}), "profiles.b.profile"),
        ("b", json!({"batch_sise": 1}), "profiles.b.batch_sise"),
        ("Fast", json!({}), "built-in"),
    ] {
        let mut config = Config::default();
        config.profiles = [("a".into(), table(json!({}))), (name.into(), table(keys))].into();
        assert_mentions(&errors(&config).concat(), &[named]);
    }
}

#[test]
fn every_error_is_reported_and_a_shared_one_only_once() {
    let mut config = declaring(json!({"a": {"timeout": 1, "profile": "x"}, "b": {"start": "soon"}}));
    config.default_subscription = table(json!({"batch_size": 0}));
    config.engine.rate_window = std::time::Duration::ZERO;
    let mut paths: Vec<_> = config.validate().unwrap_err().iter().map(|error| error.path.join(".")).collect();
    paths.sort();
    let own = ["subscriptions.a.profile", "subscriptions.a.timeout", "subscriptions.b.start"];
    assert_eq!(paths, [&["defaults.subscription.batch_size", "server.rate_window"], own.as_slice()].concat());
}

#[test]
fn dead_letters_may_not_come_back() {
    assert_mentions(&refusal(json!({"dead_letter_topic": "t"})), &["would loop"]);
    let chain = declaring(
        json!({"a": {"topics": "x", "dead_letter_topic": "y"}, "b": {"topics": "y", "dead_letter_topic": "t"}}),
    );
    assert_eq!(errors(&chain), [""; 0]);
    let closing = on_t(json!({"dead_letter_topic": "x"}));
    let refused = chain.resolve_subscription("s", &closing).unwrap_err().to_string();
    assert_mentions(&refused, &["would loop", "through the subscription b"]);

    let mut closed = chain;
    closed.subscriptions.insert("s".into(), closing);
    assert_eq!(errors(&closed).len(), 3);
}

#[test]
fn only_declared_topics_may_be_named_when_the_server_says_so() {
    let mut config = declaring(json!({"s": {"topics": ["ordres", "forebay.findings"]}}));
    config.topics.insert("orders".into(), table(json!({})));
    assert_eq!(errors(&config), [""; 0]);
    assert_mentions(&config.warnings()[0].to_string(), &["ordres is not declared, but orders is"]);
    config.engine.create_topics = CreateTopics::Declared;
    let [error] = errors(&config).try_into().unwrap();
    assert_mentions(&error, &["subscriptions.s.topics", "did you mean \"orders\""]);
}

#[test]
fn a_projection_is_warned_unless_its_topics_are_kept_for_ever() {
    let mut config = declaring(json!({"s": {"profile": "mine"}}));
    config.profiles.insert("mine".into(), table(json!({"inherits": "projection"})));
    assert_mentions(&config.warnings()[0].to_string(), &["keeps events for 7d", "forever"]);
    config.default_topic = table(json!({"retention": "forever"}));
    assert_eq!(config.warnings(), []);
}

#[test]
fn a_key_without_effect_is_warned_of() {
    let config = declaring(json!({"s": {"overflow": "drop-oldest", "push_batch": 5}}));
    let keys: Vec<_> = config.warnings().into_iter().map(|warning| warning.path[2].clone()).collect();
    assert_eq!(keys, ["push_batch", "overflow"]);
}
