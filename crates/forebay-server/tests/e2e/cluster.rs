//! Two servers on one file and one broker. The brokers are real: run these under `scripts/with-brokers`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::harness::*;

const KEYS: u64 = 4;

struct Pair {
    servers: [Server; 2],
    /// The topic's name, and the start of each subscription's.
    name: String,
}

impl Pair {
    /// `tables` writes the subscriptions, given the name. In it, `${WHO}` is a server's index.
    fn start(variable: &str, tables: impl Fn(&str) -> String) -> Self {
        let url = std::env::var(variable);
        let url = url.unwrap_or_else(|_| panic!("{variable} is not set: run the tests under scripts/with-brokers"));
        let name = format!("t{:012x}", fastrand::u64(..1 << 48));
        let config = format!("[backends.b]\nurl = {url:?}\n[defaults.topic]\nbackend = \"b\"\n{}", tables(&name));
        let servers = [0, 1].map(|index| {
            let mut server = Server::prepare(&config);
            server.env.push(("WHO".into(), index.to_string()));
            server.launch();
            server
        });
        Self { servers, name }
    }

    /// One subscription, whose pushes say which server sent them.
    fn pushing(variable: &str, target: &Target) -> Self {
        let pair = Self::start(variable, |name| target.subscription(name, name, "headers = { who = \"${WHO}\" }"));
        pair.await_active(&pair.name);
        pair
    }

    fn await_active(&self, subscription: &str) {
        for server in &self.servers {
            let status = || server.get(&format!("/v1/subscriptions/{subscription}")).send();
            let is_active = |reply: &Reply| reply.status == 200 && reply.json()["state"] == "active";
            until(&format!("{subscription} to be active"), || is_active(&status()));
        }
    }
}

fn sender(push: &Push) -> usize {
    push.header("who").parse().unwrap()
}

fn slow_target() -> Target {
    let target = Target::start();
    target.respond(|_| {
        std::thread::sleep(Duration::from_millis(20));
        204
    });
    target
}

fn await_every_number(target: &Target, count: u64) {
    let distinct = || target.accepted().iter().map(Push::n).collect::<BTreeSet<_>>().len() as u64;
    until_seen(&format!("{count} different events"), distinct, |seen| *seen == count);
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for number in target.pushes().iter().map(Push::n).filter(|number| seen.insert(*number)) {
        assert_eq!(latest.insert(number % KEYS, number), number.checked_sub(KEYS), "a key is out of order");
    }
}

fn either_server_serves_a_subscription(variable: &str) {
    let pair = Pair::start(variable, |name| subscription(name, name, "max_attempts = 1\norder_by = \"none\""));
    pair.await_active(&pair.name);
    let Pair { servers: [one, other], name } = &pair;
    for (round, (puller, settler)) in [(1, (one, other)), (2, (other, one))] {
        puller.publish_numbers(name, 0..10, 0);
        let events = puller.take(name, 10);
        assert_eq!(settler.ack(name, &events[1..]), json!({"accepted": 9, "stale": 0}));
        settler.nack(name, &events[..1], "no");
        puller.settles(name, &[("acked", 9 * round), ("dead", 1), ("lag", 0)]);
        let letters = settler.get(&format!("/v1/subscriptions/{name}/dead-letters")).ok();
        assert_eq!(letters["events"][0]["id"], events[0]["id"]);
        assert_eq!(puller.delete(&format!("/v1/subscriptions/{name}/dead-letters")).ok(), json!({"purged": 1}));
        let listed = || settler.get("/v1/subscriptions").ok()["subscriptions"][0]["ledger"].clone();
        until_seen("the list to show it", listed, |ledger| ledger["discarded"] == round);
    }
}

