//! Who reads a topic. Adding or removing one costs the same however many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::BlockingBound;

/// Of routed subscriptions, a topic's status names this many.
const ROUTED_LISTED_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct Subscribers {
    pub unrouted: BTreeSet<Arc<str>>,
    pub routed: BTreeSet<Arc<str>>,
    /// Of those that hold up publishes.
    bounds: BTreeMap<Arc<str>, Arc<BlockingBound>>,
    /// The same as lists, made when they are first asked for after a change.
    name_list: Option<Arc<[String]>>,
    bound_list: Option<Arc<[Arc<BlockingBound>]>>,
}

impl Subscribers {
    pub fn insert(&mut self, name: &Arc<str>, is_routed: bool, bound: Option<Arc<BlockingBound>>) {
        let (kind, other) =
            if is_routed { (&mut self.routed, &mut self.unrouted) } else { (&mut self.unrouted, &mut self.routed) };
        if kind.insert(name.clone()) {
            other.remove(name);
            self.name_list = None;
        }
        if self.bounds.remove(name).is_some() || bound.is_some() {
            self.bound_list = None;
        }
        self.bounds.extend(bound.map(|bound| (name.clone(), bound)));
    }

    pub fn remove(&mut self, name: &str) {
        if self.unrouted.remove(name) || self.routed.remove(name) {
            self.name_list = None;
        }
        if self.bounds.remove(name).is_some() {
            self.bound_list = None;
        }
    }

    pub fn names(&mut self) -> Arc<[String]> {
        let list = || {
            let listed = self.unrouted.iter().chain(self.routed.iter().take(ROUTED_LISTED_MAX));
            BTreeSet::from_iter(listed).into_iter().map(ToString::to_string).collect()
        };
        self.name_list.get_or_insert_with(list).clone()
    }

    pub fn unlisted(&self) -> u64 {
        self.routed.len().saturating_sub(ROUTED_LISTED_MAX) as u64
    }

    pub fn first(&self, most: usize) -> Vec<Arc<str>> {
        self.unrouted.iter().chain(&self.routed).take(most).cloned().collect()
    }

    /// In the order of their names.
    pub fn bounds(&mut self) -> Arc<[Arc<BlockingBound>]> {
        self.bound_list.get_or_insert_with(|| self.bounds.values().cloned().collect()).clone()
    }
}
