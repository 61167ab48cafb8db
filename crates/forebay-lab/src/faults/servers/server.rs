//! One run of one server: the real ownership, attachment and dispatcher machines, driven as the library drives them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::attachment::{self, Attachments, Hold, TopicLocation};
use forebay_core::capability::BackendKind;
use forebay_core::dispatcher::{AckId, CommitPoint, Control, Dispatcher, Outcome};
use forebay_core::feed::Seq;
use forebay_core::ownership::{ANNOUNCE_GAP, Action, ClaimAnswer, HAND_OVER_WAIT, Owner, Ownership};
use forebay_core::settings::{Mode, SubscriptionSettings};
use forebay_core::time::Timestamp;

use super::Coverage;
use super::broker::{Answer, Broker, Call, Lease, Simulated};
use crate::faults::{Checked, ensure};

const RENEWAL_GAP: Duration = Duration::from_secs(2);

/// A step of a hand-over or a stop that waits for the subscription.
enum Waiting {
    ForIdle { until: Timestamp },
    ForDetach(Rc<Lease>),
}

struct Subscription {
    name: Arc<str>,
    dispatcher: Dispatcher,
    attachments: Attachments<Simulated>,
    /// The broker of each feed.
    brokers: Vec<usize>,
    /// By broker.
    waiting: BTreeMap<usize, Waiting>,
    /// Each event that the consumer has, with its broker and when the consumer answers.
    with_consumer: Vec<(AckId, usize, Seq, Timestamp)>,
    /// Acks of pulled events whose caller waits for the commit.
    unconfirmed: Vec<(CommitPoint, usize, Seq)>,
}

/// What a server has of the world during one turn.
pub struct Turn<'a> {
    pub now: Timestamp,
    pub brokers: &'a [Broker],
    pub random: &'a mut fastrand::Rng,
    pub coverage: &'a mut Coverage,
    /// The longest that the consumer takes.
    pub consumer_time: Duration,
    /// Off only to show that the checks can fail.
    pub checks_leases: bool,
    /// Each with its broker.
    pub calls: Vec<(usize, Call)>,
}

pub struct Server {
    url: String,
    /// By broker.
    ownerships: Vec<Ownership<Rc<Lease>>>,
    subscriptions: Vec<Subscription>,
    /// Every lease that it has been granted and renews.
    pub leases: Vec<Rc<Lease>>,
    /// By broker; `None` while an announcement is under way.
    announce_at: Vec<Option<Timestamp>>,
    renew_at: Timestamp,
    is_stopping: bool,
}

/// Of a broker's back end, and of its topic.
fn name_of(broker: usize) -> Arc<str> {
    broker.to_string().into()
}

impl Server {
    /// `reads` has each subscription's brokers. A server of an earlier release treats each broker by itself.
    pub fn start(
        now: Timestamp,
        url: &str,
        brokers: usize,
        reads: &[Vec<usize>],
        is_earlier_release: bool,
        seed: u64,
    ) -> Self {
        let mut ownerships: Vec<_> = (0..brokers).map(|_| Ownership::new(url)).collect();
        let subscription = |(index, brokers): (usize, &Vec<usize>)| {
            let mode = if index.is_multiple_of(2) { Mode::Push } else { Mode::Pull };
            let mut settings = SubscriptionSettings::default();
            settings.concurrency = Some(4);
            let mut dispatcher = Dispatcher::new(now, settings, mode, Control::default(), seed);
            dispatcher.set_ack_delay(Duration::from_millis(300));
            let mut attachments = Attachments::default();
            let name: Arc<str> = index.to_string().into();
            let backends: Vec<_> = brokers.iter().copied().map(name_of).collect();
            for (broker, backend) in brokers.iter().zip(&backends) {
                let location =
                    TopicLocation { topic: backend.clone(), backend: backend.clone(), kind: BackendKind::Redis };
                attachments.add_feed(&mut dispatcher, location);
                if !is_earlier_release {
                    ownerships[*broker].link(&name, backend, &backends);
                }
                ownerships[*broker].add(now, &name, true);
            }
            Subscription {
                name,
                dispatcher,
                attachments,
                brokers: brokers.clone(),
                waiting: BTreeMap::new(),
                with_consumer: Vec::new(),
                unconfirmed: Vec::new(),
            }
        };
        let subscriptions = reads.iter().enumerate().map(subscription).collect();
        let (url, announce_at) = (url.into(), vec![Some(now); brokers]);
        Self { url, ownerships, subscriptions, leases: Vec::new(), announce_at, renew_at: now, is_stopping: false }
    }

    pub fn drain(&mut self) {
        self.ownerships.iter_mut().for_each(|ownership| ownership.set_draining(true));
        self.subscriptions.iter_mut().for_each(|each| each.attachments.hold(&mut each.dispatcher, Hold::Draining));
    }

