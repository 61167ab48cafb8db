//! The running subscriptions, by name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use forebay_core::attachment::Hold;
use forebay_core::catalog::KeptDefinition;
use forebay_core::diagnosis::{Finding, SubjectKind};
use forebay_core::names::{check_name, not_found};
use forebay_core::settings::LabelHash;
use futures_util::future::join_all;
use parking_lot::RwLock;
use tokio::time::{Duration, Instant, timeout_at};

use super::{Message, Scheduler, Subscription};
use crate::error::{Error, Result};

/// Only the reconciler adds and removes. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct Subscriptions(Arc<RwLock<Registry>>);

#[derive(Default)]
struct Registry {
    by_name: BTreeMap<Arc<str>, Arc<Subscription>>,
    monitored: BTreeSet<Arc<str>>,
    by_label: BTreeSet<(LabelHash, Arc<str>)>,
    draining_since: Option<Instant>,
    /// The drain is part of a stop.
    is_quiescing: bool,
    unknown: Option<Error>,
}

impl Registry {
    fn index(&mut self, definition: &KeptDefinition, is_added: bool) {
        let name = &definition.name;
        for label in definition.labels.iter().map(|label| (*label, name.clone())) {
            _ = if is_added { self.by_label.insert(label) } else { self.by_label.remove(&label) };
        }
        _ = if is_added && definition.is_monitored {
            self.monitored.insert(name.clone())
        } else {
            self.monitored.remove(name)
        };
    }
}

impl Subscriptions {
    pub fn insert(&self, subscription: Arc<Subscription>) {
        let mut registry = self.0.write();
        if registry.draining_since.is_some() {
            subscription.tell(Message::Hold(Hold::Draining));
        }
        registry.index(&subscription.entry().definition, true);
        registry.by_name.insert(subscription.name.clone(), subscription);
    }

    /// One of them has a new definition.
    pub fn note_change(&self, old: &KeptDefinition, new: &KeptDefinition) {
        let mut registry = self.0.write();
        registry.index(old, false);
        registry.index(new, true);
    }

    pub fn remove(&self, name: &str) {
        let mut registry = self.0.write();
        if let Some(removed) = registry.by_name.remove(name) {
            registry.index(&removed.entry().definition, false);
        }
    }

    pub fn find(&self, name: &str) -> Option<Arc<Subscription>> {
        self.0.read().by_name.get(name).cloned()
    }

    /// The one that a finding is about, if it is about one.
    pub fn subject_of(&self, finding: &Finding) -> Option<Arc<Subscription>> {
        self.find(&finding.subject).filter(|_| matches!(finding.subject_kind, None | Some(SubjectKind::Subscription)))
    }

    /// Whoever owns it.
    pub fn get(&self, name: &str) -> Result<Arc<Subscription>> {
        check_name(name)?;
        self.find(name).ok_or_else(|| {
            let registry = self.0.read();
            let known = registry.by_name.keys().map(|name| &**name);
            registry.unknown.clone().unwrap_or_else(|| Error::NotFound(not_found("subscription", name, known)))
        })
    }

    /// Says why it is not known which subscriptions there are, or that it is.
    pub fn set_unknown(&self, why: Option<Error>) {
        self.0.write().unknown = why;
    }

    pub fn is_unknown(&self) -> bool {
        self.0.read().unknown.is_some()
    }

    /// Unless another server owns it.
    pub fn get_owned(&self, name: &str) -> Result<Arc<Subscription>> {
        let subscription = self.get(name)?;
        match subscription.owner_elsewhere() {
            Some(url) => Err(Error::Elsewhere { subscription: name.into(), url }),
            None => Ok(subscription),
        }
    }

    pub fn all(&self) -> Vec<Arc<Subscription>> {
        self.0.read().by_name.values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.0.read().by_name.len()
    }

    pub fn monitored(&self) -> Vec<Arc<Subscription>> {
        let registry = self.0.read();
        registry.monitored.iter().filter_map(|name| registry.by_name.get(name).cloned()).collect()
    }

    pub fn unmonitored_count(&self) -> usize {
        let registry = self.0.read();
        registry.by_name.len() - registry.monitored.len()
    }

    /// Up to `most` in the order of their names, of all or of those with a label.
    pub fn after(&self, name: &str, label: Option<LabelHash>, most: usize) -> Vec<Arc<Subscription>> {
        let registry = self.0.read();
        let Some(label) = label else {
            let later = registry.by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
            return later.take(most).map(|(_, subscription)| subscription.clone()).collect();
        };
        let later = registry.by_label.range((Bound::Excluded((label, Arc::from(name))), Bound::Unbounded));
        let names = later.take_while(|(other, _)| *other == label).take(most);
        names.filter_map(|(_, name)| registry.by_name.get(name).cloned()).collect()
    }

    /// Stops every subscription, also a later one, from handing out events. Returns when the drain began.
    pub fn drain(&self) -> Instant {
        let mut registry = self.0.write();
        registry.by_name.values().for_each(|subscription| subscription.tell(Message::Hold(Hold::Draining)));
        *registry.draining_since.get_or_insert_with(Instant::now)
    }

    /// Whether it was drained, and nothing is waiting for that in order to stop.
    pub fn is_left_drained(&self) -> bool {
        let registry = self.0.read();
        registry.draining_since.is_some() && !registry.is_quiescing
    }

    pub fn is_draining(&self) -> bool {
        self.0.read().draining_since.is_some()
    }

    /// Drains, and waits until nothing is in flight or `grace` has passed since the drain began.
    pub async fn quiesce(&self, scheduler: &Scheduler, grace: Duration) {
        self.0.write().is_quiescing = true;
        let (until, all) = (self.drain() + grace, scheduler.awake());
        let _ = timeout_at(until, join_all(all.iter().map(|subscription| subscription.ask(Message::AwaitIdle)))).await;
    }
}
