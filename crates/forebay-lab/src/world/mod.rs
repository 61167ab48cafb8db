//! The real dispatcher between a simulated producer, store and consumer, on a clock that jumps to what happens next.

mod consumer;
mod producer;

use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::words::count;
use forebay_core::diagnosis::{SubscriptionView, Survey, TopicState, TopicView};
use forebay_core::dispatcher::{Admission, Control, Dispatcher, FeedId, Size, TopicFacts};
use forebay_core::event::EventId;
use forebay_core::feed::Request;
use forebay_core::settings::Mode;
use forebay_core::stats::State;
use forebay_core::time::Timestamp;
use forebay_core::trim::event_cap;

use self::consumer::Consumer;
use self::producer::Producer;
use crate::LabError;
use crate::scenario::{CheckedScenario, EVENTS_MAX};
use crate::store::{Feed, Log};

/// When every run starts: 2030-01-01.
pub(crate) const START: Timestamp = Timestamp::from_seconds(1_893_456_000);
/// Bounds a run in which everything is retried without end.
const TRIES_MAX: u64 = 2 * EVENTS_MAX;
/// Finished events that the topic keeps if nothing else caps it. None is ever read again.
const HISTORY: u64 = 1000;
const FEED: FeedId = 0;

pub(crate) struct World<'a> {
    plan: &'a CheckedScenario,
    now: Timestamp,
    dispatcher: Dispatcher,
    log: Log,
    feed: Feed,
    producer: Producer<'a>,
    consumer: Consumer<'a>,
    /// The request that the store is committing, and when it is done.
    commit: Option<(Timestamp, Request)>,
    last_published_at: Option<Timestamp>,
    pub first_loss_at: Option<Timestamp>,
    /// Publishes that `overflow = "block"` turned away.
    pub refused: u64,
}

impl<'a> World<'a> {
    pub fn new(plan: &'a CheckedScenario, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (topic, settings) = (&plan.topic.settings, plan.subscription.settings.clone());
        let mode = if plan.consumer.pullers.is_some() { Mode::Pull } else { Mode::Push };
        let control = Control { paused: plan.run.paused, away: plan.consumer.away, ..Control::default() };
        let mut world = Self {
            plan,
            now: START,
            dispatcher: Dispatcher::new(START, settings, mode, control, random.u64(..)),
            log: Log::new(topic.partitions),
            feed: Feed::new(1),
            producer: Producer::new(plan, random.fork()),
            consumer: Consumer::new(plan, random.fork()),
            commit: None,
            last_published_at: None,
            first_loss_at: None,
            refused: 0,
        };
        for left in (1..=plan.producer.backlog).rev() {
            let published_at = START - plan.producer.backlog_age.mul_f64(left as f64 / plan.producer.backlog as f64);
            world.log.append(published_at, world.producer.event());
            world.last_published_at = Some(published_at);
        }
        world.dispatcher.add_feed(&plan.topic_name);
        world
            .dispatcher
            .handle_topic_facts(FEED, TopicFacts { retention: topic.retention, partitions: topic.partitions });
        world.dispatcher.handle_attached(START, FEED, world.feed.attach(&world.log));
        world
    }

    pub fn run_until(&mut self, end: Timestamp) -> Result<(), LabError> {
        while self.step(end) < end {
            if self.consumer.tries > TRIES_MAX {
                let limit = count(TRIES_MAX);
                return Err(LabError(format!(
                    "the run passed the limit of {limit} tries: raise retry_delay, or shorten it"
                )));
            }
        }
        self.act();
        Ok(())
    }

    /// Does all that happens now, and moves the clock to when something next does, or to `end`.
    pub fn step(&mut self, end: Timestamp) -> Timestamp {
        self.act();
        let committed_at = self.commit.as_ref().map(|(at, _)| *at);
        let others = self.dispatcher.next_deadline(self.now).into_iter().chain(committed_at);
        let next = others.fold(self.producer.next_at.min(self.consumer.next_at(self.now)), Timestamp::min);
        self.now = next.max(self.now + Duration::from_micros(1)).min(end);
        self.now
    }

