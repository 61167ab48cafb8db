//! The first event that each of a log's feeds still needs. They are counted in memory, since reading them would cost
//! by the number of feeds, and an index a page's write for each ack.

use std::collections::BTreeMap;

use forebay_core::feed::Seq;

/// How many feeds have each floor.
#[derive(Default)]
pub struct Floors(BTreeMap<Seq, u32>);

impl Floors {
    pub fn lowest(&self) -> Option<Seq> {
        self.0.keys().next().copied()
    }

    /// Moves one feed's floor.
    pub fn shift(&mut self, from: Option<Seq>, to: Option<Seq>) {
        if let Some(to) = to {
            *self.0.entry(to).or_default() += 1;
        }
        if let Some(from) = from {
            match self.0.get_mut(&from) {
                Some(feeds @ 2..) => *feeds -= 1,
                _ => _ = self.0.remove(&from),
            }
        }
    }
}
