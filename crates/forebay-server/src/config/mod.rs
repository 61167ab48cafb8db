//! The configuration file.
//!
//! Loading has three steps. `forebay.toml` becomes a [`Draft`]: its tables as written, with the [`Location`] of each key.
//! Another product's file is translated into more tables of the same draft. Then the draft's variables are
//! substituted and it is checked, so that an error points at the line that the user wrote, in whichever file.

mod coverage;
mod document;
mod draft;
mod files;
mod load;
pub mod patterns;
mod problem;
mod proposal;
#[cfg(test)]
mod reference;
mod scopes;
mod server;
mod store;
mod tokens;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use coverage::covers;
pub use document::Document;
pub use draft::Draft;
pub use files::{confine_target_ca, inline_schema, read_text};
use forebay::Secret;
pub use load::SECTIONS;
pub use problem::{ConfigError, Location, Locations, Problem};
pub use proposal::{LAST_TOKEN, Running};
pub use scopes::{SCOPE_KEYS, Scopes};
pub use server::{SERVER_KEYS, ServerSettings, parse_listen};
pub use store::StoreArg;
pub use tokens::{TOKEN_KEYS, Token};
pub use variables::{Environment, escape, replace_references, substitute, variable_or_file};

use crate::compat::bunny::BunnyFile;
use crate::compat::protean;

const DEFAULT_FILE: &str = "forebay.toml";

/// The files that settings come from.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConfigFiles {
    /// The configuration file [default: forebay.toml, if there is one]
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A Protean application's domain.toml or pyproject.toml, or the folder that holds it
    #[arg(long, value_name = "FILE")]
    pub protean: Option<PathBuf>,
    /// Bunny REST Proxy's config.yml
    #[arg(long, value_name = "FILE")]
    pub bunny: Option<PathBuf>,
    /// Its routes and subscribers are made at the start, so a reload keeps the file as it was then.
    #[arg(skip)]
    bunny_as_read: OnceLock<Result<Arc<BunnyFile>, ConfigError>>,
    /// Set once the default file has been found, so that a reload without it fails instead of emptying everything.
    #[arg(skip)]
    default_file: OnceLock<&'static Path>,
}

/// A configuration that has passed every check.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub server: ServerSettings,
    pub tokens: BTreeMap<String, Token>,
    pub engine: forebay::Config,
    /// Absolute: where relative paths start.
    pub base_dir: PathBuf,
    /// Each with its file and line.
    pub warnings: Vec<String>,
    /// For someone who comes from another product: what has no equivalent, and advice.
    pub notes: Vec<String>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
    /// `[server]` as users write it.
    pub server_shown: forebay::Table,
    /// The store that a flag or a variable has chosen, in place of the file's.
    pub store_flag: Option<Secret>,
    pub locations: Locations,
    pub protean: Option<protean::Domain>,
    pub bunny: Option<Arc<BunnyFile>>,
}

impl ConfigFiles {
    /// Reads and checks the files, with the flag's store in place of the file's.
    pub fn load(&self, store: &StoreArg) -> Result<Loaded, ConfigError> {
        self.draft_with(store.read().map_err(|why| Location::default().problem(why))?)?.load(&process_environment)
    }

    /// The tables of every file, with their variables not yet substituted.
    pub fn draft(&self) -> Result<Draft, ConfigError> {
        self.draft_with(None)
    }

    fn draft_with(&self, store: Option<Secret>) -> Result<Draft, ConfigError> {
        let environment = &process_environment;
        // A link that leads nowhere is a file that cannot be read, not the absence of one.
        if Path::new(DEFAULT_FILE).symlink_metadata().is_ok() {
            self.default_file.get_or_init(|| Path::new(DEFAULT_FILE));
        }
        let mut draft = match self.config.as_deref().or(self.default_file.get().copied()) {
            Some(path) => Draft::from(Document::read_toml(path)?),
            None => Draft::default(),
        };
        // Translating Protean's file checks the draft, which may hold options for this store.
        draft.store = store;
        if let Some(path) = &self.protean {
            protean::translate(path, environment, &mut draft)?;
        }
        if let Some(path) = &self.bunny {
            let file = self.bunny_as_read.get_or_init(|| BunnyFile::read(path, environment).map(Arc::new)).clone()?;
            file.translate(&mut draft);
            draft.bunny = Some(file);
        }
        Ok(draft)
    }
}

pub fn process_environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

impl Loaded {
    /// Refuses an open server beyond loopback. It is apart from loading, because `--listen` beats the file.
    pub fn check_exposure(&self) -> Result<(), ConfigError> {
        let checked = tokens::check_exposure(&self.server, &self.tokens);
        checked.map_err(|error| self.locations.problem(&error.path, error.message).into())
    }
}
