//! The topics and subscriptions that exist, and the rules for changing them.
//!
//! [`Catalog::plan`] checks a [`Change`] whole and gives a [`Diff`], changing nothing. The driver stores and starts
//! what the diff names, and passes it to [`Catalog::commit`]. Both take time by what the change touches.

mod changes;
mod checks;
mod definition;
mod follow;
mod kept;
mod packed_table;
mod plan;
mod preview;
mod records;
mod risks;
mod subscribers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use self::definition::{DefinedBy, Keys, SubscriptionDefinition, TopicDefinition, blame_stored};
pub use self::follow::StoredChanges;
pub use self::kept::KeptDefinition;
pub use self::packed_table::PackedTable;
pub use self::preview::{Difference, Effect};
pub use self::records::{Records, SubscriptionRecord, TopicRecord};
pub use self::risks::BacklogSize;
use self::subscribers::{Counted, Subscribers};
use crate::capability::Capability;
use crate::names::{BadName, not_found};
use crate::settings::{Config, Detail, Rotation, SettingError};
use crate::time::Timestamp;
use crate::trim::history_cap;

#[derive(Clone, Debug)]
pub enum Change {
    /// The first change: the file, and what the store has from earlier runs.
    Start(Box<Config>, Records),
    Reload(Box<Config>),
    SetTopic(String, Keys),
    /// Makes a topic from the defaults, unless it exists.
    EnsureTopic(String),
    DeleteTopic(String),
    SetSubscription(String, Keys),
    RotateSecret(String, Rotation),
    DeleteSubscription(String),
    /// Another server has stored this record.
    FollowTopic(String, TopicRecord),
    FollowSubscription(String, Box<SubscriptionRecord>),
}

/// Why a change cannot be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed(String),
    NotFound(String),
    Conflict(String),
    Settings(Vec<SettingError>),
}

impl From<SettingError> for Refusal {
    fn from(error: SettingError) -> Self {
        Self::Settings(vec![error])
    }
}

impl From<BadName> for Refusal {
    fn from(error: BadName) -> Self {
        Self::Malformed(error.to_string())
    }
}

#[derive(Clone, Debug)]
pub struct TopicEntry {
    pub definition: Arc<TopicDefinition>,
    /// `None` for a topic that was deleted while subscriptions still have feeds on it.
    pub record: Option<TopicRecord>,
}

#[derive(Debug)]
pub struct SubscriptionEntry {
    pub definition: KeptDefinition,
    /// That of a routed one lacks its `settings`, which follow from its definition.
    pub record: SubscriptionRecord,
    /// The topics where it is an orphan whose group another has taken over.
    superseded_on: Box<[String]>,
}

impl SubscriptionEntry {
    pub fn new(definition: KeptDefinition, mut record: SubscriptionRecord) -> Self {
        record.settings.take_if(|_| definition.route().is_some());
        Self { definition, record, superseded_on: Box::default() }
    }

    /// The topics that it reads.
    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.record.topics.iter().filter(|topic| !self.superseded_on.contains(topic)).map(String::as_str)
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.topics().any(|read| read == topic)
    }

    /// Its record as the store has it.
    pub fn stored_record(&self) -> SubscriptionRecord {
        let written = || PackedTable::new(&changes::written(&self.definition.unpack(Detail::Written).resolved));
        let settings = self.definition.route().map(|_| written()).or_else(|| self.record.settings.clone());
        SubscriptionRecord { settings, ..self.record.clone() }
    }

    fn is_stored_as(&self, record: &SubscriptionRecord) -> bool {
        let settings = record.settings.clone().filter(|_| self.definition.route().is_none());
        self.record == SubscriptionRecord { settings, ..record.clone() }
    }
}

/// A new or changed topic.
#[derive(Debug)]
pub struct TopicUpdate {
    pub entry: TopicEntry,
    /// What the store has of it now.
    pub stored: Option<TopicRecord>,
}

/// A new or changed subscription.
#[derive(Debug)]
pub struct SubscriptionUpdate {
    pub entry: Arc<SubscriptionEntry>,
    /// `None` if the store has its record already.
    pub unsaved: Option<Box<UnsavedRecord>>,
}

#[derive(Debug)]
pub struct UnsavedRecord {
    pub record: SubscriptionRecord,
    pub replaces: Option<SubscriptionRecord>,
}

impl SubscriptionUpdate {
    /// Whether the store has no record of it.
    pub fn is_new(&self) -> bool {
        self.unsaved.as_ref().is_some_and(|unsaved| unsaved.replaces.is_none())
    }
}

/// What a change comes to.
#[derive(Debug)]
pub enum Diff {
    Set(Updates),
    DeleteTopic(String),
    DeleteSubscription(String),
}

