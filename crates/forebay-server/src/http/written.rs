//! Tells a handler whether its response reached the socket. hyper says so only to the socket, by flushing it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

tokio::task_local! {
    static WAITING: RefCell<Vec<oneshot::Sender<()>>>;
}

/// Call it last in a handler whose response has its whole body. It gives false if the connection ends first.
pub fn written() -> impl Future<Output = bool> + Send + use<> {
    let (flushed, waiting) = oneshot::channel();
    let _ = WAITING.try_with(|all| all.borrow_mut().push(flushed));
    async { waiting.await.is_ok() }
}

/// Runs a connection whose stream is [`Watched`].
pub(super) fn watch<F: Future>(connection: F) -> impl Future<Output = F::Output> {
    WAITING.scope(RefCell::default(), connection)
}

pub(super) struct Watched<S>(pub S);

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, to)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_flush(context))?;
        let _ = WAITING.try_with(|all| all.borrow_mut().drain(..).for_each(|flushed| _ = flushed.send(())));
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
