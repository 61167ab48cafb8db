//! From a draft to checked settings, gathering every error on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use forebay::schema::Schema;
use forebay::{Config, Secret, SettingError, SourceSettings, Table};
use forebay_core::settings::BackendSettings;
use forebay_core::settings::key::unknown;
use serde_json::Value;

use super::files::read_schema;
use super::server::read_server;
use super::store::choose_store;
use super::tokens::{access_warnings, read_tokens};
use super::variables::substitute_with_files;
use super::{ConfigError, Draft, Environment, Loaded, Problem, ServerSettings, Token};

/// The top-level tables, in the order that they are printed in.
pub const SECTIONS: [&str; 9] =
    ["server", "backends", "tokens", "defaults", "profiles", "presets", "topics", "sources", "subscriptions"];

impl Draft {
    pub fn load(mut self, environment: Environment) -> Result<Loaded, ConfigError> {
        if let Some(Value::Object(server)) = self.root.get_mut("server").filter(|_| self.store.is_some()) {
            // The variables of a value that is not used need not be set.
            server.retain(|key, value| key != "store" || !value.as_str().is_some_and(|text| text.contains("${")));
        }
        let mut loader = Loader { base_dir: self.base_dir(), may_read_files: true, errors: Vec::new() };
        let unset = substitute_all(&mut self.root, environment, &loader.base_dir);
        let Tables { server, server_shown, tokens, engine } = loader.read(self.root, self.store.as_ref());

        // A value whose variable is unset is bound to be wrong as well; that is not worth saying.
        let is_news = |error: &&SettingError| !unset.iter().any(|cause| cause.path.starts_with(&error.path));
        let locate = |error: &SettingError| self.locations.problem(&error.path, &error.message);
        self.errors.extend(loader.errors.iter().filter(is_news).chain(&unset).map(locate));
        ConfigError::check(self.errors)?;

        // Bunny's file has no say in many of the keys that it is translated to, and has warnings of its own.
        let is_translated = |problem: &Problem| {
            self.bunny.as_ref().is_some_and(|bunny| problem.location.file.as_deref() == Some(&bunny.path))
        };
        self.warnings.extend(engine.warnings().iter().map(locate).filter(|problem| !is_translated(problem)));
        self.warnings.extend(access_warnings(&server, &tokens, &engine).iter().map(locate));
        self.warnings.sort();
        self.notes.sort();
        Ok(Loaded {
            server,
            tokens,
            engine,
            base_dir: loader.base_dir,
            warnings: self.warnings.iter().map(ToString::to_string).collect(),
            notes: self.notes.iter().map(ToString::to_string).collect(),
            files: self.files,
            server_shown,
            store_flag: self.store,
            locations: self.locations,
            protean: self.protean,
            bunny: self.bunny,
        })
    }
}

/// Replaces the variables and files in every string, and returns the faults.
pub(super) fn substitute_all(root: &mut Table, environment: Environment, base_dir: &Path) -> Vec<SettingError> {
    let (substitute, mut errors) = (|text: &str| substitute_with_files(text, environment, base_dir), Vec::new());
    root.iter_mut().for_each(|(key, value)| substitute_value(value, &[key], &substitute, &mut errors));
    errors
}

fn substitute_value(
    value: &mut Value,
    path: &[&str],
    substitute: &dyn Fn(&str) -> Result<String, String>,
    errors: &mut Vec<SettingError>,
) {
    match value {
        Value::String(text) => match substitute(text) {
            Ok(substituted) => *text = substituted,
            Err(message) => errors.push(SettingError::new(path, message)),
        },
        Value::Array(items) => items.iter_mut().for_each(|item| substitute_value(item, path, substitute, errors)),
        Value::Object(table) => {
            for (key, value) in table {
                substitute_value(value, &[path, &[key]].concat(), substitute, errors);
            }
        }
        _ => {}
    }
}

/// What the tables come to, as far as they are right.
pub(super) struct Tables {
    pub server: ServerSettings,
    pub server_shown: Table,
    pub tokens: BTreeMap<String, Token>,
    pub engine: Config,
}

pub(super) struct Loader {
    pub base_dir: PathBuf,
    /// False for tables that came in a request, which may not even learn which files exist.
    pub may_read_files: bool,
    pub errors: Vec<SettingError>,
}

impl Loader {
    /// `store` beats the tables' own.
    pub fn read(&mut self, root: Table, store: Option<&Secret>) -> Tables {
        let mut root = self.sections(root, &[], &SECTIONS);
        let mut section = |name: &str| root.remove(name).unwrap_or_default();
        let (mut server_table, mut backends) = (section("server"), section("backends"));
        self.errors.extend(choose_store(store.map(Secret::expose), &mut server_table, &mut backends).err());
        self.locate_files(&mut server_table, &["server"], &["tls_cert", "tls_key"]);
        let (server, engine_settings, server_shown) = read_server(&server_table, &self.base_dir, &mut self.errors);
        let tokens = read_tokens(&self.tables(section("tokens"), &["tokens"]), &mut self.errors);
        let mut engine = self.engine(section, backends);
        engine.engine = engine_settings;
        self.validate(&engine);
        Tables { server, server_shown, tokens, engine }
    }

