//! Events whose copies or dead letters cannot be written yet.

use forebay_core::dispatcher::{ForwardOutcome, Outcome};
use forebay_core::feed::RefusedLetters;
use forebay_core::settings::Mode;
use serde_json::json;

use crate::rig::{Rig, rejected, seconds};

fn rejects_odd(ids: &[u64]) -> Outcome {
    if ids[0] % 2 == 1 { rejected() } else { Outcome::ACK }
}

/// Gives every letter that is due this outcome, and returns the topic and id of each.
fn forward(rig: &mut Rig, outcome: &ForwardOutcome) -> Vec<(String, u64)> {
    let mut letters = Vec::new();
    while let Some(forwards) = rig.dispatcher.poll_forwards() {
        letters.extend(forwards.letters.iter().map(|it| (it.topic.clone(), it.letter.event.id.parse().unwrap())));
        let outcomes = vec![outcome.clone(); forwards.letters.len()];
        rig.dispatcher.handle_forwarded(rig.now, forwards, outcomes);
        rig.rest();
    }
    letters
}

fn down() -> ForwardOutcome {
    ForwardOutcome::Failed("down".into())
}

#[test]
fn a_topic_that_is_down_holds_up_no_key_and_gets_each_copy_after_a_restart_and_any_deadline() {
    for (policy, ends) in [("dlq", (1500, 0)), ("discard", (0, 1500))] {
        let keys = json!({"max_attempts": 1, "dead_letter": policy, "dead_letter_topic": "d", "max_backlog_age": "1m"});
        let mut rig = Rig::new(Mode::Push, keys);
        rig.publish_keyed("k", 3000);
        assert_eq!(rig.serve(rejects_odd).concat(), Vec::from_iter(1..=3000));
        for _ in 0..2 {
            assert!(!forward(&mut rig, &down()).is_empty());
            assert!(forward(&mut rig, &down()).is_empty(), "it waits between tries");
            rig.wait(seconds(3600));
        }
        assert_eq!(rig.stats().feeds[0].letter_failure.as_ref().unwrap().count, 2);
        rig.restart();
        let ledger = rig.ledger();
        assert_eq!((ledger.acked, ledger.pending, ledger.received), (1500, 1500, 3000));
        assert!(rig.push().is_empty());

        let copied = forward(&mut rig, &ForwardOutcome::Published);
        assert!(copied.into_iter().map(|(_, id)| id).eq((1..3000).step_by(2)));
        let ledger = rig.ledger();
        assert_eq!(((ledger.dead, ledger.discarded), ledger.backlog(), ledger.lost), (ends, 0, 0));
        assert_eq!(rig.dispatcher.next_deadline(rig.now).filter(|at| *at <= rig.now), None);
    }
}

#[test]
fn waiting_copies_follow_the_setting_and_are_kept_without_one() {
    let mut rig = Rig::new(Mode::Push, json!({"max_attempts": 1, "dead_letter": "discard", "dead_letter_topic": "d"}));
    rig.publish_plain(1);
    rig.serve(rejects_odd);
    assert_eq!(forward(&mut rig, &down()), [("d".into(), 1)]);
    for topic in [Some("e"), None] {
        let mut settings = rig.dispatcher.settings().clone();
        settings.retry.dead_letter_topic = topic.map(String::from);
        rig.dispatcher.configure(rig.now, settings, Mode::Push);
        rig.rest();
        assert_eq!(forward(&mut rig, &down()), Vec::from_iter(topic.map(|topic| (topic.into(), 1))));
    }
    assert_eq!((rig.ledger().dead, rig.ledger().received), (1, 1));
    assert_eq!(rig.stats().feeds[0].letter_failure, None);
}

#[test]
fn a_letter_that_the_broker_refuses_waits_and_its_copy_is_published_once() {
    let mut rig = Rig::new(Mode::Push, json!({"max_attempts": 1, "dead_letter_topic": "d"}));
    rig.publish_keyed("k", 2);
    rig.serve(rejects_odd);
    let forwards = rig.dispatcher.poll_forwards().unwrap();
    rig.dispatcher.handle_forwarded(rig.now, forwards, vec![ForwardOutcome::Published]);
    let (_, mut request) = rig.dispatcher.poll_request(rig.now).unwrap();
    let rows = request.put_off_letters(|_| true);
    let mut response = rig.feed.exchange(&rig.log, request);
    response.refused_letters = Some(Box::new(RefusedLetters { rows, reason: "no".into() }));
    rig.dispatcher.handle_response(rig.now, 0, response);
    rig.rest();
    assert_eq!((rig.ledger().acked, rig.ledger().pending, rig.ledger().received), (1, 1, 2));

    rig.wait(seconds(1));
    assert!(rig.dispatcher.poll_forwards().is_none());
    assert_eq!((rig.ledger().dead, rig.ledger().received), (1, 2));
}
