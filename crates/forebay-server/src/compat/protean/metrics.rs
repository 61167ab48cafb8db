//! The `protean_subscription_*` metrics, for dashboards that were written for Protean.

use std::fmt;

use forebay::{Snapshot, State, SubscriptionStatus};
use prometheus_client::encoding::DescriptorEncoder;

use super::class_name;
use crate::http::metrics::gauges;

type Gauge = (&'static str, &'static str, fn(&SubscriptionStatus) -> f64);

const GAUGES: [Gauge; 5] = [
    ("consumer_lag", "Events not yet delivered.", |status| status.ledger.lag as f64),
    ("pending_messages", "Events delivered and not yet acknowledged.", |status| status.ledger.pending as f64),
    ("dlq_depth", "This handler's dead letters.", |status| status.ledger.dead as f64),
    ("lag_seconds", "How long the oldest unhandled event has been due.", |status| status.lag_seconds),
    ("status", "1 while the handler is attached and has nothing left to do.", |status| {
        (status.state == State::Active && status.ledger.lag == 0 && status.ledger.pending == 0).into()
    }),
];

pub fn metrics(snapshot: &Snapshot, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let handlers = &snapshot.subscriptions;
    let mut class_counts = std::collections::HashMap::<_, usize>::new();
    handlers.iter().for_each(|status| *class_counts.entry(class_name(&status.name)).or_default() += 1);
    let labels = |status: &SubscriptionStatus| {
        // Two series with the same labels would spoil the whole scrape.
        let class = Some(class_name(&status.name)).filter(|class| class_counts.get(class) == Some(&1));
        let domain = status.topics.iter().find_map(|topic| Some(topic.split_once("::")?.0));
        [
            ("domain", domain.unwrap_or_default().to_owned()),
            ("handler", class.unwrap_or(&status.name).to_owned()),
            ("stream", status.topics.join(",")),
            ("type", "stream".to_owned()),
        ]
    };
    GAUGES.into_iter().try_for_each(|(name, help, read)| {
        let samples = handlers.iter().map(|status| (labels(status), read(status)));
        gauges(encoder, &format!("protean_subscription_{name}"), help, samples)
    })
}
