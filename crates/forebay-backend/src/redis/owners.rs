//! Leases: keys that expire unless their holder renews them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::FromRedisValue;
use serde::Serialize;
use serde_json::{Value, json};

use super::link::Link;
use super::{keys, scripts};
use crate::{Claim, Coordinator, Error, Lease, Peer, Result};

/// How long Redis keeps a lease or an announcement that is not renewed.
const TERM_MILLIS: u64 = 10_000;
/// How long its holder relies on a lease: less, so that it has stopped before another can start.
const TRUSTED_FOR: Duration = Duration::from_secs(8);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// What a script compares to learn whether a lease still stands.
#[derive(Clone, Debug, Serialize)]
pub struct Proof {
    key: String,
    holder: String,
}

pub struct Owners {
    pub link: Link,
    /// Starts the holder of each lease that this back end takes.
    instance: String,
    holds: Mutex<HashMap<String, Weak<Hold>>>,
}

struct Hold {
    link: Link,
    subscription: String,
    proof: Proof,
    epoch: u64,
    trusted_until: Mutex<Option<Instant>>,
    memo: Mutex<Option<String>>,
}

async fn ask<T: FromRedisValue>(link: &Link, request: Value) -> Result<T> {
    link.run(&scripts::call(&scripts::OWNERS, &keys::of_owners(), request)).await
}

impl Owners {
    pub fn new(link: Link) -> Self {
        Self { link, instance: super::token(), holds: Mutex::default() }
    }

    /// `None` for a lease from another back end, which only its own clock can check.
    pub fn proof(&self, subscription: &str, lease: &Arc<dyn Lease>) -> Option<Proof> {
        let hold = self.hold(subscription)?;
        (hold.epoch == lease.epoch()).then(|| hold.proof.clone())
    }

    fn hold(&self, subscription: &str) -> Option<Arc<Hold>> {
        self.holds.lock().get(subscription)?.upgrade()
    }

    pub async fn keep_renewing(&self) {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            if let Err(error) = self.renew().await {
                tracing::debug!(%error, "leases were not renewed");
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        self.holds.lock().retain(|_, hold| hold.strong_count() > 0);
        let holds: Vec<Arc<Hold>> = self.holds.lock().values().filter_map(Weak::upgrade).collect();
        let holds: Vec<Arc<Hold>> = holds.into_iter().filter(|hold| hold.is_valid()).collect();
        if holds.is_empty() {
            return Ok(());
        }
        let leases: Vec<&Proof> = holds.iter().map(|hold| &hold.proof).collect();
        let sent = Instant::now();
        let renewed: Vec<bool> =
            ask(&self.link, json!({ "action": "renew", "leases": leases, "term": TERM_MILLIS })).await?;
        for (hold, renewed) in holds.iter().zip(renewed) {
            let mut until = hold.trusted_until.lock();
            *until = (renewed && until.is_some_and(|until| Instant::now() < until)).then_some(sent + TRUSTED_FOR);
        }
        Ok(())
    }
}

#[async_trait]
impl Coordinator for Owners {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        let request = json!({ "action": "announce", "url": me, "subscriptions": subscriptions, "term": TERM_MILLIS });
        let peers: Vec<(String, Vec<String>)> = ask(&self.link, request).await?;
        Ok(peers.into_iter().map(|(url, subscriptions)| Peer { url, subscriptions }).collect())
    }

    async fn claim(&self, subscription: &str, me: &str) -> Result<Claim> {
        let proof = Proof { key: keys::lease(subscription), holder: format!("{}-{}", self.instance, super::token()) };
        // A lease of ours that nothing here relies on, as after a lost reply, need not run out first.
        let is_in_use = self.hold(subscription).is_some_and(|hold| hold.is_valid());
        let request = json!({
            "action": "claim", "subscription": subscription, "lease": proof, "url": me, "term": TERM_MILLIS,
            "retake": (!is_in_use).then_some(&self.instance),
        });
        let sent = Instant::now();
        let (epoch, memo) = match ask(&self.link, request).await? {
            (Some(epoch), memo) => (epoch, Mutex::new(memo)),
            (None, owner) => return Ok(Claim::Held(owner)),
        };
        let (link, trusted_until) = (self.link.clone(), Mutex::new(Some(sent + TRUSTED_FOR)));
        let hold = Arc::new(Hold { link, subscription: subscription.into(), proof, epoch, trusted_until, memo });
        self.holds.lock().insert(subscription.into(), Arc::downgrade(&hold));
        Ok(Claim::Owned(hold))
    }
}

#[async_trait]
impl Lease for Hold {
    fn is_valid(&self) -> bool {
        self.trusted_until.lock().is_some_and(|until| Instant::now() < until)
    }

    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn memo(&self) -> Option<String> {
        self.memo.lock().clone()
    }

    async fn save_memo(&self, memo: Option<String>) -> Result<()> {
        if !self.is_valid() {
            return Err(Error::Fenced);
        }
        let Self { subscription, proof, .. } = self;
        let request = json!({ "action": "save_memo", "subscription": subscription, "lease": proof, "memo": memo });
        ask::<()>(&self.link, request).await?;
        *self.memo.lock() = memo;
        Ok(())
    }

    async fn release(&self) {
        *self.trusted_until.lock() = None;
        if let Err(error) = ask::<()>(&self.link, json!({ "action": "release", "lease": self.proof })).await {
            tracing::debug!(%error, subscription = self.subscription, "a lease is left to run out");
        }
    }
}
