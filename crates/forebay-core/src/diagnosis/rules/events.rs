//! Findings about a subscription's events that fail, are dropped or are passed over.

use super::Verdict::Clear;
use super::subscription::Rule;
use super::{FindingKind, FindingState, Verdict, kind};
use crate::diagnosis::advice::{Advice, Fault};
use crate::diagnosis::evidence::SubscriptionEvidence;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::links::Trouble;
use crate::diagnosis::status::Severity::{Info, Warning};
use crate::diagnosis::words::{ago, count, counted, percent, quoted, span};
use crate::diagnosis::{failing, private};
use crate::names::{is_slip, nearest};
use crate::order::OrderBy;
use crate::retry::DeadLetterPolicy;
use crate::settings::Resume;
use crate::signs::{Field, FieldKind, Matches};
use crate::time::Timestamp;

pub const RULES: &[(FindingKind, Rule)] = &[
    (kind("events-failing", Warning, 2), events_failing),
    (kind("dead-letters", Warning, 0), dead_letters),
    (kind("dead-letters-waiting", Warning, 2), dead_letters_waiting),
    (kind("events-discarded", Warning, 0), events_discarded),
    (kind("events-skipped", Info, 0), events_skipped),
    (kind("events-delayed", Warning, 0), events_delayed),
    (kind("filter-errors", Warning, 0), filter_errors),
    (kind("traffic-changed", Warning, 2), traffic_changed),
    (kind("setting-ineffective", Warning, 0), setting_ineffective),
];

fn events_failing(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let Some((trend, share)) = evidence.failures().and_then(|trend| Some((trend, trend.lasting_share?))) else {
        return Clear;
    };
    finding.raise(|| {
        let some =
            if share < 0.995 { format!("{} of its events have", percent(share)) } else { "Every try has".into() };
        let then = match evidence.settings.retry.dead_letter {
            DeadLetterPolicy::Dlq => "becomes a dead letter",
            DeadLetterPolicy::Discard => "is dropped",
            DeadLetterPolicy::Requeue => "starts over",
        };
        let lasted = span(evidence.timing.now.since(trend.onset().unwrap_or(trend.record.began_at)));
        let what = format!("{some} been failing for {lasted}; an event that uses up its attempts {then}.");
        (what, failing::explanation(evidence))
    })
}

/// Why events used up their attempts, if the failures that did so at `at` are still known.
fn last_failures(evidence: &SubscriptionEvidence, at: Option<Timestamp>) -> Option<Explanation> {
    let trend = evidence.failures()?;
    let is_same_trouble = at? + evidence.timing.lasting() >= trend.onset().unwrap_or(trend.record.last_at);
    is_same_trouble.then(|| failing::explanation(evidence).suspecting("poison-event", evidence.name))
}

/// `max_attempts (6)`.
fn attempts(evidence: &SubscriptionEvidence) -> String {
    let retry = &evidence.settings.retry;
    let noun = if retry.is_scheduled() { " attempts" } else { "" };
    format!("{} ({}{noun})", retry.attempts_key(), retry.max_attempts)
}

fn dead_letters(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let (name, dead) = (evidence.name, evidence.stats.ledger.dead);
    if dead == 0 {
        return Clear;
    }
    finding.raise(|| {
        let why = format!("Each was parked or used up {}", attempts(evidence));
        let fix = format!(
            "See them with `forebay dlq list {name}`; once the cause is mended run `forebay dlq redrive {name}`, or purge them."
        );
        let is_unmended = |cause: &Explanation| {
            let nothing_since = evidence.failures().is_some_and(|trend| trend.record.accepted_since_failure == 0);
            // A redrive is a burst, so what failed under load would fail again.
            let would_recur = |step: &Advice| {
                matches!(step, Advice::Mend(Fault::SomeEvents | Fault::Capacity | Fault::Quota))
                    || matches!(step, Advice::Subscription { key: "rate_limit", .. })
            };
            evidence.is_failing() || nothing_since || cause.advice.iter().any(would_recur)
        };
        let explanation = match last_failures(evidence, evidence.stats.signs.dead_at).filter(is_unmended) {
            Some(cause) => Explanation { why: format!("{why}. {}", cause.why), fix: format!("{} {fix}", cause.fix), ..cause },
            None => Explanation::new(format!("{why}{}.", evidence.last_error()), fix),
        };
        // Letters that may all have been parked are not to be sent straight back.
        let has_failed = evidence.stats.signs.dead_at.is_some();
        let explanation = if has_failed { explanation.advising(Advice::Redrive) } else { explanation };
        (format!("It has {}.", counted(dead, "dead letter")), explanation)
    })
}

