//! One subscription on its queue: settling events, and keeping the totals and attempts in a journal.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use compact_str::ToCompactString;
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{DeadLetter, Found, SeekTo, Tries};
use forebay_core::ledger::{Loss, LossReason};
use forebay_core::repair::{LetterKey, Repair};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::activity::Activity;
use super::ages::Ages;
use super::connection::AmqpResult;
use super::dead_letters::DeadLetterQueue;
use super::ids::{GivenIds, IdChanges};
use super::journal::Journal;
use super::layout::{FeedQueues, Marker};
use super::message::{self, Arrival, Incoming};
use super::reader::{QueueReader, ReaderOptions};
use super::scan::Scan;
use super::shared::Shared;
use super::state::{JournalEntry, SavedState};
use super::window::PrefetchWindow;
use super::{consumer_task, layout};
use crate::broker::{AttachedSource, BrokerChange, Received, Source, Totals};
use crate::{Error, Finished, LetterPage, LetterQuery, RepairStep, Result, clock};

/// The journal is compacted once it has this many more records than there are events with tries.
const RECORDS_MAX: usize = 1000;
const TRIES_PER_RECORD: usize = 200;
const IDS_PER_RECORD: usize = 2000;
/// This many given ids put off compacting by one record, so that writing them all afresh stays a small share.
const IDS_PER_EXTRA_RECORD: usize = 20;
/// By then an event that has not come back never will: someone else consumed it.
const INHERITANCE_TIME: Duration = Duration::from_secs(60);

pub struct RabbitSource {
    broker: Arc<Shared>,
    topic: String,
    reader: Arc<QueueReader>,
    consumer_task: Option<JoinHandle<()>>,
    letters: DeadLetterQueue,
    journal: Journal,
    /// The journal lacks changes, as after an alarm, so the next write is of the whole state.
    behind: bool,
    totals: Totals,
    /// As of the latest record.
    backlog: u64,
    ages: Ages,
    ids: GivenIds,
    /// Of events that have been handed over, by delivery tag.
    tries: HashMap<u64, (EventId, Tries)>,
    /// Of events that have yet to come back from an earlier owner.
    inherited: HashMap<EventId, Tries>,
    repairs: Arc<[Repair]>,
    repairs_unsaved: bool,
    attached: Instant,
    is_closing: bool,
    activity: Arc<Activity>,
}

impl RabbitSource {
    /// `attach_lock` is held until the broker has this source's events back. The journal `is_new` if nobody had made it.
    pub async fn open(
        broker: Arc<Shared>,
        topic: &str,
        queues: FeedQueues,
        is_new: bool,
        options: ReaderOptions,
        attach_lock: OwnedMutexGuard<()>,
        activity: Arc<Activity>,
    ) -> Result<(AttachedSource, Arc<QueueReader>)> {
        let mut journal = Journal::new(broker.clone(), queues.journal);
        let SavedState { mut totals, backlog, ages, tries, ids, has_ids, repairs, inexact, limited } =
            SavedState::of(journal.read::<JournalEntry>().await?);
        let mut dead = Scan::count(&broker.consuming, &queues.dead).await?;
        if dead < totals.tally.dead {
            dead = Scan::count_once_released(&broker.consuming, &queues.dead).await?;
        }
        // Letters that someone else removed stay in the ledger.
        totals.tally.discarded += totals.tally.dead.saturating_sub(dead);
        totals.tally.dead = dead;

        let reader = QueueReader::open(broker.clone(), options, ages).await?;
        let mut source = Self {
            letters: DeadLetterQueue::new(broker.clone(), queues.dead),
            broker,
            topic: topic.into(),
            reader: reader.clone(),
            consumer_task: None,
            journal,
            behind: false,
            totals,
            backlog,
            ages: Ages::default(),
            ids,
            tries: HashMap::new(),
            inherited: tries,
            repairs: repairs.into(),
            repairs_unsaved: false,
            attached: Instant::now(),
            is_closing: false,
            activity,
        };
        let unfinished = reader.inspect(PrefetchWindow::unfinished);
        source.ids.begin(source.totals.tally.total(), (!is_new && !has_ids).then_some(unfinished.max(backlog)));
        reader.update(|window| window.inexact = inexact || reader.options.facts.removes_messages());
        // The last owner was cut off, so the queue took back what it held.
        if limited && reader.options.facts.may_limit_deliveries() {
            reader.note_risk();
        }
        if let Some(queue_marker) = &queues.queue_marker {
            source.check_queue_identity(queue_marker).await?;
        }
        // Either the broker has removed events, or the journal lacks the latest acks.
        if !reader.options.shared && unfinished < source.backlog {
            reader.update(PrefetchWindow::make_inexact);
        }
        // Before any message is taken: one who may not write the journal would return them all, again and again.
        source.record_counts().await?;
        source.report();
        let running = consumer_task::run(reader.clone());
        source.consumer_task = Some(tokio::spawn(async move {
            running.await;
            drop(attach_lock);
        }));
        Ok((AttachedSource { lag: reader.lag(), source: Box::new(source), unacked_max: u64::MAX }, reader))
    }

