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
    bunny_ports: bunny::Ports,
    #[command(flatten)]
    log: LogArgs,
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
    bunny::serve(&server, &loaded, &args.bunny_ports).await?;
    server.run(signals, || args.load()).await?;
    telemetry.stop().await;
    Ok(())
}
