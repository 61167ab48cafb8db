//! What a subscription's `filter` and `order_by` say of an event. A user's input sizes this work, so it stands apart
//! from the dispatcher, and a driver may do it on another thread.

use std::sync::Arc;

use crate::event::Event;
use crate::feed::{Lane, Response};
use crate::filter::Filter;
use crate::json::Document;
use crate::matching::Match;
use crate::order::{OrderBy, lane_of, value_at};
use crate::settings::SubscriptionSettings;

/// Findings quote the value that names a lane.
pub(crate) const SHOWN_VALUE_CHARS_MAX: usize = 200;

/// The expressions of one subscription, for one of its topics.
#[derive(Clone, Debug)]
pub struct Evaluator {
    topic: Arc<str>,
    /// The dispatcher applies it. Here it only keeps the expressions from the events that it rejects.
    matching: Option<Match>,
    filter: Option<Filter>,
    order_path: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Evaluation {
    /// An error is why the filter could not judge the event.
    pub accepted: Result<bool, String>,
    /// If `order_by` is a path into the body and the body has a value there: its lane, and how it starts.
    pub order: Option<(Lane, String)>,
}

impl Evaluation {
    /// Of any event, where there is nothing to evaluate.
    pub const PLAIN: Self = Self { accepted: Ok(true), order: None };
}

impl Evaluator {
    /// `None` if there is nothing to evaluate.
    pub fn new(topic: &Arc<str>, settings: &SubscriptionSettings) -> Option<Self> {
        let SubscriptionSettings { matching, filter, order_by, .. } = settings;
        let order_path = if let OrderBy::Data(path) = order_by { Some(path.clone()) } else { None };
        (filter.is_some() || order_path.is_some()).then(|| Self {
            topic: topic.clone(),
            matching: matching.clone(),
            filter: filter.clone(),
            order_path,
        })
    }

    /// The events of a response that must be evaluated, in the order in which the dispatcher takes the results.
    pub fn events(response: &Response) -> impl Iterator<Item = &Arc<Event>> {
        response.queue.entries.iter().chain(&response.log).map(|entry| &entry.event)
    }

    pub fn reads_data(&self) -> bool {
        self.order_path.is_some() || self.filter.as_ref().is_some_and(Filter::reads_data)
    }

    /// The result for an event that `match` rejects, which takes no work.
    pub fn unmatched(&self, event: &Event) -> Option<Evaluation> {
        let rejects = self.matching.as_ref().is_some_and(|rule| !rule.accepts(event));
        rejects.then_some(Evaluation { accepted: Ok(false), order: None })
    }

    pub fn evaluate(&self, event: &Event) -> Evaluation {
        if let Some(rejection) = self.unmatched(event) {
            return rejection;
        }
        let data = self.reads_data().then(|| Document::parse(&event.body));
        self.evaluate_within(event, data.as_ref(), u64::MAX).expect("a filter's own limit is lower")
    }

    /// For an event that is not [`Self::unmatched`]. `data` is the parsed body, if [`Self::reads_data`]. `None` if the
    /// filter needs more than `steps`.
    pub fn evaluate_within(
        &self,
        event: &Event,
        data: Option<&Result<Document, String>>,
        steps: u64,
    ) -> Option<Evaluation> {
        let filter = self.filter.as_ref();
        let accepted =
            filter.map_or(Some(Ok(true)), |filter| filter.accepts_within(&self.topic, event, data, steps))?;
        let value = self.order_path.as_ref().and_then(|path| value_at(data?.as_ref().ok()?, path));
        let order = value.map(|value| (lane_of(value.as_bytes()), value.chars().take(SHOWN_VALUE_CHARS_MAX).collect()));
        Some(Evaluation { accepted, order })
    }
}
