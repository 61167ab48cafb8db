//! Bunny's metrics. They are written here, because its counters lack the `_total` that Prometheus libraries add.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, StatusCode};
use parking_lot::Mutex;

use super::refusal::Refusal;
use crate::http::metrics::PROMETHEUS_TEXT;

const BOUNDS_SECONDS: [f64; 12] = [0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128, 0.256, 0.512, 1.024, 2.048];

/// The `status` label.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Answered(StatusCode),
    TimedOut,
    Unreachable,
}

impl From<StatusCode> for Status {
    fn from(status: StatusCode) -> Self {
        Self::Answered(status)
    }
}

impl Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Answered(status) => status.as_str(),
            Self::TimedOut => "timeout",
            Self::Unreachable => "error",
        })
    }
}

#[derive(Clone, Default)]
struct Histogram {
    /// Not cumulative; the last is beyond every bound.
    buckets: [u64; BOUNDS_SECONDS.len() + 1],
    sum: f64,
}

#[derive(Default)]
pub struct Latency(Mutex<BTreeMap<Status, Histogram>>);

impl Latency {
    pub fn observe(&self, status: Status, time: Duration) {
        let (seconds, mut all) = (time.as_secs_f64(), self.0.lock());
        let histogram = all.entry(status).or_default();
        histogram.buckets[BOUNDS_SECONDS.partition_point(|bound| *bound < seconds)] += 1;
        histogram.sum += seconds;
    }

    fn write(&self, out: &mut fmt::Formatter<'_>, name: &str, labels: &str) -> fmt::Result {
        let all = self.0.lock().clone();
        for (status, Histogram { buckets, sum }) in all {
            let (labels, mut count) = (format!("{labels},status=\"{status}\""), 0);
            for (bound, within) in BOUNDS_SECONDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(buckets) {
                count += within;
                writeln!(out, "{name}_bucket{{le=\"{bound}\",{labels}}} {count}")?;
            }
            writeln!(out, "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {count}")?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct SubscriberMetrics {
    pub latency: Latency,
    failed: AtomicU64,
    dead: AtomicU64,
}

impl SubscriberMetrics {
    pub fn count_failure(&self, was_first: bool, was_last: bool) {
        self.failed.fetch_add(was_first.into(), Ordering::Relaxed);
        self.dead.fetch_add(was_last.into(), Ordering::Relaxed);
    }
}

/// By their labels, as written.
type Family<T> = Mutex<BTreeMap<String, Arc<T>>>;

#[derive(Default)]
pub struct Metrics {
    publishers: Family<Latency>,
    consumers: Family<Latency>,
    subscribers: Family<SubscriberMetrics>,
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Metrics {
    pub fn publisher(&self, queue: &str) -> Arc<Latency> {
        self.publishers.lock().entry(label("queue", queue)).or_default().clone()
    }

    pub fn consumer(&self, queue: &str) -> Arc<Latency> {
        self.consumers.lock().entry(label("queue", queue)).or_default().clone()
    }

    pub fn subscriber(&self, queue: &str, target: &str) -> Arc<SubscriberMetrics> {
        let labels = format!("{},{}", label("queue", queue), label("target", target));
        self.subscribers.lock().entry(labels).or_default().clone()
    }
}

fn introduce(out: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")
}

impl Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, family) in [("publisher_latency", &self.publishers), ("consumer_latency", &self.consumers)] {
            introduce(out, name, "histogram", "Seconds to answer a request, by its status.")?;
            family.lock().iter().try_for_each(|(labels, latency)| latency.write(out, name, labels))?;
        }
        let (name, subscribers) = ("subscriber_latency", self.subscribers.lock());
        introduce(out, name, "histogram", "Seconds that a push attempt took, by how it ended.")?;
        subscribers.iter().try_for_each(|(labels, metrics)| metrics.latency.write(out, name, labels))?;
        let mut counter = |name, help, read: fn(&SubscriberMetrics) -> &AtomicU64| {
            introduce(out, name, "counter", help)?;
            let counts = subscribers.iter().map(|(labels, metrics)| (labels, read(metrics).load(Ordering::Relaxed)));
            counts
                .filter(|(_, count)| *count > 0)
                .try_for_each(|(labels, count)| writeln!(out, "{name}{{{labels}}} {count}"))
        };
        counter("subscriber_failed_messages", "Messages whose first attempt failed.", |metrics| &metrics.failed)?;
        counter("subscriber_dead_messages", "Messages whose last attempt failed.", |metrics| &metrics.dead)
    }
}

pub fn router(metrics: Arc<Metrics>) -> Router {
    Router::new().fallback(async move |head: Parts| {
        if head.method == Method::GET && head.uri.path() == "/metrics" {
            ([(CONTENT_TYPE, PROMETHEUS_TEXT)], metrics.to_string()).into_response()
        } else {
            Refusal::not_found(&head).into_response()
        }
    })
}
