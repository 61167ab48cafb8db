//! The tables that users write, and their resolution through profiles and defaults.

use std::collections::BTreeMap;

use super::{BackendSettings, EngineSettings, SubscriptionSettings, TopicSettings};

/// The keys of one TOML table or `PUT` body, as written.
pub type Table = serde_json::Map<String, serde_json::Value>;

/// Everything that is declared rather than created while running.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    pub engine: EngineSettings,
    pub backends: BTreeMap<String, BackendSettings>,
    pub profiles: BTreeMap<String, Table>,
    pub default_topic: Table,
    pub default_subscription: Table,
    pub topics: BTreeMap<String, Table>,
    pub subscriptions: BTreeMap<String, Table>,
}

/// Where a resolved value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    Own,
    Profile(String),
    Defaults,
    BuiltIn,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resolved<T> {
    pub settings: T,
    /// Every key with its value as users write it: `null` if unset, and secrets masked.
    pub shown: Table,
    pub origins: BTreeMap<String, Origin>,
}

/// A setting that is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", path.join("."))]
#[non_exhaustive]
pub struct SettingError {
    /// Where it was written, such as `["subscriptions", "billing", "retry_delay"]`.
    pub path: Vec<String>,
    pub message: String,
}

impl SettingError {
    pub fn new(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|step| (*step).to_owned()).collect(), message: message.into() }
    }
}

impl Config {
    /// Resolves a topic whose own keys are `own`, refusing what its back end cannot honour.
    pub fn resolve_topic(&self, _name: &str, _own: &Table) -> Result<Resolved<TopicSettings>, SettingError> {
        todo!()
    }

    /// Resolves a subscription whose own keys are `own`.
    pub fn resolve_subscription(
        &self,
        _name: &str,
        _own: &Table,
    ) -> Result<Resolved<SubscriptionSettings>, SettingError> {
        todo!()
    }

    /// Refuses what the back end of one of the subscription's topics cannot honour.
    pub fn check_pairing(
        &self,
        _name: &str,
        _subscription: &Resolved<SubscriptionSettings>,
        _topic_name: &str,
        _topic: &Resolved<TopicSettings>,
    ) -> Result<(), SettingError> {
        todo!()
    }

    /// Checks every table, used or not, and how they fit together.
    pub fn validate(&self) -> Result<(), Vec<SettingError>> {
        todo!()
    }
}
