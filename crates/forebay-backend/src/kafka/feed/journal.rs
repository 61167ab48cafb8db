//! A feed's [`Progress`], kept in a compacted topic as a snapshot and the deltas since.
//!
//! Each attachment is a *session*, numbered by the offset of a marker that it appends while its lease is valid. It
//! reads up to that marker, and saves a snapshot before it hands over any event. A reader takes only the highest
//! session that has a whole snapshot, so whatever a superseded owner still writes is ignored. Sessions have keys of
//! their own, so such a write cannot displace a good record through compaction either.
//!
//! A session's snapshots start *generations*, which use two sets of keys in turn: the one being overwritten is never
//! the newest whole one, and compaction keeps the journal within twice its snapshot and deltas.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;

use rdkafka::Message;
use serde::Serialize;

use super::FeedNames;
use super::progress::{Delta, Progress};
use crate::kafka::cluster::Cluster;
use crate::kafka::creation::NewTopicSpec;
use crate::kafka::internal_topics::STATE_TOPIC;
use crate::kafka::writer::Outgoing;
use crate::{Error, Lease, Result, broker};

/// Part of the format: a feed's journal is in the partition that its name hashes to.
const PARTITIONS: u32 = 16;
const VERSION: u8 = 1;
/// An entry is JSON, cut into records of at most this size.
const PART_BYTES: usize = 512 * 1024;
/// A snapshot is due once the deltas are larger than both the last one and this.
const DELTA_BYTES_MIN: usize = 32 * 1024;

/// A record's value is the version, whether it ends an entry, the generation, and a part of the entry.
fn frame(ends_entry: bool, generation: u64, part: &[u8]) -> Vec<u8> {
    [&[VERSION, u8::from(ends_entry)][..], &generation.to_be_bytes(), part].concat()
}

fn unframe(value: &[u8]) -> Option<(bool, u64, &[u8])> {
    let [VERSION, ends_entry, rest @ ..] = value else { return None };
    let (generation, part) = rest.split_first_chunk()?;
    Some((*ends_entry == 1, u64::from_be_bytes(*generation), part))
}

/// The latest value of each key, by what follows the feed's prefix: `SESSION/SET/INDEX`.
type Records = HashMap<String, Vec<u8>>;

fn replay(records: &Records) -> std::result::Result<Option<Progress>, String> {
    let mut generations = BTreeMap::<(u64, u64), BTreeMap<u64, (bool, &[u8])>>::new();
    for (key, value) in records {
        let numbers: Option<Vec<u64>> = key.split('/').map(|number| number.parse().ok()).collect();
        let (Some(&[session, _, index]), Some((ends_entry, generation, part))) = (numbers.as_deref(), unframe(value))
        else {
            return Err("it was written by a newer Forebay, or by another program".into());
        };
        generations.entry((session, generation)).or_default().insert(index, (ends_entry, part));
    }
    for parts in generations.values().rev() {
        let unbroken: Vec<_> = (0..).map_while(|index| parts.get(&index)).collect();
        let whole = unbroken.split_inclusive(|(ends, _)| *ends).filter(|parts| matches!(parts, [.., (true, _)]));
        let mut entries = whole.map(|parts| parts.iter().map(|(_, part)| *part).collect::<Vec<_>>().concat());
        let Some(snapshot) = entries.next() else { continue };
        let mut progress: Progress = serde_json::from_slice(&snapshot).map_err(|error| error.to_string())?;
        for delta in entries {
            progress.apply(serde_json::from_slice(&delta).map_err(|error| error.to_string())?);
        }
        return Ok(Some(progress));
    }
    Ok(None)
}

pub(super) struct Journal {
    cluster: Arc<Cluster>,
    lease: Option<Arc<dyn Lease>>,
    prefix: String,
    partition: i32,
    session: i64,
    generation: u64,
    index: u64,
    snapshot_bytes: usize,
    delta_bytes: usize,
    /// Also set while an entry is on its way, so that none follows one that failed or was abandoned.
    is_sealed: bool,
    /// What earlier sessions left.
    inherited: Records,
}

