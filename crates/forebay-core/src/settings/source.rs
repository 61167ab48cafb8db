//! A `[sources.NAME]` table: how webhooks are verified, and which event each becomes.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde_json::Value;

use super::config::{Errors, check_table_name};
use super::key::{self, Key, unknown};
use super::kinds::{Kind, Limit, NAME, Optional, Parsed, SECRET, Span, TEXT, Word};
use super::push::check_header_spelling;
use super::{Config, MASK, Secret, SettingError, Table};
use crate::capability::{BackendKind, Capability};
use crate::event::ATTRIBUTES_MAX;
use crate::filter::Expression;
use crate::key;
use crate::names::is_own_topic;

const SECRETS_MAX: usize = 8;

/// How a sender signs its webhooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Stripe,
    GitHub,
    StandardWebhooks,
    /// A signature of the body alone, in one header.
    Hmac,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Sha1,
    Sha256,
    Sha512,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Hex,
    Base64,
}

/// A source of webhooks, checked. Made with [`Self::from_table`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SourceSettings {
    pub topic: String,
    #[doc(hidden)]
    pub verification: Verification,
    #[doc(hidden)]
    pub key: Option<Field>,
    #[doc(hidden)]
    pub idempotency_key: Option<Field>,
    /// `None` where a default is turned off.
    #[doc(hidden)]
    pub attributes: BTreeMap<String, Option<Field>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verification {
    pub scheme: Scheme,
    pub secrets: Vec<Secret>,
    /// How far a signed time may be from now, either way.
    pub tolerance: Duration,
    /// This and the rest are for [`Scheme::Hmac`].
    pub header: Option<String>,
    pub algorithm: Algorithm,
    pub encoding: Encoding,
    pub prefix: Option<String>,
}

/// How one field of the event is worked out.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub expression: Expression,
    /// The scheme gives it, and nobody wrote it.
    pub is_default: bool,
}

const SCHEME: Word<Scheme> = Word(&[
    ("stripe", Scheme::Stripe),
    ("github", Scheme::GitHub),
    ("standard-webhooks", Scheme::StandardWebhooks),
    ("hmac", Scheme::Hmac),
]);
const ALGORITHM: Word<Algorithm> =
    Word(&[("sha256", Algorithm::Sha256), ("sha512", Algorithm::Sha512), ("sha1", Algorithm::Sha1)]);
const ENCODING: Word<Encoding> = Word(&[("hex", Encoding::Hex), ("base64", Encoding::Base64)]);
const HEADER: Parsed<String> = Parsed {
    takes: "a header's name",
    parse: |text| check_header_spelling(text).map(|()| text.into()),
    show: String::clone,
};
const FIELD: Limit<Parsed<Field>> = Limit(Parsed {
    takes: "a CEL expression",
    parse: |text| Ok(Field { expression: Expression::compile(text)?, is_default: false }),
    show: |field| field.expression.source().into(),
});

#[rustfmt::skip]
pub static SOURCE_KEYS: &[Key<SourceSettings>] = &[
    key!("topic", topic, NAME, "",
        "Required. Where its webhooks are published."),
    key!("verify", verification.scheme, SCHEME, "",
        "Required. How the sender signs."),
    key!("secrets", verification.secrets, Secrets, "",
        "Required. A signature by any of them passes."),
    key!("tolerance", verification.tolerance, Span(Duration::from_secs(1)..=Duration::from_secs(7 * 86_400)), "5m",
        "Stripe and Standard Webhooks: how far the signed time may be from this server's clock."),
    key!("key", key, FIELD, "",
        "The event's key, from `data` and `headers`."),
    key!("idempotency_key", idempotency_key, FIELD, "",
        "What a repeat has in common with the first. By default the provider's id."),
    key!("attributes", attributes, Fields, "",
        "The event's attributes. By default `type` is the provider's event type."),
    key!("header", verification.header, Optional(HEADER), "",
        "`hmac`: required. The header that holds the signature of the body."),
    key!("algorithm", verification.algorithm, ALGORITHM, "sha256",
        "`hmac`: the hash."),
    key!("encoding", verification.encoding, ENCODING, "hex",
        "`hmac`: how the signature is written."),
    key!("prefix", verification.prefix, Prefix, "",
        "`hmac`: what stands before the signature, such as `sha256=`."),
];

