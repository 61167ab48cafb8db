//! The keys that tune a handler. Protean takes them in a profile, in a handler's table and for the whole server.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use forebay_core::settings::keys::{ATTEMPTS_MAX, BATCH_SIZE_MAX};
use forebay_core::settings::kinds::{Count, Flag, Kind, Rate};
use forebay_core::settings::show_duration;
use serde_json::Value;

use crate::config::Location;

pub(super) struct Translation {
    pub theirs: &'static str,
    pub ours: &'static str,
    pub convert: fn(&Value) -> Result<Value, String>,
}

pub(super) const TRANSLATIONS: [Translation; 7] = [
    Translation {
        theirs: "messages_per_tick",
        ours: "batch_size",
        convert: |value| Ok(whole(value, 1)?.min(BATCH_SIZE_MAX.into()).into()),
    },
    Translation {
        theirs: "max_retries",
        ours: "max_attempts",
        convert: |value| Ok(whole(value, 0)?.clamp(1, ATTEMPTS_MAX.into()).into()),
    },
    Translation { theirs: "retry_delay_seconds", ours: "retry_delay", convert: |value| seconds(value, 0.0..=YEAR) },
    Translation {
        theirs: "enable_dlq",
        ours: "dead_letter",
        convert: |value| Ok(if Flag.read(value)? { "dlq" } else { "discard" }.into()),
    },
    Translation {
        theirs: "circuit_breaker_threshold",
        ours: "breaker_threshold",
        convert: |value| Ok(whole(value, 1)?.into()),
    },
    Translation {
        theirs: "circuit_breaker_reset_seconds",
        ours: "breaker_reset",
        convert: |value| seconds(value, 0.001..=YEAR),
    },
    Translation { theirs: "retention_maxlen", ours: "history", convert: |value| Ok(whole(value, 1)?.into()) },
];

/// Protean's other keys for a handler, and why each has no equivalent.
pub(super) const WITHOUT_EQUIVALENT: [(&str, &str); 6] = [
    ("tick_interval", "Forebay wakes when an event arrives; rate_limit paces a consumer"),
    ("blocking_timeout_ms", "Forebay wakes when an event arrives"),
    ("position_update_interval", "every acknowledgement is recorded"),
    ("origin_stream", "a filter on data.metadata.domain.origin_stream does the same"),
    ("dlq_retention_hours", "dead letters stay until they are purged"),
    ("dlq_alert_threshold", "any dead letter raises the finding dead-letters"),
];

const YEAR: f64 = 365.0 * 86_400.0;

fn whole(value: &Value, least: u64) -> Result<u64, String> {
    Count(least..=1_000_000_000_000).read(value)
}

pub(super) fn seconds(value: &Value, range: RangeInclusive<f64>) -> Result<Value, String> {
    let micros = (Rate(range).read(value)? * 1e6).round();
    Ok(show_duration(Duration::from_micros(micros as u64)).into())
}

/// One translated key.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub value: Value,
    /// The same for `forebay.toml`, still with its variable where that means the same there.
    pub written: Value,
    pub location: Location,
}

/// A profile that a table selects.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// In lower case.
    pub name: String,
    pub location: Location,
    /// Protean's guide shows a spelling that Protean ignores.
    pub honoured_by_protean: bool,
}

/// What the server, a profile or a handler says.
#[derive(Clone, Debug, Default)]
pub(super) struct Tuning {
    pub location: Location,
    /// For a profile, the one that it inherits.
    pub profile: Option<Choice>,
    /// By Forebay's names.
    pub settings: BTreeMap<String, Setting>,
}

impl Tuning {
    pub fn values(&self) -> impl Iterator<Item = (String, Value)> {
        self.settings.iter().map(|(key, setting)| (key.clone(), setting.value.clone()))
    }
}
