//! Reading the dead letters of one feed that a selection takes, a page at a time.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use forebay_backend::{LetterPage, LetterQuery, LetterReader, RepairStep, StoredLetter};
use forebay_core::event::EventId;
use forebay_core::repair::{Groups, LetterKey, Remaining, SMALL_REPAIR, Selection, Selector};

use super::{selector, subject, take_step};
use crate::compute;
use crate::error::Result;
use crate::subscription::Subscription;
use crate::topic::Topic;

const PAGE_LETTERS: usize = 10_000;

pub(crate) struct LetterScan {
    pub(super) subscription: Arc<Subscription>,
    pub(super) topic: Arc<Topic>,
    selector: Arc<Selector>,
    query: LetterQuery,
    through: Option<LetterKey>,
    /// Once it is known, where the back end has one.
    reader: Option<Arc<dyn LetterReader>>,
    is_done: bool,
    spared: Vec<Spared>,
}

/// The letters that a running redrive has yet to take.
struct Spared {
    after: Option<LetterKey>,
    through: LetterKey,
    ids: Option<HashSet<EventId>>,
    selector: Selector,
}

impl LetterScan {
    /// The letters come without their events, unless the selection needs those.
    pub fn new(
        subscription: &Arc<Subscription>,
        topic: &Arc<Topic>,
        selection: &Selection,
        selector: &Selector,
    ) -> Self {
        let ids = selection.ids.as_ref().map(|ids| Arc::new(ids.iter().cloned().collect()));
        Self {
            subscription: subscription.clone(),
            topic: topic.clone(),
            selector: Arc::new(selector.clone()),
            query: LetterQuery { after: None, ids, limit: PAGE_LETTERS, needs_events: selector.needs_events() },
            through: None,
            reader: None,
            is_done: selection.ids.as_ref().is_some_and(Vec::is_empty),
            spared: Vec::new(),
        }
    }

    /// Leaves out the letters that a running redrive has selected, since its caller was told that they are redriven.
    pub async fn sparing_redrives(mut self) -> Result<Self> {
        for repair in self.subscription.repairs().and_then(|list| list.of(&self.topic.name)).unwrap_or_default().iter()
        {
            let Remaining::Letters { after, through } = repair.remaining else { continue };
            let selector = selector(subject(&self.subscription), &repair.selection).await?;
            self.query.needs_events |= selector.needs_events();
            let ids = repair.selection.ids.as_ref().map(|ids| ids.iter().cloned().collect());
            self.spared.push(Spared { after, through, ids, selector });
        }
        Ok(self)
    }

    pub fn within(mut self, after: Option<LetterKey>, through: Option<LetterKey>) -> Self {
        (self.query.after, self.through) = (after, through);
        self
    }

    /// The first page has at most `wanted` letters. Later ones grow, in case few of them are selected.
    pub fn with_events(mut self, wanted: usize) -> Self {
        (self.query.needs_events, self.query.limit) = (true, wanted);
        self
    }

    /// The selected letters of the next page, which may be none; `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<StoredLetter>>> {
        if self.is_done {
            return Ok(None);
        }
        let LetterPage { mut letters, has_more } = self.read().await?;
        self.query.after = letters.last().map(|last| last.key);
        self.query.limit = (4 * self.query.limit).min(PAGE_LETTERS);
        let through = self.through.unwrap_or(LetterKey(u64::MAX, u64::MAX));
        self.is_done = !has_more || self.query.after.is_none_or(|last| last >= through);

