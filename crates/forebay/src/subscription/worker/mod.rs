//! The task that drives one subscription. In each turn it tells core's machines what has happened, starts what they
//! decide, publishes its status, and only then answers its callers.

mod attempts;
mod consumers;
mod control;
mod evaluation;
mod feeds;
mod pulls;
mod replies;
mod sleep;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::clock;
use forebay_core::attachment::{Attachments, RETRY_GAP};
use forebay_core::capability::Capability;
use forebay_core::diagnosis::Restart;
use forebay_core::dispatcher::{CommitPoint, Control, Dispatcher, EventState, Sleep};
use forebay_core::settings::Mode;
use forebay_core::stats::CircuitState;
use forebay_core::time::Timestamp;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::consumers::Consumers;
use self::control::ControlWriter;
pub(super) use self::control::control_at;
use self::feeds::{FeedDriver, Feeds};
use self::pulls::Pulls;
use self::replies::Replies;
pub(super) use self::sleep::Start;
use self::sleep::Wakefulness;
use super::WorkerServices;
use super::config::SubscriptionConfig;
use super::message::Message;
use super::status::{Status, WorkerStatus};
use crate::error::Error;
use crate::memory::Account;
use crate::topic::{BacklogReport, BlockingBound, Extents};

/// A worker with endless work ready lets other tasks run at least this often.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// How long the acks of pushes may gather for one commit, while nothing waits on them.
const ACK_DELAY: Duration = Duration::from_millis(5);

pub(super) struct Worker {
    config: Arc<SubscriptionConfig>,
    services: Arc<WorkerServices>,
    dispatcher: Dispatcher,
    memory: Account,
    attachments: Attachments<FeedDriver>,
    feeds: Feeds,
    consumers: Consumers,
    pulls: Pulls,
    control_writer: ControlWriter,
    replies: Replies,
    status: Arc<Status>,
    bound: Arc<BlockingBound>,
    /// Tells this dispatcher's receipts from those of any other.
    run: u64,
    /// As last logged.
    circuit: CircuitState,
    last_restart: Option<Restart>,
    wakefulness: Wakefulness,
}

/// Whoever waits for room under the bound of a subscription that has ended may go ahead.
impl Drop for Worker {
    fn drop(&mut self) {
        self.bound.report(None);
    }
}

fn new_dispatcher(now: Timestamp, config: &SubscriptionConfig, mode: Mode, control: Control) -> Dispatcher {
    let mut dispatcher = Dispatcher::new(now, config.settings().clone(), mode, control, fastrand::u64(..));
    dispatcher.set_ack_delay(ACK_DELAY);
    dispatcher.report_ended_tries();
    dispatcher.set_orphaned(config.definition.is_orphan());
    dispatcher
}

fn new_run() -> u64 {
    fastrand::u64(1..1 << 48)
}

impl Worker {
    pub fn new(
        config: Arc<SubscriptionConfig>,
        sleep: &mut Sleep,
        mut start: Start,
        bound: Arc<BlockingBound>,
        services: Arc<WorkerServices>,
    ) -> (Box<Self>, Arc<Status>) {
        let now = clock::steady();
        let (control, is_loaded) = (sleep.control(now), start.is_shown_asleep);
        let (holds, leases) = (std::mem::take(&mut start.holds), std::mem::take(&mut start.leases));
        let consumers = Consumers::new(&config, control.recent.target_health, &services.connections);
        let dispatcher = new_dispatcher(now, &config, consumers.mode(), control);
        let snapshot = dispatcher.snapshot(now, None);
        let status = Arc::new(Status::new(
            now,
            WorkerStatus { snapshot, extents: Extents::default(), last_restart: None, attach_failure: None },
            start.repairs.clone(),
        ));
        let mut worker = Box::new(Self {
            config,
            memory: services.memory.open_account(),
            services,
            dispatcher,
            attachments: Attachments::default(),
            feeds: Feeds::default(),
            consumers,
            pulls: Pulls::default(),
            // An absence that is stored keeps its subscription awake.
            control_writer: ControlWriter::new(if is_loaded {
                Control { away: Duration::ZERO, ..control }
            } else {
                control
            }),
            replies: Replies::default(),
            status: status.clone(),
            bound,
            run: new_run(),
            circuit: CircuitState::Closed,
            last_restart: None,
            wakefulness: Wakefulness::new(now, start, !sleep.is_uneventful()),
        });
        worker.follow_topics(false);
        worker.dispatcher.wake(now, sleep);
        worker.circuit = worker.dispatcher.circuit_state(now);
        holds.into_iter().for_each(|hold| worker.attachments.hold(&mut worker.dispatcher, hold));
        for (backend, lease) in leases {
            match is_loaded {
                true => worker.attachments.set_lease(now, &mut worker.dispatcher, &backend, Some(lease)),
                false => worker.take_lease(now, &backend, Some(lease)),
            }
        }
        worker.publish_status(now, true);
        (worker, status)
    }

