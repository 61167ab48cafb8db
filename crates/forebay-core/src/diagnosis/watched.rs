//! What a monitor keeps of one subscription. Routed ones can be too many to keep trends for, so it *follows* only
//! those in trouble, and a few that have had work.

use std::time::Duration;

use super::Timing;
use super::rules::ActiveFindings;
use super::survey::Watch;
use super::trends::Trends;
use crate::stats::Stats;
use crate::time::Timestamp;

/// While it follows fewer than this, it goes on following those that have settled.
const FOLLOWED_FEW: usize = 100;
/// Past this many, one that is in trouble raises causes and no symptoms.
const FOLLOWED_MANY: usize = 1000;
/// These hold without trends, until the subscription wakes or time passes.
const LASTING_CODES: [&str; 5] = ["dead-letters", "disabled", "events-lost", "expired", "idle-consumers"];

/// How soon a routed subscription should be surveyed again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// In its next turn.
    Close,
    /// It has findings that seldom change.
    Occasional,
    /// Not until it wakes.
    None,
}

#[derive(Debug)]
pub(super) struct WatchedSubscription {
    /// The number of its last survey.
    pub round: u64,
    pub watch: Watch,
    pub trends: Option<Box<Trends>>,
    pub active: ActiveFindings,
    unsettled_at: Timestamp,
}

impl WatchedSubscription {
    pub fn new(now: Timestamp, active: ActiveFindings) -> Self {
        Self { round: 0, watch: Watch::Always, trends: None, active, unsettled_at: now }
    }

    pub fn is_followed_in_turn(&self) -> bool {
        self.watch != Watch::Always && self.trends.is_some()
    }

    pub fn attention(&self) -> Attention {
        match (&self.trends, self.active.is_empty()) {
            (Some(_), _) => Attention::Close,
            (None, false) => Attention::Occasional,
            (None, true) => Attention::None,
        }
    }

    /// Lets go of what is not worth keeping while `others` are followed. It comes after the rules have run.
    pub fn economize(&mut self, timing: Timing, stats: &Stats, others: usize) {
        if self.watch != Watch::Always && others >= FOLLOWED_MANY {
            self.active.drop_new_symptoms();
        }
        if self.watch != Watch::Settled {
            self.unsettled_at = timing.now;
            return;
        }
        let failed_at = stats.signs.failures.as_ref().map(|failures| failures.last_at);
        let (busy_at, patience) = match failed_at {
            _ if others < FOLLOWED_FEW => (stats.last_finished_at.max(Some(self.unsettled_at)), timing.horizon()),
            Some(_) => (failed_at, timing.window),
            None => (None, Duration::ZERO),
        };
        let needs_trends = self.active.findings().any(|finding| !LASTING_CODES.contains(&&*finding.code));
        if !needs_trends && busy_at.is_none_or(|at| timing.now.since(at) >= patience) {
            self.trends = None;
        }
    }
}
