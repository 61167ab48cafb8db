//! The audit of a shared store: a stream whose entries have one field, the whole entry as JSON.

use std::time::Duration;

use async_trait::async_trait;
use forebay_core::history::{AUDIT_RETENTION, AuditEntry, AuditQuery};

use super::connection::{ManagedConnection, from_json};
use super::keys;
use crate::error::damaged;
use crate::{AuditStore, Error, PAGE_BYTES_MAX, Page, Result};

const ENTRIES_PER_READ: usize = 500;
/// Redis numbers an entry by its own clock, which may be behind the one that stamped it.
const CLOCK_SLACK: Duration = Duration::from_secs(3600);

pub struct RedisAudit(pub ManagedConnection);

fn is_entry_id(text: &str) -> bool {
    text.split_once('-').is_some_and(|(millis, number)| {
        millis.parse::<u64>().is_ok_and(|millis| millis > 0) && number.parse::<u64>().is_ok()
    })
}

#[async_trait]
impl AuditStore for RedisAudit {
    async fn append_audit(&self, entries: Vec<AuditEntry>) -> Result<()> {
        let mut pipeline = redis::pipe();
        pipeline.atomic();
        for entry in &entries {
            let (json, oldest) = (serde_json::to_string(entry).map_err(damaged)?, entry.at - AUDIT_RETENTION);
            let add = pipeline.cmd("XADD").arg(keys::audit()).arg("MINID").arg("~").arg(oldest.as_millis());
            add.arg("*").arg("entry").arg(json).ignore();
        }
        self.0.pipeline(&pipeline).await
    }

    async fn audit(&self, query: AuditQuery, limit: usize) -> Result<Page<AuditEntry>> {
        if !query.after.as_deref().is_none_or(is_entry_id) {
            return Err(Error::bad_cursor());
        }
        let oldest = query.since.map_or(0, |since| (since - CLOCK_SLACK).as_millis());
        let (mut items, mut bytes, mut before) = (Vec::new(), 0, query.after.clone());
        loop {
            let mut read = redis::cmd("XREVRANGE");
            read.arg(keys::audit()).arg(before.as_ref().map_or("+".into(), |id| format!("({id}"))).arg(oldest);
            let found: Vec<(String, Vec<String>)> = self.0.query(read.arg("COUNT").arg(ENTRIES_PER_READ)).await?;
            let is_last = found.len() < ENTRIES_PER_READ;
            for (id, fields) in found {
                let json = fields.get(1).map_or("", String::as_str);
                let entry: AuditEntry = from_json(json)?;
                if query.matches(&entry) {
                    if items.len() >= limit || bytes >= PAGE_BYTES_MAX {
                        return Ok(Page { items, next: before });
                    }
                    bytes += json.len() as u64;
                    items.push(entry);
                }
                before = Some(id);
            }
            if is_last {
                return Ok(Page { items, next: None });
            }
        }
    }
}
