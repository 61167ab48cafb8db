//! One subscription at one instant, with its past: what forecasts and rules are made from.

use std::time::Duration;

use super::Timing;
use super::failing::is_about_the_target;
use super::failure_trend::{FAILING_EVENTS_MIN, FailureTrend};
use super::feed_trend::{age, due};
use super::refusal_trend::RefusalTrend;
use super::survey::{AttachFailure, Restart, SubscriptionView};
use super::trends::{ConsumerActivity, Trends};
use super::words::{counted, rate, seconds};
use crate::cause::Cause;
use crate::clock::SteadyClock;
use crate::ledger::Loss;
use crate::order::OrderBy;
use crate::retry::DeadLetterPolicy;
use crate::settings::{Mode, SubscriptionSettings};
use crate::stats::{Blocker, CircuitState, FeedStats, KeyDepth, State, Stats};
use crate::time::Timestamp;

/// A backlog smaller than this has no shape worth a word.
const HOT_KEY_EVENTS_MIN: u64 = 10;
/// A failure or two is an ordinary retry, unless the waits between them are this long.
pub(super) const POISON_ATTEMPTS_MIN: u32 = 3;
const POISON_WAIT_MIN: Duration = Duration::from_secs(10);

/// From this share of failing tries on, the fault is the consumer's and not an event's.
pub(super) const FAILING_SHARE: f64 = 0.1;

/// Known not to be consuming, whatever its rates were.
pub(super) fn is_stopped(stats: &Stats, settings: &SubscriptionSettings) -> bool {
    stats.state != State::Active || stats.circuit_state != CircuitState::Closed || settings.is_absence(stats.away)
}

/// With `requeue` the attempts start over, and the tries do not.
pub(super) fn attempts_spent(blocker: &Blocker, settings: &SubscriptionSettings) -> u32 {
    if settings.retry.dead_letter == DeadLetterPolicy::Requeue { blocker.tries } else { blocker.attempts }
}

/// What goes on around a subscription, and can explain its state.
#[derive(Clone, Copy, Default)]
pub(super) struct Surroundings<'a> {
    pub draining: bool,
    /// Its consumer's calls, if they keep being turned away.
    pub refused: Option<&'a RefusalTrend>,
    /// The publishes a second that its blocking bound turns away, if it keeps doing so.
    pub blocks: Option<f64>,
    pub max_push_connections: Option<u32>,
    /// The back end of the topic that it cannot attach to, or else of its first.
    pub backend: Option<&'a str>,
    /// One of its topics' back ends that can drop events.
    pub unsafe_backend: Option<&'a str>,
}

pub(super) struct SubscriptionEvidence<'a> {
    pub timing: Timing,
    clock: &'a SteadyClock,
    pub name: &'a str,
    pub settings: &'a SubscriptionSettings,
    pub stats: &'a Stats,
    pub stuck_for: Option<Duration>,
    pub last_restart: Option<&'a Restart>,
    pub attach_failure: Option<&'a AttachFailure>,
    pub trends: &'a Trends,
    pub around: Surroundings<'a>,
}

impl<'a> SubscriptionEvidence<'a> {
    pub fn new(timing: Timing, clock: &'a SteadyClock, view: &'a SubscriptionView, trends: &'a Trends) -> Self {
        let SubscriptionView { name, resolved, stats, stuck_for, last_restart, .. } = view;
        Self {
            timing,
            clock,
            name,
            settings: &resolved.settings,
            stats,
            stuck_for: *stuck_for,
            last_restart: last_restart.as_ref(),
            attach_failure: view.attach_failure.as_ref(),
            trends,
            around: Surroundings::default(),
        }
    }

    /// How long ago something was stamped with the wall clock.
    pub fn age_of(&self, stamp: Timestamp) -> Duration {
        self.clock.age_of(stamp, self.timing.now)
    }

    pub fn due(&self) -> u64 {
        due(&self.stats.ledger)
    }

