//! Filters and `order_by` paths that the driver evaluates, apart from the dispatcher.

use forebay_core::dispatcher::Outcome;
use forebay_core::evaluation::Evaluator;
use forebay_core::event::NewEvent;
use forebay_core::filter::Filter;
use forebay_core::settings::Mode;
use serde_json::json;

use crate::rig::{Rig, ids, rejected, seconds};

/// Publishes six events of two orders, and answers the read with the first `count` evaluated.
fn read_six(count: usize, meanwhile: impl FnOnce(&mut Rig)) -> Rig {
    let mut rig = Rig::new(Mode::Handler, json!({"filter": "data.n != 3", "order_by": "data.id"}));
    for n in 1..=6 {
        rig.log.append(rig.now, NewEvent::json(&json!({"n": n, "id": n % 2})).unwrap());
    }
    rig.dispatcher.handle_extent(0, rig.log.extent());
    let (_, request) = rig.dispatcher.poll_request(rig.now).unwrap();
    let (response, evaluator) = (rig.feed.exchange(&rig.log, request), rig.dispatcher.evaluator(0).unwrap());
    let evaluations = Evaluator::events(&response).take(count).map(|event| evaluator.evaluate(event)).collect();
    meanwhile(&mut rig);
    rig.dispatcher.handle_evaluated_response(rig.now, 0, response, Some(evaluations));
    rig
}

#[test]
fn events_that_the_results_do_not_reach_are_evaluated_later_and_keep_their_order() {
    for count in 0..=6 {
        let mut rig = read_six(count, |_| {});
        let heads = [rig.push(), rig.push()];
        assert!(rig.push().is_empty());
        heads.iter().for_each(|head| rig.answer(head, &Outcome::ACK));
        let (even, odd): (Vec<_>, Vec<_>) =
            rig.serve(|_| Outcome::ACK).concat().into_iter().partition(|id| id % 2 == 0);
        assert_eq!((even, odd, rig.ledger().filtered), (vec![4, 6], vec![5], 1), "{count}");
    }
}

#[test]
fn results_from_before_the_filter_changed_are_not_used() {
    let mut rig = read_six(6, |rig| {
        let mut settings = rig.dispatcher.settings().clone();
        settings.filter = Filter::compile("data.n == 3").ok();
        assert!(rig.dispatcher.configure(rig.now, settings, Mode::Handler));
    });
    assert_eq!(rig.serve(|_| Outcome::ACK), [[3]]);
}

fn set_filter(rig: &mut Rig, filter: &str) {
    let mut settings = rig.dispatcher.settings().clone();
    settings.filter = Filter::compile(filter).ok();
    assert!(rig.dispatcher.configure(rig.now, settings, rig.dispatcher.mode()));
}

#[test]
fn a_filter_that_changes_during_every_push_repeats_nothing_and_keeps_the_order() {
    let mut rig = Rig::new(Mode::Push, json!({}));
    rig.publish_keyed("k", 5);
    for id in 1..=5 {
        let push = rig.push();
        assert_eq!(ids(&push), [id]);
        set_filter(&mut rig, &format!("key != '{id}'"));
        assert!(rig.push().is_empty());
        rig.answer(&push, &Outcome::ACK);
    }
    assert_eq!((rig.ledger().acked, rig.ledger().backlog()), (5, 0));
}

#[test]
fn a_new_filter_judges_leased_events_and_the_halves_of_a_rejected_batch() {
    let mut pulled = Rig::new(Mode::Pull, json!({}));
    pulled.publish(["1", "2"].map(NewEvent::new));
    assert_eq!(ids(&pulled.pull(10)), [1, 2]);
    set_filter(&mut pulled, "data == 2");
    assert_eq!(ids(&pulled.pull(10)), [2]);

    let mut pushed = Rig::new(Mode::Push, json!({"push_batch": 2, "target": "http://localhost/"}));
    pushed.publish(["1", "2"].map(NewEvent::new));
    let batch = pushed.push();
    set_filter(&mut pushed, "data == 2");
    pushed.answer(&batch, &rejected());
    assert_eq!((ids(&batch), pushed.serve(|_| Outcome::ACK)), (vec![1, 2], vec![vec![2]]));
}

#[test]
fn a_new_filter_shrinks_the_backlog_of_a_paused_subscription() {
    let mut rig = Rig::new(Mode::Push, json!({"filter": "data >= 0"}));
    rig.dispatcher.pause();
    rig.publish((1..=2500).map(|number| NewEvent::new(number.to_string()).with_key("k")));
    set_filter(&mut rig, "data in [7, 1500, 2499]");
    rig.rest();
    assert_eq!((rig.ledger().filtered, rig.ledger().lag), (2497, 3));
    assert!(rig.stats().signs.filter.hits > 0);
    rig.dispatcher.resume(rig.now);
    assert_eq!(rig.serve(|_| Outcome::ACK), [[7], [1500], [2499]]);
}

#[test]
fn under_a_new_order_nothing_goes_out_before_the_earlier_acks_are_stored() {
    let mut rig = Rig::new(Mode::Push, json!({"order_by": "none"}));
    rig.dispatcher.set_ack_delay(seconds(1));
    rig.publish_keyed("k", 1);
    assert_eq!((rig.serve(|_| Outcome::ACK), rig.ledger().acked), (vec![vec![1]], 0));
    let ordered = Rig::new(Mode::Push, json!({"order_by": "key"}));
    rig.dispatcher.configure(rig.now, ordered.dispatcher.settings().clone(), Mode::Push);
    rig.publish_keyed("k", 1);
    assert_eq!((ids(&rig.push()), rig.ledger().acked), (vec![2], 1));
}
