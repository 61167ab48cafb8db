//! Why a subscription's tries fail, and what to do about it: by what the events share, by the load, or by the kind of
//! failure, in that order.

use std::time::Duration;

use super::advice::{Advice, Fault};
use super::evidence::SubscriptionEvidence;
use super::explanation::Explanation;
use super::links::Trouble;
use super::private;
use super::words::{count, counted, rate, seconds, span};
use crate::cause::{Cause, DeliveryError};
use crate::settings::{Mode, show_duration};
use crate::signs::FailureKind;
use crate::stats::CircuitState;

/// How a host fails that is overloaded, or that answers too late.
const SLOW: &str = "slow";

/// Whether the failure says something about the target as a whole, and seldom about an event.
pub(super) fn is_about_the_target(cause: Option<Cause>, status: Option<u16>) -> bool {
    cause.is_some_and(Cause::is_no_connection)
        || matches!(status, Some(300..=399 | 401..=405 | 407 | 410 | 429 | 502 | 503))
}

fn may_come_from_load(error: &DeliveryError) -> bool {
    use Cause::{Broken, Handler, Refused, Timeout, Unreachable};
    matches!(error.cause, Timeout | Broken | Handler | Refused | Unreachable)
        || matches!(error.status, Some(408 | 500..))
}

pub(super) fn explanation(evidence: &SubscriptionEvidence) -> Explanation {
    let kinds = evidence.failures().map(|trend| trend.kinds(evidence.timing)).unwrap_or_default();
    let mut causes = kinds.into_iter().map(|kind| with_change(evidence, &kind.last, of_kind(evidence, kind)));
    let Some(mut first) = causes.next() else {
        let fix = format!("Mend the consumer; `forebay subscriptions status {}` shows its last error.", evidence.name);
        let why = format!("Its tries fail{}.", evidence.last_error());
        return Explanation::new(why, fix).mending(Fault::ConsumerError).of(Trouble::Failures);
    };
    let is_shared = |step: &Advice| *step == Advice::Mend(Fault::SomeEvents);
    if let Some(second) = causes.find(|other| other.advice != first.advice || other.advice.iter().any(is_shared)) {
        first = first.and(second);
        first.blame.host = None;
    }
    first.of(Trouble::Failures)
}

/// Whether more load would make the failures worse, for all that is known.
pub(super) fn may_be_overload(evidence: &SubscriptionEvidence) -> bool {
    evidence.failures().is_none_or(|trend| {
        let fits = |kind: &FailureKind| may_come_from_load(&kind.last) || kind.last.status == Some(429);
        trend.kinds(evidence.timing).into_iter().any(|kind| fits(kind) && trend.contrast(kind).is_none())
    })
}

fn of_kind(evidence: &SubscriptionEvidence, kind: &FailureKind) -> Explanation {
    let (error, trend) = (&*kind.last, evidence.failures());
    let text = private::failure(&error.to_string(), error.without_answer());
    if let Some(contrast) = trend.and_then(|trend| trend.contrast(kind)) {
        let why = format!("{} They fail with {text}.", contrast.sentence);
        return match error.cause {
            _ if contrast.is_size && error.status == Some(413) => {
                Explanation::new(why, "Raise the target's limit on a request's size, or have the producer send less.")
                    .mending(Fault::BodyLimit)
            }
            Cause::Lease => {
                Explanation::new(why, "Find why the consumer crashes, hangs or takes too long on such events.")
            }
            Cause::Timeout => {
                Explanation::new(why, "Make the consumer finish such events sooner, or raise timeout to suit them.")
            }
            _ => Explanation::new(why, "Make the consumer accept such events, or stop the producer from sending them."),
        }
        .mending(Fault::SomeEvents);
    }
    if let Some(proof) = overload(evidence, error) {
        let mut explanation =
            shed_load(evidence, format!("The consumer is overloaded, and fails with {text}: {proof}."));
        explanation.blame.host = evidence.host().zip(Some(SLOW.into()));
        explanation.blame.load = evidence.activity().busy_slots.ceil() as u32;
        return explanation;
    }
    let mut explanation = match error.cause {
        Cause::Status => by_status(evidence, error.status.unwrap_or_default(), &text),
        cause => by_cause(evidence, cause, &text),
    };
    let is_partial = evidence.stats.circuit_state == CircuitState::Closed
        && trend.is_some_and(|trend| trend.lasting_share.is_some_and(|share| share < 0.8));
    if is_partial
        && is_about_the_target(Some(error.cause), error.status)
        && !matches!(error.status, Some(429 | 502 | 503))
    {
        explanation =
            explanation.noting("Other requests succeed, so look for some instances that differ from the rest.");
    }
    if error.cause == Cause::Timeout {
        explanation.blame.host = evidence.host().zip(Some(SLOW.into()));
    } else if !evidence.some_succeed() && !matches!(error.status, Some(300..=428 | 430..=499)) {
        // Those statuses are about one path or one credential, and not about the host.
        let how = format!("{} {:?}", error.cause, error.status);
        explanation.blame.host = evidence.host().zip(Some(how));
    }
    explanation
}

