//! The small account that a subscription with a blocking bound shares with its topics' publishers.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{self as backend, Backend};
use forebay_core::dispatcher::{Admission, BoundUsage, FeedId, Size, admission};
use forebay_core::feed::Extent;
use forebay_core::settings::{Resolved, SubscriptionSettings};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

/// How often a publisher that waits looks at what other servers have done.
const STORED_GAP: Duration = Duration::from_millis(100);

/// How far each of a subscription's logs reaches, by feed. The back ends keep these up to date.
#[derive(Clone, Default)]
pub(crate) struct Extents(pub Arc<Vec<Option<watch::Receiver<Extent>>>>);

impl Extents {
    pub fn get(&self, id: FeedId) -> Option<Extent> {
        self.0.get(id)?.as_ref().map(|extent| *extent.borrow())
    }
}

/// What the subscription's worker says of its backlog after each turn.
pub(crate) struct BacklogReport {
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
    pub usage: BoundUsage,
    pub extents: Extents,
    /// Set while the subscription is not attached here, so that only this back end knows its backlog.
    pub elsewhere: Option<Arc<dyn Backend>>,
}

pub(crate) struct BlockingBound {
    pub subscription: Arc<str>,
    account: Mutex<Account>,
    /// Told whenever there may be more room.
    changed: Notify,
}

#[derive(Default)]
struct Account {
    /// `None` while the subscription holds up no publisher.
    report: Option<BacklogReport>,
    /// Publishes that were let through, and are not stored yet.
    reserved: Size,
    /// All the reservations that have ended.
    passed: Size,
    /// The backlog at the shared back end, and `passed` when that was asked for.
    stored: (Size, Size),
    asked_at: Option<Instant>,
}

impl Account {
    fn admission(&self, batch: Size) -> Admission {
        let Some(BacklogReport { resolved, usage, extents, elsewhere }) = &self.report else {
            return Admission::Admit;
        };
        if elsewhere.is_none() {
            return usage.admission(&resolved.settings, |id| extents.get(id), self.reserved, batch);
        }
        let (stored, then) = self.stored;
        let since = Size { events: self.passed.events - then.events, bytes: self.passed.bytes - then.bytes };
        admission(&resolved.settings, stored + since + self.reserved, batch)
    }
}

impl BlockingBound {
    pub fn new(subscription: Arc<str>) -> Self {
        Self { subscription, account: Mutex::default(), changed: Notify::new() }
    }

    pub fn report(&self, report: Option<BacklogReport>) {
        let mut account = self.account.lock();
        if std::mem::replace(&mut account.report, report).is_some() {
            drop(account);
            self.changed.notify_waiters();
        }
    }

    /// Ends when there may be more room than there was at the call.
    pub fn changed(&self) -> impl Future<Output = ()> {
        let changed = self.changed.notified();
        let is_elsewhere = self.account.lock().report.as_ref().is_some_and(|report| report.elsewhere.is_some());
        async move { if is_elsewhere { drop(timeout(STORED_GAP, changed).await) } else { changed.await } }
    }

    /// Reads the backlogs of those that are not attached here, with one call to each back end. Publishers
    /// that have waited share one another's answers.
    pub async fn read_backlogs(bounds: &[Arc<Self>], has_waited: bool) -> backend::Result<()> {
        let due = bounds.iter().filter_map(|bound| {
            let mut account = bound.account.lock();
            let is_recent = has_waited && account.asked_at.is_some_and(|at| at.elapsed() < STORED_GAP);
            let backend = account.report.as_ref()?.elsewhere.clone().filter(|_| !is_recent)?;
            account.asked_at = Some(Instant::now());
            Some((backend, bound, account.passed))
        });
        let mut due = Vec::from_iter(due);
        while let Some(backend) = due.first().map(|(backend, ..)| backend.clone()) {
            let asked = Vec::from_iter(due.extract_if(.., |(other, ..)| Arc::ptr_eq(other, &backend)));
            let names = Vec::from_iter(asked.iter().map(|(_, bound, _)| &*bound.subscription));
            for (stored, (_, bound, passed)) in backend.backlogs(&names).await?.into_iter().zip(&asked) {
                bound.account.lock().stored = (stored, *passed);
            }
        }
        Ok(())
    }

    pub fn admission(&self, batch: Size) -> Admission {
        self.account.lock().admission(batch)
    }

    /// Takes room for a publish, until the reservation is dropped.
    pub fn reserve(self: &Arc<Self>, batch: Size) -> Option<Reservation> {
        let mut account = self.account.lock();
        (account.admission(batch) == Admission::Admit).then(|| {
            account.reserved = account.reserved + batch;
            Reservation { bound: self.clone(), batch }
        })
    }
}

pub(crate) struct Reservation {
    bound: Arc<BlockingBound>,
    batch: Size,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut account = self.bound.account.lock();
        account.reserved.events -= self.batch.events;
        account.reserved.bytes -= self.batch.bytes;
        account.passed = account.passed + self.batch;
        drop(account);
        self.bound.changed.notify_waiters();
    }
}
