//! Settings: what users write, and what it resolves to.

mod config;
mod types;

pub use config::{Config, Origin, Resolved, SettingError, Table};
pub use types::*;
