//! Which servers share the broker, and what each owns: every server tells all the others, through one exchange.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Consumer};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Broker;
use super::layout::{self, Kind};
use super::link::{Answer, call};
use super::message::Outgoing;
use super::publish::Route;
use crate::{Peer, Result};

const EXCHANGE: &str = "forebay.servers";
const VERSION: u32 = 1;
const ALIVE_TIME: Duration = Duration::from_secs(10);
/// For this long, a server's word that it owns a subscription is taken without asking the broker.
const TRUST_TIME: Duration = Duration::from_secs(3);
/// How long a newcomer listens for the others' answers.
const GREETING_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Notice {
    version: u32,
    url: String,
    subscriptions: Vec<String>,
    owns: BTreeSet<String>,
}

pub struct Roster {
    broker: Arc<Broker>,
    /// Its `url` is empty until the first announcement.
    mine: Mutex<Notice>,
    heard: Mutex<HashMap<String, (Instant, Notice)>>,
    listening: tokio::sync::Mutex<Option<Channel>>,
}

impl Roster {
    pub fn new(broker: Arc<Broker>) -> Self {
        let mine = Mutex::new(Notice { version: VERSION, ..Notice::default() });
        Self { broker, mine, heard: Mutex::default(), listening: Default::default() }
    }

    pub async fn announce(self: &Arc<Self>, me: &str, subscriptions: &[String]) -> Result<Vec<Peer>> {
        {
            let mut mine = self.mine.lock();
            (mine.url, mine.subscriptions) = (me.into(), subscriptions.to_vec());
        }
        let greet = async {
            let is_newcomer = self.listen().await?;
            self.tell().await.map(|()| is_newcomer)
        };
        if call(greet).await? {
            tokio::time::sleep(GREETING_TIME).await;
        }
        let mut heard = self.heard.lock();
        heard.retain(|url, (at, _)| at.elapsed() < ALIVE_TIME && url != me);
        let peer = |notice: &Notice| Peer { url: notice.url.clone(), subscriptions: notice.subscriptions.clone() };
        let mut peers: Vec<Peer> = heard.values().map(|(_, notice)| peer(notice)).collect();
        peers.push(Peer { url: me.into(), subscriptions: subscriptions.to_vec() });
        peers.sort_by(|a, b| a.url.cmp(&b.url));
        Ok(peers)
    }

    /// The other server that has just said that it owns the subscription.
    pub fn owner(&self, subscription: &str) -> Option<String> {
        let heard = self.heard.lock();
        let owners =
            heard.values().filter(|(at, notice)| at.elapsed() < TRUST_TIME && notice.owns.contains(subscription));
        owners.max_by_key(|(at, _)| *at).map(|(_, notice)| notice.url.clone())
    }

    pub fn own(self: &Arc<Self>, subscription: &str) {
        self.mine.lock().owns.insert(subscription.into());
        let roster = self.clone();
        self.broker.spawn(async move { _ = roster.tell().await });
    }

    /// If the others cannot be told, they stop believing the last notice soon.
    pub async fn disown(&self, subscription: &str) {
        if self.mine.lock().owns.remove(subscription) {
            let _ = self.tell().await;
        }
    }

    /// During an alarm nobody can be told anything, and subscriptions must go on.
    async fn tell(&self) -> Answer<()> {
        let notice = self.mine.lock().clone();
        if notice.url.is_empty() {
            return Ok(());
        }
        let body = serde_json::to_vec(&notice).unwrap_or_default().into();
        let message = Outgoing { routing_key: ShortString::default(), body, properties: BasicProperties::default() };
        let (publisher, exchange) = (&self.broker.publisher, EXCHANGE.into());
        tokio::select! {
            biased;
            () = publisher.link.blocked() => Ok(()),
            told = publisher.publish(Route::Exchange(&exchange), vec![message]) => told.map(drop),
        }
    }

    /// Says whether it has only now begun to listen.
    async fn listen(self: &Arc<Self>) -> Answer<bool> {
        let mut listening = self.listening.lock().await;
        if listening.as_ref().is_some_and(|channel| channel.status().connected()) {
            return Ok(false);
        }
        let (link, exchange) = (&self.broker.consuming, EXCHANGE.into());
        let queue = layout::name("server", &[&format!("{:016x}", fastrand::u64(..))]);
        let channel = link.channel().await?;
        let temporary = QueueDeclareOptions { exclusive: true, auto_delete: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(queue.clone(), temporary, Kind::Classic.arguments()).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..BasicConsumeOptions::default() };
        let consumer = channel.basic_consume(queue.clone(), "forebay".into(), no_ack, Default::default()).await?;
        layout::declare_exchange(link, &exchange).await?;
        layout::bind(link, &queue, &exchange).await?;
        self.broker.spawn(self.clone().hear(consumer));
        *listening = Some(channel);
        Ok(true)
    }

    async fn hear(self: Arc<Self>, mut consumer: Consumer) {
        while let Some(Ok(delivery)) = consumer.next().await {
            let Ok(notice) = serde_json::from_slice::<Notice>(&delivery.data) else { continue };
            if notice.url.is_empty() || notice.url == self.mine.lock().url {
                continue;
            }
            let is_newcomer = self.heard.lock().insert(notice.url.clone(), (Instant::now(), notice)).is_none();
            if is_newcomer {
                let _ = self.tell().await;
            }
        }
        *self.listening.lock().await = None;
    }
}
