//! The dispatcher between a store and a consumer that both take their time, and the checks made after each step.

use std::time::Duration;

use fastrand::Rng;
use forebay_core::dispatcher::{Control, Dispatcher, FeedId, Outcome, Outgoing, TopicFacts};
use forebay_core::feed::{Change, Request, Response};
use forebay_core::ledger::Ledger;
use forebay_core::order::OrderBy;
use forebay_core::settings::{Mode, Overflow, SubscriptionSettings};
use forebay_core::time::Timestamp;

use super::model::{AllowedLosses, Model, ordered_with, seq_of};
use super::plan::{SeedSettings, pick};
use super::steps::Step;
use super::{Checked, Coverage, Sabotage, ensure};
use crate::store::{Feed, Log};

/// Requests at one instant, beyond which the dispatcher is going round in circles.
const REQUESTS_MAX: u32 = 50_000;
const WINDOW_BYTES_MAX: u64 = 200 << 20;
/// The dispatcher may be this late in counting what has met its deadline.
const SWEEP_SLACK: Duration = Duration::from_millis(200);

/// Where a feed's one request is.
#[derive(Default)]
pub(super) enum RequestState {
    #[default]
    Idle,
    Sent(Box<Request>),
    Answered(Box<Response>),
}

pub(super) struct Topic {
    pub log: Log,
    pub feed: Feed,
    /// What a crash would leave, if the store did not sync.
    pub synced: Feed,
    pub request_state: RequestState,
    pub model: Model,
    /// The dispatcher has yet to hear of a redrive.
    pub is_behind: bool,
}

/// A push, or one leased event.
pub(super) struct Delivery {
    pub outgoing: Vec<Outgoing>,
    pub lease_ends: Option<Timestamp>,
}

pub(super) struct World {
    pub random: Rng,
    pub plan: SeedSettings,
    pub settings: SubscriptionSettings,
    pub allowed_losses: AllowedLosses,
    pub now: Timestamp,
    pub step: u64,
    pub topics: Vec<Topic>,
    pub dispatcher: Dispatcher,
    pub deliveries: Vec<Delivery>,
    pub sabotage: Option<Sabotage>,
    pub coverage: Coverage,
    pub verbose: bool,
    has_reloads: bool,
}

