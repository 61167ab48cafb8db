//! An attached feed, as [`crate::broker::attach`] drives it.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use forebay_core::event::{Event, EventId};
use forebay_core::feed::{DeadLetter, Found, SeekTo};
use forebay_core::ledger::Loss;
use forebay_core::repair::{LetterKey, Repair};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::buffer::FetchBuffer;
use super::dead_letters::DeadLetterTopic;
use super::fetcher::{Fetcher, keep_committing};
use super::group::Group;
use super::journal::Journal;
use super::offsets::OffsetSet;
use super::progress::{DEAD_LETTERS, Delta, Progress};
use super::seek;
use crate::broker::{AttachedSource, BrokerChange, Handle, Received, Source, Totals};
use crate::kafka::log::{Log, TopicInfo};
use crate::kafka::record::RecordAddress;
use crate::repair::as_letter;
use crate::{Error, Finished, Lease, LetterPage, LetterQuery, RepairStep, Result, clock};

/// Any unfinished event may take a range of offsets in the progress, which is in memory and in each snapshot.
const UNACKED_MAX: u64 = 1_000_000;
/// Redriven letters read from their topic at a time.
const REDRIVEN_BATCH: usize = 5000;
/// How far the backlog may be from what the journal says of it before an idle settlement corrects that.
const ESTIMATE_EVERY: Duration = Duration::from_secs(2);
/// How long attaching waits to learn the age of the backlog, so that the first status has it.
const FIRST_FETCH_WAIT: Duration = Duration::from_secs(1);

fn handle(partition: i32, offset: i64) -> Handle {
    let mut handle = Handle::default();
    let _ = write!(handle, "{partition}:{offset}");
    handle
}

fn parse_handle(handle: &str) -> Result<(i32, i64)> {
    let parts = handle.split_once(':').and_then(|(partition, offset)| partition.parse().ok().zip(offset.parse().ok()));
    parts.ok_or_else(|| Error::Invalid(format!("{handle:?} was never handed over by this feed")))
}

pub(super) struct KafkaSource {
    log: Arc<Log>,
    progress: Progress,
    journal: Journal,
    letters: DeadLetterTopic,
    fetcher: Arc<Fetcher>,
    /// Redriven letters not yet handed over: those still to read, and those read.
    to_redrive: OffsetSet,
    redriving: VecDeque<(i64, DeadLetter)>,
    /// The offsets of the letters that the next settlement counts.
    kept: OffsetSet,
    /// Events handed over and unfinished.
    open: u64,
    saved_at: Instant,
    commits: watch::Sender<Vec<(i32, i64)>>,
    committing: JoinHandle<()>,
    _fetching: AbortOnDropHandle<Option<()>>,
}

impl KafkaSource {
    pub async fn start(
        log: Arc<Log>,
        info: &TopicInfo,
        (progress, journal, letters, group): (Progress, Journal, DeadLetterTopic, Group),
        lease: Option<Arc<dyn Lease>>,
    ) -> Result<AttachedSource> {
        let buffer = FetchBuffer::new(log.clone(), &progress, info);
        let (sender, lag) = watch::channel(buffer.lag());
        let (commits, to_commit) = watch::channel(progress.commits());
        let (incarnation, buffer) = (progress.incarnation, Mutex::new(buffer));
        let fetcher = Arc::new(Fetcher { log: log.clone(), group: group.clone(), incarnation, buffer, lag: sender });
        let fetching = log.cluster.closed.clone().run_until_cancelled_owned(fetcher.clone().run());
        let mut source = Self {
            to_redrive: progress.redriven.clone(),
            redriving: VecDeque::new(),
            kept: OffsetSet::default(),
            open: 0,
            saved_at: Instant::now(),
            committing: tokio::spawn(keep_committing(group, to_commit, lease)),
            _fetching: AbortOnDropHandle::new(tokio::spawn(fetching)),
            log,
            progress,
            journal,
            letters,
            fetcher,
            commits,
        };
        // Counts what was deleted while the feed had no owner.
        source.save(&[], Vec::new(), true).await?;
        let mut news = lag.clone();
        let fetched = news.wait_for(|lag| lag.waiting == 0 || lag.oldest.is_some());
        let _ = tokio::time::timeout(FIRST_FETCH_WAIT, fetched).await;
        Ok(AttachedSource { source: Box::new(source), lag, unacked_max: UNACKED_MAX })
    }

