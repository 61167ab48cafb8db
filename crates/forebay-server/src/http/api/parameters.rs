//! What several routes read from their query strings.

use std::time::SystemTime;

use forebay::Timestamp;
use forebay_core::names::nearest;
use forebay_core::time::parse_time;

use crate::http::{Call, Problem};

pub const PAGE_DEFAULT: usize = 100;

pub fn period(since: Option<&str>, until: Option<&str>) -> Result<(Option<Timestamp>, Option<Timestamp>), Problem> {
    let now = SystemTime::now().into();
    let time = |name, text: Option<&str>| {
        text.map(|text| parse_time(text, now).map_err(|error| Problem::unprocessable(error).within(name))).transpose()
    };
    Ok((time("since", since)?, time("until", until)?))
}

/// For a route whose callers are free to add parameters of their own: refuses only those that are nearly `known`.
pub fn refuse_misspelt(call: &Call, known: &[&str]) -> Result<(), Problem> {
    for (name, _) in call.query::<Vec<(String, String)>>()? {
        if let Some(right) = nearest(&name, known.iter().copied()).filter(|_| !known.contains(&name.as_str())) {
            let detail = format!("in the query string, `{name}` is unknown; did you mean `{right}`?");
            return Err(Problem::malformed(detail));
        }
    }
    Ok(())
}
