//! One subscription on one topic.

mod arrivals;
mod buffer;
mod dead_letters;
mod fetcher;
mod group;
mod journal;
mod offsets;
mod partition;
mod progress;
mod seek;
mod source;
mod tries;

use std::sync::Arc;

use self::dead_letters::DeadLetterTopic;
use self::group::Group;
use self::journal::Journal;
use self::progress::Progress;
use self::source::KafkaSource;
use super::log::{Log, TopicInfo};
use crate::broker::AttachedSource;
use crate::{FeedSpec, Result, clock};

/// A feed's names at the broker.
#[derive(Clone)]
struct FeedNames {
    group: String,
    topic: String,
}

impl FeedNames {
    fn new(log: &Log, spec: &FeedSpec) -> Self {
        Self { group: spec.group.as_ref().unwrap_or(&spec.subscription).clone(), topic: log.broker_name.clone() }
    }

    /// Never the start of another feed's key.
    fn key(&self) -> String {
        format!("{}/{}/", self.topic, serde_json::Value::from(self.group.as_str()))
    }
}

pub(super) async fn create_subscription(log: &Log, info: &TopicInfo, spec: &FeedSpec) -> Result<()> {
    Group::new(&log.cluster, &FeedNames::new(log, spec)).await?.start(info, spec.start).await.map(drop)
}

pub(super) async fn attach(log: Arc<Log>, spec: FeedSpec) -> Result<AttachedSource> {
    let names = FeedNames::new(&log, &spec);
    let (mut journal, group) = tokio::try_join!(
        Journal::open(log.cluster.clone(), &names, spec.lease.clone()),
        Group::new(&log.cluster, &names)
    )?;
    // After the journal, so that it covers all that the last owner read.
    let info = log.measure().await?;
    let mut progress = match journal.inherited_progress()? {
        Some(progress) => progress,
        None => {
            let mut progress = Progress::default();
            progress.begin(info.metadata.incarnation, &group.start(&info, spec.start).await?);
            progress.estimate.oldest = clock::now();
            progress
        }
    };
    progress.reconcile(&log.name, &info);
    progress.estimate.estimated |= journal.may_have_lost_records().await?;
    progress.arrivals.note(log.measured_at(), &info.ends);
    let letters = DeadLetterTopic::new(log.cluster.clone(), &names);
    if !progress.dead.is_empty() || !progress.redriven.is_empty() {
        progress.lose_letters(&log.name, letters.watermarks().await?);
        letters.watch_settings();
    }
    journal.snapshot(&progress).await?;
    journal.erase_inherited().await?;
    KafkaSource::start(log, &info, (progress, journal, letters, group), spec.lease).await
}

pub(super) async fn delete_subscription(log: &Log, spec: &FeedSpec) -> Result<()> {
    let names = FeedNames::new(log, spec);
    let mut journal = Journal::open(log.cluster.clone(), &names, spec.lease.clone()).await?;
    group::delete_offsets(&log.cluster, &names).await?;
    DeadLetterTopic::new(log.cluster.clone(), &names).delete().await?;
    journal.erase_inherited().await
}
