//! Making and changing topics and subscriptions. What can fail is done first, while nothing that runs has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forebay_backend::{Backend, BrokerSpec, Writes};
use forebay_core::catalog::{DefinedBy, Diff, SubscriptionUpdate, TopicEntry, TopicUsage, Updates, blame_stored};
use forebay_core::dispatcher::Control;
use forebay_core::names::is_own_topic;
use forebay_core::settings::{Config, CreateTopics, Detail, SettingError};
use futures_util::future::{join_all, try_join_all};
use tokio_util::task::AbortOnDropHandle;

use super::{Author, Reconciler};
use crate::error::{Error, Result};
use crate::ownership::OwnershipHandle;
use crate::push::Target;
use crate::records::Stored;
use crate::schema::Schema;
use crate::server_id;
use crate::subscription::{Message, Subscription, feed_spec};
use crate::topic::{Topic, TopicConfig, compile_schema};

/// Of routed subscriptions that have work, a change waits for this many to attach.
const ATTACHED_MAX: usize = 1000;

/// What has been built for some updates, and is not in use yet.
#[derive(Default)]
struct Built {
    new_backends: BTreeMap<String, Arc<dyn Backend>>,
    /// Each running or new topic, with its new config.
    topics: Vec<(Arc<Topic>, TopicConfig)>,
}

impl Reconciler {
    /// False if another server's change came first, and nothing was done.
    pub(super) async fn set(&mut self, diff: &Diff, updates: &Updates, author: Author) -> Result<bool> {
        let built = self.build(updates).await?;
        let new_topics = built.topics.iter().map(|(topic, _)| topic).filter(|topic| {
            topic.kind.is_local() && topic.exists() && self.registries.topics.including_deleted(&topic.name).is_none()
        });
        try_join_all(new_topics.map(|topic| topic.prepared())).await?;
        let is_author = author == Author::ThisServer;
        if is_author && !self.save(updates).await? {
            return Ok(false);
        }
        let created = updates.subscriptions.iter().filter(|(name, update)| match is_author {
            true => update.is_new(),
            false => self.registries.subscriptions.find(name).is_none(),
        });
        let created = created.map(|(name, _)| name.to_string()).collect();
        self.registries.services.history.begin(created, is_author).await;

        self.catalog.commit(diff);
        self.registries.config.set(self.catalog.config().clone());
        self.registries.services.connections.configure(&self.catalog.config().engine);
        self.registries.services.memory.configure(&self.catalog.config().engine);
        built.new_backends.into_iter().for_each(|(name, backend)| self.install_backend(&name, backend));
        let mut touched_topics: BTreeSet<_> = built.topics.iter().map(|(topic, _)| topic.name.clone()).collect();
        built.topics.into_iter().for_each(|(topic, config)| self.install_topic(topic, config, author));
        let mut subscriptions = Vec::new();
        for update in updates.subscriptions.values() {
            subscriptions.push(self.install_subscription(update, author, &mut touched_topics));
        }
        self.refresh_topics(touched_topics).await?;
        let mut to_attach = Vec::from_iter(subscriptions.extract_if(.., |subscription| !subscription.is_routed()));
        // Whoever sets a single routed one waits for it themselves, and so holds up no other change.
        let local = subscriptions
            .into_iter()
            .filter(|it| updates.config.is_some() && !self.ownerships.keys().any(|backend| it.shares(backend)));
        let most = to_attach.len() + ATTACHED_MAX;
        for subscription in Vec::from_iter(local) {
            if subscription.loaded().await && to_attach.len() < most {
                to_attach.push(subscription);
            }
        }
        join_all(to_attach.iter().map(|subscription| subscription.local_feeds_steady())).await;
        Ok(true)
    }

