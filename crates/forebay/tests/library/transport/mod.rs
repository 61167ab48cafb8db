//! The HTTP client that pushes use, against hosts on loopback that behave as real ones do.

mod addresses;
mod connections;
mod guards;
mod tls;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use forebay::transport::{ConnectFailure, Endpoint, Network, Resolver, TransportError};
use http::Request;
use http_body_util::Full;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::task::AbortOnDropHandle;

const PATIENCE: Duration = Duration::from_secs(10);
const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";
/// An empty SETTINGS frame, with which an HTTP/2 server opens.
const HTTP2_GREETING: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];

/// Stops when dropped.
struct Host {
    address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Host {
    /// `serve` gets each connection, and how many came before it.
    fn on<F>(socket: TcpSocket, serve: impl Fn(TcpStream, usize) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener: TcpListener = socket.listen(1024).unwrap();
        let address = listener.local_addr().unwrap();
        let task = tokio::spawn(async move {
            let mut connections = tokio::task::JoinSet::new();
            for number in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                connections.spawn(serve(stream, number));
            }
        });
        Self { address, _task: AbortOnDropHandle::new(task) }
    }

    fn start<F>(serve: impl Fn(TcpStream, usize) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self::on(reserve(1, 0), serve)
    }

    fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::new(&self.url(), None).unwrap()
    }
}

fn loopback(last: u8) -> IpAddr {
    [127, 0, 0, last].into()
}

/// A port that refuses connections until it is listened on.
fn reserve(last: u8, port: u16) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((loopback(last), port).into()).unwrap();
    socket
}

/// Reads a request that has no body; `None` once the connection has ended.
async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    String::from_utf8(head).ok()
}

async fn answer_all(mut stream: impl AsyncRead + AsyncWrite + Unpin, status: u16) {
    let answer = format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n");
    while read_head(&mut stream).await.is_some() && stream.write_all(answer.as_bytes()).await.is_ok() {}
}

fn request() -> Request<Full<Bytes>> {
    Request::post("/hook").body(Full::default()).unwrap()
}

async fn push(endpoint: &Endpoint) -> Result<u16, TransportError> {
    endpoint.send_repeatable(request, PATIENCE).await.map(|answer| answer.status.as_u16())
}

/// A network on which every name has these addresses.
fn network_of(addresses: Vec<IpAddr>) -> Network {
    Network { resolver: Resolver::new(move |_| Ok(addresses.clone())), ..Network::default() }
}

#[track_caller]
fn fails_to_connect<T>(result: Result<T, TransportError>, kind: ConnectFailure, phrase: &str) {
    let error = result.err();
    assert!(
        matches!(&error, Some(TransportError::Connect(found, text)) if *found == kind && text.contains(phrase)),
        "expected {kind:?} with {phrase:?}, and got {error:?}"
    );
}

#[track_caller]
fn breaks<T>(result: Result<T, TransportError>, phrase: &str) {
    let error = result.err();
    assert!(matches!(&error, Some(TransportError::Broken(text)) if text.contains(phrase)), "{error:?}");
}
