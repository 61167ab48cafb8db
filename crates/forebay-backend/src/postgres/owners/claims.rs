//! Taking leases, many in one statement.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;

use super::lease::{AT_ONCE, ClaimAttempt, Holder, PostgresLease, UNSYNCED};
use super::others::{Claimant, Others, PROCESS};
use crate::grouped::Call;
use crate::postgres::database::{Columns, Database, Sql, each};
use crate::postgres::log::unique_number;
use crate::{Claim, Result};

/// This server's holder, and what it knows of the others.
pub struct Holders {
    database: Database,
    reserved: Database,
    server_id: String,
    pub own: Mutex<Option<Arc<Holder>>>,
    /// Also held while a holder is made.
    others: tokio::sync::Mutex<Others>,
    /// Its holder, whether that was valid, and the others' count of changes, when [`Self::are_unchanged`] was last answered.
    last_seen: Mutex<(i64, bool, u64)>,
}

impl Holders {
    pub fn new(database: &Database, server_id: &str) -> Self {
        let (own, others, last_seen) = Default::default();
        let (database, reserved, server_id) = (database.clone(), database.reserved(), server_id.into());
        Self { database, reserved, server_id, own, others, last_seen }
    }

    pub fn valid(&self) -> Option<Arc<Holder>> {
        self.own.lock().clone().filter(|holder| holder.is_valid())
    }

    /// As [`Unchanged::leases`](forebay_core::ownership::Unchanged::leases).
    pub async fn are_unchanged(&self, me: &str) -> Result<bool> {
        let mut others = self.others.lock().await;
        // A server that has never claimed has no lease, and waits for none.
        let Some(holder) = self.own.lock().clone() else { return Ok(true) };
        others.refresh(&self.reserved, &Claimant { holder: holder.id, url: me, server_id: &self.server_id }).await?;
        let seen = (holder.id, holder.is_valid(), others.changes());
        Ok(std::mem::replace(&mut *self.last_seen.lock(), seen) == seen)
    }

    /// It takes the place of the one that has lapsed, whose leases need not run out first.
    async fn new_holder(&self, me: &str) -> Result<Arc<Holder>> {
        let insert = format!(
            "WITH lapsed AS (DELETE FROM {{schema}}.holders WHERE id = $4)
            INSERT INTO {{schema}}.holders (id, renewed_at, url, server_id, process) VALUES ($1, {{now}}, $2, $3, $5)
            RETURNING {{run}}, {UNSYNCED}"
        );
        let (id, lapsed, sent_at) = (unique_number(), self.own.lock().as_ref().map(|holder| holder.id), Instant::now());
        let run =
            self.reserved.query_one(&insert, &[&id, &me, &self.server_id, &lapsed, &*PROCESS]).await?.column(0)?;
        let holder = Arc::new(Holder::new(self.database.clone(), id, run, sent_at));
        *self.own.lock() = Some(holder.clone());
        Ok(holder)
    }

    async fn claim(&self, subscriptions: &[&str], me: &str) -> Result<Vec<Claim>> {
        let mut others = self.others.lock().await;
        let holder = match self.valid() {
            Some(holder) => holder,
            None => self.new_holder(me).await?,
        };
        others.refresh(&self.reserved, &Claimant { holder: holder.id, url: me, server_id: &self.server_id }).await?;
        let known = each(subscriptions, |name| others.holder_of(name));
        drop(others);
        let unknown = subscriptions.iter().zip(&known).filter(|(_, url)| url.is_none()).map(|(name, _)| *name);
        let mut answers = self.ask(&holder, Vec::from_iter(unknown)).await?.into_iter();
        let answer = |url: Option<String>| url.is_none().then(|| answers.next()).flatten().unwrap_or(Claim::Held(url));
        Ok(known.into_iter().map(answer).collect())
    }

    async fn ask(&self, holder: &Arc<Holder>, names: Vec<&str>) -> Result<Vec<Claim>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        holder.release_unwanted(&self.database).await?;
        // A lease must be as this statement's snapshot has it, which may not show a holder that is newer. An epoch
        // that is at least the time rises even if a failover has undone the last. Every server locks in one order.
        let claim = format!(
            "WITH seen AS (SELECT name, $3 + number - 1 AS token, old.token AS was, old.holder,
                    (SELECT url FROM {{schema}}.holders WHERE id = old.holder)
                FROM unnest($1) WITH ORDINALITY wanted(name, number) LEFT JOIN LATERAL
                (SELECT token, holder FROM {{schema}}.leases WHERE subscription = wanted.name LIMIT 1) old ON true),
            claimed AS (INSERT INTO {{schema}}.leases AS old (subscription, holder, token, epoch)
                SELECT DISTINCT ON (1) name COLLATE \"C\", $2, token, (SELECT {{now}}) FROM seen WHERE url IS NULL ORDER BY 1
                ON CONFLICT (subscription) DO UPDATE
                SET holder = $2, token = excluded.token, epoch = greatest(old.epoch + 1, excluded.epoch)
                WHERE old.token IN (SELECT was FROM seen) RETURNING token, epoch, control)
            SELECT token - $3, epoch, control, NULL::bigint, NULL::text, NULL::text FROM claimed
            UNION ALL SELECT token - $3, NULL, NULL, holder, url, NULL FROM seen WHERE url IS NOT NULL
            UNION ALL SELECT NULL, NULL, NULL, NULL, NULL, {UNSYNCED}"
        );
        let first_token = unique_number();
        let attempt = |(name, token): (&&str, i64)| {
            Some(ClaimAttempt { holder: holder.clone(), subscription: (*name).into(), token, is_over: false.into() })
        };
        let mut attempts = Vec::from_iter(names.iter().zip(first_token..).map(attempt));
        let (mut claims, mut held) = (each(&names, |_| Claim::Held(None)), Vec::new());
        for row in self.database.query(&claim, &[&names, &holder.id, &first_token]).await? {
            let Some(index) = row.column::<Option<i64>>(0)?.map(|index| index as usize) else { continue };
            let Some((claim, attempt)) = claims.get_mut(index).zip(attempts.get_mut(index)) else { continue };
            if let Some(epoch) = row.column::<Option<i64>>(1)?
                && let Some(attempt) = attempt.take()
            {
                let control = row.column::<Option<&[u8]>>(2)?.map(|text| String::from_utf8_lossy(text).into_owned());
                *claim = Claim::Owned(Arc::new(PostgresLease {
                    attempt,
                    epoch: epoch.cast_unsigned(),
                    control: control.into(),
                }));
            } else {
                *claim = Claim::Held(row.column(4)?);
                held.push((row.column(3)?, names[index]));
            }
        }
        attempts.iter().flatten().for_each(|refused| refused.is_over.store(true, Ordering::Relaxed));
        if !held.is_empty() {
            let mut others = self.others.lock().await;
            held.into_iter().for_each(|(holder, name)| others.note(holder, name));
        }
        Ok(claims)
    }
}

pub struct Claiming {
    pub holders: Arc<Holders>,
    pub subscription: String,
    pub me: String,
}

impl Call for Claiming {
    type Output = Claim;
    const GROUP_MAX: usize = AT_ONCE;

    async fn run(calls: Vec<Self>) -> Result<Vec<Claim>> {
        calls[0].holders.claim(&each(&calls, |call| call.subscription.as_str()), &calls[0].me).await
    }
}
