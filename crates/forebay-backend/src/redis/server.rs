//! The connections to one Redis server, and the check of its health.

use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::ManagedConnection;
use super::continuity::Continuity;
use super::durability::Durability;
use super::owners::RedisCoordinator;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a back end's topics share. Leases, publishes and feeds have a connection each, so that a large batch on one
/// delays nothing on the others.
pub struct Server {
    pub feeds: ManagedConnection,
    pub continuity: Continuity,
    pub durability: Durability,
    pub owners: RedisCoordinator,
    pub problem: Mutex<Option<String>>,
    pub scratch: PathBuf,
    pub closing: CancellationToken,
}

impl Server {
    /// Also finds broken connections before a publish or a feed does.
    pub async fn keep_checking(&self) {
        loop {
            // The script also shows that the server is new enough, and that its ACL allows scripts.
            let (settings, scripts) = tokio::join!(self.durability.check(), self.continuity.check(true));
            *self.problem.lock() = settings.and(scripts).err().map(|error| error.to_string());
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}
