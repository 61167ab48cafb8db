//! What a topic or a subscription is meant to be: its own keys, resolved under a configuration.

use std::sync::Arc;

use serde_json::Value;

use super::{PackedTable, Refusal};
use crate::capability::BackendKind;
use crate::settings::{Config, Detail, Resolved, SettingError, SubscriptionSettings, Table, TopicSettings};

#[derive(Debug)]
pub struct TopicDefinition {
    pub own: Table,
    /// Whether the file declares it.
    pub declared: bool,
    pub resolved: Arc<Resolved<TopicSettings>>,
    pub kind: BackendKind,
}

impl TopicDefinition {
    pub fn new(config: &Config, name: &str, own: Table) -> Result<Self, SettingError> {
        let resolved = config.resolve_topic(name, &own)?;
        let kind = config.backend_kind(&resolved.settings.backend);
        let kind = kind.ok_or_else(|| SettingError::new(&["topics", name, "backend"], "no such back end"))?;
        Ok(Self { own, declared: config.topics.contains_key(name), resolved: Arc::new(resolved), kind })
    }

    pub fn settings(&self) -> &TopicSettings {
        &self.resolved.settings
    }
}

/// Who defined a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefinedBy {
    File,
    /// It was set over HTTP or through the library.
    Api,
    /// It is an orphan: the file declared it once.
    FormerFile,
}

#[derive(Debug)]
pub struct SubscriptionDefinition {
    pub own: Table,
    pub defined_by: DefinedBy,
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
}

impl SubscriptionDefinition {
    pub fn new(config: &Config, name: &str, own: Table, defined_by: DefinedBy) -> Result<Self, SettingError> {
        let definition = Self::resolve(config, name, own, defined_by, Detail::All)?;
        if definition.settings().retry.dead_letter_topic.is_some() {
            config.resolve_subscription(name, &definition.own)?;
        }
        Ok(definition)
    }

    /// Does not look where its dead letters go.
    pub(super) fn resolve(
        config: &Config,
        name: &str,
        own: Table,
        defined_by: DefinedBy,
        detail: Detail,
    ) -> Result<Self, SettingError> {
        // No default may give an orphan a bound or a deadline that it did not have: its backlog is being kept.
        let resolved = match defined_by {
            DefinedBy::FormerFile => Config::default().resolve_alone(name, &own, detail)?,
            DefinedBy::File | DefinedBy::Api => config.resolve_alone(name, &own, detail)?,
        };
        Ok(Self { own, defined_by, resolved: Arc::new(resolved) })
    }

    pub fn settings(&self) -> &SubscriptionSettings {
        &self.resolved.settings
    }

    pub fn is_orphan(&self) -> bool {
        self.defined_by == DefinedBy::FormerFile
    }

    /// What is stored of it. Of the file's subscriptions that is only where their backlogs are, so that the file's
    /// secrets stay out of the data directory.
    pub(super) fn stored_keys(&self, own: &PackedTable) -> PackedTable {
        if self.defined_by == DefinedBy::Api {
            return own.clone();
        }
        let settings = self.settings();
        let group = settings.group.clone().map(|group| ("group".to_owned(), group.into()));
        PackedTable::new(&[("topics".to_owned(), settings.topics.clone().into())].into_iter().chain(group).collect())
    }
}

/// New keys for a topic or a subscription, as a JSON object in which `null` removes a key.
#[derive(Clone, Debug)]
pub enum Keys {
    Replace(Value),
    Merge(Value),
}

impl Keys {
    pub fn get(&self, key: &str) -> Option<&Value> {
        let (Self::Replace(keys) | Self::Merge(keys)) = self;
        keys.get(key)
    }

    pub(super) fn applied_to(self, old: Option<&Table>) -> Result<Table, Refusal> {
        let is_merge = matches!(self, Self::Merge(_));
        let (mut table, keys) = match self {
            Self::Replace(keys) => (Table::new(), keys),
            Self::Merge(keys) => (old.cloned().unwrap_or_default(), keys),
        };
        let Value::Object(keys) = keys else { return Err(Refusal::Malformed("settings must be a JSON object".into())) };
        for (key, value) in keys {
            match (table.get_mut(&key), value) {
                // Their values are never shown, so nobody could send the others again.
                (Some(Value::Object(headers)), Value::Object(changes)) if key == "headers" => {
                    headers.retain(|name, _| !changes.keys().any(|changed| changed.eq_ignore_ascii_case(name)));
                    headers.extend(changes.into_iter().filter(|(_, value)| !value.is_null()));
                }
                (Some(Value::Object(labels)), Value::Object(changes)) if key == "labels" => {
                    labels.extend(changes);
                    labels.retain(|_, value| !value.is_null());
                }
                (None, Value::Object(mut labels)) if key == "labels" && is_merge => {
                    labels.retain(|_, value| !value.is_null());
                    table.insert(key, labels.into());
                }
                (_, value) => drop(table.insert(key, value)),
            }
        }
        table.retain(|_, value| !value.is_null());
        Ok(table)
    }
}

/// Says where a wrong definition is when the file never mentions it.
pub fn blame_stored(mut error: SettingError, is_declared: bool) -> SettingError {
    if !is_declared {
        error.message += " (this definition is in the store; change or delete it first, under the old file)";
    }
    error
}
