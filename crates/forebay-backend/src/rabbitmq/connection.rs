//! A connection that is made again on demand, and calls on it that end in time.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use forebay_core::settings::BackendSettings;
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, ErrorKind};
use parking_lot::Mutex;

use super::open_connection::OpenConnection;
use crate::tls::TlsFiles;
use crate::{Error, Result};

pub const CALL_TIMEOUT: Duration = Duration::from_secs(8);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
/// A failure to connect answers every caller for this long.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
const HEARTBEAT_SECONDS: u16 = 5;

pub const BLOCKED: &str = "RabbitMQ has raised a memory or disk alarm, and takes no publishes until it clears";
pub const CLOSED: &str = "the connection to RabbitMQ has been closed";

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const RESOURCE_LOCKED: u16 = 405;
pub const PRECONDITION_FAILED: u16 = 406;

/// A failed call, with the broker's reply code if it gave one.
#[derive(Clone, Debug)]
pub struct AmqpError {
    pub code: Option<u16>,
    pub text: String,
}

impl AmqpError {
    pub fn new(text: impl Into<String>) -> Self {
        Self { code: None, text: text.into() }
    }

    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }
}

impl fmt::Display for AmqpError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl From<lapin::Error> for AmqpError {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(reply) => {
                Self { code: Some(reply.get_id()), text: format!("RabbitMQ answered {}", reply.get_message()) }
            }
            _ => Self::new(format!("the connection to RabbitMQ failed: {error}")),
        }
    }
}

impl From<AmqpError> for Error {
    fn from(error: AmqpError) -> Self {
        Self::Unavailable(error.text)
    }
}

pub type AmqpResult<T> = std::result::Result<T, AmqpError>;

pub async fn call<T, E: Into<AmqpError>>(work: impl Future<Output = std::result::Result<T, E>>) -> AmqpResult<T> {
    match tokio::time::timeout(CALL_TIMEOUT, work).await {
        Ok(answer) => answer.map_err(Into::into),
        Err(_) => Err(AmqpError::new(format!("RabbitMQ did not answer within {CALL_TIMEOUT:?}"))),
    }
}

/// Closes a channel and waits until the broker has taken back what it held. One that fails to close is dead anyway.
pub async fn close(channel: &Channel) {
    let _ = call(channel.close(200, "OK".into())).await;
}

/// Where the broker is, and how to log in.
#[derive(Clone)]
pub struct Endpoint {
    uri: AMQPUri,
    tls: OwnedTLSConfig,
    /// Clones share it, so that all get a new one.
    password: Arc<Mutex<String>>,
}

impl Endpoint {
    pub fn new(settings: &BackendSettings) -> Result<Self> {
        let mut uri: AMQPUri = settings.url.expose().parse().map_err(|_| {
            Error::Invalid("the back end's url is not of the form amqp://USER:PASSWORD@HOST:PORT/VHOST".into())
        })?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        // Other clients read a bare trailing slash as the default virtual host.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        let TlsFiles { authority, identity } = TlsFiles::load(settings, "amqps")?;
        let identity = identity.map(|(pem, key)| OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() });
        let password = Arc::new(Mutex::new(uri.authority.userinfo.password.clone()));
        Ok(Self { uri, password, tls: OwnedTLSConfig { identity, cert_chain: authority } })
    }

    pub fn with_heartbeat(mut self, seconds: u16) -> Self {
        self.uri.query.heartbeat = Some(seconds);
        self
    }

    async fn connect(&self, name: &str) -> AmqpResult<Connection> {
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let mut uri = self.uri.clone();
        uri.authority.userinfo.password.clone_from(&self.password.lock());
        let connecting = super::frame_repair::connect(uri, self.tls.clone(), properties);
        let why = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => match error.kind() {
                ErrorKind::ProtocolError(reply) if reply.get_id() == ACCESS_REFUSED => {
                    "it refused the log-in: the user name or password is wrong".to_owned()
                }
                ErrorKind::ProtocolError(reply) => reply.get_message().to_string(),
                ErrorKind::IOError(error) => error.to_string(),
                _ => error.to_string(),
            },
            Err(_) => format!("it did not answer within {CONNECT_TIMEOUT:?}"),
        };
        let address = &self.uri.authority;
        Err(AmqpError::new(format!("cannot connect to RabbitMQ at {}:{}: {why}", address.host, address.port)))
    }
}

pub struct ManagedConnection {
    endpoint: Endpoint,
    name: &'static str,
    current: Mutex<Option<Arc<OpenConnection>>>,
    /// Held while connecting.
    last_failure: tokio::sync::Mutex<Option<(Instant, AmqpError)>>,
    closed: AtomicBool,
}

impl ManagedConnection {
    pub fn new(endpoint: Endpoint, name: &'static str) -> Self {
        Self { endpoint, name, current: Mutex::default(), last_failure: Default::default(), closed: false.into() }
    }

    /// For every connection that is made from now on to its endpoint, or a clone of that.
    pub fn set_password(&self, password: &str) {
        *self.endpoint.password.lock() = password.into();
    }

    fn live(&self) -> Option<Arc<OpenConnection>> {
        self.current.lock().clone().filter(|open| open.connection.status().connected())
    }

    pub fn is_blocked(&self) -> bool {
        self.live().is_some_and(|open| open.connection.status().blocked())
    }

    pub fn is_connected(&self) -> bool {
        self.live().is_some()
    }

    pub async fn get(&self) -> AmqpResult<Arc<OpenConnection>> {
        match self.live() {
            Some(connection) => Ok(connection),
            None => call(self.reconnect()).await,
        }
    }

    async fn reconnect(&self) -> AmqpResult<Arc<OpenConnection>> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        if self.closed.load(Ordering::Relaxed) {
            return Err(AmqpError::new(CLOSED));
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < RECONNECT_PAUSE) {
            return Err(error.clone());
        }
        let connected = self.endpoint.connect(self.name).await.map(OpenConnection::new).map(Arc::new);
        *self.current.lock() = connected.clone().ok();
        *last_failure = connected.clone().err().map(|error| (Instant::now(), error));
        connected
    }

    /// `None` if the connection has all the channels that the broker allows. One that is full and that `is_spent`
    /// gives way to a new one, and lasts as long as its channels.
    pub async fn channel(&self, is_spent: fn(&OpenConnection) -> bool) -> AmqpResult<Option<Channel>> {
        loop {
            let open = self.get().await?;
            let channel = open.channel().await?;
            if channel.is_some() || !is_spent(&open) {
                return Ok(channel);
            }
            if self.current.lock().take_if(|current| Arc::ptr_eq(current, &open)).is_some() {
                tokio::spawn(open.close_once_unused());
            }
        }
    }

    /// The broker stops reading a connection that has published to a queue which is gone or has no leader. Its
    /// heartbeats go on, so nothing else would end it.
    pub async fn close_if_unread(&self) {
        let Some(open) = self.live().filter(|_| !self.is_blocked()) else { return };
        let is_unanswered = tokio::time::timeout(CALL_TIMEOUT, open.channel()).await.is_err();
        if is_unanswered && !open.connection.status().blocked() {
            tracing::warn!("RabbitMQ has stopped reading a connection, so another takes its place");
            self.current.lock().take_if(|current| Arc::ptr_eq(current, &open));
            open.close().await;
        }
    }

    pub async fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        let connection = self.current.lock().take();
        if let Some(connection) = connection {
            connection.close().await;
        }
    }
}
