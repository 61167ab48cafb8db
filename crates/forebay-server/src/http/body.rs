//! Reads request bodies within bounds on their size, their pace and the memory that all of them hold together.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::Problem;

const HELD_BYTES_MAX: usize = 256 * 1024 * 1024;
/// So much of each body is outside the shared bound, so that acks and small events get in while big uploads fill it.
const FREE_BYTES: usize = 16 * 1024;
/// A body may pause for this long, and fall this far behind the slowest pace.
const PATIENCE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_PER_SECOND: u64 = 16 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct SizeLimit {
    pub bytes: usize,
    /// What a refusal calls it.
    pub name: &'static str,
}

pub struct BodyReader {
    held: AtomicUsize,
    held_max: usize,
    patience: Duration,
}

impl Default for BodyReader {
    fn default() -> Self {
        Self { held: AtomicUsize::new(0), held_max: HELD_BYTES_MAX, patience: PATIENCE }
    }
}

/// One body's part of the shared bound, given back when dropped.
pub struct Share<'a> {
    reader: &'a BodyReader,
    bytes: usize,
}

impl Share<'_> {
    fn grow_to(&mut self, body_bytes: usize) -> Result<(), Problem> {
        let more = body_bytes.saturating_sub(FREE_BYTES) - self.bytes;
        self.bytes += more;
        // Waiting for room could leave every upload waiting for the others.
        if more > 0 && self.reader.held.fetch_add(more, Ordering::Relaxed) + more > self.reader.held_max {
            return Err(Problem::unavailable("too many large requests are in progress; nothing was stored"));
        }
        Ok(())
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.reader.held.fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}

impl BodyReader {
    /// The bytes are a copy: a slice of the connection's buffer would keep all of it alive as long as the event.
    pub async fn read(&self, mut body: Body, limit: SizeLimit) -> Result<(Bytes, Share<'_>), Problem> {
        let too_large = || Problem::too_large(format!("the body is over {}, {} bytes", limit.name, limit.bytes));
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if declared > limit.bytes {
            return Err(too_large());
        }
        // Memory is taken only as bytes arrive, whatever `Content-Length` claims.
        let mut whole = Vec::new();
        let mut share = Share { reader: self, bytes: 0 };
        let began = Instant::now();
        while !body.is_end_stream() {
            let earned = Duration::from_secs(whole.len() as u64 / SLOWEST_BYTES_PER_SECOND);
            let deadline = (began + earned).min(Instant::now()) + self.patience;
            let Some(frame) = timeout_at(deadline, body.frame()).await.map_err(|_| too_slow())? else { break };
            let frame = frame.map_err(|error| Problem::malformed(format!("the body could not be read: {error}")))?;
            let Some(chunk) = frame.data_ref() else { continue };
            if chunk.len() > limit.bytes - whole.len() {
                return Err(too_large());
            }
            share.grow_to(whole.len() + chunk.len())?;
            whole.extend_from_slice(chunk);
        }
        Ok((whole.into_boxed_slice().into(), share))
    }
}

fn too_slow() -> Problem {
    Problem::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; nothing was stored")
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::{StreamExt, stream};

    use super::*;

    const LIMIT: SizeLimit = SizeLimit { bytes: 100_000, name: "the limit" };

    async fn refusal(reader: &BodyReader, body: Body) -> StatusCode {
        reader.read(body, LIMIT).await.err().expect("a refusal").status
    }

    #[tokio::test]
    async fn a_body_without_end_is_refused_at_the_limit() {
        let endless = Body::from_stream(stream::repeat(Ok::<_, Infallible>(vec![0; 999])));
        assert_eq!(refusal(&BodyReader::default(), endless).await, StatusCode::PAYLOAD_TOO_LARGE);
    }

    #[tokio::test]
    async fn a_dripping_body_is_timed_out() {
        let reader = BodyReader { patience: Duration::from_millis(100), ..BodyReader::default() };
        let drips = stream::repeat(()).then(|()| async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok::<_, Infallible>("x")
        });
        assert_eq!(refusal(&reader, Body::from_stream(drips)).await, StatusCode::REQUEST_TIMEOUT);
    }

    #[tokio::test]
    async fn large_bodies_share_one_bound_and_small_ones_always_fit() {
        let reader = BodyReader { held_max: 100_000, ..BodyReader::default() };
        let large = || Body::from(vec![0; 100_000]);
        let first = reader.read(large(), LIMIT).await.unwrap();
        assert_eq!(refusal(&reader, large()).await, StatusCode::SERVICE_UNAVAILABLE);
        assert!(reader.read(Body::from(vec![0; FREE_BYTES]), LIMIT).await.is_ok());
        drop(first);
        assert!(reader.read(large(), LIMIT).await.is_ok());
        assert_eq!(reader.held.load(Ordering::Relaxed), 0);
    }
}
