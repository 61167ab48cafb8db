//! What a token may do, as the file and `POST /v1/tokens` write it.

use forebay::{SettingError, Table};
use forebay_core::key;
use forebay_core::matching::Match;
use forebay_core::names::is_own_topic;
use forebay_core::settings::key::{Key, apply, show};
use forebay_core::settings::kinds::{Flag, List, Matching, Optional, Parsed};
use serde_json::Value;

use super::patterns::NamePatterns;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scopes {
    /// Topic globs.
    pub publish: Vec<String>,
    /// Subscription globs.
    pub consume: Vec<String>,
    /// Subscription globs.
    pub manage: Vec<String>,
    /// Topic globs.
    pub subscribe: Vec<String>,
    /// The key `match`.
    pub pin: Option<Match>,
    pub monitor: bool,
    pub admin: bool,
}

const GLOB: Parsed<String> = Parsed { takes: "a glob", parse: parse_name_glob, show: String::clone };

#[rustfmt::skip]
pub static SCOPE_KEYS: &[Key<Scopes>] = &[
    key!("publish", publish, List(GLOB), "", "Topics that it may publish to."),
    key!("consume", consume, List(GLOB), "",
        "Subscriptions that it may pull, settle, test, and see with their dead letters."),
    key!("manage", manage, List(GLOB), "",
        "Subscriptions that it may create, change, steer and delete, on the topics of `subscribe`."),
    key!("subscribe", subscribe, List(GLOB), "",
        "Topics that those subscriptions may read. Without `match`, that is every event of them."),
    key!("match", pin, Optional(Matching), "",
        "Pins `manage` to one customer: those subscriptions' own `match` is this one, or a narrower one."),
    key!("monitor", monitor, Flag, "false", "May see all status, and no bodies."),
    key!("admin", admin, Flag, "false", "May do everything."),
];

fn parse_name_glob(text: &str) -> Result<String, String> {
    NamePatterns::new(&[text]).map(|_| text.into())
}

impl Scopes {
    /// Reads the table at `path`. `others` are keys in it that someone else reads.
    pub fn read(table: &Table, others: &[&str], path: &[&str], errors: &mut Vec<SettingError>) -> Self {
        let mut scopes = Self::default();
        let wrong_values = apply(SCOPE_KEYS, others, table, path, &mut scopes);
        let mut refuse = |key, message: &str| errors.push(SettingError::new(&[path, &[key]].concat(), message));
        for (key, globs) in scopes.globs() {
            if !globs.is_empty() && globs.iter().all(|glob| glob.starts_with('!')) {
                refuse(key, "only excludes, and so allows nothing; add \"*\" to allow the rest");
            }
        }
        if let Some(topic) = scopes.subscribe.iter().find(|topic| is_own_topic(topic)) {
            refuse("subscribe", &format!("{topic} tells of every subscription, so only an admin may subscribe to it"));
        }
        if scopes.pin.is_some() && scopes.manage.is_empty() && wrong_values.is_empty() {
            refuse("match", "pins what manage allows, so it needs manage");
        }
        if scopes.pin.is_some() && scopes.admin {
            refuse("match", "cannot pin an admin, who may do everything");
        }
        errors.extend(wrong_values);
        scopes
    }

    /// Each list of globs, after its key.
    pub fn globs(&self) -> [(&'static str, &[String]); 4] {
        let Self { publish, consume, manage, subscribe, .. } = self;
        [("publish", publish), ("consume", consume), ("manage", manage), ("subscribe", subscribe)]
    }

    pub fn allows_nothing(&self) -> bool {
        self.publish.is_empty() && self.consume.is_empty() && self.manage.is_empty() && !self.monitor && !self.admin
    }

    /// The keys that allow something, as [`Self::read`] takes them.
    pub fn written(&self) -> Table {
        let mut table = show(SCOPE_KEYS, self, |_| None);
        table.retain(|_, value| match value {
            Value::Array(globs) => !globs.is_empty(),
            Value::Bool(is_set) => *is_set,
            other => !other.is_null(),
        });
        table
    }

    /// Keys that have no effect without another, each with why.
    pub fn idle_keys(&self) -> Vec<(&'static str, &'static str)> {
        let stated = self.globs().into_iter().filter(|(_, globs)| !globs.is_empty());
        match (self.manage.is_empty(), self.subscribe.is_empty()) {
            _ if self.admin => stated.map(|(key, _)| (key, "has no effect, since admin allows everything")).collect(),
            (false, true) => vec![("manage", "has no effect until subscribe names the subscriptions' topics")],
            (true, false) => vec![("subscribe", "has no effect until manage names some subscriptions")],
            _ => Vec::new(),
        }
    }
}
