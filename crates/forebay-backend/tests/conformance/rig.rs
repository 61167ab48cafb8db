//! A back end under test, with names that no other test uses.

#![allow(dead_code, reason = "each set of features uses a part")]

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_backend::embedded::Store;
use forebay_backend::{Backend, BrokerSpec, Claim, FeedSpec, Lease, Topic, TopicSpec};
use forebay_core::capability::BackendKind;
use forebay_core::event::{Event, EventId, NewEvent};
use forebay_core::settings::{BackendSettings, Secret, Start, TopicSettings};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::reader::Reader;

/// How long any condition may take to come true, on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Subject {
    pub kind: BackendKind,
    /// As `$BROKER_CONTROL` knows it.
    pub name: &'static str,
    variable: &'static str,
    /// Whether finished events can be read again: seek, browse, and find among those not held.
    pub keeps_history: bool,
    /// Tests share the broker, but for one that stops it.
    turns: RwLock<()>,
}

impl Subject {
    const fn new(kind: BackendKind, name: &'static str, variable: &'static str, keeps_history: bool) -> Self {
        Self { kind, name, variable, keeps_history, turns: RwLock::const_new(()) }
    }
}

pub static EMBEDDED: Subject = Subject::new(BackendKind::Embedded, "embedded", "", true);
pub static POSTGRES: Subject = Subject::new(BackendKind::Postgres, "postgres", "POSTGRES_URL", true);
pub static RABBITMQ: Subject = Subject::new(BackendKind::RabbitMq, "rabbitmq", "AMQP_LEAST_URL", false);
pub static REDIS: Subject = Subject::new(BackendKind::Redis, "redis", "REDIS_LEAST_URL", true);
pub static KAFKA: Subject = Subject::new(BackendKind::Kafka, "kafka", "KAFKA_URL", true);

enum Turn {
    Shared(RwLockReadGuard<'static, ()>),
    Alone(RwLockWriteGuard<'static, ()>),
}

pub struct Rig {
    pub subject: &'static Subject,
    pub backend: Arc<dyn Backend>,
    /// The topic's name, and the start of each subscription's.
    pub name: String,
    leases: Mutex<HashMap<String, Arc<dyn Lease>>>,
    pub folder: TempDir,
    _turn: Turn,
}

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests under scripts/with-brokers"))
}

impl Rig {
    pub async fn new(subject: &'static Subject) -> Self {
        Self::build(subject, Turn::Shared(subject.turns.read().await))
    }

    /// For a test that stops the broker or changes its settings: no other test uses it meanwhile.
    pub async fn alone(subject: &'static Subject) -> Self {
        Self::build(subject, Turn::Alone(subject.turns.write().await))
    }

    fn build(subject: &'static Subject, turn: Turn) -> Self {
        let folder = TempDir::new().unwrap();
        let name = format!("t{:012x}", fastrand::u64(..1 << 48));
        Self { subject, backend: open(subject, &folder), name, leases: Mutex::default(), folder, _turn: turn }
    }

    pub fn url(&self) -> String {
        variable(self.subject.variable)
    }

    /// Another server's back end for this kind of broker.
    pub fn connect(&self, url: &str, options: &[(&str, &str)]) -> Arc<dyn Backend> {
        connect(self.subject, &self.folder, url, options)
    }

    /// Another server's connection to the same broker; the embedded store has only the one.
    pub fn second_backend(&self) -> Arc<dyn Backend> {
        if self.subject.kind == BackendKind::Embedded { self.backend.clone() } else { open(self.subject, &self.folder) }
    }

    /// Closes the back end and opens a new one, as a restart of Forebay does. Drop its topics and readers first.
    pub async fn reopen(&mut self) {
        let leases: Vec<_> = self.leases.lock().drain().map(|(_, lease)| lease).collect();
        for lease in leases {
            lease.release().await;
        }
        self.backend.close().await;
        self.backend = open(self.subject, &self.folder);
    }

    /// `action` is one that `scripts/with-brokers` lists. Needs a rig from [`Self::alone`].
    pub async fn control_broker(&self, action: &str) {
        let mut command = tokio::process::Command::new(variable("BROKER_CONTROL"));
        assert!(command.args([action, self.subject.name]).status().await.unwrap().success(), "{action} failed");
    }

