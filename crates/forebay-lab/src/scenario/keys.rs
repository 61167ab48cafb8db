//! The keys of a scenario's own tables. `[topic]` and `[subscription]` take the server's.

use std::time::Duration;

use forebay_core::cause::Cause;
use forebay_core::key;
use forebay_core::settings::key::Key;
use forebay_core::settings::kinds::{Count, Flag, Kind, Limit, Optional, Parsed, Rate, Size, Span, Word};
use serde_json::Value;

use super::EVENTS_MAX;

const DAY: Duration = Duration::from_secs(86_400);
const INSTANT: Span = Span(Duration::ZERO..=DAY);
const AGE: Span = Span(Duration::ZERO..=Duration::from_secs(3650 * 86_400));
const SHARE: Rate = Rate(0.0..=1.0);
const CAUSE: Parsed<Cause> =
    Parsed { takes: "a cause of failure, such as \"timeout\"", parse: str::parse, show: Cause::to_string };

/// A list of durations.
struct Times;

impl Kind for Times {
    type Read = Vec<Duration>;

    fn read(&self, value: &Value) -> Result<Vec<Duration>, String> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if items.len() > 1000 {
            return Err(format!("expected {}", self.takes()));
        }
        items.iter().map(|item| Span(Duration::from_micros(1)..=DAY).read(item)).collect()
    }

    fn show(&self, times: &Vec<Duration>, _: Option<&str>) -> Value {
        if times.is_empty() { Value::Null } else { times.iter().map(|time| INSTANT.show(time, None)).collect() }
    }

    fn takes(&self) -> String {
        "a list of up to 1,000 durations".into()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub duration: Duration,
    pub rate_window: Duration,
    pub commit_time: Duration,
    pub paused: bool,
    pub park_poison: bool,
    pub resume_disabled: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Producer {
    pub rate: f64,
    pub keys: u32,
    pub hot_key_share: f64,
    pub event_size: u64,
    pub starts_after: Duration,
    pub backlog: u64,
    pub backlog_age: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Consumer {
    pub handler_time: Duration,
    pub batch_event_time: Option<Duration>,
    pub jitter: f64,
    pub handler_spread: Vec<Duration>,
    pub failure_rate: f64,
    pub failing_share: f64,
    pub down: bool,
    pub away: Duration,
    pub failure_cause: Option<Cause>,
    pub failure_status: Option<u16>,
    pub capacity: Option<u32>,
    pub pullers: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncidentKind {
    Outage,
    Poison,
    Burst,
}

#[derive(Clone, Debug, Default)]
pub struct Incident {
    pub kind: Option<IncidentKind>,
    pub at: Option<Duration>,
    pub lasts: Duration,
    pub events: u64,
}

const KINDS: Word<IncidentKind> =
    Word(&[("outage", IncidentKind::Outage), ("poison", IncidentKind::Poison), ("burst", IncidentKind::Burst)]);

#[rustfmt::skip]
pub const RUN: &[Key<Run>] = &[
    key!("duration", duration, Span(Duration::from_secs(1)..=DAY), "5m",
        "How much time is simulated."),
    key!("rate_window", rate_window, Span(Duration::from_secs(1)..=DAY), "60s",
        "The server's `rate_window`."),
    key!("commit_time", commit_time, Span(Duration::ZERO..=Duration::from_secs(10)), "0s",
        "The mean time from an ack until it is durable. An ordered key's next event waits for it."),
    key!("paused", paused, Flag, "false",
        "The subscription is paused for the whole run."),
    key!("park_poison", park_poison, Flag, "false",
        "An operator parks each event that a `poison-event` finding names."),
    key!("resume_disabled", resume_disabled, Flag, "false",
        "An operator resumes a disabled subscription once no outage is going on."),
];

#[rustfmt::skip]
pub const PRODUCER: &[Key<Producer>] = &[
    key!("rate", rate, Rate(0.0..=1_000_000.0), "2000",
        "Events a second, evenly spaced."),
    key!("keys", keys, Count(0..=1_000_000_000u32), "10000",
        "How many keys the events are drawn from; 0 gives them none."),
    key!("hot_key_share", hot_key_share, SHARE, "0",
        "The share of events that have the key `hot`."),
    key!("event_size", event_size, Size(0..=1 << 20), "256B",
        "The size of each body."),
    key!("starts_after", starts_after, INSTANT, "0s",
        "When the first event is published."),
    key!("backlog", backlog, Count(0..=EVENTS_MAX), "0",
        "Events that are waiting when the run starts."),
    key!("backlog_age", backlog_age, AGE, "0s",
        "The age of the oldest of those; the rest are spread evenly."),
];

#[rustfmt::skip]
pub const CONSUMER: &[Key<Consumer>] = &[
    key!("handler_time", handler_time, Span(Duration::from_micros(1)..=DAY), "2.5ms",
        "How long one delivery takes."),
    key!("batch_event_time", batch_event_time, Optional(INSTANT), "",
        "What each further event of a batch adds; unset, a tenth of `handler_time`."),
    key!("handler_spread", handler_spread, Times, "",
        "Up to 1,000 equally likely times of a delivery, scaled so that their mean is `handler_time`."),
    key!("jitter", jitter, SHARE, "0",
        "A delivery's time varies by up to this share, either way."),
    key!("failure_rate", failure_rate, SHARE, "0",
        "The share of deliveries that are rejected at random."),
    key!("failing_share", failing_share, SHARE, "0",
        "The share of events that fail on every try."),
    key!("down", down, Flag, "false",
        "For the whole run every push fails, or nothing pulls."),
    key!("away", away, AGE, "0s",
        "How long the consumer has been away when the run starts."),
    key!("failure_cause", failure_cause, Optional(CAUSE), "",
        "How a try fails, such as `timeout` or `tls`; unset, `refused` while it is down and \
         otherwise `status` or `nack`."),
    key!("failure_status", failure_status, Optional(Count(300..=599u16)), "",
        "The status of a failing answer; unset, 500."),
    key!("capacity", capacity, Limit(Count(1..=1_000_000u32)), "",
        "Requests it serves at once. More slow it down, and beyond twice as many it answers a third with 503."),
    key!("pullers", pullers, Limit(Count(1..=10_000u32)), "",
        "Consumers that pull `batch_size` events at a time. Unset, events are pushed."),
];

#[rustfmt::skip]
pub const INCIDENT: &[Key<Incident>] = &[
    key!("kind", kind, Optional(KINDS), "",
        "`outage`: the consumer is down. `poison`: an event that always fails. `burst`: many events at once."),
    key!("at", at, Optional(INSTANT), "",
        "When; unset, a fifth of the way through the run."),
    key!("lasts", lasts, INSTANT, "20s",
        "How long an outage lasts."),
    key!("events", events, Count(1..=EVENTS_MAX), "10000",
        "The size of a burst."),
];
