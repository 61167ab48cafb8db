//! Status, findings and health. None of these waits for a back end.

use forebay_backend::clock;

use crate::{Finding, Forebay, Health, Result, Snapshot, SubscriptionStatus, TopicStatus};

impl Forebay {
    pub fn topic(&self, name: &str) -> Result<TopicStatus> {
        let view = self.engine.topic(name)?.view().ok_or_else(|| self.engine.unknown_topic(name))?;
        Ok(self.engine.monitor.lock().topic_status(clock::now(), &view))
    }

    pub fn topics(&self) -> Vec<TopicStatus> {
        let views: Vec<_> = self.engine.topics.read().values().filter_map(|topic| topic.view()).collect();
        let (now, monitor) = (clock::now(), self.engine.monitor.lock());
        views.iter().map(|view| monitor.topic_status(now, view)).collect()
    }

    pub fn subscription(&self, name: &str) -> Result<SubscriptionStatus> {
        let now = clock::now();
        let view = self.engine.subscription(name)?.view(now);
        Ok(self.engine.monitor.lock().subscription_status(now, &view))
    }

    /// Everything at once.
    pub fn snapshot(&self) -> Snapshot {
        let now = clock::now();
        let survey = self.engine.survey(now);
        let owner = |subscription: &crate::subscription::Subscription| {
            Some((subscription.name().to_owned(), subscription.holds.lock().elsewhere()?.to_owned()))
        };
        let elsewhere = self.engine.all_subscriptions().iter().filter_map(|subscription| owner(subscription)).collect();
        let health = self.health();
        let monitor = self.engine.monitor.lock();
        Snapshot {
            topics: survey.topics.iter().map(|view| monitor.topic_status(now, view)).collect(),
            subscriptions: survey.subscriptions.iter().map(|view| monitor.subscription_status(now, view)).collect(),
            elsewhere,
            findings: monitor.findings(),
            health,
        }
    }

    /// What is wrong now, the worst first.
    pub fn findings(&self) -> Vec<Finding> {
        self.engine.monitor.lock().findings()
    }

    pub fn health(&self) -> Health {
        let now = clock::now();
        let subscriptions = self.engine.all_subscriptions();
        let stuck = subscriptions.iter().filter(|subscription| subscription.stuck_for(now).is_some());
        Health {
            draining: self.engine.draining_since.get().is_some(),
            stuck_workers: stuck.map(|subscription| subscription.name().into()).collect(),
            backends: self.engine.backend_views().into_iter().map(|view| (view.name, view.error)).collect(),
        }
    }
}
