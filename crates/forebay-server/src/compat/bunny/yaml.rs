//! A YAML file as a tree that knows the line of each key, read strictly: nothing is coerced.

use std::fmt;
use std::path::Path;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::config::{Location, Problem, read_text};

enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Raw)>),
}

struct RawVisitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Raw, E> {
            Ok(Raw::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("text, a number, true or false, a list or a mapping")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

pub struct Node {
    pub location: Location,
    pub shape: Shape,
}

pub enum Shape {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn read(file: &Path) -> Result<Self, Problem> {
        let top = Location::file(file);
        let text = read_text(file).map_err(|error| top.problem(format!("cannot be read: {error}")))?;
        let mut options = serde_saphyr::Options::default();
        options.strict_booleans = true;
        match serde_saphyr::from_str_with_options(&text, options) {
            Ok(raw) => Ok(Self::new(raw, top)),
            Err(error) => {
                let line = error.location().map(|location| location.line() as usize);
                // A snippet could show a token.
                let message = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
                Err(Location { line, ..top }.problem(format!("not valid YAML: {message}")))
            }
        }
    }

    fn new(raw: Raw, location: Location) -> Self {
        let within = |line: u64, key| Location { file: location.file.clone(), line: Some(line as usize), key };
        let shape = match raw {
            Raw::Scalar(value) => Shape::Scalar(value),
            Raw::List(items) => {
                let item = |(index, item): (_, Spanned<Raw>)| {
                    Self::new(item.value, within(item.referenced.line(), format!("{}[{index}]", location.key)))
                };
                Shape::List(items.into_iter().enumerate().map(item).collect())
            }
            Raw::Map(entries) => {
                let entry = |(name, value): (Spanned<String>, _)| {
                    let node = Self::new(value, within(name.defined.line(), key_within(&location, &name.value)));
                    (name.value, node)
                };
                Shape::Map(entries.into_iter().map(entry).collect())
            }
        };
        Self { location, shape }
    }

    pub fn to_json(&self) -> Value {
        match &self.shape {
            Shape::Scalar(value) => value.clone(),
            Shape::List(items) => items.iter().map(Self::to_json).collect(),
            Shape::Map(entries) => entries.iter().map(|(name, node)| (name, node.to_json())).collect(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Shape::Map(entries) = &self.shape else { return None };
        entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Where `key` is, or would be.
    pub fn location_of(&self, key: &str) -> Location {
        let absent = || Location { key: key_within(&self.location, key), ..self.location.clone() };
        self.get(key).map_or_else(absent, |node| node.location.clone())
    }
}

fn key_within(location: &Location, name: &str) -> String {
    if location.key.is_empty() { name.into() } else { format!("{}.{name}", location.key) }
}
