//! A topic of the embedded store.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::{Drift, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::feed::{Extent, LogPosition, Reads, Seq};
use forebay_core::settings::Durability;
use forebay_core::time::Timestamp;
use tokio::sync::watch;

use super::append::append;
use super::feed::{self, LoadAsStored};
use super::feed_tables::{position, record, unattached};
use super::log::{Head, Log, LogRead, LogSettings, Reader, key_index, seq_of};
use super::open_store::OpenStore;
use super::writer::{JobCost, Transaction};
use crate::grouped::Grouped;
use crate::sqlite::disk_full;
use crate::{
    Attached, Browse, Error, FeedSpec, LogSlice, PAGE_BYTES_MAX, Page, PassOver, Result, StoredFeed, Topic, TopicSpec,
};

pub struct EmbeddedTopic {
    store: Arc<OpenStore>,
    log: Arc<Log>,
    loads: Grouped<LoadAsStored>,
}

impl EmbeddedTopic {
    /// A topic that has more partitions than `spec` says keeps them, and shows the difference as drift.
    pub async fn open(store: Arc<OpenStore>, name: &str, spec: TopicSpec) -> Result<Self> {
        store.check_usable()?;
        let settings = log_settings(&spec)?;
        let log = {
            let mut logs = store.shared.logs.lock();
            match logs.get(name) {
                Some(log) if spec.create || log.head().exists => Arc::clone(log),
                None if spec.create => {
                    let id = store.shared.next_log_id();
                    Arc::clone(logs.entry(name.into()).or_insert(Log::empty(id, name.into())))
                }
                _ => return Err(Error::TopicMissing(name.into())),
            }
        };
        let topic = Self { store, log, loads: Grouped::default() };
        topic.apply(settings, true).await?;
        Ok(topic)
    }

    async fn apply(&self, settings: LogSettings, create: bool) -> Result<()> {
        let (head, log) = (self.log.head(), Arc::clone(&self.log));
        if if head.exists { head.partitions < settings.partitions } else { create } {
            let grow = move |transaction: &mut Transaction<'_>| {
                let staged = transaction.log(&log);
                let kept = if staged.head.exists { staged.head.partitions } else { 1 };
                staged.head.exists |= create;
                staged.set_partitions(settings.partitions.max(kept))
            };
            self.store.writer.write(JobCost::SYNCED, grow).await?;
        }
        self.log.set_settings(settings);
        Ok(())
    }
}

fn log_settings(spec: &TopicSpec) -> Result<LogSettings> {
    if spec.settings.durability == Some(Durability::Replicated) {
        let why = "the embedded store cannot give durability \"replicated\"; PostgreSQL, Kafka and RabbitMQ can";
        return Err(Error::Unsupported(why.into()));
    }
    Ok(LogSettings::from(&spec.settings))
}

/// The first event of a page.
fn start_of(reader: &mut Reader<'_>, from: &Browse, limit: usize) -> Result<Seq> {
    let Head { first, end, .. } = reader.head;
    let start = match from {
        Browse::FromStart => first.seq,
        // If they do not all fit, the oldest are left out.
        Browse::Last => end.seq.saturating_sub(limit as u64).max(reader.first_within(PAGE_BYTES_MAX)?.min(end.seq - 1)),
        Browse::After(after) => seq_of(after)
            .ok_or_else(|| Error::Invalid("`after` must be an event's id or a page's `next`".into()))?
            .saturating_add(1),
    };
    Ok(start.clamp(first.seq, end.seq))
}

#[async_trait]
impl Topic for EmbeddedTopic {
    fn state(&self) -> TopicState {
        let (head, settings) = (self.log.head(), self.log.settings());
        let published = head.end.seq - head.origin;
        let drift = (head.exists && head.partitions > settings.partitions.max(1)).then(|| Drift {
            key: "partitions".into(),
            ours: settings.partitions.to_string(),
            theirs: head.partitions.to_string(),
        });
        TopicState {
            partitions: head.partitions,
            retention: settings.retention,
            published,
            events: head.events(),
            bytes: head.bytes(),
            last_published_at: (published > 0).then_some(head.last_at - head.last_offset),
            drift: drift.into_iter().collect(),
            ..TopicState::default()
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        let (settings, head) = (log_settings(&spec)?, self.log.head());
        if head.exists && settings.partitions < head.partitions && settings.partitions != self.log.settings().partitions
        {
            let (name, has, wanted) = (&self.log.name, head.partitions, settings.partitions);
            return Err(Error::Invalid(format!(
                "the topic {name} has {has} partitions, and cannot shrink to {wanted}"
            )));
        }
        self.apply(settings, false).await
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        if self.store.shared.disk_space.is_full() {
            return Err(disk_full());
        }
        append(&self.store.writer, &self.log, events).await
    }

    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        let log = Arc::clone(&self.log);
        let browse = self.store.readers.read(move |db, shared| {
            let mut reader = log.snapshot(db, &shared.cache)?;
            let mut log_read =
                LogRead::new(start_of(&mut reader, &from, limit)?..reader.head.end.seq, limit, PAGE_BYTES_MAX);
            log_read.fill(&mut reader)?;
            let next =
                log_read.events.last().map_or_else(|| (log_read.next - 1).to_string(), |last| last.id.to_string());
            Ok(Page { items: log_read.events, next: Some(next) })
        });
        browse.await
    }

