//! When, at the present rates, a subscription first loses an event.

use std::time::Duration;

use super::evidence::SubscriptionEvidence;
use super::feed_trend::{FeedTrend, age, due};
use crate::feed::BrokerLimit;
use crate::retry::{DeadLetterPolicy, RetryPolicy};
use crate::settings::Overflow;
use crate::stats::{FeedStats, State};

/// An age that gains less than this each second is level.
const AGEING_MIN: f64 = 0.005;

/// The rule by which the first event would be lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LossRule {
    Age(Duration),
    Events(u64),
    Bytes(u64),
    Expiry(Duration),
    /// The broker's own limit on the topic's size.
    BrokerSize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Forecast {
    pub seconds: f64,
    pub limit: LossRule,
}

pub(super) fn seconds_until_loss(evidence: &SubscriptionEvidence) -> Option<f64> {
    if is_losing(evidence) { Some(0.0) } else { forecast(evidence).map(|forecast| forecast.seconds) }
}

/// A broker may drop events by a rule that the forecast cannot see.
pub(super) fn is_unknown(evidence: &SubscriptionEvidence) -> bool {
    evidence.stats.feeds.iter().any(|feed| feed.broker_limit == BrokerLimit::Unknown)
}

/// It lost an event a moment ago, and has more to lose.
pub(super) fn is_losing(evidence: &SubscriptionEvidence) -> bool {
    let moment = evidence.timing.grace().max(Duration::from_secs(1));
    (evidence.stats.ledger.backlog() > 0 || evidence.stats.state == State::Expired)
        && evidence.losses().any(|loss| evidence.age_of(loss.at) < moment)
}

pub(super) fn forecast(evidence: &SubscriptionEvidence) -> Option<Forecast> {
    if evidence.stats.ledger.backlog() == 0 {
        return None;
    }
    let feeds =
        evidence.stats.feeds.iter().zip(evidence.trends.feeds()).filter(|(feed, past)| feed.topic == past.topic);
    let by_feed = feeds.flat_map(|(feed, past)| [until_age(evidence, feed, past), until_size(evidence, feed, past)]);
    let all = by_feed.chain([until_bound(evidence), until_expiry(evidence)]).flatten();
    all.min_by(|a, b| a.seconds.total_cmp(&b.seconds))
}

fn until_age(evidence: &SubscriptionEvidence, feed: &FeedStats, past: &FeedTrend) -> Option<Forecast> {
    let (headroom, limit) = (feed.first_deadline?.since(evidence.timing.now), evidence.age_limit(feed)?);
    Some(Forecast { seconds: until_deadline(evidence, feed, past, headroom, limit)?, limit: LossRule::Age(limit) })
}

/// At a steady rate of publishing, a limit on the topic's size is one more deadline.
fn until_size(evidence: &SubscriptionEvidence, feed: &FeedStats, past: &FeedTrend) -> Option<Forecast> {
    let BrokerLimit::Room(events) = feed.broker_limit else { return None };
    let rate = past.arrival_rate(evidence.trends.present(evidence.timing.window));
    let headroom =
        if events == 0 { Duration::ZERO } else { Duration::try_from_secs_f64(f64::from(events) / rate).ok()? };
    // Past its limit, a broker drops events when it next looks. A forecast of 0 would say that it has.
    let headroom = headroom.max(Duration::from_secs(1));
    let limit = age(evidence.timing.now, feed).saturating_add(headroom);
    let seconds = until_deadline(evidence, feed, past, headroom, limit).filter(|_| due(&feed.ledger) > 0)?;
    Some(Forecast { seconds, limit: LossRule::BrokerSize })
}