    pub fn stop(&mut self) {
        self.drain();
        self.is_stopping = true;
        for ownership in &mut self.ownerships {
            self.subscriptions.iter().for_each(|each| ownership.remove(&each.name));
        }
    }

    pub fn has_stopped(&self) -> bool {
        let is_kept = |each: &Subscription| self.ownerships.iter().any(|ownership| ownership.contains(&each.name));
        self.is_stopping && !self.subscriptions.iter().any(is_kept)
    }

    pub fn take_turn(&mut self, turn: &mut Turn, answers: Vec<(usize, Answer)>) -> Checked {
        let now = turn.now;
        for each in &mut self.subscriptions {
            for (feed, broker) in each.brokers.iter().enumerate() {
                each.dispatcher.handle_extent(feed, turn.brokers[*broker].log.extent());
            }
            each.dispatcher.handle_time(now);
        }
        answers.into_iter().for_each(|(broker, answer)| self.take_answer(turn, broker, answer));
        turn.coverage.lapses += self.leases.extract_if(.., |lease| !lease.is_valid(now)).count() as u64;
        if self.renew_at <= now {
            self.renew_at = now + RENEWAL_GAP;
            turn.calls.extend(self.leases.iter().map(|lease| (lease.broker, Call::Renew(lease.clone()))));
        }
        for broker in 0..self.ownerships.len() {
            if self.announce_at[broker].take_if(|at| *at <= now).is_some() {
                turn.calls.push((broker, Call::Announce(self.ownerships[broker].offered())));
            }
            while let Some(change) = self.ownerships[broker].poll_standing() {
                let others = self.ownerships.iter_mut().enumerate().filter(|(other, _)| *other != broker);
                others.for_each(|(_, ownership)| ownership.handle_standing(now, change.clone()));
            }
            while let Some((name, action)) = self.ownerships[broker].poll_action() {
                self.start_action(
                    turn,
                    broker,
                    name.parse().expect("a subscription here is named by its index"),
                    action,
                );
            }
        }
        for index in 0..self.subscriptions.len() {
            self.subscriptions[index].take_turn(turn, index, &self.url)?;
            (0..self.ownerships.len()).try_for_each(|broker| self.end_wait(turn, broker, index))?;
        }
        Ok(())
    }

    fn take_answer(&mut self, turn: &mut Turn, broker: usize, answer: Answer) {
        let (now, ownership) = (turn.now, &mut self.ownerships[broker]);
        match answer {
            Answer::Peers(peers) => {
                ownership.handle_peers(now, &peers, |lease| lease.is_valid(now));
                self.announce_at[broker] = Some(now + ANNOUNCE_GAP);
            }
            Answer::Claim(index, answer) => {
                if let ClaimAnswer::Granted(lease) = &answer {
                    self.leases.push(lease.clone());
                }
                ownership.handle_claim(now, &self.subscriptions[index].name, answer);
            }
            Answer::Renewal(lease, sent_at) => sent_at.into_iter().for_each(|sent_at| lease.confirm(now, sent_at)),
            Answer::Released(index) => {
                let each = &mut self.subscriptions[index];
                each.attachments.lift(&mut each.dispatcher, &Hold::Releasing(name_of(broker)));
                ownership.handle_released(now, &each.name);
            }
            Answer::Feed(index, completion) => {
                let each = &mut self.subscriptions[index];
                let feed = each.feed_at(broker);
                turn.coverage.fenced +=
                    u64::from(!each.attachments.handle_completion(now, &mut each.dispatcher, feed, completion));
            }
        }
    }

    fn start_action(&mut self, turn: &mut Turn, broker: usize, index: usize, action: Action<Rc<Lease>>) {
        let Subscription { dispatcher, attachments, waiting, .. } = &mut self.subscriptions[index];
        let backend = name_of(broker);
        match action {
            Action::Claim => turn.calls.push((broker, Call::Claim(index))),
            Action::SetOwner(Owner::Here(lease)) => attachments.set_lease(turn.now, dispatcher, &backend, Some(lease)),
            Action::SetOwner(Owner::Elsewhere(_)) => {}
            Action::Drain => {
                attachments.hold(dispatcher, Hold::HandingOver(backend));
                waiting.insert(broker, Waiting::ForIdle { until: turn.now + HAND_OVER_WAIT });
            }
            Action::Resume => attachments.lift(dispatcher, &Hold::HandingOver(backend)),
            Action::Release(lease) => {
                attachments.hold(dispatcher, Hold::Releasing(backend));
                waiting.insert(broker, Waiting::ForDetach(lease));
            }
        }
    }

