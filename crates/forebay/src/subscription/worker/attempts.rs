//! Passes the tries that have ended to the history, the log and their spans.

use forebay_backend::clock;
use forebay_core::dispatcher::EndedTry;
use forebay_core::history::{Attempt, AttemptOutcome};

use super::Worker;

impl Worker {
    pub(super) fn record_ended_tries(&mut self) {
        self.dispatcher.set_clock_offset(clock::offset());
        let ended = self.dispatcher.poll_ended_tries();
        let (name, logs_deliveries) = (&self.config.name, self.config.settings().log_deliveries);
        let ended = ended.inspect(|EndedTry { attempt, .. }| log(name, attempt, logs_deliveries));
        let ended = ended.inspect(|ended| self.consumers.spans.end(ended));
        let recorded: Vec<Attempt> = ended.filter(|ended| ended.is_recorded).map(|ended| ended.attempt).collect();
        self.consumers.spans.end_abandoned(&mut self.dispatcher);
        if !recorded.is_empty() {
            self.services.history.record_attempts(name, recorded);
        }
    }
}

/// Whoever reads the log may not be one who may read events. So it never has the consumer's answer, and has keys only
/// where `log_deliveries` asks for them.
fn log(subscription: &str, tried: &Attempt, logs_deliveries: bool) {
    let &Attempt { attempt, seconds, status, outcome, .. } = tried;
    let (topic, id, key, error) = (&*tried.topic, &*tried.id, tried.key.as_deref(), tried.error.as_deref());
    let (cause, then) = (tried.cause.map(|cause| cause.as_str()), tried.then.map(|then| then.as_str()));
    match (outcome == AttemptOutcome::Acked, logs_deliveries) {
        (true, true) => tracing::info!(subscription, topic, id, key, attempt, seconds, status, "delivered"),
        (true, false) => {}
        (false, true) => {
            tracing::info!(subscription, topic, id, key, attempt, seconds, status, cause, error, then, "a try failed")
        }
        (false, false) => {
            tracing::debug!(subscription, topic, id, attempt, seconds, status, cause, error, then, "a try failed")
        }
    }
}
