//! Findings about callers that Forebay turns away. Their subject is the name that was called, which may not exist.

use super::Verdict::Clear;
use super::{FindingKind, FindingState, Verdict, kind};
use crate::diagnosis::advice::{Advice, Fault};
use crate::diagnosis::changes::Changes;
use crate::diagnosis::explanation::Explanation;

use crate::diagnosis::refusal_trend::{RefusalTrend, RefusalTrends};
use crate::diagnosis::refusals::{Party, RefusalReason};
use crate::diagnosis::status::Severity::Warning;
use crate::diagnosis::words::{count, counted, quoted, span};
use crate::diagnosis::{Timing, private};
use crate::settings::EMBEDDED;

pub struct RefusalEvidence<'a> {
    pub timing: Timing,
    pub name: &'a str,
    pub trends: &'a RefusalTrends,
    /// The back end and the changes of the topic of that name, if there is one.
    pub topic: Option<(&'a str, &'a Changes)>,
    /// The subscribed topic that the name looks like a slip for.
    pub meant: Option<&'a str>,
}

type Rule = fn(&RefusalEvidence, FindingState) -> Verdict;

pub const RULES: &[(FindingKind, Rule)] = &[
    (kind("publishes-refused", Warning, 0), publishes_refused),
    (kind("access-refused", Warning, 0), access_refused),
    (kind("publishes-duplicate", Warning, 2), publishes_duplicate),
];

/// The code under which such refusals are reported.
pub fn code_of(trend: &RefusalTrend) -> &'static str {
    match (trend.view.party, &trend.view.reason) {
        (_, RefusalReason::Duplicate) => "publishes-duplicate",
        (Party::Consumer, _) | (_, RefusalReason::Token) => "access-refused",
        (Party::Producer, _) => "publishes-refused",
    }
}

/// The explanation of a silence that is Forebay's own doing.
pub fn turned_away(trend: &RefusalTrend) -> Explanation {
    let who = if trend.view.party == Party::Producer { "producer" } else { "consumer" };
    let Explanation { why, fix, advice, .. } = reason(trend);
    let explanation = Explanation::new(format!("Its {who} is calling, and Forebay turns it away. {why}"), fix);
    Explanation { advice, ..explanation }.suspecting(code_of(trend), &trend.view.subject)
}

fn reason(trend: &RefusalTrend) -> Explanation {
    let (view, name) = (&trend.view, &trend.view.subject);
    // What a schema or a parser says may quote the event.
    let told = match view.reason {
        RefusalReason::Invalid | RefusalReason::Malformed => private::event_value(&view.detail),
        _ => quoted(&view.detail),
    };
    let (why, fix, fault) = match (&view.reason, view.party) {
        (RefusalReason::Blocked(subscription), _) => {
            let why = format!(
                "The backlog of the subscription {subscription} is at max_backlog or max_backlog_bytes, and overflow blocks."
            );
            let fix = format!("Get {subscription} to catch up, or raise its bound.");
            return Explanation::new(why, fix).suspecting("backlog-full", subscription);
        }
        (RefusalReason::Expired, _) => {
            let fix = format!("Run `forebay subscriptions resume {name}`.");
            let expired = Explanation::new("The subscription has expired.", fix).advising(Advice::Resume);
            return expired.suspecting("expired", name);
        }
        (RefusalReason::Token, _) => (
            "The caller is not let in",
            "Give the caller a token that has this scope, or add the scope to its token in the file.",
            Fault::Token,
        ),
        (RefusalReason::Signature, _) => (
            "Webhooks fail their source's verification",
            "If they are the provider's, check the source's secrets and this server's clock, and that no proxy alters the body.",
            Fault::Token,
        ),
        (RefusalReason::Unknown, Party::Producer) => {
            ("The topic does not exist", "Correct the name at the producer, or create the topic.", Fault::Name)
        }
        (RefusalReason::Unknown, Party::Consumer) => (
            "The subscription does not exist",
            "Correct the name at the consumer, or create the subscription.",
            Fault::Name,
        ),
        (RefusalReason::Full, _) => {
            ("There is no room for them", "Free some space on the disk or at the broker.", Fault::Disk)
        }
        (RefusalReason::Unavailable, _) => {
            ("Forebay cannot take them now", "Check the back end, and the server's log and max_memory.", Fault::Broker)
        }
        (_, Party::Consumer) => (
            "The calls do not suit the subscription",
            "Correct the consumer's calls; a subscription with a target cannot be pulled.",
            Fault::ConsumerCalls,
        ),
        (RefusalReason::TooLarge, _) if view.detail.contains("max_event_size") => (
            "The events are too large",
            "Have the producer send smaller events, or raise max_event_size under [server].",
            Fault::ProducerEvents,
        ),
        (RefusalReason::TooLarge, _) => {
            ("They are past a limit", "Have the producer send less at a time.", Fault::ProducerEvents)
        }
        (RefusalReason::Invalid, _) => (
            "The topic's schema or settings do not allow the events",
            "Correct what the producer sends, or change the topic's schema or settings to allow it.",
            Fault::ProducerEvents,
        ),
        _ => ("The requests are malformed", "Correct what the producer sends.", Fault::ProducerEvents),
    };
    Explanation::new(format!("{why}: {told}."), fix).mending(fault)
}