fn dead_letters_waiting(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let mut failures = evidence.stats.feeds.iter().filter_map(|feed| Some((feed, feed.letter_failure.as_deref()?)));
    let Some((feed, failure)) = failures.find(|(_, failure)| failure.count > 1) else { return Clear };
    finding.raise(|| {
        let (lasted, reason) = (span(evidence.timing.now.since(failure.since)), quoted(&failure.reason));
        let explanation = match &failure.topic {
            Some(topic) => Explanation::new(
                format!("The dead_letter_topic {topic} does not take their copies: {reason}."),
                format!("Mend that at the broker of {topic}, or change dead_letter_topic; Forebay keeps trying."),
            )
            .suspecting("topic-missing", topic),
            None => Explanation::new(
                format!("The back end of {} does not take their dead letters: {reason}.", feed.topic),
                "Mend that at the broker, such as a missing right or a limit on sizes; Forebay keeps trying.",
            ),
        };
        let what = format!("For {lasted}, events that have used up their attempts have stayed pending; others go on.");
        (what, explanation.mending(Fault::Broker))
    })
}

fn events_discarded(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let (timing, retry) = (evidence.timing, &evidence.settings.retry);
    let recent = evidence.stats.signs.discarded.filter(|(_, at)| timing.now.since(*at) < timing.horizon());
    // Those whose copies wait have not been dropped yet.
    let are_waiting = evidence.stats.feeds.iter().any(|feed| feed.letter_failure.is_some());
    let Some((events, at)) = recent.filter(|_| !are_waiting) else { return Clear };
    finding.raise(|| {
        let what = format!(
            "It has dropped {} after the last attempt, the last {}.",
            counted(events, "event"),
            ago(timing.now.since(at))
        );
        let why = format!("They used up {}, and dead_letter is set to discard.", attempts(evidence));
        let mut explanation = match last_failures(evidence, Some(at)) {
            Some(cause) => Explanation { why: format!("{why} {}", cause.why), fix: format!("{} ", cause.fix), ..cause },
            None => Explanation::new(why, ""),
        };
        if let Some(topic) = &retry.dead_letter_topic {
            explanation.fix += &format!("The topic {topic} has a copy of each.");
            return (what, explanation.at(Info));
        }
        explanation.fix += "Set dead_letter to dlq to keep such events; a replay delivers the dropped ones again.";
        (what, explanation.advising(Advice::subscription("dead_letter", "dlq")))
    })
}

fn events_skipped(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let timing = evidence.timing;
    let recent = evidence.trends.skipped.filter(|(_, at)| timing.now.since(*at) < timing.horizon());
    let Some((events, at)) = recent.filter(|_| evidence.settings.resume == Resume::Latest) else { return Clear };
    finding.raise(|| {
        let why = format!(
            "With resume set to latest, a consumer that was away for absent_after ({}) skips what piled up.",
            span(evidence.settings.absent_after)
        );
        let fix = "If it needs every event, set resume to strict; a replay delivers the skipped ones.";
        let what = format!("It skipped {}, the last {}.", counted(events, "event"), ago(timing.now.since(at)));
        (what, Explanation::new(why, fix).advising(Advice::subscription("resume", "strict")))
    })
}

fn events_delayed(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    const EVENTS_MIN: u64 = 20;
    let (stats, timing) = (evidence.stats, evidence.timing);
    let Some(((usual, delay), finished_at)) = stats.signs.delays.zip(stats.last_finished_at) else { return Clear };
    let (quiet, held) = (timing.now.since(finished_at), stats.ledger.delayed);
    let has_jumped = delay >= usual.saturating_mul(100).max(timing.window);
    if !has_jumped
        || quiet < timing.window
        || held < evidence.trends.delayed_at_finish + EVENTS_MIN
        || evidence.due() > 0
    {
        return Clear;
    }
    finding.raise(|| {
        let what =
            format!("Nothing has been due for {}, while {} wait out a delay.", span(quiet), counted(held, "event"));
        let why = format!("New events come with a delay of {}, where earlier ones had {}.", span(delay), span(usual));
        let fix = "Check the delay that the producer asks for, and its unit.";
        (what, Explanation::new(why, fix).mending(Fault::ProducerEvents))
    })
}