impl Scheme {
    /// The keys that mean nothing to it.
    fn idle_keys(self) -> &'static [&'static str] {
        match self {
            Self::Stripe | Self::StandardWebhooks => &["header", "algorithm", "encoding", "prefix"],
            Self::GitHub => &["header", "algorithm", "encoding", "prefix", "tolerance"],
            Self::Hmac => &["tolerance"],
        }
    }

    /// Where the provider puts a webhook's id and its type.
    fn id_and_type(self) -> Option<[&'static str; 2]> {
        match self {
            Self::Stripe => Some(["data.id", "data.type"]),
            Self::GitHub => Some(["headers['x-github-delivery']", "headers['x-github-event']"]),
            Self::StandardWebhooks => Some(["headers['webhook-id']", "data.type"]),
            Self::Hmac => None,
        }
    }

    /// The HMAC key that a secret stands for.
    pub fn key_of(self, secret: &Secret) -> Result<Vec<u8>, String> {
        let secret = secret.expose();
        if self != Self::StandardWebhooks {
            return Ok(secret.into());
        }
        let key = BASE64_STANDARD_NO_PAD.decode(secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('='));
        key.ok().filter(|key| !key.is_empty()).ok_or_else(|| "expected \"whsec_\" and a key in base64".into())
    }
}

impl SourceSettings {
    /// Reads the keys of a `[sources.NAME]` table.
    pub fn from_table(name: &str, table: &Table) -> Result<Self, Vec<SettingError>> {
        check_table_name("sources", name)?;
        let mut source = Self::blank();
        let mut errors = key::apply(SOURCE_KEYS, &[], table, &["sources", name], &mut source);
        let is_written = |key: &str| table.get(key).is_some_and(|value| !value.is_null());
        let error = |key: &str, message: String| SettingError::new(&["sources", name, key], message);
        let missing = SOURCE_KEYS.iter().filter(|key| key.meaning.starts_with("Required.") && !is_written(key.name));
        errors.extend(missing.map(|key| error(key.name, format!("a source needs this key: {}", (key.takes)()))));
        if is_own_topic(&source.topic) {
            errors.push(error("topic", format!("{} is Forebay's own", source.topic)));
        }
        // The rest depends on the scheme.
        let Some(scheme) = table.get("verify").and_then(|word| SCHEME.read(word).ok()) else { return Err(errors) };
        let verify = format!("verify = {}", SCHEME.show(&scheme, None));
        let idle = scheme.idle_keys().iter().filter(|key| is_written(key));
        errors.extend(idle.map(|key| error(key, format!("has no meaning with {verify}"))));
        if scheme == Scheme::Hmac && !is_written("header") {
            errors.push(error("header", format!("{verify} needs the name of the header that holds the signature")));
        }
        let unusable = source.verification.secrets.iter().find_map(|secret| scheme.key_of(secret).err());
        errors.extend(unusable.map(|message| error("secrets", message)));

        if let Some([id, kind]) = scheme.id_and_type() {
            let default = |text| match Expression::compile(text) {
                Ok(expression) => Ok(Some(Field { expression, is_default: true })),
                Err(message) => Err(vec![error("verify", message)]),
            };
            if !is_written("idempotency_key") {
                source.idempotency_key = default(id)?;
            }
            source.attributes.entry("type".into()).or_insert(default(kind)?);
        }
        if errors.is_empty() { Ok(source) } else { Err(errors) }
    }

    fn blank() -> Self {
        let verification = Verification {
            scheme: Scheme::Hmac,
            secrets: Vec::new(),
            tolerance: Duration::from_secs(300),
            header: None,
            algorithm: Algorithm::Sha256,
            encoding: Encoding::Hex,
            prefix: None,
        };
        Self { topic: String::new(), verification, key: None, idempotency_key: None, attributes: BTreeMap::new() }
    }

    /// The keys that apply to its scheme, with its secrets masked.
    pub fn shown(&self) -> Table {
        let mut shown = key::show(SOURCE_KEYS, self, |_| None);
        shown.retain(|key, _| !self.verification.scheme.idle_keys().contains(&key.as_str()));
        shown
    }

    /// Its idempotency key on a topic of this kind. A default gives way where the back end keeps no such keys.
    #[doc(hidden)]
    pub fn idempotency_key_on(&self, kind: Option<BackendKind>) -> Option<&Field> {
        let is_kept = kind.is_none_or(|kind| kind.supports(Capability::Idempotency));
        self.idempotency_key.as_ref().filter(|field| is_kept || !field.is_default)
    }
}

