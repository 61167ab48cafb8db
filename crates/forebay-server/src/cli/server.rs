//! A running server: the engine and its listeners, from start through reloads to a graceful stop.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use forebay::{Actor, Forebay, Options};
use tokio::net::TcpSocket;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{CommandError, CommandResult};
use crate::config::{ConfigError, LAST_TOKEN, Loaded, Running, ServerSettings};
use crate::http::tls::Tls;
use crate::http::{self, App, Policy, listener};

/// Made before the server, so that a signal during a slow start is kept rather than fatal.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }
}

async fn either(one: &mut Signal, other: &mut Signal) {
    tokio::select! {
        _ = one.recv() => {}
        _ = other.recv() => {}
    }
}

pub struct Server {
    pub app: Arc<App>,
    /// Where programs on this machine reach it.
    pub url: String,
    /// As at the start, for the keys that a reload cannot change.
    settings: ServerSettings,
    tls: Option<Tls>,
    listeners: TaskTracker,
    stop_listening: CancellationToken,
}

impl Server {
    /// Starts the engine and then listens, so that an open port means a working server.
    pub async fn start(loaded: &Loaded) -> CommandResult<Self> {
        let settings = loaded.server.clone();
        let policy = Policy::new(loaded).map_err(CommandError::usage)?;
        let tls = load_tls(&settings).map_err(CommandError::usage)?;
        log_warnings(loaded);
        listener::raise_open_file_limit();

        // The engine advertises the port. If both are taken, the data directory is the more telling complaint.
        let socket = listener::reserve(settings.listen);
        let address = socket.as_ref().ok().and_then(|socket| socket.local_addr().ok()).unwrap_or(settings.listen);
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", reachable(address));
        let mut options = Options::new(&settings.data_dir);
        options.config = loaded.engine.clone();
        options.advertise = Some(settings.advertise.clone().unwrap_or_else(|| url.clone()));
        let app = App::new(Forebay::start(options).await?, settings.data_dir.clone(), policy);
        *app.running.write() = Arc::new(Running::new(loaded));
        if loaded.protean.is_some() {
            app.extra_metrics.write().push(Arc::new(crate::compat::protean::metrics));
        }

        let (listeners, stop_listening) = Default::default();
        let server = Self { app, url, settings, tls, listeners, stop_listening };
        if let Some(address) = server.settings.sources_listen {
            let (socket, router) = (listener::reserve(address), http::Router::new(&server.app, http::source_routes()));
            let address = server.listen(address, socket, router, server.tls.clone()).await?;
            tracing::info!("receiving webhooks on {scheme}://{address}");
        }
        server.listen(address, socket, http::Router::new(&server.app, http::routes()), server.tls.clone()).await?;
        let (data_dir, version) = (server.settings.data_dir.display(), env!("CARGO_PKG_VERSION"));
        tracing::info!(%data_dir, %version, "listening on {scheme}://{address}");
        Ok(server)
    }

    /// Serves another router, in plain HTTP, until the server stops. If the port is taken, it stops the server.
    pub async fn also_serve(&self, address: SocketAddr, router: impl listener::Responder) -> CommandResult<SocketAddr> {
        self.listen(address, listener::reserve(address), router, None).await
    }

    async fn listen(
        &self,
        address: SocketAddr,
        socket: io::Result<TcpSocket>,
        router: impl listener::Responder,
        tls: Option<Tls>,
    ) -> CommandResult<SocketAddr> {
        match socket.and_then(listener::listen) {
            Ok(listener) => {
                let address = listener.local_addr()?;
                let (connections, stop) = (self.app.budget.connections.clone(), self.stop_listening.clone());
                self.listeners.spawn(listener::serve(listener, router, tls, connections, stop));
                Ok(address)
            }
            Err(error) => {
                self.stop().await;
                Err(CommandError::failed(format!("cannot listen on {address}: {error}")))
            }
        }
    }

    /// Serves until SIGTERM or SIGINT. On SIGHUP it takes up what `load` gives.
    pub async fn run(&self, signals: Signals, load: impl Fn() -> Result<Loaded, ConfigError>) -> CommandResult {
        let Signals { mut terminate, mut interrupt, mut hangup } = signals;
        let reloading = async {
            while hangup.recv().await.is_some() {
                match self.reload(load()).await {
                    Ok(()) => tracing::info!("reloaded the configuration"),
                    Err(error) => tracing::error!("the configuration is wrong, so the running one stays: {error}"),
                }
            }
        };
        tokio::select! {
            () = reloading => {}
            () = either(&mut terminate, &mut interrupt) => {}
        }
        tracing::info!("stopping once the deliveries in flight have finished; a second signal stops at once");
        tokio::select! {
            () = self.stop() => {}
            () = either(&mut terminate, &mut interrupt) => {
                return Err(CommandError::failed("stopped by a second signal; what was in flight will be delivered again"));
            }
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// Changes everything or nothing.
    async fn reload(&self, loaded: Result<Loaded, ConfigError>) -> Result<(), String> {
        let mut loaded = loaded.map_err(|error| error.to_string())?;
        let (running, wanted) = (&self.settings, loaded.server.clone());
        // Whether it may go without tokens depends on where it listens now.
        loaded.server.listen = running.listen;
        loaded.server.advertise.clone_from(&running.advertise);
        loaded.check_exposure().map_err(|error| error.to_string())?;
        let (policy, tls) = (Policy::new(&loaded)?, load_tls(&wanted)?);
        // A file that is read while an editor rewrites it may be empty.
        if policy.is_open() && !self.app.policy().is_open() {
            return Err(LAST_TOKEN.into());
        }
        self.app
            .engine
            .acting_as(Actor::new("file"))
            .reload(loaded.engine.clone())
            .await
            .map_err(|error| error.to_string())?;
        self.app.set_policy(policy);
        *self.app.running.write() = Arc::new(Running::new(&loaded));
        self.app.budget.resize(loaded.engine.engine.memory_budget());
        if let Some((running, new)) = self.tls.as_ref().zip(tls) {
            running.replace(&new);
        }
        log_warnings(&loaded);
        let fixed = [
            ("listen", wanted.listen != running.listen),
            ("sources_listen", wanted.sources_listen != running.sources_listen),
            ("data_dir", wanted.data_dir != running.data_dir),
            ("advertise", wanted.advertise != running.advertise),
            ("turning HTTPS on or off", wanted.tls.is_some() != running.tls.is_some()),
        ];
        for (change, _) in fixed.into_iter().filter(|(_, changed)| *changed) {
            tracing::warn!("{change} takes effect only after a restart");
        }
        Ok(())
    }

    /// The listeners stay up while deliveries finish, since pulled events are acknowledged through them.
    pub async fn stop(&self) {
        self.app.mark_stopping();
        self.app.engine.quiesce().await;
        self.stop_listening.cancel();
        self.listeners.close();
        self.listeners.wait().await;
        self.app.engine.shutdown().await;
    }
}

pub(super) fn load_tls(settings: &ServerSettings) -> Result<Option<Tls>, String> {
    settings.tls.as_ref().map(|files| Tls::load(&files.cert, &files.key)).transpose()
}

fn log_warnings(loaded: &Loaded) {
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let server = &loaded.server;
    if server.listen.ip().is_unspecified() && server.advertise.is_none() && !loaded.engine.backends.is_empty() {
        tracing::warn!("servers on other machines cannot forward requests to this one until advertise is set");
    }
}

/// Nobody can connect to "every address".
fn reachable(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, address.port()).into(),
    }
}
