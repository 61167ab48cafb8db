//! The calls to back ends that [`Attachments`] asks for, each run as a job on the worker's own task.

use std::sync::Arc;

use forebay_backend::{Attached, Feed, FeedSpec, Lease, clock};
use forebay_core::attachment::{Action, Attachments, Completion, Driver};
use forebay_core::diagnosis::AttachFailure;
use forebay_core::dispatcher::{FeedId, ForwardOutcome, Forwards};
use forebay_core::feed::{Extent, Request, Response};
use forebay_core::settings::Mode;
use forebay_core::time::Timestamp;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Worker;
use super::evaluation::{Evaluated, ReadLimit, evaluate};
use crate::error::{Error, Result};
use crate::subscription::message::{Operation, Reply, Seek};
use crate::subscription::routing::Membership;
use crate::topic::{Extents, Topic};

pub(super) struct FeedDriver;

impl Driver for FeedDriver {
    type Feed = Box<dyn Feed>;
    type Lease = Arc<dyn Lease>;
    type Operation = Operation;
    type Seek = (Seek, Reply<Result<()>>);
    type Error = Error;

    fn reason(error: &Error) -> String {
        error.to_string()
    }
}

pub(super) enum JobResult {
    /// With the log's extent, if the feed has just attached.
    Completed(FeedId, Completion<FeedDriver>, Option<watch::Receiver<Extent>>),
    Evaluated(FeedId, Box<dyn Feed>, Box<Response>, Evaluated),
    Forwarded(Forwards, Vec<ForwardOutcome>),
    /// The extent of the attachment with this number has changed.
    ExtentChanged(FeedId, u64, watch::Receiver<Extent>),
    /// The back end no longer announces that attachment's extent.
    ExtentClosed,
}

#[derive(Default)]
pub(super) struct Feeds {
    /// By [`FeedId`].
    all: Vec<FeedIo>,
    /// For status calls and publishers.
    shared_extents: Extents,
    pub jobs: FuturesUnordered<BoxFuture<'static, JobResult>>,
    /// Kept between turns, for its allocation.
    actions: Vec<(FeedId, Action<FeedDriver>)>,
}

struct FeedIo {
    topic: Arc<Topic>,
    /// Cancelled when the attachment or the filter changes. The next request starts afresh.
    evaluating: CancellationToken,
    /// Read at the start of each turn.
    extent: Option<watch::Receiver<Extent>>,
    /// Wakes the worker. It is here unless a job is waiting on it.
    watcher: Option<watch::Receiver<Extent>>,
    attachment_number: u64,
    read_limit: ReadLimit,
}

impl Feeds {
    pub fn extents(&self) -> Extents {
        self.shared_extents.clone()
    }

    pub fn cancel_jobs(&mut self) {
        self.jobs.clear();
        self.actions.clear();
    }

    pub fn cancel_evaluations(&self) {
        self.all.iter().for_each(|feed| feed.evaluating.cancel());
    }

    /// Why a change was not written.
    pub fn last_failure(&self, attachments: &Attachments<FeedDriver>) -> Error {
        let failure = (0..self.all.len()).find_map(|id| attachments.failure(id)).cloned();
        failure
            .unwrap_or_else(|| Error::Unavailable("the subscription lost its back end before this was stored".into()))
    }
}

impl Worker {
    /// Gives each topic of the config a feed.
    pub(super) fn follow_topics(&mut self, must_reattach: bool) {
        for topic in self.config.all_topics() {
            let id = self.attachments.add_feed(&mut self.dispatcher, topic.location());
            match self.feeds.all.get_mut(id) {
                Some(feed) if Arc::ptr_eq(&feed.topic, topic) => {}
                Some(feed) => {
                    feed.topic = topic.clone();
                    self.attachments.reattach(id);
                }
                None => self.feeds.all.push(FeedIo {
                    topic: topic.clone(),
                    evaluating: CancellationToken::new(),
                    extent: None,
                    watcher: None,
                    attachment_number: 0,
                    read_limit: ReadLimit::default(),
                }),
            }
        }
        self.attachments.set_topics(&mut self.dispatcher, |topic| self.config.reads(topic));
        (0..self.feeds.all.len()).filter(|_| must_reattach).for_each(|id| self.attachments.reattach(id));
        self.read_topic_facts();
    }

    /// Of the first of its topics that it cannot reach.
    pub(super) fn attach_failure(&self) -> Option<AttachFailure> {
        self.feeds.all.iter().enumerate().find_map(|(id, feed)| {
            let error = self.attachments.failure(id).filter(|_| self.config.reads(&feed.topic.name))?;
            Some(AttachFailure { topic: feed.topic.name.to_string(), reason: error.to_string() })
        })
    }

    pub(super) fn read_topic_facts(&mut self) {
        for (id, feed) in self.feeds.all.iter().enumerate() {
            self.dispatcher.handle_topic_facts(id, feed.topic.facts().unwrap_or_default());
        }
    }

