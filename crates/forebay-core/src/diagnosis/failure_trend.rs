//! Whether a subscription's failures last, since when, and whether they are over.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use super::Timing;
use super::contrast::{Contrast, contrast};
use super::series::{Delta, Series};
use crate::signs::{FailureKind, Failures};
use crate::stats::{CircuitState, Stats};
use crate::time::Timestamp;

/// Failures that retries make good are ordinary up to this share of events.
const ORDINARY_SHARE: f64 = 0.05;
/// Fewer different events than this are bad events, not a share.
pub(super) const FAILING_EVENTS_MIN: u64 = 3;

const TRIES: usize = 0;
const EVENTS: usize = 1;
const ACCEPTED: usize = 2;

#[derive(Debug)]
pub(super) struct FailureTrend {
    pub record: Arc<Failures>,
    /// Over a window, and over the horizon for sparse traffic.
    recent: Series<3>,
    long: Series<3>,
    /// When more than the ordinary began to fail, and when that was last seen.
    trouble: Option<(Timestamp, Timestamp)>,
    /// The longest stretch of successes within the trouble.
    longest_lull: Duration,
    breaker_closed_at: Timestamp,
    /// The share of events that fail, while that lasts.
    pub lasting_share: Option<f64>,
    /// When several different events last began to fail together.
    pub many_failed_at: Option<Timestamp>,
    /// The load up to which the consumer has been seen to cope during the trouble.
    pub safe_load: Option<u32>,
    /// The events accepted, and the seconds, while others were failing in the latest trouble.
    under_strain: (f64, f64),
    /// For each of the record's kinds, once it is asked for.
    contrasts: Vec<OnceCell<Option<Contrast>>>,
}

fn share(change: Delta<3>, index: usize) -> f64 {
    change.by[index] / (change.by[index] + change.by[ACCEPTED]).max(f64::MIN_POSITIVE)
}

impl FailureTrend {
    pub fn update(trend: &mut Option<Box<Self>>, timing: Timing, stats: &Stats) {
        let Some(record) = &stats.signs.failures else { return *trend = None };
        trend.take_if(|trend| trend.record.began_at != record.began_at);
        let start = record.began_at.min(timing.now - timing.interval);
        let new = || Self {
            record: Arc::default(),
            recent: Series::new(start, [0.0; 3]),
            long: Series::new(start, [0.0; 3]),
            trouble: None,
            longest_lull: Duration::ZERO,
            breaker_closed_at: start,
            lasting_share: None,
            many_failed_at: None,
            safe_load: None,
            under_strain: (0.0, 0.0),
            contrasts: Vec::new(),
        };
        trend.get_or_insert_with(|| Box::new(new())).note(timing, record, stats);
    }

    fn note(&mut self, timing: Timing, record: &Arc<Failures>, stats: &Stats) {
        let (now, before) = (timing.now, std::mem::replace(&mut self.record, record.clone()));
        if before.tries != record.tries || !Arc::ptr_eq(&before.samples, &record.samples) {
            self.contrasts = vec![OnceCell::new(); record.kinds.len()];
        }
        let totals = [record.tries, record.events, record.accepted].map(|total| total as f64);
        if record.tries > before.tries || stats.held_until.is_some() {
            let (accepted, seconds) = if self.trouble.is_some() { self.under_strain } else { (0.0, 0.0) };
            let more = record.accepted.saturating_sub(before.accepted) as f64;
            self.under_strain = (accepted + more, seconds + now.since(self.recent.end()).as_secs_f64());
        }
        self.recent.record(now, totals, timing.window);
        self.long.record(now, totals, timing.horizon());
        let is_open = stats.circuit_state != CircuitState::Closed;
        if !is_open {
            self.breaker_closed_at = now;
        }
        let lately = self.recent.last(timing.lasting() / 3);
        if record.tries > before.tries && self.trouble.is_some() && before.accepted_since_failure > 0 {
            self.longest_lull = self.longest_lull.max(record.last_at.since(before.last_at));
        }
        if record.tries > before.tries && share(lately, TRIES) >= ORDINARY_SHARE {
            self.trouble = Some((self.trouble.map_or(now, |(onset, _)| onset), now));
            self.safe_load = record.safe_load().or(self.safe_load);
        }
        if record.events > before.events && is_beyond_ordinary(lately) {
            self.many_failed_at = Some(now);
        }
        let retrying = stats.ledger.pending.saturating_sub(stats.in_flight.into());
        let measured = self.measure(timing, stats);
        let goes_on = |was: &f64| is_open || (!self.is_over(timing, *was, retrying) && self.lingers(timing, retrying));
        let is_new = |is: &f64| is_open || !self.is_over(timing, *is, retrying);
        self.lasting_share = measured.filter(is_new).or(self.lasting_share.filter(goes_on));
        let is_calm = self.trouble.is_some_and(|(_, last)| now.since(last) > timing.lasting());
        if is_calm && !is_open && self.lasting_share.is_none() {
            (self.trouble, self.longest_lull, self.safe_load) = (None, Duration::ZERO, None);
        }
    }

