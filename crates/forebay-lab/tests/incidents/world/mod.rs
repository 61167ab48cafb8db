//! A server with its producers, consumers, brokers and disk, on a clock that jumps to what happens next.

mod consumer;
mod producer;
mod publishing;
mod subscription;
mod times;
mod topic;
mod totals;

use std::collections::BTreeMap;
use std::time::Duration;

use forebay_core::diagnosis::{
    BackendView, DiskView, Finding, Hazard, Monitor, Party, RefusalReason, Refusals, Survey,
};
use forebay_core::event::EventId;
use forebay_core::settings::{BackendSettings, Config, EMBEDDED, Mode, Table, key, keys};
use forebay_core::stats::{State as Status, Stats};
use forebay_core::time::Timestamp;
use forebay_core::trim::event_cap;

use self::consumer::Consumer;
use self::producer::Producer;
use self::subscription::Subscription;
use self::topic::Topic;
use self::totals::Totals;
use crate::state::State;

/// 2030-01-01.
const START: Timestamp = Timestamp::from_seconds(1_893_456_000);

type Topics = BTreeMap<String, Topic>;
type Consumers = BTreeMap<String, Consumer>;

#[derive(Default)]
pub struct World {
    now: Timestamp,
    state: State,
    config: Config,
    random: fastrand::Rng,
    producers: BTreeMap<String, Producer>,
    topics: Topics,
    subscriptions: BTreeMap<String, Subscription>,
    consumers: Consumers,
    monitor: Monitor,
    refusals: Refusals,
    refused: u64,
    unread: u64,
}

fn token_refusal(status: u16, action: &str, name: &str) -> String {
    match status {
        401 => "the token is not known".into(),
        _ => format!("the token may not {action} {name}"),
    }
}

impl World {
    pub fn new(written: &Table) -> Self {
        let seed = std::env::var("SEED").map_or(0, |seed| seed.parse().expect("SEED is a number"));
        let mut world = Self { now: START, random: fastrand::Rng::with_seed(seed), ..Self::default() };
        world.set(written);
        world
    }

    /// Makes the world what `written` says, from now on.
    pub fn set(&mut self, written: &Table) {
        let now = self.now;
        self.state = State::read(written);
        self.config = config_of(&self.state);
        let mut topics: Vec<String> = self.state.topics.keys().chain(self.topics.keys()).cloned().collect();
        for (name, own) in &self.state.subscriptions {
            let resolved = self.config.resolve_subscription(name, own).unwrap();
            topics.extend(resolved.settings.topics.iter().cloned());
            let new = || Subscription::new(now, name, &resolved, self.random.u64(..));
            self.subscriptions.entry(name.clone()).or_insert_with(new).configure(now, resolved);
        }
        topics.iter().for_each(|name| self.open_topic(name));
        self.subscriptions.values_mut().for_each(|subscription| subscription.follow(now, &self.state, &self.topics));

        self.producers.retain(|name, _| self.state.producers.contains_key(name));
        for (name, settings) in &self.state.producers {
            let new = || Producer::new(now, settings.clone(), self.random.fork());
            self.producers.entry(name.clone()).or_insert_with(new).set(now, settings);
        }
        self.consumers.retain(|name, _| self.state.consumers.contains_key(name));
        for (name, settings) in &self.state.consumers {
            let new = || Consumer::new(self.random.fork());
            self.consumers.entry(name.clone()).or_insert_with(new).settings = settings.clone();
        }
    }

    fn open_topic(&mut self, name: &str) {
        let resolved = self.config.resolve_declared_topic(name).unwrap();
        let reads = |subscription: &Subscription| subscription.resolved.settings.topics.iter().any(|it| it == name);
        let readers = self.subscriptions.iter().filter(|(_, it)| reads(it)).map(|(name, _)| name.clone()).collect();
        let topic = self.topics.entry(name.into()).or_insert_with(|| Topic::new(self.now, name, resolved.clone()));
        topic.set(self.now, resolved, readers, &self.state);
    }

    pub fn run_to_next_survey(&mut self) {
        let end = self.now + Monitor::interval(&self.config.engine);
        loop {
            self.act();
            let producers = self.producers.values().map(Producer::next_at);
            let next = producers.chain(self.subscriptions.values().map(|it| it.next_at(self.now))).min();
            match next.map(|next| next.max(self.now + Duration::from_micros(1))) {
                Some(next) if next < end => self.now = next,
                _ => break,
            }
        }
        self.now = end;
        self.subscriptions.values_mut().for_each(|subscription| subscription.dispatcher.handle_time(end));
        self.turn_consumers_away();
        self.trim();
        self.monitor.observe(end, &self.survey());
    }

