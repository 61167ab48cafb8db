//! A topic at its back end.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::{Drift, TopicState, TopicView};
use forebay_core::dispatcher::TopicFacts;
use forebay_core::event::NewEvent;
use forebay_core::settings::{Resolved, TopicSettings, show_duration};
use forebay_core::time::Timestamp;
use forebay_lab::store::Log;

use crate::state::State;

pub struct Topic {
    name: Arc<str>,
    pub resolved: Arc<Resolved<TopicSettings>>,
    pub log: Log,
    pub subscriptions: Arc<[String]>,
    pub is_missing: bool,
    pub commit_time: Duration,
    pub idempotency_keys: HashSet<String>,
    is_declared: bool,
    brokers_retention: Option<Duration>,
    /// The producer of each event.
    producers: Vec<String>,
    created_at: Timestamp,
    subscribed_at: Option<Timestamp>,
    last_published_at: Option<Timestamp>,
}

impl Topic {
    pub fn new(now: Timestamp, name: &str, resolved: Resolved<TopicSettings>) -> Self {
        Self {
            name: name.into(),
            log: Log::new(resolved.settings.partitions),
            resolved: resolved.into(),
            subscriptions: Arc::default(),
            is_missing: false,
            commit_time: Duration::ZERO,
            idempotency_keys: HashSet::new(),
            is_declared: false,
            brokers_retention: None,
            producers: Vec::new(),
            created_at: now,
            subscribed_at: None,
            last_published_at: None,
        }
    }

    pub fn set(&mut self, now: Timestamp, resolved: Resolved<TopicSettings>, readers: Vec<String>, state: &State) {
        let broker = state.brokers.get(&resolved.settings.backend);
        self.is_declared = state.topics.contains_key(&*self.name);
        self.is_missing = broker.is_some_and(|broker| broker.lacks.iter().any(|name| *name == *self.name));
        self.brokers_retention = broker.and_then(|broker| broker.retention).map(|retention| retention.0);
        self.commit_time = broker.map_or(state.disk.commit_time, |broker| broker.commit_time).0;
        self.subscribed_at = (!readers.is_empty()).then(|| self.subscribed_at.unwrap_or(now));
        self.subscriptions = readers.into();
        self.log.partitions = resolved.settings.partitions;
        if *self.resolved != resolved {
            self.resolved = resolved.into();
        }
    }

    pub fn backend(&self) -> &str {
        &self.resolved.settings.backend
    }

    pub fn facts(&self) -> TopicFacts {
        let retention = self.brokers_retention.or(self.resolved.settings.retention);
        TopicFacts { retention, partitions: self.log.partitions }
    }

    pub fn append(&mut self, now: Timestamp, producer: &str, event: NewEvent) {
        self.log.append(now, event);
        self.producers.push(producer.into());
        self.last_published_at = Some(now);
    }

    pub fn producer_of(&self, id: &str) -> &str {
        &self.producers[id.parse::<usize>().unwrap() - 1]
    }

    pub fn view(&self) -> TopicView {
        let end = self.log.extent().end.seq;
        let drift = |theirs| Drift {
            key: "retention".into(),
            ours: self.resolved.settings.retention.map_or("forever".into(), show_duration),
            theirs: show_duration(theirs),
        };
        let state = TopicState {
            partitions: self.log.partitions,
            retention: self.facts().retention,
            published: end - 1,
            events: end - self.log.first(),
            bytes: self.log.bytes(),
            last_published_at: self.last_published_at,
            drift: self.brokers_retention.map(drift).into_iter().collect(),
            ..TopicState::default()
        };
        TopicView {
            unlisted_subscriptions: 0,
            first_event_within: None,
            name: self.name.clone(),
            outbox: Default::default(),
            resolved: self.resolved.clone(),
            declared: self.is_declared,
            created_at: self.created_at,
            subscribed_at: self.subscribed_at,
            subscriptions: self.subscriptions.clone(),
            state: (!self.is_missing).then_some(state),
            missing: self.is_missing,
        }
    }
}
