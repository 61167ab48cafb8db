//! What a subscription's traffic and consumer have lately been like, in the figures that the lab can imitate.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cause::Cause;
use crate::feed::Lane;
use crate::history::{Attempt, AttemptOutcome, Point, Sequel};
use crate::stats::Histogram;
use crate::time::Timestamp;

const SPREAD_POINTS: u64 = 200;

/// It holds no key, and nothing else from an event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Workload {
    pub rate_window_seconds: f64,
    /// How long the consumer has been without a pull, or behind an open breaker.
    pub away_seconds: f64,
    /// The server hands out nothing.
    pub draining: bool,
    /// Equally likely times of a delivery, since this server took the subscription up. Empty if there was none.
    pub delivery_spread_seconds: Vec<f64>,
    /// The mean time of a delivery when it last had no failures, within the last hour.
    pub sound_delivery_seconds: Option<f64>,
    /// `null` if no try has ended within the last hour.
    pub tries: Option<RecentTries>,
    /// The commonest cause of the recent failures, and its status.
    pub failure_cause: Option<Cause>,
    pub failure_status: Option<u16>,
    /// `null` if its topics' newest events could not be read, or the filter takes none of them.
    pub keys: Option<KeySpread>,
    /// The share of its topics' newest events that the present filter lets through; `null` if none could be read.
    pub accepted_share: Option<f64>,
    /// A finding says that the consumer can serve no more at once.
    pub is_at_capacity: bool,
    /// The codes of its warnings and critical findings.
    pub findings: Vec<String>,
}

/// The tries of the last `rate_window` in which there were any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Tries)]
pub struct RecentTries {
    pub acked: u64,
    pub failed: u64,
    /// Of the events, those that fail on every try.
    pub failing_share: f64,
    /// Of the other events' tries, those that fail.
    pub failure_rate: f64,
    /// How long ago the newest of them was.
    pub age_seconds: f64,
}

/// How the values that order events are spread over a sample of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeySpread {
    pub sampled: u64,
    /// So many evenly used keys would repeat as often as the sample's do, a hot key aside; 0 if none has a key.
    pub keys: u64,
    /// The share of the commonest key, if it stands out.
    pub hot_key_share: f64,
    pub mean_event_bytes: u64,
}

impl Workload {
    /// Takes in the recent `points` of its timeline, and its recorded `attempts`, newest first.
    pub fn measure_tries(&mut self, now: Timestamp, step: Duration, points: &[Point], attempts: &[Attempt]) {
        let sound = points.iter().rev().find(|point| point.acked > 0 && point.failed == 0);
        self.sound_delivery_seconds = sound.and_then(|point| point.delivery_seconds).or(self.sound_delivery_seconds);
        let Some(newest) = points.iter().rev().find(|point| point.acked > 0 || point.failed > 0) else { return };
        let from = newest.at - Duration::try_from_secs_f64(self.rate_window_seconds).unwrap_or_default();
        let recent = || points.iter().filter(|point| point.at >= from);
        let acked = recent().map(|point| point.acked.max(0) as u64).sum();
        let failed = recent().map(|point| point.failed).sum();
        let given_up: u64 = recent().map(|point| (point.dead + point.discarded).max(0) as u64).sum();
        let attempts: Vec<_> = attempts.iter().filter(|attempt| attempt.at >= from).collect();
        let (lasting, passing) =
            sort_failures(&attempts, failed).unwrap_or((given_up.min(failed) as f64, failed as f64));
        let share = |part: f64| if part > 0.0 { part / (part + acked as f64) } else { 0.0 };
        let age_seconds = now.since(newest.at + step).as_secs_f64();
        self.tries = Some(RecentTries {
            acked,
            failed,
            failing_share: share(lasting),
            failure_rate: share(passing),
            age_seconds,
        });
        if let Some((cause, status)) = commonest_failure(&attempts) {
            (self.failure_cause, self.failure_status) = (Some(cause), status);
        }
    }
}

fn is_failure(attempt: &Attempt) -> bool {
    attempt.outcome == AttemptOutcome::Failed
        && attempt.cause != Some(Cause::Parked)
        && attempt.then != Some(Sequel::Split)
}

