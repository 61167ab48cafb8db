//! The tables of a `forebay.toml` before they are checked. Translations of other products' files add to them.

use std::path::{Path, PathBuf};

use forebay::Table;
use serde_json::Value;

use super::{Document, Location, Locations, Problem};

#[derive(Clone, Debug, Default)]
pub struct Draft {
    /// Strings still hold their `${VAR}`s; text that must stay as it is goes through [`escape`](super::escape).
    pub root: Table,
    pub locations: Locations,
    /// The files that were read. Relative paths start at the first.
    pub files: Vec<PathBuf>,
    /// Found while translating, and reported together with those that loading finds.
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// What a translated file says that has no equivalent here and does no harm, and advice to its author.
    pub notes: Vec<Problem>,
    /// From `--store`, which beats the file.
    pub store: Option<forebay::Secret>,
    pub protean: Option<crate::compat::protean::Domain>,
    pub bunny: Option<std::sync::Arc<crate::compat::bunny::BunnyFile>>,
}

impl From<Document> for Draft {
    fn from(document: Document) -> Self {
        let files = vec![document.file.to_path_buf()];
        Self { root: document.root, locations: document.locations, files, ..Self::default() }
    }
}

impl Draft {
    pub fn get(&self, path: &[&str]) -> Option<&Value> {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(self.root.get(*first)?, |table, key| table.get(key))
    }

    /// Sets a key such as `["subscriptions", "billing", "timeout"]`, unless it is set: `forebay.toml` beats a
    /// translated file. Errors about the key will point at `location`.
    pub fn offer(&mut self, path: &[&str], value: impl Into<Value>, location: &Location) {
        let Some((key, tables)) = path.split_last() else { return };
        let mut table = &mut self.root;
        for name in tables {
            // Loading reports a value that stands where a table should.
            let Value::Object(inner) = table.entry(*name).or_insert(Table::new().into()) else { return };
            table = inner;
        }
        if table.contains_key(*key) {
            return;
        }
        table.insert((*key).to_owned(), value.into());
        for length in 1..=path.len() {
            if self.locations.get(&path[..length]).is_none() {
                self.locations.insert(&path[..length], location.clone());
            }
        }
    }

    /// Where relative paths start.
    pub(super) fn base_dir(&self) -> PathBuf {
        let folder = self.files.first().and_then(|file| file.parent()).unwrap_or(Path::new(""));
        std::path::absolute(Path::new(".").join(folder)).unwrap_or_else(|_| folder.to_owned())
    }
}
