//! How topics, subscriptions and back ends fit together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::config::{Errors, check_table_name, layers_of_profile, stack};
use super::key::{self, unknown};
use super::profiles::built_in;
use super::{
    Config, DeadLetterRoutes, Detail, EMBEDDED, EngineSettings, Origin, Resolved, SettingError, Start,
    SubscriptionSettings, Table, TopicSettings, keys, show_size,
};
use crate::capability::Capability;
use crate::memory::EVENTS_IN_MEMORY_MIN;

impl Config {
    /// Refuses what the back end of one of the subscription's topics cannot honour.
    pub fn check_pairing(
        &self,
        name: &str,
        subscription: &Resolved<SubscriptionSettings>,
        topic_name: &str,
        topic: &Resolved<TopicSettings>,
    ) -> Result<(), SettingError> {
        let Some(kind) = self.backend_kind(&topic.settings.backend) else { return Ok(()) };
        let settings = &subscription.settings;
        let idle = [("group", settings.group.is_some()), ("start", settings.start == Start::Latest)];
        let is_asked = |(key, is_set): &(&str, bool)| *is_set && subscription.origins.get(*key) == Some(&Origin::Own);
        if let Some((key, _)) = idle.into_iter().find(is_asked).filter(|_| topic.settings.queue) {
            let message = format!("{name} reads the queue {topic_name} itself, from its head, so this cannot apply");
            return Err(subscription.blame("subscription", name, key, message));
        }
        // A profile is a bundle for any back end, and keeping more history than asked for loses nothing.
        let excused = |key| key == "history" && matches!(subscription.origins.get(key), Some(Origin::Profile(_)));
        let mut needs = Capability::needed_by_subscription(&subscription.settings);
        let Some((key, capability)) = needs.find(|(key, need)| !kind.supports(*need) && !excused(*key)) else {
            return Ok(());
        };
        let message = format!("{name} reads the topic {topic_name}, and {}", kind.refusal(capability));
        Err(subscription.blame("subscription", name, key, message))
    }

    /// Checks every table, used or not, and how they fit together.
    pub fn validate(&self) -> Result<(), Vec<SettingError>> {
        let mut errors = self.shared_errors();
        errors.extend(self.source_errors());
        errors.extend(self.topics.iter().filter_map(|(name, own)| self.topic(name, own).err()).flatten());
        let mut sound = BTreeMap::new();
        for (name, own) in &self.subscriptions {
            match self.subscription(name, own, Detail::Written) {
                Ok(subscription) => drop(sound.insert(name.as_str(), subscription)),
                Err(found) => errors.extend(found),
            }
        }
        errors.extend(sound.iter().flat_map(|(name, subscription)| self.reference_errors(name, subscription)));
        let is_queue = |topic: &str| self.resolve_declared_topic(topic).is_ok_and(|topic| topic.settings.queue);
        let group_conflicts = group_conflicts(sound.iter().map(|(name, subscription)| (*name, subscription)), is_queue);
        errors.extend(group_conflicts.into_iter().map(|conflict| conflict.error));
        let routes = DeadLetterRoutes::new(sound.iter().map(|(name, other)| (*name, &other.settings)));
        errors.extend(sound.iter().filter_map(|(name, subscription)| routes.check(name, subscription).err()));

        // A fault in a shared table is met once for each table that uses it.
        let mut seen = BTreeSet::new();
        errors.retain(|error| seen.insert(error.clone()));
        if errors.is_empty() { Ok(()) } else { Err(errors) }
    }

