//! A few running totals, remembered over one `rate_window` in bounded space.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Timestamp;

/// Points kept for one window. Between them, values are taken to change evenly.
const POINTS_PER_WINDOW: u32 = 30;

type Sample<const N: usize> = (Timestamp, [f64; N]);

#[derive(Debug)]
pub(super) struct Series<const N: usize> {
    /// Never empty. A stretch with no change keeps only its ends.
    points: VecDeque<Sample<N>>,
    latest: Sample<N>,
    /// One more point, at an instant that has to be known exactly.
    pinned: Sample<N>,
}

impl<const N: usize> Series<N> {
    pub fn new(now: Timestamp, values: [f64; N]) -> Self {
        let point = (now, values);
        Self { points: VecDeque::from([point]), latest: point, pinned: point }
    }

    pub fn record(&mut self, now: Timestamp, values: [f64; N], window: Duration) {
        let before = std::mem::replace(&mut self.latest, (now, values));
        let Some(&(last_at, last_values)) = self.points.back().filter(|last| last.0 <= now) else {
            // The clock was set back.
            *self = Self::new(now, values);
            return;
        };
        if values != last_values && before.0.since(last_at) >= window / POINTS_PER_WINDOW {
            // Thousands of these may be kept, and most have few points.
            self.points.reserve_exact(1);
            self.points.push_back(before);
        }
        while self.points.get(1).is_some_and(|second| second.0 <= now - window) {
            self.points.pop_front();
        }
    }

    pub fn pin_latest(&mut self) {
        self.pinned = self.latest;
    }

    pub fn latest(&self) -> [f64; N] {
        self.latest.1
    }

    pub fn end(&self) -> Timestamp {
        self.latest.0
    }

    /// How the totals changed over the last `span`, or over as much of it as is known.
    pub fn last(&self, span: Duration) -> Delta<N> {
        self.between(self.end() - span, self.end())
    }

    pub fn between(&self, from: Timestamp, to: Timestamp) -> Delta<N> {
        let from = from.max(self.points.front().map_or(from, |first| first.0));
        let (earlier, later) = (self.at(from), self.at(to.max(from)));
        Delta { seconds: to.since(from).as_secs_f64(), by: std::array::from_fn(|index| later[index] - earlier[index]) }
    }

    fn at(&self, time: Timestamp) -> [f64; N] {
        let next = self.points.partition_point(|point| point.0 <= time);
        let mut left = self.points.get(next.saturating_sub(1)).unwrap_or(&self.latest);
        let mut right = self.points.get(next).unwrap_or(&self.latest);
        if (left.0..right.0).contains(&self.pinned.0) {
            *(if self.pinned.0 <= time { &mut left } else { &mut right }) = &self.pinned;
        }
        if time >= right.0 {
            return right.1;
        }
        let share = time.since(left.0).as_secs_f64() / right.0.since(left.0).as_secs_f64();
        std::array::from_fn(|index| left.1[index] + (right.1[index] - left.1[index]) * share)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Delta<const N: usize> {
    pub seconds: f64,
    pub by: [f64; N],
}

impl<const N: usize> Delta<N> {
    pub fn rate(&self, index: usize) -> f64 {
        if self.seconds > 0.0 { self.by[index] / self.seconds } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(3600);

    fn second(number: i64) -> Timestamp {
        Timestamp::from_millis(1_000_000_000 + number * 1000)
    }

    #[test]
    fn a_busy_series_stays_bounded_and_an_idle_one_keeps_one_point() {
        let (mut busy, mut idle) = (Series::new(second(0), [0.0]), Series::new(second(0), [0.0]));
        for tick in 1..20_000 {
            busy.record(second(tick), [tick as f64 * 7.0], WINDOW);
            idle.record(second(tick), [0.0], WINDOW);
            assert!(busy.points.len() <= POINTS_PER_WINDOW as usize + 2);
            assert!((busy.last(WINDOW).rate(0) - 7.0).abs() < 1e-6);
        }
        assert_eq!(idle.points.len(), 1);
    }

    #[test]
    fn a_step_after_a_long_rest_counts_whole_for_one_window() {
        let mut series = Series::new(second(0), [0.0]);
        for tick in 1..=14_000 {
            series.record(second(tick), [if tick < 10_000 { 0.0 } else { 500.0 }], WINDOW);
            match tick {
                10_000..13_599 => assert_eq!(series.last(WINDOW).by, [500.0]),
                13_800.. => assert_eq!(series.last(WINDOW).by, [0.0]),
                _ => {}
            }
        }
    }
}
