//! What the driver publishes after each turn, so that status calls and publishers never need the dispatcher itself.
//!
//! A log can grow while the driver sleeps. So each of these records how far the dispatcher had got, and its reader adds
//! what has been published since.

use std::sync::Arc;
use std::time::Duration;

use super::attached_feed::AttachedFeed;
use super::bound::{Admission, Size, admission};
use super::{Dispatcher, FeedId, SettledFeed};
use crate::feed::{Extent, LogPosition};
use crate::routing::Unread;
use crate::settings::SubscriptionSettings;
use crate::stats::Stats;
use crate::time::Timestamp;

/// Finding the oldest event and the deepest key takes a scan of the window. One of more events and lanes than this is
/// scanned only every [`SCAN_GAP`]. The counts are always up to date.
const QUICK_SCAN_MAX: usize = 32;
const SCAN_GAP: Duration = Duration::from_millis(50);

/// A dispatcher's stats at the end of a turn.
#[derive(Clone, Debug)]
pub struct StatsSnapshot {
    taken_at: Timestamp,
    scanned_at: Timestamp,
    stats: Arc<Stats>,
    /// For each of the stats' feeds: its id and, if it has ever been attached, its cursor and the end of its log.
    logs: Vec<(FeedId, Option<(LogPosition, LogPosition)>)>,
    is_away: bool,
    can_expire: bool,
}

/// How much of a blocking bound is taken, apart from the events that have not been read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BoundUsage {
    read: Size,
    /// For each feed, where the events begin that `read` leaves out.
    cursors: Vec<(FeedId, LogPosition)>,
}

impl Dispatcher {
    /// With the `last` snapshot, this may take over the result of its scan; see [`StatsSnapshot::rescan_at`].
    pub fn snapshot(&self, now: Timestamp, last: Option<&StatsSnapshot>) -> StatsSnapshot {
        let attached = || self.feeds.iter().flat_map(|feed| &feed.attached);
        let is_large =
            attached().map(|feed| feed.window.len() + feed.lanes.states.len()).sum::<usize>() > QUICK_SCAN_MAX;
        let is_large = is_large && attached().any(|feed| !feed.window.is_empty());
        let last = last.filter(|last| is_large && (last.scanned_at..last.scanned_at + SCAN_GAP).contains(&now));
        let shown = self.feeds.iter().enumerate().filter(|(_, feed)| !feed.hidden);
        let log = |attached: &AttachedFeed| (attached.status.cursor, attached.extent.end);
        StatsSnapshot {
            taken_at: now,
            scanned_at: last.map_or(now, |last| last.scanned_at),
            stats: Arc::new(self.stats_reusing(now, last.map_or(&[], |last| &last.stats.feeds))),
            logs: shown.map(|(id, feed)| (id, feed.attached.as_ref().map(log).or(feed.last_known_log))).collect(),
            is_away: self.presence.away(now + SCAN_GAP) > self.presence.away(now),
            can_expire: self.rules.settings.expire_after.is_some(),
        }
    }

    /// Takes over from a dispatcher that slept, or broke an invariant. Its counters go on, and its last ledger is reported until
    /// the feeds have attached.
    pub fn inherit(&mut self, snapshot: &StatsSnapshot) {
        (self.counters, self.last_finished_at) = (snapshot.stats.counters.clone(), snapshot.stats.last_finished_at);
        self.signs = snapshot.stats.signs.clone();
        for ((_, log), stats) in snapshot.logs.iter().zip(&snapshot.stats.feeds) {
            let Some(feed) = self.feeds.iter_mut().find(|feed| *feed.topic == *stats.topic) else { continue };
            (feed.last_known, feed.last_known_log) = (Some(stats.clone().detached()), *log);
        }
    }

    /// `None` while this subscription holds up no publisher, whatever its backlog.
    pub fn bound_usage(&self) -> Option<BoundUsage> {
        if !self.rules.settings.blocks_publishers() || self.orphaned || self.rules.expired {
            return None;
        }
        let mut usage = BoundUsage { read: self.held(), cursors: Vec::new() };
        for (id, feed) in self.feeds.iter().enumerate() {
            if let Some(attached) = &feed.attached {
                usage.cursors.push((id, attached.status.cursor));
                // Finished events count until their commit, so that neither a crash nor a status shows the bound exceeded.
                for commit in attached.pending_commits() {
                    usage.read = usage.read + Size { events: commit.finished.events, bytes: commit.finished.bytes };
                }
            } else if let Some(stats) = feed.last_known.as_ref().filter(|_| !feed.hidden) {
                // A feed that is being attached afresh still has its backlog.
                usage.read = usage.read + Size { events: stats.ledger.backlog(), bytes: stats.backlog_bytes };
                usage.cursors.extend(feed.last_known_log.map(|(_, end)| (id, end)));
            }
        }
        Some(usage)
    }
}

