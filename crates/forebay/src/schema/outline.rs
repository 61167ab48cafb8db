//! How far a schema's references lead, which decides the stack, time and memory that compiling it takes. The compiler
//! has no bounds of its own, so a schema is measured first.

use std::collections::{HashMap, HashSet};

use forebay_core::filter::pattern_width;
use referencing::{Draft, List, Registry, Resolver, Uri};
use serde_json::Value;

/// Compiling and checking take stack in proportion to this.
pub const LEVELS_MAX: usize = 600;
/// Every part and every reference below an `$id` holds a copy of it.
const ID_BYTES_MAX: usize = 1024;
const COMPILING_STEPS_BASE: usize = 200_000;
const COMPILING_STEPS_PER_VALUE: usize = 8;
const BYTES_PER_STEP: usize = 64;
const NAMES_PER_STEP: usize = 16;
/// What a pattern that needs backtracking counts for.
const BACKTRACKING_WIDTH: u64 = 100_000;
/// The address of a document that gives itself none.
const BASE: &str = "json-schema:///";

#[derive(Debug, Default)]
pub struct Outline {
    values: usize,
    /// The greatest [`pattern_width`] of its patterns.
    pub pattern_width: u64,
}

impl Outline {
    pub fn of(document: &Value) -> Result<Self, String> {
        let mut outline = Self::default();
        outline.take_in(document, Draft::default(), 0)?;
        let unusable = |error: referencing::Error| format!("not a usable JSON Schema: {error}");
        let builder = Registry::new().retrieve_known_draft_meta_schemas(true).skip_ignored_conditionals();
        let registry = builder.add(BASE, document).and_then(|added| added.prepare()).map_err(unusable)?;
        let top = Part::top(&registry).map_err(unusable)?;

        let steps = COMPILING_STEPS_BASE + COMPILING_STEPS_PER_VALUE * outline.values;
        let too_costly = || {
            format!(
                "the schema takes more than {steps} steps to compile: a part is compiled again for each chain of $id \
                 and each unevaluatedProperties that leads to it; refer to shared parts by \"#/$defs/NAME\" or $anchor"
            )
        };
        let mut depths = Depths { targets: HashMap::new(), steps };
        depths.of_target(&top, LEVELS_MAX).ok_or_else(|| match depths.steps {
            0 => too_costly(),
            _ => format!("the schema nests more than {LEVELS_MAX} levels deep, following each $ref"),
        })?;
        let mut estimate = CompileCostEstimate { steps, compiled: HashSet::new(), compiling: Vec::new() };
        estimate.target(&top, 0, 0).ok_or_else(too_costly)?;
        Ok(outline)
    }

    /// `id_bytes` is the length of the ids around `value`, which a relative one adds to.
    fn take_in(&mut self, value: &Value, draft: Draft, id_bytes: usize) -> Result<(), String> {
        let draft = draft.detect(value);
        let id_bytes = id_bytes + draft.create_resource_ref(value).id().map_or(0, str::len);
        if id_bytes > ID_BYTES_MAX {
            return Err(format!("an $id of the schema, with those around it, is over {ID_BYTES_MAX} bytes"));
        }
        self.values += 1;
        let named =
            value.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(|named| named.keys());
        for pattern in value.get("pattern").and_then(Value::as_str).into_iter().chain(named.map(String::as_str)) {
            self.pattern_width = self.pattern_width.max(pattern_width(pattern).unwrap_or(BACKTRACKING_WIDTH));
        }
        contents(value).try_for_each(|(_, inner)| self.take_in(inner, draft, id_bytes))
    }
}

/// An item of an array has the name `""`.
fn contents(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let fields = value.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    fields.chain(value.as_array().into_iter().flatten().map(|item| ("", item)))
}

/// A value in a schema, with what its references are relative to.
#[derive(Clone)]
struct Part<'a> {
    value: &'a Value,
    resolver: Resolver<'a>,
    draft: Draft,
}

impl<'a> Part<'a> {
    fn top(registry: &'a Registry<'a>) -> Result<Self, referencing::Error> {
        let (value, resolver, draft) = registry.resolver(referencing::uri::from_str(BASE)?).lookup("#")?.into_inner();
        Ok(Self { value, resolver, draft })
    }

    fn inner(&self, value: &'a Value) -> Self {
        let draft = self.draft.detect(value);
        let rebased = self.resolver.descend_into(draft.create_resource_ref(value));
        Self { value, resolver: rebased.unwrap_or_else(|_| self.resolver.clone()), draft }
    }

    /// With the length of each reference. One that leads nowhere is left for the compiler to name.
    fn targets(&self) -> impl Iterator<Item = (Self, usize)> {
        ["$ref", "$dynamicRef", "$recursiveRef"].into_iter().filter_map(|keyword| {
            let reference = self.value.get(keyword)?.as_str()?;
            let resolved = match keyword {
                "$dynamicRef" => self.resolver.lookup_dynamic_ref(reference),
                "$recursiveRef" => self.resolver.lookup_recursive_ref(),
                _ => self.resolver.lookup(reference),
            };
            let (value, resolver, draft) = resolved.ok()?.into_inner();
            Some((Self { value, resolver, draft }, reference.len()))
        })
    }
}

