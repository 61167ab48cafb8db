//! A topic of the embedded store.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::diagnosis::{Drift, TopicState};
use forebay_core::event::{Event, NewEvent, Published};
use forebay_core::settings::Durability;

use super::feed;
use super::log::{Head, Log, Rules, Slice, seq_of};
use super::running::Running;
use super::writer::{Cost, Transaction};
use crate::sqlite::disk_full;
use crate::{Attached, Browse, Error, FeedSpec, PAGE_BYTES_MAX, Page, Result, Topic, TopicSpec};

pub struct EmbeddedTopic {
    store: Arc<Running>,
    log: Arc<Log>,
}

impl EmbeddedTopic {
    /// A topic that has more partitions than `spec` says keeps them, and shows the difference as drift.
    pub async fn open(store: Arc<Running>, name: &str, spec: TopicSpec) -> Result<Self> {
        store.check_usable()?;
        let rules = rules_of(&spec)?;
        let log = {
            let mut logs = store.shared.logs.lock();
            match logs.get(name) {
                Some(log) if spec.create || log.head().exists => Arc::clone(log),
                None if spec.create => {
                    let id = store.shared.next_log_id();
                    Arc::clone(logs.entry(name.into()).or_insert(Log::unborn(id, name.into())))
                }
                _ => return Err(Error::TopicMissing(name.into())),
            }
        };
        let topic = Self { store, log };
        topic.apply(rules, true).await?;
        Ok(topic)
    }

    async fn apply(&self, rules: Rules, create: bool) -> Result<()> {
        let (head, log) = (self.log.head(), Arc::clone(&self.log));
        if if head.exists { head.partitions < rules.partitions } else { create } {
            let grow = move |transaction: &mut Transaction<'_>| {
                let staged = transaction.log(&log);
                let kept = if staged.head.exists { staged.head.partitions } else { 1 };
                staged.head.exists |= create;
                staged.set_partitions(rules.partitions.max(kept))
            };
            self.store.writer.write(Cost::SYNCED, grow).await?;
        }
        self.log.set_rules(rules);
        Ok(())
    }
}

fn rules_of(spec: &TopicSpec) -> Result<Rules> {
    if spec.settings.durability == Some(Durability::Replicated) {
        let why = "the embedded store cannot give durability \"replicated\"; Kafka and RabbitMQ can";
        return Err(Error::Unsupported(why.into()));
    }
    Ok(Rules::from(&spec.settings))
}

/// About what an event takes on disk.
fn stored_size(event: &NewEvent) -> usize {
    let attributes: usize = event.attributes.iter().map(|(name, value)| name.len() + value.len() + 4).sum();
    let keys = event.key.as_ref().map_or(0, |key| key.len())
        + event.idempotency_key.as_ref().map_or(0, |key| 3 * key.len() + 64);
    event.body.len() + attributes + keys + event.content_type.as_ref().map_or(0, |text| text.len()) + 16
}

#[async_trait]
impl Topic for EmbeddedTopic {
    fn state(&self) -> TopicState {
        let (head, rules) = (self.log.head(), self.log.rules());
        let published = head.end.seq - head.origin;
        let drift = (head.exists && head.partitions > rules.partitions.max(1)).then(|| Drift {
            key: "partitions".into(),
            ours: rules.partitions.to_string(),
            theirs: head.partitions.to_string(),
        });
        TopicState {
            partitions: head.partitions,
            retention: rules.retention,
            published,
            events: head.events(),
            bytes: head.bytes(),
            last_published_at: (published > 0).then_some(head.last_at),
            drift: drift.into_iter().collect(),
            missing: false,
        }
    }

    async fn configure(&self, spec: TopicSpec) -> Result<()> {
        let (rules, head) = (rules_of(&spec)?, self.log.head());
        if head.exists && rules.partitions < head.partitions && rules.partitions != self.log.rules().partitions {
            let (name, has, wanted) = (&self.log.name, head.partitions, rules.partitions);
            return Err(Error::Invalid(format!(
                "the topic {name} has {has} partitions, and cannot shrink to {wanted}"
            )));
        }
        self.apply(rules, false).await
    }

    async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        if self.store.shared.room.is_full() {
            return Err(disk_full());
        }
        let cost = Cost { sync: !self.log.rules().unsynced, bytes: events.iter().map(stored_size).sum() };
        let log = Arc::clone(&self.log);
        // A refusal is the job's output, not its failure, which would undo the rest of the commit.
        let append = move |transaction: &mut Transaction<'_>| {
            if !transaction.log(&log).head.exists {
                return Ok(Err(Error::NotFound(format!("the topic {} has been deleted", log.name))));
            }
            if let Err(full) = transaction.admit(cost.bytes) {
                return Ok(Err(full));
            }
            let staged = transaction.log(&log);
            events.iter().map(|event| staged.append(event)).collect::<Result<_>>().map(Ok)
        };
        self.store.writer.write(cost, append).await?
    }

    async fn browse(&self, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        let log = Arc::clone(&self.log);
        let browse = self.store.readers.read(move |db, shared| {
            let mut reader = log.snapshot(db, &shared.cache)?;
            let Head { first, end, .. } = reader.head;
            let start = match from {
                Browse::FromStart => first.seq,
                Browse::Last => end.seq.saturating_sub(limit as u64),
                Browse::After(after) => seq_of(&after)
                    .ok_or_else(|| Error::Invalid("`after` must be an event's id or a page's `next`".into()))?
                    .saturating_add(1),
            };
            let mut slice = Slice::new(start.clamp(first.seq, end.seq)..end.seq, limit, PAGE_BYTES_MAX);
            slice.fill(&mut reader)?;
            let next = slice.events.last().map_or_else(|| (slice.next - 1).to_string(), |last| last.id.to_string());
            Ok(Page { items: slice.events, next: Some(next) })
        });
        browse.await
    }

    async fn event(&self, id: &str) -> Result<Option<Arc<Event>>> {
        let (log, id) = (Arc::clone(&self.log), id.to_owned());
        let found = self.store.readers.read(move |db, shared| log.snapshot(db, &shared.cache)?.look_up(&id)).await?;
        Ok(found.map(|(_, event)| Arc::new(event)))
    }

    async fn attach(&self, spec: FeedSpec) -> Result<Attached> {
        feed::attach(Arc::clone(&self.store), Arc::clone(&self.log), spec).await
    }

    async fn enrol(&self, spec: FeedSpec) -> Result<()> {
        let log = Arc::clone(&self.log);
        self.store.writer.write(Cost::SYNCED, move |transaction| feed::enrol(transaction, &log, &spec).map(drop)).await
    }

    async fn forget(&self, spec: FeedSpec) -> Result<()> {
        let log = Arc::clone(&self.log);
        let forget = move |transaction: &mut Transaction<'_>| feed::forget(transaction, &log, &spec.subscription);
        self.store.writer.write(Cost::SYNCED, forget).await
    }

    async fn delete(&self) -> Result<()> {
        let log = Arc::clone(&self.log);
        let delete = move |transaction: &mut Transaction<'_>| {
            feed::lose_all_backlogs(transaction, &log)?;
            let staged = transaction.log(&log);
            staged.trim_to(staged.head.end.seq)?;
            (staged.head.exists, staged.head.origin) = (false, staged.head.end.seq);
            Ok(())
        };
        self.store.writer.write(Cost::SYNCED, delete).await
    }
}
