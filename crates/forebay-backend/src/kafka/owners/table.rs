//! What the records of the owners' topic add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::error::KafkaError;
use serde::{Deserialize, Serialize};

use crate::Peer;

/// How long after the broker stamped its last renewal a claim is live.
pub(super) const CLAIM_TTL: Duration = Duration::from_secs(10);
const PEER_TTL: Duration = Duration::from_secs(10);
/// A server that has been silent this long is deleted from the topic.
const PEER_KEPT: Duration = Duration::from_secs(3600);

/// A record's value. Each key starts with the format's version and has one writer, so compaction loses nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OwnerRecord {
    Claim(ClaimRecord),
    Peer { url: String, subscriptions: Vec<String> },
    Created { incarnation: u32 },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ClaimRecord {
    pub url: String,
    /// The offset of the claim's first record, once it has won.
    pub epoch: Option<i64>,
    #[serde(rename = "memo")]
    pub control: Option<String>,
    pub released: bool,
    /// The claimant's `server_id`, and a number that differs between its runs.
    #[serde(default)]
    pub run: Option<(String, u64)>,
}

pub(super) fn claims_prefix(subscription: &str) -> String {
    format!("1/claim/{subscription:?}/")
}

pub(super) const PEERS_PREFIX: &str = "1/peer/";

struct StoredRecord {
    record: OwnerRecord,
    offset: i64,
    millis: i64,
}

/// A claim on a subscription, as others see it.
pub(super) struct ClaimStatus {
    pub key: String,
    pub record: ClaimRecord,
    /// The lowest live rank wins.
    pub rank: i64,
    pub is_live: bool,
}

#[derive(Default)]
pub(super) struct OwnersTable {
    records: BTreeMap<String, StoredRecord>,
    /// Past the last record read.
    pub position: i64,
    /// The broker's clock when it stored that record. Servers' own clocks play no part.
    millis: i64,
    /// Why nothing has been read since.
    pub failure: Option<KafkaError>,
}

impl OwnersTable {
    pub fn apply(&mut self, key: &str, value: Option<&[u8]>, offset: i64, millis: i64) {
        (self.position, self.millis, self.failure) = (offset + 1, millis, None);
        match value.and_then(|value| serde_json::from_slice(value).ok()) {
            Some(record) => self.records.insert(key.to_owned(), StoredRecord { record, offset, millis }),
            None => self.records.remove(key),
        };
    }

    fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a StoredRecord)> {
        self.records.range(prefix.to_owned()..).take_while(move |(key, _)| key.starts_with(prefix))
    }

    fn is_within(&self, stored: &StoredRecord, span: Duration) -> bool {
        i128::from(self.millis) - i128::from(stored.millis) < span.as_millis() as i128
    }

    /// In the order of their ranks.
    pub fn claims(&self, subscription: &str) -> Vec<ClaimStatus> {
        let status = |(key, stored): (&String, &StoredRecord)| {
            let OwnerRecord::Claim(record) = &stored.record else { return None };
            let (rank, is_live) =
                (record.epoch.unwrap_or(stored.offset), !record.released && self.is_within(stored, CLAIM_TTL));
            Some(ClaimStatus { key: key.clone(), record: record.clone(), rank, is_live })
        };
        let mut claims: Vec<_> = self.with_prefix(&claims_prefix(subscription)).filter_map(status).collect();
        claims.sort_by_key(|claim| claim.rank);
        claims
    }

    pub fn peers(&self) -> Vec<Peer> {
        let alive = self.with_prefix(PEERS_PREFIX).filter(|(_, stored)| self.is_within(stored, PEER_TTL));
        let peer = |(_, stored): (_, &StoredRecord)| match stored.record.clone() {
            OwnerRecord::Peer { url, subscriptions } => Some(Peer { url, subscriptions }),
            _ => None,
        };
        alive.filter_map(peer).collect()
    }

    pub fn departed_peers(&self) -> Vec<String> {
        let departed = self.with_prefix(PEERS_PREFIX).filter(|(_, stored)| !self.is_within(stored, PEER_KEPT));
        departed.map(|(key, _)| key.clone()).collect()
    }

    pub fn record(&self, key: &str) -> Option<&OwnerRecord> {
        self.records.get(key).map(|stored| &stored.record)
    }
}
