//! `signing_secret`: one secret or several, and the rotation from those to a new one. No error quotes a secret.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::key::Key;
use super::{MASK, Secret, SubscriptionSettings};
use crate::time::Timestamp;

/// Each adds a signature to every push.
const SECRETS_MAX: usize = 10;
const PREFIX: &str = "whsec_";

/// A secret that signs beside the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FurtherSecret {
    pub secret: Secret,
    /// A wall time; [`Timestamp::MAX`] if it has no end.
    pub until: Timestamp,
}

/// A row of its own making, since it fills two fields.
pub(super) const SIGNING_SECRET: Key<SubscriptionSettings> = Key {
    name: "signing_secret",
    default: "",
    meaning: "Signs each push as Standard Webhooks does. With a list, a push carries a signature by each; an item \
              `{ secret, until }` signs until that time.",
    takes: || format!("\"{PREFIX}\" and a key in base64, or a list of up to {SECRETS_MAX}"),
    set: set_secrets,
    show: |settings, _| settings.signing_secret.as_ref().map(|_| MASK).into(),
};

fn set_secrets(settings: &mut SubscriptionSettings, value: &Value) -> Result<(), String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if items.len() > SECRETS_MAX {
        return Err(format!("expected at most {SECRETS_MAX} secrets, not {}", items.len()));
    }
    let place = |index: usize| if value.is_array() { format!("item {}: ", index + 1) } else { String::new() };
    let read = |(index, item): (usize, &Value)| read_secret(item).map_err(|why| place(index) + &why);
    let mut secrets: Vec<_> = items.iter().enumerate().map(read).collect::<Result<_, _>>()?;
    let lasting = secrets.iter().position(|secret| secret.until == Timestamp::MAX);
    let lasting = lasting.ok_or("expected at least one secret without an end, or pushes would go unsigned")?;
    settings.signing_secret = Some(secrets.remove(lasting).secret);
    settings.further_signing_secrets = secrets.into();
    Ok(())
}

fn read_secret(item: &Value) -> Result<FurtherSecret, String> {
    let (secret, until) = match item {
        Value::Object(table) if table.len() == 2 && table.contains_key("secret") && table.contains_key("until") => {
            let until = item["until"].as_str().unwrap_or_default().parse::<Timestamp>();
            (&item["secret"], until.map_err(|why| format!("until: {why}, in quotes"))?)
        }
        Value::Object(_) => return Err("expected a secret, or a table with just the keys secret and until".into()),
        _ => (item, Timestamp::MAX),
    };
    let secret = secret.as_str().unwrap_or_default().trim();
    signing_key(secret).map(|_| FurtherSecret { secret: Secret::new(secret), until })
}

/// The key that a signing secret spells.
pub fn signing_key(secret: &str) -> Result<Vec<u8>, String> {
    match secret.strip_prefix(PREFIX).and_then(|key| BASE64_STANDARD.decode(key).ok()) {
        Some(key) if (16..=256).contains(&key.len()) => Ok(key),
        _ => Err("expected \"whsec_\" and a key of 16 to 256 bytes in base64; \
                  make one with: echo whsec_$(openssl rand -base64 32)"
            .into()),
    }
}

impl SubscriptionSettings {
    /// Each with the wall time until which it signs.
    pub fn signing_secrets(&self) -> impl Iterator<Item = (&Secret, Timestamp)> {
        let further = self.further_signing_secrets.iter().map(|further| (&further.secret, further.until));
        self.signing_secret.iter().map(|first| (first, Timestamp::MAX)).chain(further)
    }
}

/// A new signing secret, and the time until which the present ones go on signing.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub secret: Secret,
    pub overlap_ends_at: Timestamp,
}

impl Rotation {
    /// `key` is random.
    pub fn new(key: &[u8; 32], overlap_ends_at: Timestamp) -> Self {
        Self { secret: Secret::new(format!("{PREFIX}{}", BASE64_STANDARD.encode(key))), overlap_ends_at }
    }

    /// The new value of `signing_secret`. It never gives an older secret more time than that had.
    pub(crate) fn applied_to(&self, now: Timestamp, settings: &SubscriptionSettings) -> Result<Value, String> {
        let former = settings.signing_secrets().map(|(secret, until)| (secret, until.min(self.overlap_ends_at)));
        let former = former.filter(|(_, until)| *until > now);
        let mut items = vec![Value::from(self.secret.expose())];
        items.extend(former.map(|(secret, until)| json!({"secret": secret.expose(), "until": until})));
        if items.len() > SECRETS_MAX {
            return Err(format!(
                "signs with {SECRETS_MAX} secrets already; wait for an overlap to end, or rotate with an overlap of 0s"
            ));
        }
        Ok(items.into())
    }
}
