//! What is remembered of each topic between surveys, and the running of its rules.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::Timing;
use super::changes::Changes;
use super::command::{Definition, Definitions};
use super::feed_trend::Inflow;
use super::inherited::Inherited;
use super::refusal_trend::RefusalTrends;
use super::refusals::{Party, RefusalReason};
use super::rules::outbox::applies;
use super::rules::topic::{RULES, TopicEvidence};
use super::rules::{ActiveFindings, RuleContext};
use super::series::Series;
use super::status::{FindingChange, SubjectKind};
use super::survey::{Survey, TopicState, TopicView};
use super::usual::UsualRatio;
use crate::clock::SteadyClock;
use crate::names::{FINDINGS_TOPIC, is_slip, nearest};
use crate::settings::{EMBEDDED, Resolved, TopicSettings};

/// How many pairs of names one survey may compare in search of misspellings.
const COMPARISONS_MAX: usize = 20_000;

#[derive(Debug)]
struct WatchedTopic {
    resolved: Arc<Resolved<TopicSettings>>,
    declared: bool,
    changes: Changes,
    /// `None` while its back end does not answer for it.
    published: Option<Series<1>>,
    inflow: Inflow,
    /// Of its events a second, from its first event on.
    rate: UsualRatio,
    /// A live topic spelt nearly the same, and how many were live when it was looked for.
    twin: (Option<String>, usize),
    /// The subscribed topic that its name looks like a slip for, and how many were subscribed when it was looked for.
    meant: (Option<Arc<str>>, usize),
    active: ActiveFindings,
}

impl WatchedTopic {
    fn record(&mut self, timing: Timing, view: &TopicView) {
        if !Arc::ptr_eq(&self.resolved, &view.resolved) {
            self.changes.note_topic(timing.now, [&self.resolved, &view.resolved]);
            self.resolved = view.resolved.clone();
        }
        (self.declared, self.inflow) = (view.declared, Inflow::default());
        let Some(total) = view.state.as_ref().map(|state| state.published as f64) else {
            self.published = None;
            return self.rate.interrupt();
        };
        match self.published.as_mut().filter(|series| series.latest()[0] <= total) {
            Some(series) => {
                let published = (total - series.latest()[0]) as u64;
                self.inflow = Inflow { published, complete: view.resolved.settings.backend == EMBEDDED };
                series.record(timing.now, [total], timing.window);
            }
            None => self.published = Some(Series::new(timing.now, [total])),
        }
        if total > 0.0 {
            self.rate.note(timing.now, timing.window / 2, total, timing.now.as_micros() as f64 / 1e6);
        }
    }
}

fn has_had_events(state: &TopicState) -> bool {
    state.published > 0 || state.events > 0 || state.last_published_at.is_some()
}

#[derive(Debug, Default)]
pub(super) struct WatchedTopics {
    by_name: HashMap<Arc<str>, WatchedTopic>,
    /// The unknown names under which publishes keep being refused, each with the topic that it looks like a slip for.
    unknown: HashMap<Arc<str>, Option<Arc<str>>>,
}

impl WatchedTopics {
    /// Also forgets the topics that are gone, and clears their findings.
    pub fn record(
        &mut self,
        timing: Timing,
        survey: &Survey,
        inherited: &mut Inherited,
        changes: &mut Vec<FindingChange>,
    ) {
        for view in &survey.topics {
            let watched = self.by_name.entry(view.name.clone()).or_insert_with(|| WatchedTopic {
                resolved: view.resolved.clone(),
                declared: view.declared,
                changes: Changes::default(),
                published: None,
                inflow: Inflow::default(),
                rate: UsualRatio::default(),
                twin: (None, 0),
                meant: (None, 0),
                active: ActiveFindings::claim(inherited, &view.name, RULES.iter().map(|rule| rule.0)),
            });
            watched.record(timing, view);
        }
        if self.by_name.len() > survey.topics.len() {
            let present: HashSet<&str> = survey.topics.iter().map(|view| &*view.name).collect();
            self.by_name
                .extract_if(|name, _| !present.contains(&**name))
                .for_each(|(_, mut gone)| gone.active.close(changes));
        }
    }

    pub fn inflow(&self, name: &str) -> Inflow {
        self.by_name.get(name).map(|watched| watched.inflow).unwrap_or_default()
    }

    pub fn published(&self, name: &str) -> u64 {
        self.by_name
            .get(name)
            .and_then(|watched| watched.published.as_ref())
            .map_or(0, |series| series.latest()[0] as u64)
    }

    pub fn publish_rate(&self, name: &str, span: Duration) -> f64 {
        self.by_name
            .get(name)
            .and_then(|watched| watched.published.as_ref())
            .map_or(0.0, |series| series.last(span).rate(0))
    }

    pub fn backend(&self, name: &str) -> Option<&str> {
        Some(&self.by_name.get(name)?.resolved.settings.backend)
    }

    pub fn meant_by(&self, unknown: &str) -> Option<&str> {
        self.unknown.get(unknown)?.as_deref()
    }

