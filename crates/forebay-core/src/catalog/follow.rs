//! Taking up what other servers have changed in a shared store. The file's own definitions stay as the file has them.

use std::collections::BTreeMap;

use super::{Catalog, Change, Records, SubscriptionRecord, TopicRecord};

/// Records as the store has them now, by name; `None` for one that it no longer has.
#[derive(Clone, Debug, Default)]
pub struct StoredChanges {
    pub topics: BTreeMap<String, Option<TopicRecord>>,
    pub subscriptions: BTreeMap<String, Option<SubscriptionRecord>>,
}

impl Catalog {
    /// Every record of the store, and every definition here that it lacks.
    pub fn compared_with(&self, stored: Records) -> StoredChanges {
        let mut changes = StoredChanges {
            topics: self.topics.keys().map(|name| (name.clone(), None)).collect(),
            subscriptions: self.subscriptions.keys().map(|name| (name.to_string(), None)).collect(),
        };
        changes.topics.extend(stored.topics.into_iter().map(|(name, record)| (name, Some(record))));
        changes.subscriptions.extend(stored.subscriptions.into_iter().map(|(name, record)| (name, Some(record))));
        changes
    }

    /// Whether the store has lost the record of something that the file declares.
    pub fn lacks_declared(&self, stored: &StoredChanges) -> bool {
        stored.topics.iter().any(|(name, record)| record.is_none() && self.config.topics.contains_key(name))
            || (stored.subscriptions.iter())
                .any(|(name, record)| record.is_none() && self.config.subscriptions.contains_key(name))
    }

    /// The changes that bring this catalog level with the store, in the order in which to make them. What was
    /// deleted and made again is deleted here too, so that it does not keep its place.
    pub fn steps_to(&self, stored: StoredChanges) -> Vec<Change> {
        let (mut deletions, mut updates) = (Vec::new(), Vec::new());
        for (name, new) in stored.subscriptions {
            let old = self.subscriptions.get(&*name);
            let is_same = old.map_or(new.is_none(), |old| new.as_ref().is_some_and(|new| old.is_stored_as(new)));
            if is_same || self.config.subscriptions.contains_key(&name) {
                continue;
            }
            if old.is_some_and(|old| new.as_ref().is_none_or(|new| new.created_at != old.record.created_at)) {
                deletions.push(Change::DeleteSubscription(name.clone()));
            }
            updates.extend(new.map(|record| Change::FollowSubscription(name, Box::new(record))));
        }
        let mut topic_updates = Vec::new();
        for (name, new) in stored.topics {
            let old = self.topics.get(&name).and_then(|entry| entry.record.as_ref());
            if old == new.as_ref() || self.config.topics.contains_key(&name) {
                continue;
            }
            if old.is_some_and(|old| new.as_ref().is_none_or(|new| new.created_at != old.created_at)) {
                deletions.push(Change::DeleteTopic(name.clone()));
            }
            topic_updates.extend(new.map(|record| Change::FollowTopic(name, record)));
        }
        deletions.into_iter().chain(topic_updates).chain(updates).collect()
    }
}
