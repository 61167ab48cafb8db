//! Finding one event by its id, to say where it is or to park it.

use super::attached_feed::{AttachedFeed, CommitPoint, Stage, WindowEntry};
use super::{Dispatcher, FeedId};
use crate::cause::Cause;
use crate::event::EventId;
use crate::feed::{DeadLetter, Found, Row};
use crate::ledger::Disposition;
use crate::time::Timestamp;

pub(super) struct Search {
    pub id: EventId,
    token: u64,
    park: bool,
}

/// Where an event stands with one subscription.
#[derive(Clone, Debug)]
pub enum EventState {
    /// The feed is detached, so no one knows.
    Unreachable,
    NotReceived,
    Unread,
    Waiting {
        row: Box<Row>,
        in_flight: bool,
        /// The unfinished event at the head of its lane, if that is another.
        behind: Option<EventId>,
    },
    Dead(Box<DeadLetter>),
    Finished(Option<Disposition>),
    /// It has just been parked, durably once this point has passed.
    Parked(CommitPoint),
}

/// The answer to [`Dispatcher::locate`].
#[derive(Clone, Debug)]
pub struct Located {
    pub token: u64,
    pub position: EventState,
}

impl Dispatcher {
    /// Looks for an event and, with `park`, makes it a dead letter if it is unfinished. The answer comes from
    /// [`Self::poll_located`] under the caller's `token`.
    pub fn locate(&mut self, feed: FeedId, id: EventId, park: bool, token: u64) {
        match &mut self.feeds[feed].attached {
            Some(attached) => attached.searches.push_back(Search { id, token, park }),
            None => self.located.push_back(Located { token, position: EventState::Unreachable }),
        }
    }

    pub fn poll_located(&mut self) -> Option<Located> {
        self.located.pop_front()
    }

    pub(super) fn answer_searches(&mut self, now: Timestamp, id: FeedId, answers: impl Iterator<Item = Found>) {
        let feed = &mut self.feeds[id];
        let Some(attached) = &mut feed.attached else { return };
        for found in answers {
            let Some(search) = attached.searches.pop_front() else { return };
            let position = match attached.next_step(&search, found) {
                Step::Answer(position) => position,
                Step::Park(window_entry) => {
                    self.ended_tries.note_park(now, &feed.topic, &window_entry, &self.rules.settings);
                    attached.give_up_retrying(
                        now,
                        &self.rules,
                        &window_entry,
                        parked_letter(now, &window_entry),
                        &self.rules.settings.retry,
                        true,
                    );
                    let mut point = CommitPoint::default();
                    point.include(id, feed.generation, attached.next_request_number());
                    EventState::Parked(point)
                }
                Step::AskAgain => {
                    attached.searches.push_back(search);
                    continue;
                }
            };
            self.located.push_back(Located { token: search.token, position });
        }
    }
}

enum Step {
    Answer(EventState),
    Park(Box<WindowEntry>),
    /// The event has moved since the back end looked, or must be read first.
    AskAgain,
}

fn parked_letter(now: Timestamp, window_entry: &WindowEntry) -> DeadLetter {
    let (attempts, error) = match &window_entry.row.tries {
        Some(tries) => (tries.attempts, format!("parked by an operator after: {}", tries.error)),
        None => (0, "parked by an operator".into()),
    };
    let status = window_entry.row.tries.as_ref().and_then(|tries| tries.status);
    DeadLetter {
        event: window_entry.event.clone(),
        attempts,
        error,
        cause: Some(Cause::Parked),
        status,
        failed_at: now,
    }
}

impl AttachedFeed {
    fn next_step(&mut self, search: &Search, found: Found) -> Step {
        if let Some(window_entry) = self.window.values().find(|window_entry| window_entry.row.id == search.id) {
            let (row, in_flight) = (Box::new(window_entry.row.clone()), window_entry.stage == Stage::Out);
            let behind = self.ahead_of(&row);
            let parked = search.park.then(|| self.remove(row.rank)).flatten();
            return parked.map_or(Step::Answer(EventState::Waiting { row, in_flight, behind }), Step::Park);
        }
        Step::Answer(match found {
            Found::Open => return Step::AskAgain,
            Found::Shelved(entry) if self.next_commit.touched.contains(&entry.row.rank) => return Step::AskAgain,
            Found::Shelved(entry) if search.park => {
                return Step::Park(Box::new(WindowEntry::new(*entry, true)));
            }
            Found::Unread { published_at } if search.park && self.is_readable() => {
                self.catch_up_to = self.catch_up_to.max(Some(published_at));
                return Step::AskAgain;
            }
            Found::Shelved(entry) => {
                EventState::Waiting { behind: self.ahead_of(&entry.row), row: Box::new(entry.row), in_flight: false }
            }
            Found::Unread { .. } => EventState::Unread,
            Found::Dead(letter) => EventState::Dead(letter),
            Found::Finished(disposition) => EventState::Finished(disposition),
            Found::Unknown => EventState::NotReceived,
        })
    }

    pub(super) fn abandon_searches(self) -> impl Iterator<Item = Located> {
        self.searches.into_iter().map(|search| Located { token: search.token, position: EventState::Unreachable })
    }
}
