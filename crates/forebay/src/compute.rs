//! Work that a user's input sizes: filters, schemas, searches, large bodies. It runs here, and not on the threads that
//! answer HTTP and drive subscriptions.
//!
//! Work comes in pieces, such as one event. Each piece is tried with the least [`Effort`], and again with the next if
//! that was too little. Trivial pieces so never leave the caller's thread, and since each greater effort has threads of
//! its own, a piece never waits for one that is far larger. Those threads work in short slices, and give each to the
//! [`Subject`] that has lately had least.
//!
//! The pool belongs to the process, as the processors do. Its threads start when needed and end when idle.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use forebay_core::event::Event;
use forebay_core::filter::Filter;
use forebay_core::json::{Document, Recent, Shared};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A slice ends with the first piece that ends after this.
const INLINE_SLICE: Duration = Duration::from_micros(200);
const SLICE: Duration = Duration::from_millis(1);
/// What each subject has had is halved this often.
const HALF_LIFE: Duration = Duration::from_secs(1);
const FORGOTTEN_BELOW: Duration = Duration::from_micros(10);
const IDLE_MAX: Duration = Duration::from_secs(2);
const THREADS_PER_EFFORT_MAX: usize = 4;
const STACK_BYTES: usize = 8 * 1024 * 1024;

static POOLS: LazyLock<[Pool; 3]> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    [Effort::Short, Effort::Medium, Effort::Long]
        .map(|effort| Pool::new(effort, (cores / 2).clamp(1, THREADS_PER_EFFORT_MAX)))
});
static PARSED: LazyLock<Recent> = LazyLock::new(Recent::default);

/// Whom work is for. Subjects share the threads equally, however many jobs each has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subject(u64);

impl Subject {
    /// Such as `("subscription", "billing")` or `("publish", "orders")`.
    pub fn new(kind: &str, name: &str) -> Self {
        Self(xxh3_64_with_seed(name.as_bytes(), xxh3_64(kind.as_bytes())))
    }
}

/// How large one piece of work may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// On the caller's own thread.
    Inline,
    Short,
    Medium,
    /// Whatever it takes.
    Long,
}

impl Effort {
    /// The most bytes that a piece may parse or write.
    pub fn bytes(self) -> usize {
        match self {
            Self::Inline => 32 * 1024,
            Self::Short => 1024 * 1024,
            Self::Medium | Self::Long => usize::MAX,
        }
    }

    /// The most steps of a filter that a piece may take.
    pub fn steps(self) -> u64 {
        match self {
            Self::Inline => 1000,
            Self::Short => 20_000,
            Self::Medium => 200_000,
            Self::Long => u64::MAX,
        }
    }

    /// Parses a body, unless it is too large. Off the caller's thread, everyone who asks for the same body at about the
    /// same time shares the result.
    pub fn parse(self, body: &[u8]) -> Option<Shared> {
        let parse = || if self == Self::Inline { Document::parse(body).into() } else { PARSED.parse(body) };
        (body.len() <= self.bytes()).then(parse)
    }

    fn greater(self) -> Self {
        match self {
            Self::Inline => Self::Short,
            Self::Short => Self::Medium,
            Self::Medium | Self::Long => Self::Long,
        }
    }
}

/// What became of a piece.
pub enum Piece<T> {
    /// It is done, and there are more.
    Next,
    /// It needs a greater effort, and is to be tried again. Never of [`Effort::Long`].
    TooLarge,
    /// The whole job is done.
    Done(T),
}

/// Runs `work`, whose time is in proportion to `bytes`.
pub async fn run<T: Send + 'static>(subject: Subject, bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= Effort::Inline.bytes() {
        return work();
    }
    once(subject, if bytes <= Effort::Short.bytes() { Effort::Short } else { Effort::Medium }, work).await
}

/// Runs `work`, whose time cannot be told beforehand.
pub async fn run_long<T: Send + 'static>(subject: Subject, work: impl FnOnce() -> T + Send + 'static) -> T {
    once(subject, Effort::Long, work).await
}

