//! The status of one subscription or topic, asked for between surveys.

use std::collections::BTreeMap;

use super::Monitor;
use crate::diagnosis::evidence::SubscriptionEvidence;
use crate::diagnosis::forecast;
use crate::diagnosis::status::{SubscriptionStatus, TopicStatus};
use crate::diagnosis::survey::{SubscriptionView, TopicState, TopicView, Watch};
use crate::diagnosis::trends::Trends;
use crate::settings::Origin;
use crate::time::Timestamp;

impl Monitor {
    /// Joins a measurement taken at `now` with the rates observed before it.
    pub fn subscription_status(&self, now: Timestamp, view: &SubscriptionView) -> SubscriptionStatus {
        let (timing, stats) = (self.timing(now), &view.stats);
        let followed = self.subscriptions.get(&view.name).and_then(|watched| watched.trends.as_deref());
        let trends = match followed {
            Some(trends) => trends,
            None => &Trends::new(now, view),
        };
        let evidence = SubscriptionEvidence::new(timing, &self.clock, view, trends);
        let (publish_rate, finish_rate) = if followed.is_none() && view.watch != Watch::Always {
            // It has not been seen to fall behind its topics.
            let rates = evidence.settings.topics.iter().map(|topic| self.topics.publish_rate(topic, timing.window));
            let rate = rates.fold(0.0, |sum, rate| sum + rate);
            (rate, rate)
        } else {
            trends.rates(timing.window)
        };
        let (own_inflow, own_outflow) = trends.own_rates(timing.window);
        let age_limit = evidence.least_age_limit();
        SubscriptionStatus {
            name: view.name.to_string(),
            topics: evidence.settings.topics.clone(),
            mode: stats.mode,
            state: stats.state,
            circuit_state: stats.circuit_state,
            as_of: now + self.clock.offset(),
            last_finished_at: stats.last_finished_at.map(|at| at + self.clock.offset()),
            failing_since: stats.failing_since.map(|at| at + self.clock.offset()),
            lag_seconds: to_thousandths(evidence.lag().as_secs_f64()),
            seconds_until_loss: forecast::seconds_until_loss(&evidence).map(to_thousandths),
            loss_unknown: forecast::is_unknown(&evidence),
            publish_rate: to_thousandths(publish_rate),
            finish_rate: to_thousandths(finish_rate),
            own_rates: Some((to_thousandths(own_inflow), to_thousandths(own_outflow))),
            delivery_seconds: trends.activity(timing.window).delivery_seconds,
            commit_seconds: stats.counters.commit_time.seconds(),
            retention_seconds: age_limit.map(|limit| limit.as_secs_f64()),
            concurrency: stats.concurrency,
            in_flight: stats.in_flight,
            backlog_bytes: stats.feeds.iter().map(|feed| feed.backlog_bytes).sum(),
            last_error: stats.last_error.as_ref().map(ToString::to_string),
            last_error_redacted: stats.last_error.as_ref().map(|error| error.without_answer().into()),
            ledger: stats.ledger,
            losses: evidence.losses().cloned().collect(),
            repairs: Vec::new(),
            settings: view.resolved.shown.clone(),
            origins: origins(&view.resolved.origins),
            declared: view.declared,
            counters: stats.counters.clone(),
        }
    }

    pub fn topic_status(&self, now: Timestamp, view: &TopicView) -> TopicStatus {
        let settings = &view.resolved.settings;
        let unknown = TopicState { partitions: settings.partitions, ..TopicState::default() };
        let state = view.state.as_ref().unwrap_or(&unknown);
        TopicStatus {
            name: view.name.to_string(),
            backend: settings.backend.clone(),
            partitions: state.partitions,
            published: state.published,
            events: state.events,
            bytes: state.bytes,
            staged: view.outbox.staged,
            last_published_at: state.last_published_at,
            publish_rate: to_thousandths(self.topics.publish_rate(&view.name, self.engine.rate_window)),
            as_of: now + self.clock.offset(),
            subscriptions: view.subscriptions.to_vec(),
            subscription_count: view.subscriptions.len() as u64 + view.unlisted_subscriptions,
            settings: view.resolved.shown.clone(),
            origins: origins(&view.resolved.origins),
            declared: view.declared,
        }
    }
}

fn to_thousandths(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}

fn origins(origins: &BTreeMap<String, Origin>) -> BTreeMap<String, String> {
    origins.iter().map(|(key, origin)| (key.clone(), origin.to_string())).collect()
}
