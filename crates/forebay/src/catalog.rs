//! Making, changing and deleting topics and subscriptions. Every change is checked whole before any of it is made.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forebay_backend::clock;
use forebay_backend::embedded::Record;
use forebay_core::capability::{BackendKind, Capability};
use forebay_core::dispatcher::Control;
use forebay_core::names::check_name;
use forebay_core::settings::{
    Config, CreateTopics, EMBEDDED, Resolved, SettingError, Table, check_dead_letter_loop, rivals,
};
use forebay_core::trim::event_cap;
use futures_util::future::{join_all, try_join_all};

use crate::definition::{Source, SubscriptionDefinition, TopicDefinition};
use crate::engine::Engine;
use crate::records::{Kept, SubscriptionRecord, TopicRecord};
use crate::subscription::{Plan, Subscription};
use crate::topic::{Setup, Subscribers, Topic};
use crate::worker::Message;
use crate::{Error, Result};

/// The records of topics and subscriptions: at the start all that the store has, and later those of the live ones.
#[derive(Default)]
pub(crate) struct Stored {
    topics: BTreeMap<String, TopicRecord>,
    subscriptions: BTreeMap<String, SubscriptionRecord>,
    controls: BTreeMap<String, Control>,
}

impl Stored {
    pub fn read(records: &[Record]) -> Result<Self> {
        Ok(Self {
            topics: Kept::among(records)?,
            subscriptions: Kept::among(records)?,
            controls: Kept::among(records)?,
        })
    }
}

/// Definitions that are about to take effect.
#[derive(Default)]
pub(crate) struct Change {
    pub topics: BTreeMap<String, TopicDefinition>,
    pub subscriptions: BTreeMap<String, SubscriptionDefinition>,
    /// Each orphan with a topic whose queue or group another subscription has taken over, as after a rename.
    superseded: BTreeSet<(String, String)>,
    stored: Stored,
}

impl Engine {
    pub fn live_records(&self) -> Stored {
        let topics = self
            .topics
            .read()
            .iter()
            .filter_map(|(name, topic)| Some((name.clone(), topic.setup().record.clone()?)))
            .collect();
        let subscriptions =
            self.subscriptions.read().iter().map(|(name, each)| (name.clone(), each.plan().record.clone())).collect();
        Stored { topics, subscriptions, controls: BTreeMap::new() }
    }

    /// Resolves everything afresh under `config`, which has been validated.
    pub async fn follow_config(self: &Arc<Self>, config: Config, stored: Stored) -> Result<()> {
        let mut change = Change::default();
        let kept = stored.topics.iter().map(|(name, record)| (name, &record.own));
        for (name, own) in kept.chain(&config.topics).collect::<BTreeMap<_, _>>() {
            let definition = TopicDefinition::new(&config, name, own.clone());
            change.topics.insert(
                name.clone(),
                definition.map_err(|error| blame_stored(error, config.topics.contains_key(name)))?,
            );
        }
        let kept = stored
            .subscriptions
            .iter()
            .map(|(name, record)| (name, (&record.own, if record.from_file { Source::Orphan } else { Source::Api })));
        let declared = config.subscriptions.iter().map(|(name, own)| (name, (own, Source::File)));
        for (name, (own, source)) in kept.chain(declared).collect::<BTreeMap<_, _>>() {
            let definition = SubscriptionDefinition::new(&config, name, own.clone(), source);
            change
                .subscriptions
                .insert(name.clone(), definition.map_err(|error| blame_stored(error, source == Source::File))?);
        }
        change.stored = stored;
        self.complete(&config, &mut change)?;
        self.connect_backends(&config)?;
        *self.config.write() = Arc::new(config);
        self.apply(change).await
    }

