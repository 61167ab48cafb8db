//! CEL expressions that give text, over a webhook's `data` and `headers`.

use std::collections::BTreeMap;
use std::sync::Arc;

use cel::ExecutionError;
use cel::common::types::{CelBool, CelDouble, CelInt, CelNull, CelString, CelUInt};
use cel::common::value::Val;

use super::prepare::Usage;
use super::{Compiled, SOURCE_BYTES_MAX, limit, on_deep_stack, text_map};
use crate::json::Document;

/// From here on, two different numbers of a body may be read as one double.
const EXACT_DOUBLE_MAX: f64 = (1u64 << 53) as f64;

/// A compiled expression; cheap to clone.
#[derive(Clone, Debug)]
pub struct Expression(Arc<Compiled>);

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl Expression {
    /// The error gives the cause and its position in `source`.
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.trim().is_empty() || source.len() > SOURCE_BYTES_MAX {
            return Err(format!("expected a CEL expression of 1 to {SOURCE_BYTES_MAX} bytes"));
        }
        on_deep_stack(|| Compiled::parse(source, Usage::Text)).map(|compiled| Self(Arc::new(compiled)))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub fn reads_data(&self) -> bool {
        self.0.info.reads_data
    }

    /// Its value as text, where `null` is empty. The names of `headers` are in lower case, and `data` is the parsed body.
    /// `None` if it needs more than `steps`, and its own limit allows more.
    pub fn text_within(
        &self,
        headers: &BTreeMap<String, String>,
        body_bytes: usize,
        data: Option<&Result<Document, String>>,
        steps: u64,
    ) -> Option<Result<String, String>> {
        self.0.evaluate_within(body_bytes, data, steps, |document| {
            let mut context = self.0.context(document)?;
            context.add_variable_as_val("headers", text_map(headers));
            let value = cel::Value::resolve_val(&self.0.expression, &context)?;
            as_text(value.as_ref())
        })
    }
}

fn as_text(value: &dyn Val) -> Result<String, ExecutionError> {
    if let Some(number) = value.downcast_ref::<CelDouble>().map(|number| **number) {
        let inexact = || limit("the expression gave a number that is too large to be exact".into());
        return (number.abs() < EXACT_DOUBLE_MAX).then(|| number.to_string()).ok_or_else(inexact);
    }
    (value.downcast_ref::<CelString>().map(|text| text.inner().to_owned()))
        .or_else(|| value.downcast_ref::<CelInt>().map(|number| number.inner().to_string()))
        .or_else(|| value.downcast_ref::<CelUInt>().map(|number| number.inner().to_string()))
        .or_else(|| value.downcast_ref::<CelBool>().map(|flag| flag.inner().to_string()))
        .or_else(|| value.downcast_ref::<CelNull>().map(|_| String::new()))
        .ok_or_else(|| limit(format!("the expression gave a value of type {}, not text", value.get_type().name())))
}
