//! A topic's streams, and the one task that measures, follows and trims them for all its subscriptions.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forebay_core::diagnosis::{Drift, TopicState};
use forebay_core::event::Event;
use forebay_core::settings::Durability;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::connection::{ManagedConnection, from_json};
use super::entry::Entry;
use super::ids::{self, EntryId, Naming, Suffix};
use super::lag::LagTracker;
use super::recovery::Recovery;
use super::server::Server;
use super::stream_info::{STREAMS_PER_CALL, StreamInfo};
use super::{keys, scripts};
use crate::{Error, Result, TopicSpec, clock};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// With many keys, surveys space out so as to take a tenth of the time at most.
const REST_PER_SURVEY: u32 = 9;
/// How soon a new key's stream is noticed.
const INDEX_INTERVAL: Duration = Duration::from_millis(200);
/// Between two waits for entries on a busy topic, for each hundred streams.
const REST_PER_WAIT: Duration = Duration::from_millis(1);

pub struct Streams {
    pub server: Arc<Server>,
    pub topic: String,
    /// The base stream's name comes first.
    pub keys: Vec<String>,
    pub recovery: Recovery,
    spec: Mutex<Arc<TopicSpec>>,
    seen: Mutex<Seen>,
    trackers: Mutex<Vec<Weak<LagTracker>>>,
    attached: Notify,
}

#[derive(Default)]
struct Seen {
    /// `None` for a stream that should be there and is not.
    infos: HashMap<Suffix, Option<StreamInfo>>,
    /// The size of the key index.
    listed: usize,
    created_by_us: bool,
}

impl Streams {
    pub fn new(server: Arc<Server>, topic: &str, spec: TopicSpec) -> Self {
        let keys = keys::of_topic(spec.settings.broker_name.as_deref().unwrap_or(topic));
        let (spec, seen, trackers) = (Mutex::new(Arc::new(spec)), Mutex::default(), Mutex::default());
        let recovery = Recovery::new(&server);
        Self { server, topic: topic.into(), keys, recovery, spec, seen, trackers, attached: Notify::new() }
    }

    pub fn spec(&self) -> Arc<TopicSpec> {
        self.spec.lock().clone()
    }

    pub fn set_spec(&self, spec: TopicSpec) {
        *self.spec.lock() = Arc::new(spec);
    }

    pub fn follow(&self, tracker: &Arc<LagTracker>) {
        self.trackers.lock().push(Arc::downgrade(tracker));
        self.attached.notify_one();
    }

    fn trackers(&self) -> Vec<Arc<LagTracker>> {
        let mut trackers = self.trackers.lock();
        trackers.retain(|tracker| tracker.strong_count() > 0);
        trackers.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn state(&self) -> TopicState {
        let (spec, seen) = (self.spec(), self.seen.lock());
        let infos = || seen.infos.values().flatten();
        let wants_disk = spec.settings.durability == Some(Durability::Disk);
        let shortfall = self.server.durability.shortfall().filter(|_| wants_disk);
        let drift = shortfall.map(|theirs| Drift { key: "durability".into(), ours: "disk".into(), theirs });
        TopicState {
            partitions: spec.settings.partitions,
            retention: spec.retention(seen.created_by_us),
            published: infos().map(|info| info.added).sum(),
            events: infos().map(|info| info.length).sum(),
            bytes: infos().filter(|info| info.length > 0).filter_map(|info| info.bytes).sum(),
            last_published_at: infos().filter(|info| info.added > 0).map(|it| it.last.published()).max(),
            drift: drift.into_iter().collect(),
            missing: !spec.create && !seen.infos.is_empty() && infos().next().is_none() && seen.listed == 0,
            ..TopicState::default()
        }
    }

    /// Fails unless the topic exists or may be created.
    pub async fn ensure(&self) -> Result<()> {
        self.recovery.check(&self.server, &self.keys).await?;
        let spec = self.spec();
        let request = json!({ "create": spec.create, "index": spec.settings.key_index });
        let exists = self.server.feeds.run(&scripts::call(&scripts::CREATE, &self.keys, request)).await?;
        if exists { Ok(()) } else { Err(Error::TopicMissing(self.topic.clone())) }
    }

    /// The base stream and those that the key index lists now.
    pub async fn list(&self) -> Result<BTreeSet<Suffix>> {
        let mut suffixes = BTreeSet::from([Suffix::BASE]);
        let Some(index) = &self.spec().settings.key_index else { return Ok(suffixes) };
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("SSCAN");
            scan.arg(index).arg(cursor).arg("COUNT").arg(5000);
            let (next, keys): (u64, Vec<Vec<u8>>) = self.server.feeds.query(&scan).await?;
            suffixes.extend(keys.iter().map(|key| Suffix::of_key(key)));
            if next == 0 {
                return Ok(suffixes);
            }
            cursor = next;
        }
    }

