//! How far a schema's references lead, which decides the stack and the time that it takes.

use std::collections::HashMap;

use referencing::{Draft, Registry, Resolver};
use serde_json::Value;

/// Compiling and checking take stack in proportion to this.
pub const LEVELS_MAX: usize = 600;
/// The most parts of a schema that may be visited, for one part of an event, to say where the event is wrong.
const EXPLAINING_STEPS_MAX: usize = 200_000;
/// The address of a document that gives itself none.
const BASE: &str = "json-schema:///";

#[derive(Debug)]
pub struct Outline {
    registry: Registry<'static>,
    /// The longest way down, following references but not going round their circles.
    pub levels: usize,
    pub is_recursive: bool,
    pub has_choices: bool,
}

impl Outline {
    pub fn of(document: &Value) -> Result<Self, String> {
        let unusable = |error: referencing::Error| format!("not a usable JSON Schema: {error}");
        let builder = Registry::new().retrieve_known_draft_meta_schemas(true).skip_ignored_conditionals();
        let registry = builder.add(BASE, document.clone()).and_then(|added| added.prepare()).map_err(unusable)?;
        let mut survey = Survey::default();
        let levels = survey
            .levels_of_target(&Part::top(&registry).map_err(unusable)?, LEVELS_MAX)
            .ok_or_else(|| format!("the schema nests more than {LEVELS_MAX} levels deep, following each $ref"))?;
        Ok(Self { registry, levels, is_recursive: survey.is_recursive, has_choices: survey.has_choices })
    }

    /// A failed choice is explained branch by branch, with nothing remembered, so choices that lead to further choices
    /// can take exponential time.
    pub fn is_quick_to_explain(&self, data_depth: usize) -> bool {
        let mut steps = EXPLAINING_STEPS_MAX;
        Part::top(&self.registry).is_ok_and(|top| top.unfolds_within(data_depth, LEVELS_MAX, &mut steps))
    }
}

/// A value in a schema, with what its references are relative to.
struct Part<'a> {
    value: &'a Value,
    resolver: Resolver<'a>,
    draft: Draft,
}

impl<'a> Part<'a> {
    fn top(registry: &'a Registry<'a>) -> Result<Self, referencing::Error> {
        Self::named(&registry.resolver(referencing::uri::from_str(BASE)?), "#")
    }

    fn named(resolver: &Resolver<'a>, reference: &str) -> Result<Self, referencing::Error> {
        let (value, resolver, draft) = resolver.lookup(reference)?.into_inner();
        Ok(Self { value, resolver, draft })
    }

    fn inner(&self, value: &'a Value) -> Self {
        let draft = self.draft.detect(value);
        let rebased = self.resolver.in_subresource(draft.create_resource_ref(value));
        Self { value, resolver: rebased.unwrap_or_else(|_| self.resolver.clone()), draft }
    }

    fn contents(&self) -> impl Iterator<Item = Self> {
        let fields = self.value.as_object().into_iter().flat_map(|fields| fields.values());
        fields.chain(self.value.as_array().into_iter().flatten()).map(|value| self.inner(value))
    }

    /// A reference that leads nowhere is left for the compiler to name.
    fn targets(&self) -> impl Iterator<Item = Self> {
        let references = ["$ref", "$dynamicRef", "$recursiveRef"].map(|keyword| self.value.get(keyword)?.as_str());
        references.into_iter().flatten().filter_map(|reference| Self::named(&self.resolver, reference).ok())
    }

    /// Whether it ends within `levels` and `steps`, following every reference that data of this `depth` could reach.
    fn unfolds_within(&self, depth: usize, levels: usize, steps: &mut usize) -> bool {
        let (Some(levels), Some(steps_left)) = (levels.checked_sub(1), steps.checked_sub(1)) else { return false };
        *steps = steps_left;
        let mut unfolds = |part: Self, depth| part.unfolds_within(depth, levels, steps);
        let Some(fields) = self.value.as_object() else { return self.contents().all(|item| unfolds(item, depth)) };
        let deeper = depth.checked_sub(1);
        self.targets().all(|target| unfolds(target, depth))
            && fields.iter().all(|(keyword, value)| match keyword.as_str() {
                "$defs" | "definitions" => true,
                "properties" | "patternProperties" => {
                    deeper.is_none_or(|depth| self.inner(value).contents().all(|field| unfolds(field, depth)))
                }
                "additionalProperties" | "items" | "prefixItems" => {
                    deeper.is_none_or(|depth| unfolds(self.inner(value), depth))
                }
                _ => unfolds(self.inner(value), depth),
            })
    }
}

#[derive(Default)]
struct Survey {
    /// The levels of each target met, by its address; `None` while inside it.
    targets: HashMap<*const Value, Option<usize>>,
    is_recursive: bool,
    has_choices: bool,
}

impl Survey {
    /// `None` if they are more than `allowed`.
    fn levels(&mut self, part: &Part, allowed: usize) -> Option<usize> {
        let (allowed, mut most) = (allowed.checked_sub(1)?, 0);
        self.has_choices |= ["anyOf", "oneOf"].iter().any(|keyword| part.value.get(keyword).is_some());
        for target in part.targets() {
            most = most.max(self.levels_of_target(&target, allowed)?);
        }
        for inner in part.contents() {
            most = most.max(self.levels(&inner, allowed)?);
        }
        Some(most + 1)
    }

    fn levels_of_target(&mut self, target: &Part, allowed: usize) -> Option<usize> {
        let address = std::ptr::from_ref(target.value);
        if let Some(&known) = self.targets.get(&address) {
            self.is_recursive |= known.is_none();
            return Some(known.unwrap_or(0)).filter(|levels| *levels <= allowed);
        }
        self.targets.insert(address, None);
        let levels = self.levels(target, allowed)?;
        self.targets.insert(address, Some(levels));
        Some(levels)
    }
}
