//! Findings about what a topic's broker reports as a [`TopicCondition`].

use std::time::Duration;

use super::Verdict::Clear;
use super::topic::TopicEvidence;
use super::{FindingState, Verdict};
use crate::diagnosis::advice::Fault;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::survey::TopicCondition;
use crate::diagnosis::words::{ago, quoted, span};

/// A read that fails once is tried again within a second.
const UNROUTABLE_FOR: Duration = Duration::from_secs(5);

fn conditions<'a>(evidence: &TopicEvidence<'a>) -> impl Iterator<Item = &'a TopicCondition> {
    evidence.view.state.iter().flat_map(|state| &state.conditions)
}

pub(super) fn forecast_unknown(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    if evidence.view.subscriptions.is_empty() || !conditions(evidence).any(|it| *it == TopicCondition::SettingsHidden) {
        return Clear;
    }
    finding.raise(|| {
        let name = evidence.view.resolved.settings.broker_name.as_deref().unwrap_or(&evidence.view.name);
        let explanation = Explanation::new(
            "The broker does not let Forebay read the topic's settings, so its retention is unknown.",
            format!("Give Forebay's user the right DescribeConfigs on the topic {name}."),
        );
        ("Forebay cannot warn before its unread events are lost.".into(), explanation.mending(Fault::BrokerSettings))
    })
}

pub(super) fn transaction_open(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let open = conditions(evidence).find_map(|condition| match condition {
        TopicCondition::OpenTransaction { partition, since } => {
            Some((partition, evidence.clock.age_of(*since, evidence.now)))
        }
        _ => None,
    });
    let Some((partition, lasted)) = open.filter(|(_, lasted)| *lasted >= evidence.window) else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(
            "A producer has a transaction open, and nothing after its first record can be read until it ends.",
            "Have the producer commit or abort it; `kafka-transactions.sh find-hanging` finds one that it has left.",
        );
        let what = format!("The end of partition {partition} has been held back for {}.", span(lasted));
        (what, explanation.mending(Fault::ProducerStopped))
    })
}

pub(super) fn partition_unreadable(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let unreadable = conditions(evidence)
        .find(|it| matches!(it, TopicCondition::Unreadable { .. } | TopicCondition::Unroutable { .. }));
    if let Some(TopicCondition::Unroutable { reason, since }) = unreadable {
        return log_unreadable(evidence, finding, reason, evidence.clock.age_of(*since, evidence.now));
    }
    let Some(TopicCondition::Unreadable { partition, offset, since }) = unreadable else { return Clear };
    finding.raise(|| {
        let lasted = span(evidence.clock.age_of(*since, evidence.now));
        let explanation = Explanation::new(
            "The broker has records there and hands over none: it has no leader for them, or its log is damaged.",
            "Check the broker's log, and give the partition another leader; `forebay subscriptions seek` goes past it.",
        )
        .mending(Fault::Broker)
        .suspecting("backend-down", &evidence.view.resolved.settings.backend);
        (format!("Partition {partition} has been unreadable from offset {offset} for {lasted}."), explanation)
    })
}

fn log_unreadable(evidence: &TopicEvidence, finding: FindingState, reason: &str, lasted: Duration) -> Verdict {
    if lasted < UNROUTABLE_FOR {
        return Clear;
    }
    finding.raise(|| {
        let explanation = Explanation::new(
            "Its subscriptions with a `match` get no new events meanwhile, and count them all as lag.",
            "Check the store, and the server's log.",
        )
        .mending(Fault::Broker)
        .suspecting("backend-down", &evidence.view.resolved.settings.backend);
        (format!("Its log has been unreadable for {}: {reason}.", span(lasted)), explanation)
    })
}

pub(super) fn records_damaged(evidence: &TopicEvidence, finding: FindingState) -> Verdict {
    let damaged = conditions(evidence).find(|it| matches!(it, TopicCondition::Damaged { .. }));
    let Some(TopicCondition::Damaged { partition, first, last, reason, at }) = damaged else { return Clear };
    let age = evidence.clock.age_of(*at, evidence.now);
    if age >= evidence.window.saturating_mul(10) {
        return Clear;
    }
    finding.raise(|| {
        let explanation = Explanation::new(
            format!("They are damaged at the broker: {}.", quoted(reason)),
            "Check the broker's disk. If another replica has them whole, make it the leader and seek back to them.",
        );
        let what = format!("Offsets {first} to {last} of partition {partition} were passed over {}.", ago(age));
        (what, explanation.mending(Fault::Broker))
    })
}
