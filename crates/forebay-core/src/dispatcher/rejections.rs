//! Rejections that the back end may count without a write. After a crash their events are judged again.

use super::Policy;
use super::reading::BULK_READ;
use crate::feed::{Reads, Row};
use crate::time::Timestamp;

/// The events that a `filter` or a `match` has rejected since the feed's last write.
pub(super) struct Rejections {
    events: usize,
    bytes: u64,
    /// When the first of them meets its deadline, from which the topic should be free to let it go.
    pub store_by: Timestamp,
}

impl Default for Rejections {
    fn default() -> Self {
        Self { events: 0, bytes: 0, store_by: Timestamp::MAX }
    }
}

impl Rejections {
    pub fn add(&mut self, row: &Row, deadline: Timestamp) {
        (self.events, self.bytes) = (self.events + 1, self.bytes + row.size);
        self.store_by = self.store_by.min(deadline);
    }

    /// The deadlines have changed.
    pub fn store_soon(&mut self) {
        if self.events > 0 {
            self.store_by = Timestamp::MIN;
        }
    }

    /// A crash costs at most one more read. Other servers judge a blocking bound by what is stored.
    pub fn may_wait(&self, now: Timestamp, rules: &Policy) -> bool {
        let is_short = self.events < BULK_READ && self.bytes < Reads::BYTES_MAX;
        is_short && now < self.store_by && !rules.settings.blocks_publishers()
    }
}