impl Journal {
    pub async fn open(cluster: Arc<Cluster>, names: &FeedNames, lease: Option<Arc<dyn Lease>>) -> Result<Self> {
        let (metadata, _) = cluster.ensure(STATE_TOPIC, &NewTopicSpec::compacted(PARTITIONS as i32, &[])).await?;
        if metadata.partitions < PARTITIONS as i32 {
            let why = format!("it needs {PARTITIONS} partitions, and has {}", metadata.partitions);
            return Err(cluster.unavailable(&format!("keep Forebay's state in {STATE_TOPIC}"), why));
        }
        cluster.check_own_topic(STATE_TOPIC).await?;
        let mut journal = Self {
            cluster,
            lease,
            prefix: names.key(),
            partition: (crc32fast::hash(names.key().as_bytes()) % PARTITIONS) as i32,
            session: 0,
            generation: 0,
            index: 0,
            snapshot_bytes: 0,
            delta_bytes: 0,
            is_sealed: false,
            inherited: Records::new(),
        };
        journal.session = journal.write(vec![journal.record("", None)]).await?;
        journal.inherited = journal.read().await?;
        Ok(journal)
    }

    async fn read(&self) -> Result<Records> {
        let (prefix, marker) = (self.prefix.clone(), self.session);
        let range = HashMap::from([(self.partition, 0..marker + 1)]);
        let scan =
            self.cluster.scan(STATE_TOPIC, range, (Records::new(), false), move |(records, is_whole), record| {
                *is_whole = record.offset() == marker;
                if let Some(key) = record.key().and_then(|key| key.strip_prefix(prefix.as_bytes())) {
                    let key = String::from_utf8_lossy(key).into_owned();
                    match record.payload() {
                        Some(value) => records.insert(key, value.to_vec()),
                        None => records.remove(&key),
                    };
                }
                ControlFlow::Continue(())
            });
        match scan.await? {
            (records, true) => Ok(records),
            // A new leader may for a moment show less than was confirmed.
            _ => Err(self.cluster.unavailable(&format!("read {STATE_TOPIC}"), "it ended early")),
        }
    }

    /// As the last session left it; `None` for a new feed.
    pub fn inherited_progress(&self) -> Result<Option<Progress>> {
        let unreadable =
            |why| Error::Store(format!("the state under {} in {STATE_TOPIC} is unreadable: {why}", self.prefix));
        replay(&self.inherited).map_err(unreadable)
    }

    /// Whether what was inherited may not be all that was written.
    pub async fn may_have_lost_records(&self) -> Result<bool> {
        if self.inherited.is_empty() && self.cluster.has_unsafe_settings(STATE_TOPIC) {
            let watermarks = self.cluster.watermarks(STATE_TOPIC, PARTITIONS as i32).await?;
            if watermarks.get(self.partition as usize).is_some_and(|watermarks| watermarks.start > 0) {
                return Ok(true);
            }
        }
        Ok(self.cluster.has_damage(STATE_TOPIC, self.partition))
    }

    pub async fn erase_inherited(&mut self) -> Result<()> {
        let keys = std::mem::take(&mut self.inherited).into_keys();
        self.write(keys.map(|key| self.record(&key, None)).collect()).await.map(drop)
    }

    /// Fails once nothing more may be written.
    pub fn check(&self) -> Result<()> {
        self.check_lease()?;
        if self.is_sealed { Err(Error::Unavailable("the feed must be attached afresh".into())) } else { Ok(()) }
    }

    pub fn seal(&mut self) {
        self.is_sealed = true;
    }

    fn check_lease(&self) -> Result<()> {
        broker::check_lease(self.lease.as_deref())
    }

    pub async fn snapshot(&mut self, progress: &Progress) -> Result<()> {
        (self.generation, self.index, self.delta_bytes) = (self.generation + 1, 0, 0);
        self.snapshot_bytes = self.append(progress).await?;
        Ok(())
    }

    /// Saves the delta durably, and applies it.
    pub async fn advance(&mut self, progress: &mut Progress, delta: Delta) -> Result<()> {
        if self.delta_bytes > self.snapshot_bytes.max(DELTA_BYTES_MIN) {
            progress.apply(delta);
            return self.snapshot(progress).await;
        }
        self.delta_bytes += self.append(&delta).await?;
        progress.apply(delta);
        Ok(())
    }

