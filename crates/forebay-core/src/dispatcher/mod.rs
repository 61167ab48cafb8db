//! One subscription's delivery, as a state machine without I/O.

mod ack_times;
mod adaptive;
mod attached_feed;
mod attempts;
mod bound;
mod breaker;
mod delivery;
mod disabling;
mod eviction;
mod failure;
mod footprint;
mod lanes;
mod locate;
mod outcome;
mod presence;
mod rate;
mod reading;
mod rejections;
mod report;
mod resorting;
mod response;
mod retry_share;
mod search_pace;
mod sleep;
mod snapshot;
mod spent;
mod unwritten;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use ack_times::AckTimes;
pub use attached_feed::CommitPoint;
pub use attempts::EndedTry;
pub use bound::{Admission, Size, admission};
pub use delivery::{AckId, Outgoing};
pub use disabling::Disabling;
pub use locate::{EventState, Located};
pub use outcome::Outcome;
pub use sleep::{SettledFeed, Sleep};
pub use snapshot::{BoundUsage, StatsSnapshot};
pub use spent::{Forward, ForwardOutcome, Forwards};

use self::adaptive::AdaptiveLimit;
use self::attached_feed::AttachedFeed;
use self::attempts::EndedTries;
use self::breaker::Breaker;
use self::delivery::{InFlight, Queued};
use self::footprint::Footprint;
use self::presence::Presence;
use self::rate::RateLimit;
use self::retry_share::RetryShare;
use self::unwritten::Unwritten;
use crate::cause::DeliveryError;
use crate::clock::ClockOffset;
use crate::connections::TargetHealth;
use crate::feed::{Extent, InitialState, LogPosition, Request};
use crate::settings::{Mode, SubscriptionSettings};
use crate::signs::{LatencyByLoad, Matches, Signs};
use crate::stats::{CircuitState, Counters, FeedStats, State};
use crate::time::Timestamp;

/// Fixed hashing keeps a seeded run the same every time; the keys are hashes or counters, not users' text.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// Names one of a dispatcher's feeds: its index in the order of [`Dispatcher::add_feed`].
pub type FeedId = usize;

/// What the dispatcher needs to know of a feed's topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicFacts {
    /// `None` is forever.
    pub retention: Option<Duration>,
    pub partitions: u32,
}

/// What an operator, or the passing of time, has done to a subscription. The driver keeps it across restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Control {
    pub paused: bool,
    pub expired: bool,
    /// How long the consumer has been away.
    pub away: Duration,
    pub disabled: Option<Disabling>,
    /// The first failure since the last success. It is kept only with `disable_after`.
    pub failing_since: Option<Timestamp>,
    /// When it was last resumed from being disabled. Events that failed before then are due.
    pub enabled_at: Timestamp,
    #[serde(skip)]
    pub recent: Recent,
}

impl Control {
    /// Whether it has nothing that an owner must store.
    pub fn is_plain(&self) -> bool {
        Self { away: Duration::ZERO, recent: Recent::default(), ..*self } == Self::default()
    }

    /// The state of a subscription that is attached, and is no orphan.
    pub fn state(&self) -> State {
        match self {
            Self { expired: true, .. } => State::Expired,
            Self { disabled: Some(_), .. } => State::Disabled,
            Self { paused: true, .. } => State::Paused,
            _ => State::Active,
        }
    }

    /// Moves its times between steady time and the wall time in which it is stored.
    pub fn shifted(mut self, offset: ClockOffset) -> Self {
        let enabled_at = Some(&mut self.enabled_at).filter(|at| **at > Timestamp::MIN);
        let disabled_at = self.disabled.as_mut().map(|disabling| &mut disabling.at);
        for time in [enabled_at, disabled_at, self.failing_since.as_mut()].into_iter().flatten() {
            *time = *time + offset;
        }
        self
    }
}

/// What a dispatcher has learnt of its consumer. It is passed to the next one in this process, and is not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recent {
    /// The end of a `Retry-After`.
    pub held_until: Timestamp,
    pub target_health: TargetHealth,
    pub is_accepting: bool,
}

