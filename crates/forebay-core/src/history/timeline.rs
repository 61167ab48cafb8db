//! Sums a subscription's samples into a bounded number of even steps.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Counts, NOTES_MAX, Note, NoteKind, Period, Sample};
use crate::time::Timestamp;

/// A timeline has at most one more point than this.
const STEPS_MAX: i64 = 360;
const DAY_SECONDS: i64 = 86_400;
const STEP_SECONDS: [i64; 16] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200];
/// A change is noticed about this long after it happened.
const SAMPLE_DELAY: Duration = Duration::from_secs(1);

/// What a subscription did over a period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Timeline {
    pub since: Timestamp,
    pub until: Timestamp,
    pub step_seconds: u64,
    /// Oldest first, at most 361. A step has none if the server was down throughout, or before the first record.
    pub points: Vec<Point>,
    /// When the server was down.
    pub gaps: Vec<Gap>,
    /// Oldest first; of more than 1,000, the newest.
    pub notes: Vec<Note>,
}

/// One step of a timeline. Its counts are the ledger's changes in that step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Point {
    /// The start of the step.
    pub at: Timestamp,
    pub received: i64,
    pub acked: i64,
    /// Tries that failed.
    pub failed: u64,
    /// Negative after a redrive or a purge.
    pub dead: i64,
    pub lost: i64,
    pub filtered: i64,
    pub skipped: i64,
    pub discarded: i64,
    /// The highest in the step.
    pub lag: u64,
    /// The highest in the step.
    pub lag_seconds: f64,
    /// The mean time of a delivery, if there was one.
    #[schema(required)]
    pub delivery_seconds: Option<f64>,
}

/// A time when the server was down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Gap {
    pub since: Timestamp,
    pub until: Timestamp,
}

/// One life of the server's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub started_at: Timestamp,
    pub last_seen_at: Timestamp,
    /// It ended with a graceful stop.
    pub has_stopped: bool,
}

impl Run {
    /// Joins the runs of several servers that overlap, which leaves a gap only where none ran. Oldest first.
    pub fn merged(mut runs: Vec<Self>) -> Vec<Self> {
        runs.dedup_by(|later, earlier| {
            let overlaps = later.started_at <= earlier.last_seen_at;
            if overlaps && later.last_seen_at > earlier.last_seen_at {
                *earlier = Self { started_at: earlier.started_at, ..*later };
            }
            overlaps
        });
        runs
    }
}

impl Timeline {
    /// Leaves out all that comes from events, for those who may not read them.
    pub fn redact(&mut self) {
        self.notes.iter_mut().for_each(Note::redact);
    }

    /// Leaves out all that tells of its topics' other events and subscriptions, for a customer. Any finding or entry of
    /// the audit may, so of the notes only restarts stay.
    pub fn leave_out_others(&mut self) {
        for point in &mut self.points {
            point.received = (point.received - std::mem::take(&mut point.filtered)).max(0);
        }
        self.notes.retain(|note| note.kind == NoteKind::Restart);
    }
}

#[derive(Clone, Default)]
struct Step {
    /// A sample was taken in it, so the server was up.
    has_sample: bool,
    /// How the subscription stood in it is known.
    is_known: bool,
    change: Counts,
    failed: u64,
    deliveries: u64,
    delivery_time: Duration,
    lag: u64,
    lag_time: Duration,
}

/// Takes samples one at a time, so its memory does not grow with them.
#[derive(Clone)]
pub struct TimelineBuilder {
    period: Period,
    step_micros: i64,
    /// The number of the first step, counted from 1970.
    first: i64,
    steps: Vec<Step>,
    last: Option<Sample>,
}

impl TimelineBuilder {
    pub fn new(period: Period) -> Self {
        let least = period.until.since(period.since).as_micros().div_ceil(STEPS_MAX as u128 * 1_000_000) as i64;
        let in_days = || (least + DAY_SECONDS - 1) / DAY_SECONDS * DAY_SECONDS;
        let step_micros = STEP_SECONDS.into_iter().find(|step| *step >= least).unwrap_or_else(in_days) * 1_000_000;
        let [first, last] = [period.since, period.until].map(|time| time.as_micros() / step_micros);
        Self { period, step_micros, first, steps: vec![Step::default(); (last - first + 1) as usize], last: None }
    }

    pub fn period(&self) -> Period {
        self.period
    }

    /// Samples come oldest first. The last one before the period tells how things stood at its start.
    pub fn add(&mut self, sample: &Sample) {
        if sample.at > self.period.until {
            return;
        }
        self.hold_until(sample.at - SAMPLE_DELAY);
        self.last = Some(*sample);
        if sample.at >= self.period.since {
            let index = self.index(sample.at);
            let step = &mut self.steps[index];
            step.has_sample = true;
            step.change.iter_mut().zip(sample.change).for_each(|(sum, change)| *sum = sum.saturating_add(change));
            step.failed = step.failed.saturating_add(sample.failed);
            step.deliveries = step.deliveries.saturating_add(sample.deliveries);
            step.delivery_time = step.delivery_time.saturating_add(sample.delivery_time);
        }
    }

    /// Nothing is written while nothing changes, so the last sample's lag held until `end`, and grew older.
    fn hold_until(&mut self, end: Timestamp) {
        let Some(last) = self.last else { return };
        let end = end.max(last.at);
        if end < self.period.since {
            return;
        }
        for index in self.index(last.at.max(self.period.since))..=self.index(end) {
            let held_to = end.min(self.start(index + 1));
            let step = &mut self.steps[index];
            (step.is_known, step.lag) = (true, step.lag.max(last.lag));
            step.lag_time = step.lag_time.max(last.oldest_due.map_or(Duration::ZERO, |due| held_to.since(due)));
        }
    }

