//! Taking in a response: each event is filtered, given up, timed, left unsorted on the shelf, or sorted into its lane.

use super::attached_feed::{AttachedFeed, WindowEntry};
use super::bound::{Size, is_over};
use super::reading::{BULK_READ, Demand, SentReads};
use super::{Dispatcher, FeedId, Policy};
use crate::evaluation::{Evaluation, Evaluator, SHOWN_VALUE_CHARS_MAX};
use crate::event::Event;
use crate::feed::{Batch, Entry, Lane, LaneRead, Response, Row};
use crate::ledger::{Disposition, LossReason};
use crate::order::{OrderBy, partition_lane, partition_of, private_lane};
use crate::settings::Overflow;
use crate::signs::{EventSample, Signs};
use crate::time::Timestamp;

/// One response on its way into one feed.
struct ResponseReader<'a> {
    now: Timestamp,
    rules: &'a Policy,
    attached: &'a mut AttachedFeed,
    demand: Demand,
    /// What the subscription's other feeds hold.
    elsewhere: Size,
    signs: &'a mut Signs,
    filter_errors: u64,
    last_filter_error: Option<String>,
}

impl Dispatcher {
    /// What evaluates the events of a feed's responses; `None` if the settings leave nothing to evaluate.
    pub fn evaluator(&self, id: FeedId) -> Option<Evaluator> {
        Evaluator::new(&self.feeds[id].topic, &self.rules.settings)
    }

    /// The back end has made the request's changes durable, and done its reads. This evaluates the events here and now,
    /// however long that takes.
    pub fn handle_response(&mut self, now: Timestamp, id: FeedId, response: Response) {
        let evaluate =
            |evaluator: Evaluator| Evaluator::events(&response).map(|event| evaluator.evaluate(event)).collect();
        let evaluations = self.evaluator(id).map(evaluate);
        self.take_response(now, id, response, evaluations);
    }

    /// As [`Self::handle_response`], with what the feed's [`Self::evaluator`], if it has one, made of
    /// [`Evaluator::events`]. The results may stop short: the other events wait on the shelf, and are evaluated later.
    pub fn handle_evaluated_response(
        &mut self,
        now: Timestamp,
        id: FeedId,
        response: Response,
        evaluations: Option<Vec<Evaluation>>,
    ) {
        // What was evaluated before the settings changed says nothing now.
        let sent = self.feeds[id].attached.as_ref().and_then(|attached| attached.sent.as_ref());
        let is_outdated = sent.is_some_and(|(_, sent_reads)| sent_reads.is_outdated);
        self.take_response(now, id, response, if is_outdated { Some(Vec::new()) } else { evaluations });
    }

    fn take_response(
        &mut self,
        now: Timestamp,
        id: FeedId,
        mut response: Response,
        evaluations: Option<Vec<Evaluation>>,
    ) {
        let (demand, held) = (self.demand(now, id), self.held());
        let Some(attached) = &mut self.feeds[id].attached else { return };
        let Some((next_commit, sent_reads)) = attached.sent.take() else { return };
        let elsewhere =
            Size { events: held.events - attached.unfinished.events, bytes: held.bytes - attached.unfinished.bytes };
        attached.assert_ledger(&next_commit, &response);
        attached.confirmed += 1;
        attached.note_written(now, &next_commit);
        attached.note_letters(now, &next_commit, &mut response);
        if let Some(acked_at) = next_commit.acks.mean() {
            let began = if next_commit.has_gathered { sent_reads.sent_at } else { acked_at };
            self.counters.commit_time.record(now.since(began), next_commit.acks.count());
        }
        attached.unfinished += response.status.added;
        if let Some(losses) = response.status.losses.take() {
            attached.losses = losses;
        }
        attached.status = response.status;
        if !attached.status.has_deferred {
            attached.rejections = Default::default();
        }
        // Events came while the back end was answering, and the age of the first one is still to learn.
        attached.stale |= attached.status.oldest_unread.is_none()
            && attached.unread() > 0
            && attached.extent.end.seq > sent_reads.end;

        let (rules, signs) = (&self.rules, &mut self.signs);
        let mut of_queue = evaluations;
        let of_log = of_queue.as_mut().map(|all| all.split_off(response.queue.entries.len().min(all.len())));
        let mut reader = ResponseReader {
            now,
            rules,
            attached,
            demand,
            elsewhere,
            signs,
            filter_errors: 0,
            last_filter_error: None,
        };
        for (read, batch) in sent_reads.lanes.iter().zip(response.lanes) {
            reader.take_lane(read, batch);
        }
        for lane in next_commit.frees {
            reader.attached.free_lane(now, lane);
        }
        if sent_reads.only_filters {
            reader.filter_queue(response.queue, each(of_queue));
        } else if sent_reads.queue {
            reader.take_queue(response.queue, each(of_queue));
        }
        reader.take_log(response.log, each(of_log), &sent_reads);
        let waiting_timers = reader.take_timers(response.timers);
        self.counters.filter_errors += reader.filter_errors;
        self.last_filter_error = reader.last_filter_error.or(self.last_filter_error.take());

        attached.take_oldest(now, rules, response.oldest, waiting_timers, &sent_reads);
        attached.settle_again(now);
        self.answer_searches(now, id, response.found.into_iter().take(sent_reads.searches));
        self.enforce_bound(now);
    }
}

