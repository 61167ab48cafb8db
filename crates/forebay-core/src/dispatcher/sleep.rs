//! A routed subscription with nothing to do gives up its dispatcher, and keeps only what the next one cannot read from
//! the store.

use std::sync::Arc;
use std::time::Duration;

use super::adaptive::AdaptiveLimit;
use super::attached_feed::AttachedFeed;
use super::breaker::Breaker;
use super::rate::RateLimit;
use super::{Control, Dispatcher, Recent, StatsSnapshot, attached_feeds};
use crate::feed::{Extent, FeedStatus, InitialState, LogPosition};
use crate::ledger::{Backlog, Ledger, Losses, Tally};
use crate::routing::Unread;
use crate::settings::Mode;
use crate::stats::{CircuitState, Counters, FeedStats, PackedCounters, State, Stats, Summary};
use crate::time::Timestamp;

/// Waking sorts the shelf again, so a subscription stays awake for this long for each event there.
const AWAKE_PER_EVENT: Duration = Duration::from_millis(5);
/// A shorter sleep saves less than it costs.
const SLEEP_MIN: Duration = Duration::from_millis(50);

/// A feed with no backlog among the events that it has read.
#[derive(Clone, Debug)]
pub struct SettledFeed {
    pub cursor: LogPosition,
    pub tally: Tally,
    pub losses: Option<Box<Losses>>,
}

impl SettledFeed {
    pub fn new(cursor: LogPosition, tally: Tally, losses: Losses) -> Self {
        Self { cursor, tally, losses: (!losses.records().is_empty()).then(|| Box::new(losses)) }
    }
}

/// What is kept of a subscription that has no dispatcher.
pub struct Sleep {
    /// `None` for the default, which nearly all have.
    control: Option<Box<Control>>,
    recent: Recent,
    /// When its consumer's absence began; never, unless that is growing.
    away_since: Timestamp,
    /// Its feeds may have moved since, so its counts are only the last known.
    is_stale: bool,
    form: Form,
}

enum Form {
    Compact(Compact),
    Full(Box<Full>),
}

#[derive(Default)]
struct Compact {
    /// In the order of its topics. Empty until the store has been read.
    feeds: Box<[SettledFeed]>,
    counters: PackedCounters,
    last_finished_at: Timestamp,
}

/// For one that has a backlog, or signs that findings still need.
struct Full {
    snapshot: StatsSnapshot,
    wake_at: Option<Timestamp>,
    /// Until the next dispatcher takes them.
    limits: Option<(Breaker, AdaptiveLimit, RateLimit)>,
    last_success_at: Option<Timestamp>,
}

impl Dispatcher {
    /// Puts on the shelf what is only in memory, if nothing will go out for a while.
    pub fn prepare_to_sleep(&mut self, now: Timestamp) {
        attached_feeds(&mut self.feeds).filter(|it| it.status.has_deferred).for_each(|it| it.rejections.store_soon());
        if self.is_idle(now) && self.in_flight.is_empty() && self.halves.is_empty() {
            let feeds = attached_feeds(&mut self.feeds).filter(|attached| attached.sent.is_none());
            feeds.filter(|attached| !attached.window.is_empty()).for_each(|attached| _ = attached.unload());
        }
    }

    /// How long it must have been without work before it sleeps; `None` while it may not.
    pub fn wait_before_sleep(&self, now: Timestamp) -> Option<Duration> {
        let is_idle = self.is_idle(now);
        let is_quiet = |attached: &AttachedFeed| {
            let has_work = attached.is_readable() || (!is_idle && attached.has_more()) || attached.stale;
            let is_writing = attached.sent.is_some()
                || !attached.next_commit.request.changes.is_empty()
                || attached.status.has_deferred
                || attached.has_spent()
                || attached.has_unwritten();
            !has_work && !is_writing && attached.window.is_empty() && attached.searches.is_empty()
        };
        let feeds = || self.feeds.iter().flat_map(|feed| &feed.attached);
        if !self.in_flight.is_empty() || !self.halves.is_empty() || !self.located.is_empty() || !feeds().all(is_quiet) {
            return None;
        }
        let shelved = feeds().map(|attached| attached.unfinished.events - attached.unfinished.delayed).sum::<u64>();
        let wait = AWAKE_PER_EVENT.saturating_mul(if is_idle { 0 } else { u32::try_from(shelved).unwrap_or(u32::MAX) });
        self.wake_at(now).is_none_or(|at| at.since(now) >= SLEEP_MIN + wait).then_some(wait)
    }

    fn wake_at(&self, now: Timestamp) -> Option<Timestamp> {
        if self.feeds.iter().flat_map(|feed| &feed.attached).any(|attached| attached.unfinished.events > 0) {
            return self.next_deadline(now);
        }
        // A new bucket has one token, so this one must have earned its own first.
        let token_at = self.rules.settings.rate_limit.map(|rate| self.rate.opens_at(rate));
        let gates = [Some(self.held_until), self.breaker.next_deadline(now), token_at];
        gates.into_iter().flatten().filter(|at| *at > now).chain(self.expires_at()).min()
    }

