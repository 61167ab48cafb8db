//! Measuring a subscription for the lab.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::clock;
use forebay_core::diagnosis::{Advice, Fault, SubjectKind};
use forebay_core::feed::Lane;
use forebay_core::order::OrderBy;
use forebay_core::workload::{KeySpread, Workload, delivery_spread};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::backends::BROKER_WAIT;
use crate::compute::{self, Subject};
use crate::subscription::SubscriptionConfig;
use crate::{AttemptQuery, Browse, Event, Forebay, Result, Severity};

const EVENTS_SAMPLED: usize = 1000;
const TOPICS_SAMPLED: usize = 4;
const ATTEMPTS_SAMPLED: usize = 5000;
/// The longest timeline that has steps of a second.
const RECENT: Duration = Duration::from_secs(360);

impl Forebay {
    /// What cannot be read, such as a broker that is down, is left unmeasured.
    #[doc(hidden)]
    pub async fn workload(&self, name: &str) -> Result<Workload> {
        let subscription = self.parts.subscriptions.get_owned(name)?;
        let stats = subscription.view(clock::steady()).stats;
        let mut findings = self.findings();
        findings.retain(|it| it.subject_kind == Some(SubjectKind::Subscription) && it.subject == name);
        findings.retain(|it| it.severity >= Severity::Warning);
        let (keys, accepted_share) = self.sample_events(&subscription.config()).await;
        let mut workload = Workload {
            rate_window_seconds: self.config().engine.rate_window.as_secs_f64(),
            away_seconds: stats.away.as_secs_f64(),
            draining: self.parts.subscriptions.is_draining(),
            delivery_spread_seconds: delivery_spread(&stats.counters.delivery_time),
            failure_cause: stats.last_error.as_ref().map(|error| error.cause),
            failure_status: stats.last_error.as_ref().and_then(|error| error.status),
            is_at_capacity: findings.iter().any(|it| it.advice.contains(&Advice::Mend(Fault::Capacity))),
            findings: findings.into_iter().map(|finding| finding.code).collect(),
            keys,
            accepted_share,
            ..Workload::default()
        };
        let attempts = self.attempts(name, AttemptQuery::default(), ATTEMPTS_SAMPLED).await;
        let attempts = attempts.map(|page| page.items).unwrap_or_default();
        // The last hour first, and then the last minutes in finer steps, if anything happened in them.
        for since in [None, Some(clock::now() - RECENT.max(self.config().engine.rate_window))] {
            let Ok(timeline) = self.timeline(name, since, None).await else { break };
            workload.measure_tries(
                timeline.until,
                Duration::from_secs(timeline.step_seconds),
                &timeline.points,
                &attempts,
            );
        }
        Ok(workload)
    }

    /// The keys of the events that its `match` and filter take, and their share of all.
    async fn sample_events(&self, config: &SubscriptionConfig) -> (Option<KeySpread>, Option<f64>) {
        let (subject, settings) = (Subject::new("search", &config.name), config.settings());
        let newest = async |topic: &str| -> Option<(usize, Vec<Arc<Event>>)> {
            let mut events =
                timeout(BROKER_WAIT, self.browse(topic, Browse::Last, EVENTS_SAMPLED)).await.ok()?.ok()?.items;
            let read = events.len();
            events.retain(|event| settings.matches(event));
            Some((read, compute::accepted(subject, topic, settings.filter.as_ref(), events, Arc::clone).await))
        };
        let topics = config.topics.iter().take(TOPICS_SAMPLED);
        let samples: Vec<_> = topics.map(|topic| newest(&topic.name)).collect();
        let samples: Vec<_> = join_all(samples).await.into_iter().flatten().collect();
        let read: usize = samples.iter().map(|(read, _)| read).sum();
        let events: Vec<_> = samples.into_iter().flat_map(|(_, taken)| taken).collect();
        let accepted_share = (read > 0).then(|| events.len() as f64 / read as f64);
        // The lab's events have only a key, which stands for a path and decides the partition.
        let order_by = match &settings.order_by {
            path @ (OrderBy::Data(_) | OrderBy::Attribute(_)) => path.clone(),
            _ => OrderBy::Key,
        };
        let measure = move || {
            let sample: Vec<(Lane, u64)> = events.iter().map(|it| (order_by.lane(it), it.body.len() as u64)).collect();
            KeySpread::of(&sample)
        };
        (compute::run_long(subject, measure).await, accepted_share)
    }
}
