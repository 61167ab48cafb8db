//! The connections to one origin that wait for their next request, and the count of those open to all origins.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;

/// Middleboxes forget quiet connections without telling either end.
const IDLE_MAX: Duration = Duration::from_secs(20);
/// The origins that may have idle connections at once. Each takes buffers, which no subscription's allowance covers.
const IDLE_ORIGINS_MAX: usize = 1024;

pub(super) struct Pool {
    life: Duration,
    sockets: Option<Arc<Sockets>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the time at which it expires; the most recently used last.
    idle: VecDeque<(Connection, Instant)>,
    has_reaper: bool,
    /// It is among the pools of its [`Sockets`].
    is_listed: bool,
    /// A connection was kept again since it joined the end of that list.
    is_busy: bool,
}

impl Pool {
    pub fn new(life: Duration, sockets: Option<Arc<Sockets>>) -> Arc<Self> {
        Arc::new(Self { life, sockets, state: Mutex::default() })
    }

    pub fn has_idle(&self) -> bool {
        !self.state.lock().idle.is_empty()
    }

    /// Call it before opening a connection.
    pub fn make_room(&self) -> Option<CountedSocket> {
        let sockets = self.sockets.as_ref()?;
        sockets.open.fetch_add(1, Ordering::Relaxed);
        sockets.close_excess();
        Some(CountedSocket(sockets.clone()))
    }

    pub fn take(&self) -> Option<Connection> {
        loop {
            let (mut connection, expires_at) = self.state.lock().idle.pop_back()?;
            if Instant::now() < expires_at && connection.is_usable() {
                return Some(connection);
            }
        }
    }

    pub fn keep(self: &Arc<Self>, connection: Connection) {
        let now = Instant::now();
        let life_left = self.life.saturating_sub(now.duration_since(connection.opened_at));
        if life_left.is_zero() {
            return;
        }
        let mut state = self.state.lock();
        state.idle.push_back((connection, now + life_left.min(IDLE_MAX)));
        if !state.has_reaper
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            state.has_reaper = true;
            runtime.spawn(reap(Arc::downgrade(self)));
        }
        state.is_busy = state.is_listed;
        if let Some(sockets) = &self.sockets
            && !std::mem::replace(&mut state.is_listed, true)
        {
            drop(state);
            sockets.list(self);
        }
    }
}

/// Closes connections that have expired, until there are none.
async fn reap(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_MAX / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        let (mut state, now) = (pool.state.lock(), Instant::now());
        state.idle.retain(|(_, expires_at)| now < *expires_at);
        state.has_reaper = !state.idle.is_empty();
        if !state.has_reaper {
            return;
        }
    }
}

/// Permits keep the connections in use within the limit. This keeps the idle ones within what is left.
#[derive(Default)]
pub(super) struct Sockets {
    limit: AtomicUsize,
    open: AtomicUsize,
    /// Those that may have idle connections. They give one up in turn.
    pools: Mutex<VecDeque<Weak<Pool>>>,
}

impl Sockets {
    /// Returns the old one.
    pub fn set_limit(&self, limit: usize) -> usize {
        let old = self.limit.swap(limit, Ordering::Relaxed);
        self.close_excess();
        old
    }

    fn list(&self, pool: &Arc<Pool>) {
        let mut pools = self.pools.lock();
        pools.push_back(Arc::downgrade(pool));
        while pools.len() > IDLE_ORIGINS_MAX
            && let Some(listed) = pools.pop_front()
        {
            let Some(oldest) = listed.upgrade() else { continue };
            let mut state = oldest.state.lock();
            if std::mem::take(&mut state.is_busy) {
                pools.push_back(listed);
            } else {
                state.idle.clear();
                state.is_listed = false;
            }
        }
    }

    fn close_excess(&self) {
        let mut pools = self.pools.lock();
        while self.open.load(Ordering::Relaxed) > self.limit.load(Ordering::Relaxed)
            && let Some(listed) = pools.pop_front()
        {
            let Some(pool) = listed.upgrade() else { continue };
            let mut state = pool.state.lock();
            state.idle.pop_front();
            state.is_listed = !state.idle.is_empty();
            pools.extend(state.is_listed.then_some(listed));
        }
    }
}

pub(super) struct CountedSocket(Arc<Sockets>);

impl Drop for CountedSocket {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}
