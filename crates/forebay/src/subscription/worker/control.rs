//! Keeping a pause, an expiry, a disabling, and the length of an absence or of failing across restarts and changes of owner.

use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{Lease, clock};
use forebay_core::attachment::RETRY_GAP;
use forebay_core::dispatcher::{Control, Recent};
use forebay_core::settings::{Mode, Resume};
use forebay_core::time::Timestamp;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;

use super::Worker;
use crate::error::{Error, Result};
use crate::records::Stored;
use crate::subscription::message::Reply;

/// A crash forgets at most this much of an absence.
const AWAY_STEP: Duration = Duration::from_secs(30);
/// Failing is stored once it has lasted this long, so that a consumer that fails now and then costs no writes.
const FAILING_STORED_AFTER: Duration = Duration::from_secs(1);

/// Writes one version of the control at a time.
pub(super) struct ControlWriter {
    saved: Control,
    /// A change has yet to be stored, other than in the length of an absence.
    is_behind: bool,
    /// The length of an absence is being stored, or will be.
    pub counts_absence: bool,
    /// At most one write, which gives what it stored unless it failed.
    pub saving: FuturesUnordered<BoxFuture<'static, Option<Control>>>,
    /// When to look again though nothing else happens.
    check_at: Option<Timestamp>,
    not_before: Timestamp,
    requests: Vec<Reply<Result<()>>>,
}

impl ControlWriter {
    pub fn new(saved: Control) -> Self {
        Self {
            saved: Control { recent: Recent::default(), ..saved },
            is_behind: false,
            counts_absence: false,
            saving: FuturesUnordered::new(),
            check_at: None,
            not_before: Timestamp::MIN,
            requests: Vec::new(),
        }
    }

    /// `reply` is answered once the control as it is now has been stored.
    pub fn request(&mut self, reply: Reply<Result<()>>) {
        self.requests.push(reply);
    }

    /// Whether a worker that ended now would leave nothing unstored.
    pub fn is_settled(&self) -> bool {
        !self.is_behind && self.saving.is_empty() && self.requests.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.check_at.filter(|_| self.saving.is_empty())
    }

    pub fn finish(&mut self, now: Timestamp, saved: Option<Control>) {
        match saved {
            Some(saved) => self.saved = saved,
            None => self.not_before = now + RETRY_GAP,
        }
    }
}

/// What the last owner stored with the lease.
pub(in crate::subscription) fn control_at(lease: &dyn Lease) -> Option<Control> {
    Some(serde_json::from_str::<Control>(&lease.control()?).ok()?.shifted(-clock::offset()))
}

impl Worker {
    pub(super) fn set_paused(&mut self, now: Timestamp, paused: bool, reply: Reply<Result<()>>) {
        // What the broker has stored comes back with the lease, and would undo this.
        if let Some(backend) = self.attachments.missing_lease() {
            let name = &self.config.name;
            let why = format!("this server does not hold the subscription {name} at {backend} now; try again");
            return self.replies.after_turn(reply, Err(Error::Unavailable(why)));
        }
        if paused {
            self.dispatcher.pause()
        } else {
            self.dispatcher.resume(now)
        }
        self.control_writer.request(reply);
    }

    pub(super) fn save_control(&mut self, now: Timestamp) {
        let writer = &mut self.control_writer;
        if !writer.saving.is_empty() {
            return;
        }
        let settings = self.dispatcher.settings();
        let absence_matters = settings.expire_after.is_some() || settings.resume == Resume::Latest;
        let control = self.dispatcher.control(now);
        let away = if absence_matters { control.away } else { Duration::ZERO };
        let (mut control, saved) = (Control { away, recent: Recent::default(), ..control }, writer.saved);
        writer.check_at = absence_matters.then_some(now + AWAY_STEP);
        writer.counts_absence =
            absence_matters && (self.dispatcher.mode() == Mode::Pull || !away.max(saved.away).is_zero());
        if self.attachments.missing_lease().is_some() {
            // A change of settings can end it here too, but that is for the owner to store.
            control.failing_since = saved.failing_since;
        }
        writer.is_behind = Control { away: saved.away, ..control } != saved;
        let is_new = control.failing_since != saved.failing_since && control.disabled.is_none();
        let store_at = control.failing_since.map(|since| since + FAILING_STORED_AFTER);
        if let Some(store_at) = store_at.filter(|at| is_new && now < *at && writer.requests.is_empty()) {
            (control.failing_since, writer.check_at) = (None, Some(store_at));
        }

        // A return is stored at once: an absence that is remembered too long could lose events.
        let has_moved = away < saved.away || away >= saved.away + AWAY_STEP;
        let is_due = has_moved || Control { away: saved.away, ..control } != saved;
        if control == saved {
            return writer.requests.drain(..).for_each(|reply| self.replies.after_turn(reply, Ok(())));
        } else if writer.requests.is_empty() && (!is_due || now < writer.not_before) {
            writer.check_at = is_due.then_some(writer.not_before).or(writer.check_at);
            return;
        }
        let name = self.config.name.clone();
        if control.expired && !saved.expired {
            tracing::warn!(subscription = &*name, "the subscription has expired, and its backlog is let go");
        }
        if let (Some(disabling), None) = (control.disabled, saved.disabled) {
            let status = disabling.status;
            tracing::warn!(subscription = &*name, status, "the subscription is disabled, and keeps its backlog");
        }
        let (store, replies) = (self.services.store.clone(), std::mem::take(&mut writer.requests));
        let leases: Vec<_> = self.attachments.leases().cloned().collect();
        let stored = control.shifted(clock::offset());
        let saving = async move {
            stored.save(&*store, &name).await?;
            for lease in leases {
                lease.save_control(serde_json::to_string(&stored).ok()).await?;
            }
            Ok(())
        };
        let done = move |result: Result<()>| {
            replies.into_iter().for_each(|reply| drop(reply.send(result.clone())));
            result.ok().map(|()| control)
        };
        writer.saving.push(saving.map(done).boxed());
    }

    pub(super) fn take_lease(&mut self, now: Timestamp, backend: &str, lease: Option<Arc<dyn Lease>>) {
        self.attachments.set_lease(now, &mut self.dispatcher, backend, lease.clone());
        let Some(lease) = lease else { return };
        if let Some(control) = control_at(&*lease) {
            self.dispatcher.adopt(Control { enabled_at: control.enabled_at.min(now), ..control });
            self.control_writer.saved = control;
        } else {
            // The broker knows of no pause, so one made before the subscription came to it is still to store there.
            self.control_writer.saved = Control::default();
        }
    }
}
