//! A fixed number of connections. They carry no state, so a pooler may give each transaction another session.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::Client;
use tokio_postgres::error::{Severity, SqlState};

use super::connector::{Connection, Connector};
use super::errors::{NEWER_SCHEMA, Names, timed_out};
use super::values::Columns;
use crate::postgres::schema;
use crate::{Error, Result};

/// How long a failure to connect answers for those who come after it, so that an outage brings no flood of attempts.
const FAILURE_STANDS: Duration = Duration::from_millis(250);
const MIGRATION_WAIT: Duration = Duration::from_secs(8);

pub struct Pool {
    pub connector: Connector,
    idle: Mutex<Vec<Connection>>,
    /// Rises when every connection so far is suspect.
    generation: AtomicU64,
    last_failure: Mutex<Option<(Instant, Error)>>,
    is_migrated: AtomicBool,
    migrating: tokio::sync::Mutex<()>,
}

/// A connection on loan. One that is dropped in the middle of a statement is closed.
pub struct Pooled {
    pool: Arc<Pool>,
    connection: Option<Connection>,
    generation: u64,
    unanswered: AtomicUsize,
    /// Also set while a transaction is open.
    pub is_unfit: AtomicBool,
    permit: Option<OwnedSemaphorePermit>,
}

impl Pool {
    pub fn new(connector: Connector) -> Self {
        let (idle, generation, last_failure, is_migrated, migrating) = Default::default();
        Self { connector, idle, generation, last_failure, is_migrated, migrating }
    }

    pub fn names(&self) -> &Names {
        &self.connector.names
    }

    pub fn drop_connections(&self) {
        self.generation.fetch_add(1, Relaxed);
        self.idle.lock().clear();
    }

    /// A connection to the primary, where the schema is ready.
    pub async fn get(self: &Arc<Self>, permits: &Arc<Semaphore>, deadline: Instant) -> Result<Pooled> {
        let busy = |_| Error::Unavailable("no connection to PostgreSQL came free in time".into());
        let permit = timeout_at(deadline, permits.clone().acquire_owned()).await.map_err(busy)?;
        let permit = permit.map_err(|_| Error::Unavailable("the back end is closed".into()))?;
        let generation = self.generation.load(Relaxed);
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| !idle.client.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => timeout_at(deadline, Box::pin(self.connect())).await.map_err(|_| timed_out())??,
        };
        let (unanswered, is_unfit) = Default::default();
        let pooled = Pooled {
            pool: self.clone(),
            connection: Some(connection),
            generation,
            unanswered,
            is_unfit,
            permit: Some(permit),
        };
        if !self.is_migrated.load(Relaxed) {
            timeout_at(deadline, Box::pin(self.migrate(&pooled))).await.map_err(|_| timed_out())??;
        }
        Ok(pooled)
    }

    async fn connect(&self) -> Result<Connection> {
        self.check_recent_failure()?;
        self.connector.connect().await.inspect_err(|error| self.note_failure(error))
    }

    fn check_recent_failure(&self) -> Result<()> {
        match &*self.last_failure.lock() {
            Some((at, error)) if at.elapsed() < FAILURE_STANDS => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn note_failure(&self, error: &Error) {
        *self.last_failure.lock() = Some((Instant::now(), error.clone()));
    }

    async fn migrate(&self, pooled: &Pooled) -> Result<()> {
        let _turn = self.migrating.lock().await;
        if !self.is_migrated.load(Relaxed) {
            self.check_recent_failure()?;
            self.take_missing_steps(pooled).await.inspect_err(|error| self.note_failure(error))?;
            self.is_migrated.store(true, Relaxed);
        }
        Ok(())
    }

    /// With a schema that is up to date it only reads, so the role need not be able to create anything.
    async fn take_missing_steps(&self, pooled: &Pooled) -> Result<()> {
        let (names, deadline, client) = (self.names(), Instant::now() + MIGRATION_WAIT, pooled.client());
        let sql = "SELECT coalesce(max(version), 0)::bigint, coalesce(max(oldest_server), 0)::bigint FROM {schema}.migrations";
        let (version, oldest_server) =
            match pooled.run(deadline, client.query_typed_one(&pooled.expand(sql), &[])).await? {
                Ok(row) => (row.count(0)?, row.count(1)?),
                Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => (0, 0),
                Err(error) => return Err(names.querying(&error)),
            };
        if oldest_server > schema::VERSION as u64 {
            return Err(names.newer_schema());
        }
        if version < schema::VERSION as u64 {
            pooled.is_unfit.store(true, Relaxed);
            let script = schema::script(&names.schema);
            pooled.run(deadline, client.batch_execute(&script)).await?.map_err(|error| names.migrating(&error))?;
            pooled.is_unfit.store(false, Relaxed);
            tracing::info!(
                schema = names.schema,
                from = version,
                to = schema::VERSION,
                "migrated the schema in PostgreSQL"
            );
        }
        Ok(())
    }
}

type DriverResult<T> = std::result::Result<T, tokio_postgres::Error>;

impl Pooled {
    fn connection(&self) -> &Connection {
        self.connection.as_ref().expect("it is only taken on drop")
    }

    pub fn client(&self) -> &Client {
        &self.connection().client
    }

    pub fn needs_begin(&self) -> bool {
        self.connection().needs_begin
    }

    pub fn expand(&self, sql: &str) -> String {
        schema::expand(sql, &self.pool.names().schema)
    }

    /// Awaits a call of the client's, and learns from its failure which connections to give up.
    pub async fn run<T>(
        &self,
        deadline: Instant,
        call: impl Future<Output = DriverResult<T>>,
    ) -> Result<DriverResult<T>> {
        self.unanswered.fetch_add(1, Relaxed);
        let Ok(outcome) = timeout_at(deadline, call).await else {
            self.pool.drop_connections();
            return Err(timed_out());
        };
        self.unanswered.fetch_sub(1, Relaxed);
        if let Err(error) = &outcome {
            let is_lost = error.as_db_error().is_none_or(|refusal| refusal.parsed_severity() != Some(Severity::Error));
            match error.code() {
                Some(&SqlState::UNDEFINED_TABLE | &SqlState::INVALID_SCHEMA_NAME) => {
                    self.pool.is_migrated.store(false, Relaxed)
                }
                // From now on no statement gets a connection.
                Some(code) if code.code() == NEWER_SCHEMA => self.pool.is_migrated.store(false, Relaxed),
                Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => self.pool.drop_connections(),
                _ if is_lost => self.pool.drop_connections(),
                _ => {}
            }
        }
        Ok(outcome)
    }

    /// As [`Self::run`], with the failure as users see it.
    pub async fn call<T>(&self, deadline: Instant, call: impl Future<Output = DriverResult<T>>) -> Result<T> {
        self.run(deadline, call).await?.map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &tokio_postgres::Error) -> Error {
        self.pool.names().querying(error)
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        if *self.unanswered.get_mut() > 0 {
            let (pool, permit) = (self.pool.clone(), self.permit.take());
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(async move { (pool.connector.cancel(connection).await, permit) });
            }
        } else if !*self.is_unfit.get_mut() && self.generation == self.pool.generation.load(Relaxed) {
            self.pool.idle.lock().push(connection);
        }
    }
}
