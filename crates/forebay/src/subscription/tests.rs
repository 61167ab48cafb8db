//! A subscription on the real embedded store, whose feed is made to break the ledger once.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::embedded::Store;
use forebay_backend::{Feed, HistoryFile, clock};
use forebay_core::catalog::{Catalog, Change, Diff, Keys, TopicDefinition};
use forebay_core::dispatcher::Outcome;
use forebay_core::feed::{Reads, Request};
use forebay_core::settings::{Config, Table};
use serde_json::json;

use super::*;
use crate::config::LiveConfig;
use crate::topic::{Topic, TopicConfig, Topics};
use crate::{Delivery, NewEvent, Pull};

fn start(store: &Arc<Store>, history: History) -> (Arc<Topic>, Arc<Subscription>) {
    let config = Config::default();
    let definition = Arc::new(TopicDefinition::new(&config, "t", Table::new()).unwrap());
    let topic_config = TopicConfig {
        definition,
        schema: None,
        usage: Default::default(),
        may_create: true,
        created_at: Some(clock::now()),
    };
    let topic = Arc::new(Topic::new("t", store.clone(), topic_config));
    let set = Change::SetSubscription("s".into(), Keys::Replace(json!({"topics": ["t"]})));
    let Ok(Diff::Set(updates)) = Catalog::default().plan(clock::now(), set, |_| None) else { panic!("it is refused") };
    let services = WorkerServices {
        connections: crate::transport::ConnectionLimit::new(None),
        decoded_since: clock::now(),
        publisher: Publisher::new(LiveConfig::default(), Topics::new().0),
        store: store.clone(),
        repairs_found: tokio::sync::mpsc::unbounded_channel().0,
        history,
        scheduler: Scheduler::start().0,
        routers: Routers::default(),
        turn_queue: Default::default(),
        memory: DeliveryMemory::new(&Default::default()),
    };
    let (entry, find) = (updates.subscriptions["s"].entry.clone(), |_: &str| Some(topic.clone()));
    let subscription = Subscription::start(entry, &find, Control::default(), Arc::new(services));
    (topic, subscription)
}

async fn pull(subscription: &Subscription) -> Result<Vec<Delivery>> {
    subscription.ask(|reply| Message::Pull(Pull::waiting(Duration::from_secs(60)), reply)).await?
}

#[tokio::test]
async fn a_broken_invariant_restarts_the_subscription_from_its_store() {
    let folder = tempfile::tempdir().unwrap();
    let file = Arc::new(HistoryFile::new(folder.path(), &Default::default()));
    let (history, _writing) = History::start(file, LiveConfig::default());
    let (topic, subscription) = start(&Arc::new(Store::open(folder.path()).unwrap()), history);
    topic.append(vec![NewEvent::new("acked"), NewEvent::new("in flight")]).await.unwrap();
    let before = pull(&subscription).await.unwrap();
    let ack = |delivery: &Delivery| {
        let receipts = vec![delivery.receipt];
        subscription.ask(|reply| Message::Settle(receipts, Outcome::ACK, reply))
    };
    assert_eq!(ack(&before[0]).await.unwrap().unwrap().accepted, 1);

    // Work on the worker's task fails as the dispatcher's checks do.
    let operation: Operation = Box::new(|feed: &mut dyn Feed| {
        Box::pin(async move {
            feed.exchange(Request { reads: Reads::default(), ..Request::default() }).await.unwrap();
            panic!("the counts do not add up");
        })
    });
    subscription.tell(Message::Operate { topic: "t".into(), operation });
    // A pull that is waiting at the restart fails, as it would in a crash.
    assert!(matches!(pull(&subscription).await, Err(Error::Unavailable(_))));

    let after = pull(&subscription).await.unwrap();
    assert_eq!((after.len(), &after[0].event.id), (1, &before[1].event.id));
    assert_eq!(ack(&before[1]).await.unwrap().unwrap().stale, 1);
    assert_eq!(ack(&after[0]).await.unwrap().unwrap().accepted, 1);
    let view = subscription.view(clock::steady());
    let restart = view.last_restart.unwrap();
    assert_eq!((restart.count, &*restart.invariant), (1, "the counts do not add up"));
    assert_eq!((view.stats.ledger.received, view.stats.ledger.acked, view.stats.counters.tries), (2, 2, 3));
}
