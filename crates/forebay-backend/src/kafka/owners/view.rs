//! What the records of the owners' topic add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Peer;

/// How long after the broker stamped its last renewal a claim stands.
pub(super) const HOLD: Duration = Duration::from_secs(10);
const PEER_LIFE: Duration = Duration::from_secs(10);
/// A server that has been silent this long is struck off.
const PEER_KEPT: Duration = Duration::from_secs(3600);

/// A record's value. Each key starts with the format's version and has one writer, so compaction loses nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Note {
    Claim(ClaimNote),
    Peer { url: String, subscriptions: Vec<String> },
    Created { incarnation: u32 },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ClaimNote {
    pub url: String,
    /// The offset of the claim's first record, once it has won.
    pub epoch: Option<i64>,
    pub memo: Option<String>,
    pub released: bool,
}

pub(super) fn claims_prefix(subscription: &str) -> String {
    format!("1/claim/{subscription:?}/")
}

pub(super) const PEERS_PREFIX: &str = "1/peer/";

struct Posted {
    note: Note,
    offset: i64,
    millis: i64,
}

/// A claim on a subscription, as others see it.
pub(super) struct Standing {
    pub key: String,
    pub note: ClaimNote,
    /// The lowest live rank wins.
    pub rank: i64,
    pub is_live: bool,
}

#[derive(Default)]
pub(super) struct View {
    notes: BTreeMap<String, Posted>,
    /// Past the last record read.
    pub position: i64,
    /// The broker's clock when it stored that record. Servers' own clocks play no part.
    millis: i64,
}

impl View {
    pub fn apply(&mut self, key: &str, value: Option<&[u8]>, offset: i64, millis: i64) {
        (self.position, self.millis) = (offset + 1, millis);
        match value.and_then(|value| serde_json::from_slice(value).ok()) {
            Some(note) => self.notes.insert(key.to_owned(), Posted { note, offset, millis }),
            None => self.notes.remove(key),
        };
    }

    fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Posted)> {
        self.notes.range(prefix.to_owned()..).take_while(move |(key, _)| key.starts_with(prefix))
    }

    fn is_within(&self, posted: &Posted, span: Duration) -> bool {
        i128::from(self.millis) - i128::from(posted.millis) < span.as_millis() as i128
    }

    /// In the order of their ranks.
    pub fn claims(&self, subscription: &str) -> Vec<Standing> {
        let standing = |(key, posted): (&String, &Posted)| {
            let Note::Claim(note) = &posted.note else { return None };
            let (rank, is_live) = (note.epoch.unwrap_or(posted.offset), !note.released && self.is_within(posted, HOLD));
            Some(Standing { key: key.clone(), note: note.clone(), rank, is_live })
        };
        let mut claims: Vec<_> = self.under(&claims_prefix(subscription)).filter_map(standing).collect();
        claims.sort_by_key(|claim| claim.rank);
        claims
    }

    pub fn peers(&self) -> Vec<Peer> {
        let alive = self.under(PEERS_PREFIX).filter(|(_, posted)| self.is_within(posted, PEER_LIFE));
        let peer = |(_, posted): (_, &Posted)| match posted.note.clone() {
            Note::Peer { url, subscriptions } => Some(Peer { url, subscriptions }),
            _ => None,
        };
        alive.filter_map(peer).collect()
    }

    pub fn departed_peers(&self) -> Vec<String> {
        let departed = self.under(PEERS_PREFIX).filter(|(_, posted)| !self.is_within(posted, PEER_KEPT));
        departed.map(|(key, _)| key.clone()).collect()
    }

    pub fn note(&self, key: &str) -> Option<&Note> {
        self.notes.get(key).map(|posted| &posted.note)
    }
}
