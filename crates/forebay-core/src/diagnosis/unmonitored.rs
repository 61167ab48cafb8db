//! The sums that stand in for the metrics of subscriptions that are not monitored.

use std::collections::BTreeMap;

use super::status::{Finding, Severity};
use crate::ledger::Ledger;
use crate::stats::{State, Summary};
use crate::time::Timestamp;

/// The subscriptions with `monitored = false`, taken together.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Unmonitored {
    /// How many are in each state that any is in.
    pub states: Vec<(State, u64)>,
    pub ledger: Ledger,
    /// The longest that an unfinished event has been due.
    pub lag_seconds: f64,
    /// Since this server took them up.
    pub tries: u64,
    pub failed_tries: u64,
    /// How many are raised, by code and severity.
    pub findings: BTreeMap<(String, Severity), u64>,
}

impl Unmonitored {
    #[doc(hidden)]
    pub fn add(&mut self, now: Timestamp, summary: &Summary) {
        match self.states.iter_mut().find(|(state, _)| *state == summary.state) {
            Some((_, count)) => *count += 1,
            None => self.states.push((summary.state, 1)),
        }
        self.ledger += summary.ledger;
        self.lag_seconds = self.lag_seconds.max(now.since(summary.oldest_due.unwrap_or(now)).as_secs_f64());
        self.tries += summary.tries;
        self.failed_tries += summary.failed_tries;
    }

    #[doc(hidden)]
    pub fn add_finding(&mut self, finding: &Finding) {
        *self.findings.entry((finding.code.clone(), finding.severity)).or_default() += 1;
    }
}
