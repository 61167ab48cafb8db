//! Working out what a change comes to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::changes::written;
use super::{
    Catalog, Change, DefinedBy, Diff, KeptDefinition, Keys, PackedTable, Records, Refusal, SubscriptionDefinition,
    SubscriptionEntry, SubscriptionRecord, SubscriptionUpdate, TopicDefinition, TopicEntry, TopicRecord, TopicUpdate,
    UnsavedRecord, Updates, blame_stored,
};
use crate::names::check_name;
use crate::settings::{Config, Detail, Rotation, SettingError, Table};
use crate::time::Timestamp;

/// Gathers the updates of one change.
struct Planner<'a> {
    catalog: &'a Catalog,
    config: &'a Arc<Config>,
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
        let subscriptions = self.subscriptions.iter().map(|(name, entry)| (name.to_string(), entry.record.clone()));
        Records { topics: topics.collect(), subscriptions: subscriptions.collect() }
    }

    /// A new configuration can change any definition, through its defaults and profiles.
    fn resolve_all(&self, now: Timestamp, config: Config, records: Records) -> Result<Updates, Refusal> {
        config.validate().map_err(Refusal::Settings)?;
        let config = Arc::new(config);
        let mut planner = Planner { catalog: self, config: &config, now, updates: Updates::default() };
        let stored = records.topics.iter().map(|(name, record)| (name, &record.own));
        for (name, own) in stored.chain(&config.topics).collect::<BTreeMap<_, _>>() {
            let added = planner.add_topic(name, own.clone(), records.topics.get(name));
            added.map_err(|error| blame_stored(error, config.topics.contains_key(name)))?;
        }
        // One at a time, since the resolved settings of all would take many times the memory that is kept.
        let (mut stored, mut leaving) = (records.subscriptions, Vec::new());
        let declared = Vec::from_iter(config.subscriptions.keys().map(|name| (name.clone(), stored.remove(name))));
        for (name, stored) in declared.into_iter().chain(stored.into_iter().map(|(name, record)| (name, Some(record))))
        {
            let (own, defined_by) = match (config.subscriptions.get(&name), &stored) {
                (None, Some(record)) if record.from_file => (record.own.clone(), DefinedBy::FormerFile),
                (None, Some(record)) => (record.own.clone(), DefinedBy::Api),
                (own, _) => (PackedTable::new(own.unwrap_or(&Table::new())), DefinedBy::File),
            };
            let running = self
                .subscriptions
                .get(&*name)
                .filter(|running| stored.as_ref().is_some_and(|stored| running.is_stored_as(stored)));
            if running.is_some_and(|running| planner.leaves_alone(&running.definition, &own, defined_by)) {
                continue;
            }
            let stored = stored.map(|stored| {
                running.filter(|_| stored.settings.is_none()).map_or(stored, |running| running.stored_record())
            });
            let draft = planner
                .draft(&name, own, defined_by)
                .map_err(|error| blame_stored(error, defined_by == DefinedBy::File))?;
            let topics = &draft.definition.settings().topics;
            topics.iter().try_for_each(|topic| planner.ensure_topic(topic))?;
            // These come last, since a topic that one has left may be another's to make.
            match stored
                .iter()
                .any(|stored| stored.topics.iter().chain(&stored.former_topics).any(|topic| !topics.contains(topic)))
            {
                true => leaving.push((draft, stored)),
                false => planner.add_subscription(draft, stored)?,
            }
        }
        leaving.into_iter().try_for_each(|(draft, stored)| planner.add_subscription(draft, stored))?;
        let updates = planner.updates;
        Ok(Updates { config: Some(config), ..updates })
    }
}

