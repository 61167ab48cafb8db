//! A running topic: its settings, its handle at its back end, and who subscribes to it.

mod bound;
mod outbox;
mod registry;
mod routing;
mod subscribers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay_backend::{self as backend, Backend, FeedSpec, TopicSpec};
use forebay_core::attachment::{RETRY_GAP, TopicLocation};
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::catalog::{TopicDefinition, TopicUsage};
use forebay_core::diagnosis::TopicView;
use forebay_core::dispatcher::TopicFacts;
use forebay_core::event::{NewEvent, Published};
use forebay_core::settings::{Origin, SettingError};
use forebay_core::time::Timestamp;
use futures_util::future::try_join_all;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

pub(crate) use self::bound::{BacklogReport, BlockingBound, Extents, Reservation};
use self::outbox::OutboxState;
pub(crate) use self::registry::{CreationRequest, Topics};
pub(crate) use self::routing::Routing;
use self::subscribers::Subscribers;
use crate::compute::Subject;
use crate::error::{Error, Result};
use crate::schema::Schema;

/// Where a file may bring a hundred thousand new subscriptions.
const CREATED_AT_ONCE: usize = 64;

/// All that the reconciler says about a topic.
#[derive(Clone)]
pub(crate) struct TopicConfig {
    pub definition: Arc<TopicDefinition>,
    pub schema: Option<Arc<Schema>>,
    pub usage: TopicUsage,
    /// Whether Forebay may create it at its back end.
    pub may_create: bool,
    /// `None` for a topic that was deleted while subscriptions still have feeds on it.
    pub created_at: Option<Timestamp>,
}

pub(crate) async fn compile_schema(
    name: &str,
    document: Option<&Value>,
) -> std::result::Result<Option<Arc<Schema>>, SettingError> {
    let Some(document) = document else { return Ok(None) };
    let schema = Schema::shared(Subject::new("topic", name), document).await;
    schema.map(Some).map_err(|why| SettingError::new(&["topics", name, "schema"], why))
}

/// What must be done at the back end before the next publish.
#[derive(Default)]
struct PendingOperations {
    configure: bool,
    /// By name.
    create_subscriptions: BTreeMap<String, FeedSpec>,
}

pub(crate) struct Topic {
    pub name: Arc<str>,
    pub backend: Arc<dyn Backend>,
    pub backend_name: Arc<str>,
    pub kind: BackendKind,
    pub outbox: OutboxState,
    config: RwLock<Arc<TopicConfig>>,
    subscribers: Mutex<Subscribers>,
    /// `None` until it has been opened at its back end.
    handle: RwLock<Option<Arc<dyn backend::Topic>>>,
    pending: Mutex<PendingOperations>,
    is_prepared: AtomicBool,
    /// Held while preparing, with the last failure so that a queue of callers need not each wait for its own.
    preparing: tokio::sync::Mutex<Option<(backend::Error, Instant)>>,
    preparation_wanted: Notify,
    is_missing: AtomicBool,
    told_facts: Mutex<TopicFacts>,
    routing: RwLock<Option<Arc<Routing>>>,
}

impl Topic {
    pub fn new(name: &str, backend: Arc<dyn Backend>, config: TopicConfig) -> Self {
        Self {
            name: name.into(),
            backend,
            backend_name: config.definition.settings().backend.as_str().into(),
            kind: config.definition.kind,
            outbox: OutboxState::default(),
            config: RwLock::new(Arc::new(config)),
            subscribers: Mutex::default(),
            handle: RwLock::new(None),
            pending: Mutex::default(),
            is_prepared: AtomicBool::new(false),
            preparing: tokio::sync::Mutex::default(),
            preparation_wanted: Notify::new(),
            is_missing: AtomicBool::new(false),
            told_facts: Mutex::default(),
            routing: RwLock::default(),
        }
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.config.read().clone()
    }

    pub fn exists(&self) -> bool {
        self.config.read().created_at.is_some()
    }

    pub fn location(&self) -> TopicLocation {
        TopicLocation { topic: self.name.clone(), backend: self.backend_name.clone(), kind: self.kind }
    }

    pub fn require(&self, capability: Capability) -> Result<()> {
        self.kind.require(capability).map_err(|why| Error::Refused(format!("the topic {}: {why}", self.name)))
    }

