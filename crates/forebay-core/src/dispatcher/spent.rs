//! Ending an event that will not be tried again.
//!
//! That may take a write that is slow or refused: its copy for a `dead_letter_topic`, or its dead letter. So that no
//! other event waits for it, the event is first stored as *spent*: it frees its key and moves to [`Lane::SPENT`], where
//! it stays unfinished and is never delivered. The feed goes through that lane in passes, a batch at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::attached_feed::{AttachedFeed, Commit, WindowEntry};
use super::footprint::weight;
use super::reading::{BULK_READ, Demand};
use super::unwritten::Settlement;
use super::{Dispatcher, FeedId, Policy};
use crate::event::Event;
use crate::feed::{Batch, CopyTo, DeadLetter, Ending, Entry, Lane, LaneRead, Rank, Reads, Response, Row, Tries};
use crate::ledger::Disposition;
use crate::retry::RetryPolicy;
use crate::stats::LetterFailure;
use crate::time::Timestamp;

const BATCH_MAX: usize = 500;
/// The wait after a first failure, and after each further one.
const WAIT_SECONDS: [u64; 4] = [1, 2, 4, 8];
/// A try that takes the feed down with it also ends the feed's leases, so it is made seldom.
const WAIT_SECONDS_AFTER_DETACHING: [u64; 4] = [1, 4, 16, 60];
/// A failure says nothing of a letter that comes this long after nothing was left to try.
const SETBACK_KEPT: Duration = Duration::from_secs(60);
const LAST_RANK: Rank = Rank { seq: i64::MAX.unsigned_abs(), turn: i64::MAX.unsigned_abs() };

/// A letter on its way to a `dead_letter_topic`.
#[derive(Clone, Debug)]
pub struct Forward {
    pub topic: String,
    pub letter: DeadLetter,
    rank: Rank,
}

/// What the driver must publish, and then give to [`Dispatcher::handle_forwarded`].
#[derive(Debug)]
pub struct Forwards {
    pub letters: Vec<Forward>,
    feed: FeedId,
    generation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForwardOutcome {
    Published,
    /// The topic can never take it.
    Refused,
    /// It may succeed later. The text is the broker's reason.
    Failed(String),
}

/// Spent events could not be ended.
pub(super) struct Setback {
    failure: Arc<LetterFailure>,
    retry_at: Timestamp,
}

impl Setback {
    fn after(last: Option<Self>, now: Timestamp, topic: Option<String>, reason: String, waits: [u64; 4]) -> Self {
        let (since, count) = last.map_or((now, 0), |last| (last.failure.since, last.failure.count));
        let wait = Duration::from_secs(waits[count.min(3) as usize]);
        let failure = LetterFailure { since, count: count.saturating_add(1), topic, reason };
        Self { failure: Arc::new(failure), retry_at: now + wait }
    }

    /// A request with dead letters has failed, perhaps because of them.
    pub fn after_detaching(last: Option<Self>, now: Timestamp, reason: String) -> Self {
        Self::after(last, now, None, reason, WAIT_SECONDS_AFTER_DETACHING)
    }
}

#[derive(Default)]
pub(super) struct SpentEvents {
    /// The rank after which the present pass goes on.
    pass: Option<Rank>,
    pass_has_failed: bool,
    needs_pass: bool,
    /// Those whose copies are to be published.
    batch: BTreeMap<Rank, Entry>,
    is_publishing: bool,
    pub setback: Option<Setback>,
    /// A broker hands an earlier owner's spent events over with the log, which an idle consumer would leave unread.
    may_be_in_log: bool,
}

impl SpentEvents {
    fn wants_read(&self) -> bool {
        (self.pass.is_some() || self.needs_pass) && self.batch.is_empty() && !self.is_publishing
    }

    fn has_events(&self) -> bool {
        self.pass.is_some() || self.needs_pass || !self.batch.is_empty() || self.is_publishing
    }

    fn retry_at(&self) -> Timestamp {
        self.setback.as_ref().map_or(Timestamp::MIN, |setback| setback.retry_at)
    }

    /// `topic` is `None` for the feed's own dead letters.
    fn fail(&mut self, now: Timestamp, topic: Option<String>, reason: String) {
        (self.needs_pass, self.pass_has_failed) = (true, true);
        self.setback = Some(Setback::after(self.setback.take(), now, topic, reason, WAIT_SECONDS));
    }

