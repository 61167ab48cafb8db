//! How one feed has fared between surveys: what comes in, what is finished, and how long it has been behind.

use std::time::Duration;

use super::Timing;
use super::series::Series;
use crate::ledger::Ledger;
use crate::stats::FeedStats;
use crate::time::Timestamp;

/// What a topic took in between the last two surveys.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Inflow {
    pub published: u64,
    /// No event reaches the topic uncounted, as one may on a broker.
    pub complete: bool,
}

/// Events that are due and unfinished.
pub(super) fn due(ledger: &Ledger) -> u64 {
    ledger.lag + ledger.pending
}

const ARRIVED: usize = 0;
const FILTERED: usize = 1;
/// Finished by the consumer: acknowledged, or failed for the last time.
const HANDLED: usize = 2;
/// The due backlog with what it has lost, so that loss does not pass for catching up.
const SHORTFALL: usize = 3;
const LOST: usize = 4;
const AGE: usize = 5;

/// How a feed has fared since it fell behind, over at most one window. Rates are events a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Flow {
    /// Events for the consumer. A burst that has passed is not part of it.
    pub inflow: f64,
    pub outflow: f64,
    /// Seconds that the oldest unfinished event's age gains each second.
    pub ageing: f64,
    /// The inflow exceeds the outflow by more than chance would give.
    pub growing: bool,
    pub losing: bool,
}

/// The oldest unfinished event, from when it was first seen to be the oldest.
#[derive(Clone, Copy, Debug, Default)]
struct OldestEvent {
    due: Option<Timestamp>,
    /// The `HANDLED` total by which everything that waited with it would be finished.
    cleared_at: f64,
}

/// What keeps a feed from going at its consumer's pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Stopped,
    FailingEvent,
}

#[derive(Debug)]
pub(super) struct FeedTrend {
    pub topic: String,
    attached: bool,
    ledger: Ledger,
    series: Series<6>,
    oldest: OldestEvent,
    /// The last survey in which nothing had waited for long, or else the first survey.
    caught_up_at: Timestamp,
    handled_at: Timestamp,
    obstacle: Option<Obstacle>,
    /// The last survey before the obstacle came or went, and the one that went. Older rates say nothing of now.
    turned: (Timestamp, Option<Obstacle>),
}

impl FeedTrend {
    pub fn new(now: Timestamp, feed: &FeedStats) -> Self {
        let waiting = due(&feed.ledger) as f64;
        Self {
            topic: feed.topic.clone(),
            attached: feed.attached,
            ledger: feed.ledger,
            series: Series::new(now, [0.0, 0.0, 0.0, waiting, 0.0, age(now, feed).as_secs_f64()]),
            oldest: OldestEvent { due: feed.oldest_due, cleared_at: waiting },
            caught_up_at: now,
            handled_at: Timestamp::MIN,
            obstacle: None,
            turned: (Timestamp::MIN, None),
        }
    }

    pub fn record(&mut self, timing: Timing, feed: &FeedStats, topic_inflow: Inflow, all_in_flight: bool) {
        let (now, was, is) = (timing.now, self.ledger, feed.ledger);
        // What is found on attaching was there before; it did not happen since the last survey.
        if feed.topic != self.topic || feed.attached != self.attached || is.acked < was.acked {
            *self = Self::new(now, feed);
            return;
        }
        let given_up = (is.dead + is.discarded).saturating_sub(was.dead + was.discarded);
        let handled = is.acked - was.acked + given_up;
        let mut totals = self.series.latest();
        totals[ARRIVED] += self.arrivals(timing, feed, topic_inflow) as f64;
        totals[FILTERED] += is.filtered.saturating_sub(was.filtered) as f64;
        totals[HANDLED] += handled as f64;
        totals[LOST] += is.lost.saturating_sub(was.lost) as f64;
        totals[SHORTFALL] = due(&is) as f64 + totals[LOST];
        totals[AGE] = age(now, feed).as_secs_f64();
        self.series.record(now, totals, timing.window);
        self.ledger = is;
        if handled > 0 {
            self.handled_at = now;
        }
        if feed.oldest_due != self.oldest.due {
            self.oldest = OldestEvent { due: feed.oldest_due, cleared_at: totals[HANDLED] + due(&is) as f64 };
        }
        if all_in_flight || age(now, feed) < timing.interval {
            self.caught_up_at = now;
            self.series.pin_latest();
        }
    }

    pub fn note_obstacle(&mut self, obstacle: Option<Obstacle>) {
        if obstacle != self.obstacle {
            self.turned = (self.series.end(), std::mem::replace(&mut self.obstacle, obstacle));
            self.series.pin_latest();
        }
    }

