//! RabbitMQ, through AMQP 0-9-1.
//!
//! A topic is a fan-out exchange with a queue for each subscription, or one queue shared with other programs. An
//! unfinished event is an unacknowledged delivery, so the broker returns it when its owner dies. What a queue cannot
//! say (attempts, totals, dead letters, a pause) is kept in queues beside it: see [`layout`].

mod activity;
mod ages;
mod buffer;
mod channels;
mod connection;
mod consumer_task;
mod coordinator;
mod dead_letters;
mod facts;
mod frame_repair;
mod ids;
mod journal;
mod layout;
mod message;
mod notices;
mod open_connection;
mod peers;
mod pool;
mod publish;
mod reader;
mod returned;
mod scan;
mod shared;
mod source;
mod state;
mod topic;
mod transfer;
mod unclaimed;
mod window;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::connection::Endpoint;
use self::coordinator::RabbitCoordinator;
use self::notices::Notices;
use self::pool::ConnectionPool;
use self::publish::Publisher;
use self::shared::Shared;
use crate::broker::BrokerSpec;
use crate::{Backend, Coordinator, Error, Result, Topic, TopicSpec};

/// RabbitMQ's own default.
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const UNACKED_MAX: usize = 1_000_000;

pub(crate) struct RabbitMq {
    broker: Arc<Shared>,
    coordinator: RabbitCoordinator,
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
        let unacked_max = match spec.settings.options.get("max_unacked") {
            None => UNACKED_MAX,
            Some(text) => (text.expose().parse().ok())
                .filter(|count| *count > 0)
                .ok_or_else(|| Error::Invalid("max_unacked must be a whole number from 1, such as 10000".into()))?,
        };
        let broker = Arc::new(Shared {
            consuming: ConnectionPool::new(
                endpoint.clone().with_heartbeat(coordinator::HEARTBEAT_SECONDS),
                "forebay consumer",
            ),
            publisher: Publisher::new(ConnectionPool::new(endpoint, "forebay publisher")),
            consumer_timeout,
            unacked_max,
            scratch: spec.scratch,
            problem: Mutex::default(),
            hazards: Notices::default(),
            limits: Notices::default(),
            closed: CancellationToken::new(),
        });
        broker.spawn(broker.clone().watch());
        let shared = broker.clone();
        broker.spawn(async move { shared.publisher.connections.replace_unread().await });
        Ok(Arc::new(Self { coordinator: RabbitCoordinator::new(broker.clone()), broker }))
    }
}

#[async_trait]
impl Backend for RabbitMq {
    fn problem(&self) -> Option<String> {
        self.broker.problem.lock().clone()
    }

    fn hazard(&self) -> Option<Hazard> {
        self.broker.hazards.summary()
    }

    fn limit_reached(&self) -> Option<Hazard> {
        self.broker.limits.summary()
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        Ok(topic::RabbitTopic::open(self.broker.clone(), name, spec).await?)
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&self.coordinator)
    }

    fn set_password(&self, password: &forebay_core::settings::Secret) {
        self.broker.consuming.first.set_password(password.expose());
    }

    async fn close(&self) {
        self.broker.closed.cancel();
        tokio::join!(self.broker.consuming.close(), self.broker.publisher.connections.close());
    }
}

impl Drop for RabbitMq {
    fn drop(&mut self) {
        self.broker.closed.cancel();
    }
}
