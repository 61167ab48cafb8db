//! Connections to Redis that are made on demand, and its errors in users' words.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::settings::BackendSettings;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ErrorKind, FromRedisValue, IntoConnectionInfo, Pipeline,
    RedisError, RedisResult, ScriptInvocation, TlsCertificates,
};
use serde::de::DeserializeOwned;

use crate::tls::TlsFiles;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// For one call, with the connecting that it needs.
const CALL_TIMEOUT: Duration = Duration::from_secs(8);

pub fn client(settings: &BackendSettings) -> Result<Client> {
    let option = |name: &str| settings.options.get(name).map(|value| value.expose());
    // The client's own message may quote the URL.
    let bad_url = |_| Error::Invalid("the Redis URL is not of the form redis://USER:PASSWORD@HOST:PORT/DB".into());
    let info = settings.url.expose().into_connection_info().map_err(bad_url)?;
    let mut login = info.redis_settings().clone().set_protocol(redis::ProtocolVersion::RESP2);
    if let Some(username) = option("username") {
        login = login.set_username(username);
    }
    if let Some(password) = option("password") {
        login = login.set_password(password);
    }
    let info = info.set_redis_settings(login).set_tcp_settings(TcpSettings::default().set_nodelay(true));

    let TlsFiles { authority, identity } = TlsFiles::load(settings, "rediss")?;
    let client_tls = identity.map(|(cert, key)| ClientTlsConfig { client_cert: cert.into(), client_key: key.into() });
    match (client_tls, authority.map(String::into_bytes)) {
        (None, None) => Client::open(info),
        (client_tls, root_cert) => Client::build_with_tls(info, TlsCertificates { client_tls, root_cert }),
    }
    .map_err(|error| Error::Invalid(format!("the Redis back end's TLS files cannot be used: {error}")))
}

/// One connection, shared by its clones. A call that finds it broken fails, and the next one connects again.
#[derive(Clone)]
pub struct ManagedConnection(Arc<Inner>);

struct Inner {
    /// Shared with its siblings, so that all get a new password.
    client: Arc<Mutex<Client>>,
    slot: Mutex<Slot>,
    dialling: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Slot {
    connection: Option<MultiplexedConnection>,
    /// Rises when a connection is made or lost.
    generation: u64,
    closed: bool,
}

impl ManagedConnection {
    pub fn new(client: Client) -> Self {
        Self::of_shared(Arc::new(Mutex::new(client)))
    }

    fn of_shared(client: Arc<Mutex<Client>>) -> Self {
        Self(Arc::new(Inner { client, slot: Mutex::default(), dialling: tokio::sync::Mutex::default() }))
    }

    /// Another connection to the same server.
    pub fn sibling(&self) -> Self {
        Self::of_shared(self.0.client.clone())
    }

    /// For the connections that it and its siblings make from now on.
    pub fn set_password(&self, password: &str) {
        let mut client = self.0.client.lock();
        let info = client.get_connection_info().clone();
        let login = info.redis_settings().clone().set_password(password);
        if let Ok(renewed) = Client::open(info.set_redis_settings(login)) {
            *client = renewed;
        }
    }

    /// Changes whenever the connection breaks or is made again, when it may reach a server with other data or settings.
    pub fn generation(&self) -> u64 {
        self.0.slot.lock().generation
    }