    /// Runs until it falls asleep, or its handle is dropped. The dispatcher panics when one of its invariants breaks.
    pub async fn run(mut self: Box<Self>, mut inbox: mpsc::UnboundedReceiver<Message>) {
        while let Err(panic) = AssertUnwindSafe(self.take_turns(&mut inbox)).catch_unwind().await {
            self.restart(clock::steady(), consumers::panic_message(&*panic));
            // The next turn may break it again.
            tokio::time::sleep(RETRY_GAP).await;
        }
    }

    async fn take_turns(&mut self, inbox: &mut mpsc::UnboundedReceiver<Message>) {
        let status = self.status.clone();
        let mut alarm = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let (mut alarm_at, mut is_first_turn) = (None, true);
        let (mut jobs, mut results) = (Vec::new(), Vec::new());
        let (mut worked, mut turn_due_at) = (Duration::ZERO, Timestamp::MAX);
        loop {
            let (mut message, mut control_saved) = (None, None);
            let waking = async {
                tokio::select! {
                    biased;
                    () = std::future::ready(()), if is_first_turn => {}
                    Some(job) = self.feeds.jobs.next() => jobs.push(job),
                    Some(result) = self.consumers.deliveries.next() => results.push(result),
                    Some(saved) = self.control_writer.saving.next() => control_saved = Some(saved),
                    next = inbox.recv(), if !self.wakefulness.is_shown_asleep => message = Some(next?),
                    () = consumers::connection_granted(&self.consumers.pusher) => {}
                    () = &mut alarm, if alarm_at.is_some() => alarm_at = None,
                }
                Some(())
            };
            let Some(()) = status.watched(turn_due_at, waking).await else { return };
            is_first_turn = false;
            results.extend(std::iter::from_fn(|| self.consumers.deliveries.next().now_or_never().flatten()));
            if message.is_none() && self.may_wait_for_turn() {
                status.watched(Timestamp::MAX, self.services.turn_queue.wait()).await;
            }
            jobs.extend(std::iter::from_fn(|| self.feeds.jobs.next().now_or_never().flatten()));
            let control_saved = control_saved.or_else(|| self.control_writer.saving.next().now_or_never().flatten());

            let (now, turn_began) = (clock::steady(), Instant::now());
            self.read_extents();
            // Time first, so that an input is judged against an absence or a lease that has already run out.
            self.dispatcher.handle_time(now);
            jobs.drain(..).for_each(|job| self.finish_job(now, job));
            results.drain(..).for_each(|result| self.finish_delivery(now, result));
            control_saved.into_iter().for_each(|saved| self.control_writer.finish(now, saved));
            let mut must_scan = false;
            let more = if self.wakefulness.is_shown_asleep { 0 } else { inbox.len() };
            for message in message.into_iter().chain((0..more).map_while(|_| inbox.try_recv().ok())) {
                self.wakefulness.note_message(now);
                must_scan |= !matches!(message, Message::Pull(..) | Message::Settle(..) | Message::Extend(..));
                self.handle_message(now, message);
            }
            self.act(now);
            let rescan_at = self.publish_status(now, must_scan);
            self.end_waking();
            self.replies.send();
            let retry_at = self.answer_pulls(now).then_some(now);

            let mut sleep_at = self.sleep_deadline(now);
            if sleep_at.is_some_and(|at| at <= now) && retry_at.is_none() {
                if self.try_to_sleep(now, inbox) {
                    return;
                }
                sleep_at = self.sleep_deadline(now);
            }

            let deadline = self.next_deadline(now).into_iter().chain(rescan_at).chain(retry_at).chain(sleep_at).min();
            let late_from = self.attachments.waiting_since().into_iter().chain(deadline).min();
            turn_due_at = late_from.map_or(Timestamp::MAX, |due| due.max(now));
            // An alarm that is too early costs one idle turn, which is cheaper than moving it on every turn.
            if let Some(deadline) = deadline.filter(|deadline| alarm_at.is_none_or(|at| *deadline < at)) {
                let wait = deadline.since(now).min(Duration::from_secs(3600));
                alarm.as_mut().reset(Instant::now() + wait);
                alarm_at = Some(now + wait);
            }
            worked += turn_began.elapsed() + TIME_SLICE / 64;
            if worked >= TIME_SLICE {
                worked = Duration::ZERO;
                tokio::task::yield_now().await;
            }
        }
    }

