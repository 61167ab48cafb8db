//! Durable event delivery by HTTP push, pull or in-process handler.
//!
//! ```
//! use forebay::{Delivery, Forebay, NewEvent};
//! use serde_json::json;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let data_dir = tempfile::tempdir()?;
//! let forebay = Forebay::open(&data_dir).await?;
//! forebay.change_subscription("billing", json!({"topics": ["orders"], "order_by": "data.order_id"})).await?;
//! forebay
//!     .handle("billing", |delivery: Delivery| async move {
//!         let order: serde_json::Value = delivery.event.data()?;
//!         println!("billing {order}, attempt {}", delivery.attempt);
//!         Ok(())
//!     })
//!     .await?;
//! forebay.publish("orders", NewEvent::json(&json!({"order_id": "A"}))?).await?;
//! forebay.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! Settings have the keys of `forebay.toml`. The cargo features `postgres`, `redis`, `rabbitmq` and `kafka` add those
//! back ends.
//!
//! What these pages show keeps working in every later release. Hidden items, and the crates `forebay-core` and
//! `forebay-backend`, serve Forebay's own server and may change.

// The layers, from the top. Each uses only those below it; tests/library/layers.rs holds them to that.
mod api;

mod reconcile;

mod monitor;
mod ownership;
mod repair;
mod sequencer;

mod announce;
mod saved_findings;

mod subscription;

mod publish;

mod topic;

mod audit;
mod history;

// Parts that any layer may use, and that use none.
mod backends;
mod catch_up;
#[doc(hidden)]
pub mod cloudevents;
#[doc(hidden)]
pub mod compute;
mod config;
mod error;
mod handler;
mod memory;
#[cfg(feature = "postgres")]
mod outbox;
mod push;
mod records;
#[doc(hidden)]
pub mod schema;
mod server_id;
mod signatures;
mod spans;
#[doc(hidden)]
pub mod transport;
mod types;
#[doc(hidden)]
pub mod wire;

pub use api::{Forebay, SubscriptionPage, SubscriptionQuery};
pub use bytes::Bytes;
pub use compact_str::CompactString;
pub use error::{Error, Result};
#[cfg(feature = "postgres")]
pub use forebay_backend::postgres::Migrated;
pub use forebay_backend::{Browse, Page};
pub use forebay_core::capability::BackendKind;
pub use forebay_core::catalog::{Difference, Effect};
pub use forebay_core::cause::Cause;
pub use forebay_core::diagnosis::{
    Finding, FindingRef, Severity, SubjectKind, SubscriptionStatus, TopicStatus, Unmonitored,
};
pub use forebay_core::event::{Attributes, Event, EventId, NewEvent, Published};
pub use forebay_core::feed::SeekTo;
pub use forebay_core::history::{
    Action, Actor, Attempt, AttemptOutcome, AttemptQuery, AuditEntry, AuditQuery, ClearedFinding, ClearedFindings, Gap,
    Note, NoteKind, Point, Sequel, Timeline,
};
pub use forebay_core::ledger::{Ledger, Loss, LossReason};
pub use forebay_core::matching::Match;
pub use forebay_core::networks::TargetNetworks;
pub use forebay_core::repair::{ErrorGroup, RepairKind, RepairStatus, Selection};
pub use forebay_core::retry::{Backoff, DeadLetterPolicy, RetryPolicy};
pub use forebay_core::settings::{
    BackendSettings, Config, CreateTopics, EngineSettings, Mode, Secret, SettingError, SourceSettings, Table,
};
pub use forebay_core::stats::{CircuitState, State};
pub use forebay_core::time::Timestamp;
pub use forebay_core::webhook::SourceStatus;
pub use handler::{Failure, Handler, HandlerOptions};
#[cfg(feature = "postgres")]
pub use outbox::Outbox;
pub use signatures::verify_webhook;
#[doc(hidden)]
pub use spans::join_trace;
pub use spans::record_spans;
pub use types::*;
