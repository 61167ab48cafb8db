//! A conversation: commands change the scenario, which is run again when someone asks what happens.

use std::time::Duration;

use forebay_core::diagnosis::words::{count, counted, seconds};
use forebay_core::diagnosis::{Advice, Severity};
use forebay_core::settings::{Mode, parse_duration, show_duration};
use serde_json::Value;

use crate::command::{self, Command, Setting};
use crate::run::{Outcome, run};
use crate::scenario::{CheckedScenario, EVENTS_MAX, Scenario, Section};
use crate::{LabError, Source, text};

const FIX_ROUNDS_MAX: usize = 6;
const UNDO_MAX: usize = 100;

pub struct Session {
    first: Scenario,
    scenario: Scenario,
    earlier: Vec<Scenario>,
    seed: u64,
    /// Of the present scenario, once it has been run.
    outcome: Option<Outcome>,
    /// How many more events may be simulated.
    budget: u64,
    is_live: bool,
    /// What could not be carried over from a live subscription.
    unmeasured: Vec<String>,
    /// The codes of that subscription's real findings.
    real_findings: Vec<String>,
}

impl Session {
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        let (earlier, is_live, unmeasured, real_findings) = Default::default();
        Self {
            first: scenario.clone(),
            scenario,
            earlier,
            seed,
            outcome: None,
            budget: u64::MAX,
            is_live,
            unmeasured,
            real_findings,
        }
    }

    pub fn start(source: &Source, seed: u64) -> Result<Self, LabError> {
        let Source::Live(live) = source else { return Ok(Self::new(source.scenario()?, seed)) };
        let (scenario, unmeasured) = live.scenario()?;
        Ok(Self {
            is_live: true,
            unmeasured,
            real_findings: live.workload.findings.clone(),
            ..Self::new(scenario, seed)
        })
    }

    /// Why the present run may look better than the real thing.
    pub fn caveats(&mut self) -> Result<Vec<String>, LabError> {
        let mut caveats = standstill(&self.scenario)?;
        if self.scenario == self.first {
            let mut missed = self.real_findings.clone();
            let raised = &self.outcome()?.findings;
            missed.retain(|code| raised.iter().all(|found| found.finding.code != *code));
            if !missed.is_empty() {
                caveats.push(format!("The real subscription has {}, which this run does not show.", missed.join(", ")));
            }
        }
        let (first, plan) = (self.first.plan()?, self.scenario.plan()?);
        let at_once = |plan: &CheckedScenario| {
            let settings = &plan.subscription.settings;
            (plan.consumer.pullers.unwrap_or(settings.concurrency_for(Mode::Push)), settings.push_batch)
        };
        let ((slots, batch), (real_slots, real_batch)) = (at_once(&plan), at_once(&first));
        if self.is_live && plan.consumer.capacity.is_none() && (slots > real_slots || batch > real_batch) {
            let assumed = "The consumer is taken to be as quick with more at once, which was not measured";
            caveats
                .push(format!("{assumed}; nor is max_push_connections simulated. Say `set capacity to {real_slots}`."));
        }
        caveats.extend_from_slice(&self.unmeasured);
        Ok(caveats)
    }

    fn what_broke(&mut self) -> Result<String, LabError> {
        if !self.outcome()?.findings.is_empty() {
            return Ok(text::findings(self.outcome()?));
        }
        let caveats = self.caveats()?;
        Ok(if caveats.is_empty() {
            "Nothing broke.".into()
        } else {
            format!("The run raised no finding. {}", caveats.join(" "))
        })
    }

    /// Bounds the work of the whole session, for one that nobody can interrupt.
    pub(crate) fn bounded(self) -> Self {
        Self { budget: 10 * EVENTS_MAX, ..self }
    }

    pub fn scenario(&self) -> &Scenario {
        &self.scenario
    }

    /// What happens with the present settings.
    pub fn outcome(&mut self) -> Result<&Outcome, LabError> {
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => self.run(&self.scenario.clone())?,
        };
        Ok(self.outcome.insert(outcome))
    }

    fn run(&mut self, scenario: &Scenario) -> Result<Outcome, LabError> {
        let plan = scenario.plan()?;
        let spent =
            || LabError(format!("these commands simulate more than the limit of {} events", count(10 * EVENTS_MAX)));
        self.budget = self.budget.checked_sub(plan.events()).ok_or_else(spent)?;
        let mut outcome = run(&plan, self.seed)?;
        outcome.findings.iter_mut().for_each(|found| text::drop_real_commands(&mut found.finding));
        Ok(outcome)
    }

    /// Carries out one command and gives the reply. After an error nothing has changed.
    pub fn say(&mut self, command: &str) -> Result<String, LabError> {
        let mut next = self.scenario.clone();
        let reply = match command::parse(command)? {
            Command::Help => return Ok(command::help()),
            Command::Show => return Ok(text::settings(&self.scenario)),
            Command::WhatBroke => return self.what_broke(),
            Command::FixIt => return self.fix(),
            Command::Undo => return Ok(self.undo().into()),
            Command::Reset => {
                next = self.first.clone();
                "Back at the start.".into()
            }
            Command::Set(setting, value) => change(&mut next, setting, |_| Some(value))?,
            Command::Scale(setting, factor) => change(&mut next, setting, |old| scaled(old, factor))?,
            Command::Add(setting, more) => {
                change(&mut next, setting, |old| Some(command::number(old.as_f64()? + more)))?
            }
            Command::AddIncident(incident) => {
                next.incidents.push(incident);
                format!("Incidents: {}.", text::incidents(&next.plan()?))
            }
            Command::RemoveIncidents(kind) => {
                let written =
                    |incident: &forebay_core::settings::Table| incident.get("kind")?.as_str().map(str::to_lowercase);
                next.incidents.retain(|incident| written(incident).as_deref() != Some(kind));
                format!("Incidents: {}.", text::incidents(&next.plan()?))
            }
        };
        self.adopt(next, None);
        Ok(reply)
    }

    fn adopt(&mut self, next: Scenario, outcome: Option<Outcome>) {
        if next != self.scenario {
            self.earlier.drain(..self.earlier.len().saturating_sub(UNDO_MAX));
            self.earlier.push(std::mem::replace(&mut self.scenario, next));
            self.outcome = outcome;
        }
    }

    fn undo(&mut self) -> &'static str {
        let Some(earlier) = self.earlier.pop() else { return "There is nothing to undo." };
        (self.scenario, self.outcome) = (earlier, None);
        "Undone."
    }

    /// Applies the findings' advice and runs again, for as long as there is advice and it does no harm.
    fn fix(&mut self) -> Result<String, LabError> {
        let (mut scenario, mut outcome, mut lines) = (self.scenario.clone(), self.outcome()?.clone(), Vec::new());
        // While nothing is delivered, no other change can be judged.
        if !standstill(&scenario)?.is_empty() {
            for (section, key, words) in
                [(Section::Run, "paused", "Resumed it."), (Section::Consumer, "down", "Brought the consumer back.")]
            {
                if scenario.value(section, key)? == true {
                    scenario.table_mut(section).remove(key);
                    lines.push(words.to_owned());
                }
            }
            scenario.table_mut(Section::Consumer).remove("away");
            outcome = self.run(&scenario)?;
        }
        for _ in 0..FIX_ROUNDS_MAX {
            let (next, changes) = advised(&scenario, &outcome);
            if changes.is_empty() {
                break;
            }
            let result = self.run(&next)?;
            if result.success_rate < outcome.success_rate {
                lines.push(format!("Tried and took back, since fewer events succeeded: {}", changes.join(" ")));
                break;
            }
            lines.extend(changes);
            (scenario, outcome) = (next, result);
            if outcome.is_healthy() {
                break;
            }
        }
        lines.push(verdict(&outcome, lines.is_empty()));
        self.adopt(scenario, Some(outcome));
        Ok(lines.join("\n"))
    }

    /// Commands worth trying next.
    pub fn suggestions(&mut self) -> Result<Vec<String>, LabError> {
        let plan = self.scenario.plan()?;
        let stands_still = plan.run.paused || plan.consumer.down;
        let outcome = self.outcome()?;
        let by_partition = plan.subscription.settings.order_by == forebay_core::order::OrderBy::Partition;
        let (troubled, capped) =
            (stands_still || !outcome.is_healthy(), by_partition && outcome.consumers > outcome.partitions);
        let crowded = plan.consumer.capacity.is_some() && !plan.subscription.settings.adaptive;
        let calm = !troubled && plan.incidents.is_empty();
        let ideas = [
            (troubled, "what broke?"),
            (troubled, "fix it"),
            (plan.run.paused, "resume"),
            (plan.consumer.down, "bring the consumers back"),
            (crowded, "turn adaptive on"),
            (capped, "double the partitions"),
            (by_partition && (capped || !plan.incidents.is_empty()), "order by key"),
            (!capped && !crowded && outcome.capacity < outcome.rate * 1.5, "double the consumers"),
            (calm, "add a poison event"),
            (calm, "take the consumers down for 20s"),
            (!troubled && plan.events() * 2 <= EVENTS_MAX, "double the rate"),
        ];
        Ok(ideas.into_iter().filter(|(fits, _)| *fits).map(|(_, idea)| idea.to_owned()).take(4).collect())
    }
}

