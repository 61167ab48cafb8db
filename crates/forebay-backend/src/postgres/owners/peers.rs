//! The servers that have announced themselves. A list of subscriptions is sent and read only when it has changed.

use std::collections::HashMap;

use super::lease::{TERM_MICROS, UNSYNCED};
use crate::postgres::database::{Columns, Database, Sql};
use crate::postgres::log::unique_number;
use crate::{Peer, Result};

/// Each server's subscriptions with their version, by its URL.
#[derive(Default)]
pub struct Peers(HashMap<String, (i64, Vec<String>)>);

impl Peers {
    /// Says that this server is alive with the list that it last announced. True if [`Self::announce`] would now answer
    /// as it last did.
    pub async fn renew(&self, database: &Database, me: &str) -> Result<bool> {
        let Some((version, _)) = self.0.get(me) else { return Ok(false) };
        let renew = format!(
            "WITH mine AS (UPDATE {{schema}}.servers SET seen_at = {{now}} WHERE url = $1 AND version = $2
                RETURNING url, version, {UNSYNCED})
            SELECT url, version FROM mine UNION ALL
            SELECT url, version FROM {{schema}}.servers WHERE url <> $1 AND seen_at > {{now}} - {TERM_MICROS}"
        );
        let rows = database.query(&renew, &[&me, version]).await?;
        let is_known = |row: &tokio_postgres::Row| {
            row.column::<&str>(0)
                .ok()
                .and_then(|url| self.0.get(url))
                .is_some_and(|(known, _)| row.column(1) == Ok(*known))
        };
        Ok(rows.len() == self.0.len() && rows.iter().all(is_known))
    }

    pub async fn announce(&mut self, database: &Database, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        let list = format!(
            "SELECT url, version, CASE WHEN version <> ALL($2) THEN subscriptions END FROM {{schema}}.servers
                WHERE url <> $1 AND seen_at > {{now}} - {TERM_MICROS}
            UNION ALL SELECT $1, version, NULL FROM (SELECT version, {UNSYNCED} FROM mine OFFSET 0) mine"
        );
        let known = Vec::from_iter(self.0.values().map(|(version, _)| *version));
        let mut rows = Vec::new();
        if let Some((version, _)) = self.0.get(me).filter(|(_, announced)| announced == subscriptions) {
            let touch = "UPDATE {schema}.servers SET seen_at = {now} WHERE url = $1 AND version = $3 RETURNING version";
            rows = database.query(&format!("WITH mine AS ({touch}) {list}"), &[&me, &known, version]).await?;
        }
        if !rows.iter().any(|row| row.column(0) == Ok(me)) {
            let write = format!(
                "WITH gone AS (DELETE FROM {{schema}}.servers WHERE url IN (SELECT url FROM {{schema}}.servers
                    WHERE url <> $1 AND seen_at < {{now}} - {TERM_MICROS} FOR UPDATE SKIP LOCKED)),
                mine AS (INSERT INTO {{schema}}.servers (url, seen_at, version, subscriptions) VALUES ($1, {{now}}, $3, $4)
                    ON CONFLICT (url) DO UPDATE SET seen_at = excluded.seen_at, version = $3, subscriptions = $4
                    RETURNING version) {list}"
            );
            let version = unique_number();
            rows = database.query(&write, &[&me, &known, &version, &subscriptions]).await?;
            self.0.insert(me.into(), (version, subscriptions.into()));
        }
        let mut before = std::mem::take(&mut self.0);
        for row in rows {
            let url: String = row.column(0)?;
            let names = row.column::<Option<Vec<String>>>(2)?.or_else(|| Some(before.remove(&url)?.1));
            self.0.insert(url, (row.column(1)?, names.unwrap_or_default()));
        }
        Ok(self.0.iter().map(|(url, (_, names))| Peer { url: url.clone(), subscriptions: names.clone() }).collect())
    }
}