    /// Looks up one new name in each survey.
    fn note_unknown_names(&mut self, survey: &Survey, refusals: &RefusalTrends) {
        let is_unknown = |name: &str| {
            refusals.turning_away(Party::Producer, name).is_some_and(|it| it.view.reason == RefusalReason::Unknown)
        };
        self.unknown.retain(|name, _| is_unknown(name));
        if let Some(name) = refusals.subjects().find(|name| is_unknown(name) && !self.unknown.contains_key(*name)) {
            let meant = survey.topics.iter().take(COMPARISONS_MAX).find(|other| is_slip(name, &other.name));
            self.unknown.insert(name.clone(), meant.map(|other| other.name.clone()));
        }
    }

    pub fn changes(&self, name: &str) -> Option<&Changes> {
        Some(&self.by_name.get(name)?.changes)
    }

    pub fn definition<'a>(&self, name: &'a str) -> Option<Definition<'a>> {
        Some(Definition { name, declared: self.by_name.get(name)?.declared })
    }

    pub fn active(&self) -> impl Iterator<Item = &ActiveFindings> {
        self.by_name.values().map(|watched| &watched.active)
    }

    /// The topics that producers made and still write to, that nobody reads, and whose names look like slips: each with
    /// the topic that was probably meant.
    fn slips(&mut self, timing: Timing, survey: &Survey, clock: &SteadyClock) -> HashMap<Arc<str>, Arc<str>> {
        let subscribed = survey.topics.iter().filter(|view| !view.subscriptions.is_empty());
        let (subscribed_count, mut comparisons) = (subscribed.clone().count(), 0);
        let is_written = |view: &&TopicView| {
            let last = view.state.as_ref().and_then(|state| state.last_published_at);
            last.is_some_and(|at| clock.age_of(at, timing.now) < timing.horizon())
        };
        let mut slips = HashMap::default();
        for view in
            survey.topics.iter().filter(|view| view.subscriptions.is_empty() && !view.declared).filter(is_written)
        {
            let Some(watched) = self.by_name.get_mut(&view.name) else { continue };
            if watched.meant.1 != subscribed_count && comparisons < COMPARISONS_MAX {
                let meant = subscribed.clone().find(|other| is_slip(&view.name, &other.name));
                watched.meant = (meant.map(|other| other.name.clone()), subscribed_count);
                comparisons += subscribed_count;
            }
            slips.extend(watched.meant.0.clone().map(|meant| (view.name.clone(), meant)));
        }
        slips
    }

    /// `stall_after` gives a subscription's setting.
    pub fn evaluate(
        &mut self,
        context: RuleContext,
        survey: &Survey,
        (clock, refusals): (&SteadyClock, &RefusalTrends),
        stall_after: impl Fn(&str) -> Option<Duration>,
        changes: &mut Vec<FindingChange>,
    ) {
        let slips = self.slips(context.timing, survey, clock);
        self.note_unknown_names(survey, refusals);
        let unknown = self.unknown.iter().filter_map(|(slip, meant)| Some((slip, meant.as_ref()?)));
        let mistaken: HashMap<&str, &str> = unknown.chain(&slips).map(|(slip, meant)| (&**meant, &**slip)).collect();
        let topics = survey.topics.iter().filter(|view| &*view.name != FINDINGS_TOPIC);
        let live =
            topics.clone().filter(|view| view.state.as_ref().is_some_and(has_had_events)).map(|view| &*view.name);
        let live_count = live.clone().count();
        // A topic of dead letters is at its best when it is empty.
        let retry_policies = survey.subscriptions.iter().map(|view| &view.resolved.settings.retry);
        let may_be_empty: HashSet<&str> =
            retry_policies.filter_map(|retry| retry.dead_letter_topic.as_deref()).collect();
        let mut comparisons = 0;
        for view in topics {
            let Some(watched) = self.by_name.get_mut(&view.name) else { continue };
            let awaited =
                view.state.as_ref().is_some_and(|state| !has_had_events(state)) && !may_be_empty.contains(&*view.name);
            let patience = view.subscriptions.iter().filter_map(|name| stall_after(name));
            let awaited_within = if awaited { patience.chain(view.first_event_within).min() } else { None };
            let look_again = awaited_within.is_some() && watched.twin.1 != live_count && comparisons < COMPARISONS_MAX;
            if look_again {
                watched.twin = (nearest(&view.name, live.clone()).map(String::from), live_count);
                comparisons += live_count;
            }
            let evidence = TopicEvidence {
                now: context.timing.now,
                window: context.timing.window,
                clock,
                view,
                awaited_within,
                twin: watched.twin.0.as_deref(),
                meant: slips.get(&view.name).map(|meant| &**meant),
                mistaken_for: mistaken.get(&*view.name).copied(),
                refused: refusals.turning_away(Party::Producer, &view.name),
                departure: watched.rate.usual.departure(),
            };
            let is_explained = evidence.refused.is_some() || evidence.mistaken_for.is_some();
            let context = RuleContext {
                subject: &view.name,
                subject_kind: SubjectKind::Topic,
                definitions: Definitions {
                    topic: Some(Definition { name: &view.name, declared: view.declared }),
                    subscription: None,
                },
                changed: look_again || is_explained || watched.inflow.published > 0,
                warming_up: context.warming_up && view.state.is_none(),
                ..context
            };
            for (kind, rule) in RULES.iter().filter(|(kind, _)| applies(kind, &view.name)) {
                watched.active.evaluate(context, *kind, |finding| rule(&evidence, finding), changes);
            }
            watched.active.announce(|_| true, changes);
        }
    }
}
