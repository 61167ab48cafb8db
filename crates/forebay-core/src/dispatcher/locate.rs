//! Finding one event by its id, to say where it is or to park it.

use super::track::{CommitPoint, Slot, Stage, Track};
use super::{Dispatcher, FeedId};
use crate::event::EventId;
use crate::feed::{DeadLetter, Found, Row};
use crate::ledger::Fate;
use crate::time::Timestamp;

pub(super) struct Search {
    pub id: EventId,
    token: u64,
    park: bool,
}

/// Where an event stands with one subscription.
#[derive(Clone, Debug)]
pub enum Position {
    /// The feed is detached, so no one knows.
    Unreachable,
    NotReceived,
    Unread,
    Waiting {
        row: Box<Row>,
        in_flight: bool,
    },
    Dead(Box<DeadLetter>),
    Finished(Option<Fate>),
    /// It has just been parked, durably once this point has passed.
    Parked(CommitPoint),
}

/// The answer to [`Dispatcher::locate`].
#[derive(Clone, Debug)]
pub struct Located {
    pub token: u64,
    pub position: Position,
}

impl Dispatcher {
    /// Looks for an event and, with `park`, makes it a dead letter if it is unfinished. The answer comes from
    /// [`Self::poll_located`] under the caller's `token`.
    pub fn locate(&mut self, feed: FeedId, id: EventId, park: bool, token: u64) {
        match &mut self.feeds[feed].track {
            Some(track) => track.searches.push_back(Search { id, token, park }),
            None => self.located.push_back(Located { token, position: Position::Unreachable }),
        }
    }

    pub fn poll_located(&mut self) -> Option<Located> {
        self.located.pop_front()
    }

    pub(super) fn answer_searches(&mut self, now: Timestamp, id: FeedId, answers: impl Iterator<Item = Found>) {
        let feed = &mut self.feeds[id];
        let Some(track) = &mut feed.track else { return };
        for found in answers {
            let Some(search) = track.searches.pop_front() else { return };
            let position = match track.next_step(&search, found) {
                Step::Answer(position) => position,
                Step::Park(slot) => {
                    track.retire(now, &slot, parked_letter(now, &slot), &self.rules.settings.retry, true);
                    let mut point = CommitPoint::default();
                    point.include(id, feed.generation, track.next_request_number());
                    Position::Parked(point)
                }
                Step::AskAgain => {
                    track.searches.push_back(search);
                    continue;
                }
            };
            self.located.push_back(Located { token: search.token, position });
        }
    }
}

enum Step {
    Answer(Position),
    Park(Box<Slot>),
    /// The event has moved since the back end looked, or must be read first.
    AskAgain,
}

fn parked_letter(now: Timestamp, slot: &Slot) -> DeadLetter {
    let (attempts, error) = match &slot.row.tries {
        Some(tries) => (tries.attempts, format!("parked by an operator after: {}", tries.error)),
        None => (0, "parked by an operator".into()),
    };
    DeadLetter { event: slot.event.clone(), attempts, error, failed_at: now }
}

impl Track {
    fn next_step(&mut self, search: &Search, found: Found) -> Step {
        if let Some(slot) = self.slots.values().find(|slot| slot.row.id == search.id) {
            let (row, in_flight) = (Box::new(slot.row.clone()), slot.stage == Stage::Out);
            let parked = search.park.then(|| self.remove(row.rank)).flatten();
            return parked.map_or(Step::Answer(Position::Waiting { row, in_flight }), Step::Park);
        }
        Step::Answer(match found {
            Found::Open => return Step::AskAgain,
            Found::Shelved(entry) if self.draft.touched.contains(&entry.row.rank) => return Step::AskAgain,
            Found::Shelved(entry) if search.park => {
                let slot = Slot { row: entry.row, event: entry.event, stored: true, stage: Stage::Behind };
                return Step::Park(Box::new(slot));
            }
            Found::Unread { published_at } if search.park && self.is_readable() => {
                self.catch_up_to = self.catch_up_to.max(Some(published_at));
                return Step::AskAgain;
            }
            Found::Shelved(entry) => Position::Waiting { row: Box::new(entry.row), in_flight: false },
            Found::Unread { .. } => Position::Unread,
            Found::Dead(letter) => Position::Dead(letter),
            Found::Finished(fate) => Position::Finished(fate),
            Found::Unknown => Position::NotReceived,
        })
    }

    pub(super) fn abandon_searches(self) -> impl Iterator<Item = Located> {
        self.searches.into_iter().map(|search| Located { token: search.token, position: Position::Unreachable })
    }
}
