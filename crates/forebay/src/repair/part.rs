//! One feed's part of a redrive or a replay, taken a step at a time.

use std::sync::Arc;

use forebay_backend::RepairStep;
use forebay_core::repair::{Remaining, Repair, RepairKind, RepairStatus, Selection, Selector};

use super::letters::{LetterQueue, LetterScan};
use super::replay::{EventQueue, EventScan};
use super::{selector, stored, subject};
use crate::error::Result;
use crate::subscription::Subscription;
use crate::topic::Topic;

pub(crate) struct Part {
    repair: Repair,
    queue: Queue,
}

enum Queue {
    Letters(LetterQueue),
    Events(EventQueue),
}

impl Part {
    /// Counts what the selection takes from this feed now; `None` if nothing.
    pub async fn count(
        subscription: &Arc<Subscription>,
        topic: &Arc<Topic>,
        mut status: RepairStatus,
        mut selection: Selection,
        selector: &Selector,
    ) -> Result<Option<Self>> {
        let queue;
        if status.kind == RepairKind::Redrive {
            let counted = LetterScan::new(subscription, topic, &selection, selector).count().await?;
            let Some((count, letters)) = counted else { return Ok(None) };
            (status.selected, queue) = (count, Queue::Letters(letters));
        } else {
            let mut scan =
                EventScan { subscription: subscription.clone(), topic: topic.clone(), selector: selector.clone() };
            let (count, remaining) = scan.count(&mut selection).await?;
            (status.selected, queue) = (count, Queue::Events(EventQueue::new(scan, remaining)));
        }
        let repair = Repair { status, selection, remaining: queue.remaining() };
        Ok((repair.left() > 0).then_some(Self { repair, queue }))
    }

    /// Goes on from where the stored part stands; `None` if it is done.
    pub(super) async fn resume(
        subscription: &Arc<Subscription>,
        topic: &Arc<Topic>,
        repair: Repair,
    ) -> Result<Option<Self>> {
        let selector = selector(subject(subscription), &repair.selection).await?;
        let queue = match repair.remaining.clone() {
            Remaining::Nothing => return Ok(None),
            Remaining::Letters { after, through } => {
                let scan = LetterScan::new(subscription, topic, &repair.selection, &selector);
                Queue::Letters(LetterQueue::resume(scan, after, through))
            }
            Remaining::Events(remaining) => {
                let scan = EventScan { subscription: subscription.clone(), topic: topic.clone(), selector };
                Queue::Events(EventQueue::new(scan, remaining))
            }
        };
        Ok(Some(Self { repair, queue }))
    }

    pub fn repair(&self) -> &Repair {
        &self.repair
    }

    pub(super) fn topic(&self) -> &Arc<Topic> {
        self.queue.feed().1
    }

    pub(super) fn is_done(&self) -> bool {
        self.repair.remaining == Remaining::Nothing
    }

    /// Reads on by a page if it has nothing in hand, and says whether it has to go on reading.
    pub(super) async fn read_on(&mut self) -> Result<bool> {
        match &mut self.queue {
            Queue::Letters(letters) if letters.needs_filling() => {
                letters.fill().await.map(|()| letters.needs_filling())
            }
            Queue::Events(events) if events.needs_filling() => events.fill().await.map(|()| events.needs_filling()),
            Queue::Letters(_) | Queue::Events(_) => Ok(false),
        }
    }

    /// Returns up to `max` events to the backlog, stores how far it has got, and says how many it took.
    pub(super) async fn step(&mut self, max: u64) -> Result<u64> {
        let before = self.repair.clone();
        let (count, step) = self.next_step(max);
        let (subscription, topic) = self.queue.feed();
        stored::advance(subscription, topic, step, before, self.repair.clone()).await.map(|()| count)
    }

    /// Takes every step without storing the repair. Returns how many events were still there to move.
    pub(super) async fn finish_at_once(mut self) -> Result<u64> {
        let mut moved = 0;
        while !self.is_done() {
            if !self.read_on().await? {
                let (_, step) = self.next_step(u64::MAX);
                let (subscription, topic) = self.queue.feed();
                moved += stored::take_step(subscription, topic, step).await?;
            }
        }
        Ok(moved)
    }

    fn next_step(&mut self, max: u64) -> (u64, RepairStep) {
        let max = max.min(self.repair.allowance());
        let step = match &mut self.queue {
            Queue::Letters(letters) => RepairStep::Redrive(letters.take(max)),
            Queue::Events(events) => RepairStep::Replay(events.take(max)),
        };
        self.repair.advance(step.events(), self.queue.remaining());
        (step.events(), step)
    }
}

impl Queue {
    fn feed(&self) -> (&Arc<Subscription>, &Arc<Topic>) {
        match self {
            Self::Letters(letters) => letters.feed(),
            Self::Events(events) => (&events.scan.subscription, &events.scan.topic),
        }
    }

    fn remaining(&self) -> Remaining {
        match self {
            Self::Letters(letters) => letters.remaining(),
            Self::Events(events) => events.remaining(),
        }
    }
}