impl Config {
    /// What is wrong with the topics that sources name.
    pub(super) fn source_errors(&self) -> Errors {
        let mut errors = Vec::new();
        for (name, source) in &self.sources {
            errors.extend(check_table_name("sources", name).err().unwrap_or_default());
            let mut refuse = |key, message| errors.push(SettingError::new(&["sources", name, key], message));
            if !self.topics.contains_key(&source.topic) && !self.engine.allows_undeclared(&source.topic) {
                let fault = unknown("topic", &source.topic, self.topics.keys().map(String::as_str));
                refuse("topic", format!("create_topics is \"declared\": {fault}"));
            }
            if let Some(kind) = self.declared_kind(&source.topic)
                && source.idempotency_key_on(Some(kind)).is_some()
                && let Err(refusal) = kind.require(Capability::Idempotency)
            {
                refuse("idempotency_key", refusal);
            }
        }
        errors
    }

    pub(super) fn source_warnings(&self) -> Vec<SettingError> {
        let mut warnings = Vec::new();
        for (name, source) in &self.sources {
            let mut warn = |key, message: String| warnings.push(SettingError::new(&["sources", name, key], message));
            let (topic, kind) = (&source.topic, self.declared_kind(&source.topic));
            if source.idempotency_key.is_some() && source.idempotency_key_on(kind).is_none() {
                let advice = "set idempotency_key = \"none\" to accept that";
                warn("topic", format!("{topic} keeps no idempotency keys, so a repeat is stored again; {advice}"));
            }
            let Verification { scheme, secrets, .. } = &source.verification;
            if *scheme == Scheme::Stripe && !secrets.iter().all(|secret| secret.expose().starts_with("whsec_")) {
                warn("secrets", "Stripe signs with the endpoint's secret, which starts with whsec_".into());
            }
        }
        warnings
    }

    /// The kind of back end that the file puts a topic on.
    #[doc(hidden)]
    pub fn declared_kind(&self, topic: &str) -> Option<BackendKind> {
        self.backend_kind(&self.resolve_declared_topic(topic).ok()?.settings.backend)
    }
}

struct Secrets;

impl Kind for Secrets {
    type Read = Vec<Secret>;

    fn read(&self, value: &Value) -> Result<Vec<Secret>, String> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if !(1..=SECRETS_MAX).contains(&items.len()) {
            return Err(format!("expected 1 to {SECRETS_MAX} secrets, not {}", items.len()));
        }
        // A secret that was read from a file into a variable often keeps its newline.
        let read = |item: &Value| match item.as_str().map(str::trim) {
            Some(MASK) => Err(format!("{MASK:?} is how a secret is shown; give the secret itself")),
            Some(text) => SECRET.read(&text.into()),
            None => SECRET.read(item),
        };
        items.iter().map(read).collect()
    }

    fn show(&self, secrets: &Vec<Secret>, _: Option<&str>) -> Value {
        vec![MASK; secrets.len()].into()
    }

    fn takes(&self) -> String {
        format!("text, or a list of up to {SECRETS_MAX}")
    }
}

/// Empty text is none.
struct Prefix;

impl Kind for Prefix {
    type Read = Option<String>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        if value == "" { Ok(None) } else { TEXT.read(value).map(Some) }
    }

    fn show(&self, prefix: &Self::Read, _: Option<&str>) -> Value {
        prefix.clone().into()
    }

    fn takes(&self) -> String {
        TEXT.takes()
    }
}

struct Fields;

impl Kind for Fields {
    type Read = BTreeMap<String, Option<Field>>;

    fn read(&self, value: &Value) -> Result<Self::Read, String> {
        let table = value.as_object().ok_or("expected a table such as { type = \"data.type\" }")?;
        // One is left for `type`.
        if table.len() >= ATTRIBUTES_MAX {
            return Err(format!("expected fewer than {ATTRIBUTES_MAX} attributes, not {}", table.len()));
        }
        let mut fields = Self::Read::new();
        for (name, value) in table {
            let name = (TEXT.parse)(name).map_err(|fault| format!("an attribute's name: {fault}"))?.to_lowercase();
            let field = FIELD.read(value).map_err(|fault| format!("{name}: {fault}"))?;
            if fields.insert(name.clone(), field).is_some() {
                return Err(format!("the attribute {name} is given twice"));
            }
        }
        Ok(fields)
    }

    fn show(&self, fields: &Self::Read, _: Option<&str>) -> Value {
        fields.iter().filter_map(|(name, field)| Some((name.clone(), field.as_ref()?.expression.source()))).collect()
    }

    fn takes(&self) -> String {
        "a table of names, each with a CEL expression or \"none\"".into()
    }
}
