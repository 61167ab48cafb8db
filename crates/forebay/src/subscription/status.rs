//! What a worker publishes about itself. Reading it never waits for the worker's turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use forebay_backend::clock;
use forebay_core::diagnosis::{AttachFailure, Restart};
use forebay_core::dispatcher::StatsSnapshot;
use forebay_core::feed::LogPosition;
use forebay_core::routing::Unread;
use forebay_core::stats::Stats;
use forebay_core::time::Timestamp;
use parking_lot::Mutex;

use super::repairs::RepairList;
use crate::topic::Extents;

/// A worker that is this late for its next turn has stopped looping.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// How things stood at the end of the worker's last turn.
#[derive(Clone)]
pub(super) struct WorkerStatus {
    pub snapshot: StatsSnapshot,
    pub extents: Extents,
    pub last_restart: Option<Restart>,
    pub attach_failure: Option<AttachFailure>,
}

pub(super) struct Status {
    /// Locked only to copy or swap the pointer.
    published: Mutex<Arc<WorkerStatus>>,
    /// When the worker should next have had a turn, in microseconds.
    turn_due_at: AtomicI64,
    pub repairs: RepairList,
}

impl Status {
    pub fn new(now: Timestamp, published: WorkerStatus, repairs: RepairList) -> Self {
        Self { published: Mutex::new(Arc::new(published)), turn_due_at: AtomicI64::new(now.as_micros()), repairs }
    }

    pub fn publish(&self, published: WorkerStatus) {
        let _old = std::mem::replace(&mut *self.published.lock(), Arc::new(published));
    }

    pub fn published(&self) -> Arc<WorkerStatus> {
        self.published.lock().clone()
    }

    /// `unread_of` is given for a routed subscription.
    pub fn stats(
        &self,
        now: Timestamp,
        unread_of: Option<&impl Fn(&str, LogPosition) -> Option<Unread>>,
    ) -> Arc<Stats> {
        let mut published = self.published();
        let Some(unread_of) = unread_of else { return published.snapshot.stats(now, |id| published.extents.get(id)) };
        // A router forgets the matches that the latest snapshot has read, and an older one would take them for filtered.
        loop {
            let (stats, latest) = (published.snapshot.routed_stats(now, unread_of), self.published());
            if latest.snapshot.has_cursors_of(&published.snapshot) {
                return stats;
            }
            published = latest;
        }
    }

    pub fn stuck_for(&self, now: Timestamp) -> Option<Duration> {
        let late = now.since(Timestamp::from_micros(self.turn_due_at.load(Ordering::Relaxed)));
        (late >= STUCK_AFTER).then_some(late)
    }

    /// Awaits what wakes the worker, which is late from `due` on. Polling runs handlers and pushes, so from the start of
    /// a poll the worker is late until it next waits.
    pub async fn watched<T>(&self, due: Timestamp, waking: impl Future<Output = T>) -> T {
        let mut waking = std::pin::pin!(waking);
        std::future::poll_fn(|context| {
            self.expect_turn_by(clock::steady());
            let polled = waking.as_mut().poll(context);
            if polled.is_pending() {
                self.expect_turn_by(due);
            }
            polled
        })
        .await
    }

    fn expect_turn_by(&self, time: Timestamp) {
        self.turn_due_at.store(time.as_micros(), Ordering::Relaxed);
    }
}
