//! What a diff changes in the definitions, as the audit tells it.

use super::{
    Catalog, Diff, SubscriptionDefinition, SubscriptionEntry, SubscriptionRecord, TopicEntry, TopicRecord, Update,
};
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
                let old = self.subscriptions.get(name).map(|old| written(&old.definition.resolved));
                return deleted(SUBSCRIPTION, name, old);
            }
        };
        let topics = updates.topics.iter().filter_map(|(name, update)| {
            Some((name.clone(), self.topic_change(name, update, stated_topic == Some(name))?))
        });
        let subscriptions = updates.subscriptions.iter();
        let subscriptions =
            subscriptions.filter_map(|(name, update)| Some((name.clone(), self.subscription_change(name, update)?)));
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

    fn topic_change(
        &self,
        name: &str,
        update: &Update<TopicEntry, TopicRecord>,
        is_stated: bool,
    ) -> Option<SettingsChange> {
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

    fn subscription_change(
        &self,
        name: &str,
        update: &Update<SubscriptionEntry, SubscriptionRecord>,
    ) -> Option<SettingsChange> {
        let new = &update.entry.definition;
        match (self.subscriptions.get(name).map(|old| &old.definition), &update.stored) {
            (Some(old), _) => {
                SettingsChange::between(SUBSCRIPTION, &old.resolved.shown, &new.resolved.shown, &new_secrets(old, new))
            }
            (None, Some(stored)) => {
                let (old, new) = (stored.settings.as_ref()?, update.entry.record.settings.as_ref()?);
                (old != new)
                    .then(|| SettingsChange::between(SUBSCRIPTION, &with_defaults(old), &with_defaults(new), &[]))?
            }
            (None, None) => Some(SettingsChange { kind: SUBSCRIPTION, old: None, new: Some(written(&new.resolved)) }),
        }
    }
}

fn with_defaults(written: &Table) -> Table {
    let mut shown = key::show(keys::SUBSCRIPTION, &SubscriptionSettings::default(), |_| None);
    shown.extend(written.clone());
    shown
}

/// The keys whose masked part differs.
fn new_secrets(old: &SubscriptionDefinition, new: &SubscriptionDefinition) -> Vec<&'static str> {
    let (old, new) = (old.settings(), new.settings());
    let secrets = [
        ("target", old.target != new.target),
        ("headers", old.headers != new.headers),
        ("signing_secret", old.signing_secrets().ne(new.signing_secrets())),
    ];
    secrets.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
}
