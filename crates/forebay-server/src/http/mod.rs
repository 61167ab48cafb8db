//! The HTTP API. [`routes`] is its one table: each entry has its path, its access rule, its description and its
//! handler, and the router, `/openapi.json` and the reference page are all made from it.

pub mod access;
mod answers;
mod api;
pub mod body;
mod budget;
mod call;
mod caller;
pub mod connections;
mod expiring;
mod forward;
pub mod input;
pub mod listener;
mod managing;
pub mod metrics;
mod openapi;
mod pace;
mod pool;
mod problem;
#[cfg(test)]
mod reference;
mod refusals;
mod route;
mod router;
mod stream;
pub mod tls;
pub mod written;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay::Forebay;
use parking_lot::RwLock;

pub use access::{Access, Policy};
pub(crate) use api::diff::{DiffAnswer, DiffRequest};
pub(crate) use api::findings::{Findings, LeftOut, ListedFinding};
pub use api::sources::routes as source_routes;
pub use call::{Answer, Call, json_answer, raw_json_answer};
pub use caller::Caller;
pub use problem::Problem;
pub use route::Route;
pub use router::Router;

/// Every route of the main listener.
pub fn routes() -> Vec<Route> {
    let mut routes = Vec::new();
    routes.extend(api::publish::routes());
    routes.extend(api::sources::routes());
    routes.push(api::sources::list_route());
    routes.extend(api::consume::routes());
    routes.extend(api::topics::routes());
    routes.extend(api::subscription_list::routes());
    routes.extend(api::subscriptions::routes());
    routes.extend(api::secrets::routes());
    routes.extend(api::dead_letters::routes());
    routes.extend(api::history::routes());
    routes.extend(api::repairs::routes());
    routes.extend(api::tokens::routes());
    routes.extend(api::lab::routes());
    routes.extend(api::findings::routes());
    routes.extend(api::operations::routes());
    routes.extend(api::diff::routes());
    routes.extend(api::probes::routes());
    routes.extend(crate::console::routes());
    routes
}

/// What the handlers share.
pub struct App {
    pub engine: Forebay,
    pub budget: budget::Budget,
    /// Further views of the snapshot, which `/metrics` writes after Forebay's own.
    pub extra_metrics: RwLock<Vec<metrics::View>>,
    /// What `/v1/diff` compares with.
    pub running: RwLock<Arc<crate::config::Running>>,
    data_dir: PathBuf,
    policy: RwLock<Arc<Policy>>,
    peers: forward::Peers,
    backup_turn: Arc<tokio::sync::Mutex<()>>,
    lab_turn: Arc<tokio::sync::Mutex<()>>,
    stopping: AtomicBool,
}

impl App {
    pub fn new(engine: Forebay, data_dir: PathBuf, policy: Policy) -> Arc<Self> {
        api::operations::remove_unfinished_backup(&data_dir);
        Arc::new(Self {
            budget: budget::Budget::new(engine.config().engine.memory_budget()),
            extra_metrics: RwLock::new(vec![api::sources::metrics(engine.clone())]),
            engine,
            running: RwLock::default(),
            data_dir,
            policy: RwLock::new(Arc::new(policy)),
            peers: forward::Peers::default(),
            backup_turn: Arc::default(),
            lab_turn: Arc::default(),
            stopping: AtomicBool::new(false),
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    pub fn set_policy(&self, policy: Policy) {
        *self.policy.write() = Arc::new(policy);
    }

    /// Makes `/readyz` say that the process is on its way out.
    pub fn mark_stopping(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }
}
