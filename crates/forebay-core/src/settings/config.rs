//! The tables that users write, and their resolution through profiles and defaults.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::key::{self, Key, unknown};
use super::kinds::Kind;
use super::profiles::{built_in, built_in_names};
use super::{
    BackendSettings, CreateTopics, Durability, EMBEDDED, EngineSettings, SubscriptionSettings, TopicSettings,
    check_dead_letter_loop, keys,
};
use crate::capability::{BackendKind, Capability};
use crate::names::{check_name, is_own_topic};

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
    /// Keys for the subscription of each name, however it is made. Only its own keys beat them.
    pub presets: BTreeMap<String, Table>,
    pub topics: BTreeMap<String, Table>,
    pub subscriptions: BTreeMap<String, Table>,
    pub sources: BTreeMap<String, super::SourceSettings>,
}

/// Where a resolved value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    Own,
    Preset,
    Profile(String),
    Defaults,
    BuiltIn,
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => formatter.write_str("own"),
            Self::Preset => formatter.write_str("preset"),
            Self::Profile(name) => write!(formatter, "profile {name}"),
            Self::Defaults => formatter.write_str("defaults"),
            Self::BuiltIn => formatter.write_str("built-in"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resolved<T> {
    pub settings: T,
    /// Every key with its value as users write it: `null` if unset, and secrets masked.
    pub shown: Table,
    pub origins: BTreeMap<String, Origin>,
}

/// How much a [`Resolved`] says of its settings. Saying all takes several times as long as resolving them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    All,
    /// `shown` and `origins` need have only the keys that someone wrote.
    Written,
    /// They may be empty.
    None,
}

/// A setting that is refused.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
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

impl<T> Resolved<T> {
    /// Whether the key's value is a choice of the user's, not a built-in default.
    pub fn is_written(&self, key: &str) -> bool {
        self.origins.get(key).is_some_and(|origin| *origin != Origin::BuiltIn)
    }

    /// A complaint about `key`, placed where its value was written. `noun` is `topic` or `subscription`.
    pub(super) fn blame(&self, noun: &str, name: &str, key: &str, message: impl Into<String>) -> SettingError {
        match self.origins.get(key) {
            Some(Origin::Preset) => SettingError::new(&["presets", name, key], message),
            Some(Origin::Defaults) => SettingError::new(&["defaults", noun, key], message),
            Some(Origin::Profile(profile)) if built_in(profile).is_none() => {
                SettingError::new(&["profiles", profile, key], message)
            }
            _ => SettingError::new(&[&format!("{noun}s"), name, key], message),
        }
    }
}

/// Never empty.
pub(super) type Errors = Vec<SettingError>;

/// One of the tables that a topic or a subscription takes its keys from.
pub(super) struct Layer<'a> {
    pub origin: Origin,
    pub path: [&'a str; 2],
    pub table: &'a Table,
}

impl<'a> Layer<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.table.get(key).filter(|value| !value.is_null())
    }
}

/// Lays `layers` over the built-in defaults, the weakest first.
pub(super) fn stack<S: Default>(keys: &[Key<S>], layers: &[Layer], detail: Detail) -> Result<Resolved<S>, Errors> {
    let mut settings = S::default();
    let mut errors = Vec::new();
    for layer in layers {
        let others: &[&str] = if matches!(layer.origin, Origin::Profile(_)) { &["inherits"] } else { &[] };
        errors.extend(key::apply(keys, others, layer.table, &layer.path, &mut settings));
    }
    if !errors.is_empty() {
        return Err(errors);
    }
    let winner = |key: &str| layers.iter().rev().find(|layer| layer.get(key).is_some());
    let origin = |key: &str| winner(key).map_or(Origin::BuiltIn, |layer| layer.origin.clone());
    let is_written = |key: &&Key<S>| layers.iter().any(|layer| layer.table.keys().any(|name| name == key.name));
    let told: Vec<_> = keys.iter().filter(|key| detail == Detail::All || is_written(key)).collect();
    let to_show = told.iter().copied().filter(|_| detail != Detail::None);
    let shown = key::show(to_show, &settings, |key| winner(key)?.get(key));
    let origins = told.iter().map(|key| (key.name.to_owned(), origin(key.name))).collect();
    Ok(Resolved { settings, shown, origins })
}

fn first(errors: Errors) -> SettingError {
    errors.into_iter().next().unwrap_or_else(|| SettingError::new(&[], "the settings are wrong"))
}

pub(super) fn check_table_name(section: &str, name: &str) -> Result<(), Errors> {
    check_name(name).map_err(|error| vec![SettingError::new(&[section, name], error.to_string())])
}

impl Config {
    /// Resolves a topic whose own keys are `own`, refusing what its back end cannot honour.
    pub fn resolve_topic(&self, name: &str, own: &Table) -> Result<Resolved<TopicSettings>, SettingError> {
        self.topic(name, own).map_err(first)
    }

