//! The flags that choose dead letters or events, and those of the commands that act on them.

use std::time::SystemTime;

use forebay::{Cause, Timestamp};
use forebay_core::time::parse_time;
use serde::Serialize;
use serde_json::{Map, Value};

use super::output::Format;
use crate::client::encoded;

/// What an event itself can be chosen by.
#[derive(Debug, Serialize, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct EventSelection {
    /// Only events with this key
    #[arg(long)]
    key: Option<String>,
    /// Only what was published (a dead letter: failed) from this time on, such as 2026-01-31T09:00:00Z or 12h ago
    #[arg(long, value_name = "TIME", value_parser = time_text)]
    pub since: Option<String>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = time_text)]
    until: Option<String>,
    /// Only events that this expression accepts, such as 'data.total > 100'
    #[arg(long, value_name = "CEL")]
    filter: Option<String>,
}

#[derive(Debug, Serialize, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct LetterSelection {
    /// Only letters whose error holds this text, in any letter case
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
    /// Only letters with this cause, such as status or timeout
    #[arg(long)]
    cause: Option<Cause>,
    /// Only letters whose target answered with this HTTP status
    #[arg(long, value_parser = clap::value_parser!(u16).range(100..1000))]
    status: Option<u16>,
    /// Only this group of `forebay dlq summary`
    #[arg(long)]
    group: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    event: EventSelection,
}

#[derive(Debug, clap::Args)]
pub struct ActionArgs {
    /// Say how many are selected, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Change nothing, and fail, if more than this many are selected
    #[arg(long, value_name = "N")]
    pub at_most: Option<u64>,
    #[command(flatten)]
    pub format: Format,
}

/// A duration stays one, so that the server's clock gives it its meaning.
pub fn time_text(text: &str) -> Result<String, String> {
    let text = text.trim().trim_end_matches(" ago");
    parse_time(text, Timestamp::from(SystemTime::now())).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

/// The fields that are set, as a request's body has them.
pub fn request_fields(selection: &impl Serialize, ids: &[String]) -> Map<String, Value> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(selection) else { return Map::new() };
    fields.retain(|_, value| !value.is_null());
    fields.extend((!ids.is_empty()).then(|| ("ids".into(), ids.into())));
    fields
}

/// The same as a query, each beginning with `&`.
pub fn query(selection: &impl Serialize, ids: &[String]) -> String {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let fields = request_fields(selection, &[]).into_iter().map(|(name, value)| (name, text(value)));
    let ids = (!ids.is_empty()).then(|| ("ids".to_owned(), ids.join(",")));
    fields.chain(ids).map(|(name, value)| format!("&{name}={}", encoded(&value))).collect()
}

impl ActionArgs {
    pub fn add_to(&self, body: &mut Map<String, Value>) {
        body.extend(self.dry_run.then(|| ("dry_run".into(), true.into())));
        body.extend(self.at_most.map(|at_most| ("at_most".into(), at_most.into())));
    }
}
