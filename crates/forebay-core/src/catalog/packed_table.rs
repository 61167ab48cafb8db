//! A table as JSON, which takes a tenth of the memory.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::settings::Table;

#[derive(Clone, Debug, PartialEq)]
pub struct PackedTable(Arc<str>);

impl PackedTable {
    pub fn new(table: &Table) -> Self {
        Self(serde_json::to_string(table).expect("a table's keys are text").into())
    }

    pub fn unpack(&self) -> Table {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl Serialize for PackedTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PackedTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        if raw.get().starts_with('{') {
            Ok(Self(raw.get().into()))
        } else {
            Err(serde::de::Error::custom("expected a table"))
        }
    }
}
