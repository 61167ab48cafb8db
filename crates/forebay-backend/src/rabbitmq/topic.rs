//! A topic: a fan-out exchange and its subscriptions' queues, or one shared queue.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::diagnosis::{Drift, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::settings::{Durability, Start};
use lapin::types::{ShortString, is_sendable_short_string};
use parking_lot::Mutex;

use super::activity::Activity;
use super::intake::{Intake, Plan};
use super::layout::{self, Kind, Mark};
use super::link::{ACCESS_REFUSED, Fault, Link, NOT_FOUND, PRECONDITION_FAILED, call};
use super::message::{self, Outgoing};
use super::publish::Route;
use super::source::RabbitSource;
use super::unclaimed::Unclaimed;
use super::window::Window;
use super::{Broker, Result};
use crate::{Attached, Browse, Error, FeedSpec, Page, Topic, TopicSpec, broker};

const CHECK_EVERY: Duration = Duration::from_secs(3);
/// How long to wait for a dead owner's consumer to go, before taking it for someone else's.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(3);

/// The queues of one subscription on one topic.
pub struct Place {
    pub queue: ShortString,
    pub journal: ShortString,
    pub dead: ShortString,
    /// `None` for a shared queue, whose backlog may have gone to other programs.
    pub witness: Option<Mark>,
}

#[derive(Default)]
struct Known {
    drift: Vec<Drift>,
    /// Ready in the shared queue, or kept for a first subscription.
    ready: u64,
    /// The queues that this server has bound, to bind again if the exchange is made again.
    bound: BTreeSet<ShortString>,
    intakes: HashMap<String, Weak<Intake>>,
    /// For each subscription, held from attaching until the broker has the attachment's events back.
    turns: HashMap<String, Arc<tokio::sync::Mutex<()>>>,
    made_by_us: bool,
    missing: bool,
    deleted: bool,
}

pub struct RabbitTopic {
    broker: Arc<Broker>,
    name: String,
    /// Of the exchange, or of the shared queue.
    address: ShortString,
    /// `None` for a shared queue.
    unclaimed: Option<Unclaimed>,
    spec: Mutex<TopicSpec>,
    known: Mutex<Known>,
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

fn unsupported<T>(capability: Capability) -> Result<T> {
    Err(Error::Unsupported(BackendKind::RabbitMq.refusal(capability)))
}

impl RabbitTopic {
    pub async fn open(broker: Arc<Broker>, name: &str, spec: TopicSpec) -> Result<Arc<Self>> {
        let address = address(name, &spec)?;
        let topic = Arc::new(Self {
            unclaimed: (!spec.settings.queue).then(|| Unclaimed::new(broker.clone(), &address)),
            broker,
            name: name.into(),
            address,
            spec: Mutex::new(spec),
            known: Mutex::default(),
            activity: Arc::default(),
        });
        topic.upkeep().await?;
        topic.look_for_mark().await?;
        topic.look_for_drift().await?;
        let weak = Arc::downgrade(&topic);
        topic.broker.spawn(async move {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                let Some(topic) = weak.upgrade().filter(|topic| !topic.known.lock().deleted) else { return };
                if let Err(error) = topic.upkeep().await {
                    tracing::debug!(topic = topic.name, %error, "cannot check the topic");
                }
            }
        });
        Ok(topic)
    }

    fn link(&self) -> &Link {
        &self.broker.consuming
    }

    fn kind(&self) -> Kind {
        Kind::of(&self.spec.lock().settings)
    }

    /// The kind of a queue that other programs may declare too.
    fn named_kind(&self) -> Kind {
        if self.kind() == Kind::Classic { Kind::Plain } else { self.kind() }
    }

    /// Makes the exchange or the shared queue exist, if that is allowed.
    async fn ensure(&self) -> Result<()> {
        let (link, address) = (self.link(), &self.address);
        if self.unclaimed.is_some() {
            if layout::exchange_exists(link, address).await? {
                return Ok(());
            }
        } else if let Some(queue) = layout::find_queue(link, address).await? {
            self.known.lock().ready = queue.message_count().into();
            return Ok(());
        }
        if !self.spec.lock().create {
            return Err(Error::TopicMissing(self.name.clone()));
        }
        if self.unclaimed.is_none() {
            layout::ensure_named_queue(link, address, self.named_kind()).await?;
        } else {
            match layout::declare_exchange(link, address).await {
                Ok(()) => self.mark().set(link).await?,
                Err(fault) if fault.is(PRECONDITION_FAILED) => {}
                Err(fault) => return Err(fault.into()),
            }
        }
        self.look_for_mark().await
    }

    fn mark(&self) -> Mark {
        if self.unclaimed.is_some() { Mark::of_exchange(&self.address) } else { Mark::of_queue(&self.address) }
    }

    async fn look_for_mark(&self) -> Result<()> {
        self.known.lock().made_by_us = self.mark().is_set(self.link()).await?;
        Ok(())
    }