    /// Resolves a subscription whose own keys are `own`. Its dead letters may not come back to it, directly or
    /// through the declared subscriptions; [`check_dead_letter_loop`] checks against any others.
    pub fn resolve_subscription(
        &self,
        name: &str,
        own: &Table,
    ) -> Result<Resolved<SubscriptionSettings>, SettingError> {
        let resolved = self.resolve_alone(name, own, Detail::All)?;
        if resolved.settings.retry.dead_letter_topic.is_some() {
            // `validate` has compared the declared ones with each other.
            let declared = self.subscriptions.get(name) == Some(own);
            let others = if declared { BTreeMap::new() } else { self.sound_subscriptions() };
            check_dead_letter_loop(name, &resolved, others.iter().map(|(name, other)| (*name, &other.settings)))?;
        }
        Ok(resolved)
    }

    /// As [`Self::resolve_subscription`], whatever becomes of its dead letters.
    pub(crate) fn resolve_alone(
        &self,
        name: &str,
        own: &Table,
        detail: Detail,
    ) -> Result<Resolved<SubscriptionSettings>, SettingError> {
        let mut resolved = self.subscription(name, own, detail).map_err(first)?;
        if detail == Detail::None {
            (resolved.shown, resolved.origins) = Default::default();
        }
        Ok(resolved)
    }

    /// Whether the same keys give the subscription `name` the same settings under both.
    pub(crate) fn resolves_like(&self, other: &Self, name: &str) -> bool {
        (&self.default_subscription, &self.profiles, self.presets.get(name))
            == (&other.default_subscription, &other.profiles, other.presets.get(name))
    }

    /// The kind of the back end with this name.
    pub fn backend_kind(&self, backend: &str) -> Option<BackendKind> {
        if backend == EMBEDDED { Some(BackendKind::Embedded) } else { Some(self.backends.get(backend)?.kind) }
    }

    /// A topic by its declared keys, or by the defaults alone if it has none.
    pub fn resolve_declared_topic(&self, name: &str) -> Result<Resolved<TopicSettings>, SettingError> {
        self.resolve_topic(name, self.topics.get(name).unwrap_or(&Table::new()))
    }

    /// The declared subscriptions that resolve.
    pub(super) fn sound_subscriptions(&self) -> BTreeMap<&str, Resolved<SubscriptionSettings>> {
        let resolved =
            self.subscriptions.iter().map(|(name, own)| (name.as_str(), self.subscription(name, own, Detail::All)));
        resolved.filter_map(|(name, resolved)| Some((name, resolved.ok()?))).collect()
    }

    pub(super) fn topic(&self, name: &str, own: &Table) -> Result<Resolved<TopicSettings>, Errors> {
        check_table_name("topics", name)?;
        let layers = [
            Layer { origin: Origin::Defaults, path: ["defaults", "topic"], table: &self.default_topic },
            Layer { origin: Origin::Own, path: ["topics", name], table: own },
        ];
        // Alerts must flow while a broker is down, and rules for users' events are not rules for Forebay's own.
        let is_own = is_own_topic(name);
        let mut topic = stack(keys::TOPIC, &layers[usize::from(is_own)..], Detail::All)?;
        if !topic.is_written("backend") {
            self.check_store().map_err(|error| vec![error])?;
            topic.settings.backend.clone_from(&self.engine.store);
            topic.shown.insert("backend".into(), self.engine.store.as_str().into());
        }
        let refuse = |key, message: String| vec![topic.blame("topic", name, key, message)];
        let backend = &topic.settings.backend;
        let Some(kind) = self.backend_kind(backend) else {
            let known = self.backends.keys().map(String::as_str).chain([EMBEDDED]);
            return Err(refuse("backend", unknown("back end", backend, known)));
        };
        if is_own && *backend != self.engine.store {
            let store = if self.has_shared_store() { "the store" } else { "the embedded store" };
            return Err(refuse("backend", format!("{name} is always on {store}")));
        }
        if let Some(index) = &mut topic.settings.key_index {
            *index = index.replace("{topic}", topic.settings.broker_name.as_deref().unwrap_or(name));
            topic.shown.insert("key_index".into(), index.as_str().into());
        }
        fit_topic_to_backend(name, &mut topic, kind)?;
        Ok(topic)
    }

    pub(super) fn subscription(
        &self,
        name: &str,
        own: &Table,
        detail: Detail,
    ) -> Result<Resolved<SubscriptionSettings>, Errors> {
        check_table_name("subscriptions", name)?;
        let mut resolved = self.stack_subscription(name, own, detail)?;
        if resolved.settings.topics.is_empty() {
            let message = "a subscription needs at least one topic, as in topics = [\"orders\"]";
            return Err(vec![resolved.blame("subscription", name, "topics", message)]);
        }
        resolved.settings.breaker_reset_is_stated = resolved.is_written("breaker_reset");
        let settings = &mut resolved.settings;
        resolved.shown.insert("concurrency".into(), settings.concurrency_for(settings.mode()).into());
        if let Some((profile, _)) = settings.profile.as_deref().and_then(|profile| self.find_profile(profile)) {
            settings.profile = Some(profile.into());
            resolved.shown.insert("profile".into(), profile.into());
        }
        Ok(resolved)
    }

