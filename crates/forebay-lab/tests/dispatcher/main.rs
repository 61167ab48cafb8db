//! The dispatcher on a simulated clock: one rule a test, and then hundreds of seeds of everything at once.

mod adaptive;
mod backlog;
mod bad_events;
mod breaker;
mod consumer;
mod endpoints;
mod evaluation;
mod failure;
mod faults;
mod flow;
mod matching;
mod memory;
mod rig;
mod rounds;
mod servers;
mod spent;
mod unwritten;
