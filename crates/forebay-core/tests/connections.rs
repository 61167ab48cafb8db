//! The sharing of push connections, among subscriptions that always have work, on a simulated clock.

use std::collections::BTreeMap;
use std::time::Duration;

use forebay_core::connections::{Action, ConnectionSharing, PermitId, TargetHealth, UserId, connection_limit};

const STEP: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(30);
const QUICK: Option<Duration> = Some(STEP);
const HANGS: Option<Duration> = None;

#[derive(Default)]
struct Subscription {
    concurrency: usize,
    answers_in: Option<Duration>,
    /// When each ends, and whether with an answer.
    pushes: BTreeMap<PermitId, (Duration, bool)>,
    answers: usize,
    timeouts: usize,
    revoked: usize,
}

struct World {
    limit: usize,
    sharing: ConnectionSharing,
    subscriptions: BTreeMap<UserId, Subscription>,
    now: Duration,
}

impl World {
    fn new(limit: usize) -> Self {
        Self { limit, sharing: ConnectionSharing::new(limit), subscriptions: BTreeMap::new(), now: Duration::ZERO }
    }

    fn add(&mut self, concurrency: usize, answers_in: Option<Duration>) -> UserId {
        self.add_known(TargetHealth::Unknown, concurrency, answers_in)
    }

    fn add_known(&mut self, health: TargetHealth, concurrency: usize, answers_in: Option<Duration>) -> UserId {
        let id = self.sharing.add_user(health);
        self.subscriptions.insert(id, Subscription { concurrency, answers_in, ..Subscription::default() });
        id
    }

    fn get(&mut self, id: UserId) -> &mut Subscription {
        self.subscriptions.get_mut(&id).unwrap()
    }

    fn run(&mut self, seconds: u64) {
        let (end, ids) = (self.now + Duration::from_secs(seconds), Vec::from_iter(self.subscriptions.keys().copied()));
        while self.now < end {
            self.now += STEP;
            self.sharing.handle_time(self.now);
            self.act();
            ids.iter().for_each(|id| self.take_turn(*id));
            assert!(self.subscriptions.values().map(|one| one.pushes.len()).sum::<usize>() <= self.limit);
        }
    }

    fn take_turn(&mut self, id: UserId) {
        let now = self.now;
        let ended: Vec<_> = self.get(id).pushes.extract_if(.., |_, (at, _)| *at <= now).collect();
        for (permit, (_, was_answered)) in ended {
            let subscription = self.get(id);
            *if was_answered { &mut subscription.answers } else { &mut subscription.timeouts } += 1;
            self.sharing.handle_release(now, id, permit, Some(was_answered));
            self.act();
        }
        let mut before = usize::MAX;
        while std::mem::replace(&mut before, self.get(id).pushes.len()) != before && before < self.get(id).concurrency {
            self.sharing.handle_request(now, id);
            self.act();
        }
    }

    fn act(&mut self) {
        let now = self.now;
        while let Some(action) = self.sharing.poll_action() {
            match action {
                Action::Grant(id, permit) => {
                    let Subscription { answers_in, pushes, .. } = self.get(id);
                    pushes.insert(permit, (now + answers_in.unwrap_or(TIMEOUT), answers_in.is_some()));
                }
                Action::Revoke(id, permit) => {
                    self.get(id).revoked += 1;
                    self.get(id).pushes.remove(&permit).unwrap();
                    self.sharing.handle_release(now, id, permit, Some(false));
                }
            }
        }
    }

    /// The fewest answers that it gets in any one of the next seconds.
    fn worst_second(&mut self, id: UserId, seconds: u64) -> usize {
        let second = |_| {
            self.get(id).answers = 0;
            self.run(1);
            self.get(id).answers
        };
        (0..seconds).map(second).min().unwrap()
    }

    fn total(&self, count: fn(&Subscription) -> usize) -> usize {
        self.subscriptions.values().map(count).sum()
    }
}

#[test]
fn the_limit_follows_the_open_files_and_leaves_callers_half() {
    assert_eq!([256, 3, u64::MAX].map(|files| connection_limit(None, files)), [64, 1, 1_000_000]);
    assert_eq!([100, 1000].map(|stated| connection_limit(Some(stated), 256)), [100, 128]);
}

