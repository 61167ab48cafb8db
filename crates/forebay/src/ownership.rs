//! Drives core's [`Ownership`] for one shared back end: it announces this server, and claims and releases leases.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{self as backend, Backend, Claim, Coordinator, Lease};
use forebay_core::attachment::Hold;
use forebay_core::ownership::{
    ANNOUNCE_GAP, Action, ClaimAnswer, HAND_OVER_WAIT, Ownership, Peer, StandingChange, Unchanged,
};
use forebay_core::time::Timestamp;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::backends::Backends;
use crate::catch_up::CatchUp;
use crate::subscription::{Message, Reply, Subscription, Subscriptions};

/// How long a stopping server tries to tell the others that it has left.
const LAST_ANNOUNCEMENT_WAIT: Duration = Duration::from_secs(1);

/// A server that only publishes may not be allowed to announce itself, and should not fill its broker's log by trying.
const REFUSED_GAP: Duration = Duration::from_secs(30);

/// With more subscriptions than this, the log counts those that come and go, and does not name them.
const NAMED_IN_LOG_MAX: usize = 1000;

/// The task that owns subscriptions at one back end. Dropping it lets their leases lapse.
pub(crate) struct OwnershipHandle {
    backend: Arc<dyn Backend>,
    me: Arc<str>,
    commands: mpsc::UnboundedSender<Command>,
    task: AbortOnDropHandle<()>,
}

/// How one server's tasks reach each other, by back end. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct OwnershipTasks(Arc<Mutex<BTreeMap<Arc<str>, mpsc::WeakUnboundedSender<Command>>>>);

impl OwnershipTasks {
    fn tell_others(&self, backend: &str, change: &StandingChange) {
        let tasks = self.0.lock();
        let others = tasks.iter().filter(|(name, _)| &***name != backend).filter_map(|(_, task)| task.upgrade());
        others.for_each(|task| drop(task.send(Command::Standing(change.clone()))));
    }
}

enum Command {
    Standing(StandingChange),
    Add(Arc<Subscription>),
    Remove(Arc<str>, Reply<()>),
}

impl OwnershipHandle {
    /// For the server at the URL `me`. `None` if servers cannot share the back end.
    pub fn start(
        name: &str,
        me: &Arc<str>,
        backends: &Backends,
        subscriptions: &Subscriptions,
        catch_up: &CatchUp,
        tasks: &OwnershipTasks,
    ) -> Option<Self> {
        let backend = backends.get(name).filter(|backend| backend.coordinator().is_some())?;
        let (commands, inbox) = mpsc::unbounded_channel();
        tasks.0.lock().insert(name.into(), commands.downgrade());
        let task = Task {
            name: name.into(),
            backend: backend.clone(),
            me: me.clone(),
            backends: backends.clone(),
            all_subscriptions: subscriptions.clone(),
            catch_up: catch_up.clone(),
            tasks: tasks.clone(),
        };
        let task = AbortOnDropHandle::new(tokio::spawn(task.run(inbox)));
        Some(Self { backend, me: me.clone(), commands, task })
    }

    /// Finds an owner for a subscription that reads from this back end, or takes in its new config.
    pub fn add(&self, subscription: Arc<Subscription>) {
        let _ = self.commands.send(Command::Add(subscription));
    }

    /// Lets go of a subscription. The future, which need not be awaited, ends once its lease is released.
    pub fn remove(&self, name: &Arc<str>) -> oneshot::Receiver<()> {
        let (reply, released) = oneshot::channel();
        let _ = self.commands.send(Command::Remove(name.clone(), reply));
        released
    }

    /// Tells the other servers that this one offers nothing any more.
    pub async fn leave(self) {
        self.task.abort();
        if let Some(coordinator) = self.backend.coordinator() {
            let _ = timeout(LAST_ANNOUNCEMENT_WAIT, coordinator.announce(&self.me, &[])).await;
        }
    }
}

struct Task {
    name: Arc<str>,
    backend: Arc<dyn Backend>,
    me: Arc<str>,
    backends: Backends,
    all_subscriptions: Subscriptions,
    catch_up: CatchUp,
    tasks: OwnershipTasks,
}