    async fn save(&mut self, settlements: &[BrokerChange], losses: Vec<Loss>, save_backlog: bool) -> Result<()> {
        self.journal.check()?;
        let leaving = settlements.iter().filter(|settlement| !matches!(settlement, BrokerChange::Tried { .. })).count();
        self.open = self.open.saturating_sub(leaving as u64);
        let (empty, estimate, arrivals, failure) = {
            let mut buffer = self.fetcher.buffer.lock();
            let arrivals = buffer.take_arrivals(save_backlog);
            (std::mem::take(&mut buffer.empty), buffer.estimate(self.open), arrivals, buffer.failure.clone())
        };
        let backlog_changed = (save_backlog || failure.is_some()) && estimate.backlog != self.progress.estimate.backlog;
        let has_news = backlog_changed || arrivals.is_some() || !empty.offsets.is_empty();
        if !settlements.is_empty() || !losses.is_empty() || has_news {
            let has_losses = !losses.is_empty() || !empty.losses.is_empty();
            let mut totals = Totals { tally: self.progress.totals.tally, ..Totals::default() };
            if has_losses {
                totals.losses = self.progress.totals.losses.clone();
            }
            totals.settle(settlements, losses);
            empty.losses.into_iter().for_each(|loss| totals.lose(loss));
            let (tally, losses) = (totals.tally, has_losses.then_some(totals.losses));
            let delta = Delta { finished: empty.offsets, tally, losses, estimate, arrivals, ..Delta::default() };
            self.save_delta(delta, settlements).await?;
        }
        failure.map_or(Ok(()), Err)
    }

    async fn save_delta(&mut self, mut delta: Delta, settlements: &[BrokerChange]) -> Result<()> {
        for settlement in settlements {
            let (BrokerChange::Tried { handle, .. }
            | BrokerChange::Finished { handle, .. }
            | BrokerChange::Dead { handle, .. }) = settlement;
            let (partition, offset) = parse_handle(handle)?;
            match settlement {
                BrokerChange::Tried { tries, .. } => delta.tried.push((partition, offset, tries.clone())),
                _ => delta.finished.entry(partition).or_default().insert(offset..offset + 1),
            }
        }
        delta.dead_lettered = std::mem::take(&mut self.kept);
        let spent_letters = delta.finished.get(&DEAD_LETTERS).map(OffsetSet::span);
        self.journal.advance(&mut self.progress, delta).await?;
        self.announce_saved();
        if let Some(spent) = spent_letters.filter(|_| self.progress.redriven.is_empty()) {
            self.trim_letters(spent.end).await;
        }
        Ok(())
    }

    fn announce_saved(&mut self) {
        self.saved_at = Instant::now();
        let commits = self.progress.commits();
        if *self.commits.borrow() != commits {
            self.fetcher.update(|buffer| buffer.note_commits(&commits));
            self.commits.send_replace(commits);
        }
    }

    /// Deletes the records before the first letter that is still dead or redriven; if there is none, before `end`.
    async fn trim_letters(&self, end: i64) {
        let counting = [&self.progress.dead, &self.progress.redriven].into_iter().filter(|letters| !letters.is_empty());
        self.letters.trim(counting.map(|letters| letters.span().start).min().unwrap_or(end)).await;
    }

    /// Takes these letters out of the dead ones, and gives those that were there.
    fn remove_dead(&mut self, keys: &[LetterKey]) -> OffsetSet {
        let mut removed = OffsetSet::default();
        let offsets = keys.iter().filter_map(|LetterKey(offset, _)| i64::try_from(*offset).ok());
        offsets
            .filter(|offset| self.progress.dead.contains(*offset))
            .for_each(|offset| removed.insert(offset..offset + 1));
        self.progress.dead.subtract(&removed);
        removed
    }

    /// Until a snapshot names them, these records count for nothing.
    async fn append_copies(&mut self, events: &[Arc<Event>]) -> Result<OffsetSet> {
        let letters: Vec<_> = events.iter().map(as_letter).collect();
        let mut offsets = OffsetSet::default();
        for offset in self.letters.append(&letters.iter().collect::<Vec<_>>()).await? {
            offset.map(|offset| offsets.insert(offset..offset + 1))?;
        }
        Ok(offsets)
    }

