//! Taking in a response: each event is filtered, given up, timed, left in line, or sorted into its lane.

use super::bound::{Size, is_over};
use super::reading::{Asked, Demand};
use super::track::{Slot, Stage, Track};
use super::{Dispatcher, FeedId, Rules};
use crate::event::Event;
use crate::feed::{Batch, Entry, Lane, LaneRead, Response, Row};
use crate::ledger::{Fate, LossReason};
use crate::order::{OrderBy, partition_lane, partition_of, private_lane};
use crate::settings::Overflow;
use crate::time::Timestamp;

/// One response on its way into one feed.
struct Intake<'a> {
    now: Timestamp,
    rules: &'a Rules,
    track: &'a mut Track,
    demand: Demand,
    /// What the subscription's other feeds hold.
    elsewhere: Size,
    filter_errors: u64,
    last_filter_error: Option<String>,
}

impl Dispatcher {
    /// The back end has made the request's changes durable, and done its reads.
    pub fn handle_response(&mut self, now: Timestamp, id: FeedId, mut response: Response) {
        let (demand, held) = (self.demand(now, id), self.held());
        let Some(track) = &mut self.feeds[id].track else { return };
        let Some((draft, asked)) = track.sent.take() else { return };
        let elsewhere = Size { events: held.events - track.holding.events, bytes: held.bytes - track.holding.bytes };
        track.confirmed += 1;
        track.holding += response.standing.added;
        if let Some(losses) = response.standing.losses.take() {
            track.losses = losses;
        }
        track.standing = response.standing;
        // Events came while the back end was answering, and the age of the first one is still to learn.
        track.stale |= track.standing.oldest_unread.is_none() && track.unread() > 0 && track.extent.end.seq > asked.end;

        let rules = &self.rules;
        let mut intake = Intake { now, rules, track, demand, elsewhere, filter_errors: 0, last_filter_error: None };
        for (read, batch) in asked.lanes.iter().zip(response.lanes) {
            intake.take_lane(read, batch);
        }
        for lane in draft.frees {
            intake.track.free_lane(now, lane);
        }
        if asked.queue {
            intake.take_queue(response.queue);
        }
        intake.take_log(response.log, &asked);
        let waiting_timers = intake.take_timers(response.timers);
        self.counters.filter_errors += intake.filter_errors;
        self.last_filter_error = intake.last_filter_error.or(self.last_filter_error.take());

        track.take_oldest(now, rules, response.oldest, waiting_timers, &asked);
        self.answer_searches(now, id, response.found.into_iter().take(asked.searches));
        self.enforce_bound(now);
    }
}