fn filter_errors(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let quiet = evidence.trends.filter_failed_at.map(|at| evidence.timing.now.since(at));
    let Some(quiet) = quiet.filter(|quiet| *quiet < evidence.timing.horizon()) else { return Clear };
    finding.raise(|| {
        let errors = counted(evidence.stats.counters.filter_errors, "event");
        let error = quoted(evidence.stats.last_filter_error.as_deref().unwrap_or_default());
        let explanation = Explanation::new(
            format!("The last error was {error}."),
            "Make the filter allow for such events, as in `has(data.field) && data.field > 0`; a seek back offers them again.",
        );
        let what = format!("Its filter failed on {errors}, the last {}; they count as filtered.", ago(quiet));
        (what, explanation.mending(Fault::Filter).of(Trouble::Filter))
    })
}

/// Whether the present run of misses has lasted, and has had a miss lately.
fn run_lasts(evidence: &SubscriptionEvidence, matches: &Matches) -> bool {
    let timing = evidence.timing;
    matches.run > 0
        && timing.now.since(matches.run_began_at) >= timing.lasting()
        && timing.now.since(matches.missed_at) < timing.horizon()
}

fn example_fields(matches: &Matches) -> impl Iterator<Item = &Field> {
    matches.example.iter().flat_map(|example| &example.fields)
}

/// The fields of a rejected event that the filter reads.
fn fields_read<'a>(evidence: &SubscriptionEvidence<'a>) -> Vec<&'a Field> {
    let source = evidence.settings.filter.as_ref().map_or("", |filter| filter.source());
    let paths: Vec<&str> = source.split(|letter: char| !letter.is_alphanumeric() && !"._-".contains(letter)).collect();
    let is_read = |field: &&Field| {
        let is_named =
            |path: &&str| path.strip_prefix(&*field.name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let attribute = field.name.strip_prefix("attributes.");
        field.is_whole() && (paths.iter().any(is_named) || attribute.is_some_and(|name| paths.contains(&name)))
    };
    example_fields(&evidence.stats.signs.filter).filter(is_read).take(3).collect()
}

/// Whether a rejected event has what the filter looks for, but spelt a little otherwise.
fn is_near_miss(evidence: &SubscriptionEvidence) -> bool {
    let source = evidence.settings.filter.as_ref().map_or("", |filter| filter.source());
    let literals = || source.split(['"', '\'']).skip(1).step_by(2);
    fields_read(evidence).iter().any(|field| literals().any(|literal| is_slip(literal, &field.value)))
}

fn rejecting(evidence: &SubscriptionEvidence, why: &str) -> Explanation {
    let fix = "Make the filter match the events as they now are; a seek back then offers the rejected ones again.";
    let mut explanation = Explanation::new(why, fix).of(Trouble::Filter);
    let shown = |field: &Field| match field.kind {
        FieldKind::Text => format!("`{}` = {}", field.name.escape_debug(), quoted(&field.value)),
        _ => format!("`{}` = `{}`", field.name.escape_debug(), field.value),
    };
    let fields: Vec<String> = fields_read(evidence).into_iter().map(shown).collect();
    if !fields.is_empty() {
        let fields = private::event_words(&fields.join(" and "), "(withheld)");
        explanation = explanation.noting(&format!("One that it rejected has {fields}."));
    }
    explanation.mending(Fault::Filter)
}