/// Calls `piece` until it is done. Dropping the future ends the job with its present slice, and a panic reaches the
/// caller.
pub async fn run_pieces<T: Send + 'static>(
    subject: Subject,
    mut piece: impl FnMut(Effort) -> Piece<T> + Send + 'static,
) -> T {
    match slice(&mut piece, Effort::Inline) {
        Piece::Done(outcome) => outcome,
        Piece::Next | Piece::TooLarge => submit(subject, Effort::Short, piece).await,
    }
}

/// Maps `items` in order, a piece for each. `each` gives `None` if it needs a greater effort.
pub async fn map<I: Send + 'static, T: Send + 'static>(
    subject: Subject,
    items: Vec<I>,
    mut each: impl FnMut(&I, Effort) -> Option<T> + Send + 'static,
) -> Vec<T> {
    let mut results = Vec::with_capacity(items.len());
    let piece = move |effort| {
        if let Some(item) = items.get(results.len()) {
            let Some(result) = each(item, effort) else { return Piece::TooLarge };
            results.push(result);
        }
        if results.len() < items.len() { Piece::Next } else { Piece::Done(std::mem::take(&mut results)) }
    };
    run_pieces(subject, piece).await
}

/// The items whose events the filter accepts. One on which it fails is not among them.
pub(crate) async fn accepted<T>(
    subject: Subject,
    topic: &str,
    filter: Option<&Filter>,
    items: Vec<T>,
    event_of: impl Fn(&T) -> Arc<Event>,
) -> Vec<T> {
    let Some(filter) = filter.cloned() else { return items };
    let (topic, events) = (topic.to_owned(), items.iter().map(event_of).collect());
    let each = move |event: &Arc<Event>, effort: Effort| {
        let data = if filter.reads_data() { Some(effort.parse(&event.body)?) } else { None };
        filter.accepts_within(&topic, event, data.as_deref(), effort.steps())
    };
    let verdicts = map(subject, events, each).await;
    items.into_iter().zip(verdicts).filter(|(_, verdict)| *verdict == Ok(true)).map(|(item, _)| item).collect()
}

async fn once<T: Send + 'static>(subject: Subject, effort: Effort, work: impl FnOnce() -> T + Send + 'static) -> T {
    let mut work = Some(work);
    submit(subject, effort, move |_| Piece::Done(work.take().expect("a job ends once it is done")())).await
}

fn slice<T>(piece: &mut impl FnMut(Effort) -> Piece<T>, effort: Effort) -> Piece<T> {
    let until = Instant::now() + if effort == Effort::Inline { INLINE_SLICE } else { SLICE };
    loop {
        match piece(effort) {
            // After a large piece, the next may well be small.
            Piece::Next if effort <= Effort::Short && Instant::now() < until => {}
            outcome => return outcome,
        }
    }
}

async fn submit<T: Send + 'static>(
    subject: Subject,
    effort: Effort,
    mut piece: impl FnMut(Effort) -> Piece<T> + Send + 'static,
) -> T {
    let (reply, outcome) = oneshot::channel();
    let mut reply = Some(reply);
    let job = move |effort: Effort| {
        reply.as_ref().filter(|reply| !reply.is_closed())?;
        let outcome = match catch_unwind(AssertUnwindSafe(|| slice(&mut piece, effort))) {
            Ok(Piece::Next) => return Some(Effort::Short),
            Ok(Piece::TooLarge) => return Some(effort.greater()),
            Ok(Piece::Done(outcome)) => Ok(outcome),
            Err(panic) => Err(panic),
        };
        let _ = reply.take()?.send(outcome);
        None
    };
    pool(effort).push(subject, Box::new(job));
    outcome.await.expect("a job is dropped only once it has answered").unwrap_or_else(|panic| resume_unwind(panic))
}

/// Does one slice, and gives the effort of the next if there is one.
type Job = Box<dyn FnMut(Effort) -> Option<Effort> + Send>;

fn pool(effort: Effort) -> &'static Pool {
    &POOLS[effort as usize - Effort::Short as usize]
}

/// The threads of one effort.
struct Pool {
    effort: Effort,
    threads_max: usize,
    state: Mutex<State>,
    has_jobs: Condvar,
}

struct State {
    queue: FairQueue<Job>,
    threads: usize,
}

impl Pool {
    fn new(effort: Effort, threads_max: usize) -> Self {
        let state = Mutex::new(State { queue: FairQueue::new(Instant::now()), threads: 0 });
        Self { effort, threads_max, state, has_jobs: Condvar::new() }
    }

