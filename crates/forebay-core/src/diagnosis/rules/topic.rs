//! Findings whose subject is a topic.

use std::time::Duration;

use super::Verdict::Clear;
use super::conditions::{forecast_unknown, partition_unreadable, records_damaged, transaction_open};
use super::outbox::{events_refused, outbox_stalled};
use super::refusals::turned_away;
use super::{FindingKind, FindingState, Verdict, kind};
use crate::clock::SteadyClock;
use crate::diagnosis::advice::Fault;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::refusal_trend::RefusalTrend;
use crate::diagnosis::status::Severity::{Info, Warning};
use crate::diagnosis::survey::TopicView;
use crate::diagnosis::usual::Departure;
use crate::diagnosis::words::{counted, rate, span};
use crate::time::Timestamp;

pub struct TopicEvidence<'a> {
    pub now: Timestamp,
    pub window: Duration,
    pub clock: &'a SteadyClock,
    pub view: &'a TopicView,
    /// If it has never had an event and should have: the least `stall_after` of its subscriptions.
    pub awaited_within: Option<Duration>,
    /// A live topic that is spelt nearly the same.
    pub twin: Option<&'a str>,
    /// If it takes events that nobody reads: the subscribed topic that its name looks like a slip for.
    pub meant: Option<&'a str>,
    /// The topic that takes the events which were probably meant for this one.
    pub mistaken_for: Option<&'a str>,
    /// Its producers' calls, if they keep being turned away.
    pub refused: Option<&'a RefusalTrend>,
    /// Of its events a second.
    pub departure: Option<Departure>,
}

type Rule = fn(&TopicEvidence, FindingState) -> Verdict;

pub const RULES: &[(FindingKind, Rule)] = &[
    (kind("never-published", Warning, 0), never_published),
    (kind("topic-quiet", Warning, 0), topic_quiet),
    (kind("no-subscribers", Info, 0), no_subscribers),
    (kind("topic-misspelt", Warning, 0), topic_misspelt),
    (kind("traffic-changed", Info, 0), traffic_changed),
    (kind("topic-missing", Warning, 0), topic_missing),
    (kind("settings-drift", Warning, 0), settings_drift),
    (kind("forecast-unknown", Warning, 0), forecast_unknown),
    (kind("transaction-open", Warning, 0), transaction_open),
    (kind("partition-unreadable", Warning, 2), partition_unreadable),
    (kind("records-damaged", Warning, 0), records_damaged),
    (kind("events-refused", Warning, 0), events_refused),
    (kind("outbox-stalled", Warning, 0), outbox_stalled),
];

fn subscribers(view: &TopicView) -> String {
    match &view.subscriptions[..] {
        [only] => only.clone(),
        all => counted(all.len() as u64 + view.unlisted_subscriptions, "subscription"),
    }
}

/// Why a topic gets too few events. The producer is blamed only if Forebay knows of no other reason.
fn silence(evidence: &TopicEvidence, otherwise: Explanation) -> Explanation {
    let name = &evidence.view.name;
    match (evidence.refused, evidence.mistaken_for) {
        (Some(trend), _) => turned_away(trend),
        (None, Some(other)) => Explanation::new(
            format!("Events are being published to {other}, so one of the two names is probably misspelt."),
            format!("Publish to {name}, or subscribe to {other}."),
        )
        .mending(Fault::Name)
        .suspecting("topic-misspelt", other)
        .suspecting("publishes-refused", other),
        (None, None) => otherwise.suspecting("backend-down", &evidence.view.resolved.settings.backend),
    }
}

fn topic_misspelt(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let (name, Some(meant)) = (&evidence.view.name, evidence.meant) else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(
            format!("The topic {meant} has the subscribers, so one of the two names is probably misspelt."),
            format!("Publish to {meant}, or subscribe to {name}; create_topics = \"declared\" refuses such slips."),
        );
        (
            format!("Events are being published to {name}, and nobody subscribes to it."),
            explanation.mending(Fault::Name),
        )
    })
}

fn traffic_changed(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    /// Many topics rest now and then, so it takes a longer past to call a silence unusual.
    const READINGS_BEFORE_SILENCE: u32 = 16;
    let is_telling = |departure: &Departure| departure.now > 0.0 || departure.readings >= READINGS_BEFORE_SILENCE;
    let Some(departure) = evidence.departure.filter(is_telling) else { return Clear };
    finding.raise(|| {
        let [now, low, high] = [departure.now, departure.low, departure.high].map(rate);
        let usual = if low == high { low } else { format!("{low} to {high}") };
        let what = format!("It has taken {now} for {}; {usual} is usual.", span(evidence.now.since(departure.since)));
        if departure.now > departure.high {
            let fix = "If that is no planned load, look for a producer that loops or sends its events again.";
            return (
                what,
                Explanation::new("Its producers send far more than before.", fix).mending(Fault::ProducerFlood),
            );
        }
        let fix = "If that is no usual lull, check its producers; expect_every makes a silence a warning.";
        let stopped =
            Explanation::new("Its producers send far less than before, or only what it has stored already.", fix);
        (
            what,
            silence(evidence, stopped.mending(Fault::ProducerStopped)).suspecting("topic-quiet", &evidence.view.name),
        )
    })
}

