//! All that the reconciler says about a subscription.

use std::sync::Arc;

use forebay_backend::FeedSpec;
use forebay_core::catalog::SubscriptionDefinition;
use forebay_core::settings::SubscriptionSettings;
use forebay_core::time::Timestamp;

use crate::topic::Topic;

pub(crate) struct SubscriptionConfig {
    pub name: Arc<str>,
    pub definition: Arc<SubscriptionDefinition>,
    /// Events published before this may have met another filter.
    pub filter_changed_at: Option<Timestamp>,
    pub topics: Vec<Arc<Topic>>,
    /// Those that it has left, and whose backlog it keeps.
    pub former_topics: Vec<Arc<Topic>>,
}

impl SubscriptionConfig {
    pub fn settings(&self) -> &SubscriptionSettings {
        self.definition.settings()
    }

    pub fn feed_spec(&self) -> FeedSpec {
        let SubscriptionSettings { group, start, .. } = self.settings();
        FeedSpec {
            subscription: self.name.to_string(),
            group: group.clone(),
            start: *start,
            sealed: false,
            is_routed: false,
            lease: None,
        }
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.topics.iter().any(|read| &*read.name == topic)
    }

    /// The back ends at which it needs a lease, perhaps with repeats.
    pub fn shared_backends(&self) -> impl Iterator<Item = &Arc<str>> {
        let former = self.former_topics.iter().filter(|topic| topic.kind.keeps_former_feeds());
        self.topics.iter().chain(former).filter(|topic| topic.kind.is_shared()).map(|topic| &topic.backend_name)
    }

    /// Those that it reads, then those that it has left.
    pub fn all_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.iter().chain(&self.former_topics)
    }
}
