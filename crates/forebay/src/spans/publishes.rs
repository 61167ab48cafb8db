//! The span of a publish.

use forebay_core::event::{ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, Attributes, NewEvent, Published};
use http::HeaderMap;
use opentelemetry::global::BoxedSpan;
use opentelemetry::trace::{Link, Span, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};

use super::{PARENT, STATE, TRACER, builder, parent_in, set_parent};
use crate::error::{Error, Result};

/// OpenTelemetry's own default limit.
const LINKS_MAX: usize = 128;

pub(crate) struct PublishSpan(BoxedSpan);

impl PublishSpan {
    /// `None` while spans are off. Each event that is in no trace joins this span's.
    pub fn start(topic: &str, events: &mut [NewEvent]) -> Option<Self> {
        let tracer = TRACER.get()?;
        let first = events.first()?;
        let size = match events.len() {
            1 => KeyValue::new("messaging.message.body.size", first.body.len() as i64),
            count => KeyValue::new("messaging.batch.message_count", count as i64),
        };
        let mut builder =
            builder("send", SpanKind::Producer, topic, [KeyValue::new("messaging.operation.type", "send"), size]);
        let is_one_trace = events.iter().all(|event| event.attributes.get(PARENT) == first.attributes.get(PARENT));
        if !is_one_trace {
            let parents = events.iter().filter_map(|event| parent_in(&event.attributes)).take(LINKS_MAX);
            builder =
                builder.with_links(parents.map(|it| Link::with_context(it.span().span_context().clone())).collect());
        }
        let parent = parent_in(&first.attributes).filter(|_| is_one_trace).unwrap_or_else(Context::current);
        let span = builder.start_with_context(tracer, &parent);

        let mut trace = Attributes::new();
        set_parent(&mut trace, span.span_context());
        events.iter_mut().for_each(|event| offer(event, &trace));
        Some(Self(span))
    }

    pub fn end(mut self, outcome: &Result<Vec<Published>>) {
        match outcome.as_deref() {
            Ok([one]) => self.0.set_attributes([
                KeyValue::new("messaging.message.id", one.id.to_string()),
                KeyValue::new("forebay.duplicate", one.duplicate),
            ]),
            Ok(_) => {}
            // Its message may quote the event.
            Err(error) => {
                self.0.set_attribute(KeyValue::new("error.type", kind_of(error)));
                self.0.set_status(Status::error(kind_of(error)));
            }
        }
        self.0.end();
    }
}

/// While spans are on, puts the events of a batch in the trace of the request that brought them, unless they have one.
#[doc(hidden)]
pub fn join_trace(request: &HeaderMap, events: &mut [NewEvent]) {
    if TRACER.get().is_some() && request.contains_key(PARENT) {
        let header = |name: &str| Some((name.to_owned(), request.get(name)?.to_str().ok()?.to_owned()));
        let trace = [PARENT, STATE].into_iter().filter_map(header).collect();
        events.iter_mut().for_each(|event| offer(event, &trace));
    }
}

/// Tracing must not get an event refused: not for its size, nor for two names that differ only in letter case.
fn offer(event: &mut NewEvent, trace: &Attributes) {
    let all = || event.attributes.iter().chain(trace);
    let bytes = all().map(|(name, value)| name.len() + value.len()).sum::<usize>();
    let fits = all().count() <= ATTRIBUTES_MAX
        && bytes + event.content_type.as_ref().map_or(0, |text| text.len()) <= ATTRIBUTE_BYTES_MAX;
    let is_taken = |name: &String| name.eq_ignore_ascii_case(PARENT) || name.eq_ignore_ascii_case(STATE);
    if fits && !event.attributes.keys().any(is_taken) {
        event.attributes.extend(trace.clone());
    }
}

fn kind_of(error: &Error) -> &'static str {
    match error {
        Error::Malformed(_) => "malformed",
        Error::NotFound(_) => "not-found",
        Error::TooLarge(_) => "too-large",
        Error::Blocked { .. } => "blocked",
        Error::Full(_) => "full",
        Error::Unavailable(_) | Error::Elsewhere { .. } | Error::Store(_) => "unavailable",
        _ => "refused",
    }
}
