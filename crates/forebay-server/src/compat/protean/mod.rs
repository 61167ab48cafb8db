//! Taking over a Protean application's subscriptions: its `domain.toml` becomes ordinary settings.

mod file;
mod metrics;
mod model;
mod read;
mod review;
mod tuning;
mod write;

use std::collections::BTreeMap;
use std::path::Path;

pub use metrics::metrics;
use tuning::{Setting, Tuning};

use crate::config::{ConfigError, Draft, Environment};

/// The broker that the application publishes to, and the name of its back end here.
const DEFAULT_BROKER: &str = "default";

/// What a `domain.toml` says about delivery.
#[derive(Clone, Default)]
pub struct Domain {
    server: Tuning,
    profiles: BTreeMap<String, Tuning>,
    handlers: BTreeMap<String, Tuning>,
    /// The URL of each Redis broker.
    brokers: BTreeMap<String, Setting>,
    drain_timeout: Option<Setting>,
    /// The application's outbox is on, so its events reach Redis.
    publishes: bool,
}

impl std::fmt::Debug for Domain {
    /// Its values include secrets.
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Domain").finish_non_exhaustive()
    }
}

/// Adds the settings of the Protean file at `path` to `draft`.
pub fn translate(path: &Path, environment: Environment, draft: &mut Draft) -> Result<(), ConfigError> {
    let path = file::find(path);
    let root = file::read(&path, environment, &mut draft.warnings)?;
    draft.files.push(path);
    let domain = read::Reader { environment, draft }.domain(&root);
    domain.write(draft);
    let config = draft.clone().load(environment)?.engine;
    write::write_caps(draft, &config);
    draft.warnings.extend(domain.warnings(&config));
    draft.notes.extend(review::advice(&config, &draft.locations));
    draft.protean = Some(domain);
    Ok(())
}

impl Domain {
    /// A subscription has its handler's name, or its consumer group's: `Billing` or `shop.Billing`.
    fn handler_of(&self, subscription: &str) -> Option<&Tuning> {
        self.handlers.get(subscription).or_else(|| self.handlers.get(class_name(subscription)))
    }
}

fn class_name(subscription: &str) -> &str {
    subscription.rsplit('.').next().unwrap_or(subscription)
}