/// The oldest event is lost at the age `limit`, which is `headroom` away.
fn until_deadline(
    evidence: &SubscriptionEvidence,
    feed: &FeedStats,
    past: &FeedTrend,
    headroom: Duration,
    limit: Duration,
) -> Option<f64> {
    let headroom = headroom.as_secs_f64();
    if evidence.is_stopped() || !feed.attached {
        return Some(headroom);
    }
    if due(&feed.ledger) == 0 || past.behind() < evidence.timing.interval {
        return None;
    }
    if let Some(retrying) = oldest_retries_for(evidence, feed) {
        return (retrying > headroom).then_some(headroom);
    }
    let flow = past.flow(evidence.timing.window);
    let patience = (evidence.timing.window / 2).min(limit / 4);
    if past.silent() >= patience {
        return Some(headroom);
    }
    if flow.outflow == 0.0 {
        // A consumer at work on its first events, or between two polls, gets time to show its pace.
        let consumer_seen = evidence.stats.in_flight > 0 || past.handled_within(evidence.timing.window);
        return (!consumer_seen).then_some(headroom);
    }
    if flow.losing && flow.growing {
        return Some(headroom);
    }
    let seconds = (flow.ageing > AGEING_MIN).then(|| headroom / flow.ageing.min(1.0))?;
    // The oldest events of a burst age like any others, but only until the consumer is through with them.
    let too_late = match past.left_with_oldest() {
        Some(left) => left > flow.outflow * seconds,
        None => due(&feed.ledger) as f64 > (flow.outflow - flow.inflow) * seconds,
    };
    (flow.growing || too_late).then_some(seconds)
}

/// If the oldest event is waiting for retries: for how many more seconds, should they all fail.
fn oldest_retries_for(evidence: &SubscriptionEvidence, feed: &FeedStats) -> Option<f64> {
    let policy = &evidence.settings.retry;
    match &feed.blocker {
        Some(blocker) if feed.oldest_due.is_some_and(|oldest| blocker.since <= oldest) && blocker.attempts > 1 => {
            Some(retry_seconds(policy, blocker.attempts))
        }
        _ if feed.ledger.lag == 0 => Some(retry_seconds(policy, 1) - age(evidence.timing.now, feed).as_secs_f64()),
        _ => None,
    }
}

/// The mean waits from the one after attempt `spent` to the last.
fn retry_seconds(policy: &RetryPolicy, spent: u32) -> f64 {
    const WAITS_SUMMED: usize = 64;
    if policy.dead_letter == DeadLetterPolicy::Requeue {
        return f64::INFINITY;
    }
    let waits = spent..policy.max_attempts;
    let wait = |attempts| policy.wait(attempts, 0.5).as_secs_f64();
    let rest = waits.len().saturating_sub(WAITS_SUMMED) as f64 * wait(policy.max_attempts);
    waits.take(WAITS_SUMMED).map(wait).sum::<f64>() + rest
}

fn until_bound(evidence: &SubscriptionEvidence) -> Option<Forecast> {
    let (settings, ledger) = (evidence.settings, &evidence.stats.ledger);
    if settings.overflow == Overflow::Block || (evidence.trends.behind().is_zero() && ledger.delayed == 0) {
        return None;
    }
    let span = evidence.trends.present(evidence.timing.window);
    let flows = evidence.trends.feeds().iter().map(|feed| feed.flow_over(span));
    let (growth, growing) = flows.fold((0.0, false), |(growth, growing), flow| {
        let outflow = if evidence.is_stopped() { 0.0 } else { flow.outflow };
        (growth + flow.inflow - outflow, growing || flow.growing || evidence.is_stopped())
    });
    if !growing || growth <= 0.0 {
        return None;
    }
    let bytes: u64 = evidence.stats.feeds.iter().map(|feed| feed.backlog_bytes).sum();
    let event_size = bytes as f64 / ledger.backlog() as f64;
    let by_events =
        settings.max_backlog.map(|max| (max.saturating_sub(ledger.backlog()) as f64, LossRule::Events(max)));
    let by_bytes = settings.max_backlog_bytes.filter(|_| bytes > 0);
    let by_bytes = by_bytes.map(|max| (max.saturating_sub(bytes) as f64 / event_size, LossRule::Bytes(max)));
    let (room, limit) = by_events.into_iter().chain(by_bytes).min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(Forecast { seconds: room / growth, limit })
}

fn until_expiry(evidence: &SubscriptionEvidence) -> Option<Forecast> {
    let (after, away) = (evidence.settings.expire_after?, evidence.stats.away);
    let clock_runs = !matches!(evidence.stats.state, State::Paused | State::Disabled | State::Waiting);
    let gone = evidence.is_stopped() || away >= (evidence.timing.window / 2).min(after / 4);
    (clock_runs && gone)
        .then(|| Forecast { seconds: after.saturating_sub(away).as_secs_f64(), limit: LossRule::Expiry(after) })
}
