//! RabbitMQ, through AMQP 0-9-1.
//!
//! A topic is a fan-out exchange with a queue for each subscription, or one queue shared with other programs. An
//! unfinished event is an unacknowledged delivery, so the broker returns it when its owner dies. What a queue cannot
//! say (attempts, the account, dead letters, the memo) is kept in queues beside it: see [`layout`].

mod activity;
mod buffer;
mod coordinator;
mod intake;
mod journal;
mod layout;
mod letters;
mod link;
mod mend;
mod message;
mod publish;
mod pump;
mod roster;
mod scan;
mod source;
mod topic;
mod unclaimed;
mod window;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::coordinator::Owners;
use self::link::{Endpoint, Link};
use self::publish::Publisher;
use crate::broker::BrokerSpec;
use crate::{Backend, Coordinator, Error, Result, Topic, TopicSpec};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// RabbitMQ's own default.
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// What the parts of one back end share.
struct Broker {
    /// Carries deliveries, acks and leases, so that a server loses them all at once. It never publishes, because a
    /// memory or disk alarm blocks a connection that does, and only acks can lift the alarm.
    consuming: Link,
    publisher: Publisher,
    consumer_timeout: Duration,
    scratch: PathBuf,
    problem: Mutex<Option<String>>,
    closed: CancellationToken,
}

impl Broker {
    /// Runs `work` until it ends or the back end is closed.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    async fn watch(self: Arc<Self>) {
        loop {
            let checked = tokio::try_join!(self.consuming.connection(), self.publisher.link.connection());
            *self.problem.lock() = match checked {
                Err(fault) => Some(fault.to_string()),
                Ok(_) => self.publisher.link.is_blocked().then(|| link::BLOCKED.to_owned()),
            };
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

pub(crate) struct RabbitMq {
    broker: Arc<Broker>,
    owners: Owners,
}

impl RabbitMq {
    pub(crate) fn connect(spec: BrokerSpec) -> Result<Arc<dyn Backend>> {
        let endpoint = Endpoint::new(&spec.settings)?;
        let consumer_timeout = match spec.settings.options.get("consumer_timeout") {
            None => CONSUMER_TIMEOUT,
            Some(text) => forebay_core::settings::parse_duration(text.expose())
                .ok()
                .filter(|timeout| *timeout >= Duration::from_secs(1))
                .ok_or_else(|| Error::Invalid("consumer_timeout must be a second or more, such as \"30m\"".into()))?,
        };
        let broker = Arc::new(Broker {
            consuming: Link::new(endpoint.clone().with_heartbeat(coordinator::HEARTBEAT_SECONDS), "forebay consumer"),
            publisher: Publisher::new(Link::new(endpoint, "forebay publisher")),
            consumer_timeout,
            scratch: spec.scratch,
            problem: Mutex::default(),
            closed: CancellationToken::new(),
        });
        broker.spawn(broker.clone().watch());
        Ok(Arc::new(Self { owners: Owners::new(broker.clone()), broker }))
    }
}

#[async_trait]
impl Backend for RabbitMq {
    fn problem(&self) -> Option<String> {
        self.broker.problem.lock().clone()
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        Ok(topic::RabbitTopic::open(self.broker.clone(), name, spec).await?)
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&self.owners)
    }

    async fn close(&self) {
        self.broker.closed.cancel();
        tokio::join!(self.broker.consuming.close(), self.broker.publisher.link.close());
    }
}

impl Drop for RabbitMq {
    fn drop(&mut self) {
        self.broker.closed.cancel();
    }
}
