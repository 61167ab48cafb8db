//! A file that is compared with a running server's. The command substitutes its variables and reads its schemas, and
//! the server checks it as though it stood in the place of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forebay::{Config, Difference, Secret, SettingError, Table};
use forebay_core::history::SettingsChange;
use serde_json::Value;

use super::files::read_schema;
use super::load::{Loader, Tables, substitute_all};
use super::server::KEYS_FIXED_AT_START;
use super::tokens::check_exposure;
use super::{ConfigError, Draft, Environment, Loaded, Locations, SERVER_KEYS, ServerSettings, Token};

/// A reload's words for it.
pub const LAST_TOKEN: &str = "it has no tokens, and opening the server to everyone takes a restart";

/// What a server runs with, beside the engine's configuration.
#[derive(Default)]
pub struct Running {
    server: ServerSettings,
    server_shown: Table,
    tokens: BTreeMap<String, Token>,
    base_dir: PathBuf,
    store_flag: Option<Secret>,
}

pub struct Proposal {
    pub engine: Config,
    pub after_restart: Vec<String>,
    server: Option<Difference>,
    tokens: Vec<Difference>,
}

impl Draft {
    /// Its tables with nothing left in them that only this machine can read.
    pub fn into_request(mut self, environment: Environment) -> Result<(Table, Locations), ConfigError> {
        let base_dir = self.base_dir();
        let mut errors = substitute_all(&mut self.root, environment, &base_dir);
        let mut inline = |path: &[&str], topic: &mut Value| {
            let Some(Value::String(file)) = topic.get("schema").cloned() else { return };
            match read_schema(&base_dir.join(&file), &file) {
                Ok(document) => topic["schema"] = document,
                Err(message) => errors.push(SettingError::new(&[path, &["schema"]].concat(), message)),
            }
        };
        if let Some(defaults) = self.root.get_mut("defaults").and_then(|defaults| defaults.get_mut("topic")) {
            inline(&["defaults", "topic"], defaults);
        }
        for (name, topic) in self.root.get_mut("topics").and_then(Value::as_object_mut).into_iter().flatten() {
            inline(&["topics", name], topic);
        }
        self.errors.extend(errors.iter().map(|error| self.locations.problem(&error.path, &error.message)));
        ConfigError::check(self.errors).map(|()| (self.root, self.locations))
    }
}

impl Running {
    pub fn new(loaded: &Loaded) -> Self {
        Self {
            server: loaded.server.clone(),
            server_shown: loaded.server_shown.clone(),
            tokens: loaded.tokens.clone(),
            base_dir: loaded.base_dir.clone(),
            store_flag: loaded.store_flag.clone(),
        }
    }

    /// Checks the tables of a request, and compares what the engine does not know of.
    pub fn compare(&self, root: Table) -> Result<Proposal, Vec<SettingError>> {
        let mut loader = Loader { base_dir: self.base_dir.clone(), may_read_files: false, errors: Vec::new() };
        let Tables { mut server, server_shown, tokens, engine } = loader.read(root, self.store_flag.as_ref());
        server.listen = self.server.listen;
        if tokens.is_empty() && !self.tokens.is_empty() {
            loader.errors.push(SettingError::new(&["tokens"], LAST_TOKEN));
        } else {
            loader.errors.extend(check_exposure(&server, &tokens).err());
        }
        if !loader.errors.is_empty() {
            return Err(loader.errors);
        }

        let fixed = KEYS_FIXED_AT_START.into_iter().filter(|key| self.server_shown.get(*key) != server_shown.get(*key));
        let https = (server.tls.is_some() != self.server.tls.is_some()).then_some("turning HTTPS on or off");
        let after_restart = fixed.chain(https).map(String::from).collect();
        let [old, new] = [self.server_shown.clone(), server_shown].map(|mut shown| {
            shown.retain(|name, _| SERVER_KEYS.iter().any(|key| key.name == name));
            shown
        });
        let server = SettingsChange::between("server", &old, &new, &[]).map(|change| Difference::of("", change));
        let replaced = |old: &Token, new: &Token| Vec::from_iter((old.secret != new.secret).then(|| "secret".into()));
        let tokens = Difference::among("token", [&self.tokens, &tokens], Token::shown, replaced);
        Ok(Proposal { engine, after_restart, server, tokens })
    }
}

impl Proposal {
    /// The engine's differences with these. Both have keys of `[server]`.
    pub fn differences_with(&mut self, engine: Vec<Difference>) -> Vec<Difference> {
        let (mut engine, mut server) = (engine.into_iter().peekable(), self.server.take());
        match (&mut server, engine.next_if(|first| first.kind == "server")) {
            (Some(ours), Some(theirs)) => {
                ours.old.extend(theirs.old);
                ours.new.extend(theirs.new);
            }
            (ours @ None, theirs) => *ours = theirs,
            (Some(_), None) => {}
        }
        server.into_iter().chain(self.tokens.drain(..)).chain(engine).collect()
    }
}