    /// Reads an id that a user gave. It must not lead to a stream that merely starts with the topic's name.
    pub async fn locate(&self, id: &str) -> Result<Option<(EntryId, Suffix)>> {
        let Some((entry, suffix)) = ids::parse(id) else { return Ok(None) };
        let is_known = suffix == Suffix::BASE || self.seen.lock().infos.contains_key(&suffix);
        Ok((is_known || self.list().await?.contains(&suffix)).then_some((entry, suffix)))
    }

    pub async fn naming(&self) -> Result<Naming> {
        Ok(self.read_entry(json!({})).await?.0)
    }

    /// The event of this id, which has the tag that the topic's entry has now.
    pub async fn event(&self, id: &str) -> Result<Option<Event>> {
        let Some((entry, suffix)) = self.locate(id).await? else { return Ok(None) };
        let (naming, entry) = self.read_entry(json!({ "entry": entry, "suffix": suffix })).await?;
        let event = entry.map(|entry| entry.into_event(&naming, &suffix, &self.spec().settings, clock::now()));
        Ok(event.filter(|event| event.id == id))
    }

    async fn read_entry(&self, request: Value) -> Result<(Naming, Option<Entry>)> {
        let call = scripts::call(&scripts::ENTRY, &self.keys, request);
        let (naming, entry): (String, _) = self.server.feeds.run(&call).await?;
        Ok((from_json(&naming)?, entry))
    }

    /// A survey measures and trims every stream.
    pub async fn survey(&self) -> Result<()> {
        let listed = self.list().await?;
        let mut all: BTreeSet<Suffix> = self.seen.lock().infos.keys().cloned().collect();
        all.extend(listed.iter().cloned());
        let all = Vec::from_iter(all);
        let groups = self.trim(&all).await?;
        self.recovery.follow(&self.server, &self.keys, groups).await?;
        self.measure(&all, true).await?;
        let mut seen = self.seen.lock();
        seen.infos.retain(|suffix, info| info.is_some() || listed.contains(suffix));
        seen.listed = listed.len() - 1;
        Ok(())
    }

    async fn measure(&self, suffixes: &[Suffix], survey: bool) -> Result<()> {
        for suffixes in suffixes.chunks(STREAMS_PER_CALL) {
            let call = scripts::call(&scripts::MEASURE, &self.keys, json!({ "suffixes": suffixes, "survey": survey }));
            let asked = Instant::now();
            let found: HashMap<Suffix, StreamInfo> = from_json(&self.server.feeds.run::<String>(&call).await?)?;
            let infos: Vec<_> = suffixes.iter().map(|suffix| (suffix, found.get(suffix).copied())).collect();
            for (suffix, info) in &infos {
                let mut seen = self.seen.lock();
                let known = seen.infos.entry((*suffix).clone()).or_default();
                let bytes = known.and_then(|known| known.bytes);
                *known = info.map(|info| StreamInfo { bytes: info.bytes.or(bytes), ..info });
            }
            let generation = self.server.feeds.generation();
            self.trackers().iter().for_each(|tracker| tracker.observe(&infos, asked, generation));
        }
        Ok(())
    }

