//! What one channel holds of a subscription's queue, and how much more it should ask for. No I/O but the buffer's.
//!
//! Events that wait for a retry or behind their key stay unacknowledged, and use up their consumer's prefetch. A
//! prefetch cannot be changed, but a cancelled consumer's messages stay with its channel. So the window grows by
//! replacing the consumer: each one is a *generation*.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::message::Incoming;
use crate::Result;
use crate::broker::Lag;

/// The most unfinished events held at once. Past it the queue waits until some finish.
pub const HELD_MAX: usize = 250_000;
/// How far to read ahead of the dispatcher.
const AHEAD_MAX: usize = 2048;
const AHEAD_BYTES: u64 = 32 * 1024 * 1024;
/// Until the size of bodies is known.
const AHEAD_FIRST: usize = 32;
const AHEAD_MIN: usize = 4;
/// A dispatcher that asks for this few at a time wants one more while it delivers. A shared queue's first consumer
/// has room for that, since a second would hold its messages on top of the first's.
const FEW_ASKED: usize = 2;
/// A quorum queue takes back messages in order only from up to 32 consumers of a channel.
const GENERATIONS_FEW: usize = 24;
/// A count that falls is believed once nothing has arrived for this long: until then messages may be on their way.
const SHORT_COUNT_TIME: Duration = Duration::from_secs(5);
/// How often a backlog that grows is saved, when nothing is settled that would save it.
const SAVING_INTERVAL: Duration = Duration::from_secs(1);

struct Generation {
    /// The delivery tags from here up to the next generation's are its own.
    first_tag: u64,
    prefetch: usize,
    unacknowledged: usize,
}

/// The acks for some finished events.
#[derive(Debug, Default, PartialEq)]
pub struct Acks {
    /// This tag and all before it.
    pub through: Option<u64>,
    pub singly: Vec<u64>,
}

pub struct PrefetchWindow {
    /// Other programs may consume the queue too, so it is read only on demand.
    shared: bool,
    pub buffer: Buffer,
    unacknowledged: BTreeSet<u64>,
    pub set_aside: usize,
    last_tag: u64,
    generations: Vec<Generation>,
    pub consuming: bool,
    /// A quorum queue takes messages back in no reliable order, so all of those are received and sorted before any is
    /// handed over.
    pub reordering: bool,
    /// The most events that one `take` has asked for since the consumer last stopped.
    pub asked: usize,
    /// A `take` has found too little, and nothing has arrived since.
    pub wanting: bool,
    average_size: Option<u64>,
    pub arrived: u64,
    /// `arrived` plus the messages still at the broker.
    end: u64,
    pub last_arrival: Instant,
    /// When the count at the broker was first seen to be short.
    short_since: Option<Instant>,
    has_other_consumers: bool,
    /// Messages that left the queue without arriving here, and are yet to be counted as lost.
    pub vanished: u64,
    /// The backlog has grown, and the source has yet to save it.
    pub grown: bool,
    /// What `end` was when `grown` was last set, and when that was.
    last_growth: (u64, Instant),
    pub revision: u64,
}

impl PrefetchWindow {
    pub fn new(shared: bool, buffer: Buffer) -> Self {
        Self {
            shared,
            buffer,
            unacknowledged: BTreeSet::new(),
            set_aside: 0,
            last_tag: 0,
            generations: Vec::new(),
            consuming: false,
            reordering: true,
            asked: 0,
            wanting: false,
            average_size: None,
            arrived: 0,
            end: 0,
            last_arrival: Instant::now(),
            short_since: None,
            has_other_consumers: false,
            vanished: 0,
            grown: false,
            last_growth: (0, Instant::now()),
            revision: 0,
        }
    }

    pub fn at_broker(&self) -> u64 {
        self.end - self.arrived
    }

    /// Unacknowledged, and not in the buffer.
    pub fn in_use(&self) -> usize {
        self.unacknowledged.len() - self.buffer.len()
    }

    pub fn unfinished(&self) -> u64 {
        self.unacknowledged.len() as u64 + self.at_broker()
    }

    pub fn last_tag(&self) -> u64 {
        self.last_tag
    }

    pub fn oldest_tag(&self) -> Option<u64> {
        self.unacknowledged.first().copied()
    }

    /// Whether a `take` has something to wait for, though the buffer has nothing for it yet.
    pub fn is_filling(&self) -> bool {
        if self.buffer.is_empty() { self.at_broker() > 0 && self.in_use() < HELD_MAX } else { self.reordering }
    }

    /// Whether the broker will send nothing more until a `take` asks.
    pub fn awaits_demand(&self) -> bool {
        let is_full = |current: &Generation| current.unacknowledged >= current.prefetch;
        self.shared && (!self.consuming || self.generations.last().is_some_and(is_full))
    }

