//! What routed subscriptions wait for while they have no worker: to be read from the store, a time, a turn to wake, and
//! a turn to be surveyed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_backend::clock;
use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Subscription, loading};

/// An event for all of them must not start a hundred thousand workers at once.
const WAKING_MAX: usize = 512;
/// While tasks queue for a thread, more workers would only take memory. So after this many wakes it waits for the queue.
const WAKES_AT_ONCE: usize = 32;
const BUSY_WAIT_MILLIS_MAX: usize = 20;
/// Of the wakes, one in this many is kept for subscriptions that have a backlog or have been failing.
const TROUBLED_SHARE: u64 = 4;
const LOADED_AT_ONCE: usize = 2000;
/// How many take their turn in one survey, and how many of those may be ones that need only an occasional look.
const SURVEYED_MAX: usize = 500;
const OCCASIONAL_MAX: usize = 20;
/// While fewer wait than this, one that has had work is surveyed even if all went well.
const SURVEY_QUEUE_SHORT: usize = 300;

type Queue = VecDeque<Weak<Subscription>>;

pub(crate) struct Scheduler {
    /// No subscription's lock is taken under this one.
    queues: Mutex<Queues>,
    has_wakes: Notify,
    has_loads: Notify,
    has_earlier_timer: Notify,
    /// A message may wake a subscription from any thread.
    pub(super) runtime: Handle,
}

#[derive(Default)]
struct Queues {
    /// Every subscription that has a worker.
    awake: BTreeMap<Arc<str>, Weak<Subscription>>,
    to_wake: Queue,
    troubled_to_wake: Queue,
    wakes: u64,
    to_load: Queue,
    timers: BTreeMap<(Timestamp, Arc<str>), Weak<Subscription>>,
    to_survey: Queue,
    to_survey_occasionally: Queue,
    gone: Vec<Arc<str>>,
}

fn upgraded(subscriptions: Vec<Weak<Subscription>>) -> Vec<Arc<Subscription>> {
    subscriptions.iter().filter_map(Weak::upgrade).collect()
}

fn take(queue: &mut Queue, most: usize) -> Vec<Weak<Subscription>> {
    let taken = queue.drain(..most.min(queue.len())).collect();
    if queue.is_empty() {
        queue.shrink_to(most);
    }
    taken
}

impl Scheduler {
    pub fn start() -> (Arc<Self>, AbortOnDropHandle<()>) {
        let (queues, has_wakes, has_loads, has_earlier_timer) = Default::default();
        let scheduler = Arc::new(Self { queues, has_wakes, has_loads, has_earlier_timer, runtime: Handle::current() });
        let this = scheduler.clone();
        let run = async move { _ = tokio::join!(this.keep_waking(), this.keep_loading(), this.keep_time()) };
        (scheduler, AbortOnDropHandle::new(tokio::spawn(run)))
    }

    async fn keep_waking(&self) {
        let turns = Arc::new(Semaphore::new(WAKING_MAX));
        for count in (0..WAKES_AT_ONCE).cycle() {
            if count == 0 {
                self.wait_for_threads().await;
            }
            let Ok(turn) = turns.clone().acquire_owned().await else { return };
            match self.next_to_wake() {
                Some(next) => _ = next.upgrade().map(|subscription| subscription.wake_in_turn(turn)),
                None => self.has_wakes.notified().await,
            }
        }
    }