enum JobResult {
    Asked(Unchanged),
    /// With the peers, if the round needed an announcement.
    Announced(Unchanged, Option<Vec<Peer>>),
    Claimed(Arc<str>, ClaimAnswer<Arc<dyn Lease>>),
    Drained(Arc<str>, bool),
    Released(Arc<str>),
}

/// What has happened since the last round, and has not been logged by name.
#[derive(Default, PartialEq)]
struct Unlogged {
    owned: u64,
    handed_over: u64,
}

impl Task {
    async fn run(self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        let Some(coordinator) = self.backend.coordinator() else { return };
        let (started, mut ownership) = (Instant::now(), Ownership::new(&self.me));
        ownership.set_claims_at_once(coordinator.claims_at_once());
        let mut unlogged = Unlogged::default();
        let mut subscriptions = BTreeMap::<Arc<str>, Arc<Subscription>>::new();
        let mut removals = BTreeMap::<Arc<str>, Vec<Reply<()>>>::new();
        let mut jobs = FuturesUnordered::<BoxFuture<'_, JobResult>>::new();
        // `None` while an announcement is under way.
        let mut announce_at = Some(started);
        loop {
            let now = || Timestamp::MIN + started.elapsed();
            let mut touched = None;
            tokio::select! {
                // A removal is taken before the claim that waited for it.
                biased;
                command = inbox.recv() => match command {
                    Some(Command::Standing(change)) => ownership.handle_standing(now(), change),
                    Some(Command::Add(subscription)) => {
                        // The others learn at once that this server has something to offer.
                        announce_at = announce_at.map(|at| if subscriptions.is_empty() { started } else { at });
                        ownership.link(&subscription.name, &self.name, &subscription.shared_backends());
                        ownership.add(now(), &subscription.name, !subscription.entry().definition.is_orphan());
                        ownership.set_blocks_publishers(&subscription.name, subscription.blocking_bound().is_some());
                        removals.remove(&subscription.name);
                        subscriptions.insert(subscription.name.clone(), subscription);
                    }
                    Some(Command::Remove(name, reply)) => {
                        ownership.remove(&name);
                        removals.entry(name.clone()).or_default().push(reply);
                        touched = Some(name);
                    }
                    None => return,
                },
                Some(result) = jobs.next() => match result {
                    JobResult::Asked(unchanged) => {
                        ownership.set_draining(self.all_subscriptions.is_draining());
                        jobs.push(Box::pin(self.announce(coordinator, unchanged, ownership.take_offer(unchanged))));
                    }
                    JobResult::Announced(unchanged, peers) => {
                        ownership.handle_round(now(), peers.as_deref(), unchanged, |lease: &Arc<dyn Lease>| lease.is_valid());
                        let peers = ownership.peers().to_vec();
                        self.log_counts(std::mem::take(&mut unlogged));
                        let is_in_vain = peers.is_empty() && subscriptions.is_empty() && self.backend.problem().is_none();
                        announce_at = Some(Instant::now() + if is_in_vain { REFUSED_GAP } else { ANNOUNCE_GAP });
                        self.backends.set_other_servers(&self.name, ownership.other_servers(now(), &peers));
                        let problem = ownership.claim_problem().map(|why| format!("cannot claim subscriptions: {why}"));
                        self.backends.set_claim_problem(&self.name, problem);
                    }
                    JobResult::Claimed(name, answer) => {
                        if matches!(answer, ClaimAnswer::Granted(_)) {
                            self.log(&name, subscriptions.len(), &mut unlogged.owned, "this server owns the subscription");
                        }
                        ownership.handle_claim(now(), touched.insert(name), answer);
                    }
                    JobResult::Drained(name, is_idle) => ownership.handle_drained(now(), &name, is_idle),
                    JobResult::Released(name) => ownership.handle_released(now(), touched.insert(name)),
                },
                () = sleep_until(announce_at.unwrap_or(started)), if announce_at.is_some() => {
                    announce_at = None;
                    jobs.push(Box::pin(coordinator.unchanged(&self.me).map(|unchanged| match unchanged {
                        Ok(unchanged) => JobResult::Asked(unchanged),
                        Err(_) => JobResult::Announced(Unchanged::default(), Some(Vec::new())),
                    })));
                }
            }
            while let Some(change) = ownership.poll_standing() {
                self.tasks.tell_others(&self.name, &change);
            }
            while let Some((name, action)) = ownership.poll_action() {
                if matches!(action, Action::Drain) {
                    self.log(&name, subscriptions.len(), &mut unlogged.handed_over, "handing the subscription over");
                }
                jobs.extend(self.start(coordinator, subscriptions[&name].clone(), action));
            }
            // No one waits for a claim that is under way. If it is granted, the lease is released at once.
            if let Some(name) = touched.as_ref().filter(|name| !ownership.has_lease(name)) {
                removals.remove(name).into_iter().flatten().for_each(|reply| _ = reply.send(()));
            }
            if let Some(name) = touched.filter(|name| !ownership.contains(name)) {
                subscriptions.remove(&name).inspect(|subscription| subscription.set_owner(&self.name, None));
                if subscriptions.is_empty() {
                    self.backends.set_claim_problem(&self.name, None);
                }
            }
        }
    }