    fn act(&mut self) {
        let (now, mut producers) = (self.now, std::mem::take(&mut self.producers));
        for (name, producer) in producers.iter_mut().filter(|(_, producer)| producer.next_at() <= now) {
            producer.produce(now).into_iter().for_each(|event| self.publish(name, &producer.settings, event));
        }
        self.producers = producers;
        self.subscriptions.values_mut().for_each(|it| it.act(now, &self.topics, &mut self.consumers));
    }

    /// A puller that is refused asks again once in each interval.
    fn turn_consumers_away(&mut self) {
        for (name, subscription) in self.subscriptions.iter().filter(|(_, it)| it.dispatcher.mode() == Mode::Pull) {
            let Some(consumer) = self.state.consumers.get(name).filter(|it| it.pullers > 0) else { continue };
            let (reason, detail) = match (consumer.denied, subscription.dispatcher.state()) {
                (Some(status), _) => (RefusalReason::Token, token_refusal(status, "consume", name)),
                (None, Status::Expired) => (RefusalReason::Expired, format!("the subscription {name} has expired")),
                _ => continue,
            };
            self.refusals.note(self.now, Party::Consumer, name, reason, &detail, consumer.pullers as u64);
        }
    }

    fn trim(&mut self) {
        for (name, topic) in &mut self.topics {
            let readers = || topic.subscriptions.iter().map(|name| &self.subscriptions[name]);
            let cap = event_cap(topic.resolved.settings.max_events, readers().map(|it| &it.resolved.settings));
            let finished = self.subscriptions.values().filter_map(|it| it.unfinished_from(name)).min();
            topic.log.trim(self.now, topic.facts().retention, cap, finished);
        }
    }

    fn disk(&self) -> DiskView {
        let embedded = self.topics.values().filter(|topic| topic.backend() == EMBEDDED);
        let (total_bytes, used_bytes) = (self.state.disk.size.0, embedded.map(|topic| topic.log.bytes()).sum::<u64>());
        let free_bytes = total_bytes.saturating_sub(self.state.disk.others.0 + used_bytes);
        DiskView { free_bytes, total_bytes, used_bytes, full: free_bytes == 0 }
    }

    fn survey(&self) -> Survey {
        let backend = |name: &str| {
            let hazard = self.state.brokers.get(name).and_then(|broker| broker.hazard.as_ref());
            let hazard = hazard.map(|hazard| Hazard { why: hazard.why.clone(), fix: hazard.fix.clone() });
            BackendView { name: name.into(), error: self.state.outage(name).cloned(), hazard, limit_reached: None }
        };
        Survey {
            engine: self.config.engine.clone(),
            topics: self.topics.values().map(Topic::view).collect(),
            subscriptions: self.subscriptions.values().map(|subscription| subscription.view(self.now)).collect(),
            backends: self.state.brokers.keys().map(String::as_str).chain([EMBEDDED]).map(backend).collect(),
            disk: Some(self.disk()),
            draining: self.state.drained,
            refusals: self.refusals.views(),
            ..Survey::default()
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.monitor.findings()
    }

    pub fn totals(&self) -> Totals {
        let subscriptions: BTreeMap<_, _> =
            self.subscriptions.iter().map(|(name, it)| (name.clone(), it.dispatcher.stats(self.now))).collect();
        let lost = |Stats { ledger, .. }: &Stats| ledger.lost + ledger.discarded + ledger.skipped;
        let lost = subscriptions.values().map(lost).sum();
        Totals { now: self.now, lost, refused: self.refused, unread: self.unread, subscriptions }
    }

    /// A subscription's topics, or else the topic of this name.
    pub fn topics_of(&self, subject: &str) -> Vec<String> {
        self.subscriptions.get(subject).map_or(vec![subject.into()], |it| it.resolved.settings.topics.clone())
    }

    pub fn consumer_of(&self, subscription: &str) -> &str {
        &self.subscriptions[subscription].consumer
    }

    pub fn resume(&mut self, subscription: &str) {
        self.subscriptions.get_mut(subscription).unwrap().dispatcher.resume(self.now);
    }

    pub fn park(&mut self, subscription: &str, id: &EventId) {
        self.subscriptions.get_mut(subscription).unwrap().park(self.now, id);
    }

    pub fn redrive(&mut self, subscription: &str) {
        self.subscriptions.get_mut(subscription).unwrap().redrive(self.now);
    }
}

fn config_of(state: &State) -> Config {
    let mut config = Config::default();
    let errors = key::apply(keys::ENGINE, &[], &state.server, &["server"], &mut config.engine);
    assert!(errors.is_empty(), "{errors:?}");
    for (name, broker) in &state.brokers {
        config.backends.insert(name.clone(), BackendSettings::from_url(&broker.url).unwrap());
    }
    (config.topics, config.subscriptions) = (state.topics.clone(), state.subscriptions.clone());
    config
}
