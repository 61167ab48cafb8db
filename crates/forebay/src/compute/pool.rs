//! The threads. They belong to the process, as the processors do, and start when needed and end when idle.

use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Effort, PARSED, Subject};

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

/// Does one slice, and gives the effort of the next if there is one.
pub(super) type Job = Box<dyn FnMut(Effort) -> Option<Effort> + Send>;

pub(super) fn submit(subject: Subject, effort: Effort, job: Job) {
    POOLS[effort as usize - Effort::Short as usize].push(subject, job);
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
                    submit(subject, effort, job);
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
    use crate::compute::SLICE;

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