    /// The obstacle that ended within the last `span`.
    pub fn freed_from(&self, span: Duration) -> Option<Obstacle> {
        self.turned.1.filter(|_| self.series.end().since(self.turned.0) <= span)
    }

    /// How long it has been behind under the present conditions.
    pub fn trend(&self) -> Duration {
        self.series.end().since(self.caught_up_at.max(self.turned.0))
    }

    /// A seek back also raises `received`, so the topic's own count decides wherever it can.
    fn arrivals(&self, timing: Timing, feed: &FeedStats, topic_inflow: Inflow) -> u64 {
        let received = feed.ledger.received.saturating_sub(self.ledger.received);
        let frontier = self.oldest.due.unwrap_or(self.series.end()) - timing.grace();
        match topic_inflow.complete {
            true => topic_inflow.published,
            false if feed.oldest_due.is_some_and(|oldest| oldest < frontier) => received.min(topic_inflow.published),
            false => received,
        }
    }

    /// How long it has been seen to be behind.
    pub fn behind(&self) -> Duration {
        self.series.end().since(self.caught_up_at)
    }

    /// How long it has been behind with nothing finished.
    pub fn silent(&self) -> Duration {
        self.series.end().since(self.handled_at).min(self.trend())
    }

    pub fn handled_within(&self, span: Duration) -> bool {
        self.handled_at > self.series.end() - span
    }

    /// How many of the events that waited with the oldest are left; `None` once younger ones have overtaken it.
    pub fn left_with_oldest(&self) -> Option<f64> {
        Some(self.oldest.cleared_at - self.series.latest()[HANDLED]).filter(|left| *left >= 0.0)
    }

    pub fn flow(&self, window: Duration) -> Flow {
        self.flow_over(self.trend().min(window))
    }

    pub fn flow_over(&self, span: Duration) -> Flow {
        let whole = self.series.last(span);
        let middle = self.series.end() - Duration::from_secs_f64(whole.seconds / 2.0);
        let (early, late) =
            (self.series.between(self.series.end() - span, middle), self.series.between(middle, self.series.end()));
        let [all, first, second] = [whole, early, late].map(|part| (part.rate(ARRIVED) - part.rate(FILTERED)).max(0.0));
        let inflow = if first.max(second) > 2.0 * first.min(second) { first.min(second) } else { all };
        let outflow = whole.rate(HANDLED);
        let growing =
            second > late.rate(HANDLED) && beyond_chance((inflow - outflow) * whole.seconds, inflow * whole.seconds);
        Flow { inflow, outflow, ageing: whole.rate(AGE), growing, losing: late.by[LOST] > 0.0 }
    }

    /// Events for the consumer a second, bursts included.
    pub fn inflow_between(&self, from: Timestamp, to: Timestamp) -> f64 {
        let change = self.series.between(from, to);
        (change.rate(ARRIVED) - change.rate(FILTERED)).max(0.0)
    }

    /// Events published, and events finished, a second.
    pub fn rates(&self, window: Duration) -> (f64, f64) {
        let change = self.series.last(window);
        (change.rate(ARRIVED), change.rate(HANDLED) + change.rate(FILTERED))
    }

    /// As [`Self::rates`], from counts that no filtered event is in.
    pub fn own_rates(&self, window: Duration) -> (f64, f64) {
        let change = self.series.last(window);
        ((change.rate(HANDLED) + change.rate(SHORTFALL)).max(0.0), change.rate(HANDLED))
    }

    /// The events a second that its topic took over the last `span`, whether or not they are for the consumer.
    pub fn arrival_rate(&self, span: Duration) -> f64 {
        self.series.last(span).rate(ARRIVED)
    }

    /// By how many events it fell further behind over the last `span`.
    pub fn growth(&self, span: Duration) -> f64 {
        self.series.last(span).by[SHORTFALL]
    }

    /// It was behind for the whole window, and fell further behind in each third of it.
    pub fn rose_through(&self, window: Duration) -> bool {
        let (end, third) = (self.series.end(), window / 3);
        let rose = |back: u32| self.series.between(end - third * (back + 1), end - third * back).by[SHORTFALL] > 0.0;
        self.behind() >= window
            && (0..3).all(rose)
            && beyond_chance(self.growth(window), self.series.last(window).by[ARRIVED])
    }
}

/// Random arrivals vary by about their square root.
fn beyond_chance(excess: f64, arrivals: f64) -> bool {
    excess > arrivals.max(1.0).sqrt()
}

pub(super) fn age(now: Timestamp, feed: &FeedStats) -> Duration {
    feed.oldest_due.map_or(Duration::ZERO, |oldest| now.since(oldest))
}
