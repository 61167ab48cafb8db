//! PostgreSQL: the common suite, and what goes wrong only there.

every_broker!(crate::rig::POSTGRES);
every_back_end_that_routes!(crate::rig::POSTGRES);

mod capabilities;
mod connecting;
mod failover;
mod leases;
mod migrations;
mod servers;
mod setup;
mod upkeep;
