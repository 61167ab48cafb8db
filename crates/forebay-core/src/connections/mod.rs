//! Shares `max_push_connections` among the subscriptions, so that targets that hang leave room for the rest.

mod rule;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub use self::rule::{TargetHealth, Usage, connection_limit, may_take};

pub const LIMIT_MAX: u32 = 1_000_000;
/// A push without an answer for this long, and for four times as long as its target's answers take, is overdue.
const OVERDUE_AFTER: Duration = Duration::from_secs(1);
const REVIEW_GAP: Duration = Duration::from_millis(100);

/// Names a subscription.
pub type UserId = u64;
/// Names the right to one connection, for one push.
pub type PermitId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Grant(UserId, PermitId),
    /// End this push at once, without blaming its events, and release its permit.
    Revoke(UserId, PermitId),
}

/// Call a `handle_*` method, then [`Self::poll_action`] until it gives nothing. `now` is any monotonic time. While a
/// request waits, call [`Self::handle_time`] at [`Self::next_review`].
///
/// No rule can keep room against more unknown targets than there are connections, since only a push shows that one
/// hangs. So when a subscription that is not known to hang can get no connection at all, an overdue push gives way. And
/// once such requests have waited long, every other permit goes to the newest, which would otherwise wait until each
/// target ahead of it had been found out.
#[derive(Default)]
pub struct ConnectionSharing {
    limit: usize,
    users: BTreeMap<UserId, User>,
    /// The users that hold permits, so that a review costs by the limit and not by the subscriptions.
    holders: BTreeSet<UserId>,
    usage: Usage,
    /// By health. If the first of a queue may not take a connection, none of it may.
    queues: [BTreeSet<Request>; 3],
    actions: VecDeque<Action>,
    last_id: u64,
    next_review: Duration,
    is_turn_of_newest: bool,
}

/// In the order of service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    own: usize,
    misses: u32,
    ticket: u64,
    user: UserId,
}

#[derive(Default)]
struct User {
    health: TargetHealth,
    permits: BTreeMap<PermitId, Permit>,
    ticket: Option<u64>,
    asked_at: Duration,
    answered_at: Option<Duration>,
    /// Rounds of pushes that have hung since the last answer, and when the last one was counted.
    misses: u32,
    missed_at: Duration,
    /// Of recent answers, or of a push that was revoked and might have got one.
    slowest: Duration,
}

struct Permit {
    granted_at: Duration,
    overdue_at: Duration,
    is_revoked: bool,
}

impl User {
    fn request(&self, user: UserId) -> Option<Request> {
        self.ticket.map(|ticket| Request { own: self.permits.len(), misses: self.misses, ticket, user })
    }

    fn is_silent_since(&self, permit: &Permit) -> bool {
        self.answered_at.is_none_or(|at| at <= permit.granted_at)
    }

    fn has_fallen_silent(&self, now: Duration) -> bool {
        self.health == TargetHealth::Answers
            && self.permits.values().any(|permit| permit.overdue_at <= now && self.is_silent_since(permit))
    }

    fn end_push(&mut self, now: Duration, permit: &Permit, was_answered: bool) {
        let took = now.saturating_sub(permit.granted_at);
        if was_answered || permit.is_revoked {
            self.slowest = took.max(self.slowest - self.slowest / 16);
        }
        if was_answered {
            (self.health, self.answered_at, self.misses) = (TargetHealth::Answers, Some(now), 0);
        } else if took >= OVERDUE_AFTER && self.is_silent_since(permit) && self.missed_at <= permit.granted_at {
            // A target that has been answering gets a second chance.
            let is_first = self.answered_at.is_some() && self.misses == 0;
            self.health = if is_first { TargetHealth::Unknown } else { TargetHealth::Hangs };
            (self.misses, self.missed_at) = (self.misses.saturating_add(1), now);
        }
    }
}

impl ConnectionSharing {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Pushes over a lowered limit run to their end.
    pub fn handle_limit(&mut self, now: Duration, limit: usize) {
        self.limit = limit;
        self.grant(now);
    }

    /// `health` is what the subscription's earlier pushes have shown.
    pub fn add_user(&mut self, health: TargetHealth) -> UserId {
        let id = self.next_id();
        let answered_at = (health == TargetHealth::Answers).then_some(Duration::ZERO);
        let misses = u32::from(health == TargetHealth::Hangs);
        self.users.insert(id, User { health, answered_at, misses, ..User::default() });
        id
    }

    pub fn health(&self, id: UserId) -> TargetHealth {
        self.users.get(&id).map(|user| user.health).unwrap_or_default()
    }