    /// Mends what someone else has deleted. Bindings go with their exchange, which another server may have made again.
    async fn upkeep(&self) -> Result<()> {
        let ensured = self.ensure().await;
        self.known.lock().missing = matches!(ensured, Err(Error::TopicMissing(_)));
        ensured?;
        let Some(unclaimed) = &self.unclaimed else { return Ok(()) };
        let bound = self.known.lock().bound.clone();
        for queue in bound {
            match layout::bind(self.link(), &queue, &self.address).await {
                Err(fault) if fault.is(NOT_FOUND) => _ = self.known.lock().bound.remove(&queue),
                other => other?,
            }
        }
        let ready = unclaimed.upkeep(self.kind()).await?;
        self.known.lock().ready = ready;
        Ok(())
    }

    /// AMQP shows how an object differs only by refusing a declaration of it.
    async fn look_for_drift(&self) -> Result<()> {
        let stated = self.spec.lock().stated_keys.contains("durability");
        let (declared, key, ours, telling) = if self.unclaimed.is_some() {
            (layout::declare_exchange(self.link(), &self.address).await, "exchange", "durable fanout", "")
        } else if stated && matches!(self.kind(), Kind::Quorum { .. }) {
            let mut arguments = self.kind().arguments().inner().clone();
            arguments.retain(|name, _| name.as_str() == "x-queue-type");
            let declared = layout::declare_queue(self.link(), &self.address, arguments.into()).await;
            (declared.map(drop), "durability", "replicated", "x-queue-type")
        } else {
            return Ok(());
        };
        let drift = match declared {
            Err(fault) if fault.is(PRECONDITION_FAILED) && fault.text.contains(telling) => {
                let theirs = fault.text.rsplit_once("current is ").map_or("something else", |(_, theirs)| theirs);
                let theirs =
                    if telling.is_empty() { theirs.trim_matches('\'') } else { "a queue that is not replicated" };
                vec![Drift { key: key.into(), ours: ours.into(), theirs: theirs.into() }]
            }
            Err(fault) if !fault.is(PRECONDITION_FAILED) && !fault.is(ACCESS_REFUSED) => return Err(fault.into()),
            _ => Vec::new(),
        };
        self.known.lock().drift = drift;
        Ok(())
    }

    /// No binding takes every message of a direct exchange. A queue that its owner named may have the right ones.
    async fn check_routing(&self, spec: &FeedSpec) -> Result<()> {
        let is_direct = || self.known.lock().drift.iter().any(|drift| drift.theirs == "direct");
        if spec.group.is_some() || !is_direct() {
            return Ok(());
        }
        self.look_for_drift().await?;
        let why = format!("{} is a direct exchange; set group to a queue that is bound to it", self.address);
        if is_direct() { Err(Error::Invalid(why)) } else { Ok(()) }
    }

    fn place(&self, spec: &FeedSpec) -> Result<Place> {
        let name = |role| layout::name(role, &[self.address.as_str(), &spec.subscription]);
        let queue = match (&self.unclaimed, &spec.group) {
            (None, _) => self.address.clone(),
            (_, Some(group)) => chosen_name(group)?,
            (_, None) => name("queue"),
        };
        let witness = self.unclaimed.is_some().then(|| Mark::witness(&self.address, &spec.subscription));
        Ok(Place { queue, journal: name("state"), dead: name("dead"), witness })
    }

    /// Whether the queue may have a delivery limit that Forebay did not set.
    async fn may_drop(&self, spec: &FeedSpec, queue: &ShortString) -> Result<bool> {
        let is_named = self.unclaimed.is_none() || spec.group.is_some();
        Ok(is_named && (self.kind() == Kind::Classic || !Mark::of_queue(queue).is_set(self.link()).await?))
    }

