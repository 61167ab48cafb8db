//! From measurements to status, forecasts and findings.

mod status;
mod survey;

pub use status::*;
pub use survey::*;

use crate::time::Timestamp;

/// Remembers enough of past surveys to know rates and trends, and which findings are raised.
#[derive(Debug, Default)]
pub struct Monitor {}

impl Monitor {
    /// How often [`Self::observe`] wants a survey.
    pub fn interval(_settings: &crate::settings::EngineSettings) -> std::time::Duration {
        todo!()
    }

    /// Takes in a survey of everything, and returns the findings that it raised or cleared.
    pub fn observe(&mut self, _now: Timestamp, _survey: &Survey) -> Vec<FindingChange> {
        todo!()
    }

    /// Starts with findings that an earlier run left raised, so that each is cleared or kept, not raised again.
    pub fn restore(&mut self, _findings: Vec<Finding>) {
        todo!()
    }

    /// The raised findings, worst first.
    pub fn findings(&self) -> Vec<Finding> {
        todo!()
    }

    /// Joins a measurement taken at `now` with the rates observed before it.
    pub fn subscription_status(&self, _now: Timestamp, _view: &SubscriptionView) -> SubscriptionStatus {
        todo!()
    }

    pub fn topic_status(&self, _now: Timestamp, _view: &TopicView) -> TopicStatus {
        todo!()
    }
}
