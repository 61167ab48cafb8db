//! `--store`, and a URL as `[server] store`.

use forebay::{Secret, SettingError, Table};
use forebay_core::settings::{BackendSettings, STORE_BACKEND};
use serde_json::Value;

use super::{process_environment, variable_or_file};

#[derive(Clone, Default, clap::Args)]
pub struct StoreArg {
    /// Where definitions and, by default, topics are kept: a PostgreSQL or Redis URL, or a back end's name [default:
    /// embedded]
    #[arg(long, env = "FOREBAY_STORE", hide_env_values = true, value_name = "URL")]
    store: Option<String>,
}

impl std::fmt::Debug for StoreArg {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("StoreArg")
    }
}

impl From<String> for StoreArg {
    fn from(store: String) -> Self {
        Self { store: Some(store) }
    }
}

impl StoreArg {
    /// The flag or its variable, or else what the file of `FOREBAY_STORE_FILE` holds. An empty one is as good as none.
    pub fn read(&self) -> Result<Option<Secret>, String> {
        let store = match self.store.clone().filter(|store| !store.trim().is_empty()) {
            None => variable_or_file("FOREBAY_STORE", &process_environment)?,
            given => given,
        };
        Ok(store.as_deref().map(str::trim).filter(|store| !store.is_empty()).map(Secret::new))
    }
}

/// Puts `chosen` in place of the file's store, and makes a URL the `url` of `[backends.store]`, which may hold options
/// for it.
pub(super) fn choose_store(chosen: Option<&str>, server: &mut Table, backends: &mut Table) -> Result<(), SettingError> {
    let is_named = server.get("store").is_some_and(|written| written == STORE_BACKEND);
    server.extend(chosen.map(|store| ("store".to_owned(), store.into())));
    let url = server.get("store").and_then(Value::as_str).filter(|store| store.contains("://"));
    let Some(url) = url.map(str::to_owned) else { return Ok(()) };
    server.remove("store");
    let wrong = |message: String| SettingError::new(&["server", "store"], message);
    BackendSettings::from_url(&url).map_err(wrong)?;
    let Value::Object(table) = backends.entry(STORE_BACKEND).or_insert(Table::new().into()) else { return Ok(()) };
    if !is_named && table.get("url").is_some_and(|theirs| *theirs != *url) {
        return Err(wrong(format!("a URL makes the back end {STORE_BACKEND}, and the file has one with another URL")));
    }
    table.insert("url".into(), url.into());
    server.insert("store".into(), STORE_BACKEND.into());
    Ok(())
}
