//! Taking up a new configuration, and telling beforehand what that would change.

use std::time::Duration;

use forebay_backend::clock;
use forebay_core::catalog::{BacklogSize, Catalog, Change};
use forebay_core::settings::Detail;

use super::Forebay;
use crate::{Config, Difference, Result};

impl Forebay {
    /// Applies a new configuration; if it is wrong, the running one stays. A back end's new password is for its new
    /// connections, and is taken up even if the rest cannot be, since the store may need it to answer at all.
    pub async fn reload(&self, config: Config) -> Result<()> {
        for (name, running) in &self.config().backends {
            let password = config.backends.get(name).and_then(|wanted| running.new_password(wanted));
            if let Some((backend, password)) = self.parts.backends.get(name).zip(password) {
                backend.set_password(&password);
            }
        }
        self.parts.reconciler.change(Change::Reload(Box::new(config)), &self.actor).await.map(drop)
    }

    /// What [`reload`](Self::reload) would change, with a warning where that would drop events; or the error with which
    /// it would refuse. Nothing changes.
    pub async fn diff(&self, config: Config) -> Result<Vec<Difference>> {
        self.catch_up().await?;
        let forebay = self.clone();
        let preview = move |catalog: &Catalog| -> Result<Vec<Difference>> {
            let partitions = |name: &str| Some(forebay.parts.topics.including_deleted(name)?.facts()?.partitions);
            let diff = catalog.plan(clock::now(), Change::Reload(Box::new(config)), partitions)?;
            Ok(catalog.preview(&diff, |name| forebay.backlog(name)))
        };
        self.parts.reconciler.read(preview).await?
    }

    /// `None` for a subscription that another server owns.
    fn backlog(&self, subscription: &str) -> Option<BacklogSize> {
        let status = self.status_of(&*self.parts.subscriptions.get_owned(subscription).ok()?, Detail::None);
        let age = Duration::try_from_secs_f64(status.lag_seconds).unwrap_or_default();
        Some(BacklogSize { events: status.ledger.backlog(), bytes: status.backlog_bytes, age })
    }
}
