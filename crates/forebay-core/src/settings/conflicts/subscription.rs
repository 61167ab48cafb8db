//! A subscription's keys against each other, the server's, and those of its topics.

use std::time::Duration;

use super::{Deadline, Named, Warnings, applies, cite, is_chosen, retention};
use crate::diagnosis::words::{count, counted, span};
use crate::order::OrderBy;
use crate::retry::{Backoff, DeadLetterPolicy};
use crate::settings::schedule::REPLACED_KEYS;
use crate::settings::{
    EMBEDDED, EngineSettings, Overflow, Resume, SettingError, SubscriptionSettings, TopicSettings, show_duration,
    show_size,
};

type Review<'a> = Warnings<'a, SubscriptionSettings>;

/// What is wrong whichever topics it reads.
pub fn subscription_conflicts(engine: &EngineSettings, subscription: Named<SubscriptionSettings>) -> Vec<SettingError> {
    let mut review = Warnings::about("subscription", subscription);
    review.keys_of_a_push(engine);
    review.matching();
    review.bound(engine);
    review.retries();
    review.absence();
    review.amounts();
    review.found
}

/// What its topics' keys, or its own deadline, take from it.
pub fn subscription_conflicts_with_topics(
    subscription: Named<SubscriptionSettings>,
    topics: &[Named<TopicSettings>],
) -> Vec<SettingError> {
    let mut review = Warnings::about("subscription", subscription);
    if let Some(deadline) = Deadline::first(&subscription.1.settings, topics) {
        review.waits_past(&deadline);
    }
    review.retention(topics);
    review.order(topics);
    review.found
}

