//! Events published to an exchange that no queue is bound to. The broker would confirm and drop them, so they are
//! kept in a queue of their own for the topic's first subscription.

use std::sync::Arc;

use lapin::types::{AMQPValue, ShortString};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::connection::{AmqpError, AmqpResult, call};
use super::layout::{self, QueueKind};
use super::message::Outgoing;
use super::publish::Route;
use super::shared::Shared;
use super::transfer::{as_it_was, move_all};

/// Publishes wait while these are moved, so there must be few enough to move in seconds.
const EVENTS_MAX: i64 = 100_000;
const BYTES_MAX: i64 = 256 * 1024 * 1024;

pub struct Unclaimed {
    broker: Arc<Shared>,
    pub queue: ShortString,
    /// The first subscription's queue.
    first_queue: Mutex<Option<ShortString>>,
    /// Publishes take it to read and a move to write, so that no newer event reaches that queue before the kept ones.
    order: RwLock<()>,
}

impl Unclaimed {
    pub fn new(broker: Arc<Shared>, exchange: &ShortString) -> Self {
        let queue = layout::name("unclaimed", &[exchange.as_str()]);
        Self { broker, queue, first_queue: Mutex::default(), order: RwLock::default() }
    }

    /// Says whether the messages were stored; if not, there was room for none of them.
    pub async fn publish(&self, exchange: &ShortString, messages: Vec<Outgoing>) -> AmqpResult<bool> {
        let _order = call(async { AmqpResult::Ok(self.order.read().await) }).await?;
        let (count, publisher) = (messages.len(), &self.broker.publisher);
        let outcome = publisher.publish(Route::Exchange(exchange), messages).await?;
        if !outcome.rejected.is_empty() {
            return Err(AmqpError::new(format!("a queue bound to RabbitMQ's exchange {exchange} refused the event")));
        }
        if outcome.returned.is_empty() {
            return Ok(true);
        }
        let returned = outcome.returned.into_iter().map(as_it_was).collect();
        let kept = publisher.publish(Route::Queue(&self.queue), returned).await?;
        if kept.rejected.len() == count { Ok(false) } else { kept.check_stored(&self.queue).map(|()| true) }
    }

    /// Makes the queue exist, passes on what another server kept while the first subscription was being
    /// created, and counts what remains.
    pub async fn reconcile(&self, kind: QueueKind) -> AmqpResult<u64> {
        let mut arguments = kind.arguments();
        arguments.insert("x-max-length".into(), AMQPValue::LongLongInt(EVENTS_MAX));
        arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(BYTES_MAX));
        arguments.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        let kept = layout::ensure_queue(&self.broker.consuming, &self.queue, arguments).await?.message_count();
        let first_queue = self.first_queue.lock().clone();
        let Some(first_queue) = first_queue.filter(|_| kept > 0) else { return Ok(kept.into()) };
        let _order = self.order.write().await;
        move_all(&self.broker, &self.queue, &first_queue).await.map(|()| 0)
    }

    /// Gives the kept events to a subscription's queue, and then lets `bind` open it to new ones.
    pub async fn move_and_bind(
        &self,
        queue: &ShortString,
        bind: impl Future<Output = AmqpResult<()>>,
    ) -> AmqpResult<()> {
        let _order = self.order.write().await;
        let first_queue = self.first_queue.lock().get_or_insert_with(|| queue.clone()).clone();
        if first_queue == *queue {
            move_all(&self.broker, &self.queue, queue).await?;
        }
        bind.await
    }

    /// Returns once the publishes that are under way have ended.
    pub async fn await_publishes(&self) {
        drop(self.order.write().await);
    }

    pub fn forget_queue(&self, queue: &ShortString) {
        self.first_queue.lock().take_if(|first_queue| first_queue == queue);
    }

    pub async fn delete(&self) -> AmqpResult<()> {
        layout::delete_queue(&self.broker.consuming, &self.queue).await
    }
}
