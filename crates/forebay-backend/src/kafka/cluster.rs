//! The clients that all of one back end's topics share, and whether the cluster answers them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::client::describe_error;
use super::internal_topics::OWNERS_TOPIC;
use super::login::Client;
use super::options::Options;
use super::writer::{Writer, Writers};
use crate::{Error, Result};

/// How long anything waits for librdkafka, whatever time-out it was given.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(9);
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Each has connections and buffers of its own.
const SCANS_MAX: usize = 8;

/// Keeps the latest error that names a cause; the failed request itself says only that it timed out.
#[derive(Default)]
pub(super) struct LastError(Mutex<Option<String>>);

impl ClientContext for LastError {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            // What follows is timing, which would make each check's finding a new one.
            *self.0.lock() = reason.split(" (after ").next().map(str::to_owned);
        }
    }
}

impl ConsumerContext for LastError {}

impl LastError {
    pub fn take(&self) -> Option<String> {
        self.0.lock().take()
    }
}

pub(super) type QueryClient = Client<BaseConsumer<LastError>>;

/// What is wrong with one of Forebay's own topics.
#[derive(Default)]
pub(super) struct OwnTopic {
    pub settings: Option<Hazard>,
    /// By partition.
    pub damage: BTreeMap<i32, Hazard>,
}

pub(super) struct Cluster {
    pub options: Options,
    /// For questions. It never fetches, so no answer queues behind a long poll.
    pub query_client: QueryClient,
    /// To this one, a partition does not end at an open transaction.
    pub uncommitted_client: QueryClient,
    pub admin: Client<AdminClient<DefaultClientContext>>,
    pub events: Writers,
    /// For Forebay's own records, which must not queue behind a flood of events.
    pub records: Writer,
    pub scans: Arc<Semaphore>,
    pub closed: CancellationToken,
    pub own_topics: Mutex<BTreeMap<String, OwnTopic>>,
    problem: Mutex<Option<String>>,
}

impl Cluster {
    pub fn connect(options: Options) -> Result<Arc<Self>> {
        let refuse = |error| options.refusal(error);
        let login = &options.login;
        let query_client = |config| login.client(config, |config| config.create_with_context(LastError::default()));
        let mut uncommitted = options.plain();
        uncommitted.set("isolation.level", "read_uncommitted");
        let cluster = Arc::new(Self {
            query_client: query_client(options.plain()).map_err(refuse)?,
            uncommitted_client: query_client(uncommitted).map_err(refuse)?,
            admin: login.client(options.admin(), ClientConfig::create).map_err(refuse)?,
            events: Writers::new(login.clone(), options.producer()).map_err(refuse)?,
            records: Writer::new(login.clone(), options.producer()).map_err(refuse)?,
            scans: Arc::new(Semaphore::new(SCANS_MAX)),
            closed: CancellationToken::new(),
            own_topics: Mutex::default(),
            problem: Mutex::default(),
            options,
        });
        tokio::spawn(cluster.closed.clone().run_until_cancelled_owned(cluster.clone().check_health()));
        Ok(cluster)
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    async fn check_health(self: Arc<Self>) {
        loop {
            let cluster = self.clone();
            if let Ok(problem) = tokio::task::spawn_blocking(move || cluster.diagnose()).await {
                *self.problem.lock() = problem;
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    fn diagnose(&self) -> Option<String> {
        let answer = self.query_client.fetch_metadata(Some(OWNERS_TOPIC), Duration::from_secs(3));
        while self.query_client.poll(Duration::from_millis(1)).is_some() {}
        while self.uncommitted_client.poll(Duration::from_millis(1)).is_some() {}
        let mut last_error = self.query_client.context().0.lock();
        let Err(error) = answer else {
            *last_error = None;
            return None;
        };
        let cause = last_error.clone().unwrap_or_else(|| format!("no broker answers ({})", describe_error(&error)));
        Some(self.options.redact(format!("Kafka at {} cannot be used: {cause}", self.options.servers)))
    }

    /// `doing` completes "Kafka failed to ...".
    pub fn unavailable(&self, doing: &str, why: impl Display) -> Error {
        let known = self.problem().map(|problem| format!(". {problem}")).unwrap_or_default();
        Error::Unavailable(self.options.redact(format!("Kafka failed to {doing}: {why}{known}")))
    }

    /// Runs a blocking call off the async threads.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        doing: &str,
        work: impl FnOnce(&Self) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let cluster = self.clone();
        let task = tokio::task::spawn_blocking(move || work(&cluster));
        self.within(doing, async { task.await.unwrap_or(Err(KafkaError::Canceled)) }).await
    }

    pub async fn within<T>(&self, doing: &str, work: impl Future<Output = KafkaResult<T>>) -> Result<T> {
        match tokio::time::timeout(CALL_TIMEOUT, work).await {
            Ok(outcome) => outcome.map_err(|error| self.unavailable(doing, describe_error(&error))),
            Err(_) => Err(self.unavailable(doing, "no answer in time")),
        }
    }
}
