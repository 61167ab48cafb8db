//! One run of a plan, watched by the real monitor.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::{Advice, Finding, FindingChange, Monitor, Severity, SubscriptionStatus};
use forebay_core::ledger::Ledger;
use forebay_core::settings::Overflow;
use forebay_core::time::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::LabError;
use crate::scenario::CheckedScenario;
use crate::world::{START, World};

const POINTS_MAX: u32 = 300;

/// What happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = LabOutcome)]
pub struct Outcome {
    /// `concurrency`, or the number of pullers.
    pub consumers: u32,
    pub partitions: u32,
    /// How many consumers work at once when a backlog waits.
    pub busy_consumers: u32,
    /// Events finished a second when a backlog waits.
    pub capacity: f64,
    /// Events acknowledged a second, over the whole run.
    pub throughput: f64,
    /// Events offered a second, bursts aside.
    pub rate: f64,
    pub ledger: Ledger,
    /// Publishes that `overflow = "block"` turned away.
    pub refused: u64,
    /// acked ÷ (acked + dead + discarded + lost); 1 if nothing was finished.
    pub success_rate: f64,
    pub first_loss_seconds: Option<f64>,
    pub max_lag_seconds: f64,
    /// The age at which a waiting event is lost; `null` if never.
    pub retention_seconds: Option<f64>,
    pub duration_seconds: f64,
    /// Each finding raised during the run, as it was worded then.
    pub findings: Vec<RunFinding>,
    pub series: Vec<Point>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = LabFinding)]
pub struct RunFinding {
    #[serde(flatten)]
    pub finding: Finding,
    pub raised_seconds: f64,
    /// `null` if it was still raised at the end.
    pub cleared_seconds: Option<f64>,
}

/// The subscription's status at one moment of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = LabPoint)]
pub struct Point {
    pub seconds: f64,
    pub lag_seconds: f64,
    pub seconds_until_loss: Option<f64>,
    pub backlog: u64,
    pub acked: u64,
    pub lost: u64,
    /// The limit in force, which `adaptive` moves.
    pub concurrency: u32,
}

impl Outcome {
    pub fn is_healthy(&self) -> bool {
        self.ledger.lost == 0 && self.findings.iter().all(|found| found.finding.severity == Severity::Info)
    }
}

fn elapsed(at: Timestamp) -> f64 {
    at.since(START).as_secs_f64()
}

#[derive(Default)]
struct Record {
    findings: Vec<RunFinding>,
    series: Vec<Point>,
    max_lag_seconds: f64,
}

impl Record {
    fn note_change(&mut self, now: Timestamp, FindingChange { finding, active }: FindingChange) {
        match self.findings.iter_mut().find(|known| known.finding.code == finding.code) {
            Some(known) => known.cleared_seconds = (!active).then(|| elapsed(now)),
            None => self.findings.push(RunFinding { finding, raised_seconds: elapsed(now), cleared_seconds: None }),
        }
    }

    fn note_status(&mut self, status: &SubscriptionStatus, is_point: bool) {
        self.max_lag_seconds = self.max_lag_seconds.max(status.lag_seconds);
        self.series.extend(is_point.then(|| Point {
            seconds: elapsed(status.as_of),
            lag_seconds: status.lag_seconds,
            seconds_until_loss: status.seconds_until_loss,
            backlog: status.ledger.backlog(),
            acked: status.ledger.acked,
            lost: status.ledger.lost,
            concurrency: status.concurrency,
        }));
    }
}

pub(crate) fn run(plan: &CheckedScenario, seed: u64) -> Result<Outcome, LabError> {
    let (mut world, mut monitor, mut record) = (World::new(plan, seed), Monitor::default(), Record::default());
    let (interval, end) = (Monitor::interval(&plan.engine), START + plan.run.duration);
    let surveys_per_point = (plan.run.duration.div_duration_f64(interval).ceil() as u32).div_ceil(POINTS_MAX);
    let mut surveys = 0;
    let last = loop {
        let now = end.min(START + interval * surveys);
        world.run_until(now)?;
        world.trim();
        let survey = world.survey();
        monitor.observe(now, &survey).into_iter().for_each(|change| record.note_change(now, change));
        let status = monitor.subscription_status(now, &survey.subscriptions[0]);
        record.note_status(&status, surveys.is_multiple_of(surveys_per_point) || now == end);
        if now == end {
            break status;
        }
        if plan.run.park_poison {
            park_poison(&mut world, &monitor);
        }
        if plan.run.resume_disabled {
            world.resume_if_disabled();
        }
        surveys += 1;
    };
    let (ledger, duration_seconds) = (last.ledger, plan.run.duration.as_secs_f64());
    let settled = ledger.acked + ledger.dead + ledger.discarded + ledger.lost;
    let (busy_consumers, capacity) = saturate(plan, seed);
    Ok(Outcome {
        consumers: plan.consumer.pullers.unwrap_or(plan.subscription.settings.concurrency_for(last.mode)),
        partitions: plan.topic.settings.partitions,
        busy_consumers,
        capacity,
        throughput: ledger.acked as f64 / duration_seconds,
        rate: plan.producer.rate,
        ledger,
        refused: world.refused,
        success_rate: if settled == 0 { 1.0 } else { ledger.acked as f64 / settled as f64 },
        first_loss_seconds: world.first_loss_at.map(elapsed),
        max_lag_seconds: record.max_lag_seconds,
        retention_seconds: last.retention_seconds,
        duration_seconds,
        findings: record.findings,
        series: record.series,
    })
}

fn park_poison(world: &mut World, monitor: &Monitor) {
    for advice in monitor.findings().into_iter().flat_map(|finding| finding.advice) {
        if let Advice::Park(id) = advice {
            world.park(id);
        }
    }
}

/// Gives the same consumers a standing backlog, with no incident, pause or outage, and measures how many work and how fast.
fn saturate(plan: &CheckedScenario, seed: u64) -> (u32, f64) {
    const ROUNDS: u64 = 20;
    let mut plan = CheckedScenario { incidents: Vec::new(), ..plan.clone() };
    (plan.run.paused, plan.consumer.down, plan.consumer.away) = (false, false, Duration::ZERO);
    let settings = &mut Arc::make_mut(&mut plan.subscription).settings;
    let (slots, batch) = match plan.consumer.pullers {
        Some(pullers) => (pullers, settings.batch_size),
        None => (settings.concurrency_for(forebay_core::settings::Mode::Push), settings.push_batch),
    };
    // Times with a long tail need more tries for their mean to show.
    let has_tail = !plan.consumer.handler_spread.is_empty();
    let sample = (u64::from(slots) * u64::from(batch) * ROUNDS).clamp(if has_tail { 40_000 } else { 6000 }, 100_000);
    (settings.max_backlog_age, settings.overflow) = (None, Overflow::Block);
    Arc::make_mut(&mut plan.topic).settings.retention = None;
    (plan.producer.rate, plan.producer.backlog) = (0.0, sample * 2);

    let (mut world, end) = (World::new(&plan, seed), START + Duration::from_secs(365 * 86_400));
    // The first quarter lets the read-ahead and `adaptive` settle.
    let [(from, before, _), (to, after, busy)] = [sample / 4, sample].map(|tries| {
        let mut now = world.now();
        while world.tried_and_acked().0 < tries && world.now() < end {
            now = world.now();
            world.step(end);
        }
        (now, world.tried_and_acked().1, world.take_most_at_once())
    });
    let capacity = if to > from { (after - before) as f64 / to.since(from).as_secs_f64() } else { 0.0 };
    (busy as u32, (capacity * 100.0).round() / 100.0)
}
