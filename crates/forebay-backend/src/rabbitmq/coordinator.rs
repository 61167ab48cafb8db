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

use super::journal::Journal;
use super::layout::{self, Kind};
use super::link::{RESOURCE_LOCKED, call};
use super::roster::Roster;
use super::{Broker, message};
use crate::{Claim, Coordinator, Error, Lease, Peer, Result};

/// The broker gives up on a silent connection after two to three of these.
pub const HEARTBEAT_SECONDS: u16 = 4;
/// Shorter than two heartbeats.
const LEASE_TIME: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// After a lease lapses, how long its feeds get to notice and hand their events back before another server may claim.
const HANDBACK_TIME: Duration = Duration::from_secs(1);

pub struct Owners {
    broker: Arc<Broker>,
    roster: Arc<Roster>,
    /// Claimed or being claimed here. The broker would let one connection declare its own exclusive queue twice.
    taken: Arc<Mutex<HashSet<String>>>,
}

/// A subscription's entry in [`Owners::taken`].
struct Taken {
    subscription: String,
    all: Arc<Mutex<HashSet<String>>>,
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.all.lock().remove(&self.subscription);
    }
}

impl Owners {
    pub fn new(broker: Arc<Broker>) -> Self {
        Self { roster: Arc::new(Roster::new(broker.clone())), broker, taken: Arc::default() }
    }
}

#[async_trait]
impl Coordinator for Owners {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        self.roster.announce(me, subscriptions).await
    }

    async fn claim(&self, subscription: &str, _me: &str) -> Result<Claim> {
        // Asking the broker in vain would put an error in its log every second.
        if let Some(owner) = self.roster.owner(subscription) {
            return Ok(Claim::Held(Some(owner)));
        }
        if !self.taken.lock().insert(subscription.into()) {
            return Ok(Claim::Held(None));
        }
        let taken = Taken { subscription: subscription.into(), all: self.taken.clone() };
        let channel = self.broker.consuming.channel().await?;
        let hold = Arc::new(Hold {
            channel: channel.clone(),
            queue: layout::name("owner", &[subscription]),
            valid_until: Mutex::new(Instant::now() + LEASE_TIME),
            released: self.broker.closed.child_token(),
            gone: CancellationToken::new(),
        });
        let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::default() };
        match call(channel.queue_declare(hold.queue.clone(), exclusive, Kind::Classic.arguments())).await {
            Err(fault) if fault.is(RESOURCE_LOCKED) => return Ok(Claim::Held(None)),
            // The queue may have been made all the same; `keep` deletes it.
            Err(fault) => {
                hold.released.cancel();
                tokio::spawn(hold.keep(self.broker.clone(), self.roster.clone(), taken));
                return Err(fault.into());
            }
            Ok(_) => tokio::spawn(hold.clone().keep(self.broker.clone(), self.roster.clone(), taken)),
        };
        let lease = RabbitLease::new(self.broker.clone(), subscription, hold);
        lease.load_memo().await?;
        self.roster.own(subscription);
        Ok(Claim::Owned(Arc::new(lease)))
    }
}

struct Hold {
    channel: Channel,
    queue: ShortString,
    valid_until: Mutex<Instant>,
    released: CancellationToken,
    /// The exclusive queue has been given up.
    gone: CancellationToken,
}

impl Hold {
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

    async fn keep(self: Arc<Self>, broker: Arc<Broker>, roster: Arc<Roster>, taken: Taken) {
        if self.released.run_until_cancelled(self.renew()).await.is_some() {
            tokio::time::sleep(HANDBACK_TIME).await;
        }
        // If this fails the connection has gone, and the queue with it; or the next claim here finds the queue again.
        let _ = layout::delete_queue(&broker.consuming, &self.queue).await;
        roster.disown(&taken.subscription).await;
        drop(taken);
        self.gone.cancel();
    }
}

struct RabbitLease {
    broker: Arc<Broker>,
    hold: Arc<Hold>,
    /// The time of the claim. Nothing at RabbitMQ checks it, and a claim must work while an alarm blocks all writing.
    epoch: u64,
    memo: Mutex<Option<String>>,
    memo_queue: ShortString,
    journal: tokio::sync::Mutex<Journal>,
}

impl RabbitLease {
    fn new(broker: Arc<Broker>, subscription: &str, hold: Arc<Hold>) -> Self {
        let memo_queue = layout::name("memo", &[subscription]);
        let journal = Journal::new(broker.clone(), memo_queue.clone()).into();
        let epoch = message::stamp().as_micros().unsigned_abs();
        Self { broker, hold, epoch, memo: Mutex::default(), memo_queue, journal }
    }

    async fn load_memo(&self) -> Result<()> {
        if layout::find_queue(&self.broker.consuming, &self.memo_queue).await?.is_some() {
            let memo = self.journal.lock().await.read().await?.pop();
            *self.memo.lock() = memo;
        }
        Ok(())
    }
}

#[async_trait]
impl Lease for RabbitLease {
    fn is_valid(&self) -> bool {
        self.hold.is_valid()
    }

    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn memo(&self) -> Option<String> {
        self.memo.lock().clone()
    }

    async fn save_memo(&self, memo: Option<String>) -> Result<()> {
        let (link, mut journal) = (&self.broker.consuming, self.journal.lock().await);
        if !self.is_valid() {
            return Err(Error::Fenced);
        }
        match &memo {
            None => layout::delete_queue(link, &self.memo_queue).await?,
            Some(text) => {
                layout::ensure_queue(link, &self.memo_queue, Kind::Quorum { replicas: None }.arguments()).await?;
                journal.compact(&[text]).await?;
            }
        }
        *self.memo.lock() = memo;
        Ok(())
    }

    async fn release(&self) {
        self.hold.released.cancel();
        self.hold.gone.cancelled().await;
    }
}

impl Drop for RabbitLease {
    fn drop(&mut self) {
        self.hold.released.cancel();
    }
}
