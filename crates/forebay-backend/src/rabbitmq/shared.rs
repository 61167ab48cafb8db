//! The connections and settings that all of one back end's topics and leases use.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection;
use super::notices::Notices;
use super::pool::ConnectionPool;
use super::publish::Publisher;

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Shared {
    /// Carries deliveries, acks and leases, so that a subscription loses them all at once. It never publishes, because
    /// a memory or disk alarm blocks a connection that does, and only acks can lift the alarm.
    pub consuming: ConnectionPool,
    pub publisher: Publisher,
    pub consumer_timeout: Duration,
    /// The most unacknowledged messages of one subscription on one topic.
    pub unacked_max: usize,
    pub scratch: PathBuf,
    pub problem: Mutex<Option<String>>,
    /// Queues and exchanges that can drop events.
    pub hazards: Notices,
    /// Subscriptions that `unacked_max` holds up.
    pub limits: Notices,
    pub closed: CancellationToken,
}

impl Shared {
    /// Runs `work` until it ends or the back end is closed.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    /// Keeps `problem` up to date.
    pub async fn watch(self: Arc<Self>) {
        loop {
            let checked = tokio::try_join!(self.consuming.first.get(), self.publisher.connections.first.get());
            *self.problem.lock() = match checked {
                Err(error) => Some(error.to_string()),
                Ok(_) => self.publisher.connections.is_blocked().then(|| connection::BLOCKED.to_owned()),
            };
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}