/// Of `failed` tries in all: the events that never succeed, and the failed tries of those that do. Events whose fate
/// is still open count as the decided ones did, or else as failing for good.
fn sort_failures(attempts: &[&Attempt], failed: u64) -> Option<(f64, f64)> {
    #[derive(Default)]
    struct Fate {
        failures: u64,
        recovered: bool,
        given_up: bool,
    }
    let mut fates: HashMap<&str, Fate> = HashMap::new();
    for attempt in attempts {
        let fate = fates.entry(&attempt.id).or_default();
        fate.failures += u64::from(is_failure(attempt));
        fate.recovered |= attempt.outcome == AttemptOutcome::Acked;
        fate.given_up |= matches!(attempt.then, Some(Sequel::Dead | Sequel::Discarded));
    }
    fates.retain(|_, fate| fate.failures > 0);
    let recorded: u64 = fates.values().map(|fate| fate.failures).sum();
    if recorded == 0 {
        return None;
    }
    let recovered = fates.values().filter(|fate| fate.recovered).count() as f64;
    let stuck = fates.values().filter(|fate| !fate.recovered && (fate.given_up || fate.failures > 2)).count() as f64;
    let lasting = if recovered > 0.0 { stuck / (stuck + recovered) } else { 1.0 };
    let scale = failed as f64 / recorded as f64;
    let per_recovery =
        fates.values().filter(|fate| fate.recovered).map(|fate| fate.failures).sum::<u64>() as f64 / recovered.max(1.0);
    let events = fates.len() as f64 * scale;
    Some((events * lasting, events * (1.0 - lasting) * per_recovery))
}

fn commonest_failure(attempts: &[&Attempt]) -> Option<(Cause, Option<u16>)> {
    let mut counts: HashMap<_, u64> = HashMap::new();
    for attempt in attempts.iter().filter(|attempt| is_failure(attempt)) {
        *counts.entry((attempt.cause?, attempt.status)).or_default() += 1;
    }
    counts.into_iter().max_by_key(|(failure, count)| (*count, *failure)).map(|(failure, _)| failure)
}

/// Times that each stand for an equal share of the deliveries: the mean of that share's buckets, so that a rare slow
/// one still counts.
pub fn delivery_spread(histogram: &Histogram) -> Vec<f64> {
    let (bounds, total) = (Histogram::BOUNDS_SECONDS, histogram.count());
    let middle = |bucket: usize| match (bucket.checked_sub(1).map(|below| bounds[below]), bounds.get(bucket)) {
        (Some(low), Some(high)) => (low * high).sqrt(),
        (Some(low), None) => low * 2.0,
        (None, _) => bounds[0] / 2.0,
    };
    let points = SPREAD_POINTS.min(total);
    let mean_of_share = |point: u64| {
        let [from, to] = [point, point + 1].map(|edge| edge as f64 * total as f64 / points as f64);
        let (mut start, mut sum) = (0.0, 0.0);
        for (bucket, count) in histogram.buckets.iter().enumerate() {
            let end: f64 = start + *count as f64;
            sum += (end.min(to) - from.max(start)).max(0.0) * middle(bucket);
            start = end;
        }
        (sum / (to - from) * 1e6).round() / 1e6
    };
    (0..points).map(mean_of_share).collect()
}

impl KeySpread {
    /// From each sampled event's lane and size.
    pub fn of(events: &[(Lane, u64)]) -> Option<Self> {
        const HOT_EVENTS_MIN: u64 = 5;
        const UNREPEATED_KEYS_MIN: u64 = 10_000;
        let sampled = events.len() as u64;
        let mean_event_bytes = events.iter().map(|(_, bytes)| bytes).sum::<u64>().checked_div(sampled)?;
        let mut by_lane: HashMap<Lane, u64> = HashMap::new();
        events.iter().for_each(|(lane, _)| *by_lane.entry(*lane).or_default() += 1);
        let unordered = by_lane.remove(&Lane::NONE).unwrap_or_default();
        let mut counts: Vec<u64> = by_lane.into_values().collect();
        counts.sort_unstable();
        // Events without a value wait for none, as if each had a key of its own.
        let others = (counts.len() as u64 + unordered).saturating_sub(1);
        let stands_out = |top: &mut u64| *top >= HOT_EVENTS_MIN && others > 0 && *top * others > 4 * (sampled - *top);
        let hot = counts.pop_if(stands_out).unwrap_or_default();
        let (rest, repeats) = (sampled - hot, counts.iter().map(|count| count * (count - 1) / 2).sum::<u64>());
        let pairs = rest * rest.saturating_sub(1) / 2;
        let keys = match pairs.checked_div(repeats) {
            _ if counts.is_empty() => 0,
            // With every key seen more than once, there are hardly any unseen.
            Some(keys) if unordered == 0 && counts[0] > 1 => keys.min(counts.len() as u64),
            Some(keys) => keys,
            None => pairs.max(UNREPEATED_KEYS_MIN),
        };
        Some(Self { sampled, keys, hot_key_share: hot as f64 / sampled as f64, mean_event_bytes })
    }
}
