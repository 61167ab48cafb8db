//! Finding a `dead_letter_topic` that leads back to its own subscription.

use std::collections::{HashMap, HashSet};

use super::{Resolved, SettingError, SubscriptionSettings};

/// Refuses a `dead_letter_topic` from which a failing event would come back to this subscription, for ever.
pub fn check_dead_letter_loop<'a>(
    name: &str,
    subscription: &Resolved<SubscriptionSettings>,
    others: impl IntoIterator<Item = (&'a str, &'a SubscriptionSettings)>,
) -> Result<(), SettingError> {
    DeadLetterRoutes::new(others.into_iter().filter(|(other, _)| *other != name)).check(name, subscription)
}

/// For each topic, the subscriptions that read it and the topics that their dead letters go to.
#[derive(Debug, Default)]
pub struct DeadLetterRoutes<'a>(HashMap<&'a str, Vec<(&'a str, &'a str)>>);

impl<'a> DeadLetterRoutes<'a> {
    pub(super) fn new(subscriptions: impl Iterator<Item = (&'a str, &'a SubscriptionSettings)>) -> Self {
        let mut routes = Self::default();
        for (name, settings) in subscriptions {
            let Some(next) = settings.retry.dead_letter_topic.as_deref() else { continue };
            settings.topics.iter().for_each(|topic| routes.add(name, topic, next));
        }
        routes
    }

    /// The subscription `name` reads `topic`, and its dead letters go to `next`.
    pub fn add(&mut self, name: &'a str, topic: &'a str, next: &'a str) {
        self.0.entry(topic).or_default().push((name, next));
    }

    /// Says how dead letters that `name` sends to `first` would come back to one of the topics that it `reads`.
    pub fn find_loop(&self, name: &str, reads: &[String], first: &str) -> Option<String> {
        let mut seen = HashSet::from([first]);
        let mut ahead = vec![(None, first)];
        while let Some((through, topic)) = ahead.pop() {
            if reads.iter().any(|read| read == topic) {
                let way = through.map(|other| format!(" through the subscription {other}")).unwrap_or_default();
                return Some(format!("dead letters would loop: they reach {topic}{way}, and {name} reads that topic"));
            }
            let onward = self.0.get(topic).into_iter().flatten();
            ahead.extend(onward.filter(|(_, next)| seen.insert(*next)).map(|(other, next)| (Some(*other), *next)));
        }
        None
    }

    pub(super) fn check(&self, name: &str, subscription: &Resolved<SubscriptionSettings>) -> Result<(), SettingError> {
        let SubscriptionSettings { topics, retry, .. } = &subscription.settings;
        let found = retry.dead_letter_topic.as_deref().and_then(|first| self.find_loop(name, topics, first));
        found.map_or(Ok(()), |why| Err(subscription.blame("subscription", name, "dead_letter_topic", why)))
    }
}