    /// A push that is under way would time out meanwhile.
    fn may_wait_for_turn(&self) -> bool {
        let Consumers { pusher, deliveries, .. } = &self.consumers;
        // One that has woken in its turn has waited already.
        let has_turn = self.wakefulness.turn.is_some() && !self.wakefulness.was_troubled;
        pusher.is_some() && deliveries.is_empty() && !has_turn && !self.dispatcher.consumer_works(clock::steady())
    }

    fn handle_message(&mut self, now: Timestamp, message: Message) {
        match message {
            Message::Configure(config) => self.configure(now, config),
            Message::TopicFactsChanged => self.read_topic_facts(),
            Message::AddHandler(handler, reply) => {
                let added = self.add_handler(now, handler);
                self.replies.after_turn(reply, added);
            }
            Message::Pull(pull, reply) => self.accept_pull(now, pull, reply),
            Message::Settle(receipts, outcome, reply) => self.settle(now, &receipts, &outcome, reply),
            Message::Extend(receipts, lease, reply) => self.extend(now, &receipts, lease, reply),
            Message::Pause(paused, reply) => self.set_paused(now, paused, reply),
            Message::SaveControl(reply) => self.control_writer.request(reply),
            Message::Seek { topic, seek, reply } => {
                self.dispatcher.reset_absence();
                if let Some(id) = self.attachments.feed_of(&topic) {
                    self.attachments.queue_seek(id, (seek, reply));
                }
            }
            Message::Locate { topic, id, park, reply } => match self.attachments.feed_of(&topic) {
                Some(feed) => self.dispatcher.locate(feed, id, park, self.replies.after_search(reply)),
                None => self.replies.after_turn(reply, EventState::NotReceived),
            },
            Message::Operate { topic, operation } => {
                if let Some(id) = self.attachments.feed_of(&topic) {
                    self.attachments.queue_operation(id, operation);
                }
            }
            Message::Refresh(topic, reply) => {
                let mut point = CommitPoint::default();
                self.attachments.feed_of(&topic).into_iter().for_each(|id| self.dispatcher.refresh(id, &mut point));
                self.replies.after_commit(point, reply, |committed| committed);
            }
            Message::Lease { backend, lease } => self.take_lease(now, &backend, lease),
            Message::Hold(hold) => self.attachments.hold(&mut self.dispatcher, hold),
            Message::Lift(hold) => self.attachments.lift(&mut self.dispatcher, &hold),
            Message::AwaitIdle(reply) => self.replies.once_idle(reply),
            Message::AwaitSteady { only_local, reply } => self.replies.once_steady(only_local, reply),
        }
    }

    fn configure(&mut self, now: Timestamp, config: Arc<SubscriptionConfig>) {
        let before = std::mem::replace(&mut self.config, config.clone());
        self.consumers.configure(&before, &config, &self.services.connections);
        let must_resort = self.dispatcher.configure(now, config.settings().clone(), self.consumers.mode());
        self.dispatcher.set_orphaned(config.definition.is_orphan());
        if must_resort {
            self.feeds.cancel_evaluations();
        }
        // A routed feed reads only what its own `match` has chosen.
        let has_new_route = config.is_routed && before.settings().matching != config.settings().matching;
        self.follow_topics(has_new_route || before.is_routed != config.is_routed);
    }

