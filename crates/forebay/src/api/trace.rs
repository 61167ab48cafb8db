//! Finding one event: where it stands with each subscription, and what it has been through.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{HistoryStore, clock};
use forebay_core::capability::Capability;
use forebay_core::dispatcher::EventState;
use forebay_core::history::{InferredEnd, ending_by_record};
use forebay_core::ledger::Disposition;
use futures_util::future::join_all;

use super::operating::locate;
use crate::compute::{self, Subject};
use crate::subscription::Subscription;
use crate::topic::Topic;
use crate::{Attempt, AttemptOutcome, AttemptQuery, Error, Event, Forebay, Result, Timestamp, Trace, Whereabouts};

/// Of more tries than this by one subscription, a trace has the newest.
const HISTORY_MAX: usize = 1000;
/// Of more routed subscriptions than this, a trace has only those whose `match` accepts the event, up to a limit.
const ROUTED_ASKED_MAX: usize = 100;
const ACCEPTING_ASKED_MAX: usize = 1000;
/// A broker stamps an event by its own clock, which may be ahead of this server's.
const CLOCK_SLACK: Duration = Duration::from_secs(3600);

impl Forebay {
    /// One event, where it stands with each of its topic's subscriptions, and their recorded tries of it. An event
    /// that its topic no longer holds is still found while it is a dead letter.
    pub async fn trace(&self, name: &str, id: &str) -> Result<Trace> {
        let topic = self.parts.topics.get(name)?;
        topic.require(Capability::Browse)?;
        let event = topic.prepared().await?.event(id).await?;
        let subscribers = self.traced_subscribers(&topic, event.as_deref());
        let states = join_all(subscribers.iter().map(|subscription| locate(subscription, &topic, id, false))).await;
        let missing = || Error::NotFound(format!("the topic {name} holds no event with the id {id:?}"));
        let event = event.or_else(|| states.iter().find_map(letter_of)).ok_or_else(missing)?;

        let store = self.parts.history.store().await;
        let mut subscriptions = Vec::new();
        for (subscription, state) in subscribers.iter().zip(states) {
            let history = self.tries_of(store, subscription, &topic, &event).await;
            subscriptions.push(whereabouts(subscription, &topic, &event, state, history).await);
        }
        Ok(Trace { event, subscriptions })
    }

    /// Asking a routed subscription wakes it.
    fn traced_subscribers(&self, topic: &Arc<Topic>, event: Option<&Event>) -> Vec<Arc<Subscription>> {
        let ((unrouted, routed), find) =
            (topic.unrouted_subscribers(), |name: &str| self.parts.subscriptions.find(name));
        let Some(event) = event.filter(|_| routed > ROUTED_ASKED_MAX) else {
            return topic.subscribers().iter().filter_map(|name| find(name)).collect();
        };
        let mut subscribers = self.parts.routers.accepting(topic, event);
        subscribers.sort_by(|one, other| one.name.cmp(&other.name));
        subscribers.truncate(ACCEPTING_ASKED_MAX);
        subscribers.extend(unrouted.iter().filter_map(|name| find(name)));
        subscribers.sort_by(|one, other| one.name.cmp(&other.name));
        subscribers
    }

    /// Oldest first. Where the event stands is worth telling even when the history cannot be read.
    async fn tries_of(
        &self,
        store: &dyn HistoryStore,
        subscription: &Subscription,
        topic: &Topic,
        event: &Event,
    ) -> Vec<Attempt> {
        let mut query = AttemptQuery::of_event(&*event.id);
        query.since = Some(event.published_at.min(clock::now()) - CLOCK_SLACK);
        let page = store.attempts(&subscription.name, self.within_retention(query), HISTORY_MAX).await;
        let newest_first = page.map(|page| page.items).unwrap_or_default();
        newest_first.into_iter().rev().filter(|attempt| attempt.topic == topic.name).collect()
    }
}

fn letter_of(state: &EventState) -> Option<Arc<Event>> {
    if let EventState::Dead(letter) = state { Some(letter.event.clone()) } else { None }
}

