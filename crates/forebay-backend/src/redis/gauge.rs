//! What waits for one subscription, kept current by its own reads and by the topic's watch.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use forebay_core::time::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::ids::{EntryId, Suffix};
use super::watch::{Measure, STREAMS_PER_CALL};
use crate::broker::Level;

/// A place, as `places.lua` describes it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Place {
    cursor: EntryId,
    position: u64,
    stranded: u64,
    added: u64,
    last: EntryId,
    /// The first entry that has not been handed over.
    waiting_from: Option<EntryId>,
    counting: bool,
    inexact: bool,
}

impl Place {
    fn waiting(&self) -> u64 {
        let unread = self.stranded + self.added.saturating_sub(self.position);
        unread.max(self.waiting_from.is_some().into())
    }

    /// As `is_replaced` in `replaced.lua`.
    fn is_replaced_by(&self, now: &Measure) -> bool {
        let none_survive = now.first.is_some_and(|first| first > self.last);
        now.added < self.added || none_survive && now.added.saturating_sub(now.length) < self.added
    }
}

/// A stream for a script to look at, with its end as last seen, in case it has been deleted since.
#[derive(Serialize)]
pub struct Wish {
    pub suffix: Suffix,
    seen: Option<End>,
}

#[derive(Serialize)]
struct End {
    added: u64,
    last: EntryId,
}

/// The part of a level that is not in the topic's streams.
#[derive(Clone, Copy, Default)]
pub struct Nearby {
    pub events: u64,
    pub oldest: Option<Timestamp>,
    /// Of the bodies read so far.
    pub mean_size: u64,
}

pub struct Gauge {
    tracker: Mutex<Tracker>,
    level: watch::Sender<Level>,
}

#[derive(Default)]
struct Tracker {
    /// Each with when a script last reported it.
    places: HashMap<Suffix, (Place, Instant)>,
    /// The streams with something to read, oldest first.
    ready: BTreeSet<(EntryId, Suffix)>,
    /// Those that a script must look at, even if nothing is to be read: new, gone, trimmed or half counted.
    doubtful: BTreeSet<Suffix>,
    waiting: u64,
    inexact: usize,
    nearby: Nearby,
    revision: u64,
}

impl Tracker {
    fn set(&mut self, suffix: &Suffix, place: Option<(Place, Instant)>) {
        if let Some((old, _)) = self.places.remove(suffix) {
            self.waiting -= old.waiting();
            self.inexact -= usize::from(old.inexact || old.counting);
            old.waiting_from.map(|from| self.ready.remove(&(from, suffix.clone())));
        }
        if let Some((new, reported)) = place {
            self.waiting += new.waiting();
            self.inexact += usize::from(new.inexact || new.counting);
            self.ready.extend(new.waiting_from.map(|from| (from, suffix.clone())));
            self.places.insert(suffix.clone(), (new, reported));
        }
    }

    fn doubt(&mut self, suffix: &Suffix) {
        self.doubtful.insert(suffix.clone());
        self.revision += 1;
    }

    fn observe(&mut self, suffix: &Suffix, measure: Option<Measure>, asked: Instant) {
        let Some((mut place, reported)) = self.places.get(suffix).copied() else {
            return if measure.is_some() {
                self.doubt(suffix)
            };
        };
        let is_news = asked > reported || measure.is_some_and(|measure| measure.last > place.last);
        match measure {
            _ if !is_news => {}
            Some(measure) if !place.is_replaced_by(&measure) => {
                if measure.last > place.last && place.waiting_from.is_none() {
                    place.waiting_from = measure.first.filter(|first| *first > place.cursor).or(Some(measure.last));
                }
                (place.added, place.last) = (measure.added, measure.last);
                place.inexact = place.waiting_from.is_some() && measure.deleted > place.cursor;
                self.set(suffix, Some((place, reported)));
                if measure.added.saturating_sub(measure.length) > place.position {
                    self.doubt(suffix);
                }
            }
            _ => self.doubt(suffix),
        }
    }

