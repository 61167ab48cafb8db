//! What the other servers hold. When any lease comes free, each server claims all that it lacks, and this answers most
//! of that.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::lease::TERM_MICROS;
use crate::Result;
use crate::postgres::database::{Columns, Database, Sql};
use crate::postgres::log::unique_number;

const FRESH_FOR: Duration = Duration::from_millis(250);
/// An earlier run at this server's URL has ended once it has missed its renewals for this long, and all through this
/// run. So two servers that were given one URL do not take each other's leases after a short stall.
const SILENT_MICROS: i64 = 1_500_000;

/// Two back ends of one process may name the same schema, and neither is an earlier run of the other.
pub static PROCESS: LazyLock<i64> = LazyLock::new(unique_number);

/// Who is claiming.
pub struct Claimant<'a> {
    pub holder: i64,
    pub url: &'a str,
    /// Empty if the server has none. No two running servers have the same.
    pub server_id: &'a str,
}

struct Other {
    url: String,
    releases: i64,
    /// It may hold more.
    subscriptions: HashSet<String>,
}

#[derive(Default)]
pub struct Others {
    by_holder: HashMap<i64, Other>,
    /// When the database was last asked, and its error if it gave one.
    asked: Option<(Instant, Result<()>)>,
    first_asked: Option<Instant>,
    changes: u64,
}

impl Others {
    /// Asks the database, unless it has just been asked.
    pub async fn refresh(&mut self, database: &Database, me: &Claimant<'_>) -> Result<()> {
        match &self.asked {
            Some((at, outcome)) if at.elapsed() < FRESH_FOR => outcome.clone(),
            _ => {
                let outcome = self.read(database, me).await;
                self.asked.insert((Instant::now(), outcome)).1.clone()
            }
        }
    }

    /// Rises whenever a lease that a claim found held may have come free.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The URL of the server that is known to hold this subscription.
    pub fn holder_of(&self, subscription: &str) -> Option<String> {
        self.by_holder.values().find(|other| other.subscriptions.contains(subscription)).map(|other| other.url.clone())
    }

    /// A claim has found the subscription with this holder.
    pub fn note(&mut self, holder: i64, subscription: &str) {
        match self.by_holder.get_mut(&holder) {
            Some(other) => _ = other.subscriptions.insert(subscription.into()),
            // It may be gone again before it is ever read.
            None => self.changes += 1,
        }
    }

    /// Deletes the holders that have ended, which frees their leases. Of the rest, it reads again the leases of those
    /// that are new or have released any.
    async fn read(&mut self, database: &Database, me: &Claimant<'_>) -> Result<()> {
        let running_micros = self.first_asked.get_or_insert_with(Instant::now).elapsed().as_micros() as i64;
        let silent_micros = running_micros.max(SILENT_MICROS);
        let select = format!(
            "WITH ended AS (DELETE FROM {{schema}}.holders WHERE id <> $1 AND (renewed_at <= {{now}} - {TERM_MICROS}
                OR (url = $2 OR server_id = nullif($3, '')) AND renewed_at <= {{now}} - {silent_micros}
                OR server_id = nullif($3, '') AND process <> $6) RETURNING id)
            SELECT id, url, releases, CASE WHEN (id, releases) NOT IN (SELECT * FROM unnest($4, $5))
                THEN ARRAY(SELECT subscription FROM {{schema}}.leases WHERE holder = holders.id) END
            FROM {{schema}}.holders WHERE id <> $1 AND id NOT IN (SELECT id FROM ended)"
        );
        let (ids, releases): (Vec<i64>, Vec<i64>) =
            self.by_holder.iter().map(|(id, other)| (*id, other.releases)).unzip();
        let rows = database.query(&select, &[&me.holder, &me.url, &me.server_id, &ids, &releases, &*PROCESS]).await?;
        let mut before = std::mem::take(&mut self.by_holder);
        for row in rows {
            let id = row.column(0)?;
            let subscriptions = match row.column::<Option<Vec<String>>>(3)? {
                Some(names) => names.into_iter().collect(),
                None => before.remove(&id).map(|other| other.subscriptions).unwrap_or_default(),
            };
            self.by_holder.insert(id, Other { url: row.column(1)?, releases: row.column(2)?, subscriptions });
        }
        // Those that are left have ended, or released some.
        self.changes += u64::from(!before.is_empty());
        Ok(())
    }
}
