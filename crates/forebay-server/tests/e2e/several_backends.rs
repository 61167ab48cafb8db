//! Two servers, and subscriptions that read from two shared back ends.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::*;

/// In it, `${WHO}` is the server's index.
const KEYS: &str = "headers = { who = \"${WHO}\" }";

fn start(config: &str, who: usize) -> Server {
    let mut server = Server::prepare(config);
    server.env.push(("WHO".into(), who.to_string()));
    server.launch();
    server
}

/// A back end, and a topic of the same name on it.
fn backend(name: &str, url: &str) -> String {
    format!("[backends.{name}]\nurl = {url:?}\n[topics.{name}]\nbackend = {name:?}\n")
}

fn reading(name: &str, topics: [&str; 2], target: &Target) -> String {
    format!("[subscriptions.{name}]\ntopics = {topics:?}\ntarget = {:?}\n{KEYS}\n", target.url)
}

/// The subscriptions that this server runs on all their topics.
fn whole(server: &Server) -> BTreeSet<String> {
    let ready = server.get("/readyz").ok();
    let details = ready["checks"]["subscriptions"]["details"].as_array().unwrap();
    let is_whole = |name: &String| {
        let status = server.get(&format!("/v1/subscriptions/{name}")).header("Forebay-Forwarded", "1").send();
        status.status == 200 && status.json()["ledger"]["exact"] == true
    };
    details.iter().map(|detail| detail["name"].as_str().unwrap().to_owned()).filter(is_whole).collect()
}

/// Who pushed the event `number`, by subscription and then topic.
fn senders(target: &Target, number: u64) -> BTreeMap<String, BTreeMap<String, String>> {
    let mut senders = BTreeMap::<_, BTreeMap<_, _>>::new();
    for push in target.accepted().iter().filter(|push| push.n() == number) {
        let topics = senders.entry(push.header("forebay-subscription").to_owned()).or_default();
        topics.insert(push.header("forebay-topic").to_owned(), push.header("who").to_owned());
    }
    senders
}

#[test]
fn a_subscription_on_any_two_back_ends_has_one_owner() {
    let (target, prefix, postgres) = (Target::start(), fresh_name(), Store::postgres());
    let urls = [broker_url("AMQP_URL"), broker_url("KAFKA_URL"), postgres.url.clone(), broker_url("REDIS_URL")];
    let topics = [0, 1, 2, 3].map(|index| format!("{prefix}-{index}"));
    let mut config: String = topics.iter().zip(&urls).map(|(name, url)| backend(name, url)).collect();
    let pairs = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)];
    for (one, other) in pairs {
        config += &reading(&format!("{prefix}-s{one}{other}"), [&topics[one], &topics[other]], &target);
    }
    let mut servers = [0, 1].map(|who| start(&config, who));
    let each_has_some = |shares: &[BTreeSet<String>; 2]| {
        shares.iter().all(|share| share.len() >= 2) && shares[0].union(&shares[1]).count() == pairs.len()
    };
    until_seen("both servers to own whole subscriptions", || servers.each_ref().map(whole), each_has_some);

    let deliver = |server: &Server, number: u64| {
        topics.iter().for_each(|topic| drop(server.publish(topic, json!({ "n": number }))));
        let has_all = |senders: &BTreeMap<String, BTreeMap<String, String>>| {
            senders.values().map(BTreeMap::len).sum::<usize>() == 2 * pairs.len()
        };
        until_seen("each subscription to get both events", || senders(&target, number), has_all)
    };
    for name in deliver(&servers[0], 0).keys() {
        servers.iter().for_each(|server| drop(server.settles(name, &[("received", 2), ("acked", 2)])));
    }
    servers[0].stop();
    assert!(deliver(&servers[1], 1).values().flat_map(BTreeMap::values).all(|who| who == "1"));
}

#[test]
fn an_owner_that_is_cut_off_from_one_back_end_hands_over_at_both() {
    std::thread::scope(|scope| {
        for cut in [0, 1] {
            scope.spawn(move || {
                let (target, stores) = (Target::start(), [Store::redis(), Store::redis()]);
                let config = |urls: [&str; 2]| {
                    backend("a", urls[0]) + &backend("b", urls[1]) + &reading("s", ["a", "b"], &target)
                };
                let (cable, urls) = (Cable::lay(&stores[cut].url), stores.each_ref().map(|store| store.url.as_str()));
                let mut through_cable = urls;
                through_cable[cut] = &cable.url;
                cable.set_whole(true);
                let first = start(&config(through_cable), 0);
                until("the first server to own it", || !whole(&first).is_empty());
                cable.set_whole(false);
                first.publish(["b", "a"][cut], json!({"n": 0}));
                assert_eq!(target.receives(1)[0].header("who"), "0");

                let second = start(&config(urls), 1);
                until("the second server to own it", || !whole(&second).is_empty());
                ["a", "b"].iter().for_each(|topic| drop(second.publish(topic, json!({"n": 1}))));
                second.settles("s", &[("received", 3), ("acked", 3)]);
                assert!(senders(&target, 1)["s"].values().all(|who| who == "1"));
            });
        }
    });
}
