//! Finding the primary among a URL's hosts, and logging in to it.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use forebay_core::settings::{PostgresParameters, Secret};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::config::{ChannelBinding, LoadBalanceHosts, SslMode, SslNegotiation, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config};

use super::errors::{Names, is_of_tls};
use super::passfile;
use super::tls::Tls;
use super::values::Columns;
use crate::{Error, Result};

const OLDEST_VERSION: i32 = 14;
const DEFAULT_PORT: u16 = 5432;
/// How long one host may take, unless `connect_timeout` says.
const HOST_WAIT: Duration = Duration::from_secs(4);
/// Shorter than a caller waits for a connection, so that a silent host is passed over.
const HOST_WAIT_MAX: Duration = Duration::from_secs(6);
const CANCEL_WAIT: Duration = Duration::from_secs(1);
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

pub struct Connection {
    pub client: Client,
    /// The task that drives the socket.
    task: AbortHandle,
    /// The database's default isolation is not READ COMMITTED, so even one statement needs a BEGIN.
    pub needs_begin: bool,
}

struct Host {
    /// For messages.
    address: String,
    config: Config,
    is_socket: bool,
}

pub struct Connector {
    pub names: Names,
    hosts: Vec<Host>,
    /// The host that last worked.
    preferred: AtomicUsize,
    host_wait: Duration,
    tls: Tls,
    /// From a reload, in place of the one that it started with.
    pub new_password: Mutex<Option<Secret>>,
}

impl Connector {
    pub fn new(parameters: &PostgresParameters) -> Result<Self> {
        let user = parameters.get("user").map(String::from);
        let user = user.or_else(|| ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok()));
        let user = user.ok_or_else(|| Error::Invalid("the URL names no user".into()))?;
        let database = parameters.get("dbname").unwrap_or(&user).to_owned();
        let names = Names { user, database, schema: parameters.schema().into() };
        let hosts = hosts(parameters, &names)?;
        let is_random = parameters.get("load_balance_hosts") == Some("random");
        let preferred = if is_random { fastrand::usize(..hosts.len()) } else { 0 };
        let host_wait = host_wait(parameters);
        Ok(Self {
            names,
            hosts,
            preferred: preferred.into(),
            host_wait,
            tls: Tls::new(parameters)?,
            new_password: Mutex::default(),
        })
    }

    pub async fn connect(&self) -> Result<Connection> {
        let (first, mut errors) = (self.preferred.load(Ordering::Relaxed), Vec::new());
        for index in (first..self.hosts.len()).chain(0..first) {
            let host = &self.hosts[index];
            let silent = |_| Error::Unavailable(format!("cannot reach PostgreSQL at {}: no answer", host.address));
            match timeout(self.host_wait, self.connect_to(host)).await.map_err(silent).flatten() {
                Ok(connection) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(error) => errors.push((index, error)),
            }
            // The caller may give up before the last host has had its turn.
            self.preferred.store((index + 1) % self.hosts.len(), Ordering::Relaxed);
        }
        errors.sort_by_key(|(index, _)| *index);
        let why = errors.iter().map(|(_, error)| error.to_string()).collect::<Vec<_>>().join("; ");
        let needs_operator = errors.iter().any(|(_, error)| matches!(error, Error::Invalid(_)));
        Err(if needs_operator { Error::Invalid(why) } else { Error::Unavailable(why) })
    }

    /// A session that waits for a lock or a standby does not notice that its client has gone, and keeps its place.
    pub async fn cancel(&self, connection: Connection) {
        let cancelled = async {
            connection.client.cancel_token().cancel_query(self.tls.connector.clone()).await?;
            // A pooler forwards the request only while the client is still there.
            connection.client.check_connection().await
        };
        let _ = timeout(CANCEL_WAIT, cancelled).await;
        connection.task.abort();
    }

    async fn connect_to(&self, host: &Host) -> Result<Connection> {
        let address = &host.address;
        let failed = |error| match is_read_only(&error) {
            true => Error::Unavailable(format!("PostgreSQL at {address} is read-only, and Forebay needs the primary")),
            false => self.names.connecting(address, &error),
        };
        let modes = if host.is_socket { &[SslMode::Disable] } else { self.tls.modes };
        let mut config = host.config.clone();
        if let Some(password) = &*self.new_password.lock() {
            config.password(password.expose());
        }
        let config = &config;
        let log_in = |mode| async move { config.clone().ssl_mode(mode).connect(self.tls.connector.clone()).await };
        let (client, socket) = match (log_in(modes[0]).await, modes.get(1)) {
            (Err(error), Some(&other))
                if is_of_tls(&error) || error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
            {
                log_in(other)
                    .await
                    .map_err(|second| if second.code() == Some(&SqlState::INVALID_PASSWORD) { second } else { error })
            }
            (outcome, _) => outcome,
        }
        .map_err(failed)?;
        let task = tokio::spawn(socket).abort_handle();
        let sql = "SELECT current_setting('server_version_num')::int / 10000,
            current_setting('default_transaction_isolation') <> 'read committed'";
        let facts = client.query_typed_one(sql, &[]).await.map_err(failed)?;
        let version = facts.column::<i32>(0)?;
        if version < OLDEST_VERSION {
            return Err(Error::Invalid(format!(
                "PostgreSQL at {address} is version {version}, and Forebay needs {OLDEST_VERSION} or later"
            )));
        }
        Ok(Connection { client, task, needs_begin: facts.column(1)? })
    }
}

