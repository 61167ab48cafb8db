//! The kinds of value that keys take. A number or a boolean may be given as text, since `${VAR}` yields text.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use super::key::unknown;
use super::units::quote;
use super::{Secret, parse_duration, parse_size, show_duration, show_size};
use crate::filter::Filter;
use crate::matching::Match;
use crate::names::check_name;
use crate::order::OrderBy;

pub trait Kind {
    type Read;

    /// The error never holds a secret.
    fn read(&self, value: &Value) -> Result<Self::Read, String>;
    /// With secrets masked. `written` is the user's own spelling, if there is one.
    fn show(&self, value: &Self::Read, written: Option<&str>) -> Value;
    /// What the manual and errors say that it takes.
    fn takes(&self) -> String;
}

fn refusal(kind: &impl Kind, value: &Value) -> String {
    let found = match value {
        Value::String(text) => quote(text),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a table".into(),
        scalar => scalar.to_string(),
    };
    format!("expected {}, not {found}", kind.takes())
}

fn text<'a>(kind: &impl Kind, value: &'a Value) -> Result<&'a str, String> {
    value.as_str().ok_or_else(|| refusal(kind, value))
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

/// A key that may be unset.
pub struct Optional<K>(pub K);

impl<K: Kind> Kind for Optional<K> {
    type Read = Option<K::Read>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        self.0.read(value).map(Some)
    }

    fn show(&self, value: &Self::Read, written: Option<&str>) -> Value {
        value.as_ref().map_or(Value::Null, |value| self.0.show(value, written))
    }

    fn takes(&self) -> String {
        self.0.takes()
    }
}

/// A limit that the word `"none"` lifts, since TOML has no other way to undo what a profile or a default sets.
pub struct Limit<K>(pub K);

impl<K: Kind> Kind for Limit<K> {
    type Read = Option<K::Read>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        if is_word(value, "none") { Ok(None) } else { self.0.read(value).map(Some) }
    }

    fn show(&self, value: &Self::Read, written: Option<&str>) -> Value {
        value.as_ref().map_or(Value::Null, |value| self.0.show(value, written))
    }

    fn takes(&self) -> String {
        format!("{}, or \"none\"", self.0.takes())
    }
}

/// A whole number; the bounds stay below 2^53, so that every JSON reader keeps it exact.
pub struct Count<T>(pub RangeInclusive<T>);

impl<T: Copy + PartialOrd + Into<u64> + TryFrom<u64>> Kind for Count<T> {
    type Read = T;

    fn read(&self, value: &Value) -> Result<T, String> {
        let whole = number(value).filter(|number| *number >= 0.0 && number.fract() == 0.0);
        let count = whole.and_then(|number| T::try_from(number as u64).ok());
        count.filter(|count| self.0.contains(count)).ok_or_else(|| refusal(self, value))
    }

    fn show(&self, value: &T, _: Option<&str>) -> Value {
        Value::from((*value).into())
    }

    fn takes(&self) -> String {
        format!("a whole number from {} to {}", (*self.0.start()).into(), (*self.0.end()).into())
    }
}

pub struct Rate(pub RangeInclusive<f64>);

impl Kind for Rate {
    type Read = f64;

    fn read(&self, value: &Value) -> Result<f64, String> {
        number(value).filter(|rate| self.0.contains(rate)).ok_or_else(|| refusal(self, value))
    }

    fn show(&self, value: &f64, _: Option<&str>) -> Value {
        if value.fract() == 0.0 { Value::from(*value as u64) } else { Value::from(*value) }
    }

    fn takes(&self) -> String {
        format!("a number from {} to {}", self.0.start(), self.0.end())
    }
}

pub struct Flag;

impl Kind for Flag {
    type Read = bool;

    fn read(&self, value: &Value) -> Result<bool, String> {
        let spelt = || value.as_str()?.trim().to_ascii_lowercase().parse().ok();
        value.as_bool().or_else(spelt).ok_or_else(|| refusal(self, value))
    }

    fn show(&self, value: &bool, _: Option<&str>) -> Value {
        Value::from(*value)
    }

