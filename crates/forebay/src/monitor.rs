//! Surveys everything at a steady pace for core's [`Monitor`], and publishes each finding that is raised or cleared.

use std::collections::VecDeque;
use std::sync::Arc;

use forebay_backend::embedded::Store;
use forebay_backend::{CatalogStore, Record, clock};
use forebay_core::catalog::DefinedBy;
use forebay_core::diagnosis::{Finding, FindingChange, Monitor, Severity, Survey, UnsharedView};
use forebay_core::event::NewEvent;
use forebay_core::names::FINDINGS_TOPIC;
use forebay_core::time::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use crate::announce::Announcer;
use crate::backends::Backends;
use crate::config::LiveConfig;
use crate::error::Result;
use crate::history::History;
use crate::publish::Publisher;
use crate::saved_findings::{self, UnsavedFindings};
use crate::subscription::{Message, Scheduler, Subscription, Subscriptions};
use crate::topic::Topics;

/// While the store cannot take them, the newest this many changes wait to be published.
const UNPUBLISHED_MAX: usize = 10_000;

/// Reads what the other parts publish about themselves, and waits for none of them.
pub(crate) struct Surveyor {
    pub config: LiveConfig,
    pub backends: Backends,
    pub topics: Topics,
    pub subscriptions: Subscriptions,
    pub scheduler: Arc<Scheduler>,
    /// For the room on its disk.
    pub embedded: Arc<Store>,
    pub history: History,
    pub monitor: Mutex<Monitor>,
}

impl Surveyor {
    /// Takes up the findings that an earlier run had raised.
    pub fn restore(&self, records: &[Record]) -> Result<UnsavedFindings> {
        let (findings, unsaved) = saved_findings::load(records)?;
        self.monitor().restore(findings);
        Ok(unsaved)
    }

