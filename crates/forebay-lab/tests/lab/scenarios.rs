//! What the real dispatcher and monitor make of each scenario.

use forebay_core::settings::key::Key;
use forebay_lab::scenario::keys;

use super::*;

fn shipped(name: &str, commands: &[&str]) -> Report {
    try_say(Source::Scenario(name.into()), commands).unwrap()
}

#[test]
fn the_default_scenario_finishes_1200_a_second_and_first_loses_at_75_s_as_forecast() {
    let report = shipped("default", &["set duration to 80s"]);
    let outcome = &report.outcome;
    assert_eq!((outcome.throughput.round(), outcome.capacity, outcome.busy_consumers), (1200.0, 1200.0, 3));
    assert_eq!(outcome.first_loss_seconds.map(f64::round), Some(75.0));
    for point in outcome.series.iter().filter(|point| (10.0..75.0).contains(&point.seconds)) {
        assert!((point.seconds + point.seconds_until_loss.unwrap() - 75.0).abs() < 2.0, "{point:?}");
    }
    assert_eq!(codes(&report), ["loss-imminent", "backlog-growing", "events-lost"]);
    assert!(outcome.findings.iter().all(|found| found.finding.fix.contains("concurrency from 3 to 6")));
}

#[test]
fn consumers_beyond_the_partitions_are_useful_only_with_more_partitions_or_order_by_key() {
    let cases: [(&[&str], u32, f64, &[&str]); 4] = [
        (&["set consumers to 6"], 6, 2400.0, &[]),
        (&["set consumers to 12"], 6, 2400.0, &["idle-consumers"]),
        (&["set consumers to 12", "double the partitions"], 12, 4800.0, &[]),
        (&["set consumers to 12", "order by key"], 12, 4800.0, &[]),
    ];
    for (commands, busy, capacity, findings) in cases {
        let report = shipped("default", &[&["set duration to 10s"], commands].concat());
        let outcome = &report.outcome;
        assert_eq!((outcome.busy_consumers, outcome.success_rate), (busy, 1.0), "{commands:?}");
        // A partition that runs dry may idle for a moment before the dispatcher searches past the busy ones.
        assert!((0.995..=1.0).contains(&(outcome.capacity / capacity)), "{commands:?}: {}", outcome.capacity);
        assert_eq!(codes(&report), findings);
    }
}

#[test]
fn fix_it_follows_the_advice_that_fits_the_cause() {
    let cases: [(&[&str], &str); 4] = [
        (&[], "concurrency from 3 to 6"),
        (&["set consumers to 6", "halve the partitions"], "partitions from 3 to 6"),
        (&["set consumers to 6", "set rate limit to 100"], "rate_limit from 100 to 23"),
        (&["set pullers to 1", "order by none", "set batch size to 5"], "batch_size from 5 to"),
    ];
    for (commands, change) in cases {
        let report = say(TENTH, &[commands, &["set duration to 100s", "fix it"]].concat());
        let reply = &report.replies.last().unwrap().reply;
        assert!(reply.contains(change) && report.outcome.is_healthy(), "{reply}");
    }
}

#[test]
fn each_shipped_fault_is_found_loses_events_and_is_fixed() {
    let cases = [
        ("outage", "110s", "breaker-open", "breaker_reset from"),
        ("poison", "125s", "poison-event", "park_poison from"),
        ("hot-key", "190s", "hot-key", "order_by from"),
        ("overload", "100s", "loss-imminent", "adaptive from"),
    ];
    for (name, duration, code, change) in cases {
        let mut session = forebay_lab::Session::new(Source::Scenario(name.into()).scenario().unwrap(), 0);
        session.say(&format!("set duration to {duration}")).unwrap();
        assert!(session.say("what broke?").unwrap().contains(code), "{name}");
        assert!(session.outcome().unwrap().ledger.lost > 0, "{name}");
        let reply = session.say("fix it").unwrap();
        assert!(reply.lines().next().unwrap().contains(change), "{reply}");
        let ledger = session.outcome().unwrap().ledger;
        assert_eq!((ledger.lost, ledger.dead), (0, u64::from(name == "poison")), "{name}");
    }
}

