//! What is remembered of a subscription between surveys, and the rates and trends that follow from it.

use std::sync::Arc;
use std::time::Duration;

use super::Timing;
use super::changes::Changes;
use super::evidence::{POISON_ATTEMPTS_MIN, attempts_spent, is_stopped};
use super::failure_trend::FailureTrend;
use super::series::Series;
use super::survey::{SubscriptionView, Watch};
use super::usual::UsualRatio;
use crate::ledger::Ledger;
use crate::settings::{Mode, Resolved, SubscriptionSettings};
use crate::stats::{Blocker, Counters, FeedStats, State, Stats};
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

fn obstacle(view: &SubscriptionView, feed: &FeedStats) -> Option<Obstacle> {
    let holds_most = |blocker: &Blocker| {
        attempts_spent(blocker, &view.resolved.settings) >= POISON_ATTEMPTS_MIN
            && blocker.waiting * 2 >= due(&feed.ledger)
    };
    if is_stopped(&view.stats, &view.resolved.settings) {
        Some(Obstacle::Stopped)
    } else {
        feed.blocker.as_ref().is_some_and(holds_most).then_some(Obstacle::FailingEvent)
    }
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
    fn new(now: Timestamp, feed: &FeedStats) -> Self {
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

    fn record(&mut self, timing: Timing, feed: &FeedStats, topic_inflow: Inflow, all_in_flight: bool) {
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

    fn note_obstacle(&mut self, obstacle: Option<Obstacle>) {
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

/// What the consumer has been doing lately.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ConsumerActivity {
    /// Events tried a second.
    pub try_rate: f64,
    pub failed_share: f64,
    /// The share of deliveries that carried all they were allowed to.
    pub full_share: f64,
    pub events_per_delivery: f64,
    /// The mean number of `concurrency`'s slots in use.
    pub busy_slots: f64,
    pub delivery_seconds: Option<f64>,
}

fn activity_totals(counters: &Counters) -> [f64; 7] {
    let Counters { deliveries, full_deliveries, tries, failed_tries, busy, ref delivery_time, .. } = *counters;
    let [deliveries, full, tries, failed, timed] =
        [deliveries, full_deliveries, tries, failed_tries, delivery_time.count()].map(|total| total as f64);
    [deliveries, full, tries, failed, timed, delivery_time.sum.as_secs_f64(), busy.as_secs_f64()]
}

/// By this factor a best or a peak fades in one survey, so as to be forgotten within some hours.
fn fading(timing: Timing) -> f64 {
    1.0 + timing.interval.as_secs_f64() / 7200.0
}

/// How things were when it last kept up for a while.
#[derive(Clone, Copy, Debug)]
pub(super) struct UsualLoad {
    /// Events for the consumer a second.
    pub inflow: f64,
    pub delivery_seconds: f64,
    pub commit_seconds: Option<f64>,
}

/// What a survey's stats are compared with. Thousands may be kept, so it has no more of the last ones than that needs.
#[derive(Debug)]
struct LastStats {
    mode: Mode,
    state: State,
    ledger: Ledger,
    is_attached: bool,
    tries: u64,
    deliveries: u64,
    filter_errors: u64,
    filter_verdicts: u64,
    commit_seconds: Option<f64>,
    /// To tell that the next survey has the very same. A routed subscription with a backlog never does.
    whole: Option<Arc<Stats>>,
}

impl LastStats {
    fn of(SubscriptionView { stats, watch, .. }: &SubscriptionView) -> Self {
        Self {
            mode: stats.mode,
            state: stats.state,
            ledger: stats.ledger,
            is_attached: stats.feeds.iter().all(|feed| feed.attached),
            tries: stats.counters.tries,
            deliveries: stats.counters.deliveries,
            filter_errors: stats.counters.filter_errors,
            filter_verdicts: stats.signs.filter.hits + stats.signs.filter.misses,
            commit_seconds: stats.counters.commit_time.seconds(),
            whole: (*watch == Watch::Always || stats.ledger.backlog() == 0).then(|| stats.clone()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Trends {
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
    last: LastStats,
    feeds: Vec<FeedTrend>,
    activity: Series<7>,
    /// The last survey differed from the one before.
    pub changed: bool,
    /// Some survey has shown it with nothing due.
    emptied: bool,
    /// Since when it has been neither paused, absent nor cut off from its topics.
    pub active_since: Timestamp,
    /// When the present filter last failed on an event.
    pub filter_failed_at: Option<Timestamp>,
    pub usual: Option<UsualLoad>,
    /// Follows the quickest deliveries of the last hours, so that a slow decline shows.
    pub best_delivery_seconds: Option<f64>,
    /// The most events that pulling consumers have held at once in the last hours.
    pub most_leased: f64,
    /// How many events were delayed when it last finished one.
    pub delayed_at_finish: u64,
    pub state_since: Timestamp,
    /// When it was first and last seen to be cut off from a topic.
    detached: Option<(Timestamp, Timestamp)>,
    /// The events skipped since this server took it up, and when the last were.
    pub skipped: Option<(u64, Timestamp)>,
    pub failures: Option<Box<FailureTrend>>,
    /// Of the events that its filter lets through.
    pub filter_share: Option<Box<UsualRatio>>,
    pub changes: Changes,
}

impl Trends {
    pub fn new(now: Timestamp, view: &SubscriptionView) -> Self {
        Self {
            resolved: view.resolved.clone(),
            last: LastStats::of(view),
            feeds: view.stats.feeds.iter().map(|feed| FeedTrend::new(now, feed)).collect(),
            activity: Series::new(now, activity_totals(&view.stats.counters)),
            changed: true,
            emptied: false,
            active_since: now,
            filter_failed_at: view.stats.last_filter_error.as_ref().map(|_| now),
            usual: None,
            best_delivery_seconds: None,
            most_leased: 0.0,
            delayed_at_finish: view.stats.ledger.delayed,
            state_since: now,
            detached: None,
            skipped: None,
            failures: None,
            filter_share: None,
            changes: Changes::default(),
        }
    }

    pub fn record(&mut self, timing: Timing, view: &SubscriptionView, topic_inflow: impl Fn(&str) -> Inflow) {
        let stats = &view.stats;
        // A routed subscription's settings are resolved afresh each time that it wakes.
        let is_reconfigured = !Arc::ptr_eq(&self.resolved, &view.resolved) && self.resolved != view.resolved;
        if is_reconfigured {
            let before = self.activity(self.present(timing.window)).delivery_seconds;
            self.changes.note_subscription(timing.now, [&self.resolved, &view.resolved], before);
        }
        FailureTrend::update(&mut self.failures, timing, stats);
        if stats.feeds.len() != self.feeds.len() || stats.counters.tries < self.last.tries {
            let (changes, failures) = (std::mem::take(&mut self.changes), self.failures.take());
            *self = Self { changes, failures, ..Self::new(timing.now, view) };
            return;
        }
        // A consumer that has just finished one pull and taken all that waited is not behind, however seldom it pulls.
        let was = &self.last;
        let has_come_again = stats.mode == Mode::Pull
            && stats.ledger.acked > was.ledger.acked
            && stats.counters.deliveries > was.deliveries;
        let just_arrived = if has_come_again { stats.ledger.received.saturating_sub(was.ledger.received) } else { 0 };
        let all_in_flight = stats.ledger.lag <= just_arrived && stats.ledger.pending <= u64::from(stats.in_flight);
        for (trends, feed) in self.feeds.iter_mut().zip(&stats.feeds) {
            trends.note_obstacle(obstacle(view, feed));
            trends.record(timing, feed, topic_inflow(&feed.topic), all_in_flight);
        }
        self.activity.record(timing.now, activity_totals(&stats.counters), timing.window);
        if stats.state != State::Active || view.resolved.settings.is_absence(stats.away) {
            self.active_since = timing.now;
        }
        // A feed may attach again each second, only to fail at once.
        self.detached.take_if(|(_, last)| timing.now.since(*last) > timing.grace().max(Duration::from_secs(1)));
        if view.attach_failure.is_some() {
            self.detached = Some((self.detached_since().unwrap_or(timing.now), timing.now));
        }
        self.emptied |= stats.state != State::Waiting && due(&stats.ledger) == 0;
        self.changed = is_reconfigured || self.last.whole.as_ref().is_none_or(|last| !Arc::ptr_eq(last, stats));
        if self.changed {
            self.note_change(timing, view);
        }
    }

    fn note_change(&mut self, timing: Timing, view: &SubscriptionView) {
        if view.resolved.settings.filter != self.resolved.settings.filter {
            (self.filter_failed_at, self.filter_share) = (None, None);
        } else if view.stats.counters.filter_errors > self.last.filter_errors {
            self.filter_failed_at = Some(timing.now);
        }
        let (was, is) = (&self.last, &view.stats);
        if is.state != was.state {
            self.state_since = timing.now;
        }
        if is.ledger.acked > was.ledger.acked {
            self.changes.note_success(timing.now, timing.grace());
            self.delayed_at_finish = is.ledger.delayed;
        }
        if is.mode == Mode::Pull {
            self.most_leased = (self.most_leased / fading(timing)).max(is.in_flight.into());
        }
        if is.ledger.skipped > was.ledger.skipped && was.is_attached {
            let before = self.skipped.map_or(0, |(events, _)| events);
            self.skipped = Some((before + is.ledger.skipped - was.ledger.skipped, timing.now));
        }
        let filter = &is.signs.filter;
        if filter.hits + filter.misses > was.filter_verdicts {
            let (hits, seen) = (filter.hits as f64, (filter.hits + filter.misses) as f64);
            self.filter_share.get_or_insert_default().note(timing.now, timing.window / 2, hits, seen);
        }
        self.note_usual_load(timing);
        self.last = LastStats::of(view);
        self.resolved = view.resolved.clone();
    }

    /// The last moments are left out, as trouble may have begun in them.
    fn note_usual_load(&mut self, timing: Timing) {
        let is_failing = self.failures.as_ref().is_some_and(|trend| trend.onset().is_some());
        let is_settled = timing.now.since(self.active_since) >= timing.lasting() / 2;
        if !self.behind().is_zero() || is_failing || !is_settled {
            return;
        }
        let (from, to) = (timing.now - timing.window, timing.now - timing.grace());
        let changes = self.feeds.iter().map(|feed| feed.series.between(from, to));
        let inflow = changes.map(|change| (change.rate(ARRIVED) - change.rate(FILTERED)).max(0.0)).sum();
        let [.., timed, time, _] = self.activity.between(from, to).by;
        if timed >= 100.0 && self.resolved.settings.push_batch == 1 && self.last.mode != Mode::Pull {
            let aged = self.best_delivery_seconds.map(|best| best * fading(timing));
            self.best_delivery_seconds = Some(aged.unwrap_or(f64::MAX).min(time / timed));
        }
        if timed >= 1.0 {
            let commit_seconds = self.last.commit_seconds;
            self.usual = Some(UsualLoad { inflow, delivery_seconds: time / timed, commit_seconds });
        }
    }

    pub fn detached_since(&self) -> Option<Timestamp> {
        self.detached.map(|(since, _)| since)
    }

    pub fn feeds(&self) -> &[FeedTrend] {
        &self.feeds
    }

    pub fn has_caught_up(&self) -> bool {
        self.emptied
    }

    pub fn behind(&self) -> Duration {
        self.feeds.iter().map(FeedTrend::behind).max().unwrap_or_default()
    }

    pub fn trend(&self) -> Duration {
        self.feeds.iter().map(FeedTrend::trend).max().unwrap_or_default()
    }

    /// Events published, and events finished, a second.
    pub fn rates(&self, window: Duration) -> (f64, f64) {
        self.feeds.iter().map(|feed| feed.series.last(window)).fold((0.0, 0.0), |(published, finished), change| {
            (published + change.rate(ARRIVED), finished + change.rate(HANDLED) + change.rate(FILTERED))
        })
    }

    /// As [`Self::rates`], from counts that no filtered event is in.
    pub fn own_rates(&self, window: Duration) -> (f64, f64) {
        self.feeds.iter().map(|feed| feed.series.last(window)).fold((0.0, 0.0), |(published, finished), change| {
            (published + (change.rate(HANDLED) + change.rate(SHORTFALL)).max(0.0), finished + change.rate(HANDLED))
        })
    }

    /// The span that speaks for the present: since it fell behind, or a window if it has not or did long ago.
    pub fn present(&self, window: Duration) -> Duration {
        Some(self.trend()).filter(|trend| !trend.is_zero()).map_or(window, |trend| trend.min(window))
    }

    /// The inflow and outflow of all its feeds together, at present.
    pub fn flows(&self, window: Duration) -> (f64, f64) {
        let flows = self.feeds.iter().map(|feed| feed.flow_over(self.present(window)));
        flows.fold((0.0, 0.0), |(inflow, outflow), flow| (inflow + flow.inflow, outflow + flow.outflow))
    }

    pub fn activity(&self, span: Duration) -> ConsumerActivity {
        let change = self.activity.last(span);
        let [deliveries, full, tries, failed, timed, time, busy] = change.by;
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        ConsumerActivity {
            try_rate: ratio(tries, change.seconds),
            failed_share: ratio(failed, tries),
            full_share: ratio(full, deliveries),
            events_per_delivery: ratio(tries, deliveries),
            busy_slots: ratio(busy, change.seconds),
            delivery_seconds: (timed > 0.0).then(|| time / timed),
        }
    }
}
