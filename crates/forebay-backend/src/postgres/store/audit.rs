//! The audit's table.

use async_trait::async_trait;
use forebay_core::history::{AUDIT_RETENTION, AuditEntry, AuditQuery};
use forebay_core::time::Timestamp;

use crate::error::damaged;
use crate::postgres::backend::Postgres;
use crate::postgres::database::{Columns, Sql};
use crate::{AuditStore, Error, PAGE_BYTES_MAX, Page, Result};

/// Each new entry takes up to this many expired ones away, so no write is long.
const EXPIRED_PER_ENTRY: i64 = 100;
const ENTRIES_PER_READ: usize = 500;

const APPEND: &str = "
    WITH expired AS (
        DELETE FROM {schema}.audit
        WHERE id = ANY (ARRAY(SELECT id FROM {schema}.audit WHERE at < $6 LIMIT $7 FOR UPDATE SKIP LOCKED))
    )
    INSERT INTO {schema}.audit (at, subject, action, actor, entry) SELECT * FROM unnest($1, $2, $3, $4, $5)";

/// A statement is planned with its values, so a condition that is not asked for costs nothing.
const LIST: &str = "
    SELECT id, entry FROM {schema}.audit
    WHERE id < $1 AND ($2 IS NULL OR subject = $2) AND ($3 IS NULL OR subject = ANY ($3) OR subject = '')
        AND ($4 IS NULL OR action = $4) AND ($5 IS NULL OR actor = $5)
        AND ($6 IS NULL OR at >= $6) AND ($7 IS NULL OR at <= $7)
    ORDER BY id DESC LIMIT $8";

/// The entries are oldest first.
pub async fn append(db: &impl Sql, entries: &[AuditEntry]) -> Result<()> {
    let Some(last) = entries.last() else { return Ok(()) };
    let times: Vec<i64> = entries.iter().map(|entry| entry.at.as_micros()).collect();
    let subjects: Vec<&[u8]> =
        entries.iter().map(|entry| entry.subject.as_deref().unwrap_or_default().as_bytes()).collect();
    let actions: Vec<&str> = entries.iter().map(|entry| entry.action.as_str()).collect();
    let actors: Vec<&[u8]> = entries.iter().map(|entry| entry.actor.as_bytes()).collect();
    let json = entries.iter().map(|entry| serde_json::to_string(entry).map_err(damaged)).collect::<Result<Vec<_>>>()?;
    let (oldest, expired) = ((last.at - AUDIT_RETENTION).as_micros(), EXPIRED_PER_ENTRY * entries.len() as i64);
    db.execute(APPEND, &[&times, &subjects, &actions, &actors, &json, &oldest, &expired]).await.map(drop)
}

#[async_trait]
impl AuditStore for Postgres {
    async fn append_audit(&self, entries: Vec<AuditEntry>) -> Result<()> {
        append(self.database(), &entries).await
    }

    async fn audit(&self, query: AuditQuery, limit: usize) -> Result<Page<AuditEntry>> {
        let mut before: i64 =
            query.after.map_or(Ok(i64::MAX), |after| after.parse()).map_err(|_| Error::bad_cursor())?;
        let (subject, actor) = (query.subject.map(String::into_bytes), query.actor.map(String::into_bytes));
        let concerning: Option<Vec<Vec<u8>>> =
            query.concerning.map(|names| names.into_iter().map(String::into_bytes).collect());
        let action = query.action.map(|action| action.as_str());
        let (since, until) = (query.since.map(Timestamp::as_micros), query.until.map(Timestamp::as_micros));
        let (mut items, mut bytes) = (Vec::new(), 0);
        loop {
            let wanted = ENTRIES_PER_READ.min(limit - items.len()) as i64 + 1;
            let rows = (self.database())
                .query(LIST, &[&before, &subject, &concerning, &action, &actor, &since, &until, &wanted])
                .await?;
            for row in &rows {
                if items.len() >= limit || bytes >= PAGE_BYTES_MAX {
                    return Ok(Page { items, next: Some(before.to_string()) });
                }
                let json: String = row.column(1)?;
                items.push(serde_json::from_str(&json).map_err(damaged)?);
                (bytes, before) = (bytes + json.len() as u64, row.column(0)?);
            }
            if (rows.len() as i64) < wanted {
                return Ok(Page { items, next: None });
            }
        }
    }
}