fn never_published(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let (name, waited) =
        (&evidence.view.name, evidence.view.subscribed_at.map(|at| evidence.clock.age_of(at, evidence.now)));
    let Some((waited, _)) = waited.zip(evidence.awaited_within).filter(|(waited, limit)| waited >= limit) else {
        return Clear;
    };
    finding.raise(|| {
        let explanation = match evidence.twin {
            Some(twin) => Explanation::new(
                format!("The topic {twin} does have events, so one of the two names is probably misspelt."),
                format!("Subscribe to {twin}, or publish to {name}; create_topics = \"declared\" refuses such slips."),
            )
            .mending(Fault::Name),
            None => Explanation::new(
                "Its producer is not deployed yet, or publishes under another name or to another server.",
                format!("Check the producer; `forebay wait {name}` holds a release until it has published."),
            )
            .mending(Fault::ProducerStopped),
        };
        (
            format!(
                "It has never had an event, though {} subscribed {} ago.",
                subscribers(evidence.view),
                span(waited)
            ),
            silence(evidence, explanation),
        )
    })
}

fn topic_quiet(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let view = evidence.view;
    let Some((state, expected)) = view.state.as_ref().zip(view.resolved.settings.expect_every) else { return Clear };
    let quiet = evidence.clock.age_of(state.last_published_at.unwrap_or(view.created_at), evidence.now);
    if quiet <= expected {
        return Clear;
    }
    finding.raise(|| {
        let explanation = Explanation::new(
            format!("expect_every is {}, so its producer has probably stopped.", span(expected)),
            "Check the producer, or raise expect_every if such a silence is normal.",
        );
        (
            format!("It has had no event for {}.", span(quiet)),
            silence(evidence, explanation.mending(Fault::ProducerStopped)),
        )
    })
}

fn no_subscribers(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let view = evidence.view;
    let Some(state) = view.state.as_ref().filter(|state| state.events > 0 && view.subscriptions.is_empty()) else {
        return Clear;
    };
    finding.raise(|| {
        let kept = state.retention.map_or("for ever".into(), |retention| format!("for {}", span(retention)));
        let explanation = Explanation::new(
            format!("No subscription names it; its events are kept {kept} for one that comes later."),
            format!("Subscribe to {}, or check how the producer spells it.", view.name),
        )
        .suspecting("topic-misspelt", &view.name);
        let explanation = match evidence.meant {
            Some(meant) => explanation.noting(&format!("The topic {meant} is spelt nearly the same.")),
            None => explanation,
        };
        (format!("It holds {} that nobody subscribes to.", counted(state.events, "event")), explanation)
    })
}

fn topic_missing(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let view = evidence.view;
    if !view.missing {
        return Clear;
    }
    finding.raise(|| {
        let settings = &view.resolved.settings;
        let name = settings.broker_name.as_deref().unwrap_or(&view.name);
        let explanation = Explanation::new(
            "Nobody has created it there, or it was deleted, and Forebay has not created it.",
            format!("Create {name} at the broker, or set create_topics = \"any\"; delivery then starts by itself."),
        )
        .mending(Fault::Broker);
        (
            format!("The back end {} does not have it; waiting for it: {}.", settings.backend, subscribers(view)),
            explanation,
        )
    })
}

fn settings_drift(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let Some(state) = evidence.view.state.as_ref().filter(|state| !state.drift.is_empty()) else { return Clear };
    finding.raise(|| {
        let differences =
            state.drift.iter().map(|drift| format!("{} is {} there and {} here", drift.key, drift.theirs, drift.ours));
        let theirs = state.drift.iter().map(|drift| format!("{} to {}", drift.key, drift.theirs));
        let explanation = Explanation::new(
            "It was created or changed at the broker with other settings, and the broker's are in force.",
            format!("Change it at the broker, or set {} for this topic.", theirs.collect::<Vec<_>>().join(" and ")),
        )
        .mending(Fault::BrokerSettings);
        (format!("It differs at the broker: {}.", differences.collect::<Vec<_>>().join("; ")), explanation)
    })
}