    fn end_wait(&mut self, turn: &mut Turn, broker: usize, index: usize) -> Checked {
        let each = &mut self.subscriptions[index];
        let is_idle = each.dispatcher.in_flight() == 0;
        let is_over = |waiting: &Waiting| match waiting {
            Waiting::ForIdle { until } => is_idle || *until <= turn.now,
            Waiting::ForDetach(_) => each.attachments.is_steady(false),
        };
        let is_over = each.waiting.get(&broker).is_some_and(is_over);
        match is_over.then(|| each.waiting.remove(&broker)).flatten() {
            Some(Waiting::ForIdle { .. }) => {
                *if is_idle { &mut turn.coverage.hand_overs } else { &mut turn.coverage.hand_overs_put_off } += 1;
                self.ownerships[broker].handle_drained(turn.now, &each.name, is_idle);
            }
            Some(Waiting::ForDetach(lease)) => {
                let is_attached = each.dispatcher.stats(turn.now).feeds[each.feed_at(broker)].attached;
                ensure!(!is_attached, "owner: {} releases subscription {index} with its feed attached", self.url);
                each.attachments.set_lease(turn.now, &mut each.dispatcher, &name_of(broker), None);
                self.leases.retain(|held| !Rc::ptr_eq(held, &lease));
                lease.give_up();
                turn.calls.push((broker, Call::Release(lease)));
            }
            None => {}
        }
        Ok(())
    }
}

impl Subscription {
    fn feed_at(&self, broker: usize) -> usize {
        self.brokers.iter().position(|read| *read == broker).expect("only its own brokers answer it")
    }

    fn take_turn(&mut self, turn: &mut Turn, index: usize, url: &str) -> Checked {
        let (now, all_brokers) = (turn.now, turn.brokers);
        let group = |broker: usize| &all_brokers[broker].groups[index];
        let Self { dispatcher, attachments, brokers, with_consumer, unconfirmed, .. } = self;
        for (ack_id, broker, seq, _) in with_consumer.extract_if(.., |(.., ends)| *ends <= now) {
            let mut point = CommitPoint::default();
            if dispatcher.mode() == Mode::Push {
                dispatcher.handle_outcome(now, ack_id..ack_id + 1, &Outcome::ACK, None);
            } else if dispatcher.handle_receipt(now, ack_id, &Outcome::ACK, &mut point) {
                unconfirmed.push((point, broker, seq));
            }
        }
        attachments.check_leases(now, dispatcher, |lease| lease.is_valid(now) || !turn.checks_leases);
        dispatcher.handle_time(now);

        let mut outgoing: Vec<_> = std::iter::from_fn(|| dispatcher.poll_push(now).pop()).collect();
        if dispatcher.mode() == Mode::Pull {
            dispatcher.handle_pull(now, 4);
            outgoing = dispatcher.poll_pull(now, 4, Duration::from_secs(3600));
        }
        for sent in outgoing {
            let broker = sent.topic.parse().expect("a topic here is named by its broker");
            let holder = group(broker).holder(now).map(|(holder, _)| holder);
            ensure!(holder == Some(url), "lease: {url} delivers for subscription {index}, whose owner is {holder:?}");
            let seq = sent.event.id.parse().expect("an event here is named by its position");
            with_consumer.push((sent.ack_id, broker, seq, now + turn.consumer_time.mul_f64(turn.random.f64().powi(4))));
            turn.coverage.handed_out += 1;
        }

        let mut actions = Vec::new();
        attachments.poll_actions(now, dispatcher, &mut actions);
        for (feed, action) in actions {
            let call = match action {
                attachment::Action::Attach { lease: Some(lease), .. } => Call::Attach(lease),
                attachment::Action::Exchange { feed, request } => Call::Exchange(feed, request),
                attachment::Action::Detach { feed, request, .. } => Call::Detach(feed, request),
                _ => {
                    return Err(format!(
                        "lease: {url} attaches subscription {index} with no lease, or does what no one asked"
                    ));
                }
            };
            let is_lapsed = matches!(&call, Call::Attach(lease) | Call::Exchange(lease, _) | Call::Detach(lease, _) if !lease.is_valid(now));
            ensure!(!is_lapsed, "lease: {url} uses the feed of subscription {index} under a lapsed lease");
            turn.calls.push((brokers[feed], call));
        }

        for (point, broker, seq) in
            unconfirmed.extract_if(.., |(point, ..)| dispatcher.has_passed(point) != Some(false))
        {
            let is_confirmed = dispatcher.has_passed(&point).is_some();
            ensure!(
                !is_confirmed || group(broker).acked.contains(&seq),
                "ledger: {url} confirms an ack of {seq} that is not stored"
            );
        }
        Ok(())
    }
}
