//! A scenario made from a live subscription: its settings, its backlog, and what was measured of it.

use std::time::Duration;

use forebay_core::diagnosis::SubscriptionStatus;
use forebay_core::diagnosis::words::{self, count, counted, rate, seconds};
use forebay_core::settings::{Mode, Table, show_duration};
use forebay_core::stats::{CircuitState, State};
use forebay_core::workload::Workload;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{EVENTS_MAX, Scenario, Section};
use crate::LabError;

/// Settings that say where events go or what is in them, which the lab does not simulate.
const LEFT_OUT: [&str; 10] = [
    "topics",
    "target",
    "headers",
    "signing_secret",
    "target_ca",
    "profile",
    "group",
    "match",
    "filter",
    "dead_letter_topic",
];
const DURATION_SECONDS: f64 = 300.0;
const DAY_SECONDS: f64 = 86_400.0;
/// Leaves room to double the rate within [`EVENTS_MAX`].
const EVENTS_AT_FIRST: f64 = EVENTS_MAX as f64 / 3.0;
const ASSUMED_HANDLER_SECONDS: f64 = 0.01;
/// Fewer deliveries or events than this say little about their spread.
const SAMPLE_MIN: usize = 20;

/// What a server says of a subscription.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Live {
    pub status: SubscriptionStatus,
    /// Of all its topics together.
    pub partitions: u32,
    #[serde(default)]
    pub workload: Workload,
}

/// A scenario in the making, with the words for it.
struct Draft<'a> {
    status: &'a SubscriptionStatus,
    workload: &'a Workload,
    scenario: Scenario,
    /// The share of events that its filter lets through.
    passed: f64,
    facts: Vec<String>,
    caveats: Vec<String>,
}

impl Live {
    /// Its topics become one, and what its filter rejects is left out of the rate. Also says what is not carried over.
    pub(crate) fn scenario(&self) -> Result<(Scenario, Vec<String>), LabError> {
        let Self { status, partitions, workload } = self;
        let mut scenario = Scenario::empty();
        scenario.subscription_name.clone_from(&status.name);
        scenario.topic_name = status.topics.first().cloned().unwrap_or(scenario.topic_name);
        *scenario.table_mut(Section::Subscription) = settings(status);
        let ever_passed = 1.0 - (status.ledger.filtered as f64 / status.ledger.received.max(1) as f64).min(1.0);
        // The filter may have changed. But a sample weighs a busy topic no more than a quiet one.
        let passed = match workload.accepted_share.map(|share| share.clamp(0.0, 1.0)) {
            Some(share) if status.topics.len() == 1 => share,
            share => share.unwrap_or_default().max(ever_passed),
        };
        let mut draft = Draft { status, workload, scenario, passed, facts: Vec::new(), caveats: Vec::new() };
        draft.set(Section::Topic, "partitions", *partitions);
        draft.set(Section::Topic, "retention", status.retention_seconds.map_or("forever".into(), duration_text));
        draft.traffic();
        draft.keys();
        draft.handler();
        draft.failures();
        draft.state();
        draft.scenario.description = format!("{} as it is now: {}", status.name, draft.facts.join(", "));
        draft.scenario.plan()?;
        Ok((draft.scenario, draft.caveats))
    }
}

