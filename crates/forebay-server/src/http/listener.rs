//! Accepts connections and serves a router on them, within bounds that no client can stretch.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::response::Response;
use forebay_core::event::BATCH_BYTES_MAX;
use futures_util::FutureExt;
use http::Request;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connections::{Activity, Admitted, CONNECTION_BYTES, Connections};
use super::pace::{Pace, Slowest};
use super::stream::ClientStream;
use super::tls::Tls;
use super::written::watch;

/// What TLS adds to a connection's memory.
const TLS_BYTES: u64 = 16 * 1024;
const ACCEPT_QUEUE: u32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const HEAD_BYTES_MAX: usize = 64 * 1024;
const BUFFER_BYTES_MAX: usize = 128 * 1024;
/// For a TLS handshake, for a request's headers, and for a client that has gone or stopped reading. It also ends an
/// idle connection.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// The kernel takes no more of an answer while this much is unsent, or it would keep megabytes for each client.
#[cfg(target_os = "linux")]
const UNSENT_BYTES_MAX: u32 = 256 * 1024;
/// After a refusal so much more is read, beside a declared length of up to [`LINGER_DECLARED_MAX`].
const LINGER_BYTES: u64 = 4 * 1024 * 1024;
const LINGER_DECLARED_MAX: u64 = BATCH_BYTES_MAX as u64 * 5 / 4;
const TIME_TO_READ_REFUSAL: Duration = Duration::from_secs(1);
/// How long requests in progress get once the listener stops.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// What answers a listener's requests.
pub trait Responder: Send + Sync + 'static {
    fn respond(&self, request: Request<Incoming>, peer: IpAddr) -> impl Future<Output = Response> + Send;
}

impl Responder for axum::Router {
    async fn respond(&self, request: Request<Incoming>, _: IpAddr) -> Response {
        let Ok(response) = TowerToHyperService::new(self.clone()).call(request).await;
        response
    }
}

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

/// Serves until `stop` is cancelled, then lets the requests in progress finish.
pub async fn serve(
    listener: TcpListener,
    router: impl Responder,
    tls: Option<Tls>,
    connections: Arc<Connections>,
    stop: CancellationToken,
) {
    let (tasks, router) = (TaskTracker::new(), Arc::new(router));
    let bytes = CONNECTION_BYTES + if tls.is_some() { TLS_BYTES } else { 0 };
    let accepting = async {
        loop {
            let (stream, peer) = accept(&listener).await;
            // A token of its own, since a connection looks at it on every wake-up and a shared one has one lock.
            let (router, tls, stop) = (router.clone(), tls.clone(), stop.child_token());
            connections.admit(bytes).await.spawn(&tasks, |admitted| async move {
                match tls {
                    None => converse(stream, peer, &*router, &admitted, &stop).await,
                    Some(tls) => Box::pin(converse_over_tls(stream, peer, &tls, &*router, &admitted, &stop)).await,
                }
            });
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    tasks.close();
    if timeout(STOP_GRACE, tasks.wait()).await.is_err() {
        tracing::debug!(connections = tasks.len(), "stopped with requests unfinished");
    }
}

async fn accept(listener: &TcpListener) -> (TcpStream, IpAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if tune(&stream).is_ok() => return (stream, peer.ip().to_canonical()),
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
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_notsent_lowat(UNSENT_BYTES_MAX);
    Ok(())
}

async fn converse_over_tls(
    stream: TcpStream,
    peer: IpAddr,
    tls: &Tls,
    router: &impl Responder,
    admitted: &Admitted,
    stop: &CancellationToken,
) {
    match stop.run_until_cancelled(timeout(CLIENT_TIMEOUT, tls.acceptor().accept(stream))).await {
        Some(Ok(Ok(stream))) => converse(stream, peer, router, admitted, stop).await,
        Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
        Some(Err(_)) | None => {}
    }
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: IpAddr,
    router: &impl Responder,
    admitted: &Admitted,
    stop: &CancellationToken,
) {
    let declared = AtomicU64::new(0);
    let service = service_fn(|request: Request<Incoming>| {
        admitted.note(Activity::Serving);
        declared.store(request.body().size_hint().lower(), Ordering::Relaxed);
        router.respond(request, peer).map(|response| {
            admitted.note(Activity::Idle(Instant::now()));
            Ok::<_, Infallible>(response)
        })
    });
    let outcome = watch(async {
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(CLIENT_TIMEOUT)
                .max_header_size(HEAD_BYTES_MAX)
                .max_buf_size(BUFFER_BYTES_MAX)
                .serve_connection(TokioIo::new(ClientStream::new(&mut stream, admitted)), service)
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
    stop.run_until_cancelled(Box::pin(linger(&mut stream, declared.load(Ordering::Relaxed), admitted))).await;
}

/// Closing with a refused body unread would reset the connection, and many clients read only once they have sent all.
/// So the rest is read if it is of a plausible length.
async fn linger(stream: &mut (impl AsyncRead + Unpin), declared: u64, admitted: &Admitted) {
    let mut stream = stream.take(LINGER_BYTES + if declared <= LINGER_DECLARED_MAX { declared } else { 0 });
    let (mut pace, mut buffer) = (Pace::new(Instant::now()), [0; 16 * 1024]);
    while let Ok(Ok(bytes @ 1..)) = timeout_at(pace.deadline(Slowest::CONTENDED), stream.read(&mut buffer)).await {
        pace.record(Instant::now(), bytes);
        admitted.note(Activity::Idle(pace.kept_until(Slowest::CONTENDED)));
    }
    if stream.limit() == 0 {
        tokio::time::sleep(TIME_TO_READ_REFUSAL).await;
    }
}
