//! Publishing findings to a shared store: once, however many servers see them, and also for a server that has gone.
//!
//! Core's [`Announced`] numbers each raise and clear, and that number is its event's idempotency key.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{SharedCatalog, clock};
use forebay_core::announced::Announced;
use forebay_core::diagnosis::{Finding, FindingChange};
use forebay_core::event::NewEvent;
use forebay_core::names::FINDINGS_TOPIC;
use tokio::time::{Instant, timeout};

use crate::backends::Backends;
use crate::config::LiveConfig;
use crate::error::Result;
use crate::history::History;
use crate::publish::Publisher;
use crate::records::Stored;
use crate::subscription::Subscriptions;

/// Surveys must go on while the store is silent. What is cut short is repeated.
const STORE_WAIT: Duration = Duration::from_secs(2);
const SWEEP_GAP: Duration = Duration::from_secs(5);
/// A sweep reads every record, so with thousands it comes less often.
const SWEEP_GAP_PER_RECORD: Duration = Duration::from_millis(10);
const EXPIRED_PER_SWEEP: usize = 10;

pub(crate) struct Announcer {
    pub store: Arc<dyn SharedCatalog>,
    /// This server's URL.
    pub me: Arc<str>,
    pub config: LiveConfig,
    pub backends: Backends,
    pub subscriptions: Subscriptions,
    pub publisher: Publisher,
    pub history: History,
    pub sweep_at: Instant,
    /// By name: since when a published finding has been this server's to clear, and not raised here.
    pub unseen: BTreeMap<String, Instant>,
}

impl Announcer {
    async fn stored(&self) -> Result<BTreeMap<String, Announced>> {
        Announced::among(&self.store.records_of(Announced::KIND).await?)
    }

    /// What an earlier run of this server left raised.
    pub async fn inherited(&self) -> Vec<Finding> {
        if self.subscriptions.is_unknown() {
            return Vec::new();
        }
        let stored = timeout(STORE_WAIT, self.stored()).await.ok().and_then(Result::ok).unwrap_or_default();
        let raised = stored.into_values().filter(|last| last.cleared_at.is_none() && last.by == *self.me);
        raised.map(|last| last.finding).collect()
    }

    /// Empties `unpublished` unless the store fails. `raised` gives this server's findings.
    pub async fn announce(&mut self, unpublished: &mut VecDeque<FindingChange>, raised: impl FnOnce() -> Vec<Finding>) {
        let store = self.backends.get(&self.config.get().engine.store);
        let is_down = store.is_some_and(|store| store.problem().is_some()) || self.subscriptions.is_unknown();
        if is_down {
            self.unseen.clear();
        } else if !unpublished.is_empty() {
            if timeout(STORE_WAIT, self.publish(unpublished)).await == Ok(Ok(())) {
                unpublished.clear();
            }
        } else if Instant::now() >= self.sweep_at {
            self.sweep_at = Instant::now() + SWEEP_GAP;
            let abandoned = timeout(STORE_WAIT, self.sweep(raised())).await.ok().and_then(Result::ok);
            let abandoned = abandoned.unwrap_or_default();
            self.history.record_findings(&abandoned);
            unpublished.extend(abandoned);
        }
    }

    async fn publish(&self, changes: &VecDeque<FindingChange>) -> Result<()> {
        let names = Vec::from_iter(changes.iter().map(|change| Announced::name_of(&change.finding)));
        let mut stored = Announced::among(&self.store.records_named(Announced::KIND, &names).await?)?;
        let (mut changed, mut events) = (BTreeSet::new(), Vec::new());
        for change in changes {
            let name = Announced::name_of(&change.finding);
            let last = stored.get(&name);
            let Some(next) = Announced::after(last, change, &self.me, clock::now()) else { continue };
            if last.is_none_or(|last| last.count < next.count) {
                let event = NewEvent::json(change).ok().map(|event| event.with_key(&name));
                events.extend(event.map(|event| event.with_idempotency_key(format!("{name}/{}", next.count))));
            }
            stored.insert(name.clone(), next);
            changed.insert(name);
        }
        if !events.is_empty() {
            self.publisher.publish_own(FINDINGS_TOPIC, events).await?;
        }
        let records = changed.iter().map(|name| stored[name].to_record(name)).collect::<Result<Vec<_>>>()?;
        if records.is_empty() { Ok(()) } else { Ok(self.store.save_records(records).await?) }
    }

    /// Gives a clear for each finding whose server has gone or handed its subscription over, once this server has had
    /// time to raise it too and has not. Gives a raise for each that another server has cleared, and this one still has.
    async fn sweep(&mut self, raised: Vec<Finding>) -> Result<Vec<FindingChange>> {
        let (stored, config) = (self.stored().await?, self.config.get());
        self.sweep_at += SWEEP_GAP_PER_RECORD.saturating_mul(stored.len() as u32);
        let now = clock::now();
        let was_cleared_by_another = |finding: &&Finding| {
            let last = stored.get(&Announced::name_of(finding)).filter(|last| last.by != *self.me);
            last.and_then(|last| last.cleared_at).is_some_and(|at| now.since(at) > 2 * SWEEP_GAP)
                && self.subscriptions.subject_of(finding).is_none()
        };
        let raise = |finding: &Finding| {
            let mut finding = finding.clone();
            finding.since = now;
            finding.redact();
            FindingChange { finding, active: true }
        };
        let mut changes: Vec<_> = raised.iter().filter(was_cleared_by_another).map(raise).collect();
        let raised: BTreeSet<_> = raised.iter().map(Announced::name_of).collect();
        let others = self.backends.other_servers(&config.engine.store);
        let is_ours = |last: &Announced| match self.subscriptions.subject_of(&last.finding) {
            Some(subscription) => subscription.has_its_leases(),
            None => !others.contains(&last.by),
        };
        let unseen = stored.iter().filter(|(name, last)| last.cleared_at.is_none() && !raised.contains(*name));
        let since = |name: &String| self.unseen.get(name).copied().unwrap_or_else(Instant::now);
        let unseen = unseen.filter(|(_, last)| is_ours(last)).map(|(name, _)| (name.clone(), since(name))).collect();
        self.unseen = unseen;

        let expired = stored.iter().filter(|(_, last)| last.is_expired(clock::now()));
        for name in expired.map(|(name, _)| name).take(EXPIRED_PER_SWEEP).collect::<Vec<_>>() {
            self.store.delete_record(Announced::KIND, name).await?;
        }
        let patience = config.engine.rate_window + 2 * SWEEP_GAP;
        let abandoned = self.unseen.iter().filter(|(_, since)| since.elapsed() > patience);
        changes
            .extend(abandoned.map(|(name, _)| FindingChange { finding: stored[name].finding.clone(), active: false }));
        Ok(changes)
    }
}