    async fn append(&mut self, entry: &(impl Serialize + Sync)) -> Result<usize> {
        let json = serde_json::to_vec(entry).map_err(|error| Error::Store(error.to_string()))?;
        let (mut records, mut parts) = (Vec::new(), json.chunks(PART_BYTES).peekable());
        while let Some(part) = parts.next() {
            let key = format!("{}/{}/{}", self.session, self.generation % 2, self.index);
            records.push(self.record(&key, Some(frame(parts.peek().is_none(), self.generation, part))));
            self.index += 1;
        }
        self.check()?;
        self.seal();
        self.write(records).await?;
        self.is_sealed = false;
        Ok(json.len())
    }

    fn record(&self, key: &str, value: Option<Vec<u8>>) -> Outgoing {
        Outgoing::keyed(self.partition, format!("{}{key}", self.prefix), value)
    }

    /// Returns the last record's offset. A lease that is still valid afterwards proves that any later owner reads it.
    async fn write(&self, records: Vec<Outgoing>) -> Result<i64> {
        self.check_lease()?;
        let written = self
            .cluster
            .within("save a subscription's place in forebay.state", self.cluster.records.write(STATE_TOPIC, records))
            .await?;
        self.check_lease().map(|()| written.last().map_or(0, |last| last.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A journal of `(key, ends its entry, generation, JSON)`, and the count of acknowledged events that it gives.
    fn acked(records: &[(&str, bool, u64, &str)]) -> Option<u64> {
        let record = |&(key, ends, generation, json): &(&str, _, _, &str)| {
            (key.to_owned(), frame(ends, generation, json.as_bytes()))
        };
        replay(&records.iter().map(record).collect()).unwrap().map(|progress| progress.totals.tally.acked)
    }

    /// Spelt out, because every later version must go on reading it.
    const SNAPSHOT: &str = r#"{"incarnation":7,"began":{"0":0},"finished":{"0":[0,1,2,3]},"tries":{"0":{"1":{"count":2}}},
        "dead":[0,1],"redriven":[],"redriven_at":"1970-01-01T00:00:00Z","account":{"tally":{"acked":1}},
        "outlook":{"backlog":2,"oldest":"2026-01-31T09:00:00Z","has_gaps":false,"estimated":false}}"#;
    const DELTA: &str = r#"{"finished":{"0":[1,1]},"tally":{"acked":2}}"#;

    #[test]
    fn a_superseded_sessions_late_writes_are_ignored() {
        assert_eq!(acked(&[("5/1/0", true, 1, SNAPSHOT), ("5/1/1", true, 1, DELTA)]), Some(2));
        assert_eq!(
            acked(&[("5/0/0", true, 8, SNAPSHOT), ("5/0/1", true, 8, DELTA), ("10/1/0", true, 1, SNAPSHOT)]),
            Some(1)
        );
    }

    #[test]
    fn an_entry_counts_only_when_it_and_all_before_it_are_whole() {
        let (head, tail) = DELTA.split_at(9);
        let snapshot = ("5/1/0", true, 1, SNAPSHOT);
        assert_eq!(acked(&[snapshot, ("5/1/1", false, 1, head), ("5/1/2", true, 1, tail)]), Some(2));
        assert_eq!(acked(&[snapshot, ("5/1/1", false, 1, head)]), Some(1));
        assert_eq!(acked(&[snapshot, ("5/1/2", true, 1, DELTA)]), Some(1));
        assert_eq!(acked(&[snapshot, ("5/0/0", false, 2, "{"), ("9/1/0", false, 1, "{")]), Some(1));
        assert_eq!(acked(&[("5/1/1", true, 1, DELTA)]), None);
    }

    #[test]
    fn a_newer_format_is_refused_rather_than_taken_for_a_new_feed() {
        assert!(replay(&Records::from([("5/1/0".into(), vec![VERSION + 1; 12])])).is_err());
    }
}
