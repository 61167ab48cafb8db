//! Keeps the history of every subject, and runs the rules on each survey.

mod statuses;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::Timing;
use super::command::{Definition, Definitions};
use super::evidence::{SubscriptionEvidence, Surroundings};
use super::feed_trend::Inflow;
use super::inherited::Inherited;
use super::links::Links;
use super::refusal_trend::RefusalTrends;
use super::refusals::Party;
use super::rules::refusals::RefusalEvidence;
use super::rules::server::SERVER;
use super::rules::{ActiveFindings, RuleContext, events, halted, refusals, server, subscription};
use super::status::{Finding, FindingChange, SubjectKind};
use super::survey::{SubscriptionView, Survey, Watch};
use super::topics::WatchedTopics;
use super::trends::Trends;
use super::watched::{Attention, WatchedSubscription};
use crate::clock::SteadyClock;
use crate::names::FINDINGS_TOPIC;
use crate::settings::{EMBEDDED, EngineSettings};
use crate::stats::State;
use crate::time::Timestamp;

/// Remembers enough of past surveys to know rates and trends, and which findings are raised.
#[derive(Debug, Default)]
pub struct Monitor {
    engine: EngineSettings,
    clock: SteadyClock,
    /// Counts surveys; a subject with an older number is gone.
    round: u64,
    started_at: Option<Timestamp>,
    subscriptions: HashMap<Arc<str>, WatchedSubscription>,
    /// How many routed subscriptions have trends.
    followed: usize,
    topics: WatchedTopics,
    backends: BTreeMap<String, ActiveFindings>,
    disk: Option<ActiveFindings>,
    server: Option<ActiveFindings>,
    refusals: RefusalTrends,
    /// By the name that was called.
    refused: BTreeMap<Arc<str>, ActiveFindings>,
    /// Raised by an earlier run, about subjects that no survey has shown yet.
    inherited: Inherited,
    /// The subjects and codes raised about readers of the findings topic since anything else was reported. Each report
    /// is one more event for those readers to fail on, so reporting one of these again could go on for ever.
    echoes: HashSet<(String, String)>,
}

impl Monitor {
    /// How often [`Self::observe`] wants a survey.
    pub fn interval(settings: &EngineSettings) -> Duration {
        Timing::new(Timestamp::MIN, settings.rate_window).interval
    }

    /// Every `now` is steady time. `clock` relates it to the stamps that are in surveys, and to the times that are shown.
    pub fn set_clock(&mut self, clock: SteadyClock) {
        self.clock = clock;
    }

    /// Takes in a survey of everything, and returns the findings that it raised or cleared.
    pub fn observe(&mut self, now: Timestamp, survey: &Survey) -> Vec<FindingChange> {
        self.engine.clone_from(&survey.engine);
        self.round += 1;
        let timing = self.timing(now);
        let warming_up = now.since(*self.started_at.get_or_insert(now)) <= timing.window + timing.grace();
        let context = RuleContext {
            timing,
            subject: SERVER,
            subject_kind: SubjectKind::Server,
            definitions: Definitions::default(),
            changed: true,
            warming_up,
            monitored: true,
        };
        let mut changes = Vec::new();
        // First, since another may have the name now.
        for mut watched in survey.gone.iter().filter_map(|name| self.subscriptions.remove(name)) {
            self.followed -= usize::from(watched.is_followed_in_turn());
            watched.active.close(&mut changes);
        }
        self.topics.record(timing, survey, &mut self.inherited, &mut changes);
        self.refusals.record(timing, &survey.refusals, |topic| self.topics.published(topic));
        let readers =
            |view: &&SubscriptionView| view.resolved.settings.topics.iter().any(|topic| topic == FINDINGS_TOPIC);
        for view in survey.subscriptions.iter().filter(|view| !readers(view)) {
            self.evaluate_subscription(context, (view, survey), false, &mut changes);
        }
        let stall_after =
            |name: &str| Some(self.subscriptions.get(name)?.trends.as_ref()?.resolved.settings.stall_after);
        self.topics.evaluate(context, survey, (&self.clock, &self.refusals), stall_after, &mut changes);
        self.evaluate_refusals(context, survey, &mut changes);
        self.evaluate_server(context, survey, &mut changes);
        self.evaluate_backends(context, survey, &mut changes);
        if !changes.is_empty() {
            self.echoes.clear();
        }
        for view in survey.subscriptions.iter().filter(readers) {
            self.evaluate_subscription(context, (view, survey), true, &mut changes);
        }
        self.forget_the_gone(survey, warming_up, &mut changes);
        self.link_changes(&mut changes);
        changes.iter_mut().for_each(|change| change.finding.since = change.finding.since + self.clock.offset());
        changes
    }

    /// Starts with findings that an earlier run left raised, so that each is cleared or kept, not raised again.
    pub fn restore(&mut self, findings: Vec<Finding>) {
        self.inherited = Inherited::new(findings);
    }

    /// Forgets, without clearing them, those of an earlier run's findings that are another server's to judge now.
    pub fn disown(&mut self, is_theirs: impl Fn(&Finding) -> bool) {
        self.inherited.forget(is_theirs);
    }