impl Intake<'_> {
    fn take_lane(&mut self, read: &LaneRead, batch: Batch) {
        if !self.track.awaits(read) {
            return;
        }
        let last = batch.entries.last().map_or(read.after, |entry| entry.row.rank);
        let loaded = if batch.complete { read.through } else { last };
        let slots = batch.entries.into_iter().map(|entry| self.slot(entry, true)).collect();
        self.track.load_lane(self.now, read.lane, slots, loaded);
    }

    fn take_queue(&mut self, batch: Batch) {
        for mut entry in batch.entries {
            if self.meets_barrier(&entry.event) {
                return;
            }
            self.track.line = Some(entry.row.rank);
            // The filter or the order may have changed since the row was written.
            if let Some(fate) = self.verdict(&entry, entry.row.copy.is_none()) {
                self.track.finish(self.now, &entry.row, true, fate);
                continue;
            }
            let lane = self.lane(&entry);
            if std::mem::replace(&mut entry.row.lane, lane) != lane {
                self.track.rewrite(entry.row.rank, entry.row.clone());
            }
            self.join(entry, true);
        }
        if batch.complete {
            self.track.line = None;
        }
    }

    fn take_log(&mut self, entries: Vec<Entry>, asked: &Asked) {
        for (index, mut entry) in entries.into_iter().enumerate() {
            let previous = std::mem::replace(&mut self.track.top, entry.row.rank);
            entry.row.timer &= entry.row.since > self.now;
            self.track.holding.add(&entry.row);
            if let Some(fate) = self.verdict(&entry, true).or_else(|| self.overflow()) {
                self.track.finish(self.now, &entry.row, false, fate);
                continue;
            }
            if entry.row.timer {
                self.track.shelve(entry.row, entry.event);
                continue;
            }
            let has_room = index < asked.keep || self.track.has_room_for_heads(self.demand);
            let stays = self.track.line.is_none() && has_room && !self.meets_barrier(&entry.event);
            entry.row.lane = self.lane(&entry);
            if stays {
                self.join(entry, false);
            } else {
                self.track.line.get_or_insert(previous);
                self.track.shelve(entry.row, entry.event);
            }
        }
        let oldest_unread = self.track.standing.oldest_unread.filter(|_| self.track.is_readable());
        self.track.catch_up_to.take_if(|time| oldest_unread.is_none_or(|oldest| oldest > *time));
    }

    /// Sends due timers to the back of the line, and returns those that are not due.
    fn take_timers(&mut self, timers: Vec<Row>) -> Vec<Row> {
        let track = &mut *self.track;
        let oldest_unread = track.standing.oldest_unread.filter(|_| track.is_readable());
        let mut waiting = Vec::new();
        for mut row in timers {
            if self.rules.expired {
                track.finish(self.now, &row, true, Fate::Lost(LossReason::Expired));
            } else if row.since > self.now {
                waiting.push(row);
            } else if row.is_delayed() && oldest_unread.is_some_and(|oldest| oldest < row.since) {
                track.catch_up_to = track.catch_up_to.max(Some(row.since));
            } else {
                track.holding.remove(&row);
                track.line.get_or_insert(track.top);
                track.top = track.top.next_turn();
                let from = std::mem::replace(&mut row.rank, track.top);
                row.timer = false;
                track.holding.add(&row);
                track.rewrite(from, row);
            }
        }
        waiting
    }

    /// Why the event is not to be delivered, if so.
    fn verdict(&mut self, entry: &Entry, use_filter: bool) -> Option<Fate> {
        let filter = self.rules.settings.filter.as_ref().filter(|_| use_filter);
        match filter.map(|filter| filter.accepts(&self.track.topic, &entry.event)) {
            Some(Ok(false)) => Some(Fate::Filtered),
            Some(Err(error)) => {
                self.filter_errors += 1;
                self.last_filter_error = Some(error);
                Some(Fate::Filtered)
            }
            Some(Ok(true)) | None => self.track.overdue(self.now, self.rules, &entry.row),
        }
    }

    /// Whether the event just counted is one too many for `drop-newest`.
    fn overflow(&self) -> Option<Fate> {
        let holding = self.track.holding;
        let held = self.elsewhere + Size { events: holding.events, bytes: holding.bytes };
        let settings = &self.rules.settings;
        (settings.overflow == Overflow::DropNewest && is_over(settings, held))
            .then_some(Fate::Lost(LossReason::Overflow))
    }

    /// More partitions move keys between lanes, so the old lanes must empty before the new ones start.
    fn meets_barrier(&mut self, event: &Event) -> bool {
        let lanes = &mut self.track.lanes;
        if self.rules.settings.order_by != OrderBy::Partition || event.partitions <= lanes.layout {
            return false;
        }
        lanes.at_barrier = !lanes.states.is_empty();
        if !lanes.at_barrier {
            lanes.layout = event.partitions;
        }
        lanes.at_barrier
    }

    fn lane(&self, Entry { row, event }: &Entry) -> Lane {
        let layout = self.track.lanes.layout;
        let lane = match (&self.rules.settings.order_by, &event.key) {
            // It was delayed or redriven across a growth in partitions, and follows its key.
            (OrderBy::Partition, Some(key)) if event.partitions < layout => partition_lane(partition_of(key, layout)),
            (order_by, _) => order_by.lane(event),
        };
        if lane == Lane::NONE && row.tries.is_some() { private_lane(row.rank) } else { lane }
    }

    fn slot(&mut self, Entry { row, event }: Entry, stored: bool) -> Slot {
        self.track.watch_deadline(self.rules, &row);
        Slot { row, event, stored, stage: Stage::Behind }
    }

    fn join(&mut self, entry: Entry, mut stored: bool) {
        // An event that a broker hands over with tries may have to sleep, which takes a row.
        if !stored && entry.row.tries.is_some() {
            self.track.shelve(entry.row.clone(), entry.event.clone());
            stored = true;
        }
        let room = self.track.room_behind(self.demand) > 0;
        let slot = Box::new(self.slot(entry, stored));
        self.track.join(self.now, slot, &self.rules.settings.order_by, room);
    }
}
