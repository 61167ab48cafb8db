//! What is particular to Kafka. The rig's back end has only the rights that the manual lists.

mod cluster;
mod damage;
mod limits;
mod native;
mod own_topics;
mod progress;
mod records;
mod times;
mod topics;

every_broker!(crate::rig::KAFKA);
