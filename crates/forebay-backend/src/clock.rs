//! The process's clocks. [`forebay_core::clock`] says which kind of time is for what.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use forebay_core::clock::{ClockOffset, ClockReading, SteadyClock};
use forebay_core::time::Timestamp;
use parking_lot::Mutex;

static CLOCK: LazyLock<Mutex<(Instant, SteadyClock)>> =
    LazyLock::new(|| Mutex::new((Instant::now(), SteadyClock::new(now()))));

/// Wall time, for stamps and signatures. It can jump either way, so never measure a wait with it.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Steady time, for waits and ages. It never runs backwards. Add [`offset`] before showing it to anyone.
pub fn steady() -> Timestamp {
    read().steady
}

pub fn read() -> ClockReading {
    read_with(|reading, _| reading)
}

/// How far wall time is ahead of steady time.
pub fn offset() -> ClockOffset {
    read_with(|_, clock| clock.offset())
}

/// The clock as it is now, for turning stamps into steady time.
pub fn snapshot() -> SteadyClock {
    read_with(|_, clock| clock.clone())
}

fn read_with<T>(then: impl FnOnce(ClockReading, &SteadyClock) -> T) -> T {
    // The clocks are read under the lock, so that the readings are in order.
    let mut guard = CLOCK.lock();
    let (started, clock) = &mut *guard;
    let (offset_before, before, wall) = (clock.offset(), started.elapsed(), now());
    let reading = clock.read(wall, before..started.elapsed());
    let (step, result) = (clock.offset().0 - offset_before.0, then(reading, clock));
    drop(guard);
    if step != 0 {
        tracing::warn!(seconds = step as f64 / 1e6, "the system clock was stepped; waits and ages are not affected");
    }
    result
}
