//! Setting and deleting topics and subscriptions while running.

use std::sync::Arc;

use forebay_core::catalog::{Change, Keys, SubscriptionDefinition};
use forebay_core::filter::Filter;
use forebay_core::settings::SettingError;
use futures_util::FutureExt;
use serde_json::Value;
use tokio::time::timeout;

use super::Forebay;
use crate::backends::BROKER_WAIT;
use crate::compute::{self, Subject};
use crate::topic::compile_schema;
use crate::{Applied, Result};

impl Forebay {
    /// Creates a topic or replaces its settings: a JSON object with the keys of a `[topics.NAME]` table, in which
    /// `schema` is the document itself.
    pub async fn set_topic(&self, name: &str, settings: Value) -> Result<Applied> {
        self.put_topic(name, Keys::Replace(settings)).await
    }

    /// Creates a topic or changes just these keys; `null` removes one.
    pub async fn change_topic(&self, name: &str, changes: Value) -> Result<Applied> {
        self.put_topic(name, Keys::Merge(changes)).await
    }

    /// Deletes a topic with its events. Its subscriptions count what they had not finished as lost.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.parts.reconciler.change(Change::DeleteTopic(name.into()), &self.actor).await.map(drop)
    }

    /// Creates a subscription or replaces its settings, keeping its place: a JSON object with the keys of a
    /// `[subscriptions.NAME]` table.
    pub async fn set_subscription(&self, name: &str, settings: Value) -> Result<Applied> {
        self.put_subscription(name, Keys::Replace(settings)).await
    }

    /// Creates a subscription or changes just these keys, and of `headers` just those named; `null` removes one.
    pub async fn change_subscription(&self, name: &str, changes: Value) -> Result<Applied> {
        self.put_subscription(name, Keys::Merge(changes)).await
    }

    /// A subscription's keys and settings, whoever owns it.
    #[doc(hidden)]
    pub fn subscription_definition(&self, name: &str) -> Option<Arc<SubscriptionDefinition>> {
        Some(self.parts.subscriptions.find(name)?.config().definition.clone())
    }

    /// Deletes a subscription with its backlog and dead letters.
    pub async fn delete_subscription(&self, name: &str) -> Result<()> {
        if let Some(subscription) = self.parts.subscriptions.find(name).filter(|_| self.config().has_shared_store()) {
            subscription.claims_answered().await;
        }
        self.parts.reconciler.change(Change::DeleteSubscription(name.into()), &self.actor).await.map(drop)
    }

    async fn put_topic(&self, name: &str, keys: Keys) -> Result<Applied> {
        // Compiled and held here, so that the reconciler finds it ready and holds up no other change.
        let _schema = compile_schema(name, keys.get("schema").filter(|schema| schema.is_object())).await?;
        let applied = self.parts.reconciler.change(Change::SetTopic(name.into(), keys), &self.actor).await?;
        // The topic is set either way, and a broker that is down or lacks it is a finding.
        let _ = timeout(BROKER_WAIT, self.parts.topics.get(name)?.prepared()).await;
        Ok(applied)
    }

    async fn put_subscription(&self, name: &str, keys: Keys) -> Result<Applied> {
        // As a topic's schema is.
        let _filter = compile_filter(name, keys.get("filter").and_then(Value::as_str)).await?;
        let applied = self.parts.reconciler.change(Change::SetSubscription(name.into(), keys), &self.actor).await?;
        // It is set either way, and attaches when its brokers answer.
        let subscription = self.parts.subscriptions.get(name)?;
        let _ = timeout(BROKER_WAIT, subscription.claims_answered().then(|()| subscription.all_feeds_steady())).await;
        Ok(applied)
    }
}

async fn compile_filter(subscription: &str, source: Option<&str>) -> Result<Option<Filter>> {
    let Some(source) = source.map(str::to_owned) else { return Ok(None) };
    let filter = compute::run_long(Subject::new("settings", subscription), move || Filter::compile(&source)).await;
    Ok(Some(filter.map_err(|why| SettingError::new(&["subscriptions", subscription, "filter"], why))?))
}
