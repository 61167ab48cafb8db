//! How long a subscription's consumer can be down before an event goes undelivered.

use std::time::Duration;

use serde::Serialize;

use super::conflicts::{Deadline, Named};
use super::{EMBEDDED, Overflow, Resume, SubscriptionSettings, TopicSettings, show_duration, show_size};
use crate::diagnosis::words::{counted, span};
use crate::retry::DeadLetterPolicy;

/// What a subscription's settings say of an outage in which its consumer takes no connection, or does not pull.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OutageTolerance {
    /// The longest that costs no event; `None` for any length.
    pub seconds: Option<f64>,
    /// The key that sets `seconds`.
    pub limited_by: Option<&'static str>,
    /// What becomes of events after that.
    pub then: Option<OutageEnd>,
    /// A bound ends it sooner, at a time that depends on the traffic.
    pub is_bounded: bool,
    pub text: String,
}

/// The count of the ledger that events go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OutageEnd {
    Lost,
    Skipped,
    Dead,
    Discarded,
}

struct Limit {
    after: Duration,
    key: &'static str,
    then: OutageEnd,
    text: String,
}

impl OutageTolerance {
    pub fn of(settings: &SubscriptionSettings, topics: &[Named<TopicSettings>]) -> Self {
        let limit = limits(settings, topics).into_iter().flatten().min_by_key(|limit| limit.after);
        let mut text = match &limit {
            Some(limit) if limit.after.is_zero() => format!("rides out no outage: {}", limit.text),
            Some(limit @ Limit { key: "max_attempts" | "retry_schedule", .. }) => {
                format!("rides out an outage of about {}; then {}", span(limit.after), limit.text)
            }
            Some(limit) => format!("rides out an outage of {}; then {}", show_duration(limit.after), limit.text),
            None => "rides out an outage of any length".into(),
        };
        text.extend(bound(settings));
        text.extend(disabled_after(settings).map(|after| {
            format!(". After {} it is disabled, and keeps its backlog until it is resumed", show_duration(after))
        }));
        let is_unstated =
            |(_, topic): &&Named<TopicSettings>| topic.settings.backend != EMBEDDED && !topic.is_written("retention");
        if let Some((name, _)) = topics.iter().find(is_unstated) {
            text.push_str(&format!(". If {name} was made by someone else, its broker's retention holds"));
        }
        text.push('.');
        Self {
            seconds: limit.as_ref().map(|limit| limit.after.as_secs_f64()),
            limited_by: limit.as_ref().map(|limit| limit.key),
            then: limit.map(|limit| limit.then),
            is_bounded: settings.is_bounded(),
            text,
        }
    }
}

fn limits(settings: &SubscriptionSettings, topics: &[Named<TopicSettings>]) -> [Option<Limit>; 4] {
    let limit = |after, key, then, text: &str| Limit { after, key, then, text: text.into() };
    // Nothing tells such a target's outage from bad events, and it never counts as away.
    let lacks_breaker = settings.target.is_some() && settings.breaker_threshold == 0;
    // A disabled subscription spends no attempts, and its consumer is not counted as away.
    let comes_first = |after: &Duration| disabled_after(settings).is_none_or(|disabled| *after < disabled);
    let spent = |then, fate| {
        let (retry, key) = (&settings.retry, settings.retry.attempts_key());
        let why = if retry.is_scheduled() { "" } else { ", since the breaker is off" };
        let spends = lacks_breaker || (settings.target.is_some() && retry.is_scheduled());
        let after = Some(retry.total_wait()).filter(|after| spends && comes_first(after));
        after.map(|after| limit(after, key, then, &format!("events use up {key} and {fate}{why}")))
    };
    let expiry = "the subscription expires (expire_after), and its backlog is lost";
    let skip = "resume = \"latest\" skips the backlog, as absent_after has passed";
    [
        Deadline::first(settings, topics).map(|deadline| {
            let key = if deadline.topic.is_some() { "retention" } else { "max_backlog_age" };
            limit(deadline.age, key, OutageEnd::Lost, &format!("events are lost to {deadline}"))
        }),
        settings
            .expire_after
            .filter(|after| !lacks_breaker && comes_first(after))
            .map(|after| limit(after, "expire_after", OutageEnd::Lost, expiry)),
        (settings.resume == Resume::Latest && !lacks_breaker)
            .then(|| limit(settings.absent_after, "absent_after", OutageEnd::Skipped, skip)),
        match settings.retry.dead_letter {
            DeadLetterPolicy::Dlq => spent(OutageEnd::Dead, "become dead letters"),
            DeadLetterPolicy::Discard => spent(OutageEnd::Discarded, "are discarded"),
            DeadLetterPolicy::Requeue => None,
        },
    ]
}

/// A consumer that does not pull fails no try.
fn disabled_after(settings: &SubscriptionSettings) -> Option<Duration> {
    settings.disable_after.filter(|_| settings.target.is_some())
}

fn bound(settings: &SubscriptionSettings) -> Option<String> {
    let by_count = settings.max_backlog.map(|most| format!("{} (max_backlog)", counted(most, "event")));
    let by_size = settings.max_backlog_bytes.map(|most| format!("{} (max_backlog_bytes)", show_size(most)));
    let amounts: Vec<_> = by_count.into_iter().chain(by_size).collect();
    let fate = match settings.overflow {
        Overflow::Block => "its publishers are refused",
        Overflow::DropOldest => "it loses its oldest events",
        Overflow::DropNewest => "it loses new events",
    };
    settings.is_bounded().then(|| format!(". But with a backlog of {}, {fate}", amounts.join(" or ")))
}
