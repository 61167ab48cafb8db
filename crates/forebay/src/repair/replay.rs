//! Reading the events of one topic that a replay takes: those that its selection and the subscription's own filter
//! accept, and that the subscription has finished other than as dead letters.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;

use forebay_backend::{Browse, Finished, PAGE_BYTES_MAX, RepairStep, clock};
use forebay_core::event::{Event, EventId};
use forebay_core::repair::{EXCLUDED_MAX, Remaining, RemainingEvents, Selection, Selector};
use forebay_core::time::Timestamp;

use super::subject;
use crate::compute;
use crate::error::Result;
use crate::subscription::Subscription;
use crate::topic::Topic;

pub(super) const PAGE_EVENTS: usize = 1000;
/// Events fetched one by one before they are used.
const FETCH_EVENTS: usize = 100;

/// One feed's events, as a selection sees them.
pub(super) struct EventScan {
    pub subscription: Arc<Subscription>,
    pub topic: Arc<Topic>,
    pub selector: Selector,
}

impl EventScan {
    /// Those of the events that it selects and that the subscription's `match` and filter accept.
    pub async fn matching(&self, mut events: Vec<Arc<Event>>) -> Vec<Arc<Event>> {
        let (subject, config) = (subject(&self.subscription), self.subscription.config());
        events.retain(|event| config.settings().matches(event) && self.selector.takes_event(event));
        for filter in [&self.selector.filter, &config.settings().filter] {
            events = compute::accepted(subject, &self.topic.name, filter.as_ref(), events, Arc::clone).await;
        }
        events
    }

    pub async fn finished(&self, events: &[Arc<Event>]) -> Result<Vec<Finished>> {
        let ids: Vec<_> = events.iter().map(|event| event.id.clone()).collect();
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        self.subscription.with_feed(&self.topic, |feed| feed.finished(ids)).await
    }

    /// The matching events, each with whether it can be replayed now.
    async fn judge(&self, events: Vec<Arc<Event>>) -> Result<Vec<(Arc<Event>, bool)>> {
        let events = self.matching(events).await;
        let finished = self.finished(&events).await?;
        Ok(events.into_iter().zip(finished).map(|(event, finished)| (event, finished == Finished::Yes)).collect())
    }

    /// The page at `cursor`, which then moves on, or becomes `None` at the end of the range.
    pub async fn page(&self, cursor: &mut Option<String>) -> Result<Vec<Arc<Event>>> {
        let Some(after) = cursor.clone() else { return Ok(Vec::new()) };
        let page = self.topic.prepared().await?.browse(Browse::After(after), PAGE_EVENTS).await?;
        // Times need not rise from one event to the next, least of all across partitions.
        *cursor = page.next.filter(|_| !page.items.iter().all(|event| self.selector.is_after_range(event)));
        Ok(page.items)
    }

    /// Takes some ids off the front, and gives the events that the topic still has.
    async fn fetch(&self, ids: &mut VecDeque<EventId>) -> Result<Vec<Arc<Event>>> {
        let (topic, mut events, mut bytes) = (self.topic.prepared().await?, Vec::new(), 0);
        while events.len() < FETCH_EVENTS
            && bytes < PAGE_BYTES_MAX
            && let Some(id) = ids.pop_front()
        {
            events.extend(topic.event(&id).await?.inspect(|event| bytes += event.size()));
        }
        Ok(events)
    }

    /// Counts the events, and narrows `selection` and what it returns to just those.
    pub async fn count(&mut self, selection: &mut Selection) -> Result<(u64, RemainingEvents)> {
        match selection.ids.take() {
            Some(ids) => self.count_ids(ids).await,
            None => self.count_range(selection).await,
        }
    }

