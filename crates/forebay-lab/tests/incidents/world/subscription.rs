//! The real dispatcher, between its topics and its consumer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::cause::Cause;
use forebay_core::diagnosis::{AttachFailure, SubscriptionView};
use forebay_core::dispatcher::{AckId, CommitPoint, Control, Dispatcher, FeedId, Outcome};
use forebay_core::event::EventId;
use forebay_core::feed::{Request, Seq};
use forebay_core::settings::{Mode, Resolved, Start, SubscriptionSettings};
use forebay_core::stats::State as Status;
use forebay_core::time::Timestamp;
use forebay_lab::failure;
use forebay_lab::store::Feed;

use super::consumer::{Consumer, REFUSAL_TIME};
use super::{Consumers, Topics};
use crate::state::State;

/// As on the server, a pull that could be fuller waits for this many responses of the back end.
const FILL_RESPONSES: u32 = 2;

/// One of its topics.
struct Place {
    topic: String,
    feed: Feed,
    is_attached: bool,
    /// The request that the back end is committing, and when it is done.
    commit: Option<(Timestamp, Request)>,
}

enum Answer {
    Push(Range<AckId>, Outcome),
    Receipts(Vec<(AckId, Outcome)>),
}

pub struct Subscription {
    name: Arc<str>,
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
    pub dispatcher: Dispatcher,
    /// Its target's host, or else its own name.
    pub consumer: String,
    places: Vec<Place>,
    /// By when each is due, with the consumer that works on it.
    answers: BTreeMap<(Timestamp, AckId), (String, Answer)>,
    attach_failure: Option<AttachFailure>,
    is_paused: bool,
    pullers: usize,
    /// The responses that the next pull has waited for.
    responses: u32,
}

fn mode_of(settings: &SubscriptionSettings) -> Mode {
    if settings.target.is_some() { Mode::Push } else { Mode::Pull }
}

impl Subscription {
    pub fn new(now: Timestamp, name: &str, resolved: &Resolved<SubscriptionSettings>, seed: u64) -> Self {
        let settings = &resolved.settings;
        Self {
            name: name.into(),
            resolved: resolved.clone().into(),
            dispatcher: Dispatcher::new(now, settings.clone(), mode_of(settings), Control::default(), seed),
            consumer: String::new(),
            places: Vec::new(),
            answers: BTreeMap::new(),
            attach_failure: None,
            is_paused: false,
            pullers: 0,
            responses: 0,
        }
    }

    /// Takes new settings. It must then [`Self::follow`] the world.
    pub fn configure(&mut self, now: Timestamp, resolved: Resolved<SubscriptionSettings>) {
        if *self.resolved == resolved {
            return;
        }
        self.dispatcher.configure(now, resolved.settings.clone(), mode_of(&resolved.settings));
        self.resolved = resolved.into();
    }

    /// Attaches, detaches, pauses and resumes as the state of the world has it.
    pub fn follow(&mut self, now: Timestamp, state: &State, topics: &Topics) {
        let resolved = self.resolved.clone();
        let settings = &resolved.settings;
        let host = settings.target.as_ref().and_then(|url| url.expose().split('/').nth(2));
        self.consumer = host.unwrap_or(&self.name).into();
        self.dispatcher.set_orphaned(!state.subscriptions.contains_key(&*self.name));
        self.dispatcher.set_draining(state.drained);
        let is_paused = state.paused.get(&*self.name) == Some(&true);
        match (std::mem::replace(&mut self.is_paused, is_paused), is_paused) {
            (false, true) => self.dispatcher.pause(),
            (true, false) => self.dispatcher.resume(now),
            _ => {}
        }
        for topic in &settings.topics {
            if self.places.iter().all(|place| place.topic != *topic) {
                let log = &topics[topic].log;
                let feed = Feed::new(if settings.start == Start::Latest { log.extent().end.seq } else { log.first() });
                self.dispatcher.add_feed(topic);
                self.places.push(Place { topic: topic.clone(), feed, is_attached: false, commit: None });
            }
        }
        self.attach_failure = None;
        for id in 0..self.places.len() {
            let name = self.places[id].topic.clone();
            let (topic, is_wanted) = (&topics[&name], settings.topics.contains(&name));
            let refusal = state.brokers.get(topic.backend()).and_then(|broker| broker.refuses.get(&*self.name));
            let lack = topic.is_missing.then(|| format!("the topic {name} does not exist at the broker"));
            let failure = state.outage(topic.backend()).or(refusal).cloned().or(lack);
            self.dispatcher.handle_topic_facts(id, topic.facts());
            if failure.is_some() || !is_wanted {
                self.detach(now, id);
            } else if !std::mem::replace(&mut self.places[id].is_attached, true) {
                self.dispatcher.handle_attached(now, id, self.places[id].feed.attach(&topic.log));
            }
            self.dispatcher.set_hidden(id, !is_wanted);
            if let Some(reason) = failure.filter(|_| is_wanted) {
                self.attach_failure = Some(AttachFailure { topic: name, reason });
            }
        }
    }

    fn detach(&mut self, now: Timestamp, id: FeedId) {
        (self.places[id].is_attached, self.places[id].commit) = (false, None);
        self.dispatcher.handle_detached(now, id);
    }