    /// A topic that was made again would give new letters the offsets of those that it has lost.
    async fn check_letters(&self) -> Result<()> {
        let end = self.progress.dead.span().end.max(self.progress.redriven.span().end);
        if end > 0 && self.letters.watermarks().await?.end < end { Err(self.letters_deleted()) } else { Ok(()) }
    }

    /// The next attachment counts them as lost.
    fn letters_deleted(&self) -> Error {
        Error::Unavailable(format!("dead letters of {} were deleted at Kafka", self.log.name))
    }

    async fn move_to(&mut self, to: SeekTo, is_back: bool) -> Result<()> {
        let info = self.log.measure().await?;
        let offsets = seek::offsets(&self.log, &info, &to).await?;
        // What the broker has deleted is lost, not skipped.
        self.fetcher.update(|buffer| buffer.observe(Some(&info)));
        self.save(&[], Vec::new(), false).await?;
        if is_back {
            self.progress.seek_back(&offsets);
        } else {
            self.progress.seek(&to, &offsets, info.config.may_compact());
        }
        self.journal.snapshot(&self.progress).await?;
        self.announce_saved();
        // The buffer was filled from the old position, so the feed must be attached afresh.
        self.journal.seal();
        Ok(())
    }

    async fn read_redriven(&mut self) -> Result<()> {
        if self.redriving.is_empty() && !self.to_redrive.is_empty() {
            let page = self.letters.read(self.to_redrive.clone(), LetterQuery::first(REDRIVEN_BATCH)).await?;
            self.redriving =
                page.letters.into_iter().map(|stored| (stored.key.0.cast_signed(), stored.letter)).collect();
            let end = self.redriving.back().map_or(i64::MAX, |(offset, _)| offset + 1);
            if self.to_redrive.remove(0..end) != self.redriving.len() as u64 {
                return Err(self.letters_deleted());
            }
        }
        Ok(())
    }

    async fn letter(&self, among: &OffsetSet, id: &str) -> Result<Option<DeadLetter>> {
        let query = LetterQuery { ids: Some(Arc::new([id.into()].into())), ..LetterQuery::first(1) };
        Ok(self.letters.read(among.clone(), query).await?.letters.pop().map(|stored| stored.letter))
    }
}

#[async_trait]
impl Source for KafkaSource {
    /// Until the journal names them, these records count for nothing.
    async fn keep_letters(&mut self, letters: &[&DeadLetter]) -> Result<Vec<(usize, Error)>> {
        self.journal.check()?;
        let was_open = self.letters.is_open();
        let appended = match self.letters.open().await {
            Ok(_) => {
                if !was_open {
                    self.check_letters().await?;
                }
                self.letters.append(letters).await
            }
            Err(error) => Err(error),
        };
        let mut refused = Vec::new();
        for (index, offset) in appended.unwrap_or_else(|error| vec![Err(error); letters.len()]).into_iter().enumerate()
        {
            match offset {
                Ok(offset) => self.kept.insert(offset..offset + 1),
                Err(error) => refused.push((index, error)),
            }
        }
        Ok(refused)
    }

    async fn settle(&mut self, settlements: Vec<BrokerChange>, losses: Vec<Loss>) -> Result<()> {
        self.save(&settlements, losses, self.saved_at.elapsed() > ESTIMATE_EVERY).await
    }

    async fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Received>> {
        self.journal.check()?;
        self.read_redriven().await?;
        let (progress, redriving) = (&self.progress, &mut self.redriving);
        let received = |partition, offset, event: Arc<Event>| Received {
            handle: handle(partition, offset),
            event,
            tries: progress.tries.get(partition, offset),
            redriven_at: (partition == DEAD_LETTERS).then_some(progress.redriven_at),
        };
        let (mut taken, mut bytes) = (Vec::new(), 0);
        self.fetcher.update(|buffer| {
            let was_full = !buffer.has_room();
            while taken.len() < max && bytes < max_bytes {
                let next = if let Some((offset, letter)) = redriving.pop_front() {
                    buffer.redriven.0 -= 1;
                    received(DEAD_LETTERS, offset, letter.event)
                } else if let Some((offset, event)) = buffer.pop() {
                    received(event.partition as i32, offset, event)
                } else {
                    break;
                };
                bytes += next.event.size();
                taken.push(next);
            }
            if was_full {
                self.fetcher.group.arrivals.notify_one();
            }
        });
        self.open += taken.len() as u64;
        Ok(taken)
    }