    fn act(&mut self) {
        let now = self.now;
        self.consumer.answer(now, &mut self.dispatcher);
        if self.producer.next_at <= now {
            self.publish();
        }
        self.dispatcher.handle_time(now);
        // A store that takes no time has freed each finished key before the next event is chosen.
        if self.plan.run.commit_time.is_zero() {
            self.exchange();
        }
        self.consumer.take(now, &mut self.dispatcher);
        while self.exchange() {
            self.consumer.take(now, &mut self.dispatcher);
        }
    }

    /// Starts the next request if the store is free, and says whether a request has been answered.
    fn exchange(&mut self) -> bool {
        let now = self.now;
        if let Some((_, request)) = self.dispatcher.poll_request(now) {
            // A request that only reads has nothing to sync. `commit_time` runs from the acks, since a server's
            // measure of it includes their wait behind the request before.
            let done_at = match request.changes.is_empty() {
                true => now,
                false => {
                    std::mem::take(&mut self.consumer.unsent_acks).mean().unwrap_or(now) + self.plan.run.commit_time
                }
            };
            self.commit = Some((done_at, request));
        }
        let Some((_, request)) = self.commit.take_if(|(done_at, _)| *done_at <= now) else { return false };
        let response = self.feed.exchange(&self.log, request);
        if response.status.tally.lost > 0 {
            self.first_loss_at.get_or_insert(now);
        }
        self.dispatcher.handle_response(now, FEED, response);
        self.dispatcher.handle_time(now);
        true
    }

    fn publish(&mut self) {
        let may_block = self.plan.subscription.settings.blocks_publishers();
        let mut admitted = Size::default();
        self.producer.produce(self.now, |event| {
            let size = Size { events: 1, bytes: event.body.len() as u64 };
            if may_block && self.dispatcher.admission(admitted, size) != Admission::Admit {
                self.refused += 1;
                return;
            }
            admitted = admitted + size;
            self.log.append(self.now, event);
            self.last_published_at = Some(self.now);
        });
        self.dispatcher.handle_extent(FEED, self.log.extent());
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn trim(&mut self) {
        let topic = &self.plan.topic.settings;
        let cap = event_cap(topic.max_events, [&self.plan.subscription.settings]).unwrap_or(HISTORY);
        self.log.trim(self.now, topic.retention, Some(cap), Some(self.feed.unfinished_from()));
    }

    pub fn park(&mut self, id: EventId) {
        self.dispatcher.locate(FEED, id, true, 0);
        self.act();
        while self.dispatcher.poll_located().is_some() {}
    }

    pub fn resume_if_disabled(&mut self) {
        if self.dispatcher.state() == State::Disabled && !self.consumer.is_down(self.now) {
            self.dispatcher.resume(self.now);
            self.act();
        }
    }

    /// How many events the consumer has been given, and how many it has acknowledged.
    pub fn tried_and_acked(&self) -> (u64, u64) {
        (self.consumer.tries, self.consumer.acked)
    }

    /// The most deliveries at once since this was last asked.
    pub fn take_most_at_once(&mut self) -> usize {
        std::mem::take(&mut self.consumer.most_at_once)
    }

    pub fn subscription_view(&self) -> SubscriptionView {
        SubscriptionView {
            watch: Default::default(),
            name: self.plan.subscription_name.clone(),
            resolved: self.plan.subscription.clone(),
            declared: true,
            stats: Arc::new(self.dispatcher.stats(self.now)),
            stuck_for: None,
            last_restart: None,
            attach_failure: None,
        }
    }

    pub fn survey(&self) -> Survey {
        let (plan, end) = (self.plan, self.log.extent().end.seq);
        let state = TopicState {
            partitions: self.log.partitions,
            retention: plan.topic.settings.retention,
            published: end - 1,
            events: end - self.log.first(),
            bytes: self.log.bytes(),
            last_published_at: self.last_published_at,
            ..TopicState::default()
        };
        let topic = TopicView {
            unlisted_subscriptions: 0,
            first_event_within: None,
            name: plan.topic_name.clone(),
            outbox: Default::default(),
            resolved: plan.topic.clone(),
            declared: true,
            created_at: START,
            subscribed_at: Some(START),
            subscriptions: [plan.subscription_name.to_string()].into(),
            state: Some(state),
            missing: false,
        };
        let subscriptions = vec![self.subscription_view()];
        Survey { engine: plan.engine.clone(), topics: vec![topic], subscriptions, ..Survey::default() }
    }
}
