//! What is remembered for people: the tries of events, each subscription's timeline, and the audit.
//!
//! Attempts, samples and incidents go to a bounded store that delivery never waits for. Audit entries are durable.

mod attempt;
mod audit;
mod cleared;
mod ending;
mod notes;
mod room;
mod sample;
mod timeline;

pub use attempt::{Attempt, AttemptOutcome, AttemptQuery, Sequel};
pub use audit::{AUDIT_RETENTION, Action, Actor, AuditEntry, AuditQuery, SettingsChange};
pub use cleared::{ClearedFinding, ClearedFindings, identity as finding_identity};
pub use ending::{InferredEnd, ending_by_record};
pub use notes::{Incident, IncidentKind, NOTES_MAX, Note, NoteKind};
pub use room::{QueueRoom, fair_cap, file_limit};
pub use sample::{Counts, Level, Reading, Sample, Sampler};
pub use timeline::{Gap, Point, Run, Timeline, TimelineBuilder};

use crate::time::Timestamp;

/// A span of time that includes both its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Period {
    /// An end that is not given is open. The error says that the ends are the wrong way round.
    pub fn new(since: Option<Timestamp>, until: Option<Timestamp>) -> Result<Self, String> {
        let (since, until) = (since.unwrap_or(Timestamp::MIN), until.unwrap_or(Timestamp::MAX));
        if since > until {
            Err(format!("since ({since}) is later than until ({until})"))
        } else {
            Ok(Self { since, until })
        }
    }

    pub fn contains(self, time: Timestamp) -> bool {
        (self.since..=self.until).contains(&time)
    }
}
