//! The values that Protean itself would resolve, under Forebay's names.

use forebay::Table;
use forebay_core::settings::profiles::built_in;
use serde_json::{Value, json};

use super::Domain;
use super::tuning::Tuning;

fn table(values: Value) -> Table {
    values.as_object().cloned().unwrap_or_default()
}

/// Where a custom profile without `inherits` starts.
pub(super) fn base() -> Table {
    table(json!({"batch_size": 10, "max_attempts": 3, "retry_delay": "1s",
                 "dead_letter": "dlq", "breaker_threshold": 10, "breaker_reset": "1m"}))
}

/// The built-in values of Protean's `[server]`, which hide most of a server-wide profile.
pub(super) fn bare() -> Table {
    table(json!({"batch_size": 100, "max_attempts": 3, "retry_delay": "1s", "dead_letter": "dlq"}))
}

pub(super) fn profile_values(domain: &Domain, name: &str) -> Table {
    let custom = domain.profiles.get(name);
    let root = custom.map_or(Some(name), |custom| Some(custom.profile.as_ref()?.name.as_str()));
    let mut values = base();
    // Forebay's built-in profiles have Protean's numbers, and a few keys more.
    let shared = root.and_then(built_in).into_iter().flat_map(|(_, keys)| keys.clone());
    values.extend(shared.filter(|(key, value)| key != "concurrency" && key != "log_deliveries" && value != "none"));
    if root == Some("projection") {
        values.insert("dead_letter".into(), "discard".into());
    }
    values.extend(custom.into_iter().flat_map(Tuning::values));
    values
}

pub(super) fn resolve(domain: &Domain, handler: Option<&Tuning>) -> Table {
    let chosen = |tuning: &Tuning| {
        let choice = tuning.profile.as_ref().filter(|choice| choice.honoured_by_protean)?;
        Some(profile_values(domain, &choice.name))
    };
    let handlers_profile = handler.and_then(chosen);
    let mut values = base();
    values.insert("history".into(), Value::Null);
    values.extend(chosen(&domain.server).filter(|_| handlers_profile.is_none()).unwrap_or_default());
    values.extend(bare().into_iter().chain(domain.server.values()));
    values.extend(handlers_profile.unwrap_or_default());
    // A handler's table may hold Forebay's own keys too, which Protean ignores.
    let own = handler.into_iter().flat_map(|handler| &handler.settings);
    let theirs = own.filter(|(key, setting)| !setting.location.key.ends_with(&format!(".{key}")));
    values.extend(theirs.map(|(key, setting)| (key.clone(), setting.value.clone())));
    values
}