#[test]
fn adaptive_concurrency_backs_off_from_an_overloaded_target_and_climbs_again() {
    let outcome = shipped("overload", &["set duration to 80s", "turn adaptive on"]).outcome;
    let limits = |from, to| {
        outcome.series.iter().filter(move |point| (from..to).contains(&point.seconds)).map(|point| point.concurrency)
    };
    assert!(limits(32.0, 45.0).all(|limit| limit <= 48));
    assert!(limits(70.0, 81.0).any(|limit| limit > 48));
    assert!(outcome.ledger.backlog() < 100 && outcome.ledger.lost == 0);
}

#[test]
fn a_consumer_that_comes_first_is_told_so_and_loses_nothing() {
    let report = shipped("consumer-first", &[]);
    assert_eq!(codes(&report), ["never-published"]);
    assert_eq!(report.outcome.findings[0].cleared_seconds, Some(181.0));
    assert_eq!((report.outcome.ledger.received, report.outcome.success_rate), (24_000, 1.0));
}

#[test]
fn a_consumer_with_the_odd_failure_and_a_short_burst_raises_nothing() {
    let commands =
        ["set consumers to 16", "order by key", "set failure rate to 1%", "set jitter to 0.5", "add a burst of 1500"];
    assert_eq!(codes(&say(TENTH, &commands)), [] as [&str; 0]);
}

#[test]
fn a_dropping_bound_is_met_when_forecast_and_a_blocking_one_refuses_publishes() {
    let bounded = ["set duration to 40s", "set max backlog to 2400"];
    let dropping = say(TENTH, &[&bounded[..], &["set overflow to drop-oldest"]].concat()).outcome;
    let forecast = 10.0 + dropping.series[10].seconds_until_loss.unwrap();
    assert!((forecast - dropping.first_loss_seconds.unwrap()).abs() < 1.0, "{forecast}");
    let blocking = say(TENTH, &bounded).outcome;
    assert_eq!((blocking.ledger.lost, blocking.ledger.received + blocking.refused), (0, 8000));
    assert!(blocking.refused > 700);
}

#[test]
fn a_seed_decides_the_run() {
    let run = |seed| {
        let commands = ["set duration to 20s", "set jitter to 0.9", "set failure rate to 5%"].map(String::from).into();
        converse(&Request { source: Source::Toml(TENTH.into()), commands, seed }).unwrap().outcome
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn a_wrong_or_absurd_scenario_is_refused_with_the_cause() {
    let cases = [
        ("[prodcuer]", "did you mean \"producer\""),
        ("[producer]\nrat = 1", "producer.rat: unknown key \"rat\"; did you mean \"rate\""),
        ("[subscription]\nconcurency = 1", "subscription.concurency: unknown key"),
        ("rate = 5", "belongs in the table [producer]"),
        ("[producer]\nrate = 1e6", "the limit is 5,000,000"),
        ("[run]\nduration = \"9y\"", "from 1s to 1d"),
        ("[consumer]\nhandler_time = \"0s\"", "from 1us"),
        ("[[incidents]]\nat = \"1s\"", "needs a kind"),
        ("[[incidents]]\nkind = \"outage\"\nat = \"1h\"", "past the run's end"),
        ("[run", "line 1"),
    ];
    for (toml, cause) in cases {
        let error = try_say(Source::Toml(toml.into()), &[]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_manual_has_every_key_and_its_example_runs() {
    fn rows<S>(keys: &[Key<S>]) -> Vec<String> {
        let default = |key: &Key<S>| if key.default.is_empty() { String::new() } else { format!("`{}`", key.default) };
        keys.iter().map(|key| format!("| `{}` | {} | {} |", key.name, default(key), key.meaning)).collect()
    }
    let manual = include_str!("../../../../docs/lab.md");
    for row in [rows(keys::RUN), rows(keys::PRODUCER), rows(keys::CONSUMER), rows(keys::INCIDENT)].concat() {
        assert!(manual.contains(&row), "docs/lab.md lacks {row}");
    }
    let example = manual.split("```toml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert!(codes(&say(example, &["set duration to 62s"])).contains(&"breaker-open"));
}
