//! From measurements to status, forecasts and findings.
//!
//! A [`Monitor`] is given a [`Survey`] at each interval. It keeps the recent `trends` of each subscription; from those
//! and the newest stats come the `forecast` of loss, the `bottleneck` that explains a backlog, the
//! explanation of `failing` tries, and the `rules`. Each rule says where it puts the blame, and `links` then hangs
//! symptoms under their causes.

mod advice;
mod bottleneck;
mod changes;
mod command;
mod contrast;
mod evidence;
mod explanation;
mod failing;
mod failure_trend;
mod feed_trend;
mod forecast;
mod groups;
mod inherited;
mod links;
mod monitor;
mod private;
mod refusal_trend;
mod refusals;
mod rules;
mod series;
mod status;
mod survey;
#[cfg(test)]
mod tests;
mod topics;
mod trends;
mod unmonitored;
mod usual;
mod watched;
pub mod words;

use std::time::Duration;

pub use advice::{Advice, Fault};
pub use groups::{CauseGroup, causes_first, group_by_cause};
pub use monitor::Monitor;
pub use refusals::{Party, RefusalReason, RefusalView, Refusals};
pub use status::*;
pub use survey::*;
pub use unmonitored::Unmonitored;
pub use watched::Attention;

use crate::time::Timestamp;

/// The present, and the spans by which it is judged.
#[derive(Clone, Copy, Debug)]
struct Timing {
    now: Timestamp,
    window: Duration,
    interval: Duration,
}

impl Timing {
    fn new(now: Timestamp, window: Duration) -> Self {
        Self { now, window, interval: (window / 10).clamp(Duration::from_millis(100), Duration::from_secs(1)) }
    }

    /// Long enough to be sure that a survey has seen it.
    fn grace(self) -> Duration {
        self.interval * 2
    }

    /// Long enough that a restart of a few seconds does not fill it.
    fn lasting(self) -> Duration {
        self.window.min(Duration::from_secs(15))
    }

    /// How far ahead loss is imminent, and how far back it is recent.
    fn horizon(self) -> Duration {
        self.window.saturating_mul(10)
    }
}