        let (subject, selector) = (subject(&self.subscription), self.selector.clone());
        let bytes = if selector.reads_errors() { error_bytes(&letters) } else { letters.len() };
        let selecting = compute::run(subject, bytes, move || {
            letters.retain(|stored| stored.key <= through && selector.takes_letter(&stored.letter));
            letters
        });
        let (letters, filter) = (selecting.await, self.selector.filter.as_ref());
        let mut letters =
            compute::accepted(subject, &self.topic.name, filter, letters, |stored| stored.letter.event.clone()).await;
        for Spared { after, through, ids, selector } in &self.spared {
            let is_due = |StoredLetter { key, letter, .. }: &&StoredLetter| {
                let has_id = ids.as_ref().is_none_or(|ids| ids.contains(&letter.event.id));
                Some(*key) > *after && key <= through && has_id && selector.takes_letter(letter)
            };
            let due = letters.iter().filter(is_due).map(|stored| (stored.key, stored.letter.event.clone()));
            let (due, filter) = (Vec::from_iter(due), selector.filter.as_ref());
            let due = compute::accepted(subject, &self.topic.name, filter, due, |(_, event)| event.clone());
            let due: HashSet<_> = due.await.into_iter().map(|(key, _)| key).collect();
            letters.retain(|stored| !due.contains(&stored.key));
        }
        Ok(Some(letters))
    }

    async fn read(&mut self) -> Result<LetterPage> {
        let (subscription, query) = (&self.subscription, self.query.clone());
        if self.reader.is_none() {
            let asking =
                subscription.with_feed(&self.topic, |feed| Box::pin(std::future::ready(Ok(feed.letter_reader()))));
            self.reader = asking.await?;
        }
        match &self.reader {
            Some(reader) => Ok(reader.read(query).await?),
            None => subscription.with_feed(&self.topic, |feed| feed.dead_letters(query)).await,
        }
    }

    pub async fn add_to(mut self, mut groups: Groups) -> Result<Groups> {
        let mut page = self.next().await?;
        while let Some(letters) = page {
            let grouping = compute::run(subject(&self.subscription), error_bytes(&letters), move || {
                letters.iter().for_each(|stored| groups.add(&stored.letter));
                groups
            });
            // One page is grouped while the next is read.
            let (grouped, next) = tokio::join!(grouping, self.next());
            (groups, page) = (grouped, next?);
        }
        Ok(groups)
    }

    /// Counts the letters, and gives a queue of just those; `None` if there are none.
    pub async fn count(mut self) -> Result<Option<(u64, LetterQueue)>> {
        let (mut count, mut found, mut start, mut last) = (0, VecDeque::new(), None, None);
        let mut page_start = self.query.after;
        while let Some(letters) = self.next().await? {
            if count == 0 {
                start = page_start;
            }
            let room = SMALL_REPAIR as usize - found.len();
            found.extend(letters.iter().take(room).map(|stored| (stored.key, stored.size)));
            (count, last) = (count + letters.len() as u64, letters.last().map(|stored| stored.key).or(last));
            page_start = self.query.after;
        }
        let Some(through) = last else { return Ok(None) };
        self = self.within(found.back().map(|(key, _)| *key), last);
        self.is_done = count == found.len() as u64;
        Ok(Some((count, LetterQueue { scan: self, found, taken_through: start, through })))
    }
}

fn error_bytes(letters: &[StoredLetter]) -> usize {
    letters.iter().map(|stored| stored.letter.error.len() + 16).sum()
}

/// The letters that an action has yet to take, oldest first.
pub(crate) struct LetterQueue {
    scan: LetterScan,
    /// With their sizes.
    found: VecDeque<(LetterKey, u64)>,
    taken_through: Option<LetterKey>,
    through: LetterKey,
}

impl LetterQueue {
    pub(super) fn resume(scan: LetterScan, after: Option<LetterKey>, through: LetterKey) -> Self {
        Self { scan: scan.within(after, Some(through)), found: VecDeque::new(), taken_through: after, through }
    }

    pub(super) fn feed(&self) -> (&Arc<Subscription>, &Arc<Topic>) {
        (&self.scan.subscription, &self.scan.topic)
    }

    /// Whether it must read on before it has a letter to give, or knows that it has none.
    pub(super) fn needs_filling(&self) -> bool {
        self.found.is_empty() && !self.scan.is_done
    }

    pub(super) async fn fill(&mut self) -> Result<()> {
        self.found.extend(self.scan.next().await?.into_iter().flatten().map(|stored| (stored.key, stored.size)));
        Ok(())
    }

    /// As many as one step may have, up to `max`.
    pub(super) fn take(&mut self, max: u64) -> Vec<LetterKey> {
        let count = RepairStep::fitting(max, self.found.iter().map(|(_, size)| *size));
        let keys: Vec<_> = self.found.drain(..count).map(|(key, _)| key).collect();
        self.taken_through = keys.last().copied().or(self.taken_through);
        keys
    }

    pub(super) fn remaining(&self) -> Remaining {
        match self.found.is_empty() && self.scan.is_done {
            true => Remaining::Nothing,
            false => Remaining::Letters { after: self.taken_through, through: self.through },
        }
    }

    /// Counts those that were still there in `purged`, also if it fails part of the way.
    pub async fn purge(mut self, purged: &mut u64) -> Result<()> {
        while self.remaining() != Remaining::Nothing {
            if self.needs_filling() {
                self.fill().await?;
            } else {
                let step = RepairStep::Purge(self.take(u64::MAX));
                *purged += take_step(&self.scan.subscription, &self.scan.topic, step).await?;
            }
        }
        Ok(())
    }
}
