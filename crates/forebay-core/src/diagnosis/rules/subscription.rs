//! Findings whose subject is a subscription.

use std::time::Duration;

use bytesize::ByteSize;

use super::Verdict::Clear;
use super::{FindingKind, FindingState, Verdict, kind};
use crate::diagnosis::advice::{Advice, Fault};
use crate::diagnosis::bottleneck;
use crate::diagnosis::evidence::SubscriptionEvidence;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::forecast::{self, Forecast, LossRule};
use crate::diagnosis::links::Trouble;
use crate::diagnosis::status::Severity::{Critical, Info, Warning};
use crate::diagnosis::words::{ago, count, counted, figure, rate, seconds, span};
use crate::ledger::{Loss, LossReason};
use crate::order::OrderBy;
use crate::stats::{CircuitState, State};

pub type Rule = fn(&SubscriptionEvidence, FindingState) -> Verdict;

pub const RULES: &[(FindingKind, Rule)] = &[
    (kind("backlog-growing", Warning, 2), backlog_growing),
    (kind("backlog-full", Warning, 0), backlog_full),
    (kind("loss-imminent", Critical, 8), loss_imminent),
    (kind("events-lost", Critical, 0), events_lost),
    (kind("stalled", Warning, 0), stalled),
    (kind("consumer-absent", Warning, 0), consumer_absent),
    (kind("expiring", Warning, 0), expiring),
    (kind("breaker-open", Warning, 2), breaker_open),
    (kind("poison-event", Warning, 2), poison_event),
    (kind("idle-consumers", Info, 0), idle_consumers),
    (kind("hot-key", Warning, 2), hot_key),
    (kind("worker-stuck", Critical, 0), worker_stuck),
    (kind("invariant-broken", Critical, 0), invariant_broken),
];

fn flows(evidence: &SubscriptionEvidence) -> String {
    let (inflow, outflow) = evidence.trends.flows(evidence.timing.window);
    format!("{} in, {} out", rate(inflow), rate(if evidence.is_stopped() { 0.0 } else { outflow }))
}

pub fn waiting(evidence: &SubscriptionEvidence) -> String {
    format!("{} waiting, the oldest for {}", counted(evidence.due(), "event"), span(evidence.lag()))
}

fn backlog_growing(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let window = evidence.timing.window;
    let growing = evidence.trends.feeds().iter().any(|feed| match finding.is_raised() {
        true => !feed.behind().is_zero() && feed.growth(window / 2).max(feed.growth(window)) > 0.0,
        false => feed.rose_through(window),
    });
    if !growing {
        return Clear;
    }
    finding.raise(|| {
        (
            format!("The backlog has grown for a whole rate_window: {}; {}.", flows(evidence), waiting(evidence)),
            bottleneck::explanation(evidence),
        )
    })
}

fn backlog_full(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    if evidence.around.blocks.is_none() {
        return Clear;
    }
    finding.raise(|| {
        let bound = if evidence.settings.max_backlog.is_some() { "max_backlog" } else { "max_backlog_bytes" };
        let what = format!("Its backlog is at {bound}, so publishes are being refused; {}.", waiting(evidence));
        (what, bottleneck::explanation(evidence))
    })
}

fn loss_imminent(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let Some(Forecast { seconds: left, limit }) = forecast::forecast(evidence) else { return Clear };
    let horizon = evidence.timing.horizon().as_secs_f64() * if finding.is_raised() { 1.5 } else { 1.0 };
    // A trend has to last in proportion to how far it is followed, so that a short burst raises nothing.
    let watched = evidence.trends.trend();
    let sure = evidence.is_stopped() || watched >= evidence.timing.window / 2 || watched.as_secs_f64() * 3.0 >= left;
    if left > horizon || !(sure || finding.is_raised()) {
        return Clear;
    }
    finding.raise(|| {
        let when = if forecast::is_losing(evidence) {
            "events are being lost".into()
        } else {
            format!("first loss in {}", seconds(left))
        };
        let to = match limit {
            LossRule::Age(age) if evidence.settings.max_backlog_age == Some(age) => {
                format!("max_backlog_age ({})", span(age))
            }
            LossRule::Age(age) => format!("retention ({})", span(age)),
            LossRule::Events(max) => format!("max_backlog ({})", count(max)),
            LossRule::Bytes(max) => format!("max_backlog_bytes ({})", ByteSize(max)),
            LossRule::BrokerSize => "the broker's limit on the topic's size (on Kafka, retention.bytes)".into(),
            LossRule::Expiry(after) => format!("expire_after ({})", span(after)),
        };
        let mut explanation = bottleneck::explanation(evidence);
        explanation.fix += &format!(" Raising {to} buys time.");
        (format!("{}; {when}, to {to}; {}.", flows(evidence), waiting(evidence)), explanation)
    })
}

