//! The simplest account of one feed that could be right, kept from what the store commits and the consumer sees.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use forebay_core::event::Event;
use forebay_core::feed::{Change, EventRef, Seq};
use forebay_core::ledger::{Disposition, Ledger, LossReason, Tally};
use forebay_core::order::OrderBy;
use forebay_core::settings::{Overflow, Resume, SubscriptionSettings};
use forebay_core::time::Timestamp;

use super::{Checked, ensure};

/// The ways in which the settings of a run, past or present, let an event go undelivered.
#[derive(Default)]
pub(super) struct AllowedLosses {
    shortest_life: Option<Duration>,
    overflow: bool,
    expiry: bool,
    skip: bool,
    filter: bool,
    /// A reload has removed the filter, or allowed events to be older.
    is_relaxed: bool,
}

impl AllowedLosses {
    pub fn extend(&mut self, settings: &SubscriptionSettings, retention: Option<Duration>) {
        self.shortest_life = [self.shortest_life, retention, settings.max_backlog_age].into_iter().flatten().min();
        self.overflow |= settings.overflow != Overflow::Block && settings.is_bounded();
        self.expiry |= settings.expire_after.is_some();
        self.skip |= settings.resume == Resume::Latest;
        self.filter |= settings.filter.is_some();
    }

    /// Returns whether it relaxes a rule.
    pub fn note_reload(&mut self, old: &SubscriptionSettings, new: &SubscriptionSettings) -> bool {
        let age = |settings: &SubscriptionSettings| settings.max_backlog_age.unwrap_or(Duration::MAX);
        let relaxes = age(new) > age(old) || (old.filter.is_some() && new.filter.is_none());
        self.is_relaxed |= relaxes;
        relaxes
    }

    /// Whether a rule can give up an event and, once a crash has undone that, spare it.
    pub fn is_fickle(&self) -> bool {
        self.overflow || self.skip || self.expiry || self.is_relaxed
    }
}

#[derive(Default)]
pub(super) struct Model {
    /// All that were published, from seq 1.
    events: Vec<Arc<Event>>,
    /// How many times each event is in the backlog: twice, if it was redriven after a seek back.
    unfinished: BTreeMap<Seq, u32>,
    /// How many of those times are redriven copies.
    copies: HashMap<Seq, u32>,
    pub received: u64,
    pub tally: Tally,
    dead: Vec<Seq>,
    pub redriven: BTreeSet<Seq>,
    pub succeeded: HashSet<Seq>,
    pub failed: HashSet<Seq>,
    pub parked: BTreeSet<Seq>,
    /// For each ordering value, the latest event that was handed out.
    latest: HashMap<OrderValue, Seq>,
}

pub(super) fn seq_of(event: &Event) -> Seq {
    event.id.parse().expect("an id in the lab is a seq")
}

/// What an event shares with those that it must not overlap or overtake.
#[derive(PartialEq, Eq, Hash)]
enum OrderValue {
    Text(CompactString),
    Partition { index: u32, of: u32 },
}

fn order_values(order_by: &OrderBy, event: &Event) -> [Option<OrderValue>; 2] {
    match order_by {
        // A key keeps its order while the partitions grow. A late joiner follows its key to its new partition.
        OrderBy::Partition => [
            event.key.clone().map(OrderValue::Text),
            Some(OrderValue::Partition { index: event.partition, of: event.partitions }),
        ],
        _ => [order_by.value(event).map(|text| OrderValue::Text(text.into())), None],
    }
}

/// Tells the events that share a value with `event`.
pub(super) fn ordered_with<'a>(order_by: &'a OrderBy, event: &Event) -> impl Fn(&Event) -> bool + use<'a> {
    let own = order_values(order_by, event);
    move |other| own.iter().zip(&order_values(order_by, other)).any(|(own, other)| own.is_some() && own == other)
}

impl Model {
    pub fn publish(&mut self, event: Arc<Event>) {
        self.unfinished.insert(seq_of(&event), 1);
        self.events.push(event);
        self.received += 1;
    }

    fn event(&self, seq: Seq) -> &Event {
        &self.events[seq as usize - 1]
    }

    pub fn backlog(&self) -> u64 {
        self.received - self.tally.total()
    }

    /// Whether it may come out of the order of publishing: it joins its key's queue late, or a crash undid its parking.
    pub fn is_late_joiner(&self, event: &Event) -> bool {
        let seq = seq_of(event);
        event.deliver_at.is_some() || self.redriven.contains(&seq) || self.parked.contains(&seq)
    }

