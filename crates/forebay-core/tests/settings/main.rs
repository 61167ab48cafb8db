//! Settings, capabilities and filters, as users write them.

mod backends;
mod bodies;
mod catalog;
mod conflicts;
mod endpoints;
mod filters;
mod matching;
mod networks;
mod preview;
mod resolving;
mod values;

use forebay_core::settings::{Config, Resolved, SubscriptionSettings, Table};
use serde_json::{Value, json};

fn table(keys: Value) -> Table {
    keys.as_object().unwrap().clone()
}

/// A subscription of the topic `t`, unless `keys` names others.
fn on_t(keys: Value) -> Table {
    table(json!({"topics": "t"})).into_iter().chain(table(keys)).collect()
}

fn subscription(config: &Config, keys: Value) -> Resolved<SubscriptionSettings> {
    config.resolve_subscription("s", &on_t(keys)).unwrap()
}

fn refusal(keys: Value) -> String {
    Config::default().resolve_subscription("s", &on_t(keys)).unwrap_err().to_string()
}

fn errors(config: &Config) -> Vec<String> {
    config.validate().err().unwrap_or_default().iter().map(ToString::to_string).collect()
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
