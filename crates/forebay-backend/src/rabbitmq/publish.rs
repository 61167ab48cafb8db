//! Confirmed, mandatory publishes.

use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::BasicPublishOptions;
use lapin::types::ShortString;
use lapin::{Channel, Confirmation, PublisherConfirm};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::connection::{AmqpError, AmqpResult, BLOCKED, call};
use super::message::Outgoing;
use super::pool::ConnectionPool;

const CHANNELS_MAX: usize = 128;

#[derive(Clone, Copy)]
pub enum Route<'a> {
    Exchange(&'a ShortString),
    Queue(&'a ShortString),
}

/// What the broker made of some messages. Those not listed are safe with it.
#[derive(Default)]
pub struct PublishOutcome {
    /// No queue would take these.
    pub returned: Vec<Delivery>,
    /// The indexes of those for which a queue was full, or failed.
    pub rejected: Vec<usize>,
}

impl PublishOutcome {
    pub fn check_stored(self, queue: &ShortString) -> AmqpResult<()> {
        match self {
            Self { rejected, .. } if !rejected.is_empty() => {
                Err(AmqpError::new(format!("RabbitMQ's queue {queue} refused a message")))
            }
            Self { returned, .. } if returned.is_empty() => Ok(()),
            _ => Err(AmqpError::new(format!("RabbitMQ's queue {queue} has been deleted"))),
        }
    }
}

/// Writes messages to the socket, in order, without waiting for the broker.
pub async fn send(channel: &Channel, route: Route<'_>, messages: Vec<Outgoing>) -> AmqpResult<Vec<PublisherConfirm>> {
    let options = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
    // lapin queues a publish when it is first polled, and a join first polls in order.
    let sending = messages.into_iter().map(|Outgoing { routing_key, body, properties }| async move {
        let (exchange, key) = match route {
            Route::Exchange(exchange) => (exchange.clone(), routing_key),
            Route::Queue(queue) => (ShortString::default(), queue.clone()),
        };
        channel.basic_publish(exchange, key, options, &body, properties).await
    });
    call(try_join_all(sending)).await
}

pub async fn confirm(confirms: Vec<PublisherConfirm>) -> AmqpResult<PublishOutcome> {
    let mut outcome = PublishOutcome::default();
    for (index, confirmation) in call(try_join_all(confirms)).await?.into_iter().enumerate() {
        match confirmation {
            Confirmation::Ack(returned) => outcome.returned.extend(returned.map(|returned| returned.delivery)),
            Confirmation::Nack(_) | Confirmation::NotRequested => outcome.rejected.push(index),
        }
    }
    Ok(outcome)
}

/// Each publish has a channel to itself. lapin pins a returned message on whichever confirm comes next, so on a
/// shared channel one caller's dropped message could pass as stored; and a refusal closes the whole channel.
pub struct Publisher {
    pub connections: ConnectionPool,
    idle: Mutex<Vec<Channel>>,
    permits: Semaphore,
}

impl Publisher {
    pub fn new(connections: ConnectionPool) -> Self {
        Self { connections, idle: Mutex::default(), permits: Semaphore::new(CHANNELS_MAX) }
    }

    pub async fn confirming_channel(&self) -> AmqpResult<Channel> {
        let channel = self.connections.lasting_channel().await?;
        call(channel.confirm_select(Default::default())).await?;
        Ok(channel)
    }

    /// After an error, the messages may or may not have been stored.
    pub async fn publish(&self, route: Route<'_>, messages: Vec<Outgoing>) -> AmqpResult<PublishOutcome> {
        if self.connections.is_blocked() {
            return Err(AmqpError::new(BLOCKED));
        }
        call(async {
            let _permit = self.permits.acquire().await;
            let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|channel| channel.status().connected());
            let channel = match idle {
                Some(channel) => channel,
                None => self.confirming_channel().await?,
            };
            let outcome = confirm(send(&channel, route, messages).await?).await?;
            self.idle.lock().push(channel);
            AmqpResult::Ok(outcome)
        })
        .await
    }

    /// Succeeds only if the queue has every message.
    pub async fn store(&self, queue: &ShortString, messages: Vec<Outgoing>) -> AmqpResult<()> {
        if messages.is_empty() {
            return Ok(());
        }
        self.publish(Route::Queue(queue), messages).await?.check_stored(queue)
    }
}