    pub fn hand_out(&mut self, order_by: &OrderBy, event: &Event) -> Checked {
        let seq = seq_of(event);
        ensure!(self.unfinished.contains_key(&seq), "event {seq} was handed out after it was durably finished");
        if self.is_late_joiner(event) {
            return Ok(());
        }
        for value in order_values(order_by, event).into_iter().flatten() {
            let latest = self.latest.entry(value).or_default();
            ensure!(seq >= *latest, "order: event {seq} was handed out after event {latest}");
            *latest = seq;
        }
        Ok(())
    }

    pub fn forget_order(&mut self) {
        self.latest.clear();
    }

    pub fn commit(&mut self, now: Timestamp, allowed_losses: &AllowedLosses, change: &Change) -> Checked {
        let (&EventRef { seq, copy, .. }, disposition) = match change {
            Change::Finish { event_ref, disposition } => (event_ref, *disposition),
            Change::DeadLetter { event_ref, .. } => (event_ref, Disposition::Dead),
            Change::Shelve(_) | Change::Rewrite { .. } => return Ok(()),
        };
        let event = self.event(seq);
        let is_allowed = match disposition {
            Disposition::Acked => self.succeeded.contains(&seq),
            Disposition::Dead | Disposition::Discarded => self.failed.contains(&seq) || self.parked.contains(&seq),
            Disposition::Filtered => allowed_losses.filter && event.attributes.contains_key("noise"),
            Disposition::Skipped => allowed_losses.skip,
            Disposition::Lost(LossReason::Retention) => {
                allowed_losses.shortest_life.is_some_and(|life| event.published_at + life <= now)
            }
            Disposition::Lost(LossReason::Overflow) => allowed_losses.overflow,
            Disposition::Lost(LossReason::Expired) => allowed_losses.expiry,
            Disposition::Lost(_) => false,
        };
        ensure!(is_allowed, "event {seq} ended as {disposition:?}, which no rule allows");
        match self.unfinished.remove(&seq) {
            None => return Err(format!("event {seq} was finished twice")),
            Some(1) => {}
            Some(times) => drop(self.unfinished.insert(seq, times - 1)),
        }
        if copy.is_some() {
            *self.copies.entry(seq).or_default() -= 1;
        }
        self.tally.count(disposition, 1);
        self.dead.extend((disposition == Disposition::Dead).then_some(seq));
        Ok(())
    }

    pub fn seek(&mut self, to: Seq, end: Seq) {
        let is_original = |seq: &Seq, times: u32| times > self.copies.get(seq).copied().unwrap_or(0);
        let kept =
            self.unfinished.iter().filter(|(seq, times)| **seq >= to && is_original(seq, **times)).count() as u64;
        self.copies.clear();
        self.tally.skipped += self.backlog() - kept;
        self.received += end - to - kept;
        self.unfinished = (to..end).map(|seq| (seq, 1)).collect();
        self.redriven.clear();
        self.forget_order();
    }

    pub fn redrive(&mut self) {
        for seq in self.dead.drain(..) {
            *self.unfinished.entry(seq).or_default() += 1;
            *self.copies.entry(seq).or_default() += 1;
            self.redriven.insert(seq);
        }
        self.tally.dead = 0;
    }

    /// `is_current` says that the dispatcher has heard of every commit.
    pub fn check_ledger(&self, ledger: &Ledger, is_current: bool) -> Checked {
        let Ledger { received, acked, filtered, skipped, discarded, lost, dead, .. } = *ledger;
        let tally = Tally { acked, filtered, skipped, discarded, lost, dead };
        ensure!(received == self.received, "ledger: {} events were received, but it says {ledger:?}", self.received);
        ensure!(received == tally.total() + ledger.backlog(), "ledger: it does not balance: {ledger:?}");
        ensure!(!is_current || tally == self.tally, "ledger: expected {:?}, but it says {ledger:?}", self.tally);
        Ok(())
    }

    /// The unfinished events that are not yet due.
    pub fn delayed(&self, now: Timestamp) -> u64 {
        let is_delayed = |seq: &&Seq| self.event(**seq).deliver_at.is_some_and(|due| due > now);
        self.unfinished.keys().filter(is_delayed).count() as u64
    }

    /// How many unfinished events have been waiting past `life`, leaving out redriven ones.
    pub fn older_than(&self, now: Timestamp, life: Duration) -> usize {
        let is_old = |event: &Event| event.deliver_at.unwrap_or(event.published_at) + life <= now;
        self.unfinished.keys().filter(|seq| is_old(self.event(**seq)) && !self.redriven.contains(seq)).count()
    }
}
