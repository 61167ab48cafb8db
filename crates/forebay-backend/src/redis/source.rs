//! One subscription's reads and acks on one topic. Settling also reads ahead, so a busy exchange is one round trip.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;
use compact_str::format_compact;
use forebay_core::event::EventId;
use forebay_core::feed::{Found, SeekTo};
use forebay_core::ledger::Loss;
use forebay_core::repair::{LetterKey, Repair};
use redis::{FromRedisValue, Script, ScriptInvocation};
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::sync::DropGuard;

use super::connection::from_json;
use super::entry::{self, Entry};
use super::group::Group;
use super::ids::{self, EntryId, Naming, Suffix};
use super::lag::{LagTracker, LocalLag};
use super::recovery::Remembered;
use super::watch::Streams;
use super::{adjustments, scripts};
use crate::broker::{AttachedSource, BrokerChange, Received, Source, Totals, check_lease};
use crate::repair::{as_letter, repairs_to_json};
use crate::{Error, FeedSpec, Finished, Lease, LetterPage, LetterQuery, PAGE_BYTES_MAX, RepairStep, Result, clock};

/// The events that one call reads, at least and at most.
const READ_EVENTS: std::ops::RangeInclusive<usize> = 256..=2048;
const READ_BYTES: u64 = 1024 * 1024;
/// Starts the handle of a redriven letter; any other handle is its entry's plain id.
const REDRIVEN: char = 'r';
/// So that Redis's other clients never wait long.
const LETTERS_PER_CALL: usize = 1000;

/// The suffix of a stream (none for redriven letters), some of its entries packed, and their tries if they may have any.
type Batch = (Option<String>, Vec<u8>, Vec<Option<String>>);

/// What `create_subscription.lua` tells an owner: the totals, repairs and naming; the streams in which it has progress;
/// the numbers of copies and of dead letters; the revision; and whether Redis has lost data, ever and just now.
type StoredState = (Option<String>, Option<String>, String, Vec<String>, u64, u64, u64, bool, bool);

pub struct RedisSource {
    streams: Arc<Streams>,
    /// Keeps the topic's watch running.
    _watching: Arc<DropGuard>,
    group: Group,
    lease: Option<Arc<dyn Lease>>,
    naming: Naming,
    tracker: Arc<LagTracker>,
    totals: Totals,
    totals_are_saved: bool,
    /// As Redis last confirmed them.
    confirmed_totals: Totals,
    revision: u64,
    /// Unfinished redriven and replayed events, read or not.
    copies: u64,
    /// Whether to remember its ledger when it is dropped: from attaching until it is closed in good order.
    is_remembered: bool,
    has_failed: bool,
    buffer: VecDeque<Received>,
    buffered_bytes: u64,
    /// How many events the last `take` asked for.
    last_take_max: usize,
    taken: u64,
    taken_bytes: u64,
    redriven_unread: u64,
    redriven_after: EntryId,
    repairs: Arc<[Repair]>,
}

impl RedisSource {
    pub async fn attach(streams: Arc<Streams>, watching: Arc<DropGuard>, spec: FeedSpec) -> Result<AttachedSource> {
        check_lease(spec.lease.as_deref())?;
        let (group, mut suffixes) = (Group::owned(&streams, &spec), streams.list().await?);
        let (totals, repairs, naming, known, copies, letters, revision, has_gap, has_just_lost): StoredState =
            group.create_subscription(&streams, &spec, &suffixes).await?;
        streams.recovery.forget_ledger(&group.name);
        if has_just_lost {
            streams.server.continuity.report_loss();
        }
        suffixes.extend(known.iter().map(|suffix| Suffix::from_script(suffix)));
        let mut source = Self {
            streams: streams.clone(),
            _watching: watching,
            group,
            lease: spec.lease,
            naming: from_json(&naming)?,
            tracker: Arc::new(LagTracker::new(suffixes, streams.server.feeds.generation(), has_gap)),
            totals: totals.as_deref().map(from_json).transpose()?.unwrap_or_default(),
            totals_are_saved: true,
            confirmed_totals: Totals::default(),
            revision,
            copies,
            is_remembered: false,
            has_failed: false,
            buffer: VecDeque::new(),
            buffered_bytes: 0,
            last_take_max: 0,
            taken: 0,
            taken_bytes: 0,
            redriven_unread: copies,
            redriven_after: EntryId::default(),
            repairs: repairs.as_deref().map(from_json::<Vec<Repair>>).transpose()?.unwrap_or_default().into(),
        };
        while source.tracker.needs_check() {
            source.exchange(&[], 0).await?;
        }
        if has_gap && source.totals.tally.dead != letters {
            adjustments::recount_letters(&mut source.totals, &streams.topic, letters);
            source.totals_are_saved = false;
            source.exchange(&[], 0).await?;
        }
        source.is_remembered = true;
        streams.follow(&source.tracker);
        Ok(AttachedSource { lag: source.tracker.subscribe(), source: Box::new(source), unacked_max: u64::MAX })
    }