    fn succeed(&mut self, is_copy: bool) {
        self.setback.take_if(|setback| !self.pass_has_failed && setback.failure.topic.is_some() == is_copy);
    }
}

/// The row of a spent event. Like a dead letter, it outlives every deadline.
fn spent_row(row: &Row, tries: Box<Tries>) -> Row {
    let (born, since) = (Timestamp::MAX, Timestamp::MAX);
    Row { lane: Lane::SPENT, born, since, timer: false, tries: Some(tries), ..row.clone() }
}

fn spent_tries(row: &Row, letter: &DeadLetter, ending: Ending) -> Box<Tries> {
    Box::new(Tries {
        attempts: letter.attempts,
        count: row.tries.as_ref().map_or(0, |tries| tries.count).saturating_add(1),
        last_at: letter.failed_at,
        retry_at: letter.failed_at,
        error: letter.error.clone(),
        cause: letter.cause,
        status: letter.status,
        ending: Some(Box::new(ending)),
        ..Tries::default()
    })
}

fn letter_of(Entry { row, event }: &Entry) -> DeadLetter {
    let Tries { attempts, error, cause, status, last_at, .. } = row.tries.as_deref().cloned().unwrap_or_default();
    DeadLetter { event: event.clone(), attempts, error, cause, status, failed_at: last_at }
}

/// As the settings are now, so that an operator can lead the copies away from a topic that is down.
fn topic_for<'a>(row: &'a Row, rules: &'a Policy) -> Option<&'a String> {
    match &row.ending()?.copy_to {
        CopyTo::Nowhere => None,
        CopyTo::DeadLetterTopic => rules.settings.retry.dead_letter_topic.as_ref(),
        CopyTo::Topic(topic) => Some(topic),
    }
}

impl Dispatcher {
    /// The next dead letters to publish to their topics. A feed has one such batch out at a time.
    pub fn poll_forwards(&mut self) -> Option<Forwards> {
        let rules = &self.rules;
        self.feeds.iter_mut().enumerate().find_map(|(id, feed)| {
            let spent =
                feed.attached.as_mut()?.spent.as_mut().filter(|it| !it.is_publishing && !it.batch.is_empty())?;
            spent.is_publishing = true;
            let forward = |entry: &Entry| {
                let topic = topic_for(&entry.row, rules)?.clone();
                Some(Forward { topic, letter: letter_of(entry), rank: entry.row.rank })
            };
            let letters = spent.batch.values().filter_map(forward).collect();
            Some(Forwards { letters, feed: id, generation: feed.generation })
        })
    }

    /// Takes one outcome for each letter.
    pub fn handle_forwarded(&mut self, now: Timestamp, forwards: Forwards, outcomes: Vec<ForwardOutcome>) {
        let feed = &mut self.feeds[forwards.feed];
        let Some(attached) = feed.attached.as_mut().filter(|_| feed.generation == forwards.generation) else { return };
        let mut batch = std::mem::take(&mut attached.spent().batch);
        let mut failure = None;
        for (Forward { topic, rank, .. }, outcome) in forwards.letters.into_iter().zip(outcomes) {
            if let ForwardOutcome::Failed(reason) = outcome {
                failure = Some((topic, reason));
            } else if let Some(entry) = batch.remove(&rank) {
                let is_kept = outcome == ForwardOutcome::Refused || entry.row.ending().is_some_and(|it| it.is_kept);
                attached.end(now, &entry.row, true, letter_of(&entry), is_kept);
            }
        }
        let spent = attached.spent();
        spent.is_publishing = false;
        spent.needs_pass |= !batch.is_empty();
        match failure {
            Some((topic, reason)) => spent.fail(now, Some(topic), reason),
            None => spent.succeed(true),
        }
    }
}

impl AttachedFeed {
    fn spent(&mut self) -> &mut SpentEvents {
        self.spent.get_or_insert_default()
    }

    /// On attaching. `setback` is the last attachment's.
    pub fn look_for_spent(&mut self, rules: &Policy, setback: Option<Setback>) {
        let has_read_nothing = self.status.cursor.seq == 1 && self.unread() > 0;
        let may_be_in_log = has_read_nothing && (rules.settings.retry.dead_letter_topic.is_some() || setback.is_some());
        let needs_pass = self.unfinished.tried > 0;
        if may_be_in_log || needs_pass || setback.is_some() {
            self.spent = Some(Box::new(SpentEvents { may_be_in_log, needs_pass, setback, ..SpentEvents::default() }));
        }
    }

    /// Ends an event that has left memory, keeping its letter or not. Says whether the next commit finishes it.
    /// `policy` is its consumer's own, or the subscription's.
    pub fn give_up_retrying(
        &mut self,
        now: Timestamp,
        rules: &Policy,
        WindowEntry { row, event, stored, .. }: &WindowEntry,
        letter: DeadLetter,
        policy: &RetryPolicy,
        is_kept: bool,
    ) -> bool {
        let copy_to = match &policy.dead_letter_topic {
            None => CopyTo::Nowhere,
            topic if *topic == rules.settings.retry.dead_letter_topic => CopyTo::DeadLetterTopic,
            Some(topic) => CopyTo::Topic(topic.clone()),
        };
        let mut has_setback = false;
        if let Some(spent) = &mut self.spent {
            // An operator can park an event that is spent already.
            spent.batch.remove(&row.rank);
            let is_over = !spent.has_events() && now > spent.retry_at() + SETBACK_KEPT;
            spent.setback.take_if(|_| is_over);
            has_setback = spent.setback.as_ref().is_some_and(|setback| setback.failure.topic.is_none());
        }
        let must_wait = copy_to != CopyTo::Nowhere || (is_kept && has_setback);
        if must_wait {
            self.spend(row, event, *stored, spent_tries(row, &letter, Ending { is_kept, copy_to }));
        } else {
            self.end(now, row, *stored, letter, is_kept);
        }
        self.leave_lane(now, row, true);
        !must_wait
    }

