//! A topic: a fan-out exchange and its subscriptions' queues, or one shared queue.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::diagnosis::{Drift, Hazard, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::settings::{Durability, Start};
use forebay_core::time::Timestamp;
use lapin::types::{ShortString, is_sendable_short_string};
use parking_lot::Mutex;

use super::activity::Activity;
use super::connection::{ACCESS_REFUSED, AmqpError, NOT_FOUND, PRECONDITION_FAILED, call};
use super::facts::{QueueFacts, QueueType};
use super::layout::{self, EVERY_KEY, FOREBAY_KEY, FeedQueues, Marker, QueueKind};
use super::message::{self, Outgoing};
use super::pool::ConnectionPool;
use super::publish::Route;
use super::reader::{QueueReader, ReaderOptions};
use super::returned;
use super::shared::Shared;
use super::source::{RabbitSource, unsupported};
use super::unclaimed::Unclaimed;
use super::window::PrefetchWindow;
use crate::{Attached, Browse, Error, FeedSpec, Page, Result, Topic, TopicSpec, broker};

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

    async fn is_foreign_group(&self, spec: &FeedSpec, queue: &ShortString) -> Result<bool> {
        Ok(spec.group.is_some() && !Marker::of_queue(queue).is_set(self.connection()).await?)
    }

    fn is_named_by_user(&self, spec: &FeedSpec) -> bool {
        self.unclaimed.is_none() || spec.group.is_some()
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

    /// No binding takes every message of a direct exchange. A queue that its owner named may have the right ones.
    async fn check_routing(&self, spec: &FeedSpec) -> Result<()> {
        let is_direct = || self.cache.lock().drift.iter().any(|drift| drift.theirs == "direct");
        if spec.group.is_some() || !is_direct() {
            return Ok(());
        }
        self.check_drift().await?;
        let why = format!("{} is a direct exchange; set group to a queue that is bound to it", self.address);
        if is_direct() { Err(Error::Invalid(why)) } else { Ok(()) }
    }

    fn queues(&self, spec: &FeedSpec) -> Result<FeedQueues> {
        let name = |role| layout::name(role, &[self.address.as_str(), &spec.subscription]);
        let queue = match (&self.unclaimed, &spec.group) {
            (None, _) => self.address.clone(),
            (_, Some(group)) => chosen_name(group)?,
            (_, None) => name("queue"),
        };
        let queue_marker = self.unclaimed.is_some().then(|| Marker::of_feed_queue(&self.address, &spec.subscription));
        Ok(FeedQueues { queue, journal: name("state"), dead: name("dead"), queue_marker })
    }

    /// Learns what the subscription's queue is like, and makes the queue for copies if it needs one.
    async fn reader_options(&self, spec: &FeedSpec, queue: &ShortString) -> Result<ReaderOptions> {
        let (connection, is_named) = (self.connection(), self.is_named_by_user(spec));
        let facts =
            if is_named { QueueFacts::learn(connection, queue).await? } else { QueueFacts::of_own(self.kind()) };
        if facts.kind == QueueType::Stream {
            let why = format!(
                "{queue} is a stream, which Forebay cannot read; use a classic or quorum queue, or the exchange that feeds it"
            );
            return Err(Error::Invalid(why));
        }
        let copies = returned::queue_of(queue);
        let has_copies = if facts.may_limit_deliveries() {
            layout::ensure_queue(connection, &copies, QueueKind::Quorum { replicas: None }.arguments()).await?;
            true
        } else {
            is_named && layout::find_queue(connection, &copies).await?.is_some()
        };
        Ok(ReaderOptions {
            subscription: spec.subscription.clone(),
            queue: queue.clone(),
            shared: self.unclaimed.is_none(),
            foreign_group: self.is_foreign_group(spec, queue).await?,
            facts,
            returned: has_copies.then_some(copies),
            lease: spec.lease.clone(),
        })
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
        let attach_lock = self.cache.lock().attach_locks.entry(spec.subscription.clone()).or_default().clone();
        let attach_lock = call(async { Ok::<_, AmqpError>(attach_lock.lock_owned().await) }).await?;
        self.check_routing(&spec).await?;
        self.create_subscription(spec.clone()).await?;
        let mut queues = self.queues(&spec)?;
        let options = self.reader_options(&spec, &queues.queue).await?;
        // An older release bound it to someone else's queue too.
        if let Some(queue_marker) = queues.queue_marker.take_if(|_| options.foreign_group) {
            queue_marker.clear(self.connection()).await?;
        }
        let is_new = layout::find_queue(self.connection(), &queues.journal).await?.is_none();
        let side = |queue| layout::ensure_queue(self.connection(), queue, self.kind().arguments());
        tokio::try_join!(side(&queues.journal), side(&queues.dead))?;
        layout::await_handover(self.connection(), &queues.journal).await?;
        if !options.shared {
            layout::await_handover(self.connection(), &queues.queue).await?;
        }
        if let Some(copies) = &options.returned {
            layout::await_handover(self.connection(), copies).await?;
        }
        let (broker, activity) = (self.broker.clone(), self.activity.clone());
        let (parts, reader) =
            RabbitSource::open(broker, &self.name, queues, is_new, options, attach_lock, activity).await?;
        self.cache.lock().readers.insert(spec.subscription, Arc::downgrade(&reader));
        broker::attach(&self.broker.scratch, parts).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        self.ensure().await?;
        let Some(unclaimed) = &self.unclaimed else { return Ok(()) };
        let queue = self.queues(&spec)?.queue;
        match spec.group {
            Some(_) => layout::ensure_named_queue(self.connection(), &queue, self.named_kind()).await?,
            None => _ = layout::ensure_queue(self.connection(), &queue, self.kind().arguments()).await?,
        }
        let is_foreign = self.is_foreign_group(&spec, &queue).await?;
        if is_foreign {
            self.check_marker().await?;
        }
        if let Some(key) = self.binding_key(is_foreign) {
            let bind = layout::bind(self.connection(), &queue, &self.address, key);
            match spec.start {
                Start::Latest => bind.await?,
                _ => unclaimed.move_and_bind(&queue, bind).await?,
            }
        }
        self.cache.lock().queues.insert(queue, is_foreign);
        Ok(())
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        let (connection, queues) = (self.connection(), self.queues(&spec)?);
        if self.is_named_by_user(&spec) {
            returned::give_back(&self.broker, &queues.queue).await?;
        }
        if let Some(unclaimed) = &self.unclaimed {
            self.cache.lock().queues.remove(&queues.queue);
            unclaimed.forget_queue(&queues.queue);
            if spec.group.is_none() {
                layout::delete_queue(connection, &queues.queue).await?;
            } else if !self.is_foreign_group(&spec, &queues.queue).await? {
                layout::delete_named_queue(connection, &queues.queue).await?;
            } else if self.marker().is_set(connection).await? {
                layout::unbind(connection, &queues.queue, &self.address).await?;
            }
        }
        layout::delete_queue(connection, &queues.dead).await?;
        layout::delete_queue(connection, &queues.journal).await?;
        if let Some(queue_marker) = &queues.queue_marker {
            queue_marker.clear(connection).await?;
        }
        let mut cache = self.cache.lock();
        cache.readers.remove(&spec.subscription);
        cache.attach_locks.remove(&spec.subscription);
        Ok(())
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
