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

use std::net::SocketAddr;
use std::sync::Arc;

pub use file::BunnyFile;
pub use log::{Log, PinoFormat};

use crate::cli::server::Server;
use crate::cli::{CommandError, CommandResult};
use crate::config::{Loaded, parse_listen};

#[derive(Debug, clap::Args)]
pub struct Ports {
    /// With --bunny, where its routes listen
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, default_value = "0.0.0.0:3672", requires = "bunny")]
    bunny_listen: SocketAddr,
    /// With --bunny, where its metrics listen
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, default_value = "0.0.0.0:9672", requires = "bunny")]
    bunny_metrics_listen: SocketAddr,
}

/// Starts the subscribers and opens Bunny's two ports, if there is a Bunny file. On a failure it stops the server.
pub async fn serve(server: &Server, loaded: &Loaded, ports: &Ports) -> CommandResult {
    let Some(file) = &loaded.bunny else { return Ok(()) };
    let metrics = Arc::new(metrics::Metrics::default());
    if let Err(error) = subscriber::start_all(&server.app.engine, file, &metrics).await {
        server.stop().await;
        return Err(CommandError::failed(error));
    }
    let routes = routes::router(server.app.clone(), loaded, file, &metrics);
    let metrics_address = server.also_serve(ports.bunny_metrics_listen, metrics::router(metrics)).await?;
    let address = server.also_serve(ports.bunny_listen, routes).await?;
    if !file.on_broker {
        tracing::info!("{}", translate::NO_BROKER);
    }
    tracing::info!("Bunny's routes are at http://{address} and its metrics at http://{metrics_address}/metrics");
    Ok(())
}
