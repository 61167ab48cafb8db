//! Findings that an earlier run left raised, about subjects that no survey has shown yet.

use std::collections::BTreeMap;

use super::status::Finding;

/// By subject.
#[derive(Debug, Default)]
pub(super) struct Inherited(BTreeMap<String, Vec<Finding>>);

impl Inherited {
    /// Of two with the same code and subject, the first counts.
    pub fn new(findings: Vec<Finding>) -> Self {
        let mut by_subject = BTreeMap::<_, Vec<Finding>>::new();
        for mut finding in findings {
            finding.distrust_quotes();
            let known = by_subject.entry(finding.subject.clone()).or_insert_with(|| Vec::with_capacity(1));
            if !known.iter().any(|known| (&known.code, known.subject_kind) == (&finding.code, finding.subject_kind)) {
                known.push(finding);
            }
        }
        Self(by_subject)
    }

    pub fn take(&mut self, subject: &str, is_wanted: impl Fn(&Finding) -> bool) -> Vec<Finding> {
        let Some(findings) = self.0.get_mut(subject) else { return Vec::new() };
        let taken = findings.extract_if(.., |finding| is_wanted(finding)).collect();
        if findings.is_empty() {
            self.0.remove(subject);
        }
        taken
    }

    pub fn forget(&mut self, is_unwanted: impl Fn(&Finding) -> bool) {
        self.0.values_mut().for_each(|findings| findings.retain(|finding| !is_unwanted(finding)));
    }

    pub fn all(&self) -> impl Iterator<Item = &Finding> {
        self.0.values().flatten()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Finding> + use<> {
        std::mem::take(&mut self.0).into_values().flatten()
    }
}
