//! PostgreSQL: all that the embedded store has, for several servers. docs/backends/postgres.md describes it.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `backend`, `topic`, `feed`, `owners` | What callers hold and call |
//! | `store`, `migration` | Definitions, the audit and the history; and copying an embedded store in |
//! | `outbox` | The sequencer of `forebay.publish` |
//! | `writer`, `watcher`, `upkeep` | The tasks: group commit, following other servers, and cleaning up |
//! | `shared`, `clock`, `durability` | What those have in common |
//! | `log` | Each topic's events, in chunks |
//! | `database`, [`schema`] | Connections and statements, and the tables |

mod backend;
mod clock;
mod database;
mod durability;
mod feed;
mod log;
mod migration;
mod outbox;
mod owners;
pub mod schema;
mod shared;
mod store;
mod topic;
mod upkeep;
mod watcher;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
pub use backend::Postgres;
use forebay_core::diagnosis::Hazard;
use forebay_core::dispatcher::Size;
use forebay_core::settings::Secret;
pub use migration::{Migrated, migrate};
pub use outbox::publisher_grants;

use crate::outbox::Outbox;
use crate::{Backend, Coordinator, Result, Topic, TopicSpec};

#[async_trait]
impl Backend for Postgres {
    fn problem(&self) -> Option<String> {
        self.shared.problem.lock().clone()
    }

    fn hazard(&self) -> Option<Hazard> {
        self.shared.safety.lock().and_then(durability::Safety::hazard)
    }

    async fn backlogs(&self, subscriptions: &[&str]) -> Result<Vec<Size>> {
        feed::record::backlogs(self.database(), subscriptions).await
    }

    async fn open_topic(&self, name: &str, spec: TopicSpec) -> Result<Arc<dyn Topic>> {
        let topic = self.topic(name);
        topic.open(spec).await?;
        Ok(Arc::new(topic))
    }

    fn coordinator(&self) -> Option<&dyn Coordinator> {
        Some(&*self.owners)
    }

    fn outbox(&self) -> Option<Arc<dyn Outbox>> {
        Some(Arc::new(self.clone()))
    }

    fn set_password(&self, password: &Secret) {
        self.database().set_password(password);
    }

    async fn close(&self) {
        self.stop().await;
    }
}
