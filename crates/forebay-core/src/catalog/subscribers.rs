//! One topic's subscriptions, indexed so that a change to one of them need not look at the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::SubscriptionEntry;
use crate::time::Timestamp;

/// How many times each value occurs, in order.
pub(super) struct Counted<T>(BTreeMap<T, u32>);

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Clone> Counted<T> {
    pub fn update(&mut self, value: T, is_added: bool) {
        let count = self.0.entry(value.clone()).or_default();
        *count = if is_added { *count + 1 } else { count.saturating_sub(1) };
        if *count == 0 {
            self.0.remove(&value);
        }
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.0.keys()
    }

    pub fn contains(&self, value: &T) -> bool {
        self.0.contains_key(value)
    }
}

#[derive(Default)]
pub(super) struct Subscribers {
    /// Each that names the topic and is not routed, after its group at a broker.
    by_group: BTreeSet<(String, String)>,
    /// Each that names the topic and has a `dead_letter_topic`.
    pub forwarding: BTreeSet<Arc<str>>,
    /// Each that has a feed on the topic: it reads it, or has left it and keeps its backlog.
    pub with_feed: BTreeSet<Arc<str>>,
    /// These three are of those that read the topic.
    pub created_at: Counted<Timestamp>,
    pub history: Counted<Option<u64>>,
    pub stall_after: Counted<Duration>,
}

impl Subscribers {
    /// Adds a subscription to the index of `topic`, or takes it out.
    pub fn update(&mut self, topic: &str, entry: &SubscriptionEntry, is_added: bool) {
        fn toggle<T: Ord>(set: &mut BTreeSet<T>, item: T, is_added: bool) {
            _ = if is_added { set.insert(item) } else { set.remove(&item) };
        }
        let (definition, name) = (&entry.definition, &entry.definition.name);
        if entry.record.topics.iter().any(|named| named == topic) {
            if let Some(unrouted) = definition.unrouted() {
                let group = unrouted.settings().group.as_deref().unwrap_or(name);
                toggle(&mut self.by_group, (group.into(), name.to_string()), is_added);
            }
            if definition.dead_letter_topic.is_some() {
                toggle(&mut self.forwarding, name.clone(), is_added);
            }
        }
        if entry.reads(topic) {
            self.created_at.update(entry.record.created_at, is_added);
            self.history.update(definition.history, is_added);
            self.stall_after.update(definition.stall_after, is_added);
        }
        if entry.reads(topic) || entry.record.former_topics.iter().any(|former| former == topic) {
            toggle(&mut self.with_feed, name.clone(), is_added);
        }
    }

    /// Those that name the topic and are not routed: all of them, or those in one group.
    pub fn naming<'a>(&'a self, group: Option<&'a str>) -> impl Iterator<Item = &'a str> {
        let from = (group.unwrap_or_default().to_owned(), String::new());
        let members =
            self.by_group.range(from..).take_while(move |(theirs, _)| group.is_none_or(|ours| ours == theirs));
        members.map(|(_, name)| name.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.by_group.is_empty() && self.with_feed.is_empty()
    }
}