    fn takes(&self) -> String {
        "true or false".into()
    }
}

pub struct Span(pub RangeInclusive<Duration>);

impl Kind for Span {
    type Read = Duration;

    fn read(&self, value: &Value) -> Result<Duration, String> {
        let Some(text) = value.as_str() else {
            return Err(format!("{}; write it with a unit, such as \"30s\"", refusal(self, value)));
        };
        Some(parse_duration(text)?).filter(|span| self.0.contains(span)).ok_or_else(|| refusal(self, value))
    }

    fn show(&self, value: &Duration, written: Option<&str>) -> Value {
        let written = written.filter(|text| parse_duration(text).as_ref() == Ok(value));
        written.map_or_else(|| show_duration(*value), |text| text.trim().to_lowercase()).into()
    }

    fn takes(&self) -> String {
        format!("a duration from {} to {}", show_duration(*self.0.start()), show_duration(*self.0.end()))
    }
}

/// A duration, or `"forever"`.
pub struct OrForever(pub Span);

impl Kind for OrForever {
    type Read = Option<Duration>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        if is_word(value, "forever") {
            return Ok(None);
        }
        self.0.read(value).map(Some).map_err(|message| format!("{message} (\"forever\" keeps everything)"))
    }

    fn show(&self, value: &Self::Read, written: Option<&str>) -> Value {
        value.as_ref().map_or("forever".into(), |span| self.0.show(span, written))
    }

    fn takes(&self) -> String {
        format!("{}, or \"forever\"", self.0.takes())
    }
}

pub struct Size(pub RangeInclusive<u64>);

impl Kind for Size {
    type Read = u64;

    fn read(&self, value: &Value) -> Result<u64, String> {
        let bytes = value.as_u64().map_or_else(|| parse_size(text(self, value)?), Ok)?;
        if self.0.contains(&bytes) { Ok(bytes) } else { Err(refusal(self, value)) }
    }

    fn show(&self, value: &u64, written: Option<&str>) -> Value {
        let written = written.filter(|text| parse_size(text).as_ref() == Ok(value));
        written.map_or_else(|| show_size(*value), |text| text.trim().to_owned()).into()
    }

    fn takes(&self) -> String {
        format!("a size from {} to {}", show_size(*self.0.start()), show_size(*self.0.end()))
    }
}

/// One of a few words, in any letter case.
pub struct Word<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind for Word<T> {
    type Read = T;

    fn read(&self, value: &Value) -> Result<T, String> {
        let given = text(self, value)?;
        let found = self.0.iter().find(|(word, _)| is_word(value, word));
        found.map(|(_, meant)| *meant).ok_or_else(|| unknown("value", given, self.0.iter().map(|(word, _)| *word)))
    }

    fn show(&self, value: &T, _: Option<&str>) -> Value {
        self.0.iter().find(|(_, meant)| meant == value).map(|(word, _)| *word).into()
    }

    fn takes(&self) -> String {
        either(self.0.iter().map(|(word, _)| format!("{word:?}")).collect(), "or")
    }
}

/// `a, b or c`.
pub fn either(mut items: Vec<String>, conjunction: &str) -> String {
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} {conjunction} {last}", items.join(", ")) }
}

/// Text that a function turns into a value, and another turns back.
pub struct Parsed<T> {
    pub takes: &'static str,
    pub parse: fn(&str) -> Result<T, String>,
    pub show: fn(&T) -> String,
}

impl<T> Kind for Parsed<T> {
    type Read = T;

    fn read(&self, value: &Value) -> Result<T, String> {
        // A value of the wrong type may still be a secret, so it is not quoted.
        (self.parse)(value.as_str().ok_or_else(|| format!("expected {}, in quotes", self.takes))?)
    }

    fn show(&self, value: &T, _: Option<&str>) -> Value {
        (self.show)(value).into()
    }

    fn takes(&self) -> String {
        self.takes.into()
    }
}

fn one_line(text: &str, bytes_max: usize) -> Result<&str, String> {
    let fits = (1..=bytes_max).contains(&text.len()) && !text.contains(char::is_control);
    if fits { Ok(text) } else { Err(format!("expected 1 to {bytes_max} bytes without control characters")) }
}