fn traffic_changed(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let matches = &evidence.stats.signs.filter;
    if let Some(share) = matches.share_before_stopping().filter(|_| run_lasts(evidence, matches)) {
        return finding.raise(|| {
            let what = format!(
                "Its filter has rejected all of the last {}; it used to let {} through.",
                counted(matches.run, "event"),
                percent(share)
            );
            // What passed all at once, or after a long wait, may be a batch that comes now and then.
            let was_steady = matches.run_began_at.since(matches.first_hit_at) >= evidence.timing.lasting() / 3
                && matches.longest_run as f64 * share < 20.0;
            let explanation =
                rejecting(evidence, "The filter is as it was, so the producer has changed what it sends.");
            (what, if was_steady || is_near_miss(evidence) { explanation } else { explanation.at(Info) })
        });
    }
    let is_recent = evidence.timing.now.since(matches.missed_at) < evidence.timing.horizon();
    let departure = evidence.trends.filter_share.as_ref().and_then(|share| share.usual.departure());
    let Some(departure) = departure.filter(|departure| is_recent || departure.now > departure.high) else {
        return Clear;
    };
    finding.raise(|| {
        let [now, low, high] = [departure.now, departure.low, departure.high].map(percent);
        let what = format!("Its filter lets {now} of the events through; {low} to {high} is usual.");
        let why = "The filter is as it was, so the mix of events has changed.";
        let explanation = Explanation::new(why, "If that is not meant, compare the filter with the newest events.");
        (what, explanation.mending(Fault::Filter).of(Trouble::Filter).at(Info))
    })
}

fn setting_ineffective(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    const UNORDERED_MIN: u64 = 8;
    const REJECTED_MIN: u64 = 20;
    let signs = &evidence.stats.signs;
    let is_never = |matches: &Matches, least| matches.hits == 0 && matches.run >= least;
    let lacks_order = is_never(&signs.order, UNORDERED_MIN) || signs.order.share_before_stopping().is_some();
    if lacks_order && run_lasts(evidence, &signs.order) {
        finding.raise(|| no_order(evidence))
    } else if is_never(&signs.filter, REJECTED_MIN) && run_lasts(evidence, &signs.filter) {
        finding.raise(|| no_match(evidence))
    } else {
        Clear
    }
}

fn no_order(evidence: &SubscriptionEvidence) -> (String, Explanation) {
    let (matches, path) = (&evidence.stats.signs.order, evidence.settings.order_by.to_string());
    let what = format!("Its events are delivered in no order, though order_by is {path}.");
    let before = if matches.hits > 0 { ", though earlier ones did" } else { "" };
    let why = format!("None of the last {} has {path}{before}.", counted(matches.run, "event"));
    let fix = "Set order_by to something that the events have, or have the producer send it.";
    let mut explanation = Explanation::new(why, fix).mending(Fault::OrderPath);
    let names = || example_fields(matches).map(|field| &*field.name).filter(|name| name.contains('.'));
    let leaf = |name: &str| name.rsplit('.').next().unwrap_or_default().replace(['_', '-'], "").to_lowercase();
    if let Some(twin) = names().find(|name| leaf(name) == leaf(&path)).or_else(|| nearest(&path, names())) {
        let twin = private::event_words(&format!("`{}`", twin.escape_debug()), "a field with a similar name");
        explanation = explanation.noting(&format!("They do have {twin}."));
    }
    // A key that is left out on purpose is more likely than a path that is.
    (what, if evidence.settings.order_by == OrderBy::Key { explanation.at(Info) } else { explanation })
}

fn no_match(evidence: &SubscriptionEvidence) -> (String, Explanation) {
    const REJECTED_AFTER_CHANGE: u64 = 100;
    let rejected = evidence.stats.signs.filter.run;
    let what = format!("Its filter has rejected all {} events that it has seen.", count(rejected));
    let mut explanation = rejecting(evidence, "Either the filter is wrong, or what it looks for is rare.");

    let has_worked = evidence.stats.ledger.acked > 0;
    let change = evidence.trends.changes.last_of("filter").filter(|_| has_worked);
    if let Some(change) = change {
        explanation = explanation.noting(&change.sentence(evidence.timing.now));
        explanation.fix = format!("Undo the change of filter. If it must stay: {}", explanation.fix);
        explanation.advice.insert(0, change.undo());
    }
    let is_likely_wrong = is_near_miss(evidence)
        || (rejected >= REJECTED_AFTER_CHANGE
            && change.is_some_and(|change| evidence.timing.now.since(change.at) < evidence.timing.horizon()));
    (what, if is_likely_wrong { explanation } else { explanation.at(Info) })
}
