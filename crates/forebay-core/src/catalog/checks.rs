//! Whether planned updates fit with each other and with what is running.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Catalog, DefinedBy, Refusal, SubscriptionDefinition, TopicDefinition, Updates};
use crate::capability::BackendKind;
use crate::names::check_name;
use crate::settings::{
    BackendSettings, Detail, Resolved, SettingError, SubscriptionSettings, check_dead_letter_loop, group_conflicts,
};

impl Catalog {
    /// Also takes from each updated orphan the topics whose group another subscription now has, as after a rename.
    pub(super) fn check(
        &self,
        updates: &mut Updates,
        open_partitions: impl Fn(&str) -> Option<u32>,
    ) -> Result<(), Refusal> {
        for (name, update) in updates.topics.iter().filter(|(_, update)| update.entry.record.is_some()) {
            self.check_topic_change(name, &update.entry.definition, open_partitions(name))?;
        }
        for (name, definition) in unrouted(updates) {
            self.check_group_change(name, definition.settings())?;
        }
        let concerned = self.concerned_subscriptions(updates);
        self.check_pairings(updates, &concerned)?;
        self.check_loops(updates)?;
        for (orphan, topic) in self.check_groups(updates, concerned)? {
            let entry = updates.subscriptions.get_mut(&*orphan).and_then(|update| Arc::get_mut(&mut update.entry));
            entry
                .into_iter()
                .for_each(|entry| entry.superseded_on = entry.superseded_on.iter().chain([&topic]).cloned().collect());
        }
        self.check_backends(updates)
    }

    pub(super) fn topic_after<'a>(&'a self, updates: &'a Updates, name: &str) -> Option<&'a TopicDefinition> {
        let entry = updates.topics.get(name).map(|update| &update.entry).or_else(|| self.topics.get(name));
        entry.map(|entry| &*entry.definition)
    }

