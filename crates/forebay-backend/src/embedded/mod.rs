//! The embedded store: SQLite in the data directory.

use std::path::Path;

use async_trait::async_trait;
use forebay_core::diagnosis::DiskView;

use crate::{Backend, Coordinator, Result, Topic, TopicSpec};

/// A definition that outlives the process. The store does not look inside `value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: String,
    pub name: String,
    pub value: String,
}

pub struct Store {}

impl Store {
    /// Locks, creates or migrates the directory. Blocks. A refusal changes nothing.
    pub fn open(_data_dir: &Path) -> Result<Self> {
        todo!()
    }

    pub async fn records(&self) -> Result<Vec<Record>> {
        todo!()
    }

    /// Adds or replaces a record, durably.
    pub async fn save_record(&self, _record: Record) -> Result<()> {
        todo!()
    }

    pub async fn delete_record(&self, _kind: &str, _name: &str) -> Result<()> {
        todo!()
    }

    /// Deletes a subscription's feeds on every topic together with its record, whose kind is `kind`.
    pub async fn delete_subscription(&self, _kind: &str, _name: &str) -> Result<()> {
        todo!()
    }

    /// Writes a consistent copy of the store to a new file, while publishes and deliveries go on.
    pub async fn backup(&self, _to: &Path) -> Result<()> {
        todo!()
    }

    /// As last measured; never waits.
    pub fn disk(&self) -> Option<DiskView> {
        todo!()
    }
}

#[async_trait]
impl Backend for Store {
    fn problem(&self) -> Option<String> {
        todo!()
    }

    async fn open_topic(&self, _name: &str, _spec: TopicSpec) -> Result<std::sync::Arc<dyn Topic>> {
        todo!()
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        None
    }

    async fn close(&self) {
        todo!()
    }
}
