//! What the embedded store keeps for the engine, as JSON. Fields may be added, with defaults, but never changed.

use std::collections::BTreeMap;

use forebay_backend::embedded::{Record, Store};
use forebay_core::diagnosis::Finding;
use forebay_core::dispatcher::Control;
use forebay_core::settings::Table;
use forebay_core::time::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub(crate) trait Kept: Serialize + DeserializeOwned {
    const KIND: &str;

    async fn save(&self, store: &Store, name: &str) -> Result<()> {
        let value = serde_json::to_string(self).map_err(|error| Error::Store(error.to_string()))?;
        Ok(store.save_record(Record { kind: Self::KIND.into(), name: name.into(), value }).await?)
    }

    fn among(records: &[Record]) -> Result<BTreeMap<String, Self>> {
        let read = |record: &Record| {
            let damaged =
                |error| Error::Store(format!("the stored {} {} is damaged: {error}", record.kind, record.name));
            Ok((record.name.clone(), serde_json::from_str(&record.value).map_err(damaged)?))
        };
        records.iter().filter(|record| record.kind == Self::KIND).map(read).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TopicRecord {
    /// Kept when the topic leaves the file, so that its retention does not shorten unasked.
    pub own: Table,
    pub backend: String,
    pub created_at: Timestamp,
}

impl Kept for TopicRecord {
    const KIND: &str = "topic";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SubscriptionRecord {
    pub own: Table,
    /// As resolved, since `own` may leave them to a profile or the defaults.
    pub topics: Vec<String>,
    pub from_file: bool,
    pub created_at: Timestamp,
    /// Embedded topics that it has left, whose backlog, tally and dead letters it still has.
    pub former_topics: Vec<String>,
}

impl SubscriptionRecord {
    pub fn all_topics(&self) -> impl Iterator<Item = &String> {
        self.topics.iter().chain(&self.former_topics)
    }
}

impl Kept for SubscriptionRecord {
    const KIND: &str = "subscription";
}

impl Kept for Control {
    const KIND: &str = "control";
}

/// The findings that were raised, so that a restart neither raises them twice nor forgets to clear them.
impl Kept for Vec<Finding> {
    const KIND: &str = "findings";
}
