//! Why a subscription is not keeping up, and what to change. Each cause is looked for in turn, and the first that is
//! found leads. A limit that would hold it back even without that cause is named with it.

use std::time::Duration;

use super::advice::{Advice, Fault};
use super::evidence::{FAILING_SHARE, SubscriptionEvidence};
use super::explanation::Explanation;
use super::feed_trend::Obstacle;
use super::links::Trouble;
use super::rules::refusals::turned_away;
use super::rules::server::SERVER;
use super::trends::ConsumerActivity;
use super::words::{count, counted, figure, quoted, rate, seconds, span};
use super::{failing, private};
use crate::order::OrderBy;
use crate::settings::{EMBEDDED, Mode};
use crate::signs::Crowding;
use crate::stats::{Blocker, CircuitState, KeyDepth, State};

/// Capacity beyond the inflow, without which a backlog would never shrink.
const MARGIN: f64 = 1.15;
/// A limit that is this far used is what holds the rate down.
const SATURATED: f64 = 0.8;
const SLOW_HANDLER_SECONDS: f64 = 1.0;
/// Beyond this many requests at once, batches serve a target better than more connections.
const REQUESTS_REASONABLE: u32 = 256;
const ADVISED_MAX: f64 = 10_000.0;

struct Load<'a> {
    evidence: &'a SubscriptionEvidence<'a>,
    activity: ConsumerActivity,
    inflow: f64,
    /// By how many times the outflow has to rise.
    shortfall: f64,
}

impl Load<'_> {
    fn scaled(&self, present: f64) -> u32 {
        (present * self.shortfall).max(present + 1.0).min(ADVISED_MAX).ceil() as u32
    }

    fn slots_are_full(&self) -> bool {
        self.activity.busy_slots >= f64::from(self.evidence.stats.concurrency) * SATURATED
    }

    /// The concurrency that the inflow takes at the present time of a delivery, if that is more than it has.
    fn slots_needed(&self) -> Option<u32> {
        let (stats, activity) = (self.evidence.stats, self.activity);
        let needed = self.inflow * activity.delivery_seconds? / activity.events_per_delivery.max(1.0);
        let is_short = stats.mode != Mode::Pull && needed > f64::from(stats.concurrency);
        (is_short && self.evidence.crowding().is_none()).then(|| (needed * MARGIN).min(ADVISED_MAX).ceil() as u32)
    }

    fn delivery_time(&self) -> String {
        seconds(self.activity.delivery_seconds.unwrap_or_default())
    }
}

pub(super) fn explanation(evidence: &SubscriptionEvidence) -> Explanation {
    match evidence.around.blocks {
        Some(_) => first_cause(evidence).noting("Its full backlog blocks those who publish to its topics."),
        None => first_cause(evidence),
    }
}

fn first_cause(evidence: &SubscriptionEvidence) -> Explanation {
    const CAUSES: [fn(&Load) -> Option<Explanation>; 17] = [
        just_freed,
        held_up_by_poison,
        nothing_finishing,
        failing_often,
        awaiting_retries,
        rate_limited,
        store_too_slow,
        held_up_by_hot_key,
        too_few_connections,
        target_struggling,
        target_crowded,
        too_few_partitions,
        too_few_keys,
        fewer_consumers,
        batch_too_small,
        handler_too_slow,
        too_little_concurrency,
    ];
    if let Some(explanation) = not_delivering(evidence) {
        return explanation;
    }
    let (inflow, outflow) = evidence.trends.flows(evidence.timing.window);
    // A backlog that is no longer growing still has to be through before its deadline.
    let limit = evidence.least_age_limit();
    let time_left = limit.map_or(f64::INFINITY, |limit| limit.saturating_sub(evidence.lag()).as_secs_f64().max(1.0));
    // Producers that are blocked would send more than shows, and more than is refused, since each waits first.
    let inflow = evidence.around.blocks.map_or(inflow, |refused| (inflow + refused).max(outflow * 1.5));
    let wanted = if inflow > outflow { inflow } else { outflow.max(evidence.due() as f64 / time_left) };
    let load = Load { evidence, activity: evidence.activity(), inflow, shortfall: wanted / outflow * MARGIN };
    let explanation = CAUSES.iter().find_map(|cause| cause(&load)).unwrap_or_else(|| slots_unused(&load));
    match explanation.blame.trouble {
        None => with_what_changed(evidence, explanation.of(Trouble::Pace)),
        Some(Trouble::HotKey) => with_what_changed(evidence, explanation),
        Some(_) => explanation,
    }
}