    /// Starts what the machines want.
    fn act(&mut self, now: Timestamp) {
        self.attachments.check_leases(now, &mut self.dispatcher, |lease| lease.is_valid());
        self.dispatcher.handle_time(now);
        self.memory.grant(now, &mut self.dispatcher);
        self.start_deliveries(now);
        if self.config.is_routed && !self.attachments.is_delivery_held() {
            self.dispatcher.prepare_to_sleep(now);
        }
        self.start_jobs(now);
        if self.fill_pulls(now) {
            // What the pulls took is replaced while their consumers work on it.
            self.start_jobs(now);
        }
        self.memory.report(self.dispatcher.memory_used());
        self.save_control(now);
        self.record_ended_tries();
        self.log_breaker(now);
        self.collect_replies();
    }

    fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let deadlines = [
            self.dispatcher.next_deadline(now),
            self.attachments.next_deadline(),
            self.pulls.next_deadline(now),
            self.control_writer.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Returns when to publish again, if some of it was taken over from the last time to save work.
    fn publish_status(&mut self, now: Timestamp, must_scan: bool) -> Option<Timestamp> {
        let last = self.status.published();
        let snapshot = self.dispatcher.snapshot(now, Some(&last.snapshot).filter(|_| !must_scan));
        let (rescan_at, extents) = (snapshot.rescan_at(), self.feeds.extents());
        self.bound.report(self.dispatcher.bound_usage().map(|usage| BacklogReport {
            resolved: self.config.definition.resolved.clone(),
            usage,
            extents: extents.clone(),
            elsewhere: self.backend_with_backlog(),
        }));
        let (last_restart, attach_failure) = (self.last_restart.clone(), self.attach_failure());
        self.status.publish(WorkerStatus { snapshot, extents, last_restart, attach_failure });
        rescan_at
    }

    /// The shared back end to ask for the backlog, while another server owns the subscription or it has yet to attach.
    fn backend_with_backlog(&self) -> Option<Arc<dyn forebay_backend::Backend>> {
        let is_known_here = self.attachments.missing_lease().is_none() && self.attachments.is_steady(false);
        let mut topics = self.config.all_topics().filter(|topic| topic.kind.is_shared());
        let shared = topics.find(|topic| topic.kind.supports(Capability::BlockingBound));
        shared.filter(|_| !is_known_here).map(|topic| topic.backend.clone())
    }

    /// Drops all that is in memory and in flight, as a crash would, and attaches again with a new dispatcher.
    fn restart(&mut self, now: Timestamp, invariant: &str) {
        tracing::error!(
            subscription = &*self.config.name,
            "an invariant broke; restarting from the store: {invariant}"
        );
        let count = self.last_restart.as_ref().map_or(0, |last| last.count) + 1;
        self.last_restart = Some(Restart { at: now, count, invariant: invariant.into() });
        self.consumers.cancel_deliveries();
        self.feeds.cancel_jobs();
        (self.pulls, self.replies, self.run) = (Pulls::default(), Replies::default(), new_run());
        self.dispatcher = new_dispatcher(now, &self.config, self.consumers.mode(), self.dispatcher.control(now));
        self.attachments.restart(now, &mut self.dispatcher);
        self.follow_topics(false);
        self.dispatcher.inherit(&self.status.published().snapshot);
    }

    fn log_breaker(&mut self, now: Timestamp) {
        let circuit = self.dispatcher.circuit_state(now);
        let subscription = &*self.config.name;
        match (std::mem::replace(&mut self.circuit, circuit) == CircuitState::Closed, circuit == CircuitState::Closed) {
            (true, false) => {
                let error = self.dispatcher.last_error();
                let (cause, status) = (error.map(|error| error.cause.as_str()), error.and_then(|error| error.status));
                tracing::warn!(
                    subscription,
                    cause,
                    status,
                    error = error.map(|error| error.without_answer()),
                    "the breaker has opened"
                );
            }
            (false, true) => tracing::info!(subscription, "the breaker has closed"),
            _ => {}
        }
    }

    fn conflict(&self, why: &str) -> Error {
        Error::Conflict(format!("the subscription {} {why}", self.config.name))
    }
}