    /// A call of a script that checks the lease and saves the totals.
    fn fenced(&self, script: &'static Script, mut request: Value) -> Result<ScriptInvocation<'static>> {
        check_lease(self.lease.as_deref())?;
        if !self.totals_are_saved {
            request["totals"] = json!(json!(self.totals).to_string());
        }
        request["revision"] = self.revision.into();
        Ok(self.group.call(script, request))
    }

    async fn run_fenced<T: FromRedisValue>(&mut self, call: &ScriptInvocation<'_>) -> Result<T> {
        self.has_failed = true;
        let answer = self.run(call).await?;
        (self.has_failed, self.revision) = (false, self.revision + 1);
        Ok(answer)
    }

    async fn run<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> Result<T> {
        let connection = &self.streams.server.feeds;
        // A server that has restarted may have forgotten what it handed over, and would hand it over again.
        if connection.generation() != self.tracker.generation {
            return Err(Error::Unavailable("the connection to Redis was lost".into()));
        }
        connection.run(call).await
    }

    fn apply_adjustments(&mut self, adjustments: &[String]) -> Result<()> {
        self.totals_are_saved = adjustments.is_empty();
        for adjustment in adjustments {
            adjustments::apply(&mut self.totals, &self.streams.topic, &self.naming, adjustment)?;
        }
        self.confirmed_totals.clone_from(&self.totals);
        Ok(())
    }

    fn local_lag(&self) -> LocalLag {
        let since = |received: &Received| received.redriven_at.unwrap_or(received.event.published_at);
        let read = self.taken + self.buffer.len() as u64;
        LocalLag {
            events: self.buffer.len() as u64 + self.redriven_unread,
            oldest: self.buffer.front().map(since),
            mean_size: (self.taken_bytes + self.buffered_bytes) / read.max(1),
        }
    }

    /// How many events to read, so that a `take` of `max` need not wait for Redis.
    fn events_to_read(&self, max: usize, max_bytes: u64) -> usize {
        let has_unread = self.redriven_unread > 0 || self.tracker.has_unread();
        let has_room = self.buffer.len() < max && self.buffered_bytes < max_bytes;
        if has_unread && has_room { max.clamp(*READ_EVENTS.start(), *READ_EVENTS.end()) } else { 0 }
    }

    async fn exchange(&mut self, settlements: &[BrokerChange], read: usize) -> Result<()> {
        let queries = self.tracker.queries(read as u64);
        let settled = Settled::new(settlements);
        let mut request = json!(settled);
        request["streams"] = json!(queries);
        (request["max"], request["max_bytes"]) = (read.into(), READ_BYTES.into());
        request["redriven_after"] = json!((self.redriven_unread > 0).then_some(self.redriven_after));
        let mut call = self.fenced(&scripts::EXCHANGE, request)?;
        for settlement in settlements {
            if let BrokerChange::Dead { letter, .. } = settlement {
                call.arg(letter.event.id.as_str()).arg(entry::letter_field(letter)).arg(&letter.event.body[..]);
            }
        }
        let (progress_by_stream, batches, adjustments, naming, is_outdated): (
            String,
            Vec<Batch>,
            Vec<String>,
            String,
            bool,
        ) = self.run_fenced(&call).await?;
        if is_outdated {
            // The script has counted what there was to count.
            self.is_remembered = false;
            let topic = &self.streams.topic;
            return Err(Error::Unavailable(format!("a stream or group of the topic {topic} was deleted or moved")));
        }
        // The losses are of entries from before any change of the tag.
        self.apply_adjustments(&adjustments)?;
        self.naming = from_json(&naming)?;
        self.copies = self.copies.saturating_sub(settled.finished_copies.len() as u64);
        for (suffix, entries) in &settled.finished {
            self.tracker.finish(&Suffix::from_script(suffix), entries.len() as u64);
        }
        // Redriven letters are read first, so if none came, someone has deleted them.
        if read > 0 && batches.first().is_none_or(|(suffix, _, _)| suffix.is_some()) {
            self.redriven_unread = 0;
        }
        batches.into_iter().try_for_each(|batch| self.receive(batch))?;
        self.tracker.report(&queries, &from_json::<HashMap<_, _>>(&progress_by_stream)?, self.local_lag());
        Ok(())
    }

    fn receive(&mut self, (suffix, entries, tries): Batch) -> Result<()> {
        let (spec, now, mut tries) = (self.streams.spec(), clock::now(), tries.into_iter());
        let suffix = suffix.as_deref().map(Suffix::from_script);
        let unreadable = || Error::Unavailable("Redis packed entries in a form that Forebay cannot read".into());
        for entry in entry::unpack(&entries).ok_or_else(unreadable)? {
            let tries = tries.next().flatten().as_deref().map(from_json).transpose()?;
            let received = if let Some(suffix) = &suffix {
                let handle = suffix.plain_id(entry.id);
                let event = Arc::new(entry.into_event(&self.naming, suffix, &spec.settings, now));
                Received { handle, event, tries, redriven_at: None }
            } else {
                (self.redriven_after, self.redriven_unread) = (entry.id, self.redriven_unread.saturating_sub(1));
                let (handle, redriven_at) = (format_compact!("{REDRIVEN}{}", entry.id), entry.id.published_at(now));
                Received { handle, event: entry.into_letter()?.event, tries, redriven_at: Some(redriven_at.min(now)) }
            };
            self.buffered_bytes += received.event.size();
            self.buffer.push_back(received);
        }
        Ok(())
    }

    async fn move_to(&mut self, to: SeekTo, is_back: bool) -> Result<()> {
        let streams = self.streams.clone();
        let missing = || Error::NotFound(format!("the topic {} has no such event", streams.topic));
        let (to, event) = match to {
            SeekTo::Earliest => (Some(EntryId::default()), None),
            SeekTo::Latest => (None, None),
            SeekTo::Time(time) => (Some(EntryId::at(time)), None),
            SeekTo::Id(id) => {
                let (entry, suffix) = streams.event(&id).await?.and_then(|_| ids::parse(&id)).ok_or_else(missing)?;
                (Some(entry), Some(suffix))
            }
            _ => return Err(Error::Unsupported("Redis cannot seek to such a place".into())),
        };
        let request = json!({ "to": to, "event": event, "back": is_back, "suffixes": self.streams.list().await? });
        let call = self.fenced(&scripts::SEEK, request)?;
        if self.run_fenced(&call).await? { Ok(()) } else { Err(missing()) }
    }
}

impl Drop for RedisSource {
    fn drop(&mut self) {
        if self.is_remembered {
            let (totals, streams) = (json!(self.confirmed_totals).to_string(), self.tracker.unfinished_streams());
            let ledger = Remembered { revision: self.revision, totals, copies: self.copies, streams };
            self.streams.recovery.remember_ledger(&self.group.name, ledger);
        }
    }
}

fn entry_id(&LetterKey(time, sequence): &LetterKey) -> EntryId {
    EntryId { time, sequence }
}

/// Settlements as `exchange.lua` takes them, but for their letters.
#[derive(Default, Serialize)]
struct Settled<'a> {
    tried: Vec<String>,
    untried: Vec<&'a str>,
    /// Entries' ids, by suffix.
    finished: BTreeMap<&'a str, Vec<&'a str>>,
    finished_copies: Vec<&'a str>,
}

