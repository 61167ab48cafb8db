//! Evaluates `filter` and `order_by` for a response's events, before the dispatcher takes it.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::evaluation::{Evaluation, Evaluator};
use forebay_core::event::Event;
use forebay_core::feed::{Reads, Response};
use futures_util::FutureExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::compute::{self, Effort, Subject};

/// A feed can do nothing else meanwhile, so reads are sized to take about this long to evaluate.
const READ_TIME: Duration = Duration::from_secs(1);
const FIRST_READ_EVENTS: usize = 256;
/// How long an evaluation may go on once it is cancelled.
const PATIENCE: Duration = Duration::from_millis(250);

/// How many events one read may bring, by how long the last ones took.
#[derive(Clone, Copy)]
pub(super) struct ReadLimit(usize);

impl Default for ReadLimit {
    fn default() -> Self {
        Self(FIRST_READ_EVENTS)
    }
}

impl ReadLimit {
    pub fn apply(self, reads: &mut Reads) {
        (reads.log, reads.queue) = (reads.log.min(self.0), reads.queue.min(self.0));
    }
}

pub(super) struct Evaluated {
    /// Empty if it was cancelled and took too long.
    pub evaluations: Vec<Evaluation>,
    pub next_limit: ReadLimit,
}

pub(super) fn evaluate(
    subscription: &str,
    evaluator: Evaluator,
    response: &Response,
    cancellation: CancellationToken,
) -> impl Future<Output = Evaluated> + use<> {
    let (subject, events) =
        (Subject::new("subscription", subscription), Evaluator::events(response).cloned().collect());
    let each = move |event: &Arc<Event>, effort: Effort| {
        if let Some(rejection) = evaluator.unmatched(event) {
            return Some(rejection);
        }
        let data = if evaluator.reads_data() { Some(effort.parse(&event.body)?) } else { None };
        evaluator.evaluate_within(event, data.as_deref(), effort.steps())
    };
    async move {
        let began = Instant::now();
        let evaluations = tokio::select! {
            biased;
            evaluations = compute::map(subject, events, each) => evaluations,
            () = cancellation.cancelled().then(|()| tokio::time::sleep(PATIENCE)) => Vec::new(),
        };
        let events = evaluations.len() as u128 * READ_TIME.as_nanos() / began.elapsed().as_nanos().max(1);
        Evaluated { evaluations, next_limit: ReadLimit(events.clamp(1, u32::MAX.into()) as usize) }
    }
}
