//! `forebay serve`.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::logging::LogArgs;
use super::server::{Server, Signals};
use super::telemetry::Telemetry;
use super::{CommandError, CommandResult};
use crate::compat::bunny;
use crate::config::{ConfigError, ConfigFiles, Loaded, StoreArg, parse_listen, process_environment};

#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    files: ConfigFiles,
    #[command(flatten)]
    store: StoreArg,
    /// The embedded store's folder [default: forebay-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address and port to listen on; port 0 takes a free one [default: 127.0.0.1:4710]
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    bunny_ports: BunnyPorts,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(Debug, clap::Args)]
struct BunnyPorts {
    /// With --bunny, where its routes listen
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, default_value = "0.0.0.0:3672", requires = "bunny")]
    bunny_listen: SocketAddr,
    /// With --bunny, where its metrics listen
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, default_value = "0.0.0.0:9672", requires = "bunny")]
    bunny_metrics_listen: SocketAddr,
}

impl ServeArgs {
    /// The files, with the flags on top.
    fn load(&self) -> Result<Loaded, ConfigError> {
        let mut loaded = self.files.load(&self.store)?;
        loaded.server.listen = self.listen.unwrap_or(loaded.server.listen);
        if let Some(data_dir) = &self.data_dir {
            loaded.server.data_dir.clone_from(data_dir);
        }
        loaded.check_exposure()?;
        Ok(loaded)
    }
}

pub async fn cmd_serve(args: ServeArgs) -> CommandResult {
    match args.files.bunny {
        Some(_) => args.log.start_as_bunny(bunny::Log::read(&process_environment).map_err(CommandError::usage)?)?,
        None => args.log.start()?,
    }
    let signals = Signals::listen()?;
    let loaded = args.load()?;
    let telemetry = Telemetry::start();
    let server = Server::start(&loaded).await?;
    serve_bunny(&server, &loaded, &args.bunny_ports).await?;
    server.run(signals, || args.load()).await?;
    telemetry.stop().await;
    Ok(())
}

/// Opens Bunny's two ports, if there is a Bunny file. On a failure it stops the server.
async fn serve_bunny(server: &Server, loaded: &Loaded, ports: &BunnyPorts) -> CommandResult {
    let Some(file) = &loaded.bunny else { return Ok(()) };
    let (routes, metrics) = match bunny::start(&server.app, loaded, file).await {
        Ok(routers) => routers,
        Err(error) => {
            server.stop().await;
            return Err(CommandError::failed(error));
        }
    };
    let metrics_address = server.also_serve(ports.bunny_metrics_listen, metrics).await?;
    let address = server.also_serve(ports.bunny_listen, routes).await?;
    tracing::info!("Bunny's routes are at http://{address} and its metrics at http://{metrics_address}/metrics");
    Ok(())
}
