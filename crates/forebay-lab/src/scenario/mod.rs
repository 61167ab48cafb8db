//! A scenario as it is written, and the [`CheckedScenario`] that it resolves to.

pub mod keys;
mod live;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::Monitor;
use forebay_core::diagnosis::words::{count, rate, span};
use forebay_core::order::OrderBy;
use forebay_core::settings::key::{self, Key, unknown};
use forebay_core::settings::{
    Config, EngineSettings, Resolved, SettingError, SubscriptionSettings, Table, TopicSettings,
};
use serde_json::Value;

use self::keys::{Consumer, Incident, IncidentKind, Producer, Run};
pub use self::live::Live;
use crate::LabError;

/// The most events in one run; each may have to be held in memory.
pub const EVENTS_MAX: u64 = 5_000_000;
const SURVEYS_MAX: u32 = 100_000;
const INCIDENTS_MAX: usize = 100;
pub const FILE_BYTES_MAX: usize = 64 * 1024;

/// The scenarios that ship, by name.
pub const BUILT_IN: [(&str, &str); 6] = [
    ("default", include_str!("../../scenarios/default.toml")),
    ("outage", include_str!("../../scenarios/outage.toml")),
    ("poison", include_str!("../../scenarios/poison.toml")),
    ("hot-key", include_str!("../../scenarios/hot-key.toml")),
    ("consumer-first", include_str!("../../scenarios/consumer-first.toml")),
    ("overload", include_str!("../../scenarios/overload.toml")),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Section {
    Run,
    Producer,
    Topic,
    Subscription,
    Consumer,
}

impl Section {
    pub const ALL: [Self; 5] = [Self::Run, Self::Producer, Self::Topic, Self::Subscription, Self::Consumer];

    pub fn name(self) -> &'static str {
        ["run", "producer", "topic", "subscription", "consumer"][self as usize]
    }

    pub fn keys(self) -> Vec<&'static str> {
        fn names<S>(keys: &[Key<S>]) -> Vec<&'static str> {
            keys.iter().map(|key| key.name).collect()
        }
        match self {
            Self::Run => names(keys::RUN),
            Self::Producer => names(keys::PRODUCER),
            Self::Topic => names(forebay_core::settings::keys::TOPIC),
            Self::Subscription => names(forebay_core::settings::keys::SUBSCRIPTION),
            Self::Consumer => names(keys::CONSUMER),
        }
    }
}

/// One topic with one subscription, its producer and its consumer, and what happens to them.
#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub description: String,
    topic_name: String,
    subscription_name: String,
    tables: [Table; 5],
    pub(crate) incidents: Vec<Table>,
}

/// A scenario that has been checked, with every value typed.
#[derive(Clone, Debug)]
pub(crate) struct CheckedScenario {
    pub topic_name: Arc<str>,
    pub subscription_name: Arc<str>,
    pub engine: EngineSettings,
    pub run: Run,
    pub producer: Producer,
    pub consumer: Consumer,
    pub topic: Arc<Resolved<TopicSettings>>,
    pub subscription: Arc<Resolved<SubscriptionSettings>>,
    /// In the order of their times.
    pub incidents: Vec<(Duration, IncidentKind, Incident)>,
}

impl Scenario {
    fn empty() -> Self {
        Self {
            description: String::new(),
            topic_name: "orders".into(),
            subscription_name: "billing".into(),
            tables: Default::default(),
            incidents: Vec::new(),
        }
    }

    pub fn built_in(name: &str) -> Result<Self, LabError> {
        let found = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        Self::parse(found.ok_or_else(|| LabError(unknown("scenario", name, BUILT_IN.map(|(known, _)| known))))?.1)
    }

    /// Reads a scenario file's text, and refuses one that could not be run.
    pub fn parse(text: &str) -> Result<Self, LabError> {
        if text.len() > FILE_BYTES_MAX {
            return Err(LabError(format!("a scenario is at most {} KiB", FILE_BYTES_MAX / 1024)));
        }
        let document: Table = toml::from_str(text).map_err(|error| LabError(error.to_string()))?;
        let mut scenario = Self::empty();
        for (name, value) in document {
            scenario.read_item(&name, value)?;
        }
        scenario.plan()?;
        Ok(scenario)
    }

    fn read_item(&mut self, name: &str, value: Value) -> Result<(), LabError> {
        let expected = |form: &str| LabError(format!("{name}: expected {form}"));
        match (name, Section::ALL.into_iter().find(|section| section.name() == name)) {
            (_, Some(section)) => {
                *self.table_mut(section) = serde_json::from_value(value).map_err(|_| expected("a table"))?;
            }
            ("description", _) => self.description = serde_json::from_value(value).map_err(|_| expected("text"))?,
            ("incidents", _) => {
                self.incidents = serde_json::from_value(value).map_err(|_| expected("tables written [[incidents]]"))?;
            }
            _ => {
                let home = Section::ALL.into_iter().find(|section| section.keys().contains(&name));
                let known = Section::ALL.map(Section::name).into_iter().chain(["description", "incidents"]);
                return Err(LabError(match home {
                    Some(section) => format!("{name} belongs in the table [{}]", section.name()),
                    None => unknown("table", name, known),
                }));
            }
        }
        Ok(())
    }

    pub(crate) fn table_mut(&mut self, section: Section) -> &mut Table {
        &mut self.tables[section as usize]
    }

    fn table(&self, section: Section) -> &Table {
        &self.tables[section as usize]
    }

    /// The tables as they are written, by name.
    pub(crate) fn written(&self) -> BTreeMap<String, Value> {
        let tables = Section::ALL.map(|section| (section.name().to_owned(), self.table(section).clone().into()));
        tables.into_iter().chain([("incidents".to_owned(), self.incidents.clone().into())]).collect()
    }

