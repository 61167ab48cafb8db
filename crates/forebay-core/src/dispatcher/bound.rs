//! A subscription's own bound, `max_backlog` and `max_backlog_bytes`.

use super::attached_feed::{AttachedFeed, Stage};
use super::eviction::age_order;
use super::{Dispatcher, attached_feeds};
use crate::feed::Rank;
use crate::ledger::{Disposition, LossReason};
use crate::settings::{Overflow, SubscriptionSettings};
use crate::time::Timestamp;

/// An amount of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub events: u64,
    pub bytes: u64,
}

impl std::ops::Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { events: self.events + other.events, bytes: self.bytes + other.bytes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Admit,
    /// It fits once the consumer has made room.
    Wait,
    /// It would not fit in an empty backlog.
    Never,
}

/// Whether a subscription with this `backlog` lets `batch` be published.
pub fn admission(settings: &SubscriptionSettings, backlog: Size, batch: Size) -> Admission {
    if settings.overflow != Overflow::Block || !is_over(settings, backlog + batch) {
        Admission::Admit
    } else if is_over(settings, batch) {
        Admission::Never
    } else {
        Admission::Wait
    }
}

pub(super) fn is_over(settings: &SubscriptionSettings, size: Size) -> bool {
    settings.max_backlog.is_some_and(|max| size.events > max)
        || settings.max_backlog_bytes.is_some_and(|max| size.bytes > max)
}

/// Where a feed's oldest waiting event is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Oldest {
    InMemory,
    /// Its row has just been read.
    JustRead,
    OnShelf,
    InLog,
}

impl Dispatcher {
    /// Whether a publish of `batch` may go ahead, beside others of size `admitted` that are not stored yet.
    pub fn admission(&self, admitted: Size, batch: Size) -> Admission {
        let extent_of = |id: usize| self.feeds[id].attached.as_ref().map(|attached| attached.extent);
        let usage = self.bound_usage();
        usage.map_or(Admission::Admit, |usage| usage.admission(&self.rules.settings, extent_of, admitted, batch))
    }

    fn sum(&self, size: impl Fn(&AttachedFeed) -> Size) -> Size {
        self.feeds.iter().flat_map(|feed| &feed.attached).fold(Size::default(), |sum, attached| sum + size(attached))
    }

    pub(super) fn held(&self) -> Size {
        self.sum(|attached| Size { events: attached.unfinished.events, bytes: attached.unfinished.bytes })
    }

    fn unread(&self) -> Size {
        self.sum(|attached| Size { events: attached.unread(), bytes: attached.unread_bytes() })
    }

    /// About how many events are too many; 0 exactly when the bound holds.
    pub(super) fn excess(&self) -> usize {
        let settings = &self.rules.settings;
        if !settings.is_bounded() {
            return 0;
        }
        // Unread events may yet be filtered out, and nothing should be dropped to make room for those.
        let backlog = if settings.filters() { self.held() } else { self.held() + self.unread() };
        let by_count = settings.max_backlog.map_or(0, |max| backlog.events.saturating_sub(max));
        let mean_size = (backlog.bytes / backlog.events.max(1)).max(1);
        let by_bytes =
            settings.max_backlog_bytes.map_or(0, |max| backlog.bytes.saturating_sub(max).div_ceil(mean_size));
        usize::try_from(by_count.max(by_bytes)).unwrap_or(usize::MAX)
    }

    /// `drop-oldest`: gives up the oldest waiting events, or asks for them to be read.
    pub(super) fn enforce_bound(&mut self, now: Timestamp) {
        const OVERFLOW: Disposition = Disposition::Lost(LossReason::Overflow);
        // While one feed's oldest rows have just been read, no other feed is asked for its own. The two could otherwise
        // take turns for ever.
        let may_ask = attached_feeds(&mut self.feeds).all(|attached| attached.eviction.rows.is_none());
        while self.rules.settings.overflow == Overflow::DropOldest
            && let excess @ 1.. = self.excess()
        {
            let candidates = attached_feeds(&mut self.feeds)
                .filter_map(|attached| Some((attached.oldest_waiting(may_ask)?, attached)));
            let Some((((_, rank), location), attached)) = candidates.min_by_key(|(oldest, _)| *oldest) else { break };
            match location {
                Oldest::InMemory => {
                    attached.eviction.in_flight_below = rank;
                    attached.give_up(now, rank, OVERFLOW);
                }
                Oldest::JustRead => {
                    let row = attached.eviction.rows.as_mut().and_then(|oldest| oldest.rows.pop_front());
                    if let Some(row) = row.filter(|row| !attached.next_commit.touched.contains(&row.rank)) {
                        attached.give_up_row(now, &row, true, OVERFLOW);
                    }
                }
                Oldest::OnShelf | Oldest::InLog => {
                    let eviction = &mut attached.eviction;
                    *if location == Oldest::InLog { &mut eviction.from_log } else { &mut eviction.from_shelf } = excess;
                    break;
                }
            }
        }
        for attached in attached_feeds(&mut self.feeds) {
            (attached.eviction.rows, attached.eviction.in_flight_below) = (None, Rank::default());
            attached.first_ready(true);
        }
    }
}

impl AttachedFeed {
    fn oldest_waiting(&self, may_ask: bool) -> Option<((Timestamp, Rank), Oldest)> {
        let mut entries = self.window.range(self.eviction.in_flight_below..).map(|(_, window_entry)| window_entry);
        let in_memory = entries
            .find(|window_entry| window_entry.stage != Stage::Out)
            .map(|window_entry| age_order(&window_entry.row));
        // Of the shelf's oldest row only the time is known. It gets the lowest rank, so that on a tie it is read and
        // compared. The log's oldest event gets the highest.
        let hint = if self.unfinished.delayed > 0 {
            Some(Timestamp::MIN)
        } else {
            self.oldest_shelved().filter(|_| self.has_rows_aside())
        };
        let on_shelf = match &self.eviction.rows {
            Some(oldest) => match oldest.rows.front() {
                Some(row) => Some((age_order(row), Oldest::JustRead)),
                None if oldest.complete && self.next_commit.oldest_shelved.is_none() => None,
                None => hint.map(|since| ((since, Rank::default()), Oldest::OnShelf)),
            },
            None => hint.filter(|_| may_ask).map(|since| ((since, Rank::default()), Oldest::OnShelf)),
        };
        let last = Rank { seq: u64::MAX, turn: 0 };
        let in_log = self.is_readable().then(|| (self.status.oldest_unread.unwrap_or(Timestamp::MAX), last));
        [in_memory.map(|age| (age, Oldest::InMemory)), on_shelf, in_log.map(|age| (age, Oldest::InLog))]
            .into_iter()
            .flatten()
            .min()
    }
}