impl<'a> Settled<'a> {
    fn new(settlements: &'a [BrokerChange]) -> Self {
        let mut settled = Self::default();
        for settlement in settlements {
            match settlement {
                BrokerChange::Tried { handle, tries, .. } => {
                    settled.tried.extend([handle.to_string(), json!(tries).to_string()]);
                }
                BrokerChange::Finished { handle, tried, .. } | BrokerChange::Dead { handle, tried, .. } => {
                    settled.untried.extend(tried.then_some(handle.as_str()));
                    match (handle.strip_prefix(REDRIVEN), ids::split(handle)) {
                        (Some(copy), _) => settled.finished_copies.push(copy),
                        (None, (entry, suffix)) => settled.finished.entry(suffix).or_default().push(entry),
                    }
                }
            }
        }
        settled
    }
}

#[async_trait]
impl Source for RedisSource {
    async fn settle(&mut self, settlements: Vec<BrokerChange>, losses: Vec<Loss>) -> Result<()> {
        if settlements.is_empty() && losses.is_empty() && !self.tracker.needs_check() {
            return check_lease(self.lease.as_deref());
        }
        self.totals_are_saved &= settlements.is_empty() && losses.is_empty();
        self.totals.settle(&settlements, losses);
        let read = if settlements.is_empty() { 0 } else { self.events_to_read(self.last_take_max, READ_BYTES) };
        self.exchange(&settlements, read).await
    }

    async fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Received>> {
        self.last_take_max = max;
        loop {
            let read = self.events_to_read(max, max_bytes);
            if read == 0 {
                break;
            }
            let before = self.buffer.len();
            self.exchange(&[], read).await?;
            // A call may only have counted losses; but one that caught up must not chase a live producer.
            if !self.buffer.is_empty() && self.buffer.len() - before < read {
                break;
            }
        }
        let (mut taken, mut bytes) = (Vec::with_capacity(max.min(self.buffer.len())), 0);
        while taken.len() < max && bytes < max_bytes {
            let Some(received) = self.buffer.pop_front() else { break };
            bytes += received.event.size();
            taken.push(received);
        }
        self.buffered_bytes -= bytes;
        self.taken_bytes += bytes;
        self.taken += taken.len() as u64;
        self.tracker.set_local_lag(self.local_lag());
        Ok(taken)
    }

