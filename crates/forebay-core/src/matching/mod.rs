//! A subscription's `match`: conditions on an event's attributes, simple enough to be indexed.

mod index;
mod narrowing;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use index::MatchIndex;
use serde_json::Value;

use crate::event::Event;
use crate::settings::units::quote;

pub const CONDITIONS_MAX: usize = 16;
/// Over all of a rule's attributes.
pub const VALUES_MAX: usize = 1000;
/// Of one name or one value.
pub const TEXT_BYTES_MAX: usize = 256;

const BETWEEN_CONDITIONS: char = '\n';
const BEFORE_VALUE: char = '\t';
const LIST: char = '[';
const SINGLE: char = '=';

/// Attributes, each with the values that it may have. All must hold. A final `*` in a value matches any rest.
#[derive(Clone, PartialEq, Eq)]
pub struct Match(Arc<Conditions>);

/// One text, since a server may hold 100,000: a line for each attribute, in the order of their names. It has
/// [`LIST`] or [`SINGLE`], the name, and the values.
#[derive(PartialEq, Eq)]
struct Conditions(Box<str>);

/// One attribute of a [`Match`].
#[derive(Clone, Copy, Debug)]
pub struct Condition<'a> {
    /// In lower case.
    pub name: &'a str,
    values: &'a str,
    is_list: bool,
}

impl<'a> Condition<'a> {
    /// As written, with any final `*`. There is at least one.
    pub fn values(self) -> impl Iterator<Item = &'a str> {
        self.values.split(BEFORE_VALUE)
    }

    pub fn accepts(self, value: &str) -> bool {
        self.values().any(|wanted| wanted.strip_suffix('*').map_or(value == wanted, |start| value.starts_with(start)))
    }
}

impl Match {
    /// Reads a table such as `{"customer": "42", "type": ["order.*"]}`. The error says what is wrong with it.
    pub fn from_value(table: &Value) -> Result<Self, String> {
        let table = table.as_object().ok_or(r#"expected a table of attributes, as in { customer = "42" }"#)?;
        if !(1..=CONDITIONS_MAX).contains(&table.len()) {
            return Err(format!("expected 1 to {CONDITIONS_MAX} attributes, not {}", table.len()));
        }
        let (mut lines, mut count) = (BTreeMap::new(), 0);
        for (name, wanted) in table {
            let values = wanted.as_array().map_or(std::slice::from_ref(wanted), Vec::as_slice);
            count += values.len();
            if count > VALUES_MAX {
                return Err(format!("expected at most {VALUES_MAX} values in all"));
            }
            let lowered = name.to_lowercase();
            let line = line_of(&lowered, values, wanted.is_array())
                .map_err(|why| format!("the attribute {} {why}", quote(name)))?;
            if lines.insert(lowered, line).is_some() {
                return Err(format!("the attribute {} is named twice; letter case does not count", quote(name)));
            }
        }
        let text = Vec::from_iter(lines.into_values()).join(BETWEEN_CONDITIONS.encode_utf8(&mut [0]));
        Ok(Self(Arc::new(Conditions(text.into()))))
    }

    /// As users write it.
    pub fn to_value(&self) -> Value {
        let shown = |condition: Condition<'_>| match condition.is_list {
            true => (condition.name.to_owned(), Value::from_iter(condition.values())),
            false => (condition.name.to_owned(), Value::from(condition.values)),
        };
        Value::Object(self.conditions().map(shown).collect())
    }

    /// In the order of their names.
    pub fn conditions(&self) -> impl Iterator<Item = Condition<'_>> {
        self.0.0.split(BETWEEN_CONDITIONS).filter_map(|line| {
            let (name, values) = line.get(1..)?.split_once(BEFORE_VALUE)?;
            Some(Condition { name, values, is_list: line.starts_with(LIST) })
        })
    }

    pub fn accepts(&self, event: &Event) -> bool {
        // Forebay publishes names in lower case, but a broker's other clients need not.
        self.conditions().all(|condition| {
            let mut attributes = event.attributes.iter();
            attributes.any(|(name, value)| name.eq_ignore_ascii_case(condition.name) && condition.accepts(value))
        })
    }
}

impl fmt::Debug for Match {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.to_value())
    }
}

/// The error completes "the attribute NAME".
fn line_of(name: &str, values: &[Value], is_list: bool) -> Result<String, String> {
    let fits = |text: &str| text.len() <= TEXT_BYTES_MAX && !text.contains(char::is_control);
    if name.is_empty() || !fits(name) {
        return Err(format!("needs a name of 1 to {TEXT_BYTES_MAX} bytes without control characters"));
    } else if values.is_empty() {
        return Err("has an empty list, which no event would match".into());
    }
    let mut line = format!("{}{name}", if is_list { LIST } else { SINGLE });
    for value in values {
        line.push(BEFORE_VALUE);
        match value {
            Value::String(text) if fits(text) => line += text,
            Value::String(_) => {
                return Err(format!("takes values of at most {TEXT_BYTES_MAX} bytes without control characters"));
            }
            Value::Bool(flag) => line += &flag.to_string(),
            Value::Number(number) if !number.is_f64() => line += &number.to_string(),
            _ => return Err("takes text in quotes, or a list of such texts".into()),
        }
    }
    Ok(line)
}