fn each(evaluations: Option<Vec<Evaluation>>) -> impl Iterator<Item = Evaluation> {
    let plain = evaluations.is_none().then_some(Evaluation::PLAIN);
    let mut evaluations = evaluations.unwrap_or_default().into_iter();
    std::iter::from_fn(move || evaluations.next().or_else(|| plain.clone()))
}

impl ResponseReader<'_> {
    fn take_lane(&mut self, read: &LaneRead, batch: Batch) {
        if read.lane == Lane::SPENT {
            return self.attached.take_spent(self.now, self.rules, batch);
        } else if !self.attached.awaits(read) {
            return;
        }
        let last = batch.entries.last().map_or(read.after, |entry| entry.row.rank);
        let loaded = if batch.complete { read.through } else { last };
        let entries = batch.entries.into_iter().map(|entry| self.window_entry(entry, true)).collect();
        self.attached.load_lane(self.now, read.lane, entries, loaded);
    }

    fn take_queue(&mut self, batch: Batch, mut evaluations: impl Iterator<Item = Evaluation>) {
        for mut entry in batch.entries {
            let Some(Evaluation { accepted, order }) = evaluations.next() else { return };
            if self.meets_barrier(&entry) {
                return;
            }
            self.attached.sorted_through = Some(entry.row.rank);
            if !self.keeps_shelved(&entry, accepted) {
                continue;
            }
            // The order may have changed since the row was written.
            let lane = self.lane(&entry, &order);
            if std::mem::replace(&mut entry.row.lane, lane) != lane {
                self.attached.rewrite(entry.row.rank, entry.row.clone());
            }
            self.join(entry, order, true);
        }
        if batch.complete {
            self.attached.sorted_through = None;
        }
    }

    fn filter_queue(&mut self, batch: Batch, mut evaluations: impl Iterator<Item = Evaluation>) {
        for entry in batch.entries {
            let Some(Evaluation { accepted, .. }) = evaluations.next() else { return };
            self.attached.filtered_through = Some(entry.row.rank);
            self.keeps_shelved(&entry, accepted);
        }
        if batch.complete {
            self.attached.filtered_through = None;
        }
    }

    /// Finishes a shelved event that is overdue, or that the filter has come to reject. False for a spent one too.
    fn keeps_shelved(&mut self, entry: &Entry, accepted: Result<bool, String>) -> bool {
        if entry.row.ending().is_some() {
            return false;
        }
        let is_unmatched = self.is_unmatched(entry);
        let is_judged = entry.row.copy.is_none() && !is_unmatched;
        let accepted = if is_judged { accepted } else { Ok(!is_unmatched) };
        // What a filter let through was counted when it was read from the log, unless that filter was another.
        if is_judged && (accepted != Ok(true) || self.signs.filter.hits == 0) {
            self.note_filter(entry, &accepted);
        }
        let Some(disposition) = self.reason_to_drop(&entry.row, accepted) else { return true };
        self.attached.finish(self.now, &entry.row, true, disposition);
        false
    }

    fn take_log(
        &mut self,
        entries: Vec<Entry>,
        mut evaluations: impl Iterator<Item = Evaluation>,
        sent_reads: &SentReads,
    ) {
        // Copies come unasked, a step of a repair at a time, and only when the consumer is about to take them.
        let copies = entries.iter().take_while(|entry| entry.row.copy.is_some()).count();
        let for_copies =
            Demand { ahead: if self.demand.ahead > 0 { self.demand.ahead.max(BULK_READ) } else { 0 }, ..self.demand };
        for (index, mut entry) in entries.into_iter().enumerate() {
            let previous = std::mem::replace(&mut self.attached.top, entry.row.rank);
            entry.row.timer &= entry.row.since > self.now;
            self.attached.unfinished.add(&entry.row);
            let evaluation = evaluations.next();
            if entry.row.ending().is_some() {
                self.attached.shelve_spent(entry);
                continue;
            }
            let is_evaluated = evaluation.is_some();
            let Evaluation { accepted, order } = evaluation.unwrap_or(Evaluation::PLAIN);
            // A copy was asked for, and an event that the filter may yet reject is not one too many.
            let is_unmatched = self.is_unmatched(&entry);
            let accepted = if index < copies || is_unmatched { Ok(!is_unmatched) } else { accepted };
            if index >= copies && is_evaluated && !is_unmatched {
                self.note_filter(&entry, &accepted);
            }
            if accepted != Ok(true) {
                let deadline = self.attached.deadline(self.rules, entry.row.born, entry.row.since);
                self.attached.rejections.add(&entry.row, deadline);
            }
            let may_overflow = index >= copies && (is_evaluated || self.rules.settings.filter.is_none());
            if let Some(disposition) =
                self.reason_to_drop(&entry.row, accepted).or_else(|| self.overflow().filter(|_| may_overflow))
            {
                self.attached.finish(self.now, &entry.row, false, disposition);
                continue;
            }
            if entry.row.timer {
                if let Some(delay) = entry.event.deliver_at.map(|at| at.since(entry.event.published_at)) {
                    self.signs.delays = Some((self.signs.delays.map_or(delay, |(least, _)| least.min(delay)), delay));
                }
                self.attached.shelve(entry.row, entry.event);
                continue;
            }
            let has_room = match index.checked_sub(copies) {
                Some(index) => index < sent_reads.keep || self.attached.has_room_for_heads(self.demand),
                None => self.attached.has_room_for_heads(for_copies),
            };
            let stays =
                is_evaluated && self.attached.sorted_through.is_none() && has_room && !self.meets_barrier(&entry);
            entry.row.lane = self.lane(&entry, &order);
            if stays {
                self.join(entry, order, false);
            } else {
                self.attached.sorted_through.get_or_insert(previous);
                self.attached.shelve(entry.row, entry.event);
            }
        }
        let oldest_unread = self.attached.status.oldest_unread.filter(|_| self.attached.is_readable());
        self.attached.catch_up_to.take_if(|time| oldest_unread.is_none_or(|oldest| oldest > *time));
    }

    /// Sends due timers to the back of the queue, and returns those that are not due.
    fn take_timers(&mut self, timers: Vec<Row>) -> Vec<Row> {
        let attached = &mut *self.attached;
        let oldest_unread = attached.status.oldest_unread.filter(|_| attached.is_readable());
        let mut waiting = Vec::new();
        for mut row in timers {
            if self.rules.expired {
                attached.finish(self.now, &row, true, Disposition::Lost(LossReason::Expired));
            } else if row.since > self.now {
                waiting.push(row);
            } else if row.is_delayed() && oldest_unread.is_some_and(|oldest| oldest < row.since) {
                attached.catch_up_to = attached.catch_up_to.max(Some(row.since));
            } else {
                attached.unfinished.remove(&row);
                attached.sorted_through.get_or_insert(attached.top);
                attached.top = attached.top.next_turn();
                let from = std::mem::replace(&mut row.rank, attached.top);
                row.timer = false;
                attached.unfinished.add(&row);
                attached.rewrite(from, row);
            }
        }
        waiting
    }

    /// Such an event is someone else's, so it leaves no sign either. A copy was asked for.
    fn is_unmatched(&self, Entry { row, event }: &Entry) -> bool {
        row.copy.is_none() && !self.rules.settings.matches(event)
    }

    fn note_filter(&mut self, entry: &Entry, accepted: &Result<bool, String>) {
        if self.rules.settings.filter.is_some() {
            let sample = || EventSample::of(&self.attached.topic, entry.row.rank.seq, &entry.event);
            self.signs.filter.note(self.now, *accepted == Ok(true), sample);
        }
    }

    fn note_order(&mut self, Entry { row, event }: &Entry, has_path: bool) {
        let has_value = match &self.rules.settings.order_by {
            OrderBy::Data(_) => has_path,
            OrderBy::Attribute(name) => event.attributes.contains_key(name),
            // Most events without keys are meant to go in no order, and are not worth a sample.
            OrderBy::Key if event.key.is_some() || self.signs.order.hits > 0 => event.key.is_some(),
            _ => return,
        };
        self.signs.order.note(self.now, has_value, || EventSample::of(&self.attached.topic, row.rank.seq, event));
    }

    /// Why the event is not to be delivered, if so.
    fn reason_to_drop(&mut self, row: &Row, accepted: Result<bool, String>) -> Option<Disposition> {
        match accepted {
            Ok(true) => self.attached.overdue(self.now, self.rules, row),
            Ok(false) => Some(Disposition::Filtered),
            Err(error) => {
                self.filter_errors += 1;
                self.last_filter_error = Some(error);
                Some(Disposition::Filtered)
            }
        }
    }

    /// Whether the event just counted is one too many for `drop-newest`.
    fn overflow(&self) -> Option<Disposition> {
        let unfinished = self.attached.unfinished;
        let held = self.elsewhere + Size { events: unfinished.events, bytes: unfinished.bytes };
        let settings = &self.rules.settings;
        (settings.overflow == Overflow::DropNewest && is_over(settings, held))
            .then_some(Disposition::Lost(LossReason::Overflow))
    }

    /// More partitions move keys between lanes, so the old lanes must empty before the new ones start.
    fn meets_barrier(&mut self, Entry { row, event }: &Entry) -> bool {
        let lanes = &mut self.attached.lanes;
        if self.rules.settings.order_by != OrderBy::Partition || event.partitions == lanes.layout {
            return false;
        }
        // One that joins late follows its key. Any other with fewer is behind a redriven event, after a seek back.
        let joins_late = row.rank.turn > 0 || row.copy.is_some() || row.born > event.arrival();
        if event.partitions < lanes.layout && joins_late {
            return false;
        }
        lanes.at_barrier = !lanes.states.is_empty();
        if !lanes.at_barrier {
            lanes.layout = event.partitions;
        }
        lanes.at_barrier
    }

    fn lane(&self, Entry { row, event }: &Entry, order: &Option<(Lane, String)>) -> Lane {
        let layout = self.attached.lanes.layout;
        let lane = match (&self.rules.settings.order_by, &event.key) {
            // It was delayed or redriven across a growth in partitions, and follows its key.
            (OrderBy::Partition, Some(key)) if event.partitions < layout => partition_lane(partition_of(key, layout)),
            (OrderBy::Data(_), _) => order.as_ref().map_or(Lane::NONE, |(lane, _)| *lane),
            (order_by, _) => order_by.lane(event),
        };
        if lane == Lane::NONE && row.tries.is_some() { private_lane(row.rank) } else { lane }
    }

    fn window_entry(&mut self, entry: Entry, stored: bool) -> WindowEntry {
        self.attached.watch_deadline(self.rules, &entry.row);
        WindowEntry::new(entry, stored)
    }

    fn join(&mut self, entry: Entry, order: Option<(Lane, String)>, mut stored: bool) {
        self.note_order(&entry, order.is_some());
        // An event that a broker hands over with tries may have to sleep, which takes a row.
        if !stored && entry.row.tries.is_some() {
            self.attached.shelve(entry.row.clone(), entry.event.clone());
            stored = true;
        }
        let room = self.attached.room_behind(self.demand) > 0;
        let window_entry = Box::new(self.window_entry(entry, stored));
        let value = |event: &Event| match &self.rules.settings.order_by {
            OrderBy::Data(_) => order.map(|(_, value)| value),
            order_by => order_by.value(event).map(|value| value.chars().take(SHOWN_VALUE_CHARS_MAX).collect()),
        };
        self.attached.join(self.now, window_entry, value, room);
    }
}
