//! Where Forebay keeps events: one set of traits, implemented by the embedded store and by each broker.
//!
//! Back ends store and fetch; every decision about an event is the dispatcher's, in `forebay-core`.
//! Programs that embed Forebay use the `forebay` crate; this one's API is internal.

pub mod broker;
pub mod clock;
mod codec;
pub mod embedded;
mod error;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
mod shelf;
mod sqlite;
pub mod tls;
mod traits;

pub use error::{Error, Result};
pub use traits::*;
