//! Rotating a subscription's signing secret.

use std::time::Duration;

use forebay_backend::clock;
use forebay_core::catalog::Change;
use forebay_core::settings::{Rotation, show_duration};
use serde_json::json;

use crate::transport::crypto_provider;
use crate::{Action, Error, Forebay, Result, RotatedSecret};

const OVERLAP_MAX: Duration = Duration::from_secs(365 * 86_400);

impl Forebay {
    /// Gives a subscription a new random `signing_secret`, which cannot be read again. For the time of `overlap`, each
    /// push also carries a signature by the secrets that it had until now.
    pub async fn rotate_secret(&self, subscription: &str, overlap: Duration) -> Result<RotatedSecret> {
        if overlap > OVERLAP_MAX {
            return Err(Error::Refused(format!("overlap: may be at most {}", show_duration(OVERLAP_MAX))));
        }
        let name = subscription.to_owned();
        self.to_the_end(|forebay| async move { forebay.rotate_and_record(&name, overlap).await }).await
    }

    async fn rotate_and_record(&self, name: &str, overlap: Duration) -> Result<RotatedSecret> {
        // At its owner, so that the very next push has the new signature.
        self.parts.subscriptions.get(name)?.claims_answered().await;
        self.parts.subscriptions.get_owned(name)?;
        let mut key = [0; 32];
        let filled = crypto_provider().secure_random.fill(&mut key);
        filled.map_err(|_| Error::Unavailable("the system gave no random numbers".into()))?;
        let rotation = Rotation::new(&key, clock::now() + overlap);
        self.parts.reconciler.change(Change::RotateSecret(name.into(), rotation.clone()), &self.actor).await?;
        let Rotation { secret, overlap_ends_at } = rotation;
        self.record_action(Action::Rotate, Some(name), json!({"overlap_ends_at": overlap_ends_at})).await?;
        Ok(RotatedSecret { signing_secret: secret, overlap_ends_at })
    }
}