impl StatsSnapshot {
    /// When to take another though nothing has happened, because this one's scan is older than its counts.
    pub fn rescan_at(&self) -> Option<Timestamp> {
        (self.scanned_at != self.taken_at).then(|| self.scanned_at + SCAN_GAP)
    }

    pub fn has_cursors_of(&self, other: &Self) -> bool {
        let cursor = |(_, log): &(FeedId, Option<(LogPosition, LogPosition)>)| log.map(|(cursor, _)| cursor);
        self.logs.iter().map(cursor).eq(other.logs.iter().map(cursor))
    }

    pub(super) fn as_taken(&self) -> &Stats {
        &self.stats
    }

    pub(super) fn is_away(&self) -> bool {
        self.is_away
    }

    /// `None` if this topic's feed has never been attached.
    pub(super) fn settled_feed(&self, topic: &str) -> Option<SettledFeed> {
        let ((_, log), feed) = self.logs.iter().zip(&self.stats.feeds).find(|(_, feed)| feed.topic == topic)?;
        Some(SettledFeed::new(log.as_ref()?.0, feed.ledger.tally(), feed.losses.clone().into()))
    }

    /// As [`Self::stats`], for a routed subscription. `unread_of` gives what a topic's router knows beyond a cursor.
    pub fn routed_stats(&self, now: Timestamp, unread_of: impl Fn(&str, LogPosition) -> Option<Unread>) -> Arc<Stats> {
        let mut stats = self.stats(now, |_| None);
        for (index, ((_, log), taken)) in self.logs.iter().zip(&self.stats.feeds).enumerate() {
            let Some((cursor, end)) = *log else { continue };
            let counted = unread(cursor, end);
            let known = unread_of(&taken.topic, cursor);
            let Some(known) = known.filter(|known| counted.events + known.events + known.passed > 0) else { continue };
            let stats = Arc::make_mut(&mut stats);
            let feed = &mut stats.feeds[index];
            for ledger in [&mut stats.ledger, &mut feed.ledger] {
                ledger.received = ledger.received - counted.events + known.events + known.passed;
                ledger.lag = ledger.lag - counted.events + known.events;
                ledger.filtered += known.passed;
            }
            feed.backlog_bytes = feed.backlog_bytes - counted.bytes + known.bytes;
            if feed.ledger.backlog() == 0 {
                (feed.oldest_due, feed.first_deadline) = (None, None);
            } else if known.events > 0 {
                feed.oldest_due.get_or_insert(now);
            }
        }
        stats
    }

    /// The stats as they are at `now`. While nothing in them moves, each call gives the same allocation.
    pub fn stats(&self, now: Timestamp, extent_of: impl Fn(FeedId) -> Option<Extent>) -> Arc<Stats> {
        let mut stats = self.stats.clone();
        for (index, (id, log)) in self.logs.iter().enumerate() {
            let Some(((cursor, end), extent)) = log.zip(extent_of(*id)) else { continue };
            let (before, after) = (unread(cursor, end), unread(cursor, extent.end));
            if after.events <= before.events || !stats.feeds[index].attached {
                continue;
            }
            let (stats, events) = (Arc::make_mut(&mut stats), after.events - before.events);
            let feed = &mut stats.feeds[index];
            for ledger in [&mut stats.ledger, &mut feed.ledger] {
                ledger.received += events;
                ledger.lag += events;
                ledger.exact &= !extent.inexact;
            }
            feed.backlog_bytes += after.bytes.saturating_sub(before.bytes);
            feed.oldest_due.get_or_insert(now);
        }
        // With no backlog, only an expiry or a breaker moves by the clock alone.
        if stats.ledger.backlog() > 0 || stats.probe_at.or(stats.held_until).is_some() || self.can_expire {
            let (stats, elapsed) = (Arc::make_mut(&mut stats), now.since(self.taken_at));
            stats.away = stats.away.saturating_add(if self.is_away { elapsed } else { Duration::ZERO });
            stats.counters.busy = stats.counters.busy.saturating_add(elapsed.saturating_mul(stats.in_flight));
        }
        stats
    }
}

impl BoundUsage {
    /// Whether a publish of `batch` may go ahead, beside others of size `reserved` that are not stored yet.
    pub fn admission(
        &self,
        settings: &SubscriptionSettings,
        extent_of: impl Fn(FeedId) -> Option<Extent>,
        reserved: Size,
        batch: Size,
    ) -> Admission {
        let unread = self.cursors.iter().filter_map(|(id, cursor)| Some(unread(*cursor, extent_of(*id)?.end)));
        admission(settings, unread.fold(self.read + reserved, |sum, size| sum + size), batch)
    }
}

fn unread(cursor: LogPosition, end: LogPosition) -> Size {
    match end.seq.saturating_sub(cursor.seq) {
        0 => Size::default(),
        events => Size { events, bytes: end.bytes.saturating_sub(cursor.bytes) },
    }
}
