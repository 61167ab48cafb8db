//! A topic at the broker, as last measured.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_core::time::Timestamp;
use tokio::sync::watch;

use crate::kafka::cluster::Cluster;
use crate::kafka::ffi::Shape;
use crate::kafka::record::Address;
use crate::kafka::settings::Rules;
use crate::{Browse, Error, Result, clock};

const MEASURE_EVERY: Duration = Duration::from_millis(500);
/// Settings change seldom, so the background reads them only once in so many measurements.
const RULES_EVERY: u64 = 10;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::kafka) struct Measure {
    pub shape: Shape,
    pub rules: Rules,
    /// For each partition, from its low watermark to its high one.
    pub held: Vec<Range<i64>>,
    pub last_published_at: Option<Timestamp>,
}

impl Measure {
    pub fn published(&self) -> u64 {
        self.held.iter().map(|held| held.end.unsigned_abs()).sum()
    }

    pub fn events(&self) -> u64 {
        self.held.iter().map(|held| held.end.abs_diff(held.start)).sum()
    }

    pub fn holds(&self, address: Address) -> bool {
        let held = self.held.get(address.partition as usize);
        address.incarnation == self.shape.incarnation && held.is_some_and(|held| held.contains(&address.offset))
    }
}

pub(in crate::kafka) struct Log {
    pub cluster: Arc<Cluster>,
    /// Forebay's name for the topic.
    pub name: String,
    pub broker_name: String,
    /// `None` while the topic is missing.
    pub latest: watch::Sender<Option<Arc<Measure>>>,
    /// Measurements go one at a time, so that an older one never replaces a newer.
    measuring: tokio::sync::Mutex<()>,
    /// Of a body, as a moving mean: Kafka tells clients no sizes.
    typical_size: AtomicU64,
}

impl Log {
    pub fn new(cluster: Arc<Cluster>, name: &str, broker_name: &str) -> Self {
        let (name, broker_name, latest) = (name.to_owned(), broker_name.to_owned(), watch::Sender::new(None));
        Self { cluster, name, broker_name, latest, measuring: Default::default(), typical_size: AtomicU64::new(0) }
    }

    pub fn missing(&self) -> Error {
        Error::TopicMissing(self.broker_name.clone())
    }

    pub fn last_measure(&self) -> Option<Arc<Measure>> {
        self.latest.borrow().clone()
    }

    /// Notes that `events` events had `bytes` bytes of bodies between them.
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
            if let Err(error) = self.measure_with(round % RULES_EVERY == 0).await {
                tracing::debug!(topic = self.name, "{error}");
            }
        }
    }

    pub async fn measure(&self) -> Result<Arc<Measure>> {
        self.measure_with(false).await
    }

    pub async fn measure_with(&self, fresh_rules: bool) -> Result<Arc<Measure>> {
        // Asked before waiting for a turn, so that callers do not each wait out a dead broker one after another.
        let exists = self.cluster.describe(&self.broker_name).await?;
        let turn = async { Ok(self.measuring.lock().await) };
        let _turn = self.cluster.within(&format!("measure {}", self.broker_name), turn).await?;
        let last = self.last_measure();
        let shape = match exists {
            Some(shape) if last.as_ref().is_some_and(|last| last.shape == shape) => shape,
            // Asked again, because the first answer may be older than `last`.
            _ if self.cluster.describe(&self.broker_name).await?.is_some() => {
                self.cluster.await_partitions(&self.broker_name, 1).await?
            }
            _ => {
                self.latest.send_if_modified(|latest| latest.take().is_some());
                return Err(self.missing());
            }
        };
        let last = last.filter(|last| last.shape.incarnation == shape.incarnation);
        let held = self.cluster.watermarks(&self.broker_name, shape.partitions).await?;
        if last.as_ref().is_some_and(|last| last.held != held) {
            self.check_incarnation(shape.incarnation).await?;
        }
        let rules = match &last {
            Some(last) if !fresh_rules => last.rules,
            _ => Rules::new(&self.cluster.config(&self.broker_name).await?),
        };
        let mut measure = Measure { shape, rules, held, last_published_at: None };
        measure.last_published_at = match last {
            Some(last) if measure.published() > last.published() => Some(clock::now()),
            Some(last) => last.last_published_at,
            None => self.read_last_time(&measure).await,
        };
        let measure = Some(Arc::new(measure));
        self.latest.send_if_modified(|latest| std::mem::replace(latest, measure.clone()) != measure);
        measure.ok_or_else(|| self.missing())
    }

    /// Watermarks are asked for by name, so they may be those of a topic that has just taken this one's place.
    async fn check_incarnation(&self, incarnation: u32) -> Result<()> {
        match self.cluster.describe(&self.broker_name).await? {
            Some(shape) if shape.incarnation != incarnation => {
                Err(Error::Unavailable(format!("the Kafka topic {} has just been made again", self.broker_name)))
            }
            _ => Ok(()),
        }
    }

    /// Unknown where we may publish but not read.
    async fn read_last_time(&self, measure: &Measure) -> Option<Timestamp> {
        let last = self.browse(measure, Browse::Last, 1).await.ok()?.items.pop()?;
        self.sample(1, last.size());
        Some(last.published_at)
    }
}
