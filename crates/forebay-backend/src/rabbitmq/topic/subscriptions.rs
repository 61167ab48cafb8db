//! Each subscription's queues on a topic: making them, attaching to them and deleting them.

use std::sync::Arc;

use forebay_core::settings::Start;
use lapin::types::ShortString;

use super::{RabbitTopic, chosen_name};
use crate::rabbitmq::connection::{ACCESS_REFUSED, AmqpError, call};
use crate::rabbitmq::facts::{QueueFacts, QueueType};
use crate::rabbitmq::layout::{self, EVERY_KEY, FOREBAY_KEY, FeedQueues, Marker, QueueKind};
use crate::rabbitmq::reader::ReaderOptions;
use crate::rabbitmq::returned;
use crate::rabbitmq::source::RabbitSource;
use crate::{Attached, Error, FeedSpec, Result, broker};

impl RabbitTopic {
    pub(super) async fn attach_feed(&self, spec: FeedSpec) -> Result<Attached> {
        let attach_lock = self.cache.lock().attach_locks.entry(spec.subscription.clone()).or_default().clone();
        let attach_lock = call(async { Ok::<_, AmqpError>(attach_lock.lock_owned().await) }).await?;
        self.check_routing(&spec).await?;
        self.ensure_feed_queue(spec.clone()).await?;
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

    pub(super) async fn ensure_feed_queue(&self, spec: FeedSpec) -> Result<()> {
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

    pub(super) async fn delete_feed_queues(&self, spec: FeedSpec) -> Result<()> {
        let (connection, queues) = (self.connection(), self.queues(&spec)?);
        if self.is_named_by_user(&spec) {
            returned::give_back(&self.broker, &queues.queue).await?;
        }
        if let Some(unclaimed) = &self.unclaimed {
            self.cache.lock().queues.remove(&queues.queue);
            drop(self.rebinding.lock().await);
            unclaimed.forget_queue(&queues.queue);
            if !self.is_foreign_group(&spec, &queues.queue).await? {
                // A quorum queue that is deleted with publishes on their way fails them, and can close or block their
                // connection (rabbitmq-server issues 3627 and 15333).
                match layout::unbind(connection, &queues.queue, &self.address, EVERY_KEY).await {
                    // Binding it took the same rights.
                    Err(error) if error.is(ACCESS_REFUSED) => {}
                    other => other?,
                }
                unclaimed.await_publishes().await;
                match spec.group {
                    None => layout::delete_queue(connection, &queues.queue).await?,
                    Some(_) => layout::delete_named_queue(connection, &queues.queue).await?,
                }
            } else if self.marker().is_set(connection).await? {
                layout::unbind(connection, &queues.queue, &self.address, FOREBAY_KEY).await?;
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

    async fn is_foreign_group(&self, spec: &FeedSpec, queue: &ShortString) -> Result<bool> {
        Ok(spec.group.is_some() && !Marker::of_queue(queue).is_set(self.connection()).await?)
    }

    fn is_named_by_user(&self, spec: &FeedSpec) -> bool {
        self.unclaimed.is_none() || spec.group.is_some()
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
}
