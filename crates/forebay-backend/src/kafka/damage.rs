//! Finding where a batch of records that cannot be decoded ends.
//!
//! librdkafka says neither that, nor in which partition the batch is, and fetches it again for ever. But a fetch from
//! any offset within a batch brings that whole batch and fails in the same words, so its end can be found by halving.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

use super::assignment::{assign, unassign};
use super::client::{REQUEST_TIMEOUT, describe_error};
use super::cluster::{Cluster, LastError};
use super::internal_topics::READER_GROUP;
use super::login::Client;

/// How long a fetch may stay silent while halving. The result is then checked with more patience.
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Damage {
    pub partition: i32,
    pub offsets: Range<i64>,
    pub reason: String,
}

/// After such an error, nothing else that the consumer has fetched can be trusted.
pub(super) fn is_damage(error: &KafkaError) -> bool {
    let code = error.rdkafka_error_code();
    matches!(code, Some(Code::BadMessage | Code::BadCompression | Code::NotImplemented | Code::InvalidMessage))
}

enum Fetched {
    /// A record, or the partition's end.
    Whole,
    Damaged(String),
    /// A damaged header can hide a batch from the broker or from librdkafka, without an error.
    Nothing,
}

struct Search<'a> {
    consumer: Client<BaseConsumer<LastError>>,
    topic: &'a str,
}

impl Cluster {
    /// Looks at each `(partition, offset)`, and gives those partitions in which damage starts there, or whose search
    /// failed. Blocks.
    pub fn find_damage(
        &self,
        topic: &str,
        positions: impl IntoIterator<Item = (i32, i64)>,
    ) -> KafkaResult<Vec<(i32, KafkaResult<Damage>)>> {
        let config = self.options.consumer(READER_GROUP, "earliest");
        let consumer = self.options.login.client(config, |config| config.create_with_context(LastError::default()))?;
        let search = Search { consumer, topic };
        let found = positions.into_iter().filter_map(|(partition, offset)| {
            let damage = search.damage_from(partition, offset).transpose()?;
            match &damage {
                Ok(Damage { offsets, reason, .. }) => {
                    tracing::warn!(topic, partition, ?offsets, "passing over damaged records: {reason}");
                }
                Err(error) => tracing::warn!(topic, partition, offset, "cannot get past damaged records: {error}"),
            }
            Some((partition, damage))
        });
        Ok(found.collect())
    }
}

impl Search<'_> {
    fn damage_from(&self, partition: i32, start: i64) -> KafkaResult<Option<Damage>> {
        let (_, end) = self.consumer.fetch_watermarks(self.topic, partition, REQUEST_TIMEOUT)?;
        if start >= end {
            return Ok(None);
        }
        let Fetched::Damaged(reason) = self.fetch(partition, start, REQUEST_TIMEOUT)? else { return Ok(None) };
        let is_within = |offset, timeout| {
            self.fetch(partition, offset, timeout).map(|fetched| match fetched {
                Fetched::Whole => false,
                Fetched::Damaged(other) => other == reason,
                Fetched::Nothing => true,
            })
        };
        let (mut last, mut step) = (start, 1);
        while last + step < end && is_within(last + step, QUICK_TIMEOUT)? {
            (last, step) = (last + step, step * 2);
        }
        let mut past = end.min(last + step);
        while past - last > 1 {
            let middle = last.midpoint(past);
            *if is_within(middle, QUICK_TIMEOUT)? { &mut last } else { &mut past } = middle;
        }
        // Silence proves nothing unless the broker answers just before it and just after it.
        for offset in [past, last, past] {
            if is_within(offset, REQUEST_TIMEOUT)? != (offset == last) {
                return Err(KafkaError::MessageConsumption(Code::OperationTimedOut));
            }
        }
        Ok(Some(Damage { partition, offsets: start..past, reason }))
    }

    fn fetch(&self, partition: i32, offset: i64, timeout: Duration) -> KafkaResult<Fetched> {
        unassign(&self.consumer, self.topic, |_| true)?;
        assign(&self.consumer, self.topic, [(partition, offset)])?;
        let started = Instant::now();
        while started.elapsed() < timeout {
            match self.consumer.poll(Duration::from_millis(50)) {
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(Fetched::Whole),
                Some(Err(error)) if is_damage(&error) => {
                    // librdkafka's words name the batch. Those for the broker's refusal name the fetch instead.
                    let is_brokers = error.rdkafka_error_code() == Some(Code::InvalidMessage);
                    let words = self.consumer.context().take().filter(|_| !is_brokers);
                    return Ok(Fetched::Damaged(words.unwrap_or_else(|| describe_error(&error))));
                }
                _ => {}
            }
        }
        Ok(Fetched::Nothing)
    }
}
