//! Publishing dead letters to a `dead_letter_topic`.

use forebay_core::dispatcher::{Forward, ForwardOutcome};
use forebay_core::event::NewEvent;
use forebay_core::feed::DeadLetter;

use super::Publisher;
use crate::error::{Error, Result};

impl Publisher {
    /// Tries once to publish each dead letter to its topic, and gives an outcome for each.
    pub async fn forward_dead_letters(&self, subscription: &str, forwards: &[Forward]) -> Vec<ForwardOutcome> {
        let mut outcomes = Vec::with_capacity(forwards.len());
        for batch in forwards.chunk_by(|one, next| one.topic == next.topic) {
            let end = outcomes.len() + batch.len();
            if batch.len() > 1 && self.forward(subscription, batch).await.is_ok() {
                outcomes.resize(end, ForwardOutcome::Published);
                continue;
            }
            // A broker that fails a batch does not say which event it minds.
            for forward in batch {
                let (topic, id) = (&forward.topic, &*forward.letter.event.id);
                match self.forward(subscription, std::slice::from_ref(forward)).await {
                    Ok(()) => outcomes.push(ForwardOutcome::Published),
                    Err(error @ (Error::Refused(_) | Error::TooLarge(_))) => {
                        tracing::warn!(
                            subscription,
                            topic,
                            id,
                            "keeping a dead letter that its topic refuses: {error}"
                        );
                        outcomes.push(ForwardOutcome::Refused);
                    }
                    Err(error) => {
                        tracing::warn!(subscription, topic, "cannot publish dead letters yet: {error}");
                        outcomes.resize(end, ForwardOutcome::Failed(error.to_string()));
                        break;
                    }
                }
            }
        }
        outcomes
    }

    /// They all have one topic.
    async fn forward(&self, subscription: &str, batch: &[Forward]) -> Result<()> {
        let events = batch.iter().map(|forward| forwarded(subscription, &forward.letter)).collect();
        self.publish_own(&batch[0].topic, events).await
    }
}

/// The event as it was, with attributes that say where and why it died.
fn forwarded(subscription: &str, letter: &DeadLetter) -> NewEvent {
    let event = letter
        .event
        .copy()
        .with_attribute("dead-subscription", subscription)
        .with_attribute("dead-id", &*letter.event.id);
    event.with_attribute("dead-attempts", letter.attempts.to_string()).with_attribute("dead-error", &letter.error)
}