    /// The share that fails, if it has lasted and is out of the ordinary.
    fn measure(&self, timing: Timing, stats: &Stats) -> Option<f64> {
        let are_many = stats.ledger.pending.min(self.record.events) >= FAILING_EVENTS_MIN;
        if are_many && timing.now.since(self.breaker_closed_at) >= timing.lasting() {
            return Some(1.0);
        }
        let spans = [(&self.recent, timing.lasting()), (&self.recent, timing.window), (&self.long, timing.horizon())];
        spans.into_iter().find_map(|(series, span)| {
            let third = |back: u32| series.between(timing.now - span / 3 * (back + 1), timing.now - span / 3 * back);
            let whole = series.last(span);
            if !(0..3).all(|back| third(back).by[TRIES] >= 0.5) {
                None
            } else if whole.by[ACCEPTED] == 0.0 && are_many && whole.by[TRIES] >= FAILING_EVENTS_MIN as f64 {
                Some(1.0)
            } else {
                // However few they are, events that fail for what they hold will not be saved by retries.
                let are_alike = || whole.by[EVENTS] >= 5.0 && self.has_contrast(timing);
                (is_beyond_ordinary(whole) || are_alike()).then(|| share(whole, EVENTS))
            }
        })
    }

    /// So much has succeeded, for so long, that the share which failed cannot be failing still.
    fn is_over(&self, timing: Timing, share: f64, retrying: u64) -> bool {
        let record = &self.record;
        let are_made_good = retrying == 0 && record.recovered_at >= Some(record.last_at);
        let enough = if are_made_good { 2.0 } else { 10.0 };
        let quiet = (timing.lasting() / 5).max(self.longest_lull * 2).min(timing.window);
        record.accepted_since_failure as f64 * share >= enough && timing.now.since(record.last_at) >= quiet
    }

    fn lingers(&self, timing: Timing, retrying: u64) -> bool {
        let change = self.recent.last(timing.window);
        share(change, TRIES) >= ORDINARY_SHARE / 2.0
            || (retrying > 0 && self.record.accepted_since_failure == 0)
            || (change.by[TRIES] > 0.0 && self.has_contrast(timing))
    }

    /// The events a second that the consumer accepted while it failed others.
    pub fn strained_rate(&self) -> f64 {
        self.under_strain.0 / self.under_strain.1.max(1.0)
    }

    pub fn onset(&self) -> Option<Timestamp> {
        self.trouble.map(|(onset, _)| onset)
    }

    /// Whether the consumer has accepted events lately, and since the trouble began.
    pub fn some_succeed(&self, timing: Timing) -> bool {
        let from = self.onset().unwrap_or(self.record.began_at).max(timing.now - timing.window);
        self.record.accepted_at.is_some_and(|at| at > from)
    }

    /// The kinds that matter now, the commonest first.
    pub fn kinds(&self, timing: Timing) -> Vec<&FailureKind> {
        let is_current = |kind: &&FailureKind| {
            kind.recent as u32 != 0 && self.record.last_at.since(kind.last_at) <= timing.lasting()
        };
        let mut kinds: Vec<_> = self.record.kinds.iter().filter(is_current).collect();
        kinds.sort_by_key(|kind| std::cmp::Reverse(kind.recent.count_ones()));
        let commonest = kinds.first().map_or(0, |kind| kind.recent.count_ones());
        kinds.retain(|kind| kind.recent.count_ones() * 10 >= commonest);
        kinds
    }

    pub fn contrast(&self, kind: &FailureKind) -> Option<&Contrast> {
        let index = self.record.kinds.iter().position(|other| other.is(Some(kind.last.cause), kind.last.status))?;
        let find = || contrast(&self.record.samples, (kind.last.cause, kind.last.status));
        self.contrasts.get(index)?.get_or_init(find).as_ref()
    }

    fn has_contrast(&self, timing: Timing) -> bool {
        self.kinds(timing).into_iter().any(|kind| self.contrast(kind).is_some())
    }
}

fn is_beyond_ordinary(change: Delta<3>) -> bool {
    let ordinary = (change.by[EVENTS] + change.by[ACCEPTED]) * ORDINARY_SHARE;
    change.by[EVENTS] >= ordinary + 3.0 * ordinary.sqrt() + 2.0
}
