//! Keeping small tables small. While any transaction stays open, vacuum can remove no old version of a row, and each
//! update of a position would be slower than the last. So a bloated table is truncated and filled again.

use crate::Result;
use crate::postgres::database::{Columns, Database, Sql, signed};

/// Those that are updated often, and usually small.
pub const TABLES: &[&str] = &[
    "topics",
    "feeds",
    "holders",
    "servers",
    "leases",
    "feed_notes",
    "shelf",
    "dispositions",
    "history_runs",
    "inbox_position",
];

/// A table is looked at once it has doubled, and grown by this much.
const SLACK_BYTES: u64 = 256 * 1024;
/// Rewriting more would keep everyone waiting. Vacuum keeps up with such a table in the end.
const ROWS_MAX: u64 = 20_000;
const BYTES_MAX: u64 = 16 * 1024 * 1024;
/// About what a row takes in its page and its indexes, beside its values.
const ROW_OVERHEAD: u64 = 200;

pub fn has_grown(settled_size: u64, size: u64) -> bool {
    size > 2 * settled_size + SLACK_BYTES
}

pub enum Outcome {
    /// About the size that the table has now.
    Settled(u64),
    TooLarge,
    GaveWay,
}

pub async fn run(database: &Database, table: &str, size: u64) -> Result<Outcome> {
    let measure = format!(
        "SELECT count(*), coalesce(sum(bytes), 0) FROM (SELECT pg_column_size(whole.*) AS bytes FROM {{schema}}.{table} whole LIMIT $1) live"
    );
    let live = database.query_one(&measure, &[&signed(ROWS_MAX + 1)]).await?;
    let (rows, needed) = (live.count(0)?, live.count(1)? + live.count(0)? * ROW_OVERHEAD);
    if rows > ROWS_MAX || needed > BYTES_MAX {
        return Ok(Outcome::TooLarge);
    } else if size < 3 * needed {
        return Ok(Outcome::Settled(size));
    }
    if database.is_being_dumped().await? {
        return Ok(Outcome::GaveWay);
    }
    let (transaction, table) = (database.begin().await?, format!("{{schema}}.{table}"));
    if !transaction.try_lock(&table).await? {
        return Ok(Outcome::GaveWay);
    }
    let rewrite = format!(
        "DO $$ DECLARE kept {table}[] := ARRAY(SELECT whole FROM {table} whole); BEGIN
            TRUNCATE {table}; INSERT INTO {table} SELECT * FROM unnest(kept);
        END $$"
    );
    transaction.batch(&rewrite).await?;
    Ok(if transaction.commit_truncation().await? { Outcome::Settled(needed) } else { Outcome::GaveWay })
}
