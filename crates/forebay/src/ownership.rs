//! Several servers on one broker: which of them runs each subscription.
//!
//! The broker's lease is what makes an owner. Every server also works out the same even spread from who has announced
//! which subscriptions, and an owner that the spread does not name hands over in good order.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use forebay_backend::{self as backend, Backend, Claim, Coordinator, Lease, Peer};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::xxh3_64;

use crate::definition::Source;
use crate::engine::Engine;
use crate::subscription::Subscription;
use crate::worker::Message;

const ROUND_GAP: Duration = Duration::from_secs(1);
/// Longer than a dead server stays among the peers, so that nothing is handed to one.
const HAND_OVER_AFTER: Duration = Duration::from_secs(12);
/// How long deliveries in flight may delay a hand-over, and how long the heir then has to claim.
const HAND_OVER_WAIT: Duration = Duration::from_secs(5);
const CLAIMS_AT_ONCE: usize = 16;
/// Fewer failed rounds in a row than this may be a broker that is coming or going.
const FAILED_ROUNDS_TO_REPORT: u32 = 5;

/// A subscription's standing at each of its back ends.
#[derive(Default)]
pub(crate) struct Holds(BTreeMap<String, Hold>);

#[derive(Clone)]
enum Hold {
    Ours { lease: Arc<dyn Lease>, unwanted_since: Option<Instant> },
    Leaving,
    Theirs { url: Option<String>, claim_at: Instant },
}

impl Holds {
    /// The owner's URL, if this server holds none of it and knows who does.
    pub fn elsewhere(&self) -> Option<&str> {
        let urls = self.0.values().map(|hold| match hold {
            Hold::Theirs { url, .. } => Some(url.as_deref()),
            Hold::Ours { .. } | Hold::Leaving => None,
        });
        urls.collect::<Option<Vec<_>>>()?.into_iter().flatten().next()
    }

    pub fn lease(&self, backend: &str) -> Option<Arc<dyn Lease>> {
        match self.0.get(backend)? {
            Hold::Ours { lease, .. } => Some(lease.clone()),
            Hold::Leaving | Hold::Theirs { .. } => None,
        }
    }

    /// Whether every one of these back ends has answered a claim.
    pub fn are_known(&self, mut backends: impl Iterator<Item = String>) -> bool {
        backends.all(|backend| self.0.contains_key(&backend))
    }
}

/// Lets go of a subscription whose feeds are closed.
pub(crate) async fn release_all(subscription: &Subscription) {
    let holds = std::mem::take(&mut subscription.holds.lock().0);
    for hold in holds.into_values() {
        if let Hold::Ours { lease, .. } = hold {
            lease.release().await;
        }
    }
}

/// Claims, keeps and hands over the subscriptions of one back end.
pub(crate) async fn run(engine: Weak<Engine>, name: String, backend: Arc<dyn Backend>) {
    let Some(coordinator) = backend.coordinator() else { return };
    let Some(claims_due) = engine.upgrade().map(|engine| engine.claims_due.clone()) else { return };
    let mut failed_rounds = 0;
    loop {
        let due = claims_due.notified();
        let Some((me, subscriptions)) =
            engine.upgrade().map(|engine| (engine.advertise.clone(), engine.all_subscriptions()))
        else {
            return;
        };
        let round = Round { engine: &engine, backend: &name, coordinator, me: &me, failure: OnceLock::new() };
        round.run(subscriptions).await;
        let failure = round.failure.into_inner().filter(|_| backend.problem().is_none());
        failed_rounds = if failure.is_some() { failed_rounds + 1 } else { 0 };
        if let Some(engine) = engine.upgrade() {
            let mut problems = engine.claim_problems.lock();
            match failure.filter(|_| failed_rounds >= FAILED_ROUNDS_TO_REPORT) {
                Some(error) => problems.insert(name.clone(), format!("cannot claim subscriptions: {error}")),
                None => problems.remove(&name),
            };
        }
        let _ = timeout(ROUND_GAP, due).await;
    }
}

struct Round<'a> {
    engine: &'a Weak<Engine>,
    backend: &'a str,
    coordinator: &'a dyn Coordinator,
    me: &'a str,
    /// The first claim that got no answer.
    failure: OnceLock<backend::Error>,
}

