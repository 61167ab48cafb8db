//! When each of a subscription's feeds is attached, used and detached, as a state machine without I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::capability::BackendKind;
use crate::dispatcher::{Dispatcher, FeedId};
use crate::evaluation::{Evaluation, Evaluator};
use crate::feed::{InitialState, Request, Response};
use crate::time::Timestamp;

/// How long a feed that has failed waits before it is attached again.
pub const RETRY_GAP: Duration = Duration::from_secs(1);

/// The driver's own types, which the machine keeps and hands back without looking inside.
pub trait Driver {
    /// An attached feed. Dropping it is as safe as a crash.
    type Feed;
    type Lease: Clone;
    /// Work that needs the feed to itself between two requests, such as a redrive.
    type Operation;
    type Seek;
    type Error;

    /// The error in words, for findings.
    fn reason(_: &Self::Error) -> String {
        String::new()
    }
}

/// A reason to hold a subscription back. Several may apply at once, and whoever set one lifts it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The server is draining: nothing is handed out.
    Draining,
    /// Another server is to get the lease at this back end: nothing is handed out.
    HandingOver(Arc<str>),
    /// The lease at this back end is being released: the feeds there are detached.
    Releasing(Arc<str>),
    /// This topic is being deleted: its feed is detached.
    DeletingTopic(Arc<str>),
    /// The subscription is being deleted: every feed is detached.
    Deleting,
    /// The server is stopping: every feed is detached.
    Stopping,
}

impl Hold {
    /// Any other detaches feeds.
    pub fn stops_delivery(&self) -> bool {
        matches!(self, Self::Draining | Self::HandingOver(_))
    }

    fn detaches(&self, location: &TopicLocation) -> bool {
        match self {
            Self::Draining | Self::HandingOver(_) => false,
            Self::Releasing(backend) => *backend == location.backend,
            Self::DeletingTopic(topic) => *topic == location.topic,
            Self::Deleting | Self::Stopping => true,
        }
    }
}

/// Where a feed's events come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicLocation {
    pub topic: Arc<str>,
    pub backend: Arc<str>,
    pub kind: BackendKind,
}

/// What the driver must do with a feed. It answers each but `Refuse` with the [`Completion`] of that name.
pub enum Action<D: Driver> {
    /// A `sealed` feed gets no new events, since the subscription has left its topic.
    Attach {
        sealed: bool,
        lease: Option<D::Lease>,
    },
    Exchange {
        feed: D::Feed,
        request: Request,
    },
    Operate {
        feed: D::Feed,
        operation: D::Operation,
    },
    /// Write the last changes, seek if asked to, and close the feed.
    Detach {
        feed: D::Feed,
        request: Request,
        seek: Option<D::Seek>,
    },
    /// The feed cannot be had, so these seeks fail. Its waiting operations have been dropped.
    Refuse {
        seeks: Vec<D::Seek>,
    },
}

pub enum Completion<D: Driver> {
    Attach(Result<(D::Feed, Box<InitialState>), D::Error>),
    Exchange(Result<(D::Feed, Box<Response>), D::Error>),
    /// In place of `Exchange`, after [`Attachments::begin_evaluation`].
    Evaluated(D::Feed, Box<Response>, Vec<Evaluation>),
    Operate(D::Feed),
    Detach {
        is_written: bool,
    },
}

enum Stage<Feed> {
    Detached {
        retry_at: Timestamp,
    },
    Attaching,
    Idle(Feed),
    /// The driver has the feed. `since` is set if what it does has a time limit.
    Busy {
        since: Option<Timestamp>,
    },
    Detaching,
}

struct Attachment<D: Driver> {
    location: TopicLocation,
    stage: Stage<D::Feed>,
    /// The subscription has left the topic.
    is_former: bool,
    /// Whether it should be attached, as of the last poll.
    is_wanted: bool,
    /// It must be detached, to be attached afresh.
    is_outdated: bool,
    /// Its lease lapsed while the driver had it, so whatever the driver brings back is dropped.
    is_fenced: bool,
    /// A request that waits for an operation to end.
    request: Option<Request>,
    request_is_next: bool,
    operations: VecDeque<D::Operation>,
    seeks: VecDeque<D::Seek>,
    /// Why it last failed, until it attaches.
    failure: Option<D::Error>,
    /// It has failed since the last poll.
    has_just_failed: bool,
}

