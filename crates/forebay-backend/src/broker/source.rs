//! The part of a feed that each broker's adapter supplies. Every time in it is wall time.

use std::sync::Arc;

use async_trait::async_trait;
use compact_str::CompactString;
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{BrokerLimit, DeadLetter, Found, SeekTo, Tries};
use forebay_core::ledger::{Disposition, Loss, Losses, Tally};
use forebay_core::repair::Repair;
use forebay_core::time::Timestamp;
use tokio::sync::watch;

use crate::{Error, Finished, LetterPage, LetterQuery, RepairStep, Result};

/// The adapter's own name for an event that it has handed over: an entry id, a delivery tag, an offset.
pub type Handle = CompactString;

#[derive(Clone, Debug)]
pub struct Received {
    pub handle: Handle,
    pub event: Arc<Event>,
    /// As last settled with [`BrokerChange::Tried`], by this owner or an earlier one.
    pub tries: Option<Tries>,
    /// For a redriven dead letter, when; its retention runs from then.
    pub redriven_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub enum BrokerChange {
    /// The event stays unfinished, and later owners must get these tries with it.
    Tried { handle: Handle, id: EventId, tries: Tries },
    /// `tried` says that it has tries to clean up.
    Finished { handle: Handle, disposition: Disposition, tried: bool },
    /// The letter must be safe at the broker before the event is let go.
    Dead { handle: Handle, letter: DeadLetter, tried: bool },
}

/// The counts of a subscription's finished events on one topic. They are stored at the broker.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Totals {
    pub tally: Tally,
    pub losses: Losses,
}

impl Totals {
    /// Counts what [`Source::settle`] was given.
    pub fn settle(&mut self, settlements: &[BrokerChange], losses: Vec<Loss>) {
        for settlement in settlements {
            match settlement {
                BrokerChange::Tried { .. } => {}
                BrokerChange::Finished { disposition, .. } => self.tally.count(*disposition, 1),
                BrokerChange::Dead { .. } => self.tally.count(Disposition::Dead, 1),
            }
        }
        losses.into_iter().for_each(|loss| self.losses.record(loss));
    }

    /// Dead letters have gone back to the backlog.
    pub fn redrive(&mut self, count: u64) {
        self.tally.dead = self.tally.dead.saturating_sub(count);
    }

    pub fn purge(&mut self, count: u64) {
        self.redrive(count);
        self.tally.count(Disposition::Discarded, count);
    }

    /// Counts events that the broker removed before they were handed over.
    pub fn lose(&mut self, loss: Loss) {
        self.tally.count(Disposition::Lost(loss.reason), loss.count);
        self.losses.record(loss);
    }
}

/// What waits at the broker. The adapter keeps this current from a background task, and lowers it within
/// [`Source::take`], so that no event is counted both here and as handed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lag {
    /// Unfinished events not yet handed over, in the adapter's buffer or at the broker.
    pub waiting: u64,
    /// Of those, how many [`Source::take`] would return now; 1 will do for "some".
    pub readable: u64,
    /// Their bodies' size, as far as it is known.
    pub waiting_bytes: u64,
    /// When the first of them arrived.
    pub oldest: Option<Timestamp>,
    pub inexact: bool,
    /// Raised to get a call to [`Source::settle`]: the adapter has found a loss to record, or has failed.
    pub revision: u64,
    pub limit: BrokerLimit,
}

/// One subscription's reader of one broker topic. After any [`crate::Error::Unavailable`] or [`crate::Error::Fenced`]
/// it is dropped and a new one attached, so it never has to recover by itself.
#[async_trait]
pub trait Source: Send {
    /// Stores the letters of the [`BrokerChange::Dead`] that the next [`Self::settle`] is given, for an adapter that
    /// can go on when its broker refuses one. Returns the index of each that it refused, which is then not settled.
    async fn keep_letters(&mut self, _letters: &[&DeadLetter]) -> Result<Vec<(usize, Error)>> {
        Ok(Vec::new())
    }

    /// Makes the settlements and the totals durable at the broker. Begins every exchange, also with nothing to do.
    async fn settle(&mut self, settlements: Vec<BrokerChange>, losses: Vec<Loss>) -> Result<()>;

    /// Hands over up to `max` events, stopping once their bodies reach `max_bytes`, without waiting for new ones.
    /// Each unfinished event comes once for each attachment, in the broker's order, so those that an earlier owner
    /// left come first. Redriven dead letters come this way too.
    async fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Received>>;

    /// As of the last call that changed it.
    fn totals(&self) -> &Totals;

    /// For an event that is not among those handed over and unfinished: unread, dead, finished or unknown.
    async fn find(&mut self, id: &str) -> Result<Found>;

    /// As [`crate::Feed::seek`].
    async fn seek(&mut self, to: SeekTo) -> Result<()>;

    /// As [`crate::Feed::seek_back`].
    async fn seek_back(&mut self, to: SeekTo) -> Result<()>;

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage>;

    /// Going by what has been settled, so an event that is handed over is not finished.
    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>>;

    fn repairs(&self) -> Arc<[Repair]>;

    /// As [`crate::Feed::repair`]. It changes the totals, and raises the lag's `waiting` by what it puts in the backlog.
    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64>;

    async fn close(self: Box<Self>);
}

pub struct AttachedSource {
    pub source: Box<dyn Source>,
    /// Already measured once, so that the first status is right.
    pub lag: watch::Receiver<Lag>,
    /// With this many events handed over and unfinished, no more are taken until some finish.
    pub unacked_max: u64,
}
