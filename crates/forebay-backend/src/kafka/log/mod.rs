//! A topic at the broker, as last measured.

mod browse;
mod conditions;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::conditions::Reported;
use crate::kafka::cluster::Cluster;
use crate::kafka::ffi::TopicMetadata;
use crate::kafka::record::RecordAddress;
use crate::kafka::settings::TopicConfig;
use crate::{Browse, Error, Result, clock};

const MEASURE_EVERY: Duration = Duration::from_millis(500);
/// Settings change seldom, so the background reads them only once in so many measurements.
const CONFIG_EVERY: u64 = 10;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct TopicInfo {
    pub metadata: TopicMetadata,
    pub config: TopicConfig,
    /// For each partition, the offsets that can be read.
    pub watermarks: Vec<Range<i64>>,
    /// Where each ends, with what an open transaction holds back.
    pub ends: Vec<i64>,
    /// Since when each has been held back at its present offset.
    pub held_since: Vec<Option<Timestamp>>,
    pub last_published_at: Option<Timestamp>,
}

impl TopicInfo {
    pub fn published(&self) -> u64 {
        self.watermarks.iter().map(|watermarks| watermarks.end.unsigned_abs()).sum()
    }

    pub fn events(&self) -> u64 {
        self.watermarks.iter().map(|watermarks| watermarks.end.abs_diff(watermarks.start)).sum()
    }

    pub fn holds(&self, address: RecordAddress) -> bool {
        let watermarks = self.watermarks.get(address.partition as usize);
        address.incarnation == self.metadata.incarnation
            && watermarks.is_some_and(|watermarks| watermarks.contains(&address.offset))
    }
}

pub(super) struct Log {
    pub cluster: Arc<Cluster>,
    /// Forebay's name for the topic.
    pub name: String,
    pub broker_name: String,
    /// `None` while the topic is missing.
    pub latest: watch::Sender<Option<Arc<TopicInfo>>>,
    /// Measurements go one at a time, so that an older one never replaces a newer.
    measuring: tokio::sync::Mutex<()>,
    /// Of a body, as a moving mean: Kafka tells clients no sizes.
    typical_size: AtomicU64,
    /// When `latest` was last found to hold.
    measured_at: Mutex<Timestamp>,
    reported: Mutex<Reported>,
}

impl Log {
    pub fn new(cluster: Arc<Cluster>, name: &str, broker_name: &str) -> Self {
        let (name, broker_name, latest) = (name.to_owned(), broker_name.to_owned(), watch::Sender::new(None));
        let (measuring, typical_size, measured_at, reported) = Default::default();
        Self { cluster, name, broker_name, latest, measuring, typical_size, measured_at, reported }
    }

    pub fn measured_at(&self) -> Timestamp {
        *self.measured_at.lock()
    }

    pub fn missing(&self) -> Error {
        Error::TopicMissing(self.broker_name.clone())
    }

    pub fn last_info(&self) -> Option<Arc<TopicInfo>> {
        self.latest.borrow().clone()
    }

    /// Updates the typical size: `events` events had `bytes` bytes of bodies in all.
    pub fn sample(&self, events: u64, bytes: u64) {
        if let Some(mean) = bytes.checked_div(events) {
            let before = self.typical_size.load(Ordering::Relaxed);
            self.typical_size.store(if before == 0 { mean } else { (before * 7 + mean + 4) / 8 }, Ordering::Relaxed);
        }
    }

    pub fn estimated_bytes(&self, events: u64) -> u64 {
        events.saturating_mul(self.typical_size.load(Ordering::Relaxed))
    }

    pub async fn keep_measuring(self: Arc<Self>) {
        for round in 1.. {
            tokio::time::sleep(MEASURE_EVERY).await;
            if let Err(error) = self.measure_with(round % CONFIG_EVERY == 0).await {
                tracing::debug!(topic = self.name, "{error}");
            }
        }
    }

    pub async fn measure(&self) -> Result<Arc<TopicInfo>> {
        self.measure_with(false).await
    }

    pub async fn measure_with(&self, fresh_config: bool) -> Result<Arc<TopicInfo>> {
        // Asked before waiting for the lock, so that callers do not each wait out a dead broker one after another.
        let exists = self.cluster.describe(&self.broker_name).await?;
        let permit = async { Ok(self.measuring.lock().await) };
        let _permit = self.cluster.within(&format!("measure {}", self.broker_name), permit).await?;
        let last = self.last_info();
        let metadata = match exists {
            Some(metadata) if last.as_ref().is_some_and(|last| last.metadata == metadata) => metadata,
            // Asked again, because the first answer may be older than `last`.
            _ if self.cluster.describe(&self.broker_name).await?.is_some() => {
                self.cluster.await_partitions(&self.broker_name, 1).await?
            }
            _ => {
                self.latest.send_if_modified(|latest| latest.take().is_some());
                return Err(self.missing());
            }
        };
        let last = last.filter(|last| last.metadata.incarnation == metadata.incarnation);
        // First, so that it is past the watermarks only where a transaction is open.
        let ends = self.cluster.uncommitted_ends(&self.broker_name, metadata.partitions).await?;
        let watermarks = self.cluster.watermarks(&self.broker_name, metadata.partitions).await?;
        let measured_at = clock::now();
        if last.as_ref().is_some_and(|last| last.watermarks != watermarks) {
            self.check_incarnation(metadata.incarnation).await?;
        }
        let config = match &last {
            Some(last) if !fresh_config => last.config,
            _ => TopicConfig::new(self.cluster.config(&self.broker_name).await?),
        };
        let ends: Vec<i64> = ends.iter().zip(&watermarks).map(|(end, it)| end.unwrap_or(0).max(it.end)).collect();
        let held_since = watermarks.iter().zip(&ends).enumerate().map(|(partition, (readable, end))| {
            let same =
                last.as_ref().filter(|last| last.watermarks.get(partition).is_some_and(|it| it.end == readable.end));
            (readable.end < *end).then(|| same.and_then(|last| last.held_since[partition]).unwrap_or(measured_at))
        });
        let held_since = held_since.collect();
        let mut info = TopicInfo { metadata, config, watermarks, ends, held_since, last_published_at: None };
        info.last_published_at = match last {
            Some(last) if info.published() > last.published() => Some(clock::now()),
            Some(last) => last.last_published_at,
            None => self.read_last_time(&info).await,
        };
        let info = Some(Arc::new(info));
        *self.measured_at.lock() = measured_at;
        self.latest.send_if_modified(|latest| std::mem::replace(latest, info.clone()) != info);
        info.ok_or_else(|| self.missing())
    }

    /// Watermarks are asked for by name, so they may be those of a topic that has just replaced this one.
    async fn check_incarnation(&self, incarnation: u32) -> Result<()> {
        match self.cluster.describe(&self.broker_name).await? {
            Some(metadata) if metadata.incarnation != incarnation => {
                Err(Error::Unavailable(format!("the Kafka topic {} has just been made again", self.broker_name)))
            }
            _ => Ok(()),
        }
    }

    /// Unknown where we may publish but not read.
    async fn read_last_time(&self, info: &TopicInfo) -> Option<Timestamp> {
        let last = self.browse(info, Browse::Last, 1).await.ok()?.items.pop()?;
        self.sample(1, last.size());
        Some(last.published_at)
    }
}
