//! Tests of the real binary, from outside. Each starts its own server on a free loopback port.

mod harness;

mod access;
mod audit;
mod backlog;
mod bad_events;
mod bodies;
mod brokers;
mod bunny;
mod causes;
mod check;
mod cli;
mod cloudevents;
mod cluster;
mod connections;
mod consume;
mod customers;
mod demo;
mod deploy;
mod doctor;
mod endpoints;
mod event_contents;
mod failure;
mod findings;
#[cfg(feature = "redis")]
mod forwarding;
mod history;
mod incidents;
#[cfg(feature = "kafka")]
mod kafka;
mod lab;
#[cfg(feature = "postgres")]
mod library_on_postgres;
mod lifecycle;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(feature = "postgres")]
mod migrate;
mod patterns;
mod protean;
mod publish;
mod push;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
mod refused_writes;
mod repair;
mod routed;
mod search;
mod serve;
#[cfg(all(feature = "postgres", feature = "redis", feature = "rabbitmq", feature = "kafka"))]
mod several_backends;
mod status;
#[cfg(any(feature = "postgres", feature = "redis"))]
mod store;
#[cfg(feature = "postgres")]
mod store_on_postgres;
mod tokens;
mod unruly;
