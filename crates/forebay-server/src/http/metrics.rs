//! The snapshot as Prometheus metrics. Nothing is counted here, so they cannot disagree with the status.

use std::fmt;
use std::sync::Arc;

use axum::response::IntoResponse;
use forebay::{CircuitState, Snapshot, State, SubscriptionStatus, Timestamp, TopicStatus, Unmonitored};
use forebay_core::stats::Histogram;
use http::header::CONTENT_TYPE;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::{Answer, Problem};

pub const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Writes some metrics of a snapshot, with [`gauges`], [`counters`] and [`histograms`].
pub type View = Arc<dyn Fn(&Snapshot, &mut DescriptorEncoder<'_>) -> fmt::Result + Send + Sync>;

/// A name, its help, and how to read it from a status.
type Reading<Status, Value> = (&'static str, &'static str, fn(&Status) -> Value);

const SUBSCRIPTION_GAUGES: [Reading<SubscriptionStatus, f64>; 11] = [
    ("lag", "Events due and not yet tried.", |status| status.ledger.lag as f64),
    ("pending", "Events in flight or waiting for a retry.", |status| status.ledger.pending as f64),
    ("delayed", "Events not yet due.", |status| status.ledger.delayed as f64),
    ("dlq_depth", "Dead letters held.", |status| status.ledger.dead as f64),
    ("backlog_bytes", "Bytes in the bodies of unfinished events.", |status| status.backlog_bytes as f64),
    ("lag_seconds", "How long the oldest unfinished event has been due.", |status| status.lag_seconds),
    (
        "seconds_until_loss",
        "When the first event is lost at the present rates; +Inf if never, NaN if unknown.",
        |status| status.seconds_until_loss.unwrap_or(if status.loss_unknown { f64::NAN } else { f64::INFINITY }),
    ),
    ("publish_rate", "Events received a second, over rate_window.", |status| status.publish_rate),
    ("finish_rate", "Events finished a second, over rate_window.", |status| status.finish_rate),
    ("concurrency", "The present limit on what is in flight.", |status| status.concurrency.into()),
    ("in_flight", "Requests in flight; for pull, events leased.", |status| status.in_flight.into()),
];

const SUBSCRIPTION_COUNTERS: [Reading<SubscriptionStatus, u64>; 10] = [
    ("received", "Events received.", |status| status.ledger.received),
    ("acked", "Events acknowledged.", |status| status.ledger.acked),
    ("filtered", "Events that the filter rejected or failed on.", |status| status.ledger.filtered),
    ("skipped", "Events passed over by a seek or a resume.", |status| status.ledger.skipped),
    ("discarded", "Events dropped after their last attempt, or purged.", |status| status.ledger.discarded),
    ("lost", "Events that a deadline, a bound or a trim took undelivered.", |status| status.ledger.lost),
    ("tries", "Events handed to the consumer, retries included.", |status| status.counters.tries),
    ("failed_tries", "Tries that failed.", |status| status.counters.failed_tries),
    ("filter_errors", "Events that the filter failed on.", |status| status.counters.filter_errors),
    ("breaker_openings", "Times the circuit breaker opened.", |status| status.counters.breaker_openings),
];

const UNMONITORED_GAUGES: [Reading<Unmonitored, f64>; 5] = [
    ("lag", "Events due and not yet tried.", |sums| sums.ledger.lag as f64),
    ("pending", "Events in flight or waiting for a retry.", |sums| sums.ledger.pending as f64),
    ("delayed", "Events not yet due.", |sums| sums.ledger.delayed as f64),
    ("dlq_depth", "Dead letters held.", |sums| sums.ledger.dead as f64),
    ("lag_seconds", "How long the oldest unfinished event has been due.", |sums| sums.lag_seconds),
];

const UNMONITORED_COUNTERS: [Reading<Unmonitored, u64>; 5] = [
    ("acked", "Events acknowledged.", |sums| sums.ledger.acked),
    ("discarded", "Events dropped after their last attempt, or purged.", |sums| sums.ledger.discarded),
    ("lost", "Events that a deadline, a bound or a trim took undelivered.", |sums| sums.ledger.lost),
    ("tries", "Events handed to the consumer, retries included.", |sums| sums.tries),
    ("failed_tries", "Tries that failed.", |sums| sums.failed_tries),
];

const TOPIC_GAUGES: [Reading<TopicStatus, f64>; 6] = [
    ("events", "Events held.", |status| status.events as f64),
    ("staged", "Events from forebay.publish that are committed and not yet in it.", |status| status.staged as f64),
    ("bytes", "Bytes in the bodies of the events held.", |status| status.bytes as f64),
    ("partitions", "Partitions.", |status| status.partitions.into()),
    ("publish_rate", "Events published a second, over rate_window.", |status| status.publish_rate),
    ("last_published_timestamp_seconds", "The Unix time of the latest event; 0 if none.", |status| {
        status.last_published_at.unwrap_or_default().since(Timestamp::MIN).as_secs_f64()
    }),
];

const STATES: [(State, &str); 6] = [
    (State::Active, "active"),
    (State::Paused, "paused"),
    (State::Disabled, "disabled"),
    (State::Waiting, "waiting"),
    (State::Expired, "expired"),
    (State::Orphaned, "orphaned"),
];

const CIRCUIT_STATES: [(CircuitState, &str); 3] =
    [(CircuitState::Closed, "closed"), (CircuitState::Open, "open"), (CircuitState::HalfOpen, "half_open")];

/// Forebay's own [`View`].
pub(super) fn forebay_metrics(snapshot: &Snapshot, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    subscription_metrics(&snapshot.subscriptions, encoder)?;
    topic_metrics(&snapshot.topics, encoder)?;
    let backends = snapshot.health.backends.iter();
    let up = backends.map(|(name, problem)| ([("backend", name.as_str())], problem.is_none().into()));
    gauges(encoder, "forebay_backend_up", "1 while the back end works.", up)?;
    let findings = snapshot.findings.iter().map(|finding| {
        let severity = finding.severity.as_str();
        ([("code", finding.code.as_str()), ("severity", severity), ("subject", &finding.subject)], finding)
    });
    // A topic and a subscription may share a name and a code, and a series may stand only once.
    let mut seen = std::collections::HashSet::new();
    let findings: Vec<_> = findings.filter(|(labels, _)| seen.insert(*labels)).collect();
    let raised = findings.iter().map(|(labels, _)| (*labels, 1.0));
    gauges(encoder, "forebay_finding", "1 for each finding that is raised.", raised)?;
    let symptoms = findings.into_iter().map(|(labels, finding)| (labels, finding.caused_by.is_some().into()));
    gauges(encoder, "forebay_finding_is_symptom", "1 if another finding explains it, and else 0.", symptoms)?;
    let mut dropped = encoder.encode_descriptor(
        "forebay_history_dropped",
        "Records that the history could not write.",
        None,
        MetricType::Counter,
    )?;
    dropped.encode_counter::<NoLabelSet, _, u64>(&snapshot.history_dropped, None)?;
    gauges(encoder, "forebay_build_info", "The server's version.", [([("version", env!("CARGO_PKG_VERSION"))], 1.0)])
}

fn subscription_metrics(statuses: &[SubscriptionStatus], encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let each = || statuses.iter().map(|status| (("subscription", status.name.as_str()), status));
    for (name, help, read) in SUBSCRIPTION_GAUGES {
        let samples = each().map(|(label, status)| ([label], read(status)));
        gauges(encoder, &format!("forebay_subscription_{name}"), help, samples)?;
    }
    for (name, help, read) in SUBSCRIPTION_COUNTERS {
        let samples = each().map(|(label, status)| ([label], read(status)));
        counters(encoder, &format!("forebay_subscription_{name}"), help, samples)?;
    }
    let failures = each().flat_map(|(label, status)| {
        status.counters.failures.iter().map(move |(cause, count)| ([label, ("cause", cause.as_str())], count))
    });
    counters(encoder, "forebay_subscription_failures", "Tries that failed, by cause.", failures)?;
    let states = each().flat_map(|(label, status)| {
        STATES.map(|(state, name)| ([label, ("state", name)], (status.state == state).into()))
    });
    gauges(encoder, "forebay_subscription_state", "1 for the subscription's state, 0 for the others.", states)?;
    let circuits = each().flat_map(|(label, status)| {
        CIRCUIT_STATES.map(|(state, name)| ([label, ("state", name)], (status.circuit_state == state).into()))
    });
    gauges(encoder, "forebay_subscription_circuit_state", "1 for the breaker's state, 0 for the others.", circuits)?;
    let times = each().map(|(label, status)| ([label], &status.counters.delivery_time));
    histograms(encoder, "forebay_subscription_delivery_seconds", "The time from hand-out to outcome.", times)
}

/// The same few series however many subscriptions there are.
pub(super) fn summed_metrics(sums: &Unmonitored, awake: usize, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let help = "Subscriptions that have a worker; one with a match has none while it has nothing to do.";
    encoder
        .encode_descriptor("forebay_subscriptions_awake", help, None, MetricType::Gauge)?
        .encode_gauge(&(awake as f64))?;
    for (name, help, read) in UNMONITORED_GAUGES {
        let name = format!("forebay_unmonitored_{name}");
        encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?.encode_gauge(&read(sums))?;
    }
    for (name, help, read) in UNMONITORED_COUNTERS {
        let name = format!("forebay_unmonitored_{name}");
        let mut counter = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&read(sums), None)?;
    }
    let count = |state| sums.states.iter().find(|(other, _)| *other == state).map_or(0.0, |(_, count)| *count as f64);
    let states = STATES.map(|(state, name)| ([("state", name)], count(state)));
    gauges(encoder, "forebay_unmonitored_subscriptions", "Subscriptions that are not monitored, by state.", states)?;
    let findings = sums
        .findings
        .iter()
        .map(|((code, severity), count)| ([("code", code.as_str()), ("severity", severity.as_str())], *count as f64));
    gauges(encoder, "forebay_unmonitored_findings", "Their findings that are raised.", findings)
}

