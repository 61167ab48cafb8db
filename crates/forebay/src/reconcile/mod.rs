//! Makes what runs match what is defined. One task has the [`Catalog`]: it plans each change in core, stores it, and
//! starts, changes or stops just the topics and subscriptions that the diff names.

mod delete;
mod set;
mod sharing;

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forebay_backend::{self as backend, Changes, Record, SharedCatalog, clock};
use forebay_core::attachment::Hold;
use forebay_core::catalog::{Catalog, Change, Diff, Records};
use forebay_core::dispatcher::Control;
use forebay_core::history::{Action, Actor, AuditEntry};
use forebay_core::settings::{Config, EMBEDDED};
use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::sharing::Sharing;
use crate::audit::{Audit, FILE_ACTOR};
use crate::backends::Backends;
use crate::catch_up::{CatchUp, CatchUpRequest};
use crate::config::LiveConfig;
use crate::error::{Error, Result};
use crate::ownership::{OwnershipHandle, OwnershipTasks};
use crate::records::Stored;
use crate::subscription::{Message, Reply, Subscription, Subscriptions, WorkerServices};
use crate::topic::{CreationRequest, Topics};
use crate::types::Applied;

/// When stopping, how long the last outcomes may take to be stored, and again how long brokers may take to close.
const STOP_WAIT: Duration = Duration::from_secs(4);

/// What the reconciler keeps up to date, and what it needs for that.
pub(crate) struct Registries {
    pub config: LiveConfig,
    pub backends: Backends,
    pub topics: Topics,
    pub subscriptions: Subscriptions,
    pub services: Arc<WorkerServices>,
    pub audit: Audit,
    /// A directory for brokers' scratch files.
    pub scratch: PathBuf,
    /// The URL at which other servers reach this one.
    pub advertise: Arc<str>,
    pub server_id: String,
    pub catch_up: CatchUp,
}

/// What the layers below ask of the reconciler.
pub(crate) struct Requests {
    pub creations: mpsc::UnboundedReceiver<CreationRequest>,
    pub catch_ups: mpsc::UnboundedReceiver<CatchUpRequest>,
}

/// Where the definitions of earlier runs are.
pub(crate) enum Definitions {
    Embedded(Vec<Record>),
    Shared(Arc<dyn SharedCatalog>),
}

/// Who made a change.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Author {
    ThisServer,
    /// It is stored already, and done at the shared back ends.
    OtherServer,
    /// The store differs from the catalog, and may have lost records. So no event or place is deleted for it.
    Unknown,
}

/// The way to the reconciler's task. Changes are made one at a time, and to the end even if the caller stops waiting.
pub(crate) struct ReconcilerHandle {
    /// Unbounded, but each sender waits for its answer.
    commands: mpsc::UnboundedSender<Command>,
    _task: AbortOnDropHandle<()>,
}

enum Command {
    Change(Change, Arc<Actor>, Reply<Result<Applied>>),
    CreateTopic(CreationRequest),
    CheckDeadLetterTopic { subscription: String, topic: String, reply: Reply<Result<()>> },
    Read(Box<dyn FnOnce(&Catalog) + Send>),
    CatchUp(Vec<CatchUpRequest>),
    TakeUp(backend::Result<Changes>),
    Stop(Reply<()>),
}

struct Reconciler {
    catalog: Catalog,
    registries: Registries,
    /// By shared back end.
    ownerships: BTreeMap<Arc<str>, OwnershipHandle>,
    ownership_tasks: OwnershipTasks,
    /// By topic that is not local: the task that opens it when its broker answers.
    preparers: BTreeMap<Arc<str>, AbortOnDropHandle<()>>,
    /// From an earlier run, until their subscriptions start.
    stored_controls: BTreeMap<String, Control>,
    /// `None` with the embedded store.
    sharing: Option<Sharing>,
    held_for_deleting: Option<Arc<Subscription>>,
}