    /// What the back end must know of the change reaches it in the next [`Self::prepared`].
    pub fn configure(&self, new: TopicConfig) {
        let new = Arc::new(new);
        let old = std::mem::replace(&mut *self.config.write(), new.clone());
        let is_same = old.definition.resolved == new.definition.resolved
            && (old.usage.event_cap, old.may_create) == (new.usage.event_cap, new.may_create);
        let is_revived = old.created_at.is_none() && new.created_at.is_some();
        // Where feeds outlive their topic, they still attach through its handle.
        let is_gone = new.created_at.is_none() && !self.kind.keeps_former_feeds();
        if is_revived || is_gone {
            *self.handle.write() = None;
        }
        if !is_same || is_revived {
            self.add_pending(|pending| pending.configure = true);
        }
    }

    pub fn add_subscriber(&self, name: &Arc<str>, is_routed: bool, bound: Option<Arc<BlockingBound>>) {
        self.subscribers.lock().insert(name, is_routed, bound);
    }

    pub fn remove_subscriber(&self, name: &str) {
        self.subscribers.lock().remove(name);
    }

    /// The names of those that are not routed, and how many are.
    pub fn unrouted_subscribers(&self) -> (Vec<Arc<str>>, usize) {
        let subscribers = self.subscribers.lock();
        (subscribers.unrouted.iter().cloned().collect(), subscribers.routed.len())
    }

    /// Of those that are routed, only the first thousand.
    pub fn subscribers(&self) -> Arc<[String]> {
        self.subscribers.lock().names()
    }

    /// Costs the same however many there are.
    pub fn first_subscribers(&self, most: usize) -> Vec<Arc<str>> {
        self.subscribers.lock().first(most)
    }

    /// Of the subscriptions that hold up publishes.
    pub fn blocking_bounds(&self) -> Arc<[Arc<BlockingBound>]> {
        self.subscribers.lock().bounds()
    }

    /// Has the back end keep events for this subscription before anything more is published.
    pub fn create_subscription_soon(&self, spec: FeedSpec) {
        self.add_pending(|pending| drop(pending.create_subscriptions.insert(spec.subscription.clone(), spec)));
    }

    pub fn cancel_creating_subscription(&self, name: &str) {
        self.pending.lock().create_subscriptions.remove(name);
    }

    fn add_pending(&self, add: impl FnOnce(&mut PendingOperations)) {
        let mut pending = self.pending.lock();
        add(&mut pending);
        self.is_prepared.store(false, Ordering::Release);
    }

    /// Returns once the events are as durable as the topic says. The back end then wakes the subscriptions' workers.
    pub async fn append(&self, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let published = self.note_presence(self.prepared().await?.append(events).await)?;
        let routing = self.routing.read().clone();
        if let Some(routing) = routing.filter(|routing| routing.is_behind()) {
            Box::pin(routing.wait_for_router()).await;
        }
        Ok(published)
    }

    pub fn set_routing(&self, routing: Routing) {
        *self.routing.write() = Some(Arc::new(routing));
    }

    fn handle(&self) -> Option<Arc<dyn backend::Topic>> {
        self.handle.read().clone()
    }

    /// The back end's topic: opened, configured, and keeping events for every subscription.
    pub async fn prepared(&self) -> backend::Result<Arc<dyn backend::Topic>> {
        match self.handle().filter(|_| self.is_prepared.load(Ordering::Acquire)) {
            Some(handle) => Ok(handle),
            None => Box::pin(self.prepare()).await,
        }
    }

    /// Wakes [`Self::keep_prepared`].
    pub fn prepare_soon(&self) {
        self.preparation_wanted.notify_one();
    }

    /// Prepares a topic at a broker as soon as that can be done, whether or not anyone publishes or subscribes.
    pub async fn keep_prepared(self: Arc<Self>) {
        loop {
            self.preparation_wanted.notified().await;
            let mut last_error = None;
            while self.exists()
                && let Err(error) = self.prepared().await
            {
                if last_error.as_ref() != Some(&error) {
                    tracing::warn!(topic = &*self.name, "cannot open the topic yet: {error}");
                }
                last_error = Some(error);
                let _ = timeout(RETRY_GAP, self.preparation_wanted.notified()).await;
            }
        }
    }

