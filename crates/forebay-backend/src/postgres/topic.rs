//! A topic in PostgreSQL.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::{Drift, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::feed::{Extent, LogPosition, Reads, Seq};
use forebay_core::settings::{Durability, TopicSettings};
use forebay_core::time::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::DropGuard;

use super::database::signed;
use super::durability::Standby;
use super::feed::together::{self, Groups};
use super::feed::{self, record};
use super::log::{Head, HeadLock, Log, Reader, head};
use super::shared::Shared;
use super::writer::Writer;
use crate::broker::check_lease;
use crate::{
    Attached, Browse, Error, FeedSpec, LogSlice, PAGE_BYTES_MAX, Page, PassOver, Result, StoredFeed, Topic, TopicSpec,
};

pub struct PostgresTopic {
    pub shared: Arc<Shared>,
    pub writer: Writer,
    pub log: Arc<Log>,
    pub groups: Groups,
    pub _running: Arc<DropGuard>,
}

impl PostgresTopic {
    /// A topic that has more partitions than `spec` says keeps them, and shows the difference as drift.
    pub async fn open(&self, spec: TopicSpec) -> Result<()> {
        let head = self.reader().await?.head;
        if !head.exists && !spec.create {
            return Err(Error::TopicMissing(self.log.name.clone()));
        }
        self.apply(head, spec.settings, true).await
    }

    async fn reader(&self) -> Result<Reader<'_>> {
        Reader::latest(&self.shared.database, &self.log).await
    }

    async fn apply(&self, seen: Head, settings: TopicSettings, create: bool) -> Result<()> {
        if if seen.exists { seen.partitions < settings.partitions } else { create } {
            let (transaction, name) = (self.shared.database.begin().await?, self.log.name.as_str());
            for (_, mut locked) in head::lock(&transaction, &[name], HeadLock::Append, |_| Head::default()).await? {
                let head = &mut locked.head;
                head.partitions = settings.partitions.max(if head.exists { head.partitions } else { 1 });
                head.exists |= create;
                head::save(&transaction, name, head).await?;
            }
            transaction.commit().await?;
            self.reader().await?;
        }
        self.log.set_settings(settings);
        Ok(())
    }

    fn drift(&self, head: &Head, settings: &TopicSettings) -> Vec<Drift> {
        let drift = |key: &str, ours: &dyn ToString, theirs: &dyn ToString| Drift {
            key: key.into(),
            ours: ours.to_string(),
            theirs: theirs.to_string(),
        };
        let has_more = head.exists && head.partitions > settings.partitions.max(1);
        let is_unreplicated = settings.durability == Some(Durability::Replicated)
            && self.shared.safety.lock().is_some_and(|safety| safety.standby == Standby::NotConfigured);
        let partitions = has_more.then(|| drift("partitions", &settings.partitions, &head.partitions));
        partitions.into_iter().chain(is_unreplicated.then(|| drift("durability", &"replicated", &"disk"))).collect()
    }
}

async fn slice(reader: &Reader<'_>, from: LogPosition, max: usize) -> Result<LogSlice> {
    let Head { first, end, .. } = reader.head;
    let start = if from.seq < first.seq { first } else { from };
    Ok(LogSlice { start, events: reader.read(start.seq..end.seq, max, Reads::BYTES_MAX).await?.events })
}

/// The first event of a page.
async fn start_of(reader: &Reader<'_>, from: &Browse, limit: usize) -> Result<Seq> {
    let Head { first, end, .. } = reader.head;
    let start = match from {
        Browse::FromStart => first.seq,
        // If they do not all fit, the oldest are left out.
        Browse::Last => {
            end.seq.saturating_sub(limit as u64).max(reader.first_within(PAGE_BYTES_MAX).await?.min(end.seq - 1))
        }
        Browse::After(after) => match reader.seqs_of(&[after]).await?.pop().flatten().or_else(|| after.parse().ok()) {
            Some(seq) => seq.saturating_add(1),
            None => return Err(Error::Invalid("`after` must be an event's id or a page's `next`".into())),
        },
    };
    Ok(start.min(end.seq).max(first.seq))
}

