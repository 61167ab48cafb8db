//! Times that only rise, and the event ids that carry them.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use compact_str::format_compact;
use forebay_core::event::EventId;
use forebay_core::time::Timestamp;

use crate::clock;

/// Now, and later than every earlier stamp, so that stamps can restore an order.
pub fn stamp() -> Timestamp {
    static LAST: AtomicI64 = AtomicI64::new(0);
    let now = clock::now().as_micros();
    let last = LAST.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |last| Some(now.max(last + 1)));
    Timestamp::from_micros(now.max(last.unwrap_or_default() + 1))
}

pub fn new_id() -> EventId {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..1 << 40));
    format_compact!("{:013x}-{:010x}", stamp().as_micros(), *PROCESS)
}

/// The stamp in an id that [`new_id`] made.
pub fn stamp_in(id: &str) -> Option<Timestamp> {
    let (micros, _) = id.split_once('-').filter(|(micros, process)| (micros.len(), process.len()) == (13, 10))?;
    i64::from_str_radix(micros, 16).ok().map(Timestamp::from_micros)
}
