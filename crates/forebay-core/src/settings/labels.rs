//! `labels`: text to find subscriptions by.

use std::collections::BTreeMap;

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::kinds::Kind;
use super::units::quote;

const LABELS_MAX: usize = 32;
const NAME_BYTES_MAX: usize = 100;
const VALUE_BYTES_MAX: usize = 255;

/// Stands for a label's name and value in an index.
pub type LabelHash = u64;

pub fn label_hash(name: &str, value: &str) -> LabelHash {
    xxh3_64_with_seed(value.as_bytes(), xxh3_64(name.as_bytes()))
}

pub(super) struct Labels;

impl Kind for Labels {
    type Read = BTreeMap<String, String>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        let table = value.as_object().ok_or_else(|| format!("expected {}", self.takes()))?;
        if table.len() > LABELS_MAX {
            return Err(format!("expected at most {LABELS_MAX} labels, not {}", table.len()));
        }
        table.iter().map(|(name, value)| Ok((name.clone(), read_label(name, value)?))).collect()
    }

    fn show(&self, labels: &Self::Read, _: Option<&str>) -> Value {
        labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
    }

    fn takes(&self) -> String {
        format!("a table of up to {LABELS_MAX} texts")
    }
}

fn read_label(name: &str, value: &Value) -> Result<String, String> {
    // A list is asked for `label=NAME:VALUE`.
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) || name.contains(|letter: char| letter == ':' || letter.is_control())
    {
        return Err(format!("{} is no label's name: use 1 to {NAME_BYTES_MAX} bytes, without a colon", quote(name)));
    }
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Bool(_) => value.to_string(),
        Value::Number(number) if !number.is_f64() => value.to_string(),
        _ => return Err(format!("the label {} must be text, in quotes", quote(name))),
    };
    if text.len() > VALUE_BYTES_MAX || text.contains(char::is_control) {
        return Err(format!(
            "the label {} takes up to {VALUE_BYTES_MAX} bytes without control characters",
            quote(name)
        ));
    }
    Ok(text)
}
