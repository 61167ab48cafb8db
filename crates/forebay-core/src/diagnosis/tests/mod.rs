//! The monitor against a plain first-in, first-out queue. The lab's tests run it against the real dispatcher.

mod advice;
mod clock;
mod findings;
mod forecast;
mod outbox;
mod subjects;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::ledger::{Backlog, Ledger, Loss, LossReason, Losses, Tally};
use crate::settings::{Config, Mode, Resolved, SubscriptionSettings, Table, TopicSettings};
use crate::stats::{CircuitState, Counters, FeedStats, State, Stats};

const STEP: Duration = Duration::from_millis(100);
const EVENT_BYTES: u64 = 100;

struct Queue {
    now: Timestamp,
    monitor: Monitor,
    topic: Arc<Resolved<TopicSettings>>,
    subscription: Arc<Resolved<SubscriptionSettings>>,
    created_at: Timestamp,
    waiting: VecDeque<Timestamp>,
    published: u64,
    tally: Tally,
    losses: Losses,
    counters: Counters,
    last_finished_at: Option<Timestamp>,
    handler_time: Duration,
    /// The last word on each survey, for what a plain queue cannot show.
    adjust: Box<dyn Fn(&mut Stats)>,
    adjust_survey: Box<dyn Fn(&mut Survey)>,
    changes: Vec<FindingChange>,
}

fn table(value: Value) -> Table {
    value.as_object().unwrap().clone()
}

impl Queue {
    fn new(retention: &str, settings: Value) -> Self {
        let mut own = table(json!({"topics": ["t"]}));
        own.extend(table(settings));
        let (config, now) = (Config::default(), Timestamp::from_millis(1_800_000_000_000));
        Self {
            now,
            monitor: Monitor::default(),
            topic: config.resolve_topic("t", &table(json!({"retention": retention}))).unwrap().into(),
            subscription: config.resolve_subscription("s", &own).unwrap().into(),
            created_at: now,
            waiting: VecDeque::new(),
            published: 0,
            tally: Tally::default(),
            losses: Losses::default(),
            counters: Counters::default(),
            last_finished_at: None,
            handler_time: Duration::from_micros(2500),
            adjust: Box::new(|_| {}),
            adjust_survey: Box::new(|_| {}),
            changes: Vec::new(),
        }
    }

    fn publish(&mut self, events: u64) {
        self.waiting.extend((0..events).map(|_| self.now));
        self.published += events;
    }

    /// Rates are events a second, in tens.
    fn run(&mut self, seconds: u64, inflow: u64, capacity: u64) {
        for _ in 0..seconds {
            self.observe();
            for _ in 0..10 {
                self.now = self.now + STEP;
                self.publish(inflow / 10);
                self.finish(capacity / 10);
                self.expire();
            }
        }
        self.observe();
    }

    fn finish(&mut self, capacity: u64) {
        for _ in 0..capacity.min(self.waiting.len() as u64) {
            self.waiting.pop_front();
            self.tally.acked += 1;
            self.counters.deliveries += 1;
            self.counters.tries += 1;
            self.counters.busy += self.handler_time;
            self.counters.delivery_time.record(self.handler_time);
            self.last_finished_at = Some(self.now);
        }
    }

    fn expire(&mut self) {
        while self.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.waiting.pop_front();
            self.tally.lost += 1;
            let (reason, first_id, last_id) = (LossReason::Retention, "a".into(), "z".into());
            self.losses.record(Loss { topic: "t".into(), reason, count: 1, first_id, last_id, at: self.now });
        }
    }

    fn deadline(&self) -> Option<Timestamp> {
        Some(*self.waiting.front()? + self.topic.settings.retention?)
    }

    fn view(&self) -> SubscriptionView {
        let ledger = Ledger::new(self.tally, Backlog { lag: self.waiting.len() as u64, ..Backlog::default() }, true);
        let feed = FeedStats {
            topic: self.subscription.settings.topics[0].clone(),
            attached: true,
            ledger,
            backlog_bytes: ledger.lag * EVENT_BYTES,
            oldest_due: self.waiting.front().copied(),
            first_deadline: self.deadline(),
            retention: self.topic.settings.retention,
            partitions: 6,
            lanes: 0,
            deepest_key: None,
            blocker: None,
            blocked: 0,
            losses: self.losses.records().to_vec(),
            broker_limit: Default::default(),
            letter_failure: None,
        };
        let mut stats = Stats {
            mode: Mode::Push,
            state: State::Active,
            circuit_state: CircuitState::Closed,
            ledger,
            feeds: vec![feed],
            concurrency: self.subscription.settings.concurrency_for(Mode::Push),
            in_flight: 0,
            away: Duration::ZERO,
            consecutive_failures: 0,
            failing_since: None,
            disabled: None,
            probe_at: None,
            held_until: None,
            last_finished_at: self.last_finished_at,
            last_error: None,
            last_filter_error: None,
            counters: self.counters.clone(),
            signs: Default::default(),
        };
        (self.adjust)(&mut stats);
        let resolved = self.subscription.clone();
        SubscriptionView {
            watch: Default::default(),
            name: "s".into(),
            resolved,
            declared: true,
            stats: stats.into(),
            stuck_for: None,
            last_restart: None,
            attach_failure: None,
        }
    }

    fn survey(&self) -> Survey {
        let state = TopicState { partitions: 6, published: self.published, ..TopicState::default() };
        let topic = TopicView {
            unlisted_subscriptions: 0,
            first_event_within: None,
            name: "t".into(),
            outbox: Default::default(),
            resolved: self.topic.clone(),
            declared: true,
            created_at: self.created_at,
            subscribed_at: Some(self.created_at),
            subscriptions: ["s".to_owned()].into(),
            state: Some(state),
            missing: false,
        };
        let mut survey = Survey { topics: vec![topic], subscriptions: vec![self.view()], ..Survey::default() };
        (self.adjust_survey)(&mut survey);
        survey
    }

    fn observe(&mut self) {
        let changes = self.monitor.observe(self.now, &self.survey());
        self.changes.extend(changes);
    }

    fn status(&self) -> SubscriptionStatus {
        self.monitor.subscription_status(self.now, &self.view())
    }

    fn codes(&self) -> Vec<String> {
        self.monitor.findings().into_iter().map(|finding| finding.code).collect()
    }

    #[track_caller]
    fn finding(&self, code: &str) -> Finding {
        let found = self.monitor.findings().into_iter().find(|finding| finding.code == code);
        found.unwrap_or_else(|| panic!("no {code} among {:?}", self.codes()))
    }

    /// Each raise (true) and clear (false) of one finding so far.
    fn story(&self, code: &str) -> Vec<bool> {
        self.changes.iter().filter(|change| change.finding.code == code).map(|change| change.active).collect()
    }

    #[track_caller]
    fn assert_loss_in(&self, seconds: f64) {
        let forecast = self.status().seconds_until_loss.expect("a forecast");
        assert!((forecast - seconds).abs() <= seconds * 0.03 + 0.2, "{forecast} for {seconds}");
    }
}
