//! What a topic or a subscription is meant to be: its keys, resolved and compiled. Making one changes nothing.

use std::sync::Arc;

use forebay_core::capability::BackendKind;
use forebay_core::settings::{Config, Resolved, SettingError, SubscriptionSettings, Table, TopicSettings};

use crate::push::Target;
use crate::schema::Schema;

pub(crate) struct TopicDefinition {
    pub own: Table,
    /// Whether the file declares it.
    pub declared: bool,
    pub resolved: Arc<Resolved<TopicSettings>>,
    pub kind: BackendKind,
    pub schema: Option<Schema>,
}

impl TopicDefinition {
    pub fn new(config: &Config, name: &str, own: Table) -> Result<Self, SettingError> {
        let resolved = config.resolve_topic(name, &own)?;
        let wrong = |key, message: String| SettingError::new(&["topics", name, key], message);
        let settings = &resolved.settings;
        let kind = config.backend_kind(&settings.backend).ok_or_else(|| wrong("backend", "no such back end".into()))?;
        let schema = settings.schema.as_ref().map(Schema::compile).transpose().map_err(|why| wrong("schema", why))?;
        Ok(Self { own, declared: config.topics.contains_key(name), resolved: Arc::new(resolved), kind, schema })
    }

    pub fn settings(&self) -> &TopicSettings {
        &self.resolved.settings
    }
}

/// Who a subscription belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    File,
    /// It was set over HTTP or through the library.
    Api,
    /// The file declared it once.
    Orphan,
}

pub(crate) struct SubscriptionDefinition {
    pub own: Table,
    pub source: Source,
    pub resolved: Arc<Resolved<SubscriptionSettings>>,
    pub target: Option<Arc<Target>>,
}

impl SubscriptionDefinition {
    pub fn new(config: &Config, name: &str, own: Table, source: Source) -> Result<Self, SettingError> {
        // No default may give an orphan a bound or a deadline that it did not have: its backlog is being kept.
        let resolved = match source {
            Source::Orphan => Config::default().resolve_subscription(name, &own)?,
            Source::File | Source::Api => config.resolve_subscription(name, &own)?,
        };
        let target = Target::new(name, &resolved.settings)?.map(Arc::new);
        Ok(Self { own, source, resolved: Arc::new(resolved), target })
    }

    pub fn settings(&self) -> &SubscriptionSettings {
        &self.resolved.settings
    }

    /// What is stored of it. Of the file's subscriptions that is only where their backlogs are, so that the file's
    /// secrets stay out of the data directory.
    pub fn kept_keys(&self) -> Table {
        if self.source == Source::Api {
            return self.own.clone();
        }
        let settings = self.settings();
        let group = settings.group.clone().map(|group| ("group".to_owned(), group.into()));
        [("topics".to_owned(), settings.topics.clone().into())].into_iter().chain(group).collect()
    }
}