    /// Tells the dispatcher how far each log reaches now.
    pub(super) fn read_extents(&mut self) {
        for (id, feed) in self.feeds.all.iter_mut().enumerate() {
            if let Some(extent) = feed.extent.as_mut().filter(|extent| extent.has_changed().unwrap_or(false)) {
                self.dispatcher.handle_extent(id, *extent.borrow_and_update());
            }
        }
    }

    pub(super) fn start_jobs(&mut self, now: Timestamp) {
        let mut actions = std::mem::take(&mut self.feeds.actions);
        self.attachments.poll_actions(now, &mut self.dispatcher, &mut actions);
        actions.drain(..).for_each(|(id, action)| self.start_job(id, action));
        self.feeds.actions = actions;
        self.start_forwarding();
        for (id, feed) in self.feeds.all.iter_mut().enumerate() {
            if self.attachments.must_detach(id) {
                feed.evaluating.cancel();
            }
            // What other programs do to a topic, such as trimming it, is also announced through its extent.
            let listens = |_: &mut _| feed.topic.kind.has_other_clients() || self.dispatcher.awaits_events(now, id);
            if let Some(mut watcher) = feed.watcher.take_if(listens) {
                let number = feed.attachment_number;
                self.feeds.jobs.push(Box::pin(async move {
                    match watcher.changed().await {
                        Ok(()) => JobResult::ExtentChanged(id, number, watcher),
                        Err(_) => JobResult::ExtentClosed,
                    }
                }));
            }
        }
    }

    fn start_job(&mut self, id: FeedId, action: Action<FeedDriver>) {
        let completed = move |completion| JobResult::Completed(id, completion, None);
        let job = match action {
            Action::Attach { sealed, lease } => {
                self.feeds.all[id].evaluating.cancel();
                let topic = self.feeds.all[id].topic.clone();
                let route =
                    self.config.membership(&topic.name).map(|it| (it.clone(), self.dispatcher.mode() == Mode::Pull));
                attach(id, topic, FeedSpec { sealed, lease, ..self.config.feed_spec() }, route).boxed()
            }
            Action::Exchange { mut feed, mut request } => {
                let io = &mut self.feeds.all[id];
                if io.evaluating.is_cancelled() {
                    (io.evaluating, io.read_limit) = Default::default();
                }
                if self.dispatcher.settings().filter.is_some() {
                    io.read_limit.apply(&mut request.reads);
                }
                let request = self.prepare(id, request);
                let exchange = Box::pin(async move {
                    let response = feed.exchange(request).await.map_err(Error::from);
                    completed(Completion::Exchange(response.map(|response| (feed, Box::new(response)))))
                });
                // So that a pull's acks are stored while its events are being chosen.
                if self.pulls.has_waiting() { started(exchange) } else { exchange }
            }
            Action::Operate { mut feed, operation } => Box::pin(async move {
                operation(&mut *feed).await;
                completed(Completion::Operate(feed))
            }),
            Action::Detach { feed, request, seek } => {
                detach(feed, self.prepare(id, request), seek).map(completed).boxed()
            }
            Action::Refuse { seeks } => {
                let why =
                    self.attachments.failure(id).map_or("this server does not hold it".into(), ToString::to_string);
                let topic = &self.feeds.all[id].topic.name;
                let error = Error::Unavailable(format!("the subscription is not attached to the topic {topic}: {why}"));
                return seeks.into_iter().for_each(|(_, reply)| self.replies.after_turn(reply, Err(error.clone())));
            }
        };
        self.feeds.jobs.push(job);
    }

    fn prepare(&self, id: FeedId, mut request: Request) -> Request {
        request.stamp(clock::offset());
        log_request(&self.config.name, &self.feeds.all[id].topic.name, &request);
        request
    }

    /// Beside the feeds' requests, which never wait for a `dead_letter_topic`.
    fn start_forwarding(&mut self) {
        while let Some(forwards) = self.dispatcher.poll_forwards() {
            let (publisher, name) = (self.services.publisher.clone(), self.config.name.clone());
            self.feeds.jobs.push(Box::pin(async move {
                let outcomes = publisher.forward_dead_letters(&name, &forwards.letters).await;
                JobResult::Forwarded(forwards, outcomes)
            }));
        }
    }

    pub(super) fn finish_job(&mut self, now: Timestamp, result: JobResult) {
        match result {
            JobResult::Completed(id, Completion::Exchange(Ok((feed, response))), _) => {
                self.take_response(now, id, feed, response);
            }
            JobResult::Evaluated(id, feed, response, Evaluated { evaluations, next_limit }) => {
                self.feeds.all[id].read_limit = next_limit;
                self.complete(now, id, Completion::Evaluated(feed, response, evaluations), None);
            }
            JobResult::Completed(id, completion, extent) => self.complete(now, id, completion, extent),
            JobResult::Forwarded(forwards, outcomes) => self.dispatcher.handle_forwarded(now, forwards, outcomes),
            JobResult::ExtentChanged(id, number, watcher) if self.feeds.all[id].attachment_number == number => {
                self.feeds.all[id].watcher = Some(watcher);
            }
            JobResult::ExtentChanged(..) | JobResult::ExtentClosed => {}
        }
    }

