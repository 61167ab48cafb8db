//! What a subscription shows of itself, and when a routed one takes its turn in a survey.

use std::time::Duration;

use forebay_core::catalog::DefinedBy;
use forebay_core::diagnosis::{Attention, SubscriptionView, Watch};
use forebay_core::dispatcher::{Control, Dispatcher, Sleep};
use forebay_core::settings::Detail;
use forebay_core::stats::Summary;
use forebay_core::time::Timestamp;

use super::Subscription;
use super::config::topic_names;
use super::state::State;

/// One that is awake for less than this is seen to when it falls asleep.
const AWAKE_FOR_LONG: Duration = Duration::from_millis(200);

impl Subscription {
    /// A routed one's `resolved` has the settings alone.
    pub fn view(&self, now: Timestamp) -> SubscriptionView {
        self.view_with(now, Detail::None)
    }

    pub fn view_with(&self, now: Timestamp, detail: Detail) -> SubscriptionView {
        let state = self.state.lock();
        let (kept, running) = (&state.entry.definition, state.worker.as_ref());
        let definition = running.filter(|_| detail == Detail::None).map(|running| running.config.definition.clone());
        let definition = definition.unwrap_or_else(|| kept.unpack(detail));
        let dispatcher = |control: Control| {
            let mut dispatcher = Dispatcher::new(now, definition.settings().clone(), kept.mode, control, 0);
            for link in &*state.links {
                let id = dispatcher.add_feed(&link.topic.name);
                dispatcher.handle_topic_facts(id, link.topic.facts().unwrap_or_default());
            }
            dispatcher
        };
        let unread = |topic: &str, cursor| state.unread(topic, cursor);
        let stats = match (&state.sleep, running) {
            (None, Some(running)) => running.status.stats(now, state.is_routed().then_some(&unread)),
            (sleep, _) => sleep.as_ref().unwrap_or(&Sleep::new(Control::default())).stats(now, unread, dispatcher),
        };
        let published = running.map(|running| running.status.published());
        let is_settled =
            running.is_none() && stats.ledger.backlog() == 0 && state.sleep.as_ref().is_some_and(Sleep::is_settled);
        SubscriptionView {
            name: self.name.clone(),
            resolved: definition.resolved.clone(),
            declared: kept.defined_by == DefinedBy::File,
            stats,
            stuck_for: running.and_then(|running| running.status.stuck_for(now)),
            last_restart: published.as_ref().and_then(|published| published.last_restart.clone()),
            attach_failure: published.and_then(|published| published.attach_failure.clone()),
            watch: match (state.is_routed(), is_settled) {
                (false, _) => Watch::Always,
                (true, false) => Watch::InTurn,
                (true, true) => Watch::Settled,
            },
        }
    }

    /// Cheap enough to ask of every subscription.
    pub fn summary(&self, now: Timestamp) -> Summary {
        let state = self.state.lock();
        let unread = |topic: &str, cursor| state.unread(topic, cursor);
        match (&state.sleep, &state.worker) {
            (None, Some(running)) => running.status.stats(now, state.is_routed().then_some(&unread)).summary(),
            (sleep, _) => sleep.as_ref().unwrap_or(&Sleep::new(Control::default())).summary(
                now,
                topic_names(&state.links),
                unread,
            ),
        }
    }

    pub fn stuck_for(&self, now: Timestamp) -> Option<Duration> {
        self.state.lock().worker.as_ref()?.status.stuck_for(now)
    }

    /// Whether it is in every survey. One that is not, and stays awake, is given a turn.
    pub fn is_always_surveyed(&self, now: Timestamp) -> bool {
        let mut state = self.state.lock();
        state.survey.is_watched |= !state.is_routed();
        if state.is_routed() && state.worker.as_ref().is_some_and(|running| now.since(running.since) >= AWAKE_FOR_LONG)
        {
            self.queue_survey(&mut state);
        }
        !state.is_routed()
    }

    /// The monitor has findings about it from an earlier run.
    pub fn survey_soon(&self) {
        let mut state = self.state.lock();
        state.survey.is_watched = true;
        self.queue_survey(&mut state);
    }

    pub(super) fn queue_survey_if_watched(&self, state: &mut State) {
        if state.survey.is_watched {
            self.queue_survey(state);
        }
    }

    fn queue_survey(&self, state: &mut State) {
        if state.is_routed() && !std::mem::replace(&mut state.survey.is_queued, true) {
            self.services.scheduler.queue_survey(self, false);
        }
    }

    pub(super) fn take_occasional_turn(&self) {
        let mut state = self.state.lock();
        state.survey.is_queued_occasionally = false;
        self.queue_survey(&mut state);
    }

    /// It has fallen asleep, or been read from the store.
    pub(super) fn note_sleep(&self, state: &mut State) {
        let State { sleep: Some(sleep), survey, links, .. } = state else { return };
        let is_plain = !survey.is_watched && sleep.is_uneventful();
        if is_plain {
            sleep.compact(topic_names(links));
        }
        if !is_plain || sleep.has_lasting_trouble() || self.services.scheduler.has_time_to_survey() {
            self.queue_survey(state);
        }
    }

    /// Takes it out of the queue. False if it is no longer this server's to survey in turn.
    pub fn begin_survey(&self) -> bool {
        let is_elsewhere = self.owner_elsewhere().is_some();
        let mut state = self.state.lock();
        state.survey.is_queued = false;
        if is_elsewhere && std::mem::take(&mut state.survey.is_watched) {
            self.services.scheduler.note_gone(self);
        }
        !is_elsewhere && !state.is_stopped && state.is_routed()
    }

    pub fn end_survey(&self, attention: Attention) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.survey.is_watched = attention != Attention::None;
        if attention == Attention::Close {
            return self.queue_survey(state);
        }
        // If it is queued again, it has news that the monitor has yet to see.
        if let Some(sleep) = state.sleep.as_mut().filter(|_| !state.survey.is_queued) {
            sleep.compact(topic_names(&state.links));
        }
        if attention == Attention::Occasional && !std::mem::replace(&mut state.survey.is_queued_occasionally, true) {
            self.services.scheduler.queue_survey(self, true);
        }
    }
}
