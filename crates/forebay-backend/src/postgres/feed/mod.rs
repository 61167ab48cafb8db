//! How far each subscription has got, with its shelf and dead letters.

mod attached;
mod changes;
pub mod dispositions;
pub mod letters;
mod position;
mod reads;
pub mod record;
mod repairs;
pub mod shelf;
pub mod together;

pub use attached::{attach, positioner};
