//! Surveys everything at a steady pace, and publishes each finding that is raised or cleared.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use forebay_backend::embedded::Record;
use forebay_backend::{Backend, clock};
use forebay_core::diagnosis::{BackendView, Finding, FindingChange, Monitor, Severity, Survey};
use forebay_core::names::FINDINGS_TOPIC;
use forebay_core::time::Timestamp;

use crate::engine::Engine;
use crate::records::Kept;
use crate::worker::Message;
use crate::{NewEvent, Result};

/// While the store cannot take them, the newest this many changes wait to be published.
const UNPUBLISHED_MAX: usize = 10_000;
const RECORD_NAME: &str = "raised";

pub(crate) fn restore(engine: &Engine, records: &[Record]) -> Result<()> {
    engine.monitor.lock().restore(Vec::<Finding>::among(records)?.remove(RECORD_NAME).unwrap_or_default());
    Ok(())
}

pub(crate) async fn run(engine: Weak<Engine>) {
    let mut unpublished = VecDeque::new();
    while let Some(engine) = engine.upgrade() {
        engine.pass_on_broker_facts();
        let now = clock::now();
        let survey = engine.survey(now);
        let changes = engine.monitor.lock().observe(now, &survey);
        changes.iter().for_each(log);
        unpublished.extend(changes);
        unpublished.drain(..unpublished.len().saturating_sub(UNPUBLISHED_MAX));
        if !unpublished.is_empty() && engine.publish_findings(&unpublished).await.is_ok() {
            unpublished.clear();
        }
        let interval = Monitor::interval(&survey.engine);
        drop((engine, survey));
        tokio::time::sleep(interval).await;
    }
}

fn log(FindingChange { finding, active }: &FindingChange) {
    let (code, subject) = (&finding.code, &finding.subject);
    match (active, finding.severity) {
        (false, _) => tracing::info!(code, subject, "cleared"),
        (true, Severity::Info) => tracing::info!(code, subject, "{} {}", finding.what, finding.fix),
        (true, _) => tracing::warn!(code, subject, "{} {}", finding.what, finding.fix),
    }
}

impl Engine {
    pub fn survey(&self, now: Timestamp) -> Survey {
        let subscriptions = self.all_subscriptions();
        let owned = subscriptions.iter().filter(|subscription| subscription.holds.lock().elsewhere().is_none());
        Survey {
            engine: self.config().engine.clone(),
            subscriptions: owned.map(|subscription| subscription.view(now)).collect(),
            topics: self.topics.read().values().filter_map(|topic| topic.view()).collect(),
            backends: self.backend_views(),
            disk: self.store.disk(),
        }
    }

    pub fn backend_views(&self) -> Vec<BackendView> {
        let view = |(name, backend): (&String, &Arc<dyn Backend>)| BackendView {
            name: name.clone(),
            error: backend.problem().or_else(|| self.claim_problems.lock().get(name).cloned()),
        };
        self.backends.read().iter().map(view).collect()
    }

    /// A broker's retention and partitions can change without Forebay.
    fn pass_on_broker_facts(&self) {
        let topics: Vec<_> = self.topics.read().values().filter(|topic| !topic.is_embedded()).cloned().collect();
        for topic in topics.iter().filter(|topic| topic.facts_have_changed()) {
            let setup = topic.setup();
            let subscribers = setup.subscribers.names.iter().filter_map(|name| self.known_subscription(name).ok());
            subscribers.for_each(|subscription| subscription.tell(Message::Review));
        }
    }

    async fn publish_findings(self: &Arc<Self>, changes: &VecDeque<FindingChange>) -> Result<()> {
        let event = |change: &FindingChange| {
            let finding = &change.finding;
            Some(NewEvent::json(change).ok()?.with_key(&format!("{}/{}", finding.code, finding.subject)))
        };
        self.publish_own(FINDINGS_TOPIC, changes.iter().filter_map(event).collect()).await?;
        let raised = self.monitor.lock().findings();
        // The events are out. If this fails, a restart only raises some of them once more.
        let _ = raised.save(&self.store, RECORD_NAME).await;
        Ok(())
    }
}
