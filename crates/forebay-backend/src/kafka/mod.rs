//! Kafka, through librdkafka.
//!
//! Kafka keeps one offset for each group and partition, which cannot say "all but this one", how often an event was
//! tried, or who may deliver. Forebay keeps those in topics of its own:
//!
//! | Topic | Holds | Module |
//! | --- | --- | --- |
//! | `forebay.owners` | leases, their control values and the servers' announcements | [`owners`] |
//! | `forebay.state` | each feed's journal: finished offsets, tries and the totals | [`feed`] |
//! | `forebay.dead.*` | one feed's dead letters | [`feed`] |

mod admin;
mod assignment;
mod client;
mod cluster;
mod creation;
mod damage;
mod feed;
mod ffi;
mod internal_topics;
mod log;
mod login;
mod options;
mod owners;
mod publish;
mod record;
mod safety;
mod scan;
mod settings;
mod topic;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::Hazard;
use forebay_core::settings::Secret;

use self::cluster::Cluster;
use self::options::Options;
use self::owners::KafkaCoordinator;
use self::topic::KafkaTopic;
use crate::broker::BrokerSpec;
use crate::{Backend, Coordinator, Result, Topic, TopicSpec};

pub(crate) struct Kafka {
    cluster: Arc<Cluster>,
    coordinator: Arc<KafkaCoordinator>,
    scratch: PathBuf,
}

impl Kafka {
    pub(crate) fn connect(spec: BrokerSpec) -> Result<Self> {
        let cluster = Cluster::connect(Options::new(&spec.settings)?)?;
        tokio::spawn(cluster.closed.clone().run_until_cancelled_owned(cluster.clone().keep_checking_own_topics()));
        Ok(Self { coordinator: KafkaCoordinator::new(cluster.clone(), spec.server_id), cluster, scratch: spec.scratch })
    }
}

#[async_trait]
impl Backend for Kafka {
    fn problem(&self) -> Option<String> {
        self.cluster.problem()
    }

    fn hazard(&self) -> Option<Hazard> {
        self.cluster.hazard()
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        let (cluster, coordinator, scratch) = (self.cluster.clone(), self.coordinator.clone(), self.scratch.clone());
        Ok(Arc::new(KafkaTopic::open(cluster, coordinator, scratch, name, spec).await?))
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&self.coordinator)
    }

    fn set_password(&self, password: &Secret) {
        self.cluster.options.login.set_password(password);
    }

    async fn close(&self) {
        self.cluster.closed.cancel();
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.cluster.closed.cancel();
    }
}