/// Adds the traffic or the settings that changed just before it fell behind.
fn with_what_changed(evidence: &SubscriptionEvidence, mut explanation: Explanation) -> Explanation {
    const KEYS: [&str; 10] = [
        "concurrency",
        "rate_limit",
        "order_by",
        "push_batch",
        "batch_size",
        "adaptive",
        "match",
        "filter",
        "topics",
        "target",
    ];
    let timing = evidence.timing;
    if let Some((inflow, usual)) = evidence.surge().zip(evidence.trends.usual) {
        explanation =
            explanation.noting(&format!("Traffic has risen from {} to {}.", rate(usual.inflow), rate(inflow)));
    }
    let fell_behind_at = timing.now - evidence.trends.behind() + timing.grace();
    for change in evidence.trends.changes.before(fell_behind_at, timing.lasting(), &KEYS) {
        explanation = explanation.noting(&change.sentence(timing.now));
        // The order that was there before is known to do, and gives up less than none at all.
        let gives_up_order = explanation.advice == [Advice::subscription("order_by", "none")];
        if change.key == "order_by" && gives_up_order {
            (explanation.fix, explanation.advice) = ("Undo the change of order_by.".into(), vec![change.undo()]);
        }
    }
    explanation
}

/// The reasons for which nothing is being offered to the consumer, or taken by it.
pub(super) fn not_delivering(evidence: &SubscriptionEvidence) -> Option<Explanation> {
    let (name, stats) = (evidence.name, evidence.stats);
    let cut_off = stats.feeds.iter().filter(|feed| !feed.attached).map(|feed| feed.ledger.backlog()).sum::<u64>();
    Some(match stats.state {
        State::Paused => Explanation::new("It is paused.", format!("Run `forebay subscriptions resume {name}`."))
            .advising(Advice::Resume)
            .of(Trouble::Halted),
        State::Disabled => disabled(evidence),
        State::Expired => {
            let why = "Its consumer was away for longer than expire_after, so it keeps no events.";
            let fix = format!("Run `forebay subscriptions resume {name}` and start its consumer, or delete it.");
            Explanation::new(why, fix).advising(Advice::Resume).mending(Fault::ConsumerDown).of(Trouble::Halted)
        }
        State::Orphaned => Explanation::new(
            "It is gone from the configuration file, so nothing consumes it.",
            format!("Put it back in the file, or run `forebay subscriptions delete {name}`."),
        )
        .mending(Fault::Name)
        .of(Trouble::Halted),
        _ if evidence.stuck_for.is_some() => Explanation::new("Its worker does not answer.", "Restart the server.")
            .advising(Advice::Restart)
            .suspecting("worker-stuck", name),
        _ if evidence.around.draining => drained().suspecting("draining", SERVER),
        State::Waiting => detached(evidence),
        State::Active if evidence.attach_failure.is_some() && cut_off * 2 >= evidence.due() => detached(evidence),
        State::Active if stats.circuit_state != CircuitState::Closed => behind_the_breaker(evidence),
        State::Active if evidence.is_absent() => not_pulled(evidence),
        State::Active => {
            let until = stats.held_until.filter(|until| *until > evidence.timing.now)?;
            let wait = span(until.since(evidence.timing.now));
            failing::explanation(evidence).noting(&format!("Its Retry-After holds every event for {wait} more."))
        }
    })
}

fn disabled(evidence: &SubscriptionEvidence) -> Explanation {
    let (why, fault) = match evidence.stats.disabled.and_then(|disabling| disabling.status) {
        Some(status) => (format!("Its target answered HTTP {status}, which is in disable_on."), Fault::Url),
        None => (format!("No try succeeded for all of disable_after{}.", evidence.last_error()), Fault::ConsumerDown),
    };
    let name = evidence.name;
    let fix =
        format!("Mend the consumer or correct target, and run `forebay subscriptions resume {name}`; or delete it.");
    Explanation::new(why, fix).advising(Advice::Resume).mending(fault).of(Trouble::Halted)
}

