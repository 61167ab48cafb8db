//! CEL filters over `data`, `key`, `topic` and `attributes`.

mod budget;
mod data;
mod equality;
mod expression;
mod pattern;
mod prepare;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use cel::common::types::{CelBool, CelMap, CelMapKey, CelString};
use cel::common::value::Val;
use cel::{Context, Env, ExecutionError, IdedExpr, ParseErrors};

use crate::event::Event;
use crate::json::Document;
pub use expression::Expression;
pub use pattern::pattern_width;
use prepare::{ExpressionInfo, Usage};

pub const SOURCE_BYTES_MAX: usize = 4096;
/// Parsing and evaluating take stack in proportion to this.
pub const NESTING_MAX: u16 = 20;
/// The stack that [`on_deep_stack`] gives.
pub const DEEP_STACK_BYTES: usize = 64 * 1024 * 1024;
/// An error may quote a part of the event, which can be as large as the event.
const MESSAGE_CHARS_MAX: usize = 200;
/// The function that an error is said to come from when its message is ours, and quotes nothing.
const LIMIT: &str = "@limit";

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(false);
    budget::declare(&mut env);
    equality::declare(&mut env);
    pattern::declare(&mut env);
    Arc::new(env)
});

/// By source. Settings are resolved again at each change, and many subscriptions may share a filter.
static IN_USE: LazyLock<Mutex<HashMap<String, Weak<Compiled>>>> = LazyLock::new(Mutex::default);

/// A compiled filter; cheap to clone.
#[derive(Clone, Debug)]
pub struct Filter(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: String,
    usage: Usage,
    expression: IdedExpr,
    info: ExpressionInfo,
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl Filter {
    /// The error gives the cause and its position in `source`. It costs nothing while an equal filter exists.
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.trim().is_empty() || source.len() > SOURCE_BYTES_MAX {
            return Err(format!("a filter is a CEL expression of 1 to {SOURCE_BYTES_MAX} bytes"));
        }
        let in_use = || IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(compiled) = in_use().get(source).and_then(Weak::upgrade) {
            return Ok(Self(compiled));
        }
        let filter = Self(Arc::new(on_deep_stack(|| Compiled::parse(source, Usage::Filter))?));
        let mut in_use = in_use();
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, compiled| compiled.strong_count() > 0);
            let kept = in_use.len();
            in_use.reserve(kept);
        }
        in_use.insert(source.into(), Arc::downgrade(&filter.0));
        Ok(filter)
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub fn reads_data(&self) -> bool {
        self.0.info.reads_data
    }

    /// An error is why the filter could not judge this event.
    pub fn accepts(&self, topic: &str, event: &Event) -> Result<bool, String> {
        let data = self.reads_data().then(|| Document::parse(&event.body));
        self.accepts_within(topic, event, data.as_ref(), u64::MAX).expect("the filter's own limit is lower")
    }

    /// `data` is the parsed body, if the filter [reads it](Self::reads_data). `None` if the filter needs more than
    /// `steps`, and its own limit allows more.
    pub fn accepts_within(
        &self,
        topic: &str,
        event: &Event,
        data: Option<&Result<Document, String>>,
        steps: u64,
    ) -> Option<Result<bool, String>> {
        self.0.evaluate_within(event.body.len(), data, steps, |document| self.resolve(topic, event, document))
    }

    fn resolve(&self, topic: &str, event: &Event, data: Option<&Document>) -> Result<bool, ExecutionError> {
        let mut context = self.0.context(data)?;
        context.add_variable_as_val("key", text(event.key.as_deref().unwrap_or_default()));
        context.add_variable_as_val("topic", text(topic));
        context.add_variable_as_val("attributes", text_map(&event.attributes));

        let value = cel::Value::resolve_val(&self.0.expression, &context)?;
        value.downcast_ref::<CelBool>().map(|accepted| *accepted.inner()).ok_or_else(|| {
            limit(format!("the filter gave a value of type {}, not true or false", value.get_type().name()))
        })
    }
}

impl Compiled {
    fn parse(source: &str, usage: Usage) -> Result<Self, String> {
        let parser = ENV.parser().max_recursion_depth(NESTING_MAX).error_recovery_limit(1);
        let (mut expression, positions) =
            parser.parse_with_source_info(source).map_err(|errors| syntax_error(errors, usage))?;
        let info = prepare::prepare(&mut expression, usage).map_err(|fault| {
            let offset = positions.offset_for(fault.node).map_or(0, |(start, _)| start as usize);
            let before = source.get(..offset).unwrap_or_default();
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            at(usage, before.matches('\n').count() + 1, column, &fault.message)
        })?;
        Ok(Self { source: source.into(), usage, expression, info })
    }

