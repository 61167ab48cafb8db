//! Which dead letters or events an action takes.

use serde::{Deserialize, Serialize};

use super::groups::{GroupId, VARIES};
use crate::cause::Cause;
use crate::event::{Event, EventId};
use crate::feed::DeadLetter;
use crate::filter::Filter;
use crate::history::Period;
use crate::time::Timestamp;

/// Which dead letters or events to take. Every field that is set must hold; the default takes all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Selection {
    /// An empty list selects nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ids: Option<Vec<EventId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Text within a dead letter's error, in any letter case. `<n>` stands for any text, as it does in a summary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// The HTTP status of the target's last answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The id of a group in a summary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Inclusive. For a dead letter the time of its failure, and for a replay that of publishing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// Inclusive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// CEL, as in a subscription's `filter`. An event on which it fails is not selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
}

impl Selection {
    /// The events with these ids.
    pub fn ids(ids: impl IntoIterator<Item = impl Into<EventId>>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    /// What failed, or was published, at or after this time.
    pub fn since(time: Timestamp) -> Self {
        Self { since: Some(time), ..Self::default() }
    }

    /// The dead letters whose error holds this text.
    pub fn error(text: impl Into<String>) -> Self {
        Self { error: Some(text.into()), ..Self::default() }
    }

    /// `Err` says why this cannot choose the events of a search.
    #[doc(hidden)]
    pub fn check_for_search(&self) -> Result<(), String> {
        let Self { key, since, until, filter, .. } = self.clone();
        let is_search = *self == Self { key, since, until, filter, ..Self::default() };
        if is_search { Ok(()) } else { Err("a search takes only key, since, until and filter".into()) }
    }

    /// `Err` says why this cannot choose the events of a replay.
    #[doc(hidden)]
    pub fn check_for_replay(&self) -> Result<(), String> {
        let of_failures = [
            ("error", self.error.is_some()),
            ("cause", self.cause.is_some()),
            ("status", self.status.is_some()),
            ("group", self.group.is_some()),
        ];
        match of_failures.into_iter().find(|(_, is_set)| *is_set) {
            Some((field, _)) => Err(format!("{field} selects dead letters, which a replay leaves alone; redrive them")),
            None if self.since.is_none() && self.ids.is_none() => Err("a replay needs since or ids".into()),
            None => Ok(()),
        }
    }
}

/// A checked [`Selection`], but for its `ids`: those are looked up, not tested.
#[derive(Clone, Debug)]
pub struct Selector {
    key: Option<String>,
    /// In lower case.
    error: Option<String>,
    cause: Option<Cause>,
    status: Option<u16>,
    group: Option<GroupId>,
    period: Period,
    /// Left to the caller, since it can take long.
    pub filter: Option<Filter>,
}

impl Selector {
    /// The error names the field and the cause.
    pub fn new(selection: &Selection) -> Result<Self, String> {
        let Selection { ids: _, key, error, cause, status, group, since, until, filter } = selection;
        let period = Period::new(*since, *until)?;
        // Most likely an unset variable, which would select every letter.
        if error.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err("error cannot be blank; leave it out to select any error".into());
        }
        if let Some(status) = status.filter(|status| !(100..1000).contains(status)) {
            return Err(format!("status: {status} is not an HTTP status"));
        }
        let not_a_group = |_| "group must be the \"group\" of one of a summary's groups";
        Ok(Self {
            key: key.clone(),
            error: error.as_deref().map(str::to_lowercase),
            cause: *cause,
            status: *status,
            group: group.as_deref().map(str::parse).transpose().map_err(not_a_group)?,
            period,
            filter: filter.as_deref().map(Filter::compile).transpose().map_err(|why| format!("filter: {why}"))?,
        })
    }

    /// Whether a dead letter can be judged only with its event.
    pub fn needs_events(&self) -> bool {
        self.key.is_some() || self.filter.is_some()
    }

    /// Whether judging a dead letter takes time in proportion to its error's length.
    pub fn reads_errors(&self) -> bool {
        self.error.is_some() || self.group.is_some()
    }

    pub fn takes_letter(&self, letter: &DeadLetter) -> bool {
        self.period.contains(letter.failed_at)
            && self.takes_key(&letter.event)
            && self.cause.is_none_or(|cause| letter.cause == Some(cause))
            && self.status.is_none_or(|status| letter.status == Some(status))
            && self.error.as_ref().is_none_or(|wanted| holds(&letter.error.to_lowercase(), wanted))
            && self.group.is_none_or(|group| GroupId::of(letter) == group)
    }

    pub fn takes_event(&self, event: &Event) -> bool {
        self.period.contains(event.published_at) && self.takes_key(event)
    }

    /// Takes nothing later than this.
    pub fn end_by(&mut self, time: Timestamp) {
        self.period.until = self.period.until.min(time);
    }

    pub fn is_after_range(&self, event: &Event) -> bool {
        event.published_at > self.period.until
    }

    fn takes_key(&self, event: &Event) -> bool {
        self.key.as_deref().is_none_or(|key| event.key.as_deref() == Some(key))
    }
}

fn holds(text: &str, wanted: &str) -> bool {
    wanted.split(VARIES).try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::NewEvent;

    fn letter() -> DeadLetter {
        let event = NewEvent::new("{}").with_key("A").stored("e".into(), 0, Timestamp::from_seconds(1));
        DeadLetter::from_text(event.into(), 1, "HTTP 422: Ungültige Order 17".into(), Timestamp::from_seconds(10))
    }

    fn selector(json: serde_json::Value) -> Result<Selector, String> {
        Selector::new(&serde_json::from_value(json).unwrap())
    }

    #[test]
    fn every_field_that_is_set_must_hold() {
        use serde_json::json;
        let (at, group) = (Timestamp::from_seconds, GroupId::of(&letter()).to_string());
        let cases = [
            (json!({}), true),
            (json!({"key": "A", "cause": "status", "status": 422, "group": group}), true),
            (json!({"since": at(10), "until": at(10)}), true),
            (json!({"error": "UNGÜLTIGE order"}), true),
            (json!({"error": "HTTP 422: Ungültige Order <n>"}), true),
            (json!({"error": "Order <n> HTTP"}), false),
            (json!({"key": "a"}), false),
            (json!({"key": "A", "status": 500}), false),
            (json!({"cause": "timeout"}), false),
            (json!({"group": "0123456789abcdef"}), false),
            (json!({"since": at(11)}), false),
            (json!({"until": at(9)}), false),
        ];
        for (selection, is_taken) in cases {
            assert_eq!(selector(selection.clone()).unwrap().takes_letter(&letter()), is_taken, "{selection}");
        }
        assert!(selector(json!({"until": at(1)})).unwrap().takes_event(&letter().event));
    }

    #[test]
    fn a_wrong_selection_is_refused_with_its_field() {
        use serde_json::json;
        let cases = [
            (json!({"since": Timestamp::MAX, "until": Timestamp::MIN}), "later than until"),
            (json!({"error": " "}), "error cannot be blank"),
            (json!({"status": 42}), "status: 42"),
            (json!({"group": "7"}), "group must be"),
            (json!({"filter": "data.n >"}), "filter: at line 1"),
        ];
        for (selection, cause) in cases {
            assert!(selector(selection).unwrap_err().contains(cause), "{cause}");
        }
        assert!(Selection::default().check_for_replay().unwrap_err().contains("since or ids"));
        assert!(Selection::error("500").check_for_replay().unwrap_err().starts_with("error selects dead letters"));
    }
}
