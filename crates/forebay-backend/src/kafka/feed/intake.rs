//! The events between the consumer and [`crate::broker::Source::take`], and the count of those still to come.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use forebay_core::event::Event;
use forebay_core::ledger::{Loss, LossReason};
use forebay_core::time::Timestamp;

use super::place::{Outlook, Place};
use super::ranges::Ranges;
use crate::broker::Level;
use crate::kafka::record::Address;
use crate::kafka::topic::{Log, Measure};
use crate::{Error, clock};

const BUFFER_EVENTS_MAX: u64 = 10_000;
const BUFFER_BYTES_MAX: u64 = 8 * 1024 * 1024;
/// Rather than fetch more finished records than this, the consumer starts again after them.
const REREAD_MAX: i64 = 20_000;

/// What an event takes in memory, roughly.
pub(super) fn weight(event: &Event) -> u64 {
    let attributes: usize = event.attributes.iter().map(|(name, value)| name.len() + value.len() + 48).sum();
    event.size() + (attributes + event.key.as_ref().map_or(0, |key| key.len())) as u64
}

#[derive(Default)]
struct Partition {
    /// Every offset before this is finished, handed over or in the buffer.
    next: i64,
    /// The high watermark.
    end: i64,
    /// Offsets after `next` that an earlier owner finished.
    finished: Ranges,
    buffer: VecDeque<(i64, Arc<Event>)>,
    /// The time of the last record fetched, while more were known to follow it.
    behind_since: Option<Timestamp>,
    /// The consumer must be told to fetch from `next`.
    displaced: bool,
}

impl Partition {
    fn unfetched(&self) -> u64 {
        self.end.saturating_sub(self.next).max(0).unsigned_abs().saturating_sub(self.finished.len())
    }

    /// Moves to the first unfinished offset from this one on.
    fn advance(&mut self, offset: i64) {
        self.next = offset;
        if !self.finished.is_empty() {
            self.next = self.finished.next_absent(offset);
            self.finished.remove(0..self.next);
            self.displaced |= self.next - offset > REREAD_MAX;
        }
        if self.next >= self.end {
            self.behind_since = None;
        }
    }

    /// Moves on to `offset`, and returns the unfinished offsets on the way.
    fn pass(&mut self, offset: i64) -> Ranges {
        let passed = self.finished.absent(self.next..offset);
        self.advance(offset.max(self.next));
        passed
    }

    fn oldest(&self) -> Option<Timestamp> {
        self.buffer.front().map(|(_, event)| event.published_at).or(self.behind_since)
    }
}

/// Offsets that turned out to hold nothing to deliver, until the journal has them.
#[derive(Default)]
pub(super) struct Passed {
    pub offsets: BTreeMap<i32, Ranges>,
    pub losses: Vec<Loss>,
}

pub(super) struct Intake {
    log: Arc<Log>,
    incarnation: u32,
    partitions: Vec<Partition>,
    buffered: u64,
    buffered_weight: u64,
    compacted: bool,
    outlook: Outlook,
    pub passed: Passed,
    /// Redriven letters that have yet to be handed over, and when they were redriven.
    pub redriven: (u64, Timestamp),
    pub revision: u64,
    pub failure: Option<Error>,
}

impl Intake {
    pub fn new(log: Arc<Log>, place: &Place, measure: &Measure) -> Self {
        let partition = |number| {
            let finished = place.finished.get(&number).cloned().unwrap_or_default();
            let mut partition = Partition { finished, displaced: true, ..Partition::default() };
            partition.advance(0);
            partition
        };
        let mut intake = Self {
            log,
            incarnation: place.incarnation,
            partitions: (0..measure.shape.partitions).map(partition).collect(),
            buffered: 0,
            buffered_weight: 0,
            compacted: false,
            outlook: place.outlook,
            passed: Passed::default(),
            redriven: (place.redriven.len(), place.redriven_at),
            revision: 0,
            failure: None,
        };
        intake.observe(Some(measure));
        intake
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.revision += 1;
    }

    /// Takes in new ends, new partitions, and what the broker has deleted ahead of the consumer.
    pub fn observe(&mut self, measure: Option<&Measure>) {
        let Some(measure) = measure.filter(|measure| measure.shape.incarnation == self.incarnation) else {
            if measure.is_some() && self.failure.is_none() {
                self.forget_unmeasured();
            }
            return self.fail(Error::Unavailable(format!("the Kafka topic {} was deleted", self.log.broker_name)));
        };
        self.compacted = measure.rules.compacted;
        let count = self.partitions.len().max(measure.held.len());
        self.partitions.resize_with(count, || Partition { displaced: true, ..Partition::default() });
        for (number, held) in (0..).zip(&measure.held) {
            let partition = &mut self.partitions[number as usize];
            partition.end = partition.end.max(held.end);
            if held.start > partition.next {
                let since = partition.behind_since.unwrap_or(self.outlook.oldest);
                let is_old = measure.rules.retention.is_some_and(|retention| since + retention <= clock::now());
                partition.displaced = true;
                let lost = partition.pass(held.start);
                self.lose(number, &lost, if is_old { LossReason::Retention } else { LossReason::Trimmed });
            }
        }
    }

