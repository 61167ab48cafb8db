//! Which of several servers runs each subscription on one shared back end, as a state machine without I/O.
//!
//! The back end's lease is what makes an owner. Every server also works out the same even spread from who has announced
//! which subscriptions, and an owner that the spread does not name hands over in good order.

mod links;
mod rounds;
mod spread;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use self::links::StandingChange;
use self::links::{Links, Role, Standing};
pub use self::rounds::Unchanged;
use crate::time::Timestamp;

/// How often a server announces itself.
pub const ANNOUNCE_GAP: Duration = Duration::from_secs(1);
/// How long deliveries in flight may delay a hand-over, and how long the new owner then has to claim.
pub const HAND_OVER_WAIT: Duration = Duration::from_secs(5);
/// Longer than a server that has gone stays among the peers.
const PEER_OUTLIVED_AFTER: Duration = Duration::from_secs(11);
/// Longer than a dead server stays among the peers, so that nothing is handed to one.
const HAND_OVER_AFTER: Duration = Duration::from_secs(12);
/// Unless the back end can take more together.
pub const CLAIMS_AT_ONCE: usize = 16;
/// Fewer failed claims in a row than this may be a broker that is coming or going.
const FAILED_CLAIMS_TO_REPORT: u32 = 5;

/// A server that has announced itself, with the subscriptions that it offers to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub url: String,
    pub subscriptions: Vec<String>,
}

/// Who runs a subscription, as far as this server knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner<Lease> {
    Here(Lease),
    /// The server at this URL, or no one that is known.
    Elsewhere(Option<String>),
}

pub enum ClaimAnswer<Lease> {
    Granted(Lease),
    /// By the server at this URL, if the back end can tell.
    Held(Option<String>),
    /// With the reason, unless the back end is known to be down.
    Failed(Option<String>),
}

/// What the driver must do about one subscription.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<Lease> {
    /// Ask the back end for the lease, and answer with [`Ownership::handle_claim`].
    Claim,
    /// Tell the subscription who owns it now.
    SetOwner(Owner<Lease>),
    /// Stop handing events out for a hand-over, wait up to [`HAND_OVER_WAIT`] until none is in flight, and answer with
    /// [`Ownership::handle_drained`].
    Drain,
    /// End the drain.
    Resume,
    /// Save the subscription's control, detach its feeds, take the lease from it and release that. Then answer with
    /// [`Ownership::handle_released`].
    Release(Lease),
}

enum Stage<Lease> {
    Unowned {
        claim_at: Timestamp,
    },
    /// Waits for its turn to claim.
    Queued,
    Claiming,
    Owned {
        lease: Lease,
        unwanted_since: Option<Timestamp>,
    },
    Draining {
        lease: Lease,
        successor: String,
    },
    Releasing {
        successor: Option<String>,
    },
}

struct Entry<Lease> {
    stage: Stage<Lease>,
    /// False for an orphan, which this server keeps but does not deliver.
    is_offered: bool,
    blocks_publishers: bool,
    /// It is forgotten as soon as it has no lease and none is being asked for.
    is_removed: bool,
    /// Its last claim found it with a known server, so another is in vain until a lease comes free.
    is_held: bool,
    /// Some lease came free while its claim was under way, so that claim's answer may be out of date.
    may_have_come_free: bool,
}

/// One server's part in owning the subscriptions of one back end. `now` is monotonic.
///
/// Every [`ANNOUNCE_GAP`] the driver asks the back end what is [`Unchanged`], announces what
/// [`take_offer`](Self::take_offer) gives, and passes both answers to [`handle_round`](Self::handle_round).
/// After each input it carries out what [`poll_action`](Self::poll_action) gives,
/// and passes what [`poll_standing`](Self::poll_standing) gives, in order, to the machines of the other back ends.
pub struct Ownership<Lease> {
    me: String,
    is_draining: bool,
    subscriptions: BTreeMap<Arc<str>, Entry<Lease>>,
    /// The other server that the spread names, by subscription; `None` until the first announcement has ended.
    successors: Option<BTreeMap<Arc<str>, Arc<str>>>,
    /// Those of the last announcement, without their lists.
    peers: Vec<Peer>,
    /// What it offers, or how that is spread, may have changed since the last announcement.
    has_new_offer: bool,
    /// The subscriptions that wait for something, so that each round must look at them.
    unsettled: BTreeSet<Arc<str>>,
    full_round_at: Timestamp,
    /// For each subscription whose last claim failed: how many have in a row, and why.
    failed_claims: BTreeMap<Arc<str>, (u32, String)>,
    /// When the first announcement was answered, and the others that it named. They may be earlier runs of this one.
    first_peers: Option<(Timestamp, Vec<String>)>,
    /// Whether the last announcement failed.
    is_unreachable: bool,
    links: Links,
    claim_queue: VecDeque<Arc<str>>,
    claims_out: usize,
    claims_at_once: usize,
    actions: VecDeque<(Arc<str>, Action<Lease>)>,
}