/// Stands between a [`Dispatcher`] and its feeds, and is the only caller of the dispatcher's methods about them.
///
/// In each turn the driver passes in what happened, calls [`check_leases`](Self::check_leases) before it lets the
/// dispatcher hand anything out, and then carries out what [`poll_actions`](Self::poll_actions) gives.
pub struct Attachments<D: Driver> {
    /// By [`FeedId`].
    feeds: Vec<Attachment<D>>,
    /// By back end.
    leases: BTreeMap<Arc<str>, D::Lease>,
    holds: BTreeSet<Hold>,
}

impl<D: Driver> Default for Attachments<D> {
    fn default() -> Self {
        Self { feeds: Vec::new(), leases: BTreeMap::new(), holds: BTreeSet::new() }
    }
}

impl<D: Driver> Attachments<D> {
    pub fn feed_of(&self, topic: &str) -> Option<FeedId> {
        self.feeds.iter().position(|feed| &*feed.location.topic == topic)
    }

    /// The feed of this location's topic, which is added if there is none.
    pub fn add_feed(&mut self, dispatcher: &mut Dispatcher, location: TopicLocation) -> FeedId {
        if let Some(id) = self.feed_of(&location.topic) {
            let feed = &mut self.feeds[id];
            feed.is_outdated |= feed.location != location;
            feed.location = location;
            return id;
        }
        let id = dispatcher.add_feed(&location.topic);
        self.feeds.push(Attachment::new(location, Timestamp::MIN));
        id
    }

    /// Says which feeds' topics the subscription reads. It has left the others.
    pub fn set_topics(&mut self, dispatcher: &mut Dispatcher, reads: impl Fn(&str) -> bool) {
        for (id, feed) in self.feeds.iter_mut().enumerate() {
            let is_former = !reads(&feed.location.topic);
            feed.is_outdated |= std::mem::replace(&mut feed.is_former, is_former) != is_former;
            dispatcher.set_hidden(id, feed.is_abandoned());
        }
    }

    /// Has a feed detached in good order, and attached afresh.
    pub fn reattach(&mut self, id: FeedId) {
        self.feeds[id].is_outdated = true;
    }

    /// Starts again under a new dispatcher, keeping the leases and holds. The driver has dropped all that it was doing.
    pub fn restart(&mut self, now: Timestamp, dispatcher: &mut Dispatcher) {
        for feed in &mut self.feeds {
            *feed = Attachment { is_former: feed.is_former, ..Attachment::new(feed.location.clone(), now + RETRY_GAP) };
            let id = dispatcher.add_feed(&feed.location.topic);
            dispatcher.set_hidden(id, feed.is_abandoned());
        }
        dispatcher.set_draining(self.is_delivery_held());
    }

    pub fn hold(&mut self, dispatcher: &mut Dispatcher, hold: Hold) {
        self.holds.insert(hold);
        dispatcher.set_draining(self.is_delivery_held());
    }

    pub fn lift(&mut self, dispatcher: &mut Dispatcher, hold: &Hold) {
        self.holds.remove(hold);
        dispatcher.set_draining(self.is_delivery_held());
    }

    pub fn is_delivery_held(&self) -> bool {
        self.holds.iter().any(Hold::stops_delivery)
    }

    /// Replaces the lease at a back end. All that was under way under the old one is forgotten, and never written.
    pub fn set_lease(&mut self, now: Timestamp, dispatcher: &mut Dispatcher, backend: &str, lease: Option<D::Lease>) {
        if self.leases.remove(backend).is_some() {
            for (id, feed) in self.feeds.iter_mut().enumerate().filter(|(_, feed)| &*feed.location.backend == backend) {
                dispatcher.handle_detached(now, id);
                dispatcher.forget_unwritten(id);
                feed.request = None;
                match feed.stage {
                    Stage::Idle(_) => feed.stage = Stage::Detached { retry_at: now },
                    Stage::Attaching | Stage::Busy { .. } => feed.is_fenced = true,
                    Stage::Detached { .. } | Stage::Detaching => {}
                }
            }
        }
        self.leases.extend(lease.map(|lease| (backend.into(), lease)));
    }

    /// A server that was paused finds here, before it hands anything out, that another may have taken over.
    pub fn check_leases(&mut self, now: Timestamp, dispatcher: &mut Dispatcher, is_valid: impl Fn(&D::Lease) -> bool) {
        while let Some((backend, _)) = self.leases.iter().find(|(_, lease)| !is_valid(lease)) {
            let backend = backend.clone();
            self.set_lease(now, dispatcher, &backend, None);
        }
    }

