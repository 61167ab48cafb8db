//! What can be said to the lab.

use forebay_lab::{Scenario, Session};

use super::*;

fn session() -> Session {
    Session::new(Scenario::built_in("default").unwrap(), 0)
}

#[test]
fn a_change_can_be_said_in_many_ways() {
    let cases: [(&str, &[&str]); 11] = [
        (
            "concurrency from 3 to 6",
            &[
                "Set the number of consumers to six.",
                "consumers=6",
                "6 consumers",
                "use 6 consumers",
                "add 3 more consumers",
            ],
        ),
        ("concurrency from 3 to 6", &["double the consumers", "raise concurrency from 3 to 6", "set consumers 6"]),
        ("concurrency from 3 to 2", &["halve the consumers", "remove a consumer"]),
        (
            "rate from 2000 to 4000",
            &["set rate to 4,000/s", "double the traffic", "set the rate to 4k events a second"],
        ),
        ("retention from 30s to 1m", &["set retention to 1m", "double the retention"]),
        ("handler_time from 2.5ms to 1250us", &["halve the handler time"]),
        ("handler_time from 2.5ms to 1.5 ms", &["set handler time to 1.5 ms"]),
        ("order_by from partition to key", &["ORDER BY KEY", "order by keys", "set order_by = \"key\""]),
        (
            "adaptive from false to true",
            &["turn adaptive on", "turn on adaptive", "enable adaptive", "set adaptive to on"],
        ),
        (
            "down for 20 s at 60 s",
            &["take the consumers down for 20s", "stop the consumer for 20 seconds", "add a 20s outage"],
        ),
        ("a poison event at 120 s", &["add a poison event at 2m"]),
    ];
    for (meaning, ways) in cases {
        for way in ways {
            let reply = session().say(way).unwrap();
            assert!(reply.contains(meaning), "{way}: {reply}");
        }
    }
}

#[test]
fn a_refused_command_names_the_cause_and_changes_nothing() {
    let cases = [
        ("make me a sandwich", "what broke?"),
        ("", "unknown command"),
        ("set partitons to 3", "did you mean \"partitions\""),
        ("set consumers to 0", "a whole number from 1"),
        ("set consumers to 1,5", "a whole number from 1"),
        ("set retention to 60", "with a unit"),
        ("set rate to 1000000", "the limit is"),
        ("double the order", "no amount"),
        ("take the consumers down for ever", "not a duration"),
        ("set handler time", "say what to set"),
    ];
    for (command, cause) in cases {
        let mut session = session();
        let error = session.say(command).unwrap_err().to_string();
        assert!(error.contains(cause), "{command}: {error}");
        assert_eq!(*session.scenario(), Scenario::built_in("default").unwrap());
    }
}

#[test]
fn undo_and_reset_go_back() {
    let mut session = session();
    let first = session.say("show").unwrap();
    session.say("add a poison event").unwrap();
    let poisoned = session.say("show").unwrap();
    session.say("reset").unwrap();
    assert_eq!(session.say("show").unwrap(), first);
    session.say("undo").unwrap();
    assert!(session.say("show").unwrap() == poisoned && poisoned != first);
}

#[test]
fn show_prints_a_file_that_gives_the_same_run() {
    let report = say(TENTH, &["set duration to 30s", "add a hot key", "take the consumers down for 5s", "show"]);
    assert_eq!(say(&report.replies[3].reply, &[]).outcome, report.outcome);
}

#[test]
fn every_suggestion_is_understood() {
    for commands in [&["set duration to 40s"][..], &["set duration to 40s", "set consumers to 12"]] {
        let suggestions = say(TENTH, commands).suggestions;
        assert!(!suggestions.is_empty());
        for suggestion in suggestions {
            say(TENTH, &[commands, &[&suggestion]].concat());
        }
    }
}

#[test]
fn doubling_a_duration_without_end_is_no_crash() {
    let mut session = session();
    let replies: Vec<_> =
        (0..80).map(|_| session.say("double the retention").map_err(|error| error.to_string())).collect();
    assert!(replies[0].is_ok() && !replies[79].as_ref().is_ok_and(|reply| reply.contains("Changed")), "{replies:?}");
}

#[test]
fn a_filter_is_refused_rather_than_run_on_blank_events() {
    let error = try_say(Source::Toml("subscription = { filter = \"key == 'a'\" }".into()), &[]).err().unwrap();
    assert!(error.contains("subscription.filter"), "{error}");
}

#[test]
fn an_outage_disables_an_endpoint_and_the_fix_resumes_it() {
    let scenario = "producer = { rate = 20 }\nsubscription = { disable_after = '10s' }";
    let commands = ["set retry_schedule to 5s,1m", "take the consumers down for 20s", "fix it"];
    let disabled = say(scenario, &commands[..2]);
    assert!(
        codes(&disabled).contains(&"disabled") && disabled.outcome.ledger.lag > 4000,
        "{:?}",
        disabled.outcome.ledger
    );
    let resumed = say(scenario, &commands).outcome.ledger;
    assert!(resumed.backlog() < 5 && resumed.dead == 0, "{resumed:?}");
}
