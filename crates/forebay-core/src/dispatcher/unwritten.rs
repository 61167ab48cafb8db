//! Settlements whose write has failed.
//!
//! The feed is attached afresh, and brings those events back. Were they delivered again, a back end that goes on
//! refusing a change would have them delivered without end. So each is settled as before when it comes back, and
//! nothing else goes out until the back end has taken that.

use std::time::Duration;

use super::attached_feed::{AttachedFeed, Commit, Stage};
use super::spent::Setback;
use super::{AckId, Dispatcher, Feed, FeedId, Map, Policy};
use crate::event::{Event, EventId};
use crate::feed::{Row, Tries};
use crate::ledger::Disposition;
use crate::time::Timestamp;

/// A write that failed may have been stored all the same, and its events then never come back.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// What a try, or an operator, has made of an event.
pub(super) enum Settlement {
    Finished(Disposition),
    Tried(Box<Tries>),
}

#[derive(Default)]
pub(super) struct Unwritten {
    /// With when each was found to be unwritten.
    settlements: Map<EventId, (Timestamp, Settlement)>,
    /// The pushes that were out when the feed failed.
    pushes: Map<AckId, EventId>,
    attached_at: Timestamp,
    /// The back end has taken a change since it failed.
    has_recovered: bool,
    /// Kept here while the feed is detached.
    setback: Option<Setback>,
}

impl Commit {
    fn has_changes(&self) -> bool {
        !self.settlements.is_empty() || self.finished.events > 0 || self.oldest_shelved.is_some()
    }
}

impl Dispatcher {
    /// As [`Self::handle_detached`], after a request has failed for this `reason`.
    pub fn handle_failed(&mut self, now: Timestamp, id: FeedId, reason: String) {
        let feed = &mut self.feeds[id];
        let Some(attached) = &mut feed.attached else { return };
        let mut unwritten = attached.unwritten.take().unwrap_or_default();
        unwritten.has_recovered = false;
        unwritten.setback = attached.spent.as_mut().and_then(|spent| spent.setback.take());
        if attached.sent.as_ref().is_some_and(|(commit, _)| commit.has_letters) {
            unwritten.setback = Some(Setback::after_detaching(unwritten.setback.take(), now, reason));
        }
        for commit in attached.sent.iter_mut().map(|(commit, _)| commit).chain([&mut attached.next_commit]) {
            unwritten.settlements.extend(commit.settlements.drain(..).map(|(id, settlement)| (id, (now, settlement))));
        }
        for (ack_id, in_flight) in self.in_flight.iter().filter(|(_, it)| it.lease_ends.is_none()) {
            let event = in_flight.event;
            let is_ours = event.feed == id && event.generation == feed.generation;
            let window_entry = attached.window.get(&event.rank).filter(|_| is_ours);
            unwritten.pushes.extend(window_entry.map(|window_entry| (*ack_id, window_entry.row.id.clone())));
        }
        self.handle_detached(now, id);
        self.feeds[id].unwritten = Some(unwritten);
    }

    /// Another server may move the subscription, after which its events are due afresh.
    pub fn forget_unwritten(&mut self, id: FeedId) {
        self.feeds[id].unwritten = None;
    }
}

impl Feed {
    /// Hands what the last attachment left to the new one.
    pub(super) fn pass_on_unwritten(&mut self, now: Timestamp, rules: &Policy) {
        let Some(attached) = &mut self.attached else { return };
        attached.unwritten = self.unwritten.take();
        let setback = attached.unwritten.as_mut().and_then(|unwritten| {
            unwritten.attached_at = now;
            unwritten.setback.take()
        });
        attached.look_for_spent(rules, setback);
    }

    /// A push of an earlier attachment has ended.
    pub(super) fn end_stale_push(&mut self, now: Timestamp, ack_id: AckId, is_success: bool) {
        self.stale_pushes -= 1;
        let unwritten = self.attached.as_mut().map_or(&mut self.unwritten, |attached| &mut attached.unwritten);
        let Some(unwritten) = unwritten else { return };
        if let Some(id) = unwritten.pushes.remove(&ack_id).filter(|_| is_success) {
            unwritten.settlements.insert(id, (now, Settlement::Finished(Disposition::Acked)));
        }
        if let Some(attached) = self.attached.as_mut().filter(|_| self.stale_pushes == 0) {
            attached.settle_again(now);
        }
    }
}

impl AttachedFeed {
    /// Whether changes are on their way to a back end that has taken none since it failed.
    pub fn awaits_recovery(&self) -> bool {
        self.unwritten.as_ref().is_some_and(|unwritten| !unwritten.has_recovered)
            && self.pending_commits().any(Commit::has_changes)
    }

    pub fn note_written(&mut self, now: Timestamp, commit: &Commit) {
        self.unwritten.take_if(|unwritten| {
            unwritten.has_recovered |= commit.has_changes();
            let is_empty = unwritten.settlements.is_empty() && unwritten.pushes.is_empty();
            unwritten.has_recovered && (is_empty || now > unwritten.attached_at + KEPT_FOR)
        });
    }

    /// Whether only this dispatcher knows that some event is settled.
    pub fn has_unwritten(&self) -> bool {
        self.unwritten.as_ref().is_some_and(|it| !it.settlements.is_empty() || !it.pushes.is_empty())
    }

    pub fn take_unwritten(&mut self, row: &Row, event: &Event) -> Option<Settlement> {
        let (at, settlement) = self.unwritten.as_mut()?.settlements.remove(&row.id)?;
        // A redrive or a replay keeps the id, and must be delivered.
        let is_repaired = row.ending().is_none() && (row.copy.is_some() || row.born > event.arrival());
        (!is_repaired || row.born <= at).then_some(settlement)
    }

    /// Settles those of the ready events whose settlement was not written.
    pub fn settle_again(&mut self, now: Timestamp) {
        let Some(unwritten) = self.unwritten.as_ref().filter(|it| !it.settlements.is_empty()) else { return };
        let ready = self.window.values().filter(|window_entry| window_entry.stage == Stage::Ready);
        let settled = ready.filter(|window_entry| unwritten.settlements.contains_key(&window_entry.row.id));
        for (row, event) in settled.map(|it| (it.row.clone(), it.event.clone())).collect::<Vec<_>>() {
            let is_news = |settlement: &Settlement| match (settlement, &row.tries) {
                (Settlement::Tried(tries), Some(stored)) => tries.count > stored.count,
                _ => true,
            };
            let Some(settlement) = self.take_unwritten(&row, &event).filter(is_news) else { continue };
            let Some(window_entry) = self.remove(row.rank) else { continue };
            match settlement {
                Settlement::Tried(tries) if tries.ending.is_none() => {
                    self.retry(*window_entry, *tries);
                    continue;
                }
                Settlement::Tried(tries) => self.spend(&row, &event, window_entry.stored, tries),
                Settlement::Finished(disposition) => {
                    self.finish(now, &row, window_entry.stored, disposition);
                    self.count_as_settling(&row);
                }
            }
            self.leave_lane(now, &row, true);
        }
    }
}