/// Decides what one subscription reads, delivers, retries and gives up.
///
/// # Driving it
///
/// 1. [`add_feed`](Self::add_feed) for each topic, and [`handle_attached`](Self::handle_attached) once the back end
///    has opened the feed.
/// 2. Pass in what happens, through the `handle_*` methods. `now` is [steady time](crate::clock).
/// 3. After each input, or several, call [`handle_time`](Self::handle_time), then [`poll_push`](Self::poll_push)
///    until it gives nothing (or [`poll_pull`](Self::poll_pull) for each waiting pull), then
///    [`poll_request`](Self::poll_request) and [`poll_forwards`](Self::poll_forwards) until they give nothing.
/// 4. Answer each request with [`handle_response`](Self::handle_response), or with
///    [`handle_failed`](Self::handle_failed) if it failed. Answer each push with
///    [`handle_outcome`](Self::handle_outcome).
/// 5. Sleep until the next input or [`next_deadline`](Self::next_deadline), whichever is first.
pub struct Dispatcher {
    rules: Policy,
    mode: Mode,
    paused: bool,
    disabled: Option<Disabling>,
    failing_since: Option<Timestamp>,
    enabled_at: Timestamp,
    orphaned: bool,
    draining: bool,
    feeds: Vec<Feed>,
    /// The feed that is asked first for the next event, so that none waits for another's backlog.
    next_feed: FeedId,
    in_flight: Map<AckId, InFlight>,
    last_ack_id: AckId,
    /// Requests in flight, plus events leased.
    slots_taken: u32,
    slots_changed_at: Timestamp,
    bytes_in_flight: u64,
    footprint: Footprint,
    /// No lease runs out before this.
    lease_check_at: Timestamp,
    /// Halves of batches that were rejected or broke their connection. They go out before anything else.
    halves: VecDeque<Vec<Queued>>,
    /// The `max` of the latest pull; 0 once the consumer has been silent for too long to read ahead for it.
    pull_size: usize,
    last_pull_at: Timestamp,
    pulls_waiting: bool,
    breaker: Breaker,
    retries: RetryShare,
    adaptive: AdaptiveLimit,
    rate: RateLimit,
    presence: Presence,
    held_until: Timestamp,
    target_health: TargetHealth,
    /// The consumer has taken an event, and where there is no breaker to judge it, has not just failed.
    is_accepting: bool,
    random: fastrand::Rng,
    located: VecDeque<Located>,
    ended_tries: EndedTries,
    clock_offset: ClockOffset,
    counters: Counters,
    signs: Signs,
    latency: LatencyByLoad,
    last_success_at: Option<Timestamp>,
    /// The tries up to this one had gone out when the last success came.
    sent_before_success: AckId,
    last_finished_at: Option<Timestamp>,
    last_error: Option<DeliveryError>,
    last_filter_error: Option<String>,
}

/// The settings and state that decide whether a waiting event is kept.
struct Policy {
    settings: SubscriptionSettings,
    expired: bool,
    ack_delay: Duration,
    /// Events that were due by this time are skipped: they piled up while a `resume = "latest"` consumer was away.
    skip_through: Option<Timestamp>,
}

struct Feed {
    topic: Arc<str>,
    facts: TopicFacts,
    /// Counts attachments, so that an outcome from an earlier one is known to be stale.
    generation: u64,
    /// Pushes from earlier attachments that are still out. The feed hands out nothing until they end, so that no
    /// key is in flight twice.
    stale_pushes: usize,
    attached: Option<AttachedFeed>,
    /// What to report while it is detached.
    last_known: Option<FeedStats>,
    /// Its cursor then, and where its log ended.
    last_known_log: Option<(LogPosition, LogPosition)>,
    hidden: bool,
    last_attachment: LastAttachment,
    /// From a failure until it is attached again.
    unwritten: Option<Box<Unwritten>>,
}

/// How far the previous attachment's requests got.
#[derive(Default)]
struct LastAttachment {
    confirmed: u64,
    is_writing: bool,
}

