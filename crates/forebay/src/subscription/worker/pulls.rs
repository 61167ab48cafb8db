//! Pulls that wait for events, and the receipts that come back.

use std::time::Duration;

use forebay_core::dispatcher::{AckId, CommitPoint, Outcome};
use forebay_core::settings::Mode;
use forebay_core::stats::State;
use forebay_core::time::Timestamp;

use super::Worker;
use crate::error::{Error, Result};
use crate::subscription::message::Reply;
use crate::types::{Delivery, Pull, Receipt, Settled};

/// Past its `wait`, a pull still gets this long for a read that is under way: even one that does not wait must find
/// what was published before it.
const READ_GRACE: Duration = Duration::from_secs(2);
/// A pull with some events ready lets this many responses from the back end add to them.
const FILL_RESPONSES: u32 = 2;

type PullReply = Reply<Result<Vec<Delivery>>>;

#[derive(Default)]
pub(super) struct Pulls {
    waiting: Vec<WaitingPull>,
    /// To answer at the end of this turn.
    filled: Vec<(PullReply, Vec<Delivery>)>,
}

struct WaitingPull {
    max: usize,
    lease: Duration,
    until: Timestamp,
    /// From the back end, since it arrived.
    responses: u32,
    reply: PullReply,
}

impl Pulls {
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn count_response(&mut self) {
        self.waiting.iter_mut().for_each(|pull| pull.responses = pull.responses.saturating_add(1));
    }

    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.waiting.iter().map(|pull| if now < pull.until { pull.until } else { pull.until + READ_GRACE }).min()
    }
}

impl Worker {
    fn pull_refusal(&self) -> Option<Error> {
        let name = &self.config.name;
        match (self.dispatcher.mode(), self.dispatcher.state()) {
            (Mode::Push, _) => Some(self.conflict("pushes to its target, so it cannot be pulled")),
            (_, State::Orphaned) => {
                Some(self.conflict("has left the file; declare or set it again to read its backlog"))
            }
            (_, State::Expired) => Some(Error::Expired(format!(
                "the subscription {name} has expired, and its backlog is lost; resume it to receive events again"
            ))),
            _ => None,
        }
    }

    pub(super) fn accept_pull(&mut self, now: Timestamp, pull: Pull, reply: PullReply) {
        let is_held = self.attachments.is_delivery_held();
        let stopping = is_held.then(|| Error::Unavailable("this server has stopped handing out events".into()));
        if let Some(refusal) = self.pull_refusal().or(stopping) {
            return self.replies.after_turn(reply, Err(refusal));
        }
        let settings = self.dispatcher.settings();
        let (max, lease) = (pull.max.unwrap_or(settings.batch_size as usize), pull.lease.unwrap_or(settings.timeout));
        self.dispatcher.handle_pull(now, max);
        self.pulls.waiting.push(WaitingPull { max, lease, until: now + pull.wait, responses: 0, reply });
    }

    /// Finds the pulls that can be answered, first come first served. Returns whether any took events.
    pub(super) fn fill_pulls(&mut self, now: Timestamp) -> bool {
        let (mut served, mut is_dry) = (false, false);
        for pull in std::mem::take(&mut self.pulls.waiting) {
            if pull.reply.is_closed() {
                continue;
            }
            if let Some(refusal) = self.pull_refusal() {
                self.replies.after_turn(pull.reply, Err(refusal));
                continue;
            }
            let dispatcher = &mut self.dispatcher;
            let is_late = now >= pull.until + READ_GRACE;
            let can_fill =
                pull.responses < FILL_RESPONSES && dispatcher.ready() < pull.max && dispatcher.expects_events(true);
            is_dry |= can_fill && !is_late;
            let outgoing = if is_dry { Vec::new() } else { dispatcher.poll_pull(now, pull.max, pull.lease) };
            is_dry |= outgoing.is_empty();
            let has_waited = now >= pull.until && self.attachments.is_steady(true) && !dispatcher.expects_events(false);
            if outgoing.is_empty() && !has_waited && !is_late && !self.attachments.is_delivery_held() {
                self.pulls.waiting.push(pull);
                continue;
            }
            served |= !outgoing.is_empty();
            let deliveries = self.deliveries(outgoing);
            self.pulls.filled.push((pull.reply, deliveries));
        }
        self.dispatcher.set_pulls_waiting(now, !self.pulls.waiting.is_empty());
        served
    }

    /// Returns whether events came back because their caller had gone, so that another turn is needed.
    pub(super) fn answer_pulls(&mut self, now: Timestamp) -> bool {
        let mut came_back = false;
        for (reply, deliveries) in self.pulls.filled.drain(..) {
            let Err(Ok(unsent)) = reply.send(Ok(deliveries)) else { continue };
            for Delivery { receipt, .. } in unsent {
                self.dispatcher.handle_receipt(now, receipt.ack_id, &Outcome::Untried, &mut CommitPoint::default());
                came_back = true;
            }
        }
        came_back
    }

    pub(super) fn settle(
        &mut self,
        now: Timestamp,
        receipts: &[Receipt],
        outcome: &Outcome,
        reply: Reply<Result<Settled>>,
    ) {
        let mut point = CommitPoint::default();
        let settled =
            count(self.run, receipts, |ack_id| self.dispatcher.handle_receipt(now, ack_id, outcome, &mut point));
        self.replies.after_commit(point, reply, move |committed| committed.map(|()| settled));
    }

    pub(super) fn extend(
        &mut self,
        now: Timestamp,
        receipts: &[Receipt],
        lease: Option<Duration>,
        reply: Reply<Settled>,
    ) {
        let lease = lease.unwrap_or(self.dispatcher.settings().timeout);
        let extended = count(self.run, receipts, |ack_id| self.dispatcher.handle_extend(now, ack_id, lease));
        self.replies.after_turn(reply, extended);
    }
}

fn count(run: u64, receipts: &[Receipt], mut accept: impl FnMut(AckId) -> bool) -> Settled {
    let accepted = receipts.iter().filter(|receipt| receipt.run == run && accept(receipt.ack_id)).count();
    Settled { accepted, stale: receipts.len() - accepted }
}