    /// Only when [`Self::wait_before_sleep`] allows it. The dispatcher is of no use afterwards.
    pub fn sleep(&mut self, now: Timestamp, snapshot: StatsSnapshot) -> Sleep {
        let (control, wake_at, is_away) = (self.control(now), self.wake_at(now), snapshot.is_away());
        let rate = std::mem::replace(&mut self.rate, RateLimit::new(now));
        let limits = Some((std::mem::take(&mut self.breaker), std::mem::take(&mut self.adaptive), rate));
        let full = Full { snapshot, wake_at, limits, last_success_at: self.last_success_at };
        let mut sleep = Sleep { form: Form::Full(Box::new(full)), ..Sleep::new(Control::default()) };
        sleep.set_control(now, control, is_away);
        sleep
    }

    /// Goes on from `sleep`. It must be new, with that sleep's control, and with a feed for each topic in order.
    pub fn wake(&mut self, now: Timestamp, sleep: &mut Sleep) {
        match &mut sleep.form {
            Form::Compact(compact) => {
                self.show(now, compact);
                (0..self.feeds.len()).for_each(|id| self.handle_detached(now, id));
                self.last_success_at = self.last_finished_at.filter(|_| sleep.recent.is_accepting);
            }
            Form::Full(full) => {
                self.inherit(&full.snapshot);
                if let Some(limits) = full.limits.take() {
                    (self.breaker, self.adaptive, self.rate) = limits;
                }
                let stats = full.snapshot.as_taken();
                (self.last_error, self.last_filter_error) = (stats.last_error.clone(), stats.last_filter_error.clone());
                self.last_success_at = full.last_success_at;
            }
        }
    }

    /// Takes each feed to be attached as `compact` has it.
    fn show(&mut self, now: Timestamp, compact: &Compact) {
        self.counters = compact.counters.unpack();
        self.last_finished_at = Some(compact.last_finished_at).filter(|at| *at > Timestamp::MIN);
        for (id, SettledFeed { cursor, tally, losses }) in compact.feeds.iter().enumerate().take(self.feeds.len()) {
            let status = FeedStatus {
                tally: *tally,
                cursor: *cursor,
                losses: losses.as_deref().cloned(),
                ..FeedStatus::default()
            };
            let extent = Extent { end: *cursor, readable: cursor.seq, ..Extent::default() };
            self.handle_attached(now, id, InitialState { status, extent, last_rank: None });
        }
    }
}

impl Sleep {
    /// Of one whose feeds have not been read from the store.
    pub fn new(control: Control) -> Self {
        let (recent, form) = (Recent::default(), Form::Compact(Compact::default()));
        let mut sleep = Self { control: None, recent, away_since: Timestamp::MAX, is_stale: false, form };
        sleep.set_control(Timestamp::MIN, control, false);
        sleep
    }

    fn set_control(&mut self, now: Timestamp, control: Control, is_away: bool) {
        (self.recent, self.away_since) = (control.recent, if is_away { now - control.away } else { Timestamp::MAX });
        let away = if is_away { Duration::ZERO } else { control.away };
        let control = Control { away, recent: Recent::default(), ..control };
        self.control = (control != Control::default()).then(|| Box::new(control));
    }

    pub fn control(&self, now: Timestamp) -> Control {
        let control = self.control.as_deref().copied().unwrap_or_default();
        Control { away: control.away + now.since(self.away_since), recent: self.recent, ..control }
    }

    /// Takes up what the store has, with a feed for each topic in order.
    pub fn load(&mut self, now: Timestamp, control: Control, mode: Mode, feeds: Box<[SettledFeed]>) {
        let (counters, last_finished_at) = match &mut self.form {
            Form::Compact(compact) => (std::mem::take(&mut compact.counters), compact.last_finished_at),
            Form::Full(full) => totals(full.snapshot.as_taken()),
        };
        (self.form, self.is_stale) = (Form::Compact(Compact { feeds, counters, last_finished_at }), false);
        self.set_control(now, control, mode == Mode::Pull && control.state() == State::Active);
    }

