//! The count of calls that Forebay has turned away, in bounded space.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::time::Timestamp;

/// Callers choose the names, so the table has a limit. Old rows make room first, and then single refusals.
const ROWS_MAX: usize = 256;
const RECENT: Duration = Duration::from_secs(600);
const DETAIL_CHARS_MAX: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// Its subject is a topic.
    Producer,
    /// Its subject is a subscription.
    Consumer,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefusalReason {
    TooLarge,
    /// The topic's schema, or something that the topic cannot give.
    Invalid,
    Malformed,
    /// There is no such topic or subscription.
    Unknown,
    /// This subscription's backlog is at its blocking bound.
    Blocked(String),
    /// The disk or the broker has no room.
    Full,
    Unavailable,
    /// The token is missing or wrong or lacks the scope, or the caller is otherwise not let in.
    Token,
    /// A webhook's signature is missing, wrong or stale.
    Signature,
    Expired,
    /// The call does not suit the subscription, such as a pull on one that pushes.
    Conflict,
    /// The idempotency key was known, so the publish succeeded and stored nothing.
    Duplicate,
}

/// The refusals of one subject for one reason.
#[derive(Clone, Debug, PartialEq)]
pub struct RefusalView {
    pub party: Party,
    pub subject: Arc<str>,
    pub reason: RefusalReason,
    pub count: u64,
    pub last_at: Timestamp,
    /// What the last caller was told, which may quote an event. For a duplicate, its key if that is known.
    pub detail: Arc<str>,
}

#[derive(Debug, Default)]
pub struct Refusals(BTreeMap<(Party, Arc<str>, RefusalReason), RefusalView>);

impl Refusals {
    pub fn note(
        &mut self,
        now: Timestamp,
        party: Party,
        subject: &str,
        reason: RefusalReason,
        detail: &str,
        count: u64,
    ) {
        let key = (party, Arc::<str>::from(subject), reason.clone());
        let before = self.0.get(&key).map(|row| row.count);
        if before.is_none() && self.0.len() >= ROWS_MAX {
            let worth = |row: &RefusalView| {
                let is_recent = now.since(row.last_at) < RECENT;
                (is_recent, is_recent && row.count > 1, row.last_at)
            };
            let stalest = self.0.iter().min_by_key(|(_, row)| worth(row)).map(|(key, _)| key.clone());
            stalest.and_then(|key| self.0.remove(&key));
        }
        let detail = detail.char_indices().nth(DETAIL_CHARS_MAX).map_or(detail, |(end, _)| &detail[..end]).into();
        let (subject, count) = (key.1.clone(), before.unwrap_or(0).saturating_add(count));
        self.0.insert(key, RefusalView { party, subject, reason, count, last_at: now, detail });
    }

    pub fn views(&self) -> Vec<RefusalView> {
        self.0.values().cloned().collect()
    }
}
