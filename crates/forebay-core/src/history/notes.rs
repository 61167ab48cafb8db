//! What happened beside the counts, and how a timeline words it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AuditEntry, Run, finding_identity};
use crate::diagnosis::words::{counted, span};
use crate::diagnosis::{Finding, FindingChange};
use crate::time::Timestamp;

/// The most notes in one timeline.
pub const NOTES_MAX: usize = 1000;

/// Something that is kept in the history beside attempts and samples. It is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub at: Timestamp,
    /// A subscription, a topic or a back end; empty for the whole server.
    pub subject: String,
    pub kind: IncidentKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IncidentKind {
    /// `redacted` is the finding's own, which its JSON leaves out.
    Finding { change: Box<FindingChange>, redacted: Option<Box<[String; 3]>> },
    /// So many records could not be written.
    Dropped(u64),
    /// The history's file was damaged or had gone, and a new one was begun.
    FileLost,
}

impl Incident {
    pub fn finding(at: Timestamp, change: &FindingChange) -> Self {
        let kind =
            IncidentKind::Finding { change: Box::new(change.clone()), redacted: change.finding.redacted.clone() };
        Self { at, subject: change.finding.subject.clone(), kind }
    }

    /// Keeps the first of each raise or clear that several servers recorded. Oldest first.
    pub fn drop_repeats(incidents: &mut Vec<Self>) {
        let mut states = std::collections::HashMap::new();
        incidents.retain(|incident| {
            let IncidentKind::Finding { change, .. } = &incident.kind else { return true };
            let state = change.active.then_some(change.finding.severity);
            states.insert(finding_identity(&change.finding), state) != Some(state)
        });
    }

    /// The raise or clear that it is, if it is one.
    pub fn finding_change(&self) -> Option<FindingChange> {
        let IncidentKind::Finding { change, redacted } = &self.kind else { return None };
        let finding = Finding { redacted: redacted.clone(), ..change.finding.clone() };
        Some(FindingChange { finding, active: change.active })
    }
}

/// Something that happened at one moment of a timeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Note {
    pub at: Timestamp,
    pub kind: NoteKind,
    pub text: String,
    /// The text without what comes from events, where that differs.
    #[serde(skip)]
    redacted: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoteKind {
    /// A finding was raised.
    Raised,
    Cleared,
    /// An entry of the audit.
    Audit,
    Restart,
    /// Some of the history is missing.
    Dropped,
}

impl Note {
    fn new(at: Timestamp, kind: NoteKind, text: String) -> Self {
        Self { at, kind, text, redacted: None }
    }

    #[doc(hidden)]
    pub fn of_audit(entry: &AuditEntry) -> Self {
        Self::new(entry.at, NoteKind::Audit, entry.text.clone())
    }

    /// As the timeline of `subscription` has it.
    #[doc(hidden)]
    pub fn of_incident(incident: &Incident, subscription: &str) -> Self {
        let note = |kind, text| Self::new(incident.at, kind, text);
        match &incident.kind {
            IncidentKind::Finding { change, redacted } => {
                let Finding { code, subject, what, why, since, .. } = &change.finding;
                let name = if subject == subscription { code.clone() } else { format!("{code} on {subject}") };
                if !change.active {
                    return note(
                        NoteKind::Cleared,
                        format!("{name} cleared after {}.", span(incident.at.since(*since))),
                    );
                }
                let redacted = redacted.as_deref().map(|[what, why, _]| format!("{name}: {what} {why}"));
                // Another subscription may have the name of one of this one's topics, and its events are not ours to show.
                let shown = redacted.clone().filter(|_| subject != subscription);
                Self { redacted, ..note(NoteKind::Raised, shown.unwrap_or_else(|| format!("{name}: {what} {why}"))) }
            }
            IncidentKind::Dropped(count) => {
                let records = counted(*count, "record");
                note(
                    NoteKind::Dropped,
                    format!("The history dropped {records} that it could not write; no event was affected."),
                )
            }
            IncidentKind::FileLost => note(
                NoteKind::Dropped,
                "The history's file was damaged or had gone, so earlier records are missing.".into(),
            ),
        }
    }

    pub(super) fn restart(earlier: &Run, later: &Run) -> Self {
        let down = span(later.started_at.since(earlier.last_seen_at));
        let text = match earlier.has_stopped {
            true => format!("The server restarted, {down} after it was stopped."),
            false => format!("The server restarted after a crash, {down} after it was last known to run."),
        };
        Self::new(later.started_at, NoteKind::Restart, text)
    }

    pub(super) fn redact(&mut self) {
        if let Some(text) = self.redacted.take() {
            self.text = text;
        }
    }
}
