//! What this server knows of each log.

use std::collections::HashMap;
use std::sync::Arc;

use forebay_core::feed::{Extent, Seq};
use forebay_core::settings::TopicSettings;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::cache::Cache;
use super::chunk::Chunk;
use super::head::{self, Head, HeadLock, Sighting};
use crate::Result;
use crate::error::damaged;
use crate::postgres::database::Transaction;

#[derive(Default)]
pub struct Logs {
    by_name: Mutex<HashMap<String, Arc<Log>>>,
    cache: Arc<Cache>,
}

impl Logs {
    pub fn get(&self, name: &str) -> Arc<Log> {
        let mut logs = self.by_name.lock();
        if let Some(log) = logs.get(name) {
            return log.clone();
        }
        let view = View { run: 0, head: Head::default(), extent: watch::Sender::default() };
        let (number, cache) = (logs.len(), self.cache.clone());
        let log = Arc::new(Log { name: name.into(), number, cache, settings: Mutex::default(), view: view.into() });
        logs.insert(name.into(), log.clone());
        log
    }

    pub fn find(&self, name: &str) -> Option<Arc<Log>> {
        self.by_name.lock().get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Log>> {
        self.by_name.lock().values().cloned().collect()
    }
}

pub struct Log {
    pub name: String,
    number: usize,
    cache: Arc<Cache>,
    /// They are not stored: a topic that no server has opened keeps everything.
    settings: Mutex<Option<Arc<TopicSettings>>>,
    view: Mutex<View>,
}

struct View {
    run: i64,
    head: Head,
    /// Replaced when the attached feeds can no longer go on, since an extent must never move back under one.
    extent: watch::Sender<Extent>,
}

impl Log {
    /// As last seen.
    pub fn head(&self) -> Head {
        self.view.lock().head
    }

    /// The run in which [`Self::head`] was seen, and that head.
    pub fn seen(&self) -> (i64, Head) {
        let view = self.view.lock();
        (view.run, view.head)
    }

    /// Listens to the present run's extents.
    pub fn subscribe(&self) -> watch::Receiver<Extent> {
        self.view.lock().extent.subscribe()
    }

    pub fn settings(&self) -> Option<Arc<TopicSettings>> {
        self.settings.lock().clone()
    }

    pub fn set_settings(&self, settings: TopicSettings) {
        *self.settings.lock() = Some(settings.into());
    }

    /// What its row starts as.
    pub fn first_head(&self) -> Head {
        Head { exists: true, partitions: self.settings().map_or(1, |settings| settings.partitions), ..Head::default() }
    }

    pub async fn lock(&self, transaction: &Transaction, lock: HeadLock) -> Result<Sighting> {
        let mut heads = head::lock(transaction, &[&self.name], lock, |_| self.first_head()).await?;
        heads.remove(&self.name).ok_or_else(|| damaged("a topic's row is missing"))
    }

    /// Takes in a committed head. Says whether it brings events that a feed here had not heard of.
    pub fn observe(&self, run: i64, head: Head) -> bool {
        let mut view = self.view.lock();
        if run == view.run && head.version <= view.head.version {
            return false;
        }
        if run != view.run || head.deletions != view.head.deletions {
            let ended = std::mem::replace(&mut view.extent, watch::Sender::new(head.extent()));
            ended.send_modify(|extent| extent.revision += 1);
        }
        (view.run, view.head) = (run, head);
        let has_grown =
            view.extent.send_if_modified(|extent| std::mem::replace(extent, head.extent()) != head.extent());
        has_grown && view.extent.receiver_count() > 0
    }

    /// The channel of this run's extents; `None` if another run has been seen since.
    pub fn extent(&self, run: i64) -> Option<watch::Sender<Extent>> {
        let view = self.view.lock();
        (view.run == run).then(|| view.extent.clone())
    }

    pub fn still_announces(&self, extent: &watch::Sender<Extent>) -> bool {
        self.view.lock().extent.same_channel(extent)
    }

    pub(super) fn cached(&self, run: i64, seq: Seq) -> Option<Arc<Chunk>> {
        self.cache.get((self.number, run), seq)
    }

    /// Keeps committed chunks for the feeds that are attached here, if there are any.
    pub(super) fn cache(&self, run: i64, chunks: impl Iterator<Item = Arc<Chunk>>) {
        if self.view.lock().extent.receiver_count() > 0 {
            chunks.for_each(|chunk| self.cache.insert((self.number, run), chunk));
        }
    }
}
