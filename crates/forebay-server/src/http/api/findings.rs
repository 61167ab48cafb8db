//! What is wrong now, and what has been.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Arc;

use forebay::{ClearedFinding, ClearedFindings, Finding, Severity, Timestamp};
use forebay_core::diagnosis::{SubjectKind, causes_first};
use forebay_core::history::finding_identity;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::parameters::{period, refuse_misspelt};
use crate::http::{Access, Answer, Call, Route, json_answer};

pub fn routes() -> [Route; 1] {
    [Route::new(Method::GET, "/v1/findings", Access::Monitor, findings)
        .about(
            "listFindings",
            "List findings",
            "What is wrong now, from every server on the broker: the most harmful cause first, each followed by its \
             symptoms. With `since`, those that have cleared come after them, the latest first.",
        )
        .query::<FindingsQuery>()
        .gives::<Findings>(200, "The findings.")
        .refuses(&[422, 500, 503])]
}

#[derive(Deserialize, IntoParams)]
struct FindingsQuery {
    /// Also lists what has cleared since this RFC 3339 time, or since this long ago, such as `12h`.
    since: Option<String>,
    /// Of the subscriptions' findings, gives just this one's and their causes.
    subscription: Option<String>,
    /// Gives at most so many raised findings of each code, and counts the rest in `left_out`.
    #[param(value_type = Option<usize>, minimum = 1)]
    per_code: Option<NonZeroUsize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Findings {
    pub findings: Vec<ListedFinding>,
    /// Subscriptions whose findings are left out because the server that owns them did not answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable: Vec<String>,
    /// There were too many, and those that cleared before this time are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub truncated_before: Option<Timestamp>,
    /// What `per_code` left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<LeftOut>,
}

/// How many more findings of one kind there are.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct LeftOut {
    pub code: String,
    pub severity: Severity,
    pub monitored: bool,
    /// Those that no other explains.
    pub causes: u64,
    pub symptoms: u64,
}

impl LeftOut {
    fn of(finding: &Finding) -> Self {
        let (causes, symptoms) = if finding.caused_by.is_none() { (1, 0) } else { (0, 1) };
        Self { code: finding.code.clone(), severity: finding.severity, monitored: finding.monitored, causes, symptoms }
    }

    fn add_to(self, all: &mut Vec<Self>) {
        match all
            .iter_mut()
            .find(|it| (&it.code, it.severity, it.monitored) == (&self.code, self.severity, self.monitored))
        {
            Some(same) => (same.causes, same.symptoms) = (same.causes + self.causes, same.symptoms + self.symptoms),
            None => all.push(self),
        }
    }
}

/// Keeps the first causes and the first symptoms of each kind, and no symptom without its cause. Each cause comes
/// before its symptoms.
fn keep_first(findings: &mut Vec<Finding>, most: usize, left_out: &mut Vec<LeftOut>) {
    let (mut counts, mut has_its_cause) = (BTreeMap::new(), true);
    findings.retain(|finding| {
        let is_cause = finding.caused_by.is_none();
        let kept = counts.entry((finding.code.clone(), finding.severity, finding.monitored, is_cause)).or_insert(0);
        let is_kept = *kept < most && (is_cause || has_its_cause);
        has_its_cause = if is_cause { is_kept } else { has_its_cause };
        *kept += usize::from(is_kept);
        if !is_kept {
            LeftOut::of(finding).add_to(left_out);
        }
        is_kept
    });
}

/// Leaves out the other subscriptions' findings, but for those that explain this one's.
fn keep_those_of(subscription: &str, findings: &mut Vec<Finding>) {
    let own = findings.iter().filter(|finding| finding.subject == subscription);
    let causes: Vec<_> = own.filter_map(|finding| finding.caused_by.clone()).collect();
    findings.retain(|it| {
        it.subject_kind != Some(SubjectKind::Subscription)
            || it.subject == subscription
            || causes.contains(&it.reference())
    });
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ListedFinding {
    #[serde(flatten)]
    pub finding: Finding,
    /// When it cleared; `null` while it is raised.
    #[schema(required)]
    pub until: Option<Timestamp>,
}

async fn findings(call: Arc<Call>) -> Answer {
    refuse_misspelt(&call, &["since", "subscription", "per_code"])?;
    let FindingsQuery { since, subscription, per_code } = call.query()?;
    let past = match period(since.as_deref(), None)?.0 {
        Some(since) => call.app.engine.cleared_findings(since).await?,
        None => ClearedFindings::default(),
    };
    let (mut raised, mut cleared, mut truncated_before) =
        (call.app.engine.findings(), past.findings, past.truncated_before);
    let ours = raised.iter_mut().chain(cleared.iter_mut().map(|cleared| &mut cleared.finding));
    // `consume` names subscriptions, so only an admin reads what a topic's events hold.
    let is_admin = call.caller.is_admin();
    let may_read = |it: &Finding| {
        is_admin || (it.subject_kind == Some(SubjectKind::Subscription) && call.may_read_events(&it.subject))
    };
    ours.filter(|finding| !may_read(finding)).for_each(Finding::redact);

    let (others, unreachable) = call.app.peers.gather::<Findings>(&call, call.app.engine.elsewhere()).await;
    // Every server sees the same topics and back ends.
    let mut seen: BTreeSet<_> = raised.iter().map(finding_identity).collect();
    let mut left_out = Vec::new();
    for other in others {
        other.left_out.into_iter().for_each(|theirs| theirs.add_to(&mut left_out));
        truncated_before = truncated_before.max(other.truncated_before);
        for ListedFinding { finding, until } in other.findings {
            match until {
                Some(until) => cleared.push(ClearedFinding::new(finding, until)),
                None if seen.insert(finding_identity(&finding)) => raised.push(finding),
                None => {}
            }
        }
    }
    // In a history that servers share, another's raise has no clear yet, and so looks cut short.
    let raised_at: BTreeMap<_, _> = raised.iter().map(|it| (finding_identity(it), it.since)).collect();
    cleared.retain(|it| raised_at.get(&finding_identity(&it.finding)).is_none_or(|since| it.until < *since));

    if let Some(name) = &subscription {
        keep_those_of(name, &mut raised);
        cleared.retain(|it| it.finding.subject_kind != Some(SubjectKind::Subscription) || it.finding.subject == *name);
    }
    let mut raised = causes_first(raised);
    if let Some(most) = per_code {
        keep_first(&mut raised, most.get(), &mut left_out);
    }
    let raised = raised.into_iter().map(|finding| ListedFinding { finding, until: None });
    let cleared = ClearedFindings::arranged(cleared).into_iter();
    let cleared = cleared.map(|cleared| ListedFinding { finding: cleared.finding, until: Some(cleared.until) });
    let findings = raised.chain(cleared).collect();
    json_answer(StatusCode::OK, &Findings { findings, unreachable, truncated_before, left_out })
}
