//! Moving messages from one queue to another as they are.

use lapin::message::Delivery;
use lapin::types::ShortString;

use super::connection::{AmqpResult, NOT_FOUND};
use super::message::Outgoing;
use super::scan::Scan;
use super::shared::Shared;

pub fn as_it_was(delivery: Delivery) -> Outgoing {
    Outgoing { routing_key: delivery.routing_key, body: delivery.data.into(), properties: delivery.properties }
}

/// A message leaves `from` only once `to` has it.
pub async fn move_all(broker: &Shared, from: &ShortString, to: &ShortString) -> AmqpResult<()> {
    let mut scan = match Scan::start(&broker.consuming, from).await {
        Err(error) if error.is(NOT_FOUND) => return Ok(()),
        other => other?,
    };
    let mut batch = Vec::new();
    while let Some(delivery) = scan.next().await? {
        batch.push(delivery);
        if scan.is_between_batches() {
            let tags: Vec<u64> = batch.iter().map(|delivery| delivery.delivery_tag).collect();
            broker.publisher.store(to, batch.drain(..).map(as_it_was).collect()).await?;
            scan.acknowledge(tags).await?;
        }
    }
    scan.finish().await
}
