//! Opens connections to a host, by whichever of its addresses works and is allowed.
//!
//! Addresses take turns rather than race, so that a connection never needs more than one open file.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use forebay_core::networks::TargetNetworks;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use url::Host;

use super::connection::Connection;
use super::location::OriginKey;
use super::proxy::{Forwarding, Passage, Proxy};
use super::tls::Tls;
use super::{ConnectFailure, Network, Resolver, TransportError};

/// How long an address may stay silent before the next has its turn. It doubles with each round.
const FIRST_TURN: Duration = Duration::from_millis(500);
/// A TLS handshake has more round trips, and work at both ends.
const TURNS_FOR_TLS: u32 = 4;
const HTTP2_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Dialer {
    host: Host,
    port: u16,
    tls: Option<Tls>,
    resolver: Resolver,
    allowed: Option<Arc<TargetNetworks>>,
    proxy: Option<Arc<Proxy>>,
    /// Those of the host's addresses that have failed; the most recent last.
    failed: Mutex<Vec<IpAddr>>,
}

#[derive(Clone, Copy)]
enum Way<'a> {
    Direct(IpAddr),
    /// Without an address, the proxy looks the name up.
    Through(&'a Proxy, Option<IpAddr>),
}

struct Failure {
    kind: ConnectFailure,
    text: String,
    /// With a longer turn it may yet work.
    timed_out: bool,
}

impl Failure {
    fn new(kind: ConnectFailure, text: impl ToString) -> Self {
        Self { kind, text: text.to_string(), timed_out: false }
    }

    fn late(kind: ConnectFailure, text: &str) -> Self {
        Self { kind, text: text.into(), timed_out: true }
    }

    fn of_tcp(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => {
                Self::new(ConnectFailure::Refused, error)
            }
            _ => Self::new(ConnectFailure::Unreachable, error),
        }
    }
}

/// Unless it passes, its address goes behind the others. Dropping it covers a caller that stops waiting.
pub(super) struct ConnectAttempt<'a> {
    dialer: &'a Dialer,
    address: IpAddr,
}

impl ConnectAttempt<'_> {
    pub fn pass(self) {
        std::mem::forget(self);
    }
}

impl Drop for ConnectAttempt<'_> {
    fn drop(&mut self) {
        let mut failed = self.dialer.failed.lock();
        failed.retain(|address| *address != self.address);
        failed.push(self.address);
    }
}

impl Dialer {
    pub fn new(key: &OriginKey, tls: Option<Tls>, network: &Network) -> Self {
        Self {
            host: key.host.clone(),
            port: key.port,
            tls,
            resolver: network.resolver.clone(),
            allowed: network.target_networks.clone().filter(|_| key.is_restricted),
            proxy: network.proxy.clone().filter(|proxy| proxy.serves(&key.host)),
            failed: Mutex::default(),
        }
    }

    /// Whether it knows which of a name's addresses to try last.
    pub fn has_failed_addresses(&self) -> bool {
        matches!(self.host, Host::Domain(_)) && !self.failed.lock().is_empty()
    }

