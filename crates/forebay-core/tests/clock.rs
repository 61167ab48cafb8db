//! Steady time and store time, on a simulated machine whose clock is stepped.

use std::time::Duration;

use forebay_core::clock::{ClockOffset, ClockReading, STEP_MIN, SavedClock, SteadyClock};
use forebay_core::feed::Tries;
use forebay_core::time::Timestamp;

const START: Timestamp = Timestamp::from_seconds(1_800_000_000);
const SECOND: Duration = Duration::from_secs(1);
const TEN_MINUTES: i64 = 600;
const TWO_DAYS: i64 = 172_800;
const STEPS: [i64; 4] = [TEN_MINUTES, -TEN_MINUTES, TWO_DAYS, -TWO_DAYS];

struct Machine {
    true_time: Timestamp,
    /// How far its wall clock is ahead of the true time.
    error: ClockOffset,
    started: Timestamp,
    clock: SteadyClock,
}

impl Machine {
    fn new() -> Self {
        Self { true_time: START, error: ClockOffset::ZERO, started: START, clock: SteadyClock::new(START) }
    }

    fn step(&mut self, seconds: i64) {
        self.error.0 += seconds * 1_000_000;
    }

    fn restart(&mut self, downtime: Duration) -> ClockReading {
        self.true_time = self.true_time + downtime;
        (self.started, self.clock) = (self.true_time, SteadyClock::new(self.true_time + self.error));
        self.after(Duration::ZERO)
    }

    fn after(&mut self, time: Duration) -> ClockReading {
        self.true_time = self.true_time + time;
        let monotonic = self.true_time.since(self.started);
        self.clock.read(self.true_time + self.error, monotonic..monotonic)
    }
}

#[test]
fn steady_time_passes_as_true_time_does_whatever_the_steps() {
    let (mut random, mut machine) = (fastrand::Rng::with_seed(14), Machine::new());
    for _ in 0..2000 {
        if random.u8(..4) == 0 {
            machine.step(random.i64(-TWO_DAYS..TWO_DAYS));
        }
        let reading = machine.after(Duration::from_micros(random.u64(..5_000_000)));
        assert_eq!(reading, ClockReading { wall: machine.true_time + machine.error, steady: machine.true_time });
        assert_eq!(reading.steady + machine.clock.offset(), reading.wall);
        assert_eq!(machine.clock.steady_time_of(reading.wall), reading.steady);
    }
}

#[test]
fn neither_a_paused_thread_nor_a_tiny_jump_is_a_step_or_turns_time_back() {
    let mut clock = SteadyClock::new(START);
    let paused = clock.read(START + 5 * SECOND, SECOND..9 * SECOND);
    let jumped = clock.read(START + 9 * SECOND, 9 * SECOND..9 * SECOND);
    let jumped_back = clock.read(jumped.wall - STEP_MIN / 2, 9 * SECOND..9 * SECOND);
    assert_eq!((paused.steady, jumped_back.steady, clock.has_stepped()), (paused.wall, jumped.steady, false));
}

#[test]
fn a_stamp_from_before_a_step_keeps_its_age_and_a_retry_its_wait() {
    for step in STEPS {
        let mut machine = Machine::new();
        let before = machine.after(SECOND);
        machine.after(SECOND);
        machine.step(step);
        machine.after(3 * SECOND);
        assert_eq!(machine.clock.steady_time_of(before.wall), before.steady, "{step}");
        let mut tries = Tries { last_at: before.wall, retry_at: before.wall + 30 * SECOND, ..Tries::default() };
        machine.clock.make_steady(&mut tries);
        assert_eq!(tries.retry_at, before.steady + 30 * SECOND, "{step}");
    }
}

#[test]
fn a_new_stamp_is_never_old_whichever_clock_made_it() {
    for (error_at_start, step) in STEPS.into_iter().flat_map(|step| [(0, step), (-step, step)]) {
        let mut machine = Machine::new();
        machine.step(error_at_start);
        machine.restart(Duration::ZERO);
        machine.after(3600 * SECOND);
        machine.step(step);
        let now = machine.after(SECOND);
        // Ours, and that of a broker whose clock is right or a little ahead.
        for stamp in [now.wall, machine.true_time, machine.true_time + 2 * SECOND] {
            assert_eq!(machine.clock.steady_time_of(stamp), now.steady, "{error_at_start} then {step}");
        }
    }
}

#[test]
fn a_retry_stored_by_a_fast_clock_waits_no_longer_than_its_backoff() {
    let mut machine = Machine::new();
    let (now, last_at) = (machine.after(SECOND), START + Duration::from_secs(TWO_DAYS as u64));
    let mut tries = Tries { last_at, retry_at: last_at + 30 * SECOND, ..Tries::default() };
    machine.clock.make_steady(&mut tries);
    assert_eq!(tries.retry_at, now.steady + 30 * SECOND);
}

/// How much store time passes in a restart of five seconds, with a step before it and one during it.
fn counted_downtime(while_running: i64, while_stopped: i64) -> Duration {
    let mut machine = Machine::new();
    machine.step(while_running);
    let last = machine.after(SECOND);
    let saved = SavedClock { offset: ClockOffset::between(last.wall, last.steady), latest: last.steady };
    machine.step(while_stopped);
    let resumed = saved.resume(machine.restart(5 * SECOND).wall);
    assert!(resumed >= last.steady);
    resumed.since(last.steady)
}

#[test]
fn store_time_carries_on_across_a_restart() {
    for step in STEPS {
        assert_eq!(counted_downtime(step, 0), 5 * SECOND, "a step of {step} that was seen");
        assert_eq!(counted_downtime(0, -step.abs()), Duration::ZERO, "set back by {step} while stopped");
        assert!(counted_downtime(step, -step) <= 5 * SECOND, "a step of {step}, put right while stopped");
    }
    assert_eq!(counted_downtime(0, 0), 5 * SECOND);
    assert_eq!(counted_downtime(0, TEN_MINUTES), 605 * SECOND, "a step forward while stopped is downtime");
}
