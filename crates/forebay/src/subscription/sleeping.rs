//! A routed subscription has a worker only while it has work. These are the steps between having one and not.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{StoredFeed, clock};
use forebay_core::dispatcher::{Control, SettledFeed, Sleep};
use forebay_core::settings::Detail;
use forebay_core::time::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::config::{SubscriptionConfig, topic_names};
use super::loading::Load;
use super::state::{Running, State};
use super::worker::{Start, Worker, control_at};
use super::{Message, Subscription};
use crate::topic::BlockingBound;

/// One that is woken again within this time stays awake as long for its next event.
const LINGER: Duration = Duration::from_millis(100);

impl Subscription {
    /// Arranges for whatever a sleeping subscription needs next.
    pub(super) fn schedule(&self, state: &mut State) {
        let Some(sleep) = state.sleep.as_ref().filter(|_| state.worker.is_none()) else { return };
        let (scheduler, wake_at, is_troubled) = (&self.services.scheduler, sleep.wake_at(), !sleep.is_uneventful());
        if !state.may_attach() || state.is_queued_to_wake {
            return;
        }
        if !state.is_placed && !state.needs_worker {
            if !std::mem::replace(&mut state.is_loading, true) {
                scheduler.queue_load(self);
            }
        } else if !state.holds.is_empty() {
            // It would hand nothing out. Lifting the hold comes here again.
        } else if state.needs_worker
            || wake_at.is_some_and(|at| at <= clock::steady())
            || state.memberships().any(|it| it.has_matches())
        {
            state.is_queued_to_wake = true;
            scheduler.queue_wake(self, is_troubled || state.needs_worker);
        } else {
            self.set_timer(state, wake_at.unwrap_or(Timestamp::MAX));
        }
    }

    /// Takes a message without a worker, or gives it back if it needs one.
    pub(super) fn take_asleep(&self, state: &mut State, message: Message) -> Option<Message> {
        match message {
            Message::AwaitSteady { .. } if state.needs_worker && state.may_attach() => return Some(message),
            Message::AwaitIdle(reply) | Message::AwaitSteady { reply, .. } => _ = reply.send(()),
            Message::SaveControl(reply) => _ = reply.send(Ok(())),
            Message::Hold(hold) if hold.stops_delivery() => {}
            Message::Hold(_) | Message::Lease { .. } => self.unload(state),
            Message::Lift(_) => {}
            // Its backlog's deadline may have moved.
            Message::TopicFactsChanged => {
                state.needs_worker |= state.is_placed && !state.sleep.as_ref().is_some_and(Sleep::is_settled)
            }
            _ => return Some(message),
        }
        self.schedule(state);
        None
    }

    pub(super) fn set_timer(&self, state: &mut State, at: Timestamp) {
        if state.timer_at != at {
            self.services.scheduler.move_timer(self, std::mem::replace(&mut state.timer_at, at), at);
        }
    }

    /// It has a new match, or its time has come.
    pub(super) fn wake_if_due(&self) {
        self.schedule(&mut self.state.lock());
    }

    pub(super) fn wake_in_turn(&self, turn: OwnedSemaphorePermit) {
        let mut state = self.state.lock();
        let is_wanted = std::mem::take(&mut state.is_queued_to_wake) && (state.is_placed || state.needs_worker);
        if is_wanted && state.may_attach() && state.holds.is_empty() {
            self.wake(&mut state, Some(turn));
        }
        self.schedule(&mut state);
    }

    /// Starts a worker, unless it has one or has stopped.
    pub(super) fn wake(&self, state: &mut State, turn: Option<OwnedSemaphorePermit>) {
        if state.worker.is_some() || state.is_stopped {
            return;
        }
        let (now, config) =
            (clock::steady(), Arc::new(SubscriptionConfig::new(&state.entry, &state.links, Detail::None)));
        let bound = Arc::new(BlockingBound::new(self.name.clone()));
        let start = Start {
            subscription: self.this.clone(),
            holds: state.holds.to_vec(),
            leases: state
                .leases()
                .filter(|(_, lease)| lease.is_valid())
                .map(|(name, lease)| (name.clone(), lease.clone()))
                .collect(),
            repairs: state.repairs.get_or_insert_default().clone(),
            turn,
            linger: if now.since(state.slept_at) < LINGER { LINGER } else { Duration::ZERO },
            is_shown_asleep: state.is_placed,
        };
        let mut sleep = state.sleep.take().unwrap_or_else(|| Sleep::new(Control::default()));
        let (worker, status) = Worker::new(config.clone(), &mut sleep, start, bound.clone(), self.services.clone());
        state.sleep = Some(sleep).filter(|_| state.is_placed);
        let (inbox, messages) = mpsc::unbounded_channel();
        let task = AbortOnDropHandle::new(self.services.scheduler.runtime.spawn(worker.run(messages)));
        state.worker = Some(Box::new(Running { config, status, bound, inbox, since: now, task }));
        (state.is_placed, state.needs_worker, state.is_queued_to_wake) = (false, false, false);
        state.generation = state.generation.wrapping_add(1);
        self.set_timer(state, Timestamp::MAX);
        self.services.scheduler.set_awake(self, true);
    }

