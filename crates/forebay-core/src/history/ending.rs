//! What can truthfully be said of a finished event whose back end kept no record of how it ended.

use super::{Attempt, AttemptOutcome, Sequel};
use crate::ledger::Ledger;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InferredEnd {
    Acked,
    Filtered,
    Discarded,
    Unknown,
}

impl InferredEnd {
    /// The event's state in a trace.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Acked => "acked",
            Self::Filtered => "filtered",
            Self::Discarded => "discarded",
            Self::Unknown => "finished",
        }
    }
}

/// What the event's last recorded try, or its feed's ledger, settles. `delivered` is what the back end lets one say of
/// an event that was not filtered. With `None`, only the filter that the event met can tell.
pub fn ending_by_record(
    last_try: Option<&Attempt>,
    ledger: Option<&Ledger>,
    delivered: InferredEnd,
) -> Option<InferredEnd> {
    match (last_try, ledger.filter(|ledger| ledger.exact)) {
        (Some(last), _) if last.outcome == AttemptOutcome::Acked => Some(InferredEnd::Acked),
        (Some(last), _) if last.then == Some(Sequel::Discarded) => Some(InferredEnd::Discarded),
        (_, Some(ledger)) if ledger.filtered == 0 => Some(delivered),
        (_, Some(ledger)) if ledger.filtered == ledger.received - ledger.backlog() => Some(InferredEnd::Filtered),
        _ => None,
    }
}
