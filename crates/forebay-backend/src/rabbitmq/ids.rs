//! Ids for messages that have none. No I/O.
//!
//! RabbitMQ gives a message nothing that tells it from an identical one. So an id is half a hash of the message, its
//! *fingerprint*, and half a unique number. The journal keeps it until the event is finished, and a message that is
//! delivered again takes an unfinished id with its fingerprint: which of them does not matter.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

use compact_str::format_compact;
use forebay_core::event::EventId;
use serde::{Deserialize, Serialize};

use super::message::{self, Incoming};

const RECENT_MAX: usize = 4096;

/// The part of a journal record that is about ids.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct IdChanges {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    given: Vec<EventId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    finished: Vec<EventId>,
    /// Finished too, but their acks come after this record. They take the place of an earlier record's.
    #[serde(skip_serializing_if = "Option::is_none")]
    acking: Option<Vec<EventId>>,
    /// This many of the subscription's first events were there under a release whose ids were the whole hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    hashed: Option<u64>,
}

#[derive(Default)]
pub struct GivenIds {
    /// Of events that have been handed over, by tag.
    held: HashMap<u64, u128>,
    /// Of events that have yet to come back from an earlier owner.
    inherited: BTreeSet<u128>,
    /// Of events that an earlier owner finished, and may not have acknowledged.
    perhaps_acked: BTreeSet<u128>,
    /// Recent fingerprints, and whether each came more than once.
    recent: HashMap<u64, bool>,
    /// The journal's latest `acking` is not empty.
    is_acking: bool,
    hashed: u64,
    /// How many of those are yet to be handed over, and the fingerprints of the ones that were.
    hashed_left: u64,
    hashed_seen: HashSet<u64>,
    unsaved: IdChanges,
}

fn parse(id: &str) -> Option<u128> {
    u128::from_str_radix(id, 16).ok()
}

fn show(id: u128) -> EventId {
    format_compact!("{id:032x}")
}

fn fingerprint(id: u128) -> u64 {
    (id >> 64) as u64
}

fn first_with(ids: &BTreeSet<u128>, wanted: u64) -> Option<u128> {
    ids.range(u128::from(wanted) << 64..).next().copied().filter(|id| fingerprint(*id) == wanted)
}

impl GivenIds {
    /// Takes in a record of the journal.
    pub fn restore(&mut self, changes: IdChanges) {
        self.inherited.extend(changes.given.iter().filter_map(|id| parse(id)));
        for id in changes.finished.iter().chain(changes.acking.iter().flatten()).filter_map(|id| parse(id)) {
            self.inherited.remove(&id);
        }
        if let Some(acking) = changes.acking {
            self.perhaps_acked = acking.iter().filter_map(|id| parse(id)).collect();
        }
        self.hashed = changes.hashed.unwrap_or(self.hashed);
    }

    /// Follows the last record. `older_backlog` is what an older release has left, if it was the last owner.
    pub fn begin(&mut self, finished: u64, older_backlog: Option<u64>) {
        self.perhaps_acked.retain(|id| first_with(&self.inherited, fingerprint(*id)).is_none());
        self.hashed = older_backlog.map_or(self.hashed, |backlog| finished + backlog);
        self.hashed_left = self.hashed.saturating_sub(finished);
        if self.hashed_left == 0 {
            self.hashed = 0;
        }
        (self.unsaved.acking, self.unsaved.hashed) = (Some(Vec::new()), Some(self.hashed));
    }

    /// Sees every message that is handed over, and gives it an id if it has none.
    pub fn hand_over(&mut self, Incoming { arrival, event }: &mut Incoming) {
        let is_older = self.hashed_left > 0;
        self.hashed_left -= u64::from(is_older);
        if !arrival.is_redelivered {
            self.perhaps_acked.clear();
        }
        if !arrival.is_unnamed {
            return;
        }
        let keeps_hash = is_older && self.hashed_seen.insert(arrival.fingerprint);
        if self.recent.len() == RECENT_MAX {
            self.recent.clear();
        }
        self.recent.entry(arrival.fingerprint).and_modify(|is_repeated| *is_repeated = true).or_default();
        let from = |ids: &mut BTreeSet<u128>| {
            first_with(ids, arrival.fingerprint).filter(|id| arrival.is_redelivered && ids.remove(id))
        };
        let id = from(&mut self.inherited).unwrap_or_else(|| {
            let known = from(&mut self.perhaps_acked).or_else(|| parse(&event.id).filter(|_| keeps_hash));
            let id = known.unwrap_or_else(|| {
                let number = (message::stamp().as_micros().unsigned_abs() << 12) | fastrand::u64(..1 << 12);
                (u128::from(arrival.fingerprint) << 64) | u128::from(number)
            });
            self.unsaved.given.push(show(id));
            id
        });
        self.held.insert(arrival.tag, id);
        event.id = show(id);
    }

    /// A crash before the acks would bring these messages back, and they should then have their ids. But a consumer
    /// drops an event whose id it knows, so an id is forgotten at once where an identical message could be given it.
    pub fn finish(&mut self, tags: &[u64], is_buffered: impl Fn(u64) -> bool) {
        let mut acking = Vec::new();
        for id in tags.iter().filter_map(|tag| self.held.remove(tag)) {
            let has_twin = self.recent.get(&fingerprint(id)) == Some(&true) || is_buffered(fingerprint(id));
            let list = if has_twin { &mut self.unsaved.finished } else { &mut acking };
            list.push(show(id));
        }
        let is_acking = !acking.is_empty();
        if std::mem::replace(&mut self.is_acking, is_acking) || is_acking {
            self.unsaved.acking = Some(acking);
        }
    }

    /// Whether [`Self::finish`] must be called again soon, even with nothing to finish.
    pub fn is_acking(&self) -> bool {
        self.is_acking
    }

    /// The fingerprint of the message that will be given this id when it is handed over.
    pub fn awaited(&self, id: &str) -> Option<u64> {
        parse(id).filter(|id| self.inherited.contains(id)).map(fingerprint)
    }

    pub fn forget_inherited(&mut self) {
        self.unsaved.finished.extend(take(&mut self.inherited).into_iter().map(show));
        self.perhaps_acked.clear();
    }

    pub fn count(&self) -> usize {
        self.held.len() + self.inherited.len()
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.given.is_empty()
    }

    pub fn take_unsaved(&mut self) -> IdChanges {
        take(&mut self.unsaved)
    }

    /// All that is known, as records of up to `size` ids. There is at least one.
    pub fn take_all(&mut self, size: usize) -> Vec<IdChanges> {
        let all: Vec<u128> = self.held.values().chain(&self.inherited).copied().collect();
        let given = |ids: &[u128]| IdChanges { given: ids.iter().copied().map(show).collect(), ..IdChanges::default() };
        let last = IdChanges { given: Vec::new(), hashed: Some(self.hashed), ..self.take_unsaved() };
        all.chunks(size).map(given).chain([last]).collect()
    }
}
