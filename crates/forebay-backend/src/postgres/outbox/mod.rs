//! The server's side of `forebay.publish`. The function and its tables are in `sql/outbox.sql`.

mod grants;
mod rows;
mod sequencer;

use std::time::Duration;

use async_trait::async_trait;

pub use self::grants::publisher_grants;
use self::rows::{PAGE_EVENTS, page_query, seconds, staged_event};
use self::sequencer::InboxSequencer;
use super::backend::Postgres;
use super::database::{Columns, Sql, signed};
use super::log::{Appender, Incoming};
use crate::outbox::{Outbox, Queued, Sequencer, StagedCount, StagedEvent};
use crate::{Error, Result};

/// With three, an open transaction that has published in one does not stop the others from taking turns.
const INBOX_PARTS: i16 = 3;
/// For a statement that passes over every staged event.
const SCAN_PATIENCE: Duration = Duration::from_secs(600);

fn incoming(events: Vec<StagedEvent>) -> Vec<Incoming> {
    events.into_iter().map(|staged| Incoming { id: Some(staged.id), event: staged.event }).collect()
}

/// Empties a part of the inbox and has publishers write there, unless it is in use or has rows still to move.
async fn rotate_to(postgres: &Postgres, part: i16) -> Result<bool> {
    let (tx, table) = (postgres.database().begin().await?, format!("{{schema}}.inbox_{part}"));
    // A publisher whose snapshot is old may still write here, so only under the lock is the answer final.
    if !tx.try_lock(&table).await?
        || !tx.query_one("SELECT {schema}.inbox_part_is_moved($1)", &[&part]).await?.column::<bool>(0)?
    {
        return Ok(false);
    }
    tx.batch(&format!("TRUNCATE {table}; UPDATE {{schema}}.inbox_settings SET part = {part}")).await?;
    tx.commit_truncation().await
}

/// Unlike a vacuum, this gives the space back even while an old transaction is open.
async fn truncate_relay_queue_if_empty(postgres: &Postgres) -> Result<()> {
    let is_empty = "SELECT NOT EXISTS (SELECT FROM {schema}.relay_queue)";
    let tx = postgres.database().begin().await?;
    if tx.try_lock("{schema}.relay_queue").await? && tx.query_one(is_empty, &[]).await?.column::<bool>(0)? {
        tx.batch("TRUNCATE {schema}.relay_queue").await?;
        tx.commit_truncation().await?;
    }
    Ok(())
}

#[async_trait]
impl Outbox for Postgres {
    async fn staged(&self, are_many: bool) -> Result<Vec<StagedCount>> {
        let select = "SELECT topic, events, extract(epoch FROM now() - oldest)::float8 FROM {schema}.staged()";
        let rows = if are_many {
            let tx = self.database().begin().await?;
            tx.set_patience(SCAN_PATIENCE).await?;
            let rows = tx.query(select, &[]).await?;
            tx.commit().await.map(|()| rows)?
        } else {
            self.database().query(select, &[]).await?
        };
        rows.iter()
            .map(|row| {
                Ok(StagedCount { topic: row.column(0)?, events: row.count(1)?, oldest_age: seconds(row.column(2)?) })
            })
            .collect()
    }

    async fn limit_event_size(&self, bytes: u64) -> Result<()> {
        let tx = self.database().begin().await?;
        let update = "UPDATE {schema}.inbox_settings SET max_event_size = $1 WHERE max_event_size <> $1";
        tx.execute(update, &[&signed(bytes)]).await?;
        tx.commit().await
    }

    async fn sequencer(&self) -> Result<Box<dyn Sequencer>> {
        Ok(Box::new(InboxSequencer::start(self.clone()).await?))
    }

    async fn rotate(&self) -> Result<bool> {
        let select = "SELECT part, pg_relation_size('{schema}.relay_queue') > 0,
                (SELECT sum(pg_relation_size(relid)) > 0 FROM pg_partition_tree('{schema}.inbox'))
            FROM {schema}.inbox_settings";
        let row = self.database().query_one(select, &[]).await?;
        let (part, has_relayed, has_rows): (i16, bool, bool) = (row.column(0)?, row.column(1)?, row.column(2)?);
        if has_relayed {
            truncate_relay_queue_if_empty(self).await?;
        }
        for ahead in 1..INBOX_PARTS {
            if !has_rows || rotate_to(self, (part + ahead) % INBOX_PARTS).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn queued(&self) -> Result<Queued> {
        let tx = self.database().begin().await?;
        tx.set_patience(SCAN_PATIENCE).await?;
        let select = "SELECT topic, min(position), max(position) FROM {schema}.relay_queue GROUP BY topic";
        let rows = tx.query(select, &[]).await?;
        tx.commit().await?;
        rows.iter().map(|row| Ok((row.column(0)?, row.count(1)?..=row.count(2)?))).collect()
    }

    async fn read_queue(&self, topic: &str, after: u64) -> Result<Vec<StagedEvent>> {
        let select = page_query("{schema}.relay_after($1, $2, $3)", "position");
        let rows = self.database().query(&select, &[&topic, &after.cast_signed(), &PAGE_EVENTS]).await?;
        rows.iter().map(staged_event).collect()
    }

    async fn dequeue(&self, topic: &str, taken: &[StagedEvent], stored: Vec<StagedEvent>) -> Result<()> {
        let (Some(first), Some(last)) = (taken.first(), taken.last()) else { return Ok(()) };
        let (first, last) = (first.position.cast_signed(), last.position.cast_signed());
        // After a failover a position may name another event.
        let ids: Vec<&str> = taken.iter().map(|event| &*event.id).collect();
        let delete = "DELETE FROM {schema}.relay_queue
            WHERE topic = $1 AND position BETWEEN $2 AND $3 AND id::text = ANY ($4)";
        let tx = self.database().begin().await?;
        if tx.execute(delete, &[&topic, &first, &last, &ids]).await? != ids.len() as u64 {
            return Err(Error::Fenced);
        } else if stored.is_empty() {
            return tx.commit().await;
        }
        let mut appender = Appender::lock(&tx, self.logs(), &[topic]).await?;
        appender.append(topic, incoming(stored)).await??;
        let written = appender.write().await?;
        tx.commit().await?;
        written.announce();
        Ok(())
    }
}