    /// The raised findings, worst first.
    pub fn findings(&self) -> Vec<Finding> {
        self.findings_where(|_| true)
    }

    /// Some of them. `is_wanted` sees each without its `caused_by`.
    pub fn findings_where(&self, mut is_wanted: impl FnMut(&Finding) -> bool) -> Vec<Finding> {
        let wanted = Vec::from_iter(
            self.raised().enumerate().filter_map(|(index, finding)| is_wanted(finding).then_some(index)),
        );
        let links = Links::among(self.raised().filter(|_| !wanted.is_empty()));
        let mut findings = Vec::from_iter(wanted.into_iter().map(|index| links.linked(index)));
        findings.iter_mut().for_each(|finding| finding.since = finding.since + self.clock.offset());
        findings.sort_by(|a, b| {
            (Reverse(a.severity), &a.subject, &a.code).cmp(&(Reverse(b.severity), &b.subject, &b.code))
        });
        findings
    }

    /// How soon a routed subscription should be surveyed again.
    pub fn attention(&self, name: &str) -> Attention {
        self.subscriptions.get(name).map_or(Attention::None, WatchedSubscription::attention)
    }

    fn timing(&self, now: Timestamp) -> Timing {
        Timing::new(now, self.engine.rate_window)
    }

    fn evaluate_subscription(
        &mut self,
        context: RuleContext,
        (view, survey): (&SubscriptionView, &Survey),
        reads_findings: bool,
        changes: &mut Vec<FindingChange>,
    ) {
        let rules = || subscription::RULES.iter().chain(events::RULES).chain(halted::RULES);
        let (timing, topics) = (context.timing, &view.resolved.settings.topics);
        let topic_inflow = |topic: &str| self.topics.inflow(topic);
        let watched = self.subscriptions.entry(view.name.clone()).or_insert_with(|| {
            let active = ActiveFindings::claim(&mut self.inherited, &view.name, rules().map(|rule| rule.0));
            WatchedSubscription::new(timing.now, active)
        });
        self.followed -= usize::from(watched.is_followed_in_turn());
        (watched.round, watched.watch) = (self.round, view.watch);
        // A routed one misses surveys, so what arrived is known only from its own ledger.
        let unknown = Inflow { published: u64::MAX, complete: false };
        if let Some(trends) = &mut watched.trends {
            trends.record(
                timing,
                view,
                |topic| if view.watch == Watch::Always { topic_inflow(topic) } else { unknown },
            );
        }
        let trends = &**watched.trends.get_or_insert_with(|| Box::new(Trends::new(timing.now, view)));
        let mut evidence = SubscriptionEvidence::new(timing, &self.clock, view, trends);
        let mut hazards = survey.backends.iter().filter(|backend| backend.hazard.is_some()).map(|it| it.name.as_str());
        evidence.around = Surroundings {
            draining: survey.draining,
            refused: self.refusals.turning_away(Party::Consumer, &view.name),
            blocks: self.refusals.blocked_by(&view.name),
            max_push_connections: survey.engine.max_push_connections,
            backend: view
                .attach_failure
                .iter()
                .map(|it| &it.topic)
                .chain(topics)
                .find_map(|it| self.topics.backend(it)),
            unsafe_backend: hazards.find(|name| topics.iter().any(|topic| self.topics.backend(topic) == Some(name))),
        };
        let context = RuleContext {
            subject: &view.name,
            subject_kind: SubjectKind::Subscription,
            definitions: Definitions {
                subscription: Some(Definition { name: &view.name, declared: view.declared }),
                topic: if let [topic] = &topics[..] { self.topics.definition(topic) } else { None },
            },
            changed: trends.changed || evidence.due() > 0,
            warming_up: view.stats.state == State::Waiting || (context.warming_up && !trends.has_caught_up()),
            monitored: view.resolved.settings.monitored,
            ..context
        };
        for (kind, rule) in rules() {
            watched.active.evaluate(context, *kind, |finding| rule(&evidence, finding), changes);
        }
        let has_other_work = || topics.iter().any(|topic| topic != FINDINGS_TOPIC && topic_inflow(topic).published > 0);
        let no_echo = |finding: &Finding| {
            !reads_findings || self.echoes.insert((finding.subject.clone(), finding.code.clone())) || has_other_work()
        };
        watched.economize(timing, &view.stats, self.followed);
        watched.active.announce(no_echo, changes);
        self.followed += usize::from(watched.is_followed_in_turn());
        if watched.attention() == Attention::None {
            self.subscriptions.remove(&view.name);
        }
    }

