//! Several servers on up to three brokers, with pauses, crashes, lost calls and hand-overs. A lease must never have two
//! holders, and nothing is delivered or settled under a lapsed one. When the faults stop, the subscriptions must spread and
//! drain, and each must come to rest with all its leases on one server.

mod broker;
mod server;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use forebay_core::event::NewEvent;
use forebay_core::time::Timestamp;

use self::broker::{Answer, Broker, Call};
use self::server::{Server, Turn};
use super::{Checked, Sabotage, Violation, ensure};

const START: Timestamp = Timestamp::from_seconds(1_800_000_000);
const FAULTY_TIME: Duration = Duration::from_secs(120);
/// Long enough for a hand-over that was put off to be tried again.
const RECOVERY_TIME_MAX: Duration = Duration::from_secs(400);
/// Longer than any wait after which a lease moves, but for a hand-over that was put off.
const RESTING_TIME: Duration = Duration::from_secs(40);

/// What one seed exercised.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub handed_out: u64,
    pub pauses: u64,
    pub crashes: u64,
    pub stops: u64,
    pub lost_calls: u64,
    pub lapses: u64,
    /// Answers that came back after their lease had lapsed.
    pub fenced: u64,
    pub hand_overs: u64,
    pub hand_overs_put_off: u64,
    /// Steps in which a subscription's leases were on different servers.
    pub splits: u64,
}

/// Runs one seed, and adds what it exercised to `coverage`.
pub fn simulate(seed: u64, sabotage: Option<Sabotage>, coverage: &mut Coverage) -> Result<(), Violation> {
    let mut world = World::new(seed, sabotage, coverage);
    let ended = catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or_else(|_| Err("a server panicked".into()));
    ended.map_err(|what| Violation { seed, step: world.step, what })
}

struct Machine {
    url: String,
    server: Option<Server>,
    /// Counts its starts, so that no answer reaches a later run.
    run: u64,
    /// It is paused, or down, until then.
    wakes_at: Timestamp,
    /// By broker: it does not reach that one until then.
    cut_off_until: Vec<Timestamp>,
    is_earlier_release: bool,
    answers: Vec<(Timestamp, usize, Answer)>,
}

struct CallInTransit {
    machine: usize,
    broker: usize,
    run: u64,
    sent_at: Timestamp,
    arrives_at: Timestamp,
    call: Call,
}

struct World<'a> {
    now: Timestamp,
    step: u64,
    random: fastrand::Rng,
    brokers: Vec<Broker>,
    /// The brokers of each subscription.
    reads: Vec<Vec<usize>>,
    /// A broker that no server reaches any more.
    gone: Option<usize>,
    machines: Vec<Machine>,
    calls: Vec<CallInTransit>,
    /// The seed's share of calls that are lost, and the longest that a call or its consumer takes.
    loss: f64,
    call_time: Duration,
    consumer_time: Duration,
    checks_leases: bool,
    coverage: &'a mut Coverage,
}

impl<'a> World<'a> {
    fn new(seed: u64, sabotage: Option<Sabotage>, coverage: &'a mut Coverage) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (brokers, subscriptions) = ([1, 1, 2, 2, 3][random.usize(..5)], random.usize(1..=4));
        let read = |_| {
            let chosen = random.usize(1..1 << brokers) | random.usize(..1 << brokers);
            (0..brokers).filter(|broker| chosen & (1 << broker) != 0).collect()
        };
        let reads = (0..subscriptions).map(read).collect();
        let has_earlier_release = random.u8(..4) == 0;
        let machine = |index| Machine {
            url: format!("server-{index}"),
            server: None,
            run: 0,
            wakes_at: START + Duration::from_secs(3 * index),
            cut_off_until: vec![START; brokers],
            is_earlier_release: has_earlier_release && index == 0,
            answers: Vec::new(),
        };
        Self {
            now: START,
            step: 0,
            brokers: (0..brokers).map(|index| Broker::new(index, subscriptions)).collect(),
            reads,
            gone: None,
            machines: (0..random.u64(2..=3)).map(machine).collect(),
            calls: Vec::new(),
            loss: [0.0, 0.02, 0.3][random.usize(..3)],
            call_time: Duration::from_millis([10, 500, 6000][random.usize(..3)]),
            consumer_time: Duration::from_millis([10, 1000, 20_000][random.usize(..3)]),
            checks_leases: sabotage != Some(Sabotage::Lease),
            random,
            coverage,
        }
    }