    pub fn close(&self) {
        *self.0.slot.lock() = Slot { closed: true, ..Slot::default() };
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.with(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    pub async fn pipeline<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<T> {
        self.with(|mut connection| async move { pipeline.query_async(&mut connection).await }).await
    }

    pub async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T> {
        self.with(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    pub async fn with<T, Call>(&self, call: impl FnOnce(MultiplexedConnection) -> Call) -> Result<T>
    where
        Call: Future<Output = RedisResult<T>>,
    {
        let mut used = None;
        let attempt = async {
            let (connection, generation) = self.connect().await?;
            used = Some(generation);
            call(connection).await
        };
        let timed_out = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
        tokio::time::timeout(CALL_TIMEOUT, attempt).await.unwrap_or_else(timed_out).map_err(|error| {
            let mut slot = self.0.slot.lock();
            // After a failover, the same name may lead to the new primary.
            let is_broken = error.is_io_error() || error.is_unrecoverable_error() || error.code() == Some("READONLY");
            if is_broken && used == Some(slot.generation) {
                (slot.connection, slot.generation) = (None, slot.generation + 1);
            }
            self.explain(&error)
        })
    }

    fn current(&self) -> RedisResult<Option<(MultiplexedConnection, u64)>> {
        let slot = self.0.slot.lock();
        if slot.closed {
            return Err((ErrorKind::Client, "the back end is closed").into());
        }
        Ok(slot.connection.clone().map(|connection| (connection, slot.generation)))
    }

    async fn connect(&self) -> RedisResult<(MultiplexedConnection, u64)> {
        if let Some(current) = self.current()? {
            return Ok(current);
        }
        let _one_at_a_time = self.0.dialling.lock().await;
        if let Some(current) = self.current()? {
            return Ok(current);
        }
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT)).set_response_timeout(None);
        let client = self.0.client.lock().clone();
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        refuse_other_modes(&mut connection).await?;
        let mut slot = self.0.slot.lock();
        slot.generation += 1;
        slot.connection = (!slot.closed).then(|| connection.clone());
        Ok((connection, slot.generation))
    }

    fn explain(&self, error: &RedisError) -> Error {
        let server = format!("Redis at {}", self.0.client.lock().get_connection_info().addr());
        // A pipeline's error holds those of its commands.
        let causes = error.clone().into_server_errors().unwrap_or_default();
        let cause = causes.first().map(|(_, cause)| (cause.code(), cause.details().unwrap_or_default()));
        // With a database number, connecting fails before the server can be asked for its mode.
        let said = error.detail().unwrap_or_default().to_lowercase();
        let is_sentinel = said == "sentinel" || said.contains("unknown command 'select'");
        let is_cluster = said == "cluster" || said.contains("in cluster mode");
        Error::Unavailable(match cause.unwrap_or_default() {
            _ if is_sentinel => format!(
                "{server} is a Sentinel, which Forebay cannot use; give it an address that always leads to the primary"
            ),
            (code, _) if is_cluster || ["MOVED", "CROSSSLOT", "CLUSTERDOWN"].contains(&code) => {
                format!(
                    "{server} is a Redis Cluster, which Forebay cannot use; give it a server with cluster-enabled no"
                )
            }
            // Valkey answers so in a cluster too.
            _ if said.contains("db index is out of range") => {
                format!("{server} has no database of that number, or is a Redis Cluster, which Forebay cannot use")
            }
            _ if error.kind() == ErrorKind::AuthenticationFailed => {
                format!("{server} refused the user name or password")
            }
            ("FENCED", _) => return Error::Fenced,
            ("OOM", _) => return Error::Full(format!("{server} has reached its maxmemory")),
            ("WRONGTYPE", detail) => return Error::Invalid(format!("{server} cannot be used: {detail}")),
            ("NOAUTH", _) => format!("{server} wants a password"),
            ("NOPERM", detail) => format!("the ACL of {server} forbids what Forebay needs: {detail}"),
            // A script's refusal comes as a plain error, and Redis 7.0 does not name the command.
            (_, detail) if detail.contains("ACL failure") || detail.contains("The user executing the script") => {
                let detail = detail.rsplit_once(" script: ").map_or(detail, |(reason, _place)| reason);
                format!("the ACL of {server} forbids what Forebay needs: {detail}; see its ACL LOG")
            }
            ("READONLY", _) => format!("{server} is a read-only replica; give Forebay the primary's address"),
            ("LOST", _) => format!("{server} has lost some of its data"),
            (_, detail) if detail.contains("unexpected symbol near '#'") => format!("{server} is older than 7.0"),
            ("", _) if error.is_timeout() => format!("{server} did not answer in time"),
            ("", _) => format!("{server} cannot be reached: {error}"),
            (code, detail) => format!("{server} answered {code} {detail}"),
        })
    }
}

/// Fails with the mode as its detail, unless the server stands alone or does not say.
async fn refuse_other_modes(connection: &mut MultiplexedConnection) -> RedisResult<()> {
    let greeting: HashMap<String, redis::Value> = match redis::cmd("HELLO").query_async(connection).await {
        Err(refusal) if refusal.code().is_some() => return Ok(()),
        answer => answer?,
    };
    match greeting.get("mode").and_then(|mode| String::from_redis_value_ref(mode).ok()) {
        Some(mode) if mode == "sentinel" || mode == "cluster" => {
            Err((ErrorKind::InvalidClientConfig, "the server is in another mode", mode).into())
        }
        _ => Ok(()),
    }
}

/// Reads JSON that a script returned, or that Forebay stored.
pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::Unavailable(format!("Forebay's state in Redis is damaged: {error}")))
}
