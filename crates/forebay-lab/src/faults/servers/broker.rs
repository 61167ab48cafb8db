//! A shared back end with leases, and the calls that servers make to it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use forebay_core::attachment::{Completion, Driver};
use forebay_core::feed::{Change, Request, Seq};
use forebay_core::ownership::{ClaimAnswer, Peer};
use forebay_core::time::Timestamp;

use crate::store::{Feed, Log};

/// How long the broker keeps a lease, or an announcement, after it last heard of it.
const LEASE_TIME: Duration = Duration::from_secs(10);
/// How long its holder trusts a lease after sending the last renewal that was confirmed.
const TRUST_TIME: Duration = Duration::from_secs(8);

/// A lease as its holder knows it.
#[derive(Debug)]
pub struct Lease {
    pub broker: usize,
    pub subscription: usize,
    pub epoch: u64,
    trusted_until: Cell<Timestamp>,
}

impl Lease {
    pub fn is_valid(&self, now: Timestamp) -> bool {
        now < self.trusted_until.get()
    }

    /// One that has lapsed stays so.
    pub fn confirm(&self, now: Timestamp, renewal_sent_at: Timestamp) {
        if self.is_valid(now) {
            self.trusted_until.set(self.trusted_until.get().max(renewal_sent_at + TRUST_TIME));
        }
    }

    pub fn give_up(&self) {
        self.trusted_until.set(Timestamp::MIN);
    }
}

/// A feed is just the lease under which it was attached.
pub struct Simulated;

impl Driver for Simulated {
    type Feed = Rc<Lease>;
    type Lease = Rc<Lease>;
    type Operation = ();
    type Seek = ();
    type Error = ();
}

pub enum Call {
    Announce(Vec<String>),
    Claim(usize),
    Renew(Rc<Lease>),
    Release(Rc<Lease>),
    Attach(Rc<Lease>),
    Exchange(Rc<Lease>, Request),
    Detach(Rc<Lease>, Request),
}

pub enum Answer {
    Peers(Vec<Peer>),
    Claim(usize, ClaimAnswer<Rc<Lease>>),
    /// With when the renewal was sent, if it was confirmed.
    Renewal(Rc<Lease>, Option<Timestamp>),
    Released(usize),
    Feed(usize, Completion<Simulated>),
}

impl Call {
    /// What the caller learns if the call or its answer is lost.
    pub fn failure(&self) -> Answer {
        match self {
            Self::Announce(_) => Answer::Peers(Vec::new()),
            Self::Claim(subscription) => Answer::Claim(*subscription, ClaimAnswer::Failed(None)),
            Self::Renew(lease) => Answer::Renewal(lease.clone(), None),
            Self::Release(lease) => Answer::Released(lease.subscription),
            Self::Attach(lease) => Answer::Feed(lease.subscription, Completion::Attach(Err(()))),
            Self::Exchange(lease, _) => Answer::Feed(lease.subscription, Completion::Exchange(Err(()))),
            Self::Detach(lease, _) => Answer::Feed(lease.subscription, Completion::Detach { is_written: false }),
        }
    }
}

/// What the broker keeps of one subscription.
pub struct Group {
    feed: Feed,
    /// Rises with each new holder.
    epoch: u64,
    holder: Option<(String, Timestamp)>,
    pub acked: BTreeSet<Seq>,
}

impl Group {
    /// The holder's URL and epoch.
    pub fn holder(&self, now: Timestamp) -> Option<(&str, u64)> {
        self.holder.as_ref().filter(|(_, until)| now < *until).map(|(url, _)| (url.as_str(), self.epoch))
    }

    fn note_acks(&mut self, request: &Request) {
        self.acked.extend(request.changes.iter().filter_map(|change| match change {
            Change::Finish { event_ref, .. } => Some(event_ref.seq),
            _ => None,
        }));
    }
}

pub struct Broker {
    index: usize,
    /// Its one topic.
    pub log: Log,
    pub groups: Vec<Group>,
    announced: BTreeMap<String, (Vec<String>, Timestamp)>,
}

impl Broker {
    pub fn new(index: usize, subscriptions: usize) -> Self {
        let group = |_| Group { feed: Feed::new(1), epoch: 0, holder: None, acked: BTreeSet::new() };
        Self { index, log: Log::new(1), groups: (0..subscriptions).map(group).collect(), announced: BTreeMap::new() }
    }

    pub fn answer(&mut self, now: Timestamp, url: &str, sent_at: Timestamp, call: Call) -> Answer {
        let is_current = |lease: &Lease| self.groups[lease.subscription].holder(now) == Some((url, lease.epoch));
        match call {
            Call::Announce(subscriptions) => {
                self.announced.insert(url.into(), (subscriptions, now));
                let alive = self.announced.iter().filter(|(_, (_, at))| now < *at + LEASE_TIME);
                Answer::Peers(
                    alive.map(|(url, (names, _))| Peer { url: url.clone(), subscriptions: names.clone() }).collect(),
                )
            }
            Call::Claim(subscription) => {
                let group = &mut self.groups[subscription];
                if let Some((holder, _)) = group.holder(now) {
                    return Answer::Claim(subscription, ClaimAnswer::Held(Some(holder.into())));
                }
                (group.epoch, group.holder) = (group.epoch + 1, Some((url.into(), now + LEASE_TIME)));
                let lease = Lease {
                    broker: self.index,
                    subscription,
                    epoch: group.epoch,
                    trusted_until: Cell::new(sent_at + TRUST_TIME),
                };
                Answer::Claim(subscription, ClaimAnswer::Granted(Rc::new(lease)))
            }
            Call::Renew(ref lease)
            | Call::Release(ref lease)
            | Call::Attach(ref lease)
            | Call::Exchange(ref lease, _)
            | Call::Detach(ref lease, _)
                if !is_current(lease) =>
            {
                call.failure()
            }
            Call::Renew(lease) => {
                self.groups[lease.subscription].holder = Some((url.into(), now + LEASE_TIME));
                Answer::Renewal(lease, Some(sent_at))
            }
            Call::Release(lease) => {
                self.groups[lease.subscription].holder = None;
                Answer::Released(lease.subscription)
            }
            Call::Attach(lease) => {
                let initial = Box::new(self.groups[lease.subscription].feed.attach(&self.log));
                Answer::Feed(lease.subscription, Completion::Attach(Ok((lease, initial))))
            }
            Call::Exchange(lease, request) => {
                let group = &mut self.groups[lease.subscription];
                group.note_acks(&request);
                let response = Box::new(group.feed.exchange(&self.log, request));
                Answer::Feed(lease.subscription, Completion::Exchange(Ok((lease, response))))
            }
            Call::Detach(lease, request) => {
                let group = &mut self.groups[lease.subscription];
                group.note_acks(&request);
                group.feed.exchange(&self.log, request);
                Answer::Feed(lease.subscription, Completion::Detach { is_written: true })
            }
        }
    }
}
