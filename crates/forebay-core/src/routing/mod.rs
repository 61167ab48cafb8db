//! Which of a topic's events are for which subscriptions, so that an event costs nothing to those that it is not for.
//!
//! A [`Router`] has a *member* for each subscription with a `match`. A *scan* reads the log once for all its members,
//! and notes where each one's matches are. The head scan follows the log's end. A member that starts further back, as
//! after a seek or a restart, joins a scan behind it, and scans merge when they meet.
//!
//! Nothing here is stored. A feed's own cursor says where to look again after a crash.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::event::Event;
use crate::feed::{LogPosition, Route, Seq};
use crate::matching::{Match, MatchIndex};
use crate::time::Timestamp;

/// A member with this many unread matches leaves its scan, and joins one again when it has read half of them.
const MATCHES_MAX: usize = 16_384;
/// Once all members together have this many, the limit for each is [`MATCHES_FEW`].
const ALL_MATCHES_MAX: usize = 1 << 20;
const MATCHES_FEW: usize = 4;
/// A scan takes no more events at a time once they have matched this often.
const STEP_MATCHES_MAX: usize = 20_000;
/// A member joins a scan that is at most this many events behind it, rather than start its own.
const JOIN_EVENTS_MAX: u64 = 50_000;
/// With so few members, trying each rule is quicker than the index, which finds the other scans' members too.
const SMALL_SCAN_MAX: usize = 8;
/// A cursor is stored again once it is behind by this much for each member. That bounds what a restart reads again and
/// what trimming must keep, for a tenth of a write with each event.
const SLACK_EVENTS: u64 = 10;
const SLACK_BYTES: u64 = 8 * 1024;

pub type MemberId = u32;

type ScanId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Its cursor is not known here.
    Unplaced,
    Head,
    Behind(ScanId),
    /// It has as many matches as it may, or is retired.
    Stopped,
}

struct Matched {
    at: LogPosition,
    size: u64,
}

struct Member<H> {
    handle: H,
    stage: Stage,
    /// `matches` are all that lie from here, which its stored cursor has usually reached.
    from: LogPosition,
    /// They are known up to here, or to where its scan stands if that is later.
    through: LogPosition,
    matches: VecDeque<Matched>,
    /// It has come from behind, so its stored cursor may hold events that are past their retention.
    is_overdue: bool,
    /// Its rule no longer holds, so it judges nothing more.
    is_retired: bool,
}

struct Scan {
    position: LogPosition,
    /// Also some that have left it since.
    members: Vec<MemberId>,
}

/// A read of the log that a scan wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanRead {
    stage: Stage,
    pub from: LogPosition,
    /// Where the next scan stands.
    pub until: Seq,
}

/// What lies between a member's cursor and the head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unread {
    /// The events that are known not to match.
    pub passed: u64,
    /// The matches, and the events that its scan has yet to see.
    pub events: u64,
    pub bytes: u64,
}

/// One topic's routes. Each member has a handle `H`, by which the driver reaches its subscription.
pub struct Router<H> {
    index: MatchIndex,
    members: Vec<Option<Member<H>>>,
    free_ids: Vec<MemberId>,
    placed: u64,
    all_matches: usize,
    head: LogPosition,
    /// Where the log ended when the head last failed to read it.
    unreadable_to: LogPosition,
    scans: BTreeMap<ScanId, Scan>,
    scans_by_position: BTreeMap<Seq, ScanId>,
    last_scan: ScanId,
    /// Whether the scan that is nearest to the head goes next, or the furthest.
    nearest_is_next: bool,
    /// When the head first moved after every cursor was stored.
    unstored_since: Option<Timestamp>,
    /// Nothing has moved since [`Self::cursors_to_store`] last looked.
    is_reviewed: bool,
}

fn after(position: LogPosition, size: u64) -> LogPosition {
    LogPosition { seq: position.seq + 1, bytes: position.bytes + size }
}

fn later(one: LogPosition, other: LogPosition) -> LogPosition {
    if other.seq > one.seq { other } else { one }
}

impl<H> Default for Router<H> {
    fn default() -> Self {
        Self {
            index: MatchIndex::default(),
            members: Vec::new(),
            free_ids: Vec::new(),
            placed: 0,
            all_matches: 0,
            head: LogPosition::default(),
            unreadable_to: LogPosition::default(),
            scans: BTreeMap::new(),
            scans_by_position: BTreeMap::new(),
            last_scan: 0,
            nearest_is_next: false,
            unstored_since: None,
            is_reviewed: true,
        }
    }
}