    /// The consumer follows a name, so what it fetched past the last known ends may be of the topic's successor.
    fn forget_unmeasured(&mut self) {
        for partition in &mut self.partitions {
            while let Some((_, event)) = partition.buffer.pop_back_if(|(offset, _)| *offset >= partition.end) {
                (self.buffered, self.buffered_weight) = (self.buffered - 1, self.buffered_weight - weight(&event));
            }
        }
    }

    fn lose(&mut self, partition: i32, lost: &Ranges, reason: LossReason) {
        let id = |offset| Address { incarnation: self.incarnation, partition, offset }.id();
        let (first_id, last_id) = (id(lost.span().start), id(lost.span().end - 1));
        let topic = self.log.name.clone();
        self.passed.losses.push(Loss { topic, reason, count: lost.len(), first_id, last_id, at: clock::now() });
        self.passed.offsets.entry(partition).or_default().add(lost);
        self.outlook.estimated |= self.compacted || self.outlook.has_gaps;
        self.revision += 1;
    }

    /// The consumer has nothing before this offset: the rest was compacted, aborted, or a transaction's marker.
    pub fn skip_to(&mut self, number: i32, offset: i64) {
        if let Some(partition) = self.partitions.get_mut(number as usize).filter(|partition| offset > partition.next) {
            self.passed.offsets.entry(number).or_default().add(&partition.pass(offset));
            self.outlook.has_gaps = true;
        }
    }

    pub fn arrive(&mut self, number: i32, offset: i64, event: Event) {
        self.skip_to(number, offset);
        let Some(partition) = self.partitions.get_mut(number as usize).filter(|it| it.next == offset) else { return };
        (self.buffered, self.buffered_weight) = (self.buffered + 1, self.buffered_weight + weight(&event));
        partition.behind_since = Some(event.published_at);
        partition.buffer.push_back((offset, Arc::new(event)));
        partition.advance(offset + 1);
    }

    /// The earliest of the partitions' first events, with its offset.
    pub fn pop(&mut self) -> Option<(i64, Arc<Event>)> {
        let heads =
            self.partitions.iter_mut().filter_map(|it| Some((it.buffer.front()?.1.published_at, &mut it.buffer)));
        let (offset, event) = heads.min_by_key(|(time, _)| *time)?.1.pop_front()?;
        (self.buffered, self.buffered_weight) = (self.buffered - 1, self.buffered_weight - weight(&event));
        Some((offset, event))
    }

    /// A failed feed takes nothing more: its topic's name may be another topic's by now.
    pub fn has_room(&self) -> bool {
        self.failure.is_none() && self.buffered < BUFFER_EVENTS_MAX && self.buffered_weight < BUFFER_BYTES_MAX
    }

    pub fn is_behind(&self) -> bool {
        self.partitions.iter().any(|partition| partition.unfetched() > 0)
    }

    /// A partition of which more was read than the broker now has.
    pub fn overrun(&self, measure: &Measure) -> Option<usize> {
        self.partitions.iter().zip(&measure.held).position(|(partition, held)| partition.next > held.end)
    }

    pub fn displace_all(&mut self) {
        self.partitions.iter_mut().for_each(|partition| partition.displaced = true);
    }

    /// Each partition that the consumer must fetch from somewhere else, and from where.
    pub fn take_displaced(&mut self) -> Vec<(i32, i64)> {
        let numbered = (0..).zip(&mut self.partitions);
        numbered.filter_map(|(number, it)| std::mem::take(&mut it.displaced).then_some((number, it.next))).collect()
    }

    pub fn level(&self) -> Level {
        let unfetched: u64 = self.partitions.iter().map(Partition::unfetched).sum();
        let (redriven, redriven_at) = self.redriven;
        let waiting = unfetched + self.buffered + redriven;
        let heads = self.partitions.iter().filter_map(Partition::oldest);
        Level {
            waiting,
            readable: self.buffered + redriven,
            waiting_bytes: self.log.estimated_bytes(waiting),
            oldest: heads.chain((redriven > 0).then_some(redriven_at)).min(),
            inexact: self.outlook.estimated || (unfetched > 0 && (self.compacted || self.outlook.has_gaps)),
            revision: self.revision,
        }
    }

    /// `open` events have been handed over and are unfinished.
    pub fn outlook(&mut self, open: u64) -> Outlook {
        let level = self.level();
        self.outlook.backlog = level.waiting + open;
        self.outlook.oldest =
            level.oldest.unwrap_or(if level.waiting == 0 { clock::now() } else { self.outlook.oldest });
        self.outlook
    }
}
