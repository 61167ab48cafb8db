//! When a routed subscription's worker ends.

use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_backend::Lease;
use forebay_core::attachment::Hold;
use forebay_core::time::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Worker;
use crate::subscription::repairs::RepairList;
use crate::subscription::{Message, Subscription};

/// One that is still awake after this long waits for its consumer, and lets another wake in its place.
const TURN_MAX: Duration = Duration::from_millis(250);
/// If it waits for the store instead, so would the next.
const TURN_MAX_AT_STORE: Duration = Duration::from_secs(1);
/// A caller often has a next request.
const AWAKE_AFTER_MESSAGE: Duration = Duration::from_millis(250);
/// Time alone can let it sleep, as when a consumer has stopped pulling.
const LOOK_AGAIN: Duration = Duration::from_secs(11);

/// What a new worker is told by its subscription's handle.
pub(in crate::subscription) struct Start {
    pub subscription: Weak<Subscription>,
    pub holds: Vec<Hold>,
    pub leases: Vec<(Arc<str>, Arc<dyn Lease>)>,
    pub repairs: RepairList,
    /// Set if it woke from the scheduler's queue.
    pub turn: Option<OwnedSemaphorePermit>,
    /// How long it stays awake with nothing to do.
    pub linger: Duration,
    /// The handle shows its status until it has attached. It takes no message before then.
    pub is_shown_asleep: bool,
}

pub(super) struct Wakefulness {
    pub subscription: Weak<Subscription>,
    /// With when it began.
    pub turn: Option<(OwnedSemaphorePermit, Timestamp)>,
    pub is_shown_asleep: bool,
    /// It had a backlog, or had been failing.
    pub was_troubled: bool,
    linger: Duration,
    told_at: Timestamp,
    quiet_since: Option<Timestamp>,
}

impl Wakefulness {
    pub fn new(now: Timestamp, start: Start, was_troubled: bool) -> Self {
        let Start { subscription, turn, linger, is_shown_asleep, .. } = start;
        let turn = turn.map(|turn| (turn, now));
        Self { subscription, turn, is_shown_asleep, was_troubled, linger, told_at: Timestamp::MIN, quiet_since: None }
    }

    pub fn note_message(&mut self, now: Timestamp) {
        self.told_at = now;
    }
}

impl Worker {
    /// Comes after the status is published, and before any caller is answered.
    pub(super) fn end_waking(&mut self) {
        if self.wakefulness.is_shown_asleep && self.attachments.is_steady(false) {
            self.wakefulness.is_shown_asleep = false;
            self.wakefulness.subscription.upgrade().inspect(|subscription| subscription.end_waking());
        }
    }

    /// When to sleep or to look again, if it is routed.
    pub(super) fn sleep_deadline(&mut self, now: Timestamp) -> Option<Timestamp> {
        let turn_max = if self.feeds.jobs.is_empty() { TURN_MAX } else { TURN_MAX_AT_STORE };
        self.wakefulness.turn.take_if(|(_, began)| *began + turn_max <= now || !self.config.is_routed);
        let wait = self.config.is_routed.then(|| self.wait_before_sleep(now))?;
        let Wakefulness { turn, quiet_since, linger, told_at, .. } = &mut self.wakefulness;
        *quiet_since = wait.and(quiet_since.or(Some(now)));
        let sleep_at =
            quiet_since.zip(wait).map(|(since, wait)| (since + wait.max(*linger)).max(*told_at + AWAKE_AFTER_MESSAGE));
        Some(
            sleep_at
                .unwrap_or(now + LOOK_AGAIN)
                .min(turn.as_ref().map_or(Timestamp::MAX, |(_, began)| *began + turn_max)),
        )
    }

    fn wait_before_sleep(&self, now: Timestamp) -> Option<Duration> {
        let has_callers = self.consumers.has_work() || self.pulls.has_waiting() || self.replies.has_waiting();
        let is_quiet = !has_callers
            && self.attachments.is_quiet()
            && self.control_writer.is_settled()
            && !self.wakefulness.is_shown_asleep;
        // An absence that matters is stored as it grows, and a restart's finding needs the worker that had it.
        let is_watching =
            self.control_writer.counts_absence || self.last_restart.is_some() || self.status.repairs.has_any();
        self.dispatcher.wait_before_sleep(now).filter(|_| is_quiet && !is_watching)
    }

    /// True if it has ended.
    pub(super) fn try_to_sleep(&mut self, now: Timestamp, inbox: &mpsc::UnboundedReceiver<Message>) -> bool {
        let Some(subscription) = self.wakefulness.subscription.upgrade() else { return true };
        let is_attached = self.attachments.missing_lease().is_none();
        let has_slept = subscription
            .fall_asleep(inbox, is_attached, || self.dispatcher.sleep(now, self.status.published().snapshot.clone()));
        // If it was refused, it asks again later.
        self.wakefulness.note_message(now);
        has_slept
    }
}