    pub fn leases(&self) -> impl Iterator<Item = &D::Lease> {
        self.leases.values()
    }

    pub fn lease(&self, backend: &str) -> Option<&D::Lease> {
        self.leases.get(backend)
    }

    /// A shared back end that the subscription reads from, and where this server has no lease.
    pub fn missing_lease(&self) -> Option<&str> {
        let locations = self.feeds.iter().filter(|feed| !feed.is_abandoned()).map(|feed| &feed.location);
        let mut backends = locations.filter(|location| location.kind.is_shared()).map(|location| &*location.backend);
        backends.find(|backend| !self.leases.contains_key(*backend))
    }

    pub fn queue_operation(&mut self, id: FeedId, operation: D::Operation) {
        self.feeds[id].operations.push_back(operation);
    }

    pub fn queue_seek(&mut self, id: FeedId, seek: D::Seek) {
        self.feeds[id].seeks.push_back(seek);
    }

    /// What evaluates a response's events, if any need it. The driver may take as long over that as it must, and the
    /// feed does not count as waiting for its back end meanwhile.
    pub fn begin_evaluation(&mut self, dispatcher: &Dispatcher, id: FeedId, response: &Response) -> Option<Evaluator> {
        let evaluator = Evaluator::events(response).next().and_then(|_| dispatcher.evaluator(id))?;
        self.feeds[id].stage = Stage::Busy { since: None };
        Some(evaluator)
    }

    /// Returns false if the completion was dropped, because the lease under which it began has gone.
    pub fn handle_completion(
        &mut self,
        now: Timestamp,
        dispatcher: &mut Dispatcher,
        id: FeedId,
        completion: Completion<D>,
    ) -> bool {
        let attachment = &mut self.feeds[id];
        if std::mem::take(&mut attachment.is_fenced) {
            attachment.stage = Stage::Detached { retry_at: now };
            return false;
        }
        attachment.stage = match completion {
            Completion::Attach(Ok((feed, initial))) => {
                attachment.failure = None;
                dispatcher.handle_attached(now, id, *initial);
                Stage::Idle(feed)
            }
            Completion::Exchange(Ok((feed, response))) => {
                dispatcher.handle_response(now, id, *response);
                Stage::Idle(feed)
            }
            Completion::Evaluated(feed, response, evaluations) => {
                dispatcher.handle_evaluated_response(now, id, *response, Some(evaluations));
                Stage::Idle(feed)
            }
            Completion::Attach(Err(error)) | Completion::Exchange(Err(error)) => {
                dispatcher.handle_failed(now, id, D::reason(&error));
                (attachment.failure, attachment.has_just_failed, attachment.request) = (Some(error), true, None);
                Stage::Detached { retry_at: now + RETRY_GAP }
            }
            Completion::Operate(feed) => Stage::Idle(feed),
            Completion::Detach { is_written } => {
                dispatcher.handle_detach_written(id, is_written);
                Stage::Detached { retry_at: now }
            }
        };
        true
    }

    /// Adds to `actions` all that can be started now.
    pub fn poll_actions(
        &mut self,
        now: Timestamp,
        dispatcher: &mut Dispatcher,
        actions: &mut Vec<(FeedId, Action<D>)>,
    ) {
        for (id, feed) in self.feeds.iter_mut().enumerate() {
            let lease = self.leases.get(&feed.location.backend);
            let is_held = self.holds.iter().any(|hold| hold.detaches(&feed.location));
            feed.is_wanted = !is_held && !feed.is_abandoned() && (lease.is_some() || !feed.location.kind.is_shared());
            actions.extend(feed.refuse_callers().map(|action| (id, action)));
            actions.extend(feed.attach_or_detach(now, dispatcher, id, lease).map(|action| (id, action)));
        }
        while let Some((id, request)) = dispatcher.poll_request(now) {
            self.feeds[id].request = Some(request);
        }
        actions.extend(self.feeds.iter_mut().enumerate().filter_map(|(id, feed)| Some((id, feed.next_use(now)?))));
    }

