//! One dispatcher on one topic, with a store that answers at once.

use std::time::Duration;

use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::dispatcher::{Control, Dispatcher, Outcome, Outgoing, TopicFacts};
use forebay_core::event::NewEvent;
use forebay_core::feed::Route;
use forebay_core::ledger::Ledger;
use forebay_core::settings::{Config, Mode};
use forebay_core::stats::Stats;
use forebay_core::time::Timestamp;
use forebay_lab::store::{Feed, Log};
use serde_json::Value;

pub struct Rig {
    pub now: Timestamp,
    pub dispatcher: Dispatcher,
    pub log: Log,
    pub feed: Feed,
    pub retention: Option<Duration>,
    /// Each request gets a route, by the subscription's `match`.
    pub is_routed: bool,
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn status(status: u16) -> DeliveryError {
    DeliveryError::new(Cause::Status, format!("HTTP {status}")).with_status(status)
}

pub fn rejected() -> Outcome {
    Outcome::Rejected { error: status(500), delay: None }
}

pub fn unavailable() -> Outcome {
    Outcome::Unavailable { error: DeliveryError::new(Cause::Refused, "refused"), delay: None }
}

/// An event's id is its place in the order of publishing, from 1.
pub fn ids(outgoing: &[Outgoing]) -> Vec<u64> {
    outgoing.iter().map(|outgoing| outgoing.event.id.parse().unwrap()).collect()
}

impl Rig {
    pub fn new(mode: Mode, mut keys: Value) -> Self {
        keys["topics"] = "t".into();
        let settings = Config::default().resolve_subscription("s", keys.as_object().unwrap()).unwrap().settings;
        let now = Timestamp::from_millis(1_000_000);
        let dispatcher = Dispatcher::new(now, settings, mode, Control::default(), 1);
        let mut rig = Self { now, dispatcher, log: Log::new(6), feed: Feed::new(1), retention: None, is_routed: false };
        rig.restart();
        rig
    }

    pub fn restart(&mut self) {
        let (old, now) = (&self.dispatcher, self.now);
        self.dispatcher = Dispatcher::new(now, old.settings().clone(), old.mode(), old.control(now), 1);
        self.dispatcher.add_feed("t");
        self.dispatcher
            .handle_topic_facts(0, TopicFacts { retention: self.retention, partitions: self.log.partitions });
        self.dispatcher.handle_attached(now, 0, self.feed.attach(&self.log));
        self.rest();
    }

    /// Answers every request.
    pub fn rest(&mut self) {
        self.dispatcher.handle_time(self.now);
        while let Some((_, mut request)) = self.dispatcher.poll_request(self.now) {
            request.reads.route = self.is_routed.then(|| self.route().into());
            self.dispatcher.handle_response(self.now, 0, self.feed.exchange(&self.log, request));
            self.dispatcher.handle_time(self.now);
        }
    }

    fn route(&self) -> Route {
        let (through, settings) = (self.log.extent().end, self.dispatcher.settings());
        let matches = (self.log.first()..through.seq).filter(|seq| settings.matches(self.log.get(*seq).unwrap()));
        Route { matches: matches.map(|seq| self.log.position(seq)).collect(), through, must_store: false }
    }

    /// Lets time pass, waking only when the dispatcher asks to be woken.
    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(deadline) = self.dispatcher.next_deadline(self.now).filter(|deadline| *deadline <= until) {
            self.now = deadline.max(self.now);
            self.rest();
        }
        self.now = until;
    }

    pub fn publish(&mut self, events: impl IntoIterator<Item = NewEvent>) {
        for event in events {
            self.log.append(self.now, event);
        }
        self.dispatcher.handle_extent(0, self.log.extent());
        self.rest();
    }

    pub fn publish_plain(&mut self, count: usize) {
        self.publish((0..count).map(|_| NewEvent::new("x")));
    }

    pub fn publish_keyed(&mut self, key: &str, count: usize) {
        self.publish((0..count).map(|_| NewEvent::new("x").with_key(key)));
    }

    pub fn push(&mut self) -> Vec<Outgoing> {
        self.rest();
        self.dispatcher.poll_push(self.now)
    }

    pub fn answer(&mut self, push: &[Outgoing], outcome: &Outcome) {
        self.dispatcher.handle_outcome(self.now, push[0].ack_id..push[0].ack_id + push.len() as u64, outcome, None);
        self.rest();
    }

    /// Answers pushes, one at a time, until there is none. Returns the ids in each.
    pub fn serve(&mut self, respond: impl Fn(&[u64]) -> Outcome) -> Vec<Vec<u64>> {
        let mut pushes = Vec::new();
        while let push @ [_, ..] = &*self.push() {
            self.answer(push, &respond(&ids(push)));
            pushes.push(ids(push));
        }
        pushes
    }

    pub fn pull(&mut self, max: usize) -> Vec<Outgoing> {
        self.dispatcher.handle_pull(self.now, max);
        self.rest();
        self.dispatcher.poll_pull(self.now, max, seconds(30))
    }

    pub fn stats(&self) -> Stats {
        self.dispatcher.stats(self.now)
    }

    pub fn ledger(&self) -> Ledger {
        self.stats().ledger
    }
}
