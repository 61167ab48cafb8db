//! Connections to the database, and the statements that run on them.

mod connector;
mod errors;
mod passfile;
mod pool;
mod statements;
mod tls;
mod values;

pub use statements::{Database, Sql, Transaction, within_patience};
pub use values::{Columns, Param, each, quoted, signed};