impl<H> Router<H> {
    pub fn add(&mut self, rule: &Match, handle: H) -> MemberId {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.members.push(None);
            (self.members.len() - 1) as MemberId
        });
        let (from, through) = Default::default();
        let member = Member {
            handle,
            stage: Stage::Unplaced,
            from,
            through,
            matches: VecDeque::new(),
            is_overdue: false,
            is_retired: false,
        };
        self.members[id as usize] = Some(member);
        self.index.insert(id, rule);
        id
    }

    pub fn remove(&mut self, id: MemberId) {
        self.unplace(id);
        self.index.remove(id);
        self.members[id as usize] = None;
        self.free_ids.push(id);
    }

    /// Its feed may still read what is known. Whatever lies beyond is left to the subscription's next rule.
    pub fn retire(&mut self, id: MemberId) {
        self.index.remove(id);
        let through = self.through(id);
        let member = self.member_mut(id);
        member.is_retired = true;
        if let Some(through) = through {
            (member.stage, member.through) = (Stage::Stopped, through);
        }
    }

    fn member(&self, id: MemberId) -> &Member<H> {
        self.members[id as usize].as_ref().expect("a member is used only until it is removed")
    }

    fn member_mut(&mut self, id: MemberId) -> &mut Member<H> {
        self.members[id as usize].as_mut().expect("a member is used only until it is removed")
    }

    /// `None` once it has been removed.
    pub fn handle(&mut self, id: MemberId) -> Option<&mut H> {
        Some(&mut self.members.get_mut(id as usize)?.as_mut()?.handle)
    }

    /// The members whose rules accept an event, placed or not.
    pub fn accepting(&self, event: &Event) -> Vec<MemberId> {
        let mut found = Vec::new();
        self.index.find(event, &mut found);
        found
    }

    pub fn head(&self) -> LogPosition {
        self.head
    }

    /// Starts afresh on a log that ends at `end`. Returns the members that must be placed again.
    pub fn restart(&mut self, end: LogPosition) -> Vec<MemberId> {
        let placed = self.ids(|member| member.stage != Stage::Unplaced);
        placed.iter().for_each(|id| self.unplace(*id));
        (self.head, self.unreadable_to) = (end, end);
        (self.scans, self.scans_by_position) = Default::default();
        placed
    }

    fn ids(&self, is_wanted: impl Fn(&Member<H>) -> bool) -> Vec<MemberId> {
        let members = self.members.iter().zip(0..);
        members.filter_map(|(member, id)| member.as_ref().is_some_and(&is_wanted).then_some(id)).collect()
    }

    /// Its feed's stored cursor is here.
    pub fn place(&mut self, id: MemberId, cursor: LogPosition) {
        let from = self.member(id).from;
        if self.through(id).is_some_and(|through| (from.seq..=through.seq).contains(&cursor.seq)) {
            self.handle_read(id, cursor.seq);
            self.member_mut(id).from = cursor;
            return;
        }
        self.unplace(id);
        self.placed += 1;
        let member = self.member_mut(id);
        (member.from, member.through) = (cursor, cursor);
        self.join_scan(id);
    }

    pub fn unplace(&mut self, id: MemberId) {
        let member = self.member_mut(id);
        let (stage, matches) =
            (std::mem::replace(&mut member.stage, Stage::Unplaced), std::mem::take(&mut member.matches));
        self.placed -= u64::from(stage != Stage::Unplaced);
        self.all_matches -= matches.len();
    }

    fn join_scan(&mut self, id: MemberId) {
        let Member { through, is_retired, .. } = *self.member(id);
        if is_retired || through.seq >= self.head.seq {
            self.member_mut(id).stage = if is_retired { Stage::Stopped } else { Stage::Head };
            return;
        }
        let mut near = self.scans_by_position.range(through.seq.saturating_sub(JOIN_EVENTS_MAX)..=through.seq);
        let scan = near.next_back().map(|(_, scan)| *scan).unwrap_or_else(|| {
            self.last_scan = self.last_scan.wrapping_add(1);
            self.scans_by_position.insert(through.seq, self.last_scan);
            self.last_scan
        });
        self.scans.entry(scan).or_insert(Scan { position: through, members: Vec::new() }).members.push(id);
        self.member_mut(id).stage = Stage::Behind(scan);
    }

    /// How far its matches are known; `None` while it is not placed.
    pub fn through(&self, id: MemberId) -> Option<LogPosition> {
        self.known_through(self.member(id))
    }

    fn known_through(&self, member: &Member<H>) -> Option<LogPosition> {
        match member.stage {
            Stage::Unplaced => None,
            Stage::Head => Some(later(member.through, self.head)),
            Stage::Behind(scan) => Some(later(member.through, self.scans[&scan].position)),
            Stage::Stopped => Some(member.through),
        }
    }

    pub fn has_scans_behind(&self) -> bool {
        !self.scans.is_empty()
    }

    pub fn has_matches(&self, id: MemberId) -> bool {
        !self.member(id).matches.is_empty()
    }

    /// Its feed has read up to `cursor`.
    pub fn handle_read(&mut self, id: MemberId, cursor: Seq) {
        let member = self.member_mut(id);
        let read = member.matches.partition_point(|matched| matched.at.seq < cursor);
        if let Some(last) = member.matches.drain(..read).next_back() {
            member.from = after(last.at, last.size);
        }
        let (left, is_stopped) = (member.matches.len(), member.stage == Stage::Stopped);
        if left == 0 {
            member.matches = VecDeque::new();
        }
        self.all_matches -= read;
        if is_stopped && left <= matches_max(self.all_matches) / 2 {
            self.join_scan(id);
        }
    }

    /// For a request that reads at most `max` events, and goes no further than `through`.
    pub fn route(&self, id: MemberId, through: LogPosition, max: usize) -> Route {
        let mut positions =
            self.member(id).matches.iter().map(|matched| matched.at).take_while(|at| at.seq < through.seq);
        let matches = positions.by_ref().take(max).collect();
        Route { matches, through: positions.next().unwrap_or(through), must_store: false }
    }

    /// `None` while it is not placed.
    pub fn unread(&self, id: MemberId, cursor: LogPosition) -> Option<Unread> {
        let through = later(self.through(id)?, cursor);
        let matches = self.member(id).matches.iter().filter(|matched| matched.at.seq >= cursor.seq);
        let (events, bytes) = matches.fold((0, 0), |(events, bytes), matched| (events + 1, bytes + matched.size));
        let end = later(through, later(self.head, self.unreadable_to));
        Some(Unread {
            passed: through.seq - cursor.seq - events,
            events: events + (end.seq - through.seq),
            bytes: bytes + end.bytes.saturating_sub(through.bytes),
        })
    }

    /// The head's next read, now that the log ends at `end`.
    pub fn poll_head(&mut self, end: LogPosition) -> Option<ScanRead> {
        if self.placed == 0 {
            self.head = later(self.head, end);
        }
        (self.head.seq < end.seq).then_some(ScanRead { stage: Stage::Head, from: self.head, until: end.seq })
    }

    /// The head cannot read on to `end`. Any of those events may be for any member, so they count as unread.
    pub fn handle_unreadable(&mut self, end: LogPosition) {
        self.unreadable_to = end;
    }

    /// The next read of a scan that is behind. The nearest takes turns with the furthest, which so meets the others.
    pub fn poll_behind(&mut self) -> Option<ScanRead> {
        self.nearest_is_next = !self.nearest_is_next;
        loop {
            let mut scans = self.scans_by_position.iter();
            let (&seq, &id) = if self.nearest_is_next { scans.next_back() } else { scans.next() }?;
            let (scan, stage) = (&self.scans[&id], Stage::Behind(id));
            if scan.members.iter().any(|member| self.is_in(*member, stage)) {
                return Some(ScanRead { stage, from: scan.position, until: self.next_scan_after(seq).1.seq });
            }
            self.scans_by_position.remove(&seq);
            self.scans.remove(&id);
        }
    }

    fn is_in(&self, id: MemberId, stage: Stage) -> bool {
        self.members[id as usize].as_ref().is_some_and(|member| member.stage == stage)
    }

    fn next_scan_after(&self, seq: Seq) -> (Stage, LogPosition) {
        let next = self.scans_by_position.range(seq + 1..).next();
        next.map_or((Stage::Head, self.head), |(_, id)| (Stage::Behind(*id), self.scans[id].position))
    }

    /// Takes the answer to a read: the events from `start`, which is later than was asked if the log has been trimmed.
    /// Returns the members that have new matches.
    pub fn handle_events(
        &mut self,
        now: Timestamp,
        read: ScanRead,
        start: LogPosition,
        events: &[Arc<Event>],
    ) -> Vec<MemberId> {
        let (stage, mut matched) = (read.stage, Vec::new());
        let (next, few) = match stage {
            Stage::Behind(id) => {
                let Some(scan) = self.scans.get(&id).filter(|scan| scan.position == read.from) else { return matched };
                let few = (scan.members.len() <= SMALL_SCAN_MAX).then(|| scan.members.clone());
                (Some(self.next_scan_after(read.from.seq)), few)
            }
            _ if self.head == read.from => (None, None),
            _ => return matched,
        };
        let (until, mut position) = (next.map_or(Seq::MAX, |(_, position)| position.seq), later(read.from, start));
        let (mut found, mut work) = (Vec::new(), 0);
        for event in events {
            if position.seq >= until || work >= STEP_MATCHES_MAX {
                break;
            }
            match &few {
                Some(few) => {
                    found.extend(few.iter().filter(|id| self.index.rule(**id).is_some_and(|rule| rule.accepts(event))))
                }
                None => self.index.find(event, &mut found),
            }
            work += found.len();
            matched.extend(
                found.drain(..).filter(|id| self.note_match(*id, stage, Matched { at: position, size: event.size() })),
            );
            position = after(position, event.size());
        }
        self.is_reviewed = false;
        match (stage, next) {
            (Stage::Behind(id), Some(next)) => self.move_scan(id, position, next),
            _ => {
                self.head = position;
                self.unstored_since.get_or_insert(now);
            }
        }
        matched.sort_unstable();
        matched.dedup();
        matched
    }

    /// False if the member is not in this scan, or knows of this event already.
    fn note_match(&mut self, id: MemberId, stage: Stage, matched: Matched) -> bool {
        let most = matches_max(self.all_matches);
        let Some(member) = self.members[id as usize].as_mut() else { return false };
        if member.stage != stage || matched.at.seq < member.through.seq {
            return false;
        }
        member.through = after(matched.at, matched.size);
        member.matches.push_back(matched);
        if member.matches.len() >= most {
            member.stage = Stage::Stopped;
        }
        self.all_matches += 1;
        true
    }

    fn move_scan(&mut self, id: ScanId, position: LogPosition, (next, next_position): (Stage, LogPosition)) {
        let Some(scan) = self.scans.remove(&id) else { return };
        self.scans_by_position.remove(&scan.position.seq);
        if position.seq < next_position.seq {
            self.scans_by_position.insert(position.seq, id);
            self.scans.insert(id, Scan { position, ..scan });
            return;
        }
        let mut members = scan.members;
        members.retain(|member| {
            let member = self.members[*member as usize].as_mut().filter(|member| member.stage == Stage::Behind(id));
            member.map(|member| (member.stage, member.is_overdue) = (next, true)).is_some()
        });
        if let Stage::Behind(next) = next {
            self.scans.entry(next).and_modify(|next| next.members.append(&mut members));
        }
    }

    /// The members with nothing to read whose stored cursors should now be moved up to where their matches are known.
    /// A stored cursor keeps the topic's events from being trimmed, so all are moved within half of its `retention`.
    pub fn cursors_to_store(&mut self, now: Timestamp, retention: Option<Duration>) -> Vec<MemberId> {
        let is_old = |since: &mut Timestamp| retention.is_some_and(|retention| now.since(*since) >= retention / 2);
        let takes_all = self.unstored_since.take_if(is_old).is_some();
        if std::mem::replace(&mut self.is_reviewed, true) && !takes_all {
            return Vec::new();
        }
        let (events, bytes) = (SLACK_EVENTS * self.placed, SLACK_BYTES * self.placed);
        self.ids(|member| {
            let (from, head) = (member.from, self.head);
            let is_far = head.seq >= from.seq + events || head.bytes >= from.bytes + bytes;
            member.stage == Stage::Head && (takes_all || member.is_overdue || is_far) && self.storable(member).is_some()
        })
    }

    /// Every member whose stored cursor could be moved.
    pub fn all_cursors_to_store(&self) -> Vec<MemberId> {
        self.ids(|member| self.storable(member).is_some())
    }

    /// From where to where a member's stored cursor may be moved without passing a match.
    pub fn stretch_to_store(&self, id: MemberId) -> Option<(Seq, LogPosition)> {
        self.storable(self.members.get(id as usize)?.as_ref()?)
    }

    fn storable(&self, member: &Member<H>) -> Option<(Seq, LogPosition)> {
        let to = member.matches.front().map(|first| first.at).or_else(|| self.known_through(member))?;
        (member.from.seq < to.seq && !member.is_retired).then_some((member.from.seq, to))
    }

    /// The cursor that was at or after `from` is now stored at `to`.
    pub fn handle_stored(&mut self, id: MemberId, from: Seq, to: LogPosition) {
        if self.stretch_to_store(id).is_some_and(|(start, end)| start == from && to.seq <= end.seq) {
            let member = self.member_mut(id);
            (member.from, member.is_overdue) = (to, false);
        }
    }

    /// Storing failed, and is to be tried again.
    pub fn handle_not_stored(&mut self, ids: &[MemberId]) {
        for id in ids {
            self.members[*id as usize].iter_mut().for_each(|member| member.is_overdue = true);
        }
        self.is_reviewed = false;
    }
}

fn matches_max(all_matches: usize) -> usize {
    if all_matches < ALL_MATCHES_MAX { MATCHES_MAX } else { MATCHES_FEW }
}