/// What shows that this failure comes from load.
fn overload(evidence: &SubscriptionEvidence, error: &DeliveryError) -> Option<String> {
    if !may_come_from_load(error) || evidence.stats.mode == Mode::Pull {
        return None;
    }
    let (stats, trend) = (evidence.stats, evidence.failures()?);
    let is_slowness = error.cause == Cause::Timeout || matches!(error.status, Some(408 | 504));
    if let Some(safe) = trend.safe_load.filter(|_| evidence.some_succeed()) {
        return Some(format!("it copes with {} at once, and fails with more", counted(safe.into(), "request")));
    }
    if let Some(proof) = evidence.crowding().filter(|_| is_slowness || evidence.some_succeed()) {
        return Some(proof);
    }
    let activity = evidence.activity();
    let is_busy = stats.concurrency > 1 && activity.busy_slots >= f64::from(stats.concurrency) / 2.0;
    let looks_it = error.status == Some(503) || (is_slowness && activity.failed_share >= 0.5);
    let is_held_down = stats.concurrency < evidence.concurrency_setting() && evidence.trends.behind() > Duration::ZERO;
    (evidence.some_succeed() && looks_it && (is_busy || is_held_down))
        .then(|| format!("with {} at once, it accepts only some", counted(stats.concurrency.into(), "request")))
}

fn shed_load(evidence: &SubscriptionEvidence, why: String) -> Explanation {
    if evidence.settings.adaptive {
        return Explanation::new(why, "Give the consumer more capacity; adaptive already holds the load down.")
            .mending(Fault::Capacity);
    }
    let fix = "Set adaptive = true, so that Forebay sends less at once, and give the consumer more capacity.";
    Explanation::new(why, fix).advising(Advice::subscription("adaptive", true)).mending(Fault::Capacity)
}

fn by_cause(evidence: &SubscriptionEvidence, cause: Cause, text: &str) -> Explanation {
    let host = evidence.host().unwrap_or_else(|| "the target".into());
    let (why, fix, fault) = match cause {
        Cause::Refused => return gone(evidence, format!("Nothing listens at {host}: {text}.")),
        Cause::Timeout => return too_slow(evidence),
        Cause::Lease => return leases_run_out(evidence),
        Cause::Dns => (
            format!("The name of {host} does not resolve: {text}."),
            "Correct the host name in target, or mend its DNS record.",
            Fault::Dns,
        ),
        Cause::Unreachable => (
            format!("No connection reaches {host}: {text}."),
            "Check that the host is up, and that no firewall or route keeps this server from it.",
            Fault::Network,
        ),
        Cause::Tls => (format!("The TLS handshake with {host} fails: {text}."), tls_fix(text), Fault::Certificate),
        Cause::ForbiddenAddress => (
            format!("The address of {host} is outside target_networks: {text}."),
            "Correct target, or add its network to target_networks.",
            Fault::TargetNetworks,
        ),
        Cause::Broken => (
            format!("The consumer takes the request, and hangs up without an answer: {text}."),
            "Look for a crash in the consumer's log, or for a proxy that cuts the connection.",
            Fault::Crash,
        ),
        _ => (
            format!("The consumer reports a failure of its own: {text}."),
            "Look for that error in the consumer's log, and check what it depends on and its last release.",
            Fault::ConsumerError,
        ),
    };
    Explanation::new(why, fix).mending(fault)
}

/// `text` holds the TLS library's own message.
fn tls_fix(text: &str) -> &'static str {
    let text = text.to_ascii_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if says(&["expired"]) {
        "Renew the target's certificate."
    } else if says(&["not valid for", "notvalidforname"]) {
        "Use a host name in target that the certificate covers, or give the target a certificate for this one."
    } else if says(&["issuer", "trust", "self-signed", "causedasendentity"]) {
        "Set target_ca to the authority that signed the target's certificate, or give the target a trusted one."
    } else {
        "Check the target's certificate and target_ca, and that its port speaks https."
    }
}

