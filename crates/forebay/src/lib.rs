//! Durable event delivery by HTTP push, pull or in-process handler.

mod api;
mod error;
mod handler;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod transport;
mod types;
#[doc(hidden)]
pub mod wire;

pub use api::Forebay;
pub use error::{Error, Result};
pub use forebay_backend::{Browse, Page};
pub use forebay_core::diagnosis::{Finding, Severity, SubscriptionStatus, TopicStatus};
pub use forebay_core::event::{Attributes, Event, EventId, NewEvent, Published};
pub use forebay_core::feed::SeekTo;
pub use forebay_core::ledger::{Ledger, Loss, LossReason};
pub use forebay_core::retry::{Backoff, DeadLetterPolicy, RetryPolicy};
pub use forebay_core::settings::{Config, Mode, SettingError, Table};
pub use forebay_core::time::Timestamp;
pub use forebay_core::vitals::{CircuitState, State};
pub use handler::{Failure, Handler, HandlerOptions};
pub use types::*;
