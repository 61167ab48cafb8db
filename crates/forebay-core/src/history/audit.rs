//! Who did what.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::diagnosis::words::counted;
use crate::settings::Table;
use crate::settings::key::unknown;
use crate::time::Timestamp;

pub const AUDIT_RETENTION: Duration = Duration::from_secs(366 * 86_400);
/// A sentence gives this much of a value, and names this many keys. The detail has them whole.
const VALUE_CHARS_MAX: usize = 80;
const KEYS_NAMED_MAX: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// A topic or a subscription was created, changed or deleted.
    Change,
    Reload,
    Pause,
    Resume,
    Seek,
    Park,
    Replay,
    Redrive,
    Purge,
    /// A repair was stopped.
    Stop,
    Backup,
    Drain,
    /// A token was issued.
    Token,
    /// A signing secret was rotated.
    Rotate,
}

/// Who acts, as the audit names them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Actor {
    pub name: String,
    /// Where the request came from.
    pub address: Option<String>,
}

/// One thing that somebody did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct AuditEntry {
    pub at: Timestamp,
    /// The token's name; `anonymous` on a server without tokens, and `file` for the configuration file.
    pub actor: String,
    /// Where the request came from.
    #[schema(required)]
    pub address: Option<String>,
    pub action: Action,
    /// The topic or subscription; `null` for the whole server.
    #[schema(required)]
    pub subject: Option<String>,
    /// What was asked and done. A `change` has `kind`, and the `old` and `new` values of the keys that differ.
    #[schema(value_type = Object)]
    pub detail: Value,
    /// The entry as a sentence, which never quotes an event.
    pub text: String,
}

/// Which audit entries to list. All that is given must hold.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AuditQuery {
    pub subject: Option<String>,
    pub action: Option<Action>,
    pub actor: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// Only entries about one of these, or about the whole server.
    #[doc(hidden)]
    pub concerning: Option<Vec<String>>,
}

/// How settings differ, as they are shown: with secrets masked.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingsChange {
    /// `subscription`, `topic` or `server`.
    pub kind: &'static str,
    /// `None` if it was created.
    pub old: Option<Table>,
    /// `None` if it was deleted.
    pub new: Option<Table>,
}

impl Action {
    #[doc(hidden)]
    pub const ALL: [Self; 14] = [
        Self::Change,
        Self::Reload,
        Self::Pause,
        Self::Resume,
        Self::Seek,
        Self::Park,
        Self::Replay,
        Self::Redrive,
        Self::Purge,
        Self::Stop,
        Self::Backup,
        Self::Drain,
        Self::Token,
        Self::Rotate,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::Reload => "reload",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Seek => "seek",
            Self::Park => "park",
            Self::Replay => "replay",
            Self::Redrive => "redrive",
            Self::Purge => "purge",
            Self::Stop => "stop",
            Self::Backup => "backup",
            Self::Drain => "drain",
            Self::Token => "token",
            Self::Rotate => "rotate",
        }
    }
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let action = Self::ALL.into_iter().find(|action| action.as_str().eq_ignore_ascii_case(text));
        action.ok_or_else(|| unknown("action", text, Self::ALL.map(Self::as_str)))
    }
}

impl Actor {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), address: None }
    }

    pub fn with_address(mut self, address: impl Into<String>) -> Self {
        self.address = Some(address.into());
        self
    }
}

impl AuditQuery {
    /// Whether the entry is one that it asks for, on whichever page.
    #[doc(hidden)]
    pub fn matches(&self, entry: &AuditEntry) -> bool {
        let concerns = |names: &Vec<String>| entry.subject.as_ref().is_none_or(|subject| names.contains(subject));
        self.subject.as_ref().is_none_or(|subject| entry.subject.as_ref() == Some(subject))
            && self.concerning.as_ref().is_none_or(concerns)
            && self.action.is_none_or(|action| action == entry.action)
            && self.actor.as_ref().is_none_or(|actor| *actor == entry.actor)
            && self.since.is_none_or(|since| since <= entry.at)
            && self.until.is_none_or(|until| entry.at <= until)
    }
}

impl AuditEntry {
    #[doc(hidden)]
    pub fn new(at: Timestamp, actor: &Actor, action: Action, subject: Option<&str>, detail: Value) -> Self {
        let text = format!("{} {}.", actor.name, deed(action, subject.unwrap_or_default(), &detail));
        let Actor { name, address } = actor.clone();
        Self { at, actor: name, address, action, subject: subject.map(str::to_owned), detail, text }
    }
}

