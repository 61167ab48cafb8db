//! Who owns each subscription, agreed through one partition that every server reads.
//!
//! A server appends a claim and reads the log back up to it. The claim wins if no earlier one is live, that is,
//! renewed within [`table::CLAIM_TTL`] by the broker's clock; its offset is its epoch. A lease counts itself valid for
//! less than that from when a confirmed renewal was sent, so it has lapsed before any later claim can win.

mod lease;
mod table;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::Message;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tokio::sync::{Mutex, watch};

use self::lease::KafkaLease;
use self::table::{ClaimRecord, ClaimStatus, OwnerRecord, OwnersTable};
use super::assignment::assign;
use super::client::{PlainConsumer, describe_error};
use super::cluster::Cluster;
use super::creation::NewTopicSpec;
use super::damage::is_damage;
use super::internal_topics::OWNERS_TOPIC;
use super::writer::Outgoing;
use crate::{Claim, Coordinator, Peer, Result};

/// Of a record that is written only to be read back.
const BARRIER_KEY: &str = "1/barrier";
const READING: &str = "read forebay.owners";
const WRITING: &str = "write to forebay.owners";

pub(super) struct KafkaCoordinator {
    cluster: Arc<Cluster>,
    /// The topic's incarnation and the table read from it; the thread that reads it ends with its last receiver.
    following: Mutex<Option<(u32, watch::Receiver<OwnersTable>)>>,
    /// Set by a failure, which may mean that the topic is gone.
    needs_check: AtomicBool,
    /// As in [`ClaimRecord`].
    run: (String, u64),
}

impl KafkaCoordinator {
    pub fn new(cluster: Arc<Cluster>, server_id: String) -> Arc<Self> {
        let run = (server_id, fastrand::u64(..));
        Arc::new(Self { cluster, following: Mutex::default(), needs_check: false.into(), run })
    }

    async fn table(&self) -> Result<watch::Receiver<OwnersTable>> {
        let known = self.following.lock().await.clone();
        if let Some((_, table)) = known.filter(|_| !self.needs_check.swap(false, Relaxed)) {
            return Ok(table);
        }
        // A claim is judged within seconds, by records that compaction must not have touched meanwhile.
        let config = [("message.timestamp.type", "LogAppendTime"), ("min.compaction.lag.ms", "60000")];
        let ensured = self.cluster.ensure(OWNERS_TOPIC, &NewTopicSpec::compacted(1, &config)).await;
        let (metadata, _) = ensured.inspect_err(|_| self.needs_check.store(true, Relaxed))?;
        let mut following = self.following.lock().await;
        if let Some((_, table)) = following.as_ref().filter(|(incarnation, _)| *incarnation == metadata.incarnation) {
            return Ok(table.clone());
        }
        self.cluster.check_own_topic(OWNERS_TOPIC).await?;
        let consumer = self.cluster.call(READING, |cluster| cluster.reader(OWNERS_TOPIC, [(0, 0)])).await?;
        let ((sender, table), cluster) = (watch::channel(OwnersTable::default()), self.cluster.clone());
        let reader = std::thread::Builder::new().name("kafka-owners".into()).spawn(move || {
            while !sender.is_closed() && !cluster.closed.is_cancelled() {
                follow(&cluster, &consumer, &sender);
            }
        });
        reader.map_err(|error| self.cluster.unavailable(READING, error))?;
        Ok(following.insert((metadata.incarnation, table)).1.clone())
    }

    /// Appends the records, where `None` deletes a key, and returns the offset of the last.
    async fn append(&self, records: Vec<(String, Option<OwnerRecord>)>) -> Result<i64> {
        let encode = |record: OwnerRecord| serde_json::to_vec(&record).unwrap_or_default();
        let records = records.into_iter().map(|(key, record)| Outgoing::keyed(0, key, record.map(encode))).collect();
        let written = self.cluster.within(WRITING, self.cluster.records.write(OWNERS_TOPIC, records)).await;
        Ok(written.inspect_err(|_| self.needs_check.store(true, Relaxed))?.last().map_or(0, |last| last.offset))
    }

    /// Appends one record and reads the topic up to it. Then calls `inspect` with the table and the record's offset.
    async fn append_and_read<T>(
        &self,
        key: &str,
        record: Option<OwnerRecord>,
        inspect: impl FnOnce(&OwnersTable, i64) -> T,
    ) -> Result<T> {
        let mut table = self.table().await?;
        let before = table.borrow().position;
        let offset = self.append(vec![(key.to_owned(), record)]).await?;
        let read = async {
            // An offset that was read before it was written belongs to a topic that has been replaced.
            let table = table.wait_for(|table| table.position > offset).await.ok().filter(|_| offset >= before);
            table.map(|table| inspect(&table, offset)).ok_or(KafkaError::Canceled)
        };
        self.cluster.within(READING, read).await.map_err(|error| {
            self.needs_check.store(true, Relaxed);
            let failure = table.borrow().failure.as_ref().map(describe_error);
            failure.map_or(error, |why| self.cluster.unavailable(READING, why))
        })
    }

