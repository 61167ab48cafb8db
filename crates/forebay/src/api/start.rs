//! Building the parts of a running Forebay, from the bottom layer up.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::embedded::Store;
use forebay_backend::{AuditStore, Backend, BrokerSpec, CatalogStore, HistoryFile, Record, SharedStore};
use forebay_core::catalog::{SubscriptionRecord, TopicRecord};
use forebay_core::names::FINDINGS_TOPIC;
use forebay_core::settings::{EMBEDDED, SettingError};
use forebay_core::time::Timestamp;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::test_delivery::TestDeliveries;
use crate::announce::Announcer;
use crate::audit::Audit;
use crate::backends::Backends;
use crate::catch_up::CatchUp;
use crate::config::LiveConfig;
use crate::error::{Error, Result};
use crate::history::History;
use crate::memory::DeliveryMemory;
use crate::monitor::Surveyor;
use crate::publish::Publisher;
use crate::reconcile::{Definitions, ReconcilerHandle, Registries, Requests};
use crate::records::{Stored, Upgrade};
use crate::sequencer::{SequencerServices, Sequencers};
use crate::subscription::{Routers, Scheduler, Subscriptions, WorkerServices};
use crate::topic::Topics;
use crate::transport::ConnectionLimit;
use crate::types::Options;
use crate::{repair, server_id};

/// How long a start waits for the subscriptions on a shared store to attach.
const ATTACH_WAIT: Duration = Duration::from_secs(5);
/// Deliveries begin sooner than a hundred thousand leases are claimed.
const ROUTED_AWAITED_MAX: usize = 1000;

/// Only the methods of [`super::Forebay`] see this. Each part is given just the others that it needs.
pub(super) struct Parts {
    pub config: LiveConfig,
    pub embedded: Arc<Store>,
    pub source_counts: super::receiving::SourceCounts,
    pub backends: Backends,
    pub memory: Arc<DeliveryMemory>,
    pub topics: Topics,
    pub publisher: Publisher,
    pub subscriptions: Subscriptions,
    pub surveyor: Arc<Surveyor>,
    pub survey_task: AbortOnDropHandle<()>,
    /// Takes the name of a subscription that has a repair to run.
    pub repairs_found: mpsc::UnboundedSender<Arc<str>>,
    pub repair_task: AbortOnDropHandle<()>,
    pub reconciler: ReconcilerHandle,
    pub catch_up: CatchUp,
    pub sequencers: Sequencers,
    pub tests: TestDeliveries,
    pub audit: Audit,
    pub history: History,
    pub scheduler: Arc<Scheduler>,
    pub routers: Routers,
    _history_task: AbortOnDropHandle<()>,
    _scheduler_task: AbortOnDropHandle<()>,
}

impl Parts {
    pub async fn start(options: Options) -> Result<Self> {
        options.config.validate().map_err(Error::Settings)?;
        let directory = options.data_dir.clone();
        let opened = tokio::task::spawn_blocking(move || Store::open(&directory)).await;
        let embedded = Arc::new(opened.map_err(|error| Error::Store(error.to_string()))??);
        let started = Self::start_on(embedded.clone(), options).await;
        if started.is_err() {
            embedded.close().await;
        }
        started
    }

