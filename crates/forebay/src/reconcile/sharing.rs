//! Keeping the catalog level with a store that other servers change too.
//!
//! A change is planned on the latest revision, and stored only if that is still the latest. Otherwise it is planned
//! again, so that it neither overwrites another server's change nor escapes a check against it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{self as backend, Changes, Revision, SharedCatalog, Writes, clock};
use forebay_core::catalog::{Change, Diff, Records, StoredChanges, SubscriptionRecord, TopicRecord};
use forebay_core::history::Actor;
use forebay_core::settings::Config;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Author, Reconciler};
use crate::backends::BROKER_WAIT;
use crate::error::{Error, Result};
use crate::records::{Stored, Upgrade};
use crate::types::Applied;

const POLL_GAP: Duration = Duration::from_millis(500);
/// How long a change is tried while other servers' changes keep coming first.
const CONTENTION_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Sharing {
    store: Arc<dyn SharedCatalog>,
    /// The store's name as a back end.
    name: String,
    revision: Revision,
    /// The configuration to start with, until the store has been read once. Nothing runs before that: the file's
    /// defaults could trim a topic whose stored retention is longer.
    unstarted: Option<Config>,
    poll_at: Instant,
    /// Stored definitions that this server cannot run, as when its file lacks their profile.
    refused: StoredChanges,
    /// Why, by kind and name.
    refusals: BTreeMap<(String, String), String>,
    /// The store has lost a record of something that the file declares.
    must_restate: bool,
    problem: Option<String>,
}

impl Sharing {
    pub fn new(store: Arc<dyn SharedCatalog>, config: Config) -> Self {
        Self {
            store,
            name: config.engine.store.clone(),
            revision: Revision::default(),
            unstarted: Some(config),
            poll_at: Instant::now(),
            refused: StoredChanges::default(),
            refusals: BTreeMap::new(),
            must_restate: false,
            problem: None,
        }
    }

    async fn read(&self) -> backend::Result<Changes> {
        self.store.changes(self.unstarted.is_none().then_some(self.revision)).await
    }

    /// May be dropped at any point. Never ends without a shared store.
    pub async fn next_poll(sharing: Option<&Self>) -> backend::Result<Changes> {
        let Some(sharing) = sharing else { return std::future::pending().await };
        sleep_until(sharing.poll_at).await;
        sharing.read().await
    }

    /// Refuses a change to a stored definition that this server has not taken up.
    pub fn check_followed(&self, kind: &str, name: &str) -> Result<()> {
        let Some(why) = self.refusals.get(&(kind.into(), name.into())) else { return Ok(()) };
        Err(Error::Conflict(format!(
            "this server cannot run the stored {kind} {name}, so use another server for it: {why}"
        )))
    }

    /// False if another server's change came first, and nothing was written.
    pub async fn commit(&mut self, writes: Writes) -> Result<bool> {
        writes.keys().try_for_each(|(kind, name)| self.check_followed(kind, name))?;
        let committed = self.store.commit(self.revision, writes).await?;
        self.revision = committed.unwrap_or(self.revision);
        Ok(committed.is_some())
    }

    fn not_started(&self) -> Error {
        let why = self.problem.as_deref().unwrap_or("it has not answered yet");
        Error::Unavailable(format!("the server is waiting for its store: {why}"))
    }
}

/// Of one kind, the records that `writes` saves or deletes.
fn stored_among<R: Stored>(writes: &Writes) -> Result<BTreeMap<String, Option<R>>> {
    let deleted = writes.deleted.iter().filter(|(kind, _)| kind == R::KIND).map(|(_, name)| (name.clone(), None));
    Ok(deleted.chain(R::among(&writes.saved)?.into_iter().map(|(name, record)| (name, Some(record)))).collect())
}

impl Reconciler {
    fn sharing(&mut self) -> &mut Sharing {
        self.sharing.as_mut().expect("only a reconciler with a shared store comes here")
    }

