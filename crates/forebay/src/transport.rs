//! HTTP/1.1 to one origin, plain or over TLS, on kept-alive connections. It follows no redirect and sets no time
//! limit on an answer: dropping a call closes its connection.

use std::future::poll_fn;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Weak};
use std::task::Context;
use std::time::{Duration, Instant};

use base64::Engine;
use bytes::{Bytes, BytesMut};
pub use forebay_backend::tls::crypto_provider;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Host, Position, Url};

/// Middleboxes forget quiet connections without telling either end.
const IDLE_MAX: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_HEAD_BYTES_MAX: usize = 64 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// Nothing was sent.
    #[error("cannot connect: {0}")]
    Connect(String),
    /// The request may have been received.
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("the answer is longer than {0} bytes")]
    TooLong(usize),
}

/// A connection moves only while its user waits on it. A task of its own would cost each request two more wake-ups,
/// often on another processor.
struct Connection {
    sender: SendRequest<Full<Bytes>>,
    driver: Driver,
}

/// Does a connection's reading and writing; `None` once it has closed.
struct Driver(Option<BoxFuture<'static, ()>>);

impl Driver {
    fn poll(&mut self, context: &mut Context<'_>) {
        self.0.take_if(|driver| driver.as_mut().poll(context).is_ready());
    }

    async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.poll(context);
            work.as_mut().poll(context)
        })
        .await
    }
}

#[derive(Default)]
struct Pool {
    /// The most recently used last.
    idle: Vec<(Connection, Instant)>,
    has_reaper: bool,
}

/// Cheap to clone; clones share their connections.
#[derive(Clone)]
pub struct Endpoint(Arc<Origin>);

struct Origin {
    host: String,
    port: u16,
    host_header: HeaderValue,
    authorization: Option<HeaderValue>,
    path: Uri,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    pool: Mutex<Pool>,
}

