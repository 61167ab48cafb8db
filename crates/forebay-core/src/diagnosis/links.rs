//! Which raised finding explains which.

use foldhash::HashMap;

use super::status::{Finding, FindingRef};
use super::words::counted;
use crate::time::Timestamp;

/// What is the matter with a subscription. Its findings of one trouble are one cause and that cause's symptoms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Trouble {
    Detached,
    /// Paused, disabled, expired, orphaned or drained.
    Halted,
    Absent,
    Failures,
    Poison,
    HotKey,
    Filter,
    /// It delivers, and not fast enough.
    Pace,
}

/// Where a finding's rule puts the blame.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Blame {
    pub trouble: Option<Trouble>,
    pub suspects: Vec<FindingRef>,
    /// The host that fails, and how. Subscriptions for which both are the same have one cause.
    pub host: Option<(String, String)>,
    /// The requests that it has in flight, if the host is overloaded.
    pub load: u32,
}

/// Among the findings of one trouble, the first here is the cause. Of two in one row, the older is.
const CAUSES_FIRST: [&[&str]; 11] = [
    &["cannot-attach", "disabled", "expired", "left-paused", "orphaned", "filter-errors"],
    &["events-failing", "breaker-open"],
    &["poison-event"],
    &["consumer-absent"],
    &["expiring"],
    &["stalled"],
    &["backlog-growing", "backlog-full"],
    &["loss-imminent"],
    &["events-discarded"],
    &["events-lost"],
    &["dead-letters"],
];

fn precedence(finding: &Finding) -> (bool, usize, Timestamp, &str) {
    let code = finding.code.as_str();
    let is_its_name = matches!(
        (finding.blame.trouble, code),
        (Some(Trouble::Poison), "poison-event") | (Some(Trouble::HotKey), "hot-key")
    );
    let row = CAUSES_FIRST.iter().position(|row| row.contains(&code)).unwrap_or(CAUSES_FIRST.len());
    (!is_its_name, row, finding.since, code)
}

/// Whether `cause` comes before `symptom` in one trouble. They must have one subject.
pub(super) fn explains(cause: &Finding, symptom: &Finding) -> bool {
    cause.blame.trouble.is_some()
        && cause.blame.trouble == symptom.blame.trouble
        && precedence(cause) < precedence(symptom)
}

/// Some findings, and which explains which.
pub(super) struct Links<'a> {
    pub findings: Vec<&'a Finding>,
    causes: Vec<Option<usize>>,
    others_on_host: HashMap<usize, (String, u64)>,
}

impl<'a> Links<'a> {
    pub fn among(findings: impl Iterator<Item = &'a Finding>) -> Self {
        let findings = Vec::from_iter(findings);
        let mut causes = direct_causes(&findings);
        let others_on_host = join_hosts(&findings, &mut causes);
        Self { findings, causes, others_on_host }
    }

    /// A copy of one, whose `caused_by` is the cause that nothing else here explains.
    pub fn linked(&self, index: usize) -> Finding {
        let (causes, mut finding) = (&self.causes, self.findings[index].clone());
        // No rule suspects a finding that could suspect it in turn. The limit is for what an earlier run left.
        let chain = std::iter::successors(causes[index], |cause| causes[*cause]).take(CAUSES_FIRST.len());
        let root = chain.last().filter(|root| causes[*root].is_none());
        finding.caused_by = root.map(|root| self.findings[root].reference());
        if let Some((host, others)) = self.others_on_host.get(&index) {
            let verb = if *others == 1 { "fails" } else { "fail" };
            let sentence = format!(" {} to {host} {verb} in the same way.", counted(*others, "other subscription"));
            finding.why += &sentence;
            finding.redacted.iter_mut().for_each(|sentences| sentences[1] += &sentence);
        }
        finding
    }
}

fn direct_causes(findings: &[&Finding]) -> Vec<Option<usize>> {
    let places: HashMap<(&str, &str), usize> =
        findings.iter().map(|finding| (&*finding.code, &*finding.subject)).zip(0..).collect();
    let mut firsts: HashMap<(&str, Trouble), usize> = HashMap::default();
    for (index, finding) in findings.iter().enumerate() {
        if let Some(trouble) = finding.blame.trouble {
            let first = firsts.entry((&finding.subject, trouble)).or_insert(index);
            if precedence(finding) < precedence(findings[*first]) {
                *first = index;
            }
        }
    }
    let cause_of = |(index, finding): (usize, &Finding)| {
        let first = finding.blame.trouble.map(|trouble| firsts[&(&*finding.subject, trouble)]);
        // Only a finding from an earlier run has a `caused_by` at this point.
        let suspects = finding.blame.suspects.iter().chain(&finding.caused_by);
        let raised = suspects.filter_map(|suspect| places.get(&(&*suspect.code, &*suspect.subject)).copied());
        first.into_iter().chain(raised).find(|cause| *cause != index)
    };
    findings.iter().copied().enumerate().map(cause_of).collect()
}

/// Of the causes on one host, the one that loads it most, or else the oldest, explains the others. Returns each such
/// one, with its host and their number. One that is not monitored never explains one that is.
fn join_hosts(findings: &[&Finding], causes: &mut [Option<usize>]) -> HashMap<usize, (String, u64)> {
    let mut on_hosts: Vec<(&(String, String), usize)> = (findings.iter().zip(0..))
        .filter_map(|(finding, index)| finding.blame.host.as_ref().filter(|_| causes[index].is_none()).zip(Some(index)))
        .collect();
    on_hosts.sort_by_key(|(host, index)| {
        let finding = findings[*index];
        (*host, !finding.monitored, std::cmp::Reverse(finding.blame.load), finding.since, &finding.subject)
    });
    let mut joined = HashMap::default();
    for group in on_hosts.chunk_by(|one, next| one.0 == next.0).filter(|group| group.len() > 1) {
        let ((host, _), first) = group[0];
        group[1..].iter().for_each(|(_, index)| causes[*index] = Some(first));
        joined.insert(first, (host.clone(), group.len() as u64 - 1));
    }
    joined
}