    /// Its worker has attached, and shows its status from now on.
    pub(super) fn end_waking(&self) {
        self.state.lock().sleep = None;
    }

    /// Lets its worker end, unless that has been told something. `is_attached` is whether all its feeds are.
    pub(super) fn fall_asleep(
        &self,
        inbox: &mpsc::UnboundedReceiver<Message>,
        is_attached: bool,
        sleep: impl FnOnce() -> Sleep,
    ) -> bool {
        let mut state = self.state.lock();
        if !inbox.is_empty() || state.is_stopped || state.repairs.as_ref().is_some_and(|repairs| repairs.is_in_use()) {
            return false;
        }
        // The task ends by itself.
        state.worker.take().into_iter().for_each(|running| drop(running.task.detach()));
        self.services.scheduler.set_awake(self, false);
        let placed = state.memberships().filter(|membership| membership.release_feed()).count();
        (state.sleep, state.repairs, state.slept_at, state.is_placed) = (Some(sleep()), None, clock::steady(), true);
        if !is_attached || placed < state.memberships().count() {
            self.unload(&mut state);
        }
        self.note_sleep(&mut state);
        self.schedule(&mut state);
        true
    }

    /// What the store has of a sleeping subscription may change without it.
    pub(super) fn unload(&self, state: &mut State) {
        state.generation = state.generation.wrapping_add(1);
        if state.worker.is_none() && std::mem::take(&mut state.is_placed) {
            let mut sleep = state.sleep.take();
            let topics = || topic_names(&state.links);
            sleep.iter_mut().for_each(|sleep| sleep.mark_stale(topics(), |topic, cursor| state.unread(topic, cursor)));
            state.sleep = sleep;
            state.memberships().for_each(|membership| membership.unplace());
            self.set_timer(state, Timestamp::MAX);
        }
    }

    /// A router has lost its place.
    pub(super) fn load_again(&self) {
        let mut state = self.state.lock();
        self.unload(&mut state);
        self.schedule(&mut state);
    }

    pub(super) fn begin_load(self: Arc<Self>) -> Option<Load> {
        let mut state = self.state.lock();
        if state.worker.is_some() || state.is_placed || !state.may_attach() {
            state.is_loading = false;
            state.tell_waiters();
            return None;
        }
        let (generation, links) = (state.generation, state.links.clone());
        drop(state);
        Some(Load { subscription: self, generation, feeds: links.iter().map(|_| None).collect(), links })
    }

    pub(super) fn end_load(&self, Load { generation, feeds, .. }: Load) {
        let mut state = self.state.lock();
        state.is_loading = false;
        if state.generation == generation && state.worker.is_none() {
            state.needs_worker = self.take_up(&mut state, feeds).is_none();
        }
        self.schedule(&mut state);
        state.tell_waiters();
    }

    /// `None` if it has work, or something that only a worker can see to.
    fn take_up(&self, state: &mut State, feeds: Vec<Option<StoredFeed>>) -> Option<()> {
        let settled = |feed: Option<StoredFeed>| {
            feed.filter(|feed| !feed.needs_worker).map(|feed| SettledFeed::new(feed.cursor, feed.tally, feed.losses))
        };
        let feeds: Box<[_]> =
            feeds.into_iter().map(settled).collect::<Option<_>>().filter(|_| !state.entry.definition.counts_absence)?;
        let now = clock::steady();
        let mut control = state.sleep.as_ref()?.control(now);
        for (_, lease) in state.leases() {
            // A pause from before it came to this back end is still to be stored there.
            control = control_at(&**lease).or_else(|| control.is_plain().then_some(control))?;
        }
        state.memberships().zip(&feeds).for_each(|(membership, feed)| membership.place(feed.cursor));
        let sleep = state.sleep.as_mut()?;
        sleep.load(now, control, state.entry.definition.mode, feeds);
        state.is_placed = true;
        self.note_sleep(state);
        Some(())
    }
}
