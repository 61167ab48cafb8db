//! The findings, one rule for each, and the record of which are raised for a subject.

mod conditions;
pub(super) mod events;
pub(super) mod halted;
pub(super) mod outbox;
pub(super) mod refusals;
pub(super) mod server;
mod sharing;
pub(super) mod subscription;
pub(super) mod topic;

use super::Timing;
use super::command::Definitions;
use super::explanation::Explanation;
use super::inherited::Inherited;
use super::links::explains;
use super::status::{Finding, FindingChange, Severity, SubjectKind};
use crate::time::Timestamp;

/// What is the same for every finding of one code.
#[derive(Clone, Copy, Debug)]
pub(super) struct FindingKind {
    pub code: &'static str,
    severity: Severity,
    /// How many surveys in a row its cause must be gone before it clears.
    surveys_to_clear: u32,
}

const fn kind(code: &'static str, severity: Severity, surveys_to_clear: u32) -> FindingKind {
    FindingKind { code, severity, surveys_to_clear }
}

/// What a rule is told of its own finding.
#[derive(Clone, Copy)]
pub(super) struct FindingState {
    /// When it was raised, if it is. A raised finding holds on weaker evidence than raised it, so it does not flap.
    pub since: Option<Timestamp>,
    reword: bool,
}

pub(super) enum Verdict {
    Clear,
    /// The cause is there; the sentences are absent if the last ones still serve.
    Holds(Option<(String, Explanation)>),
}

impl FindingState {
    pub fn is_raised(self) -> bool {
        self.since.is_some()
    }

    /// The finding holds. Its sentences are written only when they are wanted.
    pub fn raise(self, sentences: impl FnOnce() -> (String, Explanation)) -> Verdict {
        Verdict::Holds(self.reword.then(sentences))
    }
}

#[derive(Debug)]
struct Raised {
    finding: Finding,
    surveys_without_cause: u32,
    surveys_since_worded: u32,
    announced: bool,
    /// It is from an earlier run, and this one has not yet seen its cause.
    inherited: bool,
}

/// What goes for all the rules of one subject in one survey.
#[derive(Clone, Copy)]
pub(super) struct RuleContext<'a> {
    pub timing: Timing,
    pub subject: &'a str,
    pub subject_kind: SubjectKind,
    pub definitions: Definitions<'a>,
    /// Its numbers have moved, so its findings are worded afresh.
    pub changed: bool,
    /// Too little is known so far to clear what an earlier run raised.
    pub warming_up: bool,
    pub monitored: bool,
}

/// The raised findings of one subject.
#[derive(Debug, Default)]
pub(super) struct ActiveFindings(Vec<Raised>);

impl ActiveFindings {
    const SURVEYS_PER_REWORDING: u32 = 10;

    /// Takes out of `inherited` the findings that are this subject's.
    pub fn claim(inherited: &mut Inherited, subject: &str, kinds: impl Iterator<Item = FindingKind> + Clone) -> Self {
        let ours = inherited.take(subject, |finding| kinds.clone().any(|kind| kind.code == finding.code));
        Self(ours.into_iter().map(|finding| Raised::new(finding, true)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.0.iter().map(|raised| &raised.finding)
    }

    pub fn evaluate(
        &mut self,
        context: RuleContext,
        kind: FindingKind,
        rule: impl FnOnce(FindingState) -> Verdict,
        changes: &mut Vec<FindingChange>,
    ) {
        let Some(index) = self.0.iter().position(|raised| raised.finding.code == kind.code) else {
            if let Verdict::Holds(Some(sentences)) = rule(FindingState { since: None, reword: true }) {
                self.0.reserve_exact(1);
                self.0.push(Raised::new(finding(context, kind, context.timing.now, sentences), false));
            }
            return;
        };
        let raised = &mut self.0[index];
        let since = raised.finding.since;
        raised.surveys_since_worded += 1;
        let reword = context.changed || raised.surveys_since_worded >= Self::SURVEYS_PER_REWORDING;
        match rule(FindingState { since: Some(since), reword }) {
            Verdict::Holds(sentences) => {
                (raised.surveys_without_cause, raised.inherited) = (0, false);
                if let Some(sentences) = sentences {
                    let worded = finding(context, kind, since, sentences);
                    // Whoever is alerted by warnings has not heard of it yet.
                    raised.announced &=
                        worded.severity <= raised.finding.severity && (raised.finding.monitored || !worded.monitored);
                    (raised.finding, raised.surveys_since_worded) = (worded, 0);
                }
            }
            Verdict::Clear if raised.inherited && context.warming_up => {}
            Verdict::Clear if raised.surveys_without_cause < kind.surveys_to_clear => raised.surveys_without_cause += 1,
            Verdict::Clear => changes.extend(self.0.remove(index).cleared()),
        }
    }

    /// Takes back the raises not yet reported that another of these findings explains, unless they are critical.
    pub fn drop_new_symptoms(&mut self) {
        let is_symptom = |it: &Raised| {
            !it.announced
                && it.finding.severity < Severity::Critical
                && self.findings().any(|other| explains(other, &it.finding))
        };
        let mut symptoms = Vec::from_iter(self.0.iter().map(is_symptom)).into_iter();
        self.0.retain(|_| symptoms.next() == Some(false));
        self.0.shrink_to_fit();
    }

    /// Reports the raises not yet reported, of those that `allowed` lets through.
    pub fn announce(&mut self, mut allowed: impl FnMut(&Finding) -> bool, changes: &mut Vec<FindingChange>) {
        for raised in self.0.iter_mut().filter(|raised| !raised.announced && allowed(&raised.finding)) {
            raised.announced = true;
            changes.push(FindingChange { finding: raised.finding.clone(), active: true });
        }
    }

    /// Clears everything: the subject is gone.
    pub fn close(&mut self, changes: &mut Vec<FindingChange>) {
        changes.extend(self.0.drain(..).filter_map(Raised::cleared));
    }
}

impl Raised {
    fn new(finding: Finding, inherited: bool) -> Self {
        Self { finding, surveys_without_cause: 0, surveys_since_worded: 0, announced: inherited, inherited }
    }

    fn cleared(self) -> Option<FindingChange> {
        self.announced.then_some(FindingChange { finding: self.finding, active: false })
    }
}

fn finding(
    context: RuleContext,
    kind: FindingKind,
    since: Timestamp,
    (what, explanation): (String, Explanation),
) -> Finding {
    let Explanation { why, mut fix, mut advice, blame, severity } = explanation;
    advice.shrink_to_fit();
    if let Some(lines) = context.definitions.lines_in_file(&fix, &advice) {
        fix = format!("{fix} {lines}");
    }
    let ([what, why, fix], redacted) = super::private::separate([what, why, fix]);
    Finding {
        code: kind.code.into(),
        severity: severity.unwrap_or(kind.severity),
        subject: context.subject.into(),
        what,
        why,
        fix,
        since,
        subject_kind: Some(context.subject_kind),
        caused_by: None,
        command: context.definitions.command(&advice),
        monitored: context.monitored,
        advice,
        redacted,
        blame,
    }
}
