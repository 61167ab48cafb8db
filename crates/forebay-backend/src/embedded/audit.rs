//! The audit's table.

use async_trait::async_trait;
use forebay_core::history::{AUDIT_RETENTION, AuditEntry, AuditQuery};
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

use super::Store;
use super::writer::{JobCost, Transaction};
use crate::error::damaged;
use crate::{AuditStore, Error, PAGE_BYTES_MAX, Page, Result};

/// Each new entry takes up to this many expired ones away, so no write is long.
const EXPIRED_PER_ENTRY: u32 = 100;

#[async_trait]
impl AuditStore for Store {
    async fn append_audit(&self, entries: Vec<AuditEntry>) -> Result<()> {
        let append =
            move |transaction: &mut Transaction<'_>| entries.iter().try_for_each(|entry| append(transaction.db, entry));
        self.0.writer.write(JobCost::SYNCED, append).await
    }

    async fn audit(&self, query: AuditQuery, limit: usize) -> Result<Page<AuditEntry>> {
        self.0.readers.read(move |db, _| list(db, query, limit)).await
    }
}

fn append(db: &Connection, entry: &AuditEntry) -> Result<()> {
    let (subject, json) =
        (entry.subject.as_deref().unwrap_or_default(), serde_json::to_string(entry).map_err(damaged)?);
    let row = (entry.at.as_micros(), subject, entry.action.as_str(), &entry.actor, json);
    db.prepare_cached("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)")?.execute(row)?;
    let expire = "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE at < ? LIMIT ?)";
    db.prepare_cached(expire)?.execute(((entry.at - AUDIT_RETENTION).as_micros(), EXPIRED_PER_ENTRY))?;
    Ok(())
}

fn list(db: &Connection, query: AuditQuery, limit: usize) -> Result<Page<AuditEntry>> {
    let before = query.after.map_or(Ok(i64::MAX), |after| after.parse()).map_err(|_| Error::bad_cursor())?;
    let with_the_server = |names: Vec<String>| serde_json::Value::from_iter(names.into_iter().chain([String::new()]));
    // The "+" keeps SQLite from the index by age, which would have it sort all that it finds.
    let conditions: [(&str, Option<Value>); 7] = [
        ("id < ?", Some(before.into())),
        ("subject = ?", query.subject.map(Value::from)),
        (
            "subject IN (SELECT value FROM json_each(?))",
            query.concerning.map(|names| with_the_server(names).to_string().into()),
        ),
        ("action = ?", query.action.map(|action| action.as_str().to_owned().into())),
        ("actor = ?", query.actor.map(Value::from)),
        ("+at >= ?", query.since.map(|time| time.as_micros().into())),
        ("+at <= ?", query.until.map(|time| time.as_micros().into())),
    ];
    let (tests, values): (Vec<_>, Vec<_>) =
        conditions.into_iter().filter_map(|(test, value)| Some((test, value?))).unzip();
    let mut select =
        db.prepare(&format!("SELECT id, entry FROM audit WHERE {} ORDER BY id DESC", tests.join(" AND ")))?;
    let mut rows = select.query(params_from_iter(values))?;
    let (mut items, mut bytes, mut last) = (Vec::new(), 0, before);
    while let Some(row) = rows.next()? {
        if items.len() >= limit || bytes >= PAGE_BYTES_MAX {
            return Ok(Page { items, next: Some(last.to_string()) });
        }
        let json: String = row.get(1)?;
        items.push(serde_json::from_str(&json).map_err(damaged)?);
        (bytes, last) = (bytes + json.len() as u64, row.get(0)?);
    }
    Ok(Page { items, next: None })
}
