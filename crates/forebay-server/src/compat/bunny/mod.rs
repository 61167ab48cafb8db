//! Standing in for Bunny REST Proxy.
//!
//! Each of its queues is a topic with one subscription, for whose events its subscribers (in-process handlers) and
//! its consume route (a pull of one) compete.

mod consume;
mod file;
mod headers;
mod identity;
mod log;
mod metrics;
mod payload;
mod refusal;
mod routes;
mod subscriber;
mod translate;
mod yaml;

use std::sync::Arc;

use axum::Router;
pub use file::BunnyFile;
pub use log::{Log, PinoFormat};

use crate::config::Loaded;
use crate::http::App;

/// Starts the subscribers. Returns the routers of Bunny's two ports: that of its routes, and that of its metrics.
pub async fn start(app: &Arc<App>, loaded: &Loaded, file: &Arc<BunnyFile>) -> Result<(Router, Router), String> {
    let metrics = Arc::new(metrics::Metrics::default());
    subscriber::start_all(&app.engine, file, &metrics).await?;
    if !file.on_broker {
        tracing::info!("{}", translate::NO_BROKER);
    }
    Ok((routes::router(app.clone(), loaded, file, &metrics), metrics::router(metrics)))
}