    /// Remembers which incarnation of a topic Forebay created, or that there is none.
    pub async fn record_created(&self, topic: &str, incarnation: Option<u32>) -> Result<()> {
        let record = incarnation.map(|incarnation| OwnerRecord::Created { incarnation });
        self.append_and_read(&created_key(topic), record, |_, _| ()).await
    }

    pub async fn created(&self, topic: &str) -> Result<Option<u32>> {
        let inspect = |table: &OwnersTable, _| match table.record(&created_key(topic)) {
            Some(OwnerRecord::Created { incarnation }) => Some(*incarnation),
            _ => None,
        };
        self.append_and_read(BARRIER_KEY, None, inspect).await
    }
}

fn created_key(topic: &str) -> String {
    format!("1/created/{topic}")
}

fn follow(cluster: &Cluster, consumer: &PlainConsumer, table: &watch::Sender<OwnersTable>) {
    match consumer.poll(Duration::from_millis(250)) {
        Some(Ok(record)) => {
            let key = String::from_utf8_lossy(record.key().unwrap_or_default());
            let at = record.timestamp().to_millis().unwrap_or_else(|| crate::clock::now().as_millis());
            table.send_modify(|table| table.apply(&key, record.payload(), record.offset(), at));
        }
        Some(Err(error)) if is_damage(&error) => {
            let mut position = table.borrow().position;
            for (_, damage) in cluster.find_damage(OWNERS_TOPIC, [(0, position)]).unwrap_or_default() {
                let Ok(damage) = damage else { continue };
                cluster.note_damage(OWNERS_TOPIC, &damage);
                position = damage.offsets.end;
            }
            table.send_modify(|table| (table.position, table.failure) = (position, Some(error)));
            let _ = assign(consumer, OWNERS_TOPIC, [(0, position)]);
        }
        Some(Err(error)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::TopicAuthorizationFailed) => {
            table.send_modify(|table| table.failure = Some(error));
        }
        _ => {}
    }
}

/// The owner, if one of these claims is live. A dead owner's last renewal may land after its successor's claim.
/// The claims of this server's earlier runs do not count.
fn held_by_another(claims: &[ClaimStatus], ours: &(String, u64)) -> Option<Claim> {
    let has_ended = |(server, run): &(String, u64)| *server == ours.0 && *run != ours.1;
    let live = || claims.iter().filter(|claim| claim.is_live && !claim.record.run.as_ref().is_some_and(has_ended));
    let holder = live().rfind(|claim| claim.record.epoch.is_some()).or_else(|| live().next())?;
    Some(Claim::Held(Some(holder.record.url.clone())))
}

#[async_trait]
impl Coordinator for Arc<KafkaCoordinator> {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        let record = OwnerRecord::Peer { url: me.to_owned(), subscriptions: subscriptions.to_vec() };
        let key = format!("{}{me}", table::PEERS_PREFIX);
        let (peers, departed) =
            self.append_and_read(&key, Some(record), |table, _| (table.peers(), table.departed_peers())).await?;
        self.append(departed.into_iter().map(|key| (key, None)).collect()).await?;
        Ok(peers)
    }

    async fn claim(&self, subscription: &str, me: &str) -> Result<Claim> {
        if let Some(held) = self
            .append_and_read(BARRIER_KEY, None, |table, _| held_by_another(&table.claims(subscription), &self.run))
            .await?
        {
            return Ok(held);
        }
        let key = format!("{}{:032x}", table::claims_prefix(subscription), fastrand::u128(..));
        let (sent, mut record) =
            (Instant::now(), ClaimRecord { url: me.to_owned(), run: Some(self.run.clone()), ..ClaimRecord::default() });
        let inspect = |table: &OwnersTable, offset| (table.claims(subscription), offset);
        let (mut earlier, epoch) =
            self.append_and_read(&key, Some(OwnerRecord::Claim(record.clone())), inspect).await?;
        earlier.retain(|claim| claim.rank < epoch);
        if let Some(held) = held_by_another(&earlier, &self.run) {
            self.append(vec![(key, None)]).await?;
            return Ok(held);
        }
        record.epoch = Some(epoch);
        record.control =
            earlier.iter().rfind(|claim| claim.record.epoch.is_some()).and_then(|claim| claim.record.control.clone());
        let lease = KafkaLease::start(self.clone(), key, record, sent).await?;
        // Only now that the control value is safe in the new claim.
        self.append(earlier.into_iter().map(|claim| (claim.key, None)).collect()).await?;
        Ok(Claim::Owned(lease))
    }
}
