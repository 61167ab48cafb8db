//! The findings, one rule for each, and the record of which are raised for a subject.

pub(super) mod server;
pub(super) mod subscription;
pub(super) mod topic;

use super::Clock;
use super::bottleneck::Remedy;
use super::status::{Finding, FindingChange, Severity};
use crate::time::Timestamp;

/// A finding's name and manners.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    code: &'static str,
    severity: Severity,
    /// How many surveys in a row its cause must be gone before it clears.
    linger: u32,
}

const fn kind(code: &'static str, severity: Severity, linger: u32) -> Kind {
    Kind { code, severity, linger }
}

/// What a rule is told of its own finding.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// When it was raised, if it is. A raised finding holds on weaker evidence than raised it, so it does not flap.
    pub since: Option<Timestamp>,
    reword: bool,
}

pub(super) enum Verdict {
    Clear,
    /// The cause is there; the sentences are absent if the last ones still serve.
    Holds(Option<(String, Remedy)>),
}

impl Standing {
    pub fn is_raised(self) -> bool {
        self.since.is_some()
    }

    /// The finding holds. Its sentences are written only when they are wanted.
    pub fn raise(self, sentences: impl FnOnce() -> (String, Remedy)) -> Verdict {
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
pub(super) struct Hearing<'a> {
    pub clock: Clock,
    pub subject: &'a str,
    /// Its numbers have moved, so its findings are worded afresh.
    pub changed: bool,
    /// Too little is known so far to clear what an earlier run raised.
    pub warming_up: bool,
}

/// The raised findings of one subject.
#[derive(Debug, Default)]
pub(super) struct Docket(Vec<Raised>);

impl Docket {
    const SURVEYS_PER_REWORDING: u32 = 10;

    /// Takes out of `inherited` the findings that are this subject's.
    pub fn claim(inherited: &mut Vec<Finding>, subject: &str, kinds: impl Iterator<Item = Kind> + Clone) -> Self {
        let ours =
            |finding: &mut Finding| finding.subject == subject && kinds.clone().any(|kind| kind.code == finding.code);
        Self(inherited.extract_if(.., ours).map(|finding| Raised::new(finding, true)).collect())
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.0.iter().map(|raised| &raised.finding)
    }

    pub fn hear(
        &mut self,
        hearing: Hearing,
        kind: Kind,
        rule: impl FnOnce(Standing) -> Verdict,
        changes: &mut Vec<FindingChange>,
    ) {
        let Some(index) = self.0.iter().position(|raised| raised.finding.code == kind.code) else {
            if let Verdict::Holds(Some(sentences)) = rule(Standing { since: None, reword: true }) {
                self.0.push(Raised::new(finding(hearing, kind, hearing.clock.now, sentences), false));
            }
            return;
        };
        let raised = &mut self.0[index];
        let since = raised.finding.since;
        raised.surveys_since_worded += 1;
        let reword = hearing.changed || raised.surveys_since_worded >= Self::SURVEYS_PER_REWORDING;
        match rule(Standing { since: Some(since), reword }) {
            Verdict::Holds(sentences) => {
                (raised.surveys_without_cause, raised.inherited) = (0, false);
                if let Some(sentences) = sentences {
                    (raised.finding, raised.surveys_since_worded) = (finding(hearing, kind, since, sentences), 0);
                }
            }
            Verdict::Clear if raised.inherited && hearing.warming_up => {}
            Verdict::Clear if raised.surveys_without_cause < kind.linger => raised.surveys_without_cause += 1,
            Verdict::Clear => changes.extend(self.0.remove(index).cleared()),
        }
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

fn finding(hearing: Hearing, kind: Kind, since: Timestamp, (what, remedy): (String, Remedy)) -> Finding {
    let Remedy { why, fix, advice } = remedy;
    Finding {
        code: kind.code.into(),
        severity: kind.severity,
        subject: hearing.subject.into(),
        what,
        why,
        fix,
        since,
        advice,
    }
}
