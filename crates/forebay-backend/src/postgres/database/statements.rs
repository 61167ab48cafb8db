//! Running statements, alone or in a transaction. Each is sent whole, with its types, in one round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::PostgresParameters;
use futures_util::future::join3;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};

use super::connector::Connector;
use super::errors::{as_outage, timed_out};
use super::pool::{Pool, Pooled};
use super::values::{Columns, Params};
use crate::Result;
use crate::error::damaged;

const POOL_SIZE: u32 = 10;
/// Kept for leases and for following the logs, which must not queue behind deliveries.
const RESERVED: usize = 2;
const PATIENCE: Duration = Duration::from_secs(8);

/// The idle limit frees the locks of a server that is paused or cut off.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT set_config('synchronous_commit', 'on', true),
    set_config('idle_in_transaction_session_timeout', '5000', true), set_config('statement_timeout', '7500', true),
    set_config('jit', 'off', true)";

/// Whatever locks a table waits this long at most, since everyone else then waits behind it.
const LOCK_WAIT_MILLIS: u32 = 50;

/// A dump that has its snapshot, and not yet its locks, would find a truncated table empty.
const IS_BEING_DUMPED: &str =
    "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_dump')";

/// In `sql`, `{schema}` is the schema, `{now}` the database's clock, and `{run}` a number that changes when commits
/// may have been undone.
#[async_trait]
pub trait Sql: Sync {
    async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>>;

    /// Says how many rows it changed.
    async fn execute(&self, sql: &str, params: Params<'_>) -> Result<u64>;

    async fn query_opt(&self, sql: &str, params: Params<'_>) -> Result<Option<Row>> {
        Ok(self.query(sql, params).await?.into_iter().next())
    }

    async fn query_one(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.query_opt(sql, params).await?.ok_or_else(|| damaged("a row that Forebay needs is missing"))
    }
}

/// Bounds a call that may first wait for those of others.
pub async fn within_patience<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(Duration::from_millis(9500), call).await.map_err(|_| timed_out())?
}

fn typed<'a>(params: Params<'a>) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    params.iter().map(|param| (*param as &(dyn ToSql + Sync), param.sql_type())).collect()
}

/// Each statement is a transaction of its own. Clones share the connections.
#[derive(Clone)]
pub struct Database {
    pool: Arc<Pool>,
    permits: Arc<Semaphore>,
    reserved: Arc<Semaphore>,
}

impl Database {
    pub fn new(parameters: &PostgresParameters) -> Result<Self> {
        let size = parameters.number("pool_size").unwrap_or(POOL_SIZE) as usize;
        let [permits, reserved] = [size - RESERVED, RESERVED].map(|count| Arc::new(Semaphore::new(count)));
        Ok(Self { pool: Arc::new(Pool::new(Connector::new(parameters)?)), permits, reserved })
    }

    pub fn set_password(&self, password: &forebay_core::settings::Secret) {
        *self.pool.connector.new_password.lock() = Some(password.clone());
    }

    /// The same database, through the reserved connections.
    pub fn reserved(&self) -> Self {
        Self { permits: self.reserved.clone(), ..self.clone() }
    }

    pub fn close(&self) {
        self.permits.close();
        self.reserved.close();
        self.pool.drop_connections();
    }

    /// Gives [`crate::Error::Invalid`] for a fault that waiting will not fix.
    pub async fn check(&self) -> Result<()> {
        let (pooled, deadline) = self.get().await?;
        let sql = pooled.expand(
            "SELECT {run}, (SELECT min(privilege || ' on the table ' || relname)
                FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE']) privilege
                WHERE relnamespace = '{schema}'::regnamespace
                AND CASE WHEN relkind IN ('r', 'p') THEN NOT has_table_privilege(oid, privilege) END)",
        );
        let row = pooled.call(deadline, pooled.client().query_typed_one(&sql, &[])).await?;
        row.column::<Option<&str>>(1)?.map_or(Ok(()), |missing| Err(self.pool.names().lacks_privilege(missing)))
    }

    pub async fn is_being_dumped(&self) -> Result<bool> {
        self.query_one(IS_BEING_DUMPED, &[]).await?.column(0)
    }

    pub async fn begin(&self) -> Result<Transaction> {
        let (pooled, deadline) = self.get().await.map_err(as_outage)?;
        pooled.is_unfit.store(true, Relaxed);
        pooled.call(deadline, pooled.client().batch_execute(BEGIN)).await.map_err(as_outage)?;
        Ok(Transaction { pooled: Some(pooled), patience_millis: (PATIENCE.as_millis() as u64).into() })
    }

    async fn get(&self) -> Result<(Pooled, Instant)> {
        let deadline = Instant::now() + PATIENCE;
        Ok((self.pool.get(&self.permits, deadline).await?, deadline))
    }
}