/// How to have a failing event set aside sooner.
fn fewer_attempts(evidence: &SubscriptionEvidence) -> String {
    let retry = &evidence.settings.retry;
    match retry.is_scheduled() {
        true => format!("shorten retry_schedule from {}", span(retry.total_wait())),
        false => format!("lower max_attempts from {}", retry.max_attempts),
    }
}

pub(super) fn drained() -> Explanation {
    let why = "The server was drained, as a call to /drainz does before a stop, and has not been stopped.";
    Explanation::new(why, "Restart the server; nothing else ends a drain.").advising(Advice::Restart)
}

pub(super) fn detached(evidence: &SubscriptionEvidence) -> Explanation {
    let Some((failure, backend)) = evidence.attach_failure.zip(evidence.around.backend) else {
        let waiting = Explanation::new("It is attached to none of its topics.", "See the findings on its back end.");
        return waiting.mending(Fault::Broker).of(Trouble::Detached);
    };
    let why = format!("The back end {backend} says {}.", quoted(&failure.reason));
    let fix = match backend {
        EMBEDDED => "Check the disk under data_dir; Forebay tries again every second.",
        _ => "Mend that at the broker, such as a missing right or a clashing name; Forebay tries again every second.",
    };
    Explanation::new(why, fix)
        .mending(Fault::Broker)
        .of(Trouble::Detached)
        .suspecting("backend-down", backend)
        .suspecting("topic-missing", &failure.topic)
}

pub(super) fn not_pulled(evidence: &SubscriptionEvidence) -> Explanation {
    let (name, away) = (evidence.name, span(evidence.stats.away));
    let nobody = || {
        let fix = format!("Start its consumer and check that it pulls from {name}, or delete {name} if it is retired.");
        Explanation::new(format!("Nothing has pulled from it for {away}."), fix).mending(Fault::ConsumerDown)
    };
    let mut explanation = evidence.around.refused.map_or_else(nobody, turned_away).of(Trouble::Absent);
    if let Some(change) = evidence.trends.changes.last_of("target").filter(|change| change.to.is_null()) {
        explanation = explanation.noting(&change.sentence(evidence.timing.now));
        explanation.fix += " If it should push, give it its target again.";
        explanation.advice.push(change.undo());
    }
    explanation
}

pub(super) fn behind_the_breaker(evidence: &SubscriptionEvidence) -> Explanation {
    evidence.poison().map_or_else(|| failing::explanation(evidence), |blocker| poison(evidence, blocker))
}

pub(super) fn poison(evidence: &SubscriptionEvidence, blocker: &Blocker) -> Explanation {
    if evidence.is_one_of_many(blocker) {
        return failing::explanation(evidence);
    }
    let Blocker { id, value, error, .. } = blocker;
    let error = private::stored_failure(error, blocker.cause, blocker.status);
    let why = format!("Event {id} keeps failing with {error}, and {} goes in order.", evidence.lane_name(value));
    let fix = format!(
        "Run `forebay subscriptions park {} {id}` to make it a dead letter now, or {}.",
        evidence.name,
        fewer_attempts(evidence)
    );
    Explanation::new(why, fix).advising(Advice::Park(id.clone())).of(Trouble::Poison)
}

/// Its new pace is not known yet, and the backlog is still that of what held it up.
fn just_freed(load: &Load) -> Option<Explanation> {
    let evidence = Some(load.evidence).filter(|evidence| !evidence.is_failing())?;
    Some(match evidence.trends.feeds().iter().find_map(|feed| feed.freed_from(evidence.timing.grace()))? {
        Obstacle::Stopped => Explanation::new("It was not delivering until a moment ago.", "Let it catch up."),
        Obstacle::FailingEvent => Explanation::new(
            format!("A failing event held others up until a moment ago{}.", evidence.last_error()),
            format!("To have such an event set aside sooner, {}.", fewer_attempts(evidence)),
        ),
    })
}

fn held_up_by_poison(load: &Load) -> Option<Explanation> {
    let blocker = load.evidence.poison().filter(|blocker| blocker.waiting * 2 >= load.evidence.due())?;
    Some(poison(load.evidence, blocker))
}

fn nothing_finishing(load: &Load) -> Option<Explanation> {
    (!load.shortfall.is_finite()).then(|| idle_consumer(load.evidence))
}