    /// If the queue is not the one that the journal describes, counts that one's backlog as lost.
    async fn check_queue_identity(&mut self, queue_marker: &Marker) -> Result<()> {
        if self.backlog > 0 && !queue_marker.is_set(&self.broker.consuming).await? {
            self.reader.update(PrefetchWindow::forget_ages);
            self.count_queue_lost(self.backlog).await?;
        }
        Ok(queue_marker.tie_to(&self.broker.consuming, &self.reader.options.queue).await?)
    }

    /// The queue has been deleted, and `backlog` with it, but for the copies that are in another queue.
    async fn count_queue_lost(&mut self, backlog: u64) -> Result<()> {
        let copies = self.reader.inspect(PrefetchWindow::copies).min(backlog);
        if backlog == copies {
            return Ok(());
        }
        self.lose(backlog - copies);
        self.tries.clear();
        self.inherited.clear();
        (self.backlog, self.ages, self.behind) = (copies, Ages::default(), true);
        self.save(Vec::new(), true).await
    }

    fn report(&self) {
        self.activity.saw(self.totals.tally.total() + self.reader.inspect(PrefetchWindow::unfinished));
    }

    /// Events that the broker removed have no ids that Forebay could know.
    fn lose(&mut self, count: u64) {
        let (first_id, last_id) = Default::default();
        let (topic, reason) = (self.topic.clone(), LossReason::Trimmed);
        self.totals.lose(Loss { topic, reason, count, first_id, last_id, at: clock::now() });
    }

    async fn check(&mut self) -> Result<()> {
        let outcome = self.reader.check();
        self.explain(outcome).await
    }