    /// Until it is loaded again. Its routers are about to forget what it has passed over, so that is counted first.
    pub fn mark_stale<'a>(
        &mut self,
        topics: impl Iterator<Item = &'a str> + Clone,
        unread_of: impl Fn(&str, LogPosition) -> Option<Unread>,
    ) {
        self.is_stale = true;
        self.compact(topics.clone());
        let Form::Compact(compact) = &mut self.form else { return };
        for (topic, feed) in topics.zip(&mut compact.feeds) {
            feed.tally.filtered += unread_of(topic, feed.cursor).unwrap_or_default().passed;
        }
    }

    /// Its topics have changed.
    pub fn forget_feeds(&mut self, now: Timestamp) {
        self.load(now, self.control(now), Mode::Push, Box::default());
    }

    /// Whether new settings would mean the same to it as to a subscription that has just started.
    pub fn has_only_counts(&self) -> bool {
        self.control.is_none() && matches!(self.form, Form::Compact(_))
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        if let Form::Full(full) = &self.form { full.wake_at } else { None }
    }

    /// Whether nothing waits, and nothing will happen by the clock alone.
    pub fn is_settled(&self) -> bool {
        let Form::Full(full) = &self.form else { return true };
        let stats = full.snapshot.as_taken();
        full.wake_at.is_none() && stats.ledger.backlog() == 0 && stats.circuit_state == CircuitState::Closed
    }

    /// Whether it is settled, and has seen nothing that a finding could be made of.
    pub fn is_uneventful(&self) -> bool {
        let Form::Full(full) = &self.form else { return true };
        let Stats { signs, last_filter_error, .. } = full.snapshot.as_taken();
        let has_dropped = signs.discarded.is_some() || signs.dead_at.is_some() || signs.late_receipt_at.is_some();
        self.is_settled() && signs.failures.is_none() && !has_dropped && last_filter_error.is_none()
    }

    /// Whether it has findings that last while it sleeps, or may have.
    pub fn has_lasting_trouble(&self) -> bool {
        let is_stopped = self.control.as_ref().is_some_and(|control| control.expired || control.disabled.is_some());
        let is_troubled = |feed: &SettledFeed| feed.tally.dead > 0 || feed.losses.is_some();
        is_stopped || matches!(&self.form, Form::Compact(compact) if compact.feeds.iter().any(is_troubled))
    }

    /// Keeps only its counts, if it is settled. `topics` are its topics in order.
    pub fn compact<'a>(&mut self, topics: impl Iterator<Item = &'a str>) {
        let (Form::Full(full), true) = (&self.form, self.is_settled()) else { return };
        let feeds = topics.map(|topic| full.snapshot.settled_feed(topic)).collect::<Option<_>>().unwrap_or_default();
        let (counters, last_finished_at) = totals(full.snapshot.as_taken());
        self.form = Form::Compact(Compact { feeds, counters, last_finished_at });
    }

    /// `unread_of` is as for [`StatsSnapshot::routed_stats`]. `dispatcher` makes one as for [`Dispatcher::wake`].
    pub fn stats(
        &self,
        now: Timestamp,
        unread_of: impl Fn(&str, LogPosition) -> Option<Unread>,
        dispatcher: impl FnOnce(Control) -> Dispatcher,
    ) -> Arc<Stats> {
        let mut stats = match &self.form {
            Form::Full(full) => full.snapshot.routed_stats(now, unread_of),
            Form::Compact(compact) => {
                let mut dispatcher = dispatcher(self.control(now));
                dispatcher.show(now, compact);
                dispatcher.snapshot(now, None).routed_stats(now, unread_of)
            }
        };
        if self.is_stale {
            let stats = Arc::make_mut(&mut stats);
            stats.feeds = std::mem::take(&mut stats.feeds).into_iter().map(FeedStats::detached).collect();
            (stats.state, stats.ledger.exact) = (detached(stats.state), false);
        }
        stats
    }

    /// Far cheaper than [`Self::stats`].
    pub fn summary<'a>(
        &self,
        now: Timestamp,
        topics: impl Iterator<Item = &'a str>,
        unread_of: impl Fn(&str, LogPosition) -> Option<Unread>,
    ) -> Summary {
        let compact = match &self.form {
            Form::Full(full) => {
                let summary = full.snapshot.routed_stats(now, unread_of).summary();
                return Summary {
                    state: if self.is_stale { detached(summary.state) } else { summary.state },
                    ..summary
                };
            }
            Form::Compact(compact) => compact,
        };
        let mut ledger = Ledger::default();
        for (topic, feed) in topics.zip(&compact.feeds) {
            let unread = unread_of(topic, feed.cursor).unwrap_or_default();
            let tally = Tally { filtered: feed.tally.filtered + unread.passed, ..feed.tally };
            ledger += Ledger::new(tally, Backlog { lag: unread.events, ..Backlog::default() }, !self.is_stale);
        }
        let state = self.control.as_ref().map_or(State::Active, |control| control.state());
        let state = if self.is_stale || compact.feeds.is_empty() { detached(state) } else { state };
        let Counters { tries, failed_tries, .. } = compact.counters.unpack();
        Summary { state, ledger, oldest_due: None, tries, failed_tries }
    }
}

fn detached(state: State) -> State {
    if state == State::Active { State::Waiting } else { state }
}

fn totals(stats: &Stats) -> (PackedCounters, Timestamp) {
    (stats.counters.pack(), stats.last_finished_at.unwrap_or(Timestamp::MIN))
}