/// What keeps a whole run from delivering anything, though it may be too short to raise a finding.
fn standstill(scenario: &Scenario) -> Result<Vec<String>, LabError> {
    let plan = scenario.plan()?;
    let reasons = [
        (plan.run.paused, "The subscription is paused, so nothing is delivered. Say `resume`."),
        (plan.consumer.down, "The consumer is down, so nothing is delivered. Say `bring the consumers back`."),
    ];
    Ok(reasons.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason.into()).collect())
}

/// Gives a setting the value that `to` makes of its present one, and says what changed.
fn change(
    scenario: &mut Scenario,
    setting: Setting,
    to: impl FnOnce(&Value) -> Option<Value>,
) -> Result<String, LabError> {
    let (section, key) = match setting {
        Setting::Key(section, key) => (section, key),
        Setting::Consumers if scenario.plan()?.consumer.pullers.is_some() => (Section::Consumer, "pullers"),
        Setting::Consumers => (Section::Subscription, "concurrency"),
    };
    let old = scenario.value(section, key)?;
    let new = to(&old)
        .ok_or_else(|| LabError(format!("{key} is {}, which is no amount; set it instead", text::value(&old))))?;
    let mut changed = scenario.clone();
    changed.table_mut(section).insert(key.into(), new);
    let new = changed.value(section, key)?;
    if new == old {
        return Ok(format!("{key} is already {}.", text::value(&old)));
    }
    *scenario = changed;
    Ok(format!("Changed {key} from {} to {}.", text::value(&old), text::value(&new)))
}

