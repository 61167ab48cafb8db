//! All that the reconciler says about a subscription.

use std::sync::Arc;

use forebay_backend::FeedSpec;
use forebay_core::catalog::{SubscriptionDefinition, SubscriptionEntry};
use forebay_core::settings::{Detail, SubscriptionSettings};
use forebay_core::time::Timestamp;

use super::routing::Membership;
use crate::topic::Topic;

/// One of a subscription's topics. Those that it reads come before those that it has left.
pub(crate) struct Link {
    pub topic: Arc<Topic>,
    pub is_former: bool,
    /// If it is routed, and reads the topic.
    pub membership: Option<Arc<Membership>>,
}

/// By identity: a topic that was made anew, or a membership with another `match`, is another link.
impl PartialEq for Link {
    fn eq(&self, other: &Self) -> bool {
        let parts = |link: &Self| (Arc::as_ptr(&link.topic), link.is_former, link.membership.as_ref().map(Arc::as_ptr));
        parts(self) == parts(other)
    }
}

impl Link {
    pub fn needs_lease(&self) -> bool {
        self.topic.kind.is_shared() && (!self.is_former || self.topic.kind.keeps_former_feeds())
    }
}

pub(super) fn topic_names(links: &[Link]) -> impl Iterator<Item = &str> + Clone {
    links.iter().map(|link| &*link.topic.name)
}

pub(crate) struct SubscriptionConfig {
    pub name: Arc<str>,
    pub definition: Arc<SubscriptionDefinition>,
    /// Events published before this may have met another filter.
    pub filter_changed_at: Option<Timestamp>,
    pub topics: Vec<Arc<Topic>>,
    /// Those that it has left, and whose backlog it keeps.
    pub former_topics: Vec<Arc<Topic>>,
    pub is_routed: bool,
    links: Arc<[Link]>,
}

impl SubscriptionConfig {
    pub(super) fn new(entry: &SubscriptionEntry, links: &Arc<[Link]>, detail: Detail) -> Self {
        let topics = |is_former| {
            links.iter().filter(|link| link.is_former == is_former).map(|link| link.topic.clone()).collect()
        };
        Self {
            name: entry.definition.name.clone(),
            definition: entry.definition.unpack(detail),
            filter_changed_at: entry.record.filter_changed_at,
            topics: topics(false),
            former_topics: topics(true),
            is_routed: entry.definition.route().is_some(),
            links: links.clone(),
        }
    }

    pub(super) fn membership(&self, topic: &str) -> Option<&Arc<Membership>> {
        self.links.iter().find(|link| *link.topic.name == *topic)?.membership.as_ref()
    }

    pub fn settings(&self) -> &SubscriptionSettings {
        self.definition.settings()
    }

    pub fn feed_spec(&self) -> FeedSpec {
        feed_spec(&self.name, self.settings())
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.topics.iter().any(|read| &*read.name == topic)
    }

    /// Those that it reads, then those that it has left.
    pub fn all_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.iter().chain(&self.former_topics)
    }
}

pub(crate) fn feed_spec(name: &str, settings: &SubscriptionSettings) -> FeedSpec {
    FeedSpec { group: settings.group.clone(), ..FeedSpec::new(name, settings.start) }
}