    /// Adds the topics that the subscriptions need, and checks how it all fits with what is running.
    pub fn complete(&self, config: &Config, change: &mut Change) -> Result<()> {
        for (name, definition) in &change.topics {
            self.check_topic_change(name, definition)?;
        }
        for (name, definition) in &change.subscriptions {
            self.check_group_change(name, definition)?;
            for topic in &definition.settings().topics {
                if !change.topics.contains_key(topic) && self.existing_topic(topic).is_none() {
                    change.topics.insert(topic.clone(), TopicDefinition::new(config, topic, Table::new())?);
                }
            }
        }
        let running: Vec<_> =
            self.all_subscriptions().iter().map(|each| (each.name().to_owned(), each.plan())).collect();
        let unchanged = running.iter().filter(|(name, _)| !change.subscriptions.contains_key(name));
        let mut all: Vec<_> =
            unchanged.map(|(name, plan)| (name, &*plan.definition)).chain(&change.subscriptions).collect();
        for (name, definition) in all.iter().filter(|(_, definition)| definition.source != Source::Orphan) {
            let is_new = change.subscriptions.contains_key(*name);
            for topic in &definition.settings().topics {
                let running =
                    self.existing_topic(topic).filter(|_| is_new).map(|topic| topic.setup().definition.clone());
                if let Some(theirs) = change.topics.get(topic).or(running.as_deref()) {
                    config.check_pairing(name, &definition.resolved, topic, &theirs.resolved)?;
                }
            }
            if is_new && definition.source == Source::Api && definition.settings().retry.dead_letter_topic.is_some() {
                let others = all.iter().map(|(name, other)| (name.as_str(), other.settings()));
                check_dead_letter_loop(name, &definition.resolved, others)?;
            }
        }
        let is_queue = |name: &str| match change.topics.get(name) {
            Some(definition) => definition.settings().queue,
            None => self.topics.read().get(name).is_some_and(|topic| topic.setup().definition.settings().queue),
        };
        all.sort_by_key(|(_, definition)| definition.source == Source::Orphan);
        let mut superseded = BTreeSet::new();
        for rival in rivals(all.iter().map(|(name, definition)| (name.as_str(), &*definition.resolved)), is_queue) {
            let plan = running.iter().find(|(name, _)| name == rival.subscription).map(|(_, plan)| plan);
            let still_reads = plan.is_some_and(|plan| plan.topics.iter().any(|topic| &*topic.name == rival.topic));
            match change.subscriptions.get(rival.subscription).map(|definition| definition.source) {
                Some(Source::Orphan) => drop(superseded.insert((rival.subscription.into(), rival.topic.into()))),
                None if !still_reads => {}
                _ => return Err(rival.error.into()),
            }
        }
        change.superseded = superseded;
        Ok(())
    }

    /// Holds a handler's own `dead_letter_topic` to the rules for its subscription's.
    pub fn check_dead_letter_topic(&self, subscription: &str, topic: &str) -> Result<()> {
        check_name(topic)?;
        if !self.config().engine.allows_undeclared(topic) {
            self.topic(topic)?;
        }
        let mut resolved = Resolved::clone(&self.known_subscription(subscription)?.plan().definition.resolved);
        resolved.settings.retry.dead_letter_topic = Some(topic.into());
        let all: Vec<_> = self.all_subscriptions().into_iter().map(|each| (each.plan(), each)).collect();
        let others = all.iter().map(|(plan, each)| (each.name(), plan.definition.settings()));
        Ok(check_dead_letter_loop(subscription, &resolved, others)?)
    }

    /// A group holds the place, the ledger and the dead letters, so another one would leave them behind uncounted.
    fn check_group_change(&self, name: &str, definition: &SubscriptionDefinition) -> Result<()> {
        let Some(plan) = self.subscriptions.read().get(name).map(|running| running.plan()) else { return Ok(()) };
        let (old, new) = (plan.definition.settings(), definition.settings());
        if old.group != new.group && old.topics.iter().any(|topic| new.topics.contains(topic)) {
            let why = "its backlog is in its present group, so this cannot change while Forebay runs";
            return Err(SettingError::new(&["subscriptions", name, "group"], why).into());
        }
        Ok(())
    }

    fn check_topic_change(&self, name: &str, definition: &TopicDefinition) -> Result<()> {
        let Some(topic) = self.topics.read().get(name).cloned() else { return Ok(()) };
        let wrong = |key, message: String| Err(SettingError::new(&["topics", name, key], message).into());
        let running = topic.setup();
        let (old, new) = (running.definition.settings(), definition.settings());
        if old.backend != new.backend {
            return wrong("backend", format!("the topic is on {}, and cannot move while Forebay runs", old.backend));
        } else if !topic.exists() || topic.link().is_none() {
            return Ok(());
        }
        let fixed = [("broker_name", old.broker_name != new.broker_name), ("queue", old.queue != new.queue)];
        if let Some((key, _)) = fixed.into_iter().find(|(_, is_changed)| *is_changed) {
            return wrong(key, "the topic is open at its broker, and this cannot change while Forebay runs".into());
        }
        let partitions = topic.facts().partitions;
        // A count that the start put up with must not fail every reload after it.
        let is_changed = new.partitions != old.partitions;
        // Kafka has a count of its own, which may be above the default.
        let applies = topic.kind != BackendKind::Kafka || definition.own.contains_key("partitions");
        if is_changed && applies && new.partitions < partitions {
            return wrong("partitions", format!("the topic has {partitions} partitions, and they never shrink"));
        }
        Ok(())
    }

