//! One walk over a parsed filter: it refuses what could never work, compiles the patterns, and puts the filter on a
//! budget.

use std::sync::Arc;

use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};
use cel::{Context, IdedExpr};

use super::pattern::{self, Patterns};
use super::{ENV, NESTING_MAX, budget, equality};
use crate::settings::key::unknown;

const TYPES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
/// Only to suggest from; the environment decides what exists.
const USUAL_FUNCTIONS: [&str; 10] =
    ["has", "size", "contains", "startsWith", "endsWith", "matches", "exists", "all", "timestamp", "duration"];

/// What an expression is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Usage {
    #[default]
    Filter,
    /// A field of the event that a webhook becomes.
    Text,
}

impl Usage {
    pub fn noun(self) -> &'static str {
        if self == Self::Filter { "filter" } else { "expression" }
    }

    fn variables(self) -> &'static [&'static str] {
        if self == Self::Filter { &["data", "key", "topic", "attributes"] } else { &["data", "headers"] }
    }
}

pub(super) struct Fault {
    pub node: u64,
    pub message: String,
}

/// What the walk learnt.
#[derive(Debug)]
pub(super) struct ExpressionInfo {
    pub reads_data: bool,
    /// What it costs to evaluate every node once.
    pub steps: u64,
    /// `None` if the filter never calls `matches`.
    pub patterns: Option<Arc<Patterns>>,
}

pub(super) fn prepare(filter: &mut IdedExpr, usage: Usage) -> Result<ExpressionInfo, Fault> {
    let is_never_boolean = match &filter.expr {
        Expr::Literal(literal) => !matches!(literal, LiteralValue::Boolean(_)),
        Expr::Ident(name) => name != "data" && usage.variables().contains(&name.as_str()),
        other => matches!(other, Expr::List(_) | Expr::Map(_)),
    };
    if is_never_boolean && usage == Usage::Filter {
        return Err(Fault { node: filter.id, message: "a filter must give true or false".into() });
    }
    let mut walk = Walk { usage, ..Walk::default() };
    walk.value(filter)?;
    Ok(ExpressionInfo {
        reads_data: walk.reads_data,
        steps: walk.steps.unsigned_abs(),
        patterns: walk.patterns.map(Arc::new),
    })
}

pub(super) fn too_deep(usage: Usage) -> String {
    format!("the {} nests more than {NESTING_MAX} levels deep", usage.noun())
}

#[derive(Default)]
struct Walk {
    usage: Usage,
    /// The variables of the loops around the present node.
    bound: Vec<String>,
    depth: u16,
    /// What it costs to evaluate, once, every node seen so far.
    steps: i64,
    reads_data: bool,
    patterns: Option<Patterns>,
}

impl Walk {
    /// An expression whose whole value is used.
    fn value(&mut self, expression: &mut IdedExpr) -> Result<(), Fault> {
        if self.node(expression)? {
            budget::charge(expression, 0);
        }
        Ok(())
    }

