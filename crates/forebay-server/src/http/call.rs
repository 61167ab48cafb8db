//! A request that has been let in, as a handler sees it, and the answers that handlers give.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use forebay::{Actor, Forebay, SubscriptionStatus};
use forebay_core::catalog::SubscriptionDefinition;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::{Deserialize, DeserializeOwned};

use super::{Access, App, Caller, Problem, forward, input};

pub type Answer = Result<Response, Problem>;

pub struct Call {
    pub app: Arc<App>,
    pub caller: Caller,
    /// The other end of its connection.
    pub peer: IpAddr,
    /// The topic or subscription in the path, if it has one; a valid name.
    pub name: String,
    /// The path's `{id}` or other parameter, if it has one.
    pub id: String,
    pub head: Parts,
    /// Empty unless the route takes a body.
    pub body: Bytes,
}

impl Call {
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Problem> {
        input::json(&self.body)
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        input::query(&self.head.uri)
    }

    /// The engine, with the caller as the audit's actor. A handler that changes anything uses this one.
    pub fn engine(&self) -> Forebay {
        let mut actor = Actor::new(self.caller.name());
        actor.address = Some(match forward::first_sender(&self.head.headers) {
            Some(client) => format!("{client} via {}", self.peer),
            None => self.peer.to_string(),
        });
        self.app.engine.acting_as(actor)
    }

    /// Whether the caller may be shown what comes from a subscription's events: keys, values, and its consumer's words.
    pub fn may_read_events(&self, subscription: &str) -> bool {
        self.may(Access::ConsumeOrManage, subscription)
    }

    /// `name` is a topic or a subscription.
    pub fn may(&self, access: Access, name: &str) -> bool {
        self.caller.may(access, name, self.managed(access, name).as_deref().map(SubscriptionDefinition::settings))
    }

    /// Holds a `manage` token to the subscription in the path, as it is now.
    pub(super) fn check_managed(&self, access: Access) -> Result<(), Problem> {
        let definition = self.managed(access, &self.name);
        definition.map_or(Ok(()), |definition| self.caller.check(access, &self.name, Some(definition.settings())))
    }

    /// The subscription, if access to it depends on its settings.
    fn managed(&self, access: Access, name: &str) -> Option<Arc<SubscriptionDefinition>> {
        (access.takes_manage() && self.caller.has_manage()).then(|| self.app.engine.subscription_definition(name))?
    }

    /// Whether the caller is taken for a customer where this subscription is concerned, and so is told nothing of the
    /// other events and subscriptions of its topics.
    pub fn is_customer_of(&self, subscription: &str) -> bool {
        let has_match = |definition: Arc<SubscriptionDefinition>| definition.settings().matching.is_some();
        self.caller.is_customer()
            || (!self.caller.is_monitor()
                && self.app.engine.subscription_definition(subscription).is_some_and(has_match))
    }

    /// As much of the status as the caller may see.
    pub fn shown(&self, mut status: SubscriptionStatus) -> SubscriptionStatus {
        if !self.may_read_events(&status.name) {
            status.redact();
        }
        if self.is_customer_of(&status.name) {
            status.leave_out_others();
        }
        status
    }

    /// For a check that must see what was just changed through another server.
    pub async fn catch_up_with_shared_store(&self) -> Result<(), Problem> {
        if self.app.engine.config().has_shared_store() {
            self.app.engine.catch_up().await?;
        }
        Ok(())
    }

    /// A refusal without the names of topics and subscriptions that are not the caller's.
    pub(super) fn without_others(&self, mut problem: Problem) -> Problem {
        let is_theirs = |name: &str| self.may(Access::ConsumeOrMonitor, name);
        if let Some(blocker) = problem.blocker.take()
            && !is_theirs(&blocker)
            && self.is_customer_of(&blocker)
        {
            problem.detail = "a subscription's backlog is full, and blocks the topic's publishers".into();
        }
        if problem.status == StatusCode::NOT_FOUND
            && !self.caller.is_monitor()
            && let Some((missing, guess)) = problem.detail.rsplit_once("; did you mean ")
        {
            let guess = guess.trim_end_matches('?');
            let may_know = match missing.starts_with("there is no topic") {
                true => self.may(Access::Publish, guess) || self.caller.may_subscribe(guess),
                false => is_theirs(guess),
            };
            if !may_know {
                problem.detail = missing.into();
            }
        }
        problem
    }
}

pub fn json_answer(status: StatusCode, value: &impl Serialize) -> Answer {
    Ok(raw_json_answer(status, serde_json::to_vec(value).map_err(Problem::internal)?))
}

pub fn raw_json_answer(status: StatusCode, json: impl Into<Body>) -> Response {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
