//! Pushing a made-up event, to see whether a target takes it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::clock;
use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::connections::TargetHealth;
use forebay_core::dispatcher::Outcome;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::push::Target;
use crate::transport::ConnectionLimit;
use crate::{Attempt, AttemptOutcome, Delivery, Error, Forebay, NewEvent, Result};

/// Someone is waiting for the answer, however long the subscription's `timeout` is.
const WAIT_MAX: Duration = Duration::from_secs(25);
const TYPE: &str = "forebay.test";

pub(super) struct TestDeliveries {
    connections: ConnectionLimit,
    /// By subscription.
    under_way: Mutex<HashSet<String>>,
}

impl TestDeliveries {
    pub fn new(connections: ConnectionLimit) -> Self {
        Self { connections, under_way: Mutex::default() }
    }

    /// It waits its turn for a connection, as any push does.
    async fn push(&self, target: &Arc<Target>, delivery: Delivery) -> Option<Outcome> {
        let mut share = self.connections.share(TargetHealth::default());
        let permit = loop {
            match share.try_permit() {
                Some(permit) => break permit,
                None => share.granted().await,
            }
        };
        permit.run(target.push(&[delivery], Default::default(), None), |outcome| outcome.status().is_some()).await
    }
}

impl Forebay {
    /// Pushes one made-up event of the type `forebay.test` to the subscription's target, and says how that went. It is
    /// signed and guarded as any push is, whatever the subscription's state. It is not retried, counted or recorded.
    pub async fn test_delivery(&self, subscription: &str) -> Result<Attempt> {
        let config = self.parts.subscriptions.get_owned(subscription)?.config();
        let Some(target) = Target::new(subscription, &config.definition, &self.parts.tests.connections)? else {
            return Err(Error::Conflict(format!("the subscription {subscription} has no target to push to")));
        };
        let (now, topic) = (clock::now(), config.settings().topics.first().map_or("", String::as_str));
        let body = json!({"type": TYPE, "timestamp": now, "data": {"subscription": subscription}});
        let event = NewEvent::new(body.to_string()).with_content_type("application/json").with_attribute("type", TYPE);
        let event = Arc::new(event.stored(format!("test-{:016x}", fastrand::u64(..)).into(), 0, now));
        let delivery = Delivery { event, topic: topic.into(), attempt: 1, redelivered: false, receipt: "".into() };

        let name = subscription.to_owned();
        if !self.parts.tests.under_way.lock().insert(name.clone()) {
            return Err(Error::Conflict(format!("a test delivery of {name} is under way; wait for it to end")));
        }
        // To the end, so that hanging up on one test does not make room for another.
        self.to_the_end(|forebay| async move {
            let (tests, began) = (&forebay.parts.tests, Instant::now());
            let outcome = timeout(WAIT_MAX, tests.push(&Arc::new(target), delivery.clone())).await.ok().flatten();
            tests.under_way.lock().remove(&name);
            let error = DeliveryError::new(Cause::Timeout, "the target did not answer in the time that a test has");
            Ok(attempt(&delivery, &outcome.unwrap_or(Outcome::TimedOut { error }), began.elapsed()))
        })
        .await
    }
}

fn attempt(delivery: &Delivery, outcome: &Outcome, took: Duration) -> Attempt {
    let mut attempt = Attempt::default();
    (attempt.id, attempt.topic, attempt.attempt) = (delivery.event.id.clone(), delivery.topic.clone(), 1);
    (attempt.at, attempt.seconds, attempt.status) = (clock::now(), took.as_secs_f64(), outcome.status());
    if let Some(error) = outcome.error() {
        (attempt.outcome, attempt.cause) = (AttemptOutcome::Failed, Some(error.cause));
        (attempt.error, attempt.answer) = (Some(error.message.clone()), error.answer.clone());
    }
    attempt
}