    fn level(&self) -> Level {
        let Nearby { events, oldest, mean_size } = self.nearby;
        let in_streams = self.ready.first().map(|(from, _)| from.published());
        let waiting = self.waiting + events;
        Level {
            waiting,
            readable: events + u64::from(in_streams.is_some()),
            waiting_bytes: waiting.saturating_mul(mean_size),
            oldest: oldest.into_iter().chain(in_streams).min(),
            inexact: self.inexact > 0,
            revision: self.revision,
        }
    }
}

impl Gauge {
    /// At first it doubts every stream.
    pub fn new(suffixes: BTreeSet<Suffix>) -> Self {
        let tracker = Mutex::new(Tracker { doubtful: suffixes, ..Tracker::default() });
        Self { tracker, level: watch::Sender::default() }
    }

    pub fn subscribe(&self) -> watch::Receiver<Level> {
        self.level.subscribe()
    }

    fn update(&self, change: impl FnOnce(&mut Tracker)) {
        let mut tracker = self.tracker.lock();
        change(&mut tracker);
        let level = tracker.level();
        self.level.send_if_modified(|shown| std::mem::replace(shown, level) != level);
    }

    /// Takes in measures that were `asked` for at that moment.
    pub fn observe(&self, measures: &[(&Suffix, Option<Measure>)], asked: Instant) {
        self.update(|tracker| measures.iter().for_each(|(suffix, measure)| tracker.observe(suffix, *measure, asked)));
    }

    /// Has the subscription ask Redis where it stands.
    pub fn doubt(&self) {
        self.update(|tracker| tracker.doubt(&Suffix::BASE));
    }

    pub fn has_doubts(&self) -> bool {
        !self.tracker.lock().doubtful.is_empty()
    }

    pub fn has_unread(&self) -> bool {
        !self.tracker.lock().ready.is_empty()
    }

    /// The streams that hold the oldest `events` events, and some of those in doubt.
    pub fn wishes(&self, events: u64) -> Vec<Wish> {
        let mut tracker = self.tracker.lock();
        let (mut suffixes, mut found) = (Vec::new(), 0);
        for (_, suffix) in tracker.ready.iter().take(STREAMS_PER_CALL) {
            if found >= events {
                break;
            }
            found += tracker.places.get(suffix).map_or(1, |(place, _)| place.waiting());
            suffixes.push(suffix.clone());
        }
        suffixes.iter().for_each(|suffix| _ = tracker.doubtful.remove(suffix));
        suffixes.extend(std::iter::from_fn(|| tracker.doubtful.pop_first()).take(STREAMS_PER_CALL));
        let end = |suffix: &Suffix| tracker.places.get(suffix).map(|(it, _)| End { added: it.added, last: it.last });
        suffixes.into_iter().map(|suffix| Wish { seen: end(&suffix), suffix }).collect()
    }

    /// Takes in a script's answer to `wishes`.
    pub fn report(&self, wishes: &[Wish], places: &HashMap<Suffix, Place>, nearby: Nearby) {
        let now = Instant::now();
        self.update(|tracker| {
            for Wish { suffix, .. } in wishes {
                let mut place = places.get(suffix).copied();
                // The watch may have seen more while the answer was on its way.
                if let (Some(place), Some((known, _))) = (&mut place, tracker.places.get(suffix))
                    && known.last > place.last
                    && known.added > place.added
                {
                    (place.added, place.last) = (known.added, known.last);
                    place.waiting_from = place.waiting_from.or(Some(known.last));
                }
                tracker.set(suffix, place.map(|place| (place, now)));
                if place.is_some_and(|place| place.counting) {
                    tracker.doubt(suffix);
                }
            }
            tracker.revision += u64::from(!tracker.doubtful.is_empty());
            tracker.nearby = nearby;
        });
    }

    pub fn set_nearby(&self, nearby: Nearby) {
        self.update(|tracker| tracker.nearby = nearby);
    }
}
