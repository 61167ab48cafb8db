//! A store that several servers have in common.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{AuditStore, CatalogStore, HistoryStore, Record, Result};

/// A server that is further behind than this many revisions reads the whole catalog.
#[cfg(any(feature = "postgres", feature = "redis"))]
pub(crate) const REVISIONS_KEPT: u64 = 1000;

#[derive(Clone)]
pub struct SharedStore {
    pub catalog: Arc<dyn SharedCatalog>,
    pub audit: Arc<dyn AuditStore>,
    /// `None` where each server keeps its own.
    pub history: Option<Arc<dyn HistoryStore>>,
}

/// One state of the definitions. The default is that of a store that has never had any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    pub number: u64,
    /// Random, since a store that has lost its last commits gives their numbers out again.
    pub token: u32,
}

impl Revision {
    pub fn successor(self) -> Self {
        Self { number: self.number + 1, token: fastrand::u32(1..1 << 31) }
    }
}

/// Records to add or replace, and records to delete.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Writes {
    pub saved: Vec<Record>,
    /// Each by its kind and its name.
    pub deleted: Vec<(String, String)>,
    /// A store whose feeds outlive their topics deletes this subscription's together with the records.
    pub deleted_subscription: Option<String>,
}

impl Writes {
    pub fn keys(&self) -> impl Iterator<Item = (&str, &str)> {
        let saved = self.saved.iter().map(|record| (&*record.kind, &*record.name));
        saved.chain(self.deleted.iter().map(|(kind, name)| (&**kind, &**name)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes {
    pub revision: Revision,
    /// The store cannot tell what changed, and `writes` saves every record that it has.
    pub is_whole: bool,
    pub writes: Writes,
}

/// Definitions are written with [`Self::commit`]. What [`CatalogStore`]'s methods write makes no revision, so other
/// servers are not told of it.
#[async_trait]
pub trait SharedCatalog: CatalogStore {
    /// How the records that were committed after `since` stand, as of one instant. One request, which costs by what
    /// has changed.
    async fn changes(&self, since: Option<Revision>) -> Result<Changes>;

    /// Makes the writes, all or none, as the revision after `last`. `None` if `last` is not the latest.
    async fn commit(&self, last: Revision, writes: Writes) -> Result<Option<Revision>>;

    async fn records_of(&self, kind: &str) -> Result<Vec<Record>>;

    /// It may give others of the kind too.
    async fn records_named(&self, kind: &str, _names: &[String]) -> Result<Vec<Record>> {
        self.records_of(kind).await
    }
}

/// From each record's kind, name, and value unless it is deleted.
impl FromIterator<(String, String, Option<String>)> for Writes {
    fn from_iter<T: IntoIterator<Item = (String, String, Option<String>)>>(records: T) -> Self {
        let mut writes = Self::default();
        for (kind, name, value) in records {
            match value {
                Some(value) => writes.saved.push(Record { kind, name, value }),
                None => writes.deleted.push((kind, name)),
            }
        }
        writes
    }
}
