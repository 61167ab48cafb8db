//! The spans of an event's wait for a subscription, and of each of its tries.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use forebay_core::dispatcher::{AckId, Dispatcher, EndedTry, Outgoing};
use opentelemetry::KeyValue;
use opentelemetry::global::BoxedSpan;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt};

use super::{TRACER, builder, parent_in, set_parent};

/// One subscription's sampled tries that are in flight.
#[derive(Default)]
pub(crate) struct TrySpans(BTreeMap<AckId, BoxedSpan>);

impl TrySpans {
    /// Gives the consumer of each sampled try a copy of the event, whose `traceparent` names the try.
    pub fn start(&mut self, subscription: &str, outgoing: &mut [Outgoing], dispatcher: &mut Dispatcher) {
        let Some(tracer) = TRACER.get() else { return };
        for Outgoing { ack_id, topic, event, attempt, redelivered } in outgoing {
            let about = [
                KeyValue::new("messaging.destination.subscription.name", subscription.to_owned()),
                KeyValue::new("messaging.destination.partition.id", event.partition.to_string()),
                KeyValue::new("messaging.message.id", event.id.to_string()),
            ];
            let mut parent = parent_in(&event.attributes).unwrap_or_default();
            if *attempt == 1 && !*redelivered {
                let due_at = SystemTime::from(event.deliver_at.unwrap_or(event.published_at)).min(SystemTime::now());
                let wait = builder("wait", SpanKind::Internal, topic, about.clone()).with_start_time(due_at);
                let mut wait = wait.start_with_context(tracer, &parent);
                if !parent.has_active_span() {
                    parent = parent.with_remote_span_context(wait.span_context().clone());
                }
                wait.end();
            }
            let own = [
                KeyValue::new("messaging.operation.type", "process"),
                KeyValue::new("messaging.message.body.size", event.body.len() as i64),
                KeyValue::new("forebay.attempt", i64::from(*attempt)),
            ];
            let span = builder("process", SpanKind::Consumer, topic, about.into_iter().chain(own));
            let span = span.start_with_context(tracer, &parent);
            if span.is_recording() {
                set_parent(&mut Arc::make_mut(event).attributes, span.span_context());
                self.0.insert(*ack_id, span);
                dispatcher.report_every_success(true);
            }
        }
    }

    pub fn end(&mut self, EndedTry { attempt, ack_id, .. }: &EndedTry) {
        let Some(mut span) = ack_id.and_then(|ack_id| self.0.remove(&ack_id)) else { return };
        span.set_attributes(attempt.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status))));
        span.set_attributes(attempt.then.map(|then| KeyValue::new("forebay.then", then.as_str())));
        if let Some(cause) = attempt.cause {
            span.set_attribute(KeyValue::new("error.type", cause.as_str()));
            span.set_status(Status::error(attempt.error.clone().unwrap_or_default()));
        }
        span.end();
    }

    /// Ends those that have no outcome: they were released, or cut short by a seek or a change of owner.
    pub fn end_abandoned(&mut self, dispatcher: &mut Dispatcher) {
        if self.0.is_empty() {
            return dispatcher.report_every_success(false);
        }
        // There are no more of them than may be in flight, so this need not look in every turn.
        if self.0.len() > dispatcher.in_flight() {
            for (_, mut span) in self.0.extract_if(.., |ack_id, _| !dispatcher.is_in_flight(*ack_id)) {
                span.set_attribute(KeyValue::new("forebay.then", "abandoned"));
                span.end();
            }
        }
    }
}
