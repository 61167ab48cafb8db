//! Starting and stopping the back end's tasks.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::settings::{BackendSettings, PostgresParameters};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::database::Database;
use super::log::Logs;
use super::owners::Owners;
use super::shared::Shared;
use super::topic::PostgresTopic;
use super::upkeep::Upkeep;
use super::watcher::Watcher;
use super::writer::Writer;
use crate::{Error, Result};

/// How long a server that stops tries to give up its leases.
const LEAVE_WAIT: Duration = Duration::from_secs(1);

/// Clones share one back end. It runs until it is closed, or dropped along with all its topics.
#[derive(Clone)]
pub struct Postgres {
    pub(super) shared: Arc<Shared>,
    pub(super) owners: Arc<Owners>,
    writer: Writer,
    closing: CancellationToken,
    running: Arc<DropGuard>,
}

impl Postgres {
    /// Never waits for the database. Leases that were taken under the same `server_id`, unless it is empty, are those
    /// of an earlier run of this server. Needs a tokio runtime.
    pub fn connect(settings: &BackendSettings, server_id: &str) -> Result<Self> {
        let mut parameters = PostgresParameters::from_settings(settings).map_err(Error::Invalid)?;
        parameters.fill_from(|name| std::env::var(name).ok()).map_err(Error::Invalid)?;
        let database = Database::new(&parameters)?;
        let (owners, shared) = (Arc::new(Owners::new(&database, server_id)), Arc::new(Shared::new(database)));
        let ((writer, writing), closing) = (Writer::new(), CancellationToken::new());
        let running = Arc::new(closing.clone().drop_guard());
        let backend = Self { shared, owners: owners.clone(), writer, closing, running };
        let [for_writer, for_watcher, for_upkeep] = [(); 3].map(|()| backend.shared.clone());
        backend.spawn(async move { writing.run(&for_writer).await });
        backend.spawn(async move { Watcher::new(&for_watcher).run().await });
        backend.spawn(async move { Upkeep::new(&for_upkeep).run().await });
        backend.spawn(async move { owners.keep_renewing().await });
        Ok(backend)
    }

    /// Connects, and makes or migrates the schema. [`Error::Invalid`] is a fault that waiting will not fix, and
    /// [`Error::Store`] a schema that this version is too old for.
    pub async fn check(&self) -> Result<()> {
        self.database().check().await
    }

    pub(super) fn database(&self) -> &Database {
        &self.shared.database
    }

    pub(super) fn logs(&self) -> &Logs {
        &self.shared.logs
    }

    pub(super) fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closing().clone().run_until_cancelled_owned(task));
    }

    pub(super) fn topic(&self, name: &str) -> PostgresTopic {
        let (shared, writer) = (self.shared.clone(), self.writer.clone());
        PostgresTopic {
            shared,
            writer,
            log: self.logs().get(name),
            groups: Default::default(),
            _running: self.running.clone(),
        }
    }

    pub(super) async fn stop(&self) {
        self.closing.cancel();
        if !matches!(tokio::time::timeout(LEAVE_WAIT, self.owners.leave()).await, Ok(Ok(()))) {
            tracing::debug!("this server's leases are left to run out");
        }
        self.database().close();
    }
}