    async fn prepare(&self) -> backend::Result<Arc<dyn backend::Topic>> {
        let asked_at = Instant::now();
        let mut last_failure = self.preparing.lock().await;
        if let Some((error, _)) = last_failure.as_ref().filter(|(_, at)| *at > asked_at) {
            return Err(error.clone());
        }
        let result = self.run_pending().await;
        *last_failure = result.as_ref().err().map(|error| (error.clone(), Instant::now()));
        self.note_presence(result)
    }

    async fn run_pending(&self) -> backend::Result<Arc<dyn backend::Topic>> {
        loop {
            let config = self.config();
            let handle = match self.handle() {
                Some(handle) if self.pending.lock().configure => {
                    handle.configure(config.spec()).await.map(|()| handle)?
                }
                Some(handle) => handle,
                None if config.created_at.is_none() && !self.kind.keeps_former_feeds() => {
                    return Err(backend::Error::TopicMissing(self.name.to_string()));
                }
                None => self.backend.open_topic(&self.name, config.spec()).await?,
            };
            *self.handle.write() = Some(handle.clone());
            let next = {
                let mut pending = self.pending.lock();
                pending.configure &= !Arc::ptr_eq(&config, &self.config());
                let is_done = !pending.configure && pending.create_subscriptions.is_empty();
                self.is_prepared.store(is_done, Ordering::Release);
                if is_done {
                    return Ok(handle);
                }
                let at_once = if self.kind.routes() { CREATED_AT_ONCE } else { 1 };
                Vec::from_iter(pending.create_subscriptions.values().take(at_once).cloned())
            };
            try_join_all(next.iter().map(|spec| handle.create_subscription(spec.clone()))).await?;
            next.iter().for_each(|spec| self.cancel_creating_subscription(&spec.subscription));
        }
    }

    /// Learns from a back end's answer whether the topic is there.
    pub fn note_presence<T>(&self, result: backend::Result<T>) -> backend::Result<T> {
        let is_missing = matches!(result, Err(backend::Error::TopicMissing(_)));
        if (is_missing || result.is_ok()) && self.is_missing.load(Ordering::Relaxed) != is_missing {
            self.is_missing.store(is_missing, Ordering::Relaxed);
        }
        result
    }

    /// `None` until it has been opened.
    pub fn facts(&self) -> Option<TopicFacts> {
        let state = self.handle()?.state();
        Some(TopicFacts { retention: state.retention, partitions: state.partitions })
    }

    /// Whether the facts differ from when this was last asked, so that its subscriptions must be told.
    pub fn take_facts_changed(&self) -> bool {
        let facts = self.facts().unwrap_or_default();
        std::mem::replace(&mut *self.told_facts.lock(), facts) != facts
    }

    /// `None` if it has been deleted.
    pub fn view(&self) -> Option<TopicView> {
        let config = self.config();
        let mut state = self.handle().map(|handle| handle.state());
        if let Some((state, routing)) = state.as_mut().zip(self.routing.read().as_ref()) {
            state.conditions.extend(routing.failure());
        }
        let missing = self.is_missing.load(Ordering::Relaxed) || state.as_ref().is_some_and(|state| state.missing);
        Some(TopicView {
            name: self.name.clone(),
            resolved: config.definition.resolved.clone(),
            declared: config.definition.declared,
            created_at: config.created_at?,
            subscribed_at: config.usage.subscribed_at,
            subscriptions: self.subscribers(),
            unlisted_subscriptions: self.subscribers.lock().unlisted(),
            first_event_within: config.usage.first_event_within,
            state: state.filter(|_| !missing),
            missing,
            outbox: self.outbox.view(),
        })
    }
}

impl TopicConfig {
    fn spec(&self) -> TopicSpec {
        let resolved = &self.definition.resolved;
        let mut settings = resolved.settings.clone();
        settings.max_events = self.usage.event_cap;
        let keys = |chosen: fn(&Origin) -> bool| {
            resolved.origins.iter().filter(|(_, origin)| chosen(origin)).map(|(key, _)| key.clone()).collect()
        };
        let (own_keys, stated_keys) =
            (keys(|origin| *origin == Origin::Own), keys(|origin| *origin != Origin::BuiltIn));
        TopicSpec { settings, own_keys, stated_keys, create: self.may_create }
    }
}