#[derive(Debug, Default)]
pub struct Updates {
    pub config: Option<Arc<Config>>,
    pub topics: BTreeMap<String, TopicUpdate>,
    /// With a new `config` these are all, but for routed ones that it leaves as they are.
    pub subscriptions: BTreeMap<Arc<str>, SubscriptionUpdate>,
}

/// What a topic's subscriptions mean for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicUsage {
    /// When the oldest of them was created.
    pub subscribed_at: Option<Timestamp>,
    /// The topic's `max_events`, or what their `history` makes of it.
    pub event_cap: Option<u64>,
    /// The least of their `stall_after`, unless it gets dead letters and is at its best when it is empty.
    pub first_event_within: Option<Duration>,
}

#[derive(Default)]
pub struct Catalog {
    config: Arc<Config>,
    topics: BTreeMap<String, TopicEntry>,
    subscriptions: BTreeMap<Arc<str>, Arc<SubscriptionEntry>>,
    dead_letter_topics: Counted<Box<str>>,
    /// By topic.
    subscribers: BTreeMap<String, Subscribers>,
}

impl Catalog {
    /// Makes a diff of the latest [`Self::plan`] take effect.
    pub fn commit(&mut self, diff: &Diff) {
        match diff {
            Diff::Set(updates) => self.commit_updates(updates),
            Diff::DeleteTopic(name) if self.subscriptions_with_feed(name).next().is_none() => {
                self.topics.remove(name);
            }
            Diff::DeleteTopic(name) => self.topics.get_mut(name).into_iter().for_each(|topic| topic.record = None),
            Diff::DeleteSubscription(name) => self.remove_subscription(name),
        }
    }

    fn commit_updates(&mut self, updates: &Updates) {
        if let Some(config) = &updates.config {
            self.config = config.clone();
        }
        self.topics.extend(updates.topics.iter().map(|(name, update)| (name.clone(), update.entry.clone())));
        for (name, update) in &updates.subscriptions {
            self.remove_subscription(name);
            self.index(&update.entry, true);
            self.subscriptions.insert(name.clone(), update.entry.clone());
        }
    }

    fn remove_subscription(&mut self, name: &str) {
        if let Some(entry) = self.subscriptions.remove(name) {
            self.index(&entry, false);
        }
    }

    fn index(&mut self, entry: &SubscriptionEntry, is_added: bool) {
        if let Some(topic) = &entry.definition.dead_letter_topic {
            self.dead_letter_topics.update(topic.clone(), is_added);
        }
        for topic in entry.record.topics.iter().chain(&entry.record.former_topics).collect::<BTreeSet<_>>() {
            let subscribers = self.subscribers.entry(topic.clone()).or_default();
            subscribers.update(topic, entry, is_added);
            if subscribers.is_empty() {
                self.subscribers.remove(topic);
            }
        }
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    /// Also one that was deleted, while subscriptions still have feeds on it.
    pub fn topic(&self, name: &str) -> Option<&TopicEntry> {
        self.topics.get(name)
    }

    fn existing_topic(&self, name: &str) -> Option<&TopicEntry> {
        self.topics.get(name).filter(|topic| topic.record.is_some())
    }

    fn unknown_topic(&self, name: &str) -> Refusal {
        let existing = self.topics.iter().filter(|(_, topic)| topic.record.is_some());
        Refusal::NotFound(not_found("topic", name, existing.map(|(name, _)| name.as_str())))
    }

    fn subscription(&self, name: &str) -> Result<&SubscriptionEntry, Refusal> {
        let known = || self.subscriptions.keys().map(|name| &**name);
        self.subscriptions
            .get(name)
            .map(|entry| &**entry)
            .ok_or_else(|| Refusal::NotFound(not_found("subscription", name, known())))
    }

    /// Those that read the topic, and those that have left it and keep their backlog.
    pub fn subscriptions_with_feed(&self, topic: &str) -> impl Iterator<Item = &str> {
        self.subscribers.get(topic).into_iter().flat_map(|subscribers| &subscribers.with_feed).map(|name| &**name)
    }

    pub fn usage(&self, name: &str) -> TopicUsage {
        let Some(definition) = self.topics.get(name).map(|topic| &topic.definition) else {
            return TopicUsage::default();
        };
        let subscribers = self.subscribers.get(name);
        // The first has no `history` if any has none, and the last has the largest.
        let ends =
            subscribers.into_iter().flat_map(|all| [all.history.values().next(), all.history.values().next_back()]);
        let ends = ends.flatten().copied().filter(|_| definition.kind.supports(Capability::History));
        let stall_after = subscribers.and_then(|all| all.stall_after.values().next()).copied();
        TopicUsage {
            subscribed_at: subscribers.and_then(|all| all.created_at.values().next()).copied(),
            event_cap: definition.settings().max_events.or_else(|| history_cap(ends)),
            first_event_within: stall_after.filter(|_| !self.dead_letter_topics.contains(&name.into())),
        }
    }
}