    fn evaluate_refusals(&mut self, context: RuleContext, survey: &Survey, changes: &mut Vec<FindingChange>) {
        /// Anyone can call any name, so only this many findings are raised on names that nothing has.
        const UNKNOWN_MAX: usize = 16;
        for name in self.refusals.subjects() {
            let is_known = self.topics.backend(name).is_some() || self.subscriptions.contains_key(name);
            if !is_known && self.refused.len() >= UNKNOWN_MAX {
                continue;
            }
            let claim = || ActiveFindings::claim(&mut self.inherited, name, refusals::RULES.iter().map(|rule| rule.0));
            self.refused.entry(name.clone()).or_insert_with(claim);
        }
        self.refused.retain(|name, active| {
            let topic = self.topics.backend(name).zip(self.topics.changes(name));
            let evidence = RefusalEvidence {
                timing: context.timing,
                name,
                trends: &self.refusals,
                topic,
                meant: self.topics.meant_by(name),
            };
            for (kind, rule) in refusals::RULES {
                let of_consumers = self.refusals.of(name).find(|trend| refusals::code_of(trend) == kind.code);
                let mut context = RuleContext { subject: name, subject_kind: SubjectKind::Topic, ..context };
                if of_consumers.is_some_and(|trend| trend.view.party == Party::Consumer) {
                    context.subject_kind = SubjectKind::Subscription;
                    context.definitions.subscription = Some(Definition { name, declared: false });
                    context.monitored = !survey.unmonitored_refused.contains(name);
                }
                active.evaluate(context, *kind, |finding| rule(&evidence, finding), changes);
            }
            active.announce(|_| true, changes);
            !active.is_empty()
        });
    }

    fn evaluate_backends(&mut self, context: RuleContext, survey: &Survey, changes: &mut Vec<FindingChange>) {
        let context = RuleContext { warming_up: false, subject_kind: SubjectKind::Backend, ..context };
        for view in &survey.backends {
            let kinds = server::BACKEND_RULES.iter().map(|rule| rule.0);
            let claim = || ActiveFindings::claim(&mut self.inherited, &view.name, kinds);
            let active = self.backends.entry(view.name.clone()).or_insert_with(claim);
            let context = RuleContext { subject: &view.name, ..context };
            for (kind, rule) in server::BACKEND_RULES {
                active.evaluate(context, *kind, |finding| rule(view, survey, finding), changes);
            }
            active.announce(|_| true, changes);
        }
        let disk = self.disk.get_or_insert_with(|| {
            ActiveFindings::claim(&mut self.inherited, EMBEDDED, [server::DISK_LOW].into_iter())
        });
        let rule = |finding| server::disk_low(survey, finding);
        disk.evaluate(RuleContext { subject: EMBEDDED, ..context }, server::DISK_LOW, rule, changes);
        disk.announce(|_| true, changes);
    }

    fn evaluate_server(&mut self, context: RuleContext, survey: &Survey, changes: &mut Vec<FindingChange>) {
        let kinds = server::SERVER_RULES.iter().map(|rule| rule.0);
        let active = self.server.get_or_insert_with(|| ActiveFindings::claim(&mut self.inherited, SERVER, kinds));
        for (kind, rule) in server::SERVER_RULES {
            active.evaluate(
                RuleContext { warming_up: false, ..context },
                *kind,
                |finding| rule(survey, finding),
                changes,
            );
        }
        active.announce(|_| true, changes);
    }

    /// Gives each change its cause, which may be one that has cleared with it.
    fn link_changes(&self, changes: &mut [FindingChange]) {
        if changes.is_empty() {
            return;
        }
        let cleared =
            Vec::from_iter(changes.iter().filter(|change| !change.active).map(|change| change.finding.clone()));
        for is_active in [true, false].into_iter().filter(|is_active| *is_active || !cleared.is_empty()) {
            let links = Links::among(self.raised().chain(cleared.iter().filter(|_| !is_active)));
            let first = if is_active { 0 } else { links.findings.len() - cleared.len() };
            let places = links.findings.iter().enumerate().skip(first);
            let places: HashMap<_, _> = places.map(|(index, it)| ((it.reference(), it.subject_kind), index)).collect();
            for FindingChange { finding, .. } in changes.iter_mut().filter(|change| change.active == is_active) {
                if let Some(index) = places.get(&(finding.reference(), finding.subject_kind)) {
                    *finding = links.linked(*index);
                }
            }
        }
    }

    /// In no order, and without their causes.
    pub fn raised(&self) -> impl Iterator<Item = &Finding> {
        let subscriptions = self.subscriptions.values().map(|watched| &watched.active);
        let others = self.backends.values().chain(self.refused.values()).chain(&self.disk).chain(&self.server);
        subscriptions
            .chain(self.topics.active())
            .chain(others)
            .flat_map(ActiveFindings::findings)
            .chain(self.inherited.all())
    }

    fn forget_the_gone(&mut self, survey: &Survey, warming_up: bool, changes: &mut Vec<FindingChange>) {
        let round = self.round;
        let mut keep = |present: bool, active: &mut ActiveFindings| {
            if !present {
                active.close(changes);
            }
            present
        };
        self.subscriptions.retain(|_, it| keep(it.round == round || it.watch != Watch::Always, &mut it.active));
        self.backends.retain(|name, active| keep(survey.backends.iter().any(|view| view.name == *name), active));
        if !warming_up && !survey.has_more {
            changes.extend(self.inherited.drain().map(|finding| FindingChange { finding, active: false }));
        }
    }
}
