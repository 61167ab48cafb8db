//! One HTTP/1.1 connection.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::error::ONLY_HTTP2;
use super::pool::CountedSocket;
use super::proxy::Forwarding;
use super::{TransportError, poll_write_joined};

const RESPONSE_HEAD_BYTES_MAX: usize = 64 * 1024;

/// A connection moves only while its user waits on it. A task of its own would cost each request two more wake-ups,
/// often on another processor.
pub(super) struct Connection {
    sender: SendRequest<Full<Bytes>>,
    driver: Driver,
    progress: Arc<Mutex<ResponseProgress>>,
    /// `None` if a proxy chose it.
    pub address: Option<IpAddr>,
    pub forwarding: Option<Box<Forwarding>>,
    pub opened_at: Instant,
    /// It is over TLS, and the host did not say that it speaks HTTP/1.1.
    pub lacks_alpn: bool,
    /// Last, so that it counts until it is closed.
    pub socket: Option<CountedSocket>,
}

/// What has come from the host since the request began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ResponseProgress {
    Nothing,
    Http2,
    Other,
}

pub(super) struct Unanswered {
    pub error: TransportError,
    pub progress: ResponseProgress,
    /// The request, if none of it was written.
    pub unsent: Option<Box<Request<Full<Bytes>>>>,
}

impl Connection {
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        address: Option<IpAddr>,
        lacks_alpn: bool,
    ) -> Result<Self, hyper::Error> {
        let progress = Arc::new(Mutex::new(ResponseProgress::Nothing));
        let (sender, connection) = http1::Builder::new()
            .title_case_headers(true)
            .max_buf_size(RESPONSE_HEAD_BYTES_MAX)
            .handshake(TokioIo::new(Watched { stream, progress: progress.clone() }))
            .await?;
        let driver = Driver(Some(connection.map(drop).boxed()));
        Ok(Self {
            sender,
            driver,
            progress,
            address,
            forwarding: None,
            opened_at: Instant::now(),
            lacks_alpn,
            socket: None,
        })
    }

    pub async fn send(&mut self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Unanswered> {
        if let Some(forwarding) = &self.forwarding {
            forwarding.address(&mut request);
        }
        *self.progress.lock() = ResponseProgress::Nothing;
        let sending = pin!(self.sender.try_send_request(request));
        self.driver.beside(sending).await.map_err(|mut failure| {
            let (progress, unsent) = (*self.progress.lock(), failure.take_message().map(Box::new));
            let error = match progress {
                ResponseProgress::Http2 => TransportError::Broken(ONLY_HTTP2.into()),
                ResponseProgress::Nothing | ResponseProgress::Other => TransportError::broken(&failure.into_error()),
            };
            Unanswered { error, progress, unsent }
        })
    }

    /// Moves the connection while `work` waits on it.
    pub async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        self.driver.beside(work).await
    }

    pub fn is_usable(&mut self) -> bool {
        // One turn lets it notice that the other end has closed it. With no waker, the next request wakes nobody.
        tokio::task::unconstrained(self.beside(async {})).now_or_never();
        self.sender.is_ready()
    }
}

/// Does a connection's reading and writing; `None` once it has closed.
struct Driver(Option<BoxFuture<'static, ()>>);

impl Driver {
    async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.0.take_if(|driver| driver.as_mut().poll(context).is_ready());
            work.as_mut().poll(context)
        })
        .await
    }
}

/// Notes how each answer begins, which hyper's errors do not tell.
struct Watched<S> {
    stream: S,
    progress: Arc<Mutex<ResponseProgress>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        const SETTINGS: u8 = 4;
        const GOAWAY: u8 = 7;
        let before = into.filled().len();
        let polled = Pin::new(&mut self.stream).poll_read(context, into);
        let kind = match into.filled()[before..] {
            [] => return polled,
            // The head of a short frame on stream 0 (RFC 9113, 4.1).
            [0, _, _, SETTINGS | GOAWAY, _, 0, 0, 0, 0, ..] => ResponseProgress::Http2,
            _ => ResponseProgress::Other,
        };
        let mut progress = self.progress.lock();
        if *progress == ResponseProgress::Nothing {
            *progress = kind;
        }
        polled
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        poll_write_joined(Pin::new(&mut self.stream), context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
