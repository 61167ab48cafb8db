//! A subscription's keys at one topic, and the calls of scripts on them.

use std::collections::BTreeSet;

use forebay_core::settings::Start;
use redis::{FromRedisValue, Script, ScriptInvocation};
use serde_json::{Value, json};

use super::ids::Suffix;
use super::owners::FencingToken;
use super::watch::Streams;
use super::{keys, scripts};
use crate::{FeedSpec, Result};

pub struct Group {
    pub name: String,
    keys: Vec<String>,
    /// Set for an owner. Each attachment has a name of its own, so that a call which timed out cannot take effect
    /// behind the next one's back.
    attachment: Option<String>,
    token: Option<FencingToken>,
}

impl Group {
    pub fn new(streams: &Streams, spec: &FeedSpec) -> Self {
        let name = spec.group.clone().unwrap_or_else(|| spec.subscription.clone());
        Self { keys: keys::of_feed(&streams.keys[0], &name), name, attachment: None, token: None }
    }

    pub fn owned(streams: &Streams, spec: &FeedSpec) -> Self {
        let token = spec.lease.as_ref().and_then(|lease| streams.server.owners.token(&spec.subscription, lease));
        Self { attachment: Some(keys::unique_name()), token, ..Self::new(streams, spec) }
    }

    pub fn call(&self, script: &'static Script, mut request: Value) -> ScriptInvocation<'static> {
        request["group"] = json!(self.name);
        request["attachment"] = json!(self.attachment);
        request["lease"] = json!(self.token);
        scripts::call(script, &self.keys, request)
    }

    pub async fn create_subscription<T: FromRedisValue>(
        &self,
        streams: &Streams,
        spec: &FeedSpec,
        suffixes: &BTreeSet<Suffix>,
    ) -> Result<T> {
        let start = if spec.start == Start::Latest { "latest" } else { "earliest" };
        streams.recovery.check(&streams.server, &streams.keys).await?;
        let remembered = self.attachment.as_ref().and_then(|_| streams.recovery.ledger(&self.name));
        let request = json!({ "subscription": spec.subscription, "start": start, "suffixes": suffixes, "remembered": remembered });
        let answer = streams.server.feeds.run(&self.call(&scripts::CREATE_SUBSCRIPTION, request)).await?;
        streams.recovery.add_group(&self.name);
        Ok(answer)
    }
}