    /// How long the oldest unfinished event has been due.
    pub fn lag(&self) -> Duration {
        self.stats.feeds.iter().map(|feed| age(self.timing.now, feed)).max().unwrap_or_default()
    }

    pub fn is_absent(&self) -> bool {
        self.settings.is_absence(self.stats.away)
    }

    pub fn is_stopped(&self) -> bool {
        is_stopped(self.stats, self.settings)
    }

    pub fn concurrency_setting(&self) -> u32 {
        self.settings.concurrency_for(self.stats.mode)
    }

    pub fn partitions(&self) -> u32 {
        self.stats.feeds.iter().fold(0, |sum, feed| sum.saturating_add(feed.partitions))
    }

    /// The age at which one of this feed's events is lost.
    pub fn age_limit(&self, feed: &FeedStats) -> Option<Duration> {
        feed.retention.into_iter().chain(self.settings.max_backlog_age).min()
    }

    pub fn least_age_limit(&self) -> Option<Duration> {
        self.stats.feeds.iter().filter_map(|feed| self.age_limit(feed)).min()
    }

    pub fn activity(&self) -> ConsumerActivity {
        self.trends.activity(self.trends.present(self.timing.window))
    }

    pub fn failures(&self) -> Option<&'a FailureTrend> {
        self.trends.failures.as_deref()
    }

    /// Failures last, or have opened the breaker.
    pub fn is_failing(&self) -> bool {
        self.stats.circuit_state != CircuitState::Closed
            || self.failures().is_some_and(|trend| trend.lasting_share.is_some())
    }

    pub fn some_succeed(&self) -> bool {
        self.failures().is_some_and(|trend| trend.some_succeed(self.timing))
    }

    /// A clause to end a sentence with, or nothing.
    pub fn last_error(&self) -> String {
        let error = self.stats.last_error.as_ref();
        let error = error.map(|error| super::private::failure(&error.to_string(), error.without_answer()));
        error.map(|error| format!("; the last error was {error}")).unwrap_or_default()
    }

    /// The target's host and port.
    pub fn host(&self) -> Option<String> {
        let url = url::Url::parse(self.settings.target.as_ref()?.expose()).ok()?;
        Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
    }

    /// What shows that the consumer slows down as it is sent more: its times at two loads, or else that it slowed when
    /// the load rose.
    pub fn crowding(&self) -> Option<String> {
        const SLOWDOWN: f64 = 1.5;
        const MARGIN_SECONDS: f64 = 0.005;
        if let Some(crowding) = self.stats.signs.crowding {
            return Some(format!(
                "it answers in {} with {} at once, and in {} with {}",
                seconds(crowding.quick_seconds.into()),
                counted(crowding.few.into(), "request"),
                seconds(crowding.slow_seconds.into()),
                crowding.many
            ));
        }
        if self.stats.mode == Mode::Pull || self.settings.push_batch > 1 || self.stats.concurrency == 1 {
            return None;
        }
        let time = self.activity().delivery_seconds?;
        let is_slower = |before: &f64| time > before * SLOWDOWN + MARGIN_SECONDS;
        let slowed =
            |before, when: String| format!("it slowed from {} to {} when {when}", seconds(before), seconds(time));
        let raised = self.trends.changes.last_of("concurrency").filter(|change| {
            let is_recent = self.timing.now.since(change.at) < self.timing.horizon();
            is_recent && change.from.as_u64().unwrap_or(32) < self.concurrency_setting().into()
        });
        if let Some(before) = raised.and_then(|change| change.delivery_seconds).filter(is_slower) {
            return Some(slowed(before, "concurrency was raised".into()));
        }
        let usual = self.trends.usual.filter(|usual| is_slower(&usual.delivery_seconds))?;
        self.surge().map(|inflow| slowed(usual.delivery_seconds, format!("traffic rose to {}", rate(inflow))))
    }

    /// The inflow, if it is well above what it was when the subscription last kept up.
    pub fn surge(&self) -> Option<f64> {
        let (inflow, _) = self.trends.flows(self.timing.window);
        self.trends.usual.is_some_and(|usual| inflow > usual.inflow * 1.5).then_some(inflow)
    }

    pub fn losses(&self) -> impl Iterator<Item = &'a Loss> + use<'a> {
        self.stats.feeds.iter().flat_map(|feed| &feed.losses)
    }

    /// An event that keeps failing while others wait for it.
    pub fn poison(&self) -> Option<&'a Blocker> {
        let persists = |blocker: &&Blocker| match self.timing.now.since(blocker.since) {
            held if held >= POISON_WAIT_MIN => {
                attempts_spent(blocker, self.settings) > 0 && self.trends.behind() >= POISON_WAIT_MIN
            }
            held => attempts_spent(blocker, self.settings) >= POISON_ATTEMPTS_MIN && held >= self.timing.interval,
        };
        let blockers = self.stats.feeds.iter().filter_map(|feed| feed.blocker.as_ref());
        let blockers = blockers.filter(|blocker| blocker.waiting > 0 && !self.only_awaits_its_retry(blocker));
        blockers.filter(persists).max_by_key(|blocker| blocker.waiting).filter(|_| !self.many_are_failing())
    }

    /// It last failed along with many others, and they have succeeded since.
    fn only_awaits_its_retry(&self, blocker: &Blocker) -> bool {
        self.failures().is_some_and(|trend| {
            let with_many = trend.many_failed_at.is_some_and(|at| blocker.failed_at <= at + self.timing.lasting() / 3);
            let was_an_outage = with_many || is_about_the_target(blocker.cause, blocker.status);
            was_an_outage && trend.record.recovered_at > Some(blocker.failed_at)
        })
    }

    /// Whether this event fails only as others do, or would, so that parking it mends nothing.
    pub fn is_one_of_many(&self, blocker: &Blocker) -> bool {
        let Some(trend) = self.failures() else { return false };
        let kind = trend.kinds(self.timing).into_iter().find(|kind| kind.is(blocker.cause, blocker.status));
        let none_since = trend.record.accepted_at < Some(blocker.since + self.timing.interval);
        let is_widespread = trend.record.events_since_success >= FAILING_EVENTS_MIN;
        blocker.cause.is_some_and(Cause::is_no_connection)
            || kind.is_some_and(|kind| trend.lasting_share.is_some() || trend.contrast(kind).is_some())
            || (none_since && (is_widespread || is_about_the_target(blocker.cause, blocker.status)))
    }

    fn many_are_failing(&self) -> bool {
        const MANY: f64 = 30.0;
        let activity = self.activity();
        let retrying = self.stats.ledger.pending as f64 - f64::from(self.stats.in_flight);
        retrying >= MANY && activity.failed_share >= FAILING_SHARE
    }

    /// A key that holds more than `share` of the backlog through its traffic, not through a failing event.
    pub fn hot_key(&self, share: f64) -> Option<&'a KeyDepth> {
        let hot = |feed: &'a FeedStats| {
            let key = feed.deepest_key.as_ref()?;
            let has_rivals = match self.settings.order_by {
                OrderBy::Partition => feed.partitions > 2,
                OrderBy::Topic | OrderBy::None => false,
                _ => true,
            };
            let blocked = feed.blocker.as_ref().is_some_and(|blocker| blocker.value == key.value);
            let deep = key.events >= HOT_KEY_EVENTS_MIN && key.events as f64 > self.due() as f64 * share;
            (has_rivals && deep && !blocked).then_some(key)
        };
        self.stats.feeds.iter().find_map(hot)
    }

    /// `key "a"` or `partition 3`.
    pub fn lane_name(&self, value: &str) -> String {
        match &self.settings.order_by {
            OrderBy::Partition => format!("partition {value}"),
            OrderBy::Topic => "the topic".into(),
            order_by => format!("{order_by} {}", super::private::event_value(value)),
        }
    }
}
