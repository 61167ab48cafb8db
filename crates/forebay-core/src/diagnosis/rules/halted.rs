//! Findings about a subscription that Forebay itself does not deliver.

use std::time::Duration;

use super::Verdict::Clear;
use super::subscription::{Rule, waiting};
use super::{FindingKind, FindingState, Verdict, kind};
use crate::diagnosis::bottleneck;
use crate::diagnosis::evidence::SubscriptionEvidence;
use crate::diagnosis::status::Severity::{Critical, Warning};
use crate::diagnosis::words::{ago, counted, span};
use crate::stats::State;

/// A feed that fails is attached again after a second, which mends most failures.
const DETACHED_MIN: Duration = Duration::from_secs(3);

pub const RULES: &[(FindingKind, Rule)] = &[
    (kind("cannot-attach", Warning, 1), cannot_attach),
    (kind("disabled", Warning, 0), disabled),
    (kind("expired", Critical, 0), expired),
    (kind("left-paused", Warning, 0), left_paused),
    (kind("orphaned", Warning, 0), orphaned),
];

fn cannot_attach(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let Some((failure, since)) = evidence.attach_failure.zip(evidence.trends.detached_since()) else { return Clear };
    let lasted = evidence.timing.now.since(since);
    if lasted < DETACHED_MIN && !finding.is_raised() {
        return Clear;
    }
    finding.raise(|| {
        let what = format!("It has not been able to read the topic {} for {}.", failure.topic, span(lasted));
        (what, bottleneck::detached(evidence))
    })
}

/// Once it has been in this state for `lasted`.
fn halted(
    evidence: &SubscriptionEvidence,
    finding: FindingState,
    (state, lasted): (State, Duration),
    what: impl FnOnce(String) -> String,
) -> Verdict {
    let held = evidence.timing.now.since(evidence.trends.state_since);
    if evidence.stats.state != state || (held < lasted && !finding.is_raised()) {
        return Clear;
    }
    finding.raise(|| (what(span(held)), bottleneck::explanation(evidence)))
}

fn disabled(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let Some(disabling) = evidence.stats.disabled else { return Clear };
    halted(evidence, finding, (State::Disabled, Duration::ZERO), |_| {
        let when = ago(evidence.timing.now.since(disabling.at));
        format!("It was disabled {when}, and sends nothing; it keeps {}.", counted(evidence.due(), "event"))
    })
}

fn expired(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let lost = || counted(evidence.stats.ledger.lost, "event");
    halted(evidence, finding, (State::Expired, Duration::ZERO), |_| {
        format!("It has expired, and loses every event that is published; it has lost {} in all.", lost())
    })
}

fn left_paused(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    if evidence.due() == 0 {
        return Clear;
    }
    let what = |held| format!("It has been paused for {held}, with {}.", waiting(evidence));
    halted(evidence, finding, (State::Paused, evidence.settings.stall_after), what)
}

fn orphaned(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    if evidence.due() == 0 {
        return Clear;
    }
    let what = |held| format!("It has had no consumer for {held}, with {}.", waiting(evidence));
    halted(evidence, finding, (State::Orphaned, evidence.timing.window), what)
}
