//! Why something is wrong and what to do about it.

use super::advice::{Advice, Fault};
use super::links::{Blame, Trouble};
use super::status::{FindingRef, Severity};

pub(super) struct Explanation {
    pub why: String,
    pub fix: String,
    pub advice: Vec<Advice>,
    pub blame: Blame,
    /// Where this case is more or less serious than its code usually is.
    pub severity: Option<Severity>,
}

impl Explanation {
    pub fn new(why: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { why: why.into(), fix: fix.into(), advice: Vec::new(), blame: Blame::default(), severity: None }
    }

    pub fn advising(mut self, advice: Advice) -> Self {
        self.advice.push(advice);
        self
    }

    pub fn mending(self, fault: Fault) -> Self {
        self.advising(Advice::Mend(fault))
    }

    pub fn of(mut self, trouble: Trouble) -> Self {
        self.blame.trouble = Some(trouble);
        self
    }

    /// If that finding is raised, it is the cause. The first that is named and raised wins.
    pub fn suspecting(mut self, code: &str, subject: &str) -> Self {
        self.blame.suspects.push(FindingRef { code: code.into(), subject: subject.into() });
        self
    }

    pub fn at(mut self, severity: Severity) -> Self {
        self.severity = Some(severity);
        self
    }

    /// Adds a sentence to `why`.
    pub fn noting(mut self, sentence: &str) -> Self {
        self.why = format!("{} {sentence}", self.why);
        self
    }

    /// Adds a second cause.
    pub fn and(mut self, other: Self) -> Self {
        self.why = format!("{} Also: {}", self.why, other.why);
        if other.fix != self.fix {
            self.fix = format!("{} Also: {}", self.fix, other.fix);
        }
        let new: Vec<_> = other.advice.into_iter().filter(|step| !self.advice.contains(step)).collect();
        self.advice.extend(new);
        self
    }
}
