//! The events between the consumer and [`crate::broker::Source::take`], and the count of those still to come.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use forebay_core::event::Event;
use forebay_core::ledger::{Loss, LossReason};
use forebay_core::time::Timestamp;

use super::offsets::OffsetSet;
use super::progress::{BacklogEstimate, Progress};
use crate::broker::Lag;
use crate::kafka::log::{Log, TopicInfo};
use crate::kafka::record::RecordAddress;
use crate::{Error, clock};

const BUFFER_EVENTS_MAX: u64 = 10_000;
const BUFFER_BYTES_MAX: u64 = 8 * 1024 * 1024;
/// Rather than fetch more finished records than this, the consumer starts again after them.
const REREAD_MAX: i64 = 20_000;

/// What an event takes in memory, roughly.
pub(super) fn memory_size(event: &Event) -> u64 {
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
    finished: OffsetSet,
    events: VecDeque<(i64, Arc<Event>)>,
    /// The time of the last record fetched, while more were known to follow it.
    behind_since: Option<Timestamp>,
    /// The consumer must be told to fetch from `next`.
    needs_seek: bool,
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
            self.needs_seek |= self.next - offset > REREAD_MAX;
        }
        if self.next >= self.end {
            self.behind_since = None;
        }
    }

    /// Moves on to `offset`, and returns the unfinished offsets on the way.
    fn pass(&mut self, offset: i64) -> OffsetSet {
        let empty = self.finished.absent(self.next..offset);
        self.advance(offset.max(self.next));
        empty
    }

    fn oldest(&self) -> Option<Timestamp> {
        self.events.front().map(|(_, event)| event.published_at).or(self.behind_since)
    }
}

/// Offsets that turned out to hold nothing to deliver, until the journal has them.
#[derive(Default)]
pub(super) struct EmptyOffsets {
    pub offsets: BTreeMap<i32, OffsetSet>,
    pub losses: Vec<Loss>,
}

pub(super) struct FetchBuffer {
    log: Arc<Log>,
    incarnation: u32,
    partitions: Vec<Partition>,
    buffered: u64,
    buffered_bytes: u64,
    compacted: bool,
    estimate: BacklogEstimate,
    pub empty: EmptyOffsets,
    /// Redriven letters that have yet to be handed over, and when they were redriven.
    pub redriven: (u64, Timestamp),
    pub revision: u64,
    pub failure: Option<Error>,
}

impl FetchBuffer {
    pub fn new(log: Arc<Log>, progress: &Progress, info: &TopicInfo) -> Self {
        let partition = |number| {
            let finished = progress.finished.get(&number).cloned().unwrap_or_default();
            let mut partition = Partition { finished, needs_seek: true, ..Partition::default() };
            partition.advance(0);
            partition
        };
        let mut buffer = Self {
            log,
            incarnation: progress.incarnation,
            partitions: (0..info.metadata.partitions).map(partition).collect(),
            buffered: 0,
            buffered_bytes: 0,
            compacted: false,
            estimate: progress.estimate,
            empty: EmptyOffsets::default(),
            redriven: (progress.redriven.len(), progress.redriven_at),
            revision: 0,
            failure: None,
        };
        buffer.observe(Some(info));
        buffer
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.revision += 1;
    }

    /// Takes in new ends, new partitions, and what the broker has deleted ahead of the consumer.
    pub fn observe(&mut self, info: Option<&TopicInfo>) {
        let Some(info) = info.filter(|info| info.metadata.incarnation == self.incarnation) else {
            if info.is_some() && self.failure.is_none() {
                self.forget_unmeasured();
            }
            return self.fail(Error::Unavailable(format!("the Kafka topic {} was deleted", self.log.broker_name)));
        };
        self.compacted = info.config.compacted;
        let count = self.partitions.len().max(info.watermarks.len());
        self.partitions.resize_with(count, || Partition { needs_seek: true, ..Partition::default() });
        for (number, watermarks) in (0..).zip(&info.watermarks) {
            let partition = &mut self.partitions[number as usize];
            partition.end = partition.end.max(watermarks.end);
            if watermarks.start > partition.next {
                let since = partition.behind_since.unwrap_or(self.estimate.oldest);
                let is_old = info.config.retention.is_some_and(|retention| since + retention <= clock::now());
                partition.needs_seek = true;
                let lost = partition.pass(watermarks.start);
                self.lose(number, &lost, if is_old { LossReason::Retention } else { LossReason::Trimmed });
            }
        }
    }

