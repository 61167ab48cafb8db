//! The records, and the revisions that tell other servers which have changed.

use async_trait::async_trait;

use crate::postgres::backend::Postgres;
use crate::postgres::database::{Columns, Sql};
use crate::postgres::feed::record as feed;
use crate::shared_store::REVISIONS_KEPT;
use crate::{CatalogStore, Changes, Record, Result, Revision, SharedCatalog, Writes};

/// The first row has no record. One statement sees one instant.
const CHANGES: &str = "
    WITH latest AS (
        (SELECT number, token FROM {schema}.revisions ORDER BY number DESC LIMIT 1)
        UNION ALL SELECT 0, 0 ORDER BY number DESC LIMIT 1
    ), state AS MATERIALIZED (
        SELECT number, token, (number, token) <> ($1, $2)
            AND NOT EXISTS (SELECT FROM {schema}.revisions WHERE number = $1 AND token = $2) AS is_whole
        FROM latest
    )
    SELECT state.*, found.* FROM state, LATERAL (
        SELECT NULL::text, NULL::text, NULL::text
        UNION ALL
        SELECT kind, name, value FROM {schema}.records WHERE state.is_whole
        UNION ALL
        SELECT kind, name, (SELECT value FROM {schema}.records r WHERE r.kind = touched.kind AND r.name = touched.name)
        FROM (
            SELECT DISTINCT key.kind, key.name FROM {schema}.revisions, unnest(kinds, names) AS key (kind, name)
            WHERE number > $1
        ) touched WHERE NOT state.is_whole
    ) found";

/// Of two servers that commit after one revision, the second finds its number taken. A null value deletes.
const COMMIT: &str = "
    WITH added AS (
        INSERT INTO {schema}.revisions SELECT $1 + 1, $3, $4, $5
        WHERE coalesce((SELECT number = $1 AND token = $2 FROM {schema}.revisions ORDER BY number DESC LIMIT 1), $1 = 0)
        ON CONFLICT DO NOTHING RETURNING number
    ), writes AS (
        SELECT kind, name, value FROM added, unnest($4, $5, $6) AS given (kind, name, value)
    ), saved AS (
        INSERT INTO {schema}.records SELECT * FROM writes WHERE value IS NOT NULL
        ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value
    ), deleted AS (
        DELETE FROM {schema}.records r USING writes w WHERE w.value IS NULL AND r.kind = w.kind AND r.name = w.name
    ), forgotten AS (
        DELETE FROM {schema}.revisions WHERE number = (SELECT number - $7 FROM added)
    )
    SELECT number FROM added";

/// As [`SharedCatalog::commit`], but for the feeds.
pub async fn commit(db: &impl Sql, last: Revision, writes: &Writes) -> Result<Option<Revision>> {
    let next = last.successor();
    let (kinds, names): (Vec<&str>, Vec<&str>) = writes.keys().unzip();
    let saved = writes.saved.iter().map(|record| Some(record.value.as_str()));
    let values: Vec<Option<&str>> = saved.chain(writes.deleted.iter().map(|_| None)).collect();
    let (number, kept) = (last.number.cast_signed(), REVISIONS_KEPT.cast_signed());
    let (token, next_token) = (i64::from(last.token), i64::from(next.token));
    Ok(db.query_opt(COMMIT, &[&number, &token, &next_token, &kinds, &names, &values, &kept]).await?.map(|_| next))
}

pub async fn save(db: &impl Sql, records: &[Record]) -> Result<()> {
    let column = |field: fn(&Record) -> &str| records.iter().map(field).collect::<Vec<&str>>();
    let (kinds, names, values) = (column(|it| &it.kind), column(|it| &it.name), column(|it| &it.value));
    // In one order, so that two servers cannot each wait for the other's row.
    let sql = "INSERT INTO {schema}.records SELECT * FROM unnest($1, $2, $3) ORDER BY 1, 2
        ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value";
    db.execute(sql, &[&kinds, &names, &values]).await.map(drop)
}

async fn select(db: &impl Sql, kind: Option<&str>) -> Result<Vec<Record>> {
    let sql = "SELECT kind, name, value FROM {schema}.records WHERE $1 IS NULL OR kind = $1 ORDER BY kind, name";
    let rows = db.query(sql, &[&kind]).await?;
    rows.iter().map(|row| Ok(Record { kind: row.column(0)?, name: row.column(1)?, value: row.column(2)? })).collect()
}

async fn delete(db: &impl Sql, kind: &str, name: &str) -> Result<()> {
    db.execute("DELETE FROM {schema}.records WHERE kind = $1 AND name = $2", &[&kind, &name]).await.map(drop)
}

#[async_trait]
impl CatalogStore for Postgres {
    async fn records(&self) -> Result<Vec<Record>> {
        select(self.database(), None).await
    }

    async fn save_records(&self, records: Vec<Record>) -> Result<()> {
        save(self.database(), &records).await
    }

    async fn delete_record(&self, kind: &str, name: &str) -> Result<()> {
        delete(self.database(), kind, name).await
    }

    async fn delete_subscription(&self, kind: &str, name: &str) -> Result<()> {
        let transaction = self.database().begin().await?;
        delete(&transaction, kind, name).await?;
        feed::delete_subscription(&transaction, name).await?;
        transaction.commit().await
    }
}

#[async_trait]
impl SharedCatalog for Postgres {
    async fn changes(&self, since: Option<Revision>) -> Result<Changes> {
        let (number, token) = since.map_or((-1, 0), |since| (since.number.cast_signed(), i64::from(since.token)));
        let (mut revision, mut is_whole, mut records) = (Revision::default(), false, Vec::new());
        for row in self.database().query(CHANGES, &[&number, &token]).await? {
            (revision, is_whole) = (Revision { number: row.count(0)?, token: row.count(1)? as u32 }, row.column(2)?);
            if let Some(kind) = row.column::<Option<String>>(3)? {
                records.push((kind, row.column(4)?, row.column(5)?));
            }
        }
        Ok(Changes { revision, is_whole, writes: records.into_iter().collect() })
    }

    async fn commit(&self, last: Revision, writes: Writes) -> Result<Option<Revision>> {
        let Some(subscription) = &writes.deleted_subscription else {
            return commit(self.database(), last, &writes).await;
        };
        let transaction = self.database().begin().await?;
        let next = commit(&transaction, last, &writes).await?;
        if next.is_some() {
            feed::delete_subscription(&transaction, subscription).await?;
        }
        transaction.commit().await.map(|()| next)
    }

    async fn records_of(&self, kind: &str) -> Result<Vec<Record>> {
        select(self.database(), Some(kind)).await
    }

    async fn records_named(&self, kind: &str, names: &[String]) -> Result<Vec<Record>> {
        let select = "SELECT name, value FROM {schema}.records WHERE kind = $1 AND name = ANY($2)";
        let rows = self.database().query(select, &[&kind, &names]).await?;
        rows.iter().map(|row| Ok(Record { kind: kind.into(), name: row.column(0)?, value: row.column(1)? })).collect()
    }
}
