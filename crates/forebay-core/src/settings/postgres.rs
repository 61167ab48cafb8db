//! Reading a `postgres://` URL as libpq does. No error quotes what may be part of a password.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use url::form_urlencoded;

use super::kinds::either;
use super::{BackendSettings, MASK, Secret};
use crate::names::nearest;

const ESCAPE: &str = "percent-encode any / @ or & in the password";
const SCHEMA_BYTES_MAX: usize = 63;

enum Takes {
    Text,
    OneOf(&'static [&'static str]),
    Number(RangeInclusive<u32>),
    Ports,
    Addresses,
    Schema,
}

const ANY_NUMBER: Takes = Takes::Number(0..=u32::MAX);

/// Each parameter, and the environment variable that stands in for it.
const PARAMETERS: &[(&str, Option<&str>, Takes)] = &[
    ("host", Some("PGHOST"), Takes::Text),
    ("hostaddr", Some("PGHOSTADDR"), Takes::Addresses),
    ("port", Some("PGPORT"), Takes::Ports),
    ("dbname", Some("PGDATABASE"), Takes::Text),
    ("user", Some("PGUSER"), Takes::Text),
    ("password", Some("PGPASSWORD"), Takes::Text),
    ("passfile", Some("PGPASSFILE"), Takes::Text),
    ("options", Some("PGOPTIONS"), Takes::Text),
    ("application_name", Some("PGAPPNAME"), Takes::Text),
    ("fallback_application_name", None, Takes::Text),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), ANY_NUMBER),
    ("tcp_user_timeout", None, ANY_NUMBER),
    ("keepalives", None, Takes::Number(0..=1)),
    ("keepalives_idle", None, ANY_NUMBER),
    ("keepalives_interval", None, ANY_NUMBER),
    ("keepalives_count", None, ANY_NUMBER),
    (
        "sslmode",
        Some("PGSSLMODE"),
        Takes::OneOf(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Takes::OneOf(&["postgres", "direct"])),
    ("sslrootcert", Some("PGSSLROOTCERT"), Takes::Text),
    ("sslcert", Some("PGSSLCERT"), Takes::Text),
    ("sslkey", Some("PGSSLKEY"), Takes::Text),
    ("sslsni", Some("PGSSLSNI"), Takes::Number(0..=1)),
    ("channel_binding", Some("PGCHANNELBINDING"), Takes::OneOf(&["disable", "prefer", "require"])),
    ("load_balance_hosts", None, Takes::OneOf(&["disable", "random"])),
    // Forebay writes, so each of these finds the primary.
    ("target_session_attrs", None, Takes::OneOf(&["any", "read-write", "primary"])),
    ("gssencmode", None, Takes::OneOf(&["disable", "prefer"])),
    ("client_encoding", None, Takes::OneOf(&["UTF8", "utf8", "UTF-8", "utf-8"])),
    ("schema", None, Takes::Schema),
    ("pool_size", None, Takes::Number(3..=1000)),
];

impl Takes {
    fn check(&self, value: &str) -> Result<(), String> {
        let all = |is_valid: fn(&str) -> bool| value.split(',').all(|item| item.is_empty() || is_valid(item));
        let (is_valid, expected) = match self {
            Self::Text => return Ok(()),
            Self::OneOf(words) => {
                (words.contains(&value), either(words.iter().map(|word| (*word).into()).collect(), "or"))
            }
            Self::Number(range) => (
                value.parse().is_ok_and(|number| range.contains(&number)),
                format!("a number from {} to {}", range.start(), range.end()),
            ),
            Self::Ports => (
                all(|port| port.parse::<u16>().is_ok_and(|port| port > 0)),
                format!("a number from 1 to 65535; {ESCAPE}"),
            ),
            Self::Addresses => (all(|address| address.parse::<IpAddr>().is_ok()), "an IP address".into()),
            // The name is written into SQL, also inside its strings.
            Self::Schema => (
                value.len() <= SCHEMA_BYTES_MAX
                    && !value.starts_with("pg_")
                    && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)),
                format!("up to {SCHEMA_BYTES_MAX} of A-Z a-z 0-9 _ - that do not start with pg_"),
            ),
        };
        if is_valid { Ok(()) } else { Err(expected) }
    }
}

/// How to reach a database, by libpq's names. `host`, `hostaddr` and `port` are lists with commas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PostgresParameters(BTreeMap<&'static str, Secret>);

/// The schema that holds Forebay's tables at this back end.
pub fn postgres_schema(settings: &BackendSettings) -> Result<String, String> {
    Ok(PostgresParameters::from_settings(settings)?.schema().into())
}

/// The parts of a URL, still percent-encoded.
struct Parts<'a> {
    scheme: &'a str,
    login: Option<&'a str>,
    /// The hosts, and the database after a slash.
    place: &'a str,
    query: Option<&'a str>,
}