impl Dispatcher {
    pub fn new(now: Timestamp, settings: SubscriptionSettings, mode: Mode, control: Control, seed: u64) -> Self {
        Self {
            mode,
            paused: control.paused,
            disabled: control.disabled,
            failing_since: control.failing_since.filter(|_| settings.disable_after.is_some()),
            // After the clock was set back, it would make every retry due at once.
            enabled_at: control.enabled_at.min(now),
            orphaned: false,
            draining: false,
            feeds: Vec::new(),
            next_feed: 0,
            in_flight: Map::default(),
            last_ack_id: 0,
            slots_taken: 0,
            slots_changed_at: now,
            bytes_in_flight: 0,
            footprint: Footprint::default(),
            lease_check_at: Timestamp::MAX,
            halves: VecDeque::new(),
            pull_size: 0,
            last_pull_at: now,
            pulls_waiting: false,
            breaker: Breaker::default(),
            retries: RetryShare::default(),
            adaptive: AdaptiveLimit::default(),
            rate: RateLimit::new(now),
            presence: Presence::new(control.away),
            held_until: control.recent.held_until,
            target_health: control.recent.target_health,
            is_accepting: control.recent.is_accepting,
            random: fastrand::Rng::with_seed(seed),
            located: VecDeque::new(),
            ended_tries: EndedTries::default(),
            clock_offset: ClockOffset(0),
            counters: Counters::default(),
            signs: Signs::default(),
            latency: LatencyByLoad::default(),
            last_success_at: None,
            sent_before_success: 0,
            last_finished_at: None,
            last_error: None,
            last_filter_error: None,
            rules: Policy { settings, expired: control.expired, ack_delay: Duration::ZERO, skip_through: None },
        }
    }

    /// Lets the acks of pushes gather for this long while nothing waits on them, so that they share a sync and keep
    /// out of the way of publishes. A crash repeats the events whose acks were gathering.
    pub fn set_ack_delay(&mut self, delay: Duration) {
        self.rules.ack_delay = delay;
    }

    pub fn settings(&self) -> &SubscriptionSettings {
        &self.rules.settings
    }

    /// Applies new settings. Returns whether they sort or filter events differently, which makes an evaluation that is
    /// under way useless.
    pub fn configure(&mut self, now: Timestamp, settings: SubscriptionSettings, mode: Mode) -> bool {
        let old = std::mem::replace(&mut self.rules.settings, settings);
        let new = &self.rules.settings;
        if mode != self.mode || new.target != old.target || new.breaker_threshold == 0 {
            let has_accepted = self.breaker.has_accepted && new.target == old.target;
            self.breaker = Breaker::default();
            self.breaker.has_accepted = has_accepted;
            self.footprint.probe_awaits_read = false;
            self.held_until = Timestamp::MIN;
        }
        if new.target != old.target {
            self.target_health = TargetHealth::Unknown;
        }
        self.failing_since.take_if(|_| new.target != old.target || new.disable_after.is_none());
        self.breaker.shorten_wait(&old, new);
        let filters_otherwise = new.filter != old.filter || new.matching != old.matching;
        if filters_otherwise {
            self.signs.filter = Matches::default();
        }
        if new.order_by != old.order_by {
            self.signs.order = Matches::default();
        }
        if new.retry.dead_letter_topic != old.retry.dead_letter_topic {
            attached_feeds(&mut self.feeds).for_each(AttachedFeed::review_spent);
        }
        let must_resort = new.order_by != old.order_by || filters_otherwise;
        // A target or handler that replaces a pulling consumer counts as its return, and must get all later events.
        if std::mem::replace(&mut self.mode, mode) == Mode::Pull && mode != Mode::Pull {
            self.note_contact(now);
        }
        if must_resort {
            self.mark_outdated(now);
        }
        self.review_deadlines();
        must_resort
    }

    pub fn add_feed(&mut self, topic: &str) -> FeedId {
        let facts = TopicFacts::default();
        self.feeds.push(Feed {
            topic: topic.into(),
            facts,
            generation: 0,
            stale_pushes: 0,
            attached: None,
            last_known: None,
            last_known_log: None,
            hidden: false,
            last_attachment: LastAttachment::default(),
            unwritten: None,
        });
        self.feeds.len() - 1
    }

