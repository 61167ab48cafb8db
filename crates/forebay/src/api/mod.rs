//! The methods of [`Forebay`], a file for each kind of caller.

mod auditing;
mod consuming;
mod dead_letters;
mod declaring;
mod history;
mod listing;
#[cfg(feature = "postgres")]
mod migrating;
mod operating;
mod publishing;
mod receiving;
mod reloading;
mod repairing;
mod searching;
mod secrets;
mod start;
mod status;
mod test_delivery;
mod trace;
mod warnings;
mod workload;

use std::path::Path;
use std::sync::Arc;

use serde_json::json;

pub use self::listing::{SubscriptionPage, SubscriptionQuery};
use self::start::Parts;
use crate::audit::LIBRARY_ACTOR;
use crate::{Action, Actor, Config, Error, LIST_MAX, Options, Result};

/// A running Forebay; cheap to clone. It needs a tokio runtime, with time and I/O enabled.
///
/// End it with [`shutdown`](Self::shutdown). Dropping the last handle is as safe as a crash: nothing confirmed is lost,
/// and what was in flight is delivered again.
#[derive(Clone)]
pub struct Forebay {
    parts: Arc<Parts>,
    actor: Arc<Actor>,
}

impl Forebay {
    /// Starts on the embedded store in `data_dir`, with nothing declared.
    pub async fn open(data_dir: impl AsRef<Path>) -> Result<Self> {
        Self::start(Options::new(data_dir.as_ref())).await
    }

    /// Opens the data directory and takes up every subscription. It does not wait for brokers. If a shared store
    /// does not answer, calls are [`Error::Unavailable`] until it does.
    pub async fn start(options: Options) -> Result<Self> {
        Ok(Self { parts: Arc::new(Parts::start(options).await?), actor: Arc::new(Actor::new(LIBRARY_ACTOR)) })
    }

    /// Takes up at once what other servers have changed in a shared store. That otherwise takes up to 2 s.
    pub async fn catch_up(&self) -> Result<()> {
        self.parts.catch_up.now().await
    }

    pub fn config(&self) -> Arc<Config> {
        self.parts.config.get()
    }

    /// The bytes of `max_memory` that subscriptions are using for their events.
    pub fn delivery_memory(&self) -> u64 {
        self.parts.memory.used()
    }

    /// Stops handing out events and answers waiting pulls. Publishes, acks and status go on.
    pub fn drain(&self) {
        self.parts.subscriptions.drain();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let forebay = self.clone();
            runtime.spawn(async move { forebay.record_action(Action::Drain, None, json!({})).await });
        }
    }

    /// As [`drain`](Self::drain), and waits until the audit has it.
    pub async fn drain_and_record(&self) -> Result<()> {
        self.parts.subscriptions.drain();
        self.to_the_end(|forebay| async move { forebay.record_action(Action::Drain, None, json!({})).await }).await
    }

    /// Drains, and waits until nothing is in flight or `shutdown_grace` has passed since the drain began.
    pub async fn quiesce(&self) {
        self.parts.subscriptions.quiesce(&self.parts.scheduler, self.config().engine.shutdown_grace).await;
    }

    /// Drains, lets deliveries in flight finish within `shutdown_grace`, records their outcomes and closes the store.
    pub async fn shutdown(&self) {
        self.quiesce().await;
        self.parts.survey_task.abort();
        self.parts.repair_task.abort();
        self.parts.sequencers.stop().await;
        self.parts.reconciler.stop().await;
    }

    /// Writes a consistent copy of the embedded store to a new file. To restore it, put it in an empty data directory
    /// as `forebay.db`. With a shared store it is refused, unless a topic is on the embedded one.
    pub async fn backup(&self, to: &Path) -> Result<()> {
        let config = self.config();
        if let Some(store) = config.backends.get(&config.engine.store)
            && !self.parts.topics.all().iter().any(|topic| topic.kind.is_local())
        {
            let kind = store.kind;
            return Err(Error::Conflict(format!(
                "a backup copies the embedded store, and this server's store is {kind}; back that up with its own tools"
            )));
        }
        self.parts.embedded.backup(to).await?;
        self.record_action(Action::Backup, None, json!({})).await
    }
}

fn check_count(what: &str, count: usize) -> Result<()> {
    match count {
        0..=LIST_MAX => Ok(()),
        _ => Err(Error::TooLarge(format!("{count} {what} are more than the limit of {LIST_MAX}"))),
    }
}

fn check_limit(name: &str, limit: usize) -> Result<()> {
    match limit {
        1..=LIST_MAX => Ok(()),
        _ => Err(Error::Malformed(format!("{name} must be from 1 to {LIST_MAX}, not {limit}"))),
    }
}
