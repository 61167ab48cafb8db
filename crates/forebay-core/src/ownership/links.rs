//! Keeping a subscription that reads from several shared back ends on one server.
//!
//! It has a lease at each. The first of them by name chooses its owner, and the leases at the others follow that one.
//! A back end that cannot be reached is passed over, so that it holds up no other's topics.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Peer;
use crate::time::Timestamp;

/// Longer than an owner that cannot reach one back end takes to hand over at the others.
const STAND_IN_AFTER: Duration = Duration::from_secs(25);

/// How this server stands with a subscription at one back end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Owned,
    /// It is, or is about to be, the server's at this URL.
    Elsewhere(Option<String>),
    /// As `Elsewhere`, but the spread names this server.
    Awaited(Option<String>),
    Unreachable,
}

/// What one back end's machine tells those of the server's other back ends.
#[derive(Clone, Debug)]
pub struct StandingChange {
    pub subscription: Arc<str>,
    backend: Arc<str>,
    /// `None` while it is not known.
    standing: Option<Standing>,
}

/// What a subscription's earlier back ends mean for its lease at this one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// There are none, so the spread here decides.
    Leads,
    /// This server owns it there, and must here.
    Follows,
    /// Another server owns it there.
    Yields(Option<String>),
    /// They cannot be reached, or their owner cannot reach this back end. Any server may run it here meanwhile.
    StandsIn,
    /// One has yet to answer.
    Waits,
}

#[derive(Default)]
struct Link {
    /// The subscription's other back ends, in order.
    others: Vec<Arc<str>>,
    standing: Option<Standing>,
    /// Since when its owner at an earlier back end has not been among the peers here.
    owner_absent_since: Option<Timestamp>,
}

/// One back end's record of the subscriptions that also read from others. The rest cost nothing here.
#[derive(Default)]
pub(super) struct Links {
    backend: Arc<str>,
    links: BTreeMap<Arc<str>, Link>,
    /// By subscription and back end. They may be heard of before the subscription is linked here.
    standings: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Standing>>,
    changes: VecDeque<StandingChange>,
}

impl Links {
    /// `standing` is the one that it has if the link is new.
    pub fn link(&mut self, name: &Arc<str>, backend: &Arc<str>, others: Vec<Arc<str>>, standing: Option<Standing>) {
        if others.is_empty() {
            return self.unlink(name);
        }
        self.backend = backend.clone();
        let link = self.links.entry(name.clone()).or_insert(Link { standing, ..Link::default() });
        link.others = others;
        // Told again, since one of the others may be new.
        let standing = link.standing.clone();
        self.tell(name, standing);
    }

    pub fn unlink(&mut self, name: &Arc<str>) {
        if self.links.remove(name).is_some() {
            self.tell(name, None);
        }
    }

    pub fn is_linked(&self, name: &str) -> bool {
        self.links.contains_key(name)
    }

    pub fn set_standing(&mut self, name: &Arc<str>, standing: Option<Standing>) {
        if let Some(link) = self.links.get_mut(name).filter(|link| link.standing != standing) {
            link.standing = standing.clone();
            self.tell(name, standing);
        }
    }

    fn tell(&mut self, name: &Arc<str>, standing: Option<Standing>) {
        self.changes.push_back(StandingChange { subscription: name.clone(), backend: self.backend.clone(), standing });
    }

    pub fn poll_change(&mut self) -> Option<StandingChange> {
        self.changes.pop_front()
    }

    pub fn handle_change(&mut self, StandingChange { subscription, backend, standing }: StandingChange) {
        let standings = self.standings.entry(subscription.clone()).or_default();
        standings.remove(&backend);
        standings.extend(standing.map(|standing| (backend, standing)));
        if standings.is_empty() {
            self.standings.remove(&subscription);
        }
    }

    pub fn handle_peers(&mut self, now: Timestamp, peers: &[Peer]) {
        let is_absent = |name: &Arc<str>| match self.role_by_standings(name) {
            Role::Yields(owner) => !peers.is_empty() && peers.iter().all(|peer| owner.as_ref() != Some(&peer.url)),
            _ => false,
        };
        let absences: Vec<bool> = self.links.keys().map(is_absent).collect();
        for (link, is_absent) in self.links.values_mut().zip(absences) {
            link.owner_absent_since = is_absent.then(|| link.owner_absent_since.unwrap_or(now));
        }
    }

    pub fn role(&self, now: Timestamp, name: &str) -> Role {
        let absent_since = self.links.get(name).and_then(|link| link.owner_absent_since);
        match self.role_by_standings(name) {
            Role::Yields(_) if absent_since.is_some_and(|since| now >= since + STAND_IN_AFTER) => Role::StandsIn,
            role => role,
        }
    }

    fn role_by_standings(&self, name: &str) -> Role {
        let mut role = Role::Leads;
        for (_, standing) in self.others(name).take_while(|(other, _)| **other < self.backend) {
            match standing {
                Some(Standing::Unreachable) => role = Role::StandsIn,
                Some(Standing::Owned) => return Role::Follows,
                Some(Standing::Elsewhere(url) | Standing::Awaited(url)) => return Role::Yields(url.clone()),
                None => return Role::Waits,
            }
        }
        role
    }

    /// At its first back end, a subscription is offered by the servers that reach all of them. At the others only its
    /// owner and its next owner offer it, so that a server of an earlier release hands it over at all of them together.
    pub fn may_offer(&self, name: &str) -> bool {
        match self.role_by_standings(name) {
            Role::Leads => self.others(name).all(|(_, standing)| standing != Some(&Standing::Unreachable)),
            Role::Yields(_) => self.others(name).any(|(_, standing)| matches!(standing, Some(Standing::Awaited(_)))),
            role => role == Role::Follows,
        }
    }

    fn others(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, Option<&Standing>)> {
        let standings = self.standings.get(name);
        let others = self.links.get(name).into_iter().flat_map(|link| &link.others);
        others.map(move |other| (other, standings.and_then(|standings| standings.get(other))))
    }
}
