//! One subscription's lag. Its own reads and the topic's watch both keep it up to date.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::ids::{EntryId, Suffix};
use super::stream_info::{STREAMS_PER_CALL, StreamInfo};
use crate::broker::Lag;

/// A subscription's progress in one stream, as `progress.lua` describes it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct StreamProgress {
    cursor: EntryId,
    position: u64,
    open: u64,
    stranded: u64,
    added: u64,
    last: EntryId,
    /// The first entry that has not been handed over.
    waiting_from: Option<EntryId>,
    counting: bool,
    /// The highest id that `XDEL` has removed.
    deleted: EntryId,
}

impl StreamProgress {
    /// Entries deleted from among those that wait are found only by reading.
    fn is_inexact(&self) -> bool {
        let is_ahead = |from| self.deleted > self.cursor || self.stranded > 0 && self.deleted >= from;
        self.counting || self.waiting_from.is_some_and(is_ahead)
    }

    fn waiting(&self) -> u64 {
        let unread = self.stranded + self.added.saturating_sub(self.position);
        unread.max(self.waiting_from.is_some().into())
    }

    /// As `is_replaced` in `replaced.lua`.
    fn is_replaced_by(&self, now: &StreamInfo) -> bool {
        let none_survive = now.first.is_some_and(|first| first > self.last);
        now.added < self.added || none_survive && now.added.saturating_sub(now.length) < self.added
    }
}

/// A stream for a script to look at, with its end as last seen, in case it has been deleted since.
#[derive(Serialize)]
pub struct StreamQuery {
    pub suffix: Suffix,
    seen: Option<End>,
}

#[derive(Serialize)]
struct End {
    added: u64,
    last: EntryId,
}

/// A stream as last seen, with how many of its entries the subscription has yet to finish.
#[derive(Clone, Serialize)]
pub struct UnfinishedStream {
    suffix: Suffix,
    added: u64,
    last: EntryId,
    unfinished: u64,
    /// The bounds of those entries.
    after: EntryId,
    before: EntryId,
}

/// The part of the lag that is not in the topic's streams.
#[derive(Clone, Copy, Default)]
pub struct LocalLag {
    pub events: u64,
    pub oldest: Option<Timestamp>,
    /// Of the bodies read so far.
    pub mean_size: u64,
}

pub struct LagTracker {
    /// Of the connection on which its subscription attached. Another may reach a Redis that has lost writes.
    pub generation: u64,
    state: Mutex<LagState>,
    lag: watch::Sender<Lag>,
}

#[derive(Default)]
struct LagState {
    /// Each with when a script last reported it.
    progress_by_stream: HashMap<Suffix, (StreamProgress, Instant)>,
    /// The streams with something to read, oldest first.
    ready: BTreeSet<(EntryId, Suffix)>,
    /// Those that a script must look at, even if nothing is to be read: new, gone, trimmed or half counted.
    to_check: BTreeSet<Suffix>,
    waiting: u64,
    inexact: usize,
    /// Redis has lost data at some time, and with it what could not be counted.
    has_gap: bool,
    local_lag: LocalLag,
    revision: u64,
}

impl LagState {
    fn set(&mut self, suffix: &Suffix, progress: Option<(StreamProgress, Instant)>) {
        if let Some((old, _)) = self.progress_by_stream.remove(suffix) {
            self.waiting -= old.waiting();
            self.inexact -= usize::from(old.is_inexact());
            old.waiting_from.map(|from| self.ready.remove(&(from, suffix.clone())));
        }
        if let Some((new, reported)) = progress {
            self.waiting += new.waiting();
            self.inexact += usize::from(new.is_inexact());
            self.ready.extend(new.waiting_from.map(|from| (from, suffix.clone())));
            self.progress_by_stream.insert(suffix.clone(), (new, reported));
        }
    }

    fn request_check(&mut self, suffix: &Suffix) {
        self.to_check.insert(suffix.clone());
        self.revision += 1;
    }

    fn observe(&mut self, suffix: &Suffix, info: Option<StreamInfo>, asked: Instant) {
        let Some((mut progress, reported)) = self.progress_by_stream.get(suffix).copied() else {
            return if info.is_some() {
                self.request_check(suffix)
            };
        };
        let is_newer = asked > reported || info.is_some_and(|info| info.last > progress.last);
        match info {
            _ if !is_newer => {}
            Some(info) if !progress.is_replaced_by(&info) => {
                if info.last > progress.last && progress.waiting_from.is_none() {
                    progress.waiting_from = info.first.filter(|first| *first > progress.cursor).or(Some(info.last));
                }
                (progress.added, progress.last, progress.deleted) = (info.added, info.last, info.deleted);
                self.set(suffix, Some((progress, reported)));
                let lost_stranded =
                    progress.stranded > 0 && info.first.is_none_or(|first| progress.waiting_from < Some(first));
                if lost_stranded || info.added.saturating_sub(info.length) > progress.position {
                    self.request_check(suffix);
                }
            }
            _ => self.request_check(suffix),
        }
    }

