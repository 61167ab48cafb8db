//! Which servers share the broker, and what each owns: every server tells all the others, through one exchange.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Consumer};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::connection::{AmqpResult, call};
use super::layout::{self, QueueKind};
use super::message::Outgoing;
use super::publish::Route;
use super::shared::Shared;
use crate::{Peer, Result};

const EXCHANGE: &str = "forebay.servers";
const VERSION: u32 = 1;
const ALIVE_TIME: Duration = Duration::from_secs(10);
/// For this long, a server's announcement that it owns a subscription is believed without asking the broker.
const TRUST_TIME: Duration = Duration::from_secs(3);
/// How long a newcomer listens for the others' answers.
const DISCOVERY_TIME: Duration = Duration::from_millis(200);
/// An announcement names every subscription, so claims that come close together share one.
const GATHERING_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Announcement {
    version: u32,
    url: String,
    subscriptions: Vec<String>,
    owns: BTreeSet<String>,
}

pub struct Peers {
    broker: Arc<Shared>,
    /// Its `url` is empty until the first announcement.
    mine: Mutex<Announcement>,
    received: Mutex<HashMap<String, (Instant, Announcement)>>,
    listening: tokio::sync::Mutex<Option<Channel>>,
    is_gathering: AtomicBool,
}

impl Peers {
    pub fn new(broker: Arc<Shared>) -> Self {
        let mine = Mutex::new(Announcement { version: VERSION, ..Announcement::default() });
        Self { broker, mine, received: Mutex::default(), listening: Default::default(), is_gathering: false.into() }
    }

    pub async fn announce(self: &Arc<Self>, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        {
            let mut mine = self.mine.lock();
            (mine.url, mine.subscriptions) = (me.into(), subscriptions.to_vec());
        }
        let introduce = async {
            let is_newcomer = self.listen().await?;
            self.broadcast().await.map(|()| is_newcomer)
        };
        if call(introduce).await? {
            tokio::time::sleep(DISCOVERY_TIME).await;
        }
        let mut received = self.received.lock();
        received.retain(|url, (at, _)| at.elapsed() < ALIVE_TIME && url != me);
        let peer = |announcement: &Announcement| Peer {
            url: announcement.url.clone(),
            subscriptions: announcement.subscriptions.clone(),
        };
        let mut alive: Vec<Peer> = received.values().map(|(_, announcement)| peer(announcement)).collect();
        alive.push(Peer { url: me.into(), subscriptions: subscriptions.to_vec() });
        alive.sort_by(|a, b| a.url.cmp(&b.url));
        Ok(alive)
    }

    /// The other server that has just said that it owns the subscription.
    pub fn owner(&self, subscription: &str) -> Option<String> {
        let received = self.received.lock();
        let owners = received
            .values()
            .filter(|(at, announcement)| at.elapsed() < TRUST_TIME && announcement.owns.contains(subscription));
        owners.max_by_key(|(at, _)| *at).map(|(_, announcement)| announcement.url.clone())
    }

    pub fn own(self: &Arc<Self>, subscription: &str) {
        self.mine.lock().owns.insert(subscription.into());
        if self.is_gathering.swap(true, Ordering::AcqRel) {
            return;
        }
        let peers = self.clone();
        self.broker.spawn(async move {
            tokio::time::sleep(GATHERING_TIME).await;
            peers.is_gathering.store(false, Ordering::Release);
            let _ = peers.broadcast().await;
        });
    }

    /// If the others cannot be told, they stop believing the last announcement soon.
    pub async fn disown(&self, subscription: &str) {
        if self.mine.lock().owns.remove(subscription) {
            let _ = self.broadcast().await;
        }
    }

    /// During an alarm nobody can be told anything, and subscriptions must go on.
    async fn broadcast(&self) -> AmqpResult<()> {
        let announcement = self.mine.lock().clone();
        if announcement.url.is_empty() {
            return Ok(());
        }
        let body = serde_json::to_vec(&announcement).unwrap_or_default().into();
        let message = Outgoing { routing_key: ShortString::default(), body, properties: BasicProperties::default() };
        let (publisher, exchange) = (&self.broker.publisher, EXCHANGE.into());
        tokio::select! {
            biased;
            () = publisher.connections.blocked() => Ok(()),
            sent = publisher.publish(Route::Exchange(&exchange), vec![message]) => sent.map(drop),
        }
    }

    /// Says whether it has only now begun to listen.
    async fn listen(self: &Arc<Self>) -> AmqpResult<bool> {
        let mut listening = self.listening.lock().await;
        if listening.as_ref().is_some_and(|channel| channel.status().connected()) {
            return Ok(false);
        }
        let (connection, exchange) = (&self.broker.consuming, EXCHANGE.into());
        let queue = layout::name("server", &[&format!("{:016x}", fastrand::u64(..))]);
        let channel = connection.lasting_channel().await?;
        let temporary = QueueDeclareOptions { exclusive: true, auto_delete: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(queue.clone(), temporary, QueueKind::Classic.arguments()).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..BasicConsumeOptions::default() };
        let consumer = channel.basic_consume(queue.clone(), "forebay".into(), no_ack, Default::default()).await?;
        layout::declare_exchange(connection, &exchange).await?;
        // Only its own connection may bind an exclusive queue.
        channel.queue_bind(queue, exchange, layout::EVERY_KEY.into(), Default::default(), Default::default()).await?;
        self.broker.spawn(self.clone().receive(consumer));
        *listening = Some(channel);
        Ok(true)
    }

    async fn receive(self: Arc<Self>, mut consumer: Consumer) {
        while let Some(Ok(delivery)) = consumer.next().await {
            let Ok(announcement) = serde_json::from_slice::<Announcement>(&delivery.data) else { continue };
            if announcement.url.is_empty() || announcement.url == self.mine.lock().url {
                continue;
            }
            let is_newcomer =
                self.received.lock().insert(announcement.url.clone(), (Instant::now(), announcement)).is_none();
            if is_newcomer {
                let _ = self.broadcast().await;
            }
        }
        *self.listening.lock().await = None;
    }
}