fn events_lost(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let recent = || evidence.losses().filter(|loss| evidence.age_of(loss.at) < evidence.timing.horizon());
    let Some(last) = recent().max_by_key(|loss| loss.at) else { return Clear };
    finding.raise(|| {
        let what = format!(
            "Lost {}, the last {} ({} to {} on {}).",
            counted(recent().map(|loss| loss.count).sum(), "event"),
            ago(evidence.age_of(last.at)),
            last.first_id,
            last.last_id,
            last.topic
        );
        (what, loss_remedy(evidence, last))
    })
}

fn loss_remedy(evidence: &SubscriptionEvidence, loss: &Loss) -> Explanation {
    let feed = evidence.stats.feeds.iter().find(|feed| feed.topic == loss.topic);
    let limit = feed.and_then(|feed| evidence.age_limit(feed));
    let (why, fix) = match loss.reason {
        LossReason::Retention => {
            let key = if limit.is_some() && limit == evidence.settings.max_backlog_age {
                "max_backlog_age"
            } else {
                "retention"
            };
            let limit = limit.map(|limit| format!(" ({})", span(limit))).unwrap_or_default();
            (
                format!("They were still unfinished at {key}{limit}."),
                format!("Raise {key}{limit} to outlast such a delay."),
            )
        }
        LossReason::Overflow => (
            "The backlog was at its bound, and overflow drops events.".into(),
            "Raise max_backlog or max_backlog_bytes, or set overflow = \"block\".".into(),
        ),
        LossReason::Expired => (
            "The consumer was away for longer than expire_after.".into(),
            format!("Raise expire_after; `forebay subscriptions resume {}` starts it again.", evidence.name),
        ),
        LossReason::Trimmed => (
            "They were removed at the broker, or with their topic, before it had finished them.".into(),
            format!("Find what trims or deletes {}, and give it a longer limit.", loss.topic),
        ),
    };
    if loss.reason == LossReason::Trimmed {
        let trimmed = Explanation::new(why, fix)
            .mending(Fault::BrokerSettings)
            .suspecting("topic-missing", &loss.topic)
            .suspecting("records-damaged", &loss.topic);
        return evidence
            .around
            .unsafe_backend
            .into_iter()
            .fold(trimmed, |it, name| it.suspecting("broker-unsafe", name));
    }
    let goes_on = forecast::is_losing(evidence) || evidence.is_stopped() || forecast::forecast(evidence).is_some();
    if !goes_on {
        return Explanation::new(why, fix);
    }
    let cause = bottleneck::explanation(evidence);
    Explanation { why: format!("{why} {}", cause.why), ..cause }
}

fn stalled(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let stats = evidence.stats;
    let oldest = stats.feeds.iter().filter(|feed| feed.attached).filter_map(|feed| feed.oldest_due).min();
    let Some(oldest) = oldest.filter(|_| stats.state == State::Active && !evidence.is_absent()) else { return Clear };
    let still_since = oldest.max(stats.last_finished_at.unwrap_or_default());
    let stalled = match finding.since {
        Some(raised) => stats.last_finished_at.is_none_or(|finished| finished <= raised),
        None => {
            evidence.timing.now.since(still_since.max(evidence.trends.active_since)) >= evidence.settings.stall_after
        }
    };
    if !stalled {
        return Clear;
    }
    finding.raise(|| {
        let what = format!(
            "Nothing has finished for {}, with {}.",
            span(evidence.timing.now.since(still_since)),
            waiting(evidence)
        );
        let blocked = || evidence.poison().map(|blocker| bottleneck::poison(evidence, blocker));
        (
            what,
            bottleneck::not_delivering(evidence)
                .or_else(blocked)
                .unwrap_or_else(|| bottleneck::idle_consumer(evidence)),
        )
    })
}

fn consumer_absent(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    if evidence.stats.state != State::Active || !evidence.is_absent() || evidence.due() == 0 {
        return Clear;
    }
    finding.raise(|| {
        let what = format!("Its consumer has been away for {}, with {}.", span(evidence.stats.away), waiting(evidence));
        (what, bottleneck::explanation(evidence))
    })
}

fn expiring(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let (name, away, expired) = (evidence.name, evidence.stats.away, evidence.stats.state == State::Expired);
    let Some(after) = evidence.settings.expire_after.filter(|after| expired || away >= *after / 2) else {
        return Clear;
    };
    finding.raise(|| {
        let why = format!(
            "Its consumer has been away for {}, and expire_after is {}.",
            span(away.max(if expired { after } else { away })),
            span(after)
        );
        if expired {
            let fix = format!("Start the consumer and run `forebay subscriptions resume {name}`, or delete it.");
            let explanation = Explanation::new(why, fix).advising(Advice::Resume).mending(Fault::ConsumerDown);
            return ("It has expired, and keeps no events.".into(), explanation.of(Trouble::Halted));
        }
        let backlog = counted(evidence.stats.ledger.backlog(), "event");
        let what =
            format!("It expires in {}, and its backlog of {backlog} is then let go.", span(after.saturating_sub(away)));
        let cause = bottleneck::not_delivering(evidence).unwrap_or_else(|| bottleneck::not_pulled(evidence));
        let fix = format!("{} Raising expire_after buys time.", cause.fix);
        (what, Explanation { why: format!("{why} {}", cause.why), fix, ..cause })
    })
}