impl SettingsChange {
    /// Keeps the keys that differ, and those in `rewritten`: a secret that has changed looks the same. `None` if there
    /// are none.
    pub fn between(kind: &'static str, old: &Table, new: &Table, rewritten: &[&str]) -> Option<Self> {
        let value = |table: &Table, key: &str| table.get(key).cloned().unwrap_or_default();
        let differs = |key: &&String| value(old, key) != value(new, key) || rewritten.contains(&key.as_str());
        let keys: BTreeSet<&String> = old.keys().chain(new.keys()).filter(differs).collect();
        let [old, new] = [old, new].map(|table| keys.iter().map(|key| (key.to_string(), value(table, key))).collect());
        (!keys.is_empty()).then_some(Self { kind, old: Some(old), new: Some(new) })
    }

    pub fn detail(&self) -> Value {
        json!({"kind": self.kind, "old": self.old, "new": self.new})
    }
}

/// Of a selection it gives only the count: monitors read these sentences, and a selection may quote events.
fn deed(action: Action, subject: &str, detail: &Value) -> String {
    let taken = ["selected", "redriven", "purged", "replayed"].into_iter().find_map(|field| detail[field].as_u64());
    let some = |noun| taken.map_or_else(|| format!("{noun}s"), |count| counted(count, noun));
    let text = |field| detail[field].as_str().unwrap_or_default();
    match action {
        Action::Change if detail["old"].is_null() => format!("created the {} {subject}", text("kind")),
        Action::Change if detail["new"].is_null() => format!("deleted the {} {subject}", text("kind")),
        Action::Change => format!("changed the {} {subject}{}", text("kind"), differences(detail)),
        Action::Reload => format!("reloaded the settings{}", differences(detail)),
        Action::Pause => format!("paused {subject}"),
        Action::Resume => format!("resumed {subject}"),
        Action::Seek if detail["id"].is_string() => format!("moved {subject} to the event {} by a seek", text("id")),
        Action::Seek => format!("moved {subject} to {} by a seek", text("to")),
        Action::Park => format!("parked the event {} in {subject}", text("id")),
        Action::Replay => format!("replayed {} to {subject}", some("event")),
        Action::Redrive => format!("redrove {} of {subject}", some("dead letter")),
        Action::Purge => format!("purged {} of {subject}", some("dead letter")),
        Action::Stop => format!("stopped a repair of {subject}"),
        Action::Rotate => {
            format!("rotated the signing secret of {subject}, with an overlap until {}", text("overlap_ends_at"))
        }
        Action::Backup => "made a backup".into(),
        Action::Drain => "drained the server".into(),
        Action::Token => format!("issued the token {}, good until {}", text("token"), text("expires_at")),
    }
}

/// `: max_attempts from 6 to 3, timeout from "30s" to "5s"`, or nothing.
fn differences(detail: &Value) -> String {
    let Some(new) = detail["new"].as_object() else { return String::new() };
    let shown = |value: &Value| match value.to_string() {
        _ if value.is_null() => "none".into(),
        text if text.chars().count() > VALUE_CHARS_MAX => text.chars().take(VALUE_CHARS_MAX).chain(['…']).collect(),
        text => text,
    };
    let difference = |(key, new): (&String, &Value)| match &detail["old"][key] {
        old if old == new => format!("{key} replaced"),
        old => format!("{key} from {} to {}", shown(old), shown(new)),
    };
    let mut parts: Vec<String> = new.iter().take(KEYS_NAMED_MAX).map(difference).collect();
    parts.extend((new.len() > KEYS_NAMED_MAX).then(|| format!("and {} more", new.len() - KEYS_NAMED_MAX)));
    format!(": {}", parts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(action: Action, detail: Value) -> String {
        AuditEntry::new(Timestamp::MIN, &Actor::new("ops"), action, Some("s"), detail).text
    }

    #[test]
    fn a_change_names_just_what_differs() {
        let table = |value: Value| value.as_object().unwrap().clone();
        let old = table(json!({"max_attempts": 6, "signing_secret": "***", "timeout": "30s", "filter": "true"}));
        let new = table(json!({"max_attempts": 3, "signing_secret": "***", "timeout": "30s"}));
        assert_eq!(SettingsChange::between("subscription", &old, &old, &[]), None);
        let detail = SettingsChange::between("subscription", &old, &new, &["signing_secret"]).unwrap().detail();
        assert_eq!(detail["new"], json!({"filter": null, "max_attempts": 3, "signing_secret": "***"}));
        assert_eq!(
            text(Action::Change, detail),
            r#"ops changed the subscription s: filter from "true" to none, max_attempts from 6 to 3, signing_secret replaced."#
        );
    }

    #[test]
    fn a_sentence_gives_a_selections_count_and_none_of_its_values() {
        assert_eq!(text(Action::Purge, json!({"selected": 1200, "key": "A"})), "ops purged 1,200 dead letters of s.");
    }

    #[test]
    fn every_action_has_one_name() {
        for action in Action::ALL {
            assert_eq!((json!(action), action.as_str().parse()), (json!(action.as_str()), Ok(action)));
        }
    }
}