    /// When to poll again if nothing else happens first.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let retry_at = |feed: &Attachment<D>| match feed.stage {
            Stage::Detached { retry_at } if feed.is_wanted => Some(retry_at),
            _ => None,
        };
        self.feeds.iter().filter_map(retry_at).min()
    }

    /// When the oldest request went out that a back end should answer within a time limit.
    pub fn waiting_since(&self) -> Option<Timestamp> {
        self.feeds.iter().filter_map(|feed| if let Stage::Busy { since } = feed.stage { since } else { None }).min()
    }

    /// Whether the feed is to be detached as soon as the driver gives it back.
    pub fn must_detach(&self, id: FeedId) -> bool {
        self.feeds[id].must_detach()
    }

    /// Why the feed last failed, unless it has attached since.
    pub fn failure(&self, id: FeedId) -> Option<&D::Error> {
        self.feeds[id].failure.as_ref()
    }

    /// Whether the driver could drop every feed and lose nothing, and no one is waiting for that.
    pub fn is_quiet(&self) -> bool {
        let is_quiet = |feed: &Attachment<D>| match feed.stage {
            Stage::Idle(_) => !feed.must_detach() && feed.request.is_none() && feed.operations.is_empty(),
            Stage::Detached { .. } => !feed.is_wanted,
            Stage::Attaching | Stage::Busy { .. } | Stage::Detaching => false,
        };
        self.holds.iter().all(Hold::stops_delivery) && self.feeds.iter().all(is_quiet)
    }

    /// Whether each feed, or each on a local back end, is as it should be or has tried and failed.
    pub fn is_steady(&self, only_local: bool) -> bool {
        self.feeds.iter().filter(|feed| !only_local || feed.location.kind.is_local()).all(|feed| match feed.stage {
            Stage::Detached { .. } => !feed.is_wanted || feed.failure.is_some(),
            Stage::Attaching => feed.failure.is_some(),
            Stage::Idle(_) | Stage::Busy { .. } => !feed.must_detach(),
            Stage::Detaching => false,
        })
    }
}

impl<D: Driver> Attachment<D> {
    fn new(location: TopicLocation, retry_at: Timestamp) -> Self {
        Self {
            location,
            stage: Stage::Detached { retry_at },
            is_former: false,
            is_wanted: true,
            is_outdated: false,
            is_fenced: false,
            request: None,
            request_is_next: false,
            operations: VecDeque::new(),
            seeks: VecDeque::new(),
            failure: None,
            has_just_failed: false,
        }
    }

    /// At a broker, the position of a subscription that has left a topic stays as it is, and out of the ledger.
    fn is_abandoned(&self) -> bool {
        self.is_former && !self.location.kind.keeps_former_feeds()
    }

    fn must_detach(&self) -> bool {
        !self.is_wanted || self.is_outdated || !self.seeks.is_empty()
    }

    fn refuse_callers(&mut self) -> Option<Action<D>> {
        let stays_detached = matches!(self.stage, Stage::Detached { .. }) && !self.is_wanted;
        if !std::mem::take(&mut self.has_just_failed) && !stays_detached {
            return None;
        }
        self.operations.clear();
        (!self.seeks.is_empty()).then(|| Action::Refuse { seeks: self.seeks.drain(..).collect() })
    }

    fn attach_or_detach(
        &mut self,
        now: Timestamp,
        dispatcher: &mut Dispatcher,
        id: FeedId,
        lease: Option<&D::Lease>,
    ) -> Option<Action<D>> {
        match std::mem::replace(&mut self.stage, Stage::Detaching) {
            Stage::Detached { retry_at } if self.is_wanted && retry_at <= now => {
                (self.stage, self.is_outdated) = (Stage::Attaching, false);
                Some(Action::Attach { sealed: self.is_former, lease: lease.cloned() })
            }
            Stage::Idle(feed) if self.must_detach() && self.request.is_none() => {
                Some(Action::Detach { feed, request: dispatcher.detach(now, id), seek: self.seeks.pop_front() })
            }
            stage => {
                self.stage = stage;
                None
            }
        }
    }

    /// Gives an idle feed its next request or operation.
    fn next_use(&mut self, now: Timestamp) -> Option<Action<D>> {
        let feed = match std::mem::replace(&mut self.stage, Stage::Busy { since: None }) {
            Stage::Idle(feed) => feed,
            stage => {
                self.stage = stage;
                return None;
            }
        };
        // An operation goes first, since a busy feed always has a request; then the request that waited for it.
        let may_operate = |_: &mut _| !std::mem::take(&mut self.request_is_next) || self.request.is_none();
        if let Some(operation) = self.operations.pop_front_if(may_operate) {
            self.request_is_next = true;
            Some(Action::Operate { feed, operation })
        } else if let Some(request) = self.request.take() {
            self.stage = Stage::Busy { since: Some(now) };
            Some(Action::Exchange { feed, request })
        } else {
            self.stage = Stage::Idle(feed);
            None
        }
    }
}
