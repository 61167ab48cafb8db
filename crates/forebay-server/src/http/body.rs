//! Reads request bodies within bounds on their size, their pace and the memory that all of them hold together.

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use compact_str::format_compact;
use forebay_core::memory::{BODY_COPIES, body_bytes_max};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use super::Problem;
use super::budget::Budget;
use super::connections::{Activity, note_activity};
use super::pace::{CHECK_GAP, Pace, Slowest};
use super::pool::Hold;

/// So much of a body counts as its connection's, so that acks and small events get in whatever else is going on.
const FREE_BYTES: usize = 16 * 1024;
/// Bodies wait only behind those of about their own size.
const SMALL_BYTES: usize = 256 * 1024;
const MEDIUM_BYTES: usize = 4 * 1024 * 1024;
/// A body that states no length gets this much room in turn, and then all that its limit allows.
const UNDECLARED_STEPS: [usize; 2] = [SMALL_BYTES, 1024 * 1024];

#[derive(Clone, Copy, Debug)]
pub struct SizeLimit {
    pub bytes: usize,
    /// What a refusal calls it.
    pub name: &'static str,
}

/// Bodies wait only behind those with the same purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Publish,
    /// Anyone can send one, so these keep no producer waiting.
    Webhook,
    /// It is held for as long as the pull waits.
    Pull,
    Other,
}

/// Bytes, and something that must last as long as they do.
struct Tied<B, T> {
    bytes: B,
    _kept: T,
}

impl<B: AsRef<[u8]>, T> AsRef<[u8]> for Tied<B, T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

/// Keeps `request` counted for as long as `decoded` lives: the store may still have it after the caller has gone.
pub fn tie_to(decoded: &mut Bytes, request: &Bytes) {
    if request.len() > FREE_BYTES {
        *decoded = Bytes::from_owner(Tied { bytes: std::mem::take(decoded), _kept: request.clone() });
    }
}

impl Budget {
    /// The bytes are a copy: a slice of the connection's buffer would keep all of it alive as long as the event. They
    /// count against the budget until they are dropped.
    pub async fn read_body(&self, mut body: Body, limit: SizeLimit, purpose: Purpose) -> Result<Bytes, Problem> {
        let declared = body.size_hint().exact().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let limit = if declared.is_some_and(|bytes| bytes <= FREE_BYTES) { limit } else { self.affordable(limit) };
        let too_large = || Problem::too_large(format!("the body is over {}, {} bytes", limit.name, limit.bytes));
        if declared.is_some_and(|bytes| bytes > limit.bytes) {
            return Err(too_large());
        }
        let (mut whole, mut room, mut hold) = (Vec::new(), FREE_BYTES, None::<Hold>);
        let mut pace = Pace::new(Instant::now());
        while !body.is_end_stream() {
            note_activity(Activity::Idle(pace.kept_until(Slowest::CONTENDED)));
            let Ok(frame) = timeout(CHECK_GAP, body.frame()).await else {
                check_pace(&pace, Instant::now(), hold.as_ref())?;
                continue;
            };
            let Some(frame) = frame else { break };
            let frame = frame.map_err(|error| Problem::malformed(format!("the body could not be read: {error}")))?;
            let Some(chunk) = frame.data_ref() else { continue };
            let length = whole.len() + chunk.len();
            if length > limit.bytes {
                return Err(too_large());
            } else if length > room {
                // All the rest at once, since uploads that each held a part could all be left waiting for more.
                let step = UNDECLARED_STEPS.into_iter().find(|step| length <= *step);
                room = declared.or(step).unwrap_or(usize::MAX).min(limit.bytes);
                // So that the room which it has outgrown cannot keep it from the next.
                hold.iter_mut().for_each(|hold| hold.resize(whole.len() as u64));
                hold = Some(self.reserve(room, purpose, declared.is_none() && room < limit.bytes).await?);
                whole.reserve_exact(room - whole.len());
                pace = Pace::new(Instant::now());
            }
            whole.extend_from_slice(chunk);
            if !body.is_end_stream() {
                let now = Instant::now();
                pace.record(now, chunk.len());
                check_pace(&pace, now, hold.as_ref())?;
            }
        }
        note_activity(Activity::Serving);
        let whole = whole.into_boxed_slice();
        let Some(mut hold) = hold else { return Ok(whole.into()) };
        hold.resize(whole.len() as u64 * BODY_COPIES);
        Ok(Bytes::from_owner(Tied { bytes: whole, _kept: hold }))
    }

