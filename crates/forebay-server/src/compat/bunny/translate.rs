//! Bunny's queues as ordinary topics and subscriptions.

use std::collections::BTreeMap;

use forebay::DeadLetterPolicy;
use forebay_core::names::{FINDINGS_TOPIC, check_name};
use forebay_core::settings::keys::{BACKOFF, CONCURRENCY_MAX};
use forebay_core::settings::{mask_url, show_duration};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::file::{BunnyFile, CONNECTION_VARIABLE, Queue, Subscriber};
use crate::config::{Draft, Location, escape};

pub const NO_BROKER: &str = "BRP_CONN_STR is not set, so Bunny's queues are kept in the embedded store";
pub const BACKEND: &str = "bunny";
/// Finished messages that the embedded store keeps for `tail` and `trace`.
const HISTORY: u64 = 1000;
/// Consume requests served at once on a queue that has subscribers too.
const CONSUMER_SHARE: u32 = 32;

/// The queue's own name where Forebay allows it; otherwise what is legal of it, and a hash.
pub fn topic_name(queue: &str) -> String {
    if check_name(queue).is_ok() && queue != FINDINGS_TOPIC {
        return queue.into();
    }
    let legal = |letter: char| if check_name(letter.encode_utf8(&mut [0; 4])).is_ok() { letter } else { '_' };
    let hash: String = Sha256::digest(queue)[..6].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{hash}", queue.chars().map(legal).take(100).collect::<String>())
}

/// Those that take messages from one queue.
pub(super) struct QueueConsumers<'a> {
    pub queue: &'a Queue,
    /// The first one's settings are the subscription's.
    pub subscribers: Vec<&'a Subscriber>,
    pub has_consumer: bool,
}

impl QueueConsumers<'_> {
    pub fn compete(&self) -> bool {
        self.subscribers.len() + usize::from(self.has_consumer) > 1
    }

    fn settings(&self, on_broker: bool) -> Value {
        let mut settings = match self.subscribers.first() {
            // A message whose response was never written is offered again, for as long as it takes.
            None => json!({"order_by": "none", "timeout": "2m", "dead_letter": "requeue", "retry_delay": "0s"}),
            Some(Subscriber { prefetch, timeout, retry, .. }) => json!({
                "order_by": if *prefetch == 1 && self.subscribers.len() == 1 { "topic" } else { "none" },
                "concurrency": self.prefetch() + if self.has_consumer { CONSUMER_SHARE } else { 0 },
                "timeout": show_duration(*timeout),
                "max_attempts": retry.max_attempts,
                "backoff": BACKOFF.0.iter().find(|(_, backoff)| *backoff == retry.backoff).map(|(word, _)| word),
                "retry_delay": show_duration(retry.retry_delay),
                "max_retry_delay": show_duration(retry.max_retry_delay),
                "dead_letter": if retry.dead_letter == DeadLetterPolicy::Requeue { "requeue" } else { "discard" },
                "dead_letter_topic": retry.dead_letter_topic,
            }),
        };
        settings["topics"] = json!([self.queue.topic]);
        settings["breaker_threshold"] = 0.into();
        if on_broker {
            // What is read ahead is kept from the queue's other consumers.
            settings["batch_size"] = self.prefetch().clamp(1, 100).into();
        }
        settings
    }

    fn prefetch(&self) -> u32 {
        let sum = self.subscribers.iter().fold(0_u32, |sum, subscriber| sum.saturating_add(subscriber.prefetch));
        sum.min(CONCURRENCY_MAX - CONSUMER_SHARE)
    }
}

fn offer_all(draft: &mut Draft, section: &str, queue: &Queue, settings: Value) {
    for (key, value) in settings.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        draft.offer(&[section, &queue.topic, key], value.clone(), &queue.location);
    }
}

