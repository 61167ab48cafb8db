#![allow(unused_variables)]
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::*;

/// A running Forebay; cheap to clone.
#[derive(Clone)]
pub struct Forebay {}

impl Forebay {
    pub async fn open(data_dir: impl AsRef<Path>) -> Result<Self> {
        todo!()
    }
    pub async fn start(options: Options) -> Result<Self> {
        todo!()
    }
    /// Applies a new configuration; if it is wrong, the running one stays.
    pub async fn reload(&self, config: Config) -> Result<()> {
        todo!()
    }
    pub fn config(&self) -> Arc<Config> {
        todo!()
    }
    /// Stops handing out events and answers waiting pulls. Publishes, acks and status go on.
    pub fn drain(&self) {
        todo!()
    }
    /// Drains, lets deliveries in flight finish within `shutdown_grace`, records their outcomes and closes the store.
    pub async fn shutdown(&self) {
        todo!()
    }
    /// Drains, and waits until nothing is in flight or `shutdown_grace` has passed since the drain began.
    pub async fn quiesce(&self) {
        todo!()
    }
    pub async fn backup(&self, to: &Path) -> Result<()> {
        todo!()
    }

    pub async fn publish(&self, topic: &str, event: NewEvent) -> Result<Published> {
        todo!()
    }
    pub async fn publish_batch(&self, topic: &str, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        todo!()
    }
    /// `settings` is a JSON object with the keys of a `[topics.NAME]` table; `schema` is the document itself.
    pub async fn set_topic(&self, name: &str, settings: serde_json::Value) -> Result<Applied> {
        todo!()
    }
    /// Changes just these keys; `null` removes one.
    pub async fn change_topic(&self, name: &str, changes: serde_json::Value) -> Result<Applied> {
        todo!()
    }
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        todo!()
    }
    pub fn topic(&self, name: &str) -> Result<TopicStatus> {
        todo!()
    }
    pub fn topics(&self) -> Vec<TopicStatus> {
        todo!()
    }
    pub async fn browse(&self, topic: &str, from: Browse, limit: usize) -> Result<Page<Arc<Event>>> {
        todo!()
    }
    pub async fn trace(&self, topic: &str, id: &str) -> Result<Trace> {
        todo!()
    }

    pub async fn set_subscription(&self, name: &str, settings: serde_json::Value) -> Result<Applied> {
        todo!()
    }
    /// Changes just these keys; `null` removes one.
    pub async fn change_subscription(&self, name: &str, changes: serde_json::Value) -> Result<Applied> {
        todo!()
    }
    pub async fn delete_subscription(&self, name: &str) -> Result<()> {
        todo!()
    }
    pub fn subscription(&self, name: &str) -> Result<SubscriptionStatus> {
        todo!()
    }
    pub async fn handle(&self, subscription: &str, handler: impl Handler) -> Result<()> {
        todo!()
    }
    pub async fn handle_with(&self, subscription: &str, options: HandlerOptions, handler: impl Handler) -> Result<()> {
        todo!()
    }
    /// Dropping the future before it answers takes nothing.
    pub async fn pull(&self, subscription: &str, pull: Pull) -> Result<Vec<Delivery>> {
        todo!()
    }
    pub async fn ack(&self, subscription: &str, receipts: Vec<Receipt>) -> Result<Settled> {
        todo!()
    }
    pub async fn nack(&self, subscription: &str, receipts: Vec<Receipt>, failure: Failure) -> Result<Settled> {
        todo!()
    }
    pub async fn extend(&self, subscription: &str, receipts: Vec<Receipt>, lease: Option<Duration>) -> Result<Settled> {
        todo!()
    }
    /// Gives pulled events back untried: no attempt is spent, and they keep their places.
    pub async fn release(&self, subscription: &str, receipts: Vec<Receipt>) -> Result<Settled> {
        todo!()
    }
    pub async fn pause(&self, subscription: &str) -> Result<SubscriptionStatus> {
        todo!()
    }
    pub async fn resume(&self, subscription: &str) -> Result<SubscriptionStatus> {
        todo!()
    }
    pub async fn seek(&self, subscription: &str, to: SeekTo) -> Result<SubscriptionStatus> {
        todo!()
    }
    pub async fn park(&self, subscription: &str, id: &str) -> Result<SubscriptionStatus> {
        todo!()
    }
    pub async fn dead_letters(
        &self,
        subscription: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<DeadLetter>> {
        todo!()
    }
    pub async fn dead_letter(&self, subscription: &str, id: &str) -> Result<DeadLetter> {
        todo!()
    }
    /// `None` redrives all.
    pub async fn redrive(&self, subscription: &str, ids: Option<Vec<EventId>>) -> Result<u64> {
        todo!()
    }
    pub async fn purge(&self, subscription: &str, ids: Option<Vec<EventId>>) -> Result<u64> {
        todo!()
    }

    pub fn snapshot(&self) -> Snapshot {
        todo!()
    }
    pub fn findings(&self) -> Vec<Finding> {
        todo!()
    }
    pub fn health(&self) -> Health {
        todo!()
    }
}
