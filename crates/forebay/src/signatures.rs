//! Checking the signatures of webhooks that come in. It has no I/O, and is given the time.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use forebay_core::diagnosis::words::span;
use forebay_core::settings::{Algorithm, Encoding, Scheme, SourceSettings, Verification, show_duration};
use forebay_core::time::Timestamp;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha1::Sha1;
use sha2::{Sha256, Sha512};

use crate::error::{Error, Result};

/// What a request says of itself.
struct Signed {
    /// What is signed before the body.
    preamble: String,
    /// In seconds since 1970.
    signed_at: Option<i64>,
    /// Those that could be read.
    signatures: Vec<Vec<u8>>,
}

/// Whether a webhook is signed with one of the source's secrets, over exactly these bytes, and near enough to `now`
/// where the signature has a time. If not, the error is [`Error::Unverified`].
///
/// ```
/// use forebay::{SourceSettings, Timestamp, verify_webhook};
/// use serde_json::json;
///
/// let keys = json!({"topic": "pushes", "verify": "github", "secrets": ["a secret"]});
/// let source = SourceSettings::from_table("github", keys.as_object().unwrap()).unwrap();
/// let now = Timestamp::from(std::time::SystemTime::now());
/// assert!(verify_webhook(&source, now, &http::HeaderMap::new(), b"{}").is_err());
/// ```
pub fn verify_webhook(source: &SourceSettings, now: Timestamp, headers: &HeaderMap, body: &[u8]) -> Result<()> {
    verify(&source.verification, now, headers, body).map_err(Error::Unverified)
}

type Checked<T = ()> = std::result::Result<T, String>;

/// No error quotes the request: whoever sent it is unknown, and findings repeat these words.
fn verify(rule: &Verification, now: Timestamp, headers: &HeaderMap, body: &[u8]) -> Checked {
    let signed = match rule.scheme {
        Scheme::Stripe => read_stripe(headers)?,
        Scheme::StandardWebhooks => read_standard(headers)?,
        Scheme::GitHub => read_plain(headers, "X-Hub-Signature-256", "sha256=", Encoding::Hex)?,
        Scheme::Hmac => {
            let [name, prefix] = [&rule.header, &rule.prefix].map(|text| text.as_deref().unwrap_or_default());
            read_plain(headers, name, prefix, rule.encoding)?
        }
    };
    if let Some(seconds) = signed.signed_at {
        check_time(Timestamp::from_millis(seconds.saturating_mul(1000)), now, rule.tolerance)?;
    }
    if signed.signatures.is_empty() {
        return Err("the webhook has no signature of the expected form".into());
    }
    let is_signed_with = match rule.algorithm {
        Algorithm::Sha1 => Signed::is_signed_with::<Hmac<Sha1>>,
        Algorithm::Sha256 => Signed::is_signed_with::<Hmac<Sha256>>,
        Algorithm::Sha512 => Signed::is_signed_with::<Hmac<Sha512>>,
    };
    let mut keys = rule.secrets.iter().filter_map(|secret| rule.scheme.key_of(secret).ok());
    match keys.any(|key| is_signed_with(&signed, &key, body)) {
        true => Ok(()),
        false => Err("the signature is not that of this body under any of the source's secrets".into()),
    }
}

impl Signed {
    /// The body is hashed once however many signatures there are, and each is compared in constant time.
    fn is_signed_with<M: Mac + KeyInit + Clone>(&self, key: &[u8], body: &[u8]) -> bool {
        let Ok(mac) = M::new_from_slice(key) else { return false };
        let mac = mac.chain_update(&self.preamble).chain_update(body);
        self.signatures.iter().any(|signature| mac.clone().verify_slice(signature).is_ok())
    }
}

/// `t=SECONDS,v1=HEX`, with a `v1` for each of the endpoint's secrets.
fn read_stripe(headers: &HeaderMap) -> Checked<Signed> {
    let header = only(headers, "Stripe-Signature")?;
    let values = |name: &'static str| header.split(',').filter_map(move |item| item.trim().strip_prefix(name));
    let time = values("t=").next().unwrap_or_default();
    Ok(Signed {
        preamble: format!("{time}."),
        signed_at: Some(seconds(time, "Stripe-Signature")?),
        signatures: values("v1=").filter_map(|text| decode(text, Encoding::Hex)).collect(),
    })
}

fn read_standard(headers: &HeaderMap) -> Checked<Signed> {
    let signatures = only(headers, "webhook-signature")?.split(' ').filter_map(|item| item.strip_prefix("v1,"));
    let (id, time) = (only(headers, "webhook-id")?, only(headers, "webhook-timestamp")?);
    Ok(Signed {
        preamble: format!("{id}.{time}."),
        signed_at: Some(seconds(time, "webhook-timestamp")?),
        signatures: signatures.filter_map(|text| decode(text, Encoding::Base64)).collect(),
    })
}

fn read_plain(headers: &HeaderMap, name: &str, prefix: &str, encoding: Encoding) -> Checked<Signed> {
    let signature = only(headers, name)?.strip_prefix(prefix).and_then(|text| decode(text, encoding));
    Ok(Signed { preamble: String::new(), signed_at: None, signatures: signature.into_iter().collect() })
}

/// With two of them, the one that is checked might not be the one that an expression reads.
fn only<'a>(headers: &'a HeaderMap, name: &str) -> Checked<&'a str> {
    let mut values = headers.get_all(name).iter();
    match (values.next(), values.next()) {
        (None, _) => Err(format!("the header {name} is missing")),
        (Some(_), Some(_)) => Err(format!("the header {name} is given twice")),
        (Some(value), None) => str::from_utf8(value.as_bytes()).map_err(|_| format!("the header {name} is not UTF-8")),
    }
}

fn seconds(text: &str, header: &str) -> Checked<i64> {
    text.parse().map_err(|_| format!("the header {header} has no time in seconds"))
}

fn decode(text: &str, encoding: Encoding) -> Option<Vec<u8>> {
    match encoding {
        Encoding::Hex => hex::decode(text).ok(),
        Encoding::Base64 => BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok(),
    }
}

fn check_time(signed_at: Timestamp, now: Timestamp, tolerance: Duration) -> Checked {
    let (off, way) =
        if signed_at < now { (now.since(signed_at), "behind") } else { (signed_at.since(now), "ahead of") };
    // Senders give whole seconds.
    if off.as_secs() <= tolerance.as_secs() {
        return Ok(());
    }
    let (off, tolerance) = (span(off), show_duration(tolerance));
    Err(format!("the signature's time is {off} {way} this server's, and the source's tolerance is {tolerance}"))
}