/// A consumer that is not known to be away, and finishes nothing.
pub(super) fn idle_consumer(evidence: &SubscriptionEvidence) -> Explanation {
    let (stats, timeout) = (evidence.stats, span(evidence.settings.timeout));
    let has_only_failed = evidence.failures().is_some_and(|trend| trend.record.accepted_since_failure == 0);
    if evidence.is_failing() || has_only_failed || (stats.ledger.pending > 0 && stats.in_flight == 0) {
        failing::explanation(evidence)
    } else if stats.in_flight > 0 {
        Explanation::new(
            format!("The consumer holds {} and has finished none.", counted(stats.ledger.pending, "event")),
            format!("Look for a handler that hangs or never acknowledges; timeout is {timeout}."),
        )
        .mending(if stats.mode == Mode::Pull { Fault::Acks } else { Fault::Hang })
        .of(Trouble::Failures)
    } else if stats.mode == Mode::Pull {
        not_pulled(evidence)
    } else {
        Explanation::new("Events are ready and none is being sent.", "Check rate_limit and the server's log.")
            .of(Trouble::Pace)
    }
}

fn rate_limited(load: &Load) -> Option<Explanation> {
    let limit = load.evidence.settings.rate_limit.filter(|limit| load.activity.try_rate >= limit * SATURATED)?;
    let needed = (limit * load.shortfall).ceil();
    let fix = format!("Raise rate_limit from {limit} to {needed}, if the consumer can take it.");
    let why = format!("rate_limit holds it to {}.", rate(limit));
    let explanation = Explanation::new(why, fix).advising(Advice::subscription("rate_limit", needed));
    Some(match load.slots_needed() {
        Some(slots) => explanation.and(more_slots(load, slots)),
        None => explanation,
    })
}

pub(super) fn hot_key(evidence: &SubscriptionEvidence, key: &KeyDepth) -> Explanation {
    let lane = evidence.lane_name(&key.value);
    let pace = evidence.trends.activity(evidence.timing.window).delivery_seconds.filter(|time| *time > 0.0);
    let pace =
        pace.map(|time| format!(": at {} each, at most {}", seconds(time), rate(1.0 / time))).unwrap_or_default();
    let why = format!("The events of {lane} go one at a time{pace}, whatever the concurrency.");
    let (fix, order_by) = match evidence.settings.order_by {
        OrderBy::Partition => ("Set order_by = \"key\", so that the keys in that partition run side by side.", "key"),
        _ => (
            "Set order_by to a finer value, such as a field of the body, or to \"none\" if order does not matter.",
            "none",
        ),
    };
    Explanation::new(why, fix).advising(Advice::subscription("order_by", order_by)).of(Trouble::HotKey)
}

fn held_up_by_hot_key(load: &Load) -> Option<Explanation> {
    let key = load.evidence.hot_key(0.5).filter(|_| !load.slots_are_full() || load.evidence.stats.concurrency == 1)?;
    Some(hot_key(load.evidence, key))
}

fn target_struggling(load: &Load) -> Option<Explanation> {
    let (held_at, setting) = (load.evidence.stats.concurrency, load.evidence.concurrency_setting());
    (held_at < setting).then(|| {
        Explanation::new(
            format!("The target struggles, so adaptive holds concurrency at {held_at} of {setting}."),
            format!("Give the target capacity for {}; more concurrency would not help.", rate(load.inflow * MARGIN)),
        )
        .mending(Fault::Capacity)
    })
}

/// An event's successor goes out only once its outcome is stored.
fn store_too_slow(load: &Load) -> Option<Explanation> {
    const SLOW_SECONDS: f64 = 0.25;
    const SLOWED_SECONDS: f64 = 0.05;
    let evidence = load.evidence;
    let (commit, delivery) = evidence.stats.counters.commit_time.seconds().zip(load.activity.delivery_seconds)?;
    let usual = evidence.trends.usual.and_then(|usual| usual.commit_seconds).filter(|usual| commit > usual * 4.0);
    let is_slow = commit >= if usual.is_some() { SLOWED_SECONDS } else { SLOW_SECONDS };
    let would_keep_up = (delivery + commit) / (delivery + usual.unwrap_or(0.0)) * MARGIN >= load.shortfall;
    if !is_slow || commit < delivery || !would_keep_up || load.slots_are_full() {
        return None;
    }
    let before = usual.map(|usual| format!(", up from {}", seconds(usual))).unwrap_or_default();
    let why = format!("The consumer waits for the store: a commit takes {}{before}.", seconds(commit));
    Some(match evidence.around.backend {
        Some(EMBEDDED) | None => {
            Explanation::new(why, "Find what slows the disk under data_dir, or move it to a faster one.")
                .mending(Fault::Disk)
        }
        Some(name) => Explanation::new(why, format!("Find what slows the broker {name}, or the network to it."))
            .mending(Fault::Broker),
    })
}

