//! What only the embedded store does. The conformance suite has what every back end must.

mod disk;
mod files;
mod history_file;
mod idempotency;
mod large_batches;
mod model;
mod publishing;
mod rig;
mod search;
mod trimming;
mod writes;
