//! Reading a `[backends.NAME]` table.

use std::collections::BTreeMap;

use serde_json::Value;
use url::Url;

use super::key::unknown;
use super::postgres::{self, PostgresParameters};
use super::{BackendSettings, MASK, Secret, SettingError, Table, mask_url};
use crate::capability::BackendKind;

const EXPECTED_URL: &str =
    "expected a URL that starts with postgres://, redis://, rediss://, amqp://, amqps:// or kafka://";

impl BackendSettings {
    /// A back end without options. The error never quotes the URL.
    pub fn from_url(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(EXPECTED_URL)?;
        let scheme = scheme.to_ascii_lowercase();
        let url = format!("{scheme}://{rest}");
        let kind = match scheme.as_str() {
            "postgres" | "postgresql" => BackendKind::Postgres,
            "redis" | "rediss" => BackendKind::Redis,
            "amqp" | "amqps" => BackendKind::RabbitMq,
            "kafka" => BackendKind::Kafka,
            _ => return Err(EXPECTED_URL.into()),
        };
        match kind {
            BackendKind::Kafka => check_kafka_hosts(rest)?,
            BackendKind::Postgres => drop(PostgresParameters::from_url(&url)?),
            _ => check_server_url(&url)?,
        }
        Ok(Self { kind, url: Secret::new(url), options: BTreeMap::new() })
    }

    /// Reads `url` and the client's options. TOML nests dotted keys such as `sasl.username`; they are joined again.
    pub fn from_table(name: &str, table: &Table) -> Result<Self, Vec<SettingError>> {
        let error = |key: &str, message: String| SettingError::new(&["backends", name, key], message);
        let url = table.get("url").and_then(Value::as_str).ok_or_else(|| EXPECTED_URL.to_owned());
        let mut backend = url.and_then(Self::from_url).map_err(|message| vec![error("url", message)])?;
        let mut errors = Vec::new();
        for (key, value) in flatten("", table).into_iter().filter(|(key, _)| key != "url") {
            match backend.read_option(&key, value) {
                Ok(text) => drop(backend.options.insert(key, text)),
                Err(message) => errors.push(error(&key, message)),
            }
        }
        if errors.is_empty() { Ok(backend) } else { Err(errors) }
    }

    fn read_option(&self, key: &str, value: &Value) -> Result<Secret, String> {
        if !self.kind.takes_option(key) {
            return Err(unknown("key", key, self.kind.options().iter().map(|option| option.name).chain(["url"])));
        }
        let text = match value {
            Value::String(text) => text.clone(),
            Value::Number(_) | Value::Bool(_) => value.to_string(),
            _ => return Err("expected text, a number or a boolean".into()),
        };
        if self.kind == BackendKind::Postgres {
            PostgresParameters::default().set(key, &text)?;
        }
        Ok(Secret::new(text))
    }

    /// The password of `new`, if nothing else differs, and the back end can take one up while it runs.
    #[doc(hidden)]
    pub fn new_password(&self, new: &Self) -> Option<Secret> {
        let (password, is_same_place) = match self.kind {
            BackendKind::Postgres => {
                let [old, new] = [self, new].map(|backend| PostgresParameters::from_settings(backend).ok());
                let (mut old, new) = old.zip(new)?;
                let password = new.get("password")?;
                old.set("password", password).ok()?;
                (Secret::new(password), old == new)
            }
            BackendKind::Redis | BackendKind::RabbitMq => {
                let ((_, old_rest), (password, new_rest)) = (self.split_password()?, new.split_password()?);
                (password?, old_rest == new_rest)
            }
            BackendKind::Kafka => {
                let (mut old, password) = (self.clone(), new.options.get("sasl.password")?);
                *old.options.get_mut("sasl.password")? = password.clone();
                (password.clone(), old == *new)
            }
            BackendKind::Embedded => return None,
        };
        (is_same_place && self.kind == new.kind).then_some(password)
    }

    /// The password of the option or else the URL, and the settings without either.
    fn split_password(&self) -> Option<(Option<Secret>, Self)> {
        let (mut url, mut options) = (Url::parse(self.url.expose()).ok()?, self.options.clone());
        let password = options.remove("password").or(url.password().map(postgres::decode).map(Secret::new));
        url.set_password(None).ok()?;
        Some((password, Self { kind: self.kind, url: Secret::new(url), options }))
    }

    /// The table with its secrets masked. Any option may be one.
    pub fn shown(&self) -> Table {
        let url = self.url.expose();
        let url = match self.kind {
            BackendKind::Kafka => url.to_owned(),
            BackendKind::Postgres => postgres::mask(url),
            _ => mask_url(url),
        };
        let options = self.options.keys().map(|key| (key.clone(), MASK.into()));
        options.chain([("url".into(), url.into())]).collect()
    }
}

fn check_server_url(text: &str) -> Result<(), String> {
    const ESCAPE: &str = "percent-encode any / ? # or @ in the password";
    let url = Url::parse(text).map_err(|error| format!("the URL is malformed ({error}); {ESCAPE}"))?;
    if url.path().contains('@') || url.fragment().is_some_and(|fragment| fragment.contains('@')) {
        return Err(format!("the URL is malformed; {ESCAPE}"));
    }
    if url.has_host() { Ok(()) } else { Err("the URL names no host".into()) }
}

fn check_kafka_hosts(hosts: &str) -> Result<(), String> {
    let is_host = |host: &str| {
        !host.contains(['@', '/', '?', '#']) && Url::parse(&format!("kafka://{host}")).is_ok_and(|url| url.has_host())
    };
    if hosts.trim_end_matches('/').split(',').map(str::trim).all(is_host) {
        return Ok(());
    }
    Err("expected kafka://host:port,host:port; a log-in goes in options such as sasl.username".into())
}

fn flatten<'a>(prefix: &str, table: &'a Table) -> Vec<(String, &'a Value)> {
    let entries = table.iter().flat_map(|(key, value)| match value {
        Value::Object(inner) => flatten(&format!("{prefix}{key}."), inner),
        Value::Null => Vec::new(),
        _ => vec![(format!("{prefix}{key}"), value)],
    });
    entries.collect()
}
