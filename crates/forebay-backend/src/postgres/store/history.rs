//! One server's way to the history that all share.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use forebay_core::history::{Attempt, AttemptQuery, Incident, Level, Period, Run, TimelineBuilder};
use parking_lot::Mutex;

use super::{history_reads as reads, history_upkeep as upkeep, history_writes as writes};
use crate::history::Cursor;
use crate::postgres::backend::Postgres;
use crate::postgres::database::Database;
use crate::{Error, HistoryBatch, HistoryStore, Page, Result};

/// While records flow, the run's row is rewritten no more often than this.
const RUN_NOTE_GAP: Duration = Duration::from_secs(1);
const UPKEEP_GAP_MAX: Duration = Duration::from_secs(60);

pub struct PostgresHistory {
    postgres: Postgres,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    run_noted_at: Option<Instant>,
    /// `None` if upkeep is due whatever else.
    upkept_at: Option<Instant>,
    bytes_since_upkeep: u64,
    is_closed: bool,
}

impl PostgresHistory {
    pub fn new(postgres: Postgres) -> Self {
        Self { postgres, state: Mutex::default() }
    }

    fn database(&self) -> Result<&Database> {
        match self.state.lock().is_closed {
            true => Err(Error::Unavailable("the history is closed".into())),
            false => Ok(self.postgres.database()),
        }
    }

    fn take_upkeep_turn(&self, batch: &HistoryBatch, written: u64) -> bool {
        let mut state = self.state.lock();
        state.bytes_since_upkeep += written;
        let gap = (batch.retention / 8).min(UPKEEP_GAP_MAX);
        let is_due =
            state.upkept_at.is_none_or(|at| at.elapsed() >= gap) || state.bytes_since_upkeep > batch.max_bytes / 16;
        if is_due {
            (state.upkept_at, state.bytes_since_upkeep) = (Some(Instant::now()), 0);
        }
        is_due
    }
}

#[async_trait]
impl HistoryStore for PostgresHistory {
    fn is_shared(&self) -> bool {
        true
    }

    async fn write(&self, batch: HistoryBatch) -> Result<()> {
        let db = self.database()?;
        let chunks = writes::pack(db, &batch).await?;
        let is_noted = self.state.lock().run_noted_at.is_some_and(|at| at.elapsed() < RUN_NOTE_GAP);
        if !is_noted || chunks.is_empty() || batch.run.has_stopped {
            writes::note_runs(db, &[batch.run]).await?;
            self.state.lock().run_noted_at = Some(Instant::now());
        }
        let written = writes::insert(db, &chunks, false).await?;
        if !batch.run.has_stopped && self.take_upkeep_turn(&batch, written) {
            match upkeep::step(db, batch.run.last_seen_at, batch.retention, batch.max_bytes).await {
                Ok(true) => self.state.lock().upkept_at = None,
                Ok(false) => {}
                Err(error) => tracing::warn!("the history's old records are left for later: {error}"),
            }
        }
        Ok(())
    }

    async fn reset(&self, subscriptions: Vec<String>, begins: Option<Run>) -> Result<()> {
        let (db, level) = (self.database()?, Level::default());
        writes::forget(db, &subscriptions).await?;
        let Some(start) = begins.map(|run| level.as_sample(run.last_seen_at)) else { return Ok(()) };
        let chunks: Vec<_> = subscriptions.iter().flat_map(|name| writes::sample_chunk(name, &start, &level)).collect();
        writes::insert(db, &chunks, false).await.map(drop)
    }

    async fn attempts(&self, subscription: &str, query: AttemptQuery, limit: usize) -> Result<Page<Attempt>> {
        let before = Cursor::of(&query)?;
        reads::attempts(self.database()?, subscription, &query, before, limit).await
    }

    async fn samples(&self, subscription: &str, builder: TimelineBuilder) -> Result<TimelineBuilder> {
        reads::samples(self.database()?, subscription, builder).await
    }

    async fn incidents(&self, subjects: Option<Vec<String>>, period: Period, limit: usize) -> Result<Vec<Incident>> {
        reads::incidents(self.database()?, subjects, period, limit).await
    }

    async fn runs(&self) -> Result<Vec<Run>> {
        reads::runs(self.database()?).await
    }

    async fn close(&self) {
        self.state.lock().is_closed = true;
    }
}
