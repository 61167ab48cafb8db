//! What someone who comes from Protean should hear about the resolved settings.

use std::collections::BTreeMap;

use forebay::Config;
use forebay_core::names::nearest;
use forebay_core::settings::{Resolved, SubscriptionSettings, parse_duration};
use serde_json::Value;

use super::{DEFAULT_BROKER, Domain, class_name, model};
use crate::config::{Locations, Problem};

type Reader<'a> = (&'a str, Resolved<SubscriptionSettings>);

/// The declared subscriptions of each topic that is on Protean's broker.
pub(super) fn readers_on_broker(config: &Config) -> BTreeMap<String, Vec<Reader<'_>>> {
    let mut readers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, subscription) in subscriptions(config) {
        for topic in &subscription.settings.topics {
            readers.entry(topic.clone()).or_default().push((name, subscription.clone()));
        }
    }
    readers.retain(|topic, _| config.resolve_declared_topic(topic).is_ok_and(|t| t.settings.backend == DEFAULT_BROKER));
    readers
}

fn subscriptions(config: &Config) -> impl Iterator<Item = Reader<'_>> {
    let each = config.subscriptions.iter();
    each.filter_map(|(name, own)| Some((name.as_str(), config.resolve_subscription(name, own).ok()?)))
}

impl Domain {
    /// What Protean would give the keys of this subscription, where that is not what Forebay gives.
    pub fn differences(&self, name: &str, shown: &forebay::Table) -> forebay::Table {
        let span = |value: &Value| parse_duration(value.as_str()?).ok();
        let same = |ours: &Value, theirs: &Value| ours == theirs || span(ours).is_some_and(|s| span(theirs) == Some(s));
        let mut values = model::resolve(self, self.handler_of(name));
        values.retain(|key, theirs| shown.get(key).is_some_and(|ours| !same(ours, theirs)));
        values
    }

    pub(super) fn warnings(&self, config: &Config) -> Vec<Problem> {
        let mut warnings = Vec::new();
        let classes: Vec<&str> = config.subscriptions.keys().flat_map(|name| [name, class_name(name)]).collect();
        for (name, handler) in self.handlers.iter().filter(|(name, _)| !classes.contains(&name.as_str())) {
            let guess = nearest(name, classes.iter().copied()).map(|near| format!("; did you mean {near:?}?"));
            let message = "no subscription has this name yet, so these settings wait for one";
            warnings.push(handler.location.problem(format!("{message}{}", guess.unwrap_or_default())));
        }
        let message = match self.brokers.contains_key(DEFAULT_BROKER) {
            false => "[brokers.default] is not a Redis broker, so the application's events do not reach Forebay",
            true if !self.publishes => {
                "the application writes to Redis only with default_subscription_type = \"stream\" in [server]"
            }
            true => return warnings,
        };
        warnings.push(self.server.location.problem(message));
        warnings
    }
}

/// Advice for `forebay check`.
pub(super) fn advice(config: &Config, locations: &Locations) -> Vec<Problem> {
    let mut advice = Vec::new();
    let mut reader_counts: BTreeMap<String, usize> = BTreeMap::new();
    for topic in subscriptions(config).flat_map(|(_, subscription)| subscription.settings.topics) {
        *reader_counts.entry(topic).or_default() += 1;
    }
    let on_broker = readers_on_broker(config);
    for (name, Resolved { settings, .. }) in subscriptions(config) {
        let mut advise = |message| advice.push(locations.problem(&["subscriptions", name], message));
        let is_alone = settings.topics.iter().any(|topic| reader_counts.get(topic) == Some(&1));
        if let Some(cap) = settings.history.filter(|_| is_alone && settings.max_backlog.is_none()) {
            advise(format!(
                "as a lone handler, Protean would cut its stream to {cap} events, read or not; Forebay trims only \
                 what is acknowledged. For that hard ceiling, with each loss counted, set max_backlog = {cap} and \
                 overflow = \"drop-oldest\""
            ));
        }
        let is_on_broker = settings.topics.iter().any(|topic| on_broker.contains_key(topic));
        if is_on_broker && settings.group.is_none() && class_name(name) == name {
            advise(format!(
                "has a consumer group of its own; to go on where Protean's handler stopped, \
                 set group = \"MODULE.{name}\""
            ));
        }
    }
    advice
}
