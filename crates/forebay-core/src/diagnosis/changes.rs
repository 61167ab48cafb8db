//! A subject's last changes of settings, to set beside the trouble that followed them.

use std::time::Duration;

use serde_json::Value;

use super::advice::Advice;
use super::words::ago;
use crate::settings::key::{self, Key};
use crate::settings::{Resolved, SECRET_KEYS, SubscriptionSettings, Table, TopicSettings, keys};
use crate::time::Timestamp;

const SHOWN_CHARS_MAX: usize = 120;

#[derive(Clone, Debug)]
pub(super) struct SettingChange {
    pub key: &'static str,
    pub from: Value,
    pub to: Value,
    pub at: Timestamp,
    /// How long a delivery took before it.
    pub delivery_seconds: Option<f64>,
    /// When an event first succeeded under it.
    worked_at: Option<Timestamp>,
}

impl SettingChange {
    pub fn sentence(&self, now: Timestamp) -> String {
        let (from, to) = (shown(&self.from), shown(&self.to));
        let values = if from == to || self.key == "schema" { String::new() } else { format!(" from {from} to {to}") };
        // A URL's path can be a secret too, and findings go to alert targets.
        let values = if SECRET_KEYS.contains(&self.key) { super::private::event_words(&values, "") } else { values };
        format!("Just before, {} was changed{values} ({}).", self.key, ago(now.since(self.at)))
    }

    /// For a subscription's setting.
    pub fn undo(&self) -> Advice {
        if SECRET_KEYS.contains(&self.key) {
            Advice::Undo(self.key)
        } else {
            Advice::subscription(self.key, self.from.clone())
        }
    }
}

fn shown(value: &Value) -> String {
    let text = if value.is_null() { "its default".into() } else { value.to_string() };
    text.char_indices().nth(SHOWN_CHARS_MAX).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

/// The last change of each key.
#[derive(Debug, Default)]
pub(super) struct Changes(Vec<SettingChange>);

impl Changes {
    pub fn note_subscription(
        &mut self,
        now: Timestamp,
        [old, new]: [&Resolved<SubscriptionSettings>; 2],
        delivery_seconds: Option<f64>,
    ) {
        let secrets = old.settings.changed_secrets(&new.settings);
        let spelt_out = |it: &Resolved<SubscriptionSettings>| key::show(keys::SUBSCRIPTION, &it.settings, |_| None);
        let [old, new] = match old.shown.is_empty() || new.shown.is_empty() {
            true => [old, new].map(spelt_out),
            false => [old.shown.clone(), new.shown.clone()],
        };
        self.note(now, keys::SUBSCRIPTION, [&old, &new], |key| secrets.contains(&key), delivery_seconds);
    }

    pub fn note_topic(&mut self, now: Timestamp, [old, new]: [&Resolved<TopicSettings>; 2]) {
        self.note(now, keys::TOPIC, [&old.shown, &new.shown], |_| false, None);
    }

    fn note<S>(
        &mut self,
        at: Timestamp,
        keys: &[Key<S>],
        [old, new]: [&Table; 2],
        differs_unseen: impl Fn(&str) -> bool,
        delivery_seconds: Option<f64>,
    ) {
        for key in keys.iter().map(|key| key.name).filter(|key| old.get(*key) != new.get(*key) || differs_unseen(key)) {
            let [from, to] = [old, new].map(|table| table.get(key).cloned().unwrap_or_default());
            self.0.retain(|change| change.key != key);
            self.0.push(SettingChange { key, from, to, at, delivery_seconds, worked_at: None });
        }
    }

    /// An event has succeeded since the last survey. One that did so just after a change may have gone out before it.
    pub fn note_success(&mut self, now: Timestamp, grace: Duration) {
        for change in self.0.iter_mut().filter(|change| now > change.at + grace) {
            change.worked_at.get_or_insert(now);
        }
    }

    pub fn last_of(&self, key: &str) -> Option<&SettingChange> {
        self.0.iter().find(|change| change.key == key)
    }

    /// Of these keys, the changes that trouble beginning at `onset` followed: within `soon` of their first use.
    pub fn before<'a>(
        &'a self,
        onset: Timestamp,
        soon: Duration,
        keys: &'a [&str],
    ) -> impl Iterator<Item = &'a SettingChange> {
        self.0.iter().filter(move |change| {
            keys.contains(&change.key) && change.at <= onset && change.worked_at.is_none_or(|at| onset <= at + soon)
        })
    }
}
