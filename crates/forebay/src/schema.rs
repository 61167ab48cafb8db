//! A topic's JSON Schema.

use std::fmt::Display;

use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

/// An error may quote a part of the event, which can be as large as the event.
const MESSAGE_CHARS_MAX: usize = 300;

#[derive(Debug)]
pub struct Schema(Validator);

impl Schema {
    /// The error gives the position in `document`. A `$ref` never leads to a URL or a file.
    pub fn compile(document: &Value) -> Result<Self, String> {
        let options = jsonschema::options().offline().should_validate_formats(true);
        let built = options.with_pattern_options(PatternOptions::fancy_regex()).build(document);
        built.map(Self).map_err(|error| format!("not a usable JSON Schema: {}", located(&error, "the top")))
    }

    /// The error names the path of the first field that is wrong.
    pub fn check(&self, body: &[u8]) -> Result<(), String> {
        let data: Value = serde_json::from_slice(body).map_err(|error| format!("the body is not JSON: {error}"))?;
        self.0.validate(&data).map_err(|error| located(&error, "the top of the body"))
    }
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