    /// If the feed has failed because its queue was deleted, counts what went with it.
    async fn explain<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Err(error) = outcome else { return outcome };
        let queue = &self.reader.options.queue;
        if error == Error::Fenced || !matches!(layout::find_queue(&self.broker.consuming, queue).await, Ok(None)) {
            return Err(error);
        }
        let error = Error::Unavailable(format!("RabbitMQ's queue {queue} has been deleted"));
        self.count_queue_lost(self.reader.inspect(PrefetchWindow::unfinished)).await?;
        Err(error)
    }

    async fn compact(&mut self) -> AmqpResult<()> {
        let all = self.tries.values().map(|(id, tries)| (id, tries)).chain(&self.inherited);
        let all: Vec<_> = all.map(|(id, tries)| (id.clone(), Some(tries.clone()))).collect();
        let (totals, ages, flags) = (&self.totals, &self.ages, self.flags());
        let entry = |tries: &[_], ids| JournalEntry {
            totals: Cow::Borrowed(totals),
            ages: Cow::Borrowed(ages),
            tries: tries.to_vec(),
            ids: Some(ids),
            repairs: None,
            ..flags
        };
        let mut entries: Vec<_> =
            all.chunks(TRIES_PER_RECORD).map(|tries| entry(tries, IdChanges::default())).collect();
        entries.extend(self.ids.take_all(IDS_PER_RECORD).into_iter().map(|ids| entry(&[], ids)));
        if let Some(last) = entries.last_mut() {
            last.repairs = Some(Cow::Borrowed(&*self.repairs));
        }
        self.repairs_unsaved = false;
        self.journal.compact(&entries).await
    }

    /// The small values that every record has.
    fn flags(&self) -> JournalEntry<'static> {
        JournalEntry {
            backlog: self.backlog,
            inexact: self.reader.inspect(|window| window.inexact),
            limited: !self.is_closing && self.reader.options.facts.may_limit_deliveries(),
            ..JournalEntry::default()
        }
    }

    async fn write(&mut self, tries: Vec<(EventId, Option<Tries>)>, confirmed: bool) -> AmqpResult<()> {
        let is_settled = self.attached.elapsed() > INHERITANCE_TIME && self.reader.lag().borrow().waiting == 0;
        if is_settled {
            self.ids.forget_inherited();
        }
        let extra = self.tries.len() + self.inherited.len() + self.ids.count() / IDS_PER_EXTRA_RECORD;
        if self.behind || self.journal.length > RECORDS_MAX + extra {
            if is_settled {
                self.inherited.clear();
            }
            return self.compact().await;
        }
        for tries in tries.chunks(TRIES_PER_RECORD).chain(tries.is_empty().then_some(&[][..])) {
            let entry = JournalEntry {
                totals: Cow::Borrowed(&self.totals),
                ages: Cow::Borrowed(&self.ages),
                tries: tries.to_vec(),
                ids: Some(self.ids.take_unsaved()),
                repairs: take(&mut self.repairs_unsaved).then(|| Cow::Borrowed(&*self.repairs)),
                ..self.flags()
            };
            self.journal.write(&entry).await?;
        }
        if confirmed { self.journal.flush().await } else { Ok(()) }
    }

    /// Notes the backlog for the next record, less these events, which the totals have but the window still holds.
    fn note_finishing(&mut self, tags: &[u64]) {
        let (count, ids) = (tags.len() as u64, &mut self.ids);
        (self.backlog, self.ages) = self.reader.update(|window| {
            ids.finish(tags, |fingerprint| window.buffer.has_unnamed(fingerprint));
            window.saves_soon = ids.is_acking();
            (window.unfinished().saturating_sub(count), window.ages_after(count))
        });
    }

    fn hand_over(&mut self, mut message: Incoming) -> Received {
        self.ids.hand_over(&mut message);
        let Incoming { arrival, mut event } = message;
        event.arrived_at = Some(arrival.since).filter(|since| !arrival.is_redriven && *since > event.published_at);
        let tries = self.inherited.remove(&event.id);
        if let Some(tries) = &tries {
            self.tries.insert(arrival.tag, (event.id.clone(), tries.clone()));
        }
        // It is also a stamp for order, which stays ahead of a clock that was set back.
        let redriven_at = arrival.is_redriven.then(|| arrival.since.min(clock::now()));
        Received { handle: arrival.tag.to_compact_string(), event: Arc::new(event), tries, redriven_at }
    }

    async fn redrive(&mut self, keys: &[LetterKey], replacement: Option<&Event>) -> Result<u64> {
        // The record goes first, or a crash would leave the moved letters to be counted as discarded. After a crash or
        // an error, attaching counts those that are still there.
        let dead = self.totals.tally.dead;
        self.totals.redrive(keys.len() as u64);
        self.record_counts().await?;
        let before = self.reader.inspect(PrefetchWindow::unfinished);
        let count = self.letters.redrive(keys, replacement, &self.reader.options.queue).await?;
        self.reader.update(|window| window.expect(before + count));
        self.totals.tally.dead = dead.saturating_sub(count);
        Ok(count)
    }

    /// Saves the present totals and backlog, and waits for the broker to confirm them.
    async fn record_counts(&mut self) -> Result<()> {
        self.note_finishing(&[]);
        self.save(Vec::new(), true).await
    }

    /// During an alarm nothing can be written, and only finishing events can end it. So the journal catches up later.
    async fn save(&mut self, tries: Vec<(EventId, Option<Tries>)>, confirmed: bool) -> Result<()> {
        let broker = self.broker.clone();
        let written = tokio::select! {
            biased;
            () = broker.publisher.connections.blocked() => None,
            written = self.write(tries, confirmed) => Some(written),
        };
        self.behind = written.transpose()?.is_none();
        Ok(())
    }
}

fn tag(handle: &str) -> Result<u64> {
    handle.parse().map_err(|_| Error::Invalid(format!("{handle:?} is not a delivery tag")))
}

pub(super) fn unsupported<T>(capability: Capability) -> Result<T> {
    Err(Error::Unsupported(BackendKind::RabbitMq.refusal(capability)))
}

#[async_trait]
impl Source for RabbitSource {
    async fn keep_letters(&mut self, letters: &[&DeadLetter]) -> Result<Vec<(usize, Error)>> {
        self.check().await?;
        self.letters.append(letters).await
    }