    fn take_response(&mut self, now: Timestamp, id: FeedId, feed: Box<dyn Feed>, response: Box<Response>) {
        let Some(evaluator) = self.attachments.begin_evaluation(&self.dispatcher, id, &response) else {
            return self.complete(now, id, Completion::Exchange(Ok((feed, response))), None);
        };
        let evaluating = evaluate(&self.config.name, evaluator, &response, self.feeds.all[id].evaluating.clone());
        self.feeds
            .jobs
            .push(evaluating.map(move |evaluated| JobResult::Evaluated(id, feed, response, evaluated)).boxed());
    }

    fn complete(
        &mut self,
        now: Timestamp,
        id: FeedId,
        completion: Completion<FeedDriver>,
        extent: Option<watch::Receiver<Extent>>,
    ) {
        let feed = &mut self.feeds.all[id];
        let earlier_failure = self.attachments.failure(id).cloned();
        match &completion {
            Completion::Attach(Ok((attached, _))) => {
                self.dispatcher.handle_topic_facts(id, feed.topic.facts().unwrap_or_default());
                self.status.repairs.set(&feed.topic.name, attached.repairs());
                if !attached.repairs().is_empty() {
                    let _ = self.services.repairs_found.send(self.config.name.clone());
                }
            }
            Completion::Exchange(Ok(_)) | Completion::Evaluated(..) => self.pulls.count_response(),
            _ => {}
        }
        if !self.attachments.handle_completion(now, &mut self.dispatcher, id, completion) {
            return;
        }
        let (subscription, topic) = (&*self.config.name, &*feed.topic.name);
        match self.attachments.failure(id) {
            failure if failure == earlier_failure.as_ref() => {}
            Some(error) => tracing::warn!(subscription, topic, "detached, and trying again: {error}"),
            None => tracing::info!(subscription, topic, "attached"),
        }
        if let Some(mut extent) = extent {
            self.dispatcher.handle_extent(id, *extent.borrow_and_update());
            (feed.watcher, feed.extent) = (Some(extent.clone()), Some(extent));
            feed.attachment_number += 1;
            self.feeds.shared_extents =
                Extents(Arc::new(self.feeds.all.iter().map(|feed| feed.extent.clone()).collect()));
        }
    }
}

/// Takes the job's first step now, and not after this turn.
fn started(mut job: BoxFuture<'static, JobResult>) -> BoxFuture<'static, JobResult> {
    match (&mut job).now_or_never() {
        Some(result) => std::future::ready(result).boxed(),
        None => job,
    }
}

/// `route` has a routed feed's membership, and whether its consumer pulls.
async fn attach(id: FeedId, topic: Arc<Topic>, spec: FeedSpec, route: Option<(Arc<Membership>, bool)>) -> JobResult {
    let attached = match route {
        Some((membership, is_pulled)) => membership.attach(spec, is_pulled).await,
        None => async { topic.prepared().await?.attach(spec).await }.await,
    };
    match topic.note_presence(attached) {
        Ok(Attached { feed, initial, extent }) => {
            JobResult::Completed(id, Completion::Attach(Ok((feed, Box::new(initial)))), Some(extent))
        }
        Err(error) => JobResult::Completed(id, Completion::Attach(Err(error.into())), None),
    }
}

async fn detach(
    mut feed: Box<dyn Feed>,
    last_changes: Request,
    seek: Option<(Seek, Reply<Result<()>>)>,
) -> Completion<FeedDriver> {
    let written = feed.exchange(last_changes).await.map(drop).map_err(Error::from);
    if let Some((Seek { to, is_back }, reply)) = seek {
        let sought = async {
            written.clone()?;
            Ok(if is_back { feed.seek_back(to) } else { feed.seek(to) }.await?)
        };
        let _ = reply.send(sought.await);
    }
    feed.close().await;
    Completion::Detach { is_written: written.is_ok() }
}

fn log_request(subscription: &str, topic: &str, request: &Request) {
    let mut letters = request.letters();
    if let Some(first) = letters.next() {
        // Its error may quote the event.
        let (id, cause, events) = (&*first.event.id, first.cause.map(|cause| cause.as_str()), 1 + letters.count());
        tracing::warn!(subscription, topic, events, id, cause, status = first.status, "made a dead letter");
    }
    for loss in &request.losses {
        tracing::debug!(subscription, topic, events = loss.count, reason = loss.reason.as_str(), "lost");
    }
}