    pub fn lag(&self) -> Lag {
        let on_demand = self.awaits_demand() && self.is_filling();
        Lag {
            waiting: (self.buffer.len() + self.set_aside) as u64 + self.at_broker(),
            readable: if self.reordering { 0 } else { self.buffer.len() as u64 }.max(on_demand.into()),
            waiting_bytes: self.buffer.bytes() + self.at_broker() * self.average_size.unwrap_or(0),
            oldest: self.buffer.peek().next().map(|first| first.redriven_at.unwrap_or(first.event.published_at)),
            inexact: self.has_other_consumers,
            revision: self.revision,
            ..Lag::default()
        }
    }

    pub fn begin_generation(&mut self, prefetch: u16) {
        self.generations.retain(|generation| generation.unacknowledged > 0);
        self.generations.push(Generation {
            first_tag: self.last_tag + 1,
            prefetch: prefetch.into(),
            unacknowledged: 0,
        });
        self.consuming = true;
    }

    pub fn arrive(&mut self, message: Incoming) -> Result<()> {
        let (tag, size, is_fresh) = (message.tag, message.event.size(), message.returns == 0);
        self.buffer.push(message)?;
        self.count_arrival(tag);
        self.average_size = Some(self.average_size.map_or(size, |average| (average * 31 + size) / 32));
        if is_fresh || self.unacknowledged.len() >= HELD_MAX {
            self.end_reordering();
        }
        Ok(())
    }

    /// A message has arrived that will be published again instead of being handed over.
    pub fn arrive_aside(&mut self, tag: u64) {
        self.count_arrival(tag);
        self.set_aside += 1;
    }

    fn count_arrival(&mut self, tag: u64) {
        self.unacknowledged.insert(tag);
        (self.last_tag, self.last_arrival, self.short_since) = (tag, Instant::now(), None);
        if let Some(generation) = self.generations.last_mut() {
            generation.unacknowledged += 1;
        }
        self.wanting = false;
        self.arrived += 1;
        self.end = self.end.max(self.arrived);
    }

    pub fn end_reordering(&mut self) {
        if std::mem::take(&mut self.reordering) {
            self.buffer.restore_order();
        }
    }

    /// The broker had `ready` messages, some time after `arrived_before` had arrived.
    pub fn measured(&mut self, arrived_before: u64, ready: u64, consumers: u32) {
        // The answer for a quorum queue that is slow or has no leader: a true one would count this consumer.
        if self.consuming && (ready, consumers) == (0, 0) {
            self.short_since = None;
            return;
        }
        // A quorum queue counts a cancelled consumer for as long as it holds messages.
        let cancelled = self.generations.iter().rev().skip(self.consuming.into());
        let ours = usize::from(self.consuming) + cancelled.filter(|old| old.unacknowledged > 0).count();
        self.has_other_consumers = consumers as usize > ours;
        let end = (arrived_before + ready).max(self.arrived);
        if end >= self.end || (self.shared && (self.has_other_consumers || !self.consuming)) {
            (self.end, self.short_since) = (end, None);
        } else if self.short_since.get_or_insert_with(Instant::now).elapsed() >= SHORT_COUNT_TIME {
            if !self.shared && !self.has_other_consumers {
                self.vanished += self.end - end;
                self.revision += 1;
            }
            (self.end, self.short_since) = (end, None);
        }
        let (end_then, then) = self.last_growth;
        if !self.shared && self.end != end_then && then.elapsed() >= SAVING_INTERVAL {
            (self.grown, self.last_growth) = (true, (self.end, Instant::now()));
            self.revision += 1;
        }
    }

    /// The queue is known to hold `total` unfinished events, with those handed over.
    pub fn expect(&mut self, total: u64) {
        self.end += total.saturating_sub(self.unfinished());
    }

    pub fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Incoming>> {
        if self.reordering { Ok(Vec::new()) } else { self.buffer.take(max, max_bytes) }
    }

    /// Unknown tags are left out, since acknowledging one closes the channel.
    pub fn finish(&mut self, mut tags: Vec<u64>) -> Acks {
        tags.retain(|tag| self.unacknowledged.remove(tag));
        for tag in &tags {
            if let Some(generation) = self.generations.iter_mut().rfind(|generation| generation.first_tag <= *tag) {
                generation.unacknowledged -= 1;
            }
        }
        let oldest = self.oldest_tag().unwrap_or(u64::MAX);
        let (before, singly): (Vec<u64>, Vec<u64>) = tags.into_iter().partition(|tag| *tag < oldest);
        Acks { through: before.into_iter().max(), singly }
    }

    /// Forgets the buffer, which the broker is about to take back. The consumer has stopped, and no event is in use.
    pub fn give_back(&mut self, empty: Buffer) {
        self.end += std::mem::replace(&mut self.buffer, empty).len() as u64;
        self.unacknowledged.clear();
        self.generations.clear();
        self.reordering = true;
    }

