//! When a request costs a write, for the back ends that keep a [`FeedState`].

use crate::feed::{Change, EventRef, LogPosition, Request};
use crate::feed_state::{BadChange, FeedState};
use crate::ledger::Disposition;

/// How far an attached feed's state in memory is ahead of the stored one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unstored {
    stored_cursor: LogPosition,
    has_rejections: bool,
    /// Whoever routes a feed takes it that every event which it has read and finished is stored.
    is_routed: bool,
}

/// A topic's `max_events` and `max_bytes`, and where its log ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caps {
    pub max_events: Option<u64>,
    pub max_bytes: Option<u64>,
    pub end: LogPosition,
}

impl Caps {
    fn would_trim(&self, LogPosition { seq, bytes }: LogPosition) -> bool {
        self.max_events.is_some_and(|max| self.end.seq.saturating_sub(seq) > max)
            || self.max_bytes.is_some_and(|max| self.end.bytes.saturating_sub(bytes) > max)
    }
}

impl Unstored {
    /// Of a feed that has just been attached.
    pub fn new(state: &FeedState, is_routed: bool) -> Self {
        Self { stored_cursor: state.cursor, has_rejections: false, is_routed }
    }

    /// For [`FeedStatus::has_deferred`](crate::feed::FeedStatus::has_deferred).
    pub fn has_rejections(&self) -> bool {
        self.has_rejections
    }

    /// Does to `state` all that comes before a request's reads and needs no write, and says whether the back end must
    /// now commit the request's changes, even if there are none. The request's route is left narrowed to what is
    /// unread before `end`.
    pub fn begin(
        &mut self,
        state: &mut FeedState,
        request: &mut Request,
        end: LogPosition,
        caps: impl FnOnce() -> Caps,
    ) -> Result<bool, BadChange> {
        let mut must_commit = !request.losses.is_empty();
        if let Some(route) = &mut request.reads.route {
            route.narrow(state.cursor, end);
            state.read_routed(route, 0)?;
            must_commit |= route.must_store && state.cursor != self.stored_cursor;
        }
        if !must_commit && (self.has_rejections || !request.changes.is_empty()) {
            let may_defer = request.may_defer && !self.is_routed && request.changes.iter().all(is_rejection);
            must_commit = !may_defer || caps().would_trim(self.stored_cursor);
            if !must_commit {
                state.apply(&request.changes, Vec::new())?;
                self.has_rejections = true;
            }
        }
        if must_commit {
            *self = Self::new(state, self.is_routed);
        }
        Ok(must_commit)
    }
}

fn is_rejection(change: &Change) -> bool {
    matches!(
        change,
        Change::Finish { event_ref: EventRef { row: None, copy: None, .. }, disposition: Disposition::Filtered }
    )
}
