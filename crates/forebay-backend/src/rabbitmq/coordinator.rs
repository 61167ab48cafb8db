//! Ownership. A subscription's owner is the connection that holds its exclusive queue: the broker deletes that queue,
//! and takes back the connection's unacknowledged events, when the connection dies or misses its heartbeats.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::ShortString;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::{AmqpResult, RESOURCE_LOCKED, call};
use super::journal::Journal;
use super::layout::{self, QueueKind};
use super::message;
use super::peers::Peers;
use super::shared::Shared;
use crate::{Claim, Coordinator, Error, Lease, Peer, Result};

/// The broker gives up on a silent connection after two to three of these.
pub const HEARTBEAT_SECONDS: u16 = 4;
/// Shorter than two heartbeats.
const LEASE_TIME: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// After a lease lapses, how long its feeds get to notice and hand their events back before another server may claim.
const HANDBACK_TIME: Duration = Duration::from_secs(1);

pub struct RabbitCoordinator {
    broker: Arc<Shared>,
    peers: Arc<Peers>,
    /// Claimed or being claimed here. The broker would let one connection declare its own exclusive queue twice.
    taken: Arc<Mutex<HashSet<String>>>,
}

/// A subscription's entry in [`RabbitCoordinator::taken`].
struct LocalClaim {
    subscription: String,
    all: Arc<Mutex<HashSet<String>>>,
}

impl Drop for LocalClaim {
    fn drop(&mut self) {
        self.all.lock().remove(&self.subscription);
    }
}

impl RabbitCoordinator {
    pub fn new(broker: Arc<Shared>) -> Self {
        Self { peers: Arc::new(Peers::new(broker.clone())), broker, taken: Arc::default() }
    }
}

#[async_trait]
impl Coordinator for RabbitCoordinator {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        self.peers.announce(me, subscriptions).await
    }

    async fn claim(&self, subscription: &str, _me: &str) -> Result<Claim> {
        // Asking the broker in vain would put an error in its log every second.
        if let Some(owner) = self.peers.owner(subscription) {
            return Ok(Claim::Held(Some(owner)));
        }
        if !self.taken.lock().insert(subscription.into()) {
            return Ok(Claim::Held(None));
        }
        let taken = LocalClaim { subscription: subscription.into(), all: self.taken.clone() };
        let channel = self.broker.consuming.assign(subscription).await?;
        let owner_queue = Arc::new(OwnerQueue {
            channel: channel.clone(),
            queue: layout::name("owner", &[subscription]),
            valid_until: Mutex::new(Instant::now() + LEASE_TIME),
            released: self.broker.closed.child_token(),
            gone: CancellationToken::new(),
        });
        let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::default() };
        match call(channel.queue_declare(owner_queue.queue.clone(), exclusive, QueueKind::Classic.arguments())).await {
            Err(error) if error.is(RESOURCE_LOCKED) => {
                self.broker.consuming.unassign(subscription);
                return Ok(Claim::Held(None));
            }
            // The queue may have been made all the same; `renew_then_delete` deletes it.
            Err(error) => {
                owner_queue.released.cancel();
                tokio::spawn(owner_queue.renew_then_delete(self.broker.clone(), self.peers.clone(), taken));
                return Err(error.into());
            }
            Ok(_) => {
                tokio::spawn(owner_queue.clone().renew_then_delete(self.broker.clone(), self.peers.clone(), taken))
            }
        };
        let lease = RabbitLease::new(self.broker.clone(), subscription, owner_queue);
        lease.load_control().await?;
        self.peers.own(subscription);
        Ok(Claim::Owned(Arc::new(lease)))
    }
}

struct OwnerQueue {
    channel: Channel,
    queue: ShortString,
    valid_until: Mutex<Instant>,
    released: CancellationToken,
    /// The exclusive queue has been given up.
    gone: CancellationToken,
}

impl OwnerQueue {
    fn is_valid(&self) -> bool {
        !self.released.is_cancelled() && self.channel.status().connected() && Instant::now() < *self.valid_until.lock()
    }

    async fn renew(&self) {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let sent = Instant::now();
            let answered = layout::measure(&self.channel, &self.queue).await.is_ok();
            let mut valid_until = self.valid_until.lock();
            if !answered || Instant::now() >= *valid_until {
                *valid_until = sent.min(*valid_until);
                return;
            }
            *valid_until = sent + LEASE_TIME;
        }
    }

    /// Only the connection that declared an exclusive queue may delete it.
    async fn delete(&self, broker: &Shared, subscription: &str) -> AmqpResult<()> {
        let channel = match self.channel.status().connected() {
            true => self.channel.clone(),
            false => broker.consuming.channel_for(subscription).await?,
        };
        call(channel.queue_delete(self.queue.clone(), Default::default())).await.map(drop)
    }

    async fn renew_then_delete(self: Arc<Self>, broker: Arc<Shared>, peers: Arc<Peers>, taken: LocalClaim) {
        if self.released.run_until_cancelled(self.renew()).await.is_some() {
            tokio::time::sleep(HANDBACK_TIME).await;
        }
        // If this fails the connection has gone, and the queue with it; or the next claim here finds the queue again.
        if self.delete(&broker, &taken.subscription).await.is_ok() {
            broker.consuming.unassign(&taken.subscription);
        }
        peers.disown(&taken.subscription).await;
        drop(taken);
        self.gone.cancel();
    }
}

struct RabbitLease {
    broker: Arc<Shared>,
    owner_queue: Arc<OwnerQueue>,
    /// The time of the claim. Nothing at RabbitMQ checks it, and a claim must work while an alarm blocks all writing.
    epoch: u64,
    control: Mutex<Option<String>>,
    control_queue: ShortString,
    journal: tokio::sync::Mutex<Journal>,
}

impl RabbitLease {
    fn new(broker: Arc<Shared>, subscription: &str, owner_queue: Arc<OwnerQueue>) -> Self {
        let control_queue = layout::name("memo", &[subscription]);
        let journal = Journal::new(broker.clone(), control_queue.clone()).into();
        let epoch = message::stamp().as_micros().unsigned_abs();
        Self { broker, owner_queue, epoch, control: Mutex::default(), control_queue, journal }
    }

    async fn load_control(&self) -> Result<()> {
        if layout::find_queue(&self.broker.consuming, &self.control_queue).await?.is_some() {
            let control = self.journal.lock().await.read().await?.pop();
            *self.control.lock() = control;
        }
        Ok(())
    }
}

#[async_trait]
impl Lease for RabbitLease {
    fn is_valid(&self) -> bool {
        self.owner_queue.is_valid()
    }

    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn control(&self) -> Option<String> {
        self.control.lock().clone()
    }

    async fn save_control(&self, control: Option<String>) -> Result<()> {
        let (connection, mut journal) = (&self.broker.consuming, self.journal.lock().await);
        if !self.is_valid() {
            return Err(Error::Fenced);
        }
        match &control {
            None => layout::delete_queue(connection, &self.control_queue).await?,
            Some(text) => {
                layout::ensure_queue(connection, &self.control_queue, QueueKind::Quorum { replicas: None }.arguments())
                    .await?;
                journal.compact(&[text]).await?;
            }
        }
        *self.control.lock() = control;
        Ok(())
    }

    async fn release(&self) {
        self.owner_queue.released.cancel();
        self.owner_queue.gone.cancelled().await;
    }
}

impl Drop for RabbitLease {
    fn drop(&mut self) {
        self.owner_queue.released.cancel();
    }
}
