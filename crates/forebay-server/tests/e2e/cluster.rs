//! Two servers on one file and one broker. The brokers are real: run these under `scripts/with-brokers`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::harness::*;

const KEYS: u64 = 4;
/// The events that the first owner finishes before it is stopped.
const EARLY: u64 = 20;
const OWNS: &str = "this server owns the subscription";

struct Pair {
    servers: [Server; 2],
    /// The topic's name, and the start of each subscription's.
    name: String,
}

impl Pair {
    /// `tables` writes the subscriptions, given the name. In it, `${WHO}` is a server's index. The first server
    /// starts out with every subscription.
    fn start(variable: &str, tables: impl Fn(&str) -> String) -> Self {
        let name = fresh_name();
        let config = on_broker(&broker_url(variable)) + &tables(&name);
        let servers = [0, 1].map(|index| {
            let mut server = Server::prepare(&config);
            server.env.push(("WHO".into(), index.to_string()));
            server.launch();
            if index == 0 {
                server.logs(OWNS);
            }
            server
        });
        Self { servers, name }
    }

    /// Publishes `count` events to one subscription, and has `halt` stop its owner with a push of each key in flight.
    /// Gives that owner's index.
    fn interrupted(variable: &str, target: &Target, count: u64, halt: impl FnOnce(&mut Server)) -> (Self, usize) {
        let halted = Arc::new(OnceLock::new());
        let gate = halted.clone();
        target.respond(move |push| {
            if push.n() >= EARLY {
                gate.wait();
            }
            204
        });
        let keys = "timeout = \"5m\"\nheaders = { who = \"${WHO}\" }";
        let mut pair = Self::start(variable, |name| target.subscription(name, name, keys));
        pair.await_active(&pair.name);
        pair.servers[0].publish_numbers(&pair.name, 0..count, KEYS);
        let held = || Vec::from_iter(target.pushes().iter().filter(|push| push.n() >= EARLY).map(sender));
        let owner = until_seen("a push of each key", held, |held| held.len() as u64 >= KEYS).pop().unwrap();
        halt(&mut pair.servers[owner]);
        halted.set(()).unwrap();
        (pair, owner)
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

fn await_every_number(target: &Target, count: u64) {
    let distinct = || target.accepted().iter().map(Push::n).collect::<BTreeSet<_>>().len() as u64;
    until_seen(&format!("{count} different events"), distinct, |seen| *seen == count);
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for number in target.pushes().iter().map(Push::n).filter(|number| seen.insert(*number)) {
        assert_eq!(latest.insert(number % KEYS, number), number.checked_sub(KEYS), "a key is out of order");
    }
}

fn either_server_serves_a_subscription(variable: &str) {
    let table = |each: &str, name: &str| subscription(each, name, "max_attempts = 1\norder_by = \"none\"");
    let pair = Pair::start(variable, |name| table(name, name) + &table(&format!("{name}-twin"), name));
    // With one subscription each, no owner changes again.
    pair.servers[1].logs(OWNS);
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

fn a_delete_reaches_the_owner(variable: &str) {
    let pair = Pair::start(variable, |name| subscription(name, name, ""));
    let name = format!("{}-made", pair.name);
    let path = format!("/v1/subscriptions/{name}");
    pair.servers.iter().for_each(|server| drop(server.put(&path).json(json!({"topics": [pair.name]})).ok()));
    pair.await_active(&name);
    pair.servers[1].delete(&path).ok();
    pair.servers.iter().for_each(|server| drop(server.get(&path).refused(404)));
}

fn subscriptions_spread_and_a_stopped_server_hands_its_share_over(variable: &str) {
    let target = Target::start();
    let names = |name: &str| (0..4).map(|index| format!("{name}-{index}")).collect::<Vec<_>>();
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
            until_seen("every subscription's push", || BTreeMap::from_iter(senders()), |seen| seen.len() == 4);
        senders.into_values().collect::<BTreeSet<_>>()
    };
    pair.servers[1].logs(OWNS);
    until_seen("both servers to push", || senders_of_one_event(&pair.servers[0]), |senders| senders.len() == 2);
    pair.servers[0].stop();
    assert_eq!(senders_of_one_event(&pair.servers[1]), [1].into());
}

fn a_killed_owner_is_succeeded_within_twenty_seconds(variable: &str) {
    let target = Target::start();
    let (pair, owner) = Pair::interrupted(variable, &target, 40, Server::kill);
    let (killed, heir) = (Instant::now(), 1 - owner);
    pair.servers[heir].publish_numbers(&pair.name, 40..60, KEYS);
    await_every_number(&target, 60);
    let resumed = target.pushes().into_iter().find(|push| sender(push) == heir && push.began > killed).unwrap();
    assert!(resumed.began - killed < Duration::from_secs(20), "{:?}", resumed.began - killed);
    pair.servers[heir].settles(&pair.name, &[("lag", 0), ("pending", 0), ("lost", 0)]);
}

fn a_frozen_owner_wakes_up_and_delivers_and_settles_nothing_stale(variable: &str) {
    let target = Target::start();
    let (pair, owner) = Pair::interrupted(variable, &target, 40, |server| server.signal(Signal::STOP));
    let (frozen, heir) = (&pair.servers[owner], &pair.servers[1 - owner]);
    await_every_number(&target, 40);
    let acked = heir.settles(&pair.name, &[("lag", 0), ("pending", 0)])["ledger"]["acked"].as_u64().unwrap();

    let before = target.pushes().len();
    frozen.signal(Signal::CONT);
    pair.await_active(&pair.name);
    heir.publish_numbers(&pair.name, 40..60, KEYS);
    await_every_number(&target, 60);
    // The subscription may be on its way back to the first owner, when its status is refused for a moment.
    let ledger = || frozen.get(&format!("/v1/subscriptions/{}", pair.name)).send().json()["ledger"].take();
    let counts = [("acked", acked + 20), ("lag", 0), ("pending", 0), ("lost", 0)];
    until_seen("the ledger to settle", ledger, |ledger| counts.iter().all(|(name, count)| ledger[name] == *count));
    assert_eq!(target.pushes()[before..].iter().map(Push::n).filter(|number| *number < 40).collect::<Vec<_>>(), [0; 0]);
}

on_each_broker!(
    either_server_serves_a_subscription,
    a_delete_reaches_the_owner,
    subscriptions_spread_and_a_stopped_server_hands_its_share_over,
    a_killed_owner_is_succeeded_within_twenty_seconds,
    a_frozen_owner_wakes_up_and_delivers_and_settles_nothing_stale
);