impl ReconcilerHandle {
    /// Takes up the file's and the stored definitions. If that fails, whatever it started is stopped again.
    pub async fn start(
        registries: Registries,
        requests: Requests,
        config: Config,
        definitions: Definitions,
    ) -> Result<Self> {
        let mut reconciler = Reconciler {
            catalog: Catalog::default(),
            registries,
            ownerships: BTreeMap::new(),
            ownership_tasks: OwnershipTasks::default(),
            preparers: BTreeMap::new(),
            stored_controls: BTreeMap::new(),
            sharing: None,
            held_for_deleting: None,
        };
        let started = match definitions {
            Definitions::Embedded(records) => reconciler.start_from(config, records).await.map(drop),
            Definitions::Shared(store) => {
                reconciler.sharing = Some(Sharing::new(store, config));
                reconciler.start_shared().await
            }
        };
        if let Err(error) = started {
            reconciler.stop().await;
            return Err(error);
        }
        let (commands, inbox) = mpsc::unbounded_channel();
        Ok(Self { commands, _task: AbortOnDropHandle::new(tokio::spawn(reconciler.run(inbox, requests))) })
    }

    /// Returns once the change is stored and audited, and its local feeds are attached.
    pub async fn change(&self, change: Change, actor: &Arc<Actor>) -> Result<Applied> {
        self.ask(|reply| Command::Change(change, actor.clone(), reply)).await?
    }

    pub async fn check_dead_letter_topic(&self, subscription: &str, topic: &str) -> Result<()> {
        let (subscription, topic) = (subscription.into(), topic.into());
        self.ask(|reply| Command::CheckDeadLetterTopic { subscription, topic, reply }).await?
    }

    /// Looks at the catalog between two changes.
    pub async fn read<T: Send + 'static>(&self, look: impl FnOnce(&Catalog) -> T + Send + 'static) -> Result<T> {
        self.ask(|reply| Command::Read(Box::new(move |catalog| drop(reply.send(look(catalog)))))).await
    }

    /// Stops every subscription and closes every back end.
    pub async fn stop(&self) {
        let _ = self.ask(Command::Stop).await;
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply));
        answer.await.map_err(|_| Error::stopped())
    }
}

impl Reconciler {
    /// False as for [`Self::try_change`].
    async fn start_from(&mut self, config: Config, records: Vec<Record>) -> Result<bool> {
        self.stored_controls = Stored::among(&records)?;
        // The very first start has no earlier definitions to have changed.
        let actor = (!records.is_empty()).then(|| Actor::new(FILE_ACTOR));
        let stored = Records { topics: Stored::among(&records)?, subscriptions: Stored::taken_from(records)? };
        let started = self.try_change(Change::Start(Box::new(config), stored), actor.as_ref()).await;
        self.stored_controls.clear();
        Ok(started?.is_some())
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>, requests: Requests) {
        let Requests { mut creations, mut catch_ups } = requests;
        loop {
            let command = tokio::select! {
                Some(request) = creations.recv() => Command::CreateTopic(request),
                Some(first) = catch_ups.recv() => {
                    let others = std::iter::from_fn(|| catch_ups.try_recv().ok());
                    Command::CatchUp(others.chain([first]).collect())
                }
                read = Sharing::next_poll(self.sharing.as_ref()) => Command::TakeUp(read),
                command = inbox.recv() => match command {
                    Some(command) => command,
                    None => return,
                },
            };
            let is_last = matches!(command, Command::Stop(_));
            // A fault in one change fails that call alone. The panic has been printed.
            let _ = AssertUnwindSafe(self.carry_out(command)).catch_unwind().await;
            if is_last {
                return;
            }
        }
    }

    async fn carry_out(&mut self, command: Command) {
        match command {
            Command::Change(change, actor, reply) => _ = reply.send(self.change(change, Some(&actor)).await),
            Command::CreateTopic((topic, reply)) => {
                let _ = reply.send(self.change(Change::EnsureTopic(topic), None).await.map(drop));
            }
            Command::CheckDeadLetterTopic { subscription, topic, reply } => {
                let _ = reply.send(self.catalog.check_dead_letter_topic(&subscription, &topic).map_err(Error::from));
            }
            Command::Read(look) => look(&self.catalog),
            Command::CatchUp(replies) => {
                let caught_up = self.catch_up().await;
                replies.into_iter().for_each(|reply| drop(reply.send(caught_up.clone())));
            }
            Command::TakeUp(read) => drop(self.take_up(read).await),
            Command::Stop(reply) => {
                self.stop().await;
                let _ = reply.send(());
            }
        }
    }

