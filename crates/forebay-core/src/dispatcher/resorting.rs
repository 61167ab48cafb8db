//! A change of `match`, `filter` or `order_by`. The events that were read go to the shelf, and are judged and sorted
//! again as they are read from there. The feed stays attached: a broker can take seconds to bring its events back, and
//! changes that came faster than that would stop delivery.

use super::{Dispatcher, attached_feeds};
use crate::time::Timestamp;

impl Dispatcher {
    /// Leases end now, since one may be extended for ever. Pushes are waited for, and their outcomes count.
    pub(super) fn mark_outdated(&mut self, now: Timestamp) {
        for ack_id in self.ack_ids(|in_flight| in_flight.lease_ends.is_some()) {
            if let Some(in_flight) = self.end_delivery(now, ack_id) {
                self.put_back(in_flight.event);
            }
        }
        for attached in attached_feeds(&mut self.feeds) {
            attached.is_outdated = true;
            if let Some((_, sent_reads)) = &mut attached.sent {
                sent_reads.is_outdated = true;
            }
        }
    }

    pub(super) fn has_outdated_feed(&self) -> bool {
        self.feeds.iter().flat_map(|feed| &feed.attached).any(|attached| attached.is_outdated)
    }

    pub(super) fn unload_outdated(&mut self) {
        for attached in attached_feeds(&mut self.feeds) {
            if attached.is_outdated && attached.sent.is_none() && attached.lanes.out.events == 0 {
                attached.unload();
                (attached.lanes.layout, attached.is_outdated) = (0, false);
            }
        }
    }
}
