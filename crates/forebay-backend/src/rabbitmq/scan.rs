//! Reading a side queue from its head. What is not acknowledged goes back to it.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::types::ShortString;
use lapin::{Channel, Consumer};
use tokio::runtime::Handle;

use super::connection::{self, AmqpError, AmqpResult, call};
use super::layout::measure;
use super::pool::ConnectionPool;

/// Small, because bodies may be large and a page should requeue little more than it shows.
const BATCH_MAX: u16 = 128;
/// The wait for a scan's consumers to go has a bound, since someone else's may have come meanwhile.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
const RELEASE_TICK: Duration = Duration::from_millis(2);

/// Starts a consumer that may hold `prefetch` unacknowledged messages.
pub async fn consume(channel: &Channel, queue: &ShortString, number: u64, prefetch: u16) -> AmqpResult<Consumer> {
    call(channel.basic_qos(prefetch, Default::default())).await?;
    // A quorum queue takes back the messages of a dead channel's consumers in the order of their tags.
    let tag = ShortString::truncated(format!("forebay-{number:010}"));
    call(channel.basic_consume(queue.clone(), tag, Default::default(), Default::default())).await
}

pub async fn acknowledge(channel: &Channel, tags: impl IntoIterator<Item = u64>) -> AmqpResult<()> {
    call(try_join_all(tags.into_iter().map(|tag| channel.basic_ack(tag, BasicAckOptions::default())))).await.map(drop)
}

pub struct Scan {
    channel: Channel,
    queue: ShortString,
    /// The message that showed a count of 0 to be wrong.
    first: Option<Delivery>,
    /// Of the other messages that were ready at the start.
    unread: u32,
    /// The present batch's consumer, and how many messages it has yet to give.
    batch: Option<(Consumer, u16)>,
    /// Including `first`.
    batches: u64,
    /// The consumers that the queue had at the start.
    others: u32,
}

impl Scan {
    pub async fn start(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<Self> {
        let channel = connection.channel().await?;
        let counts = measure(&channel, queue).await?;
        let (mut first, mut unread, others) = (None, counts.message_count(), counts.consumer_count());
        // A quorum queue that is slow or has no leader is counted as empty. Only its leader can hand out a message.
        if unread == 0
            && let Some(message) = call(channel.basic_get(queue.clone(), Default::default())).await?
        {
            (first, unread) = (Some(message.delivery), message.message_count);
        }
        let batches = first.is_some().into();
        Ok(Self { channel, queue: queue.clone(), first, unread, batch: None, batches, others })
    }

    /// The queue's ready messages, where a wrong 0 would do harm.
    pub async fn count(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<u64> {
        let scan = Self::start(connection, queue).await?;
        let count = u64::from(scan.unread) + u64::from(scan.first.is_some());
        scan.finish().await.map(|()| count)
    }

    /// The same, once the queue has taken back what was held by a scan that a crash cut short.
    pub async fn count_once_released(connection: &ConnectionPool, queue: &ShortString) -> AmqpResult<u64> {
        let channel = connection.channel().await?;
        await_release(&channel, queue, 0).await?;
        connection::close(&channel).await;
        Self::count(connection, queue).await
    }

    /// Whether every message that the broker has sent has been read. Only then may messages be acknowledged, or the
    /// broker would send more in their place.
    pub fn is_between_batches(&self) -> bool {
        self.batch.is_none()
    }

    pub async fn next(&mut self) -> AmqpResult<Option<Delivery>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        let (mut consumer, left) = match self.batch.take() {
            Some(batch) => batch,
            None if self.unread == 0 => return Ok(None),
            None => {
                let length = u16::try_from(self.unread).unwrap_or(BATCH_MAX).min(BATCH_MAX);
                self.batches += 1;
                (consume(&self.channel, &self.queue, self.batches, length).await?, length)
            }
        };
        let delivery = call(async { consumer.next().await.transpose() }).await?;
        let delivery = delivery.ok_or_else(|| AmqpError::new(format!("the queue {} has been deleted", self.queue)))?;
        self.unread -= 1;
        if left > 1 {
            self.batch = Some((consumer, left - 1));
        } else {
            call(self.channel.basic_cancel(consumer.tag(), Default::default())).await?;
        }
        Ok(Some(delivery))
    }

    pub async fn acknowledge(&self, tags: impl IntoIterator<Item = u64>) -> AmqpResult<()> {
        acknowledge(&self.channel, tags).await
    }

    /// Waits until the queue has the acks, and has the other messages back.
    pub async fn finish(self) -> AmqpResult<()> {
        let read_any = self.batches > 0;
        if read_any {
            // A quorum queue hears of a closed channel some time after the broker has confirmed the close.
            let all = lapin::options::BasicNackOptions { multiple: true, requeue: true };
            call(self.channel.basic_nack(0, all)).await?;
            // A channel holds acks back while its quorum queue is busy, and drops them if it is closed.
            await_release(&self.channel, &self.queue, self.others + u32::from(self.batch.is_some())).await?;
        }
        connection::close(&self.channel).await;
        Ok(())
    }
}

/// lapin never closes a channel whose `basic_consume` was given up, and that consumer would hold its messages for good.
impl Drop for Scan {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.channel.status().connected(), Handle::try_current()) {
            let channel = self.channel.clone();
            runtime.spawn(async move { connection::close(&channel).await });
        }
    }
}

/// Waits until only `remaining` consumers are left. A queue counts a cancelled one until all its messages are settled.
async fn await_release(channel: &Channel, queue: &ShortString, remaining: u32) -> AmqpResult<()> {
    let started = Instant::now();
    while measure(channel, queue).await?.consumer_count() > remaining && started.elapsed() < RELEASE_TIMEOUT {
        tokio::time::sleep(RELEASE_TICK).await;
    }
    Ok(())
}
