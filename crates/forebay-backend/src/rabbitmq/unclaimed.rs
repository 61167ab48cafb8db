//! Events published to an exchange that no queue is bound to. The broker would confirm and drop them, so they are
//! kept in a queue of their own for the topic's first subscription.

use std::sync::Arc;

use lapin::message::Delivery;
use lapin::types::{AMQPValue, ShortString};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::Broker;
use super::layout::{self, Kind};
use super::link::{Answer, Fault, NOT_FOUND, call};
use super::message::Outgoing;
use super::publish::Route;
use super::scan::Scan;

/// Publishes wait while these are moved, so there must be few enough to move in seconds.
const EVENTS_MAX: i64 = 100_000;
const BYTES_MAX: i64 = 256 * 1024 * 1024;

pub struct Unclaimed {
    broker: Arc<Broker>,
    queue: ShortString,
    /// The first subscription's queue.
    heir: Mutex<Option<ShortString>>,
    /// Publishes share it and a move takes it, so that no newer event reaches the heir before the kept ones.
    order: RwLock<()>,
}

fn as_it_was(delivery: Delivery) -> Outgoing {
    Outgoing { routing_key: delivery.routing_key, body: delivery.data.into(), properties: delivery.properties }
}

impl Unclaimed {
    pub fn new(broker: Arc<Broker>, exchange: &ShortString) -> Self {
        let queue = layout::name("unclaimed", &[exchange.as_str()]);
        Self { broker, queue, heir: Mutex::default(), order: RwLock::default() }
    }

    /// Says whether the messages were stored; if not, there was room for none of them.
    pub async fn publish(&self, exchange: &ShortString, messages: Vec<Outgoing>) -> Answer<bool> {
        let _order = call(async { Answer::Ok(self.order.read().await) }).await?;
        let (count, publisher) = (messages.len(), &self.broker.publisher);
        let outcome = publisher.publish(Route::Exchange(exchange), messages).await?;
        if outcome.rejected > 0 {
            return Err(Fault::new(format!("a queue bound to RabbitMQ's exchange {exchange} refused the event")));
        }
        if outcome.returned.is_empty() {
            return Ok(true);
        }
        let returned = outcome.returned.into_iter().map(as_it_was).collect();
        let kept = publisher.publish(Route::Queue(&self.queue), returned).await?;
        if kept.rejected == count { Ok(false) } else { kept.into_safe(&self.queue).map(|()| true) }
    }

    /// Makes the queue exist, passes on what another server kept just as the heir arrived, and counts what remains.
    pub async fn upkeep(&self, kind: Kind) -> Answer<u64> {
        let mut arguments = kind.arguments();
        arguments.insert("x-max-length".into(), AMQPValue::LongLongInt(EVENTS_MAX));
        arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(BYTES_MAX));
        arguments.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        let kept = layout::ensure_queue(&self.broker.consuming, &self.queue, arguments).await?.message_count();
        let heir = self.heir.lock().clone();
        let Some(heir) = heir.filter(|_| kept > 0) else { return Ok(kept.into()) };
        let _order = self.order.write().await;
        self.move_to(&heir).await.map(|()| 0)
    }

    /// Gives the kept events to a subscription's queue, and then lets `bind` open it to new ones.
    pub async fn bequeath(&self, queue: &ShortString, bind: impl Future<Output = Answer<()>>) -> Answer<()> {
        let _order = self.order.write().await;
        let heir = self.heir.lock().get_or_insert_with(|| queue.clone()).clone();
        if heir == *queue {
            self.move_to(queue).await?;
        }
        bind.await
    }

    pub fn disinherit(&self, queue: &ShortString) {
        self.heir.lock().take_if(|heir| heir == queue);
    }

    async fn move_to(&self, heir: &ShortString) -> Answer<()> {
        let mut scan = match Scan::start(&self.broker.consuming, &self.queue).await {
            Err(fault) if fault.is(NOT_FOUND) => return Ok(()),
            other => other?,
        };
        let mut stride = Vec::new();
        while let Some(delivery) = scan.next().await? {
            stride.push(delivery);
            if scan.is_between_strides() {
                let tags: Vec<u64> = stride.iter().map(|delivery| delivery.delivery_tag).collect();
                self.broker.publisher.store(heir, stride.drain(..).map(as_it_was).collect()).await?;
                scan.acknowledge(tags).await?;
            }
        }
        scan.finish().await
    }

    pub async fn delete(&self) -> Answer<()> {
        layout::delete_queue(&self.broker.consuming, &self.queue).await
    }
}