#[async_trait]
impl Topic for PostgresTopic {
    fn state(&self) -> TopicState {
        let (head, settings) = (self.log.head(), self.log.settings().unwrap_or_default());
        let published = head.end.seq.saturating_sub(head.origin);
        TopicState {
            partitions: head.partitions,
            retention: settings.retention,
            published,
            events: head.events(),
            bytes: head.bytes(),
            last_published_at: (published > 0).then_some(head.last_at),
            drift: self.drift(&head, &settings),
            ..TopicState::default()
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        let (head, wanted) = (self.reader().await?.head, spec.settings.partitions);
        if head.exists
            && wanted < head.partitions
            && self.log.settings().is_none_or(|before| before.partitions != wanted)
        {
            let (name, has) = (&self.log.name, head.partitions);
            return Err(Error::Invalid(format!(
                "the topic {name} has {has} partitions, and cannot shrink to {wanted}"
            )));
        }
        self.apply(head, spec.settings, false).await
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        self.writer.append(&self.log.name, events).await
    }

    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        let reader = self.reader().await?;
        let read =
            reader.read(start_of(&reader, &from, limit).await?..reader.head.end.seq, limit, PAGE_BYTES_MAX).await?;
        Ok(Page { items: read.events, next: Some((read.next - 1).to_string()) })
    }

    async fn cursor_at(&self, time: Timestamp) -> Result<String> {
        Ok(self.reader().await?.first_at_or_after(time).await?.saturating_sub(1).to_string())
    }

    async fn scan(&self, from: Browse, key: Option<&str>, limit: usize) -> Result<Page<Arc<Event>>> {
        let Some(key) = key else { return self.browse(from, limit).await.map(Page::ended_if_empty) };
        let reader = self.reader().await?;
        let (items, next) = reader.search(key, start_of(&reader, &from, limit).await?, limit).await?;
        Ok(Page { items, next: (next < reader.head.end.seq).then(|| (next - 1).to_string()) })
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>> {
        Ok(self.reader().await?.look_up(id).await?.map(|(_, event)| Arc::new(event)))
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        feed::attach(self.shared.clone(), self.log.clone(), &self.groups, spec).await
    }

    async fn create_subscription(&self, spec: FeedSpec) -> Result<()> {
        self.groups.create(&self.shared.database, &self.log, spec).await
    }

    async fn delete_subscription(&self, spec: FeedSpec) -> Result<()> {
        check_lease(spec.lease.as_deref())?;
        let transaction = self.shared.database.begin().await?;
        record::delete(&transaction, &spec.subscription, Some(&self.log.name)).await?;
        record::check_epoch(&transaction, &spec.subscription, spec.lease.map(|lease| signed(lease.epoch()))).await?;
        transaction.commit().await
    }

    async fn delete(&self) -> Result<()> {
        let transaction = self.shared.database.begin().await?;
        let positioner = feed::positioner(&transaction, &self.log, HeadLock::Trim).await?;
        positioner.lose_all_backlogs().await?;
        let Reader { head: before, run, .. } = positioner.reader;
        let (first, origin, deletions) = (before.end, before.end.seq, before.deletions + 1);
        let mut head = Head { exists: false, deletions, origin, first, first_at: None, ..before };
        head::save(&transaction, &self.log.name, &mut head).await?;
        transaction.commit().await?;
        self.log.observe(run, head);
        Ok(())
    }

    fn extent(&self) -> Option<watch::Receiver<Extent>> {
        Some(self.log.subscribe())
    }

    async fn read(&self, from: LogPosition, max: usize) -> Result<LogSlice> {
        let (run, head) = self.log.seen();
        let error = match slice(&Reader { sql: &self.shared.database, log: &self.log, head, run }, from, max).await {
            Ok(slice) => return Ok(slice),
            Err(error) => error,
        };
        // Another server may have trimmed the log. In another run, `from` means nothing.
        let latest = self.reader().await?;
        if latest.run == run && latest.head.first != head.first { slice(&latest, from, max).await } else { Err(error) }
    }

    async fn stored_feeds(&self, subscriptions: &[&str]) -> Result<Vec<Option<StoredFeed>>> {
        together::describe(&self.shared.database, &self.log.name, subscriptions).await
    }

    async fn pass_over(&self, feeds: Vec<PassOver>) -> Result<()> {
        together::pass_over(&self.shared.database, &self.log, &feeds).await
    }
}