    /// Without an `actor` it is not audited.
    async fn change(&mut self, change: Change, actor: Option<&Actor>) -> Result<Applied> {
        let applied = match self.sharing {
            Some(_) => self.change_shared(change, actor).await,
            None => self.try_change(change, actor).await.map(|applied| applied.unwrap_or(Applied::Changed)),
        };
        self.end_deleting();
        applied
    }

    /// `None` if another server's change came first in a shared store, and this one must be planned again.
    async fn try_change(&mut self, change: Change, actor: Option<&Actor>) -> Result<Option<Applied>> {
        let is_new = match &change {
            Change::SetTopic(name, _) => self.registries.topics.existing(name).is_none(),
            Change::SetSubscription(name, _) => self.registries.subscriptions.find(name).is_none(),
            _ => false,
        };
        let stated_topic = if let Change::SetTopic(name, _) = &change { Some(name.clone()) } else { None };
        let is_running_shared = self.catalog.config().has_shared_store();
        let is_reload =
            matches!(change, Change::Reload(_)) || (matches!(change, Change::Start(..)) && is_running_shared);
        let open_partitions = |name: &str| Some(self.registries.topics.including_deleted(name)?.facts()?.partitions);
        let diff = self.catalog.plan(clock::now(), change, open_partitions)?;
        let entries = actor.map(|actor| self.audit_entries(&diff, actor, stated_topic.as_deref(), is_reload));
        if !self.apply(&diff, Author::ThisServer).await? {
            return Ok(None);
        }
        self.registries.audit.record(entries.unwrap_or_default()).await?;
        Ok(Some(if is_new { Applied::Created } else { Applied::Changed }))
    }

    /// False as for [`Self::try_change`].
    async fn apply(&mut self, diff: &Diff, author: Author) -> Result<bool> {
        match diff {
            Diff::Set(updates) => self.set(diff, updates, author).await,
            Diff::DeleteTopic(name) => self.delete_topic(diff, name, author).await,
            Diff::DeleteSubscription(name) => self.delete_subscription(diff, name, author).await,
        }
    }

    fn audit_entries(
        &self,
        diff: &Diff,
        actor: &Actor,
        stated_topic: Option<&str>,
        is_reload: bool,
    ) -> Vec<AuditEntry> {
        let now = clock::now();
        let reload = is_reload.then(|| {
            let detail = self.catalog.engine_change(diff).map_or_else(|| json!({}), |change| change.detail());
            AuditEntry::new(now, actor, Action::Reload, None, detail)
        });
        let changes = self.catalog.changes(diff, stated_topic).into_iter();
        let changes =
            changes.map(|(name, change)| AuditEntry::new(now, actor, Action::Change, Some(&name), change.detail()));
        reload.into_iter().chain(changes).collect()
    }

    async fn stop(&mut self) {
        self.preparers.clear();
        let WorkerServices { scheduler, routers, .. } = &*self.registries.services;
        // Those that sleep have stored all but their cursors, and their leases end with their back end.
        let (subscriptions, topics) = (scheduler.awake(), self.registries.topics.all());
        let run_here: Vec<_> = subscriptions.iter().filter(|subscription| subscription.has_its_leases()).collect();
        let stopping = subscriptions.iter().map(|subscription| async {
            let _ = subscription.ask(Message::SaveControl).await;
            subscription.detach(Hold::Stopping).await;
            join_all(self.ownerships.values().map(|ownership| ownership.remove(&subscription.name))).await;
        });
        let storing = join_all(topics.iter().map(|topic| routers.store_cursors(topic)));
        let _ = timeout(STOP_WAIT, join(join_all(stopping), storing)).await;
        self.registries.subscriptions.all().iter().for_each(|subscription| subscription.abort());
        let history = &self.registries.services.history;
        run_here.iter().for_each(|subscription| history.sample_detached(|now| subscription.view(now)));
        history.close().await;

        let (embedded, others): (Vec<_>, Vec<_>) =
            self.registries.backends.all().into_iter().partition(|(name, _)| name == EMBEDDED);
        let leaving = others.into_iter().map(|(name, backend)| {
            let ownership = self.ownerships.remove(name.as_str());
            async move {
                if let Some(ownership) = ownership {
                    ownership.leave().await;
                }
                backend.close().await;
            }
        });
        let _ = timeout(STOP_WAIT, join_all(leaving)).await;
        // With no time limit, since the next start needs the data directory's lock.
        join_all(embedded.iter().map(|(_, store)| store.close())).await;
    }
}
