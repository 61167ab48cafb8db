//! Callers that wait for a commit, a search or a quiet moment. None is answered before the status shows why.

use std::collections::HashMap;

use forebay_core::dispatcher::{CommitPoint, EventState};

use super::Worker;
use crate::error::Result;
use crate::subscription::message::Reply;

type AfterCommit = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
pub(super) struct Replies {
    /// To send at the end of this turn.
    ready: Vec<Box<dyn FnOnce() + Send>>,
    commits: Vec<(CommitPoint, AfterCommit)>,
    searches: HashMap<u64, Reply<EventState>>,
    last_search: u64,
    idle: Vec<Reply<()>>,
    /// Each with whether only local feeds count.
    steady: Vec<(bool, Reply<()>)>,
}

impl Replies {
    pub fn after_turn<T: Send + 'static>(&mut self, reply: Reply<T>, answer: T) {
        self.ready.push(Box::new(move || drop(reply.send(answer))));
    }

    /// `answer` is told whether the changes up to `point` became durable.
    pub fn after_commit<T: Send + 'static>(
        &mut self,
        point: CommitPoint,
        reply: Reply<T>,
        answer: impl FnOnce(Result<()>) -> T + Send + 'static,
    ) {
        self.commits.push((point, Box::new(move |committed| drop(reply.send(answer(committed))))));
    }

    /// Returns the token to search under.
    pub fn after_search(&mut self, reply: Reply<EventState>) -> u64 {
        self.last_search += 1;
        self.searches.insert(self.last_search, reply);
        self.last_search
    }

    pub fn once_idle(&mut self, reply: Reply<()>) {
        self.idle.push(reply);
    }

    pub fn once_steady(&mut self, only_local: bool, reply: Reply<()>) {
        self.steady.push((only_local, reply));
    }

    pub fn has_waiting(&self) -> bool {
        self.commits.len() + self.searches.len() + self.idle.len() + self.steady.len() > 0
    }

    pub fn send(&mut self) {
        self.ready.drain(..).for_each(|send| send());
    }
}

impl Worker {
    /// Finds the callers whose wait is over.
    pub(super) fn collect_replies(&mut self) {
        while let Some(located) = self.dispatcher.poll_located() {
            let Some(reply) = self.replies.searches.remove(&located.token) else { continue };
            match located.position {
                EventState::Parked(point) => self.replies.after_commit(point, reply, |committed| match committed {
                    Ok(()) => EventState::Parked(CommitPoint::default()),
                    Err(_) => EventState::Unreachable,
                }),
                state => self.replies.after_turn(reply, state),
            }
        }
        let Self { replies, dispatcher, attachments, feeds, .. } = self;
        for (point, answer) in replies.commits.extract_if(.., |(point, _)| dispatcher.has_passed(point) != Some(false))
        {
            let committed = dispatcher.has_passed(&point).map(drop).ok_or_else(|| feeds.last_failure(attachments));
            replies.ready.push(Box::new(move || answer(committed)));
        }
        let is_steady =
            |(only_local, reply): &mut (bool, Reply<()>)| reply.is_closed() || attachments.is_steady(*only_local);
        let steady = replies.steady.extract_if(.., is_steady).map(|(_, reply)| reply);
        for reply in steady.chain(replies.idle.extract_if(.., |_| dispatcher.in_flight() == 0)) {
            replies.ready.push(Box::new(move || _ = reply.send(())));
        }
    }
}