/// A subscription's keys, resolved with no more detail than a routed one needs.
struct Draft {
    name: Arc<str>,
    own: PackedTable,
    definition: SubscriptionDefinition,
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
        self.updates.topics.insert(name.into(), TopicUpdate { entry, stored: stored.cloned() });
        Ok(())
    }

    fn set_subscription(&mut self, name: &str, keys: Keys) -> Result<(), Refusal> {
        check_name(name)?;
        if self.config.subscriptions.contains_key(name) {
            return Err(belongs_to_file("subscription", name));
        }
        let running = self.catalog.subscriptions.get(name);
        let states_target = keys.get("target").is_some();
        let old = running.map(|entry| entry.definition.unpack(Detail::None));
        let own = keys.applied_to(old.as_ref().map(|old| &old.own))?;
        let draft = self.draft(name, PackedTable::new(&own), DefinedBy::Api)?;
        let settings = draft.definition.settings();
        // A target from before the networks were narrowed fails at each push, and its other keys can still be changed.
        let is_new = states_target || old.is_none_or(|old| old.settings().target != settings.target);
        if let (true, Some(target), Some(networks)) = (is_new, &settings.target, &self.config.engine.target_networks) {
            let refusal = |why| SettingError::new(&["subscriptions", name, "target"], why);
            networks.check_literal(target.expose()).map_err(refusal)?;
        }
        let mut named = settings.topics.iter().chain(&settings.retry.dead_letter_topic);
        named.try_for_each(|topic| self.catalog.check_topic_allowed(topic))?;
        settings.topics.iter().try_for_each(|topic| self.ensure_topic(topic))?;
        self.add_subscription(draft, running.map(|entry| entry.stored_record()))
    }

    fn rotate_secret(&mut self, name: &str, rotation: &Rotation) -> Result<(), Refusal> {
        check_name(name)?;
        let definition = self.catalog.subscription(name)?.definition.unpack(Detail::None);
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
        let draft = self.draft(name, stored.own.clone(), defined_by)?;
        let topics = draft.definition.settings().topics.clone();
        topics.iter().chain(&stored.former_topics).try_for_each(|topic| self.former_topic(topic).map(drop))?;
        let entry = Arc::new(SubscriptionEntry::new(self.keep(draft)?, SubscriptionRecord { topics, ..stored }));
        self.updates.subscriptions.insert(entry.definition.name.clone(), SubscriptionUpdate { entry, unsaved: None });
        Ok(())
    }

    fn draft(&self, name: &str, own: PackedTable, defined_by: DefinedBy) -> Result<Draft, SettingError> {
        let definition = SubscriptionDefinition::resolve(self.config, name, own.unpack(), defined_by, Detail::Written)?;
        let name = self.catalog.subscriptions.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        Ok(Draft { name, own, definition })
    }

    /// What other servers store under the file's names is not followed, so those records may differ unseen.
    fn restates(&self, defined_by: DefinedBy) -> bool {
        defined_by == DefinedBy::File && self.catalog.config.has_shared_store()
    }

    /// Whether a new configuration has nothing to change or check in a routed subscription.
    fn leaves_alone(&self, running: &KeptDefinition, own: &PackedTable, defined_by: DefinedBy) -> bool {
        let has_checks = running.dead_letter_topic.is_some() || running.has_target_ca || self.restates(defined_by);
        !has_checks && running.defined_by == defined_by && running.stays_under(self.config, own)
    }

    /// A subscription is routed if it has a `match` that its back ends can route by. One with a blocking bound is not,
    /// since publishers need its backlog at all times. Nor is one on two back ends, which must go on while either is down.
    fn keep(&self, Draft { name, own, definition }: Draft) -> Result<KeptDefinition, Refusal> {
        let settings = definition.settings();
        let topics =
            settings.topics.iter().filter_map(|topic| Some((topic, self.catalog.topic_after(&self.updates, topic)?)));
        let is_routed = settings.matching.is_some()
            && !settings.blocks_publishers()
            && topics.clone().all(|(_, topic)| topic.kind.routes())
            && BTreeSet::from_iter(topics.clone().map(|(_, topic)| &topic.settings().backend)).len() <= 1;
        if !is_routed {
            let whole = SubscriptionDefinition::new(self.config, &name, definition.own, definition.defined_by)?;
            return Ok(KeptDefinition::whole_of(name, whole));
        }
        for (topic_name, topic) in topics {
            self.config.check_pairing(&name, &definition.resolved, topic_name, &topic.resolved)?;
        }
        Ok(KeptDefinition::packed(name, &definition, own, self.config))
    }

    fn add_subscription(&mut self, draft: Draft, stored: Option<SubscriptionRecord>) -> Result<(), Refusal> {
        let definition = &draft.definition;
        let topics = definition.settings().topics.clone();
        let mut former_topics = Vec::new();
        let earlier = stored.iter().flat_map(|record| record.topics.iter().chain(&record.former_topics));
        for left in earlier.filter(|topic| !topics.contains(topic)) {
            if self.former_topic(left)?.definition.kind.keeps_former_feeds() {
                former_topics.push(left.clone());
            }
        }
        let settings = PackedTable::new(&written(&definition.resolved));
        let filter_in = |settings: &PackedTable| {
            let mut settings = settings.unpack();
            ["filter", "match"].map(|key| settings.remove(key).unwrap_or_default())
        };
        let filter_changed_at = match stored.as_ref().and_then(|stored| stored.settings.as_ref()) {
            Some(old) if *old != settings && filter_in(old) != filter_in(&settings) => Some(self.now),
            _ => stored.as_ref().and_then(|stored| stored.filter_changed_at),
        };
        let record = SubscriptionRecord {
            settings: Some(settings),
            filter_changed_at,
            own: definition.stored_keys(&draft.own),
            topics,
            from_file: definition.defined_by != DefinedBy::Api,
            created_at: stored.as_ref().map_or(self.now, |stored| stored.created_at),
            former_topics,
        };
        let must_save = stored.as_ref() != Some(&record) || self.restates(definition.defined_by);
        let unsaved = must_save.then(|| Box::new(UnsavedRecord { record: record.clone(), replaces: stored }));
        let entry = Arc::new(SubscriptionEntry::new(self.keep(draft)?, record));
        self.updates.subscriptions.insert(entry.definition.name.clone(), SubscriptionUpdate { entry, unsaved });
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
            self.updates.topics.insert(name.into(), TopicUpdate { entry, stored: None });
        }
        Ok(&self.updates.topics[name].entry)
    }
}

fn belongs_to_file(noun: &str, name: &str) -> Refusal {
    Refusal::Conflict(format!("the {noun} {name} is declared in the configuration file; change it there, and reload"))
}
