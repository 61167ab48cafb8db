//! The kinds of record in the catalog store, as JSON. Fields may be added, with defaults, but never changed.

use std::collections::BTreeMap;

use forebay_backend::{CatalogStore, Record, clock};
use forebay_core::announced::Announced;
use forebay_core::catalog::{SubscriptionRecord, TopicRecord};
use forebay_core::diagnosis::Finding;
use forebay_core::dispatcher::Control;
use forebay_core::time::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub(crate) trait Stored: Serialize + DeserializeOwned {
    const KIND: &str;

    fn to_record(&self, name: &str) -> Result<Record> {
        let value = serde_json::to_string(self).map_err(|error| Error::Store(error.to_string()))?;
        Ok(Record { kind: Self::KIND.into(), name: name.into(), value })
    }

    async fn save(&self, store: &dyn CatalogStore, name: &str) -> Result<()> {
        Ok(store.save_records(vec![self.to_record(name)?]).await?)
    }

    /// Those of this kind, by name.
    fn among(records: &[Record]) -> Result<BTreeMap<String, Self>> {
        records.iter().filter(|record| record.kind == Self::KIND).map(Self::read).collect()
    }

    /// As [`Self::among`], letting go of each record as it is read.
    fn taken_from(records: Vec<Record>) -> Result<BTreeMap<String, Self>> {
        let mut by_name = BTreeMap::new();
        for record in records.into_iter().filter(|record| record.kind == Self::KIND) {
            by_name.extend([Self::read(&record)?]);
        }
        Ok(by_name)
    }

    fn read(record: &Record) -> Result<(String, Self)> {
        let damaged = |error| Error::Store(format!("the stored {} {} is damaged: {error}", record.kind, record.name));
        Ok((record.name.clone(), serde_json::from_str(&record.value).map_err(damaged)?))
    }
}

impl Stored for TopicRecord {
    const KIND: &str = "topic";
}

impl Stored for SubscriptionRecord {
    const KIND: &str = "subscription";
}

impl Stored for Control {
    const KIND: &str = "control";
}

impl Stored for Vec<Finding> {
    const KIND: &str = "findings";
}

impl Stored for Announced {
    const KIND: &str = "announced";
}

/// When the data directory was first opened by a release that stores something in a new way.
#[derive(Serialize, Deserialize)]
pub(crate) struct Upgrade {
    at: Timestamp,
}

impl Stored for Upgrade {
    const KIND: &str = "upgrade";
}

impl Upgrade {
    /// The first release stored `ce-*` headers without decoding them.
    pub const CLOUDEVENTS: &str = "cloudevents";

    pub fn now() -> Self {
        Self { at: clock::now() }
    }

    pub fn recorded(name: &str, records: &[Record]) -> Result<Option<Timestamp>> {
        Ok(Self::among(records)?.get(name).map(|upgrade| upgrade.at))
    }

    /// Now, if it has not been recorded yet.
    pub async fn time(name: &str, records: &[Record], store: &dyn CatalogStore) -> Result<Timestamp> {
        if let Some(at) = Self::recorded(name, records)? {
            return Ok(at);
        }
        let upgrade = Self::now();
        // A server on a full disk must still start, and deliver.
        if let Err(error) = upgrade.save(store, name).await {
            tracing::warn!(%error, name, "cannot record an upgrade; the next start tries again");
        }
        Ok(upgrade.at)
    }
}
