//! One owner for each subscription. Only the database's clock judges a lease, and none needs a session.

mod claims;
mod lease;
mod others;
mod peers;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use claims::{Claiming, Holders};
use forebay_core::ownership::Unchanged;
use lease::{AT_ONCE, UNSYNCED};
use peers::Peers;

use super::database::{Database, Sql, within_patience};
use crate::grouped::Grouped;
use crate::{Claim, Coordinator, Peer, Result};

const RENEWAL_GAP: Duration = Duration::from_millis(500);

pub struct Owners {
    reserved: Database,
    holders: Arc<Holders>,
    claims: Grouped<Claiming>,
    peers: tokio::sync::Mutex<Peers>,
}

impl Owners {
    pub fn new(database: &Database, server_id: &str) -> Self {
        let (claims, peers) = Default::default();
        Self { reserved: database.reserved(), holders: Holders::new(database, server_id).into(), claims, peers }
    }

    pub async fn keep_renewing(&self) {
        loop {
            tokio::time::sleep(RENEWAL_GAP).await;
            if let Some(holder) = self.holders.valid()
                && let Err(error) =
                    holder.renew(&self.reserved).await.and(holder.release_unwanted(&self.reserved).await)
            {
                tracing::debug!(%error, "leases were not renewed");
            }
        }
    }

    /// Gives up every lease at once.
    pub async fn leave(&self) -> Result<()> {
        let Some(holder) = self.holders.own.lock().take() else { return Ok(()) };
        holder.end();
        let delete = format!("DELETE FROM {{schema}}.holders WHERE id = $1 RETURNING {UNSYNCED}");
        self.reserved.query(&delete, &[&holder.id]).await.map(drop)
    }
}

#[async_trait]
impl Coordinator for Owners {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        self.peers.lock().await.announce(&self.reserved, me, subscriptions).await
    }

    async fn unchanged(&self, me: &str) -> Result<Unchanged> {
        within_patience(async {
            let peers = self.peers.lock().await.renew(&self.reserved, me).await?;
            Ok(Unchanged { peers, leases: self.holders.are_unchanged(me).await? })
        })
        .await
    }

    async fn claim(&self, subscription: &str, me: &str) -> Result<Claim> {
        let claiming = Claiming { holders: self.holders.clone(), subscription: subscription.into(), me: me.into() };
        within_patience(self.claims.call(claiming)).await
    }

    /// One statement's worth waits while another is under way.
    fn claims_at_once(&self) -> usize {
        2 * AT_ONCE
    }
}
