//! Redis Streams: a topic is a stream, and a subscription a consumer group.
//!
//! Whatever must be atomic or fenced is a script in `lua/`. One task for each topic (`watch`) follows the ends of its
//! streams and tells each subscription's lag tracker; a subscription itself talks to Redis only when it has work.

mod adjustments;
mod audit;
mod catalog;
mod connection;
mod continuity;
mod durability;
mod entry;
mod group;
mod ids;
mod keys;
mod lag;
mod owners;
mod publish;
mod recovery;
mod scripts;
mod server;
mod source;
mod stream_info;
mod topic;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::connection::ManagedConnection;
use self::continuity::Continuity;
use self::durability::Durability;
use self::owners::RedisCoordinator;
use self::server::Server;
use crate::broker::BrokerSpec;
use crate::{Backend, Coordinator, Result, SharedStore, Topic, TopicSpec};

pub struct Redis(Arc<Server>);

impl Redis {
    pub fn connect(spec: BrokerSpec) -> Result<Self> {
        let feeds = ManagedConnection::new(connection::client(&spec.settings)?);
        let server = Arc::new(Server {
            durability: Durability::new(feeds.sibling()),
            owners: RedisCoordinator::new(feeds.sibling(), spec.server_id),
            continuity: Continuity::new(feeds.clone()),
            feeds,
            problem: Mutex::default(),
            scratch: spec.scratch,
            closing: CancellationToken::new(),
        });
        let background = server.clone();
        tokio::spawn(server.closing.clone().run_until_cancelled_owned(async move {
            tokio::join!(background.keep_checking(), background.owners.keep_renewing())
        }));
        Ok(Self(server))
    }

    /// On the connection of the leases, whose calls are as small and must not wait behind events either.
    pub fn shared_store(&self) -> SharedStore {
        let connection = || self.0.owners.connection.clone();
        let (catalog, audit) = (catalog::RedisCatalog(connection()), audit::RedisAudit(connection()));
        SharedStore { catalog: Arc::new(catalog), audit: Arc::new(audit), history: None }
    }
}

#[async_trait]
impl Backend for Redis {
    fn problem(&self) -> Option<String> {
        self.0.problem.lock().clone()
    }

    fn hazard(&self) -> Option<Hazard> {
        self.0.durability.hazard().or_else(|| self.0.continuity.hazard())
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        Ok(Arc::new(topic::RedisTopic::open(self.0.clone(), name, spec).await?))
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&self.0.owners)
    }

    fn set_password(&self, password: &forebay_core::settings::Secret) {
        self.0.feeds.set_password(password.expose());
    }

    async fn close(&self) {
        self.0.closing.cancel();
        [&self.0.feeds, &self.0.durability.connection, &self.0.owners.connection]
            .into_iter()
            .for_each(ManagedConnection::close);
    }
}