pub(super) fn feed_of(outgoing: &Outgoing) -> FeedId {
    outgoing.topic.parse().expect("a topic here is named by its index")
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>, verbose: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let plan = SeedSettings::new(&mut random);
        let settings = plan.settings(&mut random);
        let now = Timestamp::from_millis(1_000_000);
        let topic = |_| {
            let (log, feed) = (Log::new(2), Feed::new(1));
            Topic {
                log,
                synced: feed.clone(),
                feed,
                request_state: RequestState::Idle,
                model: Model::default(),
                is_behind: false,
            }
        };
        Self {
            topics: (0..plan.topics).map(topic).collect(),
            dispatcher: Dispatcher::new(now, settings.clone(), plan.mode, Control::default(), seed),
            has_reloads: plan.mix.contains(&Step::Reload),
            random,
            plan,
            settings,
            allowed_losses: AllowedLosses::default(),
            now,
            step: 0,
            deliveries: Vec::new(),
            sabotage,
            coverage: Coverage::default(),
            verbose,
        }
    }

    pub fn run(&mut self) -> Checked {
        if self.verbose {
            println!("{:?}\n{:?}", self.plan, self.settings);
        }
        self.allowed_losses.extend(&self.settings, self.plan.retention);
        self.restart(Control::default());
        while self.step < self.plan.steps {
            self.step += 1;
            let step = pick(&mut self.random, &self.plan.mix);
            self.take(step)?;
            self.drive()?;
            if self.verbose {
                println!("{} {} {step:?} {:?}", self.step, self.now, self.dispatcher.stats(self.now).ledger);
            }
            self.check()?;
        }
        self.heal()
    }

    /// The settings as the dispatcher is told them.
    pub fn told_settings(&self) -> SubscriptionSettings {
        let mut settings = self.settings.clone();
        if self.sabotage == Some(Sabotage::Order) {
            settings.order_by = OrderBy::None;
        }
        settings
    }

    pub fn restart(&mut self, control: Control) {
        self.dispatcher = Dispatcher::new(self.now, self.told_settings(), self.plan.mode, control, self.random.u64(..));
        self.dispatcher.set_ack_delay(self.plan.ack_delay);
        self.deliveries.clear();
        self.share_memory(false);
        for id in 0..self.topics.len() {
            self.dispatcher.add_feed(&id.to_string());
            self.attach(id);
        }
    }

    pub fn attach(&mut self, id: FeedId) {
        let topic = &mut self.topics[id];
        (topic.request_state, topic.is_behind) = (RequestState::Idle, false);
        if self.allowed_losses.is_fickle() {
            topic.model.forget_order();
        }
        self.dispatcher
            .handle_topic_facts(id, TopicFacts { retention: self.plan.retention, partitions: topic.log.partitions });
        self.dispatcher.handle_attached(self.now, id, topic.feed.attach(&topic.log));
        self.deliveries.retain(|delivery| delivery.lease_ends.is_none() || feed_of(&delivery.outgoing[0]) != id);
    }

    /// What the real driver does after each input.
    pub fn drive(&mut self) -> Checked {
        self.dispatcher.handle_time(self.now);
        loop {
            let outgoing = self.dispatcher.poll_push(self.now);
            if outgoing.is_empty() {
                break;
            }
            self.receive(outgoing, None)?;
        }
        while let Some((id, request)) = self.dispatcher.poll_request(self.now) {
            ensure!(matches!(self.topics[id].request_state, RequestState::Idle), "feed {id} has two requests at once");
            if self.verbose {
                println!("  feed {id}: {} changes, {:?}", request.changes.len(), request.reads);
            }
            self.topics[id].request_state = RequestState::Sent(Box::new(request));
        }
        while self.dispatcher.poll_located().is_some() {}
        let deadline = self.dispatcher.next_deadline(self.now);
        ensure!(deadline.is_none_or(|at| at > self.now), "the next deadline has passed, so a driver would spin");
        Ok(())
    }

    /// The consumer gets events.
    pub fn receive(&mut self, outgoing: Vec<Outgoing>, lease_ends: Option<Timestamp>) -> Checked {
        let (now, may_batch) = (self.now, self.may_batch());
        self.deliveries.retain(|delivery| delivery.lease_ends.is_none_or(|ends| ends > now));
        for (index, sent) in outgoing.iter().enumerate() {
            let owned = self.deliveries.iter().flat_map(|delivery| &delivery.outgoing);
            if let Some(other) = self.overlapping(sent, owned.chain(&outgoing[..index])) {
                return Err(format!("order: events {} and {} are in flight together", other.event.id, sent.event.id));
            }
            if self.verbose {
                println!("  feed {}: event {} goes out", sent.topic, sent.event.id);
            }
            let (event, model) = (&sent.event, &mut self.topics[feed_of(sent)].model);
            let is_rejected = self.settings.filter.is_some() && event.attributes.contains_key("noise");
            let is_redriven = model.redriven.contains(&seq_of(event));
            ensure!(is_redriven || !is_rejected, "event {} was handed out, though the filter rejects it", event.id);
            let due = event.deliver_at.unwrap_or(event.published_at);
            let by_age = self.settings.max_backlog_age.map(|age| due + age);
            let deadline =
                self.plan.retention.map(|retention| event.published_at + retention).into_iter().chain(by_age).min();
            // Half of a rejected batch counts as still in flight.
            let may_be_late = is_redriven || may_batch;
            ensure!(is_redriven || due <= now, "event {} was handed out before it was due", event.id);
            ensure!(
                may_be_late || deadline.is_none_or(|at| now < at),
                "event {} was handed out past its deadline",
                event.id
            );
            model.hand_out(&self.settings.order_by, event)?;
        }
        self.coverage.handed_out += outgoing.len() as u64;
        let delivery = |outgoing| Delivery { outgoing, lease_ends };
        match lease_ends {
            Some(_) => self.deliveries.extend(outgoing.into_iter().map(|outgoing| delivery(vec![outgoing]))),
            None => self.deliveries.push(delivery(outgoing)),
        }
        let limit = self.settings.concurrency_for(self.plan.mode) as usize;
        ensure!(
            self.deliveries.len() <= limit,
            "bounds: {} are in flight, over a concurrency of {limit}",
            self.deliveries.len()
        );
        Ok(())
    }

    /// The first of `others` that must not be in flight together with `one`.
    fn overlapping<'a>(&self, one: &Outgoing, others: impl Iterator<Item = &'a Outgoing>) -> Option<&'a Outgoing> {
        let (model, order_by) = (&self.topics[feed_of(one)].model, &self.settings.order_by);
        if *order_by == OrderBy::None {
            return None;
        }
        let (shares_value, shares_key) = (ordered_with(order_by, &one.event), ordered_with(&OrderBy::Key, &one.event));
        others.filter(|other| shares_value(&other.event) && one.topic == other.topic).find(|other| {
            let follows_key = *order_by == OrderBy::Partition
                && (model.is_late_joiner(&one.event) || model.is_late_joiner(&other.event));
            // Parking an event frees its key, even while a try of it is still out.
            !model.parked.contains(&seq_of(&other.event)) && (!follows_key || shares_key(&other.event))
        })
    }

    /// The store commits a feed's request, or its answer arrives.
    pub fn advance_request(&mut self, id: FeedId) -> Checked {
        match std::mem::take(&mut self.topics[id].request_state) {
            RequestState::Idle => {}
            RequestState::Sent(request) => {
                self.topics[id].request_state = RequestState::Answered(Box::new(self.commit(id, *request)?))
            }
            RequestState::Answered(response) => {
                self.topics[id].is_behind = false;
                self.dispatcher.handle_response(self.now, id, *response);
            }
        }
        Ok(())
    }

    pub fn commit(&mut self, id: FeedId, request: Request) -> Result<Response, String> {
        let topic = &mut self.topics[id];
        for change in &request.changes {
            topic.model.commit(self.now, &self.allowed_losses, change)?;
            self.coverage.shelved += u64::from(matches!(change, Change::Shelve(_)));
            self.coverage.dead += u64::from(matches!(change, Change::DeadLetter { .. }));
        }
        self.coverage.lost += request.losses.iter().map(|loss| loss.count).sum::<u64>();
        let mut response = topic.feed.exchange(&topic.log, request);
        if self.sabotage == Some(Sabotage::Ledger) {
            response.status.tally.dead = response.status.tally.dead.saturating_sub(1);
        }
        Ok(response)
    }

    /// Comes to rest, and checks that nothing outlives its deadline by more than the dispatcher's next sweep.
    pub fn settle(&mut self) -> Checked {
        self.rest()?;
        let Some(life) = self.plan.retention.into_iter().chain(self.settings.max_backlog_age).min() else {
            return Ok(());
        };
        let asked_at = self.now;
        let overdue = |world: &Self| {
            let old: usize = world.topics.iter().map(|topic| topic.model.older_than(asked_at, life)).sum();
            match old.saturating_sub(world.dispatcher.in_flight()) as u64 {
                0 => 0,
                old => old.saturating_sub(world.unsettled_max(&world.dispatcher.stats(world.now).ledger)),
            }
        };
        while overdue(self) > 0 {
            let next = self.dispatcher.next_deadline(self.now).filter(|at| *at <= asked_at + SWEEP_SLACK);
            self.now = next.ok_or_else(|| format!("bounds: {} events wait past their deadline", overdue(self)))?;
            self.rest()?;
        }
        Ok(())
    }

    /// Lets the store answer until the dispatcher has nothing more to ask.
    fn rest(&mut self) -> Checked {
        for _ in 0..REQUESTS_MAX {
            self.drive()?;
            if self.topics.iter().all(|topic| matches!(topic.request_state, RequestState::Idle)) {
                return self.check_at_rest();
            }
            (0..self.topics.len()).try_for_each(|id| self.advance_request(id))?;
        }
        Err("the dispatcher never stops making requests".into())
    }

    /// Returns the ledger that it has checked.
    fn check(&self) -> Result<Ledger, String> {
        let stats = self.dispatcher.stats(self.now);
        for (topic, feed) in self.topics.iter().zip(&stats.feeds) {
            topic.model.check_ledger(
                &feed.ledger,
                !topic.is_behind && !matches!(topic.request_state, RequestState::Answered(_)),
            )?;
            let recorded: u64 = feed.losses.iter().map(|loss| loss.count).sum();
            ensure!(recorded == feed.ledger.lost, "ledger: {} were lost, and {recorded} recorded", feed.ledger.lost);
        }
        let window = self.dispatcher.window();
        // An allowance can be passed by an event from each kind of read.
        let bytes_max = self.plan.scarce_memory.map_or(WINDOW_BYTES_MAX, |most| 2 * most + (8 << 20));
        ensure!(window.bytes <= bytes_max && window.events <= 10_000, "bounds: {window:?} are in memory");
        Ok(stats.ledger)
    }

    /// What holds once the dispatcher has seen everything.
    fn check_at_rest(&self) -> Checked {
        let ledger = self.check()?;
        let delayed: u64 = self.topics.iter().map(|topic| topic.model.delayed(self.now)).sum();
        let is_redriven = self.topics.iter().any(|topic| !topic.model.redriven.is_empty());
        ensure!(
            is_redriven || ledger.delayed == delayed,
            "ledger: {delayed} events are delayed, but it says {ledger:?}"
        );
        let in_flight = self.dispatcher.in_flight() as u64 + self.unsettled_max(&ledger);
        if let Some(max) = self.settings.max_backlog.filter(|_| self.settings.overflow == Overflow::DropOldest) {
            ensure!(ledger.backlog() <= max.max(in_flight), "bounds: {ledger:?} is over a max_backlog of {max}");
        }
        Ok(())
    }

    /// The most events that can wait in halves of rejected batches, or for their acks to be sent.
    fn unsettled_max(&self, ledger: &Ledger) -> u64 {
        let may_wait = (self.plan.mode == Mode::Push && self.may_batch()) || !self.plan.ack_delay.is_zero();
        if may_wait { ledger.pending } else { 0 }
    }

    /// Under the present settings or earlier ones.
    fn may_batch(&self) -> bool {
        self.settings.push_batch > 1 || self.has_reloads
    }

    /// The faults stop, and the consumer takes everything. Only the dispatcher's own deadlines move the clock.
    fn heal(&mut self) -> Checked {
        self.dispatcher.resume(self.now);
        self.share_memory(true);
        let backlog = |world: &Self| world.topics.iter().map(|topic| topic.model.backlog()).sum::<u64>();
        for _ in 0..1000 + 20 * backlog(self) {
            self.step += 1;
            let handed_out = self.coverage.handed_out;
            self.pull(64, Duration::from_secs(30))?;
            self.dispatcher.set_pulls_waiting(self.now, true);
            self.drive()?;
            (0..self.topics.len()).try_for_each(|id| self.advance_request(id))?;
            let is_busy = !self.deliveries.is_empty() || self.coverage.handed_out > handed_out;
            while let Some(delivery) = self.deliveries.pop() {
                self.answer(delivery, &Outcome::ACK);
            }
            self.drive()?;
            if self.dispatcher.control(self.now).disabled.is_some() {
                self.dispatcher.resume(self.now);
                continue;
            } else if is_busy || self.topics.iter().any(|topic| !matches!(topic.request_state, RequestState::Idle)) {
                continue;
            } else if backlog(self) == 0 {
                return self.check_at_rest();
            }
            self.pull(64, Duration::from_secs(30))?;
            if self.deliveries.is_empty() {
                let stuck = || format!("the backlog does not drain: {:?}", self.dispatcher.stats(self.now));
                self.now = self.dispatcher.next_deadline(self.now).ok_or_else(stuck)?;
            }
        }
        Err(format!("the backlog drains too slowly: {:?}", self.dispatcher.stats(self.now)))
    }
}
