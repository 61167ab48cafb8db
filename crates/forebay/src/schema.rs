//! A topic's JSON Schema.

use std::collections::HashSet;
use std::fmt::Display;

use forebay_core::filter::on_deep_stack;
use jsonschema::{ValidationError, Validator};
use serde_json::Value;

/// An error may quote a part of the event, which can be as large as the event.
const MESSAGE_CHARS_MAX: usize = 300;
/// Compiling and checking take stack in proportion to this.
const LEVELS_MAX: usize = 600;
/// The most parts of a schema that may be visited, for one part of an event, to say where the event is wrong.
const EXPLAINING_STEPS_MAX: usize = 200_000;

#[derive(Debug)]
pub struct Schema {
    validator: Validator,
    /// The document, if it has choices. A failed choice is explained branch by branch, with nothing remembered, so
    /// choices that lead to further choices can take exponential time.
    with_choices: Option<Value>,
}

impl Schema {
    /// The error gives the position in `document`. A `$ref` never leads to a URL or a file.
    pub fn compile(document: &Value) -> Result<Self, String> {
        on_deep_stack(|| {
            if !is_shallow(document, document, LEVELS_MAX, &mut HashSet::new()) {
                return Err(format!("the schema nests more than {LEVELS_MAX} levels deep, following each $ref"));
            }
            let built = jsonschema::options().offline().should_validate_formats(true).build(document);
            let validator =
                built.map_err(|error| format!("not a usable JSON Schema: {}", located(&error, "the top")))?;
            let text = document.to_string();
            let has_choices = text.contains("\"anyOf\"") || text.contains("\"oneOf\"");
            Ok(Self { validator, with_choices: has_choices.then(|| document.clone()) })
        })
    }

    /// The error names the path of the first field that is wrong.
    pub fn check(&self, body: &[u8]) -> Result<(), String> {
        let data: Value = serde_json::from_slice(body).map_err(|error| format!("the body is not JSON: {error}"))?;
        if let Some(document) = &self.with_choices {
            if self.validator.is_valid(&data) {
                return Ok(());
            }
            let mut steps = EXPLAINING_STEPS_MAX;
            if !unfolds_within(document, document, depth(&data), LEVELS_MAX, &mut steps) {
                return Err("it fails the schema, whose choices nest too deeply here to name the field".into());
            }
        }
        self.validator.validate(&data).map_err(|error| located(&error, "the top of the body"))
    }
}

fn depth(data: &Value) -> usize {
    let fields = data.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(data.as_array().into_iter().flatten()).map(|inner| 1 + depth(inner)).max().unwrap_or(0)
}

/// Whether `value` ends within `levels` and `steps`, following every `$ref` that data of this `depth` could reach.
fn unfolds_within(document: &Value, value: &Value, depth: usize, levels: usize, steps: &mut usize) -> bool {
    let (Some(levels), Some(steps_left)) = (levels.checked_sub(1), steps.checked_sub(1)) else { return false };
    *steps = steps_left;
    let mut unfolds = |inner: &Value, depth| unfolds_within(document, inner, depth, levels, steps);
    match value {
        Value::Array(items) => items.iter().all(|item| unfolds(item, depth)),
        Value::Object(fields) => fields.iter().all(|(keyword, inner)| match (keyword.as_str(), inner) {
            ("$defs" | "definitions", _) => true,
            ("$ref", Value::String(reference)) => {
                let target = reference.strip_prefix('#').and_then(|pointer| document.pointer(pointer));
                target.is_none_or(|target| unfolds(target, depth))
            }
            ("properties" | "patternProperties" | "additionalProperties" | "items" | "prefixItems", _) => {
                depth.checked_sub(1).is_none_or(|depth| unfolds(inner, depth))
            }
            _ => unfolds(inner, depth),
        }),
        _ => true,
    }
}