    async fn build(&self, updates: &Updates) -> Result<Built> {
        let config = updates.config.as_ref().unwrap_or(self.catalog.config());
        // Only a new configuration looks again at definitions that no one has just stated.
        let blame = |error, is_declared: bool| blame_stored(error, is_declared || updates.config.is_none());
        let mut built = Built::default();
        let mut topic_configs = Vec::new();
        for (name, update) in &updates.topics {
            let is_stated = update.entry.definition.declared || update.stored.is_none();
            let schema = match compile_schema(name, update.entry.definition.settings().schema.as_ref()).await {
                // An earlier release may have taken it, and the rest of the store must open all the same.
                Err(error) if !is_stated && updates.config.is_some() => {
                    tracing::error!(topic = name, "the topic takes no events until its schema is replaced: {error}");
                    Some(Arc::new(Schema::unusable(&error.message)))
                }
                schema => schema?,
            };
            topic_configs.push(topic_config(config, name, &update.entry, schema));
        }
        for (name, update) in &updates.subscriptions {
            let definition = &update.entry.definition;
            // This would double the time to start with many, and has passed before.
            if definition.route().is_some()
                && definition.defined_by == DefinedBy::Api
                && !definition.has_target_ca
                && update.unsaved.is_none()
                && updates.config.is_some()
            {
                continue;
            }
            let prepared =
                Target::prepare(name, &definition.unpack(Detail::None), &self.registries.services.connections);
            prepared.map_err(|error| blame(error, definition.defined_by == DefinedBy::File))?;
        }
        for (name, settings) in config.backends.iter().filter(|(name, _)| self.registries.backends.get(name).is_none())
        {
            let (scratch, server_id) =
                (self.registries.scratch.clone(), server_id::at_backend(&self.registries.server_id, name));
            let spec = BrokerSpec { name: name.clone(), settings: settings.clone(), scratch, server_id };
            let backend = forebay_backend::connect(spec)
                .map_err(|why| SettingError::new(&["backends", name], why.to_string()))?;
            built.new_backends.insert(name.clone(), backend);
        }
        for (name, config) in updates.topics.keys().zip(topic_configs) {
            let topic = match self.registries.topics.including_deleted(name) {
                Some(running) => running,
                None => {
                    let backend = &config.definition.settings().backend;
                    let backend =
                        built.new_backends.get(backend).cloned().or_else(|| self.registries.backends.get(backend));
                    let unknown = || SettingError::new(&["topics", name, "backend"], "no such back end");
                    Arc::new(Topic::new(name, backend.ok_or_else(unknown)?, config.clone()))
                }
            };
            built.topics.push((topic, config));
        }
        Ok(built)
    }

    /// Stores the records that differ from the stored ones.
    async fn save(&mut self, updates: &Updates) -> Result<bool> {
        // What other servers store under the file's names is not followed, so those records may differ unseen.
        let restates = self.catalog.config().has_shared_store() && updates.config.is_some();
        let (mut records, mut deleted) = (Vec::new(), Vec::new());
        for (name, update) in &updates.topics {
            if update.entry.record == update.stored && !(restates && update.entry.definition.declared) {
                continue;
            }
            let Some(record) = &update.entry.record else { continue };
            if let Some(old) = update.stored.as_ref().map(|old| &old.backend).filter(|old| **old != record.backend) {
                let new = &record.backend;
                tracing::warn!(
                    topic = name,
                    "the topic has moved from {old} to {new}; what {old} holds stays there, undelivered"
                );
            }
            records.push(record.to_record(name)?);
        }
        for (name, update) in &updates.subscriptions {
            records.extend(update.unsaved.as_ref().map(|unsaved| unsaved.record.to_record(name)).transpose()?);
            // The owner of an earlier one of this name may have stored its control after the deletion.
            deleted.extend(update.is_new().then(|| (Control::KIND.to_owned(), name.to_string())));
        }
        match &mut self.sharing {
            _ if records.is_empty() => Ok(true),
            Some(sharing) => sharing.commit(Writes { saved: records, deleted, deleted_subscription: None }).await,
            None => self.registries.services.store.save_records(records).await.map(|()| true).map_err(Error::from),
        }
    }

    fn install_backend(&mut self, name: &str, backend: Arc<dyn Backend>) {
        self.registries.backends.insert(name, backend);
        self.start_ownership(name);
    }

    pub(super) fn start_ownership(&mut self, name: &str) {
        let super::Registries { advertise, backends, subscriptions, catch_up, .. } = &self.registries;
        let ownership =
            OwnershipHandle::start(name, advertise, backends, subscriptions, catch_up, &self.ownership_tasks);
        self.ownerships.extend(ownership.map(|ownership| (name.into(), ownership)));
    }

    fn install_topic(&mut self, topic: Arc<Topic>, config: TopicConfig, author: Author) {
        if author == Author::ThisServer && !topic.exists() && !topic.kind.keeps_former_feeds() {
            // The subscriptions' positions went with the topic, and must be back before anything is published.
            let names = topic.subscribers();
            let subscribers = names.iter().filter_map(|name| self.registries.subscriptions.find(name));
            subscribers.for_each(|subscription| topic.create_subscription_soon(subscription.config().feed_spec()));
        }
        topic.configure(TopicConfig { usage: self.catalog.usage(&topic.name), ..config });
        if !topic.kind.is_local() {
            let prepare = || AbortOnDropHandle::new(tokio::spawn(topic.clone().keep_prepared()));
            self.preparers.entry(topic.name.clone()).or_insert_with(prepare);
        }
        self.registries.topics.insert(topic);
    }