#[test]
fn alone_a_target_gets_half_until_it_answers_and_a_quarter_once_it_has_hung() {
    for (answers_in, later) in [(Some(Duration::from_secs(5)), 48), (HANGS, 16)] {
        let mut world = World::new(64);
        let id = world.add(300, answers_in);
        world.run(1);
        assert_eq!(world.get(id).pushes.len(), 32);
        world.run(40);
        assert_eq!((world.get(id).pushes.len(), world.get(id).revoked), (later, 0));
    }
}

#[test]
fn a_healthy_target_keeps_its_pace_beside_any_number_that_hang() {
    for hanging in [1, 3, 100] {
        let mut world = World::new(64);
        let healthy = world.add(8, QUICK);
        world.run(1);
        (0..hanging).for_each(|_| _ = world.add(300, HANGS));
        assert_eq!(world.worst_second(healthy, 100), 80, "beside {hanging}");
        assert!(world.total(|one| one.timeouts) > 0);
        assert!(world.total(|one| one.pushes.len()) <= 8 + 16);
    }
}

#[test]
fn a_new_target_is_served_long_before_those_ahead_of_it_time_out() {
    let mut world = World::new(64);
    (0..200).for_each(|_| _ = world.add(300, HANGS));
    let healthy = world.add(8, QUICK);
    world.run(10);
    assert_eq!(world.worst_second(healthy, 5), 80);
}

#[test]
fn a_target_that_wakes_behind_ten_thousand_that_hang_is_served_at_once_if_known_and_soon_if_not() {
    for (health, seconds) in [(TargetHealth::Answers, 1), (TargetHealth::Unknown, 2)] {
        let mut world = World::new(64);
        (0..10_000).for_each(|_| _ = world.add(1, HANGS));
        world.run(2);
        let healthy = world.add_known(health, 1, QUICK);
        world.run(seconds);
        assert!(world.get(healthy).answers > 0, "{health:?}");
        assert_eq!(world.worst_second(healthy, 1), 10, "{health:?}");
    }
}

#[test]
fn targets_that_all_begin_to_hang_at_once_give_way_and_are_served_again_once_they_recover() {
    let mut world = World::new(64);
    let others: Vec<_> = (0..100).map(|_| world.add(4, QUICK)).collect();
    let healthy = world.add(1, QUICK);
    world.run(1);
    others.iter().for_each(|id| world.get(*id).answers_in = HANGS);
    world.run(5);
    assert_eq!(world.worst_second(healthy, 60), 10);

    others.iter().for_each(|id| (world.get(*id).answers_in, world.get(*id).answers) = (QUICK, 0));
    world.run(32);
    assert!(others.iter().all(|id| world.get(*id).answers > 0));
}

#[test]
fn targets_that_are_only_slow_or_many_all_get_their_turn_and_soon_lose_no_push() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new([1, 2, 7, 32][seed as usize % 4]);
        for _ in 0..random.usize(2..=3 * world.limit) {
            world.add(random.usize(1..50), Some(STEP * random.u32(1..30)));
        }
        world.run(90);
        world.subscriptions.values_mut().for_each(|one| (one.answers, one.revoked) = (0, 0));
        world.run(30);
        assert!(world.subscriptions.values().all(|one| one.answers > 0 && one.revoked == 0), "seed {seed}");
    }
}

#[test]
fn a_removal_or_a_raised_limit_serves_those_that_wait_and_not_those_that_withdrew() {
    let (mut sharing, now) = (ConnectionSharing::new(1), Duration::ZERO);
    let [first, gone, second, third] = [(); 4].map(|()| sharing.add_user(TargetHealth::Unknown));
    [first, gone, second, third].into_iter().for_each(|id| sharing.handle_request(now, id));
    sharing.handle_withdrawal(gone);
    sharing.handle_removal(now, first);
    sharing.handle_limit(now, 8);
    let served = std::iter::from_fn(|| sharing.poll_action()).map(|(Action::Grant(id, _) | Action::Revoke(id, _))| id);
    assert_eq!(Vec::from_iter(served), [first, second, third]);
}