    /// The monitor, told of any step of the clock.
    pub fn monitor(&self) -> MutexGuard<'_, Monitor> {
        let mut monitor = self.monitor.lock();
        monitor.set_clock(clock::snapshot());
        monitor
    }

    /// With the routed subscriptions whose turn it is.
    fn survey(&self, now: Timestamp) -> (Survey, Vec<Arc<Subscription>>) {
        let mut always = self.scheduler.awake();
        always.retain(|subscription| subscription.is_always_surveyed(now) && subscription.owner_elsewhere().is_none());
        let (mut in_turn, gone) = self.scheduler.next_survey();
        in_turn.retain(|subscription| subscription.begin_survey());
        let refusals = self.topics.refusals().lock().views();
        let called = refusals.iter().filter_map(|refusal| self.subscriptions.find(&refusal.subject));
        let survey = Survey {
            engine: self.config.get().engine.clone(),
            subscriptions: always.iter().chain(&in_turn).map(|subscription| subscription.view(now)).collect(),
            gone,
            has_more: self.scheduler.has_more_to_survey(),
            topics: self.topics.views(),
            backends: self.backends.views(),
            disk: self.embedded.disk(),
            draining: self.subscriptions.is_left_drained(),
            unmonitored_refused: called
                .filter(|it| !it.entry().definition.is_monitored)
                .map(|it| it.name.clone())
                .collect(),
            refusals,
            unshared: self.unshared(),
        };
        (survey, in_turn)
    }

    fn unshared(&self) -> Vec<UnsharedView> {
        let config = self.config.get();
        let view = |backend: &String| {
            let other_servers = Some(self.backends.other_servers(backend).len()).filter(|count| *count > 0)?;
            let all = self.subscriptions.all().into_iter();
            let here = all.filter(|it| it.entry().definition.defined_by == DefinedBy::Api && it.shares(backend));
            Some(UnsharedView {
                backend: backend.clone(),
                other_servers,
                subscriptions: here.map(|it| it.name.clone()).collect(),
            })
        };
        config.backends.keys().filter(|_| !config.has_shared_store()).filter_map(view).collect()
    }

    pub async fn run(
        self: Arc<Self>,
        publisher: Publisher,
        store: Arc<dyn CatalogStore>,
        mut shared: Option<Announcer>,
        mut unsaved: UnsavedFindings,
    ) {
        let inherited =
            Vec::from_iter(self.monitor().raised().filter_map(|finding| self.subscriptions.subject_of(finding)));
        inherited.into_iter().for_each(|subscription| subscription.survey_soon());
        let mut unpublished = VecDeque::new();
        loop {
            self.pass_on_topic_facts();
            let now = clock::steady();
            let (survey, in_turn) = self.survey(now);
            let mut changes = self.observe(now, &survey);
            for subscription in in_turn {
                let attention = self.monitor.lock().attention(&subscription.name);
                subscription.end_survey(attention);
            }
            let interval = Monitor::interval(&survey.engine);
            drop(survey);
            // Whoever reads the log or the findings topic may not be one who may read the events.
            changes.iter_mut().for_each(|change| change.finding.redact());
            changes.iter().for_each(log);
            unpublished.extend(changes);
            unpublished.drain(..unpublished.len().saturating_sub(UNPUBLISHED_MAX));
            if let Some(announcer) = &mut shared {
                announcer.announce(&mut unpublished, || self.monitor().findings()).await;
            } else if !unpublished.is_empty()
                && publisher.publish_own(FINDINGS_TOPIC, events(&unpublished)).await.is_ok()
            {
                unpublished.drain(..).for_each(|change| unsaved.note(&change.finding));
                let raised = self.monitor().findings_where(|finding| unsaved.shares_record_with(finding));
                // The events are out. If this fails, a restart only raises some of them once more.
                let _ = unsaved.save(&*store, raised).await;
            }
            tokio::time::sleep(interval).await;
        }
    }

    /// A finding is in the history by the time that anyone can see it.
    fn observe(&self, now: Timestamp, survey: &Survey) -> Vec<FindingChange> {
        self.history.sample_all(now, &survey.subscriptions);
        let mut monitor = self.monitor();
        let mut changes = monitor.observe(now, survey);
        if self.config.get().has_shared_store() {
            // Whether a subscription's finding is over is for its owner to say.
            let subject_of = |finding: &Finding| self.subscriptions.subject_of(finding);
            changes.retain(|change| change.active || subject_of(&change.finding).is_none_or(|it| it.has_its_leases()));
            monitor.disown(|finding| subject_of(finding).is_some_and(|it| it.owner_elsewhere().is_some()));
        }
        self.history.record_findings(&changes);
        changes
    }

    /// Other programs can change a topic's retention and partitions.
    fn pass_on_topic_facts(&self) {
        for topic in
            self.topics.all().iter().filter(|topic| topic.kind.has_other_clients() && topic.take_facts_changed())
        {
            let names = topic.subscribers();
            let subscribers = names.iter().filter_map(|name| self.subscriptions.find(name));
            subscribers.for_each(|subscription| subscription.tell(Message::TopicFactsChanged));
        }
    }
}

fn events(changes: &VecDeque<FindingChange>) -> Vec<NewEvent> {
    let event = |change: &FindingChange| {
        let finding = &change.finding;
        Some(NewEvent::json(change).ok()?.with_key(&format!("{}/{}", finding.code, finding.subject)))
    };
    changes.iter().filter_map(event).collect()
}

fn log(FindingChange { finding, active }: &FindingChange) {
    let (code, subject) = (&finding.code, &finding.subject);
    match (active, finding.severity) {
        (false, _) => tracing::info!(code, subject, "cleared"),
        (true, _) if !finding.monitored => tracing::info!(code, subject, "{}", finding.what),
        (true, Severity::Info) => tracing::info!(code, subject, "{} {}", finding.what, finding.fix),
        (true, _) => tracing::warn!(code, subject, "{} {}", finding.what, finding.fix),
    }
}