    async fn count_ids(&self, ids: Vec<EventId>) -> Result<(u64, RemainingEvents)> {
        let (mut ids, mut selected) = (VecDeque::from(ids), BTreeSet::new());
        while !ids.is_empty() {
            let judged = self.judge(self.fetch(&mut ids).await?).await?;
            let finished = judged.into_iter().filter(|(_, is_finished)| *is_finished);
            // In the order of publishing. The ids of events that share a time end in a rising number.
            selected.extend(finished.map(|(event, _)| (event.published_at, event.id.len(), event.id.clone())));
        }
        let queued: Vec<_> = selected.into_iter().map(|(.., id)| id).collect();
        Ok((queued.len() as u64, RemainingEvents { queued, ..RemainingEvents::default() }))
    }

    async fn count_range(&mut self, selection: &mut Selection) -> Result<(u64, RemainingEvents)> {
        let topic = self.topic.prepared().await?;
        // A broker's clock may be ahead of ours.
        self.selector.end_by(clock::now().max(topic.state().last_published_at.unwrap_or_default()));
        let mut cursor = Some(topic.cursor_at(selection.since.unwrap_or_default()).await?);
        let (mut count, mut remaining, mut latest) = (0, RemainingEvents::default(), Timestamp::MIN);
        // What follows the last selected event is never reached, and need not be remembered.
        let mut excluded_ahead = 0;
        while let Some(page_start) = cursor.clone() {
            if count == 0 {
                (remaining.after, remaining.excluded) = (Some(page_start), Vec::new());
            }
            for (event, is_finished) in self.judge(self.page(&mut cursor).await?).await? {
                if is_finished {
                    (count, latest, excluded_ahead) =
                        (count + 1, latest.max(event.published_at), remaining.excluded.len());
                } else if remaining.excluded.len() < EXCLUDED_MAX {
                    remaining.excluded.push(event.id.clone());
                }
            }
        }
        remaining.excluded.truncate(excluded_ahead);
        selection.until = Some(latest);
        self.selector.end_by(latest);
        Ok((count, remaining))
    }
}

/// The events that a replay has yet to take, in the topic's order.
pub(super) struct EventQueue {
    pub scan: EventScan,
    found: VecDeque<Arc<Event>>,
    /// These come after the `found`.
    queued: VecDeque<EventId>,
    after: Option<String>,
    excluded: Vec<EventId>,
}

impl EventQueue {
    pub fn new(scan: EventScan, RemainingEvents { queued, after, excluded }: RemainingEvents) -> Self {
        Self { scan, found: VecDeque::new(), queued: queued.into(), after, excluded }
    }

    pub fn needs_filling(&self) -> bool {
        self.found.is_empty() && (!self.queued.is_empty() || self.after.is_some())
    }

    pub async fn fill(&mut self) -> Result<()> {
        if !self.queued.is_empty() {
            self.found = self.scan.fetch(&mut self.queued).await?.into();
            return Ok(());
        }
        let judged = self.scan.judge(self.scan.page(&mut self.after).await?).await?;
        let excluded: HashSet<_> = self.excluded.iter().collect();
        let selected = judged.into_iter().filter(|(event, is_finished)| *is_finished && !excluded.contains(&event.id));
        self.found = selected.map(|(event, _)| event).collect();
        Ok(())
    }

    /// As many as one step may have, up to `max`.
    pub fn take(&mut self, max: u64) -> Vec<Arc<Event>> {
        let count = RepairStep::fitting(max, self.found.iter().map(|event| event.size()));
        self.found.drain(..count).collect()
    }

    pub fn remaining(&self) -> Remaining {
        let queued = self.found.iter().map(|event| &event.id).chain(&self.queued).cloned().collect();
        Remaining::Events(RemainingEvents { queued, after: self.after.clone(), excluded: self.excluded.clone() })
    }
}

/// The time from which the topic still has its events, if it has let go of some and that is later than `since`.
pub(crate) async fn kept_since(topic: &Topic, since: Timestamp) -> Result<Option<Timestamp>> {
    let topic = topic.prepared().await?;
    let state = topic.state();
    if state.published <= state.events || state.last_published_at.is_some_and(|last| last < since) {
        return Ok(None);
    }
    let oldest = topic.browse(Browse::FromStart, 1).await?.items.pop();
    Ok(Some(oldest.map_or_else(clock::now, |event| event.published_at)).filter(|oldest| *oldest > since))
}
