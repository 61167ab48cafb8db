//! The things that can happen.

use std::time::Duration;

use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::dispatcher::{Admission, CommitPoint, FeedId, Outcome, Size, TopicFacts};
use forebay_core::memory::Allowance;
use forebay_core::settings::{Mode, Overflow};

use super::model::seq_of;
use super::plan::{one_in, pick, span};
use super::world::{Delivery, RequestState, World, feed_of};
use super::{Checked, Sabotage, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Publish,
    /// The store commits a request, or its answer arrives.
    Store,
    /// The store catches up altogether.
    Settle,
    Pull,
    /// The consumer answers one delivery.
    Answer,
    Tick,
    /// The clock jumps ahead.
    Leap,
    Trim,
    Crash,
    /// A request fails, before or after its commit.
    StoreFault,
    Seek,
    Reload,
    Redrive,
    Park,
    Pause,
    GrowPartitions,
    /// Other subscriptions take memory, or give it back.
    ShareMemory,
}

impl Step {
    /// Each step, its greatest weight, and whether a seed may leave it out.
    pub const WEIGHTS: [(Self, usize, bool); 17] = [
        (Self::Publish, 40, false),
        (Self::Store, 200, false),
        (Self::Settle, 20, false),
        (Self::Pull, 60, false),
        (Self::Answer, 200, false),
        (Self::Tick, 60, false),
        (Self::Leap, 4, true),
        (Self::Trim, 10, false),
        (Self::Crash, 6, true),
        (Self::StoreFault, 4, true),
        (Self::Seek, 2, true),
        (Self::Reload, 2, true),
        (Self::Redrive, 4, true),
        (Self::Park, 4, true),
        (Self::Pause, 3, true),
        (Self::GrowPartitions, 2, true),
        (Self::ShareMemory, 20, false),
    ];
}

impl World {
    pub fn take(&mut self, step: Step) -> Checked {
        let id = self.random.usize(..self.topics.len());
        match step {
            Step::Publish => self.publish(id)?,
            Step::Store => self.advance_request(id)?,
            Step::Settle => self.settle()?,
            Step::Pull => {
                let (max, lease) = (pick(&mut self.random, &[1, 3, 100]), span(&mut self.random, 5000));
                self.pull(max, lease)?;
            }
            Step::Answer => self.answer_one(),
            Step::Tick => self.now = self.now + span(&mut self.random, 300),
            Step::Leap => self.now = self.now + span(&mut self.random, 100_000),
            Step::Trim => self.trim(id),
            Step::Crash => self.crash(),
            Step::StoreFault => self.attach(id),
            Step::Seek => self.seek(id)?,
            Step::Reload => self.reload()?,
            Step::Redrive => self.redrive(id),
            Step::Park => self.park(id),
            Step::Pause if one_in(&mut self.random, 3) => self.dispatcher.pause(),
            Step::Pause => self.dispatcher.resume(self.now),
            Step::ShareMemory => {
                let may_exceed = self.random.bool();
                self.share_memory(may_exceed);
            }
            Step::GrowPartitions => {
                let log = &mut self.topics[id].log;
                log.partitions += 1;
                self.dispatcher
                    .handle_topic_facts(id, TopicFacts { retention: self.plan.retention, partitions: log.partitions });
            }
        }
        Ok(())
    }

    pub fn share_memory(&mut self, may_exceed: bool) {
        if let Some(most) = self.plan.scarce_memory {
            let own = most / 16;
            self.dispatcher.set_allowance(Allowance { bytes: self.random.u64(own..=most), own, may_exceed });
        }
    }

    fn publish(&mut self, id: FeedId) -> Checked {
        let burst_max = if self.coverage.published < 4000 { self.plan.burst_max } else { 1 };
        let events: Vec<_> = (0..self.random.usize(1..=burst_max)).map(|_| self.plan.event(&mut self.random)).collect();
        let batch =
            Size { events: events.len() as u64, bytes: events.iter().map(|event| event.body.len() as u64).sum() };
        if self.dispatcher.admission(Size::default(), batch) != Admission::Admit {
            return Ok(());
        }
        let topic = &mut self.topics[id];
        for event in events {
            let seq = topic.log.append(self.now, event);
            topic.model.publish(topic.log.get(seq).ok_or("an event vanished as it was published")?.clone());
        }
        self.coverage.published += batch.events;
        self.dispatcher.handle_extent(id, topic.log.extent());

        let is_blocking = self.settings.overflow == Overflow::Block && !self.dispatcher.control(self.now).expired;
        if let Some(max) = self.settings.max_backlog.filter(|_| is_blocking) {
            let backlog = self.dispatcher.stats(self.now).ledger.backlog();
            ensure!(backlog <= max, "bounds: a publish took the backlog to {backlog}, past a blocking bound of {max}");
        }
        Ok(())
    }

    pub fn pull(&mut self, max: usize, lease: Duration) -> Checked {
        if self.plan.mode != Mode::Pull {
            return Ok(());
        }
        self.dispatcher.handle_pull(self.now, max);
        self.dispatcher.handle_time(self.now);
        let outgoing = self.dispatcher.poll_pull(self.now, max, lease);
        ensure!(outgoing.len() <= max, "bounds: a pull of {max} got {}", outgoing.len());
        // Any lease may run out.
        for outgoing in &outgoing {
            self.topics[feed_of(outgoing)].model.failed.insert(seq_of(&outgoing.event));
        }
        if outgoing.is_empty() { Ok(()) } else { self.receive(outgoing, Some(self.now + lease)) }
    }

