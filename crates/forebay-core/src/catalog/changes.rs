//! What a diff changes in the definitions, as the audit tells it.

use super::{Catalog, Diff, SubscriptionUpdate, TopicUpdate};
use crate::history::SettingsChange;
use crate::settings::{Resolved, SubscriptionSettings, Table, key, keys};

const SUBSCRIPTION: &str = "subscription";
const TOPIC: &str = "topic";

/// The settings that are somebody's choice, with secrets masked.
pub(super) fn written<T>(resolved: &Resolved<T>) -> Table {
    let written = resolved.shown.iter().filter(|(key, _)| resolved.is_written(key));
    written.map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl Catalog {
    /// Each definition that the diff of the latest [`Self::plan`] changes, by name. At a start that is what differs
    /// from the run before. A topic that is made from the defaults because something names it is no one's change.
    pub fn changes(&self, diff: &Diff, stated_topic: Option<&str>) -> Vec<(String, SettingsChange)> {
        let deleted = |kind, name: &String, old| vec![(name.clone(), SettingsChange { kind, old, new: None })];
        let updates = match diff {
            Diff::Set(updates) => updates,
            Diff::DeleteTopic(name) => {
                return deleted(TOPIC, name, self.topics.get(name).map(|old| written(&old.definition.resolved)));
            }
            Diff::DeleteSubscription(name) => {
                let old = self.subscriptions.get(&**name).map(|old| written(&old.definition.whole().resolved));
                return deleted(SUBSCRIPTION, name, old);
            }
        };
        let topics = updates.topics.iter().filter_map(|(name, update)| {
            Some((name.clone(), self.topic_change(name, update, stated_topic == Some(name))?))
        });
        let subscriptions = updates.subscriptions.iter();
        let subscriptions = subscriptions
            .filter_map(|(name, update)| Some((name.to_string(), self.subscription_change(name, update)?)));
        topics.chain(subscriptions).collect()
    }

    /// How a diff with a new configuration changes the keys of `[server]` that govern delivery.
    pub fn engine_change(&self, diff: &Diff) -> Option<SettingsChange> {
        let Diff::Set(updates) = diff else { return None };
        let shown =
            [&self.config, updates.config.as_ref()?].map(|config| key::show(keys::ENGINE, &config.engine, |_| None));
        let rewritten = (self.config.engine.proxy != updates.config.as_ref()?.engine.proxy).then_some("proxy");
        SettingsChange::between("server", &shown[0], &shown[1], rewritten.as_slice())
    }

    fn topic_change(&self, name: &str, update: &TopicUpdate, is_stated: bool) -> Option<SettingsChange> {
        let (new, record) = (&update.entry.definition, update.entry.record.as_ref()?);
        match (self.existing_topic(name), &update.stored) {
            (Some(old), _) => {
                let rewritten = (old.definition.settings().schema != new.settings().schema).then_some("schema");
                SettingsChange::between(
                    TOPIC,
                    &old.definition.resolved.shown,
                    &new.resolved.shown,
                    rewritten.as_slice(),
                )
            }
            (None, Some(stored)) => SettingsChange::between(TOPIC, &stored.own, &record.own, &[]),
            (None, None) if is_stated || new.declared => {
                Some(SettingsChange { kind: TOPIC, old: None, new: Some(written(&new.resolved)) })
            }
            (None, None) => None,
        }
    }

    fn subscription_change(&self, name: &str, update: &SubscriptionUpdate) -> Option<SettingsChange> {
        if let Some(old) = self.subscriptions.get(name) {
            let (old, new) = (old.definition.whole(), update.entry.definition.whole());
            return SettingsChange::between(
                SUBSCRIPTION,
                &old.resolved.shown,
                &new.resolved.shown,
                &old.settings().changed_secrets(new.settings()),
            );
        }
        let unsaved = update.unsaved.as_ref()?;
        let new = unsaved.record.settings.as_ref()?.unpack();
        let Some(stored) = &unsaved.replaces else {
            return Some(SettingsChange { kind: SUBSCRIPTION, old: None, new: Some(new) });
        };
        let old = stored.settings.as_ref()?.unpack();
        (old != new).then(|| SettingsChange::between(SUBSCRIPTION, &with_defaults(&old), &with_defaults(&new), &[]))?
    }
}

fn with_defaults(written: &Table) -> Table {
    let mut shown = key::show(keys::SUBSCRIPTION, &SubscriptionSettings::default(), |_| None);
    shown.extend(written.clone());
    shown
}
