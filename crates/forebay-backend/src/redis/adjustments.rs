//! Changes to a subscription's totals that a script found or made. They wait in a list until the owner applies them.

use forebay_core::event::EventId;
use forebay_core::ledger::{Loss, LossReason};
use serde::Deserialize;

use super::connection::from_json;
use super::ids::{EntryId, Naming, Suffix};
use crate::broker::Totals;
use crate::{Result, clock};

/// The end of a range of which nothing is known, as `XRANGE` takes it.
const UNBOUNDED: &str = "+";

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Adjustment {
    /// Where the ids at its ends are not known, those around it are.
    Lost {
        count: u64,
        suffix: Suffix,
        first: Option<EntryId>,
        last: Option<EntryId>,
        #[serde(default)]
        after: EntryId,
        before: Option<EntryId>,
    },
    Skipped {
        count: u64,
    },
    Redriven {
        count: u64,
    },
    Purged {
        count: u64,
    },
}

pub fn apply(totals: &mut Totals, topic: &str, naming: &Naming, adjustment: &str) -> Result<()> {
    let tally = &mut totals.tally;
    match from_json(adjustment)? {
        Adjustment::Lost { count, suffix, first, last, after, before } => {
            let named = |entry: Option<EntryId>| entry.map(|entry| naming.event_id(entry, &suffix));
            let first_id = named(first).unwrap_or_else(|| suffix.plain_id(after.successor()));
            let bound = || suffix.plain_id(before.map_or(UNBOUNDED.into(), EntryId::bound_before));
            totals.lose(trimmed(topic, count, first_id, named(last).unwrap_or_else(bound)));
        }
        Adjustment::Skipped { count } => tally.skipped += count,
        Adjustment::Redriven { count } => tally.dead = tally.dead.saturating_sub(count),
        Adjustment::Purged { count } => {
            tally.dead = tally.dead.saturating_sub(count);
            tally.discarded += count;
        }
    }
    Ok(())
}

/// After Redis has lost data: dead letters that are gone count as lost, and purged ones that are back count again.
pub fn recount_letters(totals: &mut Totals, topic: &str, letters: u64) {
    let gone = std::mem::replace(&mut totals.tally.dead, letters).saturating_sub(letters);
    if gone > 0 {
        totals.lose(trimmed(topic, gone, Suffix::BASE.plain_id(EntryId::default().successor()), UNBOUNDED.into()));
    }
}

fn trimmed(topic: &str, count: u64, first_id: EventId, last_id: EventId) -> Loss {
    Loss { topic: topic.into(), reason: LossReason::Trimmed, count, first_id, last_id, at: clock::now() }
}
