//! Expiring tokens. A secret states its own scopes and end, and is signed with a key from its maker's secret. So nothing
//! is stored, every server that has the maker's token can check it, and it ends when that token does.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use forebay::{Table, Timestamp};
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const PREFIX: &str = "fbx1.";
/// Proxies commonly refuse a header of twice this.
pub const SECRET_BYTES_MAX: usize = 4096;

/// The digest of the maker's secret.
pub type SigningKey = [u8; 32];

/// Whoever holds the secret can read these, so they say nothing of the maker but its name.
#[derive(Serialize, Deserialize)]
pub struct Claims {
    pub maker: String,
    pub id: String,
    pub expires_at: Timestamp,
    pub scopes: Table,
}

impl Claims {
    /// As the audit names its holder. No token of the file has a slash in its name.
    pub fn name(&self) -> String {
        format!("{}/{}", self.maker, self.id)
    }

    pub fn sign(&self, key: &SigningKey) -> String {
        let json = serde_json::to_vec(self).expect("claims have only string keys");
        let signed = format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(json));
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(mac(key, &signed).finalize().into_bytes()))
    }

    /// What a secret states, if its maker signed it. `key_of` finds a maker's key by its name.
    pub fn verified<'a>(secret: &str, key_of: impl FnOnce(&str) -> Option<&'a SigningKey>) -> Option<Self> {
        let (signed, signature) = secret.rsplit_once('.').filter(|_| secret.len() <= SECRET_BYTES_MAX)?;
        let json = BASE64_URL_SAFE_NO_PAD.decode(signed.strip_prefix(PREFIX)?).ok()?;
        let claims: Self = serde_json::from_slice(&json).ok()?;
        mac(key_of(&claims.maker)?, signed).verify_slice(&BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
        Some(claims)
    }
}

fn mac(key: &SigningKey, signed: &str) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length").chain_update(signed)
}