impl Round<'_> {
    async fn run(&self, subscriptions: Vec<Arc<Subscription>>) {
        let (ours, others): (Vec<_>, Vec<_>) =
            subscriptions.into_iter().partition(|each| each.plan().brokers().any(|backend| backend == self.backend));
        for subscription in others {
            let hold = subscription.holds.lock().0.remove(self.backend);
            if let Some(Hold::Ours { lease, .. }) = hold {
                subscription.steady(true).await;
                self.give(&subscription, None);
                lease.release().await;
            }
        }
        let is_draining = self.engine.upgrade().is_none_or(|engine| engine.draining_since.get().is_some());
        let offered = ours.iter().filter(|each| !is_draining && each.plan().definition.source != Source::Orphan);
        let offered: Vec<String> = offered.map(|each| each.name().into()).collect();
        // With no answer there is no spread, and each owner keeps what it has.
        let peers = if ours.is_empty() { Ok(Vec::new()) } else { self.coordinator.announce(self.me, &offered).await };
        let peers = peers.unwrap_or_default();
        let heirs = spread(&peers);
        let tending = ours.iter().map(|each| self.tend(each, heirs.get(each.name()).copied(), is_draining));
        stream::iter(tending.collect::<Vec<_>>()).for_each_concurrent(CLAIMS_AT_ONCE, |tending| tending).await;
    }

    async fn tend(&self, subscription: &Arc<Subscription>, heir: Option<&str>, is_draining: bool) {
        let now = Instant::now();
        let heir = heir.filter(|heir| *heir != self.me);
        let hold = subscription.holds.lock().0.get(self.backend).cloned();
        let hold = match (hold, heir) {
            (Some(Hold::Leaving), _) => return,
            (Some(Hold::Ours { lease, unwanted_since }), _) if lease.is_valid() => {
                let unwanted_since = heir.and(unwanted_since.or(Some(now)));
                if let Some(heir) = heir.filter(|_| unwanted_since.is_some_and(|since| now >= since + HAND_OVER_AFTER))
                {
                    return self.hand_over(subscription, lease, heir);
                }
                Hold::Ours { lease, unwanted_since }
            }
            (Some(Hold::Theirs { claim_at, .. }), _) if now < claim_at => return,
            // What this server cannot deliver, it leaves to one that can.
            (_, Some(heir)) if is_draining || subscription.plan().definition.source == Source::Orphan => {
                Hold::Theirs { url: Some(heir.into()), claim_at: now }
            }
            _ => self.claim(subscription, now).await,
        };
        subscription.holds.lock().0.insert(self.backend.into(), hold);
    }

    async fn claim(&self, subscription: &Subscription, now: Instant) -> Hold {
        match self.coordinator.claim(subscription.name(), self.me).await {
            Ok(Claim::Owned(lease)) => {
                tracing::info!(
                    subscription = subscription.name(),
                    backend = self.backend,
                    "this server owns the subscription"
                );
                self.give(subscription, Some(lease.clone()));
                Hold::Ours { lease, unwanted_since: None }
            }
            // Our own URL is an earlier run of this server, whose lease has yet to lapse.
            Ok(Claim::Held(url)) => Hold::Theirs { url: url.filter(|url| url != self.me), claim_at: now },
            Err(error) => {
                self.failure.get_or_init(|| error);
                Hold::Theirs { url: None, claim_at: now }
            }
        }
    }

    fn give(&self, subscription: &Subscription, lease: Option<Arc<dyn Lease>>) {
        subscription.tell(Message::Lease { backend: self.backend.into(), lease });
    }

    fn hand_over(&self, subscription: &Arc<Subscription>, lease: Arc<dyn Lease>, heir: &str) {
        let Some(engine) = self.engine.upgrade() else { return };
        tracing::info!(subscription = subscription.name(), to = heir, "handing the subscription over");
        subscription.holds.lock().0.insert(self.backend.into(), Hold::Leaving);
        let (weak, subscription, backend, heir) =
            (self.engine.clone(), subscription.clone(), self.backend.to_owned(), heir.to_owned());
        engine.spawn(async move {
            subscription.tell(Message::Drain(true));
            let is_idle = timeout(HAND_OVER_WAIT, subscription.ask(Message::AwaitIdle)).await.is_ok();
            let hold = if is_idle {
                let _ = subscription.ask(Message::SaveControl).await;
                subscription.suspend(None).await;
                subscription.tell(Message::Lease { backend: backend.clone(), lease: None });
                lease.release().await;
                subscription.unsuspend(None);
                Hold::Theirs { url: Some(heir), claim_at: Instant::now() + HAND_OVER_WAIT }
            } else {
                // An even spread is not worth a repeated delivery, nor pausing a slow consumer often.
                Hold::Ours { lease, unwanted_since: Some(Instant::now() + 10 * HAND_OVER_AFTER) }
            };
            subscription.holds.lock().0.insert(backend, hold);
            subscription
                .tell(Message::Drain(weak.upgrade().is_none_or(|engine| engine.draining_since.get().is_some())));
        });
    }
}

/// Gives each subscription to the least loaded server that runs it. Ties go by a hash of both names, so every server
/// finds the same answer, and a server that comes or goes moves few others.
fn spread(peers: &[Peer]) -> BTreeMap<&str, &str> {
    let mut candidates: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for peer in peers {
        peer.subscriptions.iter().for_each(|name| candidates.entry(name).or_default().push(&peer.url));
    }
    let mut load: HashMap<&str, usize> = HashMap::new();
    let choose = |(name, urls): (_, Vec<_>)| {
        let rank = |url: &&str| (load.get(url).copied(), xxh3_64(format!("{name} {url}").as_bytes()));
        let url = urls.into_iter().min_by_key(rank)?;
        *load.entry(url).or_default() += 1;
        Some((name, url))
    };
    candidates.into_iter().filter_map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
