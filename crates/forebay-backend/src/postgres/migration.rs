//! Copying an embedded store in. Each piece is one transaction, which also records how far the copy has got.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::names::FINDINGS_TOPIC;
use forebay_core::settings::BackendSettings;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::backend::Postgres;
use super::database::{Columns, Sql, Transaction, each};
use super::feed::letters::{self, NewLetter};
use super::feed::record::{self, FeedRecord, Seal};
use super::feed::{dispositions, shelf};
use super::log::keys::IdempotencyKey;
use super::log::{Head, head, import};
use super::store::{audit, catalog, history_writes};
use crate::embedded::export::{Export, FeedName, Piece, Position};
use crate::error::damaged;
use crate::sqlite::blocking;
use crate::{Error, MIGRATED_KIND, MIGRATING_KIND, Record, Result, SharedCatalog, Writes};

/// The name of the record of the [`Progress`]. The others of its kind name the topics that the copy has begun.
const PROGRESS: &str = "";
/// For a piece's statements, of which the longest deletes what an earlier try had copied of a topic.
const PATIENCE: Duration = Duration::from_secs(600);
/// Longer than the gap between a running server's announcements.
const ANNOUNCEMENT_WAIT: Duration = Duration::from_millis(2500);

/// What a copy came to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Migrated {
    pub topics: u64,
    pub events: u64,
    /// An earlier run had finished it, and this one did nothing.
    pub was_done: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Progress {
    path: String,
    fingerprint: String,
    position: Position,
    /// The database's own findings stay, in place of the embedded store's.
    keeps_findings: bool,
}

impl Progress {
    fn to_record(&self) -> Result<Record> {
        let value = serde_json::to_string(self).map_err(damaged)?;
        Ok(Record { kind: MIGRATING_KIND.into(), name: PROGRESS.into(), value })
    }
}

#[derive(Clone)]
struct SharedExport(Arc<Mutex<Export>>);

impl SharedExport {
    async fn read<T: Send + 'static>(&self, read: impl FnOnce(&Export) -> Result<T> + Send + 'static) -> Result<T> {
        let export = self.0.clone();
        blocking(move || read(&export.lock())).await
    }
}

/// Copies the stopped store in `data_dir`, or goes on with an earlier copy of it. `adapt` makes the database's records
/// of the store's, and `report` is told the rows that are done and their total.
pub async fn migrate(
    data_dir: &Path,
    to: &BackendSettings,
    adapt: impl FnOnce(Vec<Record>) -> Result<Vec<Record>>,
    report: impl FnMut(u64, u64),
) -> Result<Migrated> {
    let data_dir = data_dir.to_owned();
    let source = SharedExport(Arc::new(Mutex::new(blocking(move || Export::open(&data_dir)).await?)));
    let postgres = Postgres::connect(to, "")?;
    let copied = copy(&source, &postgres, adapt, report).await;
    postgres.stop().await;
    copied
}

async fn copy(
    source: &SharedExport,
    postgres: &Postgres,
    adapt: impl FnOnce(Vec<Record>) -> Result<Vec<Record>>,
    mut report: impl FnMut(u64, u64),
) -> Result<Migrated> {
    postgres.check().await?;
    let (path, fingerprint, topics, rows) =
        source.read(|export| Ok((export.path.clone(), export.fingerprint()?, export.topics(), export.rows()?))).await?;
    let was_done = postgres.records_of(MIGRATED_KIND).await?.iter().any(|record| record.name == fingerprint);
    let users = topics.iter().filter(|(name, _)| name != FINDINGS_TOPIC);
    let migrated =
        Migrated { topics: users.clone().count() as u64, events: users.map(|topic| topic.1).sum(), was_done };
    if !was_done {
        let mut definitions = adapt(source.read(Export::records).await?)?;
        let mut progress = begin(postgres, path, fingerprint, &each(&topics, |(name, _)| name.as_str())).await?;
        loop {
            report(progress.position.rows_done, rows);
            let mut position = progress.position.clone();
            let (piece, position) = source.read(move |export| Ok((export.next(&mut position)?, position))).await?;
            let Some(piece) = piece else { break };
            let transaction = take_turn(postgres, &progress).await?;
            if !(progress.keeps_findings && topic_of(&piece) == Some(FINDINGS_TOPIC)) {
                write(&transaction, piece).await?;
            }
            progress.position = position;
            catalog::save(&transaction, &[progress.to_record()?]).await?;
            transaction.commit().await?;
        }
        definitions.push(Record { kind: MIGRATED_KIND.into(), name: progress.fingerprint.clone(), value: "{}".into() });
        finish(postgres, &progress, definitions).await?;
    }
    report(rows, rows);
    source.read(Export::mark_copied).await.map(|()| migrated)
}

