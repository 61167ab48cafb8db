//! Where Forebay keeps events: one set of traits, implemented by the embedded store and by each broker.
//!
//! Back ends store and fetch; every decision about an event is the dispatcher's, in `forebay-core`.
//! Programs that embed Forebay use the `forebay` crate; this one's API is internal.

mod audit_store;
pub mod broker;
mod catalog_store;
pub mod clock;
mod codec;
pub mod embedded;
mod error;
mod grouped;
mod history;
#[cfg(feature = "kafka")]
mod kafka;
pub mod outbox;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
mod repair;
mod shared_store;
mod shelf;
mod sqlite;
pub mod tls;
mod traits;

use std::sync::Arc;

pub use audit_store::AuditStore;
pub use broker::BrokerSpec;
pub use catalog_store::{CatalogStore, MIGRATED_KIND, MIGRATING_KIND, Record};
pub use error::{Error, Result};
pub use history::{HistoryBatch, HistoryFile, HistoryStore};
pub use repair::{Finished, LetterPage, LetterQuery, LetterReader, RepairStep, StoredLetter};
pub use shared_store::{Changes, Revision, SharedCatalog, SharedStore, Writes};
pub use traits::*;

/// As [`connect`], for the back end that is a server's store.
pub fn connect_store(spec: BrokerSpec) -> Result<(Arc<dyn Backend>, SharedStore)> {
    match spec.settings.kind {
        #[cfg(feature = "redis")]
        forebay_core::capability::BackendKind::Redis => {
            let redis = redis::Redis::connect(spec)?;
            let store = redis.shared_store();
            Ok((Arc::new(redis), store))
        }

        #[cfg(feature = "postgres")]
        forebay_core::capability::BackendKind::Postgres => {
            let postgres = postgres::Postgres::connect(&spec.settings, &spec.server_id)?;
            let store = postgres.shared_store();
            Ok((Arc::new(postgres), store))
        }

        kind => Err(Error::Unsupported(format!("this build of Forebay cannot keep its store in {kind}"))),
    }
}

/// Builds the adapter that the URL names, without waiting for the broker. Needs a tokio runtime.
pub fn connect(spec: BrokerSpec) -> Result<Arc<dyn Backend>> {
    match spec.settings.kind {
        #[cfg(feature = "postgres")]
        forebay_core::capability::BackendKind::Postgres => {
            Ok(Arc::new(postgres::Postgres::connect(&spec.settings, &spec.server_id)?))
        }

        #[cfg(feature = "redis")]
        forebay_core::capability::BackendKind::Redis => Ok(Arc::new(redis::Redis::connect(spec)?)),

        #[cfg(feature = "rabbitmq")]
        forebay_core::capability::BackendKind::RabbitMq => rabbitmq::RabbitMq::connect(spec),

        #[cfg(feature = "kafka")]
        forebay_core::capability::BackendKind::Kafka => Ok(Arc::new(kafka::Kafka::connect(spec)?)),

        kind => Err(Error::Unsupported(format!("this build of Forebay leaves out the {kind:?} back end"))),
    }
}