    fn totals(&self) -> &Totals {
        &self.progress.totals
    }

    async fn find(&mut self, id: &str) -> Result<Found> {
        let Some(RecordAddress { incarnation, partition, offset }) = RecordAddress::parse(id) else {
            return Ok(Found::Unknown);
        };
        if let Some(letter) = self.letter(&self.progress.dead, id).await? {
            return Ok(Found::Dead(Box::new(letter)));
        }
        if let Some(letter) = self.letter(&self.progress.redriven, id).await? {
            return Ok(Found::Unread { published_at: letter.event.published_at });
        }
        if incarnation != self.progress.incarnation
            || self.progress.began.get(&partition).is_some_and(|began| offset < *began)
        {
            return Ok(Found::Unknown);
        }
        if self.progress.finished.get(&partition).is_some_and(|finished| finished.contains(offset)) {
            return Ok(Found::Finished(None));
        }
        let event = self.log.event(&*self.log.measure().await?, id).await?;
        Ok(event.map_or(Found::Unknown, |event| Found::Unread { published_at: event.published_at }))
    }

    async fn seek(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, false).await
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, true).await
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        self.letters.read(self.progress.dead.clone(), query).await
    }

    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>> {
        let has_passed =
            |id: &&EventId| RecordAddress::parse(id).is_some_and(|address| self.progress.has_passed(address));
        let mut finished: HashMap<_, _> = ids.iter().filter(has_passed).map(|id| (id.clone(), Finished::Yes)).collect();
        if !finished.is_empty() {
            let mut copies = self.progress.dead.clone();
            copies.add(&self.progress.redriven);
            for (offset, id) in self.letters.find(copies, finished.keys().cloned().collect()).await? {
                if self.progress.redriven.contains(offset) {
                    finished.remove(&id);
                } else {
                    finished.entry(id).and_modify(|finished| *finished = Finished::AsDeadLetter);
                }
            }
        }
        Ok(ids.iter().map(|id| finished.get(id).copied().unwrap_or(Finished::No)).collect())
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.progress.repairs.as_slice().into()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        self.journal.check()?;
        let (mut added, mut purged) = (OffsetSet::default(), OffsetSet::default());
        match step {
            RepairStep::None => {}
            RepairStep::Redrive(keys) => {
                added = self.remove_dead(&keys);
                self.progress.totals.redrive(added.len());
            }
            RepairStep::Replace(key, event) if !self.remove_dead(&[key]).is_empty() => {
                added = self.append_copies(&[event]).await?;
                self.progress.totals.redrive(1);
            }
            RepairStep::Replace(..) => {}
            RepairStep::Purge(keys) => {
                purged = self.remove_dead(&keys);
                self.progress.totals.purge(purged.len());
            }
            RepairStep::Replay(events) => added = self.append_copies(&events).await?,
        }
        if !added.is_empty() {
            self.progress.redriven.add(&added);
            self.progress.redriven_at = clock::now();
            self.progress.estimate.backlog += added.len();
        }
        if let Some(repairs) = repairs {
            self.progress.repairs = repairs.to_vec();
        }
        self.journal.snapshot(&self.progress).await?;
        self.to_redrive.add(&added);
        self.fetcher.update(|buffer| buffer.redriven = (buffer.redriven.0 + added.len(), self.progress.redriven_at));
        if !purged.is_empty() {
            self.trim_letters(purged.span().end).await;
        }
        Ok(added.len() + purged.len())
    }

    async fn close(mut self: Box<Self>) {
        let save_and_commit = async {
            let _ = self.save(&[], Vec::new(), true).await;
            let Self { commits, committing, .. } = *self;
            drop(commits);
            let _ = committing.await;
        };
        // Every settlement is durable already.
        let _ = tokio::time::timeout(Duration::from_secs(3), save_and_commit).await;
    }
}
