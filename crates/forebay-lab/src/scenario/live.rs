//! A scenario made from a live subscription's settings and measured rates.

use std::time::Duration;

use forebay_core::diagnosis::SubscriptionStatus;
use forebay_core::diagnosis::words::{count, rate, span};
use forebay_core::settings::{Mode, Table, show_duration};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{EVENTS_MAX, Scenario, Section};
use crate::LabError;

/// Settings that say where events go or what is in them, which the lab does not simulate.
const LEFT_OUT: [&str; 9] =
    ["topics", "target", "headers", "signing_secret", "target_ca", "profile", "group", "filter", "dead_letter_topic"];
const DURATION_SECONDS: f64 = 300.0;
/// Leaves room to double the rate within [`EVENTS_MAX`].
const EVENTS_AT_FIRST: f64 = EVENTS_MAX as f64 / 3.0;

/// What a server says of a subscription.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Live {
    pub status: SubscriptionStatus,
    /// Of all its topics together.
    pub partitions: u32,
}

impl Scenario {
    /// Its topics become one, and what its filter rejects is left out of the rate.
    pub fn from_live(Live { status, partitions }: &Live) -> Result<Self, LabError> {
        let ledger = &status.ledger;
        let passed = 1.0 - (ledger.filtered as f64 / ledger.received.max(1) as f64).min(1.0);
        let inflow = (status.publish_rate * passed * 100.0).round() / 100.0;
        let duration = (EVENTS_AT_FIRST / inflow).clamp(1.0, DURATION_SECONDS).floor();
        let waiting = ledger.lag.saturating_add(ledger.pending);
        let backlog = waiting.min(EVENTS_AT_FIRST as u64);
        let (consumer, handler_note) = consumer(status, status.finish_rate * passed);

        let mut scenario = Self::empty();
        scenario.subscription_name.clone_from(&status.name);
        scenario.topic_name = status.topics.first().cloned().unwrap_or(scenario.topic_name);
        let cut = if backlog < waiting { format!(" (of {})", count(waiting)) } else { String::new() };
        scenario.description = format!(
            "{} as it is now: {} in, {}{cut} waiting, {handler_note}",
            status.name,
            rate(inflow),
            count(backlog)
        );
        let event_size = status.backlog_bytes.checked_div(ledger.backlog()).map_or(256, |size| size.min(1 << 20));
        let retention = status.retention_seconds.map_or("forever".into(), duration_text);
        let tables = [
            (Section::Run, json!({"duration": duration_text(duration)})),
            (Section::Topic, json!({"partitions": partitions, "retention": retention})),
            (Section::Consumer, consumer),
            (
                Section::Producer,
                json!({"rate": inflow, "event_size": event_size, "backlog": backlog,
                       "backlog_age": duration_text(status.lag_seconds)}),
            ),
        ];
        for (section, table) in tables {
            *scenario.table_mut(section) = serde_json::from_value(table).unwrap_or_default();
        }
        *scenario.table_mut(Section::Subscription) = settings(status);
        scenario.plan()?;
        Ok(scenario)
    }
}

fn settings(status: &SubscriptionStatus) -> Table {
    let known = Section::Subscription.keys();
    let chosen = |key: &String| status.origins.get(key).is_none_or(|origin| origin != "built-in");
    let simulated = |key: &String| known.contains(&key.as_str()) && !LEFT_OUT.contains(&key.as_str());
    let mut settings = status.settings.clone();
    settings.retain(|key, value| chosen(key) && simulated(key) && !value.is_null());
    settings
}

/// The `[consumer]` table, and how its time was found.
fn consumer(status: &SubscriptionStatus, outflow: f64) -> (Value, String) {
    const ASSUMED_SECONDS: f64 = 0.01;
    let mut seconds = status.delivery_seconds.unwrap_or(ASSUMED_SECONDS).max(1e-6);
    let mut pullers = None;
    if status.mode == Mode::Pull {
        let batch = status.settings.get("batch_size").and_then(Value::as_f64).unwrap_or(1.0).max(1.0);
        let busy = (outflow * seconds / batch).round().clamp(1.0, 10_000.0);
        // With a backlog to take from, what they finish is all that they can, idle time between pulls included.
        if status.ledger.lag as f64 > batch && outflow > 0.0 {
            seconds = busy * batch / outflow;
        }
        pullers = Some(busy as u32);
    }
    let time = span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let note = match (status.delivery_seconds, pullers) {
        (None, _) => format!("and no delivery to measure, so {time} is assumed"),
        (_, Some(_)) => format!("an estimated {time} a pull"),
        _ => format!("{time} a delivery"),
    };
    (json!({"handler_time": duration_text(seconds), "batch_event_time": "0s", "pullers": pullers}), note)
}

fn duration_text(seconds: f64) -> String {
    show_duration(Duration::from_micros((seconds * 1e6).round() as u64))
}