fn topic_metrics(statuses: &[TopicStatus], encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let each = || statuses.iter().map(|status| ([("topic", status.name.as_str())], status));
    for (name, help, read) in TOPIC_GAUGES {
        gauges(encoder, &format!("forebay_topic_{name}"), help, each().map(|(labels, status)| (labels, read(status))))?;
    }
    let published = each().map(|(labels, status)| (labels, status.published));
    counters(encoder, "forebay_topic_published", "Events ever published.", published)
}

pub fn gauges<Labels: EncodeLabelSet>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    samples.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}

/// `_total` is added to the name.
pub fn counters<Labels: EncodeLabelSet>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    samples.into_iter().try_for_each(|(labels, value)| {
        family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None)
    })
}

pub fn histograms<'a, Labels: EncodeLabelSet>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels, &'a Histogram)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
    samples.into_iter().try_for_each(|(labels, histogram)| {
        let buckets: Vec<(f64, u64)> = Histogram::BOUNDS_SECONDS.into_iter().zip(histogram.buckets).collect();
        let (sum, count) = (histogram.sum.as_secs_f64(), histogram.count());
        family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    })
}

/// Answers a scrape with these views of one snapshot.
pub fn scrape(snapshot: Snapshot, views: Vec<View>) -> Answer {
    struct Scrape(Snapshot, Vec<View>);

    impl fmt::Debug for Scrape {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("Scrape")
        }
    }

    impl Collector for Scrape {
        fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
            self.1.iter().try_for_each(|view| view(&self.0, &mut encoder))
        }
    }

    let mut registry = Registry::default();
    registry.register_collector(Box::new(Scrape(snapshot, views)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(Problem::internal)?;
    Ok(([(CONTENT_TYPE, PROMETHEUS_TEXT)], text).into_response())
}
