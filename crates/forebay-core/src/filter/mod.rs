//! CEL filters over `data`, `key`, `topic` and `attributes`.

mod budget;
mod prepare;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt};
use cel::common::value::Val;
use cel::{Context, Env, ExecutionError, IdedExpr, ParseErrors};
use serde_json::Value;

use crate::event::Event;

pub const SOURCE_BYTES_MAX: usize = 4096;
/// Parsing and evaluating take stack in proportion to this.
pub const NESTING_MAX: u16 = 20;
/// An error may quote a part of the event, which can be as large as the event.
const MESSAGE_CHARS_MAX: usize = 200;

static ENV: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(budget::metered(Env::stdlib().with_optional_support(false))));

/// A compiled filter; cheap to clone.
#[derive(Clone, Debug)]
pub struct Filter(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: String,
    expression: IdedExpr,
    reads_data: bool,
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl Filter {
    /// The error gives the cause and its position in `source`.
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.trim().is_empty() || source.len() > SOURCE_BYTES_MAX {
            return Err(format!("a filter is a CEL expression of 1 to {SOURCE_BYTES_MAX} bytes"));
        }
        on_deep_stack(|| Self::parse(source))
    }

    fn parse(source: &str) -> Result<Self, String> {
        let parser = ENV.parser().max_recursion_depth(NESTING_MAX).error_recovery_limit(1);
        let (mut expression, positions) = parser.parse_with_source_info(source).map_err(syntax_error)?;
        let reads_data = prepare::prepare(&mut expression).map_err(|fault| {
            let offset = positions.offset_for(fault.node).map_or(0, |(start, _)| start as usize);
            let before = source.get(..offset).unwrap_or_default();
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            at(before.matches('\n').count() + 1, column, &fault.message)
        })?;
        Ok(Self(Arc::new(Compiled { source: source.into(), expression, reads_data })))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    /// An error is why the filter could not judge this event.
    pub fn accepts(&self, topic: &str, event: &Event) -> Result<bool, String> {
        let data = self.0.reads_data.then(|| event.data::<Value>());
        let mut context = Context::with_env(ENV.clone());
        if let Some(Ok(data)) = &data {
            context.add_variable_as_val("data", from_json(data));
        }
        context.add_variable_as_val("key", text(event.key.as_deref().unwrap_or_default()));
        context.add_variable_as_val("topic", text(topic));
        let attributes = event.attributes.iter().map(|(name, value)| (name.as_str(), text(value)));
        context.add_variable_as_val("attributes", map(attributes));

        match (budget::within(event.body.len(), || context.resolve(&self.0.expression))?, &data) {
            (Ok(cel::Value::Bool(accepted)), _) => Ok(accepted),
            (Ok(other), _) => Err(format!("the filter gave a value of type {}, not true or false", other.type_of())),
            // Only now, so that `topic == "images" || data.n > 1` can accept a body that is not JSON.
            (Err(_), Some(Err(error))) => Err(format!("the filter reads data, and the body is not JSON: {error}")),
            (Err(error), _) => Err(self.without_values(&error)),
        }
    }

    /// CEL's own messages quote their operands, and those who may read findings may not read events.
    fn without_values(&self, error: &ExecutionError) -> String {
        use ExecutionError as E;
        match error {
            E::NoSuchKey(key) if !self.source().contains(key.as_str()) => "No such key".into(),
            E::NoSuchKey(_) | E::NoSuchOverload(_) | E::UndeclaredReference(_) => error.to_string(),
            E::ValuesNotComparable(one, other) => format!("cannot compare {} with {}", one.type_of(), other.type_of()),
            E::UnsupportedBinaryOperator(name, one, other) => {
                format!("the operator {name} does not take {} and {}", one.type_of(), other.type_of())
            }
            E::FunctionError { function, .. } => format!("the function {function} failed on its arguments"),
            E::DivisionByZero(_) | E::RemainderByZero(_) => "division by zero".into(),
            E::Overflow(..) => "a number overflowed".into(),
            E::IndexOutOfBounds(_) => "an index is out of bounds".into(),
            _ => "a value has a type that the filter cannot use there".into(),
        }
    }
}

/// Runs a recursion that may be too deep for a worker's stack on a stack of its own.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(64 * 1024 * 1024);
        let working = builder.spawn_scoped(scope, work).map_err(|error| error.to_string())?;
        working.join().unwrap_or_else(|_| Err("it cannot be processed".into()))
    })
}

fn syntax_error(errors: ParseErrors) -> String {
    if errors.errors.iter().any(|error| error.msg.to_lowercase().contains("recursion")) {
        return prepare::too_deep();
    }
    let Some(first) = errors.errors.iter().find(|error| error.pos.0 > 0) else { return "not valid CEL".into() };
    // The parser goes on to list every token that it would have taken.
    let cause = first.msg.split(" expecting {").next().unwrap_or_default();
    at(first.pos.0.unsigned_abs(), first.pos.1.unsigned_abs(), cause)
}

fn at(line: usize, column: usize, cause: &str) -> String {
    format!(
        "at line {line}, column {column} of the filter: {}",
        cause.chars().take(MESSAGE_CHARS_MAX).collect::<String>()
    )
}

fn text(text: &str) -> Box<dyn Val + '_> {
    Box::new(CelString::from(text))
}

fn map<'a>(entries: impl Iterator<Item = (&'a str, Box<dyn Val + 'a>)>) -> Box<dyn Val + 'a> {
    Box::new(CelMap::from(entries.map(|(name, value)| (CelMapKey::from(name), value)).collect::<HashMap<_, _>>()))
}

/// Whole numbers become integers, so that they stay exact and work with `%` and `+ 1`.
fn from_json(value: &Value) -> Box<dyn Val + '_> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(flag) => Box::new(CelBool::from(*flag)),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => Box::new(CelInt::from(whole)),
            (None, Some(large)) => Box::new(CelUInt::from(large)),
            (None, None) => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(content) => text(content),
        Value::Array(items) => Box::new(CelList::from(items.iter().map(from_json).collect::<Vec<_>>())),
        Value::Object(fields) => map(fields.iter().map(|(name, value)| (name.as_str(), from_json(value)))),
    }
}
