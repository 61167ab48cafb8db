//! The keys of `[tokens.NAME]`, and the checks of who can reach a server.

use std::collections::BTreeMap;

use forebay::{Config, SettingError, Table};
use forebay_core::key;
use forebay_core::names::check_name;
use forebay_core::settings::key::{Key, apply, show};
use forebay_core::settings::kinds::Parsed;
use forebay_core::settings::{MASK, Secret};

use super::ServerSettings;
use super::patterns::{miscased, overruled};
use super::scopes::{SCOPE_KEYS, Scopes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub secret: Secret,
    pub scopes: Scopes,
}

const BEARER: Parsed<Secret> = Parsed { takes: "text", parse: parse_bearer, show: |_| MASK.into() };

/// Beside [`SCOPE_KEYS`].
pub static TOKEN_KEYS: &[Key<Token>] =
    &[key!("secret", secret, BEARER, "", "Required. What follows `Authorization: Bearer`.")];

impl Token {
    /// Every key, with the secret masked.
    pub fn shown(&self) -> Table {
        show(TOKEN_KEYS, self, |_| None).into_iter().chain(show(SCOPE_KEYS, &self.scopes, |_| None)).collect()
    }
}

fn parse_bearer(text: &str) -> Result<Secret, String> {
    // A secret that was read from a file into a variable often keeps its newline.
    let text = text.trim();
    if (1..=4096).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(Secret::new(text));
    }
    Err("expected 1 to 4096 printable ASCII characters, without spaces".into())
}

pub(super) fn read_tokens(tables: &BTreeMap<String, Table>, errors: &mut Vec<SettingError>) -> BTreeMap<String, Token> {
    let mut tokens = BTreeMap::<String, Token>::new();
    for (name, table) in tables {
        errors.extend(check_name(name).err().map(|error| SettingError::new(&["tokens", name], error.to_string())));
        let scopes = Scopes::read(table, &["secret"], &["tokens", name], errors);
        let mut token = Token { secret: Secret::new(""), scopes };
        let secret = table.clone().into_iter().filter(|(key, _)| key == "secret").collect();
        errors.extend(apply(TOKEN_KEYS, &[], &secret, &["tokens", name], &mut token));
        if !table.contains_key("secret") {
            errors.push(SettingError::new(&["tokens", name, "secret"], "a token needs a secret"));
        }
        let twin = tokens.iter().find(|(_, other)| other.secret == token.secret && !token.secret.expose().is_empty());
        if let Some((other, _)) = twin {
            errors
                .push(SettingError::new(&["tokens", name, "secret"], format!("the token {other} has this secret too")));
        }
        tokens.insert(name.clone(), token);
    }
    tokens
}

pub(super) fn check_exposure(server: &ServerSettings, tokens: &BTreeMap<String, Token>) -> Result<(), SettingError> {
    let listen = server.listen;
    if listen.ip().to_canonical().is_loopback() || server.allow_anonymous || !tokens.is_empty() {
        return Ok(());
    }
    let message = format!(
        "{listen} is beyond loopback, where anyone could read and change everything; \
         add a [tokens.NAME] table, or set allow_anonymous = true in [server]"
    );
    Err(SettingError::new(&["server", "listen"], message))
}

/// What is allowed, but is probably not what was meant.
pub(super) fn access_warnings(
    server: &ServerSettings,
    tokens: &BTreeMap<String, Token>,
    engine: &Config,
) -> Vec<SettingError> {
    const STRONG_SECRET_BYTES: usize = 16;
    let mut warnings = Vec::new();
    if server.allow_anonymous && !tokens.is_empty() {
        warnings.push(SettingError::new(&["server", "allow_anonymous"], "has no effect once a token exists"));
    }
    if !server.allowed_hosts.is_empty() && !tokens.is_empty() {
        warnings.push(SettingError::new(&["server", "allowed_hosts"], "has no effect once a token exists"));
    }
    warnings.extend(glob_warnings(&["server", "allowed_hosts"], &server.allowed_hosts, &[]));
    let targets = server.allowed_targets.as_deref().unwrap_or_default();
    warnings.extend(glob_warnings(&["server", "allowed_targets"], targets, &[]));
    let topics: Vec<_> = engine.topics.keys().map(String::as_str).collect();
    let subscriptions: Vec<_> = engine.subscriptions.keys().map(String::as_str).collect();
    for (name, token) in tokens {
        for (key, patterns) in token.scopes.globs() {
            let names = if matches!(key, "publish" | "subscribe") { &topics } else { &subscriptions };
            warnings.extend(glob_warnings(&["tokens", name, key], patterns, names));
        }
        let idle = token.scopes.idle_keys().into_iter();
        warnings.extend(idle.map(|(key, why)| SettingError::new(&["tokens", name, key], why)));
        if token.secret.expose().len() < STRONG_SECRET_BYTES {
            let message = "is short enough to guess; make one with: openssl rand -hex 32";
            warnings.push(SettingError::new(&["tokens", name, "secret"], message));
        }
        if token.scopes.allows_nothing() {
            let message = "allows nothing; give it publish, consume, manage, monitor or admin";
            warnings.push(SettingError::new(&["tokens", name], message));
        }
    }
    warnings
}

fn glob_warnings(path: &[&str], patterns: &[String], declared: &[&str]) -> Vec<SettingError> {
    let overruled = overruled(patterns)
        .map(|(glob, exclusion)| format!("{glob:?} has no effect, since {exclusion:?} excludes all that it matches"));
    let miscased = miscased(patterns, declared)
        .map(|(glob, name)| format!("{glob:?} does not match {name}, since letter case counts"));
    [overruled, miscased].into_iter().flatten().map(|message| SettingError::new(path, message)).collect()
}
