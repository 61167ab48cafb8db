//! One topic: opening it, publishing to it, and attaching its feeds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::TopicState;
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::cluster::Cluster;
use super::log::{Log, TopicInfo};
use super::owners::KafkaCoordinator;
use super::publish::Publisher;
use super::{feed, settings};
use crate::{Attached, Browse, Error, FeedSpec, Page, Result, Topic, TopicSpec, broker};

pub(super) struct KafkaTopic {
    log: Arc<Log>,
    coordinator: Arc<KafkaCoordinator>,
    scratch: PathBuf,
    spec: Mutex<TopicSpec>,
    publisher: Publisher,
    _measuring: DropGuard,
}

impl KafkaTopic {
    pub async fn open(
        cluster: Arc<Cluster>,
        coordinator: Arc<KafkaCoordinator>,
        scratch: PathBuf,
        name: &str,
        spec: TopicSpec,
    ) -> Result<Self> {
        let broker_name = spec.settings.broker_name.as_deref().unwrap_or(name);
        settings::check_name(broker_name)?;
        let dropped = cluster.closed.child_token();
        let log = Arc::new(Log::new(cluster, name, broker_name));
        let topic = Self {
            publisher: Publisher::new(log.clone()),
            log,
            coordinator,
            scratch,
            spec: Mutex::new(spec.clone()),
            _measuring: dropped.clone().drop_guard(),
        };
        let info = topic.measure_or_create().await?;
        if let Err(error) = topic.apply(&spec, &info, BTreeSet::new()).await {
            // The topic can be used as it is, and the difference shows as drift.
            tracing::warn!(topic = name, "{error}");
        }
        tokio::spawn(dropped.run_until_cancelled_owned(topic.log.clone().keep_measuring()));
        Ok(topic)
    }

    async fn measure_or_create(&self) -> Result<Arc<TopicInfo>> {
        let (log, spec) = (&self.log, self.spec.lock().clone());
        match log.measure().await {
            Err(Error::TopicMissing(_)) if spec.create => {}
            other => return other,
        }
        let (metadata, created) =
            log.cluster.ensure(&log.broker_name, &settings::new_topic_spec(&spec.settings)).await?;
        if created {
            self.coordinator.record_created(&log.broker_name, Some(metadata.incarnation)).await?;
        }
        log.measure().await
    }

    async fn is_ours(&self, info: &TopicInfo) -> Result<bool> {
        Ok(self.coordinator.created(&self.log.broker_name).await? == Some(info.metadata.incarnation))
    }

    /// Brings the broker's topic into line, as far as it is ours to. `changed` keys have just been given new values.
    async fn apply(&self, spec: &TopicSpec, info: &TopicInfo, changed: BTreeSet<&str>) -> Result<()> {
        let (cluster, name) = (&self.log.cluster, &self.log.broker_name);
        let may_set = async |key: &str| -> Result<bool> {
            let wanted = spec.stated_keys.contains(key) || changed.contains(key);
            Ok(spec.own_keys.contains(key) || (wanted && self.is_ours(info).await?))
        };
        let (wanted, existing) = (settings::partitions(&spec.settings), info.metadata.partitions);
        if wanted < existing && changed.contains("partitions") && spec.own_keys.contains("partitions") {
            let why = format!("{name} has {existing} partitions, and partitions never shrink; it cannot have {wanted}");
            return Err(Error::Invalid(why));
        }
        if wanted > existing && may_set("partitions").await? {
            cluster.grow(name, wanted).await?;
            self.log.measure().await?;
        }
        let retention = settings::retention_millis(spec.settings.retention);
        if retention != settings::retention_millis(info.config.retention) && may_set("retention").await? {
            cluster.set_config(name, settings::RETENTION, retention.to_string()).await?;
            self.log.measure_with(true).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Topic for KafkaTopic {
    fn state(&self) -> TopicState {
        let Some(info) = self.log.last_info() else {
            return TopicState { missing: true, ..TopicState::default() };
        };
        TopicState {
            partitions: info.metadata.partitions.unsigned_abs(),
            retention: info.config.retention,
            published: info.published(),
            events: info.events(),
            bytes: self.log.estimated_bytes(info.events()),
            last_published_at: info.last_published_at,
            drift: settings::drift(&self.spec.lock(), info.metadata, info.config),
            missing: false,
            conditions: self.log.conditions(&info),
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        let (before, after) = (self.spec.lock().settings.clone(), &spec.settings);
        if before.broker_name != after.broker_name {
            return Err(Error::Invalid(format!("the broker_name of {} changes only with a restart", self.log.name)));
        }
        let keys =
            [("partitions", before.partitions != after.partitions), ("retention", before.retention != after.retention)];
        let changed = keys.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect();
        self.apply(&spec, &*self.log.measure_with(true).await?, changed).await?;
        *self.spec.lock() = spec;
        Ok(())
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let info = match self.log.last_info() {
            Some(info) => info,
            None => self.measure_or_create().await?,
        };
        self.publisher.publish(&events, &info).await
    }

    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        self.log.browse(&*self.log.measure().await?, from, limit).await
    }

    async fn cursor_at(&self, time: Timestamp) -> Result<String> {
        self.log.cursor_at(&*self.log.measure().await?, time).await
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>> {
        self.log.event(&*self.log.measure().await?, id).await
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        self.measure_or_create().await?;
        broker::attach(&self.scratch, feed::attach(self.log.clone(), spec).await?).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        feed::create_subscription(&self.log, &*self.measure_or_create().await?, &spec).await
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        feed::delete_subscription(&self.log, &spec).await
    }

    /// Someone else's topic stays where it is.
    async fn delete(&self) -> Result<()> {
        let info = match self.log.measure().await {
            Err(Error::TopicMissing(_)) => return Ok(()),
            other => other?,
        };
        if self.is_ours(&info).await? {
            self.log.cluster.delete(&self.log.broker_name).await?;
            self.log.latest.send_replace(None);
            self.coordinator.record_created(&self.log.broker_name, None).await?;
        }
        Ok(())
    }
}