fn refused(evidence: &RefusalEvidence, finding: FindingState, code: &str, noun: &str) -> Verdict {
    let trends = || evidence.trends.of(evidence.name).filter(|trend| code_of(trend) == code);
    let Some(first) = trends().next() else { return Clear };
    finding.raise(|| {
        let mut explanation = trends().skip(1).take(1).map(reason).fold(reason(first), Explanation::and);
        if let Some((backend, changes)) = evidence.topic.filter(|_| first.view.party == Party::Producer) {
            explanation = match first.view.reason {
                RefusalReason::Full if backend == EMBEDDED => explanation.suspecting("disk-low", EMBEDDED),
                RefusalReason::Unavailable => explanation.suspecting("backend-down", backend),
                RefusalReason::Unknown => explanation.suspecting("topic-missing", evidence.name),
                RefusalReason::Invalid => {
                    let onset = first.began_at + evidence.timing.interval;
                    let changes = changes.before(onset, evidence.timing.window, &["schema", "retention"]);
                    changes.fold(explanation, |explanation, change| {
                        explanation.noting(&change.sentence(evidence.timing.now))
                    })
                }
                _ => explanation,
            };
        }
        if let Some(meant) = evidence.meant.filter(|_| first.view.reason == RefusalReason::Unknown) {
            explanation.fix += &format!(" It probably means {meant}.");
        }
        let who = if first.view.party == Party::Producer { "producers" } else { "consumers" };
        let began_at = trends().map(|trend| trend.began_at).fold(first.began_at, Ord::min);
        let what = format!(
            "Forebay has {noun} {} from its {who} in {}.",
            counted(trends().map(RefusalTrend::count).sum(), "call"),
            span(evidence.timing.now.since(began_at).max(evidence.timing.interval))
        );
        (what, explanation)
    })
}

fn publishes_refused(evidence: &RefusalEvidence, finding: FindingState) -> Verdict {
    refused(evidence, finding, "publishes-refused", "refused")
}

fn access_refused(evidence: &RefusalEvidence, finding: FindingState) -> Verdict {
    refused(evidence, finding, "access-refused", "turned away")
}

fn publishes_duplicate(evidence: &RefusalEvidence, finding: FindingState) -> Verdict {
    let duplicates = evidence.trends.of(evidence.name).find(|trend| trend.view.reason == RefusalReason::Duplicate);
    let Some(trend) = duplicates else { return Clear };
    finding.raise(|| {
        let what = format!(
            "In {} it has stored {}, and passed over {} as duplicates.",
            span(evidence.timing.now.since(trend.began_at)),
            counted(trend.stored, "event"),
            count(trend.count())
        );
        let keys = match trend.has_one_key {
            true => format!("They all have the idempotency key {}", private::event_value(&trend.view.detail)),
            false => "Their idempotency keys had been used before".into(),
        };
        let why = format!("{keys}, so the producer was told that they were stored.");
        let fix = "Give each event an idempotency key of its own, unless the producer means to send these again.";
        (what, Explanation::new(why, fix).mending(Fault::IdempotencyKey))
    })
}
