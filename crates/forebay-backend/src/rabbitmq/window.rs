//! What a reader holds of a subscription's queue, and how much more it should ask for. No I/O but the buffer's.
//!
//! Events that wait for a retry or behind their key stay unacknowledged, and use up their consumer's prefetch. A
//! prefetch cannot be changed, but a cancelled consumer's messages stay with its channel. So the window grows by
//! replacing the consumer: each one is a *generation*. An ack takes the broker as long as its channel has older
//! messages, so once a channel holds many, the next generation gets a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use forebay_core::feed::BrokerLimit;

use super::ages::Ages;
use super::buffer::Buffer;
use super::channels::{self, COPIES};
use super::message::Incoming;
use crate::broker::Lag;
use crate::{Result, clock};

/// A channel that holds this many gets no further generation. A consumer that keeps up has fewer in flight.
const CHANNEL_FULL: usize = 24_000;
/// A quorum queue takes back several channels' messages in any order, and other programs' have no stamps to be sorted
/// by. So those stay on one channel until this many are held.
const UNSORTABLE_MAX: usize = 250_000;
const FIRST_COPY: u64 = channels::tag(COPIES, 0);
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

impl Generation {
    fn room(&self) -> usize {
        self.prefetch.saturating_sub(self.unacknowledged)
    }
}