    /// With one partition, so that the whole topic is in order on every back end.
    pub async fn topic(&self) -> Arc<dyn Topic> {
        self.backend.open_topic(&self.name, topic_spec(&["partitions"], |topic| topic.partitions = 1)).await.unwrap()
    }

    pub fn subscription(&self, label: &str) -> String {
        format!("{}-{label}", self.name)
    }

    /// On a broker, with a lease that the rig keeps.
    pub async fn feed_spec(&self, label: &str, start: Start) -> FeedSpec {
        let subscription = self.subscription(label);
        let mut lease = self.leases.lock().get(label).filter(|lease| lease.is_valid()).cloned();
        if lease.is_none() && self.backend.coordinator().is_some() {
            self.leases.lock().remove(label);
            let owned = own(&*self.backend, &subscription, "http://127.0.0.1:1").await;
            self.leases.lock().insert(label.into(), owned.clone());
            lease = Some(owned);
        }
        FeedSpec { lease, ..FeedSpec::new(subscription, start) }
    }

    pub async fn reader(&self, topic: &Arc<dyn Topic>, label: &str) -> Reader {
        self.reader_from(topic, label, Start::Earliest).await
    }

    pub async fn reader_from(&self, topic: &Arc<dyn Topic>, label: &str, start: Start) -> Reader {
        Reader::new(topic.attach(self.feed_spec(label, start).await).await.unwrap())
    }

    /// A topic, a subscription `a` on it, and then `count` numbered events.
    pub async fn filled(&self, count: u64) -> (Arc<dyn Topic>, Reader, Vec<EventId>) {
        let topic = self.topic().await;
        let reader = self.reader(&topic, "a").await;
        let ids = publish(&topic, 0..count).await;
        (topic, reader, ids)
    }
}

fn open(subject: &Subject, folder: &TempDir) -> Arc<dyn Backend> {
    match subject.kind {
        BackendKind::Embedded => Arc::new(Store::open(&folder.path().join("data")).unwrap()),
        BackendKind::Kafka => connect(subject, folder, &variable("KAFKA_SASL_URL"), &kafka_user("least")),
        _ => connect(subject, folder, &variable(subject.variable), &[]),
    }
}

/// The options that log in as one of the users that `scripts/with-brokers` lists.
pub fn kafka_user(name: &str) -> [(&str, &str); 3] {
    [("security.protocol", "sasl_plaintext"), ("sasl.username", name), ("sasl.password", "forebay-secret")]
}

fn connect(subject: &Subject, folder: &TempDir, url: &str, options: &[(&str, &str)]) -> Arc<dyn Backend> {
    let mut settings = BackendSettings::new(subject.kind, Secret::new(url));
    settings.options = options.iter().map(|(key, value)| ((*key).into(), Secret::new(*value))).collect();
    let server_id = format!("{:032x}", fastrand::u128(..));
    forebay_backend::connect(BrokerSpec { name: "b".into(), settings, scratch: folder.path().into(), server_id })
        .unwrap()
}

/// A topic whose own table has these `keys`, with the values that `set` gives them.
pub fn topic_spec(keys: &[&str], set: impl FnOnce(&mut TopicSettings)) -> TopicSpec {
    let mut settings = TopicSettings::default();
    set(&mut settings);
    let keys: BTreeSet<String> = keys.iter().map(|key| (*key).into()).collect();
    TopicSpec { settings, own_keys: keys.clone(), stated_keys: keys, create: true }
}

/// Claims until the subscription is `me`'s.
pub async fn own(backend: &dyn Backend, subscription: &str, me: &str) -> Arc<dyn Lease> {
    let coordinator = backend.coordinator().unwrap();
    until("the subscription to be free", async || match coordinator.claim(subscription, me).await {
        Ok(Claim::Owned(lease)) => Some(lease),
        _ => None,
    })
    .await
}

pub async fn until<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub fn numbered(number: u64) -> NewEvent {
    NewEvent::new(number.to_string())
}

pub fn number(event: &Event) -> u64 {
    event.data().unwrap()
}

pub async fn append(topic: &Arc<dyn Topic>, events: impl IntoIterator<Item = NewEvent>) -> Vec<EventId> {
    let published = topic.append(events.into_iter().collect()).await.unwrap();
    published.into_iter().map(|published| published.id).collect()
}

pub async fn publish(topic: &Arc<dyn Topic>, numbers: Range<u64>) -> Vec<EventId> {
    if numbers.is_empty() { Vec::new() } else { append(topic, numbers.map(numbered)).await }
}