    pub fn has_requests(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    /// Also ends its request and its permits.
    pub fn handle_removal(&mut self, now: Duration, id: UserId) {
        self.change(id, |user| *user = User::default());
        self.users.remove(&id);
        self.grant(now);
    }

    /// Asks for one permit. Asking again before it is granted changes nothing.
    pub fn handle_request(&mut self, now: Duration, id: UserId) {
        let ticket = self.next_id();
        self.change(id, |user| {
            if user.ticket.is_none() {
                (user.ticket, user.asked_at) = (Some(ticket), now);
            }
        });
        self.grant(now);
    }

    pub fn handle_withdrawal(&mut self, id: UserId) {
        self.change(id, |user| user.ticket = None);
    }

    /// `was_answered` is `None` if the permit was not used.
    pub fn handle_release(&mut self, now: Duration, id: UserId, permit: PermitId, was_answered: Option<bool>) {
        self.change(id, |user| {
            if let Some((permit, was_answered)) = user.permits.remove(&permit).zip(was_answered) {
                user.end_push(now, &permit, was_answered);
            }
        });
        self.grant(now);
    }

    pub fn next_review(&self) -> Duration {
        self.next_review
    }

    /// Revokes an overdue push for each subscription that is left with nothing.
    pub fn handle_time(&mut self, now: Duration) {
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW_GAP;
        // Otherwise they would take each connection that a healthy subscription lets go, until their time-out.
        let silent = self.holders().filter(|(_, user)| user.has_fallen_silent(now));
        for id in Vec::from_iter(silent.map(|(id, _)| id)) {
            self.change(id, |user| user.health = TargetHealth::Unknown);
        }
        let deserving = [TargetHealth::Answers, TargetHealth::Unknown].map(|kind| &self.queues[kind as usize]);
        let starved = deserving.into_iter().flat_map(|queue| queue.iter().take_while(|next| next.own == 0));
        let starved = starved.take(self.limit).count();
        if starved == 0 {
            return;
        }
        let (mut overdue, mut under_way) = (Vec::new(), 0);
        for (id, user) in self.holders() {
            for (&permit, Permit { overdue_at, is_revoked, .. }) in &user.permits {
                under_way += usize::from(*is_revoked);
                if !is_revoked && *overdue_at <= now {
                    overdue.push((user.health == TargetHealth::Answers, Reverse(permit), id));
                }
            }
        }
        // The newest go first, and a quarter always stay, so that pushes still reach their answer or their time-out.
        overdue.sort_unstable();
        overdue.truncate(overdue.len().saturating_sub(self.limit / 4).min(starved.saturating_sub(under_way)));
        for (_, Reverse(permit), id) in overdue {
            if let Some(held) = self.users.get_mut(&id).and_then(|user| user.permits.get_mut(&permit)) {
                held.is_revoked = true;
                self.actions.push_back(Action::Revoke(id, permit));
            }
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn holders(&self) -> impl Iterator<Item = (UserId, &User)> {
        self.holders.iter().filter_map(|id| Some((*id, self.users.get(id)?)))
    }

    fn grant(&mut self, now: Duration) {
        while let Some(Request { user: id, .. }) = self.next_to_serve(now) {
            self.is_turn_of_newest = !self.is_turn_of_newest;
            let permit = self.next_id();
            self.change(id, |user| {
                let overdue_at = now + OVERDUE_AFTER.max(user.slowest * 4);
                user.permits.insert(permit, Permit { granted_at: now, overdue_at, is_revoked: false });
                user.ticket = None;
            });
            self.actions.push_back(Action::Grant(id, permit));
        }
    }

    fn next_to_serve(&self, now: Duration) -> Option<Request> {
        let first = |health: TargetHealth| {
            let request = self.queues[health as usize].first();
            request.filter(|request| may_take(self.limit, self.usage, health, request.own))
        };
        let next =
            TargetHealth::ALL.into_iter().filter_map(first).min_by_key(|request| (request.own, request.ticket))?;
        let has_waited_long = |user: &User| user.asked_at + OVERDUE_AFTER <= now;
        if !self.is_turn_of_newest || next.own > 0 || !self.users.get(&next.user).is_some_and(has_waited_long) {
            return Some(*next);
        }
        let newest = |health: TargetHealth| {
            let mut without_misses =
                self.queues[health as usize].range(..Request { own: 0, misses: 1, ticket: 0, user: 0 });
            without_misses.next_back().filter(|_| may_take(self.limit, self.usage, health, 0))
        };
        let newest = [TargetHealth::Answers, TargetHealth::Unknown].into_iter().filter_map(newest);
        Some(*newest.max_by_key(|request| request.ticket).unwrap_or(next))
    }

    /// Changes a user, and the totals and queues with it.
    fn change(&mut self, id: UserId, change: impl FnOnce(&mut User)) {
        let Some(user) = self.users.get_mut(&id) else { return };
        self.usage[user.health as usize] -= user.permits.len();
        if let Some(request) = user.request(id) {
            self.queues[user.health as usize].remove(&request);
        }
        let was_holder = !user.permits.is_empty();
        change(user);
        match (was_holder, user.permits.is_empty()) {
            (true, true) => _ = self.holders.remove(&id),
            (false, false) => _ = self.holders.insert(id),
            _ => {}
        }
        self.usage[user.health as usize] += user.permits.len();
        self.queues[user.health as usize].extend(user.request(id));
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
