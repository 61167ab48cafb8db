//! OpenTelemetry spans, named as its conventions for messaging have it. An event's `traceparent` attribute carries the
//! trace from its producer to each try. Spans hold no key, body or answer.

mod publishes;
mod tries;

use std::sync::OnceLock;

use forebay_core::event::Attributes;
use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::propagation::{Extractor, Injector};
use opentelemetry::trace::{SpanBuilder, SpanContext, SpanKind, TraceContextExt};
use opentelemetry::{Context, InstrumentationScope, KeyValue};

pub(crate) use self::publishes::PublishSpan;
pub use self::publishes::join_trace;
pub(crate) use self::tries::TrySpans;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

/// It belongs to the process, as OpenTelemetry's provider does.
static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

/// From now on, every Forebay in this process records a span for each publish, wait and try. Set the global tracer
/// provider of the `opentelemetry` crate first, and a propagator of W3C trace context.
pub fn record_spans() {
    let scope = InstrumentationScope::builder("forebay").with_version(env!("CARGO_PKG_VERSION")).build();
    TRACER.get_or_init(|| global::tracer_with_scope(scope));
}

fn builder(
    operation: &'static str,
    kind: SpanKind,
    topic: &str,
    more: impl IntoIterator<Item = KeyValue>,
) -> SpanBuilder {
    let common = [
        KeyValue::new("messaging.system", "forebay"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.destination.name", topic.to_owned()),
    ];
    SpanBuilder::from_name(format!("{operation} {topic}"))
        .with_kind(kind)
        .with_attributes(common.into_iter().chain(more))
}

/// The span that an event's attributes name, if they name one.
fn parent_in(attributes: &Attributes) -> Option<Context> {
    let context = global::get_text_map_propagator(|it| it.extract_with_context(&Context::new(), &Carrier(attributes)));
    let is_valid = context.span().span_context().is_valid();
    is_valid.then_some(context)
}

fn set_parent(attributes: &mut Attributes, span: &SpanContext) {
    let context = Context::new().with_remote_span_context(span.clone());
    global::get_text_map_propagator(|it| it.inject_context(&context, &mut Carrier(&mut *attributes)));
}

struct Carrier<A>(A);

impl Extractor for Carrier<&Attributes> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }
}

impl Injector for Carrier<&mut Attributes> {
    fn set(&mut self, key: &str, value: String) {
        if [PARENT, STATE].contains(&key) && !value.is_empty() {
            self.0.insert(key.into(), value);
        }
    }
}
