//! A client's stream. It counts what the connection's buffers take, and gives up on a client that does not read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use forebay::transport::poll_write_joined;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::connections::{Activity, Admitted};
use super::pace::{CHECK_GAP, Pace, Slowest};
use super::written::{note_flushed, with_hold};

/// A longer request makes hyper's buffer grow, by about twice its length, and the buffer stays that large.
const SMALL_REQUEST_BYTES: u64 = 4 * 1024;
const GROWTH_BYTES_MAX: u64 = 192 * 1024;

pub(super) struct ClientStream<'a, S> {
    stream: S,
    admitted: &'a Admitted,
    /// Bytes read since the last answer.
    received: u64,
    growth: u64,
    blocked: Option<Blocked>,
}

/// An answer that the socket has not taken at once.
struct Blocked {
    pace: Pace,
    check: Pin<Box<Sleep>>,
    /// What it adds to its connection's memory, unless it has a hold of its own.
    bytes: u64,
}

impl<'a, S> ClientStream<'a, S> {
    pub fn new(stream: S, admitted: &'a Admitted) -> Self {
        Self { stream, admitted, received: 0, growth: 0, blocked: None }
    }

    fn note_read(&mut self, bytes: usize) {
        self.received += bytes as u64;
        if self.received > SMALL_REQUEST_BYTES {
            let growth = (2 * self.received).next_power_of_two().min(GROWTH_BYTES_MAX);
            if growth > self.growth {
                self.admitted.resize(std::mem::replace(&mut self.growth, growth), growth);
            }
        }
    }

    fn note_write(
        &mut self,
        context: &mut Context<'_>,
        outcome: Poll<io::Result<usize>>,
        offered: impl FnOnce() -> usize,
    ) -> Poll<io::Result<usize>> {
        self.received = 0;
        if outcome.is_pending() {
            return self.wait_for_client(context, offered()).map(Err);
        } else if let (Poll::Ready(Ok(bytes)), Some(blocked)) = (&outcome, &mut self.blocked) {
            blocked.pace.record(Instant::now(), *bytes);
            self.admitted.note(Activity::Idle(blocked.pace.kept_until(Slowest::CONTENDED)));
        }
        outcome
    }

    /// Ready once the client has been too slow.
    fn wait_for_client(&mut self, context: &mut Context<'_>, unwritten: usize) -> Poll<io::Error> {
        let blocked = self.blocked.get_or_insert_with(|| {
            let bytes = with_hold(|_| 0).unwrap_or(unwritten as u64);
            self.admitted.resize(0, bytes);
            Blocked { pace: Pace::new(Instant::now()), check: Box::pin(sleep(CHECK_GAP)), bytes }
        });
        loop {
            ready!(blocked.check.as_mut().poll(context));
            let now = Instant::now();
            if now > blocked.pace.deadline(Slowest::CONTENDED) && with_hold(|hold| hold.is_wanted()) == Some(true) {
                with_hold(|hold| hold.count_refusal());
            } else if now <= blocked.pace.deadline(Slowest::USUAL) {
                blocked.check.as_mut().reset(now + CHECK_GAP);
                continue;
            }
            return Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, "the client read its answer too slowly"));
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ClientStream<'_, S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = to.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, to))?;
        self.note_read(to.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ClientStream<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.note_write(context, outcome, || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = poll_write_joined(Pin::new(&mut self.stream), context, slices);
        self.note_write(context, outcome, || slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // TLS has a buffer of its own.
        let Poll::Ready(flushed) = Pin::new(&mut self.stream).poll_flush(context) else {
            return self.wait_for_client(context, 0).map(Err);
        };
        flushed?;
        if let Some(blocked) = self.blocked.take() {
            self.admitted.resize(blocked.bytes, 0);
        }
        note_flushed();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
