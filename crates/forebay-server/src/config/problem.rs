//! What is wrong, and where it was written.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A key in a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub file: Option<Arc<Path>>,
    pub line: Option<usize>,
    /// The key as that file spells it, such as `server.profiles.reporting.max_retries`.
    pub key: String,
}

impl Location {
    pub fn file(file: &Path) -> Self {
        Self { file: Some(file.into()), ..Self::default() }
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem { location: self.clone(), message: message.into() }
    }

    /// `forebay.toml:12`, or as much of it as is known.
    pub fn file_and_line(&self) -> Option<String> {
        let file = self.file.as_ref()?.display();
        Some(self.line.map_or_else(|| file.to_string(), |line| format!("{file}:{line}")))
    }
}

/// An error or a warning. It shows no text of the file, since a secret may be on the same line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub location: Location,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file_and_line) = self.location.file_and_line() {
            write!(formatter, "{file_and_line}: ")?;
        }
        if !self.location.key.is_empty() {
            write!(formatter, "{}: ", self.location.key)?;
        }
        formatter.write_str(&self.message)
    }
}

/// Where each key was written, by its path.
#[derive(Clone, Debug, Default)]
pub struct Locations(BTreeMap<Vec<String>, Location>);

impl Locations {
    pub fn insert(&mut self, path: &[impl AsRef<str>], location: Location) {
        self.0.insert(owned(path), location);
    }

    pub fn get(&self, path: &[impl AsRef<str>]) -> Option<&Location> {
        self.0.get(&owned(path))
    }

    /// The location of a key; for one that was not written, that of the nearest table around it.
    pub fn near(&self, path: &[impl AsRef<str>]) -> Location {
        self.get(path).cloned().unwrap_or_else(|| {
            let around = (0..path.len()).rev().find_map(|length| self.get(&path[..length]));
            Location { key: dotted(path), ..around.cloned().unwrap_or_default() }
        })
    }

    pub fn problem(&self, path: &[impl AsRef<str>], message: impl Into<String>) -> Problem {
        self.near(path).problem(message)
    }
}

pub(super) fn owned(path: &[impl AsRef<str>]) -> Vec<String> {
    path.iter().map(|step| step.as_ref().to_owned()).collect()
}

/// A path as a TOML key.
pub(super) fn dotted(path: &[impl AsRef<str>]) -> String {
    let step = |step: &str| {
        let is_bare =
            !step.is_empty() && step.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if is_bare { step.to_owned() } else { format!("{step:?}") }
    };
    path.iter().map(|each| step(each.as_ref())).collect::<Vec<_>>().join(".")
}

/// Everything that is wrong with a configuration, in the order of its lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(Vec<Problem>);

impl ConfigError {
    /// `Ok` if there are no problems.
    pub fn check(mut problems: Vec<Problem>) -> Result<(), Self> {
        problems.sort();
        problems.dedup();
        if problems.is_empty() { Ok(()) } else { Err(Self(problems)) }
    }
}

impl From<Problem> for ConfigError {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [only] = self.0.as_slice() {
            return only.fmt(formatter);
        }
        write!(formatter, "the configuration has {} problems", self.0.len())?;
        self.0.iter().try_for_each(|problem| write!(formatter, "\n  {problem}"))
    }
}

impl std::error::Error for ConfigError {}