impl Draft<'_> {
    fn set(&mut self, section: Section, key: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.scenario.table_mut(section).insert(key.into(), value);
        }
    }

    fn traffic(&mut self) {
        let (status, ledger) = (self.status, &self.status.ledger);
        let inflow = (status.publish_rate * self.passed * 100.0).round() / 100.0;
        let duration = (EVENTS_AT_FIRST / inflow).clamp(1.0, DURATION_SECONDS).floor();
        let waiting = ledger.lag.saturating_add(ledger.pending);
        let backlog = waiting.min(EVENTS_AT_FIRST as u64);
        self.set(Section::Run, "duration", duration_text(duration));
        self.set(Section::Run, "commit_time", status.commit_seconds.map(|it| duration_text(it.min(10.0))));
        // A longer window would leave the run no time to raise a finding.
        let window = Some(self.workload.rate_window_seconds).filter(|window| *window > 0.0);
        self.set(Section::Run, "rate_window", window.map(|window| duration_text(window.clamp(1.0, 60.0))));
        self.set(Section::Producer, "rate", inflow);
        self.set(Section::Producer, "backlog", backlog);
        self.set(Section::Producer, "backlog_age", duration_text(status.lag_seconds));
        self.facts.extend([format!("{} in", rate(inflow)), format!("{} waiting", count(waiting))]);
        if inflow == 0.0 {
            self.caveats.push("No event has come lately, so the run has no traffic. Say `set rate to 100`.".into());
        }
        if backlog < waiting {
            self.caveats.push(format!("The run holds only {} of the {} that wait.", count(backlog), count(waiting)));
        }
        for (events, noun) in [(ledger.delayed, "delayed event"), (ledger.dead, "dead letter")] {
            self.caveats.extend((events > 0).then(|| format!("The run leaves out {}.", counted(events, noun))));
        }
        if let Some(left) = status.seconds_until_loss.filter(|left| *left > duration) {
            self.caveats.push(format!("The server forecasts a first loss in {}, after the run's end.", seconds(left)));
        }
    }

    fn keys(&mut self) {
        let sampled_size = self.workload.keys.map(|spread| spread.mean_event_bytes);
        let size = self.status.backlog_bytes.checked_div(self.status.ledger.backlog()).or(sampled_size);
        self.set(Section::Producer, "event_size", size.map(|size| size.min(1 << 20)));
        let Some(spread) = self.workload.keys else {
            let advice = "Say `add a hot key` or `set keys to 10` if they are not.";
            return self
                .caveats
                .push(format!("No event could be sampled, so keys are taken to be many and even. {advice}"));
        };
        self.set(Section::Producer, "keys", spread.keys.min(1_000_000_000));
        self.set(Section::Producer, "hot_key_share", share(spread.hot_key_share));
        if spread.hot_key_share > 0.0 {
            self.facts.push(format!("one key has {} of the events", percent(spread.hot_key_share)));
        } else if (1..1000).contains(&spread.keys) {
            self.facts.push(format!("about {}", counted(spread.keys, "key")));
        }
        if spread.sampled < SAMPLE_MIN as u64 {
            self.caveats.push(format!("The spread of keys rests on {}.", counted(spread.sampled, "event")));
        }
    }

    fn handler(&mut self) {
        let (status, workload) = (self.status, self.workload);
        // How soon a try is refused says nothing of how long the work takes.
        let present = status.delivery_seconds.filter(|_| !self.accepts_nothing());
        // The rates trail the deliveries by up to a second.
        let spread = &workload.delivery_spread_seconds;
        let overall =
            (!spread.is_empty() && !self.accepts_nothing()).then(|| spread.iter().sum::<f64>() / spread.len() as f64);
        let timed = present.or(workload.sound_delivery_seconds).or(overall);
        let mut time = timed.unwrap_or(ASSUMED_HANDLER_SECONDS);
        let unanswered = status.lag_seconds.min(workload.rate_window_seconds);
        if status.delivery_seconds.is_none() && status.in_flight > 0 && unanswered > time {
            time = unanswered;
            self.caveats.push(format!(
                "No delivery has ended lately; each is taken to last {}, and may last longer.",
                seconds(time)
            ));
        } else if timed.is_none() {
            self.caveats.push(format!(
                "No delivery could be timed, so {} is assumed. Say `set handler time to 50ms`.",
                seconds(time)
            ));
        } else if workload.delivery_spread_seconds.len() < SAMPLE_MIN {
            self.caveats
                .push("Too few deliveries were timed to know their spread, so each takes the mean time.".into());
        } else {
            let spread =
                workload.delivery_spread_seconds.iter().map(|time| duration_text(time.clamp(1e-6, DAY_SECONDS)));
            self.set(Section::Consumer, "handler_spread", spread.collect::<Vec<_>>());
        }
        if status.mode == Mode::Pull {
            let (outflow, batch) = (status.finish_rate * self.passed, self.amount("batch_size"));
            let busy = (outflow * time / batch).round().clamp(1.0, 10_000.0);
            // With a backlog to take from, what they finish is all that they can, idle time between pulls included.
            if status.ledger.lag as f64 > batch && outflow > 0.0 {
                time = busy * batch / outflow;
            }
            self.set(Section::Consumer, "pullers", busy as u32);
            self.caveats.push(format!(
                "Forebay cannot count those who pull; {} is an estimate.",
                counted(busy as u64, "consumer")
            ));
        }
        self.set(Section::Consumer, "handler_time", duration_text(time.clamp(1e-6, DAY_SECONDS)));
        self.set(Section::Consumer, "batch_event_time", "0s");
        if workload.is_at_capacity && status.mode != Mode::Pull {
            // The time was measured with this many at once, and more only slow it down.
            let at_once = if status.in_flight > 0 { status.in_flight } else { status.concurrency };
            self.set(Section::Consumer, "capacity", at_once.max(1));
            self.facts.push(format!("the consumer is at its capacity with {} at once", count(at_once.into())));
        }
        self.facts.push(format!("{} a {}", seconds(time), if status.mode == Mode::Pull { "pull" } else { "delivery" }));
    }

    fn failures(&mut self) {
        let (status, workload) = (self.status, self.workload);
        let is_pulled = status.mode == Mode::Pull;
        let is_idle = workload.tries.is_none_or(|tries| tries.age_seconds > workload.rate_window_seconds);
        let is_untouched = is_idle && status.ledger.lag > 0 && status.state == State::Active;
        let is_gone = is_pulled && status.in_flight == 0 && (is_untouched || workload.away_seconds >= 10.0);
        if is_gone || (!is_pulled && self.accepts_nothing()) {
            self.set(Section::Consumer, "down", true);
            // A run starts with a closed breaker, behind which only a consumer that pulls can be away.
            let may_expire = status.settings.get("expire_after").is_some_and(|after| !after.is_null());
            self.set(
                Section::Consumer,
                "away",
                (is_pulled || may_expire).then(|| duration_text(workload.away_seconds)),
            );
            self.facts.push(if is_gone { "nothing pulls" } else { "the consumer accepts nothing" }.into());
        } else if self.accepts_nothing() {
            self.set(Section::Consumer, "failure_rate", 1.0);
            self.facts.push("the consumer accepts nothing".into());
        } else if let Some(tries) = workload.tries {
            for (key, part, words) in [
                ("failing_share", tries.failing_share, "of events always fail"),
                ("failure_rate", tries.failure_rate, "of tries fail by chance"),
            ] {
                if part > 0.0 {
                    self.set(Section::Consumer, key, share(part));
                    self.facts.push(format!("{} {words}", percent(part)));
                }
            }
        } else {
            self.caveats
                .push("No try has ended lately, so none is taken to fail. Say `set failure rate to 2%`.".into());
        }
        if !is_gone && (self.accepts_nothing() || workload.tries.is_some_and(|tries| tries.failed > 0)) {
            self.set(Section::Consumer, "failure_cause", json!(workload.failure_cause));
            self.set(Section::Consumer, "failure_status", workload.failure_status.filter(|it| (300..600).contains(it)));
        }
    }

    fn state(&mut self) {
        let fact = match self.status.state {
            _ if self.workload.draining => "its server is drained",
            State::Active => return,
            State::Paused => "paused",
            State::Disabled => "disabled",
            State::Expired => "expired",
            State::Orphaned => "gone from the file",
            _ => "attached to no topic",
        };
        self.set(Section::Run, "paused", true);
        self.facts.push(fact.into());
    }

    fn accepts_nothing(&self) -> bool {
        self.status.circuit_state != CircuitState::Closed || self.workload.tries.is_some_and(|tries| tries.acked == 0)
    }

    fn amount(&self, key: &str) -> f64 {
        self.status.settings.get(key).and_then(Value::as_f64).unwrap_or(1.0).max(1.0)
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

/// Rounded up, so that a rare failure stays one.
fn share(part: f64) -> f64 {
    (part.clamp(0.0, 1.0) * 1e6).ceil() / 1e6
}

fn percent(part: f64) -> String {
    if part < 0.0001 { "under 0.01%".into() } else { words::percent(part) }
}

fn duration_text(seconds: f64) -> String {
    show_duration(Duration::from_micros((seconds * 1e6).round() as u64))
}