/// A name of Forebay's own.
pub const NAME: Parsed<String> = Parsed {
    takes: "a name",
    parse: |text| check_name(text).map(|()| text.into()).map_err(|error| error.to_string()),
    show: String::clone,
};

/// A name that someone else chose, such as a broker's.
pub const TEXT: Parsed<String> =
    Parsed { takes: "text", parse: |text| one_line(text, 255).map(String::from), show: String::clone };

pub const PATH: Parsed<PathBuf> = Parsed {
    takes: "a path",
    parse: |text| one_line(text, 4096).map(PathBuf::from),
    show: |path| path.display().to_string(),
};

pub const SECRET: Parsed<Secret> =
    Parsed { takes: "text", parse: |text| one_line(text, 4096).map(Secret::new), show: |_| super::MASK.into() };

pub(super) const FILTER: Parsed<Filter> =
    Parsed { takes: "a CEL expression", parse: Filter::compile, show: |filter| filter.source().into() };

pub struct Matching;

impl Kind for Matching {
    type Read = Match;

    fn read(&self, value: &Value) -> Result<Match, String> {
        Match::from_value(value)
    }

    fn show(&self, value: &Match, _: Option<&str>) -> Value {
        value.to_value()
    }

    fn takes(&self) -> String {
        "a table of attributes, each with a value or a list of them".into()
    }
}

pub(super) const ORDER: Parsed<OrderBy> = Parsed {
    takes: "\"key\", \"partition\", \"topic\", \"none\", \"data.PATH\" or \"attributes.NAME\"",
    parse: |text| {
        let choices = ["key", "partition", "topic", "none", "data.PATH", "attributes.NAME"];
        one_line(text.trim(), 1024)?.parse().map_err(|_| unknown("order", text, choices))
    },
    show: OrderBy::to_string,
};

/// A list without repeats. A lone value is a list of one.
pub struct List<K>(pub K);

impl<K: Kind<Read = String>> Kind for List<K> {
    type Read = Vec<String>;

    fn read(&self, value: &Value) -> Result<Vec<String>, String> {
        const ITEMS_MAX: usize = 1000;
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if items.len() > ITEMS_MAX {
            return Err(format!("expected at most {ITEMS_MAX} items, not {}", items.len()));
        }
        let mut list = items.iter().map(|item| self.0.read(item)).collect::<Result<Vec<_>, _>>()?;
        let mut seen = HashSet::new();
        list.retain(|item| seen.insert(item.clone()));
        Ok(list)
    }

    fn show(&self, value: &Vec<String>, _: Option<&str>) -> Value {
        value.clone().into()
    }

    fn takes(&self) -> String {
        format!("{}, or a list of them", self.0.takes())
    }
}

/// The items of a list, as text. One text may hold several between commas, as `${VAR}` and the command line give them.
pub(super) fn texts(kind: &impl Kind, value: &Value, items_max: usize) -> Result<Vec<String>, String> {
    let item = |item: &Value| match item {
        Value::Number(number) => Ok(number.to_string()),
        _ => text(kind, item).map(|text| text.trim().to_owned()),
    };
    let items: Vec<String> = match value {
        Value::Array(items) => items.iter().take(items_max + 1).map(item).collect::<Result<_, _>>()?,
        Value::String(text) => {
            text.split(',').map(str::trim).filter(|part| !part.is_empty()).take(items_max + 1).map(Into::into).collect()
        }
        _ => vec![item(value)?],
    };
    if items.len() > items_max { Err(format!("expected at most {items_max} items")) } else { Ok(items) }
}

/// A JSON Schema itself. Whoever reads files turns a path into one first.
pub(super) struct Document;

impl Kind for Document {
    type Read = Value;

    fn read(&self, value: &Value) -> Result<Value, String> {
        if value.is_object() || value.is_boolean() { Ok(value.clone()) } else { Err(refusal(self, value)) }
    }

    fn show(&self, value: &Value, _: Option<&str>) -> Value {
        value.clone()
    }

    fn takes(&self) -> String {
        "a JSON Schema".into()
    }
}
