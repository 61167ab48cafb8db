//! Signing a push as Standard Webhooks does.

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay_core::settings::signing_key;
use forebay_core::time::Timestamp;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha2::Sha256;
use xxhash_rust::xxh3::xxh3_128;

use super::headers::value;
use crate::Delivery;

pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(secret: &str) -> Result<Self, String> {
        Hmac::new_from_slice(&signing_key(secret)?).map(Self).map_err(|error| error.to_string())
    }

    pub fn sign(&self, now: Timestamp, deliveries: &[Delivery], body: &[u8], headers: &mut HeaderMap) {
        let id = value(&message_id(deliveries));
        let seconds = (now.as_millis() / 1000).to_string();
        let mut mac = self.0.clone();
        [id.as_bytes(), b".", seconds.as_bytes(), b".", body].iter().for_each(|part| mac.update(part));
        let signature = format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()));
        headers.insert("webhook-id", id);
        headers.insert("webhook-timestamp", value(&seconds));
        headers.insert("webhook-signature", value(&signature));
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