    /// Carries out an action, or gives the job that will.
    fn start<'a>(
        &'a self,
        coordinator: &'a dyn Coordinator,
        subscription: Arc<Subscription>,
        action: Action<Arc<dyn Lease>>,
    ) -> Option<BoxFuture<'a, JobResult>> {
        let (name, backend) = (subscription.name.clone(), &self.name);
        match action {
            Action::SetOwner(owner) => subscription.set_owner(backend, Some(owner)),
            Action::Resume => subscription.tell(Message::Lift(Hold::HandingOver(backend.clone()))),
            Action::Claim => {
                return Some(Box::pin(async move {
                    let claim = coordinator.claim(&name, &self.me).await;
                    // The last owner may have let go because it deleted the subscription, and attaching would make it
                    // again. While the store is down nothing is deleted, and other back ends' deliveries must go on.
                    if matches!(claim, Ok(Claim::Owned(_))) {
                        let _ = self.catch_up.now().await;
                    }
                    JobResult::Claimed(name, self.claim_answer(claim))
                }));
            }
            Action::Drain => {
                subscription.tell(Message::Hold(Hold::HandingOver(backend.clone())));
                return Some(Box::pin(async move {
                    JobResult::Drained(
                        name,
                        timeout(HAND_OVER_WAIT, subscription.ask(Message::AwaitIdle)).await.is_ok(),
                    )
                }));
            }
            Action::Release(lease) => {
                return Some(Box::pin(async move {
                    let _ = subscription.ask(Message::SaveControl).await;
                    subscription.detach(Hold::Releasing(backend.clone())).await;
                    subscription.tell(Message::Lease { backend: backend.clone(), lease: None });
                    lease.release().await;
                    subscription.tell(Message::Lift(Hold::Releasing(backend.clone())));
                    JobResult::Released(name)
                }));
            }
        }
        None
    }

    async fn announce(
        &self,
        coordinator: &dyn Coordinator,
        unchanged: Unchanged,
        offer: Option<Vec<String>>,
    ) -> JobResult {
        let Some(offer) = offer else { return JobResult::Announced(unchanged, None) };
        JobResult::Announced(unchanged, Some(coordinator.announce(&self.me, &offer).await.unwrap_or_default()))
    }

    fn log(&self, subscription: &str, subscriptions: usize, unlogged: &mut u64, what: &str) {
        if subscriptions > NAMED_IN_LOG_MAX {
            *unlogged += 1;
        } else {
            tracing::info!(subscription, backend = &*self.name, "{what}");
        }
    }

    fn log_counts(&self, unlogged: Unlogged) {
        if unlogged != Unlogged::default() {
            let Unlogged { owned, handed_over } = unlogged;
            tracing::info!(backend = &*self.name, owned, handed_over, "subscriptions have changed their owner");
        }
    }

    fn claim_answer(&self, claim: backend::Result<Claim>) -> ClaimAnswer<Arc<dyn Lease>> {
        match claim {
            Ok(Claim::Owned(lease)) => ClaimAnswer::Granted(lease),
            Ok(Claim::Held(url)) => ClaimAnswer::Held(url),
            Err(error) => ClaimAnswer::Failed(self.backend.problem().is_none().then(|| error.to_string())),
        }
    }
}
