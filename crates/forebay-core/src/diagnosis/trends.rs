//! What is remembered of a subscription between surveys, and the rates and trends that follow from it.

use std::sync::Arc;
use std::time::Duration;

use super::Timing;
use super::changes::Changes;
use super::evidence::{POISON_ATTEMPTS_MIN, attempts_spent, is_stopped};
use super::failure_trend::FailureTrend;
use super::feed_trend::{FeedTrend, Inflow, Obstacle, due};
use super::series::Series;
use super::survey::{SubscriptionView, Watch};
use super::usual::UsualRatio;
use crate::ledger::Ledger;
use crate::settings::{Mode, Resolved, SubscriptionSettings};
use crate::stats::{Blocker, Counters, FeedStats, State, Stats};
use crate::time::Timestamp;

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
        let inflow = self.feeds.iter().map(|feed| feed.inflow_between(from, to)).sum();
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
        sum_of_pairs(self.feeds.iter().map(|feed| feed.rates(window)))
    }

    /// As [`Self::rates`], from counts that no filtered event is in.
    pub fn own_rates(&self, window: Duration) -> (f64, f64) {
        sum_of_pairs(self.feeds.iter().map(|feed| feed.own_rates(window)))
    }

    /// The span that speaks for the present: since it fell behind, or a window if it has not or did long ago.
    pub fn present(&self, window: Duration) -> Duration {
        Some(self.trend()).filter(|trend| !trend.is_zero()).map_or(window, |trend| trend.min(window))
    }

    /// The inflow and outflow of all its feeds together, at present.
    pub fn flows(&self, window: Duration) -> (f64, f64) {
        let flows = self.feeds.iter().map(|feed| feed.flow_over(self.present(window)));
        sum_of_pairs(flows.map(|flow| (flow.inflow, flow.outflow)))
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

fn sum_of_pairs(pairs: impl Iterator<Item = (f64, f64)>) -> (f64, f64) {
    pairs.fold((0.0, 0.0), |sum, pair| (sum.0 + pair.0, sum.1 + pair.1))
}
