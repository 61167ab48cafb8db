//! Redis Streams: a topic is a stream, and a subscription a consumer group.
//!
//! Whatever must be atomic or fenced is a script in `lua/`. One task for each topic (`watch`) follows the ends of its
//! streams and tells each subscription's `gauge`; a subscription itself talks to Redis only when it has work.

mod account;
mod durability;
mod entry;
mod gauge;
mod group;
mod ids;
mod keys;
mod link;
mod owners;
mod publish;
mod scripts;
mod source;
mod topic;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::durability::Durability;
use self::link::Link;
use self::owners::Owners;
use crate::broker::BrokerSpec;
use crate::{Backend, Coordinator, Result, Topic, TopicSpec};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Redis(Arc<Server>);

/// What a back end's topics share. Leases, publishes and feeds have a connection each, so that a large batch on one
/// delays nothing on the others.
struct Server {
    feeds: Link,
    durability: Durability,
    owners: Owners,
    problem: Mutex<Option<String>>,
    scratch: PathBuf,
    closing: CancellationToken,
}

impl Redis {
    pub fn connect(spec: BrokerSpec) -> Result<Self> {
        let feeds = Link::new(link::client(&spec.settings)?);
        let server = Arc::new(Server {
            durability: Durability::new(feeds.sibling()),
            owners: Owners::new(feeds.sibling()),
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
}

impl Server {
    /// Also finds broken connections before a publish or a feed does.
    async fn keep_checking(&self) {
        // A script that does nothing shows that the server is new enough, and that its ACL allows scripts.
        let request = serde_json::json!({ "action": "renew", "leases": [] });
        let probe = scripts::call(&scripts::OWNERS, &keys::of_owners(), request);
        loop {
            let (settings, scripts) = tokio::join!(self.durability.check(), self.feeds.run::<()>(&probe));
            *self.problem.lock() = settings.and(scripts).err().map(|error| error.to_string());
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}

#[async_trait]
impl Backend for Redis {
    fn problem(&self) -> Option<String> {
        self.0.problem.lock().clone()
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        Ok(Arc::new(topic::RedisTopic::open(self.0.clone(), name, spec).await?))
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&self.0.owners)
    }

    async fn close(&self) {
        self.0.closing.cancel();
        [&self.0.feeds, &self.0.durability.link, &self.0.owners.link].into_iter().for_each(Link::close);
    }
}

/// A name that no other server, lease or attachment has.
fn token() -> String {
    format!("{:032x}", fastrand::u128(..))
}
