//! One row of a table of keys. The same row reads a value, shows it, and documents it.

use serde_json::Value;

use super::units::quote;
use super::{SettingError, Table};
use crate::names::nearest;

/// A key of the table that fills `S`. Made with [`key!`](crate::key).
pub struct Key<S> {
    pub name: &'static str,
    /// As users would write it; empty if the key is unset by default, or its default depends on other keys.
    pub default: &'static str,
    pub meaning: &'static str,
    pub takes: fn() -> String,
    pub set: fn(&mut S, &Value) -> Result<(), String>,
    /// The value in `S`, given how it was written if it was.
    pub show: fn(&S, Option<&str>) -> Value,
}

/// `key!(name, field, kind, default, meaning)`, where `kind` is a [`Kind`](crate::settings::kinds::Kind).
#[macro_export]
macro_rules! key {
    ($name:literal, $($field:ident).+, $kind:expr, $default:literal, $meaning:literal) => {
        $crate::settings::key::Key {
            name: $name,
            default: $default,
            meaning: $meaning,
            takes: || $crate::settings::kinds::Kind::takes(&$kind),
            set: |settings, value| {
                $crate::settings::kinds::Kind::read(&$kind, value).map(|read| settings.$($field).+ = read)
            },
            show: |settings, written| $crate::settings::kinds::Kind::show(&$kind, &settings.$($field).+, written),
        }
    };
}

/// Sets each key of `table`, which stands at `path`, and returns what is wrong with it. `null` sets nothing.
/// `others` are keys that the table may hold and someone else reads.
pub fn apply<S>(keys: &[Key<S>], others: &[&str], table: &Table, path: &[&str], settings: &mut S) -> Vec<SettingError> {
    let mut errors = Vec::new();
    for (name, value) in table {
        let outcome = match keys.iter().find(|key| key.name == name) {
            Some(_) if value.is_null() => Ok(()),
            Some(key) => (key.set)(settings, value),
            None if others.contains(&name.as_str()) => Ok(()),
            None => Err(unknown("key", name, keys.iter().map(|key| key.name).chain(others.iter().copied()))),
        };
        errors.extend(outcome.err().map(|message| SettingError::new(&[path, &[name]].concat(), message)));
    }
    errors
}

/// Every key with its value. `written` finds what the user wrote for a key.
pub fn show<'a, 'k, S: 'k>(
    keys: impl IntoIterator<Item = &'k Key<S>>,
    settings: &S,
    written: impl Fn(&str) -> Option<&'a Value>,
) -> Table {
    let shown = |key: &Key<S>| (key.show)(settings, written(key.name).map_or(Some(key.default), Value::as_str));
    keys.into_iter().map(|key| (key.name.to_owned(), shown(key))).collect()
}

/// Says that `wrong` is no known `noun`, and names the nearest right one or else the choices.
pub fn unknown<'a>(noun: &str, wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED_MAX: usize = 40;
    let known: Vec<&str> = known.into_iter().collect();
    let refusal = format!("unknown {noun} {}", quote(wrong));
    match nearest(wrong, known.iter().copied()) {
        Some(right) => format!("{refusal}; did you mean {right:?}?"),
        None if known.is_empty() || known.len() > LISTED_MAX => refusal,
        None => format!("{refusal}; expected one of {}", known.join(", ")),
    }
}