fn by_status(evidence: &SubscriptionEvidence, status: u16, text: &str) -> Explanation {
    let batch = evidence.settings.push_batch;
    let (why, fix, fault) = match status {
        429 => return over_quota(evidence, text),
        502 | 503 if !evidence.some_succeed() => {
            return gone(evidence, format!("The target says that the consumer is not available: {text}."));
        }
        502 | 503 => (
            "Some requests find the consumer unavailable, whatever the event",
            "Look for an instance of the consumer that is down or keeps restarting.",
            Fault::ConsumerDown,
        ),
        300..=399 => ("The target has moved", "Set target to the URL that it redirects to.", Fault::Url),
        401 | 403 | 407 => (
            "The target does not accept Forebay's credentials",
            "Put a valid credential in headers or signing_secret, or have the target allow this one again.",
            Fault::Credentials,
        ),
        404 | 405 | 410 => (
            "The target takes no POST at that URL",
            "Correct the path in target, or have the consumer take POST there again.",
            Fault::Url,
        ),
        413 => (
            "The requests are larger than the target allows",
            "Raise the target's limit on a request's size, or have the producer send less.",
            Fault::BodyLimit,
        ),
        408 | 504 => (
            "A proxy before the consumer gives up waiting for it",
            "Find what makes the consumer slow, or raise that proxy's time limit.",
            Fault::Hang,
        ),
        400..=499 if batch > 1 => (
            "The consumer rejects what it is sent, which is in the shape of a batch",
            "Check that the consumer reads batches, and whether the producer's format has changed.",
            Fault::Format,
        ),
        400..=499 => (
            "The consumer rejects what it is sent",
            "Compare an event with what the consumer expects: the format has changed on one side.",
            Fault::Format,
        ),
        _ => (
            "The consumer is up, and fails with an error of its own",
            "Look for that error in the consumer's log, and check what it depends on and its last release.",
            Fault::ConsumerError,
        ),
    };
    Explanation::new(format!("{why}: {text}."), fix).mending(fault)
}

fn gone(evidence: &SubscriptionEvidence, why: String) -> Explanation {
    const PROBES_PER_LIMIT: u32 = 10;
    let reset = evidence.settings.breaker_reset;
    let sooner = evidence.least_age_limit().map(|limit| (limit / PROBES_PER_LIMIT).as_secs().max(1));
    let is_open = evidence.stats.circuit_state != CircuitState::Closed;
    let Some(sooner) = sooner.filter(|sooner| is_open && reset > Duration::from_secs(*sooner)) else {
        let fix = "Bring the consumer back, or correct target if it has moved; delivery then goes on by itself.";
        return Explanation::new(why, fix).mending(Fault::ConsumerDown);
    };
    let fix = format!(
        "Bring the consumer back, and lower breaker_reset from {} to {sooner} s so that it is noticed in time.",
        span(reset)
    );
    Explanation::new(why, fix)
        .mending(Fault::ConsumerDown)
        .advising(Advice::subscription("breaker_reset", format!("{sooner}s")))
}

/// A `timeout` that leaves room for a consumer that only just misses the present one.
fn longer_timeout(evidence: &SubscriptionEvidence) -> (String, Advice) {
    let timeout = evidence.settings.timeout;
    let longer = Duration::from_secs(timeout.saturating_mul(4).as_secs().max(5));
    (
        format!("timeout from {} to {}", span(timeout), span(longer)),
        Advice::subscription("timeout", show_duration(longer)),
    )
}

fn too_slow(evidence: &SubscriptionEvidence) -> Explanation {
    let (timeout, (raise, step)) = (evidence.settings.timeout, longer_timeout(evidence));
    let why = format!("The consumer does not answer within timeout ({})", span(timeout));
    match evidence.trends.usual.map(|usual| usual.delivery_seconds) {
        Some(usual) if usual * 4.0 < timeout.as_secs_f64() => Explanation::new(
            format!("{why}; it usually takes {}.", seconds(usual)),
            format!("Find where the consumer hangs; if it now needs longer, raise {raise}."),
        )
        .mending(Fault::Hang)
        .advising(step),
        _ => Explanation::new(format!("{why}."), format!("Raise {raise}, or find why the consumer is slow or hangs."))
            .advising(step)
            .mending(Fault::Hang),
    }
}

