//! The connected back ends, by name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::Backend;
use forebay_core::diagnosis::BackendView;
use parking_lot::RwLock;

/// How long a call waits for a broker that has yet to answer for the first time.
pub(crate) const BROKER_WAIT: Duration = Duration::from_secs(5);

/// Only the reconciler adds to it. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct Backends(Arc<RwLock<BTreeMap<String, Connected>>>);

struct Connected {
    backend: Arc<dyn Backend>,
    /// Why subscriptions cannot be claimed there, though it otherwise answers.
    claim_problem: Option<String>,
    /// Why the definitions that it keeps cannot be taken up.
    store_problem: Option<String>,
    /// Their URLs.
    other_servers: Vec<String>,
}

impl Backends {
    pub fn insert(&self, name: &str, backend: Arc<dyn Backend>) {
        let connected = Connected { backend, claim_problem: None, store_problem: None, other_servers: Vec::new() };
        self.0.write().insert(name.into(), connected);
    }

    pub fn get(&self, name: &str) -> Option<Arc<dyn Backend>> {
        self.0.read().get(name).map(|connected| connected.backend.clone())
    }

    pub fn all(&self) -> Vec<(String, Arc<dyn Backend>)> {
        self.0.read().iter().map(|(name, connected)| (name.clone(), connected.backend.clone())).collect()
    }

    pub fn set_claim_problem(&self, name: &str, problem: Option<String>) {
        if let Some(connected) = self.0.write().get_mut(name) {
            connected.claim_problem = problem;
        }
    }

    pub fn set_store_problem(&self, name: &str, problem: Option<String>) {
        if let Some(connected) = self.0.write().get_mut(name) {
            connected.store_problem = problem;
        }
    }

    pub fn set_other_servers(&self, name: &str, urls: Vec<String>) {
        if let Some(connected) = self.0.write().get_mut(name) {
            connected.other_servers = urls;
        }
    }

    /// The URLs of the other servers that use this back end.
    pub fn other_servers(&self, name: &str) -> Vec<String> {
        self.0.read().get(name).map(|connected| connected.other_servers.clone()).unwrap_or_default()
    }

    pub fn views(&self) -> Vec<BackendView> {
        let view = |(name, connected): (&String, &Connected)| BackendView {
            name: name.clone(),
            error: connected
                .backend
                .problem()
                .or_else(|| connected.store_problem.clone())
                .or_else(|| connected.claim_problem.clone()),
            hazard: connected.backend.hazard(),
            limit_reached: connected.backend.limit_reached(),
        };
        self.0.read().iter().map(view).collect()
    }
}