fn breaker_open(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    if evidence.stats.circuit_state == CircuitState::Closed {
        return Clear;
    }
    finding.raise(|| {
        let probe = match evidence.stats.probe_at.filter(|at| *at > evidence.timing.now) {
            Some(at) => format!("the next probe goes out in {}", span(at.since(evidence.timing.now))),
            None => "the next delivery is a probe".into(),
        };
        (format!("Its breaker is open, with {}; {probe}.", waiting(evidence)), bottleneck::behind_the_breaker(evidence))
    })
}

fn poison_event(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    // Behind an open breaker every event has been failing, so none stands out.
    let stands_out = finding.is_raised() || evidence.stats.circuit_state == CircuitState::Closed;
    let Some(blocker) = evidence.poison().filter(|_| stands_out) else { return Clear };
    finding.raise(|| {
        let what = format!(
            "Event {} has failed {} in {}, and holds up {}.",
            blocker.id,
            counted(blocker.tries.into(), "time"),
            span(evidence.timing.now.since(blocker.since)),
            counted(blocker.waiting, "other")
        );
        (what, bottleneck::poison(evidence, blocker))
    })
}

fn idle_consumers(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let (concurrency, partitions) = (evidence.concurrency_setting(), evidence.partitions());
    let known = partitions > 0 && evidence.stats.feeds.iter().all(|feed| feed.partitions > 0);
    if evidence.settings.order_by != OrderBy::Partition || !known || concurrency <= partitions {
        return Clear;
    }
    finding.raise(|| {
        let [idle, slots] = [concurrency - partitions, concurrency].map(|slots| count(slots.into()));
        let why = format!("It is ordered by partition, and has {}.", counted(partitions.into(), "partition"));
        let fix =
            format!("Set order_by = \"key\", raise partitions, or lower concurrency from {slots} to {partitions}.");
        let explanation = Explanation::new(why, fix).advising(Advice::subscription("order_by", "key"));
        (format!("{idle} of its {slots} slots can never be used."), explanation)
    })
}

fn hot_key(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    const WATCH_MAX: Duration = Duration::from_secs(10);
    let window = evidence.timing.window;
    let Some(key) = evidence.hot_key(if finding.is_raised() { 0.4 } else { 0.5 }) else { return Clear };
    if !finding.is_raised() {
        let (inflow, outflow) = evidence.trends.flows(window);
        let passing_burst = (outflow - inflow) * window.as_secs_f64() > evidence.due() as f64;
        if evidence.trends.trend() < window.min(WATCH_MAX) || passing_burst {
            return Clear;
        }
    }
    finding.raise(|| {
        let share = figure((key.events as f64 / evidence.due() as f64).min(1.0) * 100.0);
        let what = format!(
            "{share}% of the backlog, {}, is in {}.",
            counted(key.events, "event"),
            evidence.lane_name(&key.value)
        );
        // While little is delivered, the backlog only has the shape of the traffic.
        let mut explanation = bottleneck::hot_key(evidence, key);
        if evidence.is_stopped() || evidence.around.draining || evidence.is_failing() {
            let cause = bottleneck::explanation(evidence);
            explanation = Explanation { why: format!("{} {}", cause.why, explanation.why), ..cause };
        }
        (what, explanation)
    })
}

fn worker_stuck(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let Some(stuck_for) = evidence.stuck_for else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(
            "A handler that blocks its thread, a starved processor or a fault in Forebay can each do this.",
            "Restart the server, which loses no event; /livez fails so that a supervisor will.",
        )
        .advising(Advice::Restart);
        (format!("Its worker has not answered for {}, so nothing is delivered.", span(stuck_for)), explanation)
    })
}

fn invariant_broken(evidence: &SubscriptionEvidence, finding: FindingState) -> Verdict {
    let recent =
        evidence.last_restart.filter(|restart| evidence.timing.now.since(restart.at) < evidence.timing.horizon());
    let Some(restart) = recent else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(
            format!("This is a fault in Forebay. The check that failed: {}.", restart.invariant),
            "Report it, with the server's log. No event is lost, but those that were in flight are delivered again.",
        );
        let times = counted(restart.count, "time");
        (format!("It failed a check of its own counts, and has been restarted from its store {times}."), explanation)
    })
}