impl<'a> Parts<'a> {
    fn of(url: &'a str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let login = rest.split_once('@').filter(|(login, _)| !login.contains('/'));
        let (login, rest) = login.map_or((None, rest), |(login, rest)| (Some(login), rest));
        let (place, query) = rest.split_once('?').map_or((rest, None), |(place, query)| (place, Some(query)));
        (!place.contains('@')).then_some(Self { scheme, login, place, query })
    }
}

pub(super) fn decode(text: &str) -> String {
    let escaped = format!("={}", text.replace('+', "%2B").replace('&', "%26"));
    form_urlencoded::parse(escaped.as_bytes()).map(|(_, value)| value).collect()
}

/// The URL without its password.
pub(super) fn mask(url: &str) -> String {
    let Some(Parts { scheme, login, place, query }) = Parts::of(url) else { return MASK.into() };
    let login = login.map_or(String::new(), |login| match login.split_once(':') {
        Some((user, _)) => format!("{user}:{MASK}@"),
        None => format!("{login}@"),
    });
    let mask_pair = |pair: &str| match pair.split_once('=') {
        Some((name, _)) if decode(name) == "password" => format!("{name}={MASK}"),
        _ => pair.into(),
    };
    let query = query.map(|query| format!("?{}", query.split('&').map(mask_pair).collect::<Vec<_>>().join("&")));
    format!("{scheme}://{login}{place}{}", query.unwrap_or_default())
}

impl PostgresParameters {
    pub fn from_settings(settings: &BackendSettings) -> Result<Self, String> {
        let mut parameters = Self::from_url(settings.url.expose())?;
        settings.options.iter().try_for_each(|(name, value)| parameters.set(name, value.expose()))?;
        Ok(parameters)
    }

    pub fn from_url(url: &str) -> Result<Self, String> {
        let Parts { login, place, query, .. } = Parts::of(url).ok_or(format!("the URL is malformed; {ESCAPE}"))?;
        let mut parameters = Self::default();
        let login = login.unwrap_or_default();
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, database) = place.split_once('/').unwrap_or((place, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_port).collect::<Result<_, _>>()?;
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let ports = if ports.bytes().all(|byte| byte == b',') { "" } else { &ports };
        for (name, value) in
            [("user", user), ("password", password), ("host", &hosts), ("port", ports), ("dbname", database)]
        {
            parameters.set(name, &decode(value))?;
        }
        for pair in query.unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or(format!("a parameter of the URL has no =; {ESCAPE}"))?;
            match (&*decode(name), &*decode(value)) {
                ("ssl", "true") => parameters.set("sslmode", "require")?,
                (name, value) => parameters.set(name, value)?,
            }
        }
        Ok(parameters)
    }

    /// An empty value unsets it.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let (name, _, takes) =
            PARAMETERS.iter().find(|(known, ..)| *known == name).ok_or_else(|| self.unknown(name))?;
        if value.is_empty() {
            self.0.remove(name);
            return Ok(());
        }
        if value.contains('\0') {
            return Err(format!("{name} cannot hold a NUL"));
        }
        takes.check(value).map_err(|expected| format!("{name} takes {expected}"))?;
        self.0.insert(name, Secret::new(value));
        Ok(())
    }

    fn unknown(&self, name: &str) -> String {
        let names = || PARAMETERS.iter().map(|(name, ..)| *name);
        // After a password, it may be the rest of one that has a bare &.
        let shown = if self.0.contains_key("password") { String::new() } else { format!(" {}", super::quote(name)) };
        match nearest(name, names()) {
            Some(right) => format!("the URL has an unknown parameter{shown}; did you mean {right:?}?"),
            None => format!(
                "the URL has an unknown parameter{shown}; expected one of {}",
                Vec::from_iter(names()).join(", ")
            ),
        }
    }

    /// Takes what is still unset from libpq's environment variables.
    pub fn fill_from(&mut self, environment: impl Fn(&str) -> Option<String>) -> Result<(), String> {
        // Ignoring one of these would connect somewhere else, or less safely, than its user means.
        let unsupported = ["PGSERVICE", "PGSSLCRL", "PGSSLCRLDIR", "PGREQUIREAUTH"];
        if let Some(variable) = unsupported.into_iter().find(|name| environment(name).is_some_and(|it| !it.is_empty()))
        {
            return Err(format!("{variable} is set, and Forebay cannot honour it; unset it"));
        }
        for (name, variable, _) in PARAMETERS {
            if let Some(variable) = variable.filter(|_| !self.0.contains_key(name))
                && let Some(value) = environment(variable)
            {
                self.set(name, &value).map_err(|why| format!("{variable}: {why}"))?;
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(Secret::expose)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    pub fn schema(&self) -> &str {
        self.get("schema").unwrap_or("forebay")
    }
}

fn split_port(address: &str) -> Result<(&str, &str), String> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let plain = || bracketed.strip_suffix(']').map(|host| (host, ""));
    bracketed.split_once("]:").or_else(plain).ok_or_else(|| "the URL has an IPv6 address without its ]".into())
}
