//! The events between the consumer and [`crate::broker::Source::take`], and the count of those still to come.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_core::event::Event;
use forebay_core::feed::BrokerLimit;
use forebay_core::ledger::{Loss, LossReason};
use forebay_core::time::Timestamp;

use super::arrivals::Arrivals;
use super::offsets::OffsetSet;
use super::partition::{Partition, Times};
use super::progress::{BacklogEstimate, Progress};
use crate::broker::Lag;
use crate::kafka::damage::Damage;
use crate::kafka::internal_topics::STATE_TOPIC;
use crate::kafka::log::{Log, TopicInfo};
use crate::kafka::record::{self, RecordAddress};
use crate::kafka::settings::TopicConfig;
use crate::{Error, clock};

const BUFFER_EVENTS_MAX: u64 = 10_000;
const BUFFER_BYTES_MAX: u64 = 8 * 1024 * 1024;
const SAVE_ARRIVALS_EVERY: Duration = Duration::from_secs(3);
/// So that the next owner knows for how long nothing had come.
const SAVE_SILENCE_EVERY: Duration = Duration::from_secs(60);
const UNREADABLE_AFTER: Duration = Duration::from_secs(10);
const REST_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// What an event takes in memory, roughly.
pub(super) fn memory_size(event: &Event) -> u64 {
    let attributes: usize = event.attributes.iter().map(|(name, value)| name.len() + value.len() + 48).sum();
    event.size() + (attributes + event.key.as_ref().map_or(0, |key| key.len())) as u64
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
    /// What a record takes at the broker beside its body, as a moving mean.
    framing_bytes: u64,
    config: TopicConfig,
    is_journal_unsafe: bool,
    arrivals: Arrivals,
    /// When the journal last got them, and the ends that they had.
    arrivals_taken: (Instant, Vec<i64>),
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
            framing_bytes: 0,
            config: info.config,
            is_journal_unsafe: false,
            arrivals: progress.arrivals.clone(),
            arrivals_taken: (Instant::now(), progress.arrivals.last_ends().into()),
            estimate: progress.estimate,
            empty: EmptyOffsets::default(),
            redriven: (progress.redriven.len(), progress.redriven_at),
            revision: 0,
            failure: None,
        };
        buffer.observe(Some(info));
        buffer.note_commits(&progress.commits());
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
        (self.config, self.is_journal_unsafe) = (info.config, self.log.cluster.has_unsafe_settings(STATE_TOPIC));
        self.arrivals.note(self.log.measured_at(), &info.ends);
        let count = self.partitions.len().max(info.watermarks.len());
        self.partitions.resize_with(count, || Partition { needs_seek: true, ..Partition::default() });
        for (number, watermarks) in (0..).zip(&info.watermarks) {
            let partition = &mut self.partitions[number as usize];
            partition.end = partition.end.max(watermarks.end);
            partition.uncommitted_end = info.ends[number as usize];
            if watermarks.start > partition.next {
                let since = partition.behind_since.map_or(self.estimate.oldest, |since| since.stamp);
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
        self.estimate.estimated |= self.config.may_compact() || self.estimate.has_gaps;
        self.revision += 1;
    }

    /// The consumer has nothing before this offset: the rest was compacted, aborted, or a transaction's marker.
    pub fn skip_to(&mut self, number: i32, offset: i64) {
        if let Some(partition) = self.partitions.get_mut(number as usize).filter(|partition| offset > partition.next) {
            self.empty.offsets.entry(number).or_default().add(&partition.pass(offset));
            self.estimate.has_gaps = true;
        }
    }

    /// Sets when the record at this offset arrived, if its timestamp is not that.
    fn date(&self, event: &mut Event, offset: i64, now: Timestamp) {
        let place = (event.partition.cast_signed(), offset);
        event.arrived_at = self.arrivals.later_than(event.published_at, place, self.config.retention, now);
    }

    pub fn arrive(&mut self, number: i32, offset: i64, mut event: Event, now: Timestamp) {
        self.skip_to(number, offset);
        self.date(&mut event, offset, now);
        let Some(partition) = self.partitions.get_mut(number as usize).filter(|it| it.next == offset) else { return };
        (self.buffered, self.buffered_bytes) = (self.buffered + 1, self.buffered_bytes + memory_size(&event));
        self.framing_bytes = (self.framing_bytes * 7 + record::framing_bytes(&event)).div_ceil(8);
        if self.config.retention.is_some_and(|retention| event.published_at + retention / 10 < event.arrival()) {
            partition.backdated_end = offset + 1;
        }
        partition.behind_since = Some(Times::of(&event));
        partition.events.push_back((offset, Arc::new(event)));
        partition.advance(offset + 1);
    }

    /// What is unread of each partition from which nothing has been fetched.
    pub fn undated(&self) -> HashMap<i32, Range<i64>> {
        let undated = (0..).zip(&self.partitions).filter(|(_, it)| it.unfetched() > 0 && it.oldest().is_none());
        undated.map(|(number, partition)| (number, partition.next..partition.end)).collect()
    }

    /// Takes the age of such a partition from its first record.
    pub fn preview(&mut self, offset: i64, mut event: Event) {
        self.date(&mut event, offset, clock::now());
        if let Some(partition) = self.partitions.get_mut(event.partition as usize).filter(|it| it.next <= offset) {
            partition.behind_since.get_or_insert(Times::of(&event));
        }
    }

    /// Where the consumer stands in each partition that is being fetched.
    pub fn positions(&self) -> Vec<(i32, i64)> {
        (0..).zip(&self.partitions).filter(|(_, it)| it.rests_until.is_none()).map(|(at, it)| (at, it.next)).collect()
    }

    /// Counts damaged records as lost. Without an end to them, the partition is left alone for a while.
    pub fn pass_damage(&mut self, number: i32, damage: Option<Damage>) {
        let Some(partition) = self.partitions.get_mut(number as usize) else { return };
        let Some(damage) = damage else { return partition.rest_for(REST_AFTER_DAMAGE) };
        let lost = partition.pass(damage.offsets.end);
        if !lost.is_empty() {
            self.lose(number, &lost, LossReason::Trimmed);
            self.log.report_damage(damage);
        }
    }

    pub fn note_end(&mut self, number: i32) {
        if let Some(partition) = self.partitions.get_mut(number as usize) {
            partition.empty_before = partition.end;
        }
    }

    pub fn note_commits(&mut self, commits: &[(i32, i64)]) {
        for (number, offset) in commits {
            if let Some(partition) = self.partitions.get_mut(*number as usize) {
                partition.committed = *offset;
            }
        }
        self.arrivals.forget_before(commits);
    }

    /// `at_once` is for those of records that have come since the journal last had them.
    fn are_arrivals_due(&self, at_once: bool) -> bool {
        let (taken_at, ends) = &self.arrivals_taken;
        match self.arrivals.last_ends() == ends {
            true => taken_at.elapsed() > SAVE_SILENCE_EVERY,
            false => at_once || taken_at.elapsed() > SAVE_ARRIVALS_EVERY,
        }
    }

    /// For the journal, if they are due.
    pub fn take_arrivals(&mut self, at_once: bool) -> Option<Arrivals> {
        self.are_arrivals_due(at_once).then(|| {
            self.arrivals_taken = (Instant::now(), self.arrivals.last_ends().into());
            self.arrivals.clone()
        })
    }

    /// Asks for a settlement if the journal is behind, and reports a partition that the consumer gets nothing from.
    pub fn tick(&mut self) {
        self.observe(self.log.last_info().as_deref());
        self.revision += u64::from(self.are_arrivals_due(false) || !self.empty.offsets.is_empty());
        let (now, has_room) = (clock::now(), self.has_room());
        for (number, partition) in (0..).zip(&mut self.partitions) {
            let is_awaited = has_room && partition.unfetched() > 0 && partition.end > partition.empty_before;
            partition.awaited_since = is_awaited.then(|| partition.awaited_since.unwrap_or(now));
            if let Some(since) = partition.awaited_since.filter(|since| *since + UNREADABLE_AFTER <= now) {
                self.log.report_unreadable(number, partition.next, since);
            }
        }
    }

    /// The earliest of the partitions' first events, with its offset.
    pub fn pop(&mut self) -> Option<(i64, Arc<Event>)> {
        let heads = self.partitions.iter_mut().filter_map(|it| Some((it.events.front()?.1.arrival(), &mut it.events)));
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
        numbered.filter_map(|(number, partition)| Some((number, partition.take_seek()?))).collect()
    }

    pub fn lag(&self) -> Lag {
        let unfetched: u64 = self.partitions.iter().map(Partition::unfetched).sum();
        let held_back: u64 = self.partitions.iter().map(Partition::held_back).sum();
        let (redriven, redriven_at) = self.redriven;
        let waiting = unfetched + held_back + self.buffered + redriven;
        let heads = (0..).zip(&self.partitions).filter_map(|(number, partition)| {
            let held_since = || self.arrivals.bounds(number, partition.end).1.filter(|_| partition.held_back() > 0);
            partition.oldest().map(|oldest| oldest.arrival).or_else(held_since)
        });
        let has_gaps = self.config.may_compact() || self.estimate.has_gaps;
        Lag {
            waiting,
            readable: self.buffered + redriven,
            waiting_bytes: self.log.estimated_bytes(waiting),
            oldest: heads.chain((redriven > 0).then_some(redriven_at)).min(),
            inexact: self.estimate.estimated || self.is_journal_unsafe || held_back > 0 || (unfetched > 0 && has_gaps),
            revision: self.revision,
            limit: self.limit(),
        }
    }

    fn limit(&self) -> BrokerLimit {
        let is_unknown = self.config.is_hidden || self.partitions.iter().any(|it| it.committed < it.backdated_end);
        self.room().map_or(if is_unknown { BrokerLimit::Unknown } else { BrokerLimit::None }, BrokerLimit::Room)
    }

    /// Kafka keeps the newest `retention.bytes` of each partition. This is how many more events the topic takes before
    /// an unfinished one is not among those, if they are spread as the backlog is.
    fn room(&self) -> Option<u32> {
        let kept = self.config.retention_bytes? / (self.log.estimated_bytes(1) + self.framing_bytes).max(1);
        let spans =
            || self.partitions.iter().map(|it| (it.uncommitted_end.max(it.next) - it.committed).max(0).unsigned_abs());
        let longest = spans().max().filter(|longest| *longest > 0)?;
        let room = kept.saturating_sub(longest).saturating_mul(spans().sum()) / longest;
        Some(u32::try_from(room).unwrap_or(u32::MAX))
    }

    /// `open` events have been handed over and are unfinished.
    pub fn estimate(&mut self, open: u64) -> BacklogEstimate {
        let waiting = self.lag().waiting;
        let oldest = self.partitions.iter().filter_map(Partition::oldest).map(|oldest| oldest.stamp).min();
        self.estimate.backlog = waiting + open;
        self.estimate.oldest = oldest.unwrap_or(if waiting == 0 { clock::now() } else { self.estimate.oldest });
        self.estimate
    }
}
