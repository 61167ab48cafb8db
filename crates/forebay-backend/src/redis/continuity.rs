//! Noticing that Redis has lost data: it came back empty, or from an older copy.
//!
//! The database has a random origin, and a count that every server raises each second. Either loss shows in them.

use std::time::{Duration, Instant};

use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;
use serde_json::json;

use super::connection::ManagedConnection;
use super::{keys, scripts};
use crate::Result;

/// How long a loss stays a finding.
const REPORTED_FOR: Duration = Duration::from_secs(600);

pub struct Continuity {
    connection: ManagedConnection,
    known: Mutex<Known>,
}

#[derive(Clone, Default)]
struct Known {
    origin: Option<String>,
    count: u64,
    losses: u64,
    lost_at: Option<Instant>,
}

impl Continuity {
    pub fn new(connection: ManagedConnection) -> Self {
        Self { connection, known: Mutex::default() }
    }

    /// How many times a check has found a loss.
    pub fn losses(&self) -> u64 {
        self.known.lock().losses
    }

    /// A check that `counts` is a write.
    pub async fn check(&self, counts: bool) -> Result<()> {
        let sent = self.known.lock().clone();
        let request = json!({ "origin": sent.origin, "count": sent.count, "fresh_origin": keys::unique_name(), "counts": counts });
        let call = scripts::call(&scripts::CONTINUITY, &[keys::continuity()], request);
        let (origin, count, has_lost): (String, u64, bool) = self.connection.run(&call).await?;
        let mut known = self.known.lock();
        if known.losses != sent.losses {
            // Another check has found a loss meanwhile, and this answer may be from before it.
        } else if has_lost {
            tracing::warn!("Redis has come back without some or all of its data");
            *known = Known { origin: Some(origin), count, losses: sent.losses + 1, lost_at: Some(Instant::now()) };
        } else if known.origin.get_or_insert_with(|| origin.clone()) == &origin {
            known.count = known.count.max(count);
        }
        Ok(())
    }

    /// For a loss that a subscription has found, of writes made since the last check.
    pub fn report_loss(&self) {
        self.known.lock().lost_at = Some(Instant::now());
    }

    pub fn hazard(&self) -> Option<Hazard> {
        self.known.lock().lost_at.filter(|at| at.elapsed() < REPORTED_FOR).map(|_| Hazard {
            why:
                "In the last ten minutes Redis came back without some or all of its data, as after FLUSHDB, a restart \
                  without persistence, or a failover. What Forebay had not seen cannot be counted, so the ledgers are \
                  not exact."
                    .into(),
            fix: "Publish again what was sent just before. Set appendonly to yes and appendfsync to always, and keep \
                  events that must survive a failover on another back end."
                .into(),
        })
    }
}