    /// Does all that happens now.
    pub fn act(&mut self, now: Timestamp, topics: &Topics, consumers: &mut Consumers) {
        while let Some(due) = self.answers.first_entry().filter(|answer| answer.key().0 <= now) {
            let (consumer, answer) = due.remove();
            consumers.entry(consumer).and_modify(|consumer| consumer.busy = consumer.busy.saturating_sub(1));
            match answer {
                Answer::Push(ack_ids, outcome) => self.dispatcher.handle_outcome(now, ack_ids, &outcome, None),
                Answer::Receipts(receipts) => receipts.iter().for_each(|(ack_id, outcome)| {
                    self.dispatcher.handle_receipt(now, *ack_id, outcome, &mut CommitPoint::default());
                }),
            }
        }
        for (id, place) in self.places.iter().enumerate() {
            self.dispatcher.handle_extent(id, topics[&place.topic].log.extent());
        }
        loop {
            self.dispatcher.handle_time(now);
            match (self.dispatcher.mode(), consumers.get_mut(&self.consumer)) {
                (Mode::Push, consumer) => self.push(now, topics, consumer),
                (_, Some(consumer)) => self.pull(now, topics, consumer),
                (_, None) => self.dispatcher.set_pulls_waiting(now, false),
            }
            if !self.exchange(now, topics) {
                return;
            }
        }
    }

    fn push(&mut self, now: Timestamp, topics: &Topics, mut consumer: Option<&mut Consumer>) {
        while let events @ [first, ..] = &self.dispatcher.poll_push(now)[..] {
            let (time, outcome) = match &mut consumer {
                Some(consumer) => consumer.push(now, events, &self.resolved.settings, topics),
                None => (REFUSAL_TIME, failure::outcome(failure::error(Cause::Dns, 0))),
            };
            consumer.iter_mut().for_each(|consumer| consumer.busy += 1);
            let answer = Answer::Push(first.ack_id..first.ack_id + events.len() as u64, outcome);
            self.answers.insert((now + time, first.ack_id), (self.consumer.clone(), answer));
        }
    }

    fn pull(&mut self, now: Timestamp, topics: &Topics, consumer: &mut Consumer) {
        let is_turned_away = consumer.settings.denied.is_some() || self.dispatcher.state() == Status::Expired;
        self.pullers = if is_turned_away { 0 } else { consumer.settings.pullers };
        let (max, lease) = (self.resolved.settings.batch_size as usize, self.resolved.settings.timeout);
        while self.answers.len() < self.pullers {
            self.dispatcher.handle_pull(now, max);
            self.start_requests(now, topics);
            if self.responses < FILL_RESPONSES && self.dispatcher.ready() < max && self.dispatcher.expects_events(true)
            {
                break;
            }
            let events = self.dispatcher.poll_pull(now, max, lease);
            let Some(first) = events.first() else { break };
            self.responses = 0;
            let (time, outcomes) = consumer.work(now, &events, topics);
            consumer.busy += 1;
            let receipts = events.iter().zip(outcomes).filter_map(|(event, outcome)| Some((event.ack_id, outcome?)));
            let answer = Answer::Receipts(receipts.collect());
            self.answers.insert((now + time, first.ack_id), (self.consumer.clone(), answer));
        }
        self.dispatcher.set_pulls_waiting(now, self.answers.len() < self.pullers);
    }

    fn start_requests(&mut self, now: Timestamp, topics: &Topics) {
        while let Some((id, request)) = self.dispatcher.poll_request(now) {
            let place = &mut self.places[id];
            let takes = if request.changes.is_empty() { Duration::ZERO } else { topics[&place.topic].commit_time };
            place.commit = Some((now + takes, request));
        }
    }

    /// Says whether a request has been answered.
    fn exchange(&mut self, now: Timestamp, topics: &Topics) -> bool {
        self.start_requests(now, topics);
        let is_pull_waiting = self.answers.len() < self.pullers;
        let mut answered = false;
        for (id, place) in self.places.iter_mut().enumerate() {
            if let Some((_, request)) = place.commit.take_if(|(done_at, _)| *done_at <= now) {
                self.dispatcher.handle_response(now, id, place.feed.exchange(&topics[&place.topic].log, request));
                self.responses += u32::from(is_pull_waiting);
                answered = true;
            }
        }
        answered
    }

    pub fn next_at(&self, now: Timestamp) -> Timestamp {
        let commits = self.places.iter().filter_map(|place| Some(place.commit.as_ref()?.0));
        let answer = self.answers.keys().next().map(|(at, _)| *at);
        commits.chain(answer).chain(self.dispatcher.next_deadline(now)).min().unwrap_or(Timestamp::MAX)
    }

    /// The topic must keep everything from here on.
    pub fn unfinished_from(&self, topic: &str) -> Option<Seq> {
        self.places.iter().find(|place| place.topic == topic).map(|place| place.feed.unfinished_from())
    }

    /// Every topic numbers its events from 1, so the feed is the one that this event holds up.
    pub fn park(&mut self, now: Timestamp, id: &EventId) {
        let feeds = self.dispatcher.stats(now).feeds;
        let blocked = feeds.iter().find(|feed| feed.blocker.as_ref().is_some_and(|blocker| blocker.id == *id));
        let feed = blocked.and_then(|feed| self.places.iter().position(|place| place.topic == feed.topic));
        self.dispatcher.locate(feed.unwrap_or(0), id.clone(), true, 0);
    }

    pub fn redrive(&mut self, now: Timestamp) {
        for (id, place) in self.places.iter_mut().enumerate() {
            place.feed.redrive(now);
            self.dispatcher.refresh(id, &mut CommitPoint::default());
        }
    }

    pub fn view(&self, now: Timestamp) -> SubscriptionView {
        SubscriptionView {
            watch: Default::default(),
            name: self.name.clone(),
            resolved: self.resolved.clone(),
            declared: true,
            stats: self.dispatcher.stats(now).into(),
            stuck_for: None,
            last_restart: None,
            attach_failure: self.attach_failure.clone(),
        }
    }
}