fn scaled(value: &Value, factor: f64) -> Option<Value> {
    match value {
        Value::Number(whole) if !whole.is_f64() => Some(command::number((whole.as_f64()? * factor).ceil())),
        Value::Number(amount) => Some(command::number(amount.as_f64()? * factor)),
        _ => {
            let seconds = parse_duration(value.as_str()?).ok()?.as_secs_f64() * factor;
            Some(show_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)).into())
        }
    }
}

/// The scenario with the advice of the earliest finding that has any to follow, and a sentence for each change.
/// Later findings are mostly that one's consequences, and are heard again in the next run.
fn advised(scenario: &Scenario, outcome: &Outcome) -> (Scenario, Vec<String>) {
    let mut findings: Vec<_> = outcome.findings.iter().map(|found| &found.finding).collect();
    findings.sort_by_key(|finding| finding.severity == Severity::Info);
    let mut next = scenario.clone();
    for finding in findings {
        let follow = |advice: &Advice| {
            let (before, (section, key, value)) = (next.clone(), step(&finding.code, advice)?);
            let sentence =
                change(&mut next, Setting::Key(section, key), |_| Some(value)).ok().filter(|_| next != before)?;
            Some(format!("{}: {} {sentence}", finding.code, finding.why))
        };
        let changes: Vec<String> = finding.advice.iter().filter_map(follow).collect();
        if !changes.is_empty() {
            return (next, changes);
        }
    }
    (next, Vec::new())
}

fn step(code: &str, advice: &Advice) -> Option<(Section, &'static str, Value)> {
    Some(match advice {
        Advice::Subscription { key, value } => (Section::Subscription, key, value.clone()),
        Advice::Topic { key, value } => (Section::Topic, key, value.clone()),
        Advice::Park(_) => (Section::Run, "park_poison", true.into()),
        Advice::Resume if code == "disabled" => (Section::Run, "resume_disabled", true.into()),
        Advice::FasterHandler(time) => {
            let time = Duration::from_micros(time.as_micros() as u64);
            (Section::Consumer, "handler_time", show_duration(time).into())
        }
        _ => return None,
    })
}

fn verdict(outcome: &Outcome, changed_nothing: bool) -> String {
    let serious = outcome.findings.iter().filter(|found| found.finding.severity != Severity::Info);
    let left: Vec<String> = serious.map(|found| format!("\n  {}: {}", found.finding.code, found.finding.fix)).collect();
    let losses = match outcome.first_loss_seconds {
        Some(first) => format!("It still loses {}, from {} on.", counted(outcome.ledger.lost, "event"), seconds(first)),
        None => "Nothing is lost.".into(),
    };
    match (outcome.is_healthy(), changed_nothing) {
        (true, true) => "There is nothing to fix.".into(),
        (true, false) => "The run is healthy now.".into(),
        (false, _) => format!("{losses} No setting that the findings name mends the rest:{}", left.concat()),
    }
}
