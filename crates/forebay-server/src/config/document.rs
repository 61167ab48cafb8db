//! A TOML file as JSON values, with the line of each key.

use std::path::Path;
use std::sync::Arc;

use forebay::Table;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use super::files::read_text;
use super::problem::dotted;
use super::{ConfigError, Location, Locations, Problem};

#[derive(Clone, Debug)]
pub struct Document {
    pub file: Arc<Path>,
    pub root: Table,
    pub locations: Locations,
}

impl Document {
    pub fn read_toml(file: &Path) -> Result<Self, ConfigError> {
        let text = read_text(file).map_err(|error| Location::file(file).problem(format!("cannot be read: {error}")))?;
        Self::parse_toml(file, &text)
    }

    pub fn parse_toml(file: &Path, text: &str) -> Result<Self, ConfigError> {
        // A string of several lines must not depend on the editor that saved it.
        let text = text.replace("\r\n", "\n");
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let mut reader = Reader { file: file.into(), line_ends, locations: Locations::default(), problems: Vec::new() };
        // One slip derails the parser for the lines after it, so only the first is reported.
        let parsed = DeTable::parse(&text).map_err(|error| {
            let location = error.span().map_or(Location::file(file), |span| reader.location(span.start, &[]));
            location.problem(format!("not valid TOML: {}", error.message()))
        })?;
        reader.locations.insert(&[""; 0], Location::file(file));
        let root = reader.table(parsed.get_ref(), &[]);
        ConfigError::check(reader.problems)?;
        Ok(Self { file: reader.file, root, locations: reader.locations })
    }
}

struct Reader {
    file: Arc<Path>,
    line_ends: Vec<usize>,
    locations: Locations,
    problems: Vec<Problem>,
}

impl Reader {
    fn location(&self, offset: usize, path: &[&str]) -> Location {
        let line = self.line_ends.partition_point(|end| *end < offset) + 1;
        Location { file: Some(self.file.clone()), line: Some(line), key: dotted(path) }
    }

    fn table(&mut self, table: &DeTable, path: &[&str]) -> Table {
        let entries = table.iter().map(|(key, value)| {
            let path = [path, &[key.get_ref().as_ref()]].concat();
            self.locations.insert(&path, self.location(key.span().start, &path));
            (key.get_ref().to_string(), self.value(value.get_ref(), &path))
        });
        entries.collect()
    }

    fn value(&mut self, value: &DeValue, path: &[&str]) -> Value {
        let number = match value {
            DeValue::String(text) => return text.as_ref().into(),
            DeValue::Boolean(flag) => return (*flag).into(),
            DeValue::Datetime(time) => return time.to_string().into(),
            DeValue::Array(items) => return items.iter().map(|item| self.value(item.get_ref(), path)).collect(),
            DeValue::Table(table) => return self.table(table, path).into(),
            DeValue::Integer(whole) => i64::from_str_radix(whole.as_str(), whole.radix()).ok().map(Into::into),
            DeValue::Float(float) => float.as_str().parse().ok().and_then(serde_json::Number::from_f64),
        };
        if number.is_none() {
            self.problems.push(self.locations.problem(path, "the number is too large, or not a number"));
        }
        number.map_or(Value::Null, Value::Number)
    }
}
