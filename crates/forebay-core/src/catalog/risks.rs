//! Which changes of settings drop events that the present settings would keep.

use std::time::Duration;

use crate::diagnosis::words::{counted, span};
use crate::retry::DeadLetterPolicy;
use crate::settings::kinds::either;
use crate::settings::{
    Durability, Overflow, Resume, SubscriptionSettings, Table, TopicSettings, show_duration, show_size,
};

const NAMED_MAX: usize = 5;

/// A subscription's unfinished events.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BacklogSize {
    pub events: u64,
    pub bytes: u64,
    /// How long the oldest has been due.
    pub age: Duration,
}

impl BacklogSize {
    pub(super) fn describe(backlog: Option<Self>) -> String {
        backlog.map_or("its backlog".into(), |backlog| format!("its backlog of {}", counted(backlog.events, "event")))
    }
}

/// The new limit, if it is lower than the old. `None` is no limit.
fn lowered<T: PartialOrd + Copy>(old: Option<T>, new: Option<T>) -> Option<T> {
    new.filter(|new| old.is_none_or(|old| *new < old))
}

pub(super) fn topic_risks<'a>(
    old: &TopicSettings,
    new: &TopicSettings,
    backlogs: impl Iterator<Item = (&'a str, BacklogSize)>,
) -> Vec<String> {
    let mut risks = Vec::new();
    if let Some(retention) = lowered(old.retention, new.retention) {
        let mut behind = backlogs.filter(|(_, backlog)| backlog.age > retention).map(|(name, _)| name.to_owned());
        let mut names: Vec<String> = behind.by_ref().take(NAMED_MAX).collect();
        names.extend(Some(behind.count()).filter(|more| *more > 0).map(|more| format!("{more} more")));
        let mut risk = format!("events older than {} are deleted, delivered or not", show_duration(retention));
        if !names.is_empty() {
            risk += &format!("; events that old are waiting for {} now", either(names, "and"));
        }
        risks.push(risk);
    }
    let events = lowered(old.max_events, new.max_events).map(|most| counted(most, "event"));
    risks.extend(events.into_iter().chain(lowered(old.max_bytes, new.max_bytes).map(show_size)).map(trimming));
    if new.durability == Some(Durability::Memory) && old.durability != new.durability {
        risks.push("a crash can lose events whose publish was confirmed".into());
    }
    risks
}

fn trimming(cap: String) -> String {
    format!("finished events beyond the newest {cap} may be deleted, and then cannot be replayed")
}

/// `changed` has the new values of the keys that differ. `keeps_backlog` says whether one that leaves a topic still
/// delivers its backlog there.
pub(super) fn subscription_risks(
    [old, new]: [&SubscriptionSettings; 2],
    changed: &Table,
    backlog: Option<BacklogSize>,
    keeps_backlog: impl Fn(&str) -> bool,
) -> Vec<String> {
    let (mut risks, known) = (Vec::new(), backlog.unwrap_or_default());
    for topic in old.topics.iter().filter(|topic| !new.topics.contains(topic)) {
        let rest = if keeps_backlog(topic) { "" } else { ", nor those that are waiting there" };
        risks.push(format!("it no longer gets the new events of {topic}{rest}"));
    }
    for key in ["match", "filter"].into_iter().filter(|key| changed.get(*key).is_some_and(|rule| !rule.is_null())) {
        risks.push(format!(
            "events that the new {key} rejects are not delivered, even from {}",
            BacklogSize::describe(backlog)
        ));
    }
    if let Some(age) = lowered(old.max_backlog_age, new.max_backlog_age) {
        let now = (known.age > age).then(|| format!("; its oldest has waited {}", span(known.age)));
        risks.push(format!("events that wait longer than {} are lost{}", show_duration(age), now.unwrap_or_default()));
    }
    let dropping_bounds = |settings: &SubscriptionSettings| {
        [settings.max_backlog, settings.max_backlog_bytes]
            .map(|bound| bound.filter(|_| settings.overflow != Overflow::Block))
    };
    let ([old_events, old_bytes], [new_events, new_bytes]) = (dropping_bounds(old), dropping_bounds(new));
    let overflow = |bound: Option<u64>, used: u64, show: fn(u64) -> String| {
        let bound = bound?;
        let now = (used > bound).then(|| format!("; it has {} now", show(used)));
        Some(format!("events beyond a backlog of {} are lost{}", show(bound), now.unwrap_or_default()))
    };
    risks.extend(overflow(lowered(old_events, new_events), known.events, |events| counted(events, "event")));
    risks.extend(overflow(lowered(old_bytes, new_bytes), known.bytes, show_size));
    if new.retry.dead_letter == DeadLetterPolicy::Discard {
        let is_sooner = new.retry.attempts_max() < old.retry.attempts_max();
        if is_sooner || old.retry.dead_letter != DeadLetterPolicy::Discard {
            risks.push(format!(
                "an event is discarded after {}",
                counted(new.retry.attempts_max().into(), "failed attempt")
            ));
        }
    }
    let skips_after =
        |settings: &SubscriptionSettings| (settings.resume == Resume::Latest).then_some(settings.absent_after);
    if let Some(away) = lowered(skips_after(old), skips_after(new)) {
        risks.push(format!("a consumer that has been away for {} skips what piled up", show_duration(away)));
    }
    if let Some(away) = lowered(old.expire_after, new.expire_after) {
        risks.push(format!("its backlog is lost once its consumer has been away for {}", show_duration(away)));
    }
    risks.extend(lowered(old.history, new.history).map(|most| trimming(counted(most, "event"))));
    risks
}