    /// Makes a completed change, and returns once its embedded feeds are attached.
    pub async fn apply(self: &Arc<Self>, Change { topics, subscriptions, superseded, stored }: Change) -> Result<()> {
        let installing = topics.into_iter().map(|(name, definition)| self.install_topic(name, definition, &stored));
        let mut touched: BTreeSet<Arc<str>> = try_join_all(installing).await?.into_iter().collect();
        let mut plans = Vec::new();
        for (name, definition) in subscriptions {
            let mut plan = self.plan(&name, definition, &stored)?;
            plan.topics.retain(|topic| !superseded.contains(&(name.clone(), topic.name.to_string())));
            let before = self.subscriptions.read().get(&name).map(|running| running.plan());
            touched.extend(
                plan.topics.iter().chain(before.iter().flat_map(|plan| &plan.topics)).map(|topic| topic.name.clone()),
            );
            let saved = before.map(|plan| plan.record.clone()).or_else(|| stored.subscriptions.get(&name).cloned());
            plans.push((name, saved.as_ref() != Some(&plan.record), plan));
        }
        try_join_all(
            plans.iter().filter(|(_, is_new, _)| *is_new).map(|(name, _, plan)| plan.record.save(&self.store, name)),
        )
        .await?;
        let started: Vec<_> =
            plans.into_iter().map(|(name, _, plan)| self.install_subscription(&name, plan, &stored)).collect();
        self.link_subscribers(&touched).await?;
        self.claims_due.notify_waiters();
        join_all(started.iter().map(|subscription| subscription.steady(false))).await;
        Ok(())
    }

    async fn install_topic(&self, name: String, definition: TopicDefinition, stored: &Stored) -> Result<Arc<str>> {
        let running = self.topics.read().get(&name).cloned();
        let saved = running
            .as_ref()
            .and_then(|topic| topic.setup().record.clone())
            .or_else(|| stored.topics.get(&name).cloned());
        let backend = definition.settings().backend.clone();
        if let Some(old) = saved.as_ref().map(|saved| &saved.backend).filter(|old| **old != backend) {
            tracing::warn!(
                topic = name,
                "the topic has moved from {old} to {backend}; what {old} holds stays there, undelivered"
            );
        }
        let created_at = saved.as_ref().map_or_else(clock::now, |saved| saved.created_at);
        let record = TopicRecord { own: definition.own.clone(), backend, created_at };
        running.iter().filter(|topic| !topic.exists()).for_each(|deleted| self.enrol_again(deleted));
        let topic = self.place_topic(&name, definition, Some(record.clone()))?;
        if topic.is_embedded() {
            topic.prepared().await?;
        }
        if saved.as_ref() != Some(&record) {
            record.save(&self.store, &name).await?;
        }
        self.topics.write().insert(name, topic.clone());
        Ok(topic.name.clone())
    }

    /// The subscriptions' places at a broker went with the topic, and must be back before anything is published.
    fn enrol_again(&self, deleted: &Topic) {
        for name in deleted.setup().subscribers.names.iter().filter(|_| !deleted.is_embedded()) {
            self.known_subscription(name).iter().for_each(|each| deleted.enrol(each.plan().feed_spec(name)));
        }
    }

    /// The running topic with its new definition, or a new one that is not yet listed.
    fn place_topic(&self, name: &str, definition: TopicDefinition, record: Option<TopicRecord>) -> Result<Arc<Topic>> {
        let create =
            self.config().engine.create_topics != CreateTopics::Never || definition.settings().backend == EMBEDDED;
        let definition = Arc::new(definition);
        if let Some(topic) = self.topics.read().get(name) {
            topic.change(|setup| (setup.definition, setup.create, setup.record) = (definition, create, record));
            return Ok(topic.clone());
        }
        let backend = self.backends.read().get(&definition.settings().backend).cloned();
        let backend = backend.ok_or_else(|| SettingError::new(&["topics", name, "backend"], "no such back end"))?;
        Ok(Arc::new(Topic::new(
            name,
            backend,
            Setup { definition, subscribers: Subscribers::default(), create, record },
        )))
    }

