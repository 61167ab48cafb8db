//! `max_push_connections`: drives [`ConnectionSharing`], which says who may push, and counts the open connections.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_core::connections::{Action, ConnectionSharing, PermitId, TargetHealth, UserId, connection_limit};
use forebay_core::settings::EngineSettings;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::Origins;
use super::pool::Sockets;

const WARNING_GAP: Duration = Duration::from_secs(60);

/// One for all subscriptions. Cheap to clone.
#[derive(Clone)]
pub struct ConnectionLimit(Arc<Shared>);

struct Shared {
    began: Instant,
    sockets: Arc<Sockets>,
    origins: Origins,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sharing: ConnectionSharing,
    users: HashMap<UserId, User>,
    /// Dropping one ends its push.
    revokers: HashMap<PermitId, oneshot::Sender<()>>,
    next_warning: Duration,
    has_reviewer: bool,
}

#[derive(Default)]
struct User {
    /// Not yet collected.
    granted: Option<(PermitId, oneshot::Receiver<()>)>,
    wake: Option<Arc<Notify>>,
}

impl ConnectionLimit {
    /// `stated` is the setting, if there is one.
    pub fn new(stated: Option<u32>) -> Self {
        let sockets = Arc::<Sockets>::default();
        let origins = Origins::new(sockets.clone());
        let limit = Self(Arc::new(Shared { began: Instant::now(), sockets, origins, state: Mutex::default() }));
        limit.set(stated);
        limit
    }

    pub fn configure(&self, engine: &EngineSettings) {
        self.set(engine.max_push_connections);
        self.0.origins.configure(engine);
    }

    /// Their connections count toward the limit, and each push to one needs a permit of a share.
    pub fn origins(&self) -> &Origins {
        &self.0.origins
    }

    fn set(&self, stated: Option<u32>) {
        let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = connection_limit(stated, open_files);
        if self.0.sockets.set_limit(limit) == limit {
            return;
        }
        if stated.is_some_and(|stated| stated as usize > limit) {
            tracing::warn!(limit, open_files, "max_push_connections is held to half of the limit on open files");
        }
        self.0.update(|state, now| state.sharing.handle_limit(now, limit));
    }

    /// `health` is what the subscription's last share had learnt of its target.
    pub fn share(&self, health: TargetHealth) -> Share {
        let id = self.0.update(|state, _| {
            let id = state.sharing.add_user(health);
            state.users.insert(id, User::default());
            id
        });
        Share { member: Arc::new(Member { shared: self.0.clone(), id }), wake: Arc::default(), is_waiting: false }
    }
}

impl Shared {
    fn update<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.began.elapsed();
        let result = change(&mut state, now);
        state.act();
        result
    }
}

/// Has overdue pushes give way, for as long as any share waits.
async fn review(shared: Weak<Shared>) {
    let step = |shared: Arc<Shared>| {
        shared.update(|state, now| {
            state.sharing.handle_time(now);
            state.has_reviewer = state.sharing.has_requests();
            state.has_reviewer.then(|| shared.began + state.sharing.next_review())
        })
    };
    while let Some(next) = shared.upgrade().and_then(step) {
        tokio::time::sleep_until(next).await;
    }
}

impl State {
    fn act(&mut self) {
        while let Some(action) = self.sharing.poll_action() {
            match action {
                Action::Grant(id, permit) => {
                    let Some(user) = self.users.get_mut(&id) else { continue };
                    let (revoker, revoked) = oneshot::channel();
                    self.revokers.insert(permit, revoker);
                    user.granted = Some((permit, revoked));
                    user.wake.take().inspect(|wake| wake.notify_one());
                }
                Action::Revoke(_, permit) => drop(self.revokers.remove(&permit)),
            }
        }
    }

    fn release(&mut self, now: Duration, id: UserId, permit: PermitId, was_answered: Option<bool>) {
        self.revokers.remove(&permit);
        self.sharing.handle_release(now, id, permit, was_answered);
    }

    fn collect(&mut self, id: UserId) -> Option<(PermitId, oneshot::Receiver<()>)> {
        self.users.get_mut(&id)?.granted.take()
    }
}

/// Lasts while its share or any of its permits does.
struct Member {
    shared: Arc<Shared>,
    id: UserId,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.update(|state, now| {
            state.users.remove(&self.id);
            state.sharing.handle_removal(now, self.id);
        });
    }
}

/// One subscription's way to permits.
pub struct Share {
    member: Arc<Member>,
    wake: Arc<Notify>,
    is_waiting: bool,
}

impl Share {
    /// If there is none now, the share keeps its place in the queue until this gives one or [`Self::withdraw`].
    pub fn try_permit(&mut self) -> Option<Permit> {
        let id = self.member.id;
        let granted = self.member.shared.update(|state, now| {
            let granted = state.collect(id).or_else(|| {
                state.sharing.handle_request(now, id);
                state.act();
                state.collect(id)
            });
            if granted.is_none() {
                state.users.entry(id).or_default().wake = Some(self.wake.clone());
                if !state.has_reviewer
                    && let Ok(runtime) = tokio::runtime::Handle::try_current()
                {
                    state.has_reviewer = true;
                    runtime.spawn(review(Arc::downgrade(&self.member.shared)));
                }
                if now >= state.next_warning {
                    state.next_warning = now + WARNING_GAP;
                    tracing::warn!(
                        "pushes wait for connections; raise max_push_connections or the limit on open files"
                    );
                }
            }
            granted
        });
        self.is_waiting = granted.is_none();
        granted.map(|(id, revoked)| Permit { member: self.member.clone(), id, revoked, was_answered: None })
    }

    pub fn health(&self) -> TargetHealth {
        self.member.shared.state.lock().sharing.health(self.member.id)
    }

    /// For when there is no longer anything to push.
    pub fn withdraw(&mut self) {
        let id = self.member.id;
        if std::mem::take(&mut self.is_waiting) {
            self.member.shared.update(|state, now| {
                state.sharing.handle_withdrawal(id);
                if let Some((permit, _)) = state.collect(id) {
                    state.release(now, id, permit, None);
                }
            });
        }
    }

    /// Ends when [`Self::try_permit`] is worth calling again; never, unless that has just given nothing.
    pub async fn granted(&self) {
        if !self.is_waiting {
            return std::future::pending().await;
        }
        self.wake.notified().await;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// The right to one connection at a time.
pub struct Permit {
    member: Arc<Member>,
    id: PermitId,
    revoked: oneshot::Receiver<()>,
    was_answered: Option<bool>,
}

impl Permit {
    /// Runs a push; `None` if it hung and had to give way to another subscription's.
    pub async fn run<T>(mut self, push: impl Future<Output = T>, was_answered: fn(&T) -> bool) -> Option<T> {
        let result = tokio::select! {
            biased;
            result = push => Some(result),
            _ = &mut self.revoked => None,
        };
        self.was_answered = Some(result.as_ref().is_some_and(was_answered));
        result
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.member.shared.update(|state, now| state.release(now, self.member.id, self.id, self.was_answered));
    }
}
