//! Working out what a change comes to.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::changes::written;
use super::{
    Catalog, Change, DefinedBy, Diff, Keys, Records, Refusal, SubscriptionDefinition, SubscriptionEntry,
    SubscriptionRecord, TopicDefinition, TopicEntry, TopicRecord, Update, Updates, blame_stored,
};
use crate::names::check_name;
use crate::settings::{Config, Rotation, SettingError, Table};
use crate::time::Timestamp;

/// Gathers the updates of one change.
struct Planner<'a> {
    catalog: &'a Catalog,
    config: &'a Config,
    now: Timestamp,
    updates: Updates,
}

impl Catalog {
    /// `open_partitions` gives how many partitions a topic has, if it is open at its back end.
    pub fn plan(
        &self,
        now: Timestamp,
        change: Change,
        open_partitions: impl Fn(&str) -> Option<u32>,
    ) -> Result<Diff, Refusal> {
        let mut planner = Planner { catalog: self, config: &self.config, now, updates: Updates::default() };
        let mut updates = match change {
            Change::Start(config, records) => self.resolve_all(now, *config, records)?,
            Change::Reload(config) if config.engine.store != self.config.engine.store => {
                return Err(SettingError::new(&["server", "store"], "changing the store takes a restart").into());
            }
            Change::Reload(config) => self.resolve_all(now, *config, self.records())?,
            Change::SetTopic(name, keys) => planner.set_topic(&name, keys).map(|()| planner.updates)?,
            Change::EnsureTopic(name) => planner.ensure_topic(&name).map(|()| planner.updates)?,
            Change::SetSubscription(name, keys) => planner.set_subscription(&name, keys).map(|()| planner.updates)?,
            Change::RotateSecret(name, rotation) => {
                planner.rotate_secret(&name, &rotation).map(|()| planner.updates)?
            }
            Change::FollowTopic(name, record) => {
                planner.add_topic(&name, record.own.clone(), Some(&record)).map(|()| planner.updates)?
            }
            Change::FollowSubscription(name, record) => {
                planner.follow_subscription(&name, *record).map(|()| planner.updates)?
            }
            Change::DeleteTopic(name) => {
                check_name(&name)?;
                let is_declared =
                    self.existing_topic(&name).ok_or_else(|| self.unknown_topic(&name))?.definition.declared;
                return if is_declared { Err(belongs_to_file("topic", &name)) } else { Ok(Diff::DeleteTopic(name)) };
            }
            Change::DeleteSubscription(name) => {
                check_name(&name)?;
                return match self.subscription(&name)?.definition.defined_by {
                    DefinedBy::File => Err(belongs_to_file("subscription", &name)),
                    DefinedBy::Api | DefinedBy::FormerFile => Ok(Diff::DeleteSubscription(name)),
                };
            }
        };
        self.check(&mut updates, open_partitions)?;
        Ok(Diff::Set(updates))
    }

    fn records(&self) -> Records {
        let topics = self.topics.iter().filter_map(|(name, topic)| Some((name.clone(), topic.record.clone()?)));
        let subscriptions = self.subscriptions.iter().map(|(name, entry)| (name.clone(), entry.record.clone()));
        Records { topics: topics.collect(), subscriptions: subscriptions.collect() }
    }

    /// A new configuration can change any definition, through its defaults and profiles.
    fn resolve_all(&self, now: Timestamp, config: Config, records: Records) -> Result<Updates, Refusal> {
        config.validate().map_err(Refusal::Settings)?;
        let mut planner = Planner { catalog: self, config: &config, now, updates: Updates::default() };
        let stored = records.topics.iter().map(|(name, record)| (name, &record.own));
        for (name, own) in stored.chain(&config.topics).collect::<BTreeMap<_, _>>() {
            let added = planner.add_topic(name, own.clone(), records.topics.get(name));
            added.map_err(|error| blame_stored(error, config.topics.contains_key(name)))?;
        }
        let stored = records.subscriptions.iter().map(|(name, record)| {
            (name, (&record.own, if record.from_file { DefinedBy::FormerFile } else { DefinedBy::Api }))
        });
        let declared = config.subscriptions.iter().map(|(name, own)| (name, (own, DefinedBy::File)));
        let mut definitions = Vec::new();
        for (name, (own, defined_by)) in stored.chain(declared).collect::<BTreeMap<_, _>>() {
            let definition = SubscriptionDefinition::new(&config, name, own.clone(), defined_by);
            let definition = definition.map_err(|error| blame_stored(error, defined_by == DefinedBy::File))?;
            // All of them first, since a topic that one has left may be another's to make.
            definition.settings().topics.iter().try_for_each(|topic| planner.ensure_topic(topic))?;
            definitions.push((name, definition));
        }
        for (name, definition) in definitions {
            planner.add_subscription(name, definition, records.subscriptions.get(name))?;
        }
        let updates = planner.updates;
        Ok(Updates { config: Some(Arc::new(config)), ..updates })
    }
}