    fn plan(&self, name: &str, definition: SubscriptionDefinition, stored: &Stored) -> Result<Plan> {
        let running = self.subscriptions.read().get(name).map(|running| running.plan().record.clone());
        let saved = running.or_else(|| stored.subscriptions.get(name).cloned());
        let names = &definition.settings().topics;
        let topics = names.iter().map(|topic| self.topic(topic)).collect::<Result<_>>()?;
        let mut former_topics = Vec::new();
        for left in saved.iter().flat_map(SubscriptionRecord::all_topics).filter(|left| !names.contains(left)) {
            former_topics.extend(self.former_topic(left)?);
        }
        let record = SubscriptionRecord {
            own: definition.kept_keys(),
            topics: names.clone(),
            from_file: definition.source != Source::Api,
            created_at: saved.map_or_else(clock::now, |saved| saved.created_at),
            former_topics: former_topics.iter().map(|topic| topic.name.to_string()).collect(),
        };
        Ok(Plan { definition: Arc::new(definition), topics, former_topics, record })
    }

    /// An embedded topic that a subscription has left, even if it has been deleted since.
    fn former_topic(&self, name: &str) -> Result<Option<Arc<Topic>>> {
        if let Some(topic) = self.topics.read().get(name) {
            return Ok(topic.is_embedded().then(|| topic.clone()));
        }
        let topic = self.place_topic(name, TopicDefinition::new(&Config::default(), name, Table::new())?, None)?;
        self.topics.write().insert(name.into(), topic.clone());
        Ok(Some(topic))
    }

    fn install_subscription(self: &Arc<Self>, name: &str, plan: Plan, stored: &Stored) -> Arc<Subscription> {
        let running = self.subscriptions.read().get(name).cloned();
        let before = running.as_ref().map(|running| running.plan());
        let is_enrolled = |topic: &Topic| before.iter().flat_map(|plan| &plan.topics).any(|old| old.name == topic.name);
        for topic in plan.topics.iter().filter(|topic| !topic.is_embedded() && !is_enrolled(topic)) {
            topic.enrol(plan.feed_spec(name));
        }
        if plan.definition.source == Source::Orphan
            && running.as_ref().is_none_or(|each| each.plan().definition.source != Source::Orphan)
        {
            tracing::warn!(
                subscription = name,
                "the subscription has left the file; its backlog is kept until it is deleted"
            );
        }
        if let Some(running) = running {
            running.replan(plan);
            return running;
        }
        let control = stored.controls.get(name).copied().unwrap_or_default();
        let subscription = Arc::new(Subscription::start(Arc::downgrade(self), name, plan, control));
        self.subscriptions.write().insert(name.into(), subscription.clone());
        if self.draining_since.get().is_some() {
            subscription.tell(Message::Drain(true));
        }
        subscription
    }

    /// Tells these topics who subscribes to them, and their subscribers what the topics now are.
    pub async fn link_subscribers(&self, names: &BTreeSet<Arc<str>>) -> Result<()> {
        let mut readers: BTreeMap<&str, Vec<_>> = names.iter().map(|name| (&**name, Vec::new())).collect();
        let subscriptions: Vec<_> = self.all_subscriptions().into_iter().map(|each| (each.plan(), each)).collect();
        for reader in &subscriptions {
            for topic in &reader.0.topics {
                readers.get_mut(&*topic.name).into_iter().for_each(|readers| readers.push(reader));
            }
        }
        for (name, readers) in readers {
            let Some(topic) = self.topics.read().get(name).cloned() else { continue };
            topic.change(|setup| setup.subscribers = subscribers(&setup.definition, &readers));
            if topic.is_embedded() {
                topic.prepared().await?;
            } else if !topic.is_prepared() {
                self.spawn(topic.clone().keep_preparing());
            }
            if topic.facts_have_changed() {
                let concerned =
                    subscriptions.iter().filter(|(plan, _)| plan.all_topics().any(|each| each.name == topic.name));
                concerned.for_each(|(_, subscription)| subscription.tell(Message::Review));
            }
        }
        Ok(())
    }
}

fn subscribers(topic: &TopicDefinition, readers: &[&(Arc<Plan>, Arc<Subscription>)]) -> Subscribers {
    let blocks = |plan: &Plan| plan.definition.settings().blocks_publishers();
    let histories = readers.iter().filter(|_| topic.kind.supports(Capability::History));
    Subscribers {
        names: readers.iter().map(|(_, subscription)| subscription.name().to_owned()).collect(),
        since: readers.iter().map(|(plan, _)| plan.record.created_at).min(),
        blocking: readers.iter().filter(|(plan, _)| blocks(plan)).map(|(_, each)| Arc::downgrade(each)).collect(),
        event_cap: event_cap(topic.settings().max_events, histories.map(|(plan, _)| plan.definition.settings())),
    }
}

/// What the file no longer supports may be something that it never mentions.
fn blame_stored(mut error: SettingError, is_declared: bool) -> Error {
    if !is_declared {
        error.message += " (this is stored in the data directory; change or delete it first, under the old file)";
    }
    error.into()
}