fn leases_run_out(evidence: &SubscriptionEvidence) -> Explanation {
    let onset = evidence.failures().map(|trend| trend.record.began_at);
    if evidence.stats.signs.late_receipt_at >= onset {
        let (raise, step) = longer_timeout(evidence);
        let fix = format!("Raise {raise} (or the pull's own lease), pull fewer at a time, or extend the leases.");
        return Explanation::new("The consumer acknowledges events after their lease has run out.", fix).advising(step);
    }
    let silence = evidence.timing.now.since(evidence.stats.signs.pulled_at);
    if silence > evidence.settings.timeout + evidence.timing.lasting() {
        let why = format!("Its consumer let its leases run out, and has not pulled for {}.", span(silence));
        return Explanation::new(why, "Start the consumer, or restart it if it hangs.").mending(Fault::ConsumerDown);
    }
    let fix = "Make the consumer ack each event; look for one that crashes or hangs after it pulls.";
    Explanation::new("The consumer pulls events and never acknowledges them, so their lease runs out.", fix)
        .mending(Fault::Acks)
}

fn over_quota(evidence: &SubscriptionEvidence, text: &str) -> Explanation {
    let (inflow, _) = evidence.trends.flows(evidence.timing.window);
    let accepted = evidence.failures().map_or(0.0, |trend| trend.strained_rate());
    let why = format!("The target limits its rate, and accepts {}: {text}.", rate(accepted));
    let limit = (accepted * 0.8).floor();
    if limit < 1.0 || evidence.settings.rate_limit.is_some_and(|present| present <= accepted) {
        return Explanation::new(why, "Have the target's quota raised, or set rate_limit to what it allows.")
            .mending(Fault::Quota);
    }
    let (step, limit_words) = (Advice::subscription("rate_limit", limit), count(limit as u64));
    if inflow < limit {
        return Explanation::new(why, format!("Set rate_limit to {limit_words}, which is enough to keep up."))
            .advising(step);
    }
    let fix = format!(
        "Have the target's quota raised above {}; until then, rate_limit = {limit_words} spares it.",
        rate(inflow)
    );
    Explanation::new(why, fix).mending(Fault::Quota)
}

/// The settings whose change can lead to this failure.
fn suspect_keys(error: &DeliveryError) -> &'static [&'static str] {
    match (error.cause, error.status) {
        (Cause::Tls, _) => &["target", "target_ca"],
        (Cause::Dns | Cause::Refused | Cause::Unreachable | Cause::ForbiddenAddress, _) => &["target"],
        (Cause::Lease, _) => &["timeout", "batch_size"],
        (Cause::Timeout, _) => {
            &["target", "timeout", "push_batch", "concurrency", "rate_limit", "adaptive", "order_by"]
        }
        (_, Some(401 | 403 | 407)) => &["target", "headers", "signing_secret"],
        (_, Some(300..=399 | 404 | 405 | 410)) => &["target"],
        (_, Some(408 | 429 | 502..=504)) => {
            &["target", "push_batch", "concurrency", "rate_limit", "adaptive", "order_by"]
        }
        (_, Some(400..=499)) => {
            &["target", "headers", "signing_secret", "push_batch", "match", "filter", "topics", "order_by"]
        }
        _ => &["target", "headers", "push_batch", "match", "filter", "topics", "concurrency", "order_by"],
    }
}

/// If the failures began with a change that can cause them, undoing it comes first.
fn with_change(evidence: &SubscriptionEvidence, error: &DeliveryError, mut explanation: Explanation) -> Explanation {
    const LOAD_KEYS: [&str; 3] = ["concurrency", "rate_limit", "adaptive"];
    let Some(trend) = evidence.failures() else { return explanation };
    let (onset, soon) =
        (trend.onset().unwrap_or(trend.record.began_at), evidence.timing.lasting() + evidence.settings.timeout);
    let is_load = error.status == Some(429) || explanation.advice.contains(&Advice::Mend(Fault::Capacity));
    let changes = evidence.trends.changes.before(onset + evidence.timing.interval, soon, suspect_keys(error));
    let changes: Vec<_> = changes.filter(|change| is_load || !LOAD_KEYS.contains(&change.key)).collect();
    if changes.is_empty() {
        return explanation;
    }
    for change in &changes {
        explanation = explanation.noting(&change.sentence(evidence.timing.now));
        explanation.advice.retain(|step| !matches!(step, Advice::Subscription { key, .. } if *key == change.key));
    }
    let keys: Vec<_> = changes.iter().map(|change| change.key).collect();
    explanation.fix = format!("Undo the change of {}. If it must stay: {}", keys.join(" and "), explanation.fix);
    explanation.advice.splice(..0, changes.iter().map(|change| change.undo()));
    explanation.blame.host = None;
    explanation
}