    /// The faults of the engine's keys, the back ends, the defaults and the profiles.
    fn shared_errors(&self) -> Errors {
        let engine = key::show(keys::ENGINE, &self.engine, |_| None);
        let mut errors = key::apply(keys::ENGINE, &[], &engine, &["server"], &mut EngineSettings::default());
        let least_memory = self.engine.max_event_size.saturating_mul(EVENTS_IN_MEMORY_MIN);
        if errors.is_empty() && self.engine.memory_budget() < least_memory {
            let (event, least) = (show_size(self.engine.max_event_size), show_size(least_memory));
            let message = format!("a max_event_size of {event} needs at least {least}");
            errors.push(SettingError::new(&["server", "max_memory"], message));
        }
        for name in self.backends.keys() {
            errors.extend(check_table_name("backends", name).err().unwrap_or_default());
        }
        if self.backends.contains_key(EMBEDDED) {
            errors.push(SettingError::new(&["backends", EMBEDDED], "that name is the embedded store's"));
        }
        errors.extend(self.check_store().err());
        errors.extend(self.topic("any", &Table::new()).err().unwrap_or_default());
        errors.extend(self.stack_subscription("any", &Table::new(), Detail::None).err().unwrap_or_default());
        for name in self.presets.keys() {
            let checked = check_table_name("presets", name)
                .and_then(|()| self.stack_subscription(name, &Table::new(), Detail::None));
            errors.extend(checked.err().unwrap_or_default());
        }
        errors.extend(self.profiles.iter().filter_map(|(name, table)| self.check_profile(name, table).err()).flatten());
        errors
    }

    fn check_profile(&self, name: &str, table: &Table) -> Result<(), Errors> {
        check_table_name("profiles", name)?;
        if let Some((taken, _)) = built_in(name) {
            let message = format!("{taken} is a built-in profile; choose another name, with inherits = {taken:?}");
            return Err(vec![SettingError::new(&["profiles", name], message)]);
        }
        stack(keys::SUBSCRIPTION, &layers_of_profile(name, table).map_err(|error| vec![error])?, Detail::None).map(drop)
    }

    /// What is wrong with the topics that a subscription names.
    fn reference_errors(&self, name: &str, subscription: &Resolved<SubscriptionSettings>) -> Errors {
        let settings = &subscription.settings;
        let read = settings.topics.iter().map(|topic| ("topics", topic));
        let named = read.chain(settings.retry.dead_letter_topic.iter().map(|topic| ("dead_letter_topic", topic)));
        let missing =
            named.filter(|(_, topic)| !self.topics.contains_key(*topic) && !self.engine.allows_undeclared(topic));
        let undeclared = missing.map(|(key, topic)| {
            let fault = unknown("topic", topic, self.topics.keys().map(String::as_str));
            subscription.blame("subscription", name, key, format!("create_topics is \"declared\": {fault}"))
        });
        let unpaired = settings.topics.iter().filter_map(|topic| {
            self.check_pairing(name, subscription, topic, &self.resolve_declared_topic(topic).ok()?).err()
        });
        undeclared.chain(unpaired).collect()
    }
}

/// A subscription that would take a topic's events from another, at a broker.
pub struct GroupConflict<'a> {
    pub subscription: &'a str,
    pub topic: &'a str,
    pub error: SettingError,
}

/// Of those that share a queue or a group, all but the first in the list.
pub fn group_conflicts<'a>(
    subscriptions: impl IntoIterator<Item = (&'a str, &'a Resolved<SubscriptionSettings>)>,
    is_queue: impl Fn(&str) -> bool,
) -> Vec<GroupConflict<'a>> {
    let mut readers = HashMap::new();
    let mut group_conflicts = Vec::new();
    for (name, subscription) in subscriptions {
        for topic in &subscription.settings.topics {
            let group = (!is_queue(topic)).then(|| subscription.settings.group.as_deref().unwrap_or(name));
            let other = *readers.entry((topic, group)).or_insert(name);
            if other == name {
                continue;
            }
            let (key, fault) = match group {
                None => ("topics", format!("{topic} is a queue, which serves one subscription")),
                Some(group) => ("group", format!("the group {group} can serve one subscription of {topic}")),
            };
            let error = subscription.blame("subscription", name, key, format!("{fault}, and {other} has it"));
            group_conflicts.push(GroupConflict { subscription: name, topic, error });
        }
    }
    group_conflicts
}