    fn end(&mut self, now: Timestamp, row: &Row, stored: bool, letter: DeadLetter, is_kept: bool) {
        if !is_kept {
            return self.finish(now, row, stored, Disposition::Discarded);
        }
        let tries = spent_tries(row, &letter, Ending { is_kept, copy_to: CopyTo::Nowhere });
        self.next_commit.settlements.push((row.id.clone(), Settlement::Tried(tries.clone())));
        self.next_commit.request.spent_rows.push(spent_row(row, tries));
        self.next_commit.has_letters = true;
        self.dead_letter(row, stored, letter);
    }

    /// Stores an event that is not in memory as spent. `tries` have its ending.
    pub fn spend(&mut self, row: &Row, event: &Arc<Event>, stored: bool, tries: Box<Tries>) {
        self.next_commit.settlements.push((row.id.clone(), Settlement::Tried(tries.clone())));
        let spent = spent_row(row, tries);
        self.unfinished.remove(row);
        self.unfinished.add(&spent);
        if stored {
            self.rewrite(row.rank, spent);
        } else {
            self.shelve(spent, event.clone());
        }
        self.spent().needs_pass = true;
    }

    /// Takes in an event that an earlier owner left spent at a broker.
    pub fn shelve_spent(&mut self, Entry { row, event }: Entry) {
        self.shelve(spent_row(&row, row.tries.clone().unwrap_or_default()), event);
        self.spent().needs_pass = true;
    }

    /// The settings have changed, so what failed may now succeed.
    pub fn review_spent(&mut self) {
        if let Some(spent) = &mut self.spent {
            spent.setback.take_if(|setback| setback.failure.topic.is_some());
        }
    }

    pub fn plan_spent(&mut self, now: Timestamp, demand: Demand, reads: &mut Reads) {
        self.spent.take_if(|spent| !spent.has_events() && spent.setback.is_none() && !spent.may_be_in_log);
        if self.spent.is_none() {
            return;
        }
        let (max, is_readable) = (self.events_in(demand.room.rule_read).min(BATCH_MAX), self.is_readable());
        let spent = self.spent();
        if spent.may_be_in_log && is_readable && demand.ahead == 0 {
            reads.log = reads.log.max(BULK_READ);
        }
        if spent.wants_read() && spent.retry_at() <= now {
            if spent.pass.is_none() {
                (spent.needs_pass, spent.pass_has_failed) = (false, false);
            }
            let after = *spent.pass.get_or_insert_default();
            reads.lanes.push(LaneRead { lane: Lane::SPENT, after, through: LAST_RANK, max });
        }
    }

    /// Takes in what a response says of the dead letters of its `commit`, before any of its reads.
    pub fn note_letters(&mut self, now: Timestamp, commit: &Commit, response: &mut Response) {
        if let Some(refused) = response.refused_letters.take() {
            refused.rows.iter().for_each(|row| self.unfinished.add(row));
            self.spent().fail(now, None, refused.reason);
        } else if let Some(spent) = self.spent.as_mut().filter(|_| commit.has_letters) {
            spent.succeed(false);
        }
        if let Some(spent) = self.spent.as_mut().filter(|_| !response.log.is_empty()) {
            spent.may_be_in_log &= response.log.iter().any(|entry| entry.row.tries.is_some());
        }
    }

    /// Takes in a read of [`Lane::SPENT`].
    pub fn take_spent(&mut self, now: Timestamp, rules: &Policy, batch: Batch) {
        let spent = self.spent();
        if now < spent.retry_at() {
            return;
        }
        spent.pass = batch.entries.last().map(|entry| entry.row.rank).or(spent.pass).filter(|_| !batch.complete);
        for mut entry in batch.entries {
            match self.take_unwritten(&entry.row, &entry.event) {
                Some(Settlement::Finished(disposition)) => {
                    self.finish(now, &entry.row, true, disposition);
                    continue;
                }
                Some(Settlement::Tried(tries)) if tries.ending.is_some() => entry.row.tries = Some(tries),
                _ => {}
            }
            if topic_for(&entry.row, rules).is_some() {
                self.spent().batch.insert(entry.row.rank, entry);
            } else {
                // Also if it was to be discarded, since it has no copy.
                self.end(now, &entry.row, true, letter_of(&entry), true);
            }
        }
    }

    pub fn has_spent(&self) -> bool {
        self.spent.as_ref().is_some_and(|spent| spent.has_events())
    }

    pub fn next_spent_read(&self) -> Option<Timestamp> {
        self.spent.as_ref().filter(|spent| spent.wants_read()).map(|spent| spent.retry_at())
    }

    pub fn spent_bytes(&self) -> u64 {
        self.spent.iter().flat_map(|spent| spent.batch.values()).map(|entry| weight(&entry.event)).sum()
    }

    pub fn letter_failure(&self) -> Option<Arc<LetterFailure>> {
        let spent = self.spent.as_ref().filter(|spent| spent.has_events())?;
        Some(spent.setback.as_ref()?.failure.clone())
    }
}