    /// Adds to `touched_topics` those that it uses now, or did until now.
    fn install_subscription(
        &mut self,
        update: &SubscriptionUpdate,
        author: Author,
        touched_topics: &mut BTreeSet<Arc<str>>,
    ) -> Arc<Subscription> {
        let (entry, name) = (&update.entry, &update.entry.definition.name);
        let find = |name: &str| self.registries.topics.including_deleted(name);
        let running = self.registries.subscriptions.find(name);
        let before = running.as_ref().map(|running| running.entry());
        if entry.definition.is_orphan() && before.as_ref().is_none_or(|before| !before.definition.is_orphan()) {
            tracing::warn!(
                subscription = &**name,
                "the subscription has left the file; its backlog is kept until it is deleted"
            );
        }
        let (topics, is_routed) = (Vec::from_iter(entry.topics().filter_map(find)), entry.definition.route().is_some());
        // No one waits for a feed at a broker to attach, so its position must exist before the next publish. That is for
        // the server that made it: by the time that another did so, it could have been deleted.
        if author == Author::ThisServer && (!is_routed || update.unsaved.is_some()) {
            let joined = topics.iter().filter(|topic| before.as_ref().is_none_or(|before| !before.reads(&topic.name)));
            let spec = || feed_spec(name, entry.definition.unpack(Detail::None).settings());
            // A routed one's feed is otherwise made by the loader, which a database that is down can hold up.
            let may_wait = is_routed && !self.ownerships.is_empty();
            joined
                .filter(|topic| may_wait || !topic.kind.is_local())
                .for_each(|topic| topic.create_subscription_soon(spec()));
        }

        let was_shared =
            Vec::from_iter(self.ownerships.keys().map(|backend| running.as_ref().is_some_and(|it| it.shares(backend))));
        let subscription = match running.zip(before.as_ref()) {
            Some((running, before)) => {
                running.configure(entry.clone(), &find);
                self.registries.subscriptions.note_change(&before.definition, &entry.definition);
                running
            }
            None => {
                let control = self.stored_controls.get(&**name).copied().unwrap_or_default();
                let started = Subscription::start(entry.clone(), &find, control, self.registries.services.clone());
                self.registries.subscriptions.insert(started.clone());
                started
            }
        };
        for topic in
            before.iter().flat_map(|before| before.topics()).filter(|topic| !entry.reads(topic)).filter_map(find)
        {
            topic.remove_subscriber(name);
            touched_topics.insert(topic.name.clone());
        }
        for topic in topics {
            topic.add_subscriber(name, is_routed, subscription.blocking_bound());
            touched_topics.insert(topic.name.clone());
        }
        let forwarded = before.iter().chain([entry]).filter_map(|entry| entry.definition.dead_letter_topic.as_deref());
        touched_topics.extend(forwarded.map(Arc::from));
        for ((backend, ownership), was_shared) in self.ownerships.iter().zip(was_shared) {
            if subscription.shares(backend) {
                ownership.add(subscription.clone());
            } else if was_shared {
                drop(ownership.remove(name));
            }
        }
        subscription
    }

    /// Tells these topics what their subscriptions now mean for them, and the subscriptions what the topics now are.
    pub(super) async fn refresh_topics(&self, names: BTreeSet<Arc<str>>) -> Result<()> {
        let topics = names.iter().filter_map(|name| self.registries.topics.including_deleted(name));
        let refreshing = topics.map(|topic| async move {
            topic.configure(TopicConfig {
                usage: self.catalog.usage(&topic.name),
                ..TopicConfig::clone(&topic.config())
            });
            if topic.kind.is_local() {
                topic.prepared().await?;
            } else {
                topic.prepare_soon();
            }
            if topic.take_facts_changed() {
                let names = self.catalog.subscriptions_with_feed(&topic.name);
                let subscriptions = names.filter_map(|name| self.registries.subscriptions.find(name));
                subscriptions.for_each(|subscription| subscription.tell(Message::TopicFactsChanged));
            }
            Ok(())
        });
        join_all(refreshing).await.into_iter().collect()
    }
}

fn topic_config(config: &Config, name: &str, entry: &TopicEntry, schema: Option<Arc<Schema>>) -> TopicConfig {
    let definition = entry.definition.clone();
    TopicConfig {
        schema,
        usage: TopicUsage::default(),
        may_create: config.engine.create_topics != CreateTopics::Never
            || !definition.kind.has_other_clients()
            || is_own_topic(name),
        created_at: entry.record.as_ref().map(|record| record.created_at),
        definition,
    }
}
