//! Which partitions a consumer fetches, and from where. Both calls block.

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;

use super::admin::partition_list;
use super::client::REQUEST_TIMEOUT;

/// Has it fetch each `(partition, offset)`, and drops what it had fetched of those partitions.
pub(super) fn assign<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    from: impl IntoIterator<Item = (i32, i64)>,
) -> KafkaResult<()> {
    let from = partition_list(topic, from.into_iter().map(|(partition, offset)| (partition, Offset::Offset(offset))))?;
    unassign(consumer, topic, |partition| from.find_partition(topic, partition).is_some())?;
    consumer.incremental_assign(&from)?;
    // Left alone, librdkafka looks for the leaders only at its next scan, up to a second later.
    consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT).map(drop)
}

pub(super) fn unassign<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    is_chosen: impl Fn(i32) -> bool,
) -> KafkaResult<()> {
    let assigned = consumer.assignment()?;
    let chosen = assigned.elements().into_iter().map(|it| it.partition()).filter(|partition| is_chosen(*partition));
    let chosen = partition_list(topic, chosen.map(|partition| (partition, Offset::Invalid)))?;
    if chosen.count() == 0 { Ok(()) } else { consumer.incremental_unassign(&chosen) }
}
