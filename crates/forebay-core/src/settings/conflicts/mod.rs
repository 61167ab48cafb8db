//! Settings that are each allowed, but defeat each other.
//!
//! A warning is placed at the key that does not get its way, and only if someone chose that key's value. A shared key
//! that one subscription overrules on purpose is an exception, not a slip.

mod subscription;
mod topic;

use std::time::Duration;

use super::profiles::built_in;
use super::{Origin, Resolved, SettingError, SubscriptionSettings, TopicSettings, show_duration};

pub use subscription::{subscription_conflicts, subscription_conflicts_with_topics};
pub use topic::{history_cap, topic_conflicts};

/// A topic or a subscription with its name.
pub type Named<'a, S> = (&'a str, &'a Resolved<S>);

/// The warnings about one topic or subscription.
struct Warnings<'a, S> {
    noun: &'static str,
    name: &'a str,
    resolved: &'a Resolved<S>,
    found: Vec<SettingError>,
}

impl<'a, S> Warnings<'a, S> {
    fn about(noun: &'static str, (name, resolved): Named<'a, S>) -> Self {
        Self { noun, name, resolved, found: Vec::new() }
    }

    fn add(&mut self, key: &str, message: impl Into<String>) {
        self.found.push(self.resolved.blame(self.noun, self.name, key, message));
    }

    /// `key` loses to something outside this table.
    fn add_if_chosen(&mut self, key: &str, message: impl Into<String>) {
        if is_chosen(self.resolved, key) {
            self.add(key, message);
        }
    }

    /// `key` loses to `winner`, a key of the same table.
    fn add_defeated(&mut self, key: &str, winner: &str, message: impl Into<String>) {
        if closeness(self.resolved, key) >= closeness(self.resolved, winner) {
            self.add_if_chosen(key, message);
        }
    }

    /// `key` needs something that is not set. In a shared table it may be meant for those that have it.
    fn add_if_own(&mut self, key: &str, message: impl Into<String>) {
        if closeness(self.resolved, key) == Closeness::Own {
            self.add(key, message);
        }
    }
}

/// How nearly a value was written for this one topic or subscription.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    /// Forebay's own default or profile.
    BuiltIn,
    Shared,
    Own,
}

fn closeness<S>(resolved: &Resolved<S>, key: &str) -> Closeness {
    match resolved.origins.get(key) {
        None | Some(Origin::BuiltIn) => Closeness::BuiltIn,
        Some(Origin::Profile(profile)) if built_in(profile).is_some() => Closeness::BuiltIn,
        Some(Origin::Profile(_) | Origin::Defaults) => Closeness::Shared,
        Some(Origin::Own | Origin::Preset) => Closeness::Own,
    }
}

fn is_chosen<S>(resolved: &Resolved<S>, key: &str) -> bool {
    closeness(resolved, key) > Closeness::BuiltIn
}

/// `max_attempts (1, from the profile debug)`.
fn cite<S>(resolved: &Resolved<S>, key: &str) -> String {
    let value = resolved.shown.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    let source = match resolved.origins.get(key) {
        None | Some(Origin::BuiltIn) => " by default".into(),
        Some(Origin::Profile(profile)) => format!(", from the profile {profile}"),
        Some(Origin::Defaults) => ", from the defaults".into(),
        Some(Origin::Own | Origin::Preset) => String::new(),
    };
    format!("{key} ({}{source})", value.unwrap_or_default())
}

/// The age at which a subscription loses a waiting event.
pub(super) struct Deadline<'a> {
    pub age: Duration,
    /// Whose `retention` it is; `None` for the subscription's `max_backlog_age`.
    pub topic: Option<&'a str>,
}

impl<'a> Deadline<'a> {
    pub fn first(settings: &SubscriptionSettings, topics: &[Named<'a, TopicSettings>]) -> Option<Self> {
        let retentions =
            topics.iter().filter_map(|(name, topic)| Some(Self { age: retention(topic)?, topic: Some(name) }));
        let own = settings.max_backlog_age.map(|age| Self { age, topic: None });
        retentions.chain(own).min_by_key(|deadline| deadline.age)
    }
}

impl std::fmt::Display for Deadline<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.topic {
            Some(topic) => write!(formatter, "the retention of {topic} ({})", show_duration(self.age)),
            None => write!(formatter, "max_backlog_age ({})", show_duration(self.age)),
        }
    }
}

/// A key that a topic's back end cannot honour is shown as unset.
pub(super) fn applies(topic: &Resolved<TopicSettings>, key: &str) -> bool {
    topic.shown.get(key).is_some_and(|value| !value.is_null())
}

pub(super) fn retention(topic: &Resolved<TopicSettings>) -> Option<Duration> {
    topic.settings.retention.filter(|_| applies(topic, "retention"))
}
