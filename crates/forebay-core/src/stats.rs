//! What a dispatcher can say about itself at one instant. Status, forecasts and findings are made from these.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cause::{Cause, CauseCounts, DeliveryError};
use crate::dispatcher::Disabling;
use crate::event::EventId;
use crate::feed::BrokerLimit;
use crate::ledger::{Ledger, Loss};
use crate::recent_mean::RecentMean;
use crate::settings::Mode;
use crate::signs::Signs;
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    Active,
    Paused,
    /// Attached to none of its topics yet.
    Waiting,
    Expired,
    /// Gone from the file; its backlog is kept until it is deleted.
    Orphaned,
    /// By `disable_after` or `disable_on`; its backlog is kept until it is resumed.
    Disabled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CircuitState {
    Closed,
    Open,
    HalfOpen,
}

/// How long deliveries took: from hand-out to outcome, once for each push, handler call or pulled event.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// Not cumulative; the last one is above every bound.
    pub buckets: [u64; Self::BOUNDS_SECONDS.len() + 1],
    pub sum: Duration,
}

impl Histogram {
    pub const BOUNDS_SECONDS: [f64; 14] =
        [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

    pub fn record(&mut self, took: Duration) {
        let seconds = took.as_secs_f64();
        self.buckets[Self::BOUNDS_SECONDS.iter().take_while(|bound| seconds > **bound).count()] += 1;
        self.sum += took;
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

/// Totals since the dispatcher started. Rates come from their differences.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counters {
    /// Pushes, handler calls and non-empty pulls.
    pub deliveries: u64,
    /// Deliveries that carried as many events as they were allowed to.
    pub full_deliveries: u64,
    /// Events in those deliveries.
    pub tries: u64,
    pub failed_tries: u64,
    /// `failed_tries` by cause.
    pub failures: CauseCounts,
    pub filter_errors: u64,
    pub breaker_openings: u64,
    /// No total: how long the latest acks took to be durable, with their wait behind the request before.
    pub commit_time: RecentMean,
    /// The sum over `concurrency`'s slots of the time each was taken; its rate is the mean number of busy slots.
    pub busy: Duration,
    pub delivery_time: Histogram,
}

/// [`Counters`] in a few dozen bytes, without `commit_time`.
#[derive(Debug, Default)]
pub(crate) struct PackedCounters(Box<[u8]>);

impl Counters {
    /// Passes each total through `change`, in a fixed order.
    fn change_totals(&mut self, mut change: impl FnMut(u64) -> u64) {
        let Self {
            deliveries,
            full_deliveries,
            tries,
            failed_tries,
            failures,
            filter_errors,
            breaker_openings,
            commit_time: _,
            busy,
            delivery_time,
        } = self;
        let counts = [deliveries, full_deliveries, tries, failed_tries, filter_errors, breaker_openings].into_iter();
        counts.chain(&mut failures.0).chain(&mut delivery_time.buckets).for_each(|count| *count = change(*count));
        for time in [busy, &mut delivery_time.sum] {
            *time = Duration::from_nanos(change(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)));
        }
    }

    pub(crate) fn pack(&self) -> PackedCounters {
        let mut bytes = Vec::with_capacity(64);
        self.clone().change_totals(|total| leb128::write::unsigned(&mut bytes, total).map_or(0, |_| total));
        PackedCounters(bytes.as_slice().into())
    }
}

impl PackedCounters {
    pub fn unpack(&self) -> Counters {
        let (mut counters, mut bytes) = (Counters::default(), &*self.0);
        if !bytes.is_empty() {
            counters.change_totals(|_| leb128::read::unsigned(&mut bytes).unwrap_or_default());
        }
        counters
    }
}

/// The little that is asked of every subscription at once.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub state: State,
    pub ledger: Ledger,
    pub oldest_due: Option<Timestamp>,
    pub tries: u64,
    pub failed_tries: u64,
}

impl Stats {
    pub fn summary(&self) -> Summary {
        let oldest_due = self.feeds.iter().filter_map(|feed| feed.oldest_due).min();
        let Counters { tries, failed_tries, .. } = self.counters;
        Summary { state: self.state, ledger: self.ledger, oldest_due, tries, failed_tries }
    }
}

/// A key, or other ordering value, with events waiting in it.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyDepth {
    pub value: String,
    /// Of the events read so far.
    pub events: u64,
}

/// A failing event with others waiting behind it.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub id: EventId,
    pub value: String,
    pub attempts: u32,
    pub tries: u32,
    pub error: String,
    pub cause: Option<Cause>,
    pub status: Option<u16>,
    pub waiting: u64,
    /// When it first failed; after a restart, when it last failed before that.
    pub since: Timestamp,
    pub failed_at: Timestamp,
}

/// Why events that have used up their attempts cannot be ended.
#[derive(Clone, Debug, PartialEq)]
pub struct LetterFailure {
    pub since: Timestamp,
    /// The failures in a row.
    pub count: u32,
    /// The `dead_letter_topic` that does not take their copies; `None` if the back end does not take their letters.
    pub topic: Option<String>,
    pub reason: String,
}

/// One subscription on one topic.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedStats {
    pub topic: String,
    /// While false, the counts are the last known and not exact.
    pub attached: bool,
    pub ledger: Ledger,
    pub backlog_bytes: u64,
    /// When the oldest unfinished event became due.
    pub oldest_due: Option<Timestamp>,
    /// When the first waiting event meets `retention` or `max_backlog_age`, unless it is finished by then.
    pub first_deadline: Option<Timestamp>,
    /// The retention in force: on a broker, the broker's own.
    pub retention: Option<Duration>,
    pub partitions: u32,
    /// Ordering values with unfinished events, among those read so far.
    pub lanes: u64,
    pub deepest_key: Option<KeyDepth>,
    /// Of the failing events, the one with most behind it.
    pub blocker: Option<Blocker>,
    /// The events that wait behind failing ones, among those read so far.
    pub blocked: u64,
    pub losses: Vec<Loss>,
    pub broker_limit: BrokerLimit,
    pub letter_failure: Option<Arc<LetterFailure>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stats {
    pub mode: Mode,
    pub state: State,
    pub circuit_state: CircuitState,
    /// The sum of the feeds' ledgers.
    pub ledger: Ledger,
    pub feeds: Vec<FeedStats>,
    /// The most requests (for pull, events) in flight; below the setting while `adaptive` holds it down.
    pub concurrency: u32,
    pub in_flight: u32,
    /// How long the consumer has been without a pull, or behind an open breaker.
    pub away: Duration,
    pub consecutive_failures: u32,
    /// The first failure since the last success, with `disable_after`.
    pub failing_since: Option<Timestamp>,
    pub disabled: Option<Disabling>,
    /// When an open breaker sends its probe.
    pub probe_at: Option<Timestamp>,
    /// Until when a `Retry-After` holds the subscription.
    pub held_until: Option<Timestamp>,
    /// When the consumer last finished an event: acknowledged it, or failed its last attempt.
    pub last_finished_at: Option<Timestamp>,
    pub last_error: Option<DeliveryError>,
    pub last_filter_error: Option<String>,
    pub counters: Counters,
    pub signs: Signs,
}
