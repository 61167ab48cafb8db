//! What a subscription keeps in its journal.

use std::borrow::Cow;
use std::collections::HashMap;

use forebay_core::event::EventId;
use forebay_core::feed::Tries;
use forebay_core::repair::Repair;
use serde::{Deserialize, Serialize};

use super::ages::Ages;
use super::ids::{GivenIds, IdChanges};
use crate::broker::Totals;

/// A journal record: all the totals, and the tries and ids that changed. `None` removes an event's tries.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalEntry<'a> {
    #[serde(rename = "account")]
    pub totals: Cow<'a, Totals>,
    /// The events that the totals have yet to count.
    pub backlog: u64,
    #[serde(skip_serializing_if = "Ages::is_empty")]
    pub ages: Cow<'a, Ages>,
    pub tries: Vec<(EventId, Option<Tries>)>,
    /// Older releases' records have none.
    pub ids: Option<IdChanges>,
    /// All of them, if they have changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repairs: Option<Cow<'a, [Repair]>>,
    /// The broker may have removed events that the totals do not count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inexact: bool,
    /// The writer is reading a queue that may have a delivery limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub limited: bool,
}

/// What all the records come to.
#[derive(Default)]
pub struct SavedState {
    pub totals: Totals,
    pub backlog: u64,
    pub ages: Ages,
    pub tries: HashMap<EventId, Tries>,
    pub ids: GivenIds,
    pub has_ids: bool,
    pub repairs: Vec<Repair>,
    pub inexact: bool,
    pub limited: bool,
}

impl SavedState {
    pub fn of(entries: Vec<JournalEntry<'_>>) -> Self {
        let mut state = Self::default();
        for entry in entries {
            (state.totals, state.backlog, state.ages) =
                (entry.totals.into_owned(), entry.backlog, entry.ages.into_owned());
            (state.inexact, state.limited, state.has_ids) = (entry.inexact, entry.limited, entry.ids.is_some());
            state.ids.restore(entry.ids.unwrap_or_default());
            if let Some(repairs) = entry.repairs {
                state.repairs = repairs.into_owned();
            }
            for (id, tries) in entry.tries {
                match tries {
                    Some(tries) => state.tries.insert(id, tries),
                    None => state.tries.remove(&id),
                };
            }
        }
        state
    }
}
