//! A topic: a fan-out exchange, or one shared queue.

mod subscriptions;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::diagnosis::{Drift, Hazard, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::settings::Durability;
use forebay_core::time::Timestamp;
use lapin::types::{ShortString, is_sendable_short_string};
use parking_lot::Mutex;

use super::activity::Activity;
use super::connection::{ACCESS_REFUSED, AmqpError, NOT_FOUND, PRECONDITION_FAILED};
use super::layout::{self, EVERY_KEY, FOREBAY_KEY, Marker, QueueKind};
use super::message::{self, Outgoing};
use super::pool::ConnectionPool;
use super::publish::Route;
use super::reader::QueueReader;
use super::shared::Shared;
use super::source::unsupported;
use super::unclaimed::Unclaimed;
use super::window::PrefetchWindow;
use crate::{Attached, Browse, Error, FeedSpec, Page, Result, Topic, TopicSpec};

const CHECK_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
struct TopicCache {
    drift: Vec<Drift>,
    /// Ready in the shared queue, or kept for a first subscription.
    ready: u64,
    /// The subscriptions' queues, to bind again if the exchange is made again, and whether each is someone else's.
    queues: BTreeMap<ShortString, bool>,
    readers: HashMap<String, Weak<QueueReader>>,
    /// For each subscription, held from attaching until the broker has the attachment's events back.
    attach_locks: HashMap<String, Arc<tokio::sync::Mutex<()>>>,
    made_by_us: bool,
    missing: bool,
    deleted: bool,
}

pub struct RabbitTopic {
    broker: Arc<Shared>,
    name: String,
    /// Of the exchange, or of the shared queue.
    address: ShortString,
    /// `None` for a shared queue.
    unclaimed: Option<Unclaimed>,
    spec: Mutex<TopicSpec>,
    cache: Mutex<TopicCache>,
    /// Held while the cache's queues are bound again, so that one that is being deleted is not among them.
    rebinding: tokio::sync::Mutex<()>,
    activity: Arc<Activity>,
}

fn chosen_name(name: &str) -> Result<ShortString> {
    if name.is_empty() || !is_sendable_short_string(name) {
        return Err(Error::Invalid("on RabbitMQ the name of a queue or exchange is 1 to 255 bytes".into()));
    }
    Ok(name.into())
}

fn address(name: &str, spec: &TopicSpec) -> Result<ShortString> {
    if spec.own_keys.contains("partitions") && spec.settings.partitions > 1 {
        return Err(Error::Invalid(BackendKind::RabbitMq.refusal(Capability::Partitions)));
    }
    chosen_name(spec.settings.broker_name.as_deref().unwrap_or(name))
}

impl RabbitTopic {
    pub async fn open(broker: Arc<Shared>, name: &str, spec: TopicSpec) -> Result<Arc<Self>> {
        let address = address(name, &spec)?;
        let topic = Arc::new(Self {
            unclaimed: (!spec.settings.queue).then(|| Unclaimed::new(broker.clone(), &address)),
            broker,
            name: name.into(),
            address,
            spec: Mutex::new(spec),
            cache: Mutex::default(),
            rebinding: tokio::sync::Mutex::default(),
            activity: Arc::default(),
        });
        topic.reconcile().await?;
        topic.check_marker().await?;
        topic.check_drift().await?;
        let weak = Arc::downgrade(&topic);
        topic.broker.spawn(async move {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                let Some(topic) = weak.upgrade().filter(|topic| !topic.cache.lock().deleted) else { return };
                if let Err(error) = topic.reconcile().await {
                    tracing::debug!(topic = topic.name, %error, "cannot check the topic");
                }
            }
        });
        Ok(topic)
    }

    fn connection(&self) -> &ConnectionPool {
        &self.broker.consuming
    }

    fn kind(&self) -> QueueKind {
        QueueKind::of(&self.spec.lock().settings)
    }

    /// The kind of a queue that other programs may declare too.
    fn named_kind(&self) -> QueueKind {
        if self.kind() == QueueKind::Classic { QueueKind::Plain } else { self.kind() }
    }

