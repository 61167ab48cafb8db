//! How far a feed has fetched one partition.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_core::event::Event;
use forebay_core::time::Timestamp;

use super::offsets::OffsetSet;

/// Rather than fetch more finished records than this, the consumer starts again after them.
const REREAD_MAX: i64 = 20_000;

/// How old an event is for Forebay, and for the broker's retention.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub arrival: Timestamp,
    pub stamp: Timestamp,
}

impl Times {
    pub fn of(event: &Event) -> Self {
        Self { arrival: event.arrival(), stamp: event.published_at }
    }
}

#[derive(Default)]
pub(super) struct Partition {
    /// The first offset that is unfinished.
    pub committed: i64,
    /// Every offset before this is finished, handed over or in the buffer.
    pub next: i64,
    /// Past the last offset that can be read.
    pub end: i64,
    /// Past those that an open transaction holds back.
    pub uncommitted_end: i64,
    /// Offsets after `next` that an earlier owner finished.
    pub finished: OffsetSet,
    pub events: VecDeque<(i64, Arc<Event>)>,
    /// Of the last record fetched, while more were known to follow it.
    pub behind_since: Option<Times>,
    /// Past the last record whose timestamp lets the broker delete it long before its deadline.
    pub backdated_end: i64,
    /// The consumer must be told to fetch from `next`.
    pub needs_seek: bool,
    /// Until then it is not fetched, because it has damage whose end could not be found.
    pub rests_until: Option<Instant>,
    /// Since when the consumer has been free to fetch from `next`.
    pub awaited_since: Option<Timestamp>,
    /// The broker has said that it has nothing more before this.
    pub empty_before: i64,
}

impl Partition {
    pub fn unfetched(&self) -> u64 {
        self.end.saturating_sub(self.next).max(0).unsigned_abs().saturating_sub(self.finished.len())
    }

    /// The offsets that an open transaction holds back.
    pub fn held_back(&self) -> u64 {
        self.uncommitted_end.saturating_sub(self.end.max(self.next)).max(0).unsigned_abs()
    }

    /// Moves to the first unfinished offset from this one on.
    pub fn advance(&mut self, offset: i64) {
        (self.next, self.awaited_since) = (offset, None);
        if !self.finished.is_empty() {
            self.next = self.finished.next_absent(offset);
            self.finished.remove(0..self.next);
            self.needs_seek |= self.next - offset > REREAD_MAX;
        }
        if self.next >= self.end {
            self.behind_since = None;
        }
    }

    /// Moves on to `offset`, and returns the unfinished offsets on the way.
    pub fn pass(&mut self, offset: i64) -> OffsetSet {
        let empty = self.finished.absent(self.next..offset);
        self.advance(offset.max(self.next));
        empty
    }

    pub fn oldest(&self) -> Option<Times> {
        self.events.front().map(|(_, event)| Times::of(event)).or(self.behind_since)
    }

    pub fn rest_for(&mut self, time: Duration) {
        self.rests_until = Some(Instant::now() + time);
    }

    pub fn take_seek(&mut self) -> Option<i64> {
        self.rests_until.take_if(|until| *until <= Instant::now());
        (self.rests_until.is_none() && std::mem::take(&mut self.needs_seek)).then_some(self.next)
    }
}