    /// What a dead owner held must be back in the queue before anything newer is taken from it.
    async fn await_handover(&self, queue: &ShortString) -> Result<()> {
        let (channel, started) = (self.link().channel().await?, Instant::now());
        while layout::measure(&channel, queue).await?.consumer_count() > 0 && started.elapsed() < HANDOVER_PATIENCE {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn publish(&self, events: &[Event]) -> std::result::Result<bool, Fault> {
        let persistent = self.spec.lock().settings.durability != Some(Durability::Memory);
        let messages = events.iter().map(|event| Outgoing::event(event, persistent)).collect();
        if let Some(unclaimed) = &self.unclaimed {
            return unclaimed.publish(&self.address, messages).await;
        }
        let outcome = self.broker.publisher.publish(Route::Queue(&self.address), messages).await?;
        match outcome.returned.len() {
            0 if outcome.rejected == events.len() => Ok(false),
            all if all == events.len() => Err(Fault { code: Some(NOT_FOUND), text: "the queue is missing".into() }),
            _ => outcome.into_safe(&self.address).map(|()| true),
        }
    }
}

#[async_trait]
impl Topic for RabbitTopic {
    fn state(&self) -> TopicState {
        let (known, seen) = (self.known.lock(), self.activity.seen());
        let intakes = known.intakes.values().filter_map(Weak::upgrade);
        let backlog = |window: &Window| (window.unfinished(), window.level().waiting_bytes);
        let (events, bytes) = intakes.map(|intake| intake.inspect(backlog)).max().unwrap_or((known.ready, 0));
        let spec = self.spec.lock();
        TopicState {
            partitions: 1,
            retention: spec.retention(known.made_by_us),
            published: seen.appended.max(seen.received).max(events),
            events,
            bytes,
            last_published_at: seen.last_published_at,
            drift: known.drift.clone(),
            missing: known.missing,
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        if address(&self.name, &spec)? != self.address || spec.settings.queue != self.unclaimed.is_none() {
            return Err(Error::Invalid("queue and broker_name cannot change while the topic exists".into()));
        }
        *self.spec.lock() = spec;
        self.look_for_drift().await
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
        if stored.as_ref().is_err_and(|fault| fault.is(NOT_FOUND)) {
            self.upkeep().await?;
            stored = self.publish(&events).await;
        }
        match stored {
            Ok(true) => {}
            Ok(false) => return Err(Error::Full(format!("RabbitMQ has no room for more events of {}", self.name))),
            Err(fault) if events.len() == 1 && fault.is(PRECONDITION_FAILED) && fault.text.contains("message size") => {
                return Err(Error::TooLarge(fault.text));
            }
            Err(fault) => return Err(fault.into()),
        }
        self.activity.appended(&events);
        if self.unclaimed.is_none() {
            self.known.lock().intakes.values().filter_map(Weak::upgrade).for_each(|intake| intake.nudge());
        }
        Ok(events.into_iter().map(|event| Published { id: event.id, duplicate: false }).collect())
    }

    async fn browse(&self, _from: Browse, _limit: usize) -> Result<Page<Arc<Event>>> {
        unsupported(Capability::Browse)
    }

    async fn event(&self, _id: &str) -> Result<Option<Arc<Event>>> {
        unsupported(Capability::Browse)
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        let turn = self.known.lock().turns.entry(spec.subscription.clone()).or_default().clone();
        let turn = call(async { Ok::<_, Fault>(turn.lock_owned().await) }).await?;
        self.check_routing(&spec).await?;
        self.enrol(spec.clone()).await?;
        let place = self.place(&spec)?;
        let side = |queue| layout::ensure_queue(self.link(), queue, self.kind().arguments());
        tokio::try_join!(side(&place.journal), side(&place.dead))?;
        self.await_handover(&place.journal).await?;
        let shared = self.unclaimed.is_none();
        if !shared {
            self.await_handover(&place.queue).await?;
        }
        let may_drop = self.may_drop(&spec, &place.queue).await?;
        let plan = Plan { queue: place.queue.clone(), shared, may_drop, lease: spec.lease };
        let (parts, intake) =
            RabbitSource::open(self.broker.clone(), &self.name, place, plan, turn, self.activity.clone()).await?;
        self.known.lock().intakes.insert(spec.subscription, Arc::downgrade(&intake));
        broker::attach(&self.broker.scratch, parts).await
    }

    async fn enrol(&self, spec: FeedSpec) -> Result<()> {
        self.ensure().await?;
        let Some(unclaimed) = &self.unclaimed else { return Ok(()) };
        let queue = self.place(&spec)?.queue;
        match spec.group {
            Some(_) => layout::ensure_named_queue(self.link(), &queue, self.named_kind()).await?,
            None => _ = layout::ensure_queue(self.link(), &queue, self.kind().arguments()).await?,
        }
        let bind = layout::bind(self.link(), &queue, &self.address);
        match spec.start {
            Start::Latest => bind.await?,
            _ => unclaimed.bequeath(&queue, bind).await?,
        }
        self.known.lock().bound.insert(queue);
        Ok(())
    }

    async fn forget(&self, spec: FeedSpec) -> Result<()> {
        let (link, place) = (self.link(), self.place(&spec)?);
        if let Some(unclaimed) = &self.unclaimed {
            self.known.lock().bound.remove(&place.queue);
            unclaimed.disinherit(&place.queue);
            if spec.group.is_some() {
                layout::unbind(link, &place.queue, &self.address).await?;
                layout::delete_named_queue(link, &place.queue).await?;
            } else {
                layout::delete_queue(link, &place.queue).await?;
            }
        }
        layout::delete_queue(link, &place.dead).await?;
        layout::delete_queue(link, &place.journal).await?;
        if let Some(witness) = &place.witness {
            witness.clear(link).await?;
        }
        let mut known = self.known.lock();
        known.intakes.remove(&spec.subscription);
        known.turns.remove(&spec.subscription);
        Ok(())
    }

    async fn delete(&self) -> Result<()> {
        self.known.lock().deleted = true;
        let (link, mark) = (self.link(), self.mark());
        let Some(unclaimed) = &self.unclaimed else {
            return Ok(layout::delete_named_queue(link, &self.address).await?);
        };
        if mark.is_set(link).await? {
            layout::delete_exchange(link, &self.address).await?;
            mark.clear(link).await?;
        }
        Ok(unclaimed.delete().await?)
    }
}
