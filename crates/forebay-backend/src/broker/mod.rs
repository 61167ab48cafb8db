//! What the three brokers share.
//!
//! A broker cannot be asked for "the next events of this key", so its adapter implements the simpler [`Source`],
//! and [`attach`] makes a feed of it. The feed's shelf is a scratch file: losing it loses nothing, because every
//! shelved event is still unfinished at the broker, which hands it to the next owner with its attempts.

mod custody;
mod feed;
mod scratch;
mod source;

use std::path::PathBuf;
use std::sync::Arc;

pub use feed::attach;
use forebay_core::settings::BackendSettings;
pub use source::*;

use crate::{Backend, Error, Result};

/// What every adapter is built from.
#[derive(Clone, Debug)]
pub struct BrokerSpec {
    /// Of its `[backends.NAME]` table.
    pub name: String,
    pub settings: BackendSettings,
    /// A directory for scratch files.
    pub scratch: PathBuf,
}

/// Builds the adapter that the URL names, without waiting for the broker. Needs a tokio runtime.
pub fn connect(spec: BrokerSpec) -> Result<Arc<dyn Backend>> {
    match spec.settings.kind {
        #[cfg(feature = "redis")]
        forebay_core::capability::BackendKind::Redis => Ok(Arc::new(crate::redis::Redis::connect(spec)?)),

        #[cfg(feature = "rabbitmq")]
        forebay_core::capability::BackendKind::RabbitMq => crate::rabbitmq::RabbitMq::connect(spec),

        #[cfg(feature = "kafka")]
        forebay_core::capability::BackendKind::Kafka => Ok(Arc::new(crate::kafka::Kafka::connect(spec)?)),

        kind => Err(Error::Unsupported(format!("this build of Forebay leaves out the {kind:?} back end"))),
    }
}
