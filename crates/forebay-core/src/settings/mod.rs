//! Settings: what users write, and what it resolves to.

mod attribute_globs;
mod backend;
mod config;
pub mod conflicts;
mod dead_letter_loops;
mod fit;
pub mod key;
pub mod keys;
pub mod kinds;
mod labels;
mod network;
mod outage;
mod postgres;
pub mod profiles;
mod push;
mod schedule;
mod signing;
mod source;
mod store;
mod types;
pub(crate) mod units;
mod warnings;

pub use attribute_globs::AttributeGlobs;
pub use config::{Config, Detail, Origin, Resolved, SettingError, Table};
pub use dead_letter_loops::{DeadLetterRoutes, check_dead_letter_loop};
pub use fit::{GroupConflict, group_conflicts};
pub use labels::{LabelHash, label_hash};
pub use outage::{OutageEnd, OutageTolerance};
pub use postgres::{PostgresParameters, postgres_schema};
pub use push::{MASK, mask_url};
pub use signing::{FurtherSecret, Rotation, signing_key};
pub use source::{Algorithm, Encoding, Field, SOURCE_KEYS, Scheme, SourceSettings, Verification};
pub use store::STORE_BACKEND;
pub use types::*;
pub(crate) use units::quote;
pub use units::{parse_duration, parse_size, show_duration, show_size};