    /// Leaves a detached feed out of the ledger, or brings it back.
    pub fn set_hidden(&mut self, feed: FeedId, hidden: bool) {
        self.feeds[feed].hidden = hidden;
    }

    pub fn handle_topic_facts(&mut self, feed: FeedId, facts: TopicFacts) {
        let feed = &mut self.feeds[feed];
        feed.facts = facts;
        if let Some(attached) = feed.attached.as_mut().filter(|attached| attached.facts != facts) {
            attached.facts = facts;
            attached.review_deadlines();
        }
    }

    pub fn handle_attached(&mut self, now: Timestamp, feed: FeedId, initial: InitialState) {
        self.handle_detached(now, feed);
        let feed = &mut self.feeds[feed];
        self.breaker.has_accepted |= feed.generation == 0 && initial.status.tally.acked > 0;
        feed.attached.insert(AttachedFeed::new(feed.topic.clone(), feed.facts, initial)).enabled_at = self.enabled_at;
        feed.pass_on_unwritten(now, &self.rules);
    }

    /// Detaches a feed that has no request in flight, and returns its last changes. The driver writes them and
    /// reports to [`Self::handle_detach_written`].
    pub fn detach(&mut self, now: Timestamp, id: FeedId) -> Request {
        let attached = self.feeds[id].attached.as_mut();
        let request = attached.map(|attached| std::mem::take(&mut attached.next_commit.request)).unwrap_or_default();
        self.handle_detached(now, id);
        self.feeds[id].last_attachment.is_writing = true;
        request
    }

    pub fn handle_detach_written(&mut self, id: FeedId, written: bool) {
        let last_attachment = &mut self.feeds[id].last_attachment;
        last_attachment.is_writing = false;
        last_attachment.confirmed += u64::from(written);
    }

    /// Forgets all that was in memory. The feed's receipts become stale, and its unconfirmed changes are dropped.
    pub fn handle_detached(&mut self, now: Timestamp, id: FeedId) {
        let feed = &mut self.feeds[id];
        let Some(attached) = feed.attached.take() else { return };
        feed.last_known = Some(attached.stats(now, &self.rules).detached());
        feed.last_known_log = Some((attached.status.cursor, attached.extent.end));
        feed.last_attachment = LastAttachment { confirmed: attached.confirmed, is_writing: false };
        feed.generation += 1;
        self.located.extend(attached.abandon_searches());
        self.abandon_deliveries(now, id);
        // A seek detaches the feed, and the events that it replays must not be skipped.
        self.rules.skip_through = None;
    }

    pub fn handle_extent(&mut self, feed: FeedId, extent: Extent) {
        if let Some(attached) = &mut self.feeds[feed].attached {
            attached.set_extent(extent);
        }
    }

    /// Asks for a request even if there is nothing to write or read, to learn the feed's status. Once `point` has
    /// passed, the ledger shows whatever the back end did before this call.
    pub fn refresh(&mut self, id: FeedId, point: &mut CommitPoint) {
        let feed = &mut self.feeds[id];
        if let Some(attached) = &mut feed.attached {
            attached.stale = true;
            point.include(id, feed.generation, attached.next_request_number());
        }
    }

    /// Whether the changes up to `point` are durable; `None` if a feed failed first and they may never be.
    pub fn has_passed(&self, point: &CommitPoint) -> Option<bool> {
        point.requests().try_fold(true, |passed, (id, generation, number)| {
            let feed = &self.feeds[id];
            let is_durable = match feed.generation - generation {
                0 => feed.attached.as_ref()?.confirmed >= number,
                1 if feed.last_attachment.confirmed >= number => true,
                1 if feed.last_attachment.is_writing => false,
                _ => return None,
            };
            Some(passed && is_durable)
        })
    }

