//! One subscription on one topic.

mod group;
mod intake;
mod journal;
mod letters;
mod place;
mod pump;
mod ranges;
mod seek;
mod source;

use std::sync::Arc;

use self::group::Group;
use self::journal::Journal;
pub(super) use self::journal::TOPIC as STATE_TOPIC;
use self::letters::Letters;
pub(super) use self::letters::PREFIX as LETTERS_PREFIX;
use self::place::Place;
use self::source::KafkaSource;
use super::topic::{Log, Measure};
use crate::broker::SourceParts;
use crate::{FeedSpec, Result, clock};

/// A feed's names at the broker.
#[derive(Clone)]
struct Names {
    group: String,
    topic: String,
}

impl Names {
    fn new(log: &Log, spec: &FeedSpec) -> Self {
        Self { group: spec.group.as_ref().unwrap_or(&spec.subscription).clone(), topic: log.broker_name.clone() }
    }

    /// Never the start of another feed's key.
    fn key(&self) -> String {
        format!("{}/{}/", self.topic, serde_json::Value::from(self.group.as_str()))
    }
}

pub(super) async fn enrol(log: &Log, measure: &Measure, spec: &FeedSpec) -> Result<()> {
    Group::new(&log.cluster, &Names::new(log, spec)).await?.start(measure, spec.start).await.map(drop)
}

pub(super) async fn attach(log: Arc<Log>, spec: FeedSpec) -> Result<SourceParts> {
    let names = Names::new(&log, &spec);
    let (mut journal, group) = tokio::try_join!(
        Journal::open(log.cluster.clone(), &names, spec.lease.clone()),
        Group::new(&log.cluster, &names)
    )?;
    // After the journal, so that it covers all that the last owner read.
    let measure = log.measure().await?;
    let mut place = match journal.inherited_place()? {
        Some(place) => place,
        None => {
            let mut place = Place::default();
            place.begin(measure.shape.incarnation, &group.start(&measure, spec.start).await?);
            place.outlook.oldest = clock::now();
            place
        }
    };
    place.reconcile(&log.name, &measure);
    let letters = Letters::new(log.cluster.clone(), &names);
    if !place.dead.is_empty() || !place.redriven.is_empty() {
        place.lose_letters(&log.name, letters.held().await?);
    }
    journal.snapshot(&place).await?;
    journal.erase_inherited().await?;
    KafkaSource::start(log, &measure, (place, journal, letters, group), spec.lease).await
}

pub(super) async fn forget(log: &Log, spec: &FeedSpec) -> Result<()> {
    let names = Names::new(log, spec);
    let mut journal = Journal::open(log.cluster.clone(), &names, spec.lease.clone()).await?;
    group::delete_offsets(&log.cluster, &names).await?;
    Letters::new(log.cluster.clone(), &names).delete().await?;
    journal.erase_inherited().await
}
