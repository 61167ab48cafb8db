//! What is stored of a topic or a subscription, as JSON. Fields may be added, with defaults, but never changed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::PackedTable;
use crate::settings::Table;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicRecord {
    /// Kept when the topic leaves the file, so that its retention does not shorten unasked.
    pub own: Table,
    pub backend: String,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionRecord {
    pub own: PackedTable,
    /// As resolved, since `own` may leave them to a profile or the defaults.
    pub topics: Vec<String>,
    pub from_file: bool,
    pub created_at: Timestamp,
    /// Topics that it has left, whose backlog, tally and dead letters it still has.
    pub former_topics: Vec<String>,
    /// Its settings that are not built-in defaults, as shown, to tell what the file has changed by the next start.
    #[serde(default)]
    pub settings: Option<PackedTable>,
    /// Events published before this may have met another filter.
    #[serde(default)]
    pub filter_changed_at: Option<Timestamp>,
}

/// Every stored topic and subscription, by name.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub topics: BTreeMap<String, TopicRecord>,
    pub subscriptions: BTreeMap<String, SubscriptionRecord>,
}