    fn push(&'static self, subject: Subject, job: Job) {
        let mut state = self.state.lock();
        state.queue.push(subject, job);
        if self.has_jobs.notify_one() || state.threads == self.threads_max {
            return;
        }
        let thread = std::thread::Builder::new().name("forebay-compute".into()).stack_size(STACK_BYTES);
        match thread.spawn(|| self.serve()) {
            Ok(_) => state.threads += 1,
            Err(error) if state.threads == 0 => {
                tracing::warn!("cannot start a thread for filters and schemas, so the caller's does the work: {error}");
                self.drain(&mut state);
            }
            Err(_) => {}
        }
    }

    fn serve(&self) {
        // On Linux this is the thread's alone, and elsewhere the whole process's.
        #[cfg(target_os = "linux")]
        if self.effort == Effort::Long {
            let _ = rustix::process::nice(5);
        }
        let mut state = self.state.lock();
        loop {
            self.drain(&mut state);
            if self.has_jobs.wait_for(&mut state, IDLE_MAX).timed_out() && state.queue.is_empty() {
                break;
            }
        }
        state.threads -= 1;
        drop(state);
        if POOLS.iter().all(|pool| pool.state.lock().threads == 0) {
            PARSED.clear();
        }
    }

    fn drain(&self, state: &mut MutexGuard<'_, State>) {
        while let Some((subject, mut job)) = state.queue.pop(Instant::now()) {
            let began = Instant::now();
            let again = MutexGuard::unlocked(state, || match job(self.effort)? {
                effort if effort == self.effort => Some(job),
                effort => {
                    pool(effort).push(subject, job);
                    None
                }
            });
            state.queue.charge(subject, began.elapsed());
            again.into_iter().for_each(|job| state.queue.push(subject, job));
        }
    }
}

/// The next job is one of the subject that has lately had the least time. A subject's own jobs take turns.
struct FairQueue<J> {
    waiting: HashMap<Subject, VecDeque<J>>,
    had: HashMap<Subject, Duration>,
    halved_at: Instant,
}

impl<J> FairQueue<J> {
    fn new(now: Instant) -> Self {
        Self { waiting: HashMap::new(), had: HashMap::new(), halved_at: now }
    }

    fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    fn push(&mut self, subject: Subject, job: J) {
        self.waiting.entry(subject).or_default().push_back(job);
    }

    fn pop(&mut self, now: Instant) -> Option<(Subject, J)> {
        if now.duration_since(self.halved_at) >= HALF_LIFE {
            self.halved_at = now;
            self.had.retain(|_, had| {
                *had /= 2;
                *had >= FORGOTTEN_BELOW
            });
        }
        let (&subject, jobs) = self.waiting.iter_mut().min_by_key(|(subject, _)| self.had.get(subject))?;
        let job = jobs.pop_front()?;
        if jobs.is_empty() {
            self.waiting.remove(&subject);
        }
        Some((subject, job))
    }

    fn charge(&mut self, subject: Subject, time: Duration) {
        *self.had.entry(subject).or_default() += time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subject_that_has_had_least_goes_next_however_many_jobs_the_others_have() {
        let (now, [heavy, light]) = (Instant::now(), ["heavy", "light"].map(|name| Subject::new("test", name)));
        let mut queue = FairQueue::new(now);
        (0..100).for_each(|job| queue.push(heavy, job));
        queue.charge(heavy, SLICE * 3);
        (100..110).for_each(|job| queue.push(light, job));
        let mut next = || queue.pop(now).inspect(|(subject, _)| queue.charge(*subject, SLICE * 2)).unwrap().1;
        assert_eq!([(); 6].map(|()| next()), [100, 101, 0, 102, 1, 103]);
    }

    #[test]
    fn what_a_subject_had_long_ago_is_forgotten() {
        let (now, subject) = (Instant::now(), Subject::new("test", "old"));
        let mut queue = FairQueue::<()>::new(now);
        queue.charge(subject, Duration::from_secs(1));
        (1..=20).for_each(|halvings| assert!(queue.pop(now + HALF_LIFE * halvings).is_none()));
        assert!(queue.had.is_empty());
    }
}
