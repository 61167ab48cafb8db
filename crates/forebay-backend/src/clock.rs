//! The one clock of a running Forebay.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Instant, SystemTime};

use forebay_core::time::Timestamp;

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The wall-clock time of `STARTED`, as the furthest-ahead reading so far would have it.
static START_MICROS: AtomicI64 = AtomicI64::new(0);

/// Wall-clock time that never runs backwards: after a step back it keeps ticking from where it was, so leases and
/// retries neither stall nor fire twice.
pub fn now() -> Timestamp {
    let started = *STARTED;
    let wall = Timestamp::from(SystemTime::now()).as_micros();
    let elapsed = i64::try_from(started.elapsed().as_micros()).unwrap_or(i64::MAX);
    let mut start = START_MICROS.load(Ordering::Relaxed);
    if wall - elapsed > start {
        start = START_MICROS.fetch_max(wall - elapsed, Ordering::Relaxed).max(wall - elapsed);
    }
    Timestamp::from_micros(start + elapsed)
}
