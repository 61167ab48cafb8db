//! Reading many routed subscriptions' feeds from the store at once, so that each can sleep without ever having a worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_backend::{self as backend, StoredFeed};
use futures_util::future::join_all;

use super::Subscription;
use super::config::Link;

/// One subscription, as it was when its feeds were asked for.
pub(super) struct Load {
    pub subscription: Arc<Subscription>,
    pub generation: u32,
    pub links: Arc<[Link]>,
    /// For each link; `None` if it could not be read.
    pub feeds: Vec<Option<StoredFeed>>,
}

pub(super) async fn load(subscriptions: Vec<Arc<Subscription>>) {
    let mut loads = Vec::from_iter(subscriptions.into_iter().filter_map(Subscription::begin_load));
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    for (index, load) in loads.iter().enumerate() {
        let routed = load.links.iter().enumerate().filter(|(_, link)| link.membership.is_some());
        routed.for_each(|(slot, link)| by_topic.entry(link.topic.name.clone()).or_default().push((index, slot)));
    }
    for places in by_topic.into_values() {
        let (index, slot) = places[0];
        let subscriptions = Vec::from_iter(places.iter().map(|(index, _)| &*loads[*index].subscription));
        // Where this fails, each one's worker tries for itself, and tells why it cannot attach.
        let feeds = stored_feeds(&loads[index].links[slot], &subscriptions).await.unwrap_or_default();
        places.into_iter().zip(feeds).for_each(|((index, slot), feed)| loads[index].feeds[slot] = feed);
    }
    // The one that is furthest behind starts a scan, and the others join it.
    loads.sort_by_key(|load| load.feeds.iter().flatten().map(|feed| feed.cursor.seq).next());
    loads.into_iter().for_each(|load| load.subscription.clone().end_load(load));
}

/// Creates those that are new.
async fn stored_feeds(link: &Link, subscriptions: &[&Subscription]) -> backend::Result<Vec<Option<StoredFeed>>> {
    let topic = link.topic.note_presence(link.topic.prepared().await)?;
    if let Some(membership) = &link.membership {
        membership.open().await?;
    }
    let names = Vec::from_iter(subscriptions.iter().map(|subscription| &*subscription.name));
    let stored = topic.stored_feeds(&names).await?;
    let new = subscriptions.iter().zip(&stored).filter(|(_, feed)| feed.is_none());
    // One that is refused stays without a feed, and leaves the others alone.
    let created =
        join_all(new.map(|(subscription, _)| topic.create_subscription(subscription.brief_config().feed_spec()))).await;
    if created.is_empty() { Ok(stored) } else { topic.stored_feeds(&names).await }
}