    /// Returns whether the node is a variable or a path into one, so that only the path's end is charged.
    fn node(&mut self, expression: &mut IdedExpr) -> Result<bool, Fault> {
        let node = expression.id;
        let fault = |message| Fault { node, message };
        // The parser counts brackets and operators apart, and evaluation takes stack for both.
        if self.depth >= NESTING_MAX {
            return Err(fault(too_deep(self.usage)));
        }
        self.depth += 1;
        self.steps += 1;
        let mut is_path = false;
        match &mut expression.expr {
            Expr::Ident(name) => is_path = self.identifier(name).map_err(fault)?,
            Expr::Select(select) => {
                if self.is_headers(&select.operand) {
                    select.field.make_ascii_lowercase();
                }
                is_path = self.node(&mut select.operand)? && !select.test;
            }
            Expr::Call(call) => {
                check_function(call).map_err(fault)?;
                self.lower_header_name(call);
                is_path = self.call(node, call)?;
            }
            Expr::Comprehension(comprehension) => self.comprehension(comprehension)?,
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.value(item))?,
            Expr::Map(map) => map.entries.iter_mut().try_for_each(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => self.value(&mut entry.key).and_then(|()| self.value(&mut entry.value)),
                EntryExpr::StructField(_) => Ok(()),
            })?,
            Expr::Literal(LiteralValue::String(text)) => self.steps += (text.len() / budget::BYTES_PER_STEP) as i64,
            Expr::Literal(LiteralValue::Bytes(bytes)) => self.steps += (bytes.len() / budget::BYTES_PER_STEP) as i64,
            Expr::Literal(_) => {}
            Expr::Struct(_) | Expr::Unspecified => return Err(fault("there are no message types here".into())),
        }
        self.depth -= 1;
        Ok(is_path)
    }

    fn identifier(&mut self, name: &str) -> Result<bool, String> {
        let is_accumulator = name.starts_with('@');
        if self.bound.iter().any(|bound| bound == name) {
            return Ok(true);
        }
        if is_accumulator || TYPES.contains(&name) {
            return Ok(false);
        }
        self.reads_data |= name == "data";
        let variables = self.usage.variables();
        if variables.contains(&name) { Ok(true) } else { Err(unknown("variable", name, variables.iter().copied())) }
    }

    fn is_headers(&self, expression: &IdedExpr) -> bool {
        matches!(&expression.expr, Expr::Ident(name) if name == "headers" && !self.bound.contains(name))
    }

    /// Providers spell their headers' names with capitals, and `headers` has them in lower case.
    fn lower_header_name(&self, call: &mut CallExpr) {
        if let (operators::INDEX, [map, name]) | (operators::IN, [name, map]) =
            (call.func_name.as_str(), call.args.as_mut_slice())
            && self.is_headers(map)
            && let Expr::Literal(LiteralValue::String(text)) = &mut name.expr
        {
            *text = text.to_ascii_lowercase().into();
        }
    }

    fn call(&mut self, node: u64, call: &mut CallExpr) -> Result<bool, Fault> {
        if let (operators::INDEX, [container, index]) = (call.func_name.as_str(), call.args.as_mut_slice()) {
            let is_plain = matches!(index.expr, Expr::Literal(LiteralValue::Int(_) | LiteralValue::String(_)));
            self.value(index)?;
            // CEL copies a whole list into its error when the index turns out to be a fraction.
            return if is_plain { self.node(container) } else { self.value(container).map(|()| true) };
        }
        equality::replace_operator(call);
        call.target.as_deref_mut().into_iter().chain(&mut call.args).try_for_each(|operand| self.value(operand))?;
        if call.func_name == "matches" && call.args.len() + usize::from(call.target.is_some()) == 2 {
            let patterns = self.patterns.get_or_insert_default();
            match call.args.last().map(|pattern| &pattern.expr) {
                Some(Expr::Literal(LiteralValue::String(source))) => patterns.add_stated(source),
                Some(Expr::Literal(_)) => Err("a regex is a string".into()),
                _ => Ok(()),
            }
            .map_err(|message| Fault { node, message })?;
            pattern::replace_call(call);
        }
        Ok(false)
    }

    fn comprehension(&mut self, comprehension: &mut ComprehensionExpr) -> Result<(), Fault> {
        self.node(&mut comprehension.iter_range)?;
        let (bound_before, steps_before) = (self.bound.len(), self.steps);
        self.bound.extend([&comprehension.iter_var].into_iter().chain(&comprehension.iter_var2).cloned());
        self.value(&mut comprehension.loop_step)?;
        self.bound.truncate(bound_before);
        budget::charge(&mut comprehension.iter_range, self.steps - steps_before);
        Ok(())
    }
}

fn check_function(call: &CallExpr) -> Result<(), String> {
    let name = call.func_name.as_str();
    let is_operator = name.contains(|letter: char| letter.is_ascii_punctuation() && letter != '_');
    let mut context = Context::with_env(ENV.clone());
    // The environment tells which functions it has only by refusing a second one of the same name.
    if !is_operator && context.add_function(name, || true).is_ok() {
        return Err(unknown("function", name, USUAL_FUNCTIONS));
    }
    Ok(())
}