/// The longest way down, following references but not going round their circles.
struct Depths {
    /// The levels of each target met, by its address; 0 while inside it.
    targets: HashMap<*const Value, usize>,
    steps: usize,
}

impl Depths {
    /// `None` if the levels are more than `allowed`, or the steps run out.
    fn of(&mut self, part: &Part, allowed: usize) -> Option<usize> {
        self.steps = self.steps.checked_sub(1)?;
        let (allowed, mut most) = (allowed.checked_sub(1)?, 0);
        for (target, _) in part.targets() {
            most = most.max(self.of_target(&target, allowed)?);
        }
        for (_, inner) in contents(part.value) {
            most = most.max(self.of(&part.inner(inner), allowed)?);
        }
        Some(most + 1)
    }

    fn of_target(&mut self, target: &Part, allowed: usize) -> Option<usize> {
        let address = std::ptr::from_ref(target.value);
        if let Some(&known) = self.targets.get(&address) {
            return Some(known).filter(|levels| *levels <= allowed);
        }
        self.targets.insert(address, 0);
        let levels = self.of(target, allowed)?;
        self.targets.insert(address, levels);
        Some(levels)
    }
}

/// The `$id`s that were passed on the way to a part.
type Scope = List<Uri<String>>;

/// Goes through a schema as the compiler will, and only counts. The compiler takes a target anew in each scope, so
/// parts with an `$id` that refer to each other multiply.
struct CompileCostEstimate {
    steps: usize,
    compiled: HashSet<(*const Value, Scope)>,
    compiling: Vec<(*const Value, Scope)>,
}

impl CompileCostEstimate {
    /// The order in which circles are entered differs from that of [`Depths`], and may lead deeper.
    const LEVELS_MAX: usize = 10 * LEVELS_MAX;

    /// `None` if the steps run out. Each part keeps its place in the document, which is `path_bytes` long.
    fn target(&mut self, target: &Part, path_bytes: usize, level: usize) -> Option<()> {
        let key = (std::ptr::from_ref(target.value), target.resolver.dynamic_scope());
        self.spend(self.compiling.len() / 8)?;
        let is_circle =
            |(outer, scope): &(_, Scope)| *outer == key.0 && target.resolver.binds_dynamic_anchors_like(scope);
        if self.compiling.iter().any(is_circle) || !self.compiled.insert(key.clone()) {
            return Some(());
        }
        self.compiling.push(key);
        self.part(target, false, path_bytes, level)?;
        self.compiling.pop().map(drop)
    }

    /// `has_names` says that its fields are the user's names, and not keywords.
    fn part(&mut self, part: &Part, has_names: bool, path_bytes: usize, level: usize) -> Option<()> {
        let level = Some(level + 1).filter(|level| *level <= Self::LEVELS_MAX)?;
        let place_bytes = || {
            let scope = part.resolver.dynamic_scope();
            path_bytes
                + part.resolver.base_uri().as_str().len()
                + scope.iter().map(|id| id.as_str().len() / 8).sum::<usize>()
        };
        self.spend(1 + (place_bytes() + part.value.as_str().map_or(0, str::len)) / BYTES_PER_STEP)?;
        if ["unevaluatedProperties", "unevaluatedItems"].iter().any(|keyword| part.value.get(keyword).is_some()) {
            self.gather_names(part)?;
        }
        part.targets().try_for_each(|(target, path_bytes)| self.target(&target, path_bytes, level))?;
        contents(part.value).try_for_each(|(name, value)| {
            let inner_has_names = match name {
                _ if has_names => false,
                "$defs" | "definitions" => return Some(()),
                name => matches!(name, "properties" | "patternProperties" | "dependentSchemas" | "dependencies"),
            };
            self.part(&part.inner(value), inner_has_names, path_bytes + name.len() + 1, level)
        })
    }

    /// Each `unevaluated` keyword gets its own copy of the names in all the parts that apply to the same value.
    fn gather_names(&mut self, part: &Part) -> Option<()> {
        let (mut waiting, mut seen) = (vec![part.clone()], HashSet::new());
        while let Some(part) = waiting.pop() {
            self.spend(1)?;
            if !seen.insert(std::ptr::from_ref(part.value)) {
                continue;
            }
            waiting.extend(part.targets().map(|(target, _)| target));
            for (keyword, value) in contents(part.value) {
                match keyword {
                    "properties" | "patternProperties" => {
                        self.spend(
                            contents(value).map(|(name, _)| 1 + name.len() / 16).sum::<usize>() / NAMES_PER_STEP,
                        )?;
                    }
                    "allOf" | "anyOf" | "oneOf" | "dependentSchemas" => {
                        waiting.extend(contents(value).map(|(_, branch)| part.inner(branch)));
                    }
                    "if" | "then" | "else" => waiting.push(part.inner(value)),
                    _ => {}
                }
            }
        }
        Some(())
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps = self.steps.checked_sub(steps)?;
        Some(())
    }
}
