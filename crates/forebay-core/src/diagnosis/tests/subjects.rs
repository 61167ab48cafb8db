//! Findings about topics, back ends and workers.

use super::*;
use crate::names::FINDINGS_TOPIC;

#[test]
fn each_fault_is_raised_on_its_subject_and_clears_with_its_cause() {
    type Cause = fn(&mut Survey);
    let causes: [(&str, &str, &str, Cause); 8] = [
        ("topic-missing", "t", "waiting for it: s", |survey| {
            (survey.topics[0].state, survey.topics[0].missing) = (None, true)
        }),
        ("settings-drift", "t", "partitions is 3 there and 6 here", |survey| {
            let drift = Drift { key: "partitions".into(), ours: "6".into(), theirs: "3".into() };
            survey.topics[0].state.as_mut().unwrap().drift.push(drift);
        }),
        ("no-subscribers", "t", "9 events", |survey| {
            survey.topics[0].subscriptions = [].into();
            survey.topics[0].state.as_mut().unwrap().events = 9;
        }),
        ("topic-quiet", "t", "no event for 5 s", |survey| {
            Arc::make_mut(&mut survey.topics[0].resolved).settings.expect_every = Some(Duration::from_secs(1));
        }),
        ("backend-down", "events", "cannot be used", |survey| {
            survey.backends.push(BackendView {
                name: "events".into(),
                error: Some("refused".into()),
                ..Default::default()
            });
        }),
        ("disk-low", "embedded", "1.0 MiB free", |survey| {
            survey.disk = Some(DiskView { free_bytes: 1 << 20, total_bytes: 1 << 40, used_bytes: 0, full: false });
        }),
        ("invariant-broken", "s", "restarted from its store 2 times", |survey| {
            survey.subscriptions[0].last_restart =
                Some(Restart { at: Timestamp::MAX, count: 2, invariant: "no".into() });
        }),
        ("worker-stuck", "s", "45 s", |survey| survey.subscriptions[0].stuck_for = Some(Duration::from_secs(45))),
    ];
    for (code, subject, words, cause) in causes {
        let mut queue = Queue::new("7d", json!({}));
        queue.run(5, 10, 10);
        queue.adjust_survey = Box::new(cause);
        queue.observe();
        let finding = queue.finding(code);
        assert!(finding.subject == subject && finding.what.contains(words), "{finding:?}");
        queue.adjust_survey = Box::new(|_| {});
        queue.run(2, 10, 10);
        assert_eq!((queue.story(code), queue.changes.len()), (vec![true, false], 2), "{code}");
    }
}

#[test]
fn a_topic_that_never_had_an_event_is_named_with_its_twin() {
    let mut queue = Queue::new("7d", json!({"stall_after": "10s"}));
    queue.adjust_survey = Box::new(|survey| {
        let state = Some(TopicState { published: 1, ..TopicState::default() });
        survey.topics[0].name = "order-refnuded".into();
        survey.topics.push(TopicView { name: "order-refunded".into(), state, ..survey.topics[0].clone() });
    });
    queue.run(9, 0, 0);
    assert_eq!(queue.changes, []);
    queue.run(1, 0, 0);
    assert!(queue.finding("never-published").why.contains("order-refunded"));
}

#[test]
fn the_findings_topic_and_a_dead_letter_topic_may_stay_empty() {
    for name in [FINDINGS_TOPIC, "failures"] {
        let mut queue = Queue::new("7d", json!({"stall_after": "10s", "dead_letter_topic": "failures"}));
        queue.adjust_survey = Box::new(move |survey| survey.topics[0].name = name.into());
        queue.run(30, 0, 0);
        assert_eq!(queue.changes, [], "{name}");
    }
}

#[test]
fn deleting_a_subscription_clears_its_findings() {
    let mut queue = Queue::new("7d", json!({}));
    queue.tally.dead = 1;
    queue.observe();
    queue.adjust_survey = Box::new(|survey| survey.subscriptions.clear());
    queue.observe();
    assert_eq!(queue.story("dead-letters"), [true, false]);
}
