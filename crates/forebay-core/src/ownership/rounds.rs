//! What a server does each second. While nothing changes, a round looks only at the subscriptions that are unsettled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::links::{Role, Standing};
use super::spread::spread;
use super::{Action, HAND_OVER_AFTER, Ownership, Peer, Stage};
use crate::time::Timestamp;

/// Every subscription is looked at this often, whatever the back end says.
const FULL_ROUND_GAP: Duration = Duration::from_secs(60);
/// Each takes memory until it ends. The others start in the next rounds.
const HAND_OVERS_AT_ONCE: usize = 10_000;

/// What a back end can tell is as it was, without reading it all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unchanged {
    /// The servers and their lists are those of the last announcement, which has been renewed.
    pub peers: bool,
    /// Since it was last asked, none of this server's leases has lapsed, and no other server's has come free.
    pub leases: bool,
}

impl<Lease: Clone> Ownership<Lease> {
    /// The subscriptions to announce in this round, unless the last announcement still stands.
    pub fn take_offer(&mut self, unchanged: Unchanged) -> Option<Vec<String>> {
        let stands = !std::mem::take(&mut self.has_new_offer) && unchanged.peers && !self.peers.is_empty();
        (!stands).then(|| self.offered())
    }

    /// An announcement has ended, at a back end that says nothing of its leases.
    pub fn handle_peers(&mut self, now: Timestamp, peers: &[Peer], is_valid: impl Fn(&Lease) -> bool) {
        self.handle_round(now, Some(peers), Unchanged::default(), is_valid);
    }

    /// `announced` is the answer to the round's announcement, if it needed one. If that failed there are no peers and
    /// so no spread, and each owner keeps what it has.
    pub fn handle_round(
        &mut self,
        now: Timestamp,
        announced: Option<&[Peer]>,
        unchanged: Unchanged,
        is_valid: impl Fn(&Lease) -> bool,
    ) {
        announced.into_iter().for_each(|peers| self.take_peers(peers));
        self.links.handle_peers(now, &self.peers);
        let is_full = !unchanged.leases || self.is_unreachable || now >= self.full_round_at;
        let names = if is_full {
            self.full_round_at = now + FULL_ROUND_GAP;
            Vec::from_iter(self.subscriptions.keys().cloned())
        } else {
            Vec::from_iter(self.unsettled.iter().cloned())
        };
        let mut hand_overs_left = HAND_OVERS_AT_ONCE;
        for name in &names {
            self.review(now, name, is_full, &is_valid, &mut hand_overs_left);
            self.track(name);
        }
    }

    /// Those of the last announcement, without their lists.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    fn take_peers(&mut self, peers: &[Peer]) {
        self.peers = peers.iter().map(|peer| Peer { url: peer.url.clone(), subscriptions: Vec::new() }).collect();
        self.is_unreachable = peers.is_empty();
        let others = peers.iter().map(|peer| &*peer.url).filter(|url| *url != self.me);
        let others: BTreeMap<&str, Arc<str>> = others.map(|url| (url, url.into())).collect();
        let blocks = |name: &str| self.subscriptions.get(name).is_some_and(|entry| entry.blocks_publishers);
        let owners = if others.is_empty() { Vec::new() } else { spread(peers, blocks) };
        let mut successors = BTreeMap::new();
        for (name, url) in owners.into_iter().filter_map(|(name, url)| Some((name, others.get(url)?))) {
            let known = self.subscriptions.get_key_value(name);
            if let Some((name, _)) = known.filter(|(_, entry)| matches!(entry.stage, Stage::Owned { .. })) {
                self.unsettled.insert(name.clone());
            }
            successors.insert(known.map_or_else(|| name.into(), |(name, _)| name.clone()), url.clone());
        }
        self.successors = Some(successors);
    }

    fn review(
        &mut self,
        now: Timestamp,
        name: &Arc<str>,
        may_be_free: bool,
        is_valid: impl Fn(&Lease) -> bool,
        hand_overs_left: &mut usize,
    ) {
        let Some(entry) = self.subscriptions.get_mut(name) else { return };
        match &mut entry.stage {
            Stage::Owned { lease, unwanted_since } if is_valid(lease) => {
                // While one of its back ends is down no one offers it, and a draining server must still let it go.
                let must_go = self.is_draining && self.links.is_linked(name);
                let any_other = self.peers.iter().map(|peer| &*peer.url).find(|url| must_go && *url != self.me);
                let named = self.successors.as_ref().and_then(|successors| successors.get(name)).map(|url| &**url);
                let role = self.links.role(now, name);
                let successor = named.or(any_other).filter(|_| matches!(role, Role::Leads | Role::StandsIn));
                *unwanted_since = successor.and(unwanted_since.or(Some(now)));
                let is_due = unwanted_since.is_some_and(|since| now >= since + HAND_OVER_AFTER) && *hand_overs_left > 0;
                let owner = if let Role::Yields(owner) = role { owner } else { None };
                if let Some(successor) = successor.filter(|_| is_due).map(String::from).or(owner) {
                    *hand_overs_left = hand_overs_left.saturating_sub(1);
                    entry.stage = Stage::Draining { lease: lease.clone(), successor };
                    self.actions.push_back((name.clone(), Action::Drain));
                }
            }
            Stage::Owned { .. } => {
                entry.stage = Stage::Unowned { claim_at: now };
                self.links.set_standing(name, None);
            }
            Stage::Claiming => entry.may_have_come_free |= may_be_free,
            Stage::Unowned { .. } | Stage::Queued | Stage::Draining { .. } | Stage::Releasing { .. } => {}
        }
        // The other back ends need not wait for each claim here to time out.
        if self.is_unreachable && matches!(entry.stage, Stage::Unowned { .. } | Stage::Queued | Stage::Claiming) {
            self.links.set_standing(name, Some(Standing::Unreachable));
        }
        if matches!(entry.stage, Stage::Unowned { .. }) {
            self.seek_owner(now, name);
        }
    }

    /// Notes whether the next round must look at a subscription even if nothing has changed.
    pub(super) fn track(&mut self, name: &Arc<str>) {
        let is_unsettled = self.subscriptions.get(name).is_some_and(|entry| match entry.stage {
            _ if self.links.is_linked(name) => true,
            Stage::Unowned { .. } => !entry.is_held,
            Stage::Owned { unwanted_since, .. } => {
                unwanted_since.is_some() || self.successors.as_ref().is_some_and(|named| named.contains_key(name))
            }
            Stage::Queued | Stage::Claiming | Stage::Draining { .. } | Stage::Releasing { .. } => false,
        });
        if is_unsettled {
            self.unsettled.insert(name.clone());
        } else {
            self.unsettled.remove(name);
        }
    }
}