fn subscriptions_spread_and_a_stopped_server_hands_its_share_over(variable: &str) {
    let target = Target::start();
    let names = |name: &str| (0..8).map(|index| format!("{name}-{index}")).collect::<Vec<_>>();
    let table = |name: &str, each: &str| target.subscription(each, name, "headers = { who = \"${WHO}\" }");
    let mut pair = Pair::start(variable, |name| names(name).iter().map(|each| table(name, each)).collect());
    names(&pair.name).iter().for_each(|each| pair.await_active(each));
    let mut next = 0;
    let mut senders_of_one_event = |server: &Server| {
        next += 1;
        server.publish(&pair.name, json!({"n": next}));
        let pushes = || target.accepted().into_iter().filter(|push| push.n() == next);
        let senders = || pushes().map(|push| (push.header("forebay-subscription").to_owned(), sender(&push)));
        let senders =
            until_seen("every subscription's push", || BTreeMap::from_iter(senders()), |seen| seen.len() == 8);
        senders.into_values().collect::<BTreeSet<_>>()
    };
    until_seen("both servers to push", || senders_of_one_event(&pair.servers[0]), |senders| senders.len() == 2);
    pair.servers[0].stop();
    assert_eq!(senders_of_one_event(&pair.servers[1]), [1].into());
}

fn a_killed_owner_is_succeeded_within_twenty_seconds(variable: &str) {
    let target = slow_target();
    let mut pair = Pair::pushing(variable, &target);
    pair.servers[0].publish_numbers(&pair.name, 0..400, KEYS);
    let owner = sender(&target.receives(50)[49]);
    pair.servers[owner].kill();
    let killed = Instant::now();
    let heir = 1 - owner;
    pair.servers[heir].publish_numbers(&pair.name, 400..420, KEYS);
    await_every_number(&target, 420);
    let resumed = target.pushes().into_iter().find(|push| sender(push) == heir && push.began > killed).unwrap();
    assert!(resumed.began - killed < Duration::from_secs(20), "{:?}", resumed.began - killed);
    pair.servers[heir].settles(&pair.name, &[("lag", 0), ("pending", 0), ("lost", 0)]);
}

fn a_frozen_owner_wakes_up_and_delivers_nothing_stale(variable: &str) {
    let target = slow_target();
    let pair = Pair::pushing(variable, &target);
    pair.servers[0].publish_numbers(&pair.name, 0..400, KEYS);
    let owner = sender(&target.receives(50)[49]);
    let (frozen, heir) = (&pair.servers[owner], &pair.servers[1 - owner]);
    frozen.signal(Signal::STOP);
    await_every_number(&target, 400);
    let acked = heir.settles(&pair.name, &[("lag", 0), ("pending", 0)])["ledger"]["acked"].as_u64().unwrap();

    let before = target.pushes().len();
    frozen.signal(Signal::CONT);
    pair.await_active(&pair.name);
    frozen.publish_numbers(&pair.name, 400..440, KEYS);
    await_every_number(&target, 440);
    let counts = [("acked", acked + 40), ("lag", 0), ("pending", 0), ("lost", 0)];
    until_seen(
        "the ledger to settle",
        || frozen.get(&format!("/v1/subscriptions/{}", pair.name)).send().json(),
        |status| counts.iter().all(|(name, count)| status["ledger"][name] == *count),
    );
    // Only a request that was already on its way out, one for each key at most, can arrive late.
    let stale: Vec<u64> = target.pushes()[before..].iter().map(Push::n).filter(|number| *number < 400).collect();
    let stale_keys: BTreeSet<u64> = stale.iter().map(|number| number % KEYS).collect();
    assert_eq!(stale.len(), stale_keys.len(), "{stale:?}");
}

macro_rules! on_each_broker {
    ($($case:ident),*) => {
        on_each_broker!(redis "redis" "REDIS_URL": $($case),*);
        on_each_broker!(rabbitmq "rabbitmq" "AMQP_URL": $($case),*);
        on_each_broker!(kafka "kafka" "KAFKA_URL": $($case),*);
    };
    ($broker:ident $feature:literal $variable:literal: $($case:ident),*) => {
        #[cfg(feature = $feature)]
        mod $broker {$(
            #[test]
            fn $case() {
                super::$case($variable);
            }
        )*}
    };
}

on_each_broker!(
    either_server_serves_a_subscription,
    subscriptions_spread_and_a_stopped_server_hands_its_share_over,
    a_killed_owner_is_succeeded_within_twenty_seconds,
    a_frozen_owner_wakes_up_and_delivers_nothing_stale
);