impl Endpoint {
    /// A user and password in `url` become basic authentication. `ca_file` adds to the system's authorities.
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| format!("not a URL: {error}"))?;
        let (Some(host), Some(port), "http" | "https") = (url.host(), url.port_or_known_default(), url.scheme()) else {
            return Err("the URL must begin with http:// or https://".into());
        };
        let host = match host {
            Host::Ipv6(address) => address.to_string(),
            other => other.to_string(),
        };
        let tls = if url.scheme() == "https" {
            Some((connector(ca_file)?, ServerName::try_from(host.clone()).map_err(|error| error.to_string())?))
        } else {
            None
        };
        let host_header = url[Position::BeforeHost..Position::AfterPort].parse();
        let path = url[Position::BeforePath..Position::AfterQuery].parse();
        Ok(Self(Arc::new(Origin {
            host,
            port,
            host_header: host_header.map_err(|error| format!("the URL's host cannot be sent: {error}"))?,
            authorization: basic_authorization(&url),
            path: path.map_err(|error| format!("the URL's path cannot be sent: {error}"))?,
            tls,
            pool: Mutex::default(),
        })))
    }

    /// The path and query of the URL that it was made from.
    pub fn path(&self) -> &Uri {
        &self.0.path
    }

    /// Sends a request whose URI is a path and query, and returns once the answer's headers are in.
    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Answer, TransportError> {
        self.send_connecting_within(request, CONNECT_TIMEOUT).await
    }

    /// As [`Self::send`], giving up sooner on a host that does not take the connection.
    pub async fn send_connecting_within(
        &self,
        mut request: Request<Full<Bytes>>,
        limit: Duration,
    ) -> Result<Answer, TransportError> {
        let headers = request.headers_mut();
        headers.entry(HOST).or_insert_with(|| self.0.host_header.clone());
        if let Some(authorization) = &self.0.authorization {
            headers.entry(AUTHORIZATION).or_insert_with(|| authorization.clone());
        }
        loop {
            let (mut connection, reused) = match self.idle_connection().await {
                Some(connection) => (connection, true),
                // Boxed, since a handshake's state is many times the size of a request's.
                None => (Box::pin(self.connect(limit.min(CONNECT_TIMEOUT))).await?, false),
            };
            match connection.driver.beside(connection.sender.try_send_request(request)).await {
                Ok(response) => {
                    let (head, body) = response.into_parts();
                    let (endpoint, connection) = (self.clone(), Some(connection));
                    return Ok(Answer { status: head.status, headers: head.headers, body, endpoint, connection });
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if reused => request = unsent,
                    _ => return Err(broken(&error.into_error())),
                },
            }
        }
    }

    async fn idle_connection(&self) -> Option<Connection> {
        loop {
            let (mut connection, _) = self.0.pool.lock().idle.pop()?;
            // One turn lets it notice that the other end has closed it.
            tokio::task::unconstrained(connection.driver.beside(async {})).await;
            if connection.sender.is_ready() {
                return Some(connection);
            }
        }
    }

    fn keep(&self, connection: Connection) {
        let mut pool = self.0.pool.lock();
        pool.idle.push((connection, Instant::now()));
        if !pool.has_reaper
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            pool.has_reaper = true;
            runtime.spawn(reap(Arc::downgrade(&self.0)));
        }
    }

    async fn connect(&self, limit: Duration) -> Result<Connection, TransportError> {
        let origin = &self.0;
        let connecting = async {
            let stream = TcpStream::connect((origin.host.as_str(), origin.port)).await?;
            stream.set_nodelay(true)?;
            match &origin.tls {
                Some((connector, name)) => handshake(connector.connect(name.clone(), stream).await?).await,
                None => handshake(stream).await,
            }
        };
        let connected = tokio::time::timeout(limit, connecting).await;
        let connected = connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
        connected.map_err(|error| TransportError::Connect(error.to_string()))
    }
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> std::io::Result<Connection> {
    let (sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .max_buf_size(RESPONSE_HEAD_BYTES_MAX)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(std::io::Error::other)?;
    Ok(Connection { sender, driver: Driver(Some(connection.map(drop).boxed())) })
}

/// Closes connections that have gone unused, until there are none.
async fn reap(origin: Weak<Origin>) {
    loop {
        tokio::time::sleep(IDLE_MAX).await;
        let Some(origin) = origin.upgrade() else { return };
        let mut pool = origin.pool.lock();
        pool.idle.retain(|(_, since)| since.elapsed() < IDLE_MAX);
        pool.has_reaper = !pool.idle.is_empty();
        if !pool.has_reaper {
            return;
        }
    }
}

fn broken(error: &hyper::Error) -> TransportError {
    let cause = std::error::Error::source(error).map(|cause| format!(": {cause}")).unwrap_or_default();
    TransportError::Broken(format!("{error}{cause}"))
}

fn basic_authorization(url: &Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let credentials: Vec<u8> =
        percent_decode_str(&format!("{}:{}", url.username(), url.password().unwrap_or_default())).collect();
    format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(credentials)).parse().ok()
}

fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, String> {
    static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    let mut roots = SYSTEM_ROOTS.clone();
    if let Some(file) = ca_file {
        let authorities: Vec<CertificateDer<'_>> = CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        if Arc::make_mut(&mut roots).add_parsable_certificates(authorities).0 == 0 {
            return Err(format!("{} holds no PEM certificate", file.display()));
        }
    }
    let config = ClientConfig::builder_with_provider(Arc::new(crypto_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// An answer whose body is still to read. Its connection is kept only if the body is read to its end.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
    endpoint: Endpoint,
    connection: Option<Connection>,
}

impl Answer {
    pub fn is_read(&self) -> bool {
        self.body.is_end_stream()
    }

    /// The next piece of the body; `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, TransportError> {
        while let Some(connection) = &mut self.connection
            && let Some(frame) = connection.driver.beside(self.body.frame()).await
        {
            if let Ok(data) = frame.map_err(|error| broken(&error))?.into_data() {
                return Ok(Some(data));
            }
        }
        self.keep_connection();
        Ok(None)
    }

    /// The whole body, if it is at most `limit` bytes.
    pub async fn bytes(&mut self, limit: usize) -> Result<Bytes, TransportError> {
        let mut whole = BytesMut::new();
        while let Some(chunk) = self.chunk().await? {
            if chunk.len() > limit - whole.len() {
                return Err(TransportError::TooLong(limit));
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.freeze())
    }

    fn keep_connection(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.endpoint.keep(connection);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if self.is_read() {
            self.keep_connection();
        }
    }
}