    /// Acts on all that has come due.
    pub fn handle_time(&mut self, now: Timestamp) {
        self.watch_presence(now);
        self.expire_leases(now);
        self.review_breaker(now);
        self.dissolve_idle_halves();
        for attached in attached_feeds(&mut self.feeds) {
            attached.wake_lanes(now);
            attached.evict_overdue(now, &self.rules);
        }
        self.enforce_bound(now);
        self.review_failing(now);
    }

    /// When to call [`Self::handle_time`] if nothing else happens first.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let attached_feeds = self.feeds.iter().filter_map(|feed| feed.attached.as_ref());
        let feeds = attached_feeds.map(|attached| attached.next_deadline(&self.rules)).min();
        let gates =
            [Some(self.held_until), self.breaker.next_deadline(now), self.rate_opens_at(), self.footprint.review_at];
        let gates = gates.into_iter().flatten().chain(self.disables_at()).filter(|at| *at > now);
        let others = [feeds, Some(self.lease_check_at), self.expires_at()].into_iter().flatten();
        gates.chain(others).min().filter(|at| *at < Timestamp::MAX)
    }

    pub fn control(&self, now: Timestamp) -> Control {
        let (held_until, target_health) = (self.held_until, self.target_health);
        Control {
            paused: self.paused,
            expired: self.rules.expired,
            away: self.presence.away(now),
            disabled: self.disabled,
            failing_since: self.failing_since,
            enabled_at: self.enabled_at,
            recent: Recent { held_until, target_health, is_accepting: self.consumer_works(now) },
        }
    }

    /// What the sharing of connections knows of the target, for [`Self::control`].
    pub fn set_target_health(&mut self, health: TargetHealth) {
        self.target_health = health;
    }

    /// An operator has moved the subscription, and a consumer that returns must not skip what that replays.
    pub fn reset_absence(&mut self) {
        self.presence = Presence::new(Duration::ZERO);
    }

    /// Takes over what an earlier owner left.
    pub fn adopt(&mut self, control: Control) {
        self.disabled = control.disabled;
        self.failing_since = control.failing_since.filter(|_| self.rules.settings.disable_after.is_some());
        self.set_enabled_at(control.enabled_at);
        (self.paused, self.rules.expired) = (control.paused, control.expired);
        self.presence = Presence::new(control.away);
        self.review_deadlines();
    }

    pub fn pause(&mut self) {
        self.paused = true;
    }

    /// Ends a pause, a disabling or an expiry, and lets an open breaker probe at once.
    pub fn resume(&mut self, now: Timestamp) {
        self.paused = false;
        self.enable(now);
        if std::mem::take(&mut self.rules.expired) {
            self.presence = Presence::new(Duration::ZERO);
        }
        self.held_until = Timestamp::MIN;
        self.breaker.probe_now(now);
    }

    pub fn set_orphaned(&mut self, orphaned: bool) {
        self.orphaned = orphaned;
    }

    /// While draining it hands out nothing. What is in flight can still be settled.
    pub fn set_draining(&mut self, draining: bool) {
        self.draining = draining;
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn state(&self) -> State {
        let control =
            Control { expired: self.rules.expired, disabled: self.disabled, paused: self.paused, ..Control::default() };
        match control.state() {
            _ if self.orphaned => State::Orphaned,
            State::Active if self.feeds.iter().all(|feed| feed.attached.is_none()) => State::Waiting,
            state => state,
        }
    }

    pub fn circuit_state(&self, now: Timestamp) -> CircuitState {
        self.breaker.reported_state(now)
    }

    pub fn last_error(&self) -> Option<&DeliveryError> {
        self.last_error.as_ref()
    }

    /// Events that are with a consumer.
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    fn is_delivering(&self) -> bool {
        !self.draining && self.state() == State::Active
    }

    fn review_deadlines(&mut self) {
        attached_feeds(&mut self.feeds).for_each(AttachedFeed::review_deadlines);
    }
}

fn attached_feeds(feeds: &mut [Feed]) -> impl Iterator<Item = &mut AttachedFeed> {
    feeds.iter_mut().filter_map(|feed| feed.attached.as_mut())
}
