//! `retry_schedule`, `disable_after` and `disable_on`.

use std::time::Duration;

use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::dispatcher::Outcome;
use forebay_core::settings::Mode;
use forebay_core::stats::{CircuitState, State};
use serde_json::json;

use crate::rig::{Rig, rejected, seconds, status, unavailable};

const HOUR: u64 = 3600;

fn gone() -> Outcome {
    Outcome::Rejected { error: status(410), delay: None }
}

/// Checks that the next try comes within a tenth of `wait`, and gives it `outcome`.
#[track_caller]
fn is_tried_after(rig: &mut Rig, wait: Duration, outcome: &Outcome) {
    rig.wait(wait.mul_f64(0.9));
    assert!(rig.push().is_empty(), "before {wait:?}");
    rig.wait(wait.mul_f64(0.2));
    assert_eq!(rig.serve(|_| outcome.clone()).len(), 1, "after {wait:?}");
}

#[test]
fn every_kind_of_failure_takes_the_next_wait_over_days_and_restarts() {
    for outcome in [
        rejected(),
        unavailable(),
        Outcome::Throttled { error: status(429) },
        Outcome::RetryAfter { error: status(503), wait: seconds(1) },
        Outcome::TimedOut { error: DeliveryError::new(Cause::Timeout, "late") },
        Outcome::Broken { error: DeliveryError::new(Cause::Broken, "cut"), target_answers: false },
    ] {
        let mut rig = Rig::new(Mode::Push, json!({"retry_schedule": ["5s", "2h", "3d"]}));
        rig.publish_plain(1);
        rig.serve(|_| outcome.clone());
        for wait in [5, 2 * HOUR, 72 * HOUR] {
            assert_eq!(rig.ledger().dead, 0);
            rig.restart();
            is_tried_after(&mut rig, seconds(wait), &outcome);
        }
        assert_eq!(rig.ledger().dead, 1, "{outcome:?}");
    }
}

#[test]
fn a_schedule_has_no_breaker_unless_one_is_stated() {
    for (threshold, tries, circuit) in [(json!(null), 50, CircuitState::Closed), (json!(3), 3, CircuitState::Open)] {
        let mut rig = Rig::new(Mode::Push, json!({"retry_schedule": ["1h"], "breaker_threshold": threshold}));
        rig.publish_plain(50);
        assert_eq!((rig.serve(|_| unavailable()).len(), rig.stats().circuit_state), (tries, circuit));
    }
}

#[test]
fn retry_after_lengthens_a_scheduled_wait_up_to_max_retry_delay_and_holds_a_new_dispatcher() {
    let mut rig = Rig::new(Mode::Push, json!({"retry_schedule": ["5s", "5s"]}));
    rig.publish_plain(1);
    rig.serve(|_| Outcome::RetryAfter { error: status(429), wait: seconds(24 * HOUR) });
    rig.restart();
    rig.publish_plain(1);
    rig.wait(seconds(599));
    assert!(rig.push().is_empty());
    rig.wait(seconds(1));
    assert_eq!(rig.serve(|_| Outcome::ACK).len(), 2);
}

#[test]
fn a_schedule_of_no_waits_that_requeues_still_pauses() {
    let mut rig = Rig::new(Mode::Push, json!({"retry_schedule": ["0s"], "dead_letter": "requeue"}));
    rig.publish_plain(1);
    assert_eq!(rig.serve(|_| rejected()).len(), 2);
}

#[test]
fn a_status_disables_at_once_and_costs_no_event_even_of_a_batch() {
    for push_batch in [1, 4] {
        let keys = json!({"disable_on": [410], "max_attempts": 1, "dead_letter": "discard", "push_batch": push_batch});
        let mut rig = Rig::new(Mode::Push, keys);
        rig.publish_plain(8);
        assert_eq!(rig.serve(|_| gone()).len(), 1);
        rig.restart();
        rig.wait(seconds(HOUR));
        assert_eq!((rig.stats().state, rig.push().len(), rig.ledger().backlog()), (State::Disabled, 0, 8));
        rig.dispatcher.resume(rig.now);
        rig.serve(|_| Outcome::ACK);
        assert_eq!((rig.stats().state, rig.ledger().acked), (State::Active, 8));
    }
}

#[test]
fn failing_counts_across_dispatchers_and_dead_letters_until_a_success() {
    let mut rig = Rig::new(Mode::Push, json!({"disable_after": "5h", "max_attempts": 1}));
    for hour in 0..=10 {
        assert_eq!(rig.stats().state, State::Active, "at {hour}");
        rig.publish_plain(1);
        rig.serve(|_| if hour == 4 { Outcome::ACK } else { rejected() });
        rig.restart();
        rig.wait(seconds(HOUR));
    }
    assert_eq!((rig.stats().state, rig.ledger().dead, rig.ledger().backlog()), (State::Disabled, 9, 1));
}

#[test]
fn it_is_disabled_on_time_between_two_tries_and_a_resume_does_not_wait_for_the_next() {
    for restarts in [false, true] {
        let mut rig = Rig::new(Mode::Push, json!({"disable_after": "1h", "retry_schedule": ["10h", "10h"]}));
        rig.publish_keyed("k", 3);
        rig.serve(|_| rejected());
        rig.wait(seconds(HOUR - 1));
        assert_eq!(rig.stats().state, State::Active);
        rig.wait(seconds(1));
        assert_eq!(rig.stats().state, State::Disabled);
        rig.dispatcher.resume(rig.now);
        if restarts {
            rig.restart();
        }
        assert_eq!(rig.serve(|_| rejected()), [[1]]);
        assert_eq!((rig.stats().state, rig.stats().failing_since), (State::Active, Some(rig.now)));
    }
}

#[test]
fn neither_silence_nor_a_stop_nor_a_pause_disables_without_another_try() {
    let failed_once = |max_attempts: u32| {
        let mut rig = Rig::new(Mode::Push, json!({"disable_after": "1h", "max_attempts": max_attempts}));
        rig.publish_plain(1);
        rig.serve(|_| rejected());
        rig
    };
    let mut silent = failed_once(1);
    silent.wait(seconds(2 * HOUR));
    assert_eq!(silent.stats().state, State::Active);

    let mut stopped = failed_once(6);
    stopped.now = stopped.now + seconds(2 * HOUR);
    stopped.restart();
    assert_eq!((stopped.serve(|_| Outcome::ACK).len(), stopped.stats().state), (1, State::Active));

    let mut paused = failed_once(6);
    paused.dispatcher.pause();
    paused.wait(seconds(2 * HOUR));
    paused.dispatcher.resume(paused.now);
    assert_eq!((paused.serve(|_| rejected()).len(), paused.stats().state), (1, State::Active));
}