    fn run(&mut self) -> Checked {
        while self.now < START + FAULTY_TIME {
            if self.random.bool() {
                let broker = self.random.usize(..self.brokers.len());
                self.brokers[broker].log.append(self.now, NewEvent::new("").with_key(&self.random.u8(..8).to_string()));
            }
            self.cause_fault();
            self.take_step()?;
        }
        (self.loss, self.call_time, self.consumer_time) = (0.0, Duration::from_millis(10), Duration::from_millis(10));
        // A server that was drained stays so, and must be restarted to take its share.
        self.machines.iter_mut().flat_map(|machine| &mut machine.server).for_each(Server::stop);
        self.cut_off_for_good();
        let (mut resting_since, mut leases) = (self.now, self.leases());
        while self.now < resting_since + RESTING_TIME {
            self.take_step()?;
            let (before, recovered) = (std::mem::replace(&mut leases, self.leases()), self.check_recovered());
            if recovered.is_err() || before != leases {
                let unrecovered = recovered.err().unwrap_or("progress: the leases keep moving".into());
                ensure!(self.now < START + FAULTY_TIME + RECOVERY_TIME_MAX, "{unrecovered}");
                resting_since = self.now;
            }
        }
        Ok(())
    }

    /// Of several brokers, one may stay out of one server's reach, or of every server's.
    fn cut_off_for_good(&mut self) {
        let broker = self.random.usize(..self.brokers.len());
        let machines = match self.random.u8(..4) {
            _ if self.brokers.len() == 1 => 0,
            0 => 1,
            1 => self.machines.len(),
            _ => 0,
        };
        self.gone = (machines > 1).then_some(broker);
        self.machines[..machines].iter_mut().for_each(|machine| machine.cut_off_until[broker] = Timestamp::MAX);
    }

    /// Each as its subscription, machine, broker and epoch, in order.
    fn leases(&self) -> Vec<(usize, usize, usize, u64)> {
        let mut all = Vec::new();
        for (index, machine) in self.machines.iter().enumerate() {
            let leases = machine.server.iter().flat_map(|server| &server.leases);
            all.extend(leases.map(|lease| (lease.subscription, index, lease.broker, lease.epoch)));
        }
        all.sort_unstable();
        all
    }

