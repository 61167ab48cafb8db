//! Signing a push as Standard Webhooks does.

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay_core::settings::{SubscriptionSettings, signing_key};
use forebay_core::time::Timestamp;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha2::Sha256;
use xxhash_rust::xxh3::xxh3_128;

use super::headers::value;
use crate::Delivery;

/// Each key with the time until which it signs.
pub(super) struct Signer(Vec<(Hmac<Sha256>, Timestamp)>);

impl Signer {
    /// `None` if the subscription has no secret.
    pub fn new(settings: &SubscriptionSettings) -> Result<Option<Self>, String> {
        let mut keys = Vec::new();
        for (secret, until) in settings.signing_secrets() {
            keys.push((
                Hmac::new_from_slice(&signing_key(secret.expose())?).map_err(|error| error.to_string())?,
                until,
            ));
        }
        Ok((!keys.is_empty()).then_some(Self(keys)))
    }

    pub fn key_count(&self) -> usize {
        self.0.len()
    }

    pub fn sign(&self, now: Timestamp, deliveries: &[Delivery], body: &[u8], headers: &mut HeaderMap) {
        let id = value(&message_id(deliveries));
        let seconds = (now.as_millis() / 1000).to_string();
        let signature = |(key, _): &(Hmac<Sha256>, Timestamp)| {
            let mut mac = key.clone();
            [id.as_bytes(), b".", seconds.as_bytes(), b".", body].iter().for_each(|part| mac.update(part));
            format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
        };
        let signatures: Vec<_> = self.0.iter().filter(|(_, until)| now < *until).map(signature).collect();
        headers.insert("webhook-id", id);
        headers.insert("webhook-timestamp", value(&seconds));
        headers.insert("webhook-signature", value(&signatures.join(" ")));
    }
}

/// Receivers drop a message whose id they have seen, so two batches share one only if they hold the same events.
fn message_id(deliveries: &[Delivery]) -> String {
    if let [delivery] = deliveries {
        return delivery.event.id.to_string();
    }
    let ids: Vec<&str> = deliveries.iter().flat_map(|delivery| [&*delivery.topic, &delivery.event.id]).collect();
    format!("batch-{:032x}", xxh3_128(ids.join("\n").as_bytes()))
}
