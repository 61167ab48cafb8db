//! A change of `match`, `filter` or `order_by`. The events that were read go to the shelf, and are judged and sorted
//! again as they are read from there. The feed stays attached: a broker can take seconds to bring its events back, and
//! changes that came faster than that would stop delivery.

use super::attached_feed::AttachedFeed;
use super::delivery::Queued;
use super::reading::{BULK_READ, Demand, SentReads};
use super::{Dispatcher, attached_feeds};
use crate::feed::{Rank, Reads};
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

    pub(super) fn is_outdated(&self, event: &Queued) -> bool {
        self.feeds[event.feed].attached.as_ref().is_some_and(|attached| attached.is_outdated)
    }

    pub(super) fn unload_outdated(&mut self) {
        for attached in attached_feeds(&mut self.feeds) {
            if attached.is_outdated && attached.sent.is_none() && attached.lanes.out.events == 0 {
                attached.unload();
                (attached.lanes.layout, attached.is_outdated) = (0, false);
                // Even if the shelf is empty: its read waits for the acks of events that a new order puts first.
                attached.sorted_through = Some(Rank::default());
                attached.filtered_through = self.rules.settings.filters().then(Rank::default);
            }
        }
    }
}

impl AttachedFeed {
    /// A new filter runs ahead of the consumer on the shelf too, whenever that is not being read for the consumer.
    pub fn plan_filtering(&mut self, demand: Demand, reads: &mut Reads, sent_reads: &mut SentReads) {
        self.filtered_through = self.filtered_through.zip(self.sorted_through).map(|(one, other)| one.max(other));
        if let Some(after) = self.filtered_through.filter(|_| reads.queue == 0 && !self.is_outdated) {
            (reads.queue, reads.queue_after) = (BULK_READ.min(self.events_in(demand.room.rule_read)), after);
            sent_reads.only_filters = true;
        }
    }
}
