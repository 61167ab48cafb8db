//! Who owns each subscription, agreed through one partition that every server reads.
//!
//! A server appends a claim and reads the log back up to it. The claim wins if no earlier one is live, that is,
//! renewed within [`view::HOLD`] by the broker's clock; its offset is its epoch. A lease counts itself valid for less
//! than that from when a confirmed renewal was sent, so it has lapsed before any later claim can win.

mod lease;
mod view;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::Message;
use rdkafka::error::KafkaError;
use tokio::sync::{Mutex, watch};

use self::lease::KafkaLease;
use self::view::{ClaimNote, Note, Standing, View};
use super::admin::Blueprint;
use super::cluster::{Cluster, Fetcher};
use super::writer::Outgoing;
use crate::{Claim, Coordinator, Peer, Result};

pub(super) const TOPIC: &str = "forebay.owners";
/// Of a record that is written only to be read back.
const BARRIER_KEY: &str = "1/barrier";

pub(super) struct Board {
    cluster: Arc<Cluster>,
    /// The topic's incarnation and the view of it; the thread that reads it ends with its last receiver.
    following: Mutex<Option<(u32, watch::Receiver<View>)>>,
    /// Set by a failure, which may mean that the topic is gone.
    doubtful: AtomicBool,
}

impl Board {
    pub fn new(cluster: Arc<Cluster>) -> Arc<Self> {
        Arc::new(Self { cluster, following: Mutex::default(), doubtful: false.into() })
    }

    async fn view(&self) -> Result<watch::Receiver<View>> {
        let known = self.following.lock().await.clone();
        if let Some((_, view)) = known.filter(|_| !self.doubtful.swap(false, Relaxed)) {
            return Ok(view);
        }
        // A claim is judged within seconds, by records that compaction must not have touched meanwhile.
        let config = [("message.timestamp.type", "LogAppendTime"), ("min.compaction.lag.ms", "60000")];
        let ensured = self.cluster.ensure(TOPIC, &Blueprint::compacted(1, &config)).await;
        let (shape, _) = ensured.inspect_err(|_| self.doubtful.store(true, Relaxed))?;
        let mut following = self.following.lock().await;
        if let Some((_, view)) = following.as_ref().filter(|(incarnation, _)| *incarnation == shape.incarnation) {
            return Ok(view.clone());
        }
        let consumer = self.cluster.call("read the owners", |cluster| cluster.reader(TOPIC, [(0, 0)])).await?;
        let ((sender, view), closed) = (watch::channel(View::default()), self.cluster.closed.clone());
        let reader = std::thread::Builder::new().name("kafka-owners".into()).spawn(move || {
            while !sender.is_closed() && !closed.is_cancelled() {
                follow(&consumer, &sender);
            }
        });
        reader.map_err(|error| self.cluster.unavailable("read the owners", error))?;
        Ok(following.insert((shape.incarnation, view)).1.clone())
    }

    /// Appends the notes, where `None` deletes a key, and returns the offset of the last.
    async fn post(&self, notes: Vec<(String, Option<Note>)>) -> Result<i64> {
        let encode = |note: Note| serde_json::to_vec(&note).unwrap_or_default();
        let records = notes.into_iter().map(|(key, note)| Outgoing::keyed(0, key, note.map(encode))).collect();
        let written = self.cluster.within("record an owner", self.cluster.records.write(TOPIC, records)).await;
        Ok(written.inspect_err(|_| self.doubtful.store(true, Relaxed))?.last().map_or(0, |last| last.offset))
    }

    /// Posts one note, and has `look` see every record up to it, with its offset.
    async fn post_and_read<T>(&self, key: &str, note: Option<Note>, look: impl FnOnce(&View, i64) -> T) -> Result<T> {
        let mut view = self.view().await?;
        let before = view.borrow().position;
        let offset = self.post(vec![(key.to_owned(), note)]).await?;
        let read = async {
            // An offset that was read before it was written belongs to a topic that has been replaced.
            let view = view.wait_for(|view| view.position > offset).await.ok().filter(|_| offset >= before);
            view.map(|view| look(&view, offset)).ok_or(KafkaError::Canceled)
        };
        self.cluster.within("read the owners", read).await.inspect_err(|_| self.doubtful.store(true, Relaxed))
    }

    /// Remembers which incarnation of a topic Forebay created, or that there is none.
    pub async fn note_created(&self, topic: &str, incarnation: Option<u32>) -> Result<()> {
        let note = incarnation.map(|incarnation| Note::Created { incarnation });
        self.post_and_read(&created_key(topic), note, |_, _| ()).await
    }

    pub async fn created(&self, topic: &str) -> Result<Option<u32>> {
        let look = |view: &View, _| match view.note(&created_key(topic)) {
            Some(Note::Created { incarnation }) => Some(*incarnation),
            _ => None,
        };
        self.post_and_read(BARRIER_KEY, None, look).await
    }
}

fn created_key(topic: &str) -> String {
    format!("1/created/{topic}")
}

fn follow(consumer: &Fetcher, view: &watch::Sender<View>) {
    if let Some(Ok(record)) = consumer.poll(Duration::from_millis(250)) {
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        let at = record.timestamp().to_millis().unwrap_or_else(|| crate::clock::now().as_millis());
        view.send_modify(|view| view.apply(&key, record.payload(), record.offset(), at));
    }
}

/// Where a live claim among these stands in the way. A dead owner's last renewal may land after its heir's claim.
fn held(claims: &[Standing]) -> Option<Claim> {
    let live = || claims.iter().filter(|claim| claim.is_live);
    let holder = live().rfind(|claim| claim.note.epoch.is_some()).or_else(|| live().next())?;
    Some(Claim::Held(Some(holder.note.url.clone())))
}

#[async_trait]
impl Coordinator for Arc<Board> {
    async fn announce(&self, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        let note = Note::Peer { url: me.to_owned(), subscriptions: subscriptions.to_vec() };
        let key = format!("{}{me}", view::PEERS_PREFIX);
        let (peers, departed) =
            self.post_and_read(&key, Some(note), |view, _| (view.peers(), view.departed_peers())).await?;
        self.post(departed.into_iter().map(|key| (key, None)).collect()).await?;
        Ok(peers)
    }

    async fn claim(&self, subscription: &str, me: &str) -> Result<Claim> {
        if let Some(held) = self.post_and_read(BARRIER_KEY, None, |view, _| held(&view.claims(subscription))).await? {
            return Ok(held);
        }
        let key = format!("{}{:032x}", view::claims_prefix(subscription), fastrand::u128(..));
        let (sent, mut note) = (Instant::now(), ClaimNote { url: me.to_owned(), ..ClaimNote::default() });
        let look = |view: &View, offset| (view.claims(subscription), offset);
        let (mut earlier, epoch) = self.post_and_read(&key, Some(Note::Claim(note.clone())), look).await?;
        earlier.retain(|claim| claim.rank < epoch);
        if let Some(held) = held(&earlier) {
            self.post(vec![(key, None)]).await?;
            return Ok(held);
        }
        note.epoch = Some(epoch);
        note.memo = earlier.iter().rfind(|claim| claim.note.epoch.is_some()).and_then(|claim| claim.note.memo.clone());
        let lease = KafkaLease::start(self.clone(), key, note, sent).await?;
        // Only now that the memo is safe in the new claim.
        self.post(earlier.into_iter().map(|claim| (claim.key, None)).collect()).await?;
        Ok(Claim::Owned(lease))
    }
}
