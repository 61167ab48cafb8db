use std::time::Duration;

use forebay_core::dispatcher::Outcome;
use forebay_core::event::NewEvent;
use forebay_core::ledger::LossReason;
use forebay_core::settings::Mode;
use forebay_core::stats::State;
use serde_json::json;

use crate::rig::{Rig, ids, seconds, status, unavailable};

#[test]
fn retention_runs_through_downtime_and_the_loss_names_its_ends() {
    let mut rig = Rig::new(Mode::Pull, json!({}));
    rig.retention = Some(seconds(10));
    rig.publish_plain(3000);
    rig.now = rig.now + seconds(5);
    rig.publish_plain(1);
    rig.now = rig.now + seconds(6);
    rig.restart();

    let [loss] = &rig.stats().feeds[0].losses[..] else { panic!("expected one loss") };
    assert_eq!((loss.reason, loss.count, &*loss.first_id, &*loss.last_id), (LossReason::Retention, 3000, "1", "3000"));
    assert_eq!(ids(&rig.pull(10)), [3001]);
}

#[test]
fn an_event_in_flight_at_its_deadline_may_finish_but_is_not_retried() {
    let mut rig = Rig::new(Mode::Push, json!({"max_backlog_age": "1s"}));
    rig.publish_plain(2);
    let (first, second) = (rig.push(), rig.push());
    rig.wait(seconds(2));
    rig.answer(&first, &Outcome::ACK);
    rig.answer(&second, &unavailable());
    assert_eq!((rig.ledger().acked, rig.ledger().lost), (1, 1));
}

#[test]
fn a_bound_in_bytes_drops_from_the_end_that_it_says() {
    for (overflow, kept) in [("drop-oldest", [8, 9, 10]), ("drop-newest", [1, 2, 3])] {
        let mut rig = Rig::new(Mode::Pull, json!({"max_backlog_bytes": 35, "overflow": overflow}));
        rig.publish((0..10).map(|_| NewEvent::new("0123456789")));
        assert_eq!((ids(&rig.pull(10)), rig.ledger().lost), (kept.into(), 7));
    }
}

#[test]
fn filtered_events_take_no_room_under_a_bound() {
    let mut rig = Rig::new(Mode::Pull, json!({"max_backlog": 2, "overflow": "drop-oldest", "filter": "data == 1"}));
    rig.publish(["1", "1"].into_iter().chain(["0"; 50]).map(NewEvent::new));
    assert_eq!((rig.ledger().lag, rig.ledger().filtered, rig.ledger().lost), (2, 50, 0));
}

#[test]
fn neither_a_pause_nor_downtime_counts_toward_expiry() {
    let mut rig = Rig::new(Mode::Pull, json!({"expire_after": "10s"}));
    rig.publish([NewEvent::new("x"), NewEvent::new("x").with_delay(seconds(9000))]);
    rig.wait(seconds(6));
    rig.dispatcher.pause();
    rig.rest();
    rig.wait(seconds(1000));
    rig.dispatcher.resume(rig.now);
    rig.now = rig.now + seconds(1000);
    rig.restart();
    rig.wait(seconds(4) - Duration::from_millis(1));
    assert_eq!(rig.stats().state, State::Active);
    rig.wait(Duration::from_millis(1));
    assert_eq!((rig.stats().state, rig.ledger().lost), (State::Expired, 2));
}

#[test]
fn a_target_that_returns_skips_what_piled_up_but_not_what_is_yet_to_come() {
    let mut rig = Rig::new(Mode::Push, json!({"resume": "latest", "absent_after": "30s", "breaker_threshold": 1}));
    rig.publish_plain(100);
    rig.publish([NewEvent::new("x").with_delay(seconds(100))]);
    rig.serve(|_| unavailable());
    rig.wait(seconds(60));
    assert_eq!(rig.serve(|_| Outcome::ACK).len(), 1);
    assert_eq!((rig.ledger().skipped, rig.ledger().delayed), (99, 1));
}

#[test]
fn a_resumed_target_does_not_expire_again_for_want_of_an_event_to_probe_with() {
    let mut rig = Rig::new(Mode::Push, json!({"expire_after": "10s", "breaker_threshold": 1}));
    rig.publish_plain(1);
    let push = rig.push();
    rig.answer(&push, &unavailable());
    rig.wait(seconds(11));
    assert_eq!(rig.stats().state, State::Expired);

    rig.dispatcher.resume(rig.now);
    rig.rest();
    rig.wait(seconds(1000));
    rig.publish_plain(1);
    assert_eq!(rig.serve(|_| Outcome::ACK), [[2]]);
}

#[test]
fn what_was_read_under_the_old_filter_is_not_handed_out_under_the_new() {
    let mut rig = Rig::new(Mode::Push, json!({}));
    rig.publish(["0", "1"].map(NewEvent::new));
    rig.rest();
    assert_eq!(rig.dispatcher.ready(), 2);
    let filtering = Rig::new(Mode::Push, json!({"filter": "data == 1"}));
    assert!(rig.dispatcher.configure(rig.now, filtering.dispatcher.settings().clone(), Mode::Push));
    assert!(rig.dispatcher.poll_push(rig.now).is_empty());
    assert_eq!(rig.serve(|_| Outcome::ACK), [[2]]);
}

#[test]
fn a_retry_after_of_zero_with_no_retry_delay_still_pauses() {
    let mut rig = Rig::new(Mode::Push, json!({"profile": "fast"}));
    rig.publish_plain(1);
    let push = rig.push();
    rig.answer(&push, &Outcome::RetryAfter { error: status(429), wait: Duration::ZERO });
    assert!(rig.push().is_empty());
    rig.wait(seconds(1));
    assert_eq!(ids(&rig.push()), [1]);
}

#[test]
fn a_target_that_takes_over_from_an_absent_puller_gets_what_comes_after() {
    let mut rig = Rig::new(Mode::Pull, json!({"resume": "latest", "absent_after": "30s"}));
    rig.publish_plain(5);
    rig.wait(seconds(60));
    rig.dispatcher.configure(rig.now, rig.dispatcher.settings().clone(), Mode::Push);
    rig.wait(seconds(1));
    rig.publish_plain(3);
    assert_eq!(rig.serve(|_| Outcome::ACK), [[6], [7], [8]]);
}

#[test]
fn time_without_the_back_end_does_not_count_towards_expiry() {
    let mut rig = Rig::new(Mode::Pull, json!({"expire_after": "10s"}));
    rig.publish_plain(1);
    rig.dispatcher.handle_detached(rig.now, 0);
    rig.rest();
    rig.wait(seconds(60));
    rig.restart();
    assert_eq!(ids(&rig.pull(1)), [1]);
}