async fn whereabouts(
    subscription: &Subscription,
    topic: &Topic,
    event: &Arc<Event>,
    state: EventState,
    history: Vec<Attempt>,
) -> Whereabouts {
    let (now, offset) = (clock::now(), clock::offset());
    let future = |time: Timestamp| Some(time).filter(|time| *time > now);
    let plain = |state| Whereabouts {
        subscription: subscription.name.to_string(),
        state,
        in_flight: false,
        attempts: 0,
        error: None,
        due_at: None,
        behind: None,
        history: Vec::new(),
    };
    let finished = |state| Whereabouts {
        attempts: history.last().map_or(0, Attempt::attempts_spent),
        error: history.iter().rev().find_map(Attempt::full_error),
        ..plain(state)
    };
    let whereabouts = match state {
        EventState::Unreachable | EventState::Parked(_) => plain("unknown"),
        // A back end forgets the fate of an event that its topic has let go.
        EventState::NotReceived if !history.is_empty() => {
            finished(if is_acked(&history) { "acked" } else { "finished" })
        }
        EventState::NotReceived => plain("not-received"),
        EventState::Unread if !subscription.config().settings().matches(event) => plain("filtered"),
        EventState::Unread => match event.deliver_at.and_then(future) {
            Some(due) => Whereabouts { due_at: Some(due), ..plain("delayed") },
            None => plain("lag"),
        },
        EventState::Waiting { row, in_flight, behind } => match row.tries {
            Some(tries) => {
                let (attempts, due_at) = (tries.attempts, future(tries.retry_at + offset));
                Whereabouts { in_flight, attempts, error: Some(tries.error), due_at, behind, ..plain("pending") }
            }
            None if in_flight => Whereabouts { in_flight, ..plain("pending") },
            None if row.is_delayed() => Whereabouts { due_at: Some(row.since + offset), ..plain("delayed") },
            None => Whereabouts { behind, ..plain("lag") },
        },
        EventState::Dead(letter) => {
            Whereabouts { attempts: letter.attempts, error: Some(letter.error), ..plain("dead") }
        }
        EventState::Finished(Some(Disposition::Lost(reason))) => {
            Whereabouts { error: Some(format!("lost to {}", reason.as_str())), ..finished("lost") }
        }
        EventState::Finished(Some(disposition)) => finished(disposition.as_str()),
        EventState::Finished(None) => finished(ending(subscription, topic, event, history.last()).await),
    };
    Whereabouts { history, ..whereabouts }
}

fn is_acked(history: &[Attempt]) -> bool {
    history.last().is_some_and(|last| last.outcome == AttemptOutcome::Acked)
}

/// How an event ended, where the back end has no record of it: that would cost a write for every event.
async fn ending(
    subscription: &Subscription,
    topic: &Topic,
    event: &Arc<Event>,
    last_try: Option<&Attempt>,
) -> &'static str {
    let (config, stats) = (subscription.config(), subscription.view(clock::steady()).stats);
    let ledger = stats.feeds.iter().find(|feed| *feed.topic == *topic.name && feed.attached).map(|feed| &feed.ledger);
    let has_met_todays_filter = config.filter_changed_at.is_none_or(|changed_at| changed_at < event.published_at);
    let delivered = if topic.kind.records_dispositions() { InferredEnd::Acked } else { InferredEnd::Unknown };
    let ending = match (ending_by_record(last_try, ledger, delivered), &config.settings().filter) {
        (Some(known), _) => known,
        (None, _) if !has_met_todays_filter => InferredEnd::Unknown,
        (None, _) if !config.settings().matches(event) => InferredEnd::Filtered,
        (None, None) => delivered,
        (None, Some(filter)) => {
            let (subject, events) = (Subject::new("trace", &config.name), vec![event.clone()]);
            let accepted = compute::accepted(subject, &topic.name, Some(filter), events, Arc::clone).await;
            if accepted.is_empty() { InferredEnd::Filtered } else { delivered }
        }
    };
    ending.as_str()
}