/// The acks for some finished events of one channel.
#[derive(Debug, Default, PartialEq)]
pub struct Acks {
    /// This tag and all before it.
    pub through: Option<u64>,
    pub singly: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct WindowRules {
    /// Other programs may consume the queue too, so it is read only on demand.
    pub shared: bool,
    /// The queue may have a length limit, which counts only messages that nobody holds. So it is read only a little
    /// further than the dispatcher asks.
    pub by_demand: bool,
    /// The queue takes messages back in their order, from whichever channels.
    pub keeps_order: bool,
    /// The queue removes messages by a rule of its own.
    pub removes_messages: bool,
    pub unacked_max: usize,
    /// Its length limits, as far as they are known.
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
}

pub struct PrefetchWindow {
    rules: WindowRules,
    pub buffer: Buffer,
    unacknowledged: BTreeSet<u64>,
    /// The number of the channel that new messages arrive on.
    pub channel: u64,
    last_tag: u64,
    has_unsortable: bool,
    ages: Ages,
    /// Messages that have left the queue are on their way to the window as copies.
    pub is_copying: bool,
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
    /// The broker may have removed events that nobody has counted.
    pub inexact: bool,
    /// The source has something to save, though nothing may have been settled.
    pub must_save: bool,
    /// It will have, the next time that is due.
    pub saves_soon: bool,
    /// What `end` was when a save was last due, and when that was.
    last_save: (u64, Instant),
    pub revision: u64,
}

impl PrefetchWindow {
    pub fn new(rules: WindowRules, buffer: Buffer, ages: Ages) -> Self {
        Self {
            rules,
            buffer,
            unacknowledged: BTreeSet::new(),
            channel: 0,
            last_tag: 0,
            has_unsortable: false,
            ages: if rules.by_demand { Ages::default() } else { ages },
            is_copying: false,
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
            inexact: false,
            must_save: false,
            saves_soon: false,
            last_save: (0, Instant::now()),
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

    /// Of the messages that are not copies.
    pub fn oldest_tag(&self) -> Option<u64> {
        self.unacknowledged.range(..FIRST_COPY).next().copied()
    }

    /// The delivery tag of the oldest message that this channel holds.
    pub fn oldest_on(&self, channel: u64) -> Option<u64> {
        let (found, delivery_tag) = channels::split(*self.unacknowledged.range(channels::tag(channel, 0)..).next()?);
        (found == channel).then_some(delivery_tag)
    }

    pub fn copies(&self) -> u64 {
        self.unacknowledged.range(FIRST_COPY..).count() as u64
    }

    /// The ages of what is unfinished once this many more have finished.
    pub fn ages_after(&self, finishing: u64) -> Ages {
        self.ages.without(self.arrived - self.unacknowledged.len() as u64 + finishing)
    }

    pub fn forget_ages(&mut self) {
        self.ages = Ages::default();
    }

    pub fn make_inexact(&mut self) {
        if !std::mem::replace(&mut self.inexact, true) {
            self.must_save = true;
            self.revision += 1;
        }
    }

    /// The queue's length limits, as a number of messages.
    fn length_limit(&self) -> usize {
        let by_size = self.rules.max_bytes.map(|bytes| self.average_size.map_or(1, |size| bytes / size.max(1)));
        let limit = self.rules.max_length.into_iter().chain(by_size).min();
        limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX).max(1)
    }

    /// No consumer may start. Under a length limit none starts once half of it is held, and none gets more than half
    /// of it, so less than the limit is held. What was held before must all come back, to be sorted.
    fn is_full(&self) -> bool {
        let limit = if self.reordering { self.length_limit() } else { self.length_limit().div_ceil(2) };
        self.unacknowledged.len() >= limit.min(self.rules.unacked_max)
    }

    /// Whether `unacked_max` keeps waiting messages from the dispatcher.
    pub fn is_at_unacked_max(&self) -> bool {
        self.in_use() >= self.rules.unacked_max && self.at_broker() > 0
    }

    /// Whether the queue's length limit keeps waiting messages from a dispatcher that has taken all the others.
    pub fn is_at_length_limit(&self) -> bool {
        self.in_use() >= self.length_limit().div_ceil(2) && self.buffer.is_empty() && self.at_broker() > 0
    }

    /// Whether a `take` has something to wait for, though the buffer has nothing for it yet.
    pub fn is_filling(&self) -> bool {
        if self.buffer.is_empty() { self.at_broker() > 0 && !self.is_full() } else { self.reordering }
    }

    /// Whether the broker will send nothing more until a `take` asks.
    pub fn awaits_demand(&self) -> bool {
        let is_full = |current: &Generation| current.unacknowledged >= current.prefetch;
        self.rules.shared && (!self.consuming || self.generations.last().is_some_and(is_full))
    }

    pub fn lag(&self) -> Lag {
        let on_demand = self.awaits_demand() && self.is_filling();
        Lag {
            waiting: self.buffer.len() as u64 + self.at_broker(),
            readable: if self.reordering { 0 } else { self.buffer.len() as u64 }.max(on_demand.into()),
            waiting_bytes: self.buffer.bytes() + self.at_broker() * self.average_size.unwrap_or(0),
            oldest: self.buffer.peek().next().map(|first| first.since),
            inexact: self.has_other_consumers || self.inexact,
            revision: self.revision,
            limit: if self.rules.removes_messages { BrokerLimit::Unknown } else { BrokerLimit::None },
        }
    }

    /// How many generations on the present channel hold messages, and how many those are.
    fn on_channel(&self) -> (usize, usize) {
        let here = self.generations.iter().rev().take_while(|it| channels::split(it.first_tag).0 == self.channel);
        here.fold((0, 0), |(count, held), it| (count + usize::from(it.unacknowledged > 0), held + it.unacknowledged))
    }

    pub fn is_channel_full(&self) -> bool {
        self.on_channel().1 >= CHANNEL_FULL && (!self.has_unsortable || self.unacknowledged.len() >= UNSORTABLE_MAX)
    }

    pub fn has_slow_acks(&self) -> bool {
        self.has_unsortable && self.unacknowledged.len() > 2 * CHANNEL_FULL
    }

    /// The consumer has stopped, and the next will be on a new channel.
    pub fn begin_channel(&mut self) {
        self.channel += 1;
        self.last_tag = channels::tag(self.channel, 0);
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

    pub fn arrive(&mut self, mut message: Incoming) -> Result<()> {
        let (arrival, size) = (message.arrival, message.event.size());
        if arrival.stamp.is_none() {
            self.has_unsortable = !self.rules.keeps_order;
            self.ages.at(self.arrived).into_iter().for_each(|at| message.seen_at(at));
        }
        self.buffer.push(message)?;
        self.unacknowledged.insert(arrival.tag);
        if let Some(generation) = self.generations.last_mut().filter(|_| arrival.tag < FIRST_COPY) {
            generation.unacknowledged += 1;
            self.last_tag = arrival.tag;
        }
        (self.last_arrival, self.short_since, self.wanting) = (Instant::now(), None, false);
        self.arrived += 1;
        self.end = self.end.max(self.arrived);
        self.average_size = Some(self.average_size.map_or(size, |average| (average * 31 + size) / 32));
        if !arrival.is_returned || self.is_full() {
            self.end_reordering();
        }
        Ok(())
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
        self.note_ages(end, ready);
        if self.is_copying {
            (self.end, self.short_since) = (self.end.max(end), None);
        } else if end >= self.end || (self.rules.shared && (self.has_other_consumers || !self.consuming)) {
            (self.end, self.short_since) = (end, None);
        } else if self.short_since.get_or_insert_with(Instant::now).elapsed() >= SHORT_COUNT_TIME {
            if !self.rules.shared && !self.has_other_consumers {
                self.vanished += self.end - end;
                self.revision += 1;
            } else if !self.has_other_consumers {
                // A policy may have removed them, or a consumer that has gone again may have taken them.
                self.make_inexact();
            }
            (self.end, self.short_since) = (end, None);
        }
        let (end_then, then) = self.last_save;
        let has_grown = !self.rules.shared && self.end != end_then;
        if (has_grown || self.saves_soon) && then.elapsed() >= SAVING_INTERVAL {
            (self.must_save, self.saves_soon, self.last_save) = (true, false, (self.end, Instant::now()));
            self.revision += 1;
        }
    }

    /// Positions in a queue say nothing of age where others can take from it.
    fn note_ages(&mut self, end: u64, ready: u64) {
        if self.rules.by_demand || self.has_other_consumers {
            return self.forget_ages();
        }
        let on_their_way = self.generations.last().map_or(0, Generation::room) as u64;
        let finished = self.arrived - self.unacknowledged.len() as u64;
        self.ages.measured(finished, end, self.arrived + on_their_way + ready, clock::now());
    }

    /// The queue is known to hold `total` unfinished events, with those handed over.
    pub fn expect(&mut self, total: u64) {
        self.end += total.saturating_sub(self.unfinished());
    }

    pub fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Incoming>> {
        if self.reordering { Ok(Vec::new()) } else { self.buffer.take(max, max_bytes) }
    }

    /// The acks for each channel. Unknown tags are left out, since acknowledging one closes its channel.
    pub fn finish(&mut self, mut tags: Vec<u64>) -> BTreeMap<u64, Acks> {
        tags.retain(|tag| self.unacknowledged.remove(tag));
        let mut all = BTreeMap::<u64, Acks>::new();
        for tag in tags {
            if let Some(generation) = self.generations.iter_mut().rfind(|it| (it.first_tag..FIRST_COPY).contains(&tag))
            {
                generation.unacknowledged -= 1;
            }
            let (channel, tag) = channels::split(tag);
            let acks = all.entry(channel).or_default();
            if self.oldest_on(channel).is_none_or(|oldest| tag < oldest) {
                acks.through = acks.through.max(Some(tag));
            } else {
                acks.singly.push(tag);
            }
        }
        all
    }

    /// Whether no event is in use, and one nack on the present channel would return all the others.
    pub fn can_give_back(&self) -> bool {
        let is_here = |tag: &u64| channels::split(*tag).0 == self.channel;
        self.in_use() == 0 && self.unacknowledged.first().into_iter().chain(self.unacknowledged.last()).all(is_here)
    }

    /// Forgets the buffer, which the broker is about to take back. The consumer has stopped.
    pub fn give_back(&mut self, empty: Buffer) {
        self.end += std::mem::replace(&mut self.buffer, empty).len() as u64;
        self.unacknowledged.clear();
        self.generations.clear();
        self.reordering = true;
    }

    fn ahead(&self) -> usize {
        let by_size = self.average_size.map_or(AHEAD_FIRST, |size| (AHEAD_BYTES / size.max(1)) as usize);
        let by_demand = match self.asked {
            _ if !self.rules.by_demand => AHEAD_MAX,
            ..FEW_ASKED => 1,
            FEW_ASKED => AHEAD_MIN,
            asked => asked.saturating_mul(4),
        };
        by_size.clamp(AHEAD_MIN, AHEAD_MAX).min(by_demand)
    }

    /// The prefetch of the consumer that should take over now, if one should.
    pub fn next_prefetch(&self) -> Option<u16> {
        let (ahead, held) = (self.ahead(), self.unacknowledged.len());
        let (generations, held_here) = self.on_channel();
        let stuck = if self.reordering { held_here } else { held_here.saturating_sub(self.buffer.len()) };
        let crowded = generations >= GENERATIONS_FEW;
        let wanted = match crowded {
            _ if self.is_full() => 0,
            _ if self.is_channel_full() => ahead,
            true => usize::MAX,
            // Doubling keeps the generations few.
            false => ahead + stuck,
        };
        let wanted = wanted.min(self.rules.unacked_max.saturating_sub(held)).min(self.length_limit().div_ceil(2));
        let change = match self.generations.last().filter(|_| self.consuming) {
            None => !self.rules.shared || self.asked > 0,
            Some(current) => {
                let waiting = if self.reordering { 0 } else { self.buffer.len() };
                let is_short = if self.rules.shared && !self.reordering { self.wanting } else { waiting <= ahead / 2 };
                let starved = current.room() == 0 && is_short && self.at_broker() > 0;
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

    use super::super::message::Arrival;
    use super::*;

    const HELD_MAX: usize = UNSORTABLE_MAX;

    fn window(shared: bool) -> PrefetchWindow {
        let rules = WindowRules { shared, by_demand: shared, unacked_max: HELD_MAX, ..WindowRules::default() };
        let mut window = PrefetchWindow::new(rules, Buffer::new(std::env::temp_dir()), Ages::default());
        window.measured(0, 1_000_000, 0);
        window
    }

    /// Does as the broker and the reader would, and returns how many consumers it started.
    fn fill(window: &mut PrefetchWindow) -> usize {
        let started = window.next_prefetch().map(|prefetch| window.begin_generation(prefetch));
        let room = window.generations.last().map_or(0, |current| current.prefetch - current.unacknowledged);
        for _ in 0..room {
            let event = NewEvent::new("").stored("id".into(), 0, Timestamp::from_micros(1));
            let arrival = Arrival { tag: window.last_tag + 1, ..Arrival::default() };
            window.arrive(Incoming { arrival, event }).unwrap();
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
        assert_eq!(window.finish(vec![2, 5, 1, 4, 2])[&0], Acks { through: Some(2), singly: vec![5, 4] });
        assert_eq!(window.finish(vec![3, 1])[&0], Acks { through: Some(3), singly: vec![] });
    }
}
