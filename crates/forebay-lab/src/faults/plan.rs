//! What a seed picks before it starts: the settings, the load, and the mix of faults.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use forebay_core::event::NewEvent;
use forebay_core::filter::Filter;
use forebay_core::order::OrderBy;
use forebay_core::retry::{Backoff, DeadLetterPolicy};
use forebay_core::settings::{Mode, Overflow, Resume, SubscriptionSettings};

use super::steps::Step;

/// Bodies are slices of this, so that large ones reach the limits on bytes at no cost.
static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; 1 << 20].into());
static FILTER: LazyLock<Filter> = LazyLock::new(|| Filter::compile("!has(attributes.noise)").expect("it is valid CEL"));

#[derive(Debug)]
pub(super) struct SeedSettings {
    pub mode: Mode,
    pub topics: usize,
    pub retention: Option<Duration>,
    pub max_events: Option<u64>,
    pub ack_delay: Duration,
    pub steps: u64,
    /// Each step as many times as its weight; a seed leaves some out altogether, so that others go further.
    pub mix: Vec<Step>,
    pub failures_in_100: u32,
    keys: u32,
    hot_in_100: u32,
    delayed_in_100: u32,
    poison_in_100: u32,
    body_bytes_max: usize,
    pub burst_max: usize,
    /// The most memory that the dispatcher is allowed, where that is scarce.
    pub scarce_memory: Option<u64>,
}

pub(super) fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

pub(super) fn one_in(random: &mut Rng, chances: u32) -> bool {
    random.u32(..chances) == 0
}

/// From a millisecond up to `max` of them, with short ones as likely as long.
pub(super) fn span(random: &mut Rng, max: u32) -> Duration {
    Duration::from_secs_f64(f64::from(max).powf(random.f64()) / 1000.0)
}

impl SeedSettings {
    pub fn new(random: &mut Rng) -> Self {
        let weighed = |(step, weight, is_optional)| {
            let weight = if is_optional && random.bool() { 0 } else { random.usize(1..=weight) };
            std::iter::repeat_n(step, weight)
        };
        Self {
            mix: Step::WEIGHTS.into_iter().flat_map(weighed).collect(),
            mode: pick(random, &[Mode::Push, Mode::Pull, Mode::Handler]),
            topics: random.usize(1..=2),
            retention: one_in(random, 3).then(|| Duration::from_millis(random.u64(200..20_000))),
            max_events: one_in(random, 3).then(|| random.u64(1..50)),
            ack_delay: Duration::from_millis(pick(random, &[0, 5])),
            steps: random.u64(50..800),
            failures_in_100: pick(random, &[0, 5, 30, 90]),
            keys: pick(random, &[0, 1, 3, 10, 200]),
            hot_in_100: pick(random, &[0, 0, 90, 99]),
            delayed_in_100: pick(random, &[0, 0, 5, 50]),
            poison_in_100: pick(random, &[0, 1, 10]),
            body_bytes_max: pick(random, &[100, 100, 100, ZEROS.len()]),
            burst_max: if one_in(random, 25) { 2500 } else { pick(random, &[1, 4, 20]) },
            scarce_memory: one_in(random, 3).then(|| pick(random, &[1 << 10, 1 << 14, 1 << 18, 1 << 22])),
        }
    }

    pub fn event(&self, random: &mut Rng) -> NewEvent {
        let mut event = NewEvent::new(ZEROS.slice(..random.usize(..=self.body_bytes_max)));
        if self.keys > 0 && !one_in(random, 20) {
            let key = if random.u32(..100) < self.hot_in_100 { 0 } else { random.u32(..self.keys) };
            event = event.with_key(&key.to_string());
        }
        if random.u32(..100) < self.delayed_in_100 {
            event.delay = Some(span(random, 5000)).filter(|delay| self.retention.is_none_or(|limit| *delay < limit));
        }
        if random.u32(..100) < self.poison_in_100 {
            event = event.with_attribute("poison", "");
        }
        if one_in(random, 5) { event.with_attribute("noise", "") } else { event }
    }

    pub fn settings(&self, random: &mut Rng) -> SubscriptionSettings {
        let mut settings = SubscriptionSettings::default();
        settings.order_by =
            pick(random, &[OrderBy::Key, OrderBy::Key, OrderBy::Partition, OrderBy::Topic, OrderBy::None]);
        settings.filter = one_in(random, 5).then(|| FILTER.clone());
        settings.concurrency = Some(pick(random, &[1, 2, 8, 64]));
        settings.adaptive = one_in(random, 6);
        settings.batch_size = pick(random, &[1, 5, 100]);
        settings.push_batch = pick(random, &[1, 1, 3, 16]);
        settings.rate_limit = one_in(random, 8).then(|| pick(random, &[20.0, 1000.0]));
        settings.breaker_threshold = pick(random, &[0, 2, 10]);
        settings.breaker_reset = span(random, 3000);
        settings.breaker_reset_is_stated = random.bool();
        settings.absent_after = span(random, 5000);
        settings.resume = if one_in(random, 8) { Resume::Latest } else { Resume::Strict };
        settings.expire_after = one_in(random, 10).then(|| Duration::from_millis(random.u64(500..10_000)));
        settings.max_backlog_age = one_in(random, 6).then(|| Duration::from_millis(random.u64(100..10_000)));
        settings.max_backlog = one_in(random, 4).then(|| random.u64(1..100));
        settings.max_backlog_bytes = one_in(random, 10).then(|| random.u64(1..20) * self.body_bytes_max as u64);
        settings.overflow = pick(random, &[Overflow::Block, Overflow::DropOldest, Overflow::DropNewest]);
        let retry = &mut settings.retry;
        retry.max_attempts = pick(random, &[1, 2, 5]);
        retry.backoff = pick(random, &[Backoff::Constant, Backoff::LinearRandom, Backoff::ExponentialRandom]);
        retry.retry_delay = if one_in(random, 4) { Duration::ZERO } else { span(random, 2000) };
        let policies =
            [DeadLetterPolicy::Dlq, DeadLetterPolicy::Dlq, DeadLetterPolicy::Discard, DeadLetterPolicy::Requeue];
        retry.dead_letter = pick(random, &policies);
        if one_in(random, 5) {
            retry.retry_schedule = (0..random.usize(1..4)).map(|_| span(random, 5000)).collect();
        }
        settings.disable_after = one_in(random, 6).then(|| span(random, 10_000));
        settings
    }
}
