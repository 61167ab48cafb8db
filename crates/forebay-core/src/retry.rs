//! How long a failed event waits, and what becomes of it after its last attempt.

use std::time::Duration;

/// A schedule's waits vary by this share either way, so that events which failed together do not return together.
const SCHEDULE_JITTER: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backoff {
    Constant,
    ConstantRandom,
    Linear,
    LinearRandom,
    Exponential,
    ExponentialRandom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeadLetterPolicy {
    Dlq,
    Discard,
    Requeue,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RetryPolicy {
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub retry_delay: Duration,
    pub max_retry_delay: Duration,
    /// The waits between tries. If there are any, they take the place of `max_attempts`, `backoff` and `retry_delay`.
    pub retry_schedule: Vec<Duration>,
    pub dead_letter: DeadLetterPolicy,
    /// Also gets each event that `dlq` keeps or `discard` drops.
    pub dead_letter_topic: Option<String>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_attempts: 6,
            backoff: Backoff::ExponentialRandom,
            retry_delay: Duration::from_secs(1),
            max_retry_delay: Duration::from_secs(600),
            retry_schedule: Vec::new(),
            dead_letter: DeadLetterPolicy::Dlq,
            dead_letter_topic: None,
        }
    }
}

impl RetryPolicy {
    /// The attempts in all.
    #[doc(hidden)]
    pub fn attempts_max(&self) -> u32 {
        if self.is_scheduled() {
            u32::try_from(self.retry_schedule.len() + 1).unwrap_or(u32::MAX)
        } else {
            self.max_attempts
        }
    }

    pub(crate) fn is_scheduled(&self) -> bool {
        !self.retry_schedule.is_empty()
    }

    /// The key that sets how many attempts there are.
    pub(crate) fn attempts_key(&self) -> &'static str {
        if self.is_scheduled() { "retry_schedule" } else { "max_attempts" }
    }

    /// Whether the wait after the last attempt is none at all.
    pub(crate) fn ends_without_wait(&self) -> bool {
        self.retry_schedule.last().unwrap_or(&self.retry_delay).is_zero()
    }

    /// The wait after `attempts` spent attempts. `random` is uniform in 0..1.
    #[doc(hidden)]
    pub fn wait(&self, attempts: u32, random: f64) -> Duration {
        if let Some(last) = self.retry_schedule.last() {
            let wait = self.retry_schedule.get(attempts.saturating_sub(1) as usize).unwrap_or(last);
            let seconds = wait.as_secs_f64() * (1.0 + SCHEDULE_JITTER * (2.0 * random - 1.0));
            return Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        }
        let n = f64::from(attempts.max(1));
        // Past 2^100 any base is beyond the cap, and infinity times a base of zero has no value.
        let doubled = (n - 1.0).min(100.0).exp2();
        let (low, high) = match self.backoff {
            Backoff::Constant => (1.0, 1.0),
            Backoff::ConstantRandom => (0.5, 1.5),
            Backoff::Linear => (n, n),
            Backoff::LinearRandom => (n - 1.0, n + 1.0),
            Backoff::Exponential => (doubled, doubled),
            Backoff::ExponentialRandom => (doubled / 2.0, doubled * 2.0),
        };
        let seconds = self.retry_delay.as_secs_f64() * (low + (high - low) * random);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).min(self.max_retry_delay)
    }

    /// About how long an event that always fails waits, from its first attempt to its last.
    pub(crate) fn total_wait(&self) -> Duration {
        // Of a great many waits, each of so many stands for its neighbours.
        const TERMS_MAX: u32 = 256;
        let waits = self.attempts_max().saturating_sub(1);
        let stride = waits.div_ceil(TERMS_MAX).max(1);
        let term = |done: u32| {
            let alike = stride.min(waits - done);
            self.wait(done + alike.div_ceil(2), 0.5).saturating_mul(alike)
        };
        (0..waits).step_by(stride as usize).map(term).fold(Duration::ZERO, Duration::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(backoff: Backoff) -> Vec<(u128, u128)> {
        let policy = RetryPolicy { backoff, ..RetryPolicy::default() };
        (1..=3).map(|n| (policy.wait(n, 0.0).as_millis(), policy.wait(n, 1.0).as_millis())).collect()
    }

    #[test]
    fn each_backoff_follows_its_formula() {
        assert_eq!(ranges(Backoff::Constant), [(1000, 1000); 3]);
        assert_eq!(ranges(Backoff::ConstantRandom), [(500, 1500); 3]);
        assert_eq!(ranges(Backoff::Linear), [(1000, 1000), (2000, 2000), (3000, 3000)]);
        assert_eq!(ranges(Backoff::LinearRandom), [(0, 2000), (1000, 3000), (2000, 4000)]);
        assert_eq!(ranges(Backoff::Exponential), [(1000, 1000), (2000, 2000), (4000, 4000)]);
        assert_eq!(ranges(Backoff::ExponentialRandom), [(500, 2000), (1000, 4000), (2000, 8000)]);
    }

    #[test]
    fn a_huge_attempt_count_meets_the_cap_and_a_zero_base_stays_zero() {
        let mut policy = RetryPolicy::default();
        assert_eq!(policy.wait(u32::MAX, 0.5), policy.max_retry_delay);
        policy.retry_delay = Duration::ZERO;
        assert_eq!(policy.wait(u32::MAX, 0.5), Duration::ZERO);
    }
}