    /// The consumer follows a name, so what it fetched past the last known ends may be of the topic's successor.
    fn forget_unmeasured(&mut self) {
        for partition in &mut self.partitions {
            while let Some((_, event)) = partition.events.pop_back_if(|(offset, _)| *offset >= partition.end) {
                (self.buffered, self.buffered_bytes) = (self.buffered - 1, self.buffered_bytes - memory_size(&event));
            }
        }
    }

    fn lose(&mut self, partition: i32, lost: &OffsetSet, reason: LossReason) {
        let id = |offset| RecordAddress { incarnation: self.incarnation, partition, offset }.id();
        let (first_id, last_id) = (id(lost.span().start), id(lost.span().end - 1));
        let topic = self.log.name.clone();
        self.empty.losses.push(Loss { topic, reason, count: lost.len(), first_id, last_id, at: clock::now() });
        self.empty.offsets.entry(partition).or_default().add(lost);
        self.estimate.estimated |= self.compacted || self.estimate.has_gaps;
        self.revision += 1;
    }

    /// The consumer has nothing before this offset: the rest was compacted, aborted, or a transaction's marker.
    pub fn skip_to(&mut self, number: i32, offset: i64) {
        if let Some(partition) = self.partitions.get_mut(number as usize).filter(|partition| offset > partition.next) {
            self.empty.offsets.entry(number).or_default().add(&partition.pass(offset));
            self.estimate.has_gaps = true;
        }
    }

    pub fn arrive(&mut self, number: i32, offset: i64, event: Event) {
        self.skip_to(number, offset);
        let Some(partition) = self.partitions.get_mut(number as usize).filter(|it| it.next == offset) else { return };
        (self.buffered, self.buffered_bytes) = (self.buffered + 1, self.buffered_bytes + memory_size(&event));
        partition.behind_since = Some(event.published_at);
        partition.events.push_back((offset, Arc::new(event)));
        partition.advance(offset + 1);
    }

    /// The earliest of the partitions' first events, with its offset.
    pub fn pop(&mut self) -> Option<(i64, Arc<Event>)> {
        let heads =
            self.partitions.iter_mut().filter_map(|it| Some((it.events.front()?.1.published_at, &mut it.events)));
        let (offset, event) = heads.min_by_key(|(time, _)| *time)?.1.pop_front()?;
        (self.buffered, self.buffered_bytes) = (self.buffered - 1, self.buffered_bytes - memory_size(&event));
        Some((offset, event))
    }

    /// A failed feed takes nothing more: its topic's name may be another topic's by now.
    pub fn has_room(&self) -> bool {
        self.failure.is_none() && self.buffered < BUFFER_EVENTS_MAX && self.buffered_bytes < BUFFER_BYTES_MAX
    }

    pub fn is_behind(&self) -> bool {
        self.partitions.iter().any(|partition| partition.unfetched() > 0)
    }

    /// A partition of which more was read than the broker now has.
    pub fn overrun(&self, info: &TopicInfo) -> Option<usize> {
        self.partitions.iter().zip(&info.watermarks).position(|(partition, watermarks)| partition.next > watermarks.end)
    }

    pub fn seek_all(&mut self) {
        self.partitions.iter_mut().for_each(|partition| partition.needs_seek = true);
    }

    /// Each partition that the consumer must fetch from somewhere else, and from where.
    pub fn take_seeks(&mut self) -> Vec<(i32, i64)> {
        let numbered = (0..).zip(&mut self.partitions);
        numbered.filter_map(|(number, it)| std::mem::take(&mut it.needs_seek).then_some((number, it.next))).collect()
    }

    pub fn lag(&self) -> Lag {
        let unfetched: u64 = self.partitions.iter().map(Partition::unfetched).sum();
        let (redriven, redriven_at) = self.redriven;
        let waiting = unfetched + self.buffered + redriven;
        let heads = self.partitions.iter().filter_map(Partition::oldest);
        Lag {
            waiting,
            readable: self.buffered + redriven,
            waiting_bytes: self.log.estimated_bytes(waiting),
            oldest: heads.chain((redriven > 0).then_some(redriven_at)).min(),
            inexact: self.estimate.estimated || (unfetched > 0 && (self.compacted || self.estimate.has_gaps)),
            revision: self.revision,
            ..Lag::default()
        }
    }

    /// `open` events have been handed over and are unfinished.
    pub fn estimate(&mut self, open: u64) -> BacklogEstimate {
        let lag = self.lag();
        self.estimate.backlog = lag.waiting + open;
        self.estimate.oldest = lag.oldest.unwrap_or(if lag.waiting == 0 { clock::now() } else { self.estimate.oldest });
        self.estimate
    }
}
