//! Someone else's quorum queue drops a message that is returned too often, and every restart returns all that Forebay
//! holds. So a message that has been returned once is moved to a queue without a limit, and its copy is held instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use lapin::types::ShortString;
use lapin::{Channel, Consumer};

use super::channels::COPIES;
use super::connection::{AmqpError, AmqpResult, call};
use super::message::{self, Incoming, Outgoing};
use super::scan::{self, Scan};
use super::shared::Shared;
use super::{layout, transfer};

/// A copy that takes longer is picked up later, out of order; or another subscription on the same queue has it.
const COPY_TIMEOUT: Duration = Duration::from_secs(3);
/// After copies could not be stored, none is tried for this long.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

pub fn queue_of(original: &ShortString) -> ShortString {
    layout::name("returned", &[original.as_str()])
}

/// Puts the copies back in the queue that they came from, unless a subscription is reading them.
pub async fn give_back(broker: &Shared, original: &ShortString) -> AmqpResult<()> {
    let (connections, queue) = (&broker.consuming, queue_of(original));
    if layout::find_queue(connections, &queue).await?.is_none() || !layout::await_handover(connections, &queue).await? {
        return Ok(());
    }
    if layout::find_queue(connections, original).await?.is_some() {
        transfer::move_all(broker, &queue, original).await?;
    }
    layout::delete_queue(connections, &queue).await
}

pub struct ReturnedQueue {
    broker: Arc<Shared>,
    queue: ShortString,
    pub channel: Channel,
    consumer: Consumer,
    consumers: u64,
    /// From the present consumer, which is cancelled once its prefetch may be used up.
    received: u64,
    failed_at: Option<Instant>,
}

impl ReturnedQueue {
    /// Also says how many copies earlier owners have left.
    pub async fn open(broker: Arc<Shared>, subscription: &str, queue: ShortString) -> AmqpResult<(Self, u64)> {
        let count = Scan::count(&broker.consuming, &queue).await?;
        let channel = broker.consuming.channel_for(subscription).await?;
        let consumer = scan::consume(&channel, &queue, 1, u16::MAX).await?;
        Ok((Self { broker, queue, channel, consumer, consumers: 1, received: 0, failed_at: None }, count))
    }

    /// The next copy. If one `is_due`, it is waited for.
    pub async fn next(&mut self, is_due: bool) -> AmqpResult<Option<Incoming>> {
        loop {
            let next = match is_due {
                false => self.consumer.next().now_or_never(),
                true => tokio::time::timeout(COPY_TIMEOUT, self.consumer.next()).await.ok(),
            };
            let Some(next) = next else { return Ok(None) };
            if let Some(delivery) = next.transpose()? {
                self.received += 1;
                if self.received == u64::from(u16::MAX) {
                    call(self.channel.basic_cancel(self.consumer.tag(), Default::default())).await?;
                }
                return Ok(Some(Incoming::on_channel(COPIES, delivery)));
            }
            if self.received < u64::from(u16::MAX) {
                return Err(AmqpError::new(format!("RabbitMQ stopped delivering from {}", self.queue)));
            }
            (self.consumers, self.received) = (self.consumers + 1, 0);
            self.consumer = scan::consume(&self.channel, &self.queue, self.consumers, u16::MAX).await?;
        }
    }

    /// Says whether the broker has confirmed a copy of each.
    pub async fn store(&mut self, originals: &[Incoming]) -> bool {
        if self.failed_at.is_some_and(|at| at.elapsed() < FAILURE_PAUSE) {
            return false;
        }
        let copies: Vec<Outgoing> = originals.iter().map(message::copy).collect();
        let publisher = &self.broker.publisher;
        let is_stored = tokio::select! {
            () = publisher.connections.blocked() => false,
            stored = publisher.store(&self.queue, copies) => stored.is_ok(),
        };
        self.failed_at = (!is_stored).then(Instant::now);
        is_stored
    }
}
