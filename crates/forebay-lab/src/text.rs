//! A run and a scenario, for a person to read.

use forebay_core::diagnosis::Finding;
use forebay_core::diagnosis::words::{count, counted, rate, seconds, span};
use serde_json::Value;

use crate::run::{Outcome, RunFinding};
use crate::scenario::keys::IncidentKind;
use crate::scenario::{CheckedScenario, Scenario};

const CHART_ROWS: usize = 8;
const CHART_COLUMNS: usize = 60;

pub(crate) fn value(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub(crate) fn incidents(plan: &CheckedScenario) -> String {
    let each = plan.incidents.iter().map(|(at, kind, incident)| match kind {
        IncidentKind::Outage => format!("the consumers are down for {} at {}", span(incident.lasts), span(*at)),
        IncidentKind::Poison => format!("a poison event at {}", span(*at)),
        IncidentKind::Burst => format!("a burst of {} at {}", counted(incident.events, "event"), span(*at)),
    });
    Some(each.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty()).unwrap_or("none".into())
}

/// The scenario as a file that gives the same run.
pub(crate) fn settings(scenario: &Scenario) -> String {
    let mut lines = Vec::new();
    for (name, written) in scenario.written() {
        let (heading, tables) = match &written {
            Value::Array(tables) => (format!("[[{name}]]"), &tables[..]),
            table => (format!("[{name}]"), std::slice::from_ref(table)),
        };
        for table in tables.iter().filter_map(Value::as_object).filter(|table| !table.is_empty()) {
            let keys =
                table.iter().filter_map(|(key, value)| Some(format!("{key} = {}", toml::Value::try_from(value).ok()?)));
            lines.extend([heading.clone()].into_iter().chain(keys));
        }
    }
    lines.join("\n")
}

pub(crate) fn findings(outcome: &Outcome) -> String {
    let each = outcome.findings.iter().map(|RunFinding { finding, raised_seconds, cleared_seconds }| {
        let severity = finding.severity.as_str();
        let until = cleared_seconds.map(|at| format!(", cleared at {}", clock(at))).unwrap_or_default();
        let cause = finding.caused_by.as_ref().map(|by| format!(", caused by {}", by.code)).unwrap_or_default();
        let heading =
            format!("{} {} on {} ({severity}{cause}{until})", clock(*raised_seconds), finding.code, finding.subject);
        format!("{heading}\n  what  {}\n  why   {}\n  fix   {}", finding.what, finding.why, finding.fix)
    });
    each.collect::<Vec<_>>().join("\n")
}

/// A run may bear a real subscription's name, and its events' ids are made up. So none of its words may work if pasted.
pub(crate) fn drop_real_commands(finding: &mut Finding) {
    finding.command = None;
    let (subject, is_disabled) = (finding.subject.clone(), finding.code == "disabled");
    let harmless = |code: &str| match code.split(' ').collect::<Vec<_>>()[..] {
        ["forebay", "subscriptions", "park", ..] => "fix it".into(),
        ["forebay", "subscriptions", "resume", ..] if is_disabled => "fix it".into(),
        ["forebay", "subscriptions", "resume", ..] => "resume".into(),
        ["forebay", "trace", ..] => "forebay trace TOPIC ID".into(),
        ref words @ ["forebay", ..] => {
            words.iter().map(|word| if *word == subject { "NAME" } else { word }).collect::<Vec<_>>().join(" ")
        }
        _ => code.to_owned(),
    };
    for sentence in [&mut finding.what, &mut finding.why, &mut finding.fix] {
        let pieces = sentence.split('`').enumerate();
        let pieces = pieces.map(|(index, piece)| if index % 2 == 1 { harmless(piece) } else { piece.to_owned() });
        *sentence = pieces.collect::<Vec<_>>().join("`").replace("consumer.invalid:80", "the target");
    }
}

/// `1:15`.
fn clock(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    format!("{}:{:02}", whole / 60, whole % 60)
}

impl Outcome {
    /// A chart of lag against retention, and the figures of the run.
    pub fn describe(&self) -> String {
        format!("{}\n\n{}", self.chart(), self.summary())
    }

    fn summary(&self) -> String {
        let ledger = &self.ledger;
        let first_loss =
            self.first_loss_seconds.map(|at| format!(" (the first at {})", seconds(at))).unwrap_or_default();
        let rare = [(ledger.dead, "dead"), (ledger.discarded, "discarded"), (ledger.filtered, "filtered")];
        let rare = rare.into_iter().chain([(ledger.skipped, "skipped"), (self.refused, "refused")]);
        let rare: String = rare
            .filter(|(events, _)| *events > 0)
            .map(|(events, disposition)| format!(", {} {disposition}", count(events)))
            .collect();
        let success = match ledger.acked {
            0 => "none is delivered".into(),
            // Rounded down, so that only a run without a failure shows 100.
            _ => format!("{}% succeed", (self.success_rate * 10_000.0).floor() / 100.0),
        };
        let codes: Vec<&str> = self.findings.iter().map(|found| found.finding.code.as_str()).collect();
        [
            format!(
                "Consumers  {} on {}; {} can be busy, for a capacity of {}",
                count(self.consumers.into()),
                counted(self.partitions.into(), "partition"),
                count(self.busy_consumers.into()),
                rate(self.capacity)
            ),
            format!(
                "Flow       {} in, {} out; lag at most {}",
                rate(self.rate),
                rate(self.throughput),
                seconds(self.max_lag_seconds)
            ),
            format!(
                "Events     {} acked, {} lost{first_loss}{rare}, {} waiting; {success}",
                count(ledger.acked),
                count(ledger.lost),
                count(ledger.backlog()),
            ),
            format!("Findings   {}", if codes.is_empty() { "none".into() } else { codes.join(", ") }),
        ]
        .join("\n")
    }

    fn chart(&self) -> String {
        // Against a retention that is far away, the lag would be a flat line.
        let near = self
            .retention_seconds
            .filter(|retention| *retention <= (self.max_lag_seconds * 10.0).max(self.duration_seconds));
        let top = near.unwrap_or(self.max_lag_seconds.max(1.0));
        let columns: Vec<(f64, bool)> = (0..CHART_COLUMNS).map(|column| self.column(column, top)).collect();
        let title = match (near, self.retention_seconds) {
            (Some(_), _) => "Lag against retention (┄); x marks loss".into(),
            (None, Some(far)) => format!("Lag; retention is {}", seconds(far)),
            (None, None) => "Lag; events are kept for ever".into(),
        };
        let rows = (0..CHART_ROWS).rev().map(|row| {
            let label = if row == CHART_ROWS - 1 { seconds(top) } else { String::new() };
            let empty = if row == CHART_ROWS - 1 && near.is_some() { '┄' } else { ' ' };
            let cell = |(height, _): &(f64, bool)| match ((height - row as f64) * 8.0).ceil().clamp(0.0, 8.0) as usize {
                0 => empty,
                eighths => ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][eighths - 1],
            };
            format!("{label:>9} │{}", columns.iter().map(cell).collect::<String>()).trim_end().to_owned()
        });
        let axis: String = columns.iter().map(|(_, lost)| if *lost { 'x' } else { '─' }).collect();
        let times = format!("{:11}0:00{:>width$}", "", clock(self.duration_seconds), width = CHART_COLUMNS - 4);
        [title].into_iter().chain(rows).chain([format!("{:>9} └{axis}", 0), times]).collect::<Vec<_>>().join("\n")
    }

    /// The greatest lag in one column's time, in rows, and whether anything was lost in it.
    fn column(&self, column: usize, top: f64) -> (f64, bool) {
        let last = self.series.len().saturating_sub(1);
        let (from, to) = (column * last / CHART_COLUMNS, ((column + 1) * last).div_ceil(CHART_COLUMNS));
        let points = self.series.get(from..=to).unwrap_or_default();
        let lag = points.iter().map(|point| point.lag_seconds).fold(0.0, f64::max);
        let lost = points.first().zip(points.last()).is_some_and(|(first, last)| last.lost > first.lost);
        (lag / top * CHART_ROWS as f64, lost)
    }
}
