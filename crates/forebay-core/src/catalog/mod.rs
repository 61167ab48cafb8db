//! The topics and subscriptions that exist, and the rules for changing them.
//!
//! [`Catalog::plan`] checks a [`Change`] whole and gives a [`Diff`], changing nothing. The driver stores and starts
//! what the diff names, and passes it to [`Catalog::commit`]. Both take time by what the change touches.

mod changes;
mod checks;
mod definition;
mod follow;
mod plan;
mod preview;
mod records;
mod risks;
mod subscribers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::definition::{DefinedBy, Keys, SubscriptionDefinition, TopicDefinition, blame_stored};
pub use self::follow::StoredChanges;
pub use self::preview::{Difference, Effect};
pub use self::records::{Records, SubscriptionRecord, TopicRecord};
pub use self::risks::Backlog;
use self::subscribers::Subscribers;
use crate::capability::Capability;
use crate::names::{BadName, not_found};
use crate::settings::{Config, Rotation, SettingError};
use crate::time::Timestamp;
use crate::trim::event_cap;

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

#[derive(Clone, Debug)]
pub struct SubscriptionEntry {
    pub definition: Arc<SubscriptionDefinition>,
    pub record: SubscriptionRecord,
    /// The topics that it reads: those it names, less any where it is an orphan whose group another has taken over.
    pub topics: Vec<String>,
}

impl SubscriptionEntry {
    pub fn reads(&self, topic: &str) -> bool {
        self.topics.iter().any(|read| read == topic)
    }
}

/// A new or changed entry.
#[derive(Debug)]
pub struct Update<Entry, Record> {
    pub entry: Entry,
    /// What the store has of it now.
    pub stored: Option<Record>,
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
    pub topics: BTreeMap<String, Update<TopicEntry, TopicRecord>>,
    pub subscriptions: BTreeMap<String, Update<SubscriptionEntry, SubscriptionRecord>>,
}

/// What a topic's subscriptions mean for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicUsage {
    /// When the oldest of them was created.
    pub subscribed_at: Option<Timestamp>,
    /// The topic's `max_events`, or what their `history` makes of it.
    pub event_cap: Option<u64>,
}

#[derive(Default)]
pub struct Catalog {
    config: Arc<Config>,
    topics: BTreeMap<String, TopicEntry>,
    subscriptions: BTreeMap<String, SubscriptionEntry>,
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
            self.index(name, &update.entry, true);
            self.subscriptions.insert(name.clone(), update.entry.clone());
        }
    }

    fn remove_subscription(&mut self, name: &str) {
        if let Some(entry) = self.subscriptions.remove(name) {
            self.index(name, &entry, false);
        }
    }

    fn index(&mut self, name: &str, entry: &SubscriptionEntry, is_added: bool) {
        for topic in entry.record.topics.iter().chain(&entry.record.former_topics).collect::<BTreeSet<_>>() {
            let subscribers = self.subscribers.entry(topic.clone()).or_default();
            subscribers.update(topic, name, entry, is_added);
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
        let known = || self.subscriptions.keys().map(String::as_str);
        self.subscriptions.get(name).ok_or_else(|| Refusal::NotFound(not_found("subscription", name, known())))
    }

    /// Those that read the topic, and those that have left it and keep their backlog.
    pub fn subscriptions_with_feed(&self, topic: &str) -> impl Iterator<Item = &str> {
        self.subscribers.get(topic).into_iter().flat_map(|subscribers| &subscribers.with_feed).map(String::as_str)
    }

    pub fn usage(&self, name: &str) -> TopicUsage {
        let Some(definition) = self.topics.get(name).map(|topic| &topic.definition) else {
            return TopicUsage::default();
        };
        let subscribers = self.subscribers.get(name);
        // The first has no `history` if any has none, and the last has the largest.
        let ends = subscribers.into_iter().flat_map(|all| [all.by_history.first(), all.by_history.last()]).flatten();
        let ends = ends.filter(|_| definition.kind.supports(Capability::History));
        let settings = ends.map(|(_, name)| self.subscriptions[name].definition.settings());
        TopicUsage {
            subscribed_at: subscribers.and_then(|all| all.by_creation.first()).map(|(created_at, _)| *created_at),
            event_cap: event_cap(definition.settings().max_events, settings),
        }
    }
}
