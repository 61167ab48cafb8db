//! Findings that have come and gone, put together from their raises and clears.

use forebay_core::diagnosis::{FindingChange, SubjectKind};
use forebay_core::history::{ClearedFinding, ClearedFindings, Incident, Run};
use forebay_core::time::Timestamp;
use serde_json::json;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_millis((1_900_000_000 + seconds) * 1000)
}

fn change(when: i64, code: &str, since: i64, cause: Option<&str>) -> (Timestamp, FindingChange) {
    let change = json!({"code": code, "severity": "warning", "subject": "s", "what": "", "why": "", "fix": "",
        "since": at(since), "active": when == since, "command": "forebay subscriptions resume s",
        "caused_by": cause.map(|code| json!({"code": code, "subject": "s"}))});
    (at(when), serde_json::from_value(change).unwrap())
}

fn spells(findings: &[ClearedFinding]) -> Vec<(&str, Timestamp, Timestamp)> {
    findings.iter().map(|it| (it.finding.code.as_str(), it.finding.since, it.until)).collect()
}

#[test]
fn each_spell_is_listed_with_its_own_symptoms_and_the_latest_first() {
    let changes = vec![
        change(5, "breaker-open", -100, None),
        change(10, "breaker-open", 10, None),
        change(11, "backlog-growing", 11, Some("breaker-open")),
        change(20, "breaker-open", 10, None),
        change(30, "dead-letters", 30, None),
        change(35, "dead-letters", 30, None),
        change(40, "backlog-growing", 11, None),
    ];
    let cleared = ClearedFindings::of(changes, 7, &[], &[]);
    let expected =
        [("dead-letters", 30, 35), ("breaker-open", 10, 20), ("backlog-growing", 11, 40), ("breaker-open", -100, 5)];
    assert_eq!(spells(&cleared.findings), expected.map(|(code, since, until)| (code, at(since), at(until))));
    assert!(cleared.findings.iter().all(|it| it.finding.command.is_none()));
    assert_eq!(cleared.truncated_before, Some(at(5)));
}

#[test]
fn a_raise_that_a_crash_cut_short_ends_with_its_run_and_one_still_raised_is_left_out() {
    let changes = vec![change(10, "stalled", 10, None), change(11, "hot-key", 11, None)];
    let runs =
        [(0, 15), (60, 70)].map(|(from, to)| Run { started_at: at(from), last_seen_at: at(to), has_stopped: false });
    let raised = [changes[1].1.finding.clone()];
    let cleared = ClearedFindings::of(changes, 100, &raised, &runs);
    assert_eq!((spells(&cleared.findings), cleared.truncated_before), (vec![("stalled", at(10), at(15))], None));
}

#[test]
fn a_finding_that_was_raised_again_as_it_got_worse_is_one() {
    let mut changes = vec![change(10, "stalled", 10, None); 2];
    changes[1].0 = at(15);
    changes.push(change(20, "stalled", 10, None));
    let run = Run { started_at: at(0), last_seen_at: at(99), has_stopped: false };
    assert_eq!(spells(&ClearedFindings::of(changes, 100, &[], &[run]).findings), [("stalled", at(10), at(20))]);
}

#[test]
fn what_two_servers_saw_at_once_is_one() {
    let seen = [(10, 20), (11, 22), (30, 31)]
        .map(|(since, until)| ClearedFinding::new(change(since, "backend-down", since, None).1.finding, at(until)));
    let joined = ClearedFindings::arranged(seen.into());
    assert_eq!(spells(&joined), [("backend-down", at(30), at(31)), ("backend-down", at(10), at(22))]);
}

#[test]
fn a_topics_finding_is_no_repeat_of_that_of_a_subscription_with_its_name() {
    let raise = |(when, kind)| {
        let (at, mut change) = change(when, "traffic-changed", when, None);
        change.finding.subject_kind = Some(kind);
        Incident::finding(at, &change)
    };
    let raises = [(1, SubjectKind::Subscription), (2, SubjectKind::Topic), (3, SubjectKind::Subscription)];
    let mut incidents = Vec::from(raises.map(raise));
    Incident::drop_repeats(&mut incidents);
    assert_eq!(Vec::from_iter(incidents.iter().map(|incident| incident.at)), [at(1), at(2)]);
}