impl<Lease: Clone> Ownership<Lease> {
    /// For the server at the URL `me`.
    pub fn new(me: &str) -> Self {
        Self {
            me: me.into(),
            is_draining: false,
            subscriptions: BTreeMap::new(),
            successors: None,
            peers: Vec::new(),
            has_new_offer: false,
            unsettled: BTreeSet::new(),
            full_round_at: Timestamp::MIN,
            failed_claims: BTreeMap::new(),
            first_peers: None,
            is_unreachable: false,
            links: Links::default(),
            claim_queue: VecDeque::new(),
            claims_out: 0,
            claims_at_once: CLAIMS_AT_ONCE,
            actions: VecDeque::new(),
        }
    }

    pub fn set_claims_at_once(&mut self, claims: usize) {
        self.claims_at_once = claims;
    }

    /// Says which shared back ends a subscription reads from, `this` one among them. It comes before [`Self::add`].
    pub fn link<'a>(&mut self, name: &Arc<str>, this: &Arc<str>, backends: impl IntoIterator<Item = &'a Arc<str>>) {
        let others: BTreeSet<_> = backends.into_iter().filter(|backend| *backend != this).cloned().collect();
        let stage = self.subscriptions.get(name).map(|entry| &entry.stage);
        let standing = matches!(stage, Some(Stage::Owned { .. } | Stage::Draining { .. })).then_some(Standing::Owned);
        self.links.link(name, this, others.into_iter().collect(), standing);
    }

    /// Adds a subscription that reads from this back end, or changes whether it is offered.
    pub fn add(&mut self, now: Timestamp, name: &Arc<str>, is_offered: bool) {
        let stage = Stage::Unowned { claim_at: now };
        let new = Entry {
            stage,
            is_offered,
            blocks_publishers: false,
            is_removed: false,
            is_held: false,
            may_have_come_free: false,
        };
        let entry = self.subscriptions.entry(name.clone()).or_insert(new);
        (entry.is_offered, entry.is_removed) = (is_offered, false);
        self.has_new_offer = true;
        self.seek_owner(now, name);
        self.track(name);
    }

    /// Those with a blocking bound are all spread to one server, where a publish can be checked against every bound.
    pub fn set_blocks_publishers(&mut self, name: &str, blocks: bool) {
        self.subscriptions.get_mut(name).into_iter().for_each(|entry| entry.blocks_publishers = blocks);
        self.has_new_offer = true;
    }

    /// Lets go of a subscription. [`Self::contains`] says when that is done.
    pub fn remove(&mut self, name: &Arc<str>) {
        let Some(entry) = self.subscriptions.get_mut(name) else { return };
        entry.is_removed = true;
        self.has_new_offer = true;
        self.links.unlink(name);
        self.unsettled.remove(name);
        self.failed_claims.remove(name);
        match &entry.stage {
            Stage::Unowned { .. } | Stage::Queued => drop(self.subscriptions.remove(name)),
            Stage::Owned { lease, .. } => {
                self.actions.push_back((name.clone(), Action::Release(lease.clone())));
                entry.stage = Stage::Releasing { successor: None };
            }
            Stage::Claiming | Stage::Draining { .. } | Stage::Releasing { .. } => {}
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.subscriptions.contains_key(name)
    }

    /// Whether this server has its lease, or is still releasing it.
    pub fn has_lease(&self, name: &str) -> bool {
        let stage = self.subscriptions.get(name).map(|entry| &entry.stage);
        matches!(stage, Some(Stage::Owned { .. } | Stage::Draining { .. } | Stage::Releasing { .. }))
    }

    /// A draining server offers nothing, so that the others take over.
    pub fn set_draining(&mut self, is_draining: bool) {
        self.has_new_offer |= std::mem::replace(&mut self.is_draining, is_draining) != is_draining;
    }

    /// The subscriptions to announce.
    pub fn offered(&self) -> Vec<String> {
        let offered = self.subscriptions.iter().filter(|(_, entry)| entry.is_offered && !entry.is_removed);
        offered
            .filter(|(name, _)| !self.is_draining && self.links.may_offer(name))
            .map(|(name, _)| name.to_string())
            .collect()
    }

    /// Takes in what another back end's machine has given.
    pub fn handle_standing(&mut self, now: Timestamp, change: StandingChange) {
        let name = change.subscription.clone();
        let before = self.links.role(now, &name);
        self.links.handle_change(change);
        self.has_new_offer = true;
        let role = self.links.role(now, &name);
        let Some(entry) = self.subscriptions.get_mut(&name).filter(|_| role != before) else { return };
        if let (Stage::Owned { lease, .. }, Role::Yields(Some(successor))) = (&entry.stage, role) {
            entry.stage = Stage::Draining { lease: lease.clone(), successor };
            self.actions.push_back((name, Action::Drain));
        } else {
            self.seek_owner(now, &name);
        }
    }

    pub fn poll_standing(&mut self) -> Option<StandingChange> {
        self.links.poll_change()
    }

    /// Of an announcement's `peers`, the URLs of the others that are known to have run beside this server.
    pub fn other_servers(&mut self, now: Timestamp, peers: &[Peer]) -> Vec<String> {
        let others = || peers.iter().map(|peer| peer.url.clone()).filter(|url| *url != self.me);
        if peers.is_empty() {
            return Vec::new();
        }
        let (at, first) = self.first_peers.get_or_insert_with(|| (now, others().collect()));
        others().filter(|url| now >= *at + PEER_OUTLIVED_AFTER || !first.contains(url)).collect()
    }

    /// Claims a subscription that this server does not own, unless another server is better placed.
    fn seek_owner(&mut self, now: Timestamp, name: &Arc<str>) {
        let (Some(successors), Some(entry)) = (&self.successors, self.subscriptions.get_mut(name)) else { return };
        if !matches!(entry.stage, Stage::Unowned { claim_at } if claim_at <= now) {
            return;
        }
        entry.is_held = false;
        let can_deliver = !self.is_draining && entry.is_offered && self.links.may_offer(name);
        let owner = match (self.links.role(now, name), successors.get(&**name)) {
            (Role::Waits, _) => return,
            (Role::Yields(owner), _) => owner,
            // What this server cannot deliver, it leaves to one that can.
            (Role::Leads | Role::StandsIn, Some(url)) if !can_deliver => Some(url.to_string()),
            _ => {
                entry.stage = Stage::Queued;
                return self.claim_queue.push_back(name.clone());
            }
        };
        self.failed_claims.remove(name);
        let standing = if self.is_unreachable { Standing::Unreachable } else { Standing::Elsewhere(owner.clone()) };
        self.links.set_standing(name, Some(standing));
        self.actions.push_back((name.clone(), Action::SetOwner(Owner::Elsewhere(owner))));
    }

    pub fn handle_claim(&mut self, now: Timestamp, name: &Arc<str>, answer: ClaimAnswer<Lease>) {
        self.claims_out -= 1;
        let Some(entry) = self.subscriptions.get_mut(name) else { return };
        let has_failed = matches!(answer, ClaimAnswer::Failed(_));
        let (owner, error) = match answer {
            ClaimAnswer::Granted(lease) => (Owner::Here(lease), None),
            // Our own URL is an earlier run of this server, whose lease has yet to lapse.
            ClaimAnswer::Held(url) => (Owner::Elsewhere(url.filter(|url| *url != self.me)), None),
            ClaimAnswer::Failed(error) => (Owner::Elsewhere(None), error),
        };
        let failed_before = self.failed_claims.remove(name).map_or(0, |(count, _)| count);
        self.failed_claims.extend(error.map(|error| (name.clone(), (failed_before.saturating_add(1), error))));
        entry.is_held = !std::mem::take(&mut entry.may_have_come_free) && matches!(owner, Owner::Elsewhere(Some(_)));
        entry.stage = match &owner {
            Owner::Here(lease) => Stage::Owned { lease: lease.clone(), unwanted_since: None },
            Owner::Elsewhere(_) => Stage::Unowned { claim_at: now },
        };
        if entry.is_removed {
            self.remove(name);
        } else {
            let is_named = self.links.role(now, name) == Role::Leads
                && self.successors.as_ref().is_some_and(|successors| !successors.contains_key(&**name));
            let standing = match &owner {
                Owner::Here(_) => Standing::Owned,
                Owner::Elsewhere(_) if has_failed => Standing::Unreachable,
                Owner::Elsewhere(url) if is_named => Standing::Awaited(url.clone()),
                Owner::Elsewhere(url) => Standing::Elsewhere(url.clone()),
            };
            self.links.set_standing(name, Some(standing));
            self.actions.push_back((name.clone(), Action::SetOwner(owner)));
            self.track(name);
        }
    }

    pub fn handle_drained(&mut self, now: Timestamp, name: &Arc<str>, is_idle: bool) {
        let Some(entry) = self.subscriptions.get_mut(name) else { return };
        let Stage::Draining { lease, successor } = &entry.stage else { return };
        let (lease, successor) = (lease.clone(), Some(successor.clone()));
        // One owner is worth a repeated delivery.
        let has_other_owner = matches!(self.links.role(now, name), Role::Yields(_) | Role::StandsIn);
        if is_idle || entry.is_removed || has_other_owner {
            self.links.set_standing(name, Some(Standing::Elsewhere(successor.clone())));
            entry.stage = Stage::Releasing { successor };
            self.actions.push_back((name.clone(), Action::Release(lease)));
        } else {
            // An even spread is not worth a repeated delivery, nor pausing a slow consumer often.
            entry.stage = Stage::Owned { lease, unwanted_since: Some(now + 10 * HAND_OVER_AFTER) };
            self.actions.push_back((name.clone(), Action::Resume));
            self.track(name);
        }
    }

    pub fn handle_released(&mut self, now: Timestamp, name: &Arc<str>) {
        let Some(entry) = self.subscriptions.get_mut(name) else { return };
        let Stage::Releasing { successor } = std::mem::replace(&mut entry.stage, Stage::Unowned { claim_at: now })
        else {
            unreachable!("only a release that was asked for can end");
        };
        if successor.is_some() {
            entry.stage = Stage::Unowned { claim_at: now + HAND_OVER_WAIT };
            self.actions.push_back((name.clone(), Action::Resume));
        }
        if entry.is_removed {
            self.remove(name);
        } else {
            self.actions.push_back((name.clone(), Action::SetOwner(Owner::Elsewhere(successor))));
            self.seek_owner(now, name);
            self.track(name);
        }
    }

    pub fn poll_action(&mut self) -> Option<(Arc<str>, Action<Lease>)> {
        while self.claims_out < self.claims_at_once
            && let Some(name) = self.claim_queue.pop_front()
        {
            if let Some(entry) = self.subscriptions.get_mut(&name).filter(|entry| matches!(entry.stage, Stage::Queued))
            {
                entry.stage = Stage::Claiming;
                self.claims_out += 1;
                self.actions.push_back((name, Action::Claim));
            }
        }
        self.actions.pop_front()
    }

    /// Why claims keep failing at a back end that otherwise answers.
    pub fn claim_problem(&self) -> Option<&str> {
        self.failed_claims.values().find(|(count, _)| *count >= FAILED_CLAIMS_TO_REPORT).map(|(_, error)| &**error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(peers: &[Peer]) -> BTreeMap<&str, &str> {
        spread::spread(peers, |_| false).into_iter().collect()
    }

    #[test]
    fn subscriptions_that_block_publishers_share_a_server() {
        let names = ["a", "b", "c", "d"];
        let peers = [peer("one", &names), peer("two", &names)];
        let owners = BTreeMap::from_iter(spread::spread(&peers, |name| name < "c"));
        assert!(owners["a"] == owners["b"] && owners["c"] != owners["a"] && owners["d"] != owners["a"], "{owners:?}");
    }

    #[test]
    fn an_earlier_run_of_this_server_is_not_taken_for_another() {
        let (mut ownership, at) = (Ownership::<()>::new("me"), Timestamp::from_seconds);
        let peers = [peer("me", &[]), peer("before", &[]), peer("after", &[])];
        assert_eq!(ownership.other_servers(at(0), &peers[..2]), [""; 0]);
        assert_eq!(ownership.other_servers(at(1), &peers), ["after"]);
        assert_eq!(ownership.other_servers(at(11), &peers), ["before", "after"]);
    }

    fn peer(url: &str, subscriptions: &[&str]) -> Peer {
        Peer { url: url.into(), subscriptions: subscriptions.iter().map(|name| (*name).into()).collect() }
    }

    #[test]
    fn the_spread_is_even_and_the_same_whoever_works_it_out() {
        let names = ["a", "b", "c", "d", "e", "f"];
        let peers = [peer("one", &names), peer("two", &names), peer("three", &names)];
        let reversed: Vec<_> = peers.iter().rev().cloned().collect();
        assert_eq!(spread(&peers), spread(&reversed));
        for url in ["one", "two", "three"] {
            assert_eq!(spread(&peers).values().filter(|owner| **owner == url).count(), 2);
        }
    }

    #[test]
    fn a_subscription_goes_only_to_a_server_that_runs_it() {
        let peers = [peer("old", &[]), peer("new", &["a", "b"])];
        assert_eq!(spread(&peers), [("a", "new"), ("b", "new")].into());
    }
}