    pub(super) fn stack_subscription(
        &self,
        name: &str,
        own: &Table,
        detail: Detail,
    ) -> Result<Resolved<SubscriptionSettings>, Errors> {
        let own = Layer { origin: Origin::Own, path: ["subscriptions", name], table: own };
        let defaults =
            Layer { origin: Origin::Defaults, path: ["defaults", "subscription"], table: &self.default_subscription };
        let preset =
            self.presets.get(name).map(|table| Layer { origin: Origin::Preset, path: ["presets", name], table });
        let chooser = [&own].into_iter().chain(&preset).find(|layer| layer.get("profile").is_some());
        let (mut layers, profile_error) = match self.profile_layers(chooser.unwrap_or(&defaults)) {
            Ok(layers) => (layers, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        layers.insert(if chooser.is_some() { 0 } else { layers.len() }, defaults);
        layers.extend(preset.into_iter().chain([own]));
        match (stack(keys::SUBSCRIPTION, &layers, detail), profile_error) {
            (Ok(mut resolved), None) => {
                super::schedule::fit_schedule(&mut resolved, &layers);
                Ok(resolved)
            }
            (Err(errors), None) => Err(errors),
            (stacked, Some(error)) => Err(stacked.err().into_iter().flatten().chain([error]).collect()),
        }
    }

    /// A profile by its name in any letter case.
    pub(super) fn find_profile(&self, name: &str) -> Option<(&str, &Table)> {
        let alike = || self.profiles.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let custom = || self.profiles.get_key_value(name).or_else(alike).map(|(name, table)| (name.as_str(), table));
        built_in(name).map(|(name, table)| (*name, table)).or_else(custom)
    }

    /// The layers of the profile that `chooser` names, if it names one.
    fn profile_layers(&self, chooser: &Layer) -> Result<Vec<Layer<'_>>, SettingError> {
        let Some(wanted) = chooser.get("profile").and_then(Value::as_str) else { return Ok(Vec::new()) };
        let (name, table) = self.find_profile(wanted).ok_or_else(|| {
            let known = built_in_names().chain(self.profiles.keys().map(String::as_str));
            SettingError::new(&[chooser.path[0], chooser.path[1], "profile"], unknown("profile", wanted, known))
        })?;
        layers_of_profile(name, table)
    }
}

/// A profile's own layer, over that of the built-in profile that it inherits.
pub(super) fn layers_of_profile<'a>(name: &'a str, table: &'a Table) -> Result<Vec<Layer<'a>>, SettingError> {
    let layer = |name: &'a str, table| Layer { origin: Origin::Profile(name.into()), path: ["profiles", name], table };
    let own = layer(name, table);
    let refuse = |key, message: String| SettingError::new(&["profiles", name, key], message);
    if own.get("profile").is_some() {
        return Err(refuse("profile", "a profile builds on another with \"inherits\"".into()));
    }
    let Some(parent) = own.get("inherits") else { return Ok(vec![own]) };
    let parent = super::kinds::NAME.read(parent).map_err(|message| refuse("inherits", message))?;
    let (parent, inherited) = built_in(&parent).ok_or_else(|| {
        let fault = unknown("built-in profile", &parent, built_in_names());
        refuse("inherits", format!("a profile inherits from a built-in profile only: {fault}"))
    })?;
    Ok(vec![layer(parent, inherited), own])
}

/// Refuses the written keys that `kind` cannot honour, and shows the unwritten ones as unset.
fn fit_topic_to_backend(name: &str, topic: &mut Resolved<TopicSettings>, kind: BackendKind) -> Result<(), Errors> {
    let mut errors = Vec::new();
    for (key, capability) in Capability::needed_by_topic(&topic.settings).filter(|(_, need)| !kind.supports(*need)) {
        // These describe how one broker lays a topic out, so as defaults they are not about a topic that opts out.
        let opts_out = topic.origins.get("backend") == Some(&Origin::Own);
        let is_layout = matches!(capability, Capability::Field | Capability::KeyIndex);
        if is_layout && opts_out && topic.origins.get(key) == Some(&Origin::Defaults) {
            topic.settings.key_index = None;
        } else if topic.is_written(key) {
            errors.push(topic.blame("topic", name, key, kind.refusal(capability)));
        }
        topic.shown.insert(key.into(), Value::Null);
    }
    let is_classic =
        kind == BackendKind::RabbitMq && topic.settings.durability.is_some_and(|it| it != Durability::Replicated);
    if is_classic
        && topic.settings.replication_factor.is_some()
        && topic.origins.get("replication_factor") == Some(&Origin::Own)
    {
        errors.push(topic.blame(
            "topic",
            name,
            "replication_factor",
            r#"on RabbitMQ this needs durability = "replicated""#,
        ));
    }
    if let Some(durability) = topic.settings.durability.or(kind.default_durability()) {
        topic.shown.insert("durability".into(), keys::DURABILITY.show(&durability, None));
    }
    if errors.is_empty() { Ok(()) } else { Err(errors) }
}

impl EngineSettings {
    /// Whether a topic of this name may exist without having been declared.
    pub fn allows_undeclared(&self, topic: &str) -> bool {
        self.create_topics != CreateTopics::Declared || is_own_topic(topic)
    }
}
