//! A subscription's dead letters: a queue that is read without being consumed.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use forebay_core::event::Event;
use forebay_core::feed::DeadLetter;
use forebay_core::repair::LetterKey;
use lapin::message::Delivery;
use lapin::types::ShortString;

use super::connection::BLOCKED;
use super::message::{self, Outgoing};
use super::publish::Route;
use super::scan::Scan;
use super::shared::Shared;
use crate::repair::no_event;
use crate::{Error, LetterPage, LetterQuery, PAGE_BYTES_MAX, Result, StoredLetter};

pub struct DeadLetterQueue {
    broker: Arc<Shared>,
    queue: ShortString,
    /// How many letters at the head have been read before, if that is known. A quorum queue may have taken those
    /// back in another order, so each listing reads past them.
    already_read: Option<usize>,
}

impl DeadLetterQueue {
    pub fn new(broker: Arc<Shared>, queue: ShortString) -> Self {
        Self { broker, queue, already_read: None }
    }

    /// Returns the letters that the queue refuses, as it does at a length limit from a policy, or during an alarm.
    pub async fn append(&self, letters: &[&DeadLetter]) -> Result<Vec<(usize, Error)>> {
        // To fail the feed instead would lose the counts that wait for the alarm's end.
        if self.broker.publisher.connections.is_blocked() {
            return Ok((0..letters.len()).map(|index| (index, Error::Unavailable(BLOCKED.into()))).collect());
        }
        let messages = letters.iter().copied().map(Outgoing::letter).collect();
        let mut outcome = self.broker.publisher.publish(Route::Queue(&self.queue), messages).await?;
        let refused = std::mem::take(&mut outcome.rejected);
        outcome.check_stored(&self.queue)?;
        let error = || Error::Full(format!("RabbitMQ's queue {} has no room for a dead letter", self.queue));
        Ok(refused.into_iter().map(|index| (index, error())).collect())
    }

    /// Shows letters to `visit` until it says that it has enough, and no earlier letter can follow.
    async fn read(&mut self, mut visit: impl FnMut(Delivery) -> Result<bool>) -> Result<Scan> {
        let (mut scan, mut count) = (Scan::start(&self.broker.consuming, &self.queue).await?, 0);
        let already_read = self.already_read.take();
        while let Some(delivery) = scan.next().await? {
            count += 1;
            let in_order = already_read.map_or(!delivery.redelivered, |already_read| count >= already_read);
            if visit(delivery)? && in_order && scan.is_between_batches() {
                break;
            }
        }
        self.already_read = Some(count);
        Ok(scan)
    }

    pub async fn page(&mut self, query: &LetterQuery) -> Result<LetterPage> {
        let mut page: BTreeMap<(LetterKey, u64), StoredLetter> = BTreeMap::new();
        // The first letter that did not fit.
        let (mut bytes, mut beyond) = (0, None);
        let scan = self.read(|delivery| {
            let tag = delivery.delivery_tag;
            let (key, letter) = message::read_letter(delivery);
            if let Some(stored) = query.take(key, letter).filter(|_| beyond.is_none_or(|beyond| key < beyond)) {
                bytes += stored.bytes();
                page.insert((key, tag), stored);
            }
            while page.len() > 1 && (page.len() > query.limit || bytes > PAGE_BYTES_MAX) {
                let Some(((key, _), stored)) = page.pop_last() else { break };
                bytes -= stored.bytes();
                beyond = Some(key);
            }
            Ok(beyond.is_some())
        });
        scan.await?.finish().await?;
        Ok(LetterPage { letters: page.into_values().collect(), has_more: beyond.is_some() })
    }

    pub async fn find(&mut self, id: &str) -> Result<Option<DeadLetter>> {
        let mut found = None;
        let scan = self.read(|delivery| {
            let (_, letter) = message::read_letter(delivery);
            if letter.event.id == id {
                found = Some(letter);
            }
            Ok(found.is_some())
        });
        scan.await?.finish().await?;
        Ok(found)
    }

    /// Reads only as far as the last of these letters, and gives their tags and events in order.
    async fn take(&mut self, keys: &[LetterKey], with_events: bool) -> Result<(Scan, Vec<(u64, Arc<Event>)>)> {
        let (mut missing, mut found): (HashSet<_>, _) = (keys.iter().copied().collect(), BTreeMap::new());
        let (mut scan, mut count) = (Scan::start(&self.broker.consuming, &self.queue).await?, 0);
        let already_read = self.already_read.take();
        while !(missing.is_empty() && scan.is_between_batches())
            && let Some(delivery) = scan.next().await?
        {
            count += 1;
            let (tag, (key, letter)) = (delivery.delivery_tag, message::read_letter(delivery));
            if missing.remove(&key) {
                found.insert(key, (tag, if with_events { letter.event } else { no_event() }));
            }
        }
        self.already_read = already_read.map(|already_read| already_read.max(count) - found.len());
        Ok((scan, found.into_values().collect()))
    }

    /// Moves letters to the back of the queue `to`, oldest first, each as `replacement` if there is one. Those
    /// that it has no room for stay dead letters.
    pub async fn redrive(&mut self, keys: &[LetterKey], replacement: Option<&Event>, to: &ShortString) -> Result<u64> {
        let (scan, mut letters) = self.take(keys, true).await?;
        let redriven =
            |(_, event): &(u64, Arc<Event>)| Outgoing::redriven(replacement.unwrap_or(event), message::stamp());
        if !letters.is_empty() {
            let messages = letters.iter().map(redriven).collect();
            let mut outcome = self.broker.publisher.publish(Route::Queue(to), messages).await?;
            if (1..letters.len()).contains(&outcome.rejected.len()) {
                outcome.rejected.drain(..).rev().for_each(|index| drop(letters.remove(index)));
                self.already_read = None;
            }
            outcome.check_stored(to)?;
        }
        remove(scan, letters).await
    }

    pub async fn purge(&mut self, keys: &[LetterKey]) -> Result<u64> {
        let (scan, letters) = self.take(keys, false).await?;
        remove(scan, letters).await
    }
}

async fn remove(scan: Scan, letters: Vec<(u64, Arc<Event>)>) -> Result<u64> {
    let count = letters.len() as u64;
    scan.acknowledge(letters.into_iter().map(|(tag, _)| tag)).await?;
    scan.finish().await?;
    Ok(count)
}