impl BunnyFile {
    pub(super) fn queue_consumers(&self) -> impl Iterator<Item = QueueConsumers<'_>> {
        let mut queue_consumers = BTreeMap::new();
        let subscribers = self.subscribers.iter().map(|subscriber| (&subscriber.queue, Some(subscriber)));
        for (queue, subscriber) in subscribers.chain(self.consumers.iter().map(|consumer| (&consumer.queue, None))) {
            let queue_consumers = queue_consumers.entry(&queue.name).or_insert(QueueConsumers {
                queue,
                subscribers: vec![],
                has_consumer: false,
            });
            queue_consumers.subscribers.extend(subscriber);
            queue_consumers.has_consumer |= subscriber.is_none();
        }
        queue_consumers.into_values()
    }

    fn queues(&self) -> impl Iterator<Item = &Queue> {
        let published = self.publishers.iter().map(|publisher| &publisher.queue);
        let dead = self.subscribers.iter().flat_map(|subscriber| &subscriber.dead_letter_queue);
        published.chain(self.queue_consumers().map(|queue_consumers| queue_consumers.queue)).chain(dead)
    }

    fn topic_settings(&self, queue: &Queue) -> Value {
        let broker_name = (queue.name != queue.topic).then(|| escape(&queue.name));
        if self.on_broker {
            // `disk` makes the classic queue that Bunny, and its neighbours, declare.
            json!({
                "retention": "forever", "backend": BACKEND, "queue": true, "durability": "disk",
                "broker_name": broker_name,
            })
        } else {
            json!({"retention": "forever", "max_events": HISTORY})
        }
    }

    /// Adds a topic for each queue, and a subscription for each that something takes from.
    pub fn translate(&self, draft: &mut Draft) {
        draft.files.push(self.path.clone());
        draft.warnings.extend_from_slice(&self.warnings);
        draft.notes.extend_from_slice(&self.notes);
        if self.on_broker {
            let location = Location { key: CONNECTION_VARIABLE.into(), ..Location::default() };
            draft.offer(&["backends", BACKEND, "url"], format!("${{{CONNECTION_VARIABLE}}}"), &location);
        } else {
            draft.notes.push(Location::default().problem(NO_BROKER));
        }
        for queue in self.queues() {
            if queue.name != queue.topic && draft.get(&["topics", &queue.topic]).is_none() {
                draft
                    .notes
                    .push(queue.location.problem(format!("the queue {:?} is the topic {}", queue.name, queue.topic)));
            }
            offer_all(draft, "topics", queue, self.topic_settings(queue));
        }
        for queue_consumers in self.queue_consumers() {
            offer_all(draft, "subscriptions", queue_consumers.queue, queue_consumers.settings(self.on_broker));
        }
    }

    /// For a `forebay.toml` that stands alone: makes subscribers native pushes, and notes what has no equivalent.
    pub fn stand_alone(&self, draft: &mut Draft) {
        let mut notes = Vec::new();
        let mut note = |queue: &Queue, text: String| notes.push(queue.location.problem(text));
        for publisher in &self.publishers {
            let route = format!("/v1/topics/{}/events", publisher.queue.topic);
            note(&publisher.queue, format!("the publish route becomes POST {route}, which checks no content type"));
            if publisher.payload.is_typed() {
                note(&publisher.queue, "its JSON Type Definition has no equivalent: `schema` takes JSON Schema".into());
            }
        }
        for consumer in &self.consumers {
            let route = format!("/v1/subscriptions/{}/pull", consumer.queue.topic);
            note(&consumer.queue, format!("the consume route becomes POST {route}, followed by an ack"));
        }
        let published = self.publishers.iter().map(|publisher| (&publisher.queue, &publisher.gate));
        let consumed = self.consumers.iter().map(|consumer| (&consumer.queue, &consumer.gate));
        for (queue, _) in published.chain(consumed).filter(|(_, gate)| !gate.is_open()) {
            note(queue, "its identities have no equivalent: add [tokens.NAME] tables, or it is open to all".into());
        }
        for queue_consumers in self.queue_consumers() {
            let Some((first, others)) = queue_consumers.subscribers.split_first() else { continue };
            offer_all(draft, "subscriptions", &first.queue, json!({"target": escape(first.target.expose())}));
            note(&first.queue, "pushes carry Forebay-* headers in place of X-Bunny-* ones".into());
            for other in others {
                let target = mask_url(other.target.expose());
                note(&other.queue, format!("the subscriber {target} has no equivalent: a subscription has one target"));
            }
            if queue_consumers.has_consumer {
                note(
                    &first.queue,
                    "its consumer has no equivalent: a subscription with a target cannot be pulled".into(),
                );
            }
        }
        draft.notes.extend(notes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_queue_has_a_legal_topic_of_its_own() {
        assert_eq!(topic_name("x:y"), "x:y");
        let topics = ["a/b", "a b", "a_b", FINDINGS_TOPIC, &"é".repeat(127)].map(topic_name);
        assert!(topics.iter().all(|topic| check_name(topic).is_ok() && topic != FINDINGS_TOPIC));
        assert_eq!(topics.iter().collect::<std::collections::HashSet<_>>().len(), topics.len());
        // Backlogs are stored under these names.
        assert_eq!(topics[0], "a_b-c14cddc033f6");
    }
}