    async fn cursor_at(&self, time: Timestamp) -> Result<String> {
        let log = Arc::clone(&self.log);
        let first = self.store.readers.read(move |db, shared| log.snapshot(db, &shared.cache)?.first_at_or_after(time));
        Ok(first.await?.saturating_sub(1).to_string())
    }

    async fn scan(&self, from: Browse, key: Option<&str>, limit: usize) -> Result<Page<Arc<Event>>> {
        let Some(key) = key.map(str::to_owned) else { return self.browse(from, limit).await.map(Page::ended_if_empty) };
        let log = Arc::clone(&self.log);
        let search = self.store.readers.read(move |db, shared| {
            let mut reader = log.snapshot(db, &shared.cache)?.bypassing_cache();
            let start = start_of(&mut reader, &from, limit)?;
            let is_full = |events, bytes| events >= limit || bytes >= PAGE_BYTES_MAX;
            let (items, next) = key_index::search(&mut reader, log.id, &key, start, is_full)?;
            Ok(Page { items, next: (next < reader.head.end.seq).then(|| (next - 1).to_string()) })
        });
        search.await
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>> {
        let (log, id) = (Arc::clone(&self.log), id.to_owned());
        let found = self.store.readers.read(move |db, shared| log.snapshot(db, &shared.cache)?.look_up(&id)).await?;
        Ok(found.map(|(_, event)| Arc::new(event)))
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        feed::attach(Arc::clone(&self.store), Arc::clone(&self.log), &self.loads, spec).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        let log = Arc::clone(&self.log);
        self.store
            .writer
            .write(JobCost::SYNCED, move |transaction| position::load_or_create(transaction, &log, &spec).map(drop))
            .await
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        let log = Arc::clone(&self.log);
        let delete = move |transaction: &mut Transaction<'_>| record::delete(transaction, &log, &spec.subscription);
        self.store.writer.write(JobCost::SYNCED, delete).await
    }

    async fn delete(&self) -> Result<()> {
        let log = Arc::clone(&self.log);
        let delete = move |transaction: &mut Transaction<'_>| {
            position::lose_all_backlogs(transaction, &log)?;
            let staged = transaction.log(&log);
            staged.trim_to(staged.head.end.seq)?;
            (staged.head.exists, staged.head.origin) = (false, staged.head.end.seq);
            Ok(())
        };
        self.store.writer.write(JobCost::SYNCED, delete).await
    }

    fn extent(&self) -> Option<watch::Receiver<Extent>> {
        Some(self.log.extent.subscribe())
    }

    async fn read(&self, from: LogPosition, max: usize) -> Result<LogSlice> {
        self.store.check_usable()?;
        let (first, end) = (self.log.head().first, self.log.extent.borrow().readable);
        let start_from = move |first: LogPosition| if from.seq < first.seq { first } else { from };
        let read_from = move |start: LogPosition| LogRead::new(start.seq..end, max, Reads::BYTES_MAX);
        let (start, shared) = (start_from(first), &self.store.shared);
        let mut cached = read_from(start);
        cached.fill_from_cache(&self.log, &shared.cache).inspect_err(|error| shared.report_error(error))?;
        if cached.is_complete() {
            return Ok(LogSlice { start, events: cached.events });
        }
        let log = Arc::clone(&self.log);
        // No feed need be keeping these events, so only the snapshot can say where the log starts.
        let stored = self.store.readers.read(move |db, shared| {
            let mut reader = log.snapshot(db, &shared.cache)?;
            let start = start_from(reader.head.first);
            let mut read = read_from(start);
            read.fill(&mut reader).map(|()| LogSlice { start, events: read.events })
        });
        stored.await
    }

    async fn stored_feeds(&self, subscriptions: &[&str]) -> Result<Vec<Option<StoredFeed>>> {
        let (log, names) = (Arc::clone(&self.log), Vec::from_iter(subscriptions.iter().map(|name| name.to_string())));
        self.store.readers.read(move |db, _| unattached::describe(db, &log, &names)).await
    }

    async fn pass_over(&self, feeds: Vec<PassOver>) -> Result<()> {
        // If a power cut undoes it, the events are passed over again.
        let (cost, log) = (JobCost { sync: false, bytes: feeds.len() * 512 }, Arc::clone(&self.log));
        self.store.writer.write(cost, move |transaction| unattached::pass_over(transaction, &log, &feeds)).await
    }
}
