//! `domain.toml` as Protean sees it: inside `pyproject.toml` if need be, and under the `PROTEAN_ENV` overlay.

use std::path::{Path, PathBuf};

use forebay::Table;
use serde_json::Value;

use crate::config::{ConfigError, Document, Environment, Location, Problem, substitute};

const FILE_NAMES: [&str; 3] = [".domain.toml", "domain.toml", "pyproject.toml"];

/// A key with its value and its location. A table's keys are entries of their own.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub name: String,
    pub value: Value,
    pub location: Location,
    pub entries: Vec<Entry>,
}

impl Entry {
    fn of(document: &Document, path: &[&str], value: &Value) -> Self {
        let inner = value.as_object().into_iter().flatten();
        Self {
            name: path.last().copied().unwrap_or_default().into(),
            value: if value.is_object() { Table::new().into() } else { value.clone() },
            location: document.locations.near(path),
            entries: inner.map(|(key, value)| Self::of(document, &[path, &[key]].concat(), value)).collect(),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    pub fn is_table(&self) -> bool {
        self.value.is_object()
    }

    /// The value with a table's keys in it.
    pub fn whole(&self) -> Value {
        let table = || self.entries.iter().map(|entry| (entry.name.clone(), entry.whole())).collect();
        if self.is_table() { table() } else { self.value.clone() }
    }

    /// The value after substitution.
    pub fn resolved(&self, environment: Environment) -> Result<Value, Problem> {
        let Some(text) = self.value.as_str() else { return Ok(self.value.clone()) };
        rescan(text, environment).map(Value::from).map_err(|message| self.location.problem(message))
    }

    /// Tables merge; anything else is replaced.
    fn overlay(&mut self, above: Entry) {
        for entry in above.entries {
            match self.entries.iter_mut().find(|below| below.name == entry.name) {
                Some(below) if below.is_table() && entry.is_table() => below.overlay(entry),
                Some(below) => *below = entry,
                None => self.entries.push(entry),
            }
        }
    }
}

/// Protean scans a result again, which is how `${A|${B}}` works there.
fn rescan(text: &str, environment: Environment) -> Result<String, String> {
    const SCANS_MAX: usize = 8;
    let mut text = text.to_owned();
    for _ in 0..SCANS_MAX {
        if !text.contains("${") {
            return Ok(text);
        }
        text = substitute(&text, environment)?;
    }
    Err("its variables refer to each other without end".into())
}

/// `path` is the file, or the folder that holds it.
pub(super) fn find(path: &Path) -> PathBuf {
    FILE_NAMES.iter().map(|name| path.join(name)).find(|file| file.is_file()).unwrap_or_else(|| path.to_owned())
}

pub(super) fn read(file: &Path, environment: Environment, warnings: &mut Vec<Problem>) -> Result<Entry, ConfigError> {
    let document = Document::read_toml(file)?;
    let whole = Entry::of(&document, &[], &document.root.clone().into());
    let mut root = match whole.get("tool").and_then(|tool| tool.get("protean")) {
        Some(embedded) => embedded.clone(),
        None if file.ends_with("pyproject.toml") => Err(whole.location.problem("there is no [tool.protean] table"))?,
        None => whole,
    };
    if let Some(name) = environment("PROTEAN_ENV").filter(|name| !name.is_empty()) {
        match root.get(&name).filter(|overlay| overlay.is_table()).cloned() {
            Some(overlay) => root.overlay(overlay),
            None => {
                warnings.push(root.location.problem(format!("PROTEAN_ENV is {name:?}, and no table has that name")))
            }
        }
    }
    Ok(root)
}