fn too_few_connections(load: &Load) -> Option<Explanation> {
    let is_push = load.evidence.stats.mode == Mode::Push;
    let limit = load
        .evidence
        .around
        .max_push_connections
        .filter(|limit| is_push && load.activity.busy_slots > f64::from(*limit))?;
    let why =
        format!("Its pushes wait for a connection: max_push_connections is {limit}, for all subscriptions together.");
    let needed = load.scaled(limit.into()).max(load.evidence.concurrency_setting());
    Some(Explanation::new(why, format!("Raise max_push_connections under [server] from {limit} to {needed} or more.")))
}

/// More at once would only wait longer in the consumer's own queue.
fn target_crowded(load: &Load) -> Option<Explanation> {
    let why = format!("The consumer is at its capacity: {}.", load.evidence.crowding()?);
    let fix = format!(
        "Give the consumer capacity for {}; sending it more at once would not help.",
        rate(load.inflow * MARGIN)
    );
    let throughput = |at_once: u32, seconds: f32| f64::from(at_once) / f64::from(seconds);
    let thrashes = |it: &Crowding| throughput(it.few, it.quick_seconds) > 1.5 * throughput(it.many, it.slow_seconds);
    let Some(Crowding { few, many, .. }) = load.evidence.stats.signs.crowding.filter(thrashes) else {
        return Some(Explanation::new(why, fix).mending(Fault::Capacity));
    };
    let fix =
        format!("Lower concurrency to {few}, at which it finishes more than at {many}. If that is not enough: {fix}");
    Some(Explanation::new(why, fix).advising(Advice::subscription("concurrency", few)).mending(Fault::Capacity))
}

fn failing_often(load: &Load) -> Option<Explanation> {
    let evidence = load.evidence;
    if !evidence.is_failing() && load.activity.failed_share < FAILING_SHARE {
        return None;
    }
    let failures = failing::explanation(evidence);
    if failing::may_be_overload(evidence) {
        return Some(failures);
    }
    // The failures are the events' own, so a limit that is too low for the inflow is a second cause.
    let is_limited = evidence.settings.rate_limit.is_some_and(|limit| limit < load.inflow);
    let by_slots = || load.slots_needed().filter(|_| load.slots_are_full()).map(|slots| more_slots(load, slots));
    Some(match rate_limited(load).filter(|_| is_limited).or_else(by_slots) {
        Some(limit) => limit.and(failures),
        None => failures,
    })
}

/// The failures are over, and the events that they hit have long to wait.
fn awaiting_retries(load: &Load) -> Option<Explanation> {
    const WAIT_LONG: Duration = Duration::from_secs(30);
    let (evidence, stats, retry) = (load.evidence, load.evidence.stats, &load.evidence.settings.retry);
    let out = u64::from(stats.in_flight) * u64::from(evidence.settings.push_batch);
    let retrying = stats.ledger.pending.saturating_sub(out);
    let held_up = retrying + stats.feeds.iter().map(|feed| feed.blocked).sum::<u64>();
    if retrying == 0 || held_up * 2 < evidence.due() || load.slots_are_full() {
        return None;
    }
    if retry.is_scheduled() {
        let (events, error) = (counted(retrying, "failed event"), evidence.last_error());
        let why = format!("Most of the backlog waits for the retry of {events}, by retry_schedule{error}.");
        return Some(Explanation::new(why, "Mend what makes them fail; the events that are waiting keep their times."));
    }
    let why = format!(
        "Most of the backlog waits for the retry of {}, with a retry_delay of {}{}.",
        counted(retrying, "failed event"),
        span(retry.retry_delay),
        evidence.last_error()
    );
    Some(match retry.retry_delay >= WAIT_LONG {
        true => Explanation::new(why, "Lower retry_delay to 1 s; the events that are waiting keep their times.")
            .advising(Advice::subscription("retry_delay", "1s")),
        false => Explanation::new(why, "Mend what makes them fail; a lower max_retry_delay shortens later waits."),
    })
}

