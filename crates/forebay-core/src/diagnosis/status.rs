//! The documents that the command line, the probes, the metrics and the console all read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::advice::Advice;
use super::links::Blame;
use super::private::without_quotes;
use crate::ledger::{Ledger, Loss};
use crate::repair::RepairStatus;
use crate::settings::{Mode, Table};
use crate::stats::{CircuitState, Counters, State};
use crate::time::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SubscriptionStatus {
    pub name: String,
    pub topics: Vec<String>,
    pub mode: Mode,
    pub state: State,
    pub circuit_state: CircuitState,
    pub as_of: Timestamp,
    pub last_finished_at: Option<Timestamp>,
    /// With `disable_after`: the first failure since the last success.
    #[serde(default)]
    #[schema(required)]
    pub failing_since: Option<Timestamp>,
    /// How long the oldest unfinished event has been due.
    pub lag_seconds: f64,
    /// When, at the present rates, the first event is lost; `null` if never, or if that is unknown.
    pub seconds_until_loss: Option<f64>,
    /// A broker does not say when it drops events, so one may be lost sooner than `seconds_until_loss`.
    #[serde(default)]
    #[schema(required)]
    pub loss_unknown: bool,
    /// Events a second, over `rate_window`.
    pub publish_rate: f64,
    pub finish_rate: f64,
    /// The same two, of just the events that `match` and `filter` accept. `None` if it was read back from JSON.
    #[serde(skip)]
    pub(crate) own_rates: Option<(f64, f64)>,
    /// The mean time of one delivery over `rate_window`, if there was one.
    pub delivery_seconds: Option<f64>,
    /// The mean time that an ack has lately taken to be durable. A key's next event waits for that.
    pub commit_seconds: Option<f64>,
    /// The age at which a waiting event is lost: the least of its topics' retention and `max_backlog_age`.
    pub retention_seconds: Option<f64>,
    /// The limit on what is in flight now; `adaptive` may hold it below the setting.
    pub concurrency: u32,
    pub in_flight: u32,
    pub backlog_bytes: u64,
    /// For those who may not read its events, without the consumer's words.
    pub last_error: Option<String>,
    #[serde(skip)]
    pub(crate) last_error_redacted: Option<String>,
    pub ledger: Ledger,
    pub losses: Vec<Loss>,
    /// Its redrives and replays that are going on in the background.
    #[serde(default)]
    #[schema(required)]
    pub repairs: Vec<RepairStatus>,
    #[schema(value_type = Object)]
    pub settings: Table,
    /// Where each setting came from: `own`, `profile NAME`, `defaults` or `built-in`.
    pub origins: BTreeMap<String, String>,
    /// Whether the file declares it, and so whether it can be changed over HTTP.
    pub declared: bool,
    /// Totals since this server took it up, for metrics.
    #[serde(skip)]
    #[doc(hidden)]
    pub counters: Counters,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct TopicStatus {
    pub name: String,
    pub backend: String,
    pub partitions: u32,
    /// Events ever published.
    pub published: u64,
    /// Events held now, and the bytes of their bodies.
    pub events: u64,
    pub bytes: u64,
    /// Events from `forebay.publish` that are committed and not yet in the topic.
    #[serde(default)]
    pub staged: u64,
    pub last_published_at: Option<Timestamp>,
    pub publish_rate: f64,
    pub as_of: Timestamp,
    /// Of those that are routed by their `match`, the first 1,000.
    pub subscriptions: Vec<String>,
    #[serde(default)]
    #[schema(required)]
    pub subscription_count: u64,
    #[schema(value_type = Object)]
    pub settings: Table,
    pub origins: BTreeMap<String, String>,
    pub declared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

impl Severity {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// What a finding's subject is the name of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SubjectKind {
    Subscription,
    Topic,
    Backend,
    Server,
}

/// Names a finding.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct FindingRef {
    pub code: String,
    pub subject: String,
}

/// Something that is wrong, in sentences with this case's numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Finding {
    pub code: String,
    pub severity: Severity,
    /// The topic's, subscription's or back end's name, or `server`.
    pub subject: String,
    /// `null` in a finding that was stored without it.
    #[serde(default)]
    #[schema(required)]
    pub subject_kind: Option<SubjectKind>,
    pub what: String,
    pub why: String,
    pub fix: String,
    pub since: Timestamp,
    /// The finding that explains this one, and that no other explains.
    #[serde(default)]
    #[schema(required)]
    pub caused_by: Option<FindingRef>,
    /// The fix as a command to paste, where there is one. It holds nothing from events.
    #[serde(default)]
    #[schema(required)]
    pub command: Option<String>,
    /// False if its subject is a subscription that is someone else's to mend.
    #[serde(default = "is_monitored_by_default")]
    #[schema(required)]
    pub monitored: bool,
    /// The steps of `fix`, the main one first.
    #[serde(skip)]
    #[doc(hidden)]
    pub advice: Vec<Advice>,
    /// `what`, `why` and `fix` without what comes from events, where they have any of that.
    #[serde(skip)]
    pub(crate) redacted: Option<Box<[String; 3]>>,
    #[serde(skip)]
    pub(crate) blame: Blame,
}

fn is_monitored_by_default() -> bool {
    true
}

impl Finding {
    /// How another finding's `caused_by` names this one.
    pub fn reference(&self) -> FindingRef {
        FindingRef { code: self.code.clone(), subject: self.subject.clone() }
    }

    /// Leaves out keys and the consumer's words, for those who may not read the subject's events.
    pub fn redact(&mut self) {
        if let Some(sentences) = self.redacted.take() {
            [self.what, self.why, self.fix] = *sentences;
        }
    }

    /// For a finding that was read back from JSON, which does not say what in it comes from events.
    pub(super) fn distrust_quotes(&mut self) {
        // In `fix`, backticks hold commands.
        let [what, fix] = [&self.what, &self.fix].map(|sentence| without_quotes(sentence, &['"']));
        self.redacted = Some(Box::new([what, without_quotes(&self.why, &['"', '`']), fix]));
    }
}

impl SubscriptionStatus {
    /// Leaves out the consumer's words, for those who may not read its events.
    pub fn redact(&mut self) {
        self.last_error.clone_from(&self.last_error_redacted);
    }

    /// Leaves the events that it has filtered out of its ledger and rates, for a customer: they are other customers'.
    pub fn leave_out_others(&mut self) {
        self.ledger.received -= std::mem::take(&mut self.ledger.filtered);
        (self.publish_rate, self.finish_rate) = self.own_rates.unwrap_or((self.publish_rate, self.finish_rate));
    }
}

/// A raise or a clear: the body of an event on `forebay.findings`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FindingChange {
    #[serde(flatten)]
    pub finding: Finding,
    pub active: bool,
}