/// Whether `value` ends within `levels`, following each `$ref` the first time that it is met.
fn is_shallow<'a>(document: &'a Value, value: &'a Value, levels: usize, seen: &mut HashSet<&'a str>) -> bool {
    let Some(levels) = levels.checked_sub(1) else { return false };
    let pointer = value.get("$ref").and_then(Value::as_str).and_then(|reference| reference.strip_prefix('#'));
    let target = pointer.filter(|pointer| seen.insert(pointer)).and_then(|pointer| document.pointer(pointer));
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    let items = value.as_array().into_iter().flatten();
    target.into_iter().chain(fields).chain(items).all(|inner| is_shallow(document, inner, levels, seen))
}

fn located(error: &ValidationError, top: &str) -> String {
    let path = error.instance_path();
    let message = Some(error.to_string()).filter(|message| message.len() <= MESSAGE_CHARS_MAX);
    let message = message.unwrap_or_else(|| shortened(error.masked_with("the value")));
    if path.as_str().is_empty() { format!("at {top}: {message}") } else { format!("at {}: {message}", shortened(path)) }
}

fn shortened(text: impl Display) -> String {
    text.to_string().chars().take(MESSAGE_CHARS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failing_event_is_told_the_path_of_its_field() {
        let items = json!({"properties": {"lines": {"items": {"properties": {"amount": {"type": "integer"}}}}}});
        let schema = Schema::compile(&items).unwrap();
        assert_eq!(schema.check(br#"{"lines": [{"amount": 10}]}"#), Ok(()));
        let refusal = schema.check(br#"{"lines": [{}, {"amount": "ten"}]}"#).unwrap_err();
        assert_eq!(refusal, r#"at /lines/1/amount: "ten" is not of type "integer""#);
        assert!(schema.check(b"{").unwrap_err().contains("not JSON"));
    }

    #[test]
    fn a_refusal_stays_short_whatever_the_event() {
        let body = json!("x".repeat(100_000)).to_string();
        let refusal = Schema::compile(&json!({"type": "integer"})).unwrap().check(body.as_bytes()).unwrap_err();
        assert_eq!(refusal, r#"at the top of the body: the value is not of type "integer""#);
    }

    #[test]
    fn a_wrong_schema_is_refused_with_the_position() {
        let refusal = Schema::compile(&json!({"properties": {"amount": {"type": "intger"}}})).unwrap_err();
        assert!(refusal.contains("at /properties/amount/type"), "{refusal}");
    }

    #[test]
    fn a_reference_leads_to_no_url_and_no_file() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        for place in
            [format!("http://{}/", listener.local_addr().unwrap()), format!("file://{}", file.path().display())]
        {
            assert!(Schema::compile(&json!({"$ref": place})).is_err(), "{place}");
        }
        assert!(listener.accept().is_err());
    }

    #[test]
    fn references_in_a_circle_come_to_an_end() {
        for (document, accepted) in [
            (json!({"$ref": "#"}), true),
            (json!({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}), true),
            (json!({"allOf": [{"$ref": "#"}, {"type": "string"}]}), false),
            (json!({"anyOf": [{"$ref": "#"}], "unevaluatedProperties": false}), false),
            (json!({"type": "object", "additionalProperties": {"$ref": "#"}}), false),
        ] {
            let checked = Schema::compile(&document).map(|schema| schema.check(br#"{"a": {"b": 1}}"#).is_ok());
            assert_eq!(checked, Ok(accepted), "{document}");
        }
    }

    #[test]
    fn a_long_chain_of_references_does_not_overflow_the_stack() {
        let link = |n: usize| (n.to_string(), json!({"allOf": [{"$ref": format!("#/$defs/{}", n + 1)}]}));
        let chain = |length: usize| {
            let links: Value = (0..length).map(link).chain([(length.to_string(), json!({"type": "string"}))]).collect();
            Schema::compile(&json!({"$ref": "#/$defs/0", "$defs": links}))
        };
        assert!(chain(LEVELS_MAX / 3 - 2).unwrap().check(b"1").unwrap_err().contains("string"));
        assert!(chain(5000).unwrap_err().contains("levels deep"));
    }
}