    fn index(&self, time: Timestamp) -> usize {
        (time.as_micros() / self.step_micros - self.first) as usize
    }

    fn start(&self, index: usize) -> Timestamp {
        Timestamp::from_micros((self.first + index as i64) * self.step_micros)
    }

    /// `runs` are oldest first, and `notes` in any order.
    pub fn finish(mut self, runs: &[Run], mut notes: Vec<Note>) -> Timeline {
        let Period { since, until } = self.period;
        self.hold_until(until);
        let mut gaps = Vec::new();
        for [earlier, later] in runs.array_windows() {
            if earlier.last_seen_at < later.started_at && later.started_at > since && earlier.last_seen_at < until {
                gaps.push(Gap { since: earlier.last_seen_at.max(since), until: later.started_at.min(until) });
            }
            notes.extend(self.period.contains(later.started_at).then(|| Note::restart(earlier, later)));
        }
        notes.sort_by_key(|note| note.at);
        notes.drain(..notes.len().saturating_sub(NOTES_MAX));
        let was_down = |index| {
            let (start, end) = (self.start(index).max(since), self.start(index + 1).min(until));
            gaps.iter().any(|gap| gap.since <= start && end <= gap.until)
        };
        let shown =
            self.steps.iter().enumerate().filter(|(index, step)| step.has_sample || step.is_known && !was_down(*index));
        let points = shown.map(|(index, step)| step.point(self.start(index))).collect();
        Timeline { since, until, step_seconds: self.step_micros.unsigned_abs() / 1_000_000, points, gaps, notes }
    }
}

impl Step {
    fn point(&self, at: Timestamp) -> Point {
        let [received, acked, filtered, skipped, discarded, lost, dead] = self.change;
        let mean_micros = self.delivery_time.as_micros().checked_div(self.deliveries.into());
        Point {
            at,
            received,
            acked,
            failed: self.failed,
            dead,
            lost,
            filtered,
            skipped,
            discarded,
            lag: self.lag,
            lag_seconds: self.lag_time.as_millis() as f64 / 1000.0,
            delivery_seconds: mean_micros.map(|micros| micros as f64 / 1e6),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u32) -> Timestamp {
        Timestamp::from_seconds(1_800_000_000 + seconds)
    }

    fn build(since: Timestamp, until: Timestamp, samples: &[Sample], runs: &[Run]) -> Timeline {
        let mut builder = TimelineBuilder::new(Period { since, until });
        samples.iter().for_each(|sample| builder.add(sample));
        builder.finish(runs, Vec::new())
    }

    #[test]
    fn any_period_has_few_points_that_sum_to_its_samples() {
        let mut random = fastrand::Rng::with_seed(15);
        let sample = |n: u32| Sample { at: at(n * 97), change: [1, 1, 0, 0, 0, 0, -1], failed: 2, ..Sample::default() };
        let samples: Vec<Sample> = (0..2000).map(sample).collect();
        let mut periods = vec![(Timestamp::MIN, Timestamp::MAX), (at(97), at(97))];
        for _ in 0..100 {
            let since = at(random.u32(..200_000)) + Duration::from_millis(random.u64(..1000));
            let longest = 1 << random.u32(10..40);
            periods.push((since, since + Duration::from_millis(random.u64(..longest))));
        }
        for (since, until) in periods {
            let points = build(since, until, &samples, &[]).points;
            let within = samples.iter().filter(|sample| (since..=until).contains(&sample.at)).count() as i64;
            let sum = |count: fn(&Point) -> i64| points.iter().map(count).sum::<i64>();
            assert!((1..=361).contains(&points.len()), "{since} to {until}: {}", points.len());
            assert_eq!(
                [sum(|it| it.acked), sum(|it| it.failed as i64), sum(|it| it.dead)],
                [within, 2 * within, -within]
            );
        }
    }

    #[test]
    fn a_backlog_that_nothing_changes_stays_and_grows_older() {
        let stuck = Sample { at: at(0), lag: 7, oldest_due: Some(at(0)), ..Sample::default() };
        let points = build(at(100), at(104), &[stuck, Sample { at: at(103), ..Sample::default() }], &[]).points;
        let lags: Vec<_> = points.iter().map(|point| (point.lag, point.lag_seconds)).collect();
        assert_eq!(lags, [(7, 101.0), (7, 102.0), (7, 102.0), (0, 0.0), (0, 0.0)]);
    }

    #[test]
    fn time_when_the_server_was_down_is_a_gap_with_a_note() {
        let run = |from, to, has_stopped| Run { started_at: at(from), last_seen_at: at(to), has_stopped };
        let timeline =
            build(at(0), at(9), &[Sample { at: at(1), ..Sample::default() }], &[run(1, 3, false), run(7, 9, false)]);
        assert_eq!(timeline.points.iter().map(|point| point.at).collect::<Vec<_>>(), [1, 2, 7, 8, 9].map(at));
        assert_eq!(timeline.gaps, [Gap { since: at(3), until: at(7) }]);
        let [note] = &timeline.notes[..] else { panic!("{:?}", timeline.notes) };
        assert!((note.at, note.kind) == (at(7), NoteKind::Restart) && note.text.contains("crash"), "{note:?}");
    }
}