impl Planner<'_> {
    fn set_topic(&mut self, name: &str, keys: Keys) -> Result<(), Refusal> {
        check_name(name)?;
        if self.config.topics.contains_key(name) {
            return Err(belongs_to_file("topic", name));
        }
        let stored = self.catalog.topic(name).and_then(|topic| topic.record.as_ref());
        Ok(self.add_topic(name, keys.applied_to(stored.map(|record| &record.own))?, stored)?)
    }

    fn ensure_topic(&mut self, name: &str) -> Result<(), Refusal> {
        if !self.updates.topics.contains_key(name) && self.catalog.existing_topic(name).is_none() {
            self.add_topic(name, Table::new(), None)?;
        }
        Ok(())
    }

    fn add_topic(&mut self, name: &str, own: Table, stored: Option<&TopicRecord>) -> Result<(), SettingError> {
        let definition = TopicDefinition::new(self.config, name, own.clone())?;
        let created_at = stored.map_or(self.now, |stored| stored.created_at);
        let record = TopicRecord { own, backend: definition.settings().backend.clone(), created_at };
        let entry = TopicEntry { definition: Arc::new(definition), record: Some(record) };
        self.updates.topics.insert(name.into(), Update { entry, stored: stored.cloned() });
        Ok(())
    }

    fn set_subscription(&mut self, name: &str, keys: Keys) -> Result<(), Refusal> {
        check_name(name)?;
        if self.config.subscriptions.contains_key(name) {
            return Err(belongs_to_file("subscription", name));
        }
        let running = self.catalog.subscriptions.get(name);
        let states_target = keys.get("target").is_some();
        let own = keys.applied_to(running.map(|entry| &entry.definition.own))?;
        let definition = SubscriptionDefinition::new(self.config, name, own, DefinedBy::Api)?;
        let settings = definition.settings();
        // A target from before the networks were narrowed fails at each push, and its other keys can still be changed.
        let is_new = states_target || running.is_none_or(|old| old.definition.settings().target != settings.target);
        if let (true, Some(target), Some(networks)) = (is_new, &settings.target, &self.config.engine.target_networks) {
            let refusal = |why| SettingError::new(&["subscriptions", name, "target"], why);
            networks.check_literal(target.expose()).map_err(refusal)?;
        }
        let mut named = settings.topics.iter().chain(&settings.retry.dead_letter_topic);
        named.try_for_each(|topic| self.catalog.check_topic_allowed(topic))?;
        settings.topics.iter().try_for_each(|topic| self.ensure_topic(topic))?;
        self.add_subscription(name, definition, running.map(|entry| &entry.record))
    }

    fn rotate_secret(&mut self, name: &str, rotation: &Rotation) -> Result<(), Refusal> {
        check_name(name)?;
        let catalog = self.catalog;
        let definition = &catalog.subscription(name)?.definition;
        let conflict = |why: String| Refusal::Conflict(format!("the subscription {name} {why}"));
        if definition.defined_by == DefinedBy::File {
            return Err(belongs_to_file("subscription", name));
        } else if definition.settings().target.is_none() {
            return Err(conflict("has no target, so it signs nothing".into()));
        }
        let secrets = rotation.applied_to(self.now, definition.settings()).map_err(conflict)?;
        self.set_subscription(name, Keys::Merge(serde_json::json!({"signing_secret": secrets})))
    }

    /// It makes no topic: one that the store lacks has been deleted.
    fn follow_subscription(&mut self, name: &str, stored: SubscriptionRecord) -> Result<(), Refusal> {
        let defined_by = if stored.from_file { DefinedBy::FormerFile } else { DefinedBy::Api };
        let definition = SubscriptionDefinition::new(self.config, name, stored.own.clone(), defined_by)?;
        let topics = definition.settings().topics.clone();
        topics.iter().chain(&stored.former_topics).try_for_each(|topic| self.former_topic(topic).map(drop))?;
        let record = SubscriptionRecord { topics: topics.clone(), ..stored.clone() };
        let entry = SubscriptionEntry { definition: Arc::new(definition), record, topics };
        self.updates.subscriptions.insert(name.into(), Update { entry, stored: Some(stored) });
        Ok(())
    }

    fn add_subscription(
        &mut self,
        name: &str,
        definition: SubscriptionDefinition,
        stored: Option<&SubscriptionRecord>,
    ) -> Result<(), Refusal> {
        let topics = definition.settings().topics.clone();
        let mut former_topics = Vec::new();
        let earlier = stored.into_iter().flat_map(|record| record.topics.iter().chain(&record.former_topics));
        for left in earlier.filter(|topic| !topics.contains(topic)) {
            if self.former_topic(left)?.definition.kind.keeps_former_feeds() {
                former_topics.push(left.clone());
            }
        }
        let settings = written(&definition.resolved);
        let filter_in =
            |settings: &Table| ["match", "filter"].map(|key| settings.get(key).cloned().unwrap_or_default());
        let filter_changed_at = match stored.and_then(|stored| stored.settings.as_ref()) {
            Some(old) if filter_in(old) != filter_in(&settings) => Some(self.now),
            _ => stored.and_then(|stored| stored.filter_changed_at),
        };
        let record = SubscriptionRecord {
            settings: Some(settings),
            filter_changed_at,
            own: definition.stored_keys(),
            topics: topics.clone(),
            from_file: definition.defined_by != DefinedBy::Api,
            created_at: stored.map_or(self.now, |stored| stored.created_at),
            former_topics,
        };
        let entry = SubscriptionEntry { definition: Arc::new(definition), record, topics };
        self.updates.subscriptions.insert(name.into(), Update { entry, stored: stored.cloned() });
        Ok(())
    }

    /// A topic that a subscription has left. If an earlier run deleted it, it gets an entry for the sake of the tally.
    fn former_topic(&mut self, name: &str) -> Result<&TopicEntry, SettingError> {
        if !self.updates.topics.contains_key(name) {
            if let Some(known) = self.catalog.topic(name) {
                return Ok(known);
            }
            let definition = Arc::new(TopicDefinition::new(&self.config.without_defaults(), name, Table::new())?);
            let entry = TopicEntry { definition, record: None };
            self.updates.topics.insert(name.into(), Update { entry, stored: None });
        }
        Ok(&self.updates.topics[name].entry)
    }
}

fn belongs_to_file(noun: &str, name: &str) -> Refusal {
    Refusal::Conflict(format!("the {noun} {name} is declared in the configuration file; change it there, and reload"))
}