    async fn settle(&mut self, settlements: Vec<BrokerChange>, losses: Vec<Loss>) -> Result<()> {
        self.check().await?;
        let (vanished, must_save) =
            self.reader.update(|window| (take(&mut window.vanished), take(&mut window.must_save)));
        if vanished > 0 {
            self.lose(vanished);
        } else if settlements.is_empty() && losses.is_empty() && !self.behind && !must_save {
            self.report();
            return Ok(());
        }
        let mut confirmed = vanished > 0 || !losses.is_empty();
        self.totals.settle(&settlements, losses);
        let (mut finished, mut changed) = (Vec::new(), Vec::new());
        for settlement in settlements {
            match settlement {
                BrokerChange::Tried { handle, id, tries } => {
                    confirmed = true;
                    changed.push((id.clone(), Some(tries.clone())));
                    self.tries.insert(tag(&handle)?, (id, tries));
                }
                BrokerChange::Finished { handle, .. } | BrokerChange::Dead { handle, .. } => {
                    finished.push(tag(&handle)?);
                    changed.extend(self.tries.remove(&tag(&handle)?).map(|(id, _)| (id, None)));
                }
            }
        }
        self.note_finishing(&finished);
        // The record goes first, so that a crash may count an event twice but never leaves one uncounted. Acks are
        // no more durable than an unconfirmed record, so only attempts and losses are worth waiting for.
        self.save(changed, confirmed).await?;
        let outcome = self.reader.finish(finished).await;
        self.explain(outcome).await?;
        self.report();
        Ok(())
    }

    async fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Received>> {
        let outcome = self.reader.take(max, max_bytes).await;
        let messages = self.explain(outcome).await?;
        let received: Vec<_> = messages.into_iter().map(|message| self.hand_over(message)).collect();
        self.activity.published_at(received.last().map(|last| last.event.arrival()));
        if self.ids.has_unsaved() {
            self.save(Vec::new(), false).await?;
        }
        Ok(received)
    }

    fn totals(&self) -> &Totals {
        &self.totals
    }

    async fn find(&mut self, id: &str) -> Result<Found> {
        let fingerprint = self.ids.awaited(id).unwrap_or_else(|| message::fingerprint(id));
        let is_it = |arrival: &&Arrival| arrival.fingerprint == fingerprint;
        let buffered = |window: &PrefetchWindow| window.buffer.peek().find(is_it).map(|arrival| arrival.since);
        if let Some(published_at) = self.reader.inspect(buffered) {
            return Ok(Found::Unread { published_at });
        }
        let letter = if self.totals.tally.dead > 0 { self.letters.find(id).await? } else { None };
        Ok(letter.map_or(Found::Unknown, |letter| Found::Dead(Box::new(letter))))
    }

    async fn seek(&mut self, _to: SeekTo) -> Result<()> {
        unsupported(Capability::Seek)
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        self.seek(to).await
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        self.letters.page(&query).await
    }

    async fn finished(&mut self, _ids: Vec<EventId>) -> Result<Vec<Finished>> {
        unsupported(Capability::Replay)
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.repairs.clone()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        self.check().await?;
        let count = match step {
            RepairStep::None => 0,
            RepairStep::Redrive(keys) => self.redrive(&keys, None).await?,
            RepairStep::Replace(key, event) => self.redrive(&[key], Some(&event)).await?,
            RepairStep::Purge(keys) => self.letters.purge(&keys).await.inspect(|count| self.totals.purge(*count))?,
            RepairStep::Replay(_) => return unsupported(Capability::Replay),
        };
        if let Some(repairs) = repairs {
            (self.repairs, self.repairs_unsaved) = (repairs, true);
        }
        self.record_counts().await?;
        Ok(count)
    }

    async fn close(mut self: Box<Self>) {
        self.is_closing = true;
        if self.reader.check().is_ok()
            && let Err(error) = self.record_counts().await
        {
            tracing::warn!(topic = self.topic, "the latest counts may not have been saved: {error}");
        }
        self.reader.stop.cancel();
        if let Some(consumer_task) = self.consumer_task.take() {
            let _ = consumer_task.await;
        }
    }
}

impl Drop for RabbitSource {
    fn drop(&mut self) {
        self.reader.stop.cancel();
    }
}