    /// The unchanged subscriptions that the updates could clash with, and then the updated ones. A routed one has no
    /// group, and was paired with its topics when it was planned.
    fn concerned_subscriptions<'a>(&'a self, updates: &'a Updates) -> Vec<(&'a str, &'a SubscriptionDefinition)> {
        // A topic with a group, or with `None` for all its groups.
        let mut groups: BTreeSet<_> = updates.topics.keys().map(|topic| (topic, None)).collect();
        for (name, definition) in unrouted(updates) {
            let settings = definition.settings();
            for topic in &settings.topics {
                let is_queue = self.topic_after(updates, topic).is_some_and(|topic| topic.settings().queue);
                groups.insert((topic, (!is_queue).then(|| settings.group.as_deref().unwrap_or(name))));
            }
        }
        let members = groups.into_iter().filter_map(|(topic, group)| Some(self.subscribers.get(topic)?.naming(group)));
        let unchanged: BTreeSet<_> =
            members.flatten().filter(|name| !updates.subscriptions.contains_key(*name)).collect();
        let unchanged =
            unchanged.into_iter().filter_map(|name| Some((name, self.subscriptions[name].definition.unrouted()?)));
        unchanged.chain(unrouted(updates)).collect()
    }

    fn check_pairings(&self, updates: &Updates, concerned: &[(&str, &SubscriptionDefinition)]) -> Result<(), Refusal> {
        let config = updates.config.as_ref().unwrap_or(&self.config);
        for (name, definition) in concerned.iter().filter(|(_, definition)| !definition.is_orphan()) {
            let is_updated = updates.subscriptions.contains_key(*name);
            let topics = definition.settings().topics.iter();
            for topic in topics.filter(|topic| is_updated || updates.topics.contains_key(*topic)) {
                if let Some(theirs) = self.topic_after(updates, topic) {
                    config.check_pairing(name, &definition.resolved, topic, &theirs.resolved)?;
                }
            }
        }
        Ok(())
    }

    /// The file's own subscriptions were checked with the file.
    fn check_loops(&self, updates: &Updates) -> Result<(), Refusal> {
        let forwarding = || {
            updates
                .subscriptions
                .values()
                .map(|update| &update.entry)
                .filter(|entry| entry.definition.dead_letter_topic.is_some())
        };
        // A new configuration updates all of these, so the running ones say nothing of the routes to come.
        let mut next = Self::default();
        for entry in forwarding().filter(|_| updates.config.is_some()) {
            next.index(entry, true);
            next.subscriptions.insert(entry.definition.name.clone(), entry.clone());
        }
        let others = if updates.config.is_some() { &next } else { self };
        let mut from_api =
            forwarding().map(|entry| &entry.definition).filter(|definition| definition.defined_by == DefinedBy::Api);
        Ok(from_api.try_for_each(|definition| {
            others.check_loop(&definition.name, &definition.unpack(Detail::Written).resolved)
        })?)
    }

    /// Looks only at the subscriptions that this one's dead letters can reach.
    fn check_loop(&self, name: &str, subscription: &Resolved<SubscriptionSettings>) -> Result<(), SettingError> {
        let mut topics: Vec<&str> = subscription.settings.retry.dead_letter_topic.as_deref().into_iter().collect();
        let (mut seen, mut reached) = (BTreeSet::new(), BTreeMap::new());
        while let Some(topic) = topics.pop() {
            let subscribers = self.subscribers.get(topic).filter(|_| seen.insert(topic));
            for other in subscribers.into_iter().flat_map(|subscribers| &subscribers.forwarding) {
                let definition = &self.subscriptions[other].definition;
                topics.extend(definition.dead_letter_topic.as_deref());
                reached.insert(&**other, definition.unpack(Detail::None));
            }
        }
        check_dead_letter_loop(name, subscription, reached.iter().map(|(name, other)| (*name, other.settings())))
    }

    /// Refuses two subscriptions on one queue or group. Returns each updated orphan that gives way, with the topic.
    fn check_groups(
        &self,
        updates: &Updates,
        mut concerned: Vec<(&str, &SubscriptionDefinition)>,
    ) -> Result<Vec<(String, String)>, Refusal> {
        concerned.sort_by_key(|(_, definition)| definition.is_orphan());
        let is_queue = |name: &str| self.topic_after(updates, name).is_some_and(|topic| topic.settings().queue);
        let mut superseded = Vec::new();
        for conflict in
            group_conflicts(concerned.iter().map(|(name, definition)| (*name, &*definition.resolved)), is_queue)
        {
            match updates.subscriptions.get(conflict.subscription) {
                Some(update) if update.entry.definition.is_orphan() => {
                    superseded.push((conflict.subscription.into(), conflict.topic.into()));
                }
                None if !self.subscriptions[conflict.subscription].reads(conflict.topic) => {}
                _ => return Err(conflict.error.into()),
            }
        }
        Ok(superseded)
    }

    fn check_backends(&self, updates: &Updates) -> Result<(), Refusal> {
        let Some(config) = &updates.config else { return Ok(()) };
        let stays = |name: &String, old: &BackendSettings| {
            config.backends.get(name).is_some_and(|new| new == old || old.new_password(new).is_some())
        };
        match self.config.backends.iter().find(|(name, old)| !stays(name, old)) {
            Some((name, _)) => {
                Err(SettingError::new(&["backends", name], "changing or removing a back end takes a restart").into())
            }
            None => Ok(()),
        }
    }

    /// A group holds the position, the ledger and the dead letters, so another one would leave them behind uncounted.
    fn check_group_change(&self, name: &str, new: &SubscriptionSettings) -> Result<(), SettingError> {
        let Some(old) = self.subscriptions.get(name).and_then(|running| running.definition.unrouted()) else {
            return Ok(());
        };
        let old = old.settings();
        if old.group != new.group && old.topics.iter().any(|topic| new.topics.contains(topic)) {
            let why = "its backlog is in its present group, so this cannot change while Forebay runs";
            return Err(SettingError::new(&["subscriptions", name, "group"], why));
        }
        Ok(())
    }

    fn check_topic_change(
        &self,
        name: &str,
        definition: &TopicDefinition,
        open_partitions: Option<u32>,
    ) -> Result<(), SettingError> {
        let Some(running) = self.topics.get(name) else { return Ok(()) };
        let wrong = |key, message: String| Err(SettingError::new(&["topics", name, key], message));
        let (old, new) = (running.definition.settings(), definition.settings());
        if old.backend != new.backend {
            return wrong("backend", format!("the topic is on {}, and cannot move while Forebay runs", old.backend));
        }
        let Some(partitions) = open_partitions.filter(|_| running.record.is_some()) else { return Ok(()) };
        let fixed = [("broker_name", old.broker_name != new.broker_name), ("queue", old.queue != new.queue)];
        if let Some((key, _)) = fixed.into_iter().find(|(_, is_changed)| *is_changed) {
            return wrong(key, "the topic is open at its broker, and this cannot change while Forebay runs".into());
        }
        // A count that the start put up with must not fail every reload after it.
        let is_changed = new.partitions != old.partitions;
        // Kafka has a count of its own, which may be above the default.
        let applies = definition.kind != BackendKind::Kafka || definition.own.contains_key("partitions");
        if is_changed && applies && new.partitions < partitions {
            return wrong("partitions", format!("the topic has {partitions} partitions, and they never shrink"));
        }
        Ok(())
    }

    /// Refuses a topic that does not exist and may not be made on first use.
    pub(super) fn check_topic_allowed(&self, name: &str) -> Result<(), Refusal> {
        let is_allowed = self.config.engine.allows_undeclared(name) || self.existing_topic(name).is_some();
        if is_allowed { Ok(()) } else { Err(self.unknown_topic(name)) }
    }

    /// Holds a handler's own `dead_letter_topic` to the rules for its subscription's.
    pub fn check_dead_letter_topic(&self, subscription: &str, topic: &str) -> Result<(), Refusal> {
        check_name(topic)?;
        self.check_topic_allowed(topic)?;
        check_name(subscription)?;
        let mut resolved = Resolved::clone(&self.subscription(subscription)?.definition.whole().resolved);
        resolved.settings.retry.dead_letter_topic = Some(topic.into());
        Ok(self.check_loop(subscription, &resolved)?)
    }
}

fn unrouted(updates: &Updates) -> impl Iterator<Item = (&str, &SubscriptionDefinition)> {
    updates.subscriptions.iter().filter_map(|(name, update)| Some((&**name, update.entry.definition.unrouted()?)))
}
