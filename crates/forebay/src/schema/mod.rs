//! A topic's JSON Schema.

mod outline;

use std::fmt::Display;

use forebay_core::filter::on_deep_stack;
use jsonschema::{ValidationError, Validator};
use serde_json::Value;

use outline::{LEVELS_MAX, Outline};

/// An error may quote a part of the event, which can be as large as the event.
const MESSAGE_CHARS_MAX: usize = 300;

#[derive(Debug)]
pub struct Schema {
    validator: Validator,
    outline: Outline,
}

impl Schema {
    /// The error gives the position in `document`. A `$ref` never leads to a URL or a file.
    pub fn compile(document: &Value) -> Result<Self, String> {
        on_deep_stack(|| {
            let outline = Outline::of(document)?;
            let built = jsonschema::options().offline().should_validate_formats(true).build(document);
            let validator =
                built.map_err(|error| format!("not a usable JSON Schema: {}", located(&error, "the top")))?;
            Ok(Self { validator, outline })
        })
    }

    /// The error names the path of the first field that is wrong.
    pub fn check(&self, body: &[u8]) -> Result<(), String> {
        let data: Value = serde_json::from_slice(body).map_err(|error| format!("the body is not JSON: {error}"))?;
        // A recursive schema may be gone through once for each level of the data.
        if self.outline.is_recursive && self.outline.levels * (depth(&data) + 1) > LEVELS_MAX {
            return on_deep_stack(|| self.judge(&data));
        }
        self.judge(&data)
    }

    fn judge(&self, data: &Value) -> Result<(), String> {
        if self.outline.has_choices {
            if self.validator.is_valid(data) {
                return Ok(());
            }
            if !self.outline.is_quick_to_explain(depth(data)) {
                return Err("it fails the schema, whose choices nest too deeply here to name the field".into());
            }
        }
        self.validator.validate(data).map_err(|error| located(&error, "the top of the body"))
    }
}

fn depth(data: &Value) -> usize {
    let fields = data.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(data.as_array().into_iter().flatten()).map(|inner| 1 + depth(inner)).max().unwrap_or(0)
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

    /// Each way to name the definition `n`: what it says of itself, and a reference to it.
    const NAMINGS: [fn(usize) -> (Value, Value); 5] = [
        |n| (json!({}), json!({"$ref": format!("#/$defs/d{n}")})),
        |n| (json!({}), json!({"$ref": format!("#/%24defs/d{n}")})),
        |n| (json!({"$anchor": format!("a{n}")}), json!({"$ref": format!("#a{n}")})),
        |n| (json!({"$id": format!("urn:part:{n}")}), json!({"$ref": format!("urn:part:{n}")})),
        |n| (json!({"$dynamicAnchor": format!("a{n}")}), json!({"$dynamicRef": format!("#a{n}")})),
    ];

    fn document(naming: fn(usize) -> (Value, Value), top: Value, definitions: impl Iterator<Item = Value>) -> Value {
        let named = definitions.enumerate().map(|(n, mut definition)| {
            definition.as_object_mut().unwrap().append(naming(n).0.as_object_mut().unwrap());
            (format!("d{n}"), definition)
        });
        json!({"allOf": top, "$defs": named.collect::<Value>()})
    }

    fn chain(naming: fn(usize) -> (Value, Value), length: usize, end: Value) -> impl Iterator<Item = Value> {
        (1..=length).map(move |next| json!({"allOf": [naming(next).1]})).chain([end])
    }

    #[test]
    fn a_long_chain_of_references_is_refused_however_it_is_named_and_entered() {
        for naming in NAMINGS {
            let compile =
                |length, top| Schema::compile(&document(naming, top, chain(naming, length, json!({"type": "string"}))));
            let longest = compile(LEVELS_MAX / 3 - 3, json!([naming(0).1])).unwrap();
            assert!(longest.check(b"1").unwrap_err().contains("string"));
            let from_the_far_end = (0..50).rev().map(|n| naming(n * 100).1).collect();
            for top in [json!([naming(0).1]), from_the_far_end] {
                assert!(compile(5000, top).unwrap_err().contains("levels deep"));
            }
        }
    }

    #[test]
    fn the_deepest_event_goes_round_the_longest_circle_without_overflowing_the_stack() {
        let naming = NAMINGS[0];
        let circle = chain(naming, LEVELS_MAX / 3 - 3, json!({"type": "array", "items": naming(0).1}));
        let schema = Schema::compile(&document(naming, json!([naming(0).1]), circle)).unwrap();
        let nested = |core| format!("{}{core}{}", "[".repeat(127), "]".repeat(127));
        assert_eq!(schema.check(nested("").as_bytes()), Ok(()));
        assert!(schema.check(nested("1").as_bytes()).unwrap_err().starts_with("at /0/0/0/"));
    }

    #[test]
    fn choices_that_lead_to_choices_are_not_explained_for_ever() {
        for (naming, field) in NAMINGS.into_iter().zip(["a", "definitions", "$defs", "a", "a"]) {
            let branch = |other: &str| json!({"type": "object", "properties": {field: naming(0).1, other: true}});
            let choice = json!({"anyOf": [branch("b"), branch("c")]});
            let schema = Schema::compile(&document(naming, json!([naming(0).1]), [choice].into_iter())).unwrap();
            let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({field: inner})).to_string();
            assert!(schema.check(nested(2).as_bytes()).unwrap_err().starts_with("at "));
            assert!(schema.check(nested(60).as_bytes()).unwrap_err().contains("nest too deeply"));
        }
    }
}