    fn answer_one(&mut self) {
        if self.deliveries.is_empty() {
            return;
        }
        let index = self.random.usize(..self.deliveries.len());
        let is_poison =
            self.deliveries[index].outgoing.iter().any(|outgoing| outgoing.event.attributes.contains_key("poison"));
        let (error, wait) = (DeliveryError::new(Cause::Status, "it failed"), span(&mut self.random, 2000));
        let outcome = match self.random.u32(..8) {
            _ if is_poison => Outcome::Rejected { error, delay: None },
            _ if self.random.u32(..100) >= self.plan.failures_in_100 => Outcome::ACK,
            0 => Outcome::Rejected { error, delay: Some(wait) },
            1 => Outcome::TimedOut { error },
            2 => Outcome::Unavailable { error, delay: None },
            3 => Outcome::Broken { error, target_answers: self.random.bool() },
            4 => Outcome::Throttled { error },
            5 => Outcome::RetryAfter { error, wait },
            6 => Outcome::Untried,
            // The ack is lost, and the lease runs out.
            _ if self.plan.mode == Mode::Pull => return,
            _ => Outcome::Rejected { error, delay: None },
        };
        let delivery = self.deliveries.swap_remove(index);
        self.answer(delivery, &outcome);
    }

    pub fn answer(&mut self, Delivery { outgoing, lease_ends, .. }: Delivery, outcome: &Outcome) {
        for outgoing in &outgoing {
            let model = &mut self.topics[feed_of(outgoing)].model;
            let record = if outcome.is_success() { &mut model.succeeded } else { &mut model.failed };
            record.insert(seq_of(&outgoing.event));
        }
        let first = outgoing[0].ack_id;
        match lease_ends {
            Some(_) => drop(self.dispatcher.handle_receipt(self.now, first, outcome, &mut CommitPoint::default())),
            None => self.dispatcher.handle_outcome(self.now, first..first + outgoing.len() as u64, outcome, None),
        }
    }

    fn trim(&mut self, id: FeedId) {
        let topic = &mut self.topics[id];
        topic.log.trim(self.now, self.plan.retention, self.plan.max_events, Some(topic.feed.unfinished_from()));
        if self.sabotage == Some(Sabotage::Sync) {
            topic.synced = topic.feed.clone();
        }
    }

    fn crash(&mut self) {
        self.coverage.crashes += 1;
        if self.sabotage == Some(Sabotage::Sync) {
            self.topics.iter_mut().for_each(|topic| topic.feed = topic.synced.clone());
        }
        let control = self.dispatcher.control(self.now);
        self.now = self.now + span(&mut self.random, 3000);
        self.restart(control);
    }

    /// Closes a feed in good order, as a seek or a reload does.
    fn detach(&mut self, id: FeedId) -> Checked {
        while !matches!(self.topics[id].request_state, RequestState::Idle) {
            self.advance_request(id)?;
        }
        let request = self.dispatcher.detach(self.now, id);
        self.commit(id, request)?;
        self.dispatcher.handle_detach_written(id, true);
        Ok(())
    }

    fn seek(&mut self, id: FeedId) -> Checked {
        self.coverage.seeks += 1;
        self.detach(id)?;
        let topic = &mut self.topics[id];
        let end = topic.log.extent().end.seq;
        let to = self.random.u64(topic.log.first()..=end);
        topic.feed.seek(&topic.log, to);
        topic.model.seek(to, end);
        self.attach(id);
        Ok(())
    }

    fn reload(&mut self) -> Checked {
        let old = std::mem::replace(&mut self.settings, self.plan.settings(&mut self.random));
        if self.verbose {
            println!("{:?}", self.settings);
        }
        self.allowed_losses.extend(&self.settings, self.plan.retention);
        let relaxes = self.allowed_losses.note_reload(&old, &self.settings);
        let must_resort = self.dispatcher.configure(self.now, self.told_settings(), self.plan.mode);
        if must_resort {
            self.deliveries.retain(|delivery| delivery.lease_ends.is_none());
        }
        // As a routed feed is, when its `match` changes.
        let reattaches = must_resort && one_in(&mut self.random, 4);
        for id in (0..self.topics.len()).filter(|_| reattaches) {
            self.detach(id)?;
            self.attach(id);
        }
        // An earlier crash may have brought back an event that the old rule had given up.
        if old.order_by != self.settings.order_by || relaxes {
            self.topics.iter_mut().for_each(|topic| topic.model.forget_order());
        }
        Ok(())
    }

    fn redrive(&mut self, id: FeedId) {
        let topic = &mut self.topics[id];
        if matches!(topic.request_state, RequestState::Idle) {
            topic.feed.redrive(self.now);
            topic.model.redrive();
            topic.is_behind = true;
            self.dispatcher.refresh(id, &mut CommitPoint::default());
        }
    }

    fn park(&mut self, id: FeedId) {
        let topic = &mut self.topics[id];
        let seq = self.random.u64(1..=topic.log.extent().end.seq);
        topic.model.parked.insert(seq);
        self.dispatcher.locate(id, seq.to_string().into(), true, 0);
    }
}
