//! Leases. Each names a holder, and lasts as long as that is renewed: one write keeps any number of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::grouped::{Call, Grouped};
use crate::postgres::database::{Database, Sql, each, within_patience};
use crate::{Error, Lease, Result};

/// How long the database counts a holder or a server as alive, by its own clock.
pub const TERM_MICROS: i64 = 10_000_000;
/// How long a holder relies on a renewal: less, so that it has stopped before another can start.
const TRUSTED_FOR: Duration = Duration::from_secs(8);
/// A crash ends every holder anyway, so these commits wait for neither the disk nor a standby.
pub const UNSYNCED: &str = "set_config('synchronous_commit', 'off', true)";

/// How many leases one statement claims or releases.
pub const AT_ONCE: usize = 2000;

/// This server's row in `holders`. Once it has lapsed, the server makes another.
pub struct Holder {
    pub id: i64,
    run: i64,
    database: Database,
    trusted_until: Mutex<Option<Instant>>,
    /// Claims that nothing here relies on any more, and that the database may still have.
    unwanted: Mutex<Vec<(String, i64)>>,
    releases: Grouped<Release>,
}

impl Holder {
    pub fn new(database: Database, id: i64, run: i64, sent_at: Instant) -> Self {
        let (unwanted, releases) = Default::default();
        Self { id, run, database, trusted_until: Mutex::new(Some(sent_at + TRUSTED_FOR)), unwanted, releases }
    }

    pub fn is_valid(&self) -> bool {
        self.trusted_until.lock().is_some_and(|until| Instant::now() < until)
    }

    pub fn end(&self) {
        *self.trusted_until.lock() = None;
    }

    pub async fn renew(&self, database: &Database) -> Result<()> {
        let update = format!(
            "UPDATE {{schema}}.holders SET renewed_at = {{now}}
            WHERE id = $1 AND renewed_at > {{now}} - {TERM_MICROS} AND {{run}} = $2 RETURNING {UNSYNCED}"
        );
        let sent_at = Instant::now();
        let is_renewed = database.query_opt(&update, &[&self.id, &self.run]).await?.is_some();
        let mut until = self.trusted_until.lock();
        *until = (is_renewed && until.is_some_and(|until| Instant::now() < until)).then_some(sent_at + TRUSTED_FOR);
        Ok(())
    }

    pub async fn release_unwanted(&self, database: &Database) -> Result<()> {
        let claims = std::mem::take(&mut *self.unwanted.lock());
        if claims.is_empty() {
            return Ok(());
        }
        self.release(database, &claims).await.inspect_err(|_| self.unwanted.lock().extend(claims))
    }

    async fn release(&self, database: &Database, claims: &[(String, i64)]) -> Result<()> {
        let update = format!(
            "WITH released AS (UPDATE {{schema}}.leases SET holder = NULL
                WHERE subscription = ANY($2) AND token = ANY($3) AND holder = $1 RETURNING 1)
            UPDATE {{schema}}.holders SET releases = releases + 1 WHERE id = $1 AND EXISTS (SELECT FROM released)
            RETURNING {UNSYNCED}"
        );
        let (names, tokens) = (each(claims, |(name, _)| name.as_str()), each(claims, |(_, token)| *token));
        database.query(&update, &[&self.id, &names, &tokens]).await.map(drop)
    }
}

/// One attempt to take a subscription. Dropping it has the lease released, even if its answer never came.
pub struct ClaimAttempt {
    pub holder: Arc<Holder>,
    pub subscription: String,
    pub token: i64,
    pub is_over: AtomicBool,
}

impl Drop for ClaimAttempt {
    fn drop(&mut self) {
        // The leases of a holder that has lapsed go with it.
        if !*self.is_over.get_mut() && self.holder.is_valid() {
            self.holder.unwanted.lock().push((std::mem::take(&mut self.subscription), self.token));
        }
    }
}

/// If it fails or is dropped, the next renewal tries again.
struct Release(ClaimAttempt);

impl Call for Release {
    type Output = ();
    const GROUP_MAX: usize = AT_ONCE;

    async fn run(calls: Vec<Self>) -> Result<Vec<()>> {
        let (holder, claims) = (&calls[0].0.holder, each(&calls, |Self(it)| (it.subscription.clone(), it.token)));
        holder.release(&holder.database, &claims).await?;
        Ok(each(&calls, |Self(attempt)| attempt.is_over.store(true, Ordering::Relaxed)))
    }
}

pub struct PostgresLease {
    pub attempt: ClaimAttempt,
    pub epoch: u64,
    pub control: Mutex<Option<String>>,
}

#[async_trait]
impl Lease for PostgresLease {
    fn is_valid(&self) -> bool {
        !self.attempt.is_over.load(Ordering::Relaxed) && self.attempt.holder.is_valid()
    }

    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn control(&self) -> Option<String> {
        self.control.lock().clone()
    }

    async fn save_control(&self, control: Option<String>) -> Result<()> {
        let ClaimAttempt { holder, subscription, token, .. } = &self.attempt;
        let update =
            "UPDATE {schema}.leases SET control = $3 WHERE subscription = $1 AND token = $2 AND holder IS NOT NULL
            RETURNING set_config('synchronous_commit', 'on', true)";
        let bytes = control.as_deref().map(str::as_bytes);
        if !self.is_valid() || holder.database.query(update, &[subscription, token, &bytes]).await?.is_empty() {
            return Err(Error::Fenced);
        }
        *self.control.lock() = control;
        Ok(())
    }

    async fn release(&self) {
        let ClaimAttempt { holder, subscription, token, is_over } = &self.attempt;
        is_over.store(true, Ordering::Relaxed);
        let attempt = ClaimAttempt {
            holder: holder.clone(),
            subscription: subscription.clone(),
            token: *token,
            is_over: false.into(),
        };
        let _ = within_patience(holder.releases.call(Release(attempt))).await;
    }
}