impl Review<'_> {
    fn keys_of_a_push(&mut self, engine: &EngineSettings) {
        let settings = &self.resolved.settings;
        if settings.target.is_none() {
            let keys = ["headers", "signing_secret", "forward_attributes", "disable_on", "target_ca"].into_iter();
            for key in keys.chain((settings.push_batch > 1).then_some("push_batch")) {
                self.add_if_own(key, "has no effect without a target");
            }
        } else if let Some(most) = engine.max_push_connections.filter(|most| settings.concurrency > Some(*most)) {
            self.add_if_chosen("concurrency", format!("is above the server's max_push_connections ({most})"));
        }
    }

    fn matching(&mut self) {
        let resolved = self.resolved;
        for condition in resolved.settings.matching.iter().flat_map(|rule| rule.conditions()) {
            let name = condition.name;
            if let Some(bare) = name.strip_prefix("attributes.") {
                self.add("match", format!("looks for an attribute named {name:?}; write {bare:?} alone"));
            } else if name.starts_with("data.") {
                self.add("match", format!("looks for an attribute named {name:?}; only a filter can read the body"));
            }
            if let Some(value) = condition.values().find(|value| value.strip_suffix('*').unwrap_or(value).contains('*'))
            {
                self.add("match", format!("takes the inner * of {value:?} as it is; only a final * matches any rest"));
            }
        }
    }

    fn bound(&mut self, engine: &EngineSettings) {
        let settings = &self.resolved.settings;
        if !settings.is_bounded() {
            self.add_if_own("overflow", "has no effect without max_backlog or max_backlog_bytes");
        }
        if settings.max_backlog_bytes.is_some_and(|most| most < engine.max_event_size) {
            let fate = if settings.overflow == Overflow::Block { "refused" } else { "dropped" };
            let largest = show_size(engine.max_event_size);
            let message = format!("is below max_event_size ({largest}), so an event that is larger is always {fate}");
            self.add_if_chosen("max_backlog_bytes", message);
        }
    }

    fn retries(&mut self) {
        let resolved = self.resolved;
        let (settings, retry) = (&resolved.settings, &resolved.settings.retry);
        let (cap, requeues) = (cite(resolved, "max_retry_delay"), retry.dead_letter == DeadLetterPolicy::Requeue);
        let grows = !matches!(retry.backoff, Backoff::Constant | Backoff::ConstantRandom);
        if requeues {
            self.add_defeated("dead_letter_topic", "dead_letter", "gets nothing while dead_letter is \"requeue\"");
        }
        if retry.is_scheduled() {
            for key in REPLACED_KEYS {
                self.add_defeated(key, "retry_schedule", "has no effect, since retry_schedule takes its place");
            }
        } else if retry.retry_delay > retry.max_retry_delay {
            let message = format!("is above {cap}, which caps every wait; raise max_retry_delay");
            self.add_defeated("retry_delay", "max_retry_delay", message);
        } else if grows
            && retry.max_attempts > 2
            && retry.retry_delay > retry.max_retry_delay / 2
            && !is_chosen(resolved, "max_retry_delay")
        {
            let message =
                format!("cannot grow: {cap} already cuts the second wait; raise it, or set backoff to \"constant\"");
            self.add_if_chosen("retry_delay", message);
        }
        if retry.max_attempts == 1 && !requeues {
            let why = format!("{} leaves a rejected event no retry", cite(resolved, "max_attempts"));
            self.add_defeated("backoff", "max_attempts", format!("has no effect: {why}"));
            if !retry.retry_delay.is_zero() {
                self.add_defeated("retry_delay", "max_attempts", format!("applies only in an outage: {why}"));
            }
        } else if retry.retry_delay.is_zero() && grows && !retry.is_scheduled() {
            let message = format!("has no effect, since every wait is a multiple of {}", cite(resolved, "retry_delay"));
            self.add_defeated("backoff", "retry_delay", message);
        }
        if settings.breaker_threshold == 0 {
            let message = format!("has no effect, since {} turns the breaker off", cite(resolved, "breaker_threshold"));
            self.add_defeated("breaker_reset", "breaker_threshold", message);
        }
        if settings.timeout > settings.stall_after && is_chosen(resolved, "timeout") {
            let message = format!("is below {}, so one slow delivery counts as a stall", cite(resolved, "timeout"));
            self.add_if_chosen("stall_after", message);
        }
    }

    fn absence(&mut self) {
        let resolved = self.resolved;
        let settings = &resolved.settings;
        let (skips, expires) = (settings.resume == Resume::Latest, settings.expire_after.is_some());
        if settings.target.is_some() && settings.breaker_threshold == 0 {
            let is_implied = settings.retry.is_scheduled() && !resolved.is_written("breaker_threshold");
            let off = if is_implied { "retry_schedule".into() } else { cite(resolved, "breaker_threshold") };
            for (key, _) in
                [("absent_after", true), ("resume", skips), ("expire_after", expires)].iter().filter(|it| it.1)
            {
                let message =
                    format!("has no effect: a target is away only behind an open breaker, and {off} turns that off");
                self.add_defeated(key, "breaker_threshold", message);
            }
            return;
        }
        if settings.expire_after.is_some_and(|expiry| expiry <= settings.absent_after) {
            let message = format!(
                "never applies: {} ends the subscription before {} has passed",
                cite(resolved, "expire_after"),
                cite(resolved, "absent_after")
            );
            self.add_defeated(if skips { "resume" } else { "absent_after" }, "expire_after", message);
        }
        let limits = [
            settings.expire_after.map(|limit| (limit, "expire_after", "expires the subscription")),
            skips.then_some((settings.absent_after, "absent_after", "makes resume = \"latest\" skip the backlog")),
        ];
        let Some((limit, key, harm)) = limits.into_iter().flatten().min() else { return };
        if settings.breaker_threshold > 0 && settings.breaker_reset >= limit {
            let message = format!("is not below {}, so any opening of the breaker {harm}", cite(resolved, key));
            self.add_if_chosen("breaker_reset", message);
        }
        if settings.target.is_none() && settings.timeout > limit {
            let message = format!("is above {}, so a consumer that takes its whole lease {harm}", cite(resolved, key));
            self.add_if_chosen("timeout", message);
        }
    }

    /// Amounts that another key keeps it from ever reaching.
    fn amounts(&mut self) {
        let resolved = self.resolved;
        let settings = &resolved.settings;
        let never = |key| format!("is never reached, since {} is lower", cite(resolved, key));
        if settings.adaptive && settings.concurrency == Some(1) {
            let message = format!("has no effect, since {} cannot be lowered", cite(resolved, "concurrency"));
            self.add_defeated("adaptive", "concurrency", message);
        }
        if settings.max_backlog.zip(settings.concurrency).is_some_and(|(most, slots)| u64::from(slots) > most) {
            self.add_defeated("concurrency", "max_backlog", never("max_backlog"));
        }
        if settings.target.is_none() {
            if settings.concurrency.is_some_and(|leased| settings.batch_size > leased) {
                let message = format!("is more than a pull can get: {} counts events", cite(resolved, "concurrency"));
                self.add_defeated("batch_size", "concurrency", message);
            }
        } else if settings.max_backlog.is_some_and(|most| u64::from(settings.push_batch) > most) {
            self.add_defeated("push_batch", "max_backlog", never("max_backlog"));
        } else if settings.rate_limit.is_some_and(|rate| f64::from(settings.push_batch) > rate.max(1.0)) {
            let limit = cite(resolved, "rate_limit");
            let message = format!("is never reached: a push carries at most one second's worth of {limit}");
            self.add_defeated("push_batch", "rate_limit", message);
        }
    }

    fn waits_past(&mut self, deadline: &Deadline) {
        let resolved = self.resolved;
        let (settings, retry) = (&resolved.settings, &resolved.settings.retry);
        let waits = [
            ("timeout", settings.timeout, "an event that times out is lost without a retry"),
            ("stall_after", settings.stall_after, "events are lost before a stall is reported"),
            ("absent_after", settings.absent_after, "events are lost before the consumer counts as absent"),
        ];
        let probe = ("breaker_reset", settings.breaker_reset, "any opening of the breaker loses events");
        for (key, wait, harm) in waits.into_iter().chain((settings.breaker_threshold > 0).then_some(probe)) {
            if wait >= deadline.age {
                self.add_if_chosen(key, format!("is not below {deadline}, so {harm}"));
            }
        }
        if settings.expire_after.is_some_and(|expiry| expiry > deadline.age) {
            let message = format!("is above {deadline}, so the backlog of an absent consumer is not kept that long");
            self.add_if_chosen("expire_after", message);
        }
        let retrying = retry.total_wait();
        let chosen = [retry.attempts_key(), "retry_delay", "backoff"].into_iter().find(|key| is_chosen(resolved, key));
        if let Some(key) = chosen.filter(|_| retrying >= deadline.age && retry.dead_letter != DeadLetterPolicy::Requeue)
        {
            let (attempts, time) = (counted(retry.max_attempts.into(), "attempt"), span(retrying));
            let harm = "so an event that keeps failing is lost before its last attempt";
            self.add(key, format!("{attempts} take about {time}, which is past {deadline}, {harm}"));
        }
        if let Some((most, rate)) = settings.max_backlog.zip(settings.rate_limit) {
            let draining = Duration::try_from_secs_f64(most as f64 / rate).unwrap_or(Duration::MAX);
            if settings.overflow == Overflow::Block && draining > deadline.age {
                let (events, limit, time) = (count(most), cite(resolved, "rate_limit"), span(draining));
                let message =
                    format!("does not prevent loss: at {limit}, {events} events take {time}, which is past {deadline}");
                self.add_if_chosen("max_backlog", message);
            }
        }
    }

    fn retention(&mut self, topics: &[Named<TopicSettings>]) {
        let Some(age) = self.resolved.settings.max_backlog_age else { return };
        let shorter = |(name, topic): &Named<TopicSettings>| {
            let kept = retention(topic).filter(|kept| *kept < age)?;
            Some(format!("is above the retention of {name} ({}), which takes its events first", show_duration(kept)))
        };
        // A shared deadline may be meant for the subscriptions of other topics.
        if let Some(message) = topics.iter().find_map(shorter) {
            self.add_if_own("max_backlog_age", message);
        }
    }

    fn order(&mut self, topics: &[Named<TopicSettings>]) {
        let resolved = self.resolved;
        let settings = &resolved.settings;
        // Unless it is stated, a broker's topic has as many partitions as its owner gave it.
        let partitions = |(_, topic): &Named<TopicSettings>| {
            let is_known = topic.settings.backend == EMBEDDED || topic.is_written("partitions");
            (is_known && applies(topic, "partitions")).then_some(u64::from(topic.settings.partitions))
        };
        let lanes = match settings.order_by {
            OrderBy::Topic => Some(topics.len() as u64),
            OrderBy::Partition => topics.iter().map(partitions).sum(),
            _ => None,
        };
        let Some(lanes) = lanes.filter(|_| topics.len() == settings.topics.len()) else { return };
        let pushed = settings.target.as_ref().map(|_| settings.push_batch);
        for (key, amount) in [("concurrency", settings.concurrency), ("push_batch", pushed)] {
            if amount.is_some_and(|amount| u64::from(amount) > lanes) {
                let (order, most) = (cite(resolved, "order_by"), counted(lanes, "event"));
                self.add_defeated(key, "order_by", format!("is never reached: {order} lets out {most} at a time"));
            }
        }
    }
}