    async fn wait_for_threads(&self) {
        for _ in (0..BUSY_WAIT_MILLIS_MAX).take_while(|_| self.runtime.metrics().global_queue_depth() > 0) {
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn next_to_wake(&self) -> Option<Weak<Subscription>> {
        let mut queues = self.queues.lock();
        queues.wakes += 1;
        let troubled =
            if queues.wakes.is_multiple_of(TROUBLED_SHARE) { queues.troubled_to_wake.pop_front() } else { None };
        troubled.or_else(|| queues.to_wake.pop_front()).or_else(|| queues.troubled_to_wake.pop_front())
    }

    async fn keep_loading(&self) {
        loop {
            let next = take(&mut self.queues.lock().to_load, LOADED_AT_ONCE);
            if next.is_empty() { self.has_loads.notified().await } else { loading::load(upgraded(next)).await }
        }
    }

    async fn keep_time(&self) {
        loop {
            let now = clock::steady();
            let (due, next) = {
                let timers = &mut self.queues.lock().timers;
                let due =
                    std::iter::from_fn(|| Some(timers.first_entry().filter(|first| first.key().0 <= now)?.remove()));
                (Vec::from_iter(due), timers.first_key_value().map(|((at, _), _)| *at))
            };
            upgraded(due).iter().for_each(|subscription| subscription.wake_if_due());
            let wait = next.unwrap_or(Timestamp::MAX).since(now).min(Duration::from_secs(3600));
            let _ = timeout(wait, self.has_earlier_timer.notified()).await;
        }
    }

    /// Those that have a worker, by name.
    pub fn awake(&self) -> Vec<Arc<Subscription>> {
        let awake = self.queues.lock().awake.values().cloned().collect();
        upgraded(awake)
    }

    pub(super) fn set_awake(&self, subscription: &Subscription, is_awake: bool) {
        let (awake, name) = (&mut self.queues.lock().awake, &subscription.name);
        _ = if is_awake { awake.insert(name.clone(), subscription.this.clone()) } else { awake.remove(name) };
    }

    pub(super) fn queue_wake(&self, subscription: &Subscription, is_troubled: bool) {
        let mut queues = self.queues.lock();
        if is_troubled { &mut queues.troubled_to_wake } else { &mut queues.to_wake }
            .push_back(subscription.this.clone());
        self.has_wakes.notify_one();
    }

    pub(super) fn queue_load(&self, subscription: &Subscription) {
        self.queues.lock().to_load.push_back(subscription.this.clone());
        self.has_loads.notify_one();
    }

    /// [`Timestamp::MAX`] stands for no timer.
    pub(super) fn move_timer(&self, subscription: &Subscription, from: Timestamp, to: Timestamp) {
        let timers = &mut self.queues.lock().timers;
        timers.remove(&(from, subscription.name.clone()));
        if to < Timestamp::MAX {
            if timers.first_key_value().is_none_or(|((first, _), _)| to < *first) {
                self.has_earlier_timer.notify_one();
            }
            timers.insert((to, subscription.name.clone()), subscription.this.clone());
        }
    }

    pub(super) fn queue_survey(&self, subscription: &Subscription, is_occasional: bool) {
        let mut queues = self.queues.lock();
        let queue = if is_occasional { &mut queues.to_survey_occasionally } else { &mut queues.to_survey };
        queue.push_back(subscription.this.clone());
    }

    pub(super) fn has_time_to_survey(&self) -> bool {
        self.queues.lock().to_survey.len() < SURVEY_QUEUE_SHORT
    }

    pub fn has_more_to_survey(&self) -> bool {
        !self.queues.lock().to_survey.is_empty()
    }

    /// The monitor must forget it.
    pub(super) fn note_gone(&self, subscription: &Subscription) {
        self.queues.lock().gone.push(subscription.name.clone());
    }

    /// The routed subscriptions whose turn it is, and the names of those that have gone. Each of the first must be told
    /// [`Subscription::end_survey`].
    pub fn next_survey(&self) -> (Vec<Arc<Subscription>>, Vec<Arc<str>>) {
        let occasional = take(&mut self.queues.lock().to_survey_occasionally, OCCASIONAL_MAX);
        upgraded(occasional).iter().for_each(|subscription| subscription.take_occasional_turn());
        let mut queues = self.queues.lock();
        let (next, gone) = (take(&mut queues.to_survey, SURVEYED_MAX), std::mem::take(&mut queues.gone));
        drop(queues);
        (upgraded(next), gone)
    }
}
