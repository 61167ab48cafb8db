//! A topic's log: its events in order, as chunks.

mod appender;
mod cache;
mod chunk;
pub mod head;
mod id;
pub mod import;
pub mod keys;
mod reader;
mod registry;

pub use appender::{Appender, Incoming};
pub use chunk::Stored;
pub use head::{Head, HeadLock};
pub use id::unique_number;
pub use reader::{LogRead, Reader};
pub use registry::{Log, Logs};
