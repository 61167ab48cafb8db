//! `retry_schedule`, and the keys whose place it takes.

use std::time::Duration;

use serde_json::Value;

use super::config::Layer;
use super::kinds::{Kind, Span, texts};
use super::{Resolved, SubscriptionSettings, show_duration};

const KEY: &str = "retry_schedule";
pub(super) const REPLACED_KEYS: [&str; 3] = ["max_attempts", "backoff", "retry_delay"];
const WAITS_MAX: usize = 100;
const WAIT: Span = Span(Duration::ZERO..=Duration::from_secs(365 * 86_400));

/// Reads `"none"` as no waits at all.
pub(super) struct Schedule;

impl Kind for Schedule {
    type Read = Vec<Duration>;

    fn read(&self, value: &Value) -> Result<Vec<Duration>, String> {
        match &texts(self, value, WAITS_MAX)?[..] {
            [] => Err("expected at least one wait; for no retry at all, set max_attempts = 1".into()),
            [word] if word.eq_ignore_ascii_case("none") => Ok(Vec::new()),
            waits => waits.iter().map(|wait| WAIT.read(&wait.as_str().into())).collect(),
        }
    }

    fn show(&self, waits: &Vec<Duration>, _: Option<&str>) -> Value {
        if waits.is_empty() { Value::Null } else { waits.iter().map(|wait| show_duration(*wait)).collect() }
    }

    fn takes(&self) -> String {
        format!("a list of 1 to {WAITS_MAX} durations of up to 365d, or \"none\"")
    }
}

/// Decides between a schedule and the keys that it replaces: the stronger table wins, and within one table the schedule.
pub(super) fn fit_schedule(resolved: &mut Resolved<SubscriptionSettings>, layers: &[Layer]) {
    if resolved.settings.retry.retry_schedule.is_empty() {
        return;
    }
    let decides = |layer: &&Layer| REPLACED_KEYS.iter().chain([&KEY]).any(|key| layer.get(key).is_some());
    let Some(written) = layers.iter().rfind(decides).and_then(|layer| layer.get(KEY)) else {
        resolved.settings.retry.retry_schedule = Vec::new();
        resolved.shown.insert(KEY.into(), Value::Null);
        return;
    };
    let has_breaker = resolved.is_written("breaker_threshold") || resolved.is_written("breaker_reset");
    let Resolved { settings, shown, .. } = resolved;
    settings.retry.max_attempts = settings.retry.attempts_max();
    if !has_breaker {
        settings.breaker_threshold = 0;
    }
    let spellings = texts(&Schedule, written, WAITS_MAX).unwrap_or_default();
    let waits = settings.retry.retry_schedule.iter().zip(&spellings).map(|(wait, text)| WAIT.show(wait, Some(text)));
    shown.insert(KEY.into(), waits.collect());
    shown.insert("max_attempts".into(), settings.retry.max_attempts.into());
    shown.insert("breaker_threshold".into(), settings.breaker_threshold.into());
    shown.insert("backoff".into(), Value::Null);
    shown.insert("retry_delay".into(), Value::Null);
}
