//! Status, findings and health. None of these waits for a worker or a back end.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_backend::clock;
use forebay_core::settings::Detail;

use super::Forebay;
use crate::repair;
use crate::subscription::Subscription;
use crate::{Finding, Health, Result, Snapshot, SubscriptionStatus, TopicStatus, Unmonitored};

/// Other work goes on between so many.
const SUMMED_AT_ONCE: usize = 2000;

impl Forebay {
    pub fn topic(&self, name: &str) -> Result<TopicStatus> {
        let view = self.parts.topics.get(name)?.view().ok_or_else(|| self.parts.topics.not_found(name))?;
        Ok(self.parts.surveyor.monitor().topic_status(clock::steady(), &view))
    }

    pub fn topics(&self) -> Vec<TopicStatus> {
        let views = self.parts.topics.views();
        let (now, monitor) = (clock::steady(), self.parts.surveyor.monitor());
        views.iter().map(|view| monitor.topic_status(now, view)).collect()
    }

    pub fn subscription(&self, name: &str) -> Result<SubscriptionStatus> {
        Ok(self.status_of(&*self.parts.subscriptions.get_owned(name)?, Detail::All))
    }

    /// As far as this server knows, whoever owns it.
    #[doc(hidden)]
    pub fn subscription_as_seen_here(&self, name: &str) -> Result<SubscriptionStatus> {
        Ok(self.status_of(&*self.parts.subscriptions.get(name)?, Detail::All))
    }

    pub(super) fn status_of(&self, subscription: &Subscription, detail: Detail) -> SubscriptionStatus {
        // First, so that a repair that has ended has all its events in the ledger.
        let (repairs, now) = (repair::statuses(subscription), clock::steady());
        let view = subscription.view_with(now, detail);
        let mut status = self.parts.surveyor.monitor().subscription_status(now, &view);
        status.repairs = repairs;
        status
    }

    /// Those of a topic's subscriptions that other servers own, each with its owner's URL.
    #[doc(hidden)]
    pub fn subscribers_elsewhere(&self, topic: &str) -> BTreeMap<String, String> {
        let shared = self.parts.topics.existing(topic).filter(|_| !self.config().backends.is_empty());
        let names = shared.map(|topic| topic.first_subscribers(usize::MAX)).unwrap_or_default();
        let owner = |name: &Arc<str>| Some((name.to_string(), self.parts.subscriptions.find(name)?.owner_elsewhere()?));
        names.iter().filter_map(owner).collect()
    }

    /// The URL of the other server that knows whether a publish to this topic fits under its blocking bounds.
    #[doc(hidden)]
    pub fn bounds_owner(&self, topic: &str) -> Option<String> {
        let bounds = self.parts.topics.existing(topic).filter(|topic| topic.kind.is_shared())?.blocking_bounds();
        self.parts.subscriptions.find(&bounds.first()?.subscription)?.owner_elsewhere()
    }

    /// Everything at once. With very many subscriptions, use [`list_subscriptions`](Self::list_subscriptions).
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_of(self.parts.subscriptions.all(), Detail::All, |_| true)
    }

    /// Without the subscriptions that are not monitored and their findings, and without routed ones' `settings`.
    #[doc(hidden)]
    pub fn monitored_snapshot(&self) -> Snapshot {
        self.snapshot_of(self.parts.subscriptions.monitored(), Detail::None, |finding| finding.monitored)
    }

    fn snapshot_of(&self, all: Vec<Arc<Subscription>>, detail: Detail, is_wanted: fn(&Finding) -> bool) -> Snapshot {
        let (mut subscriptions, mut elsewhere) = (Vec::new(), BTreeMap::new());
        for subscription in all {
            match subscription.owner_elsewhere() {
                Some(url) => drop(elsewhere.insert(subscription.name.to_string(), url)),
                None => subscriptions.push(self.status_of(&subscription, detail)),
            }
        }
        let (topics, health) = (self.topics(), self.health());
        let findings = self.parts.surveyor.monitor().findings_where(is_wanted);
        Snapshot { topics, subscriptions, elsewhere, findings, health, history_dropped: self.parts.history.dropped() }
    }

    /// How many subscriptions have a worker. One with a `match` has none while it has nothing to do.
    pub fn subscriptions_awake(&self) -> usize {
        self.parts.scheduler.awake().len()
    }

    /// The sums over this server's subscriptions that have `monitored = false`.
    pub async fn unmonitored(&self) -> Unmonitored {
        let (mut sums, now) = (Unmonitored::default(), clock::steady());
        if self.parts.subscriptions.unmonitored_count() == 0 {
            return sums;
        }
        for some in self.parts.subscriptions.all().chunks(SUMMED_AT_ONCE) {
            let ours = some.iter().filter(|it| !it.entry().definition.is_monitored && it.owner_elsewhere().is_none());
            ours.for_each(|subscription| sums.add(now, &subscription.summary(now)));
            tokio::task::yield_now().await;
        }
        self.parts.surveyor.monitor().raised().filter(|finding| !finding.monitored).for_each(|it| sums.add_finding(it));
        sums
    }

    /// The raised findings for which `is_wanted` holds. It sees them in no order, and without their `caused_by`.
    #[doc(hidden)]
    pub fn findings_where(&self, is_wanted: impl FnMut(&Finding) -> bool) -> Vec<Finding> {
        self.parts.surveyor.monitor().findings_where(is_wanted)
    }

    /// What is wrong now, the worst first.
    pub fn findings(&self) -> Vec<Finding> {
        self.parts.surveyor.monitor().findings()
    }

    pub fn health(&self) -> Health {
        let now = clock::steady();
        let subscriptions = self.parts.scheduler.awake();
        let stuck = subscriptions.iter().filter(|subscription| subscription.stuck_for(now).is_some());
        Health {
            draining: self.parts.subscriptions.is_draining(),
            starting: self.parts.subscriptions.is_unknown(),
            stuck_workers: stuck.map(|subscription| subscription.name.to_string()).collect(),
            backends: self.parts.backends.views().into_iter().map(|view| (view.name, view.error)).collect(),
        }
    }
}
