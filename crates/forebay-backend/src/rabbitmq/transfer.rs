//! Moving messages from one queue to another as they are.

use lapin::message::Delivery;
use lapin::types::ShortString;

use super::connection::{AmqpResult, NOT_FOUND};
use super::message::Outgoing;
use super::publish::Route;
use super::scan::Scan;
use super::shared::Shared;

pub fn as_it_was(delivery: Delivery) -> Outgoing {
    Outgoing { routing_key: delivery.routing_key, body: delivery.data.into(), properties: delivery.properties }
}

/// A message leaves `from` only once `to` has it. If `to` fills up this fails, and the rest stay for the next call.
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
            let outcome = broker.publisher.publish(Route::Queue(to), batch.drain(..).map(as_it_was).collect()).await?;
            // A return does not say which message it was.
            if outcome.returned.is_empty() {
                let stored = (0..tags.len()).filter(|index| !outcome.rejected.contains(index));
                scan.acknowledge(Vec::from_iter(stored.map(|index| tags[index]))).await?;
            }
            if let Err(error) = outcome.check_stored(to) {
                return scan.finish().await.and(Err(error));
            }
        }
    }
    scan.finish().await
}
