//! The flags that the commands of the history share, and the query that they make.

use super::selection_args;
use super::text::harmless;
use crate::client::encoded;

#[derive(Debug, clap::Args)]
pub struct PeriodArgs {
    /// From this time, such as 2026-01-31T09:00:00Z, or from this long ago, such as 12h
    #[arg(long, value_name = "TIME", value_parser = selection_args::time_text)]
    pub since: Option<String>,
    /// Up to this time, or to this long ago
    #[arg(long, value_name = "TIME", value_parser = selection_args::time_text)]
    pub until: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct PageArgs {
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=forebay::LIST_MAX as i64))]
    limit: u32,
    /// Go on from where an earlier list ended
    #[arg(long, value_name = "NEXT")]
    after: Option<String>,
}

impl PeriodArgs {
    pub fn parameters(self) -> [(&'static str, Option<String>); 2] {
        [("since", self.since), ("until", self.until)]
    }
}

impl PageArgs {
    pub fn parameters(self) -> [(&'static str, Option<String>); 2] {
        [("limit", Some(self.limit.to_string())), ("after", self.after)]
    }
}

/// `path`, with those of the parameters that are given.
pub fn with_query(path: &str, parameters: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    let given = parameters.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", encoded(&value?))));
    format!("{path}?{}", given.collect::<Vec<_>>().join("&"))
}

/// How to get the next page, if there is one.
pub fn more(next: Option<String>) -> String {
    next.map(|next| harmless(&format!("There are older ones: add --after {next}"))).unwrap_or_default()
}