/// A stricter isolation would fail on a concurrent update, and find a rewritten table empty.
async fn read_committed<T>(
    pooled: &Pooled,
    deadline: Instant,
    statement: impl Future<Output = Result<T>>,
) -> Result<T> {
    if !pooled.needs_begin() {
        return statement.await.map_err(as_outage);
    }
    let run = |sql| pooled.call(deadline, pooled.client().batch_execute(sql));
    let (began, outcome, ended) = join3(run("BEGIN ISOLATION LEVEL READ COMMITTED"), statement, run("COMMIT")).await;
    began.and(outcome).and_then(|output| ended.map(|()| output)).map_err(as_outage)
}

#[async_trait]
impl Sql for Database {
    async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let (pooled, deadline) = self.get().await.map_err(as_outage)?;
        let (sql, params) = (pooled.expand(sql), typed(params));
        read_committed(&pooled, deadline, pooled.call(deadline, pooled.client().query_typed(&sql, &params))).await
    }

    async fn execute(&self, sql: &str, params: Params<'_>) -> Result<u64> {
        let (pooled, deadline) = self.get().await.map_err(as_outage)?;
        let (sql, params) = (pooled.expand(sql), typed(params));
        read_committed(&pooled, deadline, pooled.call(deadline, pooled.client().execute_typed(&sql, &params))).await
    }
}

/// READ COMMITTED, with a synchronous commit. Dropping it rolls it back. Statements that are awaited together share a
/// round trip, in the order in which they are first polled.
pub struct Transaction {
    pooled: Option<Pooled>,
    patience_millis: AtomicU64,
}

impl Transaction {
    fn parts(&self) -> (&Pooled, Instant) {
        let patience = Duration::from_millis(self.patience_millis.load(Relaxed));
        (self.pooled.as_ref().expect("it is only taken on drop"), Instant::now() + patience)
    }

    /// Statements without parameters.
    pub async fn batch(&self, sql: &str) -> Result<()> {
        let (pooled, deadline) = self.parts();
        pooled.call(deadline, pooled.client().batch_execute(&pooled.expand(sql))).await.map_err(as_outage)
    }

    /// For work that is known to be long: how long a statement may take.
    pub async fn set_patience(&self, patience: Duration) -> Result<()> {
        let millis = patience.as_millis().min(i32::MAX as u128) as u64;
        self.patience_millis.store(millis, Relaxed);
        self.batch(&format!("SET LOCAL statement_timeout = {millis}")).await
    }

    /// Takes a table from everyone else, unless that means waiting. After `false` the transaction can only be dropped.
    pub async fn try_lock(&self, table: &str) -> Result<bool> {
        let (pooled, deadline) = self.parts();
        let sql = format!("SET LOCAL lock_timeout = {LOCK_WAIT_MILLIS}; LOCK TABLE {table} IN ACCESS EXCLUSIVE MODE");
        match pooled.run(deadline, pooled.client().batch_execute(&pooled.expand(&sql))).await? {
            Ok(()) => Ok(true),
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(false),
            Err(error) => Err(as_outage(pooled.explain(&error))),
        }
    }

    pub async fn commit(self) -> Result<()> {
        // After a failed statement, COMMIT alone would roll back and report no error.
        self.batch("SELECT; COMMIT").await?;
        self.parts().0.is_unfit.store(false, Relaxed);
        Ok(())
    }

    /// Commits a transaction that has truncated a table and changed nothing that matters, unless a dump has begun.
    pub async fn commit_truncation(self) -> Result<bool> {
        self.batch("SET LOCAL synchronous_commit = local").await?;
        if self.query_one(IS_BEING_DUMPED, &[]).await?.column(0)? {
            return Ok(false);
        }
        self.commit().await.map(|()| true)
    }
}

#[async_trait]
impl Sql for Transaction {
    async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let (pooled, deadline) = self.parts();
        pooled.call(deadline, pooled.client().query_typed(&pooled.expand(sql), &typed(params))).await.map_err(as_outage)
    }

    async fn execute(&self, sql: &str, params: Params<'_>) -> Result<u64> {
        let (pooled, deadline) = self.parts();
        pooled
            .call(deadline, pooled.client().execute_typed(&pooled.expand(sql), &typed(params)))
            .await
            .map_err(as_outage)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // Closing the connection also rolls back, but costs a new one.
        if let Some(pooled) = self.pooled.take().filter(|pooled| pooled.is_unfit.load(Relaxed))
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                let ended = pooled.call(Instant::now() + PATIENCE, pooled.client().batch_execute("ROLLBACK")).await;
                pooled.is_unfit.store(ended.is_err(), Relaxed);
            });
        }
    }
}