    /// A subscription whose leases are on different servers.
    fn split_subscription(&self) -> Option<usize> {
        self.leases().windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1).map(|pair| pair[0].0)
    }

    fn cause_fault(&mut self) {
        let index = self.random.usize(..self.machines.len());
        let until = self.now + Duration::from_millis(self.random.u64(..20_000));
        let machine = &mut self.machines[index];
        let Some(server) = machine.server.as_mut().filter(|_| machine.wakes_at <= self.now) else { return };
        match self.random.u32(..400) {
            0..=2 => (machine.wakes_at, self.coverage.pauses) = (until, self.coverage.pauses + 1),
            3..=4 => machine.cut_off_until.fill(until),
            8..=10 => machine.cut_off_until[self.random.usize(..self.brokers.len())] = until,
            5 => (machine.server, machine.wakes_at, self.coverage.crashes) = (None, until, self.coverage.crashes + 1),
            6 => server.stop(),
            7 => server.drain(),
            _ => {}
        }
    }

    fn take_step(&mut self) -> Checked {
        (self.now, self.step) = (self.now + Duration::from_millis(self.random.u64(..500)), self.step + 1);
        let now = self.now;
        let mut arrived = Vec::from_iter(self.calls.extract_if(.., |call| call.arrives_at <= now));
        // In the order of sending, the first machine would win every race for a lease.
        arrived.sort_by_key(|call| call.arrives_at);
        for CallInTransit { machine, broker, run, sent_at, call, .. } in arrived {
            let answers_at = now + self.delay();
            let (machine, failure) = (&mut self.machines[machine], call.failure());
            let mut is_lost = || now < machine.cut_off_until[broker] || self.random.f64() < self.loss / 2.0;
            let answer = (!is_lost()).then(|| self.brokers[broker].answer(now, &machine.url, sent_at, call));
            let answer = answer.filter(|_| !is_lost());
            self.coverage.lost_calls += u64::from(answer.is_none());
            machine.answers.extend((machine.run == run).then(|| (answers_at, broker, answer.unwrap_or(failure))));
        }
        (0..self.machines.len()).try_for_each(|index| self.run_machine(index))?;
        self.coverage.splits += u64::from(self.split_subscription().is_some());
        self.check_one_owner()
    }

    /// Mostly short, and now and then as long as the seed allows.
    fn delay(&mut self) -> Duration {
        self.call_time.mul_f64(self.random.f64().powi(8))
    }

    fn run_machine(&mut self, index: usize) -> Checked {
        let (now, machine) = (self.now, &mut self.machines[index]);
        if now < machine.wakes_at {
            return Ok(());
        }
        let server = machine.server.get_or_insert_with(|| {
            machine.run += 1;
            machine.answers.clear();
            Server::start(
                now,
                &machine.url,
                self.brokers.len(),
                &self.reads,
                machine.is_earlier_release,
                self.random.u64(..),
            )
        });
        let mut turn = Turn {
            now,
            brokers: &self.brokers,
            random: &mut self.random,
            coverage: self.coverage,
            consumer_time: self.consumer_time,
            checks_leases: self.checks_leases,
            calls: Vec::new(),
        };
        let answers =
            machine.answers.extract_if(.., |(at, ..)| *at <= now).map(|(_, broker, answer)| (broker, answer)).collect();
        server.take_turn(&mut turn, answers)?;
        let (calls, run) = (turn.calls, machine.run);
        self.coverage.stops += u64::from(machine.server.take_if(|server| server.has_stopped()).is_some());
        for (broker, call) in calls {
            let arrives_at = now + self.delay();
            self.calls.push(CallInTransit { machine: index, broker, run, sent_at: now, arrives_at, call });
        }
        Ok(())
    }

    /// Whoever trusts a lease is the one holder that the broker knows, paused or not.
    fn check_one_owner(&self) -> Checked {
        for Machine { url, server, .. } in &self.machines {
            for lease in server.iter().flat_map(|server| &server.leases).filter(|lease| lease.is_valid(self.now)) {
                let (index, holder) =
                    (lease.subscription, self.brokers[lease.broker].groups[lease.subscription].holder(self.now));
                ensure!(
                    holder == Some((url, lease.epoch)),
                    "owner: {url} and {holder:?} both own subscription {index}"
                );
            }
        }
        Ok(())
    }

    fn check_recovered(&self) -> Checked {
        for (index, brokers) in self.reads.iter().enumerate() {
            for broker in brokers.iter().filter(|broker| self.gone != Some(**broker)).map(|it| &self.brokers[*it]) {
                let (acked, published) = (broker.groups[index].acked.len() as u64, broker.log.extent().end.seq - 1);
                ensure!(
                    acked == published,
                    "progress: subscription {index} has acknowledged {acked} of {published} events"
                );
            }
        }
        // An earlier release goes by each broker's own spread, and those agree only where they have the same subscriptions.
        let is_whole = self.machines.iter().all(|machine| !machine.cut_off_until.contains(&Timestamp::MAX));
        let spreads_agree = is_whole && self.reads.iter().all(|brokers| *brokers == self.reads[0]);
        if let Some(index) = self.split_subscription() {
            let may_split = self.machines[0].is_earlier_release && !spreads_agree;
            ensure!(may_split, "owner: the leases of subscription {index} stay on different servers");
        }
        if !spreads_agree {
            return Ok(());
        }
        let owned =
            |machine: &Machine| machine.server.as_ref().map_or(0, |server| server.leases.len() / self.reads[0].len());
        let shares: Vec<_> = self.machines.iter().map(owned).collect();
        let (count, fair) = (self.reads.len(), self.reads.len().div_ceil(shares.len()));
        let is_even = shares.iter().sum::<usize>() == count && shares.iter().all(|share| *share <= fair);
        ensure!(is_even, "progress: the servers own {shares:?} of {count} subscriptions");
        Ok(())
    }
}
