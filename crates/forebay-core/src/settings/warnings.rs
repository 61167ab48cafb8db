//! What a configuration allows, but is probably not what was meant.

use std::collections::{BTreeMap, BTreeSet};

use super::conflicts::{
    Named, applies, retention, subscription_conflicts, subscription_conflicts_with_topics, topic_conflicts,
};
use super::{Config, Resolved, SettingError, SubscriptionSettings, TopicSettings, show_duration, show_size};
use crate::event::BATCH_BYTES_MAX;
use crate::memory::{Parts, body_bytes_max};
use crate::names::{FINDINGS_TOPIC, nearest};

/// Looking for a slip compares every pair of names.
const COMPARED_TOPICS_MAX: usize = 200;

impl Config {
    /// Settings that defeat each other, and names that look like slips.
    pub fn warnings(&self) -> Vec<SettingError> {
        let mut warnings = self.source_warnings();
        let body_bytes_max = body_bytes_max(Parts::of(self.engine.memory_budget()).requests);
        if body_bytes_max < BATCH_BYTES_MAX as u64 {
            let message = format!("leaves room for batches of up to {} over HTTP", show_size(body_bytes_max));
            warnings.push(SettingError::new(&["server", "max_memory"], message));
        }
        if self.engine.proxy.is_none() && !self.engine.no_proxy.is_empty() {
            warnings.push(SettingError::new(&["server", "no_proxy"], "has no effect without a proxy"));
        }
        let subscriptions = self.sound_subscriptions();
        let mut subscribers: BTreeMap<&str, Vec<_>> =
            self.topics.keys().map(|name| (name.as_str(), Vec::new())).collect();
        for (name, subscription) in &subscriptions {
            for topic in &subscription.settings.topics {
                subscribers.entry(topic).or_default().push((*name, subscription));
            }
        }
        let topics: BTreeMap<&str, _> =
            subscribers.keys().filter_map(|name| Some((*name, self.resolve_declared_topic(name).ok()?))).collect();
        for (name, subscription) in &subscriptions {
            let names = || subscription.settings.topics.iter().map(String::as_str);
            let read: Vec<_> = names().filter_map(|topic| Some((topic, topics.get(topic)?))).collect();
            warnings.extend(names().filter_map(|topic| self.slip(name, topic)));
            warnings.extend(self.subscription_warnings((name, subscription), &read));
        }
        for (name, topic) in &topics {
            let kind = self.backend_kind(&topic.settings.backend);
            warnings.extend(kind.into_iter().flat_map(|kind| topic_conflicts((name, topic), kind, &subscribers[name])));
        }
        // A fault in a shared table is met once for each table that uses it.
        let mut seen = BTreeSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        warnings
    }

    /// The warnings about one subscription, however it was made.
    #[doc(hidden)]
    pub fn subscription_warnings(
        &self,
        subscription: Named<SubscriptionSettings>,
        topics: &[Named<TopicSettings>],
    ) -> Vec<SettingError> {
        let mut warnings = subscription_conflicts(&self.engine, subscription);
        warnings.extend(subscription_conflicts_with_topics(subscription, topics));
        if self.is_projection(subscription.1) {
            let at_profile = |message| SettingError::new(&["subscriptions", subscription.0, "profile"], message);
            warnings.extend(topics.iter().filter_map(forgetting).map(at_profile));
        }
        warnings
    }

    fn slip(&self, subscription: &str, topic: &str) -> Option<SettingError> {
        if self.topics.contains_key(topic) || self.topics.len() > COMPARED_TOPICS_MAX {
            return None;
        }
        let twin = nearest(topic, self.topics.keys().map(String::as_str).chain([FINDINGS_TOPIC]))?;
        let message = format!("the topic {topic} is not declared, but {twin} is; is it a slip?");
        Some(SettingError::new(&["subscriptions", subscription, "topics"], message))
    }

    fn is_projection(&self, subscription: &Resolved<SubscriptionSettings>) -> bool {
        let profile = subscription.settings.profile.as_deref().and_then(|name| self.find_profile(name));
        profile.is_some_and(|(name, table)| {
            let root = table.get("inherits").and_then(|parent| parent.as_str()).unwrap_or(name);
            root.eq_ignore_ascii_case("projection")
        })
    }
}

/// How a topic fails a projection, which needs every event that there has been.
fn forgetting((name, topic): &Named<TopicSettings>) -> Option<String> {
    let (fault, advice) = match retention(topic) {
        Some(kept) => (format!("keeps events for {}", show_duration(kept)), r#"retention to "forever""#.to_owned()),
        None => {
            let cap = ["max_events", "max_bytes"].into_iter().find(|key| applies(topic, key))?;
            (format!("is trimmed at its {cap}"), format!(r#"{cap} to "none""#))
        }
    };
    Some(format!(
        "this is a projection, but {name} {fault}, so it could not be rebuilt from the start; set that topic's {advice}"
    ))
}
