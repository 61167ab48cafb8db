//! The values that shape a push request. Each may hold a secret, so no error quotes one.

use std::collections::BTreeMap;

use serde_json::Value;
use url::Url;

use super::Secret;
use super::kinds::{Count, Kind, Parsed, texts};
use super::units::quote;

/// What is shown in place of a secret.
pub const MASK: &str = "***";

const URL_BYTES_MAX: usize = 8 * 1024;
const HEADERS_MAX: usize = 64;
const HEADER_BYTES_MAX: usize = 8 * 1024;
/// Headers that Forebay sets, or that govern the connection.
const RESERVED_HEADERS: [&str; 15] = [
    "connection",
    "content-length",
    "content-type",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "traceparent",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
];
const COPIED_MASK: &str = "holds \"***\", which is how a secret is shown; give the secret itself";

/// A URL without its password or query. A user name on its own is a token, and goes too.
pub fn mask_url(text: &str) -> String {
    let Some(mut url) = Url::parse(text).ok().filter(Url::has_host) else { return MASK.into() };
    // An "@" past the host means that a password with a "/" or "#" in it was taken for the path.
    if url.username().is_empty() && url.password().is_none() && !url.scheme().starts_with("http") && text.contains('@')
    {
        return format!("{}://{MASK}", url.scheme());
    }
    let masked = match (url.username(), url.password()) {
        (_, Some(_)) => url.set_password(Some(MASK)),
        ("", None) => Ok(()),
        (_, None) => url.set_username(MASK),
    };
    url.set_query(url.query().map(|_| MASK));
    url.set_fragment(None);
    masked.map_or(MASK.into(), |()| url.into())
}

pub(super) const TARGET: Parsed<Secret> =
    Parsed { takes: "an http or https URL", parse: parse_target, show: |target| mask_url(target.expose()) };

fn parse_target(text: &str) -> Result<Secret, String> {
    const EXPECTED: &str = "expected a URL that starts with http:// or https://";
    if text.len() > URL_BYTES_MAX {
        return Err(format!("a URL may have at most {URL_BYTES_MAX} bytes"));
    }
    let url = Url::parse(text).map_err(|error| format!("{EXPECTED} ({error})"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(EXPECTED.into());
    }
    if url.port() == Some(0) {
        return Err("nothing can listen on port 0".into());
    }
    if [url.password(), url.query(), Some(url.username())].contains(&Some(MASK)) {
        return Err(format!("the URL {COPIED_MASK}"));
    }
    Ok(Secret::new(url))
}

/// The statuses of failures.
pub(super) struct Statuses;

impl Kind for Statuses {
    type Read = Box<[u16]>;

    fn read(&self, value: &Value) -> Result<Box<[u16]>, String> {
        texts(self, value, 300)?.into_iter().map(|status| Count(300..=599u16).read(&status.into())).collect()
    }

    fn show(&self, statuses: &Box<[u16]>, _: Option<&str>) -> Value {
        if statuses.is_empty() { Value::Null } else { statuses.to_vec().into() }
    }

    fn takes(&self) -> String {
        "a list of HTTP statuses from 300 to 599".into()
    }
}

pub(super) struct Headers;

impl Kind for Headers {
    type Read = BTreeMap<String, Secret>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        let table = value.as_object().ok_or("expected a table such as { Authorization = \"Bearer ...\" }")?;
        if table.len() > HEADERS_MAX {
            return Err(format!("expected at most {HEADERS_MAX} headers, not {}", table.len()));
        }
        let mut headers = Self::Read::new();
        for (name, value) in table.iter().filter(|(_, value)| !value.is_null()) {
            check_header_name(name)?;
            if headers.keys().any(|earlier| earlier.eq_ignore_ascii_case(name)) {
                return Err(format!("the header {name} is given twice"));
            }
            headers.insert(name.clone(), header_value(value).map_err(|fault| format!("the value of {name} {fault}"))?);
        }
        Ok(headers)
    }

    fn show(&self, headers: &Self::Read, _: Option<&str>) -> Value {
        if headers.is_empty() { Value::Null } else { headers.keys().map(|name| (name.clone(), MASK)).collect() }
    }

    fn takes(&self) -> String {
        "a table of header names and values".into()
    }
}

pub(super) fn check_header_spelling(name: &str) -> Result<(), String> {
    let legal = |letter: char| letter.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(letter);
    if !(1..=256).contains(&name.len()) || !name.chars().all(legal) {
        // What follows the fault may be a whole "Name: secret" line.
        let start = name.split_inclusive(|letter| !legal(letter)).next().unwrap_or_default();
        return Err(format!("the header name that starts {} is not legal in HTTP", quote(start)));
    }
    Ok(())
}

fn check_header_name(name: &str) -> Result<(), String> {
    check_header_spelling(name)?;
    let lowered = name.to_ascii_lowercase();
    if lowered.starts_with("forebay-") || lowered.starts_with("ce-") || RESERVED_HEADERS.contains(&lowered.as_str()) {
        return Err(format!("the header {name} is Forebay's own to set"));
    }
    Ok(())
}

fn header_value(value: &Value) -> Result<Secret, String> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return Err("is not text".into()),
    };
    if text == MASK {
        return Err(COPIED_MASK.into());
    }
    if text.len() > HEADER_BYTES_MAX || !text.bytes().all(|byte| matches!(byte, b'\t' | b' '..=b'~')) {
        return Err(format!("must be one line of printable ASCII, at most {HEADER_BYTES_MAX} bytes"));
    }
    Ok(Secret::new(text))
}
