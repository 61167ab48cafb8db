//! Deleting a topic or a subscription. Its feeds are detached first, and attach again if the deletion fails.
//!
//! Each deletion returns false if another server's change came first, and it must be planned again.

use std::collections::BTreeSet;
use std::sync::Arc;

use forebay_backend::{self as backend, FeedSpec, Writes};
use forebay_core::attachment::Hold;
use forebay_core::catalog::{Diff, SubscriptionRecord, TopicRecord};
use forebay_core::dispatcher::Control;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Author, Reconciler};
use crate::backends::BROKER_WAIT;
use crate::error::{Error, Result};
use crate::records::Stored;
use crate::subscription::{Message, Subscription};
use crate::topic::{Topic, TopicConfig};

impl Reconciler {
    pub(super) async fn delete_topic(&mut self, diff: &Diff, name: &str, author: Author) -> Result<bool> {
        let topic = self.registries.topics.get(name)?;
        if let Some(sharing) = self.sharing.as_ref().filter(|_| author == Author::ThisServer) {
            sharing.check_followed(TopicRecord::KIND, name)?;
        }
        let subscriptions: Vec<_> = self
            .catalog
            .subscriptions_with_feed(name)
            .filter_map(|name| self.registries.subscriptions.find(name))
            .collect();
        // Or all that the sleepers have passed over would be counted as lost.
        self.registries.services.routers.store_cursors(&topic).await;
        let hold = Hold::DeletingTopic(topic.name.clone());
        join_all(subscriptions.iter().map(|subscription| subscription.detach(hold.clone()))).await;
        let erased = self.erase_topic(&topic, author).await;
        if erased == Ok(true) || author != Author::ThisServer {
            self.catalog.commit(diff);
            topic.configure(TopicConfig { created_at: None, ..TopicConfig::clone(&topic.config()) });
        }
        if self.catalog.topic(name).is_none() {
            self.registries.topics.remove(name);
            self.preparers.remove(name);
        }
        subscriptions.iter().for_each(|subscription| subscription.tell(Message::Lift(hold.clone())));
        join_all(subscriptions.iter().map(|subscription| subscription.local_feeds_steady())).await;
        erased
    }

    async fn erase_topic(&mut self, topic: &Topic, author: Author) -> Result<bool> {
        if author == Author::ThisServer || (author == Author::OtherServer && topic.kind.is_local()) {
            unless_missing(async { topic.prepared().await?.delete().await }.await)?;
        }
        match &mut self.sharing {
            _ if author != Author::ThisServer => Ok(true),
            Some(sharing) => sharing.commit(deleting(&[TopicRecord::KIND], &topic.name)).await,
            None => {
                Ok(self.registries.services.store.delete_record(TopicRecord::KIND, &topic.name).await.map(|()| true)?)
            }
        }
    }

    pub(super) async fn delete_subscription(&mut self, diff: &Diff, name: &str, author: Author) -> Result<bool> {
        let subscription = self.registries.subscriptions.get(name)?;
        // Only its owner can stop it before its place goes.
        if let Some(url) = subscription.owner_elsewhere().filter(|_| self.sharing.is_some())
            && author == Author::ThisServer
        {
            return Err(Error::Elsewhere { subscription: name.into(), url });
        }
        if self.sharing.is_some() && author == Author::ThisServer && !subscription.has_its_leases() {
            return Err(Error::Unavailable(format!("no server holds the subscription {name} now; try again")));
        }
        subscription.detach(Hold::Deleting).await;
        let erased = self.erase_subscription(&subscription, author).await;
        if erased != Ok(true) && author == Author::ThisServer {
            // While it waits to be planned again it must not attach, and start anew from the place that it has lost.
            self.held_for_deleting = Some(subscription);
            return erased;
        }
        // Only now, so that a deletion that fails keeps the pause.
        let backends = BTreeSet::from_iter(subscription.shared_backends());
        for lease in backends.iter().filter(|_| author != Author::Unknown).filter_map(|it| subscription.lease(it)) {
            if let Err(error) = lease.save_control(None).await {
                tracing::warn!(subscription = name, "a pause may pass to the next subscription of this name: {error}");
            }
        }
        self.catalog.commit(diff);
        self.registries.subscriptions.remove(name);
        subscription.abort();
        self.registries.services.history.forget(name, author == Author::ThisServer).await;
        let config = subscription.config();
        config.topics.iter().for_each(|topic| topic.remove_subscriber(name));
        let releasing = self.ownerships.values().map(|ownership| ownership.remove(&subscription.name));
        let _ = timeout(BROKER_WAIT, join_all(releasing)).await;
        let forwarded = config.settings().retry.dead_letter_topic.as_deref().map(Arc::from);
        self.refresh_topics(config.topics.iter().map(|topic| topic.name.clone()).chain(forwarded).collect()).await?;
        erased
    }

    /// Lets a subscription whose deletion has failed for good attach again.
    pub(super) fn end_deleting(&mut self) {
        self.held_for_deleting.take().inspect(|subscription| subscription.tell(Message::Lift(Hold::Deleting)));
    }

    async fn erase_subscription(&mut self, subscription: &Subscription, author: Author) -> Result<bool> {
        let (name, config) = (&*subscription.name, subscription.config());
        config.topics.iter().for_each(|topic| topic.cancel_creating_subscription(name));
        if author == Author::Unknown {
            return Ok(true);
        }
        // While another server runs it, its position at a shared back end is that server's.
        let is_ours = author == Author::ThisServer && subscription.owner_elsewhere().is_none();
        let topics = config.all_topics().filter(|topic| config.reads(&topic.name) || topic.kind.keeps_former_feeds());
        for topic in topics {
            let lease = subscription.lease(&topic.backend_name);
            let goes_with_record = topic.kind.keeps_former_feeds()
                && *topic.backend_name == self.catalog.config().engine.store
                && author == Author::ThisServer;
            if !goes_with_record && (is_ours || lease.is_some() || !topic.kind.is_shared()) {
                let spec = FeedSpec { lease, ..config.feed_spec() };
                unless_missing(async { topic.prepared().await?.delete_subscription(spec).await }.await)?;
            }
        }
        match &mut self.sharing {
            _ if author != Author::ThisServer => Ok(true),
            Some(sharing) => {
                let records = deleting(&[Control::KIND, SubscriptionRecord::KIND], name);
                sharing.commit(Writes { deleted_subscription: Some(name.into()), ..records }).await
            }
            None => {
                let store = &self.registries.services.store;
                store.delete_record(Control::KIND, name).await?;
                Ok(store.delete_subscription(SubscriptionRecord::KIND, name).await.map(|()| true)?)
            }
        }
    }
}

fn deleting(kinds: &[&str], name: &str) -> Writes {
    kinds.iter().map(|kind| ((*kind).to_owned(), name.to_owned(), None)).collect()
}

/// What was on a topic that has gone needs no deleting.
fn unless_missing(deleted: backend::Result<()>) -> backend::Result<()> {
    if matches!(deleted, Err(backend::Error::TopicMissing(_))) { Ok(()) } else { deleted }
}