    fn refuse(&mut self, table: &[&str], key: &str, message: impl Into<String>) {
        self.errors.push(SettingError::new(&[table, &[key]].concat(), message));
    }

    /// The tables within `table`, which may hold nothing else.
    fn tables(&mut self, table: Table, path: &[&str]) -> BTreeMap<String, Table> {
        let mut tables = BTreeMap::new();
        for (name, value) in table {
            match value {
                Value::Object(inner) => drop(tables.insert(name, inner)),
                Value::Array(_) => self.refuse(path, &name, "expected a table with a name, in single brackets"),
                _ if path.is_empty() => self.refuse(path, &name, "expected a table"),
                _ => self.refuse(path, &name, format!("expected a table; keys go under [{}.NAME]", path.join("."))),
            }
        }
        tables
    }

    /// The tables within `table`, which may have only the `known` names.
    fn sections(&mut self, mut table: Table, path: &[&str], known: &[&str]) -> BTreeMap<String, Table> {
        table.retain(|name, _| {
            let is_known = known.contains(&name.as_str());
            if !is_known {
                self.refuse(path, name, unknown("table", name, known.iter().copied()));
            }
            is_known
        });
        self.tables(table, path)
    }

    fn engine(&mut self, mut section: impl FnMut(&str) -> Table, backends: Table) -> Config {
        let mut config = Config::default();
        let mut defaults = self.sections(section("defaults"), &["defaults"], &["topic", "subscription"]);
        config.default_topic = defaults.remove("topic").unwrap_or_default();
        config.default_subscription = defaults.remove("subscription").unwrap_or_default();
        config.profiles = self.tables(section("profiles"), &["profiles"]);
        config.presets = self.tables(section("presets"), &["presets"]);
        config.topics = self.tables(section("topics"), &["topics"]);
        config.subscriptions = self.tables(section("subscriptions"), &["subscriptions"]);
        for (name, table) in self.tables(section("sources"), &["sources"]) {
            match SourceSettings::from_table(&name, &table) {
                Ok(source) => drop(config.sources.insert(name, source)),
                Err(found) => self.errors.extend(found),
            }
        }

        self.load_schema(&mut config.default_topic, &["defaults", "topic"]);
        for (name, table) in &mut config.topics {
            self.load_schema(table, &["topics", name]);
        }
        self.locate_files(&mut config.default_subscription, &["defaults", "subscription"], &["target_ca"]);
        let bundles = [("profiles", &mut config.profiles), ("presets", &mut config.presets)];
        for (section, tables) in bundles.into_iter().chain([("subscriptions", &mut config.subscriptions)]) {
            tables.iter_mut().for_each(|(name, table)| self.locate_files(table, &[section, name], &["target_ca"]));
        }
        let backends = self.tables(backends, &["backends"]);
        config.backends = backends.iter().filter_map(|(name, table)| self.backend(name, table)).collect();
        config
    }

    /// Adds what `Config::validate` finds.
    fn validate(&mut self, config: &Config) {
        // A back end that was refused is not unknown to the topics that name it.
        let refused = self.errors.iter().filter(|error| error.path.first().is_some_and(|first| first == "backends"));
        let echoes: BTreeSet<_> =
            refused.filter_map(|error| Some(unknown("back end", error.path.get(1)?, []))).collect();
        let found = config.validate().err().unwrap_or_default();
        self.errors
            .extend(found.into_iter().filter(|error| !echoes.iter().any(|echo| error.message.starts_with(echo))));
    }

    fn backend(&mut self, name: &str, table: &Table) -> Option<(String, BackendSettings)> {
        let mut backend = BackendSettings::from_table(name, table).map_err(|found| self.errors.extend(found)).ok()?;
        for option in backend.kind.options().iter().filter(|option| option.is_path) {
            if let Some(value) = backend.options.get_mut(option.name) {
                *value = Secret::new(self.base_dir.join(value.expose()).to_string_lossy());
            }
        }
        Some((name.to_owned(), backend))
    }

    /// Replaces a `schema` that is a path with its document, and checks that it compiles.
    fn load_schema(&mut self, table: &mut Table, path: &[&str]) {
        let document = match table.remove("schema") {
            Some(Value::String(_)) if !self.may_read_files => Err("expected the document, not its path".into()),
            Some(Value::String(file)) => read_schema(&self.base_dir.join(&file), &file),
            Some(document) => Ok(document),
            None => return,
        };
        match document.and_then(|document| Schema::compile(&document).map(|_| document)) {
            Ok(document) => drop(table.insert("schema".into(), document)),
            Err(message) => self.refuse(path, "schema", message),
        }
    }

    /// Makes the paths under `keys` absolute, and refuses those where there is no file.
    fn locate_files(&mut self, table: &mut Table, path: &[&str], keys: &[&str]) {
        for key in keys {
            let Some(Value::String(written)) = table.get_mut(*key) else { continue };
            let file = self.base_dir.join(&written);
            if self.may_read_files && !file.is_file() {
                // Someone who pasted a key where its path belongs must not see it printed.
                let name = if written.contains("-----") { "the value".into() } else { file.display().to_string() };
                self.refuse(path, key, format!("{name} is not the path of a file"));
            }
            *written = file.to_string_lossy().into_owned();
        }
    }
}