    /// Fails only if the file does not fit with the stored definitions. A store that does not answer is waited for in
    /// the background.
    pub(super) async fn start_shared(&mut self) -> Result<()> {
        let name = self.sharing().name.clone();
        self.start_ownership(&name);
        let silent = |_| Err(backend::Error::Unavailable("it has not answered yet".into()));
        let read = timeout(BROKER_WAIT, self.sharing().read()).await.unwrap_or_else(silent);
        match self.take_up(read).await {
            Err(error @ Error::Settings(_)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Without waiting for a store that is known to be down.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        let Some(sharing) = &self.sharing else { return Ok(()) };
        if sharing.unstarted.is_some() {
            return Err(sharing.not_started());
        }
        if let Some(problem) = self.registries.backends.get(&sharing.name).and_then(|store| store.problem()) {
            return Err(Error::Unavailable(problem));
        }
        let read = sharing.read().await;
        self.take_up(read).await
    }

    pub(super) async fn change_shared(&mut self, change: Change, actor: Option<&Actor>) -> Result<Applied> {
        let give_up_at = Instant::now() + CONTENTION_WAIT;
        while Instant::now() < give_up_at {
            self.catch_up().await?;
            let applied = match &change {
                Change::Reload(config) if config.engine.store == self.catalog.config().engine.store => {
                    self.reload_from_store(config.clone(), actor).await?
                }
                _ => self.try_change(change.clone(), actor).await?,
            };
            if let Some(applied) = applied {
                return Ok(applied);
            }
            sleep(Duration::from_millis(fastrand::u64(..10))).await;
        }
        Err(Error::Unavailable("other servers keep changing the definitions; try again".into()))
    }

    /// The catalog lacks what was stored under the old file's names, and what that file could not run. So a new file is
    /// planned on the store's records, as at a start.
    async fn reload_from_store(&mut self, config: Box<Config>, actor: Option<&Actor>) -> Result<Option<Applied>> {
        let sharing = self.sharing();
        let Changes { revision, writes, .. } = sharing.store.changes(None).await?;
        if revision != sharing.revision {
            return Ok(None);
        }
        let stored =
            Records { topics: Stored::among(&writes.saved)?, subscriptions: Stored::taken_from(writes.saved)? };
        let refusals = std::mem::take(&mut sharing.refusals);
        let applied = self.try_change(Change::Start(config, stored), actor).await;
        match applied {
            Ok(Some(_)) => self.sharing().refused = StoredChanges::default(),
            _ => self.sharing().refusals = refusals,
        }
        applied
    }

    /// Puts a poll's answer in force, and says what is wrong if it cannot.
    pub(super) async fn take_up(&mut self, read: backend::Result<Changes>) -> Result<()> {
        let taken = match read {
            Ok(changes) if self.sharing().unstarted.is_some() => Box::pin(self.take_up_first(changes)).await,
            Ok(changes) => Box::pin(self.take_up_changes(changes)).await,
            Err(error) => Err(error.into()),
        };
        let problem = taken.as_ref().err().map(ToString::to_string);
        let sharing = self.sharing();
        sharing.poll_at = Instant::now() + POLL_GAP;
        if problem != sharing.problem {
            match &problem {
                Some(problem) => tracing::error!("cannot use the store, and trying again: {problem}"),
                None => tracing::info!("the store can be used"),
            }
            sharing.problem.clone_from(&problem);
        }
        let (name, waiting) = (sharing.name.clone(), sharing.unstarted.is_some().then(|| sharing.not_started()));
        self.registries.backends.set_store_problem(&name, problem);
        self.registries.topics.set_unknown(waiting.clone());
        self.registries.subscriptions.set_unknown(waiting);
        taken
    }

    async fn take_up_first(&mut self, mut changes: Changes) -> Result<()> {
        let Some(config) = self.sharing().unstarted.clone() else { return Ok(()) };
        loop {
            self.sharing().revision = changes.revision;
            let records = &changes.writes.saved;
            if records.iter().any(|record| record.kind == backend::MIGRATING_KIND) {
                return Err(Error::Unavailable("a copy into it is unfinished; run forebay migrate again".into()));
            }
            if let Some(at) = Upgrade::recorded(Upgrade::CLOUDEVENTS, records)? {
                Arc::make_mut(&mut self.registries.services).decoded_since = at;
            }
            let started = self.start_from(config.clone(), changes.writes.saved).await;
            // It may have failed at its audit entry, with everything running.
            if self.catalog.config().has_shared_store() {
                self.sharing().unstarted = None;
                return started.map(drop);
            }
            started?;
            changes = self.sharing().read().await?;
        }
    }

    async fn take_up_changes(&mut self, Changes { revision, is_whole, writes }: Changes) -> Result<()> {
        if revision != self.sharing().revision {
            let (stored, author) = if is_whole {
                let saved = &writes.saved;
                let all = Records { topics: Stored::among(saved)?, subscriptions: Stored::among(saved)? };
                self.sharing().refused = StoredChanges::default();
                (self.catalog.compared_with(all), Author::Unknown)
            } else {
                let stored = StoredChanges { topics: stored_among(&writes)?, subscriptions: stored_among(&writes)? };
                (stored, Author::OtherServer)
            };
            if revision.number <= self.sharing().revision.number {
                tracing::warn!("the store has lost its latest definitions; going on from those that it has");
            }
            let lacks_declared = self.catalog.lacks_declared(&stored);
            self.sharing().must_restate |= lacks_declared;
            self.sharing().revision = revision;
            self.follow(stored, author).await;
        }
        if self.sharing().must_restate {
            let config = Box::new(Config::clone(self.catalog.config()));
            let is_stored = self.try_change(Change::Reload(config), None).await?.is_some();
            self.sharing().must_restate = !is_stored;
        }
        Ok(())
    }

    /// Also tries again what was refused before. A refusal may come of the order alone, so there are further rounds
    /// while any step succeeds.
    async fn follow(&mut self, newer: StoredChanges, author: Author) {
        let mut stored = std::mem::take(&mut self.sharing().refused);
        stored.topics.extend(newer.topics);
        stored.subscriptions.extend(newer.subscriptions);
        let earlier_refusals = std::mem::take(&mut self.sharing().refusals);
        loop {
            let steps = self.catalog.steps_to(stored);
            let (count, mut refused, mut refusals) = (steps.len(), StoredChanges::default(), BTreeMap::new());
            for step in steps {
                let Err(error) = self.follow_step(step.clone(), &refused, author).await else { continue };
                let (kind, name) = match step {
                    Change::FollowTopic(name, record) => {
                        refused.topics.insert(name.clone(), Some(record));
                        (TopicRecord::KIND, name)
                    }
                    Change::FollowSubscription(name, record) => {
                        refused.subscriptions.insert(name.clone(), Some(*record));
                        (SubscriptionRecord::KIND, name)
                    }
                    _ => {
                        tracing::warn!("a deletion by another server is not complete here: {error}");
                        continue;
                    }
                };
                refusals.insert((kind.to_owned(), name), error.to_string());
            }
            if refusals.is_empty() || refusals.len() == count {
                for ((kind, name), why) in refusals.iter().filter(|(key, why)| earlier_refusals.get(key) != Some(why)) {
                    tracing::error!("another server has defined the {kind} {name}, which this one cannot run: {why}");
                }
                // Its old settings must not go on delivering. Another server takes it over.
                for name in refused.subscriptions.keys() {
                    if self.registries.subscriptions.find(name).is_some() {
                        let _ = self.apply(&Diff::DeleteSubscription(name.clone()), Author::Unknown).await;
                    }
                }
                let sharing = self.sharing();
                (sharing.refused, sharing.refusals) = (refused, refusals);
                return;
            }
            stored = refused;
        }
    }

    async fn follow_step(&mut self, step: Change, refused: &StoredChanges, author: Author) -> Result<()> {
        if let Change::FollowSubscription(_, record) = &step
            && let Some(topic) = record.topics.iter().find(|topic| refused.topics.contains_key(*topic))
        {
            return Err(Error::Refused(format!("it cannot run the topic {topic}")));
        }
        // The server that made the change has checked it against the back end.
        let diff = self.catalog.plan(clock::now(), step, |_| None)?;
        self.apply(&diff, author).await.map(drop)
    }
}