    fn ahead(&self) -> usize {
        let by_size = self.average_size.map_or(AHEAD_FIRST, |size| (AHEAD_BYTES / size.max(1)) as usize);
        let by_demand = match self.asked {
            _ if !self.shared => AHEAD_MAX,
            ..FEW_ASKED => 1,
            FEW_ASKED => AHEAD_MIN,
            asked => asked.saturating_mul(4),
        };
        by_size.clamp(AHEAD_MIN, AHEAD_MAX).min(by_demand)
    }

    /// The prefetch of the consumer that should take over now, if one should.
    pub fn next_prefetch(&self) -> Option<u16> {
        let (ahead, held) = (self.ahead(), self.unacknowledged.len());
        let stuck = if self.reordering { held } else { self.in_use() };
        let crowded = self.generations.iter().filter(|old| old.unacknowledged > 0).count() >= GENERATIONS_FEW;
        // Doubling keeps the generations few.
        let wanted = if crowded { usize::MAX } else { ahead + stuck }.min(HELD_MAX.saturating_sub(held));
        let change = match self.generations.last().filter(|_| self.consuming) {
            None => !self.shared || self.asked > 0,
            Some(current) => {
                let room = current.prefetch.saturating_sub(current.unacknowledged);
                let waiting = if self.reordering { 0 } else { self.buffer.len() };
                let is_short = if self.shared && !self.reordering { self.wanting } else { waiting <= ahead / 2 };
                let starved = room == 0 && is_short && self.at_broker() > 0;
                starved || (!crowded && current.prefetch > 8 * (ahead + stuck))
            }
        };
        (change && wanted > 0).then(|| u16::try_from(wanted).unwrap_or(u16::MAX))
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::event::NewEvent;
    use forebay_core::time::Timestamp;

    use super::*;

    fn window(shared: bool) -> PrefetchWindow {
        let mut window = PrefetchWindow::new(shared, Buffer::new(Default::default()));
        window.measured(0, 1_000_000, 0);
        window
    }

    /// Does as the broker and the reader would, and returns how many consumers it started.
    fn fill(window: &mut PrefetchWindow) -> usize {
        let started = window.next_prefetch().map(|prefetch| window.begin_generation(prefetch));
        let room = window.generations.last().map_or(0, |current| current.prefetch - current.unacknowledged);
        for _ in 0..room {
            let event = NewEvent::new("").stored("id".into(), 0, Timestamp::MIN);
            let message = Incoming { tag: window.last_tag + 1, event, redriven_at: None, stamp: None, returns: 0 };
            window.arrive(message).unwrap();
        }
        started.into_iter().count()
    }

    #[test]
    fn stuck_events_grow_the_window_to_its_limit_in_few_generations() {
        let (mut window, mut generations) = (window(false), 0);
        for _ in 0..100 {
            generations += fill(&mut window);
            window.take(usize::MAX, u64::MAX).unwrap();
        }
        assert_eq!(window.in_use(), HELD_MAX);
        assert!(generations < GENERATIONS_FEW, "{generations}");
    }

    #[test]
    fn nothing_more_is_read_while_nothing_is_taken() {
        let mut own = window(false);
        (0..20).for_each(|_| _ = fill(&mut own));
        assert!((1..=2 * AHEAD_MAX).contains(&own.buffer.len()));

        let mut shared = window(true);
        assert_eq!((fill(&mut shared), shared.lag().readable), (0, 1));
    }

    #[test]
    fn a_shared_queue_that_is_asked_for_two_and_then_one_more_holds_four() {
        let mut shared = window(true);
        for max in [2, 1] {
            (shared.asked, shared.wanting) = (2, shared.buffer.len() < max);
            fill(&mut shared);
            assert_eq!(shared.take(max, u64::MAX).unwrap().len(), max);
        }
        assert_eq!(shared.arrived, 4);
    }

    #[test]
    fn a_backlog_vanishes_only_by_a_count_that_has_its_consumer() {
        for (consumers, vanished) in [(0, 0), (1, 1_000_000 - AHEAD_FIRST as u64)] {
            let mut window = window(false);
            fill(&mut window);
            window.short_since = Some(Instant::now() - SHORT_COUNT_TIME);
            window.measured(window.arrived, 0, consumers);
            assert_eq!(window.vanished, vanished);
        }
    }

    #[test]
    fn acks_are_merged_only_below_the_oldest_unfinished_event() {
        let mut window = window(false);
        fill(&mut window);
        window.take(10, u64::MAX).unwrap();
        assert_eq!(window.finish(vec![2, 5, 1, 4, 2]), Acks { through: Some(2), singly: vec![5, 4] });
        assert_eq!(window.finish(vec![3, 1]), Acks { through: Some(3), singly: vec![] });
    }
}