    /// Makes the exchange or the shared queue exist, if that is allowed.
    async fn ensure(&self) -> Result<()> {
        let (connection, address) = (self.connection(), &self.address);
        if self.unclaimed.is_some() {
            if layout::exchange_exists(connection, address).await? {
                return Ok(());
            }
        } else if let Some(queue) = layout::find_queue(connection, address).await? {
            self.cache.lock().ready = queue.message_count().into();
            return Ok(());
        }
        if !self.spec.lock().create {
            return Err(Error::TopicMissing(self.name.clone()));
        }
        if self.unclaimed.is_none() {
            layout::ensure_named_queue(connection, address, self.named_kind()).await?;
        } else {
            match layout::declare_exchange(connection, address).await {
                Ok(()) => self.marker().set(connection).await?,
                Err(error) if error.is(PRECONDITION_FAILED) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.check_marker().await
    }

    fn marker(&self) -> Marker {
        if self.unclaimed.is_some() { Marker::of_exchange(&self.address) } else { Marker::of_queue(&self.address) }
    }

    async fn check_marker(&self) -> Result<()> {
        self.cache.lock().made_by_us = self.marker().is_set(self.connection()).await?;
        Ok(())
    }

    /// Makes again what someone else has deleted. Bindings go with their exchange, which another server may have made again.
    async fn reconcile(&self) -> Result<()> {
        let ensured = self.ensure().await;
        self.cache.lock().missing = matches!(ensured, Err(Error::TopicMissing(_)));
        ensured?;
        let Some(unclaimed) = &self.unclaimed else { return Ok(()) };
        let rebinding = self.rebinding.lock().await;
        let (queues, mut left_alone) = (self.cache.lock().queues.clone(), None);
        for (queue, is_foreign) in queues {
            let Some(key) = self.binding_key(is_foreign) else {
                left_alone = Some(queue);
                continue;
            };
            match layout::bind(self.connection(), &queue, &self.address, key).await {
                Err(error) if error.is(NOT_FOUND) => _ = self.cache.lock().queues.remove(&queue),
                other => other?,
            }
        }
        drop(rebinding);
        let ready = unclaimed.reconcile(self.kind()).await?;
        self.cache.lock().ready = ready;
        if let Some(queue) = left_alone.filter(|_| ready > 0) {
            let (exchange, kept) = (&self.address, &unclaimed.queue);
            let why = format!(
                "The exchange {exchange} routes some events to no queue, since the bindings of {queue} are its owner's \
                 to make. Those published through Forebay wait in {kept} ({ready} now), and any others are dropped."
            );
            let fix = format!("Bind {queue} for their keys if it should get them, and move or purge {kept}.");
            self.broker.hazards.repeat(format!("exchange {exchange}"), Hazard { why, fix });
        }
        Ok(())
    }

    /// Someone else's queue gets no binding to someone else's exchange: its owner has chosen what it receives.
    fn binding_key(&self, is_foreign: bool) -> Option<&'static str> {
        if is_foreign { self.cache.lock().made_by_us.then_some(FOREBAY_KEY) } else { Some(EVERY_KEY) }
    }

    /// AMQP shows how an object differs only by refusing a declaration of it.
    async fn check_drift(&self) -> Result<()> {
        let stated = self.spec.lock().stated_keys.contains("durability");
        let (declared, key, ours, expected_text) = if self.unclaimed.is_some() {
            (layout::declare_exchange(self.connection(), &self.address).await, "exchange", "durable fanout", "")
        } else if stated && matches!(self.kind(), QueueKind::Quorum { .. }) {
            let mut arguments = self.kind().arguments().inner().clone();
            arguments.retain(|name, _| name.as_str() == "x-queue-type");
            let declared = layout::declare_queue(self.connection(), &self.address, arguments.into()).await;
            (declared.map(drop), "durability", "replicated", "x-queue-type")
        } else {
            return Ok(());
        };
        let drift = match declared {
            Err(error) if error.is(PRECONDITION_FAILED) && error.text.contains(expected_text) => {
                let theirs = error.text.rsplit_once("current is ").map_or("something else", |(_, theirs)| theirs);
                let theirs =
                    if expected_text.is_empty() { theirs.trim_matches('\'') } else { "a queue that is not replicated" };
                vec![Drift { key: key.into(), ours: ours.into(), theirs: theirs.into() }]
            }
            Err(error) if !error.is(PRECONDITION_FAILED) && !error.is(ACCESS_REFUSED) => return Err(error.into()),
            _ => Vec::new(),
        };
        self.cache.lock().drift = drift;
        Ok(())
    }

    async fn publish(&self, events: &[Event]) -> std::result::Result<bool, AmqpError> {
        let persistent = self.spec.lock().settings.durability != Some(Durability::Memory);
        let messages = events.iter().map(|event| Outgoing::event(event, persistent)).collect();
        if let Some(unclaimed) = &self.unclaimed {
            return unclaimed.publish(&self.address, messages).await;
        }
        let outcome = self.broker.publisher.publish(Route::Queue(&self.address), messages).await?;
        match outcome.returned.len() {
            0 if outcome.rejected.len() == events.len() => Ok(false),
            all if all == events.len() => Err(AmqpError { code: Some(NOT_FOUND), text: "the queue is missing".into() }),
            _ => outcome.check_stored(&self.address).map(|()| true),
        }
    }
}

#[async_trait]
impl Topic for RabbitTopic {
    fn state(&self) -> TopicState {
        let (cache, seen) = (self.cache.lock(), self.activity.seen());
        let readers = cache.readers.values().filter_map(Weak::upgrade);
        let backlog = |window: &PrefetchWindow| (window.unfinished(), window.lag().waiting_bytes);
        let (events, bytes) = readers.map(|reader| reader.inspect(backlog)).max().unwrap_or((cache.ready, 0));
        let spec = self.spec.lock();
        TopicState {
            partitions: 1,
            retention: spec.retention(cache.made_by_us),
            published: seen.appended.max(seen.received).max(events),
            events,
            bytes,
            last_published_at: seen.last_published_at,
            drift: cache.drift.clone(),
            missing: cache.missing,
            ..TopicState::default()
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        if address(&self.name, &spec)? != self.address || spec.settings.queue != self.unclaimed.is_none() {
            return Err(Error::Invalid("queue and broker_name cannot change while the topic exists".into()));
        }
        *self.spec.lock() = spec;
        self.check_drift().await
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        if events.iter().any(|event| event.delay.is_some_and(|delay| !delay.is_zero())) {
            return unsupported(Capability::Delay);
        }
        if events.iter().any(|event| event.idempotency_key.is_some()) {
            return unsupported(Capability::Idempotency);
        }
        let events = events.into_iter().map(message::admit).collect::<Result<Vec<_>>>()?;
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let mut stored = self.publish(&events).await;
        if stored.as_ref().is_err_and(|error| error.is(NOT_FOUND)) {
            self.reconcile().await?;
            stored = self.publish(&events).await;
        }
        match stored {
            Ok(true) => {}
            Ok(false) => return Err(Error::Full(format!("RabbitMQ has no room for more events of {}", self.name))),
            Err(error) if events.len() == 1 && error.is(PRECONDITION_FAILED) && error.text.contains("message size") => {
                return Err(Error::TooLarge(error.text));
            }
            Err(error) => return Err(error.into()),
        }
        self.activity.appended(&events);
        if self.unclaimed.is_none() {
            self.cache.lock().readers.values().filter_map(Weak::upgrade).for_each(|reader| reader.notify_published());
        }
        Ok(events.into_iter().map(|event| Published { id: event.id, duplicate: false }).collect())
    }

    async fn browse(&self, _from: Browse, _limit: usize) -> Result<Page<Arc<Event>>> {
        unsupported(Capability::Browse)
    }

    async fn cursor_at(&self, _time: Timestamp) -> Result<String> {
        unsupported(Capability::Browse)
    }

    async fn event(&self, _id: &str) -> Result<Option<Arc<Event>>> {
        unsupported(Capability::Browse)
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        self.attach_feed(spec).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        self.ensure_feed_queue(spec).await
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        self.delete_feed_queues(spec).await
    }

    async fn delete(&self) -> Result<()> {
        self.cache.lock().deleted = true;
        let (connection, marker) = (self.connection(), self.marker());
        let Some(unclaimed) = &self.unclaimed else {
            return Ok(layout::delete_named_queue(connection, &self.address).await?);
        };
        if marker.is_set(connection).await? {
            layout::delete_exchange(connection, &self.address).await?;
            marker.clear(connection).await?;
        }
        Ok(unclaimed.delete().await?)
    }
}
