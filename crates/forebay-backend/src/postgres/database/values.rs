//! Parameters that know their types, so that no statement has to be prepared, and columns that never panic.

use forebay_core::time::Timestamp;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, ToSql, Type};

use crate::Result;
use crate::error::damaged;

/// A value, or an array of them.
pub trait Param: ToSql + Sync {
    fn sql_type(&self) -> Type;
}

pub type Params<'a> = &'a [&'a dyn Param];

macro_rules! params {
    ($($rust:ty => $one:ident, $many:ident;)*) => {$(
        params!(@is $one: $rust, Option<$rust>);
        params!(@is $many: Vec<$rust>, Option<Vec<$rust>>, Vec<Option<$rust>>, &[$rust], Option<&[$rust]>);
    )*};
    (@is $sql:ident: $($rust:ty),*) => {$(
        impl Param for $rust {
            fn sql_type(&self) -> Type {
                Type::$sql
            }
        }
    )*};
}

params! {
    bool => BOOL, BOOL_ARRAY;
    i16 => INT2, INT2_ARRAY;
    i32 => INT4, INT4_ARRAY;
    i64 => INT8, INT8_ARRAY;
    f64 => FLOAT8, FLOAT8_ARRAY;
    &str => TEXT, TEXT_ARRAY;
    String => TEXT, TEXT_ARRAY;
    &[u8] => BYTEA, BYTEA_ARRAY;
    Vec<u8> => BYTEA, BYTEA_ARRAY;
    serde_json::Value => JSONB, JSONB_ARRAY;
}

/// PostgreSQL's integers are signed, and a bound may be `MAX`.
pub fn signed(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// A name as an SQL identifier.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// One field of each item, as an array for `unnest`.
pub fn each<'a, T, U>(items: &'a [T], field: impl FnMut(&'a T) -> U) -> Vec<U> {
    items.iter().map(field).collect()
}

pub trait Columns {
    fn column<'a, T: FromSql<'a>>(&'a self, index: usize) -> Result<T>;

    fn count(&self, index: usize) -> Result<u64> {
        self.column::<i64>(index)?.try_into().map_err(damaged)
    }

    fn time(&self, index: usize) -> Result<Timestamp> {
        self.column(index).map(Timestamp::from_micros)
    }

    /// Text that is kept as `bytea`.
    fn text(&self, index: usize) -> Result<&str> {
        str::from_utf8(self.column(index)?).map_err(damaged)
    }
}

impl Columns for Row {
    fn column<'a, T: FromSql<'a>>(&'a self, index: usize) -> Result<T> {
        self.try_get(index).map_err(damaged)
    }
}
