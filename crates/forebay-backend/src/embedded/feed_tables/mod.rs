//! What the database holds of each feed, and the statements that read and change it. Each runs in its caller's
//! transaction. The rules for a change are in [`forebay_core::feed_state`].

pub mod changes;
pub mod dead_letters;
pub mod dispositions;
pub mod position;
pub mod reads;
pub mod record;
pub mod repairs;
pub mod unattached;