/// Refuses a database that the copy would harm. From here on no server starts on it.
async fn begin(postgres: &Postgres, path: String, fingerprint: String, topics: &[&str]) -> Result<Progress> {
    let (begun, database) = (postgres.records_of(MIGRATING_KIND).await?, postgres.database());
    let earlier = begun.iter().find(|record| record.name == PROGRESS);
    let earlier: Option<Progress> =
        earlier.map(|record| serde_json::from_str(&record.value)).transpose().map_err(damaged)?;
    let position = match earlier {
        Some(earlier) if earlier.fingerprint == fingerprint => return Ok(earlier),
        Some(earlier) if earlier.path == path => earlier.position.restarted(),
        Some(Progress { path, .. }) => {
            return Err(Error::Invalid(format!("the database holds an unfinished copy of {path}; finish that first")));
        }
        None => check_no_server(postgres).await.map(|()| Position::default())?,
    };
    let mut used = head::read(database, topics).await?;
    used.retain(|name, found| found.head.end.seq > 1 && !begun.iter().any(|record| record.name == *name));
    let keeps_findings = used.remove(FINDINGS_TOPIC).is_some();
    if let Some(name) = used.keys().next() {
        return Err(Error::Invalid(format!(
            "the topic {name} has had events in the database too, and two logs cannot be joined; copy to another schema"
        )));
    }
    let progress = Progress { path, fingerprint, position, keeps_findings };
    catalog::save(database, &[progress.to_record()?]).await.map(|()| progress)
}

async fn check_no_server(postgres: &Postgres) -> Result<()> {
    let select = "SELECT url, seen_at FROM {schema}.servers ORDER BY seen_at DESC LIMIT 1";
    let Some(before) = postgres.database().query_opt(select, &[]).await? else { return Ok(()) };
    tokio::time::sleep(ANNOUNCEMENT_WAIT).await;
    match postgres.database().query_opt(select, &[]).await? {
        Some(now) if now.time(1)? > before.time(1)? => {
            Err(Error::Invalid(format!("the server at {} uses the database; stop it first", now.column::<&str>(0)?)))
        }
        _ => Ok(()),
    }
}

/// A transaction in which the copy is still where this process left it.
async fn take_turn(postgres: &Postgres, progress: &Progress) -> Result<Transaction> {
    let transaction = postgres.database().begin().await?;
    transaction.set_patience(PATIENCE).await?;
    // It reads the embedded store between statements.
    transaction.batch(&format!("SET LOCAL idle_in_transaction_session_timeout = {}", PATIENCE.as_millis())).await?;
    let select = "SELECT FROM {schema}.records WHERE kind = $1 AND name = $2 AND value = $3 FOR UPDATE";
    match transaction.execute(select, &[&MIGRATING_KIND, &PROGRESS, &progress.to_record()?.value]).await? {
        0 => Err(Error::Unavailable("another copy, or a failover, has changed the database meanwhile".into())),
        _ => Ok(transaction),
    }
}

async fn finish(postgres: &Postgres, progress: &Progress, saved: Vec<Record>) -> Result<()> {
    let (latest, transaction) = (postgres.changes(None).await?.revision, take_turn(postgres, progress).await?);
    // What an earlier server left with a lease would outrank the copied control.
    let forget = "UPDATE {schema}.leases SET control = NULL WHERE subscription = ANY ($1)";
    transaction.execute(forget, &[&each(&saved, |record| record.name.clone())]).await?;
    if catalog::commit(&transaction, latest, &Writes { saved, ..Writes::default() }).await?.is_none() {
        return Err(Error::Unavailable("a server is changing the definitions in the database; stop it".into()));
    }
    transaction.execute("DELETE FROM {schema}.records WHERE kind = $1", &[&MIGRATING_KIND]).await?;
    transaction.commit().await
}

