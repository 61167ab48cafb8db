//! A feed's dead letters: copies of the records in a topic of its own, each with a header that says what happened.
//! The [`super::progress::Progress`] says which of them are still dead, and which are redriven.

use std::collections::{HashMap, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use forebay_core::cause::Cause;
use forebay_core::event::EventId;
use forebay_core::feed::DeadLetter;
use forebay_core::repair::LetterKey;
use forebay_core::time::Timestamp;
use rdkafka::Message;
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;
use serde::{Deserialize, Serialize};

use super::FeedNames;
use super::offsets::OffsetSet;
use crate::kafka::client::describe_error;
use crate::kafka::cluster::Cluster;
use crate::kafka::creation::{NewTopicSpec, prefer_records_of, prefer_segments_of};
use crate::kafka::internal_topics::DEAD_LETTERS_PREFIX;
use crate::kafka::options::RECORD_BYTES_MAX;
use crate::kafka::settings::{RETENTION, TopicConfig, is_name_character};
use crate::kafka::{ffi, record};
use crate::{LetterPage, LetterQuery, PAGE_BYTES_MAX, Result};

/// Its name carries the format's version.
const HEADER: &str = "forebay-dead-letter-1";

#[derive(Serialize, Deserialize)]
struct LetterHeader {
    id: EventId,
    partition: u32,
    published_at: Timestamp,
    attempts: u32,
    error: String,
    /// Older releases wrote neither.
    cause: Option<Cause>,
    status: Option<u16>,
    failed_at: Timestamp,
}

fn header(record: &BorrowedMessage<'_>) -> Option<LetterHeader> {
    let (_, json) = ffi::headers(record).next().filter(|(name, _)| name == HEADER)?;
    serde_json::from_slice(json).ok()
}

fn letter(record: &BorrowedMessage<'_>) -> Option<DeadLetter> {
    let LetterHeader { id, partition, published_at, attempts, error, cause, status, failed_at } = header(record)?;
    let event = record::content(record, ffi::headers(record).skip(1)).stored(id, partition, published_at);
    Some(DeadLetter::from_text(Arc::new(event), attempts, error, failed_at).with_stored_cause(cause, status))
}

/// Readable, with a hash to tell apart names that come out alike.
fn topic_name(names: &FeedNames) -> String {
    let plain =
        |name: &str| name.chars().take(100).map(|it| if is_name_character(it) { it } else { '-' }).collect::<String>();
    format!(
        "{DEAD_LETTERS_PREFIX}{}.{}.{:08x}",
        plain(&names.group),
        plain(&names.topic),
        crc32fast::hash(names.key().as_bytes())
    )
}

pub(super) struct DeadLetterTopic {
    cluster: Arc<Cluster>,
    topic: String,
    /// Known while it is open. The topic is created for the first letter.
    batch_bytes: Option<usize>,
}

impl DeadLetterTopic {
    pub fn new(cluster: Arc<Cluster>, names: &FeedNames) -> Self {
        Self { cluster, topic: topic_name(names), batch_bytes: None }
    }

    /// The offsets that the topic holds.
    pub async fn watermarks(&self) -> Result<Range<i64>> {
        if self.cluster.describe(&self.topic).await?.is_none() {
            return Ok(0..0);
        }
        Ok(self.cluster.watermarks(&self.topic, 1).await?.pop().unwrap_or_default())
    }

    pub fn watch_settings(&self) {
        self.cluster.watch_own_topic(&self.topic);
    }

    pub fn is_open(&self) -> bool {
        self.batch_bytes.is_some()
    }

    /// Creates the topic if it is missing, and gives the size of the batches that it takes.
    pub async fn open(&mut self) -> Result<usize> {
        if let Some(batch_bytes) = self.batch_bytes {
            return Ok(batch_bytes);
        }
        let required = [("cleanup.policy", "delete"), (RETENTION, "-1"), ("retention.bytes", "-1")];
        let required = required.map(|(key, value)| (key, value.to_owned())).into();
        // A record can be far larger than the compressed batch that its own topic took.
        let preferred = vec![prefer_segments_of(128 * 1024 * 1024), prefer_records_of(RECORD_BYTES_MAX)];
        self.cluster.ensure(&self.topic, &NewTopicSpec { partitions: 1, replicas: None, required, preferred }).await?;
        let config = TopicConfig::new(self.cluster.check_own_topic(&self.topic).await?);
        Ok(*self.batch_bytes.insert(config.batch_bytes_max()))
    }

    /// Gives each one's offset, or why it was not stored.
    pub async fn append(&mut self, letters: &[&DeadLetter]) -> Result<Vec<Result<i64>>> {
        if letters.is_empty() {
            return Ok(Vec::new());
        }
        let batch_bytes = self.open().await?;
        // After a failure it is opened afresh, since it may have been deleted or changed.
        self.batch_bytes = None;
        let records = letters.iter().map(|&DeadLetter { event, attempts, error, cause, status, failed_at }| {
            let (id, partition, published_at) = (event.id.clone(), event.partition, event.published_at);
            let header = LetterHeader {
                id,
                partition,
                published_at,
                attempts: *attempts,
                error: error.clone(),
                cause: *cause,
                status: *status,
                failed_at: *failed_at,
            };
            let (mut record, _) =
                record::outgoing(&event.copy(), Some((HEADER, &serde_json::to_vec(&header).unwrap_or_default())));
            record.partition = Some(0);
            record
        });
        let (cluster, doing) = (&self.cluster, format!("write to {}", self.topic));
        let reports = cluster.within(&doing, cluster.events.write(&self.topic, records.collect(), batch_bytes)).await?;
        self.batch_bytes = reports.iter().all(KafkaResult::is_ok).then_some(batch_bytes);
        let refusal = |error| cluster.unavailable(&doing, describe_error(&error));
        Ok(reports.into_iter().map(|report| report.map(|at| at.offset).map_err(refusal)).collect())
    }

    /// The first letters among these offsets that the query takes.
    pub async fn read(&self, mut among: OffsetSet, query: LetterQuery) -> Result<LetterPage> {
        if let Some(LetterKey(after, _)) = query.after {
            among.remove(0..i64::try_from(after).unwrap_or(i64::MAX).saturating_add(1));
        }
        let (range, end) = (HashMap::from([(0, among.span())]), among.span().end);
        let scan = self.cluster.scan(&self.topic, range, (LetterPage::default(), 0), move |(page, bytes), record| {
            let key = LetterKey(record.offset().unsigned_abs(), 0);
            if among.contains(record.offset())
                && let Some(stored) = letter(record).and_then(|letter| query.take(key, letter))
            {
                *bytes += stored.bytes();
                page.letters.push(stored);
            }
            if page.letters.len() < query.limit && *bytes < PAGE_BYTES_MAX {
                return ControlFlow::Continue(());
            }
            page.has_more = record.offset() + 1 < end;
            ControlFlow::Break(())
        });
        Ok(scan.await?.0)
    }

    /// The offset and id of each letter among these offsets whose event has one of the `ids`.
    pub async fn find(&self, among: OffsetSet, ids: HashSet<EventId>) -> Result<Vec<(i64, EventId)>> {
        let range = HashMap::from([(0, among.span())]);
        let scan = self.cluster.scan(&self.topic, range, Vec::new(), move |found, record| {
            let header = among.contains(record.offset()).then(|| header(record)).flatten();
            found.extend(header.filter(|header| ids.contains(&header.id)).map(|header| (record.offset(), header.id)));
            ControlFlow::Continue(())
        });
        scan.await
    }

    /// Frees the space of the letters before this offset. What a failure leaves goes with the next call.
    pub async fn trim(&self, offset: i64) {
        if let Err(error) = self.cluster.trim(&self.topic, offset).await {
            tracing::warn!("{error}");
        }
    }

    pub async fn delete(&self) -> Result<()> {
        self.cluster.delete(&self.topic).await
    }
}
