//! Every decision Forebay makes, with no I/O, no clock and no async: time and randomness are arguments.
//!
//! [`dispatcher::Dispatcher`] delivers one subscription's events and talks to a store through [`feed`].
//! [`settings`] resolves what users wrote, and [`diagnosis`] turns measurements into status and findings.
//! Programs that embed Forebay use the `forebay` crate; this one's API is internal.

pub mod announced;
pub mod attachment;
pub mod capability;
pub mod catalog;
pub mod cause;
pub mod clock;
pub mod connections;
pub mod diagnosis;
pub mod dispatcher;
pub mod evaluation;
pub mod event;
pub mod feed;
pub mod feed_state;
pub mod filter;
pub mod history;
pub mod json;
pub mod ledger;
pub mod matching;
pub mod memory;
pub mod names;
pub mod networks;
pub mod order;
pub mod ownership;
pub mod recent_mean;
pub mod repair;
pub mod retry;
pub mod routing;
pub mod sequencing;
pub mod settings;
pub mod signs;
pub mod stats;
pub mod time;
pub mod trim;
pub mod unstored;
pub mod webhook;
pub mod workload;
