//! The built-in profiles.

use std::sync::LazyLock;

use serde_json::json;

use super::Table;

pub static BUILT_IN: LazyLock<[(&str, Table); 5]> = LazyLock::new(|| {
    let profiles = [
        ("production", json!({"batch_size": 100, "max_attempts": 3, "retry_delay": "1s", "history": 100_000})),
        ("fast", json!({"batch_size": 10, "max_attempts": 2, "retry_delay": "0s", "history": 100_000})),
        ("batch", json!({"batch_size": 500, "max_attempts": 5, "retry_delay": "2s", "history": 500_000})),
        (
            "debug",
            json!({"batch_size": 1, "max_attempts": 1, "retry_delay": "0s", "history": 1000,
                   "concurrency": 1, "dead_letter": "discard", "log_deliveries": true}),
        ),
        (
            "projection",
            json!({"batch_size": 100, "max_attempts": 3, "retry_delay": "1s", "history": "none", "concurrency": 1}),
        ),
    ];
    profiles.map(|(name, keys)| (name, keys.as_object().cloned().unwrap_or_default()))
});

/// The built-in profile of this name, in any letter case.
pub fn built_in(name: &str) -> Option<&'static (&'static str, Table)> {
    BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))
}

pub fn built_in_names<'a>() -> impl Iterator<Item = &'a str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}