/// This is how the driver reports that no address met `target_session_attrs`.
fn is_read_only(error: &tokio_postgres::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::PermissionDenied && cause.raw_os_error().is_none())
}

fn host_wait(parameters: &PostgresParameters) -> Duration {
    seconds(parameters, "connect_timeout").unwrap_or(HOST_WAIT).min(HOST_WAIT_MAX)
}

/// libpq takes 0 for "not set".
fn seconds(parameters: &PostgresParameters, name: &str) -> Option<Duration> {
    parameters.number(name).filter(|number| *number > 0).map(|number| Duration::from_secs(number.into()))
}

fn hosts(parameters: &PostgresParameters, names: &Names) -> Result<Vec<Host>> {
    let list = |name| parameters.get(name).map_or(Vec::new(), |list| list.split(',').collect());
    let (hosts, addresses, ports): (Vec<&str>, _, _) = (list("host"), list("hostaddr"), list("port"));
    let count = hosts.len().max(addresses.len()).max(1);
    if [hosts.len(), addresses.len()].iter().any(|length| ![0, count].contains(length))
        || ![0, 1, count].contains(&ports.len())
    {
        return Err(Error::Invalid("the URL's lists of hosts, addresses and ports differ in length".into()));
    }
    let host = |index: usize| {
        let port = ports.get(index).or(ports.first()).and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT);
        let given =
            [&hosts, &addresses].into_iter().find_map(|list| list.get(index).copied().filter(|it| !it.is_empty()));
        let socket =
            || SOCKET_FOLDERS.into_iter().find(|folder| Path::new(&format!("{folder}/.s.PGSQL.{port}")).exists());
        let name = given.or_else(socket).unwrap_or(SOCKET_FOLDERS[0]);
        let (mut config, is_socket) = (common_config(parameters, names), name.starts_with('/'));
        config.host(name).port(port);
        if let Some(address) = addresses.get(index).and_then(|address| address.parse().ok()) {
            config.hostaddr(address);
        }
        let in_file = || {
            let wanted = [if is_socket { "localhost" } else { name }, &port.to_string(), &names.database, &names.user];
            passfile::password(parameters.get("passfile"), wanted)
        };
        if let Some(password) = parameters.get("password").map(String::from).or_else(in_file) {
            config.password(password);
        }
        Host { address: format!("{name}:{port}"), config, is_socket }
    };
    Ok((0..count).map(host).collect())
}

fn common_config(parameters: &PostgresParameters, names: &Names) -> Config {
    let mut config = Config::new();
    let application = parameters.get("application_name").or(parameters.get("fallback_application_name"));
    config.user(&names.user).dbname(&names.database).application_name(application.unwrap_or("forebay"));
    // With these the driver goes on to a name's next address, past a standby or one that is silent.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite).connect_timeout(host_wait(parameters) / 2);
    config.keepalives(parameters.number("keepalives") != Some(0));
    config.keepalives_idle(seconds(parameters, "keepalives_idle").unwrap_or(Duration::from_secs(60)));
    seconds(parameters, "keepalives_interval").map(|interval| config.keepalives_interval(interval));
    parameters.number("keepalives_count").filter(|count| *count > 0).map(|count| config.keepalives_retries(count));
    parameters.number("tcp_user_timeout").map(|millis| config.tcp_user_timeout(Duration::from_millis(millis.into())));
    parameters.get("options").map(|options| config.options(options));
    config.channel_binding(match parameters.get("channel_binding") {
        Some("disable") => ChannelBinding::Disable,
        Some("require") => ChannelBinding::Require,
        _ => ChannelBinding::Prefer,
    });
    if parameters.get("sslnegotiation") == Some("direct") {
        config.ssl_negotiation(SslNegotiation::Direct);
    }
    if parameters.get("load_balance_hosts") == Some("random") {
        config.load_balance_hosts(LoadBalanceHosts::Random);
    }
    config
}