    fn totals(&self) -> &Totals {
        &self.totals
    }

    async fn find(&mut self, id: &str) -> Result<Found> {
        if let Some(received) = self.buffer.iter().find(|received| received.event.id == id) {
            return Ok(Found::Unread { published_at: received.event.published_at });
        }
        let Some((entry, suffix)) = ids::parse(id) else { return Ok(Found::Unknown) };
        let call = self.group.call(&scripts::FIND, json!({ "id": id, "entry": entry, "suffix": suffix }));
        let (state, letter): (String, Option<Entry>) = self.run(&call).await?;
        Ok(match (state.as_str(), letter) {
            (_, Some(letter)) => Found::Dead(Box::new(letter.into_letter()?)),
            ("unread", _) if self.streams.locate(id).await?.is_some() => {
                Found::Unread { published_at: entry.published() }
            }
            ("finished", _) => Found::Finished(None),
            _ => Found::Unknown,
        })
    }

    async fn seek(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, false).await
    }

    async fn seek_back(&mut self, to: SeekTo) -> Result<()> {
        self.move_to(to, true).await
    }

    async fn dead_letters(&mut self, query: LetterQuery) -> Result<LetterPage> {
        let ids = query.ids.as_ref().map(|ids| ids.iter().filter(|id| ids::parse(id).is_some()).collect::<Vec<_>>());
        // No id can follow the greatest, and Redis refuses to look.
        let after = query.after.unwrap_or_default().min(LetterKey(u64::MAX, 0));
        let request = json!({
            "after": entry_id(&after), "ids": ids, "limit": query.limit.min(LETTERS_PER_CALL), "max_bytes": PAGE_BYTES_MAX,
        });
        let (entries, has_more): (Vec<Entry>, bool) = self.run(&self.group.call(&scripts::LETTERS, request)).await?;
        let read = |entry: Entry| {
            let key = LetterKey(entry.id.time, entry.id.sequence);
            entry.into_letter().map(|letter| query.take(key, letter)).transpose()
        };
        Ok(LetterPage { letters: entries.into_iter().filter_map(read).collect::<Result<_>>()?, has_more })
    }

    async fn finished(&mut self, ids: Vec<EventId>) -> Result<Vec<Finished>> {
        // No entry has the least id, so none is finished.
        let parsed = ids.iter().map(|id| (id, ids::parse(id).unwrap_or_default()));
        let events: Vec<_> = parsed.map(|(id, (entry, suffix))| (id, entry, suffix)).collect();
        let answers: Vec<usize> = self.run(&self.group.call(&scripts::FINISHED, json!({ "events": events }))).await?;
        Ok(answers
            .into_iter()
            .map(|answer| [Finished::No, Finished::AsDeadLetter, Finished::Yes][answer.min(2)])
            .collect())
    }

    fn repairs(&self) -> Arc<[Repair]> {
        self.repairs.clone()
    }

    async fn repair(&mut self, step: RepairStep, repairs: Option<Arc<[Repair]>>) -> Result<u64> {
        let kind = if matches!(step, RepairStep::Purge(_)) { "purged" } else { "redriven" };
        let (keys, events) = match step {
            RepairStep::None => (None, Vec::new()),
            RepairStep::Redrive(keys) | RepairStep::Purge(keys) => (Some(keys), Vec::new()),
            RepairStep::Replace(key, event) => (Some(vec![key]), vec![event]),
            RepairStep::Replay(events) => (None, events),
        };
        let keys = keys.map(|keys| keys.iter().map(entry_id).collect::<Vec<_>>());
        let stored = repairs.as_deref().map(repairs_to_json).transpose()?;
        let mut call = self.fenced(&scripts::REPAIR, json!({ "kind": kind, "keys": keys, "repairs": stored }))?;
        for event in &events {
            call.arg(event.id.as_str()).arg(entry::letter_field(&as_letter(event))).arg(&event.body[..]);
        }
        let (count, adjustments): (u64, Vec<String>) = self.run_fenced(&call).await?;
        self.apply_adjustments(&adjustments)?;
        self.repairs = repairs.unwrap_or_else(|| self.repairs.clone());
        if kind == "redriven" {
            self.redriven_unread += count;
            self.copies += count;
            self.tracker.set_local_lag(self.local_lag());
        }
        Ok(count)
    }

    /// Nothing holds up the next owner, which claims whatever is pending.
    async fn close(mut self: Box<Self>) {
        self.is_remembered &= self.has_failed;
    }
}
