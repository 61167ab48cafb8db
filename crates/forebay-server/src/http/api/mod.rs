//! The handlers, each file with its part of the route table.

pub mod consume;
pub mod dead_letters;
pub mod diff;
pub mod findings;
pub mod history;
pub mod lab;
pub mod operations;
mod parameters;
pub mod probes;
pub mod publish;
pub mod repairs;
pub mod secrets;
mod selection;
mod shapes;
pub mod sources;
pub mod subscription_list;
pub mod subscriptions;
pub mod tokens;
pub mod topics;