    fn lag(&self) -> Lag {
        let LocalLag { events, oldest, mean_size } = self.local_lag;
        let in_streams = self.ready.first().map(|(from, _)| from.published());
        let waiting = self.waiting + events;
        Lag {
            waiting,
            readable: events + u64::from(in_streams.is_some()),
            waiting_bytes: waiting.saturating_mul(mean_size),
            oldest: oldest.into_iter().chain(in_streams).min(),
            inexact: self.inexact > 0 || self.has_gap,
            revision: self.revision,
            ..Lag::default()
        }
    }
}

impl LagTracker {
    /// At first every stream needs a check.
    pub fn new(suffixes: BTreeSet<Suffix>, generation: u64, has_gap: bool) -> Self {
        let state = Mutex::new(LagState { to_check: suffixes, has_gap, ..LagState::default() });
        Self { generation, state, lag: watch::Sender::default() }
    }

    pub fn subscribe(&self) -> watch::Receiver<Lag> {
        self.lag.subscribe()
    }

    fn update(&self, change: impl FnOnce(&mut LagState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let lag = state.lag();
        self.lag.send_if_modified(|shown| std::mem::replace(shown, lag) != lag);
    }

    /// Takes in what Redis said of these streams, when it was `asked` at that moment.
    pub fn observe(&self, infos: &[(&Suffix, Option<StreamInfo>)], asked: Instant, generation: u64) {
        if generation != self.generation {
            return self.request_check();
        }
        self.update(|state| infos.iter().for_each(|(suffix, info)| state.observe(suffix, *info, asked)));
    }

    /// Makes the subscription's next exchange ask Redis for its progress.
    pub fn request_check(&self) {
        self.update(|state| state.request_check(&Suffix::BASE));
    }

    pub fn needs_check(&self) -> bool {
        !self.state.lock().to_check.is_empty()
    }

    pub fn has_unread(&self) -> bool {
        !self.state.lock().ready.is_empty()
    }

    /// A script that only settles reports nothing of the stream.
    pub fn finish(&self, suffix: &Suffix, entries: u64) {
        if let Some((progress, _)) = self.state.lock().progress_by_stream.get_mut(suffix) {
            progress.open = progress.open.saturating_sub(entries);
        }
    }

    pub fn unfinished_streams(&self) -> Vec<UnfinishedStream> {
        let describe = |(suffix, (progress, _)): (&Suffix, &(StreamProgress, Instant))| UnfinishedStream {
            suffix: suffix.clone(),
            added: progress.added,
            last: progress.last,
            unfinished: progress.open + progress.added.saturating_sub(progress.position),
            after: if progress.open == 0 { progress.cursor } else { EntryId::default() },
            before: progress.last.successor(),
        };
        self.state.lock().progress_by_stream.iter().map(describe).filter(|stream| stream.unfinished > 0).collect()
    }

    /// The streams that hold the oldest `events` events, and some of those that need a check.
    pub fn queries(&self, events: u64) -> Vec<StreamQuery> {
        let mut state = self.state.lock();
        let (mut suffixes, mut found) = (Vec::new(), 0);
        for (_, suffix) in state.ready.iter().take(STREAMS_PER_CALL) {
            if found >= events {
                break;
            }
            found += state.progress_by_stream.get(suffix).map_or(1, |(progress, _)| progress.waiting());
            suffixes.push(suffix.clone());
        }
        suffixes.iter().for_each(|suffix| _ = state.to_check.remove(suffix));
        suffixes.extend(std::iter::from_fn(|| state.to_check.pop_first()).take(STREAMS_PER_CALL));
        let end = |suffix: &Suffix| {
            state.progress_by_stream.get(suffix).map(|(it, _)| End { added: it.added, last: it.last })
        };
        suffixes.into_iter().map(|suffix| StreamQuery { seen: end(&suffix), suffix }).collect()
    }

    /// Takes in a script's answer to `queries`.
    pub fn report(
        &self,
        queries: &[StreamQuery],
        progress_by_stream: &HashMap<Suffix, StreamProgress>,
        local_lag: LocalLag,
    ) {
        let now = Instant::now();
        self.update(|state| {
            for StreamQuery { suffix, seen } in queries {
                let mut progress = progress_by_stream.get(suffix).copied();
                // The watch may have seen more while the answer was on its way.
                if let (Some(progress), Some((known, _))) = (&mut progress, state.progress_by_stream.get(suffix))
                    && seen.as_ref().is_none_or(|seen| known.last > seen.last)
                    && known.last > progress.last
                    && known.added > progress.added
                {
                    (progress.added, progress.last) = (known.added, known.last);
                    progress.waiting_from = progress.waiting_from.or(Some(known.last));
                }
                state.set(suffix, progress.map(|progress| (progress, now)));
                if progress.is_some_and(|progress| progress.counting) {
                    state.request_check(suffix);
                }
            }
            state.revision += u64::from(!state.to_check.is_empty());
            state.local_lag = local_lag;
        });
    }

    pub fn set_local_lag(&self, local_lag: LocalLag) {
        self.update(|state| state.local_lag = local_lag);
    }
}
