//! Accepts connections and serves a router on them, within bounds that no client can stretch.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::tls::Tls;
use super::written::{Watched, watch};

const CONNECTIONS_MAX: u64 = 16_384;
const ACCEPT_QUEUE: u32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const HEAD_BYTES_MAX: usize = 64 * 1024;
const BUFFER_BYTES_MAX: usize = 128 * 1024;
/// For a TLS handshake, for a request's headers, and for a client that has gone or stopped reading. It also ends an
/// idle connection.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(5);
/// How long requests in progress get once the listener stops.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Takes the address, which refuses connections until [`listen`].
pub fn reserve(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

pub fn listen(socket: TcpSocket) -> io::Result<TcpListener> {
    socket.listen(ACCEPT_QUEUE)
}

/// The usual soft limit of 1,024 open files is far too few for long polls and pushes.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!(%error, "the limit on open files stays as it was");
    }
}

/// Leaves a quarter of the open files to the store, the brokers and the pushes.
fn connections_max() -> usize {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files / 4 * 3).clamp(1, CONNECTIONS_MAX) as usize
}

/// Serves until `stop` is cancelled, then lets the requests in progress finish.
pub async fn serve(listener: TcpListener, router: Router, tls: Option<Tls>, stop: CancellationToken) {
    let places = Arc::new(Semaphore::new(connections_max()));
    let connections = TaskTracker::new();
    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let stream = accept(&listener).await;
            // A token of its own, since a connection looks at it on every wake-up and a shared one has one lock.
            let (router, tls, stop) = (router.clone(), tls.clone(), stop.child_token());
            connections.spawn(async move {
                match tls {
                    None => converse(stream, router, &stop).await,
                    Some(tls) => Box::pin(converse_over_tls(stream, &tls, router, &stop)).await,
                }
                drop(place);
            });
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    connections.close();
    if timeout(STOP_GRACE, connections.wait()).await.is_err() {
        tracing::debug!(connections = connections.len(), "stopped with requests unfinished");
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) if tune(&stream).is_ok() => return stream,
            // The client has already gone.
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot accept connections for now");
                }
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    // Where the kernel lacks these, a client that has gone is only noticed later.
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(CLIENT_TIMEOUT / 2));
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_user_timeout(Some(CLIENT_TIMEOUT));
    Ok(())
}

async fn converse_over_tls(stream: TcpStream, tls: &Tls, router: Router, stop: &CancellationToken) {
    match stop.run_until_cancelled(timeout(CLIENT_TIMEOUT, tls.acceptor().accept(stream))).await {
        Some(Ok(Ok(stream))) => converse(stream, router, stop).await,
        Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
        Some(Err(_)) | None => {}
    }
}

async fn converse(mut stream: impl AsyncRead + AsyncWrite + Unpin, router: Router, stop: &CancellationToken) {
    let outcome = watch(async {
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(CLIENT_TIMEOUT)
                .max_header_size(HEAD_BYTES_MAX)
                .max_buf_size(BUFFER_BYTES_MAX)
                .serve_connection(TokioIo::new(Watched(&mut stream)), TowerToHyperService::new(router))
        );
        match stop.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    })
    .await;
    if let Err(error) = outcome {
        tracing::trace!(%error, "a connection ended");
        if !error.is_parse() {
            return;
        }
    }
    // Closing with a refused body unread would reset the connection before the client had read the refusal.
    stop.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink()))).await;
}
