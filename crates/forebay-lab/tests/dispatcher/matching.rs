//! `match`, as an ordinary filter and on a routed feed, and the writes that rejections cost.

use std::collections::BTreeSet;

use fastrand::Rng;
use forebay_core::dispatcher::Outcome;
use forebay_core::event::NewEvent;
use forebay_core::matching::Match;
use forebay_core::settings::Mode;
use serde_json::{Value, json};

use crate::rig::{Rig, rejected, seconds};

fn of(customer: &str) -> NewEvent {
    NewEvent::new("1").with_attribute("customer", customer)
}

fn others(count: usize) -> impl Iterator<Item = NewEvent> {
    std::iter::repeat_n(of("other"), count)
}

fn rig(is_routed: bool, mut keys: Value) -> Rig {
    keys["match"] = json!({"customer": "me"});
    let mut rig = Rig::new(Mode::Handler, keys);
    rig.is_routed = is_routed;
    rig
}

#[test]
fn the_filter_never_sees_what_match_rejects_and_match_alone_needs_no_evaluator() {
    assert!(rig(false, json!({})).dispatcher.evaluator(0).is_none());
    let mut rig = rig(false, json!({"filter": "data == 1"}));
    let unreadable = NewEvent::new("not JSON").with_attribute("customer", "other");
    rig.publish([unreadable, of("me"), NewEvent::new("2").with_attribute("customer", "me")]);
    assert_eq!(rig.serve(|_| Outcome::ACK), [[2]]);
    let stats = rig.stats();
    assert_eq!((stats.ledger.filtered, stats.counters.filter_errors, stats.signs.filter.misses), (2, 0, 1));
}

#[test]
fn a_new_match_judges_what_is_waiting() {
    let mut rig = rig(false, json!({}));
    rig.dispatcher.pause();
    rig.publish([of("me"), of("me").with_attribute("type", "a")]);
    let mut settings = rig.dispatcher.settings().clone();
    settings.matching = Match::from_value(&json!({"type": "a"})).ok();
    assert!(rig.dispatcher.configure(rig.now, settings, Mode::Handler));
    rig.dispatcher.resume(rig.now);
    assert_eq!((rig.serve(|_| Outcome::ACK), rig.ledger().filtered), (vec![vec![2]], 1));
}

#[test]
fn the_events_of_others_fill_no_bound_and_meet_no_deadline() {
    for (is_routed, overflow) in [false, true].into_iter().flat_map(|it| [(it, "drop-oldest"), (it, "drop-newest")]) {
        let mut rig = rig(is_routed, json!({"max_backlog": 2, "overflow": overflow, "max_backlog_age": "10s"}));
        others(3000).for_each(|event| _ = rig.log.append(rig.now, event));
        rig.now = rig.now + seconds(60);
        rig.publish([of("me")].into_iter().chain(others(3000)).chain([of("me")]).chain(others(5)));
        let ledger = rig.ledger();
        assert_eq!((ledger.filtered, ledger.lag, ledger.lost), (6005, 2, 0), "{is_routed} {overflow}");
        assert_eq!(rig.serve(|_| Outcome::ACK), [[3001], [6002]]);
    }
}

#[test]
fn a_routed_feed_commits_only_for_its_own_events() {
    let mut rig = rig(true, json!({}));
    others(50).for_each(|event| rig.publish([event]));
    assert_eq!((rig.ledger().filtered, rig.feed.commits), (50, 0));
    rig.publish([of("me"), of("other")]);
    assert_eq!((rig.serve(|_| Outcome::ACK), rig.feed.commits), (vec![vec![51]], 1));
    assert_eq!((rig.feed.unfinished_from(), rig.dispatcher.next_deadline(rig.now)), (53, None));
}

#[test]
fn through_any_crashes_each_event_is_delivered_or_filtered_and_counted_once() {
    for seed in 0..60 {
        let (mut random, mut rig) = (Rng::with_seed(seed), rig(seed % 2 == 0, json!({"concurrency": 2})));
        rig.feed.defers = !rig.is_routed;
        let (mut mine, mut handled, mut published) = (BTreeSet::new(), BTreeSet::new(), 0);
        for _ in 0..60 {
            match random.u8(..6) {
                0 => rig.restart(),
                1 => rig.wait(seconds(1)),
                2 => {
                    let push = rig.push();
                    push.first().into_iter().for_each(|_| rig.answer(&push, &rejected()));
                    rig.restart();
                }
                3 => handled.extend(rig.serve(|_| Outcome::ACK).concat()),
                _ => {
                    let mut next = || {
                        published += 1;
                        let event = of(if random.u8(..4) == 0 && mine.insert(published) { "me" } else { "other" });
                        event.with_key(&(published % 3).to_string()).with_delay(seconds(u64::from(published % 7 == 0)))
                    };
                    rig.publish([(); 9].map(|()| next()));
                }
            }
        }
        for _ in 0..10 {
            rig.wait(seconds(600));
            handled.extend(rig.serve(|_| Outcome::ACK).concat());
        }
        let ledger = rig.ledger();
        assert!(handled.is_subset(&mine) && ledger.backlog() == 0, "seed {seed}: {ledger:?}");
        let counts = [ledger.received, ledger.acked, ledger.acked + ledger.dead, ledger.lost];
        assert_eq!(counts, [published, handled.len() as u64, mine.len() as u64, 0], "seed {seed}");
    }
}

fn filtering(mut keys: Value) -> Rig {
    keys["filter"] = "attributes.customer == 'me'".into();
    let mut rig = Rig::new(Mode::Handler, keys);
    rig.feed.defers = true;
    rig
}

#[test]
fn rejections_are_counted_at_once_and_stored_with_an_ack_or_after_a_long_run() {
    let mut rig = filtering(json!({}));
    others(50).for_each(|event| rig.publish([event]));
    assert_eq!((rig.ledger().filtered, rig.ledger().lag, rig.feed.commits), (50, 0, 0));
    rig.publish([of("me")]);
    assert_eq!((rig.serve(|_| Outcome::ACK).len(), rig.feed.commits, rig.feed.unfinished_from()), (1, 1, 52));
    (0..25).for_each(|_| rig.publish(others(100)));
    assert_eq!((rig.ledger().filtered, rig.feed.commits), (2550, 3));

    rig.feed.exchange(&rig.log, rig.dispatcher.detach(rig.now, 0));
    assert_eq!((rig.feed.commits, rig.feed.unfinished_from()), (4, 2552));
}

#[test]
fn rejections_are_stored_by_their_deadline_and_are_no_losses_after_a_crash() {
    let mut rig = filtering(json!({"max_backlog_age": "1h"}));
    rig.publish(others(5));
    rig.wait(seconds(3599));
    assert_eq!(rig.feed.commits, 0);
    rig.wait(seconds(1));
    assert_eq!((rig.feed.commits, rig.feed.unfinished_from(), rig.dispatcher.next_deadline(rig.now)), (1, 6, None));

    rig.publish(others(5));
    rig.now = rig.now + seconds(86_400);
    rig.restart();
    assert_eq!((rig.ledger().filtered, rig.ledger().lost, rig.feed.unfinished_from()), (10, 0, 11));
}

#[test]
fn under_a_blocking_bound_rejections_are_stored_for_other_servers_to_see() {
    let mut rig = filtering(json!({"max_backlog": 10}));
    rig.publish(others(5));
    assert_eq!(rig.feed.unfinished_from(), 6);
}
