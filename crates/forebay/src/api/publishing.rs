//! Publishing.

use forebay_backend::clock;
use forebay_core::diagnosis::{Party, RefusalReason};
use forebay_core::names::check_name;

use super::Forebay;
use crate::spans::PublishSpan;
use crate::{Error, NewEvent, Published, Result};

impl Forebay {
    /// Returns once the event is as durable as its topic says.
    pub async fn publish(&self, topic: &str, event: NewEvent) -> Result<Published> {
        let published = self.publish_batch(topic, vec![event]).await?.pop();
        published.ok_or_else(|| Error::Unavailable("the back end confirmed nothing".into()))
    }

    /// On the embedded store and PostgreSQL, all or nothing.
    pub async fn publish_batch(&self, name: &str, mut events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let first_key = events.first().and_then(|event| event.idempotency_key.clone());
        let span = PublishSpan::start(name, &mut events);
        let outcome = self.parts.publisher.publish(name, events).await;
        span.into_iter().for_each(|span| span.end(&outcome));
        match outcome.as_ref().map(|published| published.iter().filter(|it| it.duplicate).count() as u64) {
            Ok(0) => {}
            Ok(count) => {
                let key = first_key.filter(|_| outcome.as_ref().is_ok_and(|published| published[0].duplicate));
                self.count_refusals(Party::Producer, name, RefusalReason::Duplicate, &key.unwrap_or_default(), count);
            }
            Err(error) => self.note_refusal(Party::Producer, name, error.refusal_reason(), &error.to_string()),
        }
        outcome
    }

    /// For findings: a producer or a consumer was turned away, other than by [`Self::publish_batch`].
    #[doc(hidden)]
    pub fn note_refusal(&self, party: Party, subject: &str, reason: RefusalReason, detail: &str) {
        self.count_refusals(party, subject, reason, detail, 1);
    }

    fn count_refusals(&self, party: Party, subject: &str, reason: RefusalReason, detail: &str, count: u64) {
        if check_name(subject).is_ok() {
            self.parts.topics.refusals().lock().note(clock::steady(), party, subject, reason, detail, count);
        }
    }
}
