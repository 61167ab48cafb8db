//! What a new configuration would change, for someone who has yet to reload.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::risks::{BacklogSize, subscription_risks, topic_risks};
use super::{Catalog, Diff, Updates};
use crate::history::SettingsChange;
use crate::settings::{Config, SourceSettings, Table};

/// One table that differs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Difference {
    /// `server`, `token`, `backend`, `source`, `topic` or `subscription`.
    pub kind: String,
    /// Empty for the server.
    pub name: String,
    pub effect: Effect,
    /// The values of the keys that differ. Secrets are masked, so one that is replaced is the same here and in `new`.
    #[schema(value_type = Object)]
    pub old: Table,
    #[schema(value_type = Object)]
    pub new: Table,
    /// How it would drop events, or leave them undelivered.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Effect {
    Add,
    Change,
    Remove,
    /// A subscription leaves the file, and its backlog is kept.
    Orphan,
}

impl Difference {
    #[doc(hidden)]
    pub fn of(name: &str, change: SettingsChange) -> Self {
        let effect = match (&change.old, &change.new) {
            (None, _) => Effect::Add,
            (_, None) => Effect::Remove,
            _ => Effect::Change,
        };
        let (old, new) = (change.old.unwrap_or_default(), change.new.unwrap_or_default());
        Self { kind: change.kind.into(), name: name.into(), effect, old, new, warnings: Vec::new() }
    }

    /// Compares tables by name. `hidden` gives the keys of a pair whose masked parts differ.
    #[doc(hidden)]
    pub fn among<T: PartialEq>(
        kind: &'static str,
        [old, new]: [&BTreeMap<String, T>; 2],
        show: impl Fn(&T) -> Table,
        hidden: impl Fn(&T, &T) -> Vec<String>,
    ) -> Vec<Self> {
        let set_keys = |table: &T| show(table).into_iter().filter(|(_, value)| !value.is_null()).collect();
        let change = |name: &String| match (old.get(name), new.get(name)) {
            (Some(old), Some(new)) if old == new => None,
            (Some(old), Some(new)) => {
                let hidden = hidden(old, new);
                SettingsChange::between(
                    kind,
                    &show(old),
                    &show(new),
                    &Vec::from_iter(hidden.iter().map(String::as_str)),
                )
            }
            (old, new) => Some(SettingsChange { kind, old: old.map(set_keys), new: new.map(set_keys) }),
        };
        let names: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
        names.into_iter().filter_map(|name| Some(Self::of(name, change(name)?))).collect()
    }
}

impl Catalog {
    /// What the diff of the latest [`Self::plan`] of a reload comes to. `backlog` gives a subscription's, if it is known.
    pub fn preview(&self, diff: &Diff, backlog: impl Fn(&str) -> Option<BacklogSize>) -> Vec<Difference> {
        let Diff::Set(updates @ Updates { config: Some(config), .. }) = diff else { return Vec::new() };
        let mut differences = Vec::from_iter(self.engine_change(diff).map(|change| Difference::of("", change)));
        differences.extend(backend_differences(&self.config, config));
        differences.extend(source_differences(&self.config, config));

        let mut changes: BTreeMap<_, _> = self
            .changes(diff, None)
            .into_iter()
            .map(|(name, change)| ((change.kind == "subscription", name), change))
            .collect();
        // One that has only `topics` shows the same settings as an orphan, and back in the file.
        for (name, _) in updates.subscriptions.iter().filter(|(name, _)| self.orphaning(updates, name).is_some()) {
            let unchanged = SettingsChange { kind: "subscription", old: Some(Table::new()), new: Some(Table::new()) };
            changes.entry((true, name.to_string())).or_insert(unchanged);
        }
        differences.extend(changes.into_iter().map(|((is_subscription, name), change)| {
            let mut difference = Difference::of(&name, change);
            match is_subscription {
                true => self.judge_subscription(updates, &mut difference, &backlog),
                false => self.judge_topic(updates, &mut difference, &backlog),
            }
            difference
        }));
        differences
    }

    /// True if the subscription becomes an orphan, and false if it ceases to be one.
    fn orphaning(&self, updates: &Updates, name: &str) -> Option<bool> {
        let is_orphan = updates.subscriptions.get(name)?.entry.definition.is_orphan();
        (self.subscriptions.get(name)?.definition.is_orphan() != is_orphan).then_some(is_orphan)
    }

    fn judge_topic(
        &self,
        updates: &Updates,
        difference: &mut Difference,
        backlog: impl Fn(&str) -> Option<BacklogSize>,
    ) {
        let name = &difference.name;
        let Some((old, new)) = self.existing_topic(name).zip(updates.topics.get(name)) else { return };
        let backlogs = self.subscriptions_with_feed(name).filter_map(|name| Some((name, backlog(name)?)));
        difference.warnings = topic_risks(old.definition.settings(), new.entry.definition.settings(), backlogs);
    }

    fn judge_subscription(
        &self,
        updates: &Updates,
        difference: &mut Difference,
        backlog: impl Fn(&str) -> Option<BacklogSize>,
    ) {
        let name = difference.name.clone();
        let Some((old, new)) = self.subscriptions.get(&*name).zip(updates.subscriptions.get(&*name)) else { return };
        match self.orphaning(updates, &name) {
            Some(true) => {
                (difference.effect, difference.old, difference.new) = (Effect::Orphan, Table::new(), Table::new());
                let kept = BacklogSize::describe(backlog(&name));
                difference
                    .warnings
                    .push(format!("nothing more is delivered, and {kept} is kept only for its retention"));
                return;
            }
            Some(false) => difference.effect = Effect::Add,
            None => {}
        }
        let keeps_backlog = |topic: &str| self.topic(topic).is_some_and(|it| it.definition.kind.keeps_former_feeds());
        let (old, new) = (old.definition.whole(), new.entry.definition.whole());
        let settings = [old.settings(), new.settings()];
        difference.warnings = subscription_risks(settings, &difference.new, backlog(&name), keeps_backlog);
    }
}

fn backend_differences(old: &Config, new: &Config) -> Vec<Difference> {
    Difference::among(
        "backend",
        [&old.backends, &new.backends],
        |backend| backend.shown(),
        |old, new| {
            let options = new.options.iter().filter(|(key, value)| old.options.get(*key) != Some(value));
            options.map(|(key, _)| key.clone()).chain((old.url != new.url).then(|| "url".into())).collect()
        },
    )
}

fn source_differences(old: &Config, new: &Config) -> Vec<Difference> {
    let mut differences =
        Difference::among("source", [&old.sources, &new.sources], SourceSettings::shown, |old, new| {
            Vec::from_iter((old.verification.secrets != new.verification.secrets).then(|| "secrets".into()))
        });
    for difference in &mut differences {
        let Some(old) = old.sources.get(&difference.name).map(|source| &source.verification) else { continue };
        let warning = match new.sources.get(&difference.name).map(|source| &source.verification) {
            None => "its webhooks get 404, and not every sender tries again",
            Some(new) if !old.secrets.iter().any(|secret| new.secrets.contains(secret)) => {
                "it keeps none of its secrets, so webhooks get 401 until the sender has a new one"
            }
            Some(_) => continue,
        };
        difference.warnings.push(warning.into());
    }
    differences
}
