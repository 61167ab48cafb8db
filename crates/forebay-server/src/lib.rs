//! The `forebay` binary: its command line, configuration file and HTTP API. It translates; the `forebay` library
//! decides. Nothing here is a stable Rust API.

pub mod cli;
pub mod client;
pub mod compat;
pub mod config;
pub mod console;
pub mod http;