    /// A key's value in force, as users write it.
    pub(crate) fn value(&self, section: Section, name: &str) -> Result<Value, LabError> {
        let (plan, written) = (self.plan()?, |key: &str| self.table(section).get(key));
        let mut shown = match section {
            Section::Run => key::show(keys::RUN, &plan.run, written),
            Section::Producer => key::show(keys::PRODUCER, &plan.producer, written),
            Section::Topic => plan.topic.shown.clone(),
            Section::Subscription => plan.subscription.shown.clone(),
            Section::Consumer => key::show(keys::CONSUMER, &plan.consumer, written),
        };
        Ok(shown.remove(name).unwrap_or_default())
    }

    pub(crate) fn plan(&self) -> Result<CheckedScenario, LabError> {
        let run = read(keys::RUN, self.table(Section::Run), "run")?;
        let consumer = read(keys::CONSUMER, self.table(Section::Consumer), "consumer")?;
        let topic = Config::default().resolve_topic(&self.topic_name, self.table(Section::Topic));
        let mut engine = EngineSettings::default();
        engine.rate_window = run.rate_window;
        let plan = CheckedScenario {
            topic_name: self.topic_name.as_str().into(),
            subscription_name: self.subscription_name.as_str().into(),
            engine,
            producer: read(keys::PRODUCER, self.table(Section::Producer), "producer")?,
            topic: topic.map_err(|error| misplaced("topic", &error))?.into(),
            subscription: self.resolve_subscription(&consumer)?.into(),
            incidents: self.resolve_incidents(run.duration)?,
            run,
            consumer,
        };
        plan.check_size()?;
        Ok(plan)
    }

    fn resolve_subscription(&self, consumer: &Consumer) -> Result<Resolved<SubscriptionSettings>, LabError> {
        let mut own = self.table(Section::Subscription).clone();
        own.insert("topics".into(), vec![self.topic_name.clone()].into());
        // A target makes it a push subscription; nothing is ever sent there.
        own.insert("target".into(), consumer.pullers.is_none().then_some("http://consumer.invalid/").into());
        let resolved = Config::default().resolve_subscription(&self.subscription_name, &own);
        let mut resolved = resolved.map_err(|error| misplaced("subscription", &error))?;
        if resolved.settings.filters() {
            let key = if resolved.settings.filter.is_some() { "filter" } else { "match" };
            let why = "simulated events have nothing to filter by; take what it would reject out of the rate";
            return Err(LabError(format!("subscription.{key}: {why}")));
        }
        // The simulated world has no other topic.
        resolved.settings.retry.dead_letter_topic = None;
        // Simulated events have nothing in them, so the producer's keys stand for any value that orders them.
        if matches!(resolved.settings.order_by, OrderBy::Data(_) | OrderBy::Attribute(_)) {
            resolved.settings.order_by = OrderBy::Key;
        }
        Ok(resolved)
    }

    fn resolve_incidents(&self, duration: Duration) -> Result<Vec<(Duration, IncidentKind, Incident)>, LabError> {
        if self.incidents.len() > INCIDENTS_MAX {
            return Err(LabError(format!("a scenario has at most {INCIDENTS_MAX} incidents")));
        }
        let resolve = |table| {
            let incident = read(keys::INCIDENT, table, "incidents")?;
            let missing = || LabError(r#"incidents: each needs a kind: "outage", "poison" or "burst""#.into());
            let at = incident.at.unwrap_or(duration / 5);
            if at >= duration {
                return Err(LabError(format!(
                    "incidents.at: {} is past the run's end at {}",
                    span(at),
                    span(duration)
                )));
            }
            Ok((at, incident.kind.ok_or_else(missing)?, incident))
        };
        let mut incidents = self.incidents.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        incidents.sort_by_key(|(at, ..)| *at);
        Ok(incidents)
    }
}

fn misplaced(table: &str, error: &SettingError) -> LabError {
    LabError(format!("{table}.{}: {}", error.path.last().map_or("", String::as_str), error.message))
}

/// Lays `table` over the defaults that `keys` state.
fn read<S: Default>(keys: &[Key<S>], table: &Table, name: &str) -> Result<S, LabError> {
    let defaults = keys.iter().filter(|key| !key.default.is_empty());
    let mut whole: Table = defaults.map(|key| (key.name.to_owned(), key.default.into())).collect();
    whole.extend(table.clone());
    let mut settings = S::default();
    match key::apply(keys, &[], &whole, &[name], &mut settings).first() {
        Some(error) => Err(LabError(error.to_string())),
        None => Ok(settings),
    }
}

impl CheckedScenario {
    pub fn events(&self) -> u64 {
        let steady = self.producer.rate * self.run.duration.saturating_sub(self.producer.starts_after).as_secs_f64();
        let bursts = self.incidents.iter().filter(|(_, kind, _)| *kind == IncidentKind::Burst);
        steady as u64 + self.producer.backlog + bursts.map(|(.., burst)| burst.events).sum::<u64>()
    }

    fn check_size(&self) -> Result<(), LabError> {
        let (duration, longest) = (self.run.duration, Monitor::interval(&self.engine) * SURVEYS_MAX);
        if self.events() > EVENTS_MAX {
            return Err(LabError(format!(
                "{} for {} makes {} events, and the limit is {}: lower the rate or the duration",
                rate(self.producer.rate),
                span(duration),
                count(self.events()),
                count(EVENTS_MAX)
            )));
        }
        if duration > longest {
            return Err(LabError(format!("run.duration: with so short a rate_window the limit is {}", span(longest))));
        }
        Ok(())
    }
}
