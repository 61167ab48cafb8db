//! The clients that all of one back end's topics share, and whether the cluster answers them.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::options::Options;
use super::owners;
use super::writer::Writer;
use crate::{Error, Result};

/// How long one request may take.
pub(super) const REQUEST: Duration = Duration::from_secs(5);
/// How long anything waits for librdkafka, whatever time-out it was given.
pub(super) const LIMIT: Duration = Duration::from_secs(9);
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Each has connections and buffers of its own.
const SCANS_MAX: usize = 8;

/// A client that is destroyed on a thread of its own, because librdkafka waits for its threads and the network.
pub(super) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Detached<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // Without a thread to be had, the client is destroyed here.
        let _ = std::thread::Builder::new().name("kafka-close".into()).spawn(move || drop(client));
    }
}

/// Keeps the latest error that names a cause; the failed request itself says only that it timed out.
#[derive(Default)]
pub(super) struct Witness(Mutex<Option<String>>);

impl ClientContext for Witness {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            // What follows is timing, which would make each check's finding a new one.
            *self.0.lock() = reason.split(" (after ").next().map(str::to_owned);
        }
    }
}

impl ConsumerContext for Witness {}

/// For clients whose errors reach their callers anyway. The default logs each, even a partition's end, as an error.
#[derive(Clone)]
pub(super) struct Quiet;

impl ClientContext for Quiet {
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Quiet {}

pub(super) type Fetcher = BaseConsumer<Quiet>;

pub(super) struct Cluster {
    pub options: Options,
    /// For questions. It never fetches, so no answer queues behind a long poll.
    pub probe: Detached<BaseConsumer<Witness>>,
    pub admin: Detached<AdminClient<DefaultClientContext>>,
    pub events: Writer,
    /// For Forebay's own records, which must not queue behind a flood of events.
    pub records: Writer,
    pub scans: Arc<Semaphore>,
    pub closed: CancellationToken,
    problem: Mutex<Option<String>>,
}

impl Cluster {
    pub fn connect(options: Options) -> Result<Arc<Self>> {
        let refuse = |error| options.refusal(error);
        let cluster = Arc::new(Self {
            probe: Detached::new(options.plain().create_with_context(Witness::default()).map_err(refuse)?),
            admin: Detached::new(options.admin().create().map_err(refuse)?),
            events: Writer::new(options.producer()).map_err(refuse)?,
            records: Writer::new(options.producer()).map_err(refuse)?,
            scans: Arc::new(Semaphore::new(SCANS_MAX)),
            closed: CancellationToken::new(),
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
        let answer = self.probe.fetch_metadata(Some(owners::TOPIC), Duration::from_secs(3));
        while self.probe.poll(Duration::from_millis(1)).is_some() {}
        let mut witnessed = self.probe.context().0.lock();
        let Err(error) = answer else {
            *witnessed = None;
            return None;
        };
        let cause = witnessed.clone().unwrap_or_else(|| format!("no broker answers ({})", plainly(&error)));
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
        match tokio::time::timeout(LIMIT, work).await {
            Ok(outcome) => outcome.map_err(|error| self.unavailable(doing, plainly(&error))),
            Err(_) => Err(self.unavailable(doing, "no answer in time")),
        }
    }
}

/// The broker's or librdkafka's own words, without the wrapper's.
pub(super) fn plainly(error: &KafkaError) -> String {
    match error {
        KafkaError::AdminOp(code) => code.to_string(),
        _ => error.rdkafka_error_code().map_or_else(|| error.to_string(), |code| code.to_string()),
    }
}

/// Repeats a blocking request while it fails quickly, as it does just after a topic's creation or an election.
pub(super) fn patiently<T>(mut request: impl FnMut(Duration) -> KafkaResult<T>) -> KafkaResult<T> {
    const PAUSE: Duration = Duration::from_millis(50);
    let started = Instant::now();
    loop {
        match request(REQUEST.saturating_sub(started.elapsed()).max(PAUSE)) {
            Err(_) if started.elapsed() + PAUSE < REQUEST => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}
