//! What this server remembers of a topic's subscriptions, to put them back if Redis loses its data.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::lag::UnfinishedStream;
use super::scripts;
use super::server::Server;
use crate::Result;

/// After this many surveys have reached Redis, a subscription that has not attached here has another owner.
const SURVEYS_REMEMBERED: u32 = 60;

/// A subscription's ledger when its attachment broke off, as `create_subscription.lua` takes it.
#[derive(Clone, Serialize)]
pub struct Remembered {
    pub revision: u64,
    /// As JSON.
    pub totals: String,
    /// Unfinished copies: redriven and replayed events.
    pub copies: u64,
    pub streams: Vec<UnfinishedStream>,
}

pub struct Recovery {
    /// How many of the server's losses have been dealt with. Locked while one is.
    losses: tokio::sync::Mutex<u64>,
    /// Forebay's groups, whichever server runs them.
    groups: Mutex<BTreeSet<String>>,
    /// By group, each with the surveys since.
    ledgers: Mutex<HashMap<String, (Remembered, u32)>>,
}

impl Recovery {
    pub fn new(server: &Server) -> Self {
        Self { losses: server.continuity.losses().into(), groups: Mutex::default(), ledgers: Mutex::default() }
    }

    /// If Redis has lost data, tells it which groups the topic had, so that no server takes one of them for new.
    pub async fn check(&self, server: &Server, keys: &[String]) -> Result<()> {
        server.continuity.check(false).await?;
        let mut dealt_with = self.losses.lock().await;
        let losses = server.continuity.losses();
        if *dealt_with != losses {
            let request = json!({ "groups": *self.groups.lock() });
            server.feeds.run::<()>(&scripts::call(&scripts::MARK_AFFECTED, keys, request)).await?;
            *dealt_with = losses;
        }
        Ok(())
    }

    /// Takes in the `groups` that a survey found.
    pub async fn follow(&self, server: &Server, keys: &[String], groups: BTreeSet<String>) -> Result<()> {
        let has_fewer = !self.groups.lock().is_subset(&groups);
        if has_fewer || *self.losses.lock().await != server.continuity.losses() {
            self.check(server, keys).await?;
        }
        *self.groups.lock() = groups;
        self.ledgers.lock().retain(|_, (_, surveys)| {
            *surveys += 1;
            *surveys < SURVEYS_REMEMBERED
        });
        Ok(())
    }

    pub fn add_group(&self, group: &str) {
        self.groups.lock().insert(group.into());
    }

    pub fn remove_group(&self, group: &str) {
        self.groups.lock().remove(group);
        self.forget_ledger(group);
    }

    pub fn ledger(&self, group: &str) -> Option<Remembered> {
        self.ledgers.lock().get(group).map(|(ledger, _)| ledger.clone())
    }

    pub fn remember_ledger(&self, group: &str, ledger: Remembered) {
        self.ledgers.lock().insert(group.into(), (ledger, 0));
    }

    pub fn forget_ledger(&self, group: &str) {
        self.ledgers.lock().remove(group);
    }
}
