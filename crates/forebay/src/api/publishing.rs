//! Publishing: the limits, the schema, the blocking bounds, and then the back end.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_core::capability::Capability;
use forebay_core::dispatcher::{Admission, Size};
use forebay_core::event::{ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, BATCH_BYTES_MAX, BATCH_EVENTS_MAX, KEY_BYTES_MAX};
use forebay_core::feed::{DeadLetter, Forward};
use forebay_core::names::check_name;
use forebay_core::settings::{EngineSettings, show_duration, show_size};
use tokio::time::{Instant, timeout_at};

use crate::catalog::Change;
use crate::definition::TopicDefinition;
use crate::engine::Engine;
use crate::subscription::{Reservation, Subscription};
use crate::topic::{RETRY_GAP, Topic};
use crate::{Error, Forebay, NewEvent, Published, Result, Table};

impl Forebay {
    /// Returns once the event is as durable as its topic says.
    pub async fn publish(&self, topic: &str, event: NewEvent) -> Result<Published> {
        let published = self.publish_batch(topic, vec![event]).await?.pop();
        published.ok_or_else(|| Error::Unavailable("the back end confirmed nothing".into()))
    }

    /// On the embedded store, all or nothing.
    pub async fn publish_batch(&self, name: &str, mut events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let config = self.engine.config();
        let size = check_sizes(&config.engine, &mut events)?;
        let topic = match self.engine.existing_topic(name) {
            Some(topic) => topic,
            None if check_name(name).map(|()| config.engine.allows_undeclared(name))? => {
                // A refused publish creates nothing.
                check_for_topic(name, &TopicDefinition::new(&config, name, Table::new())?, &events)?;
                Box::pin(self.engine.create_topic(name)).await?
            }
            None => return Err(self.engine.unknown_topic(name)),
        };
        let setup = topic.setup();
        check_for_topic(name, &setup.definition, &events)?;
        if events.is_empty() {
            return Ok(Vec::new());
        } else if setup.subscribers.blocking.is_empty() {
            return topic.append(events).await;
        }
        let room = Box::pin(reserve(&setup.subscribers.blocking, size, config.engine.publish_timeout)).await?;
        // The room stays taken until the outcome is known, even if the caller stops waiting.
        let appending = tokio::spawn(async move { (topic.append(events).await, room).0 });
        appending.await.map_err(|error| Error::Unavailable(error.to_string()))?
    }
}

impl Topic {
    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        Ok(self.noting(self.prepared().await?.append(events).await)?)
    }
}

/// Checks the limits that hold for every topic, and lower-cases the attributes' names.
fn check_sizes(engine: &EngineSettings, events: &mut [NewEvent]) -> Result<Size> {
    let count = events.len();
    if count > BATCH_EVENTS_MAX {
        return Err(Error::TooLarge(format!("a batch of {count} events is over the limit of {BATCH_EVENTS_MAX}")));
    }
    let mut bytes = 0;
    for (index, event) in events.iter_mut().enumerate() {
        // Most likely an unset variable, which would make every later event a duplicate of the first.
        if event.idempotency_key.as_deref() == Some("") {
            return Err(Error::Malformed("an idempotency key cannot be empty".into()));
        }
        let attributes = event.attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        let sizes = [
            ("body", event.body.len(), engine.max_event_size, " (max_event_size)"),
            ("key", event.key.as_ref().map_or(0, |key| key.len()), KEY_BYTES_MAX as u64, ""),
            ("idempotency key", event.idempotency_key.as_ref().map_or(0, String::len), KEY_BYTES_MAX as u64, ""),
            (
                "attributes",
                attributes + event.content_type.as_ref().map_or(0, |text| text.len()),
                ATTRIBUTE_BYTES_MAX as u64,
                "",
            ),
        ];
        if let Some((part, size, limit, key)) = sizes.into_iter().find(|(_, size, limit, _)| *size as u64 > *limit) {
            let (event, limit) = (which(index, count), show_size(limit));
            return Err(Error::TooLarge(format!("{event} has {size} bytes of {part}, over the limit of {limit}{key}")));
        }
        if event.attributes.len() > ATTRIBUTES_MAX {
            return Err(Error::TooLarge(format!("{} has more than {ATTRIBUTES_MAX} attributes", which(index, count))));
        }
        lower_attribute_names(event).map_err(|why| Error::Malformed(format!("{} has {why}", which(index, count))))?;
        bytes += event.body.len();
    }
    if bytes > BATCH_BYTES_MAX && count > 1 {
        let limit = show_size(BATCH_BYTES_MAX as u64);
        return Err(Error::TooLarge(format!("a batch of {bytes} bytes is over the limit of {limit}")));
    }
    Ok(Size { events: count as u64, bytes: bytes as u64 })
}

fn lower_attribute_names(event: &mut NewEvent) -> std::result::Result<(), &'static str> {
    let count = event.attributes.len();
    if event.attributes.contains_key("") {
        return Err("an attribute with no name");
    } else if event.attributes.keys().any(|name| name.chars().any(char::is_uppercase)) {
        let attributes = std::mem::take(&mut event.attributes);
        event.attributes = attributes.into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect();
    }
    if event.attributes.len() == count { Ok(()) } else { Err("two attributes whose names differ only in letter case") }
}

