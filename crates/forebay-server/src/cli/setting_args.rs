//! The `KEY=VALUE` arguments of `topics set` and `subscriptions set`, and the table of settings that both show.

use std::collections::BTreeMap;

use forebay::Table;
use http::{Method, StatusCode};
use serde_json::Value;

use super::output::{print, remark, table};
use super::text::{harmless, shortened};
use super::{CommandError, CommandResult};
use crate::client::{Client, ClientError};
use crate::config::read_text;

const VALUE_CHARACTERS_MAX: usize = 80;

#[derive(serde::Deserialize)]
struct Written {
    #[serde(default)]
    warnings: Vec<String>,
}

/// Creates the `noun` at `path`, or changes just these keys.
pub async fn set(client: &Client, path: &str, noun: &str, pairs: &[String]) -> CommandResult {
    let reply = client.call(Method::PATCH, path, &changes(pairs)?).await.map_err(wrong_value_is_usage)?;
    reply.json::<Written>()?.warnings.iter().for_each(|warning| remark(&format!("warning: {warning}")));
    print(&format!("{} {noun}.", if reply.status == StatusCode::CREATED { "Created" } else { "Changed" }))
}

pub fn wrong_value_is_usage(error: ClientError) -> CommandError {
    match error.status() {
        Some(StatusCode::UNPROCESSABLE_ENTITY) => CommandError::usage(harmless(&error.to_string())),
        _ => error.into(),
    }
}

/// The value parser of a `NAME=VALUE` flag.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no `=`")
}

fn changes(pairs: &[String]) -> CommandResult<Table> {
    let mut changes = Table::new();
    for (index, pair) in pairs.iter().enumerate() {
        // The argument is not repeated: it may be a secret that a stray space cut from its key.
        let (key, text) = pair.split_once('=').ok_or_else(|| {
            CommandError::usage(format!("setting {} has no `=`", index + 1))
                .hint("write each setting as KEY=VALUE, with no space around the `=`")
        })?;
        if changes.insert(key.to_owned(), value(key, text)?).is_some() {
            return Err(CommandError::usage(format!("{} is set twice", harmless(key))));
        }
    }
    Ok(changes)
}

fn value(key: &str, text: &str) -> CommandResult<Value> {
    match (key, literal(text)) {
        (_, Value::Null) => Ok(Value::Null),
        ("topics", list @ Value::Array(_)) => Ok(list),
        ("topics", _) => Ok(text.split(',').map(str::trim).filter(|topic| !topic.is_empty()).collect()),
        ("schema", Value::String(file)) => read_schema(&file),
        (_, literal) => Ok(literal),
    }
}

fn literal(text: &str) -> Value {
    if text.is_empty() {
        return Value::Null;
    }
    let as_toml = || {
        let value = text.parse::<toml::Value>().ok().filter(|value| !value.is_datetime())?;
        serde_json::to_value(value).ok().filter(|value| !value.is_null())
    };
    serde_json::from_str(text).ok().or_else(as_toml).unwrap_or_else(|| text.into())
}

fn read_schema(file: &str) -> CommandResult<Value> {
    let text = read_text(file.as_ref())
        .map_err(|error| CommandError::usage(format!("cannot read the schema {file}: {error}")))?;
    serde_json::from_str(&text).map_err(|error| CommandError::usage(format!("the schema {file} is not JSON: {error}")))
}

/// The settings that `keep` accepts by their origin.
pub fn settings_table(settings: &Table, origins: &BTreeMap<String, String>, keep: impl Fn(&str) -> bool) -> String {
    let rows = settings.iter().filter_map(|(key, value)| {
        let origin = origins.get(key).map_or("built-in", String::as_str);
        let shown = match value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            other => shortened(&other.to_string(), VALUE_CHARACTERS_MAX),
        };
        keep(origin).then(|| [key.clone(), shown, origin.to_owned()])
    });
    table(["SETTING", "VALUE", "FROM"], rows)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_is_json_or_toml_or_else_text() {
        for (key, text, expected) in [
            ("partitions", "12", json!(12)),
            ("max_backlog", "10_000", json!(10_000)),
            ("adaptive", "true", json!(true)),
            ("retention", "7d", json!("7d")),
            ("retention", "\"7d\"", json!("7d")),
            ("filter", "data.kind == 'a'", json!("data.kind == 'a'")),
            ("filter", "'a' in data.tags", json!("'a' in data.tags")),
            ("target", "http://127.0.0.1:1/a?b=c#d", json!("http://127.0.0.1:1/a?b=c#d")),
            ("headers", "{ X-Team = 'a' }", json!({"X-Team": "a"})),
            ("group", "2026-01-31", json!("2026-01-31")),
            ("rate_limit", "inf", json!("inf")),
            ("topics", "a, b", json!(["a", "b"])),
            ("topics", "2026", json!(["2026"])),
            ("topics", "[\"a\"]", json!(["a"])),
            ("match", "{customer='42'}", json!({"customer": "42"})),
            ("filter", "", Value::Null),
            ("schema", "null", Value::Null),
        ] {
            assert_eq!(value(key, text).unwrap(), expected, "{key}={text}");
        }
    }
}