    /// Runs `resolve` on a budget of `steps`, and words its error. `None` if its own limit allows more.
    fn evaluate_within<T>(
        &self,
        body_bytes: usize,
        data: Option<&Result<Document, String>>,
        steps: u64,
        resolve: impl FnOnce(Option<&Document>) -> Result<T, ExecutionError>,
    ) -> Option<Result<T, String>> {
        let (data, steps_max) = (data.filter(|_| self.info.reads_data), budget::steps_max(body_bytes));
        let (document, noun) = (data.and_then(|data| data.as_ref().ok()), self.usage.noun());
        let Some(outcome) = budget::within(steps.min(steps_max), || resolve(document)) else {
            return (steps >= steps_max)
                .then(|| Err(format!("the {noun} needs more than {steps_max} steps for this event")));
        };
        Some(outcome.map_err(|error| match (&error, data) {
            // Only now, so that `topic == "images" || data.n > 1` can accept a body that is not JSON.
            (_, Some(Err(error))) => format!("the {noun} reads data, and the body is not JSON: {error}"),
            (ExecutionError::NoSuchOverload(_), Some(Ok(document)))
                if document.has_nan() && error.to_string().contains("double") =>
            {
                format!("{error}; the body has a NaN, which is neither less nor more than any number")
            }
            _ => self.without_values(&error),
        }))
    }

    /// Pays for one evaluation, and gives it `data`.
    fn context<'a>(&'a self, data: Option<&'a Document>) -> Result<Context<'a, 'a>, ExecutionError> {
        budget::spend(self.info.steps)?;
        let mut context = Context::with_env(ENV.clone());
        if let Some(data) = data {
            context.add_variable_as_val("data", data::from_json(data.root()));
        }
        if let Some(patterns) = &self.info.patterns {
            context.add_variable_as_val(pattern::VARIABLE, Box::new(pattern::InUse::new(patterns)));
        }
        Ok(context)
    }

    /// CEL's own messages quote their operands, and those who may read findings may not read events.
    fn without_values(&self, error: &ExecutionError) -> String {
        use ExecutionError as E;
        match error {
            E::NoSuchKey(key) if key.is_empty() || !self.source.contains(key.as_str()) => "No such key".into(),
            E::NoSuchKey(_) | E::NoSuchOverload(_) | E::UndeclaredReference(_) => error.to_string(),
            E::ValuesNotComparable(one, other) => format!("cannot compare {} with {}", one.type_of(), other.type_of()),
            E::UnsupportedBinaryOperator(name, one, other) => {
                format!("the operator {name} does not take {} and {}", one.type_of(), other.type_of())
            }
            E::FunctionError { function, message } if function == LIMIT => message.clone(),
            E::FunctionError { function, .. } => format!("the function {function} failed on its arguments"),
            E::DivisionByZero(_) | E::RemainderByZero(_) => "division by zero".into(),
            E::Overflow(..) => "a number overflowed".into(),
            E::IndexOutOfBounds(_) => "an index is out of bounds".into(),
            _ => format!("a value has a type that the {} cannot use there", self.usage.noun()),
        }
    }
}

/// Runs a recursion that may be too deep for a worker's stack on a stack of its own.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(DEEP_STACK_BYTES);
        let working = builder.spawn_scoped(scope, work).map_err(|error| error.to_string())?;
        working.join().unwrap_or_else(|_| Err("it cannot be processed".into()))
    })
}

fn syntax_error(errors: ParseErrors, usage: Usage) -> String {
    if errors.errors.iter().any(|error| error.msg.to_lowercase().contains("recursion")) {
        return prepare::too_deep(usage);
    }
    let Some(first) = errors.errors.iter().find(|error| error.pos.0 > 0) else { return "not valid CEL".into() };
    // The parser goes on to list every token that it would have taken.
    let cause = first.msg.split(" expecting {").next().unwrap_or_default();
    at(usage, first.pos.0.unsigned_abs(), first.pos.1.unsigned_abs(), cause)
}

fn at(usage: Usage, line: usize, column: usize, cause: &str) -> String {
    format!(
        "at line {line}, column {column} of the {}: {}",
        usage.noun(),
        cause.chars().take(MESSAGE_CHARS_MAX).collect::<String>()
    )
}

fn text(text: &str) -> Box<dyn Val + '_> {
    Box::new(CelString::from(text))
}

fn text_map(texts: &BTreeMap<String, String>) -> Box<dyn Val + '_> {
    let entries = texts.iter().map(|(name, value)| (CelMapKey::from(name.as_str()), text(value)));
    Box::new(CelMap::from(entries.collect::<HashMap<_, _>>()))
}

/// An error whose message is shown as it is.
fn limit(message: String) -> ExecutionError {
    ExecutionError::function_error(LIMIT, message)
}