fn too_few_partitions(load: &Load) -> Option<Explanation> {
    let (evidence, busy) = (load.evidence, load.activity.busy_slots);
    let (partitions, concurrency) = (evidence.partitions(), evidence.stats.concurrency);
    let needed = load.scaled(busy.max(f64::from(partitions.min(concurrency))));
    if evidence.settings.order_by != OrderBy::Partition || needed <= partitions {
        return None;
    }
    let why = format!(
        "It is ordered by partition, so at most {} go at once; at {} each, it takes {needed}.",
        counted(partitions.into(), "event"),
        load.delivery_time()
    );
    let topics = u32::try_from(evidence.stats.feeds.len()).unwrap_or(u32::MAX).max(1);
    let (from, to) = (partitions / topics, needed.div_ceil(topics));
    let also = if concurrency < needed {
        format!(", and raise concurrency from {concurrency} to {needed}")
    } else {
        String::new()
    };
    let fix = format!("Raise partitions from {from} to {to}, or set order_by = \"key\"{also}.");
    let explanation = Explanation::new(why, fix).advising(Advice::topic("partitions", to));
    Some(if concurrency < needed {
        explanation.advising(Advice::subscription("concurrency", needed))
    } else {
        explanation
    })
}

fn too_few_keys(load: &Load) -> Option<Explanation> {
    let (evidence, order_by) = (load.evidence, &load.evidence.settings.order_by);
    let lanes: u64 = evidence.stats.feeds.iter().map(|feed| feed.lanes).sum();
    let room = match evidence.stats.mode {
        Mode::Pull => load.activity.events_per_delivery.max(load.activity.busy_slots),
        _ => load.activity.busy_slots * load.activity.events_per_delivery,
    };
    let all_going = lanes > 0 && lanes as f64 * SATURATED <= room.max(1.0) && evidence.due() > lanes * 2;
    let free_slots = !load.slots_are_full() || *order_by == OrderBy::Topic;
    (all_going && free_slots && !matches!(order_by, OrderBy::None | OrderBy::Partition)).then(|| {
        let why = format!(
            "With order_by = \"{order_by}\" the backlog has only {}, each going one event at a time.",
            counted(lanes, "value")
        );
        Explanation::new(why, "Set order_by to a finer value, or to \"none\" if order does not matter.")
            .advising(Advice::subscription("order_by", "none"))
    })
}

/// Each pull is full, and yet far fewer events are with the consumers than have been.
fn fewer_consumers(load: &Load) -> Option<Explanation> {
    let (evidence, activity) = (load.evidence, load.activity);
    let has_fallen = activity.full_share >= SATURATED && activity.busy_slots < evidence.trends.most_leased * 0.6;
    let is_same_pull = evidence.trends.changes.last_of("batch_size").is_none();
    (evidence.stats.mode == Mode::Pull && has_fallen && is_same_pull && !load.slots_are_full()).then(|| {
        let pulls = |events: f64| figure((events / activity.events_per_delivery.max(1.0)).round());
        let (now, before) = (pulls(activity.busy_slots), pulls(evidence.trends.most_leased));
        let why = format!("Fewer consumers are pulling: {now} at once, down from {before} or more.");
        let fix = format!("Run more consumers again: it takes {} times as many as now.", figure(load.shortfall));
        Explanation::new(why, fix).mending(Fault::TooFewConsumers)
    })
}

