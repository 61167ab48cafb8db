//! The measurements that a timeline is made of. A subscription is measured only when something about it has changed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::clock::ClockOffset;
use crate::ledger::Ledger;
use crate::stats::Stats;
use crate::time::Timestamp;

/// A little under a second, so that no survey of a second's interval is passed over.
const ROUND_GAP: Duration = Duration::from_millis(900);
/// With more busy subscriptions than this, rounds come less often.
const READINGS_PER_SECOND: usize = 200;
/// After a start, how long a subscription's feeds get to attach before a ledger that lacks some is taken as it is.
const ATTACH_WAIT: Duration = Duration::from_secs(30);
/// The last readings of routed subscriptions that are not in a survey are remembered up to this many.
const UNSURVEYED_MAX: usize = 12_000;

/// A ledger's `received`, `acked`, `filtered`, `skipped`, `discarded`, `lost` and `dead`, or changes in them.
pub type Counts = [i64; 7];

/// Where a subscription stands. It holds until the next reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub totals: Counts,
    pub lag: u64,
    pub oldest_due: Option<Timestamp>,
}

/// What happened since the sample before, and how things then stood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub at: Timestamp,
    pub change: Counts,
    pub failed: u64,
    pub deliveries: u64,
    pub delivery_time: Duration,
    pub lag: u64,
    pub oldest_due: Option<Timestamp>,
}

/// A sample on its way to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    pub level: Level,
    /// Its `change` is since this run's reading before; nothing, for the first.
    sample: Sample,
}

impl Level {
    fn of(stats: &Stats, offset: ClockOffset) -> Self {
        let Ledger { received, acked, filtered, skipped, discarded, lost, dead, lag, .. } = stats.ledger;
        let totals = [received, acked, filtered, skipped, discarded, lost, dead].map(u64::cast_signed);
        Self {
            totals,
            lag,
            oldest_due: stats.feeds.iter().filter_map(|feed| feed.oldest_due).min().map(|due| due + offset),
        }
    }

    fn change_since(&self, earlier: &Self) -> Counts {
        std::array::from_fn(|index| self.totals[index].saturating_sub(earlier.totals[index]))
    }

    /// A sample that says only how things stood.
    pub fn as_sample(&self, at: Timestamp) -> Sample {
        Sample { at, lag: self.lag, oldest_due: self.oldest_due, ..Sample::default() }
    }
}

impl Reading {
    /// The sample to store after the level `stored`, unless it would say nothing. Counting from what was stored makes
    /// up for readings that a crash or a full disk took, so the samples always sum to the ledger's change.
    pub fn sample_after(&self, stored: Option<&Level>) -> Option<Sample> {
        let Some(stored) = stored else { return Some(self.sample) };
        let is_news = *stored != self.level || self.sample.failed + self.sample.deliveries > 0;
        is_news.then(|| Sample { change: self.level.change_since(stored), ..self.sample })
    }
}

/// The totals at a subscription's last reading.
#[derive(Clone, Copy, Default)]
struct Last {
    at: Timestamp,
    level: Level,
    failed: u64,
    deliveries: u64,
    delivery_time: Duration,
}

/// Decides when each subscription is measured. It is given steady time, and its readings are in wall time.
pub struct Sampler {
    started_at: Timestamp,
    next_round: Timestamp,
    last: HashMap<Arc<str>, Last>,
    /// Some have been dropped from `last`, so one that is not there may have been read before.
    has_forgotten: bool,
}

impl Sampler {
    pub fn new(now: Timestamp) -> Self {
        Self { started_at: now, next_round: now, last: HashMap::default(), has_forgotten: false }
    }

    /// The readings of those that have changed, if it is time for a round.
    pub fn round<'a>(
        &mut self,
        now: Timestamp,
        offset: ClockOffset,
        subscriptions: impl IntoIterator<Item = (&'a Arc<str>, &'a Stats)>,
    ) -> Vec<(Arc<str>, Reading)> {
        if now < self.next_round {
            return Vec::new();
        }
        let subscriptions = Vec::from_iter(subscriptions);
        if self.last.len() > subscriptions.len() + UNSURVEYED_MAX {
            let surveyed = subscriptions.iter().filter_map(|(name, _)| self.last.remove_entry(*name));
            (self.last, self.has_forgotten) = (surveyed.collect(), true);
        }
        let read =
            |(name, stats): (&Arc<str>, _)| self.read(now, offset, name, stats).map(|reading| (name.clone(), reading));
        let readings: Vec<_> = subscriptions.into_iter().filter_map(read).collect();
        self.next_round = now + ROUND_GAP * readings.len().div_ceil(READINGS_PER_SECOND).clamp(1, 60) as u32;
        readings
    }

    /// One subscription's reading, unless nothing has changed or its ledger is not known yet.
    pub fn read(&mut self, now: Timestamp, offset: ClockOffset, name: &Arc<str>, stats: &Stats) -> Option<Reading> {
        let last = self.last.get(name);
        let attached = stats.feeds.iter().filter(|feed| feed.attached).count();
        let is_partial = attached < stats.feeds.len() && now.since(self.started_at) < ATTACH_WAIT;
        if last.map_or(attached == 0 || is_partial, |last| now < last.at) {
            return None;
        }
        let (level, counters) = (Level::of(stats, offset), &stats.counters);
        let (deliveries, delivery_time) = (counters.delivery_time.count(), counters.delivery_time.sum);
        let totals = Last { at: now, level, failed: counters.failed_tries, deliveries, delivery_time };
        let before =
            last.copied().unwrap_or(if self.has_forgotten { totals } else { Last { level, ..Last::default() } });
        if last.is_some() && (before.level, before.failed, before.deliveries) == (level, totals.failed, deliveries) {
            return None;
        }
        self.last.insert(name.clone(), totals);
        let sample = Sample {
            change: level.change_since(&before.level),
            failed: totals.failed.saturating_sub(before.failed),
            deliveries: deliveries.saturating_sub(before.deliveries),
            delivery_time: delivery_time.saturating_sub(before.delivery_time),
            ..level.as_sample(now + offset)
        };
        Some(Reading { level, sample })
    }

    /// A subscription was made or deleted. A new one's ledger starts from nothing.
    pub fn reset(&mut self, now: Timestamp, name: &str, exists: bool) {
        self.last.remove(name);
        if exists {
            self.last.insert(name.into(), Last { at: now, ..Last::default() });
        }
    }
}
