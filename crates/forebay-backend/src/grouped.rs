//! Calls that go together: those that arrive while one group is under way make up the next.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Error, Result};

pub(crate) trait Call: Sized + Send + 'static {
    type Output: Send + 'static;
    const GROUP_MAX: usize = 500;

    /// Gives one output for each call, in order. There is at least one.
    fn run(calls: Vec<Self>) -> impl Future<Output = Result<Vec<Self::Output>>> + Send;
}

type Reply<C> = oneshot::Sender<Result<<C as Call>::Output>>;

/// It has a task only while it has calls. Clones share their groups.
pub(crate) struct Grouped<C: Call>(Arc<Mutex<Queue<C>>>);

struct Queue<C: Call> {
    waiting: VecDeque<(C, Reply<C>)>,
    has_task: bool,
}

impl<C: Call> Default for Grouped<C> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Queue { waiting: VecDeque::new(), has_task: false })))
    }
}

impl<C: Call> Clone for Grouped<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C: Call> Grouped<C> {
    /// A call that is dropped before its group starts is not made.
    pub async fn call(&self, call: C) -> Result<C::Output> {
        let (reply, answer) = oneshot::channel();
        let has_task = {
            let mut queue = self.0.lock();
            queue.waiting.push_back((call, reply));
            std::mem::replace(&mut queue.has_task, true)
        };
        if !has_task {
            tokio::spawn(Task(Some(self.clone())).run());
        }
        answer.await.map_err(|_| Error::Unavailable("a task of the back end stopped".into()))?
    }
}

/// Has the queue until that is empty.
struct Task<C: Call>(Option<Grouped<C>>);

impl<C: Call> Task<C> {
    async fn run(mut self) {
        while let Some((calls, replies)) = self.next_group() {
            match C::run(calls).await {
                Ok(outputs) => replies.into_iter().zip(outputs).for_each(|(reply, output)| _ = reply.send(Ok(output))),
                Err(error) => replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone()))),
            }
        }
    }

    fn next_group(&mut self) -> Option<(Vec<C>, Vec<Reply<C>>)> {
        let grouped = self.0.take()?;
        let mut queue = grouped.0.lock();
        let wanted = std::iter::from_fn(|| queue.waiting.pop_front()).filter(|(_, reply)| !reply.is_closed());
        let (calls, replies): (Vec<_>, Vec<_>) = wanted.take(C::GROUP_MAX).unzip();
        queue.has_task = !calls.is_empty();
        if calls.is_empty() {
            queue.waiting.shrink_to(C::GROUP_MAX);
            return None;
        }
        self.0 = Some(grouped.clone());
        Some((calls, replies))
    }
}

/// After a panic, or with its runtime, the calls that wait fail, and the next one starts a new task.
impl<C: Call> Drop for Task<C> {
    fn drop(&mut self) {
        if let Some(grouped) = self.0.take() {
            *grouped.0.lock() = Queue { waiting: VecDeque::new(), has_task: false };
        }
    }
}
