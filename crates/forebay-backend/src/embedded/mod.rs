//! The embedded store: SQLite in the data directory. docs/storage.md gives its format and what a crash leaves.
//!
//! A module uses only those that are listed after it:
//!
//! | Modules | Job |
//! | --- | --- |
//! | [`topic`], [`feed`], [`backup`], [`audit`], `export` | What callers hold and call |
//! | [`append`] | Appends a batch, in one commit or several |
//! | [`open_store`] | Starts and stops the threads |
//! | [`janitor`], [`segment_writer`] | Trims in the background; writes the index of idempotency keys |
//! | [`feed_tables`] | How far each subscription has got, with its shelf and dead letters |
//! | [`writer`], [`readers`] | The one thread that commits every change, and the connections that read |
//! | [`checkpoint`], [`job_queue`] | Keeps the write-ahead log short; chooses the jobs of each commit |
//! | [`shared`] | What the threads have in common |
//! | [`disk_space`], [`store_clock`], [`log`] | Free space; time across restarts; each topic's events, in chunks |
//! | [`idempotency`] | Which event has each idempotency key |
//! | [`directory`], [`schema`] | The files, and the tables in them |

mod append;
mod audit;
mod backup;
mod checkpoint;
mod directory;
mod disk_space;
#[cfg(feature = "postgres")]
pub(crate) mod export;
mod feed;
mod feed_tables;
mod idempotency;
mod janitor;
mod job_queue;
mod log;
mod open_store;
mod readers;
mod schema;
mod segment_writer;
mod shared;
mod store_clock;
mod topic;
mod writer;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::DiskView;
use open_store::OpenStore;
use topic::EmbeddedTopic;
use writer::{JobCost, Transaction};

use crate::sqlite::blocking;
use crate::{Backend, CatalogStore, Coordinator, Record, Result, Topic, TopicSpec};

/// Holds its directory until it is closed, or dropped along with all its topics and feeds.
pub struct Store(Arc<OpenStore>);

impl Store {
    /// Locks, creates or migrates the directory. Blocks. A refusal changes nothing.
    pub fn open(data_dir: &Path) -> Result<Self> {
        Ok(Self(Arc::new(OpenStore::start(data_dir)?)))
    }

    /// Writes a consistent copy of the store to a new file, while publishes and deliveries go on.
    pub async fn backup(&self, to: &Path) -> Result<()> {
        if self.0.writer.is_stopped() {
            return Err(shared::closed());
        }
        let (shared, to) = (Arc::clone(&self.0.shared), to.to_owned());
        blocking(move || backup::write(&shared, &to)).await
    }

    /// As last measured; never waits.
    pub fn disk(&self) -> Option<DiskView> {
        self.0.shared.disk_space.view()
    }
}

#[async_trait]
impl CatalogStore for Store {
    async fn records(&self) -> Result<Vec<Record>> {
        let records = self.0.readers.read(|db, _| {
            let record =
                |row: &rusqlite::Row<'_>| Ok(Record { kind: row.get(0)?, name: row.get(1)?, value: row.get(2)? });
            db.prepare("SELECT kind, name, value FROM records ORDER BY kind, name")?
                .query_and_then([], record)?
                .collect()
        });
        records.await
    }

    async fn save_records(&self, records: Vec<Record>) -> Result<()> {
        let save = move |transaction: &mut Transaction<'_>| {
            let mut insert = transaction.db.prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?;
            for record in &records {
                insert.execute([&record.kind, &record.name, &record.value])?;
            }
            Ok(())
        };
        self.0.writer.write(JobCost::SYNCED, save).await
    }

    async fn delete_record(&self, kind: &str, name: &str) -> Result<()> {
        let (kind, name) = (kind.to_owned(), name.to_owned());
        self.0.writer.write(JobCost::SYNCED, move |transaction| delete_record(transaction, &kind, &name)).await
    }

    async fn delete_subscription(&self, kind: &str, name: &str) -> Result<()> {
        let (kind, name, logs) = (kind.to_owned(), name.to_owned(), self.0.shared.all_logs());
        let delete = move |transaction: &mut Transaction<'_>| {
            logs.iter().try_for_each(|log| feed_tables::record::delete(transaction, log, &name))?;
            delete_record(transaction, &kind, &name)
        };
        self.0.writer.write(JobCost::SYNCED, delete).await
    }
}

fn delete_record(transaction: &Transaction<'_>, kind: &str, name: &str) -> Result<()> {
    transaction.db.prepare_cached("DELETE FROM records WHERE kind = ? AND name = ?")?.execute([kind, name])?;
    Ok(())
}

#[async_trait]
impl Backend for Store {
    fn problem(&self) -> Option<String> {
        self.0.shared.problem().or_else(|| self.0.check_usable().err().map(|error| error.to_string()))
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        Ok(Arc::new(EmbeddedTopic::open(Arc::clone(&self.0), name, spec).await?))
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        None
    }

    async fn close(&self) {
        let store = Arc::clone(&self.0);
        _ = tokio::task::spawn_blocking(move || store.stop()).await;
    }
}
