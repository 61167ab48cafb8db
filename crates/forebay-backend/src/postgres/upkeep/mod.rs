//! Cleaning up in the background, in short transactions. Each step is safe whatever the other servers do meanwhile.

mod compaction;
mod segments;
mod trimming;

use std::time::Duration;

use compaction::Outcome;
use segments::{Progress, SEGMENTS, Size};
use tokio::time::{Instant, sleep};

use super::database::{Columns, Database, Sql};
use super::shared::Shared;
use crate::Result;

const TICK: Duration = Duration::from_secs(1);
/// Between steps while there is more to do, so that they leave the database to others.
const BUSY_GAP: Duration = Duration::from_millis(20);
/// How long a table is left alone after its lock was refused. Each try holds up its users for a moment.
const GIVE_WAY_FOR: Duration = Duration::from_secs(3);
/// How long a table is left alone that has too many rows to compact. Counting them is work, even on an idle server.
const TOO_LARGE_FOR: Duration = Duration::from_secs(30);

pub struct Upkeep<'a> {
    shared: &'a Shared,
    /// The segments, and then the tables that are compacted.
    tables: Vec<String>,
    /// For each table that is compacted: its size when it was last looked at, and when to look again.
    settled: Vec<(u64, Instant)>,
    /// The segments' sizes and the sum of the logs' first events, when there was last nothing to do about them.
    segments_settled: (Vec<Size>, u64),
    segments_at: Instant,
}

impl<'a> Upkeep<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        let segments = (0..SEGMENTS).map(|index| format!("chunks_{index}"));
        let tables = segments.chain(compaction::TABLES.iter().map(|table| (*table).into())).collect();
        let settled = vec![(0, Instant::now()); compaction::TABLES.len()];
        Self { shared, tables, settled, segments_settled: Default::default(), segments_at: Instant::now() }
    }

    pub async fn run(mut self) {
        let (mut has_more, mut last_error, mut rests) = (false, None, trimming::Rests::new());
        loop {
            sleep(if has_more { BUSY_GAP } else { TICK }).await;
            if self.shared.problem.lock().is_some() {
                has_more = false;
                continue;
            }
            let outcomes = [trimming::run(self.shared, &mut rests).await, self.free_space().await];
            has_more = outcomes.contains(&Ok(true));
            let error = outcomes.into_iter().find_map(Result::err);
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("cleaning up in PostgreSQL failed, and will be tried again: {error}");
            }
            last_error = error;
        }
    }

    /// Says whether there is more to do at once.
    async fn free_space(&mut self) -> Result<bool> {
        let database = &self.shared.database;
        let select = "SELECT pg_relation_size(relation), pg_total_relation_size(relation), (SELECT min(owner) FROM {schema}.abandoned)
            FROM unnest($1) WITH ORDINALITY named(name, number), to_regclass('{schema}.' || name) relation ORDER BY number";
        let (mut sizes, mut abandoned) = (Vec::new(), None);
        for row in database.query(select, &[&self.tables]).await? {
            sizes.push(Size { rows: row.count(0)?, total: row.count(1)? });
            abandoned = row.column(2)?;
        }
        let small = sizes.split_off(SEGMENTS.min(sizes.len()));
        for ((table, size), (settled, look_at)) in compaction::TABLES.iter().zip(small).zip(&mut self.settled) {
            *settled = size.total.min(*settled);
            if compaction::has_grown(*settled, size.total) && Instant::now() >= *look_at {
                match compaction::run(database, table, size.total).await? {
                    Outcome::Settled(size) => *settled = size,
                    Outcome::TooLarge => *look_at = Instant::now() + TOO_LARGE_FOR,
                    Outcome::GaveWay => *look_at = Instant::now() + GIVE_WAY_FOR,
                }
            }
        }
        if let Some(owner) = abandoned {
            delete_abandoned(database, owner).await?;
        }
        Ok(self.free_segments(sizes).await? || abandoned.is_some())
    }

    async fn free_segments(&mut self, sizes: Vec<Size>) -> Result<bool> {
        let trimmed = self.shared.logs.all().iter().map(|log| log.head().first.seq).fold(0, u64::wrapping_add);
        let situation = (sizes, trimmed);
        if situation == self.segments_settled || Instant::now() < self.segments_at {
            return Ok(false);
        }
        let progress = segments::run(&self.shared.database, &situation.0).await?;
        match progress {
            Progress::Nothing => self.segments_settled = situation,
            Progress::Some => {}
            Progress::GaveWay => self.segments_at = Instant::now() + GIVE_WAY_FOR,
        }
        Ok(progress == Progress::Some)
    }
}

/// Deletes a slice of the rows of a feed or a shelf that is gone.
async fn delete_abandoned(database: &Database, owner: i64) -> Result<()> {
    let transaction = database.begin().await?;
    if transaction.execute("SELECT FROM {schema}.abandoned WHERE owner = $1 FOR UPDATE", &[&owner]).await? == 0 {
        return Ok(());
    }
    let mut is_done = true;
    // Each letter holds a body.
    for (table, order, rows) in [
        ("shelf", "timer, place, turn", 10_000),
        ("letters", "number", 500),
        ("dispositions", "first_seq", 10_000),
        ("feed_notes", "kind", 100),
    ] {
        let slice = format!("SELECT ctid FROM {{schema}}.{table} WHERE owner = $1 ORDER BY {order} LIMIT {rows}");
        let delete = format!("DELETE FROM {{schema}}.{table} WHERE ctid = ANY(ARRAY({slice}))");
        is_done &= transaction.execute(&delete, &[&owner]).await? < rows;
    }
    if is_done {
        transaction.execute("DELETE FROM {schema}.abandoned WHERE owner = $1", &[&owner]).await?;
    }
    transaction.commit().await
}
