//! Finding a topic's events by key, time and filter.

use std::sync::Arc;

use forebay_core::capability::Capability;
use forebay_core::repair::Selector;

use super::{Forebay, check_limit};
use crate::compute::{self, Subject};
use crate::{Browse, Error, Event, Page, Result, Selection, repair};

/// One page looks through at most this many of the back end's own pages, each of at most so many events.
const SCANS_MAX: usize = 20;
const SCAN_EVENTS_MAX: usize = 2000;

impl Forebay {
    /// Lists the topic's events that the selection's `key`, `since`, `until` and `filter` take, oldest first.
    ///
    /// A page looks through a bounded amount, so it may be empty and still have a `next`, which continues it as `after`.
    pub async fn search(
        &self,
        name: &str,
        selection: &Selection,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<Arc<Event>>> {
        check_limit("limit", limit)?;
        let topic = self.parts.topics.get(name)?;
        topic.require(Capability::Browse)?;
        selection.check_for_search().map_err(Error::Refused)?;
        let subject = Subject::new("search", name);
        let (selector, log) = (repair::selector(subject, selection).await?, topic.prepared().await?);
        let mut from = match (after, selection.since) {
            (Some(after), _) => Browse::After(after.into()),
            (None, Some(since)) => Browse::After(log.cursor_at(since).await?),
            (None, None) => Browse::FromStart,
        };
        let (mut found, mut size) = (Vec::new(), limit.min(SCAN_EVENTS_MAX));
        let mut scans = 0;
        loop {
            let scanned = log.scan(from.clone(), selection.key.as_deref(), size).await?;
            let is_past_range =
                !scanned.items.is_empty() && scanned.items.iter().all(|event| selector.is_after_range(event));
            let taken = positions_taken(subject, name, &selector, &scanned.items).await;
            // A page can end only where one of the back end's does, so that is asked for a shorter one.
            if let Some(first_too_many) = taken.get(limit - found.len()) {
                size = *first_too_many;
                continue;
            }
            found.extend(taken.into_iter().map(|position| scanned.items[position].clone()));
            scans += 1;
            // An empty scan that has a `next` has been through all that one page may of the key index.
            let is_done =
                found.len() == limit || scans == SCANS_MAX || scanned.items.is_empty() || has_many_bytes(&found);
            match scanned.next.filter(|_| !is_past_range) {
                Some(next) if !is_done => (from, size) = (Browse::After(next), SCAN_EVENTS_MAX),
                next => return Ok(Page { items: found, next }),
            }
        }
    }
}

/// An event on which the filter fails is not taken.
async fn positions_taken(subject: Subject, topic: &str, selector: &Selector, events: &[Arc<Event>]) -> Vec<usize> {
    let positions: Vec<_> = (0..events.len()).filter(|position| selector.takes_event(&events[*position])).collect();
    compute::accepted(subject, topic, selector.filter.as_ref(), positions, |position| events[*position].clone()).await
}

fn has_many_bytes(events: &[Arc<Event>]) -> bool {
    events.iter().map(|event| event.size()).sum::<u64>() >= forebay_backend::PAGE_BYTES_MAX / 8
}
