//! What an operator does to a subscription.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::capability::Capability;
use forebay_core::dispatcher::EventState;
use serde_json::json;

use super::check_limit;
use crate::repair;
use crate::subscription::{Message, Seek, Subscription};
use crate::topic::Topic;
use crate::{Action, Browse, Error, Event, Forebay, Page, Result, SeekTo, Sought, SubscriptionStatus};

/// A caller's "now" may be a little ahead of ours.
const CLOCK_SKEW_MAX: Duration = Duration::from_secs(1);

impl Forebay {
    /// Stops handing out this subscription's events, until [`resume`](Self::resume), also across restarts.
    pub async fn pause(&self, subscription: &str) -> Result<SubscriptionStatus> {
        self.set_paused(subscription, true).await
    }

    /// Ends a pause, a disabling or an expiry, and has an open breaker probe at once.
    pub async fn resume(&self, subscription: &str) -> Result<SubscriptionStatus> {
        self.set_paused(subscription, false).await
    }

    async fn set_paused(&self, name: &str, paused: bool) -> Result<SubscriptionStatus> {
        let action = if paused { Action::Pause } else { Action::Resume };
        let act = move |forebay: Self, name: String| async move {
            forebay.parts.subscriptions.get(&name)?.claims_answered().await;
            forebay.parts.subscriptions.get_owned(&name)?.ask(|reply| Message::Pause(paused, reply)).await??;
            forebay.record_action(action, Some(&name), json!({})).await
        };
        self.to_the_end(|forebay| act(forebay, name.into())).await?;
        self.subscription(name)
    }

    /// Moves a subscription. A seek to an id moves it on that event's topic alone. One that goes back to finished
    /// events skips nothing: older events stay in the backlog with their attempts.
    pub async fn seek(&self, name: &str, to: SeekTo) -> Result<SubscriptionStatus> {
        Ok(self.seek_and_count(name, to).await?.status)
    }

    /// As [`seek`](Self::seek), and says how many events that skipped.
    pub async fn seek_and_count(&self, name: &str, to: SeekTo) -> Result<Sought> {
        let name = name.to_owned();
        self.to_the_end(|forebay| async move { forebay.seek_and_record(&name, to).await }).await
    }

    async fn seek_and_record(&self, name: &str, to: SeekTo) -> Result<Sought> {
        let subscription = self.parts.subscriptions.get_owned(name)?;
        if let SeekTo::Time(time) = to
            && time > forebay_backend::clock::now() + CLOCK_SKEW_MAX
        {
            return Err(Error::Refused(format!("{time} is in the future; to skip the whole backlog, seek to latest")));
        }
        let skipped_before = self.subscription(name)?.ledger.skipped;
        let config = subscription.config();
        let topics = match &to {
            SeekTo::Id(id) => vec![topic_with(&config.topics, id).await?.ok_or_else(|| no_event(id, name))?],
            SeekTo::Latest => config.all_topics().collect(),
            _ => config.topics.iter().collect(),
        };
        topics.iter().try_for_each(|topic| topic.require(Capability::Seek))?;
        for topic in topics {
            let seek = Seek { to: to.clone(), is_back: repair::goes_back(&subscription, topic, &to).await? };
            let sought = subscription.ask(|reply| Message::Seek { topic: topic.name.clone(), seek, reply }).await?;
            match topic.kind.is_local() {
                true => subscription.local_feeds_steady().await,
                false => subscription.all_feeds_steady().await,
            }
            sought?;
        }
        let (status, mut detail) = (self.subscription(name), seek_detail(&to));
        let skipped = status.as_ref().map_or(0, |status| status.ledger.skipped.saturating_sub(skipped_before));
        detail["skipped"] = skipped.into();
        self.record_action(Action::Seek, Some(name), detail).await?;
        Ok(Sought { status: status?, skipped })
    }

    /// Makes an unfinished event a dead letter, which frees its key.
    pub async fn park(&self, name: &str, id: &str) -> Result<SubscriptionStatus> {
        let (name, id) = (name.to_owned(), id.to_owned());
        self.to_the_end(|forebay| async move { forebay.park_and_record(&name, &id).await }).await
    }

    async fn park_and_record(&self, name: &str, id: &str) -> Result<SubscriptionStatus> {
        let subscription = self.parts.subscriptions.get_owned(name)?;
        let mut refusal = no_event(id, name);
        for topic in subscription.config().all_topics() {
            refusal = match locate(&subscription, topic, id, true).await {
                EventState::Parked(_) => {
                    self.record_action(Action::Park, Some(name), json!({"id": id})).await?;
                    return self.subscription(name);
                }
                EventState::NotReceived => continue,
                EventState::Dead(_) => Error::Conflict(format!("the event {id} is a dead letter already")),
                EventState::Finished(_) => {
                    Error::Conflict(format!("the subscription {name} has finished the event {id}"))
                }
                _ => Error::Unavailable(format!("the topic {} cannot be searched for the event now", topic.name)),
            };
        }
        Err(refusal)
    }

    /// Lists a topic's events without consuming them.
    pub async fn browse(&self, topic: &str, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        check_limit("limit", limit)?;
        let topic = self.parts.topics.get(topic)?;
        topic.require(Capability::Browse)?;
        Ok(topic.prepared().await?.browse(from, limit).await?)
    }
}

fn seek_detail(to: &SeekTo) -> serde_json::Value {
    match to {
        SeekTo::Id(id) => json!({"id": id}),
        SeekTo::Time(time) => json!({"to": time}),
        SeekTo::Latest => json!({"to": "latest"}),
        _ => json!({"to": "earliest"}),
    }
}

fn no_event(id: &str, subscription: &str) -> Error {
    Error::NotFound(format!("no topic of the subscription {subscription} holds an event with the id {id:?}"))
}

async fn topic_with<'a>(topics: &'a [Arc<Topic>], id: &str) -> Result<Option<&'a Arc<Topic>>> {
    for topic in topics {
        if topic.require(Capability::Seek).is_ok() && topic.prepared().await?.event(id).await?.is_some() {
            return Ok(Some(topic));
        }
    }
    topics.iter().try_for_each(|topic| topic.require(Capability::Seek)).map(|()| None)
}

pub(super) async fn locate(subscription: &Subscription, topic: &Topic, id: &str, park: bool) -> EventState {
    let asking = subscription.ask(|reply| Message::Locate { topic: topic.name.clone(), id: id.into(), park, reply });
    asking.await.unwrap_or(EventState::Unreachable)
}
