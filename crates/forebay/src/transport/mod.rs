//! HTTP/1.1 to one origin, plain or over TLS, on kept-alive connections. It follows no redirect and sets no time
//! limit on an answer: dropping a call closes its connection.

mod answer;
mod connection;
mod dialer;
mod error;
mod joined_write;
mod limit;
mod location;
mod origins;
mod pool;
mod proxy;
mod resolver;
mod tls;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use forebay_backend::tls::crypto_provider;
use forebay_core::networks::TargetNetworks;
use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, Method, Request, StatusCode, Uri};
use http_body_util::Full;

pub use self::answer::Answer;
use self::connection::{Connection, ResponseProgress, Unanswered};
use self::dialer::Dialer;
pub use self::error::{ConnectFailure, TransportError};
pub use self::joined_write::poll_write_joined;
pub use self::limit::{ConnectionLimit, Permit, Share};
pub use self::location::Location;
use self::location::OriginKey;
pub use self::origins::Origins;
use self::pool::{Pool, Sockets};
pub use self::proxy::Proxy;
pub use self::resolver::Resolver;
use self::tls::{Tls, Trust};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_LIFE: Duration = Duration::from_secs(30);

/// How an endpoint finds its host.
#[derive(Clone)]
pub struct Network {
    pub resolver: Resolver,
    /// A connection this old takes no further request, so that a changed DNS record is followed.
    pub connection_life: Duration,
    /// Binds the locations that are [restricted](Location::restricted).
    pub target_networks: Option<Arc<TargetNetworks>>,
    pub proxy: Option<Arc<Proxy>>,
}

impl Default for Network {
    fn default() -> Self {
        Self { resolver: Resolver::system(), connection_life: CONNECTION_LIFE, target_networks: None, proxy: None }
    }
}

/// Cheap to clone; clones share their connections.
#[derive(Clone)]
pub struct Endpoint {
    origin: Arc<Origin>,
    location: Arc<Location>,
}

struct Origin {
    dialer: Dialer,
    pool: Arc<Pool>,
}

impl Origin {
    /// Its connections count among the `sockets`.
    fn new(key: &OriginKey, tls: Option<Tls>, network: &Network, sockets: Option<Arc<Sockets>>) -> Arc<Self> {
        Arc::new(Self { dialer: Dialer::new(key, tls, network), pool: Pool::new(network.connection_life, sockets) })
    }
}

impl Endpoint {
    /// With connections of its own. The arguments are those of [`Location::new`].
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, String> {
        Self::on_network(url, ca_file, Network::default())
    }

    /// It is restricted to the network's `target_networks`.
    pub fn on_network(url: &str, ca_file: Option<&Path>, network: Network) -> Result<Self, String> {
        let location = Location::new(url, ca_file)?.restricted(true);
        let key = &location.origin;
        let tls = key.is_tls.then(|| Tls::new(&key.host, Trust::new(ca_file)?)).transpose()?;
        Ok(Self { origin: Origin::new(key, tls, &network, None), location: Arc::new(location) })
    }

    /// The path and query of the URL that it was made from.
    pub fn path(&self) -> &Uri {
        self.location.path()
    }

    /// Sends a request whose URI is a path and query, at most once, and returns once the answer's headers are in.
    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Answer, TransportError> {
        let Some(kept) = self.origin.pool.take() else { return self.send_on_new(request, CONNECT_TIMEOUT).await };
        match self.exchange(kept, request).await {
            Ok(answer) => Ok(answer),
            Err(Unanswered { unsent: Some(request), .. }) => self.send_on_new(*request, CONNECT_TIMEOUT).await,
            Err(unanswered) => Err(unanswered.error),
        }
    }

    /// As [`Self::send`], for a request that may arrive twice. If a kept connection ends before any byte of an answer,
    /// it may have died while idle, so the request is made again and goes on a new one.
    pub async fn send_repeatable(
        &self,
        request: impl Fn() -> Request<Full<Bytes>>,
        connect_within: Duration,
    ) -> Result<Answer, TransportError> {
        if let Some(kept) = self.origin.pool.take() {
            match self.exchange(kept, request()).await {
                Err(Unanswered { progress: ResponseProgress::Nothing, .. }) => {}
                result => return result.map_err(|unanswered| unanswered.error),
            }
        }
        self.send_on_new(request(), connect_within.min(CONNECT_TIMEOUT)).await
    }

    /// Whether the host answers `OPTIONS` within `limit`, and not as a proxy with nothing behind it does.
    pub async fn answers_options(&self, headers: HeaderMap, limit: Duration) -> bool {
        let request = || {
            let mut request = Request::new(Full::default());
            (*request.method_mut(), *request.uri_mut()) = (Method::OPTIONS, self.path().clone());
            *request.headers_mut() = headers.clone();
            request
        };
        let absent = [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
        let answer = tokio::time::timeout(limit, self.send_repeatable(request, limit)).await;
        matches!(answer, Ok(Ok(answer)) if !absent.contains(&answer.status))
    }

    async fn send_on_new(&self, request: Request<Full<Bytes>>, limit: Duration) -> Result<Answer, TransportError> {
        // Boxed, since a handshake's state is many times the size of a request's.
        Box::pin(async move {
            let socket = self.origin.pool.make_room();
            let mut connection = self.origin.dialer.connect(limit).await?;
            connection.socket = socket;
            let (address, may_want_http2) = (connection.address, connection.lacks_alpn);
            match self.exchange(connection, request).await {
                Ok(answer) => Ok(answer),
                Err(Unanswered { progress: ResponseProgress::Nothing, .. })
                    if may_want_http2 && self.agrees_to_http2(address).await =>
                {
                    Err(TransportError::Broken(error::ONLY_HTTP2.into()))
                }
                Err(unanswered) => Err(unanswered.error),
            }
        })
        .await
    }

    async fn agrees_to_http2(&self, address: Option<IpAddr>) -> bool {
        let Some(address) = address else { return false };
        let _socket = self.origin.pool.make_room();
        self.origin.dialer.agrees_to_http2(address).await
    }

    async fn exchange(
        &self,
        mut connection: Connection,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Answer, Unanswered> {
        let Self { origin, location } = self;
        let headers = request.headers_mut();
        headers.entry(HOST).or_insert_with(|| location.host_header.clone());
        if let Some(authorization) = &location.authorization {
            headers.entry(AUTHORIZATION).or_insert_with(|| authorization.clone());
        }
        let trial = connection.address.map(|address| origin.dialer.trial(address));
        let response = connection.send(request).await?;
        if let Some(trial) = trial {
            trial.pass();
        }
        Ok(Answer::new(response, connection, origin.pool.clone()))
    }
}
