//! A topic: one stream, and with `key_index` one more for each key.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::TopicState;
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::settings::Durability;
use forebay_core::time::Timestamp;
use serde_json::json;
use tokio_util::sync::DropGuard;

use super::connection::from_json;
use super::entry::Entry;
use super::group::Group;
use super::ids::{self, EntryId, Naming, Suffix};
use super::server::Server;
use super::source::RedisSource;
use super::watch::Streams;
use super::{publish, scripts};
use crate::{Attached, Browse, Error, FeedSpec, PAGE_BYTES_MAX, Page, Result, Topic, TopicSpec, broker, clock};

pub struct RedisTopic {
    streams: Arc<Streams>,
    /// The watch runs for as long as the topic or any of its sources is there.
    watching: Arc<DropGuard>,
}

impl RedisTopic {
    pub async fn open(server: Arc<Server>, name: &str, spec: TopicSpec) -> Result<Self> {
        let streams = Arc::new(Streams::new(server, name, spec));
        streams.ensure().await?;
        let watching = streams.server.closing.child_token();
        let topic = Self { streams, watching: Arc::new(watching.clone().drop_guard()) };
        topic.refresh().await?;
        tokio::spawn(watching.run_until_cancelled_owned(topic.streams.clone().watch()));
        Ok(topic)
    }

    async fn refresh(&self) -> Result<()> {
        if self.streams.spec().settings.durability == Some(Durability::Disk) {
            self.streams.server.durability.verified_shortfall().await?;
        }
        self.streams.survey().await
    }
}

#[async_trait]
impl Topic for RedisTopic {
    fn state(&self) -> TopicState {
        self.streams.state()
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        let (topic, now) = (&self.streams.topic, &self.streams.spec().settings);
        if spec.settings.partitions < now.partitions {
            let partitions = now.partitions;
            return Err(Error::Invalid(format!(
                "the topic {topic} has {partitions} partitions, and they never shrink"
            )));
        }
        if spec.settings.broker_name != now.broker_name {
            return Err(Error::Invalid(format!("the broker_name of the topic {topic} cannot change while it is open")));
        }
        self.streams.set_spec(spec);
        Ok(())
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        publish::append(&self.streams, &events).await
    }

    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        let (after, after_suffix) = match &from {
            Browse::After(id) => {
                ids::parse(id).ok_or_else(|| Error::Invalid(format!("{id:?} is not an event's id")))?
            }
            _ => (EntryId::default(), Suffix::BASE),
        };
        let request = json!({
            "suffixes": self.streams.list().await?, "backward": from == Browse::Last,
            "after": after, "after_suffix": after_suffix, "limit": limit.max(1), "max_bytes": PAGE_BYTES_MAX,
        });
        let call = scripts::call(&scripts::BROWSE, &self.streams.keys, request);
        let (naming, mut listed): (String, Vec<(String, Entry)>) = self.streams.server.feeds.run(&call).await?;
        let (naming, spec): (Naming, _) = (from_json(&naming)?, self.streams.spec());
        if from == Browse::Last {
            listed.reverse();
        }
        let events = listed.into_iter().map(|(suffix, entry)| {
            Arc::new(entry.into_event(&naming, &Suffix::from_script(&suffix), &spec.settings, clock::now()))
        });
        let mut items: Vec<_> = events.collect();
        // With a limit of 0, the newest event still says where to follow the topic from.
        if limit == 0 && from != Browse::Last {
            items.clear();
        }
        let next = items.last().map_or_else(|| after_suffix.plain_id(after), |event| event.id.clone());
        items.truncate(limit);
        Ok(Page { items, next: Some(next.into()) })
    }

    async fn cursor_at(&self, time: Timestamp) -> Result<String> {
        let before = EntryId::at(time).time.checked_sub(1);
        Ok(before.map_or_else(EntryId::default, |time| EntryId { time, sequence: u64::MAX }).to_string())
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>> {
        Ok(self.streams.event(id).await?.map(Arc::new))
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        let source = RedisSource::attach(self.streams.clone(), self.watching.clone(), spec).await?;
        broker::attach(&self.streams.server.scratch, source).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        Group::new(&self.streams, &spec).create_subscription(&self.streams, &spec, &self.streams.list().await?).await
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        let group = Group::new(&self.streams, &spec);
        let call = group.call(&scripts::DELETE_SUBSCRIPTION, json!({ "subscription": spec.subscription }));
        // A survey finds the group again if another subscription has it.
        self.streams.recovery.remove_group(&group.name);
        self.streams.server.feeds.run(&call).await
    }

    async fn delete(&self) -> Result<()> {
        let request = json!({ "has_keys": self.streams.spec().settings.key_index.is_some() });
        self.streams.server.feeds.run(&scripts::call(&scripts::DELETE, &self.streams.keys, request)).await
    }
}