fn batch_too_small(load: &Load) -> Option<Explanation> {
    let (evidence, activity) = (load.evidence, load.activity);
    let (batch, concurrency) = (evidence.settings.push_batch, evidence.stats.concurrency);
    if evidence.stats.mode == Mode::Pull {
        let (max, needed) = (figure(activity.events_per_delivery), load.scaled(activity.events_per_delivery));
        return (activity.full_share >= SATURATED && !load.slots_are_full()).then(|| {
            let why = format!("Its pulls come back full, with {max} in each.");
            let fix =
                format!("Raise the pull's max (by default batch_size) from {max} to {needed}, or run more consumers.");
            Explanation::new(why, fix)
                .advising(Advice::subscription("batch_size", needed))
                .mending(Fault::TooFewConsumers)
        });
    }
    let quick = activity.delivery_seconds.is_some_and(|time| time < SLOW_HANDLER_SECONDS);
    // From 1, a larger push_batch would change the shape of a push.
    let too_small = batch > 1 && activity.full_share >= SATURATED;
    (evidence.stats.mode == Mode::Push && quick && too_small && load.slots_are_full()).then(|| {
        let (needed, slots) = (load.scaled(batch.into()), load.scaled(concurrency.into()));
        let why = format!(
            "All {concurrency} slots are busy, and each request is full at {}.",
            counted(batch.into(), "event")
        );
        let fix = format!("Raise push_batch from {batch} to {needed}; without that it takes a concurrency of {slots}.");
        Explanation::new(why, fix).advising(Advice::subscription("push_batch", needed))
    })
}

fn handler_too_slow(load: &Load) -> Option<Explanation> {
    let (evidence, time) = (load.evidence, load.activity.delivery_seconds?);
    let usual = evidence.trends.usual.map(|usual| usual.delivery_seconds).filter(|usual| time > usual * 2.0);
    let usual = usual.or(evidence.trends.best_delivery_seconds.filter(|best| time > best * 3.0));
    (load.slots_are_full() && (usual.is_some() || time >= SLOW_HANDLER_SECONDS)).then(|| {
        let before = usual.map(|usual| format!(", up from {}", seconds(usual))).unwrap_or_default();
        let (concurrency, goal) = (evidence.stats.concurrency, time / load.shortfall);
        let fix = format!(
            "Bring the handler down to {}; failing that, raise concurrency from {concurrency} to {}.",
            seconds(goal),
            load.scaled(concurrency.into())
        );
        let why = format!("The handler is slow: a delivery takes {}{before}.", seconds(time));
        Explanation::new(why, fix)
            .advising(Advice::FasterHandler(Duration::try_from_secs_f64(goal).unwrap_or_default()))
    })
}

fn too_little_concurrency(load: &Load) -> Option<Explanation> {
    let concurrency = load.evidence.stats.concurrency;
    let needed = load.scaled(concurrency.into()).max(concurrency.saturating_add(1));
    load.slots_are_full().then(|| more_slots(load, needed))
}

fn more_slots(load: &Load, needed: u32) -> Explanation {
    let (concurrency, time) = (load.evidence.stats.concurrency, load.delivery_time());
    let why = match load.slots_are_full() {
        true => format!("Every slot is busy: concurrency is {concurrency}, at {time} a delivery."),
        false => format!("At {time} a delivery, a concurrency of {concurrency} is too low for the traffic."),
    };
    let mut fix = format!("Raise concurrency from {concurrency} to {needed}.");
    if needed > REQUESTS_REASONABLE && load.evidence.stats.mode == Mode::Push && load.evidence.settings.push_batch == 1
    {
        fix += " push_batch would take fewer connections, but the consumer must be changed to read batches.";
    }
    Explanation::new(why, fix).advising(Advice::subscription("concurrency", needed))
}

fn slots_unused(load: &Load) -> Explanation {
    const BATCH_SIZE_AMPLE: u32 = 100;
    let (evidence, batch_size) = (load.evidence, load.evidence.settings.batch_size);
    let busy = format!(
        "Only {} of {} slots are busy",
        figure(load.activity.busy_slots),
        count(evidence.stats.concurrency.into())
    );
    if evidence.stats.mode == Mode::Pull {
        let fix = format!("Run {} times as many consumers, or pull more often.", figure(load.shortfall));
        Explanation::new(format!("{busy}: the consumers do not ask for enough."), fix).mending(Fault::TooFewConsumers)
    } else if batch_size < BATCH_SIZE_AMPLE {
        let why = format!("{busy}, and events are read {batch_size} at a time.");
        Explanation::new(why, format!("Raise batch_size from {batch_size} to {BATCH_SIZE_AMPLE}."))
            .advising(Advice::subscription("batch_size", BATCH_SIZE_AMPLE))
    } else {
        Explanation::new(
            format!(
                "{busy}, so more concurrency would not help: events wait for retries, for their keys or for the store."
            ),
            "Check the server's processor and disk, then retry_delay and order_by.",
        )
    }
}