    fn affordable(&self, limit: SizeLimit) -> SizeLimit {
        let bytes = body_bytes_max(self.requests.usage().capacity) as usize;
        if bytes < limit.bytes { SizeLimit { bytes, name: "what max_memory leaves for one request" } } else { limit }
    }

    async fn reserve(&self, bytes: usize, purpose: Purpose, may_grow: bool) -> Result<Hold, Problem> {
        let size_class = [SMALL_BYTES, MEDIUM_BYTES].partition_point(|bound| *bound < bytes);
        let group = format_compact!("{purpose:?} {size_class} {may_grow}");
        let hold = self.requests.take(&group, bytes as u64 * BODY_COPIES).await;
        hold.ok_or_else(|| {
            let mut problem =
                Problem::unavailable("too many large requests are in progress (see max_memory); nothing was stored");
            // To a publisher, 503 means that its events may have been stored.
            if matches!(purpose, Purpose::Publish | Purpose::Webhook) {
                problem.status = StatusCode::TOO_MANY_REQUESTS;
            }
            problem
        })
    }
}

fn check_pace(pace: &Pace, now: Instant, hold: Option<&Hold>) -> Result<(), Problem> {
    match hold.filter(|hold| now > pace.deadline(Slowest::CONTENDED) && hold.is_wanted()) {
        Some(hold) => hold.count_refusal(),
        None if now <= pace.deadline(Slowest::USUAL) => return Ok(()),
        None => {}
    }
    Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; nothing was stored"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;

    use forebay_core::memory::MAX_MEMORY_MIN;
    use futures_util::{StreamExt, poll, stream};

    use super::*;

    const LIMIT: SizeLimit = SizeLimit { bytes: 4_500_000, name: "the limit" };

    async fn read(budget: &Budget, body: Body) -> Result<Bytes, StatusCode> {
        budget.read_body(body, LIMIT, Purpose::Publish).await.map_err(|problem| problem.status)
    }

    fn large() -> Body {
        Body::from(vec![0; LIMIT.bytes])
    }

    #[tokio::test]
    async fn a_body_without_end_is_refused_at_the_limit() {
        for bytes in [SMALL_BYTES, MEDIUM_BYTES, usize::MAX] {
            let endless = Body::from_stream(stream::repeat(Ok::<_, Infallible>(vec![0; 999])));
            let budget = Budget::new(MAX_MEMORY_MIN);
            let read = budget.read_body(endless, SizeLimit { bytes, ..LIMIT }, Purpose::Publish).await;
            assert_eq!(read.unwrap_err().status, StatusCode::PAYLOAD_TOO_LARGE, "{bytes}");
        }
    }

    #[tokio::test]
    async fn a_dripping_body_is_timed_out_for_one_that_waits() {
        let budget = Budget::new(MAX_MEMORY_MIN);
        let drips = stream::repeat(()).then(|()| async {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            vec![0]
        });
        let slow = stream::iter([vec![0; SMALL_BYTES + 1]]).chain(drips).map(Ok::<_, Infallible>);
        let (slow, quick) = tokio::join!(biased; read(&budget, Body::from_stream(slow)), read(&budget, large()));
        assert_eq!((slow, quick.map(|body| body.len())), (Err(StatusCode::REQUEST_TIMEOUT), Ok(LIMIT.bytes)));
    }

    #[tokio::test]
    async fn large_bodies_share_one_bound_and_small_ones_always_fit() {
        let budget = Budget::new(MAX_MEMORY_MIN);
        let (first, mut decoded) = (read(&budget, large()).await.unwrap(), Bytes::new());
        tie_to(&mut decoded, &first);
        drop(first);
        let mut second = pin!(read(&budget, large()));
        assert!(poll!(&mut second).is_pending());
        for small in [FREE_BYTES, SMALL_BYTES] {
            assert!(read(&budget, Body::from(vec![0; small])).await.is_ok());
        }
        drop(decoded);
        assert!(second.await.is_ok());
        assert_eq!(budget.requests.usage().used, 0);
    }
}
