//! The `forebay` binary: its command line, configuration file and HTTP API. It translates; the `forebay` library
//! decides. Nothing here is a stable Rust API.

pub mod cli;
mod client;
mod compat;
pub mod config;
mod console;
pub mod http;