    pub fn trial(&self, address: IpAddr) -> ConnectAttempt<'_> {
        ConnectAttempt { dialer: self, address }
    }

    pub async fn connect(&self, limit: Duration) -> Result<Connection, TransportError> {
        let proxy = self.proxy.as_deref();
        if let (Some(proxy), None) = (proxy, &self.allowed) {
            let connecting = self.connect_by(Way::Through(proxy, None), limit, Instant::now() + limit);
            return connecting.await.map_err(|failure| TransportError::Connect(failure.kind, failure.text));
        }
        // A proxy is given the address that was judged: the name could mean another by the time that it looked.
        let way = move |address| proxy.map_or(Way::Direct(address), |proxy| Way::Through(proxy, Some(address)));
        self.first_working(limit, move |address, turn, deadline| self.connect_by(way(address), turn, deadline)).await
    }

    /// A bare connection, straight to the host.
    pub async fn open_stream(&self, limit: Duration) -> Result<TcpStream, TransportError> {
        let port = self.port;
        self.first_working(limit, move |address, turn, deadline| within(turn, deadline, tcp(address, port))).await
    }

    /// `attempt` is given an address, the length of its turn, and the deadline for them all.
    async fn first_working<T, Attempt: Future<Output = Result<T, Failure>>>(
        &self,
        limit: Duration,
        attempt: impl Fn(IpAddr, Duration, Instant) -> Attempt,
    ) -> Result<T, TransportError> {
        let deadline = Instant::now() + limit;
        let addresses = self.addresses(deadline).await?;
        let first_turn = FIRST_TURN.min(limit / addresses.len() as u32);
        let mut turns: VecDeque<_> = addresses.into_iter().map(|address| (address, first_turn)).collect();
        let mut failures = BTreeMap::new();
        while let Some((address, turn)) = turns.pop_front() {
            let trial = self.trial(address);
            let turn = if turns.is_empty() { limit } else { turn };
            let failure = match attempt(address, turn, deadline).await {
                Ok(connection) => {
                    trial.pass();
                    return Ok(connection);
                }
                Err(failure) => failure,
            };
            turns.extend(failure.timed_out.then_some((address, turn * 2)));
            failures.insert(address, failure);
            if Instant::now() >= deadline {
                break;
            }
        }
        Err(summarise(&failures))
    }

    /// At least one, each of them allowed, and those that failed last.
    async fn addresses(&self, deadline: Instant) -> Result<Vec<IpAddr>, TransportError> {
        let mut addresses = match &self.host {
            Host::Ipv4(address) => vec![(*address).into()],
            Host::Ipv6(address) => vec![(*address).into()],
            Host::Domain(name) => self.look_up(name, deadline).await?,
        };
        addresses.retain(|address| self.allowed.as_ref().is_none_or(|allowed| allowed.allows(*address)));
        if addresses.is_empty() {
            // Whoever named the host is not told its address, which may be that of something internal.
            let why = format!("the address of {} is outside target_networks", self.host);
            return Err(TransportError::Connect(ConnectFailure::ForbiddenAddress, why));
        }
        let mut failed = self.failed.lock();
        failed.retain(|address| addresses.contains(address));
        addresses.sort_by_key(|address| failed.iter().position(|other| other == address));
        Ok(addresses)
    }

    async fn look_up(&self, name: &str, deadline: Instant) -> Result<Vec<IpAddr>, TransportError> {
        let unknown = |why: &str| TransportError::Connect(ConnectFailure::Dns, format!("cannot look up {name}: {why}"));
        match timeout_at(deadline, self.resolver.resolve(name)).await {
            Ok(Ok(addresses)) if addresses.is_empty() => Err(unknown("it has no address")),
            Ok(found) => found.map_err(|why| unknown(&why)),
            Err(_) => Err(unknown("timed out")),
        }
    }

    async fn connect_by(&self, way: Way<'_>, turn: Duration, deadline: Instant) -> Result<Connection, Failure> {
        let (address, (stream, forwarding)) = match way {
            Way::Direct(address) => (Some(address), (within(turn, deadline, tcp(address, self.port)).await?, None)),
            Way::Through(proxy, address) => {
                (address, within(turn, deadline, Box::pin(self.open_through(proxy, address, deadline))).await?)
            }
        };
        let connection = match &self.tls {
            None => Connection::over(stream, address, false).await,
            Some(tls) => {
                let until = deadline.min(Instant::now() + turn * TURNS_FOR_TLS);
                let stream = timeout_at(until, tls.handshake(stream)).await;
                let stream = stream.map_err(|_| Failure::late(ConnectFailure::Tls, "the TLS handshake timed out"))?;
                let stream = stream.map_err(|why| Failure::new(ConnectFailure::Tls, why))?;
                let lacks_alpn = stream.get_ref().1.alpn_protocol().is_none();
                Connection::over(stream, address, lacks_alpn).await
            }
        };
        let mut connection = connection.map_err(|error| Failure::new(ConnectFailure::Unreachable, error))?;
        connection.forwarding = forwarding.map(Box::new);
        Ok(connection)
    }

    async fn open_through(
        &self,
        proxy: &Proxy,
        address: Option<IpAddr>,
        deadline: Instant,
    ) -> Result<(TcpStream, Option<Forwarding>), Failure> {
        let destination = match address {
            Some(address) => SocketAddr::new(address.to_canonical(), self.port).to_string(),
            None => format!("{}:{}", self.host, self.port),
        };
        let passage = match (&self.tls, &self.host, address) {
            (Some(_), ..) => Passage::Tunnel,
            // A proxy that forwards may put the address in place of the name in `Host`.
            (None, Host::Domain(_), Some(_)) => Passage::TunnelOrForwarding,
            (None, ..) => Passage::Forwarding,
        };
        let opened = proxy.open(&destination, passage, deadline.saturating_duration_since(Instant::now())).await;
        opened.map_err(|why| Failure::new(ConnectFailure::Unreachable, why))
    }

    /// Some hosts that speak only HTTP/2 finish any handshake, and then hang up without a word.
    pub async fn agrees_to_http2(&self, address: IpAddr) -> bool {
        let (Some(tls), None) = (&self.tls, &self.proxy) else { return false };
        let check = async { Some(tls.agrees_to_http2(TcpStream::connect((address, self.port)).await.ok()?).await) };
        timeout(HTTP2_CHECK_TIMEOUT, check).await == Ok(Some(true))
    }
}

async fn tcp(address: IpAddr, port: u16) -> Result<TcpStream, Failure> {
    let stream = TcpStream::connect((address, port)).await;
    stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)).map_err(Failure::of_tcp)
}

async fn within<T>(
    turn: Duration,
    deadline: Instant,
    opening: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let opened = timeout_at(deadline.min(Instant::now() + turn), opening).await;
    opened.unwrap_or_else(|_| Err(Failure::late(ConnectFailure::Unreachable, "timed out")))
}

fn summarise(failures: &BTreeMap<IpAddr, Failure>) -> TransportError {
    let kind = failures.values().map(|failure| failure.kind).max().unwrap_or(ConnectFailure::Unreachable);
    let mut texts: Vec<_> = failures.values().map(|failure| failure.text.clone()).collect();
    texts.dedup();
    if texts.len() > 1 {
        texts = failures.iter().map(|(address, failure)| format!("{address}: {}", failure.text)).collect();
    }
    TransportError::Connect(kind, texts.join("; "))
}
