//! The changes to a subscription's account that scripts discover, and note for the owner to enter.

use forebay_core::ledger::{Loss, LossReason};
use serde::Deserialize;

use super::ids::{EntryId, Suffix};
use super::link::from_json;
use crate::broker::Account;
use crate::{Result, clock};

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Note {
    /// Where the ids at its ends are not known, those around it are.
    Lost {
        count: u64,
        suffix: Suffix,
        first: Option<EntryId>,
        last: Option<EntryId>,
        #[serde(default)]
        after: EntryId,
        #[serde(default)]
        before: EntryId,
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

pub fn enter(account: &mut Account, topic: &str, note: &str) -> Result<()> {
    let tally = &mut account.tally;
    match from_json(note)? {
        Note::Lost { count, suffix, first, last, after, before } => {
            let first_id = suffix.event_id(first.unwrap_or(after.successor()));
            let last_id = last.map_or_else(|| suffix.event_id(before.bound_before()), |last| suffix.event_id(last));
            let (topic, reason) = (topic.into(), LossReason::Trimmed);
            account.lose(Loss { topic, reason, count, first_id, last_id, at: clock::now() });
        }
        Note::Skipped { count } => tally.skipped += count,
        Note::Redriven { count } => tally.dead = tally.dead.saturating_sub(count),
        Note::Purged { count } => {
            tally.dead = tally.dead.saturating_sub(count);
            tally.discarded += count;
        }
    }
    Ok(())
}