fn topic_of(piece: &Piece) -> Option<&str> {
    match piece {
        Piece::Topic(topic, _) | Piece::Events(topic, _) | Piece::Keys(topic, _) => Some(topic),
        Piece::Feed(feed, ..) | Piece::Shelf(feed, _) | Piece::Letters { feed, .. } => Some(&feed.topic),
        Piece::Audit(_) | Piece::HistoryStart(..) | Piece::History(_) => None,
    }
}

async fn write(transaction: &Transaction, piece: Piece) -> Result<()> {
    match piece {
        Piece::Topic(topic, theirs) => {
            clear_topic(transaction, &topic).await?;
            let (exists, partitions, origin, first) = (theirs.exists, theirs.partitions, theirs.origin, theirs.first);
            let mut head = Head { exists, partitions, origin, first, end: first, ..Head::default() };
            // The events bring their own times, by which they are found.
            if theirs.events() == 0 {
                head.last_at = theirs.last_at;
            }
            import::start(transaction, &topic, head).await?;
            catalog::save(transaction, &[Record { kind: MIGRATING_KIND.into(), name: topic, value: "{}".into() }]).await
        }
        Piece::Events(topic, events) => import::events(transaction, &topic, &events).await,
        Piece::Keys(topic, keys) => {
            let keys: Vec<_> = keys.into_iter().map(|(key, id, seq, at)| IdempotencyKey { key, id, seq, at }).collect();
            import::keys(transaction, &topic, &keys).await
        }
        Piece::Feed(FeedName { topic, subscription }, theirs, ranges, repairs) => {
            let mut feed = FeedRecord::create(transaction, &topic, &subscription, theirs.state.cursor).await?;
            (feed.state, feed.origin, feed.last_letter) = (theirs.state, theirs.origin, theirs.last_letter);
            feed.seal = theirs.seal.map(|seal| Seal { end: seal.end, last_delayed: seal.last_delayed });
            (feed.losses, feed.repairs) = (Arc::unwrap_or_clone(theirs.losses), repairs);
            dispositions::add(transaction, &mut feed, ranges).await?;
            feed.save(transaction).await
        }
        Piece::Shelf(name, rows) => {
            let mut feed = lock(transaction, &name).await?;
            shelf::insert(transaction, feed.shelf_id, &rows).await?;
            feed.save(transaction).await
        }
        Piece::Letters { feed, are_copies, letters } => {
            let feed = lock(transaction, &feed).await?;
            let new = each(&letters, |(number, seq, letter)| NewLetter { number: *number, seq: *seq, letter });
            letters::insert(transaction, if are_copies { feed.shelf_id } else { feed.id }, &new).await
        }
        Piece::Audit(entries) => audit::append(transaction, &entries).await,
        Piece::HistoryStart(subjects, runs) => {
            history_writes::forget(transaction, &subjects).await?;
            history_writes::note_runs(transaction, &runs).await
        }
        Piece::History(chunks) => history_writes::insert(transaction, &chunks, true).await.map(drop),
    }
}

async fn lock(transaction: &Transaction, name: &FeedName) -> Result<FeedRecord> {
    let feed = FeedRecord::lock(transaction, &name.topic, &name.subscription).await?;
    feed.ok_or_else(|| damaged("a subscription's place has gone from the database during the copy"))
}

/// Deletes a topic that has never had an event there, or that an earlier try had copied.
async fn clear_topic(transaction: &Transaction, topic: &str) -> Result<()> {
    for feed in transaction.query("SELECT subscription FROM {schema}.feeds WHERE topic = $1", &[&topic]).await? {
        record::delete(transaction, feed.column(0)?, Some(topic)).await?;
    }
    for table in ["chunks WHERE topic", "idempotency_keys WHERE topic", "topics WHERE name"] {
        transaction.execute(&format!("DELETE FROM {{schema}}.{table} = $1"), &[&topic]).await?;
    }
    Ok(())
}