fn check_for_topic(name: &str, topic: &TopicDefinition, events: &[NewEvent]) -> Result<()> {
    for (index, event) in events.iter().enumerate() {
        let refused =
            |why: String| Error::Refused(format!("{} cannot go to {name}: {why}", which(index, events.len())));
        if event.idempotency_key.is_some() {
            topic.kind.require(Capability::Idempotency).map_err(refused)?;
        }
        if let Some(delay) = event.delay.filter(|delay| !delay.is_zero()) {
            topic.kind.require(Capability::Delay).map_err(refused)?;
            if let Some(retention) = topic.settings().retention.filter(|retention| delay >= *retention) {
                let (delay, retention) = (show_duration(delay), show_duration(retention));
                return Err(refused(format!("its delay of {delay} reaches past the topic's retention of {retention}")));
            }
        }
        topic.schema.as_ref().map_or(Ok(()), |schema| schema.check(&event.body)).map_err(refused)?;
    }
    Ok(())
}

fn which(index: usize, count: usize) -> String {
    if count == 1 { "the event".into() } else { format!("events[{index}]") }
}

/// Takes room under every blocking bound at once, so that no two publishers can each hold what the other needs.
async fn reserve(blocking: &[Weak<Subscription>], size: Size, patience: Duration) -> Result<Vec<Reservation>> {
    let until = Instant::now() + patience;
    let subscriptions: Vec<_> = blocking.iter().filter_map(Weak::upgrade).collect();
    let refuses = |wanted| subscriptions.iter().find(|subscription| subscription.admission(size) == wanted);
    loop {
        if let Some(subscription) = refuses(Admission::Never) {
            let (events, bytes, name) = (size.events, size.bytes, subscription.name());
            return Err(Error::TooLarge(format!(
                "{events} events of {bytes} bytes can never fit under the blocking bound of the subscription {name}"
            )));
        }
        if let Some(full) = refuses(Admission::Wait) {
            let room = full.shared.room.notified();
            if full.admission(size) == Admission::Wait && timeout_at(until, room).await.is_err() {
                return Err(Error::Blocked { subscription: full.name().into(), retry_after: Duration::from_secs(1) });
            }
        } else if let Some(room) = subscriptions.iter().map(|subscription| subscription.reserve(size)).collect() {
            return Ok(room);
        }
    }
}

impl Engine {
    /// Makes a topic from the defaults, unless someone else just has.
    async fn create_topic(self: &Arc<Self>, name: &str) -> Result<Arc<Topic>> {
        let name = name.to_owned();
        self.exclusively(|engine| async move {
            if engine.existing_topic(&name).is_none() {
                let (config, mut change) = (engine.config(), Change::default());
                change.topics.insert(name.clone(), TopicDefinition::new(&config, &name, Table::new())?);
                engine.complete(&config, &mut change)?;
                engine.apply(change).await?;
            }
            engine.topic(&name)
        })
        .await
    }

    async fn own_topic(self: &Arc<Self>, name: &str) -> Result<Arc<Topic>> {
        match self.existing_topic(name) {
            Some(topic) => Ok(topic),
            None => self.create_topic(name).await,
        }
    }

    /// Publishes what Forebay itself has to say, which no schema or bound may hold up.
    pub(crate) async fn publish_own(self: &Arc<Self>, name: &str, events: Vec<NewEvent>) -> Result<()> {
        self.own_topic(name).await?.append(events).await.map(drop)
    }

    /// Publishes dead letters to their topics, trying for as long as it takes: the originals are let go after this.
    /// Returns those that their topic can never take.
    pub(crate) async fn forward_dead_letters(
        engine: &Weak<Self>,
        subscription: &str,
        forwards: Vec<Forward>,
    ) -> Result<Vec<Forward>> {
        let mut batches: VecDeque<&[Forward]> = forwards.chunk_by(|one, next| one.topic == next.topic).collect();
        let mut refused = Vec::new();
        while let Some(batch) = batches.pop_front() {
            let engine = engine.upgrade().ok_or_else(|| Error::Unavailable("Forebay has stopped".into()))?;
            let topic = &batch[0].topic;
            let events = batch.iter().map(|forward| forwarded(subscription, &forward.letter)).collect();
            match (engine.publish_own(topic, events).await, batch) {
                (Ok(()), _) => {}
                (Err(error @ (Error::Refused(_) | Error::TooLarge(_))), [forward]) => {
                    let id = &*forward.letter.event.id;
                    tracing::warn!(subscription, topic, id, "keeping a dead letter that its topic refuses: {error}");
                    refused.push(forward.clone());
                }
                // A broker that fails a batch does not say which event it minds.
                (Err(_), [_, _, ..]) => batch.chunks(1).rev().for_each(|single| batches.push_front(single)),
                (Err(error), _) => {
                    tracing::warn!(subscription, topic, "cannot publish dead letters yet: {error}");
                    batches.push_front(batch);
                    drop(engine);
                    tokio::time::sleep(RETRY_GAP).await;
                }
            }
        }
        Ok(refused)
    }
}

/// The event as it was, with attributes that say where and why it died.
fn forwarded(subscription: &str, letter: &DeadLetter) -> NewEvent {
    let event = letter
        .event
        .copy()
        .with_attribute("dead-subscription", subscription)
        .with_attribute("dead-id", &*letter.event.id);
    event.with_attribute("dead-attempts", letter.attempts.to_string()).with_attribute("dead-error", &letter.error)
}