    /// Returns Forebay's groups.
    async fn trim(&self, all: &[Suffix]) -> Result<BTreeSet<String>> {
        let spec = self.spec();
        let limits = |applies: &dyn Fn(&str) -> bool| {
            let retention = spec.settings.retention.filter(|_| applies("retention"));
            let retention = retention.map(|retention| retention.as_millis() as f64);
            json!({ "retention": retention, "max_events": spec.settings.max_events.filter(|_| applies("max_events")) })
        };
        let (ours, theirs) = (limits(&|_| true), limits(&|key| spec.own_keys.contains(key)));
        let trims_theirs = theirs.as_object().is_some_and(|limits| !limits.values().all(Value::is_null));
        let (base, mut groups) = ([Suffix::BASE], Vec::new());
        for suffixes in if trims_theirs { all } else { &base }.chunks(STREAMS_PER_CALL) {
            let request =
                json!({ "suffixes": suffixes, "ours": ours, "theirs": theirs, "times_from": EntryId::TIMES_FROM });
            let call = scripts::call(&scripts::TRIM, &self.keys, request);
            let (created_by_us, found): (bool, Vec<String>) = self.server.feeds.run(&call).await?;
            (self.seen.lock().created_by_us, groups) = (created_by_us, found);
        }
        Ok(groups.into_iter().collect())
    }

    pub async fn watch(self: Arc<Self>) {
        // A blocking read holds up its whole connection.
        let mut blocking = self.server.feeds.sibling();
        let mut survey_at = Instant::now() + SURVEY_INTERVAL;
        loop {
            let started = Instant::now();
            let outcome = if started >= survey_at {
                let outcome = self.survey().await;
                survey_at = Instant::now() + SURVEY_INTERVAL.max(started.elapsed() * REST_PER_SURVEY);
                outcome
            } else if self.trackers().is_empty() {
                blocking = blocking.sibling();
                let _ = tokio::time::timeout_at(survey_at.into(), self.attached.notified()).await;
                Ok(())
            } else {
                self.await_entries(&blocking, (survey_at - started).min(SURVEY_INTERVAL)).await
            };
            if let Err(error) = outcome {
                tracing::debug!(%error, topic = self.topic, "the topic cannot be watched");
                self.trackers().iter().for_each(|tracker| tracker.request_check());
                tokio::time::sleep(INDEX_INTERVAL).await;
                survey_at = Instant::now();
            }
        }
    }

    /// Waits up to `timeout` for new entries or keys, and measures the streams that have them.
    async fn await_entries(&self, blocking: &ManagedConnection, timeout: Duration) -> Result<()> {
        let spec = self.spec();
        let mut ends = Vec::new();
        for (suffix, info) in &self.seen.lock().infos {
            ends.push((suffix.stream(&self.keys[0]), suffix.clone(), info.unwrap_or_default().last.to_string()));
        }
        let timeout = if spec.settings.key_index.is_some() { timeout.min(INDEX_INTERVAL) } else { timeout };
        let mut read = redis::cmd("XREAD");
        read.arg(&["COUNT", "1", "BLOCK"]).arg(timeout.as_millis().max(1).to_string()).arg("STREAMS");
        ends.iter().fold(&mut read, |read, (stream, _, _)| read.arg(stream));
        ends.iter().fold(&mut read, |read, (_, _, last)| read.arg(last));
        let grown: Vec<(Vec<u8>, redis::Value)> = blocking.query(&read).await?;
        let grown: BTreeSet<Vec<u8>> = grown.into_iter().map(|(stream, _)| stream).collect();

        let rest = REST_PER_WAIT * u32::try_from(ends.len().div_ceil(100)).unwrap_or(u32::MAX);
        let grown = ends.into_iter().filter(|(stream, _, _)| grown.contains(stream));
        let mut changed: Vec<Suffix> = grown.map(|(_, suffix, _)| suffix).collect();
        if let Some(index) = &spec.settings.key_index
            && self.server.feeds.query::<usize>(redis::cmd("SCARD").arg(index)).await? != self.seen.lock().listed
        {
            let listed = self.list().await?;
            let mut seen = self.seen.lock();
            seen.listed = listed.len() - 1;
            changed.extend(listed.into_iter().filter(|suffix| !seen.infos.contains_key(suffix)));
        }
        self.measure(&changed, false).await?;
        tokio::time::sleep(rest).await;
        Ok(())
    }
}