    async fn start_on(embedded: Arc<Store>, options: Options) -> Result<Self> {
        let records = embedded.records().await?;
        let (config, backends, subscriptions) = (LiveConfig::default(), Backends::default(), Subscriptions::default());
        backends.insert(EMBEDDED, embedded.clone());
        let (scratch, server_id) = (options.data_dir.join("scratch"), server_id::of_data_dir(&options.data_dir));
        let shared = connect_store(&options, &scratch, &server_id, &backends)?;
        let (store, audit): (Arc<dyn CatalogStore>, Arc<dyn AuditStore>) = match &shared {
            Some(shared) => (shared.catalog.clone(), shared.audit.clone()),
            None => (embedded.clone(), embedded.clone()),
        };
        // The history's first write already deletes what is past the limits.
        config.set(Arc::new(options.config.clone()));
        let history_store = shared.as_ref().and_then(|shared| shared.history.clone());
        let history_store =
            history_store.unwrap_or_else(|| Arc::new(HistoryFile::new(&options.data_dir, &options.config.engine)));
        let ((history, _history_task), audit) = (History::start(history_store, config.clone()), Audit(audit));
        let (topics, creations) = Topics::new();
        let publisher = Publisher::new(config.clone(), topics.clone());
        let ((scheduler, _scheduler_task), routers) = (Scheduler::start(), Routers::default());
        let surveyor = Arc::new(Surveyor {
            scheduler: scheduler.clone(),
            config: config.clone(),
            backends: backends.clone(),
            topics: topics.clone(),
            subscriptions: subscriptions.clone(),
            embedded: embedded.clone(),
            history: history.clone(),
            monitor: Mutex::default(),
        });
        let mut unsaved_findings = Default::default();
        let decoded_since = match &shared {
            None => {
                unsaved_findings = surveyor.restore(&records)?;
                // It is in use again, so its copy is out of date.
                if let Some(mark) = records.iter().find(|record| record.kind == forebay_backend::MIGRATED_KIND) {
                    let _ = embedded.delete_record(&mark.kind, &mark.name).await;
                }
                Upgrade::time(Upgrade::CLOUDEVENTS, &records, &*embedded).await?
            }
            Some(_) if has_unmoved_definitions(&records) => {
                tracing::warn!(
                    "the data directory {0} has topics or subscriptions of its own, which are not used with this \
                     store; to move them to PostgreSQL, stop the server and run: forebay migrate --data-dir {0} --to URL",
                    options.data_dir.display()
                );
                Upgrade::time(Upgrade::CLOUDEVENTS, &records, &*embedded).await?
            }
            Some(_) => Timestamp::MIN,
        };
        let (catch_up, catch_ups) = CatchUp::new(shared.is_some());
        let advertise = options.advertise.unwrap_or_else(|| format!("embedded://{:016x}", fastrand::u64(..)));
        let announcer = shared.as_ref().map(|shared| Announcer {
            store: shared.catalog.clone(),
            me: advertise.as_str().into(),
            config: config.clone(),
            backends: backends.clone(),
            subscriptions: subscriptions.clone(),
            publisher: publisher.clone(),
            history: history.clone(),
            sweep_at: tokio::time::Instant::now(),
            unseen: Default::default(),
        });
        let memory = DeliveryMemory::new(&options.config.engine);
        let (repairs_found, found) = mpsc::unbounded_channel();
        let connections = ConnectionLimit::new(None);
        let registries = Registries {
            config: config.clone(),
            backends: backends.clone(),
            topics: topics.clone(),
            subscriptions: subscriptions.clone(),
            services: Arc::new(WorkerServices {
                connections: connections.clone(),
                decoded_since,
                memory: memory.clone(),
                publisher: publisher.clone(),
                store: store.clone(),
                history: history.clone(),
                repairs_found: repairs_found.clone(),
                turn_queue: Default::default(),
                scheduler: scheduler.clone(),
                routers: routers.clone(),
            }),
            audit: audit.clone(),
            scratch,
            advertise: advertise.into(),
            server_id,
            catch_up: catch_up.clone(),
        };
        let sequencing = SequencerServices {
            config: config.clone(),
            backends: backends.clone(),
            topics: topics.clone(),
            publisher: publisher.clone(),
            catch_up: catch_up.clone(),
            advertise: registries.advertise.clone(),
        };
        let definitions = shared.map_or(Definitions::Embedded(records), |shared| Definitions::Shared(shared.catalog));
        let requests = Requests { creations, catch_ups };
        let reconciler = ReconcilerHandle::start(registries, requests, options.config, definitions).await?;
        if let Some(announcer) = &announcer {
            let inherited = announcer.inherited().await;
            surveyor.monitor().restore(inherited);
            let _ = timeout(ATTACH_WAIT, attached_to_store(&config.get().engine.store, &topics, &subscriptions)).await;
        }
        let survey_task = AbortOnDropHandle::new(tokio::spawn(surveyor.clone().run(
            publisher.clone(),
            store,
            announcer,
            unsaved_findings,
        )));
        let repair_task = AbortOnDropHandle::new(tokio::spawn(repair::supervise(subscriptions.clone(), found)));
        Ok(Self {
            config,
            embedded,
            source_counts: Default::default(),
            backends,
            memory,
            topics,
            publisher,
            subscriptions,
            surveyor,
            survey_task,
            repairs_found,
            repair_task,
            reconciler,
            sequencers: Sequencers::start(sequencing),
            catch_up,
            tests: TestDeliveries::new(connections),
            audit,
            history,
            scheduler,
            routers,
            _history_task,
            _scheduler_task,
        })
    }
}

/// Adds a shared store to the back ends, without waiting for it.
fn connect_store(options: &Options, scratch: &Path, server: &str, backends: &Backends) -> Result<Option<SharedStore>> {
    let name = &options.config.engine.store;
    let Some(settings) = options.config.backends.get(name).cloned() else { return Ok(None) };
    let server_id = server_id::at_backend(server, name);
    let spec = BrokerSpec { name: name.clone(), settings, scratch: scratch.into(), server_id };
    let (backend, store) =
        forebay_backend::connect_store(spec).map_err(|why| SettingError::new(&["server", "store"], why.to_string()))?;
    backends.insert(name, backend);
    Ok(Some(store))
}

/// As on the embedded store, the first caller should find the ledgers filled in and the bounds in force.
async fn attached_to_store(store: &str, topics: &Topics, subscriptions: &Subscriptions) {
    let (mut topics, mut subscriptions) = (topics.all(), subscriptions.all());
    topics.retain(|topic| *topic.backend_name == *store && topic.exists());
    let mut routed = 0;
    subscriptions.retain(|subscription| {
        routed += usize::from(subscription.is_routed());
        (routed <= ROUTED_AWAITED_MAX || !subscription.is_routed())
            && subscription.shared_backends().iter().all(|backend| **backend == *store)
    });
    let attaching = subscriptions.iter().map(|subscription| async {
        subscription.claims_answered().await;
        subscription.all_feeds_steady().await;
    });
    tokio::join!(join_all(attaching), join_all(topics.iter().map(|topic| topic.prepared())));
}

fn has_unmoved_definitions(records: &[Record]) -> bool {
    let is_definition = |record: &Record| [TopicRecord::KIND, SubscriptionRecord::KIND].contains(&&*record.kind);
    records.iter().any(|record| is_definition(record) && record.name != FINDINGS_TOPIC)
        && !records.iter().any(|record| record.kind == forebay_backend::MIGRATED_KIND)
}

/// The other tasks also list the subscriptions, and end only when the runtime gets round to it.
impl Drop for Parts {
    fn drop(&mut self) {
        self.subscriptions.all().iter().for_each(|subscription| subscription.abort());
    }
}
